use burn::tensor::{DType, Device, Distribution, Tensor};

use super::operand::{Dense, Outcome, result};
use super::parallel::{TASK, vectorized};
use crate::base::any_tensor::AnyTensor;

/// Decides by a hash of each value's place, so that the backward pass can decide again.
#[derive(Clone, Copy)]
pub(super) struct Mask {
    key: [u32; 2],
    least_kept: u32,
    gain: f32,
}

impl Mask {
    /// Takes its key from the device's generator.
    pub fn draw(probability: f64, device: &Device) -> Option<Self> {
        let device = device.clone().without_autodiff();
        let draws =
            Dense::of(&Tensor::<1>::random([4], Distribution::Default, (&device, DType::F32)))?;
        let half = |place: usize| (draws[place] * 65_536.0) as u32;
        (0.0..1.0).contains(&probability).then(|| Self {
            key: [0, 2].map(|place| half(place) << 16 | half(place + 1)),
            least_kept: (probability * 2f64.powi(32)) as u32,
            gain: (1.0 - probability).recip() as f32,
        })
    }

    /// To the values from the place `first` on.
    #[inline(always)]
    pub fn apply(self, first: usize, values: &mut [f32]) {
        let start = self.key[0].wrapping_add(first as u32);
        let key = self.key[1] ^ (first as u64 >> 32) as u32;
        for (place, value) in values.iter_mut().enumerate() {
            let draw = scramble(scramble(start.wrapping_add(place as u32)) ^ key);
            *value *= if draw >= self.least_kept { self.gain } else { 0.0 };
        }
    }

    fn applied(self, values: Dense) -> Vec<f32> {
        values.changed(TASK, |task, values| vectorized!(self.apply(task * TASK, values)))
    }
}

/// The multipliers are those of Chris Wellons's `lowbias32`.
#[inline(always)]
fn scramble(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
    x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}

/// As Burn's dropout in training, with other draws from the device's generator.
pub fn dropout(input: &AnyTensor, probability: f64) -> Outcome {
    let x = Dense::of(input)?;
    let mask = Mask::draw(probability, &input.device())?;
    result((mask.applied(x), input.shape()), [Some(input.clone())], move |dy, _| {
        vec![Some(mask.applied(dy))]
    })
}
