//! When a step is replayed. The decisions are tested on the CPU, with a stand-in for the recordings,
//! and whole runs on a GPU.

use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::DType;
use ndarray::Array1;
use nilas_core::{Compile, compile};
use nilas_data::from_fn;
use nilas_kernels::compile::{Access, Given, Learning, Recorded, Recordings, fingerprint};
use nilas_tests::{Need, Place, Suite, assert_fails};
use nilas_trainer::prelude::*;

use super::models::{Model, Residual};
use crate::support::{all_weights, assert_close, quiet};

type Outcome<T = ()> = nilas_tests::Result<T>;

pub fn register(suite: &mut Suite) {
    suite.test(a_steady_step_is_replayed_and_checked_now_and_then);
    suite.test(a_step_whose_early_traces_differ_is_never_replayed);
    suite.test(a_change_that_nothing_explains_is_an_error_at_the_next_check);
    suite.test(a_change_by_a_hook_is_never_replayed_stale);
    suite.test(hooks_that_change_nothing_leave_the_step_replayed);
    suite.test(inputs_that_were_one_tensor_are_traced_again_when_they_part);
    suite.on_each_device(training_changes_no_fingerprint_but_a_field_does);
    suite.test(only_users_callbacks_are_taken_to_change_the_task);
    suite.test_with(&[Need::Gpu], replays_follow_what_hooks_change);
    suite.test_with(&[Need::Gpu], a_step_that_counts_or_flips_a_coin_is_not_replayed);
    suite.test_with(&[Need::Gpu], a_teacher_that_began_as_the_students_clone_stays_behind);
    suite.test_with(&[Need::Gpu], a_replayed_step_that_changes_is_an_error_by_the_end_of_the_run);
}

/// A recording in which a number stands for the operations.
struct Operations {
    number: u64,
    reads_held_tensor: bool,
}

impl Recorded for Operations {
    fn difference(&self, later: &Self) -> Option<&'static str> {
        (self.number != later.number).then_some("its operations differ")
    }

    fn reads_held_tensor(&self) -> bool {
        self.reads_held_tensor
    }
}

#[derive(Default)]
struct Loop {
    recordings: Recordings<Operations>,
    reads_held_tensor: bool,
    replays: usize,
    /// The replays that ran other operations than the code would have.
    stale: usize,
    obstacles: Vec<String>,
}

impl Loop {
    /// A step with the tensors of these `ids`, whose code would give the operations of this `number`.
    fn step(&mut self, ids: &[u64], number: u64) -> nilas_kernels::Result<()> {
        let given = |&id| Given { id, shape: [4].into(), dtype: DType::F32 };
        let inputs: Vec<_> = ids.iter().map(given).collect();
        if let Some(recorded) = self.recordings.next_replay(&inputs) {
            self.replays += 1;
            self.stale += usize::from(recorded.number != number);
        } else if self.recordings.wants_trace(&inputs) {
            let trace = Operations { number, reads_held_tensor: self.reads_held_tensor };
            if let Learning::Obstacle(reason) = self.recordings.learn(&inputs, Ok(trace))? {
                self.obstacles.push(reason);
            }
        }
        Ok(())
    }
}

fn a_steady_step_is_replayed_and_checked_now_and_then() -> Outcome {
    let mut run = Loop::default();
    for step in 0..9 + 3 * 101 {
        // The first trace may fill a cache.
        run.step(&[step], u64::from(step == 0))?;
    }
    assert_eq!((run.replays, run.stale), (300, 0));
    Ok(())
}

fn a_step_whose_early_traces_differ_is_never_replayed() -> Outcome {
    let mut coin = Seed(0).rng();
    let flips: Vec<_> = (0..300).map(|_| coin.below(2) as u64).collect();
    let regularized = |period: u64| (0..300).map(|step| u64::from(step % period == 0)).collect();
    for numbers in (2..=8).map(regularized).chain([flips]) {
        let mut run = Loop::default();
        for (step, number) in (0..).zip::<Vec<u64>>(numbers) {
            run.step(&[step], number)?;
        }
        assert_eq!((run.replays, run.obstacles.len()), (0, 1));
        assert!(run.recordings.has_given_up());
    }
    Ok(())
}

fn a_change_that_nothing_explains_is_an_error_at_the_next_check() -> Outcome {
    for has_idle_hook in [false, true] {
        let mut run = Loop::default();
        for step in 0..30 {
            if has_idle_hook {
                run.recordings.note_access(Access::EachStep, 7);
            }
            run.step(&[step], u64::from(step >= 20))?;
        }
        assert_eq!(run.stale, 10);
        run.recordings.check_soon();
        assert_fails(run.step(&[30], 1), &["the step has changed", "its operations differ"]);
    }
    Ok(())
}

fn a_change_by_a_hook_is_never_replayed_stale() -> Outcome {
    // A hook of each step changes a field or replaces a tensor. A rarer one may change anything.
    for (access, changes_field, reads_held_tensor) in [
        (Access::EachStep, true, false),
        (Access::EachStep, false, true),
        (Access::Occasional, false, false),
    ] {
        let mut run = Loop { reads_held_tensor, ..Loop::default() };
        for step in 0..150 {
            let weight = step / 50;
            if access == Access::EachStep || step % 25 == 0 {
                run.recordings.note_access(access, if changes_field { weight } else { 0 });
            }
            run.step(&[step], weight)?;
        }
        assert_eq!((run.stale, run.obstacles.len()), (0, 0));
        assert!(reads_held_tensor || run.replays > 100, "{} replays", run.replays);
    }
    Ok(())
}

fn hooks_that_change_nothing_leave_the_step_replayed() -> Outcome {
    let mut run = Loop::default();
    for step in 0..100 {
        let access = if step == 50 { Access::Occasional } else { Access::EachStep };
        run.recordings.note_access(access, 7);
        run.step(&[step], 0)?;
    }
    assert_eq!(run.replays, 100 - 9 - 1);
    Ok(())
}

fn inputs_that_were_one_tensor_are_traced_again_when_they_part() -> Outcome {
    // The teacher follows the student for 20 steps, and is an input too.
    let mut run = Loop::default();
    for step in 0..50 {
        run.step(&[step, step.min(19)], u64::from(step >= 20))?;
    }
    assert_eq!((run.replays, run.stale), (50 - 2 * 9, 0));

    // The teacher is no input, and is the student's clone until the first update, after 20 batches.
    let mut run = Loop::default();
    for batch in 0..60 {
        run.step(&[batch / 20, 100 + batch], u64::from(batch >= 20))?;
    }
    assert_eq!(run.stale, 0);
    assert!(run.replays > 35 && run.obstacles.is_empty(), "{} replays", run.replays);
    Ok(())
}

/// Otherwise no step of such a model would be replayed.
fn training_changes_no_fingerprint_but_a_field_does(place: Place) -> Outcome {
    #[derive(Module, Debug)]
    struct Watched {
        network: Residual,
        weight: f64,
    }
    impl Task for Watched {
        type Batch = Tensor<2>;

        fn training_step(&mut self, _: Tensor<2>, context: &mut Context) -> Result<Tensor<1>> {
            Ok(self.network.loss(context.device()) * self.weight)
        }

        fn configure_optimizers(&self) -> Result<Optimization> {
            Ok(Optimization::new(AdamW::new(1e-3)))
        }

        fn on_step_end(&mut self, context: &mut Context) -> Result<()> {
            self.weight = if context.progress().global_step < 3 { 1.0 } else { 2.0 };
            // As the trainer does, this has BatchNorm take in its latest statistics.
            self.valid();
            SEEN.with_borrow_mut(|seen| seen.push(fingerprint(self)));
            Ok(())
        }
    }
    thread_local!(static SEEN: std::cell::RefCell<Vec<u64>> = const { std::cell::RefCell::new(Vec::new()) });

    let mut trainer = quiet(place, 1).precision(PrecisionMode::Bf16Mixed).max_steps(3).build()?;
    let mut task = Watched { network: Residual::new(trainer.device()), weight: 1.0 };
    trainer.fit(&mut task, &mut points(3), ())?;
    let seen = SEEN.take();
    assert!(seen[0] == seen[1] && seen[1] != seen[2], "{seen:?}");
    Ok(())
}

fn only_users_callbacks_are_taken_to_change_the_task() -> Outcome {
    assert!(Callback::<Student>::changes_task(&Hook(|_, _| ())));
    assert!(!Callback::<Student>::changes_task(&nilas_core::LearningRateMonitor::new()));
    Ok(())
}

/// It counts calls of `training_step` where the trainer can't see that.
static CALLS: AtomicU64 = AtomicU64::new(0);

/// Gives the weight of a regularizer, or 0 to leave it out.
type Regularizer = fn(&mut Student) -> f64;

#[derive(Module, Debug)]
struct Student {
    layer: Linear,
    weight: f64,
    calls: usize,
    #[module(skip)]
    teacher: Option<Linear>,
    #[module(skip)]
    offset: Option<Tensor<1>>,
    #[module(skip)]
    regularizer: Regularizer,
}

impl Task for Student {
    type Batch = Tensor<2>;

    fn training_step(&mut self, x: Tensor<2>, _: &mut Context) -> Result<Tensor<1>> {
        let y = self.layer.forward(x.clone());
        let target = match &self.offset {
            Some(offset) => x.clone() + offset.clone().unsqueeze(),
            None => x.clone(),
        };
        let mut loss = (y.clone() - target).square().mean() + y.clone().mean() * self.weight;
        if let Some(teacher) = &self.teacher {
            loss = loss + (y.clone() - teacher.forward(x).detach()).square().mean() * 4.0;
        }
        let weight = (self.regularizer)(self);
        Ok(if weight == 0.0 { loss } else { loss + y.square().mean() * weight })
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(2e-2)))
    }
}

/// Runs at the start of each batch.
#[derive(Clone, Copy)]
struct Hook(fn(&mut Student, &mut Context));

impl Callback<Student> for Hook {
    fn on_train_batch_start(&mut self, context: &mut Context, task: &mut Student) -> Result<()> {
        self.0(task, context);
        Ok(())
    }
}

fn points(batches: usize) -> DataLoader<impl Dataset<Sample = Array1<f32>>> {
    let sample = |_, rng: &mut Rng| Ok(Array1::from_shape_simple_fn(8, || rng.normal()));
    DataLoader::new(from_fn(16 * batches, sample)).batch_size(16)
}

struct Experiment {
    hook: Option<Hook>,
    regularizer: Regularizer,
    has_teacher: bool,
    accumulation: usize,
}

impl Experiment {
    const PLAIN: Self =
        Self { hook: None, regularizer: |_| 0.0, has_teacher: false, accumulation: 1 };

    /// The weights after 80 batches, and how many of those were replayed.
    fn fit(&self, mode: Compile) -> Result<(Vec<f32>, u64)> {
        let mut builder = quiet(Place::Gpu, 1).compile(mode).tf32(false).max_epochs(1);
        builder = builder.precision(PrecisionMode::F32).accumulate_grad_batches(self.accumulation);
        if let Some(hook) = self.hook {
            builder = builder.callback(hook);
        }
        let mut trainer = builder.build()?;
        let cpu = Device::flex().autodiff();
        cpu.seed(0);
        let layer = LinearConfig::new(8, 8).init(&cpu);
        all_weights(&layer);
        let layer = layer.fork(trainer.device());
        let teacher = self.has_teacher.then(|| layer.clone());
        let regularizer = self.regularizer;
        let mut task = Student { layer, weight: 0.5, calls: 0, teacher, offset: None, regularizer };
        CALLS.store(0, Ordering::Relaxed);
        compile::start_report(trainer.device(), false);
        trainer.fit(&mut task, &mut points(80), ())?;
        Ok((all_weights(&task), compile::report(trainer.device()).replays))
    }

    /// Asserts that replay trains as `auto` does, and returns how many batches were replayed.
    fn replays(&self, what: &str) -> Outcome<u64> {
        let (found, replays) = self.fit(Compile::Replay)?;
        assert_close(what, &found, &self.fit(Compile::Auto)?.0, 1e-3);
        Ok(replays)
    }
}

fn replays_follow_what_hooks_change() -> Outcome {
    let with = |hook| Experiment { hook: Some(Hook(hook)), ..Experiment::PLAIN };
    let replays = with(|_, _| ()).replays("an idle hook")?;
    assert!(replays > 60, "{replays} replays");

    let weighted =
        with(|task, context| task.weight = if context.batch_idx() < 40 { 0.5 } else { -3.0 });
    let replays = weighted.replays("a new loss weight")?;
    assert!(replays > 45, "{replays} replays");

    let shifted = with(|task, context| {
        if context.batch_idx() % 40 == 0 {
            task.offset =
                Some(Tensor::full([8], context.batch_idx() as f32 / 20.0, context.device()));
        }
    });
    shifted.replays("a new tensor")?;
    Ok(())
}

fn a_step_that_counts_or_flips_a_coin_is_not_replayed() -> Outcome {
    fn count() -> u64 {
        CALLS.fetch_add(1, Ordering::Relaxed) + 1
    }
    let regularizers: [(&str, Regularizer); 3] = [
        ("a count in a field", |task| {
            task.calls += 1;
            if task.calls.is_multiple_of(16) { 20.0 } else { 0.0 }
        }),
        ("a global count", |_| if count().is_multiple_of(5) { 5.0 } else { 0.0 }),
        ("a coin", |_| f64::from(count().count_ones() % 2)),
    ];
    for (what, regularizer) in regularizers {
        assert_eq!(Experiment { regularizer, ..Experiment::PLAIN }.replays(what)?, 0, "{what}");
    }
    Ok(())
}

fn a_teacher_that_began_as_the_students_clone_stays_behind() -> Outcome {
    // The first update comes after the replays have begun.
    let taught = Experiment { has_teacher: true, accumulation: 16, ..Experiment::PLAIN };
    let replays = taught.replays("a teacher")?;
    assert!(replays > 40, "{replays} replays");
    Ok(())
}

fn a_replayed_step_that_changes_is_an_error_by_the_end_of_the_run() -> Outcome {
    // The code runs ten times before the first replay, and next for the last two batches.
    fn is_late() -> bool {
        CALLS.fetch_add(1, Ordering::Relaxed) >= 11
    }
    let regularizers: [(Regularizer, &str); 2] = [
        (|_| if is_late() { 3.0 } else { 2.0 }, "a number in it differs"),
        (|_| if is_late() { 3.0 } else { 0.0 }, "its operations differ"),
    ];
    for (regularizer, cause) in regularizers {
        let outcome = Experiment { regularizer, ..Experiment::PLAIN }.fit(Compile::Replay);
        assert_fails(outcome, &["the step has changed", cause, "\"auto\""]);
    }
    Ok(())
}
