//! Tensors whose rank is known only at run time, with PyTorch's rules for broadcasting and promotion.
//!
//! The methods raise an error where PyTorch would, so that formulas can be written without `?`. The
//! interpreter catches it, and adds the operation and the Python line.

mod arithmetic;
mod number;
mod reductions;
mod shaping;

use burn::backend::ops::{BoolTensorOps, FloatTensorOps, IntTensorOps};
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, BoolDType, DType, Device, Int, IntDType, Tensor, TensorData};
use nilas_core::internal::{raise, with_plain_errors};
use nilas_core::{Error, Result, ensure};
use nilas_kernels::{AnyTensor, compute_dtype};

pub(crate) use arithmetic::{Comparison, Operand, broadcast_shapes};
pub(crate) use number::Number;

/// Generated GPU kernels count elements in 32 bits.
const MOST_ELEMENTS: usize = i32::MAX as usize;

/// Raises an error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            nilas_core::internal::raise(nilas_core::Error::invalid(format!($($message)*)));
        }
    }};
}
pub(crate) use require;

/// Calls whichever of Burn's three functions is for tensors of this kind.
macro_rules! by_kind {
    ($kind:expr, $float:ident, $int:ident, $bool:ident, ($($argument:expr),*)) => {
        match $kind {
            Kind::Float => Dispatch::$float($($argument),*),
            Kind::Int => Dispatch::$int($($argument),*),
            Kind::Bool => Dispatch::$bool($($argument),*),
        }
    };
}
pub(crate) use by_kind;

/// What a tensor holds. An operation on two kinds gives the later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// `torch.bool`.
    Bool,
    /// Any of PyTorch's integer types, held as `i64`.
    Int,
    /// Any of PyTorch's float types, held as `f32`, or as `f64` under `64-true`.
    Float,
}

impl Kind {
    pub(crate) fn of(dtype: DType) -> Self {
        match dtype {
            _ if dtype.is_bool() => Self::Bool,
            _ if dtype.is_float() => Self::Float,
            _ => Self::Int,
        }
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Bool => "Booleans",
            Self::Int => "integers",
            Self::Float => "floats",
        })
    }
}

/// An input or output of a [`Program`](crate::Program): a tensor of any rank and kind.
///
/// Make one from a Burn tensor with `.into()`. Unlike Burn's tensors, it may have no axes.
#[derive(Clone, Debug)]
pub struct Value {
    shape: Vec<usize>,
    kind: Kind,
    /// It has the shape `[1]` if the value has no axes. It is `None` if the value has no elements.
    tensor: Option<DispatchTensor>,
}

impl<const D: usize, K: Basic> From<Tensor<D, K>> for Value {
    fn from(tensor: Tensor<D, K>) -> Self {
        Self::new(tensor.into_dispatch())
    }
}

impl Value {
    /// Puts host data on a device.
    pub fn from_data(data: TensorData, device: &Device) -> Self {
        let (shape, kind) = (data.shape().to_vec(), Kind::of(data.dtype()));
        if shape.contains(&0) {
            return Self::empty(shape, kind);
        }
        let (bytes, _, dtype) = data.into_parts();
        let data = TensorData::from_bytes(bytes, at_least_one_axis(&shape), dtype);
        let device = device.clone().without_autodiff();
        let dtype = match kind {
            Kind::Float => compute_dtype().into(),
            Kind::Int => DType::I64,
            Kind::Bool => device.settings().bool_dtype.into(),
        };
        let (data, device) = (data.convert_dtype(dtype), device.as_dispatch());
        let tensor = by_kind!(kind, float_from_data, int_from_data, bool_from_data, (data, device));
        Self { shape, kind, tensor: Some(tensor) }
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// What it holds.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Gives it a Burn tensor's rank and kind. A value with no axes becomes a `Tensor<1>` of one element.
    pub fn into_tensor<const D: usize, K: Basic>(self) -> Result<Tensor<D, K>> {
        ensure!(self.rank().max(1) == D, "expected {D} axes, but the shape is {:?}", self.shape);
        with_plain_errors(|| Ok(Tensor::from_dispatch(self.raw())))
    }

    /// Waits for the device, and copies the values to the host.
    pub fn into_data(self) -> Result<TensorData> {
        let shape = self.shape.clone();
        let data = match (self.kind, self.tensor) {
            (_, None) => Ok(TensorData::new(Vec::<f32>::new(), [0])),
            (Kind::Float, Some(own)) => Tensor::<1>::from_dispatch(own).try_into_data(),
            (Kind::Int, Some(own)) => Tensor::<1, Int>::from_dispatch(own).try_into_data(),
            (Kind::Bool, Some(own)) => Tensor::<1, Bool>::from_dispatch(own).try_into_data(),
        };
        let data = data.map_err(Error::failed)?;
        Ok(match (self.kind, data.dtype()) {
            (Kind::Float, DType::F64) => TensorData::new(data.iter::<f64>().collect(), shape),
            (Kind::Float, _) => TensorData::new(data.iter::<f32>().collect(), shape),
            (Kind::Int, _) => TensorData::new(data.iter::<i64>().collect(), shape),
            (Kind::Bool, _) => TensorData::new(data.iter::<bool>().collect(), shape),
        })
    }

    pub(crate) fn new(tensor: DispatchTensor) -> Self {
        let (shape, kind) = (tensor.shape().to_vec(), Kind::of(tensor.dtype()));
        let tensor = (!shape.contains(&0)).then_some(tensor);
        Self { shape, kind, tensor }
    }

    pub(crate) fn empty(shape: Vec<usize>, kind: Kind) -> Self {
        Self { shape, kind, tensor: None }
    }

    /// Calls `create` for a tensor of this shape, unless that has no elements.
    pub(crate) fn create(
        shape: &[usize],
        kind: Kind,
        create: impl FnOnce(burn::tensor::Shape) -> DispatchTensor,
    ) -> Self {
        let tensor = (checked_len(shape) > 0).then(|| create(at_least_one_axis(shape).into()));
        Self { shape: shape.to_vec(), kind, tensor }
    }

    /// `device` has no autodiff, which would fill the tensor on the host and hide it from the compiler.
    pub(crate) fn full(shape: &[usize], number: Number, kind: Kind, device: &Device) -> Self {
        let (scalar, dispatch) = (number.scalar(kind), device.as_dispatch());
        let is_zero = number.float() == 0.0;
        Self::create(shape, kind, |shape| match kind {
            Kind::Float if is_zero => Dispatch::float_zeros(shape, dispatch, compute_dtype()),
            Kind::Float => Dispatch::float_full(shape, scalar, dispatch, compute_dtype()),
            Kind::Int => Dispatch::int_full(shape, scalar, dispatch, IntDType::I64),
            Kind::Bool if is_zero => {
                Dispatch::bool_zeros(shape, dispatch, device.settings().bool_dtype)
            }
            Kind::Bool => Dispatch::bool_ones(shape, dispatch, device.settings().bool_dtype),
        })
    }

    pub(crate) fn full_like(&self, number: impl Into<Number>) -> Self {
        Self::full(&self.shape, number.into(), self.kind, &self.device())
    }

    pub(crate) fn arange(len: usize, device: &Device) -> Self {
        Self::create(&[len], Kind::Int, |_| {
            Dispatch::int_arange(0..len as i64, device.as_dispatch(), IntDType::I64)
        })
    }

    pub(crate) fn raw(self) -> DispatchTensor {
        self.tensor.unwrap_or_else(|| {
            let shape = &self.shape;
            raise(Error::invalid(format!("it can't take a tensor with no elements, {shape:?}")))
        })
    }

    /// Applies a function that keeps the shape.
    pub(crate) fn map(self, function: impl FnOnce(DispatchTensor) -> DispatchTensor) -> Self {
        let tensor = self.tensor.map(function);
        let kind = tensor.as_ref().map_or(self.kind, |tensor| Kind::of(tensor.dtype()));
        Self { shape: self.shape, kind, tensor }
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tensor.is_none()
    }

    /// Its device, without autodiff.
    pub(crate) fn device(&self) -> Device {
        Device::new(self.clone().raw().device()).without_autodiff()
    }

    pub(crate) fn moved_to(self, device: &Device) -> Self {
        let (kind, device) = (self.kind, device.as_dispatch());
        self.map(|own| {
            by_kind!(kind, float_to_device, int_to_device, bool_to_device, (own, device))
        })
    }

    fn bool_dtype(&self) -> BoolDType {
        self.device().settings().bool_dtype
    }

    pub(crate) fn cast(self, kind: Kind) -> Self {
        match (self.kind, kind) {
            _ if self.is_empty() || self.kind == kind => Self { kind, ..self },
            (_, Kind::Bool) => self.compare(Comparison::NotEqual, 0),
            (Kind::Bool, Kind::Int) => self.map(|own| Dispatch::bool_into_int(own, IntDType::I64)),
            (Kind::Bool, _) => self.map(|own| Dispatch::bool_into_float(own, compute_dtype())),
            (Kind::Int, _) => self.map(|own| Dispatch::int_into_float(own, compute_dtype())),
            (Kind::Float, _) => self.map(|own| Dispatch::float_into_int(own, IntDType::I64)),
        }
    }

    pub(crate) fn float(self) -> Self {
        self.cast(Kind::Float)
    }

    /// Most of Burn's operations take no Booleans.
    pub(crate) fn numeric(self) -> Self {
        let kind = self.kind.max(Kind::Int);
        self.cast(kind)
    }

    /// Converts a tensor from outside the graph to the type that its kind is computed in.
    pub(crate) fn in_standard_type(self) -> Self {
        match self.tensor.as_ref().map(TensorMetadata::dtype) {
            Some(dtype) if dtype.is_float() && dtype != compute_dtype().into() => {
                self.map(|own| Dispatch::float_cast(own, compute_dtype()))
            }
            Some(dtype) if self.kind == Kind::Int && dtype != DType::I64 => {
                self.map(|own| Dispatch::int_cast(own, IntDType::I64))
            }
            _ => self,
        }
    }

    pub(crate) fn detach(self) -> Self {
        match self.kind {
            Kind::Float => self.map(|own| {
                // Burn's own `detach` leaves a parameter's gradient on.
                Tensor::<1>::from_dispatch(own).without_autodiff().into_dispatch()
            }),
            _ => self,
        }
    }

    /// Whether a gradient flows through it.
    pub(crate) fn is_tracked(&self) -> bool {
        self.kind == Kind::Float && !self.is_empty() && self.any_tensor().is_tracked()
    }

    pub(crate) fn any_tensor(&self) -> AnyTensor {
        Tensor::<1>::from_dispatch(self.clone().raw()).into()
    }

    /// The inverse of [`any_tensor`](Self::any_tensor), for a tensor that has axes.
    pub(crate) fn from_any(tensor: AnyTensor) -> Self {
        Tensor::<1>::from_bridge(tensor.into()).into()
    }

    /// As [`into_tensor`](Self::into_tensor), within an operation.
    pub(crate) fn ranked<const D: usize, K: Basic>(self) -> Tensor<D, K> {
        require!(self.rank().max(1) == D, "expected {D} axes, but the shape is {:?}", self.shape);
        Tensor::from_dispatch(self.raw())
    }
}

fn at_least_one_axis(shape: &[usize]) -> Vec<usize> {
    if shape.is_empty() { vec![1] } else { shape.to_vec() }
}

/// The number of elements, which must be within the limit.
fn checked_len(shape: &[usize]) -> usize {
    let len = shape.iter().try_fold(1_usize, |len, &axis| len.checked_mul(axis));
    let len = len.unwrap_or(usize::MAX);
    require!(
        len <= MOST_ELEMENTS,
        "a tensor of shape {shape:?} is above the limit of 2^31 elements"
    );
    len
}
