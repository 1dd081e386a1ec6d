//! Has large `bf16` matrix products take their factors in FP8, each scaled by its own largest magnitude.

use burn_std::DType;

use crate::calls::quantize::Quantize;
use crate::graph::{Builder, Fp8, Graph, Id, Op, Reduction, Unary};
use crate::source::has_thread_for_each_pack;
use crate::{HashMap, HashSet, Options};

/// cuBLASLt wants rows of whole multiples of 16 bytes, whichever way a matrix is read.
const UNIT: usize = 16;

/// A matrix as it lies in memory, and whether a product takes its transpose.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    pub matrix: Id,
    pub is_transposed: bool,
}

pub(crate) fn quantize_factors(graph: &Graph, options: Options) -> Graph {
    let Some(least_len) = options.least_fp8_len else { return graph.clone() };
    let products: Vec<_> = (0..graph.nodes.len()).map(|id| factors(graph, id, least_len)).collect();
    let gradients = gradients(products.iter().flatten());
    graph.rewrite(|builder, id, new_ids| {
        let factors = products[id]?;
        let [left, right] = factors.map(|factor| gradients.contains(&factor.matrix));
        // cuBLASLt has no product of two E5M2 matrices.
        let is_gradient = [left && !right, right];
        let inputs = [0, 1].map(|side| {
            let format = if is_gradient[side] { Fp8::E5M2 } else { Fp8::E4M3 };
            let quantized = quantize(builder, new_ids[factors[side].matrix], format);
            if factors[side].is_transposed { builder.transpose(quantized) } else { quantized }
        });
        let node = &graph[id];
        Some(builder.add(node.op.clone(), &inputs, &node.shape, node.dtype))
    })
}

/// Those of a product that FP8 suits.
fn factors(graph: &Graph, id: Id, least_len: usize) -> Option<[Factor; 2]> {
    let node = &graph[id];
    let (Op::Matmul(DType::BF16), &[left, right], &[rows, columns]) =
        (&node.op, &node.inputs[..], &node.shape[..])
    else {
        return None;
    };
    let fits = |len: &usize| *len >= least_len && len.is_multiple_of(UNIT);
    let is_large = [rows, columns, graph[left].shape[1]].iter().all(fits);
    is_large.then(|| [left, right].map(|id| under_views(graph, id)))
}

fn long_axes(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&len| len > 1).collect()
}

/// Looks through transposes and axes of length 1, so that both passes of a layer share one FP8 copy.
pub(super) fn under_views(graph: &Graph, matrix: Id) -> Factor {
    let node = &graph[matrix];
    let turns = match &node.op {
        Op::Reshape if long_axes(&node.shape) == long_axes(&graph[node.inputs[0]].shape) => false,
        Op::Permute(order) => {
            let axes = order.iter().zip(&node.shape).filter(|(_, len)| **len > 1);
            !axes.map(|(axis, _)| axis).is_sorted()
        }
        _ => return Factor { matrix, is_transposed: false },
    };
    let inner = under_views(graph, node.inputs[0]);
    Factor { is_transposed: inner.is_transposed != turns, ..inner }
}

/// The matrices that need E5M2's range more than E4M3's digits. A trace doesn't say where its backward
/// pass begins, but that of `X · W` has the forms `Xᵀ · G` and `G · Wᵀ`.
fn gradients<'a>(products: impl Iterator<Item = &'a [Factor; 2]>) -> HashSet<Id> {
    let mut was_transposed = HashMap::default();
    let mut gradients = HashSet::default();
    for [left, right] in products {
        let at_first = *was_transposed.entry(right.matrix).or_insert(right.is_transposed);
        if left.is_transposed {
            gradients.insert(right.matrix);
        } else if at_first != right.is_transposed {
            gradients.insert(left.matrix);
        }
    }
    gradients
}

fn quantize(builder: &mut Builder, x: Id, format: Fp8) -> Id {
    /// What one warp reads at once.
    const WARP_WIDTH: usize = 256;
    let shape = long_axes(&builder.shape(x));
    let x = builder.reshape(x, &shape);
    // Row by row first, so that the kernel which writes the matrix can do it, even if that is a norm's.
    let width = match has_thread_for_each_pack(shape[1]) {
        true => shape[1],
        false => WARP_WIDTH.min(1 << shape[1].trailing_zeros()),
    };
    let rows = builder.reshape(x, &[builder[x].len() / width, width]);
    let magnitudes = builder.unary(Unary::Abs, rows, DType::F32);
    let of_rows = builder.reduce(Reduction::Max, magnitudes, &[1]);
    // Or the two reductions would become one.
    let of_rows = builder.unary(Unary::Again, of_rows, DType::F32);
    let largest = builder.reduce(Reduction::Max, of_rows, &[0]);
    builder.add(Op::fused(Quantize(format)), &[x, largest], &shape, DType::BF16)
}
