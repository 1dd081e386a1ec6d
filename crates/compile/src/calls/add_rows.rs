//! The kernels that add rows to a table, as an embedding's gradient needs.

use burn_std::DType;

use super::{Call, Need, Operand};
use crate::graph::{Graph, Id, Node, Op};
use crate::plan::Lowering;
use crate::source::{Invocation, Parameter, stored_type, with_defines};

const THREADS: usize = 256;
/// As `add_rows.cu` has it.
const BLOCK_COLUMNS: usize = 4 * THREADS;
/// The sum in a fixed order compares every pair of indices.
const MOST_ORDERED: usize = 1 << 15;

#[derive(Debug)]
pub(super) struct AddRows;

impl Call for AddRows {
    fn operands(&self, graph: &Graph, node: &Node) -> Vec<Operand> {
        let own = |place: usize| graph[node.inputs[place]].dtype;
        // Rows that are yet to be computed needn't be rounded on their way to an `f32` sum.
        let is_computed = graph[graph.base(node.inputs[2])].op.is_inline();
        let rows = if is_computed { DType::F32 } else { own(2) };
        let dtypes = [("table", DType::F32), ("indices", own(1)), ("rows", rows)];
        dtypes.map(|(name, dtype)| Operand(name, Need::Dense, dtype)).into()
    }

    /// It adds in place, or to a copy if anything else needs the table as it was.
    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        let table = graph[id].inputs[0];
        let is_lone = |node: Id| {
            lowering.users[node].len() == 1 && graph.outputs.iter().all(|output| output.0 != node)
        };
        let mut chain = std::iter::successors(Some(table), |&node| {
            graph[node].op.is_view().then(|| graph[node].inputs[0])
        });
        let is_own = matches!(graph[graph.base(table)].op, Op::Store | Op::AddRows);
        if is_own
            && chain.all(is_lone)
            && !graph[id].inputs[1..].iter().any(|&other| graph.base(other) == graph.base(table))
        {
            lowering.overwrite(table, id);
        } else {
            lowering.launch(copy_rows(graph, id), &[]);
        }
        lowering.launch(add_rows(graph, id, lowering.options.deterministic), &[]);
    }
}

/// Starts the result as a copy of the table.
fn copy_rows(graph: &Graph, id: Id) -> Invocation {
    let len = graph[id].len();
    let source = format!(
        "KERNEL({THREADS}) kernel(const float* from, float* to, int len) {{
BEGIN;
const unsigned at = blockIdx.x * {THREADS} + threadIdx.x;
if (at < len) to[at] = from[at];
}}
"
    );
    let operands =
        vec![Parameter::Node(graph[id].inputs[0], 0), Parameter::Node(id, 0), Parameter::int(len)];
    Invocation {
        label: "copy".into(),
        source,
        blocks: len.div_ceil(THREADS),
        threads: THREADS,
        shared_bytes: 0,
        operands,
    }
}

fn add_rows(graph: &Graph, id: Id, deterministic: bool) -> Invocation {
    let node = &graph[id];
    let [indices, addends] = [node.inputs[1], node.inputs[2]];
    let rows = node.shape[0];
    let width = node.len() / rows;
    let count = graph[addends].len() / width;
    let defines = [
        ("INDEX", stored_type(graph[indices].dtype).into()),
        ("ELEMENT", stored_type(graph[addends].dtype).into()),
        ("ORDERED", (deterministic || count <= MOST_ORDERED).to_string()),
    ];
    let memory = [id, indices, addends].map(|node| Parameter::Node(node, 0));
    let (source, blocks) = match graph[indices].len() == count {
        true => (include_str!("add_rows.cu"), count * width.div_ceil(BLOCK_COLUMNS)),
        false => (include_str!("add_elements.cu"), width.div_ceil(THREADS)),
    };
    Invocation {
        label: format!("add {count} rows to {rows}×{width}"),
        source: with_defines(&defines, source),
        blocks,
        threads: THREADS,
        shared_bytes: 0,
        operands: [memory, [rows, width, count].map(Parameter::int)].concat(),
    }
}
