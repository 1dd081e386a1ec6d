//! Reductions, scans and sorts.

use burn_ir::{DimOpIr, TensorIr};
use burn_std::DType;

use super::Importer;
use crate::calls::scan::Scan;
use crate::calls::sort::ArgSort;
use crate::graph::{Binary, Builder, Id, Op, Reduction, Unary};

impl Importer {
    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        input: &TensorIr,
        axes: &[usize],
        out: &TensorIr,
    ) -> Id {
        let result = self.on(input, |builder, x| builder.reduce(reduction, x, axes));
        self.builder.reshape(result, &out.shape)
    }

    pub(super) fn mean(&mut self, input: &TensorIr, axes: &[usize], out: &TensorIr) -> Id {
        let sum = self.reduce(Reduction::Sum, input, axes, out);
        let count = (input.shape.num_elements() / out.shape.num_elements()) as f64;
        let builder = &mut self.builder;
        let dtype = builder[sum].dtype;
        if dtype.is_float() || dtype.size() >= 4 {
            return builder.with_constant(Binary::Div, sum, count, dtype);
        }
        // The count may not fit a narrow integer.
        let sum = builder.cast(sum, DType::I32);
        let mean = builder.with_constant(Binary::Div, sum, count, DType::I32);
        builder.cast(mean, dtype)
    }

    pub(super) fn max_abs(&mut self, input: &TensorIr, axes: &[usize], out: &TensorIr) -> Id {
        self.on(input, |builder, x| {
            let magnitudes = builder.unary(Unary::Abs, x, input.dtype);
            let largest = builder.reduce(Reduction::Max, magnitudes, axes);
            builder.reshape(largest, &out.shape)
        })
    }

    /// The first position of the extreme value, or of a NaN.
    pub(super) fn locate(
        &mut self,
        reduction: Reduction,
        input: &TensorIr,
        axis: usize,
        dtype: DType,
    ) -> Id {
        let x = self.value(input);
        let builder = &mut self.builder;
        let extreme = builder.reduce(reduction, x, &[axis]);
        let [x, extreme] = [x, extreme].map(|value| builder.cast(value, input.dtype));
        let mut is_hit = builder.binary(Binary::Equal, x, extreme, Builder::BOOL);
        if input.dtype.is_float() {
            let is_nan = builder.unary(Unary::IsNan, x, Builder::BOOL);
            is_hit = builder.binary(Binary::Or, is_hit, is_nan, Builder::BOOL);
        }
        let wide = if dtype.size() < 4 { DType::I32 } else { dtype };
        let places = builder.iota(axis, &input.shape, wide);
        let last = builder.constant_for((input.shape[axis] - 1) as f64, places);
        let hits = builder.choose(is_hit, places, last, wide);
        let first = builder.reduce(Reduction::Min, hits, &[axis]);
        builder.cast(first, dtype)
    }

    /// It is `any` with a maximum, and `all` with a minimum.
    pub(super) fn quantify(
        &mut self,
        reduction: Reduction,
        x: &TensorIr,
        axis: Option<usize>,
        out: &TensorIr,
    ) -> Id {
        let axes: Vec<_> = axis.map_or_else(|| (0..x.shape.len()).collect(), |axis| vec![axis]);
        let x = self.rounded(x);
        let builder = &mut self.builder;
        let truth = builder.cast(x, Builder::BOOL);
        let counts = builder.cast(truth, DType::I32);
        let found = builder.reduce(reduction, counts, &axes);
        let found = builder.cast(found, Builder::BOOL);
        builder.reshape(found, &out.shape)
    }

    pub(super) fn scan(&mut self, reduction: Reduction, op: &DimOpIr) -> Id {
        let x = self.value(&op.input);
        let (builder, shape, dtype) = (&mut self.builder, &op.out.shape, op.out.dtype);
        // Burn spells `arange` as the running sum of ones.
        if let Some(step) = builder[x].constant()
            && reduction == Reduction::Sum
            && !dtype.is_float()
        {
            let places = builder.iota(op.axis, shape, dtype);
            let counts = builder.with_constant(Binary::Add, places, 1.0, dtype);
            return builder.with_constant(Binary::Mul, counts, step, dtype);
        }
        if shape[op.axis] == 1 {
            return x;
        }
        let dtype = if dtype.is_float() { DType::F32 } else { dtype };
        builder.add(Op::fused(Scan { reduction, axis: op.axis }), &[x], shape, dtype)
    }

    /// Returns the sorted values and their positions, as many along `axis` as `out` has. The positions
    /// have the type `index_type`.
    pub(super) fn sorted(
        &mut self,
        input: &TensorIr,
        axis: usize,
        descending: bool,
        out: &TensorIr,
        index_type: DType,
    ) -> [Id; 2] {
        let x = self.rounded(input);
        let builder = &mut self.builder;
        let last = out.shape.len() - 1;
        let rows = builder.swap(x, axis, last);
        let mut shape = out.shape.to_vec();
        shape.swap(axis, last);
        let positions = builder.add(Op::fused(ArgSort { descending }), &[rows], &shape, DType::I32);
        let positions = builder.swap(positions, axis, last);
        let values = builder.add(Op::Gather(axis), &[x, positions], &out.shape, input.dtype);
        [values, builder.cast(positions, index_type)]
    }
}
