//! All that precedes a stage's first batch.

use super::plan::{Extent, Plan, ValidationInterval};
use super::run::{Run, Source};
use crate::base::json::check_depth;
use crate::hooks::task::Hook;
use crate::persist::frozen;
use crate::step::{UpdateSettings, Updater};
use crate::{Interval, Result, Stage, Task, Weights, ensure};

/// Gives every rank the same weights and log folder, and calls `setup`. Returns whether that has a body.
pub(super) fn start<T: Task>(run: &mut Run<T>) -> Result<bool> {
    let whole = Weights::of(run.task).without_floats(|path, _| run.is_sharded(path));
    let Run { runner, task, context, .. } = run;
    if context.world_size() > 1 {
        let weights = Weights::of(*task);
        let mut facts = vec![
            format!("the stage {}", context.stage().name()),
            format!("the precision {}", context.stepper.precision().name()),
        ];
        facts.extend(runner.options.shared_by_ranks().lines());
        facts.extend(weights.iter().map(|(path, tensor)| {
            let role = if tensor.is_require_grad() { "trainable" } else { "fixed" };
            format!("the {role} weight {path} of shape {:?}", tensor.shape().as_slice())
        }));
        facts.extend(weights.discrete().map(|(path, _)| format!("the integer weight {path}")));
        context.run.ranks.check_agree(facts)?;
        context.run.ranks.broadcast_weights(whole, *task, 0)?;
    }
    open_loggers(run)?;
    run.course.is_set_up = true;
    let has_body = run.hook(Hook::Setup)?;
    run.load_requested_checkpoint()?;
    let is_writer = run.context.rank() == 0 && run.context.stage() == Stage::Fit;
    if is_writer && !run.runner.options.save_frozen_weights {
        let weights = Weights::listed(run.task);
        let trained = run.saving.keys.current.task.weights.trained_earlier(&weights);
        let mut fingerprints = frozen::fingerprints(run.task)?;
        // A shard's fingerprint would hold for only one number of ranks.
        fingerprints.retain(|path, _| !run.is_sharded(path) && !trained.contains(path.as_str()));
        run.saving.first_weights = fingerprints;
    }
    Ok(has_body)
}

pub(super) fn open_loggers<T: Task>(run: &mut Run<T>) -> Result<()> {
    let hyperparameters = run.hyperparameters();
    let Run { runner, context, .. } = run;
    let mut log_dir = None;
    if context.rank() == 0 && context.stage() != Stage::Predict {
        let hyperparameters = match runner.options.enable_autolog_hparams {
            true => hyperparameters,
            false => serde_json::json!({}),
        };
        log_dir = runner.loggers.open(hyperparameters)?;
    }
    let info = &mut context.run;
    let log_dir = info.ranks.gather("the log folder", log_dir)?.swap_remove(0);
    info.log_dir = log_dir.unwrap_or_else(|| runner.options.default_root_dir.clone());
    info.checkpoint_dir =
        runner.options.checkpoint_dir.clone().unwrap_or_else(|| info.log_dir.join("checkpoints"));
    Ok(())
}

/// Gives all ranks the buffers of rank 0, which are the ones that are saved.
pub(super) fn share_fixed_weights<T: Task>(run: &mut Run<T>) -> Result<()> {
    let fixed = Weights::of(run.task)
        .without_floats(|path, weight| weight.is_require_grad() || run.is_sharded(path));
    run.context.run.ranks.broadcast_weights(fixed, run.task, 0)
}

pub(super) fn plan<T: Task>(
    run: &mut Run<T>,
    train: Source<T>,
    validation: &[Source<T>],
) -> Result<()> {
    let mut share = run.share(("count", 0), Extent::default(), 0);
    let train = train.count_batches(&share)?;
    share.is_evaluation = true;
    let validation = validation.iter().map(|source| source.count_batches(&share));
    let validation = validation.collect::<Result<Vec<_>>>()?;
    let counts = [&train].into_iter().chain(&validation).enumerate().map(|(index, count)| {
        let count = count.map_or("an unknown number of".to_owned(), |count| count.to_string());
        format!("{count} {} batches", if index == 0 { "training" } else { "validation" })
    });
    run.context.run.ranks.check_agree(counts.collect())?;
    let ranks = run.context.world_size();
    run.plan = Plan::new(&run.runner.options, train, &validation, ranks, run.course.inherited)?;
    Ok(())
}

/// Tells hooks the plan.
pub(super) fn publish_plan<T: Task>(run: &mut Run<T>) {
    let Run { plan, runner, context, .. } = run;
    let is_at_each_end = plan.validation_interval == ValidationInterval::EpochEnd
        && runner.options.check_val_every_n_epoch.unwrap_or(1) == 1;
    context.run.planned_epochs = plan.epochs;
    context.run.planned_steps = plan.steps;
    context.run.validates_once_an_epoch = plan.validation.is_empty() || is_at_each_end;
}

/// Fails before the first step if a checkpoint couldn't keep the hyperparameters.
pub(super) fn check_hyperparameters<T: Task>(run: &Run<T>) -> Result<()> {
    match run.saves() {
        true => check_depth(&run.hyperparameters(), "the task's hyperparameters"),
        false => Ok(()),
    }
}

pub(super) fn set_optimizers_up<T: Task>(run: &mut Run<T>) -> Result<()> {
    let Run { runner, task, context, plan, .. } = run;
    let (members, is_manual) = task.configure_optimizers()?.into_parts();
    let options = &runner.options;
    ensure!(!members.is_empty(), "configure_optimizers gave no optimizer");
    ensure!(
        !is_manual || options.accumulate_grad_batches == 1,
        "accumulate_grad_batches is for automatic optimization; with manual steps, call backward \
         several times before step"
    );
    let settings = UpdateSettings {
        clip: options.gradient_clip_val.map(|limit| (options.gradient_clip_algorithm, limit)),
        shard_optimizer: options.shard_optimizer,
        bf16_gradients: options.bf16_gradients,
        sharding: context.stepper.sharding.clone(),
    };
    ensure!(
        !is_manual || !options.shard_parameters,
        "shard_parameters needs automatic optimization"
    );
    let mut updaters: Vec<Updater> = Vec::new();
    let mut facts = Vec::new();
    for member in members {
        let name = member.name.clone();
        ensure!(
            updaters.iter().all(|other| other.member.name != name),
            "two optimizers are named {name:?}"
        );
        let mut updater = Updater::new(*task, member, &settings, &runner.device, &runner.ranks)?;
        let counts_steps = updater.member.interval == Interval::Step;
        if let Some(schedule) = &mut updater.member.schedule {
            let prepared = schedule.prepare(if counts_steps { plan.steps } else { plan.epochs });
            // Only the task knows how often it will step, so a length of the schedule's own stands.
            if prepared.is_err() && !(is_manual && counts_steps && schedule.prepare(None).is_ok()) {
                return prepared;
            }
            if let Some(metric) = schedule.monitor() {
                context.require_metric(metric, "the schedule");
            }
        }
        facts
            .extend(updater.paths().iter().map(|path| format!("{path} in the optimizer {name:?}")));
        updaters.push(updater);
    }
    context.stepper.set_optimizers(updaters, is_manual);
    context.stepper.rounds.learn_layers(*task);
    context.run.ranks.check_agree(facts)
}
