//! A pass and its values, while operations are recorded.

use std::cell::RefCell;

use burn::tensor::{FloatDType, Tensor};

use super::Op;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Error, Result, ensure};
use crate::base::geometry::{Dims, volume};

/// A part of a model, recorded by the methods of [`Value`] and computed by [`Pass::run`].
///
/// Between its inputs and its outputs a pass owns all memory and, on a GPU, the stream. So the
/// longer it is, the less Burn and the tuned code wait for each other. Burn's autodiff sees one
/// operation.
///
/// Values are stored in the pass's float type, and sums are formed in `f32`. Weights stay `f32`,
/// and so do their gradients.
pub struct Pass {
    pub(crate) dtype: FloatDType,
    pub(crate) recompute: bool,
    pub(crate) recording: RefCell<Recording>,
}

#[derive(Default)]
pub(crate) struct Recording {
    /// In the order of recording, so each follows its inputs.
    pub nodes: Vec<Node>,
    pub leaves: Vec<AnyTensor>,
    pub first_error: Option<Error>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<usize>,
    pub dims: Dims,
}

impl Pass {
    /// An empty pass that computes in `dtype`.
    pub fn new(dtype: FloatDType) -> Self {
        Self { dtype, recompute: false, recording: RefCell::default() }
    }

    /// Whether the results of norms, dropout and upsampling are computed again in the backward pass
    /// instead of being kept. That about halves a residual network's activations, for a few percent
    /// more time. No result changes.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// The type of parameters: `f32`, or `f64` in a pass of that type.
    pub(super) fn wide(&self) -> FloatDType {
        if self.dtype == FloatDType::F64 { self.dtype } else { FloatDType::F32 }
    }

    pub(super) fn push(&self, op: impl Into<Op>, inputs: Vec<usize>, dims: Dims) -> Value<'_> {
        let nodes = &mut self.recording.borrow_mut().nodes;
        nodes.push(Node { op: op.into(), inputs, dims });
        Value { pass: self, id: nodes.len() - 1 }
    }

    pub(super) fn node(&self, id: usize) -> Node {
        self.recording.borrow().nodes[id].clone()
    }
}

/// A tensor inside a [`Pass`], not yet computed.
///
/// The layers take its axes as `[batch, frames, rows, columns, channels]`.
#[derive(Clone, Copy)]
pub struct Value<'p> {
    pass: &'p Pass,
    pub(super) id: usize,
}

impl<'p> Value<'p> {
    /// The length of each axis.
    pub fn dims(self) -> [usize; 5] {
        self.pass.recording.borrow().nodes[self.id].dims
    }

    /// The pass that it belongs to.
    pub fn pass(self) -> &'p Pass {
        self.pass
    }

    pub(crate) fn id_in(self, pass: &Pass) -> Result<usize> {
        ensure!(std::ptr::eq(self.pass, pass), "a value was used outside its own pass");
        Ok(self.id)
    }

    /// Records a parameter with one value for each channel.
    pub(super) fn per_channel<const D: usize>(
        self,
        name: &str,
        tensor: Tensor<D>,
        channels: usize,
    ) -> Result<usize> {
        let count = volume(&tensor.dims());
        ensure!(count == channels, "{name} has {count} values for {channels} channels");
        Ok(self.pass.parameter(tensor.into(), [1, 1, 1, 1, channels]).id)
    }

    /// Adds a node whose first input is this value. From this value's dimensions, `node` gives the
    /// operation, its further inputs and the dimensions of its result.
    ///
    /// After a mistake, recording goes on with this value in its place, so model code needs no `?`.
    pub(super) fn record<O: Into<Op>>(
        self,
        node: impl FnOnce(Dims) -> Result<(O, Vec<usize>, Dims)>,
    ) -> Self {
        match node(self.dims()) {
            Ok((op, mut inputs, dims)) => {
                inputs.insert(0, self.id);
                self.pass.push(op, inputs, dims)
            }
            Err(error) => {
                self.pass.recording.borrow_mut().first_error.get_or_insert(error);
                self
            }
        }
    }
}
