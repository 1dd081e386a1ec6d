use burn::tensor::Tensor;
use rayon::prelude::*;

use super::operand::{Dense, Outcome, result};
use super::patches::Window;
use crate::cpu::parallel::{TASK, on_pool, vectorized, zeros};

/// As Burn's `max_pool2d`: the first of equal values wins, and a NaN over any number. Each window
/// must have a pixel that isn't padding.
pub fn max_pool2d(input: &Tensor<4>, kernel: [usize; 2], window: Window) -> Outcome<Tensor<4>> {
    let [batch, channels, rows, columns] = input.dims();
    let grid @ [down, across] = window.outputs([rows, columns], kernel)?;
    let pads_less =
        (0..2).all(|axis| window.padding[axis].0.max(window.padding[axis].1) < kernel[axis]);
    let x = Dense::of(input)
        .filter(|_| pads_less && window.dilation == [1; 2] && rows * columns < 1 << 30)?;
    let (area, pooled) = (rows * columns, down * across);
    let mut places = vec![0; batch * channels * pooled];
    let y = on_pool(x.len(), || {
        let mut y = zeros(places.len());
        let planes = (y.par_chunks_mut(pooled), places.par_chunks_mut(pooled), x.par_chunks(area));
        planes.into_par_iter().with_min_len(TASK.div_ceil(area)).for_each(|(y, places, x)| {
            vectorized(
                #[inline(always)]
                || pool_plane((x, columns), (y, places, grid), kernel, window),
            );
        });
        y
    });
    result((y, [batch, channels, down, across]), [Some(input.clone().into())], move |dy, _| {
        let mut dx = zeros(batch * channels * area);
        let planes = (dx.par_chunks_mut(area), places.par_chunks(pooled), dy.par_chunks(pooled));
        planes.into_par_iter().with_min_len(TASK.div_ceil(area)).for_each(|(dx, places, dy)| {
            places.iter().zip(dy).for_each(|(&place, dy)| dx[place as usize] += dy);
        });
        vec![Some(dx)]
    })
}

/// A tap at a time along each row of outputs, which needs no branches.
#[inline(always)]
fn pool_plane(
    (x, columns): (&[f32], usize),
    (y, places, [_, across]): (&mut [f32], &mut [u32], [usize; 2]),
    kernel: [usize; 2],
    Window { stride, padding: [(top, _), (left, _)], .. }: Window,
) {
    const NOWHERE: u32 = u32::MAX;
    places.fill(NOWHERE);
    let mut values = vec![0.0; across];
    for tap in 0..kernel[0] * kernel[1] {
        let (down, right) = (tap / kernel[1], tap % kernel[1]);
        let first = left.saturating_sub(right).div_ceil(stride[1]);
        let Some(start) = (first * stride[1] + right)
            .checked_sub(left)
            .filter(|&start| start < columns && first < across)
        else {
            continue;
        };
        let count = (columns - start).div_ceil(stride[1]).min(across - first);
        for (row, (y, places)) in y.chunks_mut(across).zip(places.chunks_mut(across)).enumerate() {
            let Some(line) =
                (row * stride[0] + down).checked_sub(top).filter(|line| line * columns < x.len())
            else {
                continue;
            };
            let origin = line * columns + start;
            values[..count]
                .iter_mut()
                .zip(x[origin..].chunks(stride[1]))
                .for_each(|(value, pixels)| *value = pixels[0]);
            for (step, ((y, place), &value)) in
                y[first..].iter_mut().zip(&mut places[first..]).zip(&values[..count]).enumerate()
            {
                let wins = (*place == NOWHERE) | (value > *y) | value.is_nan();
                *y = if wins { value } else { *y };
                *place = if wins { origin as u32 + step as u32 * stride[1] as u32 } else { *place };
            }
        }
    }
}
