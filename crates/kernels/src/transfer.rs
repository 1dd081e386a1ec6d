//! Copies between host and device that the host doesn't wait for.

use burn::tensor::{Device, FloatDType, Tensor, TensorData};

use crate::AnyTensor;
use crate::error::Result;
#[cfg(feature = "cuda")]
use crate::route::Route;

/// Values on their way to the host. It holds no device tensor.
pub struct Readback(Arrival);

enum Arrival {
    Ready(Vec<f32>),
    #[cfg(feature = "cuda")]
    Pending(crate::cuda::PendingRead),
}

impl Readback {
    /// Queues a copy of the tensors' values, joined in order.
    pub fn start(tensors: Vec<Tensor<1>>) -> Result<Self> {
        let as_f32 = |tensor| AnyTensor::from(tensor).without_autodiff().cast(FloatDType::F32);
        let tensors: Vec<_> = tensors.into_iter().map(as_f32).collect();
        #[cfg(feature = "cuda")]
        if let Some(device) = tensors.first().map(AnyTensor::device)
            && Route::of(&device) == Route::Cuda
            && tensors.iter().all(|tensor| tensor.device() == device)
        {
            return crate::cuda::start_read(tensors, &device).map(Self::pending);
        }
        let mut values = Vec::new();
        for tensor in tensors {
            values.extend(tensor.into_vec()?);
        }
        Ok(Self::ready(values))
    }

    /// Waits for this copy alone: work queued after it goes on.
    pub fn wait(self) -> Result<Vec<f32>> {
        match self.0 {
            Arrival::Ready(values) => Ok(values),
            #[cfg(feature = "cuda")]
            Arrival::Pending(read) => read.wait(),
        }
    }

    pub(crate) fn ready(values: Vec<f32>) -> Self {
        Self(Arrival::Ready(values))
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn pending(read: crate::cuda::PendingRead) -> Self {
        Self(Arrival::Pending(read))
    }
}

/// A float tensor on its way to a device.
pub struct Upload(Departure);

enum Departure {
    Ready(AnyTensor),
    #[cfg(feature = "cuda")]
    Pending(crate::cuda::PendingUpload, Device),
}

impl Upload {
    /// Starts the copy. With `pinned`, it goes through a page-locked buffer and a stream of its
    /// own on a GPU, beside the next tuned operation. Other devices have no use for that.
    pub fn start(data: TensorData, device: &Device, pinned: bool) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if pinned && Route::of(device) == Route::Cuda && data.num_elements() > 0 {
            let upload = crate::cuda::start_upload(&data, device)?;
            return Ok(Self(Departure::Pending(upload, device.clone())));
        }
        let _ = pinned;
        Ok(Self(Departure::Ready(AnyTensor::from_data(data, device)?)))
    }

    /// The tensor. Operations on it are ordered after the copy; the host doesn't wait.
    pub fn finish<const D: usize>(self) -> Result<Tensor<D>> {
        match self.0 {
            Departure::Ready(tensor) => tensor.into_tensor(),
            #[cfg(feature = "cuda")]
            Departure::Pending(upload, device) => {
                let tensor = upload.finish()?.into_tensor()?;
                Ok(match device.gradient_checkpointing_strategy() {
                    Some(kind) => tensor.autodiff().with_gradient_checkpointing_strategy(kind),
                    None => tensor,
                })
            }
        }
    }
}
