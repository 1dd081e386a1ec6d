//! A mistake in a user's step is an error that names the operation and the user's line.
//!
//! This is a crate of its own because it is built as the README says: optimized, and with debug info
//! that Burn and Nilas don't have.

mod model;

use model::{Mistake, Model};
use nilas_tests::{Place, Result, Suite, program, run};
use nilas_trainer::data::from_fn;
use nilas_trainer::prelude::*;

fn main() -> std::process::ExitCode {
    let mut suite = Suite::default();
    suite.on_each_device(a_mistake_names_its_operation_and_line_in_every_kind_of_step);
    suite.on_each_device(a_missing_backward_pass_names_its_operation);
    suite.on_each_device(a_common_mistake_comes_with_its_remedy);
    suite.test(an_index_out_of_range_names_its_line_on_a_cpu);
    suite.test(an_error_names_the_callers_of_its_line_within_the_step);
    suite.test(a_panic_in_the_users_own_code_names_no_operation);
    suite.test(a_program_prints_the_line_and_fails);
    suite.test(the_readme_has_the_profile_of_this_crate);
    suite.program(train_with_a_wrong_width);
    suite.main()
}

fn outcome(mistake: Mistake, stage: Stage, place: Place) -> nilas_trainer::core::Result<()> {
    let accelerator = if place == Place::Gpu { Accelerator::Cuda } else { Accelerator::Cpu };
    let builder = Trainer::builder().accelerator(accelerator).devices(1).max_steps(2);
    let mut trainer = builder.enable_progress_bar(false).enable_model_summary(false).build()?;
    let mut model = Model::new(mistake, trainer.device());
    let mut loader = DataLoader::new(from_fn(4, |_, _| Ok([0.5f32; 4]))).batch_size(2);
    match stage {
        Stage::Fit => trainer.fit(&mut model, &mut loader, ()).map(drop),
        Stage::Validate => trainer.validate(&mut model, &mut loader).map(drop),
        _ => trainer.predict(&mut model, &mut loader).map(drop),
    }
}

fn message(mistake: Mistake, stage: Stage, place: Place) -> String {
    let message = outcome(mistake, stage, place).expect_err("a mistake fails").to_string();
    println!("{mistake:?}: {message}");
    message
}

/// The line of `model.rs` whose comment lists the mistake. If `is_caller`, the comment starts with
/// "Calls".
fn line_of(mistake: Mistake, is_caller: bool) -> String {
    let is_marked = |line: &str| {
        let Some((_, comment)) = line.split_once(" // ") else { return false };
        comment.starts_with("Calls") == is_caller
            && comment.split(' ').any(|word| word == format!("{mistake:?}"))
    };
    let index = include_str!("model.rs").lines().position(is_marked).expect("a marked line");
    format!("tests/mistakes/model.rs:{}", index + 1)
}

/// The lines that a message names, without their folders up to the workspace's.
fn lines_in(message: &str) -> Vec<&str> {
    let lines =
        message.rsplit_once("(at ").and_then(|(_, rest)| rest.split(')').next()).unwrap_or("");
    let lines = lines.split(", called from ");
    lines.map(|line| &line[line.find("tests/mistakes/").unwrap_or(0)..]).collect()
}

fn assert_explained(mistake: Mistake, operation: &str, stage: Stage, place: Place) {
    let message = message(mistake, stage, place);
    assert!(message.contains(&format!(": {operation}")), "expected {operation}: {message}");
    assert_eq!(lines_in(&message)[0], line_of(mistake, false), "{message}");
}

fn a_mistake_names_its_operation_and_line_in_every_kind_of_step(place: Place) -> Result<()> {
    let mut mistakes = vec![
        (Mistake::Product, "Tensor::matmul"),
        (Mistake::SecondProduct, "Tensor::matmul"),
        (Mistake::Sum, "Tensor::add"),
        (Mistake::Cat, "Tensor::cat"),
        (Mistake::Reshape, "Tensor::reshape"),
        (Mistake::Narrow, "Tensor::narrow"),
        (Mistake::LinearWidth, "Linear::forward"),
        (Mistake::ConvChannels, "Conv2d::forward"),
        (Mistake::Types, "Tensor::mul"),
        (Mistake::TargetShape, "mse: the output's shape is [4, 4], but the target's is [4, 1]"),
        (Mistake::DropInLinear, "Tuned::forward"),
        (Mistake::DropInNorm, "Tuned::forward"),
        (Mistake::InHelper, "Linear::forward"),
        (Mistake::InRecompute, "Linear::forward"),
    ];
    if place == Place::Gpu {
        mistakes.push((Mistake::Devices, "Tensor::sub"));
    }
    for stage in [Stage::Fit, Stage::Validate, Stage::Predict] {
        for &(mistake, operation) in &mistakes {
            assert_explained(mistake, operation, stage, place);
        }
        outcome(Mistake::None, stage, place)?;
    }
    Ok(())
}

fn a_missing_backward_pass_names_its_operation(place: Place) -> Result<()> {
    let message = message(Mistake::NoBackward, Stage::Fit, place);
    let operation =
        if place == Place::Gpu { "InterpolateBackward" } else { "Interpolate::backward" };
    assert!(message.contains(operation) && !message.contains("main.rs"), "{message}");
    Ok(())
}

fn a_common_mistake_comes_with_its_remedy(place: Place) -> Result<()> {
    for (mistake, remedy) in [
        (Mistake::OwnBackward, "Don't call backward on the loss that training_step returns"),
        (Mistake::ContextBackward, "only return the loss from training_step"),
        (Mistake::Detached, "went through detach"),
        (Mistake::Types, "remove that cast"),
    ] {
        let message = message(mistake, Stage::Fit, place);
        assert!(message.contains(remedy), "{message}");
    }
    let message = message(Mistake::Sum, Stage::Fit, place);
    assert!(!message.contains("remove that cast"), "{message}");
    Ok(())
}

fn an_index_out_of_range_names_its_line_on_a_cpu() -> Result<()> {
    for stage in [Stage::Fit, Stage::Validate] {
        assert_explained(Mistake::Index, "Embedding::forward", stage, Place::Cpu);
        assert_explained(Mistake::IndexInLargeBatch, "Embedding::forward", stage, Place::Cpu);
        assert_explained(Mistake::Class, "cross_entropy: class 4 ", stage, Place::Cpu);
    }
    Ok(())
}

fn an_error_names_the_callers_of_its_line_within_the_step() -> Result<()> {
    for mistake in [Mistake::InHelper, Mistake::InRecompute] {
        let message = message(mistake, Stage::Fit, Place::Cpu);
        assert_eq!(lines_in(&message)[1], line_of(mistake, true), "{message}");
        assert!(!message.contains("main.rs"), "{message}");
    }
    Ok(())
}

fn a_panic_in_the_users_own_code_names_no_operation() -> Result<()> {
    assert_explained(Mistake::OwnIndex, "panicked: index out of bounds", Stage::Fit, Place::Cpu);
    Ok(())
}

fn train_with_a_wrong_width() -> Result<()> {
    Ok(outcome(Mistake::LinearWidth, Stage::Fit, Place::Cpu)?)
}

fn a_program_prints_the_line_and_fails() -> Result<()> {
    let outcome = run(&mut program(train_with_a_wrong_width))?;
    let error = outcome.stderr.lines().last().unwrap_or_default();
    assert!(outcome.status == 1 && error.contains("Linear::forward"), "{outcome}");
    assert_eq!(lines_in(error)[0], line_of(Mistake::LinearWidth, false), "{outcome}");
    Ok(())
}

fn the_readme_has_the_profile_of_this_crate() -> Result<()> {
    let setting = "debug = \"limited\"";
    let manifest = include_str!("../../Cargo.toml");
    assert!(manifest.contains(&format!("nilas-mistakes = {{ {setting}")));
    assert!(include_str!("../../README.md").contains(&format!("[profile.release]\n{setting}")));
    Ok(())
}
