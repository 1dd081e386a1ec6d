//! Operations that make, rearrange, pick or compare values of any kind.

use burn_ir::{BaseOperationIr as Base, ScalarIr, ScatterOpIr, TensorIr};
use burn_std::ops::IndexingUpdateOp;
use burn_std::{DType, Slice};

use super::Importer;
use crate::graph::{Binary, Builder, Id, Op, Reduction, Stride, Unary};

/// Every position of a concatenation tests each part, so more parts than this are joined in groups.
const MOST_PARTS: usize = 8;

impl Importer {
    pub(super) fn structural(&mut self, operation: &Base, out: &TensorIr) -> Option<Id> {
        let shape = &out.shape[..];
        let dtype = out.dtype;
        Some(match operation {
            Base::Zeros(_) | Base::Empty(_) => self.builder.constant(0.0, shape, dtype),
            Base::Ones(_) => self.builder.constant(1.0, shape, dtype),
            Base::Cast(op) => self.on(&op.input, |builder, x| builder.cast(x, dtype)),
            Base::Reshape(op) => self.on(&op.input, |builder, x| builder.reshape(x, shape)),
            Base::Expand(op) => self.on(&op.input, |builder, x| builder.expand(x, shape)),
            Base::Permute(op) => self.on(&op.input, |builder, x| builder.permute(x, &op.axes)),
            Base::SwapDims(op) => {
                self.on(&op.input, |builder, x| builder.swap(x, op.dim1, op.dim2))
            }
            Base::Flip(op) => {
                let stride = |axis| match op.axes.contains(&axis) {
                    true => Stride::new(shape[axis] - 1, -1),
                    false => Stride::WHOLE,
                };
                let strides: Vec<_> = (0..shape.len()).map(stride).collect();
                self.on(&op.input, |builder, x| builder.window(x, &strides, shape))
            }
            Base::Slice(op) => {
                let strides = strides(&op.ranges, &op.tensor.shape);
                self.on(&op.tensor, |builder, x| builder.window(x, &strides, shape))
            }
            Base::SliceAssign(op) => {
                let strides = strides(&op.ranges, shape);
                let start = |stride: &Stride| (stride.step == 1).then_some(stride.offset);
                let starts = strides.iter().map(start).collect::<Option<Vec<_>>>()?;
                let patch = self.value(&op.value);
                self.on(&op.tensor, |builder, base| builder.overlay(base, patch, &starts))
            }
            Base::Cat(op) => self.concatenate(&op.tensors, op.dim),
            Base::RepeatDim(op) => self.on(&op.tensor, |builder, x| {
                let mut split = op.tensor.shape.to_vec();
                split.insert(op.dim, 1);
                let x = builder.reshape(x, &split);
                split[op.dim] = op.times;
                let x = builder.expand(x, &split);
                builder.reshape(x, shape)
            }),
            Base::MaskWhere(op) => {
                let [mask, yes, no] = [&op.mask, &op.value, &op.tensor].map(|x| self.value(x));
                self.builder.choose(mask, yes, no, dtype)
            }
            Base::MaskFill(op) => {
                let yes = self.scalar(op.value, out)?;
                let [mask, no] = [&op.mask, &op.tensor].map(|x| self.value(x));
                self.builder.choose(mask, yes, no, dtype)
            }
            Base::Gather(op) => {
                let inputs = [&op.tensor, &op.indices].map(|x| self.value(x));
                self.builder.add(Op::Gather(op.dim), &inputs, shape, dtype)
            }
            Base::Select(op) => {
                let [x, indices] = [&op.tensor, &op.indices].map(|x| self.value(x));
                let mut along = vec![1; shape.len()];
                along[op.dim] = shape[op.dim];
                let indices = self.builder.reshape(indices, &along);
                let indices = self.builder.expand(indices, shape);
                self.builder.add(Op::Gather(op.dim), &[x, indices], shape, dtype)
            }
            Base::Scatter(op) if op.update == IndexingUpdateOp::Add && !dtype.is_bool() => {
                let mut lines = shape.to_vec();
                lines[op.dim] = 1;
                if *op.indices.shape != lines || *op.value.shape != lines {
                    return self.scatter_floats(op);
                }
                // With one index for each line, no two meet.
                let [base, indices, value] =
                    [&op.tensor, &op.indices, &op.value].map(|x| self.value(x));
                let builder = &mut self.builder;
                let places = builder.iota(op.dim, shape, op.indices.dtype);
                let is_hit = builder.binary(Binary::Equal, places, indices, Builder::BOOL);
                let sum = match builder[base].constant() {
                    Some(0.0) => value,
                    _ => builder.binary(Binary::Add, base, value, dtype),
                };
                builder.choose(is_hit, sum, base, dtype)
            }
            Base::SelectAssign(op) if op.update == IndexingUpdateOp::Add && dtype.is_float() => {
                self.add_rows([&op.tensor, &op.indices, &op.value], op.dim)
            }
            Base::Equal(op) => self.compare(Binary::Equal, &op.lhs, &op.rhs),
            Base::EqualElem(op) => self.compare_with(Binary::Equal, &op.lhs, op.rhs, false)?,
            Base::NotEqual(op) => {
                let equal = self.compare(Binary::Equal, &op.lhs, &op.rhs);
                self.builder.unary(Unary::Not, equal, Builder::BOOL)
            }
            Base::NotEqualElem(op) => {
                let equal = self.compare_with(Binary::Equal, &op.lhs, op.rhs, false)?;
                self.builder.unary(Unary::Not, equal, Builder::BOOL)
            }
            Base::Any(op) => self.quantify(Reduction::Max, &op.input, None, out),
            Base::All(op) => self.quantify(Reduction::Min, &op.input, None, out),
            Base::AnyDim(op) => self.quantify(Reduction::Max, &op.input, Some(op.axis), out),
            Base::AllDim(op) => self.quantify(Reduction::Min, &op.input, Some(op.axis), out),
            _ => return None,
        })
    }

    fn concatenate(&mut self, parts: &[TensorIr], axis: usize) -> Id {
        if let [only] = parts {
            return self.value(only);
        }
        let mut shape = parts[0].shape.to_vec();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let mut whole = self.builder.constant(0.0, &shape, parts[0].dtype);
        let mut starts = vec![0; shape.len()];
        for group in parts.chunks(MOST_PARTS.pow((parts.len() - 1).ilog(MOST_PARTS))) {
            let part = self.concatenate(group, axis);
            whole = self.builder.overlay(whole, part, &starts);
            starts[axis] += self.builder[part].shape[axis];
        }
        whole
    }

    /// A sum in `f32`, as the gradient of a parameter that is gathered needs.
    fn scatter_floats(&mut self, op: &ScatterOpIr) -> Option<Id> {
        let mut lines = op.tensor.shape.to_vec();
        lines[op.dim] = op.indices.shape[op.dim];
        if !op.tensor.dtype.is_float() || *op.indices.shape != lines || *op.value.shape != lines {
            return None;
        }
        Some(self.add_rows([&op.tensor, &op.indices, &op.value], op.dim))
    }

    /// The `operands` are the table, the indices along `axis` and the addends.
    fn add_rows(&mut self, operands: [&TensorIr; 3], axis: usize) -> Id {
        let operands = operands.map(|x| self.value(x));
        let builder = &mut self.builder;
        // A list of row numbers has no other axis.
        let operands =
            operands.map(|x| if builder[x].shape.len() > 1 { builder.swap(x, 0, axis) } else { x });
        let sum = builder.add(Op::AddRows, &operands, &builder.shape(operands[0]), DType::F32);
        builder.swap(sum, 0, axis)
    }

    pub(super) fn on(
        &mut self,
        tensor: &TensorIr,
        build: impl FnOnce(&mut Builder, Id) -> Id,
    ) -> Id {
        let value = self.value(tensor);
        build(&mut self.builder, value)
    }

    pub(super) fn compare(&mut self, relation: Binary, a: &TensorIr, b: &TensorIr) -> Id {
        let [a, b] = [a, b].map(|tensor| self.rounded(tensor));
        self.builder.binary(relation, a, b, Builder::BOOL)
    }

    /// The scalar is on the left if `is_swapped`.
    pub(super) fn compare_with(
        &mut self,
        relation: Binary,
        tensor: &TensorIr,
        scalar: ScalarIr,
        is_swapped: bool,
    ) -> Option<Id> {
        let scalar = self.scalar(scalar, tensor)?;
        // Only `f16` is narrow enough for rounding to give a zero.
        let [a, b] = match self.builder[scalar].constant() {
            Some(0.0) if tensor.dtype != DType::F16 => [self.value(tensor), scalar],
            _ => [self.rounded(tensor), self.builder.cast(scalar, tensor.dtype)],
        };
        let [a, b] = if is_swapped { [b, a] } else { [a, b] };
        Some(self.builder.binary(relation, a, b, Builder::BOOL))
    }

    fn quantify(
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
}

fn strides(ranges: &[Slice], shape: &[usize]) -> Vec<Stride> {
    let stride = |(axis, &len): (usize, &usize)| {
        let Some(slice) = ranges.get(axis) else { return Stride::WHOLE };
        let range = slice.to_range(len);
        Stride::new(if slice.step > 0 { range.start } else { range.end - 1 }, slice.step)
    };
    shape.iter().enumerate().map(stride).collect()
}
