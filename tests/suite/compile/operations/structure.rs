//! Examples of views, padding, gathers, scatters and empty tensors.

use burn::backend::ops::{BoolTensorOps, FloatTensorOps, IntTensorOps};
use burn::tensor::IndexingUpdateOp::{self, Add, Assign, Max, Min, Mul};
use burn::tensor::ops::PadMode;
use burn::tensor::{DType, FloatDType, Slice};
use burn_ir::{BaseOperationIr, GatherNdOpIr, OperationIr, ScatterNdOpIr};
use burn_router::RouterClient;

use super::example::{BOOL, Exact, Example, plain};
use super::recorder::{Plain, Recorder as B, Tape};

const UPDATES: [IndexingUpdateOp; 5] = [Assign, Add, Mul, Min, Max];

fn slice(start: isize, end: isize, step: isize) -> Slice {
    Slice::new(start, Some(end), step)
}

/// Burn's router lacks this operation and the next, but its fusion has them.
fn int_gather_nd(table: Exact, tuples: Exact) -> Exact {
    let op = GatherNdOpIr::create(table.into_ir(), tuples.into_ir(), || Tape.create_empty_handle());
    Tape.register(OperationIr::BaseInt(BaseOperationIr::GatherNd(op))).remove(0)
}

fn int_scatter_nd(table: Exact, tuples: Exact, values: Exact, update: IndexingUpdateOp) -> Exact {
    let [table, tuples, values] = [table, tuples, values].map(Exact::into_ir);
    let op = ScatterNdOpIr::create(table, tuples, values, update, || Tape.create_empty_handle());
    Tape.register(OperationIr::BaseInt(BaseOperationIr::ScatterNd(op))).remove(0)
}

pub fn views(t: &Example) {
    let x = || t.floats(&[2, 3, 8]);
    t.check(B::float_reshape(B::float_swap_dims(x(), 0, 1), [6, 8].into()));
    t.check(B::float_flip(B::float_permute(x(), &[2, 0, 1]), &[0, 2]));
    t.check(B::float_expand(t.floats(&[2, 1, 8]), [2, 3, 8].into()));
    t.check(B::float_repeat_dim(t.floats(&[2, 3, 4]), 2, 2));
    t.check(B::float_cat(vec![t.floats(&[2, 1, 8]), t.floats(&[2, 2, 8])], 1));
    t.check(B::float_cat((0..19).map(|part| t.floats(&[2, 1 + part % 3])).collect(), 1));
    for (axis, size, step) in [(2, 3, 2), (2, 4, 4), (2, 2, 3), (1, 2, 1), (0, 2, 5)] {
        t.check(B::float_unfold(x(), axis, size, step));
    }
    t.check(B::float_unfold(t.floats(&[2, 41, 3]), 1, 11, 2));
    t.check(B::float_unfold(B::float_unfold(t.floats(&[2, 9, 9]), 1, 3, 2), 2, 3, 2));
    t.keep(B::int_unfold(t.any_integers(&[3, 9], DType::I16), 1, 4, 2));
    t.keep(B::bool_unfold(t.booleans(&[3, 9], 2), 1, 4, 2));
    // A value of `empty` is unspecified until it is assigned.
    let whole = [slice(0, 6, 1), slice(0, 8, 1)];
    let empty = B::float_empty([6, 8].into(), &Tape, FloatDType::F32);
    t.check(B::float_slice_assign(empty, &whole, t.floats(&[6, 8])));
}

pub fn stepped_slices(t: &Example) {
    const SHAPE: &[usize] = &[7, 16];
    let steps = [
        ([slice(0, 7, 1), slice(1, 16, 2)], [7, 8]),
        ([slice(1, 7, 3), slice(2, 15, 4)], [2, 4]),
        ([slice(0, 7, -1), slice(0, 16, 1)], [7, 16]),
        ([slice(1, 6, -2), slice(3, 14, -3)], [3, 4]),
        ([slice(2, 4, 5), slice(0, 16, 5)], [1, 4]),
    ];
    for (slices, lens) in steps {
        t.check(B::float_slice(t.floats(SHAPE), &slices));
        t.check(B::float_slice_assign(t.floats(SHAPE), &slices, t.floats(&lens)));
        let [base, patch] = [SHAPE, &lens].map(|shape| t.any_integers(shape, DType::U8));
        t.keep(B::int_slice_assign(base, &slices, patch));
    }
    let (slices, lens) = steps[3];
    t.keep(B::bool_slice_assign(t.booleans(SHAPE, 2), &slices, t.booleans(&lens, 2)));
}

pub fn padding(t: &Example) {
    for mode in [PadMode::Reflect, PadMode::Edge, PadMode::Constant(3.0)] {
        let padding = [(0, 0), (3, 1), (0, 4)];
        t.check(B::float_pad(t.floats(&[2, 4, 5]), &padding, mode));
        t.keep(Plain::int_pad(t.any_integers(&[2, 4, 5], DType::I8), &padding, mode));
        t.keep(Plain::float_pad(plain(t.awkward(&[2, 4, 5])), &padding, mode));
    }
    t.keep(Plain::int_pad(t.any_integers(&[1, 2], DType::I32), &[(2, 3), (9, 0)], PadMode::Edge));
}

pub fn gathers(t: &Example) {
    const SHAPE: &[usize] = &[4, 5, 6];
    t.check(B::float_gather(1, t.floats(SHAPE), t.indices(&[4, 9, 6], 5)));
    t.check(B::float_select(t.floats(SHAPE), 2, t.integers(&[9], DType::U8, 0..6)));
    for tuples in [&[7, 1][..], &[2, 4, 2], &[40, 3]] {
        t.check(B::float_gather_nd(t.floats(SHAPE), t.indices(tuples, 4)));
    }
    let table = t.any_integers(SHAPE, DType::I16);
    t.keep(int_gather_nd(table, t.integers(&[40, 3], DType::I64, 0..4)));
    // The axis has more positions than the indices' type can count.
    t.check(B::float_gather(1, t.floats(&[3, 300]), t.integers(&[3, 1], DType::U8, 0..40)));
    t.check(B::float_gather_nd(t.floats(&[20, 20]), t.integers(&[9, 2], DType::I8, 0..20)));
}

/// One value for each line, a few, and many take different kernels. Most indices are repeated.
pub fn float_scatters(t: &Example) {
    let draw = |shape: &[usize]| t.between(shape, 0.7, 1.3);
    for update in UPDATES {
        for count in [1, 6, 50] {
            let [table, values] = [[3, 20, 4], [3, count, 4]];
            let indices = || t.indices(&values, 20);
            t.check(B::float_scatter(1, draw(&table), indices(), draw(&values), update));
            t.check(B::float_scatter(1, t.awkward(&table), indices(), t.awkward(&values), update));
        }
        let list = t.indices(&[50], 20);
        t.check(B::float_select_assign(draw(&[3, 20, 4]), 1, list, draw(&[3, 50, 4]), update));
        let tuples = t.indices(&[5, 10, 2], 3);
        t.check(B::float_scatter_nd(draw(&[3, 20, 4]), tuples, draw(&[5, 10, 4]), update));
    }
}

pub fn integer_scatters(t: &Example) {
    for update in UPDATES {
        for (dtype, count) in [(DType::I8, 6), (DType::I32, 50), (DType::I64, 50), (DType::U64, 50)]
        {
            let [table, values] = [20, count].map(|len| t.any_integers(&[3, len], dtype));
            t.keep(B::int_scatter(1, table, t.indices(&[3, count], 20), values, update));
        }
        let draw = |shape| t.any_integers(shape, DType::U16);
        let list = t.integers(&[50], DType::I64, 0..20);
        t.keep(B::int_select_assign(draw(&[20, 3]), 0, list, draw(&[50, 3]), update));
        t.keep(int_scatter_nd(draw(&[20, 3]), t.indices(&[50, 2], 3), draw(&[50]), update));
    }
    let mask = |shape: &[usize]| t.booleans(shape, 4);
    for count in [1, 50] {
        t.keep(B::bool_scatter_or(
            1,
            mask(&[3, 20]),
            t.indices(&[3, count], 20),
            mask(&[3, count]),
        ));
    }
    t.keep(B::bool_select_or(mask(&[20, 3]), 0, t.indices(&[50], 20), mask(&[50, 3])));
}

/// With this many indices, a sum in a fixed order sorts them in several tiles.
pub fn long_scatters(t: &Example) {
    let draw = |shape: &[usize]| t.among(shape, &[-1.3, 0.1, 0.7, 100.9]);
    t.check(B::float_select_assign(
        draw(&[300, 3]),
        0,
        t.indices(&[5000], 290),
        draw(&[5000, 3]),
        Add,
    ));
    t.check(B::float_scatter(0, draw(&[7, 2]), t.indices(&[4500, 2], 6), draw(&[4500, 2]), Add));
    // Several blocks share the rows of an index that is this common.
    let zeros = B::float_zeros([4, 5].into(), &Tape, DType::F32.into());
    t.check(B::float_select_assign(zeros, 0, t.indices(&[700], 3), draw(&[700, 5]), Add));
    // The values are columns of a wider matrix, which each method of scattering reads where they are.
    for (count, columns) in [(4200, 8..12), (4200, 8..11), (4200, 3..7), (90, 8..20)] {
        let slices = [(0..count).into(), columns.clone().into()];
        let values = B::float_slice(draw(&[count, 24]), &slices);
        let zeros = B::float_zeros([50, columns.len()].into(), &Tape, DType::F32.into());
        t.check(B::float_select_assign(zeros, 0, t.indices(&[count], 49), values, Add));
    }
    // A large constant table is filled where the result goes.
    let ones = B::float_ones([21_847, 3].into(), &Tape, DType::F32.into());
    t.check(B::float_select_assign(ones, 0, t.indices(&[40], 21_847), draw(&[40, 3]), Add));
    let row = B::float_slice(draw(&[16, 8]), &[(3..4).into(), (0..8).into()]);
    let repeated = B::float_expand(row, [16, 8].into());
    let zeros = B::float_zeros([7, 8].into(), &Tape, DType::F32.into());
    t.check(B::float_select_assign(zeros, 0, t.indices(&[16], 7), repeated, Add));
    // The second scatter works in place, but the third must leave its table to be an output.
    let mut table = draw(&[2, 41]);
    for (update, is_output) in [(Max, false), (Add, true), (Min, true)] {
        table = B::float_scatter(1, table, t.indices(&[2, 70], 41), draw(&[2, 70]), update);
        if is_output {
            t.check(table.clone());
        }
    }
}

/// It is what an expert computes when no token is routed to it.
pub fn empty_tensors(t: &Example) {
    let nobody = || t.indices(&[0], 5);
    let tokens = B::float_select(t.floats(&[5, 8]), 0, nobody());
    let hidden = B::float_tanh(B::float_matmul(tokens, t.floats(&[8, 8])));
    let output = B::float_add(hidden, t.floats(&[1, 8]));
    t.check(B::float_select_assign(t.floats(&[5, 8]), 0, nobody(), output, Add));

    let empty = || t.given(&[3, 0], &[]);
    t.check(B::float_exp(empty()));
    t.check(B::float_cat(vec![empty(), t.awkward(&[3, 2]), empty()], 1));
    t.check(B::float_scatter(1, t.floats(&[3, 4]), t.indices(&[3, 0], 4), empty(), Max));
    for reduction in [B::float_sum_dim, B::float_prod_dim, B::float_mean_dim, B::float_cumsum] {
        t.check(reduction(empty(), 1));
    }
    t.check(B::float_sum(empty()));
    t.keep(Plain::float_any(plain(empty()), BOOL));
    t.keep(Plain::float_all_dim(plain(empty()), 1, BOOL));
    t.keep(Plain::int_pad(t.indices(&[3, 0], 1), &[(0, 0), (1, 1)], PadMode::Constant(7.0)));
}
