//! Dropout whose mask follows from a seed.
//!
//! Burn's dropout draws from the device's generator, and seeding that would break a compiled graph.
//! So the mask is a hash of each value's index. It is the same on every device, and the compiler
//! fuses it into the kernels around it.

use burn::tensor::{DType, Int, Tensor};
use nilas_core::Seed;

/// Hashes stay below this bound, so that the product of two fits an `i64`.
const BOUND: i64 = 1 << 31;
/// An odd number near `BOUND` divided by the golden ratio.
const MULTIPLIER: i64 = 0x4f1b_bcdd;

#[derive(Clone, Copy)]
pub(super) struct Dropout {
    pub probability: f64,
    pub seed: Seed,
}

impl Dropout {
    pub fn forward(self, x: Tensor<5>) -> Tensor<5> {
        if self.probability == 0.0 {
            return x;
        }
        let mix = |values: Tensor<1, Int>, round: u64| {
            let key = self.seed.derive("key", round).0 % BOUND as u64;
            (values * MULTIPLIER + key as i64).bitwise_and_scalar(BOUND - 1)
        };
        let len = x.shape().num_elements() as i64;
        let mut hashes = mix(Tensor::arange(0..len, (&x.device(), DType::I64)), 0);
        for round in 1..=2 {
            // The middle bits of a square depend on all the bits of its root.
            let middle = (hashes.clone() * hashes / (1 << 16)).bitwise_and_scalar(BOUND - 1);
            hashes = mix(middle, round);
        }
        let is_dropped = hashes.lower_elem((self.probability * BOUND as f64) as i64);
        let is_dropped = is_dropped.reshape(x.dims());
        x.mask_fill(is_dropped, 0.0) * (1.0 - self.probability).recip()
    }
}
