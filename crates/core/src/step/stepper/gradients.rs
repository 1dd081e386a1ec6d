//! The accumulated gradient before its update: summing it over the ranks, and showing it to hooks.

use nilas_kernels::AnyTensor;

use super::{State, Stepper};
use crate::step::updater::{Contribution, Updater};
use crate::{Progress, Result};

impl Stepper {
    /// Whether an optimizer has a gradient that it hasn't applied. Between steps only a manual one can.
    pub fn has_gradient(&self) -> bool {
        self.updaters.iter().any(Updater::has_gradient)
    }

    /// What this rank has for the automatic optimizer's update. If it `sends`, the rest of its
    /// gradient leaves now.
    pub fn contribute(&mut self, sends: bool, progress: &mut Progress) -> Result<Contribution> {
        // A rank that had no batch hasn't heard the last overflow check yet.
        self.settle(progress)?;
        if self.is_manual {
            return Ok(Contribution::default());
        }
        if let Some(sharding) = &self.sharding {
            self.updaters[0].collect_shards(sharding);
        } else if sends {
            self.updaters[0].start_sum()?;
        }
        Ok(self.updaters[0].contribution())
    }

    /// Finishes an optimizer's sum over the ranks, and sets its rates.
    pub fn finish_sum(&mut self, optimizer: usize, all: &Contribution, epoch: u64) -> Result<()> {
        self.updaters[optimizer].finish_sum(all)?;
        self.updaters[optimizer].set_rates(epoch)
    }

    /// How many times too large the optimizers' gradients are.
    pub(super) fn gradient_scale(&self) -> f64 {
        if self.is_manual { 1.0 } else { self.precision.loss_scale().into() }
    }

    /// The path and the gradient of each parameter that has one.
    pub fn mean_gradients(&self) -> Result<Vec<(String, AnyTensor)>> {
        let mut named = Vec::new();
        for updater in &self.updaters {
            let (parts, _) = updater.mean_gradient(self.gradient_scale())?;
            let all = updater.paths().iter().zip(parts);
            named.extend(all.filter_map(|(path, part)| Some((path.clone(), part?))));
        }
        Ok(named)
    }

    /// Replaces each of the [`mean_gradients`](Self::mean_gradients) by what `edit` makes of it.
    pub fn edit_gradients(
        &mut self,
        mut edit: impl FnMut(&str, AnyTensor) -> Result<AnyTensor>,
    ) -> Result<()> {
        let (scale, adapts) = (self.gradient_scale(), self.precision.adapts());
        for updater in self.updaters.iter_mut() {
            let (mut parts, weight) = updater.mean_gradient(scale)?;
            for (path, part) in updater.paths().iter().zip(&mut parts) {
                let Some(old) = part.take() else { continue };
                let new = edit(path, old.clone())?.without_autodiff();
                let describe = |part: &AnyTensor| (part.shape(), part.dtype(), part.device());
                crate::ensure!(
                    describe(&new) == describe(&old),
                    "the gradient of {path} was edited into {:?}; it must stay {:?}",
                    describe(&new),
                    describe(&old)
                );
                // The loss scale learns of an overflow from the gradient, and a clamp would hide it.
                *part =
                    Some(if adapts { new.map_flat(|new| new + old.flatten() * 0.0) } else { new });
            }
            if weight > 0 {
                updater.replace_gradient(parts, scale * weight as f64);
            }
        }
        Ok(())
    }

    /// Drops the automatic optimizer's gradient, once what was sent of it has arrived.
    pub fn discard_gradient(&mut self) -> Result<()> {
        if !self.is_manual {
            self.state = State::Idle;
            self.updaters[0].discard_gradient()?;
        }
        Ok(())
    }
}
