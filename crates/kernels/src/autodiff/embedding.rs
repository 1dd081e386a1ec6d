//! Sums the gradient of a half-precision embedding table in `f32`.
//!
//! Burn adds each token's gradient to its row in the type of that gradient. In `bf16` a row stops
//! growing after 256 equal terms, so a frequent token gets a fraction of its gradient. The lookup has
//! to give the half type, since the layer after it takes no other. So the gradient of the lookup's
//! result is widened instead, on its way back.

use std::any::Any;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, TensorMetadata, TensorPrimitive};
use burn::tensor::container::TensorContainer;
use burn::tensor::{FloatDType, Tensor};
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::CheckpointStrategy;
use burn_autodiff::grads::{DistributedRegistration, Gradients};
use burn_autodiff::ops::{Backward, Ops, OpsKind};
use burn_autodiff::{Autodiff, NodeId};

use super::primitive::{Unary, apply_unary};
use crate::base::error::Result;
use crate::route::is_known_backend;

/// The nodes of the cast tables in the graphs that are alive, each with its gradient so far.
static TABLES: Mutex<BTreeMap<u64, Option<Box<dyn Any + Send>>>> = Mutex::new(BTreeMap::new());

fn tables() -> MutexGuard<'static, BTreeMap<u64, Option<Box<dyn Any + Send>>>> {
    TABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_gradient<B: Backend>(table: u64) -> Option<FloatTensor<B>> {
    Some(*tables().get_mut(&table)?.take()?.downcast().ok()?)
}

/// Casts the table of Burn's `Embedding` for the lookup that follows at once.
///
/// Only [`backward`](crate::backward) can widen that lookup's gradient. Any other backward pass
/// calls `on_half_sum`.
pub fn cast_embedding_table<const D: usize>(
    table: Tensor<D>,
    dtype: FloatDType,
    on_half_sum: fn(),
) -> Result<Tensor<D>> {
    if !table.is_tracked() || !is_known_backend(&table.device()) {
        return Ok(table.cast(dtype));
    }
    apply_unary(table, CastTable { dtype, on_half_sum })
}

/// Runs `backward` on `loss`, such that the gradients of lookups are widened.
pub(super) fn widening_lookups<const D: usize, R>(
    loss: &Tensor<D>,
    backward: impl FnOnce(&Tensor<D>) -> R,
) -> Result<R> {
    if tables().is_empty() || !is_known_backend(&loss.device()) {
        return Ok(backward(loss));
    }
    Ok(backward(&apply_unary(loss.clone(), Root)?))
}

#[derive(Clone, Copy, Debug)]
struct CastTable {
    dtype: FloatDType,
    on_half_sum: fn(),
}

/// Keeps a node in [`TABLES`] for as long as its graph lives.
#[derive(Debug)]
struct Listed(u64);

impl Drop for Listed {
    fn drop(&mut self) {
        tables().remove(&self.0);
    }
}

impl Unary for CastTable {
    fn apply<B: Backend, C: CheckpointStrategy>(
        self,
        table: FloatTensor<Autodiff<B, C>>,
    ) -> FloatTensor<Autodiff<B, C>> {
        let original = table.primitive().dtype().into();
        let cast = B::float_cast(table.primitive().clone(), self.dtype);
        match Backward::<B, 1>::prepare::<C>(self, [table.node()]).compute_bound().stateful() {
            OpsKind::Tracked(node) => {
                let listed = Arc::new(OnceLock::new());
                let cast = node.finish((original, Arc::clone(&listed)), cast);
                tables().insert(cast.id().value, None);
                listed.get_or_init(|| Listed(cast.id().value));

                cast
            }
            OpsKind::UnTracked(node) => node.finish(cast),
        }
    }
}

impl<B: Backend> Backward<B, 1> for CastTable {
    type State = (FloatDType, Arc<OnceLock<Listed>>);

    fn backward(self, ops: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let gradient = take_gradient::<B>(ops.node.id.value).unwrap_or_else(|| {
            (self.on_half_sum)();
            gradients.consume::<B>(&ops.node)
        });
        if let Some(table) = &ops.parents[0] {
            gradients.register::<B>(table.id, B::float_cast(gradient, ops.state.0));
        }
    }
}

/// The first step of a backward pass. It changes no value, but installs [`Widen`], and has a
/// [`Signal`] run when the gradients of the lookups are complete.
#[derive(Debug)]
struct Root;

impl Unary for Root {
    fn apply<B: Backend, C: CheckpointStrategy>(
        self,
        loss: FloatTensor<Autodiff<B, C>>,
    ) -> FloatTensor<Autodiff<B, C>> {
        let value = loss.primitive().clone();
        let signal_id = NodeId::new();
        // Burn runs the deepest steps first, and of those equally deep, the root's last parent
        // first. A lookup is two steps from its parameter, so the signal is too.
        let mut signal = FloatTensor::<Autodiff<B, C>>::new(value.clone()).require_grad();
        for state in [None, Some((signal_id, value.clone()))] {
            let node = Backward::<B, 1>::prepare::<C>(Signal, [signal.node()]);
            signal = match node.compute_bound().stateful() {
                OpsKind::Tracked(node) => node.finish(state, value.clone()),
                OpsKind::UnTracked(node) => node.finish(value.clone()),
            };
        }
        let node = Backward::<B, 2>::prepare::<C>(self, [loss.node(), signal.node()]);
        match node.compute_bound().stateful() {
            OpsKind::Tracked(node) => node.finish(signal_id, value),
            OpsKind::UnTracked(node) => node.finish(value),
        }
    }
}

impl<B: Backend> Backward<B, 2> for Root {
    type State = NodeId;

    fn backward(self, ops: Ops<NodeId, 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let ones = gradients.consume::<B>(&ops.node);
        let widen = Box::new(Widen::<B> { signal_id: ops.state, backend: PhantomData });
        *gradients = Gradients::new_distributed::<B>(ops.node.clone(), ones, widen);
        let ones = gradients.consume::<B>(&ops.node);
        if let Some(loss) = &ops.parents[0] {
            gradients.register::<B>(loss.id, ones);
        }
    }
}

/// Calls [`Widen`] by registering a gradient for a node that doesn't exist.
#[derive(Debug)]
struct Signal;

impl<B: Backend> Backward<B, 1> for Signal {
    type State = Option<(NodeId, FloatTensor<B>)>;

    fn backward(self, ops: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        if let Some((signal_id, any_tensor)) = ops.state {
            gradients.register::<B>(signal_id, any_tensor);
        }
    }
}

/// Burn's hook for its own data parallelism is the one place that reaches a gradient by its node's
/// number. It is called whenever a gradient gets a term.
struct Widen<B> {
    signal_id: NodeId,
    backend: PhantomData<fn() -> B>,
}

impl<B: Backend> DistributedRegistration for Widen<B> {
    fn on_register(&mut self, node: &NodeId, container: &mut TensorContainer<u64>) {
        if *node == self.signal_id {
            container.remove::<TensorPrimitive<B>>(&node.value);
            Self::widen_lookups(container);
        } else if tables().contains_key(&node.value) {
            Self::collect(node.value, container);
        }
    }
}

impl<B: Backend> Widen<B> {
    /// Moves a term of a table's gradient to [`TABLES`]. Burn can't add terms of different types.
    fn collect(table: u64, container: &mut TensorContainer<u64>) {
        let Some(term) = container.remove::<TensorPrimitive<B>>(&table) else { return };
        let mut sum = B::float_cast(term.tensor(), FloatDType::F32);
        if let Some(earlier) = take_gradient::<B>(table) {
            sum = B::float_add(earlier, sum);
        }
        tables().insert(table, Some(Box::new(sum)));
    }

    fn widen_lookups(container: &mut TensorContainer<u64>) {
        // Burn numbers nodes as they are made, and has no other way to name a later one.
        let lookups: Vec<_> = tables().keys().map(|table| table + 1).collect();
        for lookup in lookups {
            let Some(gradient) = container.remove::<TensorPrimitive<B>>(&lookup) else { continue };
            let mut gradient = gradient.tensor();
            // A lookup's result has three axes. A tied output layer's transpose, say, has two.
            if gradient.shape().num_dims() == 3 {
                gradient = B::float_cast(gradient, FloatDType::F32);
            }
            container.register(lookup, TensorPrimitive::<B>::Float(gradient));
        }
    }
}
