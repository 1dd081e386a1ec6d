use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::hint::select_unpredictable;

use rayon::prelude::*;

use super::math::{exp, sigmoid};
use super::operand::{Dense, Outcome, result};
use super::parallel::{TASK, mapped, on_pool, vectorized, zeros};
use crate::base::any_tensor::AnyTensor;

/// As Burn's `gelu`, to an absolute 1e-7 times the input.
pub fn gelu(input: &AnyTensor) -> Outcome {
    pointwise(
        input,
        #[inline(always)]
        |x| {
            // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun.
            const TERMS: [f32; 5] =
                [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6];
            let bell = if x.abs() > 11.0 { 0.0 } else { exp(-0.5 * x * x) };
            let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
            let tail = 0.5 * bell * TERMS.iter().fold(0.0, |sum, term| (sum + term) * t);
            let below = if x < 0.0 { tail } else { 1.0 - tail };
            (x * below, below + x * bell * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
        },
    )
}

/// As Burn's `silu`.
pub fn silu(input: &AnyTensor) -> Outcome {
    pointwise(
        input,
        #[inline(always)]
        |x| {
            let gate = if x < -60.0 { 0.0 } else { sigmoid(x) };
            (x * gate, gate * (1.0 + x * (1.0 - gate)))
        },
    )
}

/// As Burn's `relu`, which keeps a NaN and its gradient.
pub fn relu(input: &AnyTensor) -> Outcome {
    let passed = |value: f32, x: f32| select_unpredictable(x <= 0.0, 0.0, value);
    let x = Dense::of(input)?;
    let y = on_pool(x.len(), || mapped(&x, |x| passed(x, x)));
    result((y, input.shape()), [Some(input.clone())], move |dy, _| {
        let dx = dy.changed(TASK, |number, dy| {
            dy.iter_mut().zip(&x[number * TASK..]).for_each(|(dy, x)| *dy = passed(*dy, *x));
        });
        vec![Some(dx)]
    })
}

/// `function` gives a value and its slope. The backward pass calls it again, so only the input is kept.
fn pointwise(
    input: &AnyTensor,
    function: impl Fn(f32) -> (f32, f32) + Send + Sync + 'static,
) -> Outcome {
    let x = Dense::of(input)?;
    let y = on_pool(x.len(), || {
        let mut y = zeros(x.len());
        y.par_chunks_mut(TASK).zip(x.par_chunks(TASK)).for_each(|(y, x)| {
            vectorized!({
                for (y, x) in y.iter_mut().zip(x) {
                    *y = function(*x).0;
                }
            });
        });
        y
    });
    result((y, input.shape()), [Some(input.clone())], move |dy, _| {
        let dx = dy.changed(TASK, |task, dy| {
            let x = &x[task * TASK..];
            vectorized!({
                for (dy, x) in dy.iter_mut().zip(x) {
                    *dy *= function(*x).1;
                }
            });
        });
        vec![Some(dx)]
    })
}
