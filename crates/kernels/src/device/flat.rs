//! Joins tensors into a flat one, and cuts it up again.

use std::ops::Range;

use burn::tensor::{DType, Device, Shape, Tensor};

use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::layout::Layout;
use crate::route::Route;

impl Layout {
    /// `sum + weight · parts` as a flat tensor. Whatever is `None` counts as zeros.
    pub fn accumulate(
        &self,
        sum: Option<Tensor<1>>,
        parts: Vec<Option<AnyTensor>>,
        weight: f64,
        device: &Device,
    ) -> Result<Tensor<1>> {
        let device = &device.clone().without_autodiff();
        let parts = self.fit(parts, device)?;
        if let Some(sum) = &sum {
            self.check_flat(sum, device)?;
        }
        match self.route(device) {
            Route::Cpu => crate::cpu::accumulate(self, sum, parts, weight as f32, device),
            #[cfg(feature = "cuda")]
            Route::Cuda => crate::cuda::accumulate(self, sum, parts, weight as f32, device),
            Route::Plain => {
                let mut flat = self.zeros(device);
                for (part, range) in parts.into_iter().zip(&self.ranges) {
                    if let Some(part) = part.filter(|_| !range.is_empty()) {
                        flat = flat.slice_assign([range.clone()], part.flatten() * weight);
                    }
                }
                Ok(match sum {
                    Some(sum) => flat + sum,
                    None => flat,
                })
            }
        }
    }

    /// Cuts a flat tensor into its parts.
    pub fn split(&self, flat: Tensor<1>) -> Result<Vec<AnyTensor>> {
        let device = flat.device();
        self.check_flat(&flat, &device)?;
        #[cfg(feature = "cuda")]
        if self.route(&device) == Route::Cuda {
            return crate::cuda::split(self, flat);
        }
        let part = |(range, shape): (&Range<usize>, &Shape)| {
            AnyTensor::from(flat.clone().slice([range.clone()])).reshape(shape.clone())
        };
        Ok(self.ranges.iter().zip(&self.shapes).map(part).collect())
    }

    /// Checks the parts, and gives them the flat tensor's type.
    pub(super) fn fit(
        &self,
        parts: Vec<Option<AnyTensor>>,
        device: &Device,
    ) -> Result<Vec<Option<AnyTensor>>> {
        self.check_parts(parts.iter().map(Option::as_ref), device)?;
        let fit = |part: AnyTensor| part.without_autodiff().cast(self.dtype.into());
        Ok(parts.into_iter().map(|part| part.map(fit)).collect())
    }

    pub(super) fn route(&self, device: &Device) -> Route {
        if self.dtype == DType::F32 { Route::of(device) } else { Route::Plain }
    }
}
