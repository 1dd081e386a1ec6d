//! Reads Burn's CPU tensors in place, and makes a result one step of autodiff.

use burn::backend::tensor::FloatTensor;
use burn::backend::{BackendTensor, DispatchTensorKind, Flex};
use burn::tensor::{DType, Device, Shape, Tensor};
use rayon::prelude::*;

use super::gemm::Matrix;
use super::parallel::{on_pool, zeros};
use crate::autodiff::with_backward;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::route::Route;

/// `None` where a layer doesn't apply.
pub type Outcome<T = AnyTensor> = Option<Result<T>>;

/// The gradient of each of an operation's tensors, if it is wanted.
pub(super) type Gradients = Vec<Option<Vec<f32>>>;

/// A tensor's values, dense.
pub(super) struct Dense(FloatTensor<Flex>);

/// A tensor's values, as matrices along its last two axes.
pub(super) struct Matrices(FloatTensor<Flex>);

/// Whether the layers take a tensor like this.
pub fn serves(tensor: &(impl Clone + Into<AnyTensor>)) -> bool {
    let tensor: AnyTensor = tensor.clone().into();
    tensor.dtype() == DType::F32 && tensor.len() > 0 && Route::of(&tensor.device()) == Route::Cpu
}

fn storage(tensor: &(impl Clone + Into<AnyTensor>)) -> Option<FloatTensor<Flex>> {
    if serves(tensor) { flex(tensor.clone().into()) } else { None }
}

pub(super) fn flex(tensor: AnyTensor) -> Option<FloatTensor<Flex>> {
    match tensor.without_autodiff().0.into_dispatch().kind {
        DispatchTensorKind::Flex(BackendTensor::Float(own)) => Some(own),
        _ => None,
    }
}

impl Dense {
    pub fn of(tensor: &(impl Clone + Into<AnyTensor>)) -> Option<Self> {
        storage(tensor).map(Self::new)
    }

    /// Of a parameter that may be absent, and otherwise has `len` values.
    pub fn of_optional(tensor: Option<&Tensor<1>>, len: usize) -> Option<Option<Self>> {
        tensor
            .map_or(Some(None), |tensor| Self::of(tensor).filter(|own| own.len() == len).map(Some))
    }

    pub fn new(tensor: FloatTensor<Flex>) -> Self {
        Self(if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() })
    }

    /// The values, after `change` has had each numbered chunk of `len`. They stay in their memory,
    /// which is likely in the cache, unless another tensor shares it.
    pub fn changed(self, len: usize, change: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
        let (mut values, shared) = if self.0.is_unique() {
            (self.0.into_data().try_into_vec().expect("it is f32"), None)
        } else {
            (zeros(self.len()), Some(&*self))
        };
        values.par_chunks_mut(len).enumerate().for_each(|(number, chunk)| {
            if let Some(shared) = shared {
                chunk.copy_from_slice(&shared[number * len..][..chunk.len()]);
            }
            change(number, chunk);
        });
        values
    }
}

impl std::ops::Deref for Dense {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_slice().expect("it is contiguous")
    }
}

impl Matrices {
    pub fn of<const D: usize>(tensor: &Tensor<D>) -> Option<Self> {
        let own = storage(tensor)?;
        let strides = own.layout().strides();
        let fits = strides.iter().all(|&stride| stride >= 0) && strides[D - 2..].contains(&1);
        Some(Self(if fits { own } else { own.to_contiguous() }))
    }

    /// The one at these places along the other axes.
    pub fn at(&self, places: &[usize]) -> Matrix<'_> {
        let layout = self.0.layout();
        let strides = layout.strides();
        let offset: usize =
            places.iter().zip(strides).map(|(place, &stride)| place * stride as usize).sum();
        let values = &self.0.storage()[layout.start_offset() + offset..];
        match strides[places.len()..] {
            [pitch, 1] => Matrix::new(values, pitch as usize),
            [_, pitch] => Matrix::new(values, pitch as usize).transposed(),
            _ => unreachable!("a matrix has two axes"),
        }
    }
}

/// The tensor of `values`, which were computed from the `leaves` that are there. `differentiate` is
/// given its gradient, and whether each leaf needs one.
pub(super) fn result<const N: usize>(
    (values, dims): (Vec<f32>, impl Into<Shape>),
    leaves: [Option<AnyTensor>; N],
    differentiate: impl FnOnce(Dense, [bool; N]) -> Gradients + Send + 'static,
) -> Outcome {
    super::allocator::keep_freed_memory();
    let is_wanted = leaves.each_ref().map(|leaf| leaf.as_ref().is_some_and(AnyTensor::is_tracked));
    let shapes = leaves.each_ref().map(|leaf| leaf.as_ref().map(AnyTensor::shape));
    let device = leaves.iter().flatten().next()?.device().without_autodiff();
    let output = AnyTensor::from_vec(values, dims.into(), &device);
    let backward = move |mut of_outputs: Vec<Option<AnyTensor>>| {
        let Some(gradient) = of_outputs.pop().flatten().and_then(flex) else {
            return Ok(Vec::new());
        };
        let gradient = Dense::new(gradient);
        let gradients = on_pool(gradient.len(), || differentiate(gradient, is_wanted));
        Ok(tensors(gradients, shapes, &device))
    };
    let outputs = with_backward(leaves.into_iter().flatten().collect(), vec![output], backward);
    Some(outputs.map(|mut outputs| outputs.remove(0)))
}

fn tensors<const N: usize>(
    gradients: Gradients,
    shapes: [Option<Shape>; N],
    device: &Device,
) -> Vec<Option<AnyTensor>> {
    let present =
        gradients.into_iter().zip(shapes).filter_map(|(values, shape)| Some((values, shape?)));
    present.map(|(values, shape)| Some(AnyTensor::from_vec(values?, shape, device))).collect()
}
