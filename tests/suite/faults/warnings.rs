//! What a program with no `tracing` subscriber is told.

use burn::module::{Module, Param};
use burn::nn::conv::Conv3dConfig;
use burn::tensor::{Device, Tensor};
use nilas_core::{Context, Cosine, Error, Optimization, Sgd, Task};
use nilas_data::{DataLoader, from_fn};
use nilas_precision::nn;
use nilas_tests::{Outcome, Place, Result, Suite, program, run};

use super::experiment::{attempt, command};
use super::walker::{numbers, scalar, sgd};
use crate::support::{all_weights, quiet, variable};
use crate::toy::watch;

pub fn register(suite: &mut Suite) {
    suite.test(skipped_updates_and_samples_are_told);
    suite.test(a_parameter_without_a_gradient_is_named);
    suite.test(a_schedule_that_leaps_is_told);
    suite.test(a_manual_schedule_ends_at_its_floor_or_says_why_not);
    suite.test(a_tuned_layer_that_fails_alone_says_why);
    suite.test(an_uncompiled_half_precision_run_says_once_that_it_computes_in_f32);
    suite.on_each_device(a_non_finite_loss_with_a_finite_gradient_is_told_once);
    suite.program(train_with_a_non_finite_loss);
    suite.program(train_sparingly);
    suite.program(convolve_wrong_channels);
}

#[track_caller]
fn assert_warns(outcome: Outcome, words: &[&str]) {
    let has_all =
        |line: &str| line.starts_with("warning: ") && words.iter().all(|word| line.contains(word));
    assert!(
        outcome.status == 0 && outcome.stderr.lines().any(has_all),
        "expected {words:?}: {outcome}"
    );
}

/// It steps by hand, at every fourth batch, and never uses `idle`.
#[derive(Module, Debug)]
struct Sparing {
    used: Param<Tensor<1>>,
    idle: Param<Tensor<1>>,
}

impl Task for Sparing {
    type Batch = Tensor<1>;

    fn training_step(
        &mut self,
        _: Tensor<1>,
        context: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        let loss = self.used.val() * 1.0;
        context.backward(self, "only", &loss)?;
        if context.batch_idx() % 4 == 3 {
            context.step(self, "only")?;
        }
        Ok(loss)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        let schedule =
            if variable("OWN_LENGTH", false) { Cosine::new().t_max(20) } else { Cosine::new() };
        Ok(Optimization::manual([("only", sgd(1.0).schedule(schedule))]))
    }
}

/// Prints its last rate.
fn train_sparingly() -> Result<()> {
    let (watcher, rates) = watch("on_train_end", |context, _| context.rates().unwrap().lr);
    let mut trainer = quiet(Place::Cpu, 1).max_epochs(2).callback(watcher).build()?;
    let mut task =
        Sparing { used: scalar(0.0, trainer.device()), idle: scalar(0.0, trainer.device()) };
    if variable("BROKEN", false) {
        let samples =
            from_fn(
                40,
                |index, _| if index == 7 { Err(Error::failed("a torn file")) } else { Ok(0f32) },
            );
        trainer.fit(&mut task, &mut DataLoader::new(samples).skip_failed_samples(5), ())?;
    } else {
        trainer.fit(&mut task, &mut numbers(40), ())?;
    }
    print!("{}", rates.take()[0]);
    Ok(())
}

fn skipped_updates_and_samples_are_told() -> Result<()> {
    let overflowing = "gain=1e9 .precision=16 .max_epochs=1 .enable_checkpointing=false";
    assert_warns(attempt("", overflowing)?, &["all 6 updates", "skipped"]);
    assert_eq!(run(command("", overflowing).env("NILAS_LOG", "off"))?.succeeded().stderr, "");
    assert_warns(
        run(program(train_sparingly).env("BROKEN", "true"))?,
        &["skipping", "a torn file"],
    );
    Ok(())
}

fn a_parameter_without_a_gradient_is_named() -> Result<()> {
    assert_warns(run(&mut program(train_sparingly))?, &["no gradient", "idle"]);
    let outcome = attempt("", "thaw=true norm=true counter=true")?;
    assert!(!outcome.stderr.contains("warning"), "frozen weights and buffers have none: {outcome}");
    Ok(())
}

fn a_schedule_that_leaps_is_told() -> Result<()> {
    attempt("run", "schedule=one_cycle")?.succeeded();
    assert_warns(
        attempt("run", "schedule=one_cycle .max_epochs=9")?,
        &["schedule", "from 2.0e-7 to"],
    );
    Ok(())
}

fn a_manual_schedule_ends_at_its_floor_or_says_why_not() -> Result<()> {
    assert_warns(run(&mut program(train_sparingly))?, &["10 updates in 40 batches", "t_max"]);
    let outcome = run(program(train_sparingly).env("OWN_LENGTH", "true"))?.succeeded();
    assert!(
        outcome.stdout.parse::<f64>()? < 0.01 && !outcome.stderr.contains("schedule"),
        "{outcome}"
    );
    Ok(())
}

fn convolve_wrong_channels() -> Result<()> {
    let device = Device::flex();
    let layer = nn::Conv3d::from(Conv3dConfig::new([3, 4], [1, 3, 3]).init(&device));
    layer.forward(Tensor::ones([1, 5, 1, 8, 8], &device));
    Ok(())
}

fn a_tuned_layer_that_fails_alone_says_why() -> Result<()> {
    let outcome = run(&mut program(convolve_wrong_channels))?;
    assert!(outcome.status == 101 && outcome.stderr.contains("got: 5, expected: 3"), "{outcome}");
    Ok(())
}

fn an_uncompiled_half_precision_run_says_once_that_it_computes_in_f32() -> Result<()> {
    for (precision, count) in [("16-mixed", 1), ("bf16-true", 1), ("32-true", 0), ("64-true", 0)] {
        let spec = format!("ranks=2 .precision='{precision}' .enable_checkpointing=false");
        let outcome = attempt("", &spec)?.succeeded();
        assert_eq!(outcome.stderr.matches("This run computes in f32").count(), count, "{outcome}");
    }
    Ok(())
}

/// Its gradient is 1 whatever the batch is.
#[derive(Module, Debug)]
struct Offset {
    weight: Param<Tensor<1>>,
}

impl Task for Offset {
    type Batch = Tensor<1>;

    fn training_step(
        &mut self,
        batch: Tensor<1>,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        Ok(self.weight.val() + batch)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(Sgd::new(1.0)))
    }
}

/// The loss is `LOSS` from the batch `FIRST` on.
fn train_with_a_non_finite_loss() -> Result<()> {
    let place = if variable("GPU", false) { Place::Gpu } else { Place::Cpu };
    let mut trainer = quiet(place, 1).max_epochs(1).accumulate_grad_batches(2).build()?;
    let mut task = Offset { weight: scalar(0.0, trainer.device()) };
    let mut samples = vec![0f32; 12];
    samples[variable("FIRST", 0)..].fill(variable("LOSS", 0.0));
    trainer.fit(&mut task, &mut DataLoader::new(samples), ())?;
    assert_eq!(all_weights(&task), [-6.0]);
    Ok(())
}

fn a_non_finite_loss_with_a_finite_gradient_is_told_once(place: Place) -> Result<()> {
    for (loss, first, step) in [("NaN", "5", 2), ("inf", "11", 5)] {
        let variables =
            [("LOSS", loss), ("FIRST", first), ("GPU", &(place == Place::Gpu).to_string())];
        let outcome = run(program(train_with_a_non_finite_loss).envs(variables))?;
        assert_eq!(outcome.stderr.matches("the training loss is").count(), 1, "{outcome}");
        assert_warns(outcome, &[&format!("is {loss} in step {step} "), "NonFiniteGuard"]);
    }
    Ok(())
}
