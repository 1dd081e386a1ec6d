//! Replays a plan of many small steps as a CUDA graph, since queueing them would take the host longer
//! than the GPU takes to run them.
//!
//! A graph's addresses are fixed, so it has memory of its own. Each run's inputs are copied there, and
//! its outputs from there.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nilas_compile::plan::{Argument, Place, Plan, Step};

use super::buffers::allocate_buffers;
use crate::base::error::{Error, Result};
use crate::base::notice::warn;
use crate::cuda::arena::Arena;
use crate::cuda::ffi::graph::Graph;
use crate::cuda::ffi::memory::DeviceSlice;
use crate::cuda::imitation::Imitation;
use crate::cuda::scope::StreamScope;

/// Runs before a plan is captured. They choose and load its kernels, which a capture can't.
const PLAIN_RUNS: u32 = 2;
const LEAST_STEPS: usize = 16;
/// A step that moves more than this outlasts its launch.
const MOST_BYTES_A_STEP: usize = 24 << 20;
/// Of all graphs together.
const MOST_HELD_BYTES: usize = 2 << 30;

static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(super) enum Capture {
    Never,
    /// After this many more runs.
    Due(u32),
    Made(Captured),
}

pub(super) struct Captured {
    graph: Graph,
    /// For each of the plan's buffers.
    memory: Vec<Option<DeviceSlice>>,
    _workspaces: Arena,
    bytes: usize,
}

type Memory<'a> = &'a [Option<DeviceSlice>];

impl Capture {
    pub fn of(plan: &Plan, is_allowed: bool) -> Self {
        let varies = |argument: &Argument| {
            matches!(argument, Argument::FloatScalar(_) | Argument::IntegerScalar(_))
        };
        let repeats = |step: &Step| match step {
            Step::Launch(launch) => !launch.arguments.iter().any(varies),
            Step::Matmul(_) | Step::Convolve(_) => true,
            Step::Fallback(_) => false,
        };
        let moved: usize = plan.steps.iter().map(|step| plan.bytes_of(step)).sum();
        let steps = plan.steps.len();
        let is_worth_it =
            steps >= LEAST_STEPS && moved + 2 * copied_bytes(plan) <= steps * MOST_BYTES_A_STEP;
        if is_allowed && is_worth_it && plan.steps.iter().all(repeats) {
            Self::Due(PLAIN_RUNS)
        } else {
            Self::Never
        }
    }

    /// Whether the next whole run is likely to be that of a graph.
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Due(0) | Self::Made(_))
    }

    /// `None` if this run is to `queue` the steps one by one.
    pub fn get(
        &mut self,
        scope: &mut StreamScope,
        plan: &Plan,
        queue: impl FnOnce(&mut StreamScope, Memory) -> Result<()>,
    ) -> Option<&Captured> {
        let bytes = || plan.arena_bytes + copied_bytes(plan);
        match self {
            Self::Due(0) if HELD_BYTES.load(Relaxed) + bytes() > MOST_HELD_BYTES => {
                *self = Self::Never
            }
            Self::Due(0) => {
                let captured = Captured::new(scope, plan, bytes(), queue);
                *self = captured.inspect_err(warn_of_failure).map_or(Self::Never, Self::Made);
            }
            Self::Due(runs) => *runs -= 1,
            Self::Never | Self::Made(_) => {}
        }
        if let Self::Made(captured) = self { Some(captured) } else { None }
    }
}

fn warn_of_failure(error: &Error) {
    static ONCE: Once = Once::new();
    let problem = "a CUDA graph can't be made, so its kernels are launched one by one";
    ONCE.call_once(|| warn(format!("{problem} ({error})")));
}

fn copied_bytes(plan: &Plan) -> usize {
    let copied = plan.buffers.iter().filter(|buffer| !buffer.place.is_temporary());
    copied.map(|buffer| buffer.bytes()).sum()
}

impl Captured {
    fn new(
        scope: &mut StreamScope,
        plan: &Plan,
        bytes: usize,
        queue: impl FnOnce(&mut StreamScope, Memory) -> Result<()>,
    ) -> Result<Self> {
        let gpu = scope.gpu;
        let memory = allocate_buffers(plan, gpu)?;
        let workspaces = Arena::new(gpu);
        scope.arena = Some(workspaces.clone());
        let graph = Graph::capture(&gpu.stream, || {
            queue(scope, &memory)?;
            // The driver gives a capture up when its stream is waited for.
            if Imitation::NoCapture.is_on() {
                gpu.stream.synchronize()?;
            }
            Ok(())
        });
        scope.arena = None;
        workspaces.await_memory()?;
        let graph = graph?;
        let bytes = bytes + workspaces.bytes();
        HELD_BYTES.fetch_add(bytes, Relaxed);
        tracing::debug!(steps = plan.steps.len(), bytes, "captured a plan");
        Ok(Self { graph, memory, _workspaces: workspaces, bytes })
    }

    /// `memory` is where this run has the buffers that its steps use.
    pub fn run(&self, scope: &mut StreamScope, plan: &Plan, memory: Memory) -> Result<()> {
        let pairs = |is_wanted: fn(Place) -> bool| {
            let wanted =
                (0..memory.len()).filter(move |&buffer| is_wanted(plan.buffers[buffer].place));
            wanted.filter_map(|buffer| memory[buffer].as_ref().zip(self.memory[buffer].as_ref()))
        };
        scope.copy_all(pairs(|place| matches!(place, Place::Input(_))))?;
        self.graph.launch(&scope.gpu.stream)?;
        scope.copy_all(pairs(|place| place == Place::Tensor).map(|(output, own)| (own, output)))
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        HELD_BYTES.fetch_sub(self.bytes, Relaxed);
    }
}
