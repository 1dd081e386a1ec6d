//! A program that can be any of many experiments. Its executable and arguments stay the same, so the
//! trainer can tell two of them apart only by what it sees.

use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use burn::module::{Module, Param, ParamId};
use burn::nn::{BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, SgdConfig};
use burn::tensor::{Distribution, Int, Tensor};
use nilas_core::*;
use nilas_data::{DataLoader, Dataset, StreamLoader, from_fn};
use nilas_precision::{loss, nn::BatchNorm};
use nilas_tests::{Outcome, Place, Suite, program, run};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::{all_weights, quiet, variable};
use crate::toy::{Batch, INPUTS, Points, script};

pub fn register(suite: &mut Suite) {
    suite.program(experiment);
}

/// A command for the experiment in `folder`, or with `/*` after it, in a version there. It prints
/// its final weights. By default it makes 3 epochs of 6 steps.
///
/// `spec` has words of the form `name=value`, of which the last for each name counts. Those that
/// start with a dot are the trainer's settings. `fault=hook:step:action` has the last rank do that once,
/// where the action is a signal's number, `panic`, or a number of milliseconds to sleep after `sleep`.
pub fn command(folder: &str, spec: &str) -> Command {
    let mut command = program(experiment);
    command.env("FOLDER", folder).env("SPEC", spec);
    command
}

pub fn attempt(folder: &str, spec: &str) -> nilas_tests::Result<Outcome> {
    run(&mut command(folder, spec))
}

/// The result of `spec`, unbroken and with nothing saved.
pub fn unbroken(spec: &str) -> nilas_tests::Result<String> {
    Ok(attempt("", &format!("{spec} .enable_checkpointing=false"))?.succeeded().stdout)
}

fn words(name: &str) -> Vec<String> {
    let spec = variable("SPEC", String::new());
    let values = spec.split(' ').filter_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    values.map(str::to_owned).collect()
}

fn setting<T: FromStr>(name: &str, default: T) -> T {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("a bad {name}"));
    words(name).pop().map_or(default, parse)
}

fn is_on(name: &str) -> bool {
    setting(name, false)
}

#[derive(Module, Debug)]
struct Net {
    first: Linear,
    norm: Option<BatchNorm>,
    dropout: Dropout,
    last: Linear,
    /// Counts batches, and scales the loss.
    counter: Option<Param<Tensor<1, Int>>>,
}

impl Net {
    fn loss(&self, (inputs, targets, _): Batch) -> Tensor<1> {
        let mut hidden = self.first.forward(inputs);
        if let Some(norm) = &self.norm {
            hidden = norm.forward(hidden);
        }
        loss::mse(self.last.forward(self.dropout.forward(hidden.tanh())).flatten(0, 1), targets)
    }
}

impl Task for Net {
    type Batch = Batch;

    fn training_step(&mut self, batch: Batch, context: &mut Context) -> Result<Tensor<1>> {
        let mut loss = self.loss(batch) * setting("gain", 1.0);
        if let Some(counter) = &self.counter {
            loss = loss * (1.0 + 0.01 * counter.val().into_scalar::<f32>());
        }
        context.log("loss", &loss).on_epoch(true);
        if is_on("manual") {
            context.backward(self, "only", &loss)?;
            if context.progress().global_step % 2 == 1 {
                context.step(self, "only")?;
            }
        }
        Ok(loss)
    }

    fn validation_step(&mut self, batch: Batch, context: &mut Context) -> Result<()> {
        context.log("val_loss", self.loss(batch));
        Ok(())
    }

    fn hyperparameters(&self) -> serde_json::Value {
        serde_json::json!({ "gain": setting("gain", 1.0) })
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        let lr = setting("lr", 0.02);
        let momentum = Some(MomentumConfig::new());
        let optimization = Optimization::new(match setting("optimizer", String::new()).as_str() {
            "sgd" => Optimizer::burn(SgdConfig::new().build(), lr),
            "momentum" => Optimizer::burn(SgdConfig::new().with_momentum(momentum).build(), lr),
            "adam" => Optimizer::burn(AdamConfig::new().build(), lr),
            _ => AdamW::new(lr).weight_decay(setting("decay", 0.01)).into(),
        });
        let peak = setting("peak", 0.05);
        let optimization = match setting("schedule", String::new()).as_str() {
            "one_cycle" => optimization.schedule(OneCycle::new(peak)),
            "cosine" => optimization.schedule(Warmup::new(3).then(Cosine::new())),
            "closure" => optimization.schedule(move |ticks| if ticks < 12 { 0.01 } else { peak }),
            "plateau" => optimization.schedule(Plateau::new("val_loss").patience(0).threshold(0.5)),
            _ => optimization,
        };
        Ok(if is_on("manual") {
            Optimization::manual([("only", optimization)])
        } else {
            optimization
        })
    }

    fn on_step_end(&mut self, _: &mut Context) -> Result<()> {
        self.counter = self.counter.take().map(|counter| counter.map(|count| count + 1));
        Ok(())
    }

    fn on_train_epoch_start(&mut self, context: &mut Context) -> Result<()> {
        match context.progress().epoch {
            1 if is_on("thaw") => self.first = self.first.clone().freeze(),
            2 if is_on("thaw") => self.first = self.first.clone().unfreeze(),
            _ => {}
        }
        if is_on("noisy") {
            self.last.bias = self.last.bias.take().map(|bias| {
                bias.map(|bias| {
                    let noise = bias.random_like(Distribution::Normal(0.0, 0.1));
                    (bias + noise).detach().require_grad()
                })
            });
        }
        Ok(())
    }
}

fn inflict_faults(hook: &str, context: &mut Context, _: &mut Net) {
    let here = format!("{hook}:{}:", context.progress().global_step);
    for fault in words("fault") {
        let Some(action) = fault.strip_prefix(&here) else { continue };
        let marker = format!("{}.{fault}", variable("FOLDER", String::new()).replace("/*", ""));
        let is_last_rank = context.rank() + 1 == context.world_size();
        if !is_last_rank || context.sanity_checking() || std::fs::create_dir(marker).is_err() {
            continue;
        }
        assert_ne!(action, "panic", "the test asked for it");
        let pause = action.strip_prefix("sleep").map(|time| time.parse().unwrap());
        if pause.is_none() {
            let signal = Signal::from_named_raw(action.parse().unwrap()).unwrap();
            kill_process(getpid(), signal).unwrap();
        }
        // A signal may be handled on another thread.
        std::thread::sleep(Duration::from_millis(pause.unwrap_or(20)));
    }
}

fn sample(index: usize, rng: &mut Rng) -> Result<<Points as Dataset>::Sample> {
    if index == setting("missing", usize::MAX) {
        std::fs::read("absent.npy")
            .map_err(|cause| Error::failed(format!("absent.npy: {cause}")))?;
    }
    let (inputs, target, index) = Points(0).get(index, rng)?;
    Ok((inputs + setting("augment", 0.0f32) * rng.normal(), target + setting("offset", 0.0), index))
}

fn train() -> Result<()> {
    let folder = variable("FOLDER", String::new());
    let place = if is_on("gpu") { Place::Gpu } else { Place::Cpu };
    let ranks = setting("ranks", 1);
    let mut builder = quiet(place, ranks).max_epochs(3).enable_checkpointing(true);
    if !is_on("unseeded") {
        builder = builder.seed(Seed(1));
    }
    if !folder.is_empty() {
        let versions = folder.strip_suffix("/*").map(LogDir::new);
        builder = builder.logger(CsvLogger::new(versions.unwrap_or(LogDir::exactly(&folder))));
    }
    for word in variable("SPEC", String::new()).split(' ').filter_map(|word| word.strip_prefix('.'))
    {
        builder = builder.toml(word)?;
    }
    if let Some(decay) = words("average").pop() {
        builder = builder.callback(WeightAveraging::ema(decay.parse().unwrap()));
    }
    let mut trainer = builder.callback(script(inflict_faults)).build()?;

    let device = &trainer.device().clone();
    if !is_on("unseeded") {
        device.seed(setting("init", 1));
    }
    let mut net = Net {
        first: LinearConfig::new(INPUTS, 6).init(device),
        norm: is_on("norm").then(|| BatchNormConfig::new(6).init(device).into()),
        dropout: DropoutConfig::new(0.2).init(),
        last: LinearConfig::new(6, 1).init(device),
        counter: is_on("counter")
            .then(|| Param::initialized(ParamId::new(), Tensor::zeros([1], device))),
    };
    // Burn draws a layer's values at their first use.
    all_weights(&net);
    if is_on("frozen") {
        net.first = net.first.freeze();
    }
    let batch = setting("batch", 3);
    let samples = setting("samples", 18 * ranks);
    let mut data: Box<dyn BatchSource<Batch = Batch>> = if is_on("stream") {
        let open = move |mut rng| Ok((0..samples).map(move |index| sample(index, &mut rng)));
        Box::new(StreamLoader::new(open).batch_size(batch).shuffle_buffer(setting("buffer", 4)))
    } else {
        let loader = DataLoader::new(from_fn(samples, sample)).batch_size(batch);
        Box::new(loader.shuffle(setting("shuffle", true)))
    };
    if is_on("lr_find") {
        trainer.lr_find(&mut net, data.as_mut(), LrSweep::default().num_training(5))?;
    }
    let mut validation = crate::toy::loader(setting("validation", 4), 2);
    let report = trainer.fit(&mut net, data.as_mut(), &mut validation)?;
    if trainer.rank() == 0 {
        let count = net.counter.as_ref().map(|counter| counter.val().into_scalar::<i64>());
        let val_loss = report.metrics.get("val_loss");
        print!("{:?} {count:?} {val_loss:?} {}", all_weights(&net), report.progress.global_step);
    }
    Ok(())
}

fn experiment() -> nilas_tests::Result<()> {
    if is_on("diagnostics") {
        nilas_trainer::print_diagnostics();
    }
    train().map_err(|error| {
        let _ = std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("error: {error}\n").as_bytes(),
        );
        std::process::exit(error.exit_status().into())
    })
}
