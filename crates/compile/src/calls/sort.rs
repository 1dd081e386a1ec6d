//! The kernels that sort lines, or find their first few values in sorted order, as `topk` does.

use burn_std::DType;

use super::{Call, Lines, Need, Operand, unrounded_type};
use crate::graph::{Graph, Id, Node};
use crate::plan::{Argument, BufferId, Lowering};
use crate::source::{Invocation, Parameter, stored_type, with_defines};

/// As `sort_tiles.cu` has them.
const THREADS: usize = 256;
const TILE: usize = 2048;

/// Gives the positions that sort each row, as `i32`. The node's last axis says how many are kept.
///
/// Equal values keep their order. Floats have the total order of IEEE 754, as on Burn's CPU backend.
#[derive(Debug)]
pub(crate) struct ArgSort {
    pub descending: bool,
}

impl Call for ArgSort {
    fn operands(&self, graph: &Graph, node: &Node) -> Vec<Operand> {
        vec![Operand("values", Need::Dense, unrounded_type(graph, node.inputs[0]))]
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        let (values, axis) = (graph[id].inputs[0], graph[id].shape.len() - 1);
        let lines = Lines::along(&graph[values].shape, axis);
        let sorting = Sorting { lines, kept: graph[id].shape[axis], descending: self.descending };
        let result = lowering.buffer(id);
        sorting.launch(lowering, values, result);
    }
}

pub(super) struct Sorting {
    pub lines: Lines,
    /// How many of each line's first positions are wanted.
    pub kept: usize,
    pub descending: bool,
}

impl Sorting {
    /// Sorts each tile, and then merges neighbouring runs until a line has only one. The `result` gets
    /// each line's positions side by side.
    pub fn launch(&self, lowering: &mut Lowering, values: Id, result: BufferId) {
        let Self { lines, kept, descending } = *self;
        let dtype = lowering.graph[values].dtype;
        let key_type = if dtype.size() == 8 { DType::U64 } else { DType::U32 };
        let key = ("KEY", stored_type(key_type).to_owned());
        let memory = |buffer| Parameter::Value(Argument::Memory(buffer, 0));
        // These are the keys and the positions of the runs. The last run needs no keys.
        let allocate = |lowering: &mut Lowering, span: usize| match span >= lines.len {
            true => [Parameter::Value(Argument::Null), memory(result)],
            false => [key_type, DType::I32]
                .map(|dtype| memory(lowering.temporary(lines.count() * self.pitch(span), dtype))),
        };
        let invocation = |name: &str, source, blocks, operands| Invocation {
            label: format!("{name} {lines}, keeping {kept}"),
            source,
            blocks,
            threads: THREADS,
            shared_bytes: 0,
            operands,
        };

        let mut span = lines.len.next_power_of_two().min(TILE);
        let mut runs = allocate(lowering, span);
        let defines = [
            key.clone(),
            ("ELEMENT", stored_type(dtype).into()),
            ("DESCENDING", descending.to_string()),
        ];
        let source = with_defines(&defines, include_str!("sort_tiles.cu"));
        let blocks = (lines.count() * lines.len.div_ceil(span)).div_ceil(TILE / span);
        let [span_bits, kept_bits] =
            [span, kept].map(|len| len.next_power_of_two().ilog2() as usize);
        let sizes =
            [lines.count(), lines.len, lines.inner, kept, self.pitch(span), span_bits, kept_bits];
        let operands =
            [&[Parameter::Node(values, 0)][..], &runs, &sizes.map(Parameter::int)].concat();
        lowering.launch(invocation("sort", source, blocks, operands), &[]);

        while span < lines.len {
            let merged = allocate(lowering, 2 * span);
            let source = with_defines(std::slice::from_ref(&key), include_str!("merge_runs.cu"));
            let pitches = [self.pitch(span), self.pitch(2 * span)];
            let sizes = [lines.count(), kept, kept.min(span), pitches[0], pitches[1]];
            let operands = [&runs[..], &merged, &sizes.map(Parameter::int)].concat();
            let blocks = (lines.count() * pitches[0]).div_ceil(THREADS);
            lowering.launch(invocation("merge", source, blocks, operands), &[]);
            (span, runs) = (2 * span, merged);
        }
    }

    /// How many entries a line has, when each `span` of its positions has become a run.
    fn pitch(&self, span: usize) -> usize {
        self.lines.len / span * self.kept.min(span) + self.kept.min(self.lines.len % span)
    }
}
