//! From samples to a host batch on a worker, and from that to tensors on the rank's thread.

use burn::tensor::{Device, Int, Tensor, TensorData};
use ndarray::{Array, Ix0, Ix1, Ix2, Ix3, Ix4, Ix5};
use nilas_core::{Result, Upload, ensure};

/// A sample that can be joined with others and put on a device.
///
/// `f32` arrays stack into tensors with one more axis, `f32` and `i64` numbers into tensors with
/// one, and tuples part by part.
pub trait Collate: Sized + Send + 'static {
    /// A batch on the host.
    type Host: Send + 'static;
    /// A batch on the device.
    type Batch: 'static;

    /// Runs on a worker. There is at least one sample.
    fn collate(samples: Vec<Self>) -> Result<Self::Host>;

    /// Runs on the thread that iterates, a step before the batch is needed where it can.
    fn upload(host: Self::Host, uploader: &Uploader) -> Result<Staged<Self::Batch>>;
}

/// Starts copies to a rank's device.
#[derive(Debug)]
pub struct Uploader {
    pub(crate) device: Device,
    pub(crate) pinned: bool,
}

impl Uploader {
    /// Floats with `D` axes, through a pinned buffer if the loader has `pin_memory`.
    pub fn floats<const D: usize>(&self, data: TensorData) -> Result<Staged<Tensor<D>>> {
        let upload = Upload::start(data, &self.device, self.pinned)?;
        Ok(Staged(Box::new(|| Ok(upload.finish()?))))
    }

    /// Integers with `D` axes, in the device's integer type.
    pub fn integers<const D: usize>(&self, data: TensorData) -> Result<Staged<Tensor<D, Int>>> {
        ensure!(
            data.rank() == D,
            "expected {D} axes, but the shape is {:?}",
            data.shape().as_slice()
        );
        Ok(Staged::ready(Tensor::from_data(data, &self.device)))
    }
}

/// A value whose tensors may still be on their way to the device.
pub struct Staged<T>(Box<dyn FnOnce() -> Result<T>>);

impl<T: 'static> Staged<T> {
    /// A value that waits for nothing.
    pub fn ready(value: T) -> Self {
        Self(Box::new(|| Ok(value)))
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

fn stack<D: ndarray::Dimension>(samples: Vec<Array<f32, D>>) -> Result<TensorData> {
    let shape = samples.first().map_or(Vec::new(), |first| first.shape().to_vec());
    let dims = [&[samples.len()], &shape[..]].concat();
    let mut values = Vec::with_capacity(dims.iter().product());
    for sample in samples {
        ensure!(
            sample.shape() == shape,
            "samples of the shapes {shape:?} and {:?} can't be stacked",
            sample.shape()
        );
        match sample.as_slice() {
            Some(dense) => values.extend_from_slice(dense),
            None => values.extend(sample.iter()),
        }
    }
    Ok(TensorData::new(values, dims))
}

macro_rules! collate_arrays {
    ($($dimension:ty => $rank:literal),*) => {$(
        impl Collate for Array<f32, $dimension> {
            type Host = TensorData;
            type Batch = Tensor<$rank>;

            fn collate(samples: Vec<Self>) -> Result<TensorData> {
                stack(samples)
            }

            fn upload(host: TensorData, uploader: &Uploader) -> Result<Staged<Self::Batch>> {
                uploader.floats(host)
            }
        }
    )*};
}
collate_arrays!(Ix0 => 1, Ix1 => 2, Ix2 => 3, Ix3 => 4, Ix4 => 5, Ix5 => 6);

macro_rules! collate_numbers {
    ($($number:ty => $batch:ty, $method:ident;)*) => {$(
        impl Collate for $number {
            type Host = TensorData;
            type Batch = $batch;

            fn collate(samples: Vec<Self>) -> Result<TensorData> {
                let count = samples.len();
                Ok(TensorData::new(samples, [count]))
            }

            fn upload(host: TensorData, uploader: &Uploader) -> Result<Staged<$batch>> {
                uploader.$method(host)
            }
        }
    )*};
}
collate_numbers! {
    f32 => Tensor<1>, floats;
    i64 => Tensor<1, Int>, integers;
}

macro_rules! collate_tuples {
    ($(($($part:ident $index:tt),*))*) => {$(
        impl<$($part: Collate),*> Collate for ($($part,)*) {
            type Host = ($($part::Host,)*);
            type Batch = ($($part::Batch,)*);

            fn collate(samples: Vec<Self>) -> Result<Self::Host> {
                let parts: ($(Vec<$part>,)*) = samples.into_iter().collect();
                Ok(($($part::collate(parts.$index)?,)*))
            }

            fn upload(host: Self::Host, uploader: &Uploader) -> Result<Staged<Self::Batch>> {
                let parts = ($($part::upload(host.$index, uploader)?,)*);
                Ok(Staged(Box::new(|| Ok(($(parts.$index.finish()?,)*)))))
            }
        }
    )*};
}
collate_tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));
