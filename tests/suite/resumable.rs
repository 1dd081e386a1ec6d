//! A short run with all that has state in play, as a program that tests break and start again.

use std::process::Command;

use burn::module::Module;
use burn::nn::{BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::optim::AdamConfig;
use burn::optim::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::tensor::Tensor;
use nilas_core::*;
use nilas_data::{DataLoader, Dataset, from_fn};
use nilas_precision::{loss, nn::BatchNorm};
use nilas_tests::{Place, Suite, program};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::{all_weights, quiet, variable};
use crate::toy::{Batch, INPUTS, Points, script};

pub fn register(suite: &mut Suite) {
    suite.program(train);
}

/// A command for the run in `folder`, with these trainer settings.
///
/// Variables change it. `FAULTS` lists `step:rank:signal`, each of which a rank sends itself once at
/// the start of that step. `SAMPLES` and `WIDTH` size the data and the model, `BURN` takes Burn's
/// optimizer and scheduler, and `PLAIN` leaves out what draws or computes by batch.
pub fn command(folder: &str, settings: &str) -> Command {
    let mut command = program(train);
    command.env("FOLDER", folder).env("SETTINGS", settings);
    command
}

#[derive(Module, Debug)]
pub struct Net {
    first: Linear,
    norm: Option<BatchNorm>,
    dropout: Dropout,
    last: Linear,
}

impl Net {
    fn loss(&self, (inputs, targets, _): Batch) -> Tensor<1> {
        let hidden = self.norm.iter().fold(self.first.forward(inputs), |x, norm| norm.forward(x));
        loss::mse(self.last.forward(self.dropout.forward(hidden.tanh())).flatten(0, 1), targets)
    }
}

impl Task for Net {
    type Batch = Batch;

    fn training_step(&mut self, batch: Batch, context: &mut Context) -> Result<Tensor<1>> {
        let indices = nilas_precision::widen(batch.2.clone());
        let loss = self.loss(batch);
        context.log("loss", &loss).on_epoch(true);
        context.log("indices", indices.sum()).reduce_fx(Reduction::Sum);
        let overflows = context.progress().global_step == 3 && context.loss_scale() > 1.0;
        Ok(loss * if overflows { 1e9 } else { 1.0 })
    }

    fn validation_step(&mut self, batch: Batch, context: &mut Context) -> Result<()> {
        context.log("val_loss", self.loss(batch));
        // It improves three times, so the run stops early at its fifth check.
        context.log("val_score", (context.progress().global_step as f64).min(6.0));
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        let scheduler =
            ExponentialLrSchedulerConfig::new(0.05, 0.9).init().map_err(Error::invalid)?;
        Ok(match variable("BURN", false) {
            true => Optimization::new(Optimizer::burn(AdamConfig::new().build(), 0.05))
                .schedule(BurnSchedule::new(scheduler)),
            false => Optimization::new(AdamW::new(0.05))
                .schedule(Warmup::new(3).then(Plateau::new("val_score").patience(0))),
        })
    }

    fn on_train_epoch_start(&mut self, context: &mut Context) -> Result<()> {
        match context.progress().epoch {
            1 => self.first = self.first.clone().freeze(),
            2 => self.first = self.first.clone().unfreeze(),
            _ => {}
        }
        Ok(())
    }
}

fn inflict_faults(hook: &str, context: &mut Context, _: &mut Net) {
    let here = format!("{}:{}:", context.progress().global_step, context.rank());
    for fault in
        variable("FAULTS", String::new()).split(' ').filter(|_| hook == "on_train_batch_start")
    {
        let marker = format!("{}.{fault}", variable("FOLDER", String::new()));
        if let Some(signal) =
            fault.strip_prefix(&here).filter(|_| std::fs::create_dir(marker).is_ok())
        {
            for number in signal.split('+') {
                kill_process(getpid(), Signal::from_named_raw(number.parse().unwrap()).unwrap())
                    .unwrap();
                // The signal may be handled on another thread.
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        }
    }
}

/// Prints the final weights, and writes the samples that it reads to standard error.
fn train() -> nilas_tests::Result<()> {
    let folder = variable("FOLDER", String::new());
    let plain = variable("PLAIN", false);
    let folder = folder.strip_suffix("/*").map_or(LogDir::exactly(&folder), LogDir::new);
    let place = if variable("ON_GPU", false) { Place::Gpu } else { Place::Cpu };
    let builder = quiet(place, variable("RANKS", 1))
        .toml(
            "precision = 16\nmax_epochs = 9\naccumulate_grad_batches = 2\nval_check_interval = 4",
        )?
        .toml("enable_checkpointing = true\nlog_every_n_steps = 1")?
        .logger(CsvLogger::new(folder.clone()))
        .logger(JsonLinesLogger::new(folder.clone()))
        .logger(TensorBoardLogger::new(folder.clone()))
        .logger(HtmlReport::new(folder))
        .callback(script(inflict_faults))
        .callback(LearningRateMonitor::new())
        .callback(WeightAveraging::ema(0.5))
        .callback(EarlyStopping::new("val_score").mode(Mode::Max).patience(3))
        .callback(ModelCheckpoint::new().monitor("val_loss").save_top_k(2));
    let outcome =
        builder.toml(&variable("SETTINGS", String::new()))?.build().and_then(|mut trainer| {
            let device = trainer.device();
            let width = variable("WIDTH", 6);
            let mut net = Net {
                first: LinearConfig::new(INPUTS, width).init(device),
                norm: (!plain).then(|| BatchNormConfig::new(width).init(device).into()),
                dropout: DropoutConfig::new(if plain { 0.0 } else { 0.2 }).init(),
                last: LinearConfig::new(width, 1).init(device),
            };
            let data = from_fn(variable("SAMPLES", 30), |index, rng| {
                // In one write, so that the ranks' marks don't mingle.
                let mark = format!("<{index}>");
                eprint!("{mark}");
                Points(0).get(index, rng)
            });
            let mut data = DataLoader::new(data)
                .batch_size(3)
                .shuffle(true)
                .num_workers(variable("WORKERS", 0));
            trainer.fit(&mut net, &mut data, &mut crate::toy::loader(5, 2))?;
            if trainer.rank() == 0 {
                print!("{:?}", all_weights(&net));
            }
            Ok(())
        });
    outcome.map_err(|error| {
        eprintln!("error: {error}");
        std::process::exit(error.exit_status().into())
    })
}
