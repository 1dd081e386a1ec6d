//! Finds the values that are rounded to whole numbers, as the coordinates of `grid_sample_2d` are.
//! `bf16` holds a coordinate of 200 only to the nearest pixel, so they must stay in `f32`.

use crate::graph::{Graph, Op, UNDECIDED, Unary};

/// For each node, whether its type is open and it leads to such a rounding by pointwise operations.
pub(super) fn find(graph: &Graph) -> Vec<bool> {
    let mut leads = vec![false; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let rounds = match node.op {
            Op::Unary(Unary::Call(name)) => ["floorf", "ceilf", "rintf", "truncf"].contains(&name),
            Op::Cast => node.dtype.is_int() || node.dtype.is_uint(),
            _ => false,
        };
        if rounds || (leads[id] && node.op.is_inline() && node.dtype.is_float()) {
            node.inputs.iter().for_each(|&input| leads[input] = true);
        }
        leads[id] &= node.dtype == UNDECIDED && !node.op.is_view();
    }
    leads
}

#[test]
fn a_coordinate_that_comes_from_a_product_stays_f32() {
    use burn_std::DType::{BF16, F32};

    use crate::graph::Binary;

    const SHAPE: &[usize] = &[16, 16];
    let after = super::choose_types(&crate::snapshots::graph([(F32, SHAPE)], |b, [x]| {
        let grid = b.add(Op::Matmul(BF16), &[x, x], SHAPE, BF16);
        let shifted = b.with_constant(Binary::Add, grid, 1.0, UNDECIDED);
        let coordinate = b.with_constant(Binary::Mul, shifted, 100.0, UNDECIDED);
        let floor = b.unary(Unary::Call("floorf"), coordinate, UNDECIDED);
        let fraction = b.binary(Binary::Sub, coordinate, floor, UNDECIDED);
        vec![floor, b.add(Op::Matmul(BF16), &[fraction, x], SHAPE, BF16)]
    }));
    let coordinate = &after[after[after.outputs[0].0].inputs[0]];
    assert_eq!([coordinate.dtype, after[coordinate.inputs[0]].dtype], [F32; 2]);
}
