//! What the CPU kernels share: the size of a task, and vectorized loops.

use rayon::prelude::*;

/// About this many elements make a task that is worth handing to another thread.
pub(super) const TASK: usize = 16 * 1024;

/// Compiles a block for each instruction set, and runs the best. What it calls must be inlined.
macro_rules! vectorized {
    ($work:expr) => {
        $crate::cpu::parallel::dispatch(
            #[inline(always)]
            || $work,
        )
    };
}
pub(super) use vectorized;

/// Without the `FnOnce` bound, the closure is called through a shim that has only the baseline's
/// instructions.
#[inline(always)]
pub(super) fn dispatch<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}

/// Large ones are cleared, and their pages touched, by all threads.
pub(super) fn zeros(len: usize) -> Vec<f32> {
    let blocks = (0..len.div_ceil(64)).into_par_iter().with_min_len(TASK / 16).map(|_| [0.0; 64]);
    let mut zeros = blocks.collect::<Vec<_>>().into_flattened();
    zeros.truncate(len);
    zeros
}

/// On all threads, and into memory that isn't cleared first.
pub(super) fn mapped(values: &[f32], function: impl Fn(f32) -> f32 + Sync) -> Vec<f32> {
    let (blocks, rest) = values.as_chunks::<64>();
    let mut results = Vec::with_capacity(blocks.len() + 1);
    let blocks = blocks.par_iter().with_min_len(TASK / 16);
    blocks.map(|block| block.map(&function)).collect_into_vec(&mut results);
    let mut results = results.into_flattened();
    results.extend(rest.iter().copied().map(function));
    results
}

pub(super) fn add_to(sums: &mut [f32], addends: &[f32]) {
    sums.iter_mut().zip(addends).for_each(|(sum, addend)| *sum += addend);
}

/// Runs `work`, which has several parallel loops over about `len` elements, on one of rayon's threads.
/// From outside, each loop would put the threads to sleep and wake them again.
pub(super) fn on_pool<R: Send>(len: usize, work: impl FnOnce() -> R + Send) -> R {
    if len > TASK { rayon::scope(|_| work()) } else { work() }
}
