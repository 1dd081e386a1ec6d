//! From a run to a checkpoint, and back.

use std::collections::BTreeMap;
use std::time::Duration;

use nilas_kernels::AnyTensor;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::identity::Identity;
use crate::checkpoint::Snapshot;
use crate::fit::Run;
use crate::fit::plan::Sizes;
use crate::fit::run::Phase;
use crate::metrics::LedgerState;
use crate::optim::{OptimizerState, Updater};
use crate::weights::Switches;
use crate::{Checkpoint, Context, Error, Result, Stateful, Task, Weights, ensure};

const LOOP: &str = "loop";

/// The loop's own state.
#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    pub run_id: String,
    pub identity: Identity,
    pub sizes: Sizes,
    pub log_marks: Vec<Value>,
    pub switches: Switches,
    precision: String,
    phase: Phase,
    stop_reason: Option<String>,
    elapsed: Duration,
    validated: (Option<u64>, Duration),
    /// Each rank's.
    ledgers: Vec<LedgerState>,
}

impl Saved {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let state =
            checkpoint.state(LOOP).ok_or_else(|| Error::invalid("it holds only weights"))?;
        let saved = Self::deserialize(state).map_err(Error::invalid)?;
        let times = [saved.elapsed, saved.validated.1].map(|time| time.as_secs());
        ensure!(
            saved.sizes.are_sound() && times.iter().all(|&time| time < 1 << 40),
            "its sizes are impossible"
        );
        Ok(saved)
    }
}

/// The callbacks and the task, each under a name that its namesakes don't share.
fn stateful_parts<'a, T: Task>(run: &'a mut Run<T>) -> Vec<(String, &'a mut dyn Stateful)> {
    let callbacks = run.runner.callbacks.iter_mut().filter_map(|callback| callback.stateful());
    let mut counts = BTreeMap::new();
    let number = |(name, part)| {
        let count = *counts.entry(name).and_modify(|count| *count += 1).or_insert(0);
        (format!("{name}.{count}"), part)
    };
    callbacks.chain(run.task.stateful().map(|task| ("task", task))).map(number).collect()
}

/// The states of the callbacks that name checkpoints, once they have taken back any `earlier` ones.
pub(super) fn file_states<T: Task>(
    run: &mut Run<T>,
    mut earlier: BTreeMap<String, Value>,
) -> Result<BTreeMap<String, Value>> {
    let namers =
        stateful_parts(run).into_iter().filter(|(name, _)| name.starts_with("ModelCheckpoint."));
    let state = |(name, part): (String, &mut dyn Stateful)| {
        earlier.remove(&name).into_iter().try_for_each(|state| part.restore(state))?;
        Ok((name, part.state()?))
    };
    namers.map(state).collect()
}

/// What a checkpoint takes from all ranks.
pub(super) struct Pooled {
    ledgers: Vec<LedgerState>,
    optimizers: Vec<OptimizerState>,
}

impl Pooled {
    /// Every rank calls it, and rank 0's result counts.
    pub fn of_all<T: Task>(run: &mut Run<T>, with_optimizers: bool) -> Result<Self> {
        let Context { ledger, ranks, updaters, rank, .. } = &mut run.context;
        let needed =
            |updater: &&mut Updater| with_optimizers && (*rank == 0 || updater.is_sharded());
        let optimizers =
            updaters.iter_mut().filter(needed).map(Updater::state).collect::<Result<_>>()?;
        Ok(Self { ledgers: ranks.gather("metrics for a checkpoint", ledger.state()?)?, optimizers })
    }

    /// What one rank knows. `None` if it has only a shard of the optimizer's state.
    pub fn of_one<T: Task>(run: &mut Run<T>) -> Result<Option<Self>> {
        let Context { ledger, updaters, .. } = &mut run.context;
        if updaters.iter().any(Updater::is_sharded) {
            return Ok(None);
        }
        let optimizers = updaters.iter_mut().map(Updater::state).collect::<Result<_>>()?;
        Ok(Some(Self { ledgers: vec![ledger.state()?], optimizers }))
    }
}

/// Starts the copy of the run's tensors to the host. Without `pooled`, those are the weights alone.
pub(super) fn capture<T: Task>(run: &mut Run<T>, pooled: Option<Pooled>) -> Result<Snapshot> {
    let (mut states, mut tensors) = (BTreeMap::new(), Vec::new());
    let mut add = |name: String, (state, own): (Value, Vec<(String, AnyTensor)>)| {
        tensors.extend(own.into_iter().map(|(key, tensor)| (format!("{name}.{key}"), tensor)));
        states.insert(name, state);
    };
    if let Some(Pooled { ledgers, optimizers }) = pooled {
        let saved = Saved {
            run_id: run
                .recovery
                .store
                .as_ref()
                .map(|store| store.record.id.clone())
                .unwrap_or_default(),
            identity: run.recovery.identity.clone(),
            sizes: run.plan.sizes,
            log_marks: run.runner.loggers.marks()?,
            switches: Switches::of(run.task),
            precision: run.context.precision.name().to_owned(),
            phase: run.phase,
            stop_reason: run.stop_reason.clone(),
            elapsed: run.context.elapsed,
            validated: run.validated,
            ledgers,
        };
        add(LOOP.into(), (serde_json::to_value(saved)?, Vec::new()));
        add("precision".into(), (run.context.precision.state()?, Vec::new()));
        for (index, state) in optimizers.into_iter().enumerate() {
            add(format!("optimizer.{index}"), state);
        }
        for (name, part) in stateful_parts(run) {
            add(name, (part.state()?, part.tensors()?));
        }
    }
    Snapshot::start(
        run.context.progress,
        run.task.hyperparameters(),
        states,
        &Weights::of(run.task),
        tensors,
    )
}

/// Takes back all but the weights, once the optimizers are set up and `on_fit_start` has run.
pub(super) fn restore<T: Task>(
    run: &mut Run<T>,
    checkpoint: &Checkpoint,
    saved: Saved,
) -> Result<()> {
    // A scale means nothing to another precision.
    if let Some(state) =
        checkpoint.state("precision").filter(|_| saved.precision == run.context.precision.name())
    {
        run.context.precision.restore(state.clone())?;
    }
    for (index, updater) in run.context.updaters.iter_mut().enumerate() {
        let name = format!("optimizer.{index}");
        let state =
            checkpoint.state(&name).ok_or_else(|| Error::invalid("it has fewer optimizers"))?;
        updater.restore(run.task, state, checkpoint.under(&format!("{name}.")))?;
    }
    // A callback that has been added since starts afresh.
    for (name, part) in stateful_parts(run) {
        let Some(state) = checkpoint.state(&name) else { continue };
        let restored = part.restore(state.clone());
        restored
            .and_then(|()| part.restore_tensors(checkpoint.under(&format!("{name}."))))
            .map_err(|error| error.context(name))?;
    }
    let context = &mut run.context;
    context.ledger.restore(saved.ledgers, context.rank, context.world_size)?;
    (context.progress, context.elapsed) = (*checkpoint.progress(), saved.elapsed);
    (run.announced, run.earlier_time) = (context.progress.applied_updates, saved.elapsed);
    (run.phase, run.stop_reason, run.validated) = (saved.phase, saved.stop_reason, saved.validated);
    Ok(())
}
