//! From a batch on the host to one on the device. This runs on the thread that iterates.

use std::any::Any;
use std::hash::{Hash, Hasher};

use burn::tensor::{Bool, DType, Device, FloatDType, Int, Tensor, TensorData};
use ndarray::{Array, Dimension, Ix1, Ix2, Ix3, Ix4, Ix5, Ix6};
use nilas_core::internal::{Upload, note_host_data, noted_in_batch};
use nilas_core::{Result, Share};

/// Host data that can be put on a device.
///
/// Arrays of floats become float tensors, arrays of integers `Int` tensors, a `Vec` stays as it is,
/// and tuples go part by part.
pub trait HostBatch: Send + 'static {
    /// What a step receives.
    type Batch: 'static;

    /// Starts the copies, a step before the batch is needed where it can.
    fn upload(self, uploader: &Uploader) -> Result<Staged<Self::Batch>>;

    /// Gives its values to `state`, so that a run can tell this data from other data of its size.
    /// Without it, only the order of the samples is compared.
    fn hash_values(&self, state: &mut dyn Hasher) {
        let _ = state;
    }
}

/// Starts copies to a rank's device, through pinned buffers if the loader has `pin_memory`.
#[derive(Debug)]
pub struct Uploader {
    device: Device,
    float_dtype: FloatDType,
    pub(crate) pinned: bool,
}

impl Uploader {
    pub(crate) fn new(share: &Share, pinned: bool) -> Self {
        Self { device: share.device.clone(), float_dtype: share.float_dtype, pinned }
    }

    /// Floats with `D` axes, in the type that the run asks for.
    pub fn floats<const D: usize>(&self, data: TensorData) -> Result<Staged<Tensor<D>>> {
        let wanted = DType::from(self.float_dtype);
        let sent = if wanted == DType::F64 { wanted } else { DType::F32 };
        let upload = Upload::start(data.convert_dtype(sent), &self.device, self.pinned)?;
        let fit =
            move |tensor: Tensor<D>| if sent == wanted { tensor } else { tensor.cast(wanted) };
        Ok(Staged(Box::new(move || Ok(noted_in_batch(fit(upload.finish()?))))))
    }

    /// Integers with `D` axes, in the device's integer type.
    pub fn integers<const D: usize>(&self, data: TensorData) -> Result<Staged<Tensor<D, Int>>> {
        let upload = Upload::start(data, &self.device, self.pinned)?;
        Ok(Staged(Box::new(|| Ok(noted_in_batch(upload.finish_integers::<D>()?)))))
    }
}

/// A value whose tensors may still be on their way to the device.
pub struct Staged<T>(Box<dyn FnOnce() -> Result<T>>);

impl<T: 'static> Staged<T> {
    /// A value that waits for nothing.
    pub fn ready(value: T) -> Self {
        Self(Box::new(|| {
            note_host_data();
            Ok(value)
        }))
    }

    /// Changes the value once it has arrived.
    pub fn map<U>(self, change: impl FnOnce(T) -> U + 'static) -> Staged<U> {
        Staged(Box::new(|| self.finish().map(change)))
    }

    /// Both values.
    pub fn zip<U: 'static>(self, other: Staged<U>) -> Staged<(T, U)> {
        Staged(Box::new(|| Ok((self.finish()?, other.finish()?))))
    }

    pub(crate) fn finish(self) -> Result<T> {
        self.0()
    }
}

/// An array as Burn takes it, without a copy if it is dense.
pub fn into_data<A: burn::tensor::Element, D: Dimension>(array: Array<A, D>) -> TensorData {
    let dims = array.shape().to_vec();
    let len = array.len();
    if !array.is_standard_layout() {
        return TensorData::new(array.into_iter().collect(), dims);
    }
    let (mut values, start) = array.into_raw_vec_and_offset();
    values.drain(..start.unwrap_or(0));
    values.truncate(len);
    TensorData::new(values, dims)
}

macro_rules! upload_arrays {
    ($($element:ty => $kind:ty, $method:ident;)*) => {$(
        upload_arrays!(@each $element, $kind, $method: Ix1 1, Ix2 2, Ix3 3, Ix4 4, Ix5 5, Ix6 6);
    )*};
    (@each $element:ty, $kind:ty, $method:ident: $($dimension:ident $axes:literal),*) => {$(
        impl HostBatch for Array<$element, $dimension> {
            type Batch = Tensor<$axes, $kind>;

            fn upload(self, uploader: &Uploader) -> Result<Staged<Self::Batch>> {
                uploader.$method(into_data(self))
            }

            fn hash_values(&self, mut state: &mut dyn Hasher) {
                self.shape().hash(&mut state);
                state.write(&self.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
            }
        }
    )*};
}
upload_arrays! {
    f32 => burn::tensor::Float, floats;
    f64 => burn::tensor::Float, floats;
    i32 => Int, integers;
    i64 => Int, integers;
    u8 => Int, integers;
}

/// Types that go to the device as another.
macro_rules! upload_converted {
    ($($dimension:ident $axes:literal),*) => {$(
        /// As `i64`, which holds them all.
        impl HostBatch for Array<u32, $dimension> {
            type Batch = Tensor<$axes, Int>;

            fn upload(self, uploader: &Uploader) -> Result<Staged<Self::Batch>> {
                self.mapv(i64::from).upload(uploader)
            }

            fn hash_values(&self, state: &mut dyn Hasher) {
                self.mapv(i64::from).hash_values(state);
            }
        }

        impl HostBatch for Array<bool, $dimension> {
            type Batch = Tensor<$axes, Bool>;

            fn upload(self, uploader: &Uploader) -> Result<Staged<Self::Batch>> {
                let data = into_data(self.mapv(u8::from));
                let upload = Upload::start(data, &uploader.device, uploader.pinned)?;
                Ok(Staged(Box::new(|| {
                    Ok(noted_in_batch(upload.finish_integers::<$axes>()?.not_equal_elem(0)))
                })))
            }

            fn hash_values(&self, state: &mut dyn Hasher) {
                self.mapv(u8::from).hash_values(state);
            }
        }
    )*};
}
upload_converted!(Ix1 1, Ix2 2, Ix3 3, Ix4 4, Ix5 5, Ix6 6);

impl<T: Send + 'static> HostBatch for Vec<T> {
    type Batch = Self;

    fn upload(self, _: &Uploader) -> Result<Staged<Self>> {
        Ok(Staged::ready(self))
    }

    /// Only strings can be looked into.
    fn hash_values(&self, mut state: &mut dyn Hasher) {
        (self as &dyn Any).downcast_ref::<Vec<String>>().hash(&mut state);
    }
}

macro_rules! upload_tuples {
    ($(($($part:ident $index:tt),*))*) => {$(
        impl<$($part: HostBatch),*> HostBatch for ($($part,)*) {
            type Batch = ($($part::Batch,)*);

            fn upload(self, uploader: &Uploader) -> Result<Staged<Self::Batch>> {
                let parts = ($(self.$index.upload(uploader)?,)*);
                Ok(Staged(Box::new(|| Ok(($(parts.$index.finish()?,)*)))))
            }

            fn hash_values(&self, state: &mut dyn Hasher) {
                $(self.$index.hash_values(state);)*
            }
        }
    )*};
}
upload_tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
