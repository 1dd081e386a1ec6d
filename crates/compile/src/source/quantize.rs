//! Launches the kernel that writes a matrix in FP8.

use super::{Call, Operand, with_defines};
use crate::graph::{Fp8, Graph, Id};
use crate::plan::Argument;

/// As `quantize.cu` has them.
const THREADS: usize = 256;
const TILE: usize = 128;

/// The temporaries are the scale, the matrix as it lies, and its transpose. Of the last two, it writes
/// those that are `wanted`.
pub(crate) fn quantize(graph: &Graph, id: Id, format: Fp8, wanted: [bool; 2]) -> Call {
    let node = &graph[id];
    let [rows, columns] = [node.shape[0], node.shape[1]];
    let name = match format {
        Fp8::E4M3 => "e4m3",
        Fp8::E5M2 => "e5m2",
    };
    let inputs = node.inputs.iter().map(|&input| Operand::Node(input, 0));
    let copies = [0, 1].map(|copy| match wanted[copy] {
        true => Operand::Temporary(1 + copy),
        false => Operand::Value(Argument::Null),
    });
    let sizes = [rows, columns].map(Operand::int);
    Call {
        label: format!("quantize {rows}×{columns} to {name}"),
        source: with_defines(&[("FORMAT", name.into())], include_str!("cuda/quantize.cu")),
        blocks: rows.div_ceil(TILE) * columns.div_ceil(TILE),
        threads: THREADS,
        shared_bytes: 0,
        operands: inputs.chain([Operand::Temporary(0)]).chain(copies).chain(sizes).collect(),
    }
}
