//! Manual optimization.

use std::panic::Location;

use burn::module::Module;
use burn::tensor::Tensor;

use super::Context;
use crate::report::metrics::Scope;
use crate::{Error, Result, ensure};

impl Context {
    /// Adds the gradient of `loss` to that of a [manual](crate::Optimization::manual) optimizer.
    /// Burn's graph is spent by it, so detach what another loss needs.
    #[track_caller]
    pub fn backward(
        &mut self,
        task: &impl Module,
        optimizer: &str,
        loss: &Tensor<1>,
    ) -> Result<()> {
        if let Some(losses) = &mut self.outbox.probed_losses {
            losses.push(loss.clone());
            return Ok(());
        }
        let caller = Location::caller();
        let mut attempt = || {
            let optimizer = self.manual_optimizer(optimizer)?;
            let loss = (self.stepper.check_loss(loss.clone())?, self.metrics.weight);
            let no_scope = nilas_kernels::compile::Scope::default();
            self.stepper.backward(
                task,
                optimizer,
                loss,
                (false, no_scope),
                &mut self.position.progress,
            )
        };
        attempt().map_err(|error| error.at(caller))
    }

    /// Applies a [manual](crate::Optimization::manual) optimizer's gradient, averaged over its
    /// samples on all ranks, and clears it. A rank that doesn't ask for the step still joins it.
    #[track_caller]
    pub fn step(&mut self, task: &mut impl Module, optimizer: &str) -> Result<()> {
        if self.outbox.probed_losses.is_some() {
            return Ok(());
        }
        let caller = Location::caller();
        let optimizer = self.manual_optimizer(optimizer).map_err(|error| error.at(caller))?;
        let outcome =
            self.stepper.join_manual_updates(task, Some(optimizer), &mut self.position.progress);
        outcome.map_err(|error| error.at(caller))
    }

    fn manual_optimizer(&self, name: &str) -> Result<usize> {
        ensure!(
            self.stepper.is_manual(),
            "backward and step need Optimization::manual in configure_optimizers. Otherwise only \
             return the loss from training_step, and the trainer does both"
        );
        ensure!(
            self.metrics.scope == Scope::TrainBatch && self.position.loss.is_none(),
            "backward and step belong in training_step"
        );
        let names = || self.stepper.updaters().iter().map(|updater| updater.member.name.as_str());
        names().position(|known| known == name).ok_or_else(|| {
            let names: Vec<_> = names().collect();
            Error::invalid(format!("there is no optimizer {name:?}; there are {names:?}"))
        })
    }
}
