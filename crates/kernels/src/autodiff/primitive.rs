//! Between Burn's tensors and the primitives that its autodiff works on.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, DispatchKindConversion, DispatchTensor, Flex};
use burn::tensor::{GradientCheckpointingStrategy, Tensor};
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};

use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Error, Result};

pub(super) fn into_primitive<B: Backend>(tensor: AnyTensor) -> Result<FloatTensor<B>>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let tensor = DispatchTensor::try_into_backend(tensor.0.into_dispatch());
    Ok(tensor.map_err(Error::Invalid)?.float())
}

pub(super) fn from_primitive<B: Backend>(tensor: FloatTensor<B>) -> AnyTensor
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let tensor = DispatchTensor::from_backend(burn::backend::BackendTensor::<B>::Float(tensor));
    AnyTensor(Tensor::from_dispatch(tensor))
}

/// An autodiff operation on one tensor, for any backend.
pub(super) trait Unary {
    fn apply<B: Backend, C: CheckpointStrategy>(
        self,
        input: FloatTensor<Autodiff<B, C>>,
    ) -> FloatTensor<Autodiff<B, C>>;
}

/// For a tracked tensor on the CPU or a CUDA GPU.
pub(super) fn apply_unary<const D: usize>(
    input: Tensor<D>,
    operation: impl Unary,
) -> Result<Tensor<D>> {
    fn on<B: Backend, C: CheckpointStrategy, const D: usize>(
        input: Tensor<D>,
        operation: impl Unary,
    ) -> Result<Tensor<D>>
    where
        DispatchTensor: DispatchKindConversion<Autodiff<B, C>>,
    {
        let output = operation.apply::<B, C>(into_primitive::<Autodiff<B, C>>(input.into())?);
        from_primitive::<Autodiff<B, C>>(output).into_tensor()
    }
    let balanced =
        input.gradient_checkpointing_strategy() == Some(GradientCheckpointingStrategy::Balanced);
    #[cfg(feature = "cuda")]
    if crate::cuda::index_of(&input.device()).is_some() {
        use burn::backend::Cube;
        return if balanced {
            on::<Cube, BalancedCheckpointing, D>(input, operation)
        } else {
            on::<Cube, NoCheckpointing, D>(input, operation)
        };
    }
    if balanced {
        on::<Flex, BalancedCheckpointing, D>(input, operation)
    } else {
        on::<Flex, NoCheckpointing, D>(input, operation)
    }
}
