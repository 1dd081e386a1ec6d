use std::cell::RefCell;
use std::rc::Rc;

use burn::module::Module;
use nilas_core::{Checkpoint, Context, WeightAveraging};
use nilas_tests::{Place, Result, Suite};

use crate::support::{all_weights, assert_close, quiet};
use crate::toy::{Toy, loader, script};

/// Fits with `hidden` frozen until step 4. Returns the weights after each step, and their average.
fn fit(steps: u64) -> Result<(Vec<Vec<f32>>, Vec<f32>, Checkpoint)> {
    let history = Rc::new(RefCell::new(Vec::new()));
    let kept = Rc::clone(&history);
    let thaw = script(move |hook, context: &mut Context, task: &mut Toy| match hook {
        "on_train_epoch_start" if context.progress().global_step == 4 => {
            task.hidden = task.hidden.clone().unfreeze()
        }
        "on_step_end" => kept.borrow_mut().push(all_weights(task)),
        _ => {}
    });
    let average = WeightAveraging::ema(0.35).skip_frozen(true).warmup(true);
    let builder = quiet(Place::Cpu, 1).enable_checkpointing(true).callback(average);
    let mut trainer = builder.callback(thaw).max_steps(steps).build()?;
    let mut task = Toy::new(trainer.device());
    task.hidden = task.hidden.freeze();
    let report = trainer.fit(&mut task, &mut loader(4, 4), ())?;
    let saved = Checkpoint::read(report.best_model_path.expect("a checkpoint"))?;
    Ok((history.take(), all_weights(&task), saved))
}

fn an_average_warms_up_and_takes_in_what_thaws() -> Result<()> {
    let (first, _, _) = fit(3)?;
    let (second, _, _) = fit(6)?;
    let (third, found, saved) = fit(8)?;
    let history = [first, second, third].concat();
    assert_eq!(history.len(), 8, "each fit goes on from the one before");
    let mut expected = history[0].clone();
    for (count, weights) in history.iter().enumerate().skip(1) {
        let decay = ((1.0 + count as f32) / (10.0 + count as f32)).min(0.35);
        for (average, weight) in expected.iter_mut().zip(weights) {
            *average = decay * *average + (1.0 - decay) * weight;
        }
    }
    assert_close("the average", &found, &expected, 1e-6);
    let mut loaded = Toy::new(&burn::tensor::Device::flex());
    saved.load_averaged_weights(&mut loaded)?;
    assert_eq!(all_weights(&loaded), found);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test(an_average_warms_up_and_takes_in_what_thaws);
}
