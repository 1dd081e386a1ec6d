//! A plan with its kernels compiled and loaded.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Once};

use burn::tensor::Device;
use lru::LruCache;
use nilas_compile::plan::{Plan, Step};
use nilas_compile::{Graph, INTRINSICS, Options, PRELUDE};
use rayon::prelude::*;

use super::state::state;
use crate::base::error::{Error, Result};
use crate::base::tuning::Tuning;
use crate::cuda::ffi::driver;
use crate::cuda::ffi::launch::{Function, Module};
use crate::cuda::gpu::Gpu;
use crate::cuda::kernel::machine_code;
use crate::cuda::locks::PerGpu;

const MOST_PROGRAMS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub(super) struct Program {
    pub gpu: &'static Gpu,
    pub graph: Arc<Graph>,
    pub plan: Plan,
    /// One for each of the plan's sources.
    pub functions: Vec<Function>,
    pub tuning: Tuning,
}

struct Known {
    /// Burn's own key has the order of drops, so several of its segments may have one graph.
    programs: LruCache<(Arc<Graph>, Options, Tuning), Arc<Program>>,
    functions: HashMap<String, Function>,
}

impl Default for Known {
    fn default() -> Self {
        Self { programs: LruCache::new(MOST_PROGRAMS), functions: HashMap::new() }
    }
}

impl Program {
    /// `None`, with a warning, if it can't be compiled. Only a full device is an error.
    pub fn of(
        gpu: usize,
        device: &Device,
        graph: Graph,
        dynamic_sizes: bool,
    ) -> Result<Option<Arc<Self>>> {
        static KNOWN: PerGpu<Known> = PerGpu::new();
        let mut known = KNOWN.lock(gpu);
        let gpu = Gpu::for_compiled_steps(gpu)?;
        let mut tuning = Tuning::current();
        // Sizes that keep changing would be timed for ever.
        tuning.benchmark &= !dynamic_sizes;
        let attention_shared_bytes =
            Some(driver::shared_bytes(&gpu.context)?).filter(|_| gpu.description.capability.0 >= 8);
        let options =
            Options { deterministic: tuning.deterministic, dynamic_sizes, attention_shared_bytes };
        let key = (Arc::new(graph), options, tuning);
        if let Some(program) = known.programs.get(&key) {
            return Ok(Some(program.clone()));
        }
        let build = || {
            let plan = nilas_compile::compile(&key.0, options)
                .map_err(|error| Error::Invalid(error.to_string()))?;
            let functions = load(gpu, &plan, &mut known.functions)?;
            super::libraries::prepare(gpu, device, &plan, tuning)?;
            Ok(Arc::new(Self { gpu, graph: key.0.clone(), plan, functions, tuning }))
        };
        let program = std::panic::catch_unwind(std::panic::AssertUnwindSafe(build));
        match program.unwrap_or_else(|_| Err(Error::Device("the compiler panicked".into()))) {
            Ok(program) => {
                state(gpu.index).report.plans += 1;
                known.programs.put(key, program.clone());
                Ok(Some(program))
            }
            Err(error @ Error::OutOfMemory(_)) => Err(error),
            Err(error) => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    state(gpu.index).warning = Some(format!(
                        "a step can't be compiled, so Burn runs it, much more slowly: {error}"
                    ))
                });
                Ok(None)
            }
        }
    }
}

fn load(gpu: &Gpu, plan: &Plan, known: &mut HashMap<String, Function>) -> Result<Vec<Function>> {
    let (major, minor) = gpu.description.capability;
    // Without contraction, a value that two kernels compute has the same bits in both.
    let options = [
        format!("--gpu-architecture=sm_{major}{minor}"),
        "--fmad=false".into(),
        "--std=c++17".into(),
    ];
    let is_new = |(_, source): &(usize, &String)| !known.contains_key(*source);
    let new: Vec<_> = plan.sources.iter().enumerate().filter(is_new).collect();
    let compile = |(_, source): &(usize, &String)| {
        machine_code(&[INTRINSICS, PRELUDE, source].concat(), &options)
    };
    let codes = new.par_iter().with_max_len(1).map(compile).collect::<Result<Vec<_>>>()?;
    for ((place, source), code) in new.into_iter().zip(codes) {
        let shared_bytes = plan.steps.iter().find_map(|step| match step {
            Step::Launch(launch) if launch.source == place => Some(launch.shared_bytes as u32),
            _ => None,
        });
        known.insert(
            source.clone(),
            Module::load(&code)?.function("kernel", shared_bytes.unwrap_or(0))?,
        );
    }
    Ok(plan.sources.iter().map(|source| known[source]).collect())
}
