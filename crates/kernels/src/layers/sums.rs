//! Reductions in a fixed order that the compiler can vectorize.

const LANES: usize = 16;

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
        let power = crate::cpu::rows::exp(*score - top);
        // Those under e^-60 would be subnormal in later products, which is slow.
        *score = if *score - top < -60.0 { 0.0 } else { power };
    }
    (top, sum(scores))
}
