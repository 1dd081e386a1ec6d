//! Shows Burn's autodiff an operation that has a backward pass of our own.
//!
//! A Burn operation has one output and a fixed number of inputs, and ours has any number of each. So
//! it enters the graph as a chain with one link for each input, whose end feeds one node for each
//! output. Going backward, the output nodes collect their gradients, the first link reached computes
//! those of the inputs, and each link hands one gradient on. Nothing lies behind a parameter, so
//! those need no links of their own: that first link hands all of theirs on.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, DispatchKindConversion, DispatchTensor, Flex};
use burn::tensor::{GradientCheckpointingStrategy, Gradients, Tensor};
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn_autodiff::ops::{Backward, Ops, OpsKind};
use burn_autodiff::{Autodiff, NodeId, grads};

use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Error, Result, ensure};
use crate::route::runs_ahead;

thread_local! {
    static CATCHING_ERRORS: Cell<bool> = const { Cell::new(false) };
}

/// `loss.backward()`, except that a failure inside a custom operation, such as a full GPU, is
/// returned, where Burn's own method can only panic.
pub fn backward<const D: usize>(loss: &Tensor<D>) -> Result<Gradients> {
    ensure!(
        loss.is_tracked(),
        "the loss depends on no trainable parameter; is the model on an autodiff device?"
    );
    let outer = CATCHING_ERRORS.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(|| loss.backward()));
    CATCHING_ERRORS.set(outer);
    outcome.map_err(|payload| {
        *payload.downcast::<Error>().unwrap_or_else(|other| resume_unwind(other))
    })
}

fn fail(error: Error) -> ! {
    if CATCHING_ERRORS.get() {
        resume_unwind(Box::new(error));
    }
    panic!("{error}");
}

type Slots = Vec<Option<AnyTensor>>;
type Differentiate = Box<dyn FnOnce(Slots) -> Result<Slots> + Send>;

/// Shows Burn's autodiff that `outputs`, which have no autodiff, were computed from `leaves`.
///
/// The backward pass calls `differentiate` once, with the outputs' gradients, for those of the
/// leaves. `None` is a gradient that nothing fed.
pub fn with_backward(
    leaves: Vec<AnyTensor>,
    outputs: Vec<AnyTensor>,
    differentiate: impl FnOnce(Vec<Option<AnyTensor>>) -> Result<Vec<Option<AnyTensor>>>
    + Send
    + 'static,
) -> Result<Vec<AnyTensor>> {
    let differentiate: Differentiate = Box::new(differentiate);
    let Some(strategy) = leaves.iter().find_map(|leaf| leaf.0.gradient_checkpointing_strategy())
    else {
        return Ok(outputs);
    };
    if !leaves.iter().any(|leaf| leaf.0.is_tracked()) {
        let constant =
            |output: AnyTensor| output.0.autodiff().with_gradient_checkpointing_strategy(strategy);
        return Ok(outputs.into_iter().map(constant).map(AnyTensor).collect());
    }
    let is_balanced = strategy == GradientCheckpointingStrategy::Balanced;
    let chain = match (runs_ahead(&leaves[0].device()), is_balanced) {
        #[cfg(feature = "cuda")]
        (true, true) => chain::<burn::backend::Cube, BalancedCheckpointing>,
        #[cfg(feature = "cuda")]
        (true, false) => chain::<burn::backend::Cube, NoCheckpointing>,
        (_, true) => chain::<Flex, BalancedCheckpointing>,
        (_, false) => chain::<Flex, NoCheckpointing>,
    };
    chain(leaves, outputs, differentiate)
}

fn chain<B: Backend, C: CheckpointStrategy>(
    leaves: Vec<AnyTensor>,
    outputs: Vec<AnyTensor>,
    differentiate: Differentiate,
) -> Result<Vec<AnyTensor>>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B, C>>,
{
    let shared = Shared(Arc::new(Mutex::new(Exchange {
        differentiate: Some(differentiate),
        of_outputs: vec![None; outputs.len()],
        of_leaves: Vec::new(),
        parameters: Vec::new(),
    })));
    let mut end: Option<FloatTensor<Autodiff<B, C>>> = None;
    for (index, leaf) in leaves.into_iter().enumerate().filter(|(_, leaf)| leaf.0.is_tracked()) {
        let stand_in = (!leaf.is_require_grad()).then(|| leaf.clone().without_autodiff());
        let leaf = into_primitive::<Autodiff<B, C>>(leaf)?;
        if stand_in.is_none() && end.is_some() {
            shared.lock().parameters.push((index, leaf.id()));
            continue;
        }
        let previous = end.as_ref().unwrap_or(&leaf).node();
        // A link's value is never read, so any tensor will do.
        let unused = leaf.primitive().clone();
        end = Some(
            match Backward::<B, 2>::prepare::<C>(Link, [leaf.node(), previous])
                .compute_bound()
                .stateful()
            {
                OpsKind::Tracked(node) => node.finish((shared.clone(), index, stand_in), unused),
                OpsKind::UnTracked(node) => node.finish(unused),
            },
        );
    }
    let end = end.expect("the caller found a tracked leaf");
    let track = |(index, output)| {
        let output = into_primitive::<B>(output)?;
        Ok(from_primitive::<Autodiff<B, C>>(
            match Backward::<B, 1>::prepare::<C>(Output, [end.node()]).compute_bound().stateful() {
                OpsKind::Tracked(node) => node.finish((shared.clone(), index), output),
                OpsKind::UnTracked(node) => node.finish(output),
            },
        ))
    };
    outputs.into_iter().enumerate().map(track).collect()
}

struct Exchange {
    differentiate: Option<Differentiate>,
    of_outputs: Slots,
    of_leaves: Slots,
    /// The leaves without a link, each with its node.
    parameters: Vec<(usize, NodeId)>,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Exchange>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Exchange> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Shared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Custom")
    }
}

#[derive(Debug)]
struct Output;

impl<B: Backend> Backward<B, 1> for Output
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = (Shared, usize);

    fn backward(
        self,
        ops: Ops<Self::State, 1>,
        gradients: &mut grads::Gradients,
        _: &mut Checkpointer,
    ) {
        let (shared, index) = ops.state;
        shared.lock().of_outputs[index] =
            Some(from_primitive::<B>(gradients.consume::<B>(&ops.node)));
    }
}

#[derive(Debug)]
struct Link;

impl<B: Backend> Backward<B, 2> for Link
where
    DispatchTensor: DispatchKindConversion<B>,
{
    /// The tensor is the input itself, unless that is a parameter: the operation that made it
    /// expects a gradient even when no used output depends on it.
    type State = (Shared, usize, Option<AnyTensor>);

    fn backward(
        self,
        ops: Ops<Self::State, 2>,
        gradients: &mut grads::Gradients,
        _: &mut Checkpointer,
    ) {
        let (shared, index, stand_in) = ops.state;
        let mut exchange = shared.lock();
        if let Some(differentiate) = exchange.differentiate.take() {
            let of_outputs = std::mem::take(&mut exchange.of_outputs);
            exchange.of_leaves = differentiate(of_outputs).unwrap_or_else(|error| fail(error));
        }
        let zeros = |like: AnyTensor| {
            AnyTensor::from(like.clone().flatten().zeros_like()).reshape(like.shape())
        };
        let parameters = std::mem::take(&mut exchange.parameters);
        let mut take = |index: usize| exchange.of_leaves.get_mut(index).and_then(Option::take);
        let own = ops.parents[0]
            .as_ref()
            .map(|input| (take(index).or_else(|| stand_in.map(zeros)), input.id));
        for (gradient, node) in
            parameters.into_iter().map(|(index, node)| (take(index), node)).chain(own)
        {
            if let Some(gradient) = gradient {
                gradients.register::<B>(
                    node,
                    into_primitive::<B>(gradient).unwrap_or_else(|error| fail(error)),
                );
            }
        }
    }
}

fn into_primitive<B: Backend>(tensor: AnyTensor) -> Result<FloatTensor<B>>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let tensor = DispatchTensor::try_into_backend(tensor.0.into_dispatch());
    Ok(tensor.map_err(Error::Invalid)?.float())
}

fn from_primitive<B: Backend>(tensor: FloatTensor<B>) -> AnyTensor
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let tensor = DispatchTensor::from_backend(burn::backend::BackendTensor::<B>::Float(tensor));
    AnyTensor(Tensor::from_dispatch(tensor))
}
