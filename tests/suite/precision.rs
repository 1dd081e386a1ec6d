//! Overflow, and the schedule under it.

use nilas_core::{OneCycle, Schedule, files};
use nilas_precision::{LossScaler, PrecisionMode};
use nilas_tests::{Place, Result, Suite, assert_fails};
use nilas_trainer::TrainerBuilder;

use crate::support::{all_weights, quiet};
use crate::toy::{RATE, Toy, loader, script, watch};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(an_overflow_on_one_rank_skips_the_update_on_all);
    suite.test(one_cycle_ticks_once_for_each_applied_update);
    suite.test(a_wrong_schedule_length_is_flagged_before_step_0);
}

/// In 16-mixed, with gradients that overflow on the last rank at these steps.
pub fn overflowing(place: Place, ranks: usize, steps: &'static [u64]) -> TrainerBuilder<Toy> {
    let saboteur = script(move |hook, context, task: &mut Toy| {
        if hook == "on_train_batch_start" {
            let hit =
                context.rank() == ranks - 1 && steps.contains(&context.progress().global_step);
            task.gain = if hit { 1e12 } else { 1.0 };
        }
    });
    let scaler = LossScaler::new().init_scale(256.0);
    quiet(place, ranks).precision(PrecisionMode::F16Mixed).loss_scaler(scaler).callback(saboteur)
}

fn an_overflow_on_one_rank_skips_the_update_on_all(place: Place) -> Result<()> {
    let (watcher, steps) = watch("on_step_end", |context, task| {
        context.request_checkpoint(format!("{}.ckpt", context.progress().global_step));
        (all_weights(task), context.rates(), context.loss_scale())
    });
    let mut trainer = overflowing(place, 2, &[2]).max_steps(5).callback(watcher).build()?;
    let mut task = Toy { schedule: Some(OneCycle::new(RATE)), ..Toy::new(trainer.device()) };
    let progress = trainer.fit(&mut task, &mut loader(40, 4), None)?.progress;
    assert_eq!(
        (progress.global_step, progress.applied_updates, progress.skipped_updates),
        (5, 4, 1)
    );

    let steps = steps.borrow();
    let moved: Vec<_> = steps.windows(2).map(|pair| pair[0].0 != pair[1].0).collect();
    assert_eq!(moved, [true, false, true, true]);
    assert_eq!(steps[3].1, steps[2].1, "the schedule waits");
    assert_eq!(
        steps.iter().map(|step| step.2).collect::<Vec<_>>(),
        [256.0, 256.0, 256.0, 128.0, 128.0]
    );
    let state =
        |step: u64| files::read_tensors(format!("{step}.ckpt").as_ref()).map(|file| file.tensors);
    assert!(state(2)?.keys().any(|name| name.contains("exp_avg_sq")));
    assert!(state(3)? == state(2)? && state(4)? != state(3)?, "the moments are untouched");
    Ok(())
}

fn one_cycle_ticks_once_for_each_applied_update() -> Result<()> {
    let cases: [(usize, usize, Option<u64>, &[u64], u64); 4] = [
        (1, 99, None, &[], 18),
        (2, 99, None, &[], 9),
        (2, 3, Some(5), &[], 5),
        (1, 4, None, &[1, 6], 12),
    ];
    for (accumulation, limit, max_steps, overflows, updates) in cases {
        let (watcher, rates) = watch("on_step_end", |context, _| context.rates().unwrap());
        let mut trainer = overflowing(Place::Cpu, 2, overflows)
            .max_epochs(3)
            .max_steps(max_steps)
            .accumulate_grad_batches(accumulation)
            .limit_train_batches(limit)
            .callback(watcher)
            .build()?;
        let mut task = Toy { schedule: Some(OneCycle::new(RATE)), ..Toy::new(trainer.device()) };
        trainer.fit(&mut task, &mut loader(43, 4), None)?;

        let (mut expected, mut rates) = (OneCycle::new(RATE), rates.take());
        expected.prepare(Some(updates))?;
        assert_eq!(rates.len() as u64, updates);
        rates.dedup();
        let ticks = updates - overflows.len() as u64;
        assert_eq!(rates, (0..ticks).map(|tick| expected.rates(tick)).collect::<Vec<_>>());
        let ends_at_the_final_rate = (rates[rates.len() - 1].lr / (RATE / 25e4) - 1.0).abs() < 1e-9;
        assert_eq!(ends_at_the_final_rate, overflows.is_empty());
    }
    Ok(())
}

fn a_wrong_schedule_length_is_flagged_before_step_0() -> Result<()> {
    let (watcher, steps) = watch("on_train_batch_start", |_, _| ());
    let mut trainer =
        quiet(Place::Cpu, 1).max_epochs(3).accumulate_grad_batches(2).callback(watcher).build()?;
    let mut task =
        Toy { schedule: Some(OneCycle::new(RATE).total_steps(33)), ..Toy::new(trainer.device()) };
    assert_fails(
        trainer.fit(&mut task, &mut loader(43, 4), None),
        &["total_steps is 33", "18 updates"],
    );
    assert!(steps.borrow().is_empty());
    Ok(())
}
