//! What a step's thread and Burn's fusion thread share, for each GPU.

use std::collections::HashSet;
use std::sync::{Arc, MutexGuard};

use burn::tensor::Device;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::StreamId;
use burn_ir::{ScalarIr, TensorId};

use super::program::Program;
use super::unfinished::Unfinished;
use crate::base::error::Error;
use crate::cuda::locks::PerGpu;

pub(super) struct OpenStep {
    pub stream: StreamId,
    pub device: Device,
    /// Whether what runs next is the last of the step.
    pub is_ending: bool,
    pub failure: Option<Error>,
    /// Each graph that has run, if the step is being recorded.
    pub runs: Option<Vec<Run>>,
    /// The cause of the first break or fallback.
    pub obstacle: Option<String>,
    /// The last graph, if the step ends in stages.
    pub unfinished: Option<Unfinished>,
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
    Key,
    Nothing,
}

/// Nobody holds it while waiting for anything.
pub(super) fn open_step(gpu: usize) -> MutexGuard<'static, Option<OpenStep>> {
    static STEPS: PerGpu<Option<OpenStep>> = PerGpu::new();
    STEPS.lock(gpu)
}
