//! Gives a plan's buffers memory from our own pool.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use nilas_compile::plan::{BufferId, Place, Plan};

use crate::base::error::Result;
use crate::cuda::ffi::memory::DeviceSlice;
use crate::cuda::gpu::Gpu;

/// Gives each of the plan's buffers new memory, even its inputs and outputs.
pub(super) fn allocate_buffers(plan: &Plan, gpu: &Gpu) -> Result<Vec<Option<DeviceSlice>>> {
    let memory = plan.buffers.iter().map(|buffer| match buffer.place.is_temporary() {
        true => Ok(None),
        false => DeviceSlice::allocate(&gpu.stream, buffer.bytes()).map(Some),
    });
    let mut memory = memory.collect::<Result<Vec<_>>>()?;
    place_temporaries(plan, gpu, &mut memory, |_| false)?;
    Ok(memory)
}

/// Allocates the arena, and gives each temporary buffer its part of that or of another buffer.
/// Inputs whose memory `is_shared` with other tensors are left untouched.
pub(super) fn place_temporaries(
    plan: &Plan,
    gpu: &Gpu,
    memory: &mut [Option<DeviceSlice>],
    is_shared: impl Fn(BufferId) -> bool,
) -> Result<()> {
    let arena = DeviceSlice::allocate(&gpu.stream, plan.arena_bytes)?;
    let mut stand_ins = HashMap::new();
    for (id, buffer) in plan.buffers.iter().enumerate() {
        let (whole, offset) = match buffer.place {
            Place::Arena(offset) => (&arena, offset),
            Place::Within(host, offset) if is_shared(host) => {
                if let Entry::Vacant(entry) = stand_ins.entry(host) {
                    entry.insert(DeviceSlice::allocate(&gpu.stream, plan.buffers[host].bytes())?);
                }
                (&stand_ins[&host], offset)
            }
            Place::Within(host, offset) => {
                (memory[host].as_ref().expect("inputs and outputs are located first"), offset)
            }
            _ => continue,
        };
        memory[id] = Some(whole.part(offset, buffer.bytes()));
    }
    Ok(())
}
