//! Gathers and scatters. A gather out of range gives NaN or 0, and a scatter drops such a value.

use burn_ir::{GatherNdOpIr, ScatterNdOpIr, ScatterOpIr, SelectAssignOpIr, TensorIr};
use burn_std::DType;
use burn_std::ops::IndexingUpdateOp as Update;

use super::Importer;
use crate::calls::scatter::Scatter;
use crate::graph::{Binary, Builder, Id, Op, Reduction, Stride};

impl Importer {
    /// The tensor in a signed type that can also hold any position, and -1.
    pub(super) fn signed_indices(&mut self, tensor: &TensorIr) -> Id {
        let is_long = tensor.dtype.size() == 8 || tensor.dtype == DType::U32;
        self.on(tensor, |builder, x| builder.cast(x, if is_long { DType::I64 } else { DType::I32 }))
    }

    pub(super) fn gather_nd(&mut self, op: &GatherNdOpIr) -> Id {
        let (table, rows) = self.as_rows(&op.data, &op.indices);
        let taken = self.builder.take(table, 0, rows, op.out.dtype);
        self.builder.reshape(taken, &op.out.shape)
    }

    pub(super) fn scatter_nd(&mut self, op: &ScatterNdOpIr) -> Id {
        let (table, rows) = self.as_rows(&op.data, &op.indices);
        let shape = [self.builder[rows].len(), self.builder[table].shape[1]];
        let values = self.on(&op.values, |builder, values| builder.reshape(values, &shape));
        let operands = [table, rows, values];
        let result = scatter(&mut self.builder, operands, 0, op.reduction, op.out.dtype);
        self.builder.reshape(result, &op.out.shape)
    }

    /// Returns `None` if the values have the wrong shape, which only Burn's backends check.
    pub(super) fn select_assign(&mut self, op: &SelectAssignOpIr) -> Option<Id> {
        let mut shape = op.tensor.shape.to_vec();
        shape[op.dim] = op.indices.shape.num_elements();
        if *op.value.shape != shape {
            return None;
        }
        let (table, indices) = (self.value(&op.tensor), self.signed_indices(&op.indices));
        let values = self.value(&op.value);
        let builder = &mut self.builder;
        if op.update != Update::Add || !op.out.dtype.is_float() {
            return Some(scatter(
                builder,
                [table, indices, values],
                op.dim,
                op.update,
                op.out.dtype,
            ));
        }
        // The sum is in `f32`, as the gradient of an embedding needs.
        let [table, values] = [table, values].map(|x| builder.swap(x, 0, op.dim));
        let operands = [table, indices, values];
        let sum = builder.add(Op::AddRows, &operands, &builder.shape(table), DType::F32);
        Some(builder.swap(sum, 0, op.dim))
    }

    pub(super) fn scatter_elements(&mut self, op: &ScatterOpIr) -> Id {
        let (table, indices) = (self.value(&op.tensor), self.signed_indices(&op.indices));
        let operands = [table, indices, self.value(&op.value)];
        match op.indices.shape[op.dim] {
            1 => scatter_one(&mut self.builder, operands, op.dim, op.update, op.out.dtype),
            _ => scatter(&mut self.builder, operands, op.dim, op.update, op.out.dtype),
        }
    }

    /// Returns `data` as a matrix whose rows are what one tuple of `indices` names, and the list of
    /// those rows' numbers. A tuple with any index out of range gives -1.
    fn as_rows(&mut self, data: &TensorIr, indices: &TensorIr) -> (Id, Id) {
        let depth = indices.shape[indices.shape.len() - 1];
        let count = indices.shape.num_elements() / depth;
        let (indexed, rest) = data.shape.split_at(depth);
        let matrix = [indexed, rest].map(|lens| lens.iter().product());
        let table = self.on(data, |builder, x| builder.reshape(x, &matrix));
        let tuples = self.signed_indices(indices);

        let builder = &mut self.builder;
        let dtype = builder[tuples].dtype;
        let tuples = builder.reshape(tuples, &[count, depth]);
        let mut rows = builder.constant(0.0, &[count, 1], dtype);
        let mut tests = Vec::new();
        for (axis, &len) in indexed.iter().enumerate() {
            let index = builder.window(tuples, &[Stride::WHOLE, Stride::new(axis, 1)], &[count, 1]);
            let zero = builder.constant_for(0.0, index);
            tests.push(builder.binary(Binary::LessOrEqual, zero, index, Builder::BOOL));
            tests.push(builder.with_constant(Binary::Less, index, len as f64, Builder::BOOL));
            rows = builder.with_constant(Binary::Mul, rows, len as f64, dtype);
            rows = builder.binary(Binary::Add, rows, index, dtype);
        }
        let is_inside = builder.fold(Binary::And, &tests, Builder::BOOL);
        let outside = builder.constant_for(-1.0, rows);
        let rows = builder.choose(is_inside, rows, outside, dtype);
        (table, builder.reshape(rows, &[count]))
    }
}

/// With one index for each line, no two values meet, so the scatter is pointwise.
fn scatter_one(
    builder: &mut Builder,
    [table, indices, value]: [Id; 3],
    axis: usize,
    update: Update,
    dtype: DType,
) -> Id {
    let places = builder.iota(axis, &builder.shape(table), builder[indices].dtype);
    let mut is_hit = builder.binary(Binary::Equal, places, indices, Builder::BOOL);
    let updated = match update {
        Update::Assign => value,
        Update::Add if builder[table].constant() == Some(0.0) => value,
        Update::Add if dtype.is_bool() => builder.binary(Binary::Or, table, value, dtype),
        Update::Add => builder.binary(Binary::Add, table, value, dtype),
        Update::Mul => builder.binary(Binary::Mul, table, value, dtype),
        Update::Min | Update::Max => {
            let [low, high] = if update == Update::Min { [value, table] } else { [table, value] };
            let wins = builder.binary(Binary::Less, low, high, Builder::BOOL);
            is_hit = builder.binary(Binary::And, is_hit, wins, Builder::BOOL);
            value
        }
    };
    builder.choose(is_hit, updated, table, dtype)
}

/// There is an index for each value, or a list with one for each position along the axis.
fn scatter(
    builder: &mut Builder,
    [table, indices, values]: [Id; 3],
    axis: usize,
    update: Update,
    dtype: DType,
) -> Id {
    let update = match update {
        Update::Assign => return assign(builder, [table, indices, values], axis, dtype),
        Update::Add => Reduction::Sum,
        Update::Mul => Reduction::Product,
        Update::Min => Reduction::Min,
        Update::Max => Reduction::Max,
    };
    // Atomic instructions need at least 32 bits. A sum of booleans is true if any of them is.
    let wide = match dtype {
        _ if dtype.is_float() => DType::F32,
        _ if dtype.is_bool() || dtype.size() < 4 => DType::I32,
        _ => dtype,
    };
    let [table, values] = [table, values].map(|x| builder.cast(x, wide));
    let op = Op::fused(Scatter { update, axis });
    let result = builder.add(op, &[table, indices, values], &builder.shape(table), wide);
    if dtype.is_float() { result } else { builder.cast(result, dtype) }
}

/// Of several values with one index, the last wins, as on a CPU. So only the values' positions are
/// scattered, and the winners are then gathered wherever the result is needed.
fn assign(
    builder: &mut Builder,
    [table, indices, values]: [Id; 3],
    axis: usize,
    dtype: DType,
) -> Id {
    let shape = builder.shape(table);
    let is_list = builder[indices].shape.len() == 1;
    let (own_shape, own_axis) = if is_list { (&shape[axis..=axis], 0) } else { (&shape[..], axis) };
    let nobody = builder.constant(-1.0, own_shape, DType::I32);
    let positions = builder.iota(own_axis, &builder.shape(indices), DType::I32);
    let operands = [nobody, indices, positions];
    let mut winners = scatter(builder, operands, own_axis, Update::Max, DType::I32);
    if is_list {
        winners = builder.spread_along(winners, axis, &shape);
    }
    let assigned = builder.add(Op::Gather(axis), &[values, winners], &shape, dtype);
    let is_unchanged = builder.with_constant(Binary::Less, winners, 0.0, Builder::BOOL);
    builder.choose(is_unchanged, table, assigned, dtype)
}
