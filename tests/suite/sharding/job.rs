//! A small language model, and a program that trains it with the features that `WITH` lists.

use std::process::Command;

use burn::module::{Lora, ParamGroup};
use burn::nn::{
    Dropout, DropoutConfig, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear,
    LinearConfig, LinearLayout,
};
use burn::optim::SgdConfig;
use burn::prelude::*;
use nilas_core::{WeightAveraging, Weights, load_lazily, recompute};
use nilas_tests::{Outcome, Place, program};
use nilas_trainer::data::from_fn;
use nilas_trainer::prelude::*;
use serde::{Deserialize, Serialize};

use crate::support::{quiet, values, variable};

const WORDS: usize = 41;

fn has(feature: &str) -> bool {
    variable("WITH", String::new()).split(' ').any(|word| word == feature)
}

#[derive(Module, Debug)]
struct Block {
    norm: LayerNorm,
    up: Linear,
    down: Linear,
    dropout: Dropout,
}

impl Block {
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.down
            .forward(self.dropout.forward(self.up.forward(self.norm.forward(x.clone())).tanh()))
            + x
    }
}

#[derive(Module, Debug)]
pub struct Model {
    words: Embedding,
    blocks: Vec<Block>,
    /// Only some batches pass through it.
    detour: Linear,
}

/// Words, the words after them, and each sample's number.
type Batch = (Tensor<1, Int>, Tensor<1, Int>, Tensor<1, Int>);

impl Model {
    /// Its sizes are odd, so that the last shards are padded.
    pub fn new(device: &Device) -> Self {
        let width = variable("WIDTH", 29);
        let block = |_| Block {
            norm: LayerNormConfig::new(width).init(device),
            up: LinearConfig::new(width, width + 14).init(device),
            down: LinearConfig::new(width + 14, width).with_layout(LinearLayout::Col).init(device),
            dropout: DropoutConfig::new(0.1).init(),
        };
        Self {
            words: EmbeddingConfig::new(WORDS, width).init(device),
            blocks: (0..variable("DEPTH", 3)).map(block).collect(),
            detour: LinearConfig::new(width, WORDS).init(device),
        }
    }

    fn loss(&self, (words, next, numbers): Batch) -> Result<Tensor<1>> {
        let mut x: Tensor<2> = self.words.forward(words.unsqueeze_dim(1)).squeeze_dim(1);
        for block in &self.blocks {
            x = if has("recompute") {
                recompute(block, x, Block::forward)?
            } else {
                block.forward(x)
            };
        }
        let mut logits = x.clone().matmul(self.words.weight.val().transpose()) * 0.1;
        if has("detours") && numbers.min().into_scalar::<i64>() % 3 == 0 {
            logits = logits + self.detour.forward(x);
        }
        Ok(loss::cross_entropy(logits, next))
    }
}

impl Task for Model {
    type Batch = Batch;

    fn training_step(&mut self, batch: Batch, context: &mut Context) -> Result<Tensor<1>> {
        if has("replacement") {
            self.detour.weight = self.detour.weight.clone().map(|weight| weight * 0.5);
        }
        let loss = match has("teacher") {
            true => self.clone().no_grad().loss(batch.clone())? + self.loss(batch)?,
            false => self.loss(batch)?,
        };
        let step = context.progress().global_step;
        if step == variable("FAIL_AT", u64::MAX) && context.rank() == 1 {
            return Err(Error::failed("rank 1 gives up"));
        }
        context.log("loss", &loss).on_epoch(true);
        // An overflow in one rank's gradient.
        Ok(if has("overflow") && step == 2 && context.rank() == 1 { loss * 1e30 } else { loss })
    }

    fn validation_step(&mut self, batch: Batch, context: &mut Context) -> Result<()> {
        context.log("val_loss", self.loss(batch)?);
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        if has("sgd") {
            return Ok(Optimization::new(Optimizer::burn(SgdConfig::new().build(), 0.1)));
        }
        // With so large an epsilon, a gradient of the wrong size changes the result.
        Ok(Optimization::new(AdamW::new(0.02).eps(0.05).weight_decay(0.1)))
    }

    fn on_step_end(&mut self, context: &mut Context) -> Result<()> {
        let step = context.progress().global_step;
        if step == variable("KILL_AT", u64::MAX) && context.rank() == 1 {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                .map_err(Error::failed)?;
        }
        if has("traffic") && context.rank() == 1 {
            let counters = std::fs::read_to_string("/proc/self/io")?;
            println!(
                "sent {}",
                counters.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap_or_default()
            );
        }
        Ok(())
    }

    fn on_train_epoch_end(&mut self, context: &mut Context) -> Result<()> {
        let is_first = context.rank() == 0;
        let sum = context.with_whole_weights(self, |model| {
            is_first.then(|| widen(model.words.weight.val()).abs().sum())
        })?;
        if let Some(sum) = sum {
            context.log("size", sum);
        }
        Ok(())
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// By path, as the model holds them.
    pub weights: Vec<(String, Vec<f32>)>,
    /// The losses, the size that a hook saw, the last gradient's norm, and then the loss in a stage of its own.
    pub metrics: Vec<f32>,
    pub skipped_updates: u64,
    pub has_resumed: bool,
}

impl Ending {
    pub fn of(outcome: Outcome) -> Self {
        let outcome = outcome.succeeded();
        serde_json::from_str(outcome.stdout.lines().last().unwrap_or_default())
            .unwrap_or_else(|_| panic!("{outcome}"))
    }

    pub fn flat(&self) -> Vec<f32> {
        self.weights.iter().flat_map(|(_, values)| values.clone()).collect()
    }
}

pub fn job(place: Place, ranks: usize, features: &str) -> Command {
    let mut command = program(train);
    command
        .env("RANKS", ranks.to_string())
        .env("ON_GPU", (place == Place::Gpu).to_string())
        .env("WITH", features);
    command
}

/// Prints its [`Ending`].
pub fn train() -> nilas_tests::Result<()> {
    let place = if variable("ON_GPU", false) { Place::Gpu } else { Place::Cpu };
    let ranks = variable("RANKS", 1);
    let mut builder = if has("mpi") {
        quiet(place, 1).engine(nilas_distributed::Engine::Mpi)
    } else {
        quiet(place, ranks)
    };
    builder = builder
        .shard_parameters(has("shards"))
        .shard_group_size(has("pairs").then_some(2))
        .max_epochs(variable("EPOCHS", 2));
    builder = builder
        .accumulate_grad_batches(variable("ACCUMULATE", 1))
        .bf16_gradients(has("bf16-gradients"));
    builder = builder.gradient_clip_val(has("clipping").then_some(0.3)).toml("tf32 = false")?;
    if let Some(name) =
        ["16-mixed", "bf16-mixed", "bf16-true", "64-true"].into_iter().find(|name| has(name))
    {
        builder = builder.precision(name.parse::<PrecisionMode>()?);
    }
    builder = builder.callback(nilas_core::GradientNormMonitor::new().every_n_steps(1));
    if has("apart") {
        let own = std::process::id().to_string();
        std::fs::create_dir_all(&own)?;
        std::env::set_current_dir(own)?;
    }
    if has("averaging") {
        builder = builder.callback(WeightAveraging::ema(0.7));
    }
    if has("saving") {
        let best = ModelCheckpoint::new().monitor("val_loss").save_weights_only(true);
        builder = builder
            .enable_checkpointing(true)
            .callback(best)
            .default_root_dir(variable("ROOT", "run".to_owned()));
        builder = builder.resume_interval(std::time::Duration::ZERO);
    }
    if let Some(path) = std::env::var_os("FROM") {
        builder = builder.resume(nilas_core::Resume::From(path.into()));
    }
    let mut trainer = builder.build()?;
    let mut model = Model::new(trainer.device());
    if has("lora") {
        model =
            model.apply_lora(Lora::new(27, 8.0).set_param_group(ParamGroup::from_predicate("up")));
    }
    if has("loading") {
        load_lazily(&mut model, "joined.safetensors")?;
    }
    let loader = |len| {
        let sample = |index: usize, _: &mut Rng| {
            Ok(((index * 7 % WORDS) as i64, (index * 11 % 13) as i64, index as i64))
        };
        DataLoader::new(from_fn(len, sample)).batch_size(4)
    };
    // The last step and the validation leave some ranks without a batch.
    let report = trainer.fit(&mut model, &mut loader(variable("SAMPLES", 50)), &mut loader(17))?;
    if has("lone-use") && trainer.rank() == 0 {
        nilas_core::internal::guarded(|| Ok(model.words.weight.val()))?;
    }
    let again = trainer.validate(&mut model, &mut loader(9))?["val_loss"];
    let metrics = ["loss_epoch", "val_loss", "size", "grad_2.0_norm_total"]
        .into_iter()
        .filter_map(|name| report.metrics.get(name).copied());
    let ending = Ending {
        weights: Weights::of(&model)
            .iter()
            .map(|(path, weight)| (path.to_owned(), values(weight.clone())))
            .collect(),
        metrics: metrics.chain([again]).map(|value| value as f32).collect(),
        skipped_updates: report.progress.skipped_updates,
        has_resumed: report.resumed_from.is_some(),
    };
    if trainer.rank() == 0 {
        println!("{}", serde_json::to_string(&ending)?);
    }
    Ok(trainer.ranks().barrier()?)
}
