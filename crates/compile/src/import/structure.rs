//! Operations that make, rearrange, pick or compare values of any kind.

use burn_ir::{
    BaseOperationIr as Base, NumericOperationIr, OperationIr, PadModeIr, PadOpIr, ScalarIr,
    TensorIr, UnfoldOpIr,
};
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
                let patch = self.value(&op.value);
                self.on(&op.tensor, |builder, base| builder.overlay_strided(base, patch, &strides))
            }
            Base::Cat(op) => self.concatenate(&op.tensors, op.dim),
            Base::Unfold(op) => self.on(&op.input, |builder, x| unfold(builder, x, op)),
            Base::RepeatDim(op) => self.on(&op.tensor, |builder, x| {
                let mut split = op.tensor.shape.to_vec();
                split.insert(op.dim, 1);
                let x = builder.reshape(x, &split);
                split[op.dim] = shape[op.dim] / op.tensor.shape[op.dim];
                let x = builder.expand(x, &split);
                builder.reshape(x, shape)
            }),
            Base::MaskWhere(op) => {
                let [mask, yes, no] = [&op.mask, &op.value, &op.tensor].map(|x| self.value(x));
                self.builder.choose(mask, yes, no, dtype)
            }
            Base::MaskFill(op) => {
                let yes = self.scalar(op.value, out);
                let [mask, no] = [&op.mask, &op.tensor].map(|x| self.value(x));
                self.builder.choose(mask, yes, no, dtype)
            }
            Base::Gather(op) => {
                let inputs = [self.value(&op.tensor), self.signed_indices(&op.indices)];
                self.builder.add(Op::Gather(op.dim), &inputs, shape, dtype)
            }
            Base::Select(op) => {
                let [x, indices] = [self.value(&op.tensor), self.signed_indices(&op.indices)];
                self.builder.take(x, op.dim, indices, dtype)
            }
            Base::GatherNd(op) => self.gather_nd(op),
            Base::Scatter(op) => self.scatter_elements(op),
            Base::ScatterNd(op) => self.scatter_nd(op),
            Base::SelectAssign(op) => self.select_assign(op)?,
            Base::Equal(op) => self.compare(Binary::Equal, &op.lhs, &op.rhs),
            Base::EqualElem(op) => self.compare_with(Binary::Equal, &op.lhs, op.rhs, false),
            Base::NotEqual(op) => {
                let equal = self.compare(Binary::Equal, &op.lhs, &op.rhs);
                self.builder.unary(Unary::Not, equal, Builder::BOOL)
            }
            Base::NotEqualElem(op) => {
                let equal = self.compare_with(Binary::Equal, &op.lhs, op.rhs, false);
                self.builder.unary(Unary::Not, equal, Builder::BOOL)
            }
            Base::Any(op) => self.quantify(Reduction::Max, &op.input, None, out),
            Base::All(op) => self.quantify(Reduction::Min, &op.input, None, out),
            Base::AnyDim(op) => self.quantify(Reduction::Max, &op.input, Some(op.axis), out),
            Base::AllDim(op) => self.quantify(Reduction::Min, &op.input, Some(op.axis), out),
        })
    }

    pub(super) fn concatenate(&mut self, parts: &[TensorIr], axis: usize) -> Id {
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

    pub(super) fn padded(&mut self, op: &PadOpIr) -> Id {
        const I32: DType = DType::I32;
        let added = |axis: usize| op.out.shape[axis] - op.input.shape[axis];
        let starts: Vec<_> =
            op.padding.iter().enumerate().map(|(axis, pad)| pad.0.min(added(axis))).collect();
        if let PadModeIr::Constant(value) = op.mode {
            let base = self.filled(value, &op.out);
            return self.on(&op.input, |builder, x| builder.overlay(base, x, &starts));
        }
        let mut x = self.value(&op.input);
        let builder = &mut self.builder;
        for (axis, &before) in starts.iter().enumerate() {
            if added(axis) == 0 {
                continue;
            }
            let padded = builder.iota(0, &[op.out.shape[axis]], I32);
            let shifted = builder.with_constant(Binary::Sub, padded, before as f64, I32);
            let last = builder.constant_for((op.input.shape[axis] - 1) as f64, shifted);
            let positions = if op.mode == PadModeIr::Reflect {
                let from_first = builder.unary(Unary::Abs, shifted, I32);
                let to_last = builder.binary(Binary::Sub, last, from_first, I32);
                let from_last = builder.unary(Unary::Abs, to_last, I32);
                builder.binary(Binary::Sub, last, from_last, I32)
            } else {
                let raised = builder.with_constant(Binary::Max, shifted, 0.0, I32);
                builder.binary(Binary::Min, raised, last, I32)
            };
            x = builder.take(x, axis, positions, op.out.dtype);
        }
        x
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
    ) -> Id {
        let scalar = self.scalar(scalar, tensor);
        // Only `f16` is narrow enough for rounding to give a zero.
        let [a, b] = match self.builder[scalar].constant() {
            Some(0.0) if tensor.dtype != DType::F16 => [self.value(tensor), scalar],
            _ => [self.rounded(tensor), self.builder.cast(scalar, tensor.dtype)],
        };
        let [a, b] = if is_swapped { [b, a] } else { [a, b] };
        self.builder.binary(relation, a, b, Builder::BOOL)
    }
}

/// Lays the windows one after another along their axis, and then moves their positions to a last axis.
fn unfold(builder: &mut Builder, x: Id, op: &UnfoldOpIr) -> Id {
    const I32: DType = DType::I32;
    let windows = [op.out.shape[op.dim], op.size];
    let mut shape = op.input.shape.to_vec();
    shape[op.dim] = windows[0] * op.size;
    let joined = if op.step == op.size || windows[0] == 1 {
        builder.window(x, &vec![Stride::WHOLE; shape.len()], &shape)
    } else {
        let [numbers, offsets] = [0, 1].map(|axis| builder.iota(axis, &windows, I32));
        let starts = builder.with_constant(Binary::Mul, numbers, op.step as f64, I32);
        let positions = builder.binary(Binary::Add, starts, offsets, I32);
        builder.take(x, op.dim, positions, op.out.dtype)
    };
    shape.splice(op.dim..=op.dim, windows);
    let split = builder.reshape(joined, &shape);
    let mut axes: Vec<_> = (0..shape.len()).collect();
    axes[op.dim + 1..].rotate_left(1);
    builder.permute(split, &axes)
}

fn strides(ranges: &[Slice], shape: &[usize]) -> Vec<Stride> {
    let stride = |(axis, &len): (usize, &usize)| {
        let Some(slice) = ranges.get(axis) else { return Stride::WHOLE };
        let range = slice.to_range(len);
        Stride::new(if slice.step > 0 { range.start } else { range.end - 1 }, slice.step)
    };
    shape.iter().enumerate().map(stride).collect()
}

/// Leaves of an operation's amounts only what its shapes don't tell. Padding that comes only before
/// the values becomes as large as can be, and the importer limits it to what the shapes allow.
/// Erasing again changes nothing.
pub(super) fn erase_amounts(operation: &mut OperationIr) {
    match operation {
        OperationIr::BaseFloat(Base::RepeatDim(op))
        | OperationIr::BaseInt(Base::RepeatDim(op))
        | OperationIr::BaseBool(Base::RepeatDim(op)) => op.times = 0,
        OperationIr::NumericFloat(_, NumericOperationIr::Pad(op))
        | OperationIr::NumericInt(_, NumericOperationIr::Pad(op)) => {
            for pad in &mut op.padding {
                *pad = match *pad {
                    (0, _) => (0, 0),
                    (_, 0) => (usize::MAX, 0),
                    (before, _) => (before, 1),
                };
            }
        }
        _ => {}
    }
}

#[cfg(test)]
#[test]
fn a_graph_is_the_same_however_often_its_amounts_are_erased() {
    use burn_ir::TensorId;

    for padding in [(0, 3), (3, 0), (2, 1), (1, 2)] {
        let [input, out] = [(0, 4), (1, 7)]
            .map(|(id, len)| TensorIr::uninit(TensorId::new(id), [len].into(), DType::F32));
        let pad = PadOpIr { input, out, padding: vec![padding], mode: PadModeIr::Edge };
        let mut operations = [OperationIr::NumericFloat(DType::F32, NumericOperationIr::Pad(pad))];
        let expected = super::Trace::new(&operations).graph;
        for _ in 0..2 {
            erase_amounts(&mut operations[0]);
            assert_eq!(super::Trace::new(&operations).graph, expected, "{padding:?}");
        }
    }
}
