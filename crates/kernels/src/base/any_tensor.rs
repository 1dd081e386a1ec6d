use burn::backend::{BackendTensor, DispatchTensorKind};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{DType, Device, FloatDType, Gradients, Shape, Tensor, TensorData};

use crate::base::error::{Error, Result, ensure};

/// A float tensor of any rank, so that a model's parameters fit one list.
#[derive(Clone, Debug)]
// Burn keeps the rank in the type alone. This wrapper calls only methods that don't look at it.
pub struct AnyTensor(pub(crate) Tensor<1>);

impl<const D: usize> From<Tensor<D>> for AnyTensor {
    fn from(tensor: Tensor<D>) -> Self {
        Self(Tensor::from_dispatch(tensor.into_dispatch()))
    }
}

impl From<BridgeTensor> for AnyTensor {
    fn from(tensor: BridgeTensor) -> Self {
        Self(Tensor::from_bridge(tensor))
    }
}

impl From<AnyTensor> for BridgeTensor {
    fn from(tensor: AnyTensor) -> Self {
        tensor.0.into_bridge()
    }
}

impl AnyTensor {
    /// Puts host data on a device, keeping its float type.
    pub fn from_data(data: TensorData, device: &Device) -> Result<Self> {
        let (bytes, shape, dtype) = data.into_parts();
        ensure!(dtype.is_float(), "expected floats, not {dtype:?}");
        let flat = TensorData::from_bytes(bytes, [shape.num_elements()], dtype);
        Ok(Self(Tensor::from_data(flat, (device, dtype))).reshape(shape))
    }

    /// Gives the tensor its rank back.
    pub fn into_tensor<const D: usize>(self) -> Result<Tensor<D>> {
        let shape = self.shape();
        ensure!(
            shape.num_dims() == D,
            "expected {D} axes, but the shape is {:?}",
            shape.as_slice()
        );
        Ok(Tensor::from_dispatch(self.0.into_dispatch()))
    }

    /// Waits for the device and copies the values to the host.
    pub fn into_data(self) -> Result<TensorData> {
        self.0.try_into_data().map_err(Error::from_burn)
    }

    /// Waits for the device and copies the values to the host, as `f32`.
    pub fn into_vec(self) -> Result<Vec<f32>> {
        let data = self.into_data()?;
        data.try_into_vec_as().map_err(Error::from_burn)
    }

    /// Reads the values as `f32`, without a copy if they lie so on the CPU.
    pub(crate) fn read<R>(self, read: impl FnOnce(&[f32]) -> R) -> Result<R> {
        let tensor = self.0.into_dispatch();
        if let DispatchTensorKind::Flex(BackendTensor::Float(own)) = &tensor.kind
            && let Some(values) = own.as_slice()
        {
            return Ok(read(values));
        }
        Ok(read(&Self(Tensor::from_dispatch(tensor)).into_vec()?))
    }

    /// The length of each axis.
    pub fn shape(&self) -> Shape {
        self.0.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// Where the tensor lives.
    pub fn device(&self) -> Device {
        self.0.device()
    }

    /// The same values on another device.
    pub fn to_device(self, device: &Device) -> Self {
        self.map_flat(|values| values.to_device(device))
    }

    /// Whether a backward pass keeps this tensor's gradient.
    pub fn is_require_grad(&self) -> bool {
        self.0.is_require_grad()
    }

    /// Whether operations on it are recorded for a backward pass.
    #[doc(hidden)]
    pub fn is_autodiff(&self) -> bool {
        self.0.is_autodiff()
    }

    /// Whether a gradient flows through it.
    #[doc(hidden)]
    pub fn is_tracked(&self) -> bool {
        self.0.is_tracked()
    }

    /// The same values, cut off from what they were computed from.
    #[doc(hidden)]
    pub fn into_leaf(self, keeps_gradient: bool) -> Self {
        Self(self.0.detach().set_require_grad(keeps_gradient))
    }

    /// Takes this tensor's gradient, if the loss depended on it.
    pub fn take_gradient(&self, gradients: &mut Gradients) -> Option<Self> {
        self.is_require_grad().then(|| self.0.grad_remove(gradients).map(Self))?
    }

    /// The same values outside any autodiff graph.
    pub fn without_autodiff(self) -> Self {
        Self(self.0.without_autodiff())
    }

    pub(crate) fn from_vec(values: Vec<f32>, shape: Shape, device: &Device) -> Self {
        let count = values.len();
        let flat = Tensor::from_data(TensorData::new(values, [count]), (device, DType::F32));
        Self(flat).reshape(shape)
    }

    pub(crate) fn len(&self) -> usize {
        self.shape().num_elements()
    }

    /// The same values in another float type.
    pub fn cast(self, dtype: FloatDType) -> Self {
        if self.dtype() == dtype.into() { self } else { Self(self.0.cast(dtype)) }
    }

    /// The same values in another shape.
    #[doc(hidden)]
    pub fn reshape(self, shape: Shape) -> Self {
        use burn::backend::{Dispatch, ops::FloatTensorOps};
        if self.shape() == shape {
            return self;
        }
        let reshaped = Dispatch::float_reshape(self.0.into_dispatch(), shape);
        Self(Tensor::from_dispatch(reshaped))
    }

    pub(crate) fn with_dims<const D: usize>(self, dims: [usize; D]) -> Tensor<D> {
        Tensor::from_dispatch(self.reshape(dims.into()).0.into_dispatch())
    }

    /// A half-precision tensor in `f32`, and any other as it is.
    pub fn widen(self) -> Self {
        if self.dtype() == DType::F64 { self } else { self.cast(FloatDType::F32) }
    }

    /// Changes the values as one row, and gives the result this tensor's shape.
    pub fn map_flat(self, change: impl FnOnce(Tensor<1>) -> Tensor<1>) -> Self {
        let shape = self.shape();
        Self(change(self.flatten())).reshape(shape)
    }

    /// The values as one row.
    pub fn flatten(self) -> Tensor<1> {
        let len = self.len();
        self.with_dims([len])
    }
}

pub(crate) fn check_device(found: &Device, expected: &Device) -> Result<()> {
    ensure!(
        found.clone().without_autodiff() == expected.clone().without_autodiff(),
        "tensors are on different devices: {found:?} and {expected:?}"
    );
    Ok(())
}
