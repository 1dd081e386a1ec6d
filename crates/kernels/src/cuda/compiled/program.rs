//! A plan with its kernels compiled and loaded.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use burn::tensor::Device;
use nilas_compile::plan::{Plan, Step};
use nilas_compile::{Graph, Options};
use rayon::prelude::*;

use super::captured::Capture;
use super::plan_cache::PlanCache;
use super::report::notes;
use crate::base::error::{Error, Result};
use crate::base::tuning::Tuning;
use crate::cuda::ffi::driver;
use crate::cuda::ffi::launch::{Function, Module};
use crate::cuda::gpu::Gpu;
use crate::cuda::kernel::compiled;
use crate::cuda::locks::PerGpu;
use crate::sources::Unit;

/// A smaller product takes longer to quantize than FP8 saves.
const LEAST_FP8_LEN: usize = 512;

pub(super) struct Program {
    pub gpu: &'static Gpu,
    /// Without its sources.
    pub plan: Plan,
    /// One for each of the plan's sources.
    pub functions: Vec<Function>,
    pub tuning: Tuning,
    pub capture: Mutex<Capture>,
}

#[derive(Default)]
struct Known {
    /// Burn's own key has the order of drops, so several of its segments may have one graph.
    programs: PlanCache<(u128, Options, Tuning), Arc<Program>>,
    functions: HashMap<Arc<str>, Function>,
}

static KNOWN: PerGpu<Known> = PerGpu::new();

/// What a program depends on beside its graph.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    gpu: &'static Gpu,
    pub options: Options,
    tuning: Tuning,
}

impl Settings {
    pub fn current(gpu: usize, dynamic_sizes: bool) -> Result<Self> {
        Self::new(gpu, Tuning::current(), dynamic_sizes)
    }

    /// Every rank updates its own copy of the weights, and all must get the same bits. So an
    /// optimizer's library calls aren't chosen by timing, and its sums have a fixed order.
    pub fn for_updates(gpu: usize) -> Result<Self> {
        Self::new(gpu, Tuning { deterministic: true, fp8: false, ..Tuning::current() }, false)
    }

    pub fn compile(&self, graph: &Graph) -> Result<Plan> {
        nilas_compile::compile(graph, self.options)
            .map_err(|error| Error::Invalid(error.to_string()))
    }

    fn new(gpu: usize, mut tuning: Tuning, dynamic_sizes: bool) -> Result<Self> {
        // A mistyped switch must fail the step. Leaving it to Burn would hide the bug that is looked for.
        nilas_compile::check_switches().map_err(|error| Error::Invalid(error.to_string()))?;
        let gpu = Gpu::for_compiled_steps(gpu)?;
        // Sizes that keep changing would be timed, and captured, for ever.
        tuning.benchmark &= !dynamic_sizes;
        tuning.graphs &= !dynamic_sizes;
        let attention_shared_bytes =
            (gpu.description.capability.0 >= 8).then_some(driver::shared_bytes(&gpu.context)?);
        if tuning.fp8 {
            gpu.description.require_fp8()?;
        }
        let options = Options {
            deterministic: tuning.deterministic,
            dynamic_sizes,
            attention_shared_bytes,
            tf32: tuning.tf32,
            least_fp8_len: tuning.fp8.then_some(LEAST_FP8_LEN),
            fuses_addends: gpu.description.capability == (9, 0),
        };
        Ok(Self { gpu, options, tuning })
    }
}

impl Program {
    pub fn of(settings: Settings, device: &Device, graph: &Graph) -> Result<Arc<Self>> {
        Self::with_plan(settings, device, graph.exact_hash(), || settings.compile(graph))
    }

    pub fn is_known(Settings { gpu, options, tuning }: Settings, graph_hash: u128) -> bool {
        KNOWN.lock(gpu.index).programs.get(&(graph_hash, options, tuning)).is_some()
    }

    pub fn with_plan(
        Settings { gpu, options, tuning }: Settings,
        device: &Device,
        graph_hash: u128,
        plan: impl FnOnce() -> Result<Plan>,
    ) -> Result<Arc<Self>> {
        let mut known = KNOWN.lock(gpu.index);
        let key = (graph_hash, options, tuning);
        if let Some(program) = known.programs.get(&key) {
            return Ok(program.clone());
        }
        let build = || {
            let mut plan = plan()?;
            let before = known.functions.len();
            let functions = load(gpu, &plan, &mut known.functions)?;
            notes(gpu.index).report.generated_kernels += (known.functions.len() - before) as u64;
            super::libraries::prepare(gpu, device, &plan, tuning)?;
            plan.sources = Vec::new();
            let capture = Mutex::new(Capture::of(&plan, tuning.graphs));
            Ok(Arc::new(Self { gpu, plan, functions, tuning, capture }))
        };
        let program = std::panic::catch_unwind(std::panic::AssertUnwindSafe(build));
        let program: Arc<Self> =
            program.unwrap_or_else(|_| Err(Error::Device("the compiler panicked".into())))?;
        let is_fp8 = |step: &Step| matches!(step, Step::Matmul(step) if step.scales.is_some());
        notes(gpu.index).has_run_fp8 |= program.plan.steps.iter().any(is_fp8);
        notes(gpu.index).report.plans += 1;
        known.programs.insert(key, program.clone(), program.plan.steps.len());
        Ok(program)
    }
}

/// Compiles and loads one kernel that belongs to no plan.
pub(super) fn load_function(gpu: &Gpu, source: Arc<str>) -> Result<Function> {
    let plan = Plan { sources: vec![source], ..Plan::default() };
    Ok(load(gpu, &plan, &mut KNOWN.lock(gpu.index).functions)?[0])
}

fn load(gpu: &Gpu, plan: &Plan, known: &mut HashMap<Arc<str>, Function>) -> Result<Vec<Function>> {
    let is_new = |(_, source): &(usize, &Arc<str>)| !known.contains_key(*source);
    let new: Vec<_> = plan.sources.iter().enumerate().filter(is_new).collect();
    let compile = |(_, source): &(usize, &Arc<str>)| {
        compiled(Unit::generated(source, gpu.description.capability))
    };
    let codes = new.par_iter().with_max_len(1).map(compile).collect::<Result<Vec<_>>>()?;
    for ((place, source), code) in new.into_iter().zip(codes) {
        let shared_bytes = plan.steps.iter().find_map(|step| match step {
            Step::Launch(launch) if launch.source == place => Some(launch.shared_bytes as u32),
            _ => None,
        });
        let function = Module::load(&code)?.function("kernel", shared_bytes.unwrap_or(0))?;
        known.insert(source.clone(), function);
    }
    Ok(plan.sources.iter().map(|source| known[source]).collect())
}
