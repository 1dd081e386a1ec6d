//! Between Burn's tensors and the primitives that its autodiff works on.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, DispatchKindConversion, DispatchTensor};
use burn::tensor::Tensor;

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
