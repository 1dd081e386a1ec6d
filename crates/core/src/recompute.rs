//! Activation checkpointing: a block runs once without autodiff, and again in the backward pass.

use std::collections::{HashMap, VecDeque};

use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Device, Gradients, Tensor};
use foldhash::fast::FixedState;
use nilas_kernels::autodiff::with_backward;
use nilas_kernels::compile::{self, Recomputation};
use nilas_kernels::{AnyTensor, Autocast, is_compiling};

use crate::base::panic::raise;
use crate::base::random::{self, Seed};
use crate::sharding::{GatheredLeaves, Sharding};
use crate::{Result, Tensors, ensure};

/// `forward(block, input)`, whose activations aren't kept: the backward pass computes them again.
/// It is PyTorch's `checkpoint`, and trades about a third more time for memory.
///
/// The second pass has the first one's autocast and random draws, and leaves running statistics
/// alone. Gradients reach `input` and the block's parameters. It is an error if `forward` captures
/// a tensor that needs a gradient: make that an input of [`recompute_many`].
///
/// In a compiled step, both passes are part of the step's graph, and the second one computes only
/// what the gradients need. Under `shard_parameters`, the block's weights are gathered for each
/// pass and freed after it.
///
/// ```
/// use burn::nn::{Linear, LinearConfig};
/// use burn::tensor::{Device, Tensor};
///
/// let device = Device::flex().autodiff();
/// let block = LinearConfig::new(4, 4).init(&device);
/// let input = Tensor::<2>::ones([2, 4], &device);
/// let output = nilas_core::recompute(&block, input, |block: &Linear, x| block.forward(x).tanh())?;
/// assert!(block.weight.grad(&output.sum().backward()).is_some());
/// # Ok::<(), nilas_core::Error>(())
/// ```
pub fn recompute<M: Module + 'static, const I: usize, const O: usize>(
    block: &M,
    input: Tensor<I>,
    forward: impl Fn(&M, Tensor<I>) -> Tensor<O> + Send + 'static,
) -> Result<Tensor<O>> {
    recompute_many(block, input, forward)
}

/// [`recompute`] for a block with several inputs or outputs, in tuples or vectors. `forward` may
/// capture what needs no gradient, such as a mask.
///
/// ```
/// use burn::nn::{Linear, LinearConfig};
/// use burn::tensor::{Device, Tensor};
///
/// let device = Device::flex().autodiff();
/// let block = LinearConfig::new(4, 4).init(&device);
/// let input = Tensor::<2>::ones([2, 4], &device);
/// let timestep = Tensor::<2>::ones([2, 4], &device).require_grad();
/// let inputs = (input, timestep.clone());
/// let output = nilas_core::recompute_many(&block, inputs, |block: &Linear, (x, timestep)| {
///     block.forward(x + timestep)
/// })?;
/// assert!(timestep.grad(&output.sum().backward()).is_some());
/// # Ok::<(), nilas_core::Error>(())
/// ```
pub fn recompute_many<M: Module + 'static, I: Tensors, O: Tensors>(
    block: &M,
    inputs: I,
    forward: impl Fn(&M, I) -> O + Send + 'static,
) -> Result<O> {
    // A sharded block is whole only during each of its two passes.
    let (sharding, sharded_block) = Sharding::of_block(block)?.unzip();
    let block = sharded_block.as_ref().unwrap_or(block);
    let given = inputs.list();
    let mode = BlockMode::of(block);
    // The block's weights need their gradients even if no input does.
    let of_input = given.iter().find(|input| input.is_autodiff()).map(AnyTensor::device);
    let Some(device) = of_input.or_else(|| mode.autodiff_device.clone()) else {
        return match &sharding {
            Some(sharding) => {
                Ok(sharding.with_gathered(&mut block.clone(), |block| forward(block, inputs))?.0)
            }
            None => Ok(forward(block, inputs)),
        };
    };

    let tracked: Vec<bool> = given.iter().map(AnyTensor::is_tracked).collect();
    let needs_backward = tracked.contains(&true) || !mode.trainable.is_empty();
    // This copy has running statistics of its own, as they are before the first pass.
    let copy = needs_backward.then(|| block.valid());
    let inputs = inputs.with(given.iter().map(|input| input.clone().into_leaf(false)))?;
    let run_first = |block: M| {
        let (passes, outcome) = Passes::run_first(&device, || {
            with_whole(sharding.as_ref(), &mut block.no_grad(), |block| {
                forward(block, inputs.clone())
            })
        });
        outcome.map(|(outputs, _)| (passes, outputs))
    };
    let (mut passes, mut outputs) = run_first(block.clone())?;
    // Outside a trainer, an `autocast` in the block may have started the compiler halfway. The second
    // pass couldn't repeat those draws, so the first one runs again, now compiled from its start.
    if let (Passes::Seeded(..), Some(copy)) = (&passes, &copy)
        && is_compiling(&device)
    {
        (passes, outputs) = run_first(BlockMode::of(block).restore(copy.valid()).0)?;
    }
    let constants = outputs.list();
    ensure!(
        !constants.iter().any(AnyTensor::is_tracked),
        "a recomputed block captures a tensor that needs a gradient, and would give it none: pass \
         it among the inputs of recompute_many"
    );
    let Some(copy) = copy else { return Ok(outputs) };

    let sources = mode.trainable.iter().cloned().chain(given).collect();
    let autocast = Autocast::current();
    let is_compiled = matches!(passes, Passes::Compiled(_));
    let differentiate = move |output_gradients| -> Result<Vec<Option<AnyTensor>>> {
        let passes = passes.for_second_pass();
        let (mut block, weights) = mode.restore(copy);
        let leaves = inputs.list().into_iter().zip(tracked);
        let leaves: Vec<_> = leaves.map(|(input, tracked)| input.into_leaf(tracked)).collect();
        let inputs = inputs.with(leaves.iter().cloned())?;
        let (outputs, gathered) = passes.run_second(|| {
            with_whole(sharding.as_ref(), &mut block, |block| {
                autocast.run(|| forward(block, inputs).list())
            })
        })?;
        let Some(mut gradients) = passes.backward(outputs, output_gradients)? else {
            return Ok(Vec::new());
        };
        if let Some(sharding) = &sharding {
            sharding.scatter(gathered.take_gradients(&mut gradients))?;
        }
        Ok(weights.iter().chain(&leaves).map(|leaf| leaf.take_gradient(&mut gradients)).collect())
    };
    let constants = constants.into_iter().map(AnyTensor::without_autodiff).collect();
    let tracked_outputs = with_backward(sources, constants, move |output_gradients| {
        // The second pass is compiled if the first was, even where the backward pass around it isn't.
        let gradients = match is_compiled && !is_compiling(&device) {
            true => compile::step(&device, || differentiate(output_gradients))?,
            false => differentiate(output_gradients),
        };
        Ok(gradients.unwrap_or_else(|error| raise(error)))
    })?;
    Ok(outputs.with(tracked_outputs)?)
}

/// Runs `work` on a block whose parameters, if they are sharded, look whole.
fn with_whole<M: Module, R>(
    sharding: Option<&Sharding>,
    block: &mut M,
    work: impl FnOnce(&mut M) -> R,
) -> Result<(R, GatheredLeaves)> {
    match sharding {
        Some(sharding) => sharding.with_gathered(block, work),
        None => Ok((work(block), GatheredLeaves::default())),
    }
}

/// How a block's two passes come to make the same random draws.
enum Passes {
    /// The compiler knows of both, and gives them the same random keys.
    Compiled(Recomputation),
    /// Burn's generator is seeded alike before each.
    Seeded(Device, Seed),
}

impl Passes {
    fn run_first<R>(device: &Device, forward: impl FnOnce() -> R) -> (Self, R) {
        if let Some(compiled) = Recomputation::new(device) {
            let result = compiled.first_pass(forward);
            return (Self::Compiled(compiled), result);
        }
        (Self::Seeded(device.clone(), random::mark_device(device)), forward())
    }

    /// A compiled pass can't repeat the draws of an uncompiled one, since equal seeds give it other
    /// numbers. So if the second pass is compiled, it gets an empty log, and any draw is an error.
    fn for_second_pass(self) -> Self {
        match &self {
            Self::Seeded(device, _) => Recomputation::new(device).map_or(self, Self::Compiled),
            Self::Compiled(_) => self,
        }
    }

    fn run_second<R>(&self, forward: impl FnOnce() -> R) -> R {
        match self {
            Self::Compiled(compiled) => compiled.second_pass(forward),
            Self::Seeded(device, seed) => random::replay_draws(device, *seed, forward),
        }
    }

    /// PyTorch's `torch.autograd.backward(outputs, gradients)`. It gives `None` if no gradient
    /// flows into the block.
    fn backward(
        &self,
        outputs: Vec<AnyTensor>,
        gradients: Vec<Option<AnyTensor>>,
    ) -> Result<Option<Gradients>> {
        let mut pairs = Vec::new();
        for (output, gradient) in outputs.into_iter().zip(gradients) {
            if output.is_tracked() && gradient.is_some() {
                pairs.push((output, gradient));
            }
        }
        let (outputs, gradients): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let run = || -> Result<Option<Gradients>> {
            let Some(first) = outputs.first() else { return Ok(None) };
            // Burn starts a backward pass from ones. This root ignores them, and hands each output
            // its gradient.
            let value = Tensor::<1>::zeros([1], &first.device().without_autodiff());
            let mut root = with_backward(outputs.clone(), vec![value.into()], |_| Ok(gradients))?;
            Ok(Some(root.remove(0).flatten().backward()))
        };
        match self {
            Self::Compiled(compiled) => compiled.backward(&outputs, run)?,
            Self::Seeded(..) => run(),
        }
    }
}

/// Which of a block's parameters need gradients, and which of its layers are in training mode.
#[derive(Default)]
struct BlockMode {
    /// A tied parameter is listed once.
    trainable: Vec<AnyTensor>,
    place_by_id: HashMap<ParamId, usize, FixedState>,
    /// For each float parameter in the order of a visit, its place in `trainable`. An id wouldn't
    /// tell a parameter from a frozen clone of it.
    places: VecDeque<Option<usize>>,
    is_training: VecDeque<bool>,
    autodiff_device: Option<Device>,
}

impl BlockMode {
    /// This also draws lazy parameters, so that they take none of the first pass's random numbers.
    fn of(block: &impl Module) -> Self {
        let mut mode = Self::default();
        block.visit(&mut mode);
        mode
    }

    /// Puts a copy of the block into this mode, and returns it with its trainable parameters. Those
    /// are new leaves, because a nested backward pass can't share nodes with the one around it.
    fn restore<M: Module>(mut self, copy: M) -> (M, Vec<AnyTensor>) {
        self.trainable = self.trainable.into_iter().map(|weight| weight.into_leaf(true)).collect();
        (copy.train().map(&mut self), self.trainable)
    }
}

impl ModuleVisitor for BlockMode {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.autodiff_device.is_none() && param.is_autodiff() {
            self.autodiff_device = Some(param.device());
        }
        let mut place = None;
        if param.is_tracked() {
            place = Some(*self.place_by_id.entry(param.id).or_insert_with(|| {
                self.trainable.push(param.base().into());
                self.trainable.len() - 1
            }));
        }
        self.places.push_back(place);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.is_training.push_back(flag.is_enabled());
    }
}

impl ModuleMapper for BlockMode {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.places.pop_front().flatten() {
            Some(place) => param.map(|_| {
                let leaf = self.trainable[place].clone().into_tensor();
                leaf.expect("a module is mapped in the order in which it is visited")
            }),
            None if param.is_require_grad() => param.set_require_grad(false),
            None => param,
        }
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        match self.is_training.pop_front() {
            Some(is_training) => flag.with_value(is_training),
            None => flag,
        }
    }
}
