//! The order of the hooks, and the loop against one written by hand.

use burn::optim::{AdamConfig, GradientsParams};
use nilas_core::{BatchSource, Context, FixedBatches, Optimization, Optimizer, Seed, Share};
use nilas_tests::{Place, Result, Suite};

use crate::support::{all_weights, quiet};
use crate::toy::{Notes, RATE, Toy, loader, script};

pub fn register(suite: &mut Suite) {
    suite.test(hooks_run_in_the_documented_order);
    suite.test(the_trainer_gives_a_hand_written_loops_weights_to_the_bit);
}

/// The hooks that the pseudocode of `Runner::fit` names for one epoch of one update of two batches.
fn documented() -> Vec<String> {
    let source = include_str!("../../crates/core/src/loops/fit.rs");
    let code = source.split("```text").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let (fit, validation) = code.split_once("VALIDATION:").unwrap();
    let (before, rest) = fit.split_once("each of its micro-batches:").unwrap();
    let (batch, after) = rest.split_once("on_train_batch_end, unless this is the last").unwrap();
    let text = [before, batch, "on_train_batch_end", batch, after]
        .join(" ")
        .replace("VALIDATION", validation);
    let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words
        .filter(|word| word.starts_with("on_") || ["setup", "teardown"].contains(word))
        .map(str::to_owned)
        .collect()
}

fn hooks_run_in_the_documented_order() -> Result<()> {
    let calls = Notes::default();
    let notes = calls.clone();
    let recorder = script(move |hook, _: &mut Context, _: &mut Toy| notes.borrow_mut().push(hook));
    let mut trainer =
        quiet(Place::Cpu, 1).max_epochs(1).accumulate_grad_batches(2).callback(recorder).build()?;
    let mut task = Toy::new(trainer.device());
    trainer.fit(&mut task, &mut loader(4, 2), &mut loader(2, 2))?;
    let mut fit = calls.take();
    let applied = fit.iter().position(|hook| *hook == "on_update_applied").unwrap();
    assert_eq!(
        fit[applied - 1..=applied + 1],
        ["on_step_end", "on_update_applied", "on_validation_start"]
    );
    fit.remove(applied);
    assert_eq!(fit, documented());

    let expected = |stage: &str| {
        let hooks = ["start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end"];
        format!("setup {} teardown", hooks.map(|hook| format!("on_{stage}_{hook}")).join(" "))
    };
    trainer.validate(&mut task, &mut loader(2, 2))?;
    assert_eq!(calls.take().join(" "), expected("validation"));
    trainer.test(&mut task, &mut loader(2, 2))?;
    assert_eq!(calls.take().join(" "), expected("test"));
    trainer.predict(&mut task, &mut loader(2, 2))?;
    assert_eq!(calls.take().join(" "), expected("predict"));
    Ok(())
}

fn the_trainer_gives_a_hand_written_loops_weights_to_the_bit() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 1).max_epochs(4).build()?;
    let device = trainer.device().clone();
    let mut batches = Vec::new();
    for batch in loader(19, 7).batches(&Share::new(Seed(0), 0, &device))? {
        batches.push(batch.map(|batch| (batch.data.unwrap(), batch.samples))?);
    }
    let mut task = Toy::new(&device).optimized_by(|| {
        Optimization::new(Optimizer::burn(AdamConfig::new().build(), RATE))
            .schedule(|step| 0.9f64.powi(step as i32))
    });
    trainer.fit(&mut task, &mut FixedBatches::new(batches.clone()), ())?;

    let mut expected = Toy::new(&device);
    let mut optimizer = AdamConfig::new().init();
    for (step, ((inputs, targets, _), _)) in batches.into_iter().cycle().take(12).enumerate() {
        let gradients =
            GradientsParams::from_grads(expected.loss(inputs, targets).backward(), &expected);
        expected = optimizer.step(RATE * 0.9f64.powi(step as i32), expected, gradients);
    }
    assert_ne!(all_weights(&expected), all_weights(&Toy::new(&device)));
    assert_eq!(all_weights(&task), all_weights(&expected));
    Ok(())
}
