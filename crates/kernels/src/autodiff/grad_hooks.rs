//! Hands parameters' gradients over while the backward pass is still under way, so that they can
//! travel between ranks meanwhile.
//!
//! A pass sends what is held before its own backward pass. On the CPU it may pause for that instead, at
//! the point where much is ready and much work is left.

use std::cell::RefCell;
use std::collections::HashMap;

use burn::backend::{BackendTensor, DispatchTensorKind};
use burn::tensor::{Gradients, Tensor};
use burn_autodiff::NodeId;

use super::custom::backward;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;

/// Takes gradients before the backward pass has ended.
pub trait GradientSink {
    /// A term of the gradient of the parameter at this index. More may follow.
    fn receive(&mut self, index: usize, gradient: AnyTensor);

    /// How many values it has received and not yet sent.
    fn held(&self) -> usize;

    /// Much work follows, beside which transfers can run.
    fn send(&mut self);
}

struct Listener {
    indices: HashMap<NodeId, usize>,
    sink: Box<dyn AnySink>,
}

trait AnySink: GradientSink + std::any::Any {}
impl<S: GradientSink + 'static> AnySink for S {}

thread_local! {
    static LISTENER: RefCell<Option<Listener>> = const { RefCell::new(None) };
}

/// As [`backward`], except that `sink` gets what passes add to the gradients of
/// `parameters`. The result has the terms of all other operations.
pub fn backward_into<S: GradientSink + 'static, const D: usize>(
    loss: &Tensor<D>,
    parameters: &[AnyTensor],
    sink: S,
) -> Result<(Gradients, S)> {
    let indexed = |(index, parameter)| Some((node_of(parameter)?, index));
    let indices = parameters.iter().enumerate().filter_map(indexed).collect();
    LISTENER.set(Some(Listener { indices, sink: Box::new(sink) }));
    let gradients = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| backward(loss)));
    let sink = LISTENER.take().and_then(|own| (own.sink as Box<dyn std::any::Any>).downcast().ok());
    let gradients = gradients.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok((gradients, *sink.expect("only this function sets the listener")))
}

/// The autodiff node of a parameter.
pub(crate) fn node_of(tensor: &AnyTensor) -> Option<NodeId> {
    let DispatchTensorKind::Autodiff(inner) = tensor.0.clone().into_dispatch().kind else {
        return None;
    };
    match *inner {
        _ if !tensor.is_require_grad() => None,
        DispatchTensorKind::Flex(BackendTensor::Autodiff(tensor)) => Some(tensor.id()),
        #[cfg(feature = "cuda")]
        DispatchTensorKind::Cube(BackendTensor::Autodiff(tensor)) => Some(tensor.id()),
        _ => None,
    }
}

/// Which of a pass's leaves the sink wants, and under which index.
pub(crate) struct Wanted(Vec<Option<usize>>);

impl Wanted {
    pub fn of(leaves: &[Option<NodeId>]) -> Self {
        LISTENER.with_borrow(|listener| {
            let index = |leaf: &Option<NodeId>| listener.as_ref()?.indices.get(&(*leaf)?).copied();
            Self(leaves.iter().map(index).collect())
        })
    }

    pub fn has(&self, leaf: usize) -> bool {
        self.0[leaf].is_some()
    }

    /// Gives the sink those of the leaves' gradients that it wants.
    pub fn deliver(&self, gradients: &mut [Option<AnyTensor>]) {
        for (index, gradient) in self.0.iter().zip(gradients) {
            if let Some((index, gradient)) = index.and_then(|index| Some((index, gradient.take()?)))
            {
                with_sink(|sink| sink.receive(index, gradient));
            }
        }
    }
}

pub(crate) fn send() {
    with_sink(|sink| sink.send());
}

/// How many values wait to be sent, if this backward pass has a sink.
pub(crate) fn held() -> Option<usize> {
    with_sink(|sink| sink.held())
}

fn with_sink<R>(work: impl FnOnce(&mut dyn AnySink) -> R) -> Option<R> {
    LISTENER.with_borrow_mut(|listener| listener.as_mut().map(|own| work(own.sink.as_mut())))
}
