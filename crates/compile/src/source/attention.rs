//! Launches the attention kernels.

use burn_std::DType;

use super::{Call, Operand, stored_type, with_defines};
use crate::graph::{Attention, Graph, Id};
use crate::passes::strided;
use crate::plan::Argument;

/// The side of a tile of scores, as `attention.cu` has it.
const TILE: usize = 64;
/// The words that `mask_summary.cu` writes for a tile.
const SUMMARY_WORDS: usize = 257;
const SOURCE: &str =
    concat!(include_str!("cuda/attention_tiles.cu"), include_str!("cuda/attention.cu"));
const WIDEST: usize = 128;
/// Heads go in sections, whose keys have about this many elements. With their values they stay in the cache.
const SECTION_LEN: usize = 3 << 21;
/// The places of the temporaries: the summary of the mask, each query's terms of the backward pass,
/// and any results that nothing reads.
const SUMMARY: usize = 0;
const TERMS: usize = 1;
const RESULTS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Queries,
    Keys,
}

/// Two stages, each of two tiles and of 16 bytes for each query, and the block's own tiles.
fn shared_bytes(width: usize, pass: Pass) -> usize {
    let tiles = if pass == Pass::Forward { 5 } else { 6 };
    TILE * (tiles * width.next_multiple_of(64) * 2 + 2 * 16)
}

/// Whether the kernels cover heads of this width.
pub(crate) fn attention_fits(width: usize, most_shared_bytes: usize) -> bool {
    width.is_multiple_of(8)
        && width <= WIDEST
        && shared_bytes(width, Pass::Keys) <= most_shared_bytes
}

/// What an attention or its gradient takes.
pub(crate) struct Launches {
    /// The mask, and the launch that writes its summary to the first temporary.
    pub summary: Option<(Id, Call)>,
    pub calls: Vec<Call>,
    /// The length and type of each.
    pub temporaries: [(usize, DType); 5],
}

/// Its `results` have these nodes.
pub(crate) fn attention(
    graph: &Graph,
    id: Id,
    settings: &Attention,
    results: [Option<Id>; 3],
) -> Launches {
    let node = &graph[id];
    let mut rest = node.inputs[3..].iter().copied();
    let extras = settings.extras().map(|is_there| is_there.then(|| rest.next()).flatten());
    let [batch, heads, queries, width] = graph[node.inputs[0]].shape[..] else {
        unreachable!("queries have four axes")
    };
    let keys = graph[node.inputs[1]].shape[2];
    let problem = Problem {
        graph,
        settings,
        inputs: &node.inputs,
        extras,
        sizes: [batch, heads, queries, keys],
        width,
    };
    let result = |place: usize| {
        results[place].map_or(Operand::Temporary(RESULTS + place), |node| Operand::Node(node, 0))
    };
    let null = Operand::Value(Argument::Null);

    let summary = extras[0].map(|mask| (mask, problem.summarize(mask)));
    let tiles = summary.as_ref().map_or(0, |(_, call)| call.blocks);
    let mut calls = Vec::new();
    let [of_queries, of_keys] =
        [queries, keys].map(|len| (batch * heads * len * width, settings.dtype));
    let statistics = (2 * batch * heads * queries, DType::F32);
    let terms = (4 * batch * heads * queries.next_multiple_of(TILE), DType::F32);
    let [first, second, third] = match rest.collect::<Vec<_>>()[..] {
        [output, statistics, gradient] => {
            let saved = [output, statistics].map(|node| Operand::Node(node, 0));
            calls.push(problem.launch(
                Pass::Queries,
                gradient,
                [saved[0], saved[1], Operand::Temporary(TERMS), result(0), null],
            ));
            calls.push(problem.launch(
                Pass::Keys,
                gradient,
                [null, null, Operand::Temporary(TERMS), result(1), result(2)],
            ));
            [of_queries, of_keys, of_keys]
        }
        _ => {
            calls.push(problem.launch(
                Pass::Forward,
                node.inputs[0],
                [null, result(1), null, result(0), null],
            ));
            [of_queries, statistics, statistics]
        }
    };
    let temporaries = [(tiles * SUMMARY_WORDS, DType::I32), terms, first, second, third];
    Launches { summary, calls, temporaries }
}

struct Problem<'a> {
    graph: &'a Graph,
    settings: &'a Attention,
    inputs: &'a [Id],
    /// The mask, the bias and the key.
    extras: [Option<Id>; 3],
    /// The batch, the heads, the queries and the keys.
    sizes: [usize; 4],
    width: usize,
}

impl Problem<'_> {
    /// A pointer, and the strides of the first axes.
    fn tensor(&self, id: Option<Id>, axes: usize) -> Vec<Operand> {
        let view = id.map(|id| strided(self.graph, id).expect("the operands have been laid out"));
        let start = view
            .as_ref()
            .map_or(Operand::Value(Argument::Null), |view| Operand::Node(view.base, view.offset));
        let stride = |axis: usize| Operand::int(view.as_ref().map_or(0, |view| view.strides[axis]));
        [start].into_iter().chain((0..axes).map(stride)).collect()
    }

    /// The lengths of the summary's axes. It is broadcast wherever the mask is.
    fn summary_shape(&self, mask: Id) -> [usize; 4] {
        let shape = &self.graph[mask].shape;
        [shape[0], shape[1], shape[2].div_ceil(TILE), shape[3].div_ceil(TILE)]
    }

    fn summarize(&self, mask: Id) -> Call {
        let shape = self.summary_shape(mask);
        let sizes = self.graph[mask].shape[1..].iter().map(|&len| Operand::int(len));
        Call {
            label: "attention's mask".into(),
            source: include_str!("cuda/mask_summary.cu").into(),
            blocks: shape.iter().product(),
            threads: 256,
            shared_bytes: 0,
            operands: self
                .tensor(Some(mask), 4)
                .into_iter()
                .chain(sizes)
                .chain([Operand::Temporary(SUMMARY)])
                .collect(),
        }
    }

    /// `memory` is the output, the statistics and the terms, then the two results.
    fn launch(&self, pass: Pass, gradient: Id, memory: [Operand; 5]) -> Call {
        let settings = self.settings;
        let [batch, heads, queries, keys] = self.sizes;
        let [mask, bias, key] = self.extras;
        // Without a bias, the kernels fill the scores before they scale them.
        let unit = if settings.has_bias { 1.0 } else { settings.scale.get() };
        let fill = settings.fill.map(|fill| fill.get() / unit);
        let has_finite_fill = fill.is_some_and(f64::is_finite);
        let defines = [
            ("ELEMENT", stored_type(settings.dtype).to_owned()),
            ("PASS", (pass as usize).to_string()),
            ("WIDTH", self.width.to_string()),
            ("HAS_MASK", mask.is_some().to_string()),
            ("HAS_FINITE_FILL", has_finite_fill.to_string()),
            ("HAS_BIAS", bias.is_some().to_string()),
            ("HAS_DROPOUT", key.is_some().to_string()),
        ];
        let mut operands = Vec::new();
        for tensor in [self.inputs[0], self.inputs[1], self.inputs[2], gradient] {
            operands.extend(self.tensor(Some(tensor), 3));
        }
        operands.extend([self.tensor(bias, 4), self.tensor(key, 0)].concat());
        operands.push(mask.map_or(Operand::Value(Argument::Null), |_| Operand::Temporary(SUMMARY)));
        let summary = mask.map_or([1; 4], |mask| self.summary_shape(mask));
        let stride = |axis: usize| {
            if summary[axis] == 1 {
                0
            } else {
                SUMMARY_WORDS * summary[axis + 1..].iter().product::<usize>()
            }
        };
        operands.extend([0, 1, 2, 3].map(stride).map(Operand::int));
        operands.extend(memory);
        let [own, others] = if pass == Pass::Keys { [keys, queries] } else { [queries, keys] };
        let sections = (batch * heads * others * self.width).div_ceil(SECTION_LEN).max(1);
        let section = (batch * heads).div_ceil(sections);
        operands.extend([heads, queries, keys, section].map(Operand::int));
        let fill =
            fill.map_or(0.0, |fill| if has_finite_fill { fill.max(f32::MIN.into()) } else { fill });
        let keep = settings.keep.map_or(1.0, |keep| keep.get());
        let numbers = [settings.scale.get(), fill, keep, settings.gain.get(), settings.empty.get()];
        operands.extend(numbers.map(|number| Operand::Value(Argument::Float(number as f32))));
        let name = [
            "attention",
            "attention's gradient for queries",
            "attention's gradient for keys and values",
        ][pass as usize];
        Call {
            label: format!("{name} {batch}×{heads}×{queries}×{keys}×{}", self.width),
            source: with_defines(&defines, SOURCE),
            blocks: batch * heads * own.div_ceil(TILE),
            threads: 128,
            shared_bytes: shared_bytes(self.width, pass),
            operands,
        }
    }
}
