//! What is noted of each GPU's compiled steps.

use std::sync::MutexGuard;

use burn::tensor::Device;

use crate::base::report::Report;
use crate::cuda::bridge::index_of;
use crate::cuda::locks::PerGpu;

#[derive(Default)]
pub(super) struct Notes {
    pub report: Report,
    pub times_kernels: bool,
    pub has_run_fp8: bool,
    /// For the step's own thread to give.
    pub warning: Option<String>,
}

/// Nobody holds it while waiting for anything.
pub(super) fn notes(gpu: usize) -> MutexGuard<'static, Notes> {
    static NOTES: PerGpu<Notes> = PerGpu::new();
    NOTES.lock(gpu)
}

pub(crate) fn report(device: &Device) -> Report {
    index_of(device).map(|gpu| notes(gpu).report.clone()).unwrap_or_default()
}

pub(crate) fn start_report(device: &Device, times_kernels: bool) {
    if let Some(mut notes) = index_of(device).map(notes) {
        notes.report = Report::default();
        notes.times_kernels = times_kernels;
    }
}
