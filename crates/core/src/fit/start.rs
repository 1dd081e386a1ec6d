//! All that precedes the first hook.

use super::options::Plan;
use super::{Run, Runner};
use crate::collective::gather;
use crate::optim::Updater;
use crate::{Collective, Context, Error, Result, Task, Weights};

pub(super) fn start<'a, T: Task>(
    runner: &'a mut Runner<T>,
    task: &'a mut T,
    train_batches: Option<usize>,
    validation_batches: Option<usize>,
) -> Result<Run<'a, T>> {
    let (options, device) = (&runner.options, &runner.device);
    let (rank, ranks) = (runner.collective.rank(), runner.collective.world_size());
    let plan = Plan::new(options, train_batches, validation_batches, ranks)?;
    if options.max_epochs.is_none() && options.max_steps.is_none() && rank == 0 {
        tracing::warn!(
            "neither max_epochs nor max_steps is set, so training ends after 1,000 epochs"
        );
    }

    // Burn initializes a parameter at its first use. Listing them now fixes the order.
    device.seed(options.seed.derive("weights", 0).0);
    Weights::of(task);
    *task = task.clone().fork(device).train();
    let weights = Weights::of(task);
    if ranks > 1 {
        let mut facts = vec![
            format!("{:?}", options.seed),
            format!("the precision {}", runner.precision.name()),
            format!("accumulate_grad_batches {}", options.accumulate_grad_batches),
            format!("gradient_clip_val {:?}", options.gradient_clip_val),
            format!("log_every_n_steps {}", options.log_every_n_steps),
            format!("num_sanity_val_steps {}", options.num_sanity_val_steps),
            format!("{train_batches:?} training batches"),
            format!("{validation_batches:?} validation batches"),
            format!("{plan:?}"),
        ];
        let role = |trainable| if trainable { "trainable" } else { "fixed" };
        facts.extend(weights.iter().map(|(path, tensor)| {
            format!(
                "the {} weight {path} of shape {:?}",
                role(tensor.is_require_grad()),
                tensor.shape().as_slice()
            )
        }));
        check_ranks_agree(runner.collective.as_mut(), facts)?;
        let layout = weights.layout();
        let flat = layout.accumulate(
            None,
            weights.tensors().into_iter().map(Some).collect(),
            1.0,
            device,
        )?;
        weights.replace(task, layout.split(runner.collective.broadcast(flat, 0)?)?);
    }
    let updater = Updater::new(
        task,
        task.configure_optimizers()?,
        plan.steps,
        options.gradient_clip_val,
        device,
    )?;

    let mut log_dir = None;
    if rank == 0 {
        for logger in &mut runner.loggers {
            log_dir = log_dir.or(logger.open(&task.hyperparameters())?);
        }
    }
    let log_dir = gather(runner.collective.as_mut(), "the log folder", log_dir)?.swap_remove(0);
    let mut context = Context::new(rank, ranks, device.clone(), options.seed);
    context.log_dir = log_dir.unwrap_or_else(|| options.default_root_dir.clone());
    context.epochs = plan.epochs;
    context.loss_scale = runner.precision.loss_scale();
    Ok(Run { runner, task, context, plan, updater, losses: Default::default(), stop_reason: None })
}

/// Ranks that differ in any of these would make different collective calls.
fn check_ranks_agree(collective: &mut dyn Collective, facts: Vec<String>) -> Result<()> {
    let all = gather(collective, "the run's settings", facts)?;
    for (rank, facts) in all.iter().enumerate() {
        let longest = facts.len().max(all[0].len());
        if let Some(index) = (0..longest).find(|&index| facts.get(index) != all[0].get(index)) {
            let [first, other] = [&all[0], facts]
                .map(|facts| facts.get(index).map_or("no more weights", String::as_str));
            return Err(Error::invalid(format!(
                "the ranks differ: rank 0 has {first}, and rank {rank} has {other}"
            )));
        }
    }
    Ok(())
}
