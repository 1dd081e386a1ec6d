//! Examples of reductions, scans and sorts.

use burn::backend::ops::{BoolTensorOps, FloatTensorOps, IntTensorOps};
use burn::tensor::{DType, FloatDType, IntDType};

use super::example::{BOOL, Example, Floats, INTEGERS, plain};
use super::recorder::{Plain, Recorder as B, Tape};

/// The products of such values stay in range, however many there are.
fn near_one(t: &Example, shape: &[usize]) -> Floats {
    let signs = t.among(shape, &[-1.0, 1.0]);
    B::float_mul(t.distinct(shape, 0.98, 1.02), signs)
}

pub fn float_reductions(t: &Example) {
    const SHAPE: &[usize] = &[6, 10];
    let of_all =
        [B::float_sum, B::float_mean, B::float_prod, B::float_max, B::float_min, B::float_max_abs];
    of_all.into_iter().for_each(|reduction| t.check(reduction(t.tracked(near_one(t, SHAPE)))));
    let along_axis = [
        B::float_sum_dim,
        B::float_mean_dim,
        B::float_prod_dim,
        B::float_max_dim,
        B::float_min_dim,
        B::float_max_abs_dim,
    ];
    for reduction in along_axis {
        t.check(reduction(t.floats(SHAPE), 1));
        t.check(reduction(t.awkward(SHAPE), 0));
    }
    for reduction in [Plain::float_max, Plain::float_min, Plain::float_max_abs] {
        t.keep(reduction(plain(t.among(SHAPE, &[-3.0, 0.5, 2.0]))));
        t.keep(reduction(plain(t.awkward(SHAPE))));
    }
    t.keep(Plain::float_max_abs_dim(plain(t.awkward(SHAPE)), 1));
    t.keep(Plain::float_sum_dims(plain(t.awkward(&[3, 10, 2])), &[0, 2]));
    t.check(B::float_sum_dims(t.floats(&[3, 2, 10]), &[0, 2]));
    t.check(B::float_prod_dim(t.tracked(t.among(SHAPE, &[0.0, 0.5, -1.0, 2.0, 3.0])), 0));
    t.check(B::float_prod_dim(t.floats(&[20, 3]), 1));
    // It goes in chunks, and the last one is padded.
    t.check(B::float_prod(t.among(&[40_009], &[-1.0, 1.0])));
    for locate in [B::float_argmax, B::float_argmin] {
        t.keep(locate(t.awkward(SHAPE), 1, IntDType::I32));
    }
    for locate in [B::float_max_dim_with_indices, B::float_min_dim_with_indices] {
        let (values, positions) = locate(t.floats(SHAPE), 1, IntDType::I64);
        t.check(values);
        t.keep(positions);
    }
    for rarity in [1, 8] {
        t.keep(Plain::bool_any(t.booleans(SHAPE, rarity)));
        t.keep(Plain::bool_all(t.booleans(SHAPE, rarity)));
    }
    t.keep(Plain::float_all_dim(plain(t.awkward(SHAPE)), 0, BOOL));
    t.keep(Plain::bool_any_dim(t.booleans(SHAPE, 8), 0));
}

pub fn integer_reductions(t: &Example) {
    for dtype in INTEGERS {
        // The rows are longer than the narrowest types can count.
        let any = || t.any_integers(&[5, 300], dtype);
        let odd = B::bitwise_or_scalar(any(), 1.into());
        t.keep(B::int_prod_dim(odd, 1));
        for reduction in [B::int_sum_dim, B::int_mean_dim, B::int_max_dim] {
            t.keep(reduction(any(), 1));
        }
        t.keep(B::int_min_dim(any(), 0));
    }
    t.keep(Plain::int_max_abs_dim(t.integers(&[5, 300], DType::I16, -900..800), 1));
    t.keep(B::int_argmax(t.integers(&[15, 100], DType::U8, 0..9), 1));
}

/// The shapes give a line one thread or many, one tile or several, and whole packs or none.
pub fn scans(t: &Example) {
    let float_scans = [B::float_cumsum, B::float_cumprod, B::float_cummin, B::float_cummax];
    let integer_scans = [B::int_cumsum, B::int_cumprod, B::int_cummin, B::int_cummax];
    for (place, (of_floats, of_integers)) in float_scans.into_iter().zip(integer_scans).enumerate()
    {
        t.check(of_floats(t.floats(&[5, 7, 3]), 1));
        t.check(of_floats(t.tracked(t.among(&[5, 7, 3], &[0.0, -1.0, 0.5, 2.0])), 1));
        t.check(of_floats(t.awkward(&[35, 3]), 1));
        t.check(of_floats(t.awkward(&[5, 1, 21]), 1));
        for (shape, axis) in [(&[9, 40][..], 1), (&[2, 1301], 1), (&[150, 11], 0)] {
            t.check(of_floats(near_one(t, shape), axis));
        }
        for dtype in [INTEGERS[place], INTEGERS[7 - place]] {
            t.keep(of_integers(t.any_integers(&[3, 44], dtype), 1));
        }
    }
    for dtype in [FloatDType::F16, FloatDType::BF16] {
        let x = B::float_cast(t.among(&[3, 44], &[-1.0, 0.5, 2.0]), dtype);
        t.check(B::float_cumsum(x, 1));
    }
    // Burn's fusion spells `arange` in this way.
    t.keep(B::int_cumsum(B::int_ones([3, 44].into(), &Tape, IntDType::I32), 1));
}

/// These lines are cut into chunks. The last line's chunks have several tiles.
pub fn long_scans(t: &Example) {
    t.check(B::float_cumsum(t.among(&[3, 9001], &[-1.0, 0.25, 1.0]), 1));
    t.check(B::float_cummax(t.distinct(&[2, 2500, 5], -2.0, 2.0), 1));
    t.keep(B::int_cumsum(t.any_integers(&[1_100_004], DType::I32), 0));
}

/// Burn leaves the order of equal values open, so positions are compared only where there are no ties.
pub fn sorts(t: &Example) {
    // A block takes many lines, or one, or only a part of one.
    let cases =
        [(&[300, 8][..], 1, 2), (&[3, 37, 4], 1, 5), (&[2, 1500], 1, 1), (&[2, 6200], 1, 70)];
    for (shape, axis, k) in cases {
        let x = t.floats(shape);
        let (values, positions) =
            Plain::float_topk_with_indices(plain(x.clone()), axis, k, IntDType::I32);
        [values, positions].into_iter().for_each(|result| t.keep(result));
        t.check(B::float_topk(x, axis, k));
    }
    t.keep(B::float_argtopk(t.distinct(&[9000], -2.0, 2.0), 0, 3000, IntDType::I64));
    t.check(B::float_topk(t.awkward(&[9, 30]), 1, 30));
    for dtype in [DType::I8, DType::U16, DType::I32, DType::I64, DType::U64] {
        t.keep(Plain::int_topk(t.any_integers(&[3, 700], dtype), 1, 9));
    }
    t.keep(Plain::int_topk(t.any_integers(&[4100], DType::I64), 0, 4100));
    for descending in [false, true] {
        let (values, positions) =
            B::float_sort_with_indices(t.floats(&[9, 30]), 0, descending, IntDType::I32);
        t.check(values);
        t.keep(positions);
        t.keep(B::float_argsort(t.distinct(&[9, 30], -2.0, 2.0), 1, descending, IntDType::I32));
        t.keep(B::int_sort(t.any_integers(&[9, 30], DType::U8), 1, descending));
    }
}
