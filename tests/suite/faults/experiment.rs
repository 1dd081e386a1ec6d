//! A program that can be any of many experiments. Its executable and arguments stay the same, so the
//! trainer can tell two of them apart only by what it sees.

use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use burn::module::{Lora, Module, Param, ParamGroup, ParamId};
use burn::nn::{BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, SgdConfig};
use burn::tensor::{Device, Distribution, Int, Tensor};
use nilas_core::*;
use nilas_data::{DataLoader, Dataset, ShardLoader, StreamLoader, TextLines, from_fn};
use nilas_precision::{loss, nn::BatchNorm};
use nilas_tests::{Outcome, Place, Suite, program, run};
use nilas_trainer::Trainer;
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
/// `scale`, `late_scale`, `setup_scale` and, after the first fold, `later_scale` change the loss, and
/// aren't among the hyperparameters.
pub fn command(folder: &str, spec: &str) -> Command {
    let mut command = program(experiment);
    command.env("FOLDER", folder).env("SPEC", spec);
    command
}

pub fn attempt(folder: &str, spec: &str) -> nilas_tests::Result<Outcome> {
    run(&mut command(folder, spec))
}

/// Asserts that the experiment resumes at `step` and succeeds, and returns its result.
pub fn assert_resumes(folder: &str, spec: &str, step: u64) -> nilas_tests::Result<String> {
    let outcome = attempt(folder, spec)?.succeeded();
    assert!(outcome.stderr.contains(&format!("Resuming at step {step} ")), "{spec}: {outcome}");
    Ok(outcome.stdout)
}

/// The weights in a result.
pub fn weights(result: &str) -> nilas_tests::Result<Vec<f32>> {
    Ok(serde_json::from_str(result.split_inclusive(']').next().unwrap_or_default())?)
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
    scale: f32,
}

impl Net {
    fn new(device: &Device) -> Result<Self> {
        if !is_on("unseeded") {
            device.seed(setting("init", 1));
        } else if is_on("entropy") {
            device.seed(rand::random());
        }
        let width = setting("width", 6);
        let mut net = Self {
            first: LinearConfig::new(INPUTS, width).init(device),
            norm: is_on("norm").then(|| BatchNormConfig::new(width).init(device).into()),
            dropout: DropoutConfig::new(0.2).init(),
            last: LinearConfig::new(width, 1).init(device),
            counter: is_on("counter")
                .then(|| Param::initialized(ParamId::new(), Tensor::zeros([1], device))),
            scale: setting("scale", 1.0),
        };
        // Burn draws a layer's values at their first use.
        all_weights(&net);
        if let Some(path) = words("pretrained").pop() {
            let stored = files::read_tensors(path.as_ref())?.tensors;
            Weights::load(&mut net.first, stored)?;
        }
        if is_on("lora") {
            let lora = Lora::new(4, setting("alpha", 4.0));
            net = net.apply_lora(lora.set_param_group(ParamGroup::from_predicate("first")));
            net.last = net.last.unfreeze();
            all_weights(&net);
        }
        if is_on("frozen") {
            net.first = net.first.freeze();
        }
        Ok(net)
    }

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
        let mut weight = 1.0;
        if is_on("adaptive") {
            let gradients = self.loss(batch.clone()).backward();
            let gradient = self.last.weight.grad(&gradients).expect("a gradient");
            weight /= 1.0 + gradient.abs().sum().into_scalar::<f32>();
        }
        let mut loss = self.loss(batch) * weight * setting("gain", 1.0) * self.scale;
        if context.progress().global_step >= 5 {
            loss = loss * setting("late_scale", 1.0);
        }
        if is_on("jitter") {
            loss = loss * (1.0 + rand::random::<f32>());
        }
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
        let mut settings = serde_json::json!({ "gain": setting("gain", 1.0) });
        if let Some(url) = words("url").pop() {
            settings["sources"] = serde_json::json!([{ "name": "first", "address": url }]);
        }
        settings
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
        if is_on("annealed") {
            self.scale = 1.0 + context.progress().global_step as f32;
            context.log("scale", self.scale).reduce_fx(Reduction::Sum);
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

/// Changes the loss in `setup`.
struct Rescale(f32);

impl Callback<Net> for Rescale {
    fn setup(&mut self, _: &mut Context, net: &mut Net) -> Result<()> {
        net.scale *= self.0;
        Ok(())
    }
}

/// Asks the run to stop at this step.
struct StopAt(u64);

impl Callback<Net> for StopAt {
    fn effect(&self) -> Effect {
        Effect::Stopping(serde_json::json!({ "step": self.0 }))
    }

    fn on_step_end(&mut self, context: &mut Context, _: &mut Net) -> Result<()> {
        if context.progress().global_step == self.0 {
            context.request_stop("the test asked for it");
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

fn trainer(fold: usize) -> Result<Trainer<Net>> {
    let folder = variable("FOLDER", String::new());
    let place = if is_on("gpu") { Place::Gpu } else { Place::Cpu };
    let mut builder = quiet(place, setting("ranks", 1)).max_epochs(3).enable_checkpointing(true);
    if !is_on("unseeded") {
        builder = builder.seed(Seed(1));
    }
    if !folder.is_empty() {
        let versions = folder.strip_suffix("/*").map(LogDir::new);
        let location = versions.unwrap_or(LogDir::exactly(&folder));
        builder = builder.logger(CsvLogger::new(location.clone()));
        if is_on("all_loggers") {
            builder = builder.logger(TensorBoardLogger::new(location.clone()));
            builder = builder.logger(HtmlReport::new(location));
        }
    }
    for word in variable("SPEC", String::new()).split(' ').filter_map(|word| word.strip_prefix('.'))
    {
        builder = builder.toml(word)?;
    }
    if let Some(decay) = words("average").pop() {
        builder = builder.callback(WeightAveraging::ema(decay.parse().unwrap()));
    }
    if let Some(scale) = words("setup_scale").pop() {
        builder = builder.callback(Rescale(scale.parse().unwrap()));
    }
    if let Some(step) = words("stop_at").pop() {
        builder = builder.callback(StopAt(step.parse().unwrap()));
    }
    if is_on("impatient") {
        builder = builder.callback(EarlyStopping::new("val_loss").min_delta(100.0).patience(1));
    }
    if let Some(norm) = words("first_clip").pop().filter(|_| fold == 1) {
        builder = builder.toml(&format!("gradient_clip_val={norm}"))?;
    }
    if fold == setting("faulty_fold", 1) {
        builder = builder.callback(script(inflict_faults));
    }
    builder.build()
}

fn training_data() -> Result<Box<dyn BatchSource<Batch = Batch>>> {
    let batch = setting("batch", 3);
    let samples = setting("samples", 18 * setting("ranks", 1));
    if let Some(path) = words("corpus").pop() {
        let read = |line: String, rng: &mut Rng| sample(line.parse().map_err(Error::invalid)?, rng);
        let loader = ShardLoader::new(TextLines::open([path])?, read);
        return Ok(Box::new(loader.batch_size(batch).shuffle(setting("buffer", 4))));
    }
    if is_on("stream") {
        let open = move |mut rng| Ok((0..samples).map(move |index| sample(index, &mut rng)));
        let loader = StreamLoader::new(open).batch_size(batch);
        return Ok(Box::new(loader.shuffle_buffer(setting("buffer", 4))));
    }
    let loader = DataLoader::new(from_fn(samples, sample)).batch_size(batch);
    Ok(Box::new(loader.shuffle(setting("shuffle", true))))
}

fn fit(trainer: &mut Trainer<Net>, net: &mut Net) -> Result<()> {
    let mut data = training_data()?;
    if is_on("lr_find") {
        trainer.lr_find(net, data.as_mut(), LrSweep::default().num_training(5))?;
    }
    let mut validation = crate::toy::loader(setting("validation", 4), 2);
    if is_on("validate_first") {
        trainer.validate(net, &mut validation)?;
    }
    let report = trainer.fit(net, data.as_mut(), &mut validation)?;
    // All ranks take part in gathering sharded weights.
    let weights = all_weights(net);
    if trainer.rank() == 0 {
        let count = net.counter.as_ref().map(|counter| counter.val().into_scalar::<i64>());
        let val_loss = report.metrics.get("val_loss");
        print!("{weights:?} {count:?} {val_loss:?} {}", report.progress.global_step);
    }
    Ok(())
}

/// Makes `folds` fits, each with a trainer of its own. Faults strike the one numbered `faulty_fold`.
/// With `second_fit`, the last trainer then fits again, and that fit is the one that `missing_later`
/// takes a sample from. The last rank ends with the status `exit`. Each fit has a new model, unless
/// `model` is `cloned` from the untrained first one, or `kept` from the fit before.
fn train() -> Result<()> {
    let folds = setting("folds", 1);
    let mut earlier = None;
    for fold in 1..=folds {
        let mut trainer = trainer(fold)?;
        let mut net = earlier.take().map_or_else(|| Net::new(trainer.device()), Ok)?;
        let untrained = net.clone();
        if fold > 1 {
            net.scale = setting("later_scale", net.scale);
        }
        fit(&mut trainer, &mut net)?;
        earlier = match setting("model", String::new()).as_str() {
            "cloned" => Some(untrained),
            "kept" => Some(net),
            _ => None,
        };
        if fold < folds {
            continue;
        }
        if is_on("second_fit") {
            let missing = setting("missing_later", usize::MAX);
            let samples = from_fn(18, move |index, rng| {
                ensure!(index != missing, "sample {index} is missing");
                sample(index, rng)
            });
            let mut net = Net::new(trainer.device())?;
            trainer.fit(&mut net, &mut DataLoader::new(samples).batch_size(3), ())?;
        }
        trainer.ranks().barrier()?;
        if trainer.rank() + 1 == trainer.world_size() && setting("exit", 0) != 0 {
            std::process::exit(setting("exit", 0));
        }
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
