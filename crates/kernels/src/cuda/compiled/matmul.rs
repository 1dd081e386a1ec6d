//! Chooses one of cuBLASLt's algorithms for each matrix product.

use std::num::NonZeroUsize;

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use lru::LruCache;
use nilas_compile::plan::Product;

use crate::base::error::{Error, Result};
use crate::base::tuning::Tuning;
use crate::cuda::cache;
use crate::cuda::ffi::cublas_lt::{Algorithm, CublasLt, Described, Operands, version};
use crate::cuda::ffi::memory::DeviceSlice;
use crate::cuda::gpu::Gpu;

/// As much as NVIDIA advises for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
const TRIALS: usize = 8;
const MOST_PRODUCTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub(super) struct Matmuls {
    library: CublasLt,
    /// What a choice depends on beside the product.
    versions: String,
    known: LruCache<(Product, Tuning), Choice>,
}

pub(super) struct Choice {
    described: Described,
    /// More than one only until the first run, which times them.
    algorithms: Vec<Algorithm>,
}

impl Matmuls {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let library = CublasLt::new(DeviceSlice::allocate(&gpu.stream, WORKSPACE_BYTES)?)?;
        let versions =
            format!("{:?}{}cuBLASLt {}", gpu.description, gpu.multiprocessors, version()?);
        Ok(Self { library, versions, known: LruCache::new(MOST_PRODUCTS) })
    }

    pub fn prepare(
        &mut self,
        product: Product,
        tuning: Tuning,
    ) -> Result<(&CublasLt, &mut Choice)> {
        // Asking for a suggestion takes longer than a product does, and a changing length would need
        // one at every step. So untimed products of nearly the same length share theirs.
        let similar = with_rounded_length(product);
        let shares =
            similar != product && !tuning.times() && !self.known.contains(&(product, tuning));
        let shared = shares.then(|| self.prepare(similar, tuning).ok()).flatten();
        let shared = shared.map(|(_, choice)| choice.algorithms[0]);
        let choice = self.known.try_get_or_insert_mut((product, tuning), || {
            let described = self.library.describe(product, tuning.tf32)?;
            if let Some(shared) = shared.filter(|shared| self.library.supports(&described, shared))
            {
                return Ok(Choice { described, algorithms: vec![shared] });
            }
            let mut algorithms =
                self.library.suggestions(&described, if tuning.times() { TRIALS } else { 1 })?;
            if algorithms.is_empty() {
                return Err(Error::Device(format!("cuBLASLt has no algorithm for {product:?}")));
            }
            let recall = || cache::read_text(&key(&self.versions, product, tuning))?.parse().ok();
            let place: Option<usize> = tuning.times().then(recall).flatten();
            if let Some(&chosen) = place.and_then(|place| algorithms.get(place)) {
                algorithms = vec![chosen];
            }
            Ok(Choice { described, algorithms })
        })?;
        Ok((&self.library, choice))
    }

    pub fn run(
        &mut self,
        gpu: &Gpu,
        (product, tuning): (Product, Tuning),
        operands: Operands,
    ) -> Result<()> {
        let (library, choice) = self.prepare(product, tuning)?;
        let run = |algorithm: &Algorithm| {
            library.multiply(&gpu.stream, (&choice.described, algorithm), operands)
        };
        if let [only] = &choice.algorithms[..] {
            return run(only);
        }
        let time = |algorithm| -> Result<f32> {
            // The first run also loads the kernel.
            run(algorithm)?;
            let start = gpu.stream.record_event(Some(CU_EVENT_DEFAULT))?;
            (0..3).try_for_each(|_| run(algorithm))?;
            Ok(start.elapsed_ms(&gpu.stream.record_event(Some(CU_EVENT_DEFAULT))?)?)
        };
        let times = choice.algorithms.iter().map(|own| time(own).unwrap_or(f32::INFINITY));
        let times: Vec<_> = times.collect();
        let best = (0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap_or(0);
        run(&choice.algorithms[best])?;
        choice.algorithms = vec![choice.algorithms[best]];
        cache::write(&key(&self.versions, product, tuning), best.to_string().as_bytes());
        Ok(())
    }
}

fn key(versions: &str, product: Product, tuning: Tuning) -> String {
    format!("{versions}{product:?}{tuning:?}")
}

/// Rounds up the number of tokens or samples by less than a quarter. No matrix is contiguous along
/// that axis, so its length doesn't limit the choice of algorithm.
fn with_rounded_length(mut product: Product) -> Product {
    let length = match product.factors.map(|factor| factor.is_transposed) {
        _ if product.batch > 1 || product.fp8.is_some() => return product,
        [false, _] => &mut product.rows,
        [true, false] => &mut product.depth,
        [true, true] => return product,
    };
    *length = length.next_multiple_of((length.next_power_of_two() / 8).max(1));
    product
}
