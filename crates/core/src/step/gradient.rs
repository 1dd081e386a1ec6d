//! The gradient of one update, as it is summed.

use burn::tensor::{Device, Tensor};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{self, Layout};

use crate::Result;

pub(super) type Parts = Vec<Option<AnyTensor>>;

/// The sum of each micro-batch's gradient times its weight.
#[derive(Clone, Default)]
#[allow(clippy::large_enum_variant)] // There is one for each optimizer.
pub(super) enum Gradient {
    #[default]
    Zero,
    /// A lone micro-batch's, with its weight yet to be applied. An update that needs no sum then
    /// sees the very bits that a hand-written loop would.
    Lone(Parts, f64),
    /// The same, in one tensor. Its values between the parts may be any.
    Joined(Tensor<1>, f64),
    Flat(Tensor<1>),
}

impl Gradient {
    pub fn add(self, parts: Parts, weight: f64, layout: &Layout, device: &Device) -> Result<Self> {
        if let Self::Zero = self {
            return Ok(Self::Lone(parts, weight));
        }
        let sum = self.into_sum(layout, device)?;
        Ok(Self::Flat(layout.accumulate(Some(sum), parts, weight, device)?))
    }

    pub fn into_sum(self, layout: &Layout, device: &Device) -> Result<Tensor<1>> {
        Ok(match self {
            Self::Zero => layout.zeros(device),
            Self::Lone(parts, weight) => layout.accumulate(None, parts, weight, device)?,
            Self::Joined(flat, weight) => {
                Self::Lone(split(flat, layout)?, weight).into_sum(layout, device)?
            }
            Self::Flat(sum) => sum,
        })
    }

    /// What an update reads, and what that has to be multiplied by to be the sum.
    pub fn for_update(self, layout: &Layout, device: &Device) -> Result<(device::Gradient, f64)> {
        match self {
            Self::Lone(parts, weight) => Ok((device::Gradient::Parts(parts), weight)),
            Self::Joined(flat, weight) => Ok((device::Gradient::Flat(flat), weight)),
            sum => Ok((device::Gradient::Flat(sum.into_sum(layout, device)?), 1.0)),
        }
    }

    /// As [`for_update`](Self::for_update), parameter by parameter.
    pub fn into_parts(self, layout: &Layout, device: &Device) -> Result<(Parts, f64)> {
        match self {
            Self::Lone(parts, weight) => Ok((parts, weight)),
            Self::Joined(flat, weight) => Ok((split(flat, layout)?, weight)),
            sum => Ok((split(sum.into_sum(layout, device)?, layout)?, 1.0)),
        }
    }
}

fn split(flat: Tensor<1>, layout: &Layout) -> Result<Parts> {
    Ok(layout.split(flat)?.into_iter().map(Some).collect())
}
