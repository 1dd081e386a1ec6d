//! Marks the two passes of a recomputed block in Burn's queue, and makes a step's random draws.

use burn::tensor::Device;
use burn_cubecl::fusion::{CubeFusionHandle, FallbackOperation};
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::FusionTensor;
use burn_fusion::stream::Context;
use burn_ir::{FloatOperationIr, NumericOperationIr, OperationIr};
use nilas_compile::marker;

use super::draws::{Draw, Draws, Log, Pass, unrepeatable};
use super::executor::draw_key;
use super::fallback::run_with_burn;
use super::state::open_step;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::cuda::bridge::{enqueue, index_of, primitives};

/// One call of `recompute` in a compiled step.
pub struct Recomputation {
    gpu: usize,
    log: Log,
}

impl Recomputation {
    /// `None` unless this thread has a step open on `device`.
    pub fn new(device: &Device) -> Option<Self> {
        let gpu = index_of(device).filter(|&gpu| open_step(gpu).is_some())?;
        Some(Self { gpu, log: Log::default() })
    }

    /// Runs the block for the forward pass.
    pub fn first_pass<R>(&self, forward: impl FnOnce() -> R) -> R {
        self.pass(marker::FIRST_PASS, Pass::First(self.log.clone()), forward)
    }

    /// Runs the block again, with the same random draws. [`backward`](Self::backward) must follow.
    pub fn second_pass<R>(&self, forward: impl FnOnce() -> R) -> R {
        self.pass(marker::SECOND_PASS, Pass::Second(self.log.clone(), 0), forward)
    }

    /// Runs the backward pass that starts from these `outputs` of the second pass.
    pub fn backward<R>(&self, outputs: &[AnyTensor], backward: impl FnOnce() -> R) -> Result<R> {
        let outputs = outputs.iter().map(|output| output.clone().without_autodiff());
        let outputs = primitives(outputs.collect())?.into_iter().map(FusionTensor::into_ir);
        enqueue(self.gpu, marker::BACKWARD, [&Vec::from_iter(outputs), &[]], |_| {});
        let result = backward();
        enqueue(self.gpu, marker::BACKWARD_END, [&[]; 2], |_| {});
        Ok(result)
    }

    fn pass<R>(&self, name: &'static str, pass: Pass, forward: impl FnOnce() -> R) -> R {
        let gpu = self.gpu;
        enqueue(gpu, name, [&[]; 2], move |_| with_draws(gpu, |own| own.passes.push(pass.clone())));
        let result = forward();
        let end = move |_: &mut _| with_draws(gpu, |own| drop(own.passes.pop()));
        enqueue(gpu, marker::PASS_END, [&[]; 2], end);
        result
    }
}

/// The step isn't locked while anything is drawn.
fn with_draws<R>(gpu: usize, work: impl FnOnce(&mut Draws) -> R) -> R {
    match &mut *open_step(gpu) {
        Some(step) => work(&mut step.draws),
        None => work(&mut Draws::default()),
    }
}

/// The key for a graph's next random tensor, with a number that equal keys of a step share.
pub(super) fn next_key(gpu: usize) -> Result<(CubeTensor, usize)> {
    let (key, number) = match with_draws(gpu, Draws::repeat)? {
        Some(Draw::Key(key, number)) => (key, number),
        Some(Draw::Tensor(_)) => return Err(unrepeatable()),
        None => (draw_key(gpu), with_draws(gpu, Draws::number_new_key)),
    };
    with_draws(gpu, |draws| draws.log(&Draw::Key(key.clone(), number)));
    Ok((key, number))
}

/// Has Burn run an operation, unless that is a random one whose result a first pass has logged.
pub(super) fn run_or_repeat(
    gpu: usize,
    context: &mut Context<CubeFusionHandle>,
    (description, operation): (&OperationIr, &dyn FallbackOperation),
) -> Result<()> {
    let (OperationIr::Float(_, FloatOperationIr::Random(random))
    | OperationIr::NumericInt(_, NumericOperationIr::IntRandom(random))) = description
    else {
        return run_with_burn(context, description, operation);
    };
    let id = context.tensors[&random.out.id].id;
    match with_draws(gpu, Draws::repeat)? {
        Some(Draw::Tensor(handle)) => context.handles.register_handle(id, handle),
        Some(Draw::Key(..)) => return Err(unrepeatable()),
        None => run_with_burn(context, description, operation)?,
    }
    if let Some(handle) = context.handles.get_handle_ref(&id) {
        with_draws(gpu, |draws| draws.log(&Draw::Tensor(handle.clone())));
    }
    Ok(())
}
