//! The libraries' handles and choices, on the stream of compiled steps.

use std::sync::MutexGuard;

use burn::tensor::Device;
use nilas_compile::plan::{Convolve, Plan, Step};

use super::matmul::Matmuls;
use crate::base::error::Result;
use crate::base::geometry::ConvShape;
use crate::base::tuning::Tuning;
use crate::cuda::conv::Convolutions;
use crate::cuda::conv_problem::Problem;
use crate::cuda::gpu::Gpu;
use crate::cuda::locks::PerGpu;
use crate::cuda::scope::StreamScope;

/// Each is loaded on first use, so that a model needs only those that it calls.
#[derive(Default)]
pub(super) struct Libraries {
    convolutions: Option<Convolutions>,
    matmuls: Option<Matmuls>,
}

impl Libraries {
    pub fn of(gpu: &Gpu) -> MutexGuard<'static, Self> {
        static LIBRARIES: PerGpu<Libraries> = PerGpu::new();
        LIBRARIES.lock(gpu.index)
    }

    pub fn convolutions(&mut self, gpu: &Gpu) -> Result<&mut Convolutions> {
        Ok(match &mut self.convolutions {
            Some(known) => known,
            none => none.insert(Convolutions::new(gpu)?),
        })
    }

    pub fn matmuls(&mut self, gpu: &Gpu) -> Result<&mut Matmuls> {
        Ok(match &mut self.matmuls {
            Some(known) => known,
            none => none.insert(Matmuls::new(gpu)?),
        })
    }
}

pub(super) fn problem(plan: &Plan, step: &Convolve, tuning: Tuning) -> Problem {
    let [input, [_, kernel @ .., _], output] = step.shapes;
    Problem {
        direction: step.direction,
        shape: ConvShape { input, output, kernel, settings: step.convolution },
        has_addends: step.bias.or(step.residual).is_some(),
        dtype: plan.buffers[step.operands[0]].dtype.into(),
        tuning,
    }
}

/// Finds an algorithm for each call, so that a plan which has none fails before it has begun.
pub(super) fn prepare(
    gpu: &'static Gpu,
    device: &Device,
    plan: &Plan,
    tuning: Tuning,
) -> Result<()> {
    let mut scope = StreamScope::on(gpu, device);
    let mut libraries = Libraries::of(gpu);
    for step in &plan.steps {
        match step {
            Step::Convolve(step) => {
                libraries.convolutions(gpu)?.prepare(&mut scope, problem(plan, step, tuning))?
            }
            Step::Matmul(step) => {
                libraries.matmuls(gpu)?.prepare(step.product, tuning).map(drop)?
            }
            Step::Launch(_) | Step::Fallback(_) => {}
        }
    }
    Ok(())
}
