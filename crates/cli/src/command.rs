use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Parser, ValueEnum};
use nilas_trainer::config::to_table;
use nilas_trainer::core::internal::{hyperparameters_of, warn};
use nilas_trainer::core::{
    Checkpoint, Error, FitReport, Metrics, Predict, Result, Resume, Stage, Task,
};
use nilas_trainer::{DataModule, Trainer, TrainerBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::parts::{print, run_program};
use crate::settings;

#[derive(Clone, Copy, ValueEnum)]
enum Command {
    /// Trains, or goes on with a run that has the same settings
    Fit,
    /// Evaluates on the validation data
    Validate,
    /// Evaluates on the test data
    Test,
    /// Predicts
    Predict,
    /// Writes the weights of --ckpt_path, sharded or not, as one safetensors file
    Join,
}

#[derive(Parser)]
#[command(about = None, long_about = None, rename_all = "snake_case")]
struct Arguments {
    command: Command,
    #[command(flatten)]
    flags: Flags,
    /// The file that join writes
    #[arg(long, value_name = "FILE", requires = "ckpt_path", required_if_eq("command", "join"))]
    output: Option<PathBuf>,
}

/// The flags that give a program's settings.
#[derive(Args)]
#[command(about = None, long_about = None, rename_all = "snake_case")]
pub struct Flags {
    /// A TOML file of settings, with the trainer's under [trainer]. A later one wins
    #[arg(long, short, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// One setting, such as trainer.max_epochs=3. It wins over the files
    #[arg(long, short, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The checkpoint to resume from or to evaluate. It gives the defaults of the program's settings, and none of the trainer's
    #[arg(long, value_name = "FILE")]
    ckpt_path: Option<PathBuf>,
    /// Prints the settings as a file for --config, and ends
    #[arg(long)]
    print_config: bool,
}

/// Reads the command line, runs `program` with it, and reports its error.
///
/// `S` is the program's own settings. They start from its `Default`, and become the run's
/// hyperparameters. To keep one out of those, such as a number of workers or a secret, mark it
/// `#[serde(skip_serializing)]`, and the struct `#[serde(default)]`.
pub fn main<S>(program: impl FnOnce(Cli<S>) -> Result<()>) -> ExitCode
where
    S: Default + Serialize + DeserializeOwned,
{
    run_program(|arguments: Arguments| {
        let stage = match (
            arguments.command,
            arguments.flags.ckpt_path.as_ref().zip(arguments.output.as_ref()),
        ) {
            (Command::Join, Some((checkpoint, output))) => {
                return Checkpoint::join(checkpoint, output);
            }
            (Command::Fit, None) => Stage::Fit,
            (Command::Validate, None) => Stage::Validate,
            (Command::Test, None) => Stage::Test,
            (Command::Predict, None) => Stage::Predict,
            _ => return Err(Error::invalid("--output goes with join, and with no other command")),
        };
        arguments.flags.run(stage, |_| Ok(()), program)
    })
}

impl Flags {
    /// Reads the settings, and runs `program` with them or prints them. `complete` may change them first,
    /// so that the run records what the program's own flags or its data have added.
    pub fn run<S: Default + Serialize + DeserializeOwned>(
        self,
        stage: Stage,
        complete: impl FnOnce(&mut S) -> Result<()>,
        program: impl FnOnce(Cli<S>) -> Result<()>,
    ) -> Result<()> {
        let Self { config, set, ckpt_path, print_config } = self;
        let stored = ckpt_path.as_deref().map(hyperparameters_of).transpose()?;
        let (mut settings, trainer) = settings::read::<S>(stored, &config, &set)?;
        complete(&mut settings)?;
        if print_config {
            return settings::to_file(&settings, trainer).map(|text| print(text.trim_end()));
        }
        program(Cli { stage, hyperparameters: to_table(&settings)?, settings, trainer, ckpt_path })
    }
}

/// What the user has asked for.
#[derive(Debug)]
pub struct Cli<S> {
    /// The command.
    pub stage: Stage,
    /// The program's settings.
    pub settings: S,
    hyperparameters: Map<String, Value>,
    trainer: Map<String, Value>,
    ckpt_path: Option<PathBuf>,
}

impl<S> Cli<S> {
    /// The checkpoint that the user has named.
    pub fn ckpt_path(&self) -> Option<&Path> {
        self.ckpt_path.as_deref()
    }

    /// Whether the user has given one of the trainer's settings this value.
    #[doc(hidden)]
    pub fn has_setting(&self, name: &str, value: impl Into<Value>) -> bool {
        self.trainer.get(name) == Some(&value.into())
    }

    /// Builds the trainer: the program's `defaults`, with the user's settings over them. See
    /// [`TrainerBuilder::build`] for what to do before it, and what after.
    pub fn trainer<T: Task>(&self, defaults: TrainerBuilder<T>) -> Result<Trainer<T>> {
        let builder = defaults.layers(|layers| {
            layers.add_table(self.trainer.clone());
            Ok(())
        })?;
        let builder = builder.program_settings(self.hyperparameters.clone());
        match self.ckpt_path.clone().filter(|_| self.stage == Stage::Fit) {
            Some(path) => builder.resume(Resume::From(path)).build(),
            None => builder.build(),
        }
    }

    /// Runs `fit`, `validate` or `test`, and prints the metrics. A program that predicts calls
    /// [`predict`](Self::predict) for that command.
    pub fn run<T: Task>(
        &self,
        trainer: &mut Trainer<T>,
        task: &mut T,
        data: &mut impl DataModule<Batch = T::Batch>,
    ) -> Result<()> {
        let metrics = match self.stage {
            Stage::Fit => return self.fit(trainer, task, data).map(drop),
            Stage::Validate => self.with_checkpoint(trainer).validate_with(task, data)?,
            Stage::Test => self.with_checkpoint(trainer).test_with(task, data)?,
            _ => return Err(Error::invalid("this program doesn't predict")),
        };
        if trainer.rank() == 0 {
            print_metrics(&metrics);
        }
        Ok(())
    }

    /// As [`run`](Self::run) for the command `fit`, and returns the report. The task is left with its
    /// last weights; [`Trainer::load_checkpoint`] gives it those of the report's `best_model_path`.
    pub fn fit<T: Task>(
        &self,
        trainer: &mut Trainer<T>,
        task: &mut T,
        data: &mut impl DataModule<Batch = T::Batch>,
    ) -> Result<FitReport> {
        if self.stage != Stage::Fit {
            return Err(Error::invalid("this program has only the command fit"));
        }
        let report = trainer.fit_with(task, data)?;
        if trainer.rank() == 0 {
            print_metrics(&report.metrics);
            if let Some((path, score)) =
                report.best_model_path.as_ref().zip(report.best_model_score)
            {
                print(format!("best_model_score = {score}\nbest_model_path = {}", path.display()));
            }
        }
        Ok(report)
    }

    /// Returns the predictions of the model in `--ckpt_path`.
    pub fn predict<T: Predict>(
        &self,
        trainer: &mut Trainer<T>,
        task: &mut T,
        data: &mut impl DataModule<Batch = T::Batch>,
    ) -> Result<Vec<T::Prediction>> {
        self.with_checkpoint(trainer).predict_with(task, data)
    }

    fn with_checkpoint<'a, T: Task>(&self, trainer: &'a mut Trainer<T>) -> &'a mut Trainer<T> {
        match &self.ckpt_path {
            // A fit has resumed from that checkpoint, and has trained on since.
            _ if self.stage == Stage::Fit => {}
            Some(path) => return trainer.with_checkpoint(path),
            None if trainer.rank() == 0 => {
                warn("there is no --ckpt_path, so the model has the weights that it starts with")
            }
            None => {}
        }
        trainer
    }
}

fn print_metrics(metrics: &Metrics) {
    metrics.iter().for_each(|(name, value)| print(format!("{name} = {value}")));
}
