//! Fine-tuning gives the same results whether or not the parameters are sharded.

use burn::module::Lora;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use nilas_core::files::{read_tensors, write_tensors};
use nilas_core::{FixedBatches, LoraConfig, load_lazily, recompute};
use nilas_tests::{Outcome, Place, Result, Suite, program, run};
use nilas_trainer::prelude::*;

use crate::support::{all_weights, assert_close, quiet, variable};

const WIDTH: usize = 33;

fn has(feature: &str) -> bool {
    variable("WITH", String::new()).split(' ').any(|word| word == feature)
}

#[derive(Module, Debug)]
struct Layer {
    line: Linear,
}

impl Layer {
    fn new(device: &Device) -> Self {
        Self { line: LinearConfig::new(WIDTH, WIDTH).with_bias(false).init(device) }
    }
}

impl Task for Layer {
    type Batch = ();

    fn training_step(&mut self, (): (), context: &mut Context) -> Result<Tensor<1>, Error> {
        let input =
            cast(Tensor::<2>::ones([1, WIDTH], &context.device().clone().without_autodiff()));
        let output = recompute(&self.line, input, |line: &Linear, input| line.forward(input))?;
        Ok(widen(output).sum())
    }

    fn validation_step(&mut self, (): (), context: &mut Context) -> Result<(), Error> {
        context.log("sum", widen(self.line.weight.val()).sum());
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization, Error> {
        Ok(Optimization::new(AdamW::new(0.1).weight_decay(0.0)))
    }
}

/// Prints whether it resumed, and then its weights.
fn train() -> Result<()> {
    seed_everything(3);
    let mut builder = quiet(Place::Cpu, variable("RANKS", 1)).shard_parameters(true);
    builder = builder.enable_checkpointing(true).default_root_dir(variable("ROOT", String::new()));
    if has("bf16-true") {
        builder = builder.precision(PrecisionMode::Bf16True);
    }
    let mut trainer =
        builder.save_frozen_weights(false).max_epochs(variable("EPOCHS", 1)).build()?;
    let mut task = Layer::new(trainer.device());
    let batches = || FixedBatches::new(vec![((), 1); 2]);
    if has("used") {
        trainer.validate(&mut task, &mut batches())?;
    }
    if has("loaded") {
        load_lazily(&mut task, "start.safetensors")?;
    }
    if has("validated") {
        trainer.validate(&mut task, &mut batches())?;
    }
    if has("lora") {
        LoraConfig::new(2, 2.0).target_modules(["line"]).apply(&mut task)?;
    }
    if has("burns-lora") {
        task = task.apply_lora(Lora::new(2, 2.0));
    }
    let has_resumed = trainer.fit(&mut task, &mut batches(), ())?.resumed_from.is_some();
    Ok(trainer.with_whole_model(&task, |task| {
        println!("{}", serde_json::to_string(&(has_resumed, all_weights(task)))?);
        Ok(())
    })?)
}

fn start(root: &str, ranks: usize, epochs: u64, features: &str) -> Result<Outcome> {
    let mut command = program(train);
    command.env("ROOT", root).env("RANKS", ranks.to_string()).env("EPOCHS", epochs.to_string());
    run(command.env("WITH", features))
}

fn fit(root: &str, ranks: usize, epochs: u64, features: &str) -> Result<(bool, Vec<f32>)> {
    Ok(serde_json::from_str(&start(root, ranks, epochs, features)?.succeeded().stdout)?)
}

fn write_start(value: f32) -> Result<()> {
    let weight = TensorData::full([WIDTH, WIDTH], value);
    Ok(write_tensors("start.safetensors".as_ref(), &[("line.weight".into(), weight)], &[])?)
}

fn a_recomputed_block_trains_although_its_input_needs_no_gradient() -> Result<()> {
    write_start(0.0)?;
    // Loading into a task that already has shards must replace them.
    let (_, weights) = fit("run", 2, 1, "used loaded")?;
    assert_close("the weights after a step", &weights, &[-0.1; WIDTH * WIDTH], 1e-5);
    Ok(())
}

fn bf16_weights_resume_between_sharded_and_unsharded_runs() -> Result<()> {
    for (epochs, ranks) in [(1, 2), (2, 1), (3, 2)] {
        assert_eq!(fit("run", ranks, epochs, "bf16-true")?.0, epochs > 1);
    }
    Ok(())
}

fn left_out_frozen_weights_resume_in_a_sharded_run() -> Result<()> {
    write_start(0.3)?;
    for features in ["loaded lora", "burns-lora", "loaded lora bf16-true"] {
        let (_, expected) = fit(&format!("whole {features}"), 1, 2, features)?;
        fit(features, 1, 1, features)?;
        let saved = read_tensors(format!("{features}/checkpoints/epoch=0-step=2.ckpt").as_ref())?;
        assert!(!saved.tensors.contains_key("weights.line.weight"), "{features}");
        let (has_resumed, weights) = fit(features, 2, 2, features)?;
        assert!(has_resumed, "{features}");
        assert_close(features, &weights, &expected, 1e-2);
    }
    Ok(())
}

fn starting_weights_identify_a_fit_that_follows_a_sharded_stage() -> Result<()> {
    write_start(0.3)?;
    fit("run", 2, 1, "loaded validated")?;
    write_start(0.4)?;
    start("run", 2, 2, "loaded validated")?.failed(1, &["line.weight"]);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.program(train);
    suite.test(a_recomputed_block_trains_although_its_input_needs_no_gradient);
    suite.test(bf16_weights_resume_between_sharded_and_unsharded_runs);
    suite.test(left_out_frozen_weights_resume_in_a_sharded_run);
    suite.test(starting_weights_identify_a_fit_that_follows_a_sharded_stage);
}
