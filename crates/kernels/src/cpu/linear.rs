use burn::tensor::Tensor;
use rayon::prelude::*;

use super::gemm::{DEPTH, Matrix, Packed};
use super::math::sum_rows;
use super::operand::{Dense, Matrices, Outcome, result};
use super::parallel::{add_to, on_pool, zeros};
use crate::base::any_tensor::AnyTensor;

/// The rows of a product that make one task: whole tiles on every processor.
pub(super) const ROWS: usize = 48;

/// As Burn's `linear`: `weight` is inputs by outputs.
pub fn linear(input: &AnyTensor, weight: &Tensor<2>, bias: Option<&Tensor<1>>) -> Outcome {
    let [inputs, outputs] = weight.dims();
    let mut dims = input.shape().as_slice().to_vec();
    if std::mem::replace(dims.last_mut()?, outputs) != inputs {
        return None;
    }
    let (w, b, x) = (Matrices::of(weight)?, Dense::of_optional(bias, outputs)?, Dense::of(input)?);
    let rows = x.len() / inputs;
    let y = on_pool(rows * outputs, || {
        product(Matrix::new(&x, inputs), w.at(&[]), [rows, inputs, outputs], b.as_deref())
    });
    let leaves = [Some(input.clone()), Some(weight.clone().into()), bias.cloned().map(Into::into)];
    result((y, dims), leaves, move |dy, [for_x, for_w, for_b]| {
        let dy = &*dy;
        let [x_rows, dy_rows] = [Matrix::new(&x, inputs), Matrix::new(dy, outputs)];
        let (dx, (dw, db)) = rayon::join(
            || {
                for_x.then(|| {
                    product(dy_rows, w.at(&[]).transposed(), [rows, outputs, inputs], None)
                })
            },
            || {
                (
                    for_w.then(|| {
                        product(x_rows.transposed(), dy_rows, [inputs, rows, outputs], None)
                    }),
                    for_b.then(|| sum_rows(dy, outputs)),
                )
            },
        );
        vec![dx, dw, db]
    })
}

fn product(
    left: Matrix,
    right: Matrix,
    [rows, depth, columns]: [usize; 3],
    bias: Option<&[f32]>,
) -> Vec<f32> {
    let pack = |first: usize| Packed::of(right.from(first, 0), DEPTH.min(depth - first), columns);
    let blocks: Vec<_> = (0..depth).into_par_iter().step_by(DEPTH).map(pack).collect();
    let mut result = zeros(rows * columns);
    let height = if rows < 8 * ROWS { ROWS / 4 } else { ROWS };
    result.par_chunks_mut(height * columns).enumerate().for_each(|(task, target)| {
        if let Some(bias) = bias {
            target.chunks_mut(columns).for_each(|row| add_to(row, bias));
        }
        for (number, block) in blocks.iter().enumerate() {
            block.add_product(left.from(task * height, number * DEPTH), target);
        }
    });
    result
}
