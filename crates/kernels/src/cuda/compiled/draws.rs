//! Gives the second pass of a recomputed block the random draws of its first.
//!
//! Seeding Burn's generator would break the graph, so the first pass logs its draws and the second
//! reads the log. This happens while a graph's inputs are fetched, which is in the order of the
//! step's code. So it makes no difference where the graph breaks.

use std::sync::{Arc, Mutex};

use burn_cubecl::fusion::{CubeFusionHandle, FallbackOperation};
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::Context;
use burn_ir::{FloatOperationIr, NumericOperationIr, OperationIr};

use super::executor::draw_key;
use super::state::open_step;
use crate::base::error::{Error, Result};
use crate::cuda::locks::lock;

/// The draws of one block's first pass.
pub(super) type Log = Arc<Mutex<Vec<Draw>>>;

#[derive(Clone, Debug)]
pub(super) enum Draw {
    /// The key from which generated kernels compute a random tensor, and its number in the step.
    Key(CubeTensor, usize),
    /// A random tensor that Burn has made, such as one of integers.
    Tensor(CubeFusionHandle),
}

#[derive(Clone, Debug)]
pub(super) enum Pass {
    First(Log),
    /// It has repeated so many of the draws.
    Second(Log, usize),
}

/// The state of one step.
#[derive(Default)]
pub(super) struct Draws {
    /// The passes that are under way, outermost first.
    pub passes: Vec<Pass>,
    keys_drawn: usize,
}

impl Draws {
    /// The draw to repeat, if a second pass is under way.
    fn repeat(&mut self) -> Result<Option<Draw>> {
        for pass in self.passes.iter_mut().rev() {
            if let Pass::Second(log, repeated) = pass {
                *repeated += 1;
                return lock(log).get(*repeated - 1).cloned().map(Some).ok_or_else(unrepeatable);
            }
        }
        Ok(None)
    }

    /// First passes around a second one belong to blocks that don't contain this draw.
    fn log(&self, draw: &Draw) {
        for pass in self.passes.iter().rev() {
            let Pass::First(log) = pass else { break };
            lock(log).push(draw.clone());
        }
    }
}

fn unrepeatable() -> Error {
    Error::Invalid(
        "the backward pass can't repeat the random numbers of a recomputed block: the block must do \
         the same each time, and either both of its passes are compiled or neither is"
            .into(),
    )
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
        None => {
            let number = with_draws(gpu, |draws| {
                draws.keys_drawn += 1;
                draws.keys_drawn
            });
            (draw_key(gpu), number)
        }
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
        operation.run(context);
        return Ok(());
    };
    let id = context.tensors[&random.out.id].id;
    match with_draws(gpu, Draws::repeat)? {
        Some(Draw::Tensor(handle)) => context.handles.register_handle(id, handle),
        Some(Draw::Key(..)) => return Err(unrepeatable()),
        None => operation.run(context),
    }
    if let Some(handle) = context.handles.get_handle_ref(&id) {
        with_draws(gpu, |draws| draws.log(&Draw::Tensor(handle.clone())));
    }
    Ok(())
}
