//! Reductions in a fixed order and the exponential, in forms that the compiler can vectorize.

use rayon::prelude::*;

use super::parallel::{TASK, add_to};

const LANES: usize = 16;

/// `e^x` to a relative 2e-7.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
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
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
fn reduce(
    a: &[f32],
    b: &[f32],
    start: f32,
    term: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let finish =
        |first| a_rest.iter().zip(b_rest).fold(first, |all, (a, b)| join(all, term(*a, *b)));
    if a.is_empty() {
        return finish(start);
    }
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    // Without this the compiler shapes the loop above after the sum below, in half-empty vectors.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[lane + half]);
        }
    }
    finish(lanes[0])
}

/// The sum of a `term` for each pair of values.
#[inline(always)]
pub(super) fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    // Blocks keep a long sum's rounding small.
    const BLOCK: usize = 4096;
    let mut total = 0.0;
    for (a, b) in a.chunks(BLOCK).zip(b.chunks(BLOCK)) {
        total += reduce(
            a,
            b,
            0.0,
            &term,
            #[inline(always)]
            |a, b| a + b,
        );
    }
    total
}

#[inline(always)]
pub(super) fn sum(values: &[f32]) -> f32 {
    sum_pairs(
        values,
        values,
        #[inline(always)]
        |value, _| value,
    )
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(
        a,
        b,
        #[inline(always)]
        |a, b| a * b,
    )
}

/// Turns scores into the powers of e that are at most 1, and gives the top score and the powers' sum.
/// Scores that are all minus infinity become zeros.
#[inline(always)]
pub(super) fn exponentiate(scores: &mut [f32]) -> (f32, f32) {
    let top = reduce(
        scores,
        scores,
        f32::MIN,
        #[inline(always)]
        |score, _| score,
        #[inline(always)]
        |a, b| if b > a { b } else { a },
    );
    for score in scores.iter_mut() {
        let power = exp(*score - top);
        // Those under e^-60 would be subnormal in later products, which is slow.
        *score = if *score - top < -60.0 { 0.0 } else { power };
    }
    (top, sum(scores))
}

/// Adds up the results of parallel tasks, in their order.
pub(super) fn sum_in_order(parts: Vec<Vec<f32>>) -> Vec<f32> {
    let mut parts = parts.into_iter();
    let mut sum = parts.next().unwrap_or_default();
    parts.for_each(|part| add_to(&mut sum, &part));
    sum
}

/// The sum of the rows of a matrix.
pub(super) fn sum_rows(matrix: &[f32], width: usize) -> Vec<f32> {
    let parts = matrix.par_chunks(TASK.next_multiple_of(width)).map(|rows| {
        let mut sums = vec![0.0; width];
        rows.chunks(width).for_each(|row| add_to(&mut sums, row));
        sums
    });
    sum_in_order(parts.collect())
}
