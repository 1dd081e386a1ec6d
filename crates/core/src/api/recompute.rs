use burn::module::Module;
use burn::tensor::Tensor;
use nilas_kernels::autodiff::with_backward;
use nilas_kernels::{AnyTensor, autocast, compute_dtype};

use super::weights::for_training;
use crate::base::random;
use crate::{Result, Weights};

/// `forward(block, input)`, whose activations aren't kept: the backward pass computes them again.
/// It is PyTorch's `checkpoint`, and trades about a third more time for memory.
///
/// The second pass has the first one's autocast and random draws, and leaves running statistics
/// alone. Gradients reach `input` and the block's parameters, and no tensor that `forward` captures.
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
    if !input.is_autodiff() {
        return Ok(forward(block, input));
    }
    let mut leaves = Weights::listed(block).tensors();
    leaves.push(input.clone().into());
    // The copy has running statistics of its own.
    let copy = block.valid();
    let dtype = compute_dtype();
    let device = input.device();
    let tracked = input.is_tracked();
    let input = input.detach().set_require_grad(false);
    let seed = random::mark_device(&device);
    let output = forward(&block.clone().no_grad(), input.clone()).without_autodiff();

    let differentiate = move |mut gradients: Vec<Option<AnyTensor>>| {
        let Some(Some(gradient)) = gradients.pop() else { return Ok(Vec::new()) };
        let block = for_training(copy);
        let input = input.detach().set_require_grad(tracked);
        // Seeding ends a compiled graph, so the block's two passes go between one pair of seeds.
        let replay = || {
            let output = autocast(dtype, || forward(&block, input.clone()));
            if !output.is_tracked() {
                return Ok(None);
            }
            let product = output * gradient.into_tensor::<O>()?.autodiff();
            nilas_kernels::backward(&product.sum()).map(Some)
        };
        let Some(mut gradients) = random::replay_draws(&device, seed, replay)? else {
            return Ok(Vec::new());
        };
        let leaves = Weights::listed(&block).tensors().into_iter().chain([input.into()]);
        Ok(leaves.map(|leaf| leaf.take_gradient(&mut gradients)).collect())
    };
    Ok(with_backward(leaves, vec![output.into()], differentiate)?.remove(0).into_tensor()?)
}
