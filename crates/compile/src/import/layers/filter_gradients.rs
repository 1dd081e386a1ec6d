//! Recognizes the gradient of a transposed convolution's filter, which a GPU's trace has no operation for.
//!
//! Burn swaps the batch with the channels of the input and of the output's gradient, convolves the
//! gradient by the input, swaps the result back, and cuts off any surplus taps. With groups it does that
//! for each group, and assigns the parts to a tensor of zeros. cuDNN is very slow at a convolution whose
//! filter is a whole picture.
//!
//! Each of those operations is still translated as it is written, except the one that completes the
//! gradient. So any other use of their results stays right, and whatever has none is pruned.

use std::cell::RefCell;
use std::ops::Range;

use burn_ir::{BaseOperationIr as Base, ModuleOperationIr as Layer, OperationIr};
use burn_ir::{TensorId, TensorIr};
use burn_std::{DType, Slice};

use super::convolution::Settings;
use super::term::Composer;
use crate::HashMap;
use crate::graph::Id;
use crate::import::Importer;

/// What is known of the tensors that may be steps towards such a gradient.
#[derive(Default)]
pub(in crate::import) struct FilterGradients(HashMap<TensorId, Step>);

#[derive(Clone)]
enum Step {
    Swapped(Channels),
    /// A convolution of two swapped tensors, before its result is swapped back.
    Convolved(Groups),
    Gradient(Groups),
    /// A tensor whose first rows are the gradient of the first groups.
    Assembled(Groups),
}

/// Some of a node's channels.
#[derive(Clone)]
struct Channels {
    node: Id,
    range: Range<usize>,
    all: usize,
}

/// The gradient of some neighbouring groups of a filter.
#[derive(Clone)]
struct Groups {
    /// The input, and the output's gradient.
    operands: [Channels; 2],
    count: usize,
    /// Those of Burn's convolution.
    settings: Settings,
    dtype: DType,
}

impl Importer {
    /// Sees each operation before it is translated. It gives the result of one that completes a gradient.
    pub(in crate::import) fn follow_filter_gradient(
        &mut self,
        operation: &OperationIr,
    ) -> Option<Id> {
        let step = self.next_step(operation)?;
        let out = operation.outputs().next()?;
        self.filter_gradients.0.insert(out.id, step.clone());
        let (Step::Gradient(groups) | Step::Assembled(groups)) = step else { return None };
        let is_whole = groups.operands.iter().all(|channels| channels.range == (0..channels.all));
        (is_whole && out.shape[0] == groups.operands[0].all).then(|| {
            let importer = RefCell::new(self);
            let operands = groups.operands.map(|x| Composer(&importer).build(|_| x.node));
            let settings = groups.settings.with_steps_swapped(groups.count);
            settings.transposed_filter_gradient(operands, &out.shape, groups.dtype).id
        })
    }

    fn next_step(&mut self, operation: &OperationIr) -> Option<Step> {
        let known = |tensor: &TensorIr| self.filter_gradients.0.get(&tensor.id).cloned();
        match operation {
            OperationIr::BaseFloat(Base::SwapDims(op)) if op.dim1 + op.dim2 == 1 => {
                Some(match known(&op.input) {
                    Some(Step::Convolved(groups)) => Step::Gradient(groups),
                    _ => {
                        let all = op.input.shape[1];
                        Step::Swapped(Channels { node: self.value(&op.input), range: 0..all, all })
                    }
                })
            }
            OperationIr::BaseFloat(Base::Slice(op)) => {
                let step = known(&op.tensor)?;
                let (ranges, shape) = (ranges(&op.ranges, &op.tensor)?, &op.tensor.shape);
                match step {
                    Step::Swapped(x) if op.out.shape[1..] == shape[1..] => {
                        let range = x.range.start + ranges[0].start..x.range.start + ranges[0].end;
                        Some(Step::Swapped(Channels { range, ..x }))
                    }
                    Step::Gradient(_) if op.out.shape[..2] == shape[..2] => {
                        ranges.iter().all(|range| range.start == 0).then_some(step)
                    }
                    _ => None,
                }
            }
            OperationIr::BaseFloat(Base::SliceAssign(op)) => {
                let Step::Gradient(part) = known(&op.value)? else { return None };
                let rows = ranges(&op.ranges, &op.tensor)?.swap_remove(0);
                if rows != part.operands[0].range || op.value.shape[1..] != op.out.shape[1..] {
                    return None;
                }
                match known(&op.tensor) {
                    _ if rows.start == 0 => Some(Step::Assembled(part)),
                    Some(Step::Assembled(earlier)) => {
                        earlier.followed_by(part).map(Step::Assembled)
                    }
                    _ => None,
                }
            }
            OperationIr::Module(layer) => {
                let (x, filter, bias, settings) = match layer {
                    Layer::Conv1d(op) => (&op.x, &op.weight, &op.bias, (&op.options).into()),
                    Layer::Conv2d(op) => (&op.x, &op.weight, &op.bias, (&op.options).into()),
                    Layer::Conv3d(op) => (&op.x, &op.weight, &op.bias, (&op.options).into()),
                    _ => return None,
                };
                let (Step::Swapped(gradient), Step::Swapped(input)) = (known(x)?, known(filter)?)
                else {
                    return None;
                };
                let dtype = operation.outputs().next()?.dtype;
                let groups = Groups { operands: [input, gradient], count: 1, settings, dtype };
                (bias.is_none() && settings.groups() == 1).then_some(Step::Convolved(groups))
            }
            _ => None,
        }
    }
}

impl Groups {
    /// `None` unless `next` is one more group of the same convolution.
    fn followed_by(mut self, next: Self) -> Option<Self> {
        for (own, next) in self.operands.iter_mut().zip(next.operands) {
            let is_next = own.node == next.node && own.range.end == next.range.start;
            (is_next && own.range.len() == self.count * next.range.len()).then_some(())?;
            own.range.end = next.range.end;
        }
        self.count += 1;
        ((self.settings, self.dtype) == (next.settings, next.dtype)).then_some(self)
    }
}

/// The range along each of the tensor's axes. `None` if one has a step.
fn ranges(slices: &[Slice], tensor: &TensorIr) -> Option<Vec<Range<usize>>> {
    let range = |(axis, &len): (usize, &usize)| match slices.get(axis) {
        Some(slice) => (slice.step == 1).then(|| slice.to_range(len)),
        None => Some(0..len),
    };
    tensor.shape.iter().enumerate().map(range).collect()
}
