//! What a step's thread and Burn's fusion thread share, for each GPU.

use std::sync::{Arc, MutexGuard};

use burn::tensor::Device;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::StreamId;
use burn_ir::{ScalarIr, TensorId};

use super::program::Program;
use crate::base::error::Error;
use crate::base::report::Report;
use crate::cuda::bridge::index_of;
use crate::cuda::locks::PerGpu;

/// Nobody holds it while waiting for anything.
#[derive(Default)]
pub(super) struct State {
    pub step: Option<OpenStep>,
    pub report: Report,
    pub times_kernels: bool,
    /// For the step's own thread to give.
    pub warning: Option<String>,
}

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
}

/// One run of a program.
pub(super) struct Run {
    pub program: Arc<Program>,
    pub inputs: Vec<Fetched>,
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

pub(super) fn state(gpu: usize) -> MutexGuard<'static, State> {
    static STATES: PerGpu<State> = PerGpu::new();
    STATES.lock(gpu)
}

pub(crate) fn report(device: &Device) -> Report {
    index_of(device).map(|gpu| state(gpu).report.clone()).unwrap_or_default()
}

pub(crate) fn start_report(device: &Device, times_kernels: bool) {
    if let Some(mut state) = index_of(device).map(state) {
        state.report = Report::default();
        state.times_kernels = times_kernels;
    }
}
