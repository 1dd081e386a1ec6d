//! Launches the kernels that add rows to a table, as an embedding's gradient needs.

use super::{Call, Operand, stored_type, with_defines};
use crate::graph::{Graph, Id};

const THREADS: usize = 256;
/// As `add_rows.cu` has it.
const BLOCK_COLUMNS: usize = 4 * THREADS;
/// The sum in a fixed order compares every pair of indices.
const MOST_ORDERED: usize = 1 << 15;

/// Starts the result as a copy of the table.
pub(crate) fn copy_rows(graph: &Graph, id: Id) -> Call {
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
        vec![Operand::Node(graph[id].inputs[0], 0), Operand::Node(id, 0), Operand::int(len)];
    Call {
        label: "copy".into(),
        source,
        blocks: len.div_ceil(THREADS),
        threads: THREADS,
        shared_bytes: 0,
        operands,
    }
}

pub(crate) fn add_rows(graph: &Graph, id: Id, deterministic: bool) -> Call {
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
    let memory = [id, indices, addends].map(|node| Operand::Node(node, 0));
    let (source, blocks) = match graph[indices].len() == count {
        true => (include_str!("cuda/add_rows.cu"), count * width.div_ceil(BLOCK_COLUMNS)),
        false => (include_str!("cuda/add_elements.cu"), width.div_ceil(THREADS)),
    };
    Call {
        label: format!("add {count} rows to {rows}×{width}"),
        source: with_defines(&defines, source),
        blocks,
        threads: THREADS,
        shared_bytes: 0,
        operands: [memory, [rows, width, count].map(Operand::int)].concat(),
    }
}
