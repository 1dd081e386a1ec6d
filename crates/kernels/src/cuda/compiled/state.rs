//! What a step's thread and Burn's fusion thread share.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};

use burn::tensor::Device;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::StreamId;
use burn_ir::{ScalarIr, TensorId};

use super::carried::Carried;
use super::draws::Draws;
use super::program::Program;
use super::unfinished::Unfinished;
use crate::base::error::Error;
use crate::base::layout::Layout;
use crate::cuda::locks::{PerGpu, lock};

pub(super) struct OpenStep {
    /// No other step of the process has the same.
    pub number: u64,
    pub device: Device,
    /// Whether `autocast` has opened it. It then ends by itself, once no backward pass can follow.
    pub is_implicit: bool,
    pub carried: Carried,
    /// Whether what runs next is the last of the step.
    pub is_ending: bool,
    pub failure: Option<Error>,
    /// Each graph that has run, if the step is being recorded.
    pub runs: Option<Vec<Run>>,
    /// The cause of the first break or fallback.
    pub obstacle: Option<String>,
    /// The last graph, if the step ends in stages.
    pub unfinished: Option<Unfinished>,
    /// The tensors that the last graph is to write side by side, if it can, and the tensor that holds them.
    pub to_join: Option<(Vec<TensorId>, Layout)>,
    pub joined: Option<CubeTensor>,
    pub draws: Draws,
    /// Whether the operations are only turned into a graph, which is left in `traced`, and never run.
    pub only_traces: bool,
    pub traced: Option<Traced>,
}

/// A graph that hasn't been compiled, with the tensor that each of its inputs and outputs is.
pub(super) struct Traced {
    pub graph: nilas_compile::Graph,
    pub inputs: Vec<Option<TensorId>>,
    pub outputs: Vec<TensorId>,
    /// The name of an operation in it that only Burn can run.
    pub fallback: Option<String>,
}

/// One run of a program.
pub(super) struct Run {
    pub program: Arc<Program>,
    /// Tells other operations from these, whichever scalars the program has as constants.
    pub operations_hash: u128,
    pub inputs: Vec<Fetched>,
    /// The tensors that the step made without reading any, as it does from the host's data.
    pub made: HashSet<TensorId>,
    pub scalars: Vec<ScalarIr>,
    pub outputs: Vec<TensorId>,
}

/// One of a program's inputs.
#[derive(Clone)]
pub(super) enum Fetched {
    Tensor(TensorId, Box<CubeTensor>),
    /// Inputs with the same number have the same key.
    Key(usize),
    Nothing,
}

/// The locked place of one thread's step on one GPU.
pub(super) struct StepSlot(MutexGuard<'static, HashMap<StreamId, Option<OpenStep>>>, StreamId);

/// The step of the current thread, or of the thread whose operations Burn is running. Nobody holds it
/// while waiting for anything.
pub(super) fn open_step(gpu: usize) -> StepSlot {
    static STEPS: PerGpu<HashMap<StreamId, Option<OpenStep>>> = PerGpu::new();
    StepSlot(STEPS.lock(gpu), StreamId::current())
}

impl Deref for StepSlot {
    type Target = Option<OpenStep>;

    fn deref(&self) -> &Self::Target {
        self.0.get(&self.1).unwrap_or(&None)
    }
}

impl DerefMut for StepSlot {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.0.entry(self.1).or_default()
    }
}

/// The GPUs that the process has opened or made tensors on. `autocast` names no device, so it applies
/// to all of them.
pub(super) fn gpus_in_use() -> MutexGuard<'static, BTreeSet<usize>> {
    static GPUS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    lock(&GPUS)
}
