use burn::module::Module;
use burn::tensor::Tensor;
use nilas_kernels::autodiff::with_backward;
use nilas_kernels::{AnyTensor, autocast, compute_dtype};

use crate::api::weights::for_training;
use crate::base::panic::raise;
use crate::base::random;
use crate::sharding::{Leaves, Sharding};
use crate::{Error, Result, Tensors, Weights, ensure};

/// `forward(block, input)`, whose activations aren't kept: the backward pass computes them again.
/// It is PyTorch's `checkpoint`, and trades about a third more time for memory.
///
/// The second pass has the first one's autocast and random draws, and leaves running statistics
/// alone. Gradients reach `input` and the block's parameters. It is an error if `forward` captures
/// a tensor that needs a gradient: make that an input of [`recompute_many`].
///
/// Under `shard_parameters`, the block's weights are gathered for each pass and freed after it.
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
    let given = inputs.list();
    // A sharded block is whole only during each of its two passes.
    let (sharding, of_shards) = Sharding::of_block(block)?.unzip();
    let block = of_shards.as_ref().unwrap_or(block);
    let mut leaves = Weights::listed(block).tensors();
    // The block's weights need their gradients even if no input does.
    let Some(first) = given.iter().chain(&leaves).find(|tensor| tensor.is_autodiff()) else {
        return match &sharding {
            Some(sharding) => {
                Ok(sharding.with_loan(&mut block.clone(), |block| forward(block, inputs))?.0)
            }
            None => Ok(forward(block, inputs)),
        };
    };
    let device = first.device();
    leaves.extend(given.iter().cloned());
    // The copy has running statistics of its own.
    let copy = block.valid();
    let dtype = compute_dtype();
    let tracked: Vec<bool> = given.iter().map(AnyTensor::is_tracked).collect();
    let inputs = inputs.with(given.into_iter().map(|input| input.into_leaf(false)))?;
    let seed = random::mark_device(&device);
    let (outputs, _) = whole(sharding.as_ref(), &mut block.clone().no_grad(), |block| {
        forward(block, inputs.clone())
    })?;
    ensure!(
        !outputs.list().iter().any(AnyTensor::is_tracked),
        "a recomputed block captures a tensor that needs a gradient, and would give it none: pass \
         it among the inputs of recompute_many"
    );

    let differentiate = move |output_gradients: Vec<Option<AnyTensor>>| {
        let mut block = for_training(copy);
        let leaves = inputs.list().into_iter().zip(tracked);
        let leaves: Vec<_> = leaves.map(|(input, tracked)| input.into_leaf(tracked)).collect();
        let inputs = inputs.with(leaves.iter().cloned())?;
        // Seeding ends a compiled graph, so the block's two passes go between one pair of seeds.
        let replay = || {
            let (outputs, used) = whole(sharding.as_ref(), &mut block, |block| {
                autocast(dtype, || forward(block, inputs))
            })?;
            let product = weighted_sum(outputs.list(), output_gradients);
            Ok::<_, Error>(
                product
                    .map(|product| nilas_kernels::backward(&product))
                    .transpose()?
                    .map(|gradients| (gradients, used)),
            )
        };
        let Some((mut gradients, used)) =
            random::replay_draws(&device, seed, replay).unwrap_or_else(|error| raise(error))
        else {
            return Ok(Vec::new());
        };
        if let Some(sharding) = &sharding {
            sharding
                .scatter(used.take_gradients(&mut gradients))
                .unwrap_or_else(|error| raise(error));
        }
        let leaves = Weights::listed(&block).tensors().into_iter().chain(leaves);
        Ok(leaves.map(|leaf| leaf.take_gradient(&mut gradients)).collect())
    };
    let constants = outputs.list().into_iter().map(AnyTensor::without_autodiff).collect();
    Ok(outputs.with(with_backward(leaves, constants, differentiate)?)?)
}

/// Runs `work` on a block whose parameters, if they are sharded, look whole.
fn whole<M: Module, R>(
    sharding: Option<&Sharding>,
    block: &mut M,
    work: impl FnOnce(&mut M) -> R,
) -> Result<(R, Leaves)> {
    match sharding {
        Some(sharding) => sharding.with_loan(block, work),
        None => Ok((work(block), Leaves::default())),
    }
}

/// A scalar whose gradient by each output is that output's of `gradients`.
fn weighted_sum(outputs: Vec<AnyTensor>, gradients: Vec<Option<AnyTensor>>) -> Option<Tensor<1>> {
    let terms = outputs.into_iter().zip(gradients).filter_map(|(output, gradient)| {
        let gradient = gradient.filter(|_| output.is_tracked())?;
        Some((output.flatten() * gradient.flatten().autodiff()).sum())
    });
    // Outputs may differ in type. The sum's own value isn't used, so the cast loses nothing.
    terms.reduce(|sum, term| {
        let dtype = sum.dtype();
        sum + term.cast(dtype)
    })
}
