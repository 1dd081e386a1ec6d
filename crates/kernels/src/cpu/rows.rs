//! Operations along the last axis: norms, sums and softmax.

use rayon::prelude::*;

use super::parallel::{TASK, add_to, vectorized, zeros};
use crate::engine::NormForm;

/// Vectors shorter than this are divided by it instead, as in PyTorch's `normalize`.
const MIN_LENGTH: f32 = 1e-12;

fn task_len(width: usize) -> usize {
    (TASK / 4).next_multiple_of(width)
}

/// `e^x` to a relative 2e-7, in a form that the compiler can vectorize.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5 · 2^23 rounds to an integer, and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let x = x.clamp(-87.0, 88.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    // ln 2 in two parts, of which the first multiplies exactly.
    let rest = x - power * (355.0 / 512.0) + power * 2.121_944_4e-4;
    let series = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(0.0, |sum, factorial| sum * rest + 1.0 / factorial);
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum();
    let halves: [f32; 4] = std::array::from_fn(|lane| sums[lane] + sums[lane + 4]);
    (halves[0] + halves[2]) + (halves[1] + halves[3]) + rest
}

pub(crate) fn sum_in_order(parts: Vec<Vec<f32>>) -> Vec<f32> {
    let add = |mut sum: Vec<f32>, part: Vec<f32>| {
        add_to(&mut sum, &part);
        sum
    };
    parts.into_iter().reduce(add).unwrap_or_default()
}

#[inline(always)]
fn sum_rows(x: &[f32], width: usize) -> Vec<f32> {
    let mut sums = vec![0.0; width];
    x.chunks(width).for_each(|row| add_to(&mut sums, row));
    sums
}

pub(crate) fn channel_sums(x: &[f32], channels: usize) -> Vec<f32> {
    sum_in_order(x.par_chunks(4 * task_len(channels)).map(|x| sum_rows(x, channels)).collect())
}

/// `gamma · √channels`, repeated to a task's length so that loops needn't stop at each pixel.
fn gains(gamma: &[f32]) -> Vec<f32> {
    let root = (gamma.len() as f32).sqrt();
    gamma.iter().map(|gamma| gamma * root).cycle().take(task_len(gamma.len())).collect()
}

/// Writes each row over its length to `units`, and returns the lengths.
#[inline(always)]
fn normalize(x: &[f32], units: &mut [f32], width: usize, form: NormForm) -> Vec<f32> {
    let mut lengths = vec![0.0; x.len() / width];
    lengths.iter_mut().zip(x.chunks(width)).for_each(|(length, row)| *length = dot(row, row));
    lengths.iter_mut().for_each(|length| *length = (*length + form.added_to_squares).sqrt());
    for ((unit, row), length) in units.chunks_mut(width).zip(x.chunks(width)).zip(&lengths) {
        let shrink = length.max(MIN_LENGTH).recip();
        unit.iter_mut().zip(row).for_each(|(unit, value)| *unit = value * shrink);
    }
    lengths
}

pub(super) fn norm(x: &[f32], gamma: &[f32], form: NormForm) -> Vec<f32> {
    let gains = gains(gamma);
    let mut y = zeros(x.len());
    y.par_chunks_mut(gains.len()).zip(x.par_chunks(gains.len())).for_each(|(y, x)| {
        vectorized(
            #[inline(always)]
            || {
                normalize(x, y, gamma.len(), form);
                for (y, gain) in y.iter_mut().zip(&gains) {
                    *y *= gain;
                    *y *= if form.silu { sigmoid(*y) } else { 1.0 };
                }
            },
        );
    });
    y
}

pub(super) fn norm_gradients(
    dy: &[f32],
    x: &[f32],
    gamma: &[f32],
    form: NormForm,
) -> (Vec<f32>, Vec<f32>) {
    let width = gamma.len();
    let gains = gains(gamma);
    let mut dx = zeros(x.len());
    let task = gains.len();
    let root = (width as f32).sqrt();
    let tasks = dx.par_chunks_mut(task).zip(x.par_chunks(task)).zip(dy.par_chunks(task));
    let d_gammas = tasks.map(|((dx, x), dy)| {
        vectorized(
            #[inline(always)]
            || {
                let mut units = vec![0.0; x.len()];
                let mut d_gains = dy.to_vec();
                let lengths = normalize(x, &mut units, width, form);
                for (((d_unit, d_gain), unit), gain) in
                    dx.iter_mut().zip(&mut d_gains).zip(&units).zip(&gains)
                {
                    let normed = unit * gain;
                    let gate = sigmoid(unit * gain);
                    let d_normed = *d_gain
                        * if form.silu { gate * (1.0 + normed * (1.0 - gate)) } else { 1.0 };
                    *d_unit = d_normed * gain;
                    *d_gain = d_normed * unit * root;
                }
                for ((dx, unit), length) in
                    dx.chunks_mut(width).zip(units.chunks(width)).zip(lengths)
                {
                    // Only the part across the vector changes its direction.
                    let along = if length > MIN_LENGTH { dot(dx, unit) } else { 0.0 };
                    let shrink = length.max(MIN_LENGTH).recip();
                    dx.iter_mut()
                        .zip(unit)
                        .for_each(|(dx, unit)| *dx = (*dx - unit * along) * shrink);
                }
                sum_rows(&d_gains, width)
            },
        )
    });
    let d_gamma = sum_in_order(d_gammas.collect());
    (dx, d_gamma)
}

pub(super) fn softmax(scores: &[f32], width: usize) -> Vec<f32> {
    let mut probs = scores.to_vec();
    probs.par_chunks_mut(task_len(width)).for_each(|rows| {
        vectorized(
            #[inline(always)]
            || {
                for row in rows.chunks_mut(width) {
                    let top = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                    // Probabilities under e^-60 would be subnormal in later products, which is slow.
                    row.iter_mut().for_each(|score| {
                        *score = if *score - top < -60.0 { 0.0 } else { exp(*score - top) }
                    });
                    let shrink = row.iter().sum::<f32>().recip();
                    row.iter_mut().for_each(|prob| *prob *= shrink);
                }
            },
        );
    });
    probs
}

pub(super) fn softmax_gradient(y: &[f32], dy: &[f32], width: usize) -> Vec<f32> {
    let mut d_scores = dy.to_vec();
    for (row, y) in d_scores.chunks_mut(width).zip(y.chunks(width)) {
        let mean = dot(row, y);
        row.iter_mut().zip(y).for_each(|(gradient, y)| *gradient = y * (*gradient - mean));
    }
    d_scores
}
