//! Choices between speed and exactness that hold for the whole process.

use std::sync::{PoisonError, RwLock};

static CURRENT: RwLock<Tuning> = RwLock::new(Tuning::DEFAULT);

/// How this crate's operations run on a GPU. Burn's own operations don't heed it, and on a CPU
/// ours are always exact and repeatable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Tuning {
    /// Whether `f32` products may round their factors to TF32, as they do by default.
    pub tf32: bool,
    /// Whether a run must repeat to the bit. That rules out timing, and sums in no fixed order.
    pub deterministic: bool,
    /// Whether several kernels are timed for each new shape, as they are by default. Otherwise
    /// the first that works is taken: ours where one applies, or else one of cuDNN's.
    pub benchmark: bool,
    /// Whether a compiled step of many small operations that keeps recurring runs as a CUDA
    /// graph, as it does by default. Such graphs keep their memory, up to about 2 GiB in all.
    pub graphs: bool,
    /// Whether a compiled step's large `bf16` matrix products run in FP8. A trainer sets it by its
    /// precision.
    pub fp8: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Tuning {
    const DEFAULT: Self =
        Self { tf32: true, deterministic: false, benchmark: true, graphs: true, fp8: false };

    /// The choices in force.
    pub fn current() -> Self {
        *CURRENT.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether kernels are chosen by the clock.
    #[cfg(feature = "cuda")]
    pub(crate) fn times(self) -> bool {
        self.benchmark && !self.deterministic
    }

    /// Puts these choices in force.
    pub fn install(self) {
        *CURRENT.write().unwrap_or_else(PoisonError::into_inner) = self;
    }
}
