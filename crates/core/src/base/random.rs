//! Random numbers as a function of position.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use burn::tensor::{DType, Device, Tensor, TensorData};
use rand::{Rng as _, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use xxhash_rust::xxh3::xxh3_64_with_seed;

static GLOBAL_SEED: AtomicU64 = AtomicU64::new(0);
static IS_SEEDED: AtomicBool = AtomicBool::new(false);

/// Sets the seed that trainers made afterwards use, and seeds Burn's CPU generator.
///
/// Without it the seed is 0: a run always repeats.
pub fn seed_everything(seed: u64) -> Seed {
    GLOBAL_SEED.store(seed, Ordering::Relaxed);
    IS_SEEDED.store(true, Ordering::Relaxed);
    seed_device(&Device::flex(), Seed(seed));
    Seed(seed)
}

thread_local! {
    /// What Burn's generator was last seeded from.
    static DEVICE_SEED: Cell<Seed> = const { Cell::new(Seed(0)) };
}

pub(crate) fn seed_device(device: &Device, seed: Seed) {
    DEVICE_SEED.set(seed);
    device.seed(seed.0);
}

/// Moves Burn's generator to a new point that can be returned to, which its own state can't.
pub(crate) fn mark_device(device: &Device) -> Seed {
    let seed = DEVICE_SEED.get().derive("mark", 0);
    seed_device(device, seed);
    seed
}

/// Runs `work` with the draws that followed the `mark`, and then moves on to draws not yet made.
pub(crate) fn replay_draws<R>(device: &Device, mark: Seed, work: impl FnOnce() -> R) -> R {
    let latest = DEVICE_SEED.get();
    seed_device(device, mark);
    let result = work();
    seed_device(device, latest.derive("after a replay", 0));
    result
}

/// Whether the program has called [`seed_everything`].
pub(crate) fn is_seeded() -> bool {
    IS_SEEDED.load(Ordering::Relaxed)
}

/// The root of a tree of independent random streams.
///
/// ```
/// use nilas_core::Seed;
///
/// let draw = |epoch| Seed(7).derive("epoch", epoch).rng().uniform();
/// assert_eq!(draw(3), draw(3));
/// assert_ne!(draw(3), draw(4));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seed(pub u64);

impl Seed {
    /// The seed that [`seed_everything`] last set.
    pub fn global() -> Self {
        Self(GLOBAL_SEED.load(Ordering::Relaxed))
    }

    /// The seed of one numbered use. It is a hash, so seed 1 at epoch 0 is unlike seed 0 at epoch 1.
    pub fn derive(self, purpose: &str, number: u64) -> Self {
        let purpose = xxh3_64_with_seed(purpose.as_bytes(), self.0);
        Self(xxh3_64_with_seed(&number.to_le_bytes(), purpose))
    }

    /// A generator that starts from this seed.
    pub fn rng(self) -> Rng {
        Rng(ChaCha8Rng::seed_from_u64(self.0))
    }
}

/// A generator on the host, so that its draws are the same for every device. It also works with
/// the `rand` crate.
#[derive(Clone, Debug)]
pub struct Rng(ChaCha8Rng);

impl Rng {
    /// At least 0 and below 1.
    pub fn uniform(&mut self) -> f32 {
        (self.0.next_u32() >> 8) as f32 / (1 << 24) as f32
    }

    /// From the standard normal distribution.
    pub fn normal(&mut self) -> f32 {
        self.0.sample(rand_distr::StandardNormal)
    }

    /// An `f32` tensor of [`normal`](Self::normal) draws.
    pub fn normal_tensor<const D: usize>(
        &mut self,
        dims: [usize; D],
        device: &Device,
    ) -> Tensor<D> {
        let values: Vec<_> = (0..dims.iter().product()).map(|_: usize| self.normal()).collect();
        Tensor::from_data(TensorData::new(values, dims), (device, DType::F32))
    }

    /// At least 0 and below `bound`; 0 if `bound` is.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.0.next_u64()) * bound as u128) >> 64) as usize
    }

    /// Puts the items in a random order. Unlike `rand`'s, this order holds for every release.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        // Drawing ahead of the swaps lets their cache misses overlap.
        let mut partners = [0; 256];
        for end in (2..=items.len()).rev().step_by(partners.len()) {
            let places = (1..end).rev();
            for (partner, last) in partners.iter_mut().zip(places.clone()) {
                *partner = self.below(last + 1);
            }
            partners.iter().zip(places).for_each(|(&partner, last)| items.swap(last, partner));
        }
    }
}

impl rand::TryRng for Rng {
    type Error = std::convert::Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Self::Error> {
        self.0.try_next_u32()
    }

    fn try_next_u64(&mut self) -> Result<u64, Self::Error> {
        self.0.try_next_u64()
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Self::Error> {
        self.0.try_fill_bytes(bytes)
    }
}
