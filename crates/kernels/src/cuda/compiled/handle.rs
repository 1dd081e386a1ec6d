use burn::backend::{BackendTensor, DispatchTensorKind};
use burn::tensor::kind::Autodiff;
use burn::tensor::{DType, Shape, Tensor};
use burn_fusion::FusionTensor;

use crate::cuda::bridge::Fusion;

/// A tensor of any kind on a GPU.
#[derive(Clone)]
pub(crate) struct Handle(pub(super) FusionTensor<Fusion>);

impl Handle {
    pub fn of<const D: usize, K: Autodiff>(tensor: &Tensor<D, K>) -> Option<Self> {
        let DispatchTensorKind::Cube(inner) =
            tensor.clone().without_autodiff().into_dispatch().kind
        else {
            return None;
        };
        match inner {
            BackendTensor::Float(tensor)
            | BackendTensor::Int(tensor)
            | BackendTensor::Bool(tensor) => Some(Self(tensor)),
            _ => None,
        }
    }

    pub fn kind(&self) -> (Shape, DType) {
        (self.0.shape.clone(), self.0.dtype)
    }

    /// Clones of a tensor have the same, and a new value has another.
    pub fn id(&self) -> u64 {
        self.0.id.value()
    }
}
