//! Queues a program's steps, once their buffers have memory.

use std::time::Duration;

use burn::tensor::FloatDType;
use burn_ir::ScalarIr;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use nilas_compile::plan::{Argument as Planned, BufferId, Launch, Step, integer_bits};

use super::libraries::{Libraries, problem};
use super::program::Program;
use super::report::notes;
use crate::base::error::Result;
use crate::cuda::buffer::Buffer;
use crate::cuda::conv_problem::Addends;
use crate::cuda::ffi::cublas_lt::Operands;
use crate::cuda::ffi::driver;
use crate::cuda::ffi::launch::Argument;
use crate::cuda::ffi::memory::{DeviceSlice, Pointer};
use crate::cuda::scope::StreamScope;

pub(super) struct Calls<'a> {
    pub program: &'a Program,
    /// For each of the plan's buffers.
    pub memory: &'a [Option<DeviceSlice>],
    pub scalars: &'a [ScalarIr],
}

impl Calls<'_> {
    fn memory(&self, buffer: BufferId) -> &DeviceSlice {
        self.memory[buffer].as_ref().expect("the steps' buffers have been located")
    }

    pub fn queue(&self, scope: &mut StreamScope, steps: &[Step]) -> Result<()> {
        let gpu = self.program.gpu;
        let mut libraries = Libraries::of(gpu);
        if !notes(gpu.index).times_kernels {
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
        let (plan, (bandwidth, peak)) = (&self.program.plan, driver::limits(&gpu.context)?);
        let report = &mut notes(gpu.index).report;
        for (step, pair) in steps.iter().zip(marks.windows(2)) {
            let [moving, computing] = report.least_seconds.entry(step.label()).or_default();
            *moving += plan.bytes_of(step) as f64 / bandwidth;
            if let Some(((operations, size), peak)) = plan.arithmetic_of(step).zip(peak) {
                // TF32 runs at half the rate of the half types, and FP8 at twice that rate.
                *computing += operations as f64 * size as f64 / 2.0 / peak;
            }
            let (calls, time) = report.kernels.entry(step.label()).or_default();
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
                let memory = |buffer| self.memory(buffer);
                let operands = Operands {
                    factors: step.factors.map(memory),
                    scales: step.scales.map(|scales| scales.map(memory)),
                    bias: step.bias.map(memory),
                    result: memory(step.result),
                };
                libraries.matmuls(gpu)?.run(gpu, (step.product, *tuning), operands)
            }
            Step::Convolve(step) => {
                let problem = problem(plan, step, *tuning);
                let buffer = |id, dtype| Buffer::new(self.memory(id).clone(), dtype);
                let operands = step.operands.map(|operand| buffer(operand, problem.dtype));
                let bias = step.bias.map(|bias| buffer(bias, FloatDType::F32));
                let residual = step.residual.map(|residual| buffer(residual, problem.dtype));
                let addends = Addends { bias: bias.as_ref(), residual: residual.as_ref() };
                libraries.convolutions(gpu)?.run(scope, problem, operands.each_ref(), addends)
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
            Planned::IntegerScalar(place) => Value::Long(integer_bits(self.scalars[place])),
        };
        let values: Vec<_> = launch.arguments.iter().map(value).collect();
        let arguments = values.iter().map(|value| match value {
            Value::Pointer(value) => value as &dyn Argument,
            Value::Int(value) => value,
            Value::Long(value) => value,
            Value::Float(value) => value,
        });
        let sizes = [launch.blocks, launch.threads, launch.shared_bytes].map(|count| count as u32);
        let gpu = self.program.gpu;
        let function = self.program.functions[launch.source];
        let function = function.early_if(gpu.description.capability.0 >= 9);
        function.launch(&gpu.stream, sizes, &arguments.collect::<Vec<_>>())
    }
}
