//! Copies between host and device that the host doesn't wait for.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Result, ensure};
#[cfg(feature = "cuda")]
use crate::route::Route;

/// Values on their way to the host. It holds no device tensor.
pub struct Readback(Arrival);

enum Arrival {
    Ready(Vec<f64>),
    #[cfg(feature = "cuda")]
    Pending(crate::cuda::PendingCopy),
}

impl Readback {
    /// Queues a copy of the tensors' values, joined in order. One of `f64` makes the host wait.
    pub fn start(tensors: Vec<Tensor<1>>) -> Result<Self> {
        let widen = |tensor| AnyTensor::from(tensor).without_autodiff().widen();
        let tensors: Vec<_> = tensors.into_iter().map(widen).collect();
        #[cfg(feature = "cuda")]
        if let Some(device) = tensors.first().map(AnyTensor::device)
            && Route::of(&device) == Route::Cuda
            && tensors.iter().all(|tensor| tensor.device() == device && tensor.dtype().size() == 4)
        {
            return crate::cuda::start_copy(tensors).map(Self::pending);
        }
        let mut values = Vec::new();
        for tensor in tensors {
            match tensor.dtype() {
                DType::F32 => {
                    tensor.read(|own| values.extend(own.iter().copied().map(f64::from)))?
                }
                _ => values.extend(tensor.into_data()?.iter::<f64>()),
            }
        }
        Ok(Self::ready(values))
    }

    /// Waits for this copy alone: work queued after it goes on.
    pub fn wait(self) -> Result<Vec<f64>> {
        match self.0 {
            Arrival::Ready(values) => Ok(values),
            #[cfg(feature = "cuda")]
            Arrival::Pending(read) => Ok(read.wait()?.into_iter().map(f64::from).collect()),
        }
    }

    /// Values that have already arrived.
    pub fn ready(values: Vec<f64>) -> Self {
        Self(Arrival::Ready(values))
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn pending(read: crate::cuda::PendingCopy) -> Self {
        Self(Arrival::Pending(read))
    }
}

/// Host data on its way to a device.
pub struct Upload {
    departure: Departure,
    device: Device,
    axes: usize,
    floats: bool,
}

enum Departure {
    Host(TensorData),
    #[cfg(feature = "cuda")]
    Pending(crate::cuda::PendingUpload),
}

impl Upload {
    /// Starts the copy. With `pinned`, it goes through a page-locked buffer and a stream of its
    /// own on a GPU, beside the next tuned operation. Other devices have no use for that.
    ///
    /// Floats keep their type, and integers take the device's.
    pub fn start(mut data: TensorData, device: &Device, pinned: bool) -> Result<Self> {
        let axes = data.rank();
        let floats = data.dtype().is_float();
        let dtype = DType::from(device.settings().int_dtype);
        if !floats && data.dtype() != dtype {
            let most = i64::MAX >> (64 - 8 * dtype.size());
            let data_i64 = data.convert::<i64>();
            let values =
                data_i64.as_slice::<i64>().map_err(crate::base::error::Error::from_burn)?;
            let (low, high) =
                values.iter().fold((0, 0), |(low, high), &x| (x.min(low), x.max(high)));
            ensure!(
                low >= !most && high <= most,
                "integers from {low} to {high} don't fit the device's {dtype:?}"
            );
            // Burn's own conversion takes longer for a large batch of ids than a step does.
            data = match dtype {
                DType::I32 => {
                    let narrowed = values.iter().map(|&x| x as i32).collect();
                    TensorData::new(narrowed, data_i64.shape().clone())
                }
                _ => data_i64.convert_dtype(dtype),
            };
        }
        let upload = |departure| Self { departure, device: device.clone(), axes, floats };
        #[cfg(feature = "cuda")]
        if pinned && Route::of(device) == Route::Cuda && data.num_elements() > 0 {
            return crate::cuda::start_upload(data, device).map(Departure::Pending).map(upload);
        }
        let _ = pinned;
        Ok(upload(Departure::Host(data)))
    }

    /// The float tensor. Operations on it are ordered after the copy; the host doesn't wait.
    pub fn finish<const D: usize>(self) -> Result<Tensor<D>> {
        self.expect(D, true)?;
        match self.departure {
            Departure::Host(data) => AnyTensor::from_data(data, &self.device)?.into_tensor(),
            #[cfg(feature = "cuda")]
            Departure::Pending(upload) => {
                let tensor = upload.finish()?.whole().into_tensor()?;
                Ok(match self.device.gradient_checkpointing_strategy() {
                    Some(kind) => tensor.autodiff().with_gradient_checkpointing_strategy(kind),
                    None => tensor,
                })
            }
        }
    }

    /// As [`finish`](Self::finish), for integers.
    pub fn finish_integers<const D: usize>(self) -> Result<Tensor<D, Int>> {
        self.expect(D, false)?;
        match self.departure {
            Departure::Host(data) => Ok(Tensor::from_data(data, &self.device)),
            #[cfg(feature = "cuda")]
            Departure::Pending(upload) => {
                let tensor = upload.finish()?.integers();
                Ok(match self.device.gradient_checkpointing_strategy() {
                    Some(kind) => tensor.autodiff().with_gradient_checkpointing_strategy(kind),
                    None => tensor,
                })
            }
        }
    }

    fn expect(&self, axes: usize, floats: bool) -> Result<()> {
        let kind = |floats| if floats { "floats" } else { "integers" };
        ensure!(
            (axes, floats) == (self.axes, self.floats),
            "expected {} with {axes} axes, not {} with {}",
            kind(floats),
            kind(self.floats),
            self.axes
        );
        Ok(())
    }
}
