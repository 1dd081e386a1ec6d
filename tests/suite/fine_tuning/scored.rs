//! A checkpoint gets its score again in another process, whichever features its run has mixed.

use burn::nn::{BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use nilas_core::files::write_tensors;
use nilas_core::{LoraConfig, ModelCheckpoint, Seed, WeightAveraging, load_lazily};
use nilas_data::{DataLoader, Dataset, from_fn};
use nilas_precision::nn::BatchNorm;
use nilas_tests::{Outcome, Place, Result, Suite, program, run};
use nilas_trainer::prelude::*;

use crate::support::{assert_close, quiet, variable};

const WIDTH: usize = 33;

fn has(feature: &str) -> bool {
    variable("WITH", String::new()).split(' ').any(|word| word == feature)
}

#[derive(Module, Debug)]
struct Net {
    first: Linear,
    norm: BatchNorm,
    dropout: Dropout,
    second: Linear,
    head: Linear,
    added: Option<Linear>,
}

fn square(device: &Device) -> Linear {
    LinearConfig::new(WIDTH, WIDTH).with_bias(false).init(device)
}

impl Net {
    fn new(device: &Device) -> Result<Self, Error> {
        let mut net = Self {
            first: square(device),
            norm: BatchNormConfig::new(WIDTH).init(device).into(),
            dropout: DropoutConfig::new(0.1).init(),
            second: square(device),
            head: LinearConfig::new(WIDTH, 1).init(device),
            added: None,
        };
        if has("loaded") {
            load_lazily(&mut net.first, "first.safetensors")?;
        }
        if has("frozen") {
            net.first = net.first.freeze();
        }
        if has("lora") {
            net.adapt()?;
        }
        Ok(net)
    }

    fn adapt(&mut self) -> Result<(), Error> {
        let lora = LoraConfig::new(32, 32.0).target_modules(["first", "second"]);
        lora.modules_to_save(["head", "norm"]).apply(self)
    }

    fn loss(&self, inputs: Tensor<2>) -> Tensor<1> {
        let hidden = self.dropout.forward(self.norm.forward(self.first.forward(inputs.clone())));
        let mut hidden = self.second.forward(hidden.tanh());
        if let Some(added) = &self.added {
            hidden = added.forward(hidden);
        }
        (widen(self.head.forward(hidden)) - widen(inputs).mean_dim(1) * 5.0).square().mean()
    }
}

impl Task for Net {
    type Batch = Tensor<2>;

    fn setup(&mut self, context: &mut Context) -> Result<(), Error> {
        if has("added") && self.added.is_none() {
            self.added = Some(square(context.device()).freeze());
        }
        if has("late-lora") { self.adapt() } else { Ok(()) }
    }

    fn training_step(&mut self, inputs: Tensor<2>, _: &mut Context) -> Result<Tensor<1>, Error> {
        Ok(self.loss(inputs))
    }

    fn validation_step(&mut self, inputs: Tensor<2>, context: &mut Context) -> Result<(), Error> {
        context.log("val_loss", self.loss(inputs));
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization, Error> {
        Ok(Optimization::new(AdamW::new(0.02)))
    }
}

fn data() -> DataLoader<impl Dataset<Sample = [f32; WIDTH]>> {
    let sample = |index, _: &mut _| {
        let mut rng = Seed(index as u64).rng();
        Ok([(); WIDTH].map(|()| rng.normal()))
    };
    DataLoader::new(from_fn(20, sample)).batch_size(4)
}

fn trainer(seed: u64, root: &str) -> Result<Trainer<Net>, Error> {
    let mut builder = quiet(Place::Cpu, variable("RANKS", 1)).seed(Seed(seed)).max_epochs(2);
    builder = builder.enable_checkpointing(true).save_frozen_weights(false).default_root_dir(root);
    builder = builder.shard_parameters(!has("sync")).sync_batchnorm(has("sync"));
    builder = builder
        .callback(ModelCheckpoint::new().monitor("val_loss").save_weights_only(has("weights")));
    if has("average") {
        builder = builder.callback(WeightAveraging::ema(0.6).skip_frozen(has("skip")));
    }
    if has("bf16-true") {
        builder = builder.precision(PrecisionMode::Bf16True);
    }
    builder.build()
}

/// Prints a score and its checkpoint: the best of a fit, or else the one in `CHECKPOINT`.
fn score() -> Result<()> {
    let path = variable("CHECKPOINT", String::new());
    let root = variable("ROOT", String::new());
    // The command that evaluates doesn't inherit the fit's seed.
    let mut trainer = trainer(if path.is_empty() { 5 } else { 0 }, &root)?;
    let mut net = Net::new(trainer.device())?;
    let outcome = if path.is_empty() {
        if has("two-stages") {
            trainer.fit(&mut net, &mut data(), &mut data())?;
            net.first = net.first.freeze();
        }
        let report = trainer.fit(&mut net, &mut data(), &mut data())?;
        (report.best_model_score, report.best_model_path)
    } else {
        let metrics = trainer.with_checkpoint(&path).validate(&mut net, &mut data())?;
        (metrics.get("val_loss").copied(), Some(path.into()))
    };
    if trainer.rank() == 0 {
        print!("{}", serde_json::to_string(&outcome)?);
    }
    Ok(())
}

fn start(features: &str, ranks: usize, root: &str, checkpoint: &str) -> Result<Outcome> {
    let mut command = program(score);
    command.env("WITH", features).env("RANKS", ranks.to_string());
    run(command.env("ROOT", root).env("CHECKPOINT", checkpoint))
}

/// Fits with each of the `mixtures`, and evaluates the best checkpoint on another number of ranks.
fn assert_scores_come_back(mixtures: &[&str]) -> Result<()> {
    let mut rng = Seed(3).rng();
    let values: Vec<_> = (0..WIDTH * WIDTH).map(|_| 0.2 * rng.normal()).collect();
    let weight = [("weight".into(), TensorData::new(values, [WIDTH, WIDTH]))];
    write_tensors("first.safetensors".as_ref(), &weight, &[("format", "pt")])?;
    for features in mixtures {
        for (ranks, other_ranks) in [(1, 2), (2, 1)] {
            let score = |ranks, root: &str, checkpoint: &str| -> Result<(f32, String)> {
                let outcome = start(features, ranks, root, checkpoint)?.succeeded();
                Ok(serde_json::from_str(&outcome.stdout)?)
            };
            let (expected, path) = score(ranks, &format!("{features} {ranks}"), "")?;
            assert_close(features, &[score(other_ranks, "again", &path)?.0], &[expected], 1e-6);
        }
    }
    Ok(())
}

fn averages_come_back_with_frozen_weights_lora_and_shards() -> Result<()> {
    assert_scores_come_back(&[
        "loaded frozen average skip weights",
        "loaded lora average bf16-true",
        "sync average",
    ])
}

fn a_frozen_layer_that_setup_adds_comes_back() -> Result<()> {
    assert_scores_come_back(&["added"])
}

fn a_layer_that_one_fit_trains_and_the_next_freezes_comes_back() -> Result<()> {
    assert_scores_come_back(&["loaded two-stages"])
}

fn a_hook_that_adapts_a_sharded_weight_is_refused() -> Result<()> {
    start("late-lora", 1, "whole", "")?.succeeded();
    start("late-lora", 2, "sharded", "")?.failed(1, &["first.weight is sharded", "attach LoRA"]);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.program(score);
    suite.test(averages_come_back_with_frozen_weights_lora_and_shards);
    suite.test(a_frozen_layer_that_setup_adds_comes_back);
    suite.test(a_layer_that_one_fit_trains_and_the_next_freezes_comes_back);
    suite.test(a_hook_that_adapts_a_sharded_weight_is_refused);
}
