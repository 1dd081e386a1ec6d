//! All that precedes a stage's first batch.

use super::plan::{Plan, Rhythm};
use super::{Run, Runner, Source, recovery};
use crate::hooks::Hook;
use crate::optim::Updater;
use crate::weights::for_training;
use crate::{Optimization, Result, Stage, Task, Weights, ensure};

impl<T: Task> Runner<T> {
    /// Moves `task` to the device. Burn draws a parameter's values at its first use, so any that
    /// are still to be drawn are drawn now, from the run's seed. Each stage begins with this.
    pub fn place(&self, task: &mut T) {
        self.device.seed(self.options.seed.derive("weights", 0).0);
        Weights::of(task);
        *task = for_training(task.clone().fork(&self.device));
    }
}

/// Gives every rank the same weights and log folder, and calls `setup`.
pub(super) fn start<T: Task>(run: &mut Run<T>) -> Result<()> {
    let Run { runner, task, context, .. } = run;
    if context.world_size > 1 {
        let weights = Weights::of(*task);
        let mut facts = vec![
            format!("the stage {:?}", context.stage),
            format!("the precision {}", context.precision.name()),
        ];
        // One setting to a line, whatever its depth.
        let settings = format!("{:#?}", runner.options)
            .replace("\n        ", "")
            .replace(",\n    )", ")")
            .replace(",\n    }", "}");
        let settings = settings.lines().map(|line| line.trim_matches([' ', ',']).to_owned());
        facts.extend(settings.filter(|line| !line.starts_with("default_root_dir")));
        facts.extend(weights.iter().map(|(path, tensor)| {
            let role = if tensor.is_require_grad() { "trainable" } else { "fixed" };
            format!("the {role} weight {path} of shape {:?}", tensor.shape().as_slice())
        }));
        context.ranks.check_agree(facts)?;
        context.ranks.broadcast_weights(weights, *task, 0)?;
    }
    open_loggers(run)
}

/// Gives all ranks the running statistics of rank 0, which are the ones that are saved.
pub(super) fn share_fixed_weights<T: Task>(run: &mut Run<T>) -> Result<()> {
    let fixed = Weights::of(run.task).filter_by(|_, weight| !weight.is_require_grad());
    run.context.ranks.broadcast_weights(fixed, run.task, 0)
}

fn open_loggers<T: Task>(run: &mut Run<T>) -> Result<()> {
    let Run { runner, task, context, .. } = run;
    let mut log_dir = None;
    if context.rank == 0 && context.stage != Stage::Predict {
        let hyperparameters = match runner.options.enable_autolog_hparams {
            true => task.hyperparameters(),
            false => serde_json::json!({}),
        };
        log_dir = runner.loggers.open(hyperparameters)?;
    }
    let log_dir = context.ranks.gather("the log folder", log_dir)?.swap_remove(0);
    context.log_dir = log_dir.unwrap_or_else(|| runner.options.default_root_dir.clone());
    context.checkpoint_dir = runner
        .options
        .checkpoint_dir
        .clone()
        .unwrap_or_else(|| context.log_dir.join("checkpoints"));
    run.is_set_up = true;
    run.hook(Hook::Setup)
}

/// Plans a fit, sets its optimizers up and calls `on_fit_start`. If it resumes, all is then as it was.
pub(super) fn prepare_fit<T: Task>(
    run: &mut Run<T>,
    train: Source<T>,
    validation: &[Source<T>],
) -> Result<()> {
    let options = &run.runner.options;
    let unbounded = (options.max_epochs, options.max_steps, options.max_time) == (None, None, None);
    if unbounded && run.context.rank == 0 {
        tracing::warn!(
            "neither max_epochs nor max_steps is set, so training ends after 1,000 epochs"
        );
    }
    plan(run, train, validation)?;
    let resumption = recovery::open(run, train, validation)?;
    start(run)?;
    let (plan, options) = (&run.plan, &run.runner.options);
    run.context.epochs = plan.epochs;
    run.context.steps = plan.steps;
    run.context.validates_once_an_epoch = plan.validation.is_empty()
        || (plan.rhythm == Rhythm::EpochEnd && options.check_val_every_n_epoch.unwrap_or(1) == 1);
    let optimization = run.task.configure_optimizers()?;
    set_optimizers_up(run, optimization)?;
    run.hook(Hook::FitStart)?;
    recovery::begin(run, resumption)
}

pub(super) fn plan<T: Task>(
    run: &mut Run<T>,
    train: Source<T>,
    validation: &[Source<T>],
) -> Result<()> {
    let train = run.batch_count(train);
    let validation: Vec<_> = validation.iter().map(|source| run.batch_count(*source)).collect();
    let counts = [&train].into_iter().chain(&validation).enumerate().map(|(index, count)| {
        let count = count.map_or("an unknown number of".to_owned(), |count| count.to_string());
        format!("{count} {} batches", if index == 0 { "training" } else { "validation" })
    });
    run.context.ranks.check_agree(counts.collect())?;
    run.plan =
        Plan::new(&run.runner.options, train, &validation, run.context.world_size, run.inherited)?;
    Ok(())
}

fn set_optimizers_up<T: Task>(run: &mut Run<T>, optimization: Optimization) -> Result<()> {
    let (Run { runner, task, context, plan, .. }, (members, manual)) =
        (run, optimization.into_parts());
    let options = &runner.options;
    ensure!(!members.is_empty(), "configure_optimizers gave no optimizer");
    ensure!(
        !manual || options.accumulate_grad_batches == 1,
        "accumulate_grad_batches is for automatic optimization; with manual steps, call backward \
         several times before step"
    );
    for member in members {
        let planned = [plan.steps, plan.epochs];
        let mut updater =
            Updater::new(*task, member, planned, options, &runner.device, &runner.ranks)?;
        let name = updater.name().to_owned();
        ensure!(
            context.updaters.iter().all(|other| other.name() != name),
            "two optimizers are named {name:?}"
        );
        if let Some(metric) = updater.schedule().as_ref().and_then(|schedule| schedule.monitor()) {
            context.require_metric(metric, "the schedule");
        }
        context.updaters.push(updater);
    }
    context.manual = manual;
    context.rounds.learn_layers(*task);
    let trained = context.updaters.iter().flat_map(|updater| {
        updater.paths().iter().map(|path| format!("{path} in the optimizer {:?}", updater.name()))
    });
    let facts = trained.collect();
    context.ranks.check_agree(facts)
}
