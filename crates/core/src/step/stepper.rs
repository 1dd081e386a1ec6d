//! The one owner of the precision, the optimizers and the update in flight.

mod backward;
mod buffers;
mod gradients;
mod update;

use burn::tensor::Tensor;
use nilas_kernels::device::Readback;

use super::batch_statistics::Rounds;
use super::updater::Updater;
use crate::api::weights::Buffers;
use crate::sharding::Sharding;
use crate::{Precision, Progress, Ranks, Result};

/// Makes backward passes and updates.
///
/// A GPU checks a gradient and skips or applies its update by itself, so the host needn't wait for
/// the overflow check. Each method that depends on one waits for it first.
pub(crate) struct Stepper {
    precision: Box<dyn Precision>,
    updaters: Vec<Updater>,
    is_manual: bool,
    state: State,
    /// The task's buffers before the current step's forward passes.
    buffers: Buffers,
    /// Those before the step whose update is in flight, or was found to be skipped.
    buffers_before_update: Option<Buffers>,
    events: Vec<Event>,
    ranks: Ranks,
    pub rounds: Rounds,
    pub sharding: Option<Sharding>,
    /// The scale of the latest backward pass.
    loss_scale: f32,
    /// The norm of the latest gradient that was applied.
    gradient_norm: Option<f64>,
    has_warned_of_half_loss: bool,
    has_warned_of_non_finite_loss: bool,
}

enum State {
    /// Nothing has happened since the last overflow check.
    Idle,
    /// With the losses whose gradients have been added since.
    Accumulating(Vec<Tensor<1>>),
    /// An update is queued, and its overflow check hasn't been read.
    InFlight { optimizer: usize, step: u64, losses: Readback },
}

/// What has become of an update.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Event {
    Applied,
    Skipped,
}

impl Stepper {
    pub fn new(precision: Box<dyn Precision>, ranks: &Ranks) -> Self {
        Self {
            loss_scale: precision.loss_scale(),
            precision,
            updaters: Vec::new(),
            is_manual: false,
            state: State::Idle,
            buffers: Buffers::default(),
            buffers_before_update: None,
            events: Vec::new(),
            ranks: ranks.clone(),
            rounds: Rounds::new(ranks),
            sharding: None,
            gradient_norm: None,
            has_warned_of_half_loss: false,
            has_warned_of_non_finite_loss: false,
        }
    }

    pub fn set_optimizers(&mut self, updaters: Vec<Updater>, is_manual: bool) {
        self.updaters = updaters;
        self.is_manual = is_manual;
    }

    pub fn into_precision(self) -> Box<dyn Precision> {
        self.precision
    }

    pub fn precision(&self) -> &dyn Precision {
        self.precision.as_ref()
    }

    pub fn updaters(&self) -> &[Updater] {
        &self.updaters
    }

    /// The precision and the optimizers, with no update in flight, to be saved, restored or changed.
    pub fn parts(
        &mut self,
        progress: &mut Progress,
    ) -> Result<(&mut dyn Precision, &mut [Updater])> {
        self.settle(progress)?;
        Ok((self.precision.as_mut(), &mut self.updaters))
    }

    pub fn is_manual(&self) -> bool {
        self.is_manual
    }

    pub fn loss_scale(&self) -> f32 {
        self.loss_scale
    }

    pub fn gradient_norm(&self) -> Option<f64> {
        self.gradient_norm
    }

    /// Takes back what a checkpoint kept of the last two.
    pub fn restore_readings(&mut self, loss_scale: Option<f32>, gradient_norm: Option<f64>) {
        self.loss_scale = loss_scale.unwrap_or(self.precision.loss_scale());
        self.gradient_norm = gradient_norm;
    }

    /// The losses that have gone into the coming update.
    pub fn losses(&self) -> &[Tensor<1>] {
        match &self.state {
            State::Accumulating(losses) => losses,
            State::Idle | State::InFlight { .. } => &[],
        }
    }

    /// What has become of the updates whose overflow checks were read since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}
