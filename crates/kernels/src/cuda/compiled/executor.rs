//! Runs a program's steps on our stream, and hands over to Burn around each of its fallbacks.

use std::sync::Arc;
use std::time::Duration;

use burn::tensor::{DType, Device};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::kernel::prng::random_uniform;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::ScalarIr;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use nilas_compile::plan::{Argument as Planned, BufferId, Fallback, Launch, Place, Step};

use super::libraries::{Libraries, problem};
use super::program::Program;
use super::state::state;
use crate::base::error::Result;
use crate::cuda::bridge::{self, Lease, cube_device};
use crate::cuda::buffer::Buffer;
use crate::cuda::conv_problem::Addends;
use crate::cuda::ffi::launch::Argument;
use crate::cuda::ffi::memory::{DeviceSlice, Pointer};
use crate::cuda::scope::StreamScope;

/// What cuDNN is told of its operands, which also covers the kernels' packs.
const ALIGNMENT: u64 = 32;

pub(super) type FallBack<'a> =
    &'a mut dyn FnMut(&Fallback, Vec<CubeTensor>) -> Result<Vec<CubeTensor>>;

/// A key for a tensor of random numbers. It takes one draw from Burn's generator, as the tensor
/// itself would, so seeding the device has its usual effect.
pub(super) fn draw_key(gpu: usize) -> CubeTensor {
    random_uniform([2].into(), &cube_device(gpu), -2e9, 2e9, DType::I32)
}

/// The program's outputs, in no particular shape.
pub(super) fn execute(
    program: &Program,
    device: &Device,
    mut inputs: Vec<Option<CubeTensor>>,
    scalars: &[ScalarIr],
    fall_back: FallBack,
) -> Result<Vec<CubeTensor>> {
    let plan = &program.plan;
    program.gpu.context.bind_to_thread()?;
    let tensors = plan.buffers.iter().map(|buffer| match buffer.place {
        Place::Input(number) => inputs[number].take(),
        _ => None,
    });
    let mut run = Execution {
        program,
        scalars,
        tensors: tensors.collect(),
        memory: vec![None; plan.buffers.len()],
        arena: None,
    };
    drop(inputs);
    let mut done = 0;
    let is_ours = |step: &Step| !matches!(step, Step::Fallback(_));
    for steps in plan.steps.chunk_by(|a, b| is_ours(a) && is_ours(b)) {
        done += steps.len();
        if let [Step::Fallback(step)] = steps {
            let operands = step.inputs.iter().map(|&input| run.tensor(input)).collect();
            // Burn may then work in place.
            run.release(&step.inputs, done);
            for (&(_, buffer), result) in step.results.iter().zip(fall_back(step, operands)?) {
                run.tensors[buffer] = Some(result);
            }
        } else {
            let mut buffers: Vec<_> = steps.iter().flat_map(Step::buffers).collect();
            buffers.sort_unstable();
            buffers.dedup();
            let leases = run.locate(&buffers)?;
            let mut scope = StreamScope::on(program.gpu, device);
            scope.hold(&leases)?;
            run.queue(&mut scope, steps)?;
            run.release(&buffers, done);
        }
    }
    Ok(plan.outputs.iter().map(|&output| run.tensor(output)).collect())
}

struct Execution<'a> {
    program: &'a Program,
    scalars: &'a [ScalarIr],
    /// For each buffer that Burn owns.
    tensors: Vec<Option<CubeTensor>>,
    /// For each buffer that our steps have used.
    memory: Vec<Option<DeviceSlice>>,
    arena: Option<DeviceSlice>,
}

impl Execution<'_> {
    fn tensor(&self, buffer: BufferId) -> CubeTensor {
        self.tensors[buffer].clone().expect("a plan writes a buffer before it reads it")
    }

    fn memory(&self, buffer: BufferId) -> &DeviceSlice {
        self.memory[buffer].as_ref().expect("the steps' buffers have been located")
    }

    /// Lets go of those of the buffers that only the first `done` steps use.
    fn release(&mut self, buffers: &[BufferId], done: usize) {
        for &buffer in
            buffers.iter().filter(|&&buffer| self.program.plan.buffers[buffer].last_use < done)
        {
            self.tensors[buffer] = None;
            self.memory[buffer] = None;
        }
    }

    /// Finds or allocates the buffers' memory, and returns what of it is Burn's.
    fn locate(&mut self, buffers: &[BufferId]) -> Result<Vec<Arc<Lease>>> {
        let Program { gpu, plan, .. } = self.program;
        let mut of_burn = Vec::new();
        let mut tensors = Vec::new();
        for &id in buffers {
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
        Ok(leases)
    }

    fn queue(&self, scope: &mut StreamScope, steps: &[Step]) -> Result<()> {
        let gpu = self.program.gpu;
        let mut libraries = Libraries::of(gpu);
        if !state(gpu.index).times_kernels {
            return steps.iter().try_for_each(|step| self.queue_step(scope, &mut libraries, step));
        }
        // The host gets a start, so that the times are the GPU's alone.
        scope.spin(20_000 * steps.len() as u32)?;
        let mut marks = vec![gpu.stream.record_event(Some(CU_EVENT_DEFAULT))?];
        for step in steps {
            self.queue_step(scope, &mut libraries, step)?;
            marks.push(gpu.stream.record_event(Some(CU_EVENT_DEFAULT))?);
        }
        gpu.stream.synchronize()?;
        let kernels = &mut state(gpu.index).report.kernels;
        for (step, pair) in steps.iter().zip(marks.windows(2)) {
            let (calls, time) = kernels.entry(step.label()).or_default();
            *calls += 1;
            *time += Duration::from_secs_f32(pair[0].elapsed_ms(&pair[1])?.max(0.0) / 1e3);
        }
        Ok(())
    }

    fn queue_step(
        &self,
        scope: &mut StreamScope,
        libraries: &mut Libraries,
        step: &Step,
    ) -> Result<()> {
        let Program { gpu, plan, tuning, .. } = self.program;
        match step {
            Step::Launch(launch) => self.launch(launch),
            Step::Matmul(step) => {
                let memory = [step.factors[0], step.factors[1], step.result]
                    .map(|buffer| self.memory(buffer));
                libraries.matmuls(gpu)?.run(
                    gpu,
                    (step.product, *tuning),
                    memory,
                    step.bias.map(|bias| self.memory(bias)),
                )
            }
            Step::Convolve(step) => {
                let problem = problem(plan, step, *tuning);
                let operands = step
                    .operands
                    .map(|buffer| Buffer::new(self.memory(buffer).clone(), problem.dtype));
                libraries
                    .convolutions(gpu)?
                    .run(scope, problem, operands.each_ref(), Addends::default())
                    .map(drop)
            }
            Step::Fallback(_) => unreachable!("a fallback runs by itself"),
        }
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        enum Value<'a> {
            Pointer(Pointer<'a>),
            Int(i32),
            Long(i64),
            Float(f32),
        }
        let value = |argument: &Planned| match *argument {
            Planned::Memory(buffer, offset) => Value::Pointer(
                self.memory(buffer)
                    .pointer_at(offset * self.program.plan.buffers[buffer].dtype.size()),
            ),
            Planned::Null => Value::Pointer(Pointer::default()),
            Planned::Int(value) => Value::Int(value),
            Planned::Float(value) => Value::Float(value),
            Planned::FloatScalar(place) => Value::Float(self.scalars[place].elem()),
            Planned::IntegerScalar(place) => Value::Long(self.scalars[place].elem()),
        };
        let values: Vec<_> = launch.arguments.iter().map(value).collect();
        let arguments = values.iter().map(|value| match value {
            Value::Pointer(value) => value as &dyn Argument,
            Value::Int(value) => value,
            Value::Long(value) => value,
            Value::Float(value) => value,
        });
        let sizes = [launch.blocks, launch.threads, launch.shared_bytes].map(|count| count as u32);
        self.program.functions[launch.source].launch(
            &self.program.gpu.stream,
            sizes,
            &arguments.collect::<Vec<_>>(),
        )
    }
}
