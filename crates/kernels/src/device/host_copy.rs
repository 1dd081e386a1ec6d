use burn::tensor::{Device, TensorData};

use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;

/// Tensors on their way to the host, for another thread to collect. Later work on a device doesn't
/// change what arrives.
pub struct HostCopy {
    /// `None` for those in `pending`.
    elsewhere: Vec<Option<AnyTensor>>,
    #[cfg(feature = "cuda")]
    pending: Option<crate::cuda::PendingCopy>,
}

impl HostCopy {
    /// Readies page-locked memory for a copy of this size from a GPU, which is slow to get.
    pub fn reserve(bytes: usize, device: &Device) -> Result<()> {
        #[cfg(feature = "cuda")]
        if crate::cuda::index_of(device).is_some() {
            return crate::cuda::reserve_for_copy(bytes, device);
        }
        let _ = (bytes, device);
        Ok(())
    }

    /// Queues the copies from a GPU, and keeps none of its memory. A CPU's tensors are only held.
    pub fn start(tensors: Vec<AnyTensor>) -> Result<Self> {
        #[allow(unused_mut)]
        let mut elsewhere: Vec<_> =
            tensors.into_iter().map(|tensor| Some(tensor.without_autodiff())).collect();
        #[cfg(feature = "cuda")]
        let pending = {
            let gpu_of = |tensor: &AnyTensor| crate::cuda::index_of(&tensor.device());
            let gpu = elsewhere.iter().flatten().find_map(gpu_of);
            let on_gpu = |slot: &mut Option<AnyTensor>| {
                slot.take_if(|tensor| gpu.is_some() && gpu_of(tensor) == gpu)
            };
            let on_gpu: Vec<_> = elsewhere.iter_mut().filter_map(on_gpu).collect();
            gpu.map(|_| crate::cuda::start_copy(on_gpu)).transpose()?
        };
        Ok(Self {
            elsewhere,
            #[cfg(feature = "cuda")]
            pending,
        })
    }

    /// Waits for the values, in the order of the tensors.
    pub fn finish(self) -> Result<Vec<TensorData>> {
        #[cfg(feature = "cuda")]
        let copied = self.pending.map_or(Ok(Vec::new()), |pending| pending.finish())?;
        #[cfg(not(feature = "cuda"))]
        let copied = Vec::new();
        let mut copied = copied.into_iter().map(Ok);
        self.elsewhere
            .into_iter()
            .filter_map(|tensor| tensor.map(AnyTensor::into_data).or_else(|| copied.next()))
            .collect()
    }
}
