//! Runs a program's steps on our stream, and hands over to Burn around each of its fallbacks.

use std::sync::Arc;

use burn::tensor::{DType, Device};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::kernel::prng::random_uniform;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::ScalarIr;
use nilas_compile::plan::{BufferId, Fallback, Place, Step};

use super::calls::Calls;
use super::program::Program;
use super::report::notes;
use crate::base::error::{Error, Result};
use crate::cuda::bridge::{self, Lease, cube_device};
use crate::cuda::ffi::memory::DeviceSlice;
use crate::cuda::locks::lock;
use crate::cuda::scope::StreamScope;

/// What cuDNN is told of its operands, which also covers the kernels' packs.
const ALIGNMENT: u64 = 32;

pub(super) type FallBack<'a> =
    &'a mut dyn FnMut(&Fallback, Vec<CubeTensor>) -> Result<Vec<CubeTensor>>;

pub(super) fn no_fallback(_: &Fallback, _: Vec<CubeTensor>) -> Result<Vec<CubeTensor>> {
    Err(Error::Device("this graph can leave no operation to Burn".into()))
}

/// A key for a tensor of random numbers. It takes one draw from Burn's generator, as the tensor
/// itself would, so seeding the device has its usual effect.
pub(super) fn draw_key(gpu: usize) -> CubeTensor {
    random_uniform([2].into(), &cube_device(gpu), -2e9, 2e9, DType::I32)
}

/// Starts a run, and gives the program's outputs, in no particular shape. Nothing may read one before
/// the execution has queued the steps that write it.
pub(super) fn start(
    program: &Arc<Program>,
    device: &Device,
    mut inputs: Vec<Option<CubeTensor>>,
    scalars: &[ScalarIr],
    fall_back: FallBack,
) -> Result<(Vec<CubeTensor>, Execution)> {
    let plan = &program.plan;
    program.gpu.context.bind_to_thread()?;
    let tensors = plan.buffers.iter().map(|buffer| match buffer.place {
        Place::Input(number) => inputs[number].take(),
        _ => None,
    });
    let mut run = Execution {
        program: program.clone(),
        device: device.clone(),
        scalars: scalars.to_vec(),
        tensors: tensors.collect(),
        memory: vec![None; plan.buffers.len()],
        arena: None,
        new_leases: None,
        done: 0,
    };
    drop(inputs);
    for (place, step) in plan.steps.iter().enumerate() {
        let Step::Fallback(step) = step else { continue };
        let buffers = run.locate_until(place)?;
        run.queue_until(place)?;
        run.release(&buffers);
        let operands = step.inputs.iter().map(|&input| run.tensor(input)).collect();
        run.done += 1;
        // Burn may then work in place.
        run.release(&step.inputs);
        for (&(_, buffer), result) in step.results.iter().zip(fall_back(step, operands)?) {
            run.tensors[buffer] = Some(result);
        }
    }
    run.locate_until(plan.steps.len())?;
    Ok((plan.outputs.iter().map(|&output| run.tensor(output)).collect(), run))
}

/// One run of a program.
pub(super) struct Execution {
    program: Arc<Program>,
    device: Device,
    scalars: Vec<ScalarIr>,
    /// For each buffer that Burn owns.
    tensors: Vec<Option<CubeTensor>>,
    /// For each buffer that has been located. It keeps Burn from reusing the memory.
    memory: Vec<Option<DeviceSlice>>,
    arena: Option<DeviceSlice>,
    /// Memory of Burn's, whose work on it our stream has yet to be ordered after.
    new_leases: Option<Vec<Arc<Lease>>>,
    /// The steps that have been queued.
    done: usize,
}

impl Execution {
    /// Queues the steps up to `end`, or up to the last. Only the first call waits for other streams,
    /// so later steps run beside any transfer that has begun meanwhile.
    pub fn queue_until(&mut self, end: usize) -> Result<()> {
        let end = end.min(self.program.plan.steps.len());
        if end <= self.done {
            return Ok(());
        }
        self.program.gpu.context.bind_to_thread()?;
        let mut scope = StreamScope::on(self.program.gpu, &self.device);
        self.new_leases.take().map_or(Ok(()), |leases| scope.hold(&leases))?;
        let first = std::mem::replace(&mut self.done, end);
        let program = &*self.program;
        let steps = &program.plan.steps;
        let queue = |scope: &mut StreamScope, memory: &[Option<DeviceSlice>]| {
            Calls { program, memory, scalars: &self.scalars }.queue(scope, &steps[first..end])
        };
        let may_capture =
            (first, end) == (0, steps.len()) && !notes(program.gpu.index).times_kernels;
        if may_capture
            && let Some(captured) = lock(&program.capture).get(&mut scope, &program.plan, queue)
        {
            return captured.run(&mut scope, &program.plan, &self.memory);
        }
        queue(&mut scope, &self.memory)
    }

    pub fn finish(mut self) -> Result<()> {
        self.queue_until(usize::MAX)
    }

    fn tensor(&self, buffer: BufferId) -> CubeTensor {
        self.tensors[buffer].clone().expect("a plan writes a buffer before it reads it")
    }

    /// Lets go of those of the buffers that no further step uses.
    fn release(&mut self, buffers: &[BufferId]) {
        let done = self.done;
        for &buffer in
            buffers.iter().filter(|&&buffer| self.program.plan.buffers[buffer].last_use < done)
        {
            self.tensors[buffer] = None;
            self.memory[buffer] = None;
        }
    }

    /// Finds or allocates the buffers of the steps up to `end`, and returns them.
    fn locate_until(&mut self, end: usize) -> Result<Vec<BufferId>> {
        let Program { gpu, plan, .. } = &*self.program;
        let mut buffers: Vec<_> =
            plan.steps[self.done..end].iter().flat_map(Step::buffers).collect();
        buffers.sort_unstable();
        buffers.dedup();
        let mut of_burn = Vec::new();
        let mut tensors = Vec::new();
        for &id in &buffers {
            let buffer = &plan.buffers[id];
            if let Place::Arena(offset) = buffer.place {
                let arena = match &mut self.arena {
                    Some(arena) => arena,
                    none => none.insert(DeviceSlice::allocate(&gpu.stream, plan.arena_bytes)?),
                };
                self.memory[id] = Some(arena.part(offset, buffer.bytes()));
                continue;
            }
            of_burn.push(id);
            tensors.push(match self.tensors[id].take().map(into_contiguous) {
                Some(tensor) if tensor.handle.offset_start.unwrap_or(0) % ALIGNMENT == 0 => tensor,
                Some(tensor) => into_contiguous(tensor.copy()),
                None => bridge::empty(cube_device(gpu.index), [buffer.len].into(), buffer.dtype),
            });
        }
        let leases = bridge::pin(tensors)?;
        for (id, lease) in of_burn.into_iter().zip(&leases) {
            self.memory[id] = Some(lease.memory.clone());
            self.tensors[id] = Some(lease.tensor.clone());
        }
        self.new_leases = Some(leases);
        Ok(buffers)
    }
}
