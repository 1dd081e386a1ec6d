//! Backward passes and updates: as the loop makes them, and as a task may by hand.

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use nilas_kernels::AnyTensor;
use nilas_kernels::internal::Readback;
use serde::{Deserialize, Serialize};

use crate::metrics::Scope;
use crate::optim::{Updater, Verdict};
use crate::{Context, Error, NonFinite, Result, ensure};

/// What went into one optimizer's gradient: on one rank, or on all.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Contribution {
    pub samples: usize,
    /// The positions of the parameters that got no gradient.
    unused: Vec<usize>,
    /// The buckets that need a second round.
    late: Vec<usize>,
}

impl Contribution {
    pub fn of(updater: &Updater) -> Self {
        Self { samples: updater.samples, unused: updater.unused(), late: updater.late() }
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.samples += other.samples;
        self.unused.retain(|index| other.unused.binary_search(index).is_ok());
        self.late.extend(other.late);
        self.late.sort_unstable();
        self.late.dedup();
        self
    }
}

/// Checks a loss, and gives it at least 32 bits so that it can be scaled.
pub(super) fn checked_loss(context: &mut Context, loss: Tensor<1>) -> Result<Tensor<1>> {
    let [count] = loss.dims();
    ensure!(count == 1, "the loss holds {count} values; it must be one");
    if loss.dtype() == DType::F16 && !std::mem::replace(&mut context.warned_of_half_loss, true) {
        tracing::warn!(
            "the loss was computed in f16, where large sums overflow; pass the model's output \
             through nilas_precision::widen, or use nilas_precision::loss"
        );
    }
    Ok(AnyTensor::from(loss).widen().into_tensor()?)
}

/// Adds the gradient of `loss` to an optimizer's, and if `sends`, starts the sum over the ranks
/// meanwhile. The last update must be settled.
pub(super) fn backward(
    context: &mut Context,
    task: &impl Module,
    optimizer: usize,
    loss: Tensor<1>,
    sends: bool,
) -> Result<()> {
    context.enter("the backward pass", false);
    let scale = context.precision.loss_scale();
    context.loss_scale = scale;
    context.losses[1].push(loss.clone().without_autodiff());
    let loss = if scale == 1.0 { loss } else { loss * scale };
    // Another optimizer's update can change the scale before this one steps.
    let factor = if context.manual { f64::from(scale).recip() } else { 1.0 };
    context.updaters[optimizer].backward(task, &loss, context.ledger.samples, factor, sends)
}

/// Finishes an optimizer's sum over the ranks, and sets its rates.
pub(super) fn reduce(context: &mut Context, optimizer: usize, all: &Contribution) -> Result<()> {
    context.updaters[optimizer].finish_sum(&all.late)?;
    context.updaters[optimizer].set_rates(context.progress.epoch)
}

/// Queues the update. [`settle`] must follow before the next backward pass.
pub(super) fn update(
    context: &mut Context,
    task: &mut impl Module,
    optimizer: usize,
    all: &Contribution,
) -> Result<()> {
    context.enter("the update", false);
    let scale = if context.manual { 1.0 } else { context.precision.loss_scale() };
    context.updaters[optimizer].update(task, f64::from(scale) * all.samples as f64, &all.unused)?;
    context.losses[0] = std::mem::take(&mut context.losses[1]);
    context.stepped_at = context.progress.global_step;
    Ok(())
}

/// Counts the verdict on the update in flight, if there is one, and returns the path of a
/// parameter that made it skip.
pub(super) fn count_verdict(context: &mut Context) -> Result<Option<String>> {
    for updater in &mut context.updaters {
        match updater.verdict()? {
            None => {}
            Some(Verdict::Applied { gradient_norm }) => {
                context.progress.applied_updates += 1;
                context.gradient_norm = Some(gradient_norm);
                context.precision.record(None)?;
            }
            Some(Verdict::Skipped(parameter)) => {
                context.progress.skipped_updates += 1;
                return Ok(Some(parameter));
            }
        }
    }
    Ok(None)
}

/// Waits for the verdict on the update in flight, and acts on it.
///
/// After a skipped update this communicates. Every rank gets here between the same two other
/// collective calls, and all have the same verdict, since they reduced to the same gradient.
pub(super) fn settle(context: &mut Context) -> Result<()> {
    let losses = std::mem::take(&mut context.losses[0]);
    let Some(parameter) = count_verdict(context)? else { return Ok(()) };
    let finite = Readback::start(losses)?.wait()?.into_iter().all(f64::is_finite);
    let finite = context.ranks.gather("an overflow's cause", finite)?;
    let culprit = finite.iter().position(|finite| !finite);
    let (fault, step) =
        (culprit.map_or(NonFinite::Gradient(parameter), NonFinite::Loss), context.stepped_at);
    context
        .precision
        .record(Some(&fault))
        .map_err(|error| error.context(format!("in update {step}")))?;
    if culprit.is_some() && context.rank == 0 {
        tracing::warn!("update {step} was skipped: {fault}");
    }
    Ok(())
}

/// Makes the manual steps that the ranks ask for, until this rank's `wish` is met. A rank that
/// wishes for none takes part until no rank does, so all make the same collective calls.
pub(super) fn serve(
    context: &mut Context,
    task: &mut impl Module,
    wish: Option<usize>,
) -> Result<()> {
    loop {
        let own: Vec<_> = context.updaters.iter().map(Contribution::of).collect();
        let all = context.rounds.gather((wish, own))?;
        let Some(chosen) = all.iter().filter_map(|(wish, _)| *wish).min() else { return Ok(()) };
        let parts = all.into_iter().map(|(_, mut parts)| parts.swap_remove(chosen));
        if let Some(sum) = parts.reduce(Contribution::merge).filter(|sum| sum.samples > 0) {
            reduce(context, chosen, &sum)?;
            update(context, task, chosen, &sum)?;
            settle(context)?;
        }
        if wish == Some(chosen) {
            return Ok(());
        }
    }
}

impl Context {
    /// Adds the gradient of `loss` to that of a [manual](crate::Optimization::manual) optimizer.
    /// Burn's graph is spent by it, so detach what another loss needs.
    pub fn backward(
        &mut self,
        task: &impl Module,
        optimizer: &str,
        loss: &Tensor<1>,
    ) -> Result<()> {
        let (optimizer, loss) =
            (self.manual_optimizer(optimizer)?, checked_loss(self, loss.clone())?);
        backward(self, task, optimizer, loss, false)
    }

    /// Applies a [manual](crate::Optimization::manual) optimizer's gradient, averaged over its
    /// samples on all ranks, and clears it. A rank that doesn't ask for the step still joins it.
    pub fn step(&mut self, task: &mut impl Module, optimizer: &str) -> Result<()> {
        let optimizer = self.manual_optimizer(optimizer)?;
        serve(self, task, Some(optimizer))
    }

    fn manual_optimizer(&self, name: &str) -> Result<usize> {
        ensure!(self.manual, "backward and step need Optimization::manual in configure_optimizers");
        ensure!(
            self.ledger.scope == Scope::TrainBatch && self.loss.is_none(),
            "backward and step belong in training_step"
        );
        let names = || self.updaters.iter().map(Updater::name);
        names().position(|known| known == name).ok_or_else(|| {
            let names: Vec<_> = names().collect();
            Error::invalid(format!("there is no optimizer {name:?}; there are {names:?}"))
        })
    }
}
