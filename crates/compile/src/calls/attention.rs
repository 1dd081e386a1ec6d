//! The fused attention kernels, for `passes::attention`.

use burn_std::DType;

use super::{Call, Need, Operand};
use crate::graph::{Builder, Graph, Id, Node, Number};
use crate::passes::strided;
use crate::plan::{Argument, Lowering};
use crate::source::{Invocation, Parameter, stored_type, with_defines};

/// The side of a tile of scores, as `attention.cu` has it.
const TILE: usize = 64;
/// The words that `mask_summary.cu` writes for a tile.
const SUMMARY_WORDS: usize = 257;
const SOURCE: &str = concat!(include_str!("attention_tiles.cu"), include_str!("attention.cu"));
const WIDEST: usize = 256;
/// For wider heads, the gradients of the keys and of the values don't both fit a thread's registers.
const MOST_BYTES_FOR_BOTH: usize = 256;
/// Heads go in sections, whose keys have about this many elements. With their values they stay in the cache.
const SECTION_LEN: usize = 3 << 21;
/// The places of the temporaries: the summary of the mask, each query's terms of the backward pass,
/// and any results that nothing reads.
const SUMMARY: usize = 0;
const TERMS: usize = 1;
const RESULTS: usize = 2;

/// `dropout(softmax(fill(scale · q · kᵀ) + bias)) · v`.
///
/// Its inputs are the queries, keys and values, then its [`extras`](Self::extras). Neighbouring heads
/// of queries share their keys and values if those have fewer heads. Its results are the
/// output as `[batch, queries, heads, width]`, and each query's softmax statistics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Attention {
    pub dtype: DType,
    /// Above 0.
    pub scale: Number,
    /// What a mask's true places score, if there is a mask.
    pub fill: Option<Number>,
    pub has_bias: bool,
    /// The chance that a weight is kept, if any are dropped.
    pub keep: Option<Coefficient>,
    /// What the weights are multiplied by.
    pub gain: Coefficient,
    /// The output of a query whose scores are all minus infinity: 0 or NaN.
    pub empty: Number,
}

/// A number of the dropout, whose rate may follow a schedule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Coefficient {
    Constant(Number),
    /// It is the run's scalar of this number.
    Scalar(usize),
}

impl Coefficient {
    fn argument(self) -> Argument {
        match self {
            Self::Constant(number) => Argument::Float(number.get() as f32),
            Self::Scalar(number) => Argument::FloatScalar(number),
        }
    }
}

impl Attention {
    /// Whether there is an input for the mask, the bias and the dropout's key.
    pub fn extras(&self) -> [bool; 3] {
        [self.fill.is_some(), self.has_bias, self.keep.is_some()]
    }
}

/// It takes the attention's inputs, its two results and the output's gradient. It gives the gradients
/// of the queries, keys and values, laid out as the output is, and then that of the scores.
#[derive(Debug)]
pub(crate) struct AttentionGradient(pub Attention);

impl Call for Attention {
    fn operands(&self, _: &Graph, _: &Node) -> Vec<Operand> {
        let rows = |name| Operand(name, Need::AlignedRows, self.dtype);
        let mut operands = vec![rows("queries"), rows("keys"), rows("values")];
        let extras = [
            Operand("mask", Need::Strided, Builder::BOOL),
            Operand("bias", Need::Strided, DType::F32),
            Operand("dropout_key", Need::Dense, DType::I32),
        ];
        for (extra, is_there) in extras.into_iter().zip(self.extras()) {
            if is_there {
                operands.push(extra);
            }
        }
        operands
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        launch_all(lowering, id, self);
    }
}

impl Call for AttentionGradient {
    fn operands(&self, graph: &Graph, node: &Node) -> Vec<Operand> {
        let mut operands = self.0.operands(graph, node);
        operands.extend([
            Operand("output", Need::Dense, self.0.dtype),
            Operand("statistics", Need::Dense, DType::F32),
            Operand("gradient", Need::AlignedRows, self.0.dtype),
        ]);
        operands
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        launch_all(lowering, id, &self.0);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Forward,
    Queries,
    /// It gives the keys' gradient, the values' gradient, or both.
    Keys([bool; 2]),
}

/// Two stages, each of two tiles and of 16 bytes for each query, and the block's own tiles.
fn shared_bytes(width: usize, dtype: DType, stage: Stage) -> usize {
    let tiles = if stage == Stage::Forward { 5 } else { 6 };
    TILE * (tiles * (width * dtype.size()).next_multiple_of(128) + 2 * 16)
}

/// Whether the kernels cover heads of this width.
pub(crate) fn attention_fits(width: usize, dtype: DType, most_shared_bytes: usize) -> bool {
    width.is_multiple_of(8)
        && width <= WIDEST
        && shared_bytes(width, dtype, Stage::Keys([true; 2])) <= most_shared_bytes
}

/// Launches the kernels of an attention or of its gradient.
fn launch_all(lowering: &mut Lowering, id: Id, settings: &Attention) {
    let graph = lowering.graph;
    let results = [0, 1, 2, 3].map(|index| lowering.result(id, index));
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
        saves_slopes: results[3].is_some(),
    };
    let result = |place: usize| {
        results[place]
            .map_or(Parameter::Temporary(RESULTS + place), |node| Parameter::Node(node, 0))
    };
    let null = Parameter::Value(Argument::Null);

    let summary = extras[0].map(|mask| (mask, problem.summarize(mask)));
    let tiles = summary.as_ref().map_or(0, |(_, call)| call.blocks);
    let mut calls = Vec::new();
    let [of_queries, of_keys] =
        [queries, keys].map(|len| (batch * heads * len * width, settings.dtype));
    let statistics = (2 * batch * heads * queries, DType::F32);
    let terms = (4 * batch * heads * queries.next_multiple_of(TILE), DType::F32);
    let [first, second, third] = match rest.collect::<Vec<_>>()[..] {
        [output, statistics, gradient] => {
            let saved = [output, statistics].map(|node| Parameter::Node(node, 0));
            let (terms, slopes) = (Parameter::Temporary(TERMS), results[3].map(|_| result(3)));
            let memory = [saved[0], saved[1], terms, result(0), slopes.unwrap_or(null)];
            calls.push(problem.launch(Stage::Queries, gradient, memory));
            let launches: &[_] = match width * settings.dtype.size() <= MOST_BYTES_FOR_BOTH {
                true => &[[true; 2]],
                false => &[[true, false], [false, true]],
            };
            for &gives in launches {
                let memory = [null, null, terms, result(1), result(2)];
                calls.push(problem.launch(Stage::Keys(gives), gradient, memory));
            }
            [of_queries, of_keys, of_keys]
        }
        _ => {
            calls.push(problem.launch(
                Stage::Forward,
                node.inputs[0],
                [null, result(1), null, result(0), null],
            ));
            [of_queries, statistics, statistics]
        }
    };
    let temporaries = [(tiles * SUMMARY_WORDS, DType::I32), terms, first, second, third];
    let mut temporaries = temporaries.map(|(len, dtype)| lowering.temporary(len, dtype));
    // All attentions with the same mask share one summary of it.
    if let Some((mask, summarize)) = summary {
        let shared =
            *lowering.companions.entry(("mask summary", mask)).or_insert(temporaries[SUMMARY]);
        if shared == temporaries[SUMMARY] {
            lowering.launch(summarize, &temporaries);
        }
        temporaries[SUMMARY] = shared;
    }
    calls.into_iter().for_each(|call| lowering.launch(call, &temporaries));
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
    /// Whether anything reads the scores' gradient.
    saves_slopes: bool,
}

impl Problem<'_> {
    /// A pointer, and the strides of the first axes.
    fn tensor(&self, id: Option<Id>, axes: usize) -> Vec<Parameter> {
        let view = id.map(|id| strided(self.graph, id).expect("the operands have been laid out"));
        let start = view.as_ref().map_or(Parameter::Value(Argument::Null), |view| {
            Parameter::Node(view.base, view.offset)
        });
        let stride =
            |axis: usize| Parameter::int(view.as_ref().map_or(0, |view| view.strides[axis]));
        [start].into_iter().chain((0..axes).map(stride)).collect()
    }

    /// The lengths of the summary's axes. It is broadcast wherever the mask is.
    fn summary_shape(&self, mask: Id) -> [usize; 4] {
        let shape = &self.graph[mask].shape;
        [shape[0], shape[1], shape[2].div_ceil(TILE), shape[3].div_ceil(TILE)]
    }

    fn summarize(&self, mask: Id) -> Invocation {
        let shape = self.summary_shape(mask);
        let sizes = self.graph[mask].shape[1..].iter().map(|&len| Parameter::int(len));
        Invocation {
            label: "attention's mask".into(),
            source: include_str!("mask_summary.cu").into(),
            blocks: shape.iter().product(),
            threads: 256,
            shared_bytes: 0,
            operands: self
                .tensor(Some(mask), 4)
                .into_iter()
                .chain(sizes)
                .chain([Parameter::Temporary(SUMMARY)])
                .collect(),
        }
    }

    /// `memory` is the output, the statistics and the terms, then the two results.
    fn launch(&self, stage: Stage, gradient: Id, memory: [Parameter; 5]) -> Invocation {
        let settings = self.settings;
        let [batch, heads, queries, keys] = self.sizes;
        let [mask, bias, key] = self.extras;
        // Without a bias, the kernels fill the scores before they scale them.
        let unit = if settings.has_bias { 1.0 } else { settings.scale.get() };
        let fill = settings.fill.map(|fill| fill.get() / unit);
        let has_finite_fill = fill.is_some_and(f64::is_finite);
        let (pass, name, [gives_first, gives_second]) = match stage {
            Stage::Forward => (0, "attention", [true, false]),
            Stage::Queries => (1, "attention's gradient for queries", [true, self.saves_slopes]),
            Stage::Keys(gives @ [true, false]) => (2, "attention's gradient for keys", gives),
            Stage::Keys(gives @ [false, _]) => (2, "attention's gradient for values", gives),
            Stage::Keys(gives) => (2, "attention's gradient for keys and values", gives),
        };
        let defines = [
            ("ELEMENT", stored_type(settings.dtype).to_owned()),
            ("IS_F32", u8::from(settings.dtype == DType::F32).to_string()),
            ("PASS", pass.to_string()),
            ("GIVES_FIRST", gives_first.to_string()),
            ("GIVES_SECOND", gives_second.to_string()),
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
        operands
            .push(mask.map_or(Parameter::Value(Argument::Null), |_| Parameter::Temporary(SUMMARY)));
        let summary = mask.map_or([1; 4], |mask| self.summary_shape(mask));
        let stride = |axis: usize| {
            if summary[axis] == 1 {
                0
            } else {
                SUMMARY_WORDS * summary[axis + 1..].iter().product::<usize>()
            }
        };
        operands.extend([0, 1, 2, 3].map(stride).map(Parameter::int));
        operands.extend(memory);
        let [own, others] = if pass == 2 { [keys, queries] } else { [queries, keys] };
        let sections = (batch * heads * others * self.width).div_ceil(SECTION_LEN).max(1);
        let section = (batch * heads).div_ceil(sections);
        let group = heads / self.graph[self.inputs[1]].shape[1];
        operands.extend([heads, group, queries, keys, section].map(Parameter::int));
        let fill =
            fill.map_or(0.0, |fill| if has_finite_fill { fill.max(f32::MIN.into()) } else { fill });
        let keep = settings.keep.map_or(Argument::Float(1.0), Coefficient::argument);
        let [scale, fill, empty] = [settings.scale.get(), fill, settings.empty.get()]
            .map(|number| Argument::Float(number as f32));
        operands.extend([scale, fill, keep, settings.gain.argument(), empty].map(Parameter::Value));
        Invocation {
            label: format!("{name} {batch}×{heads}×{queries}×{keys}×{}", self.width),
            source: with_defines(&defines, SOURCE),
            blocks: batch * heads * own.div_ceil(TILE),
            threads: 128,
            shared_bytes: shared_bytes(self.width, settings.dtype, stage),
            operands,
        }
    }
}
