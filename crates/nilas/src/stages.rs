//! `nilas fit`, `validate`, `test` and `predict`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use nilas_cli::Cli;
use nilas_cli::parts::print;
use nilas_pytorch::{Input, Program, Value};
use nilas_trainer::core::files::check_writable;
use nilas_trainer::core::internal::warn;
use nilas_trainer::core::{ensure, gpu};
use nilas_trainer::prelude::*;

use crate::data::{Source, Splits};
use crate::optimization::{adapt, optimization, with_callbacks};
use crate::predictions;
use crate::settings::Settings;
use crate::task::Imported;

pub struct Job {
    stage: Stage,
    program: PathBuf,
    splits: Splits,
    data: Source,
    val_data: Option<Source>,
    output: Option<PathBuf>,
}

impl Job {
    pub fn new(
        stage: Stage,
        program: PathBuf,
        data: PathBuf,
        val_data: Option<PathBuf>,
        output: Option<PathBuf>,
    ) -> Result<Self> {
        ensure!(
            stage == Stage::Fit || val_data.is_none(),
            "--val_data goes with fit. Use --data here"
        );
        ensure!(
            stage != Stage::Predict || output.is_some(),
            "predict needs --output, such as predictions.safetensors"
        );
        if let Some(output) = &output {
            ensure!(
                matches!(stage, Stage::Fit | Stage::Predict),
                "--output goes with fit and predict"
            );
            check_output(output, &[&program, &data, val_data.as_ref().unwrap_or(&data)])?;
        }
        let splits = Splits::find(&data)?;
        let val_data = match val_data {
            Some(path) => Some(Splits::find(&path)?.of(Stage::Validate)?),
            None => splits.optional(Stage::Validate).filter(|_| stage == Stage::Fit),
        };
        let val_data = val_data.map(|paths| Source::open(&paths)).transpose()?;
        Ok(Self {
            stage,
            program,
            data: Source::open(&splits.of(stage)?)?,
            splits,
            val_data,
            output,
        })
    }

    /// The checkpoints record the classes, so that other data later gets the same numbers.
    pub fn complete(&self, settings: &mut Settings) -> Result<()> {
        if settings.classes.is_empty() && self.stage != Stage::Predict {
            let own = self.data.class_names(settings)?;
            settings.classes = match self.splits.optional(Stage::Fit) {
                _ if self.stage == Stage::Fit || own.is_empty() => own,
                Some(training) => Source::open(&training)?.class_names(settings)?,
                // Data that lacks a class would shift the numbers of the others.
                None => {
                    return Err(Error::invalid(format!(
                        "the targets have names, such as {:?}, and no checkpoint tells their numbers. Give --ckpt_path, or list all the names in order with --set classes=[…]",
                        own[0]
                    )));
                }
            };
        }
        optimization(settings).map(drop)
    }

    pub fn run(&self, cli: &Cli<Settings>) -> Result<()> {
        let settings = Arc::new(cli.settings.clone());
        // The graph has none of the user's code, so nothing can break the promise that replay needs.
        let can_replay = !cli.has_setting("accelerator", "cpu")
            && !["shard_parameters", "sync_batchnorm"]
                .iter()
                .any(|name| cli.has_setting(name, true))
            && gpu::count().is_ok_and(|count| count > 0);
        let mut builder =
            Trainer::builder().compile(if can_replay { Compile::Replay } else { Compile::Auto });
        if self.stage == Stage::Fit {
            builder = with_callbacks(
                builder,
                &settings,
                self.val_data.is_some() && !cli.has_setting("limit_val_batches", 0),
            )?;
        }
        let mut trainer = cli.trainer(builder)?;
        let program = Program::open(&self.program, trainer.device())?;
        if self.stage != Stage::Fit || self.val_data.is_some() {
            program.check_evaluation()?;
        }
        let mut loaders =
            Loaders { job: self, settings: settings.clone(), inputs: program.inputs().to_vec() };
        let mut task = Imported { model: adapt(program, &settings)?, settings };
        match (self.stage, &self.output) {
            (Stage::Fit, _) => self.fit(cli, &mut trainer, &mut task, &mut loaders),
            (Stage::Predict, Some(path)) => {
                let batches = cli.predict(&mut trainer, &mut task, &mut loaders)?;
                if trainer.rank() == 0 {
                    predictions::write(path, &batches, &task.settings.classes)?;
                    print(format!("predictions = {}", path.display()));
                }
                Ok(())
            }
            _ => cli.run(&mut trainer, &mut task, &mut loaders),
        }
    }

    fn fit(
        &self,
        cli: &Cli<Settings>,
        trainer: &mut Trainer<Imported>,
        task: &mut Imported,
        loaders: &mut Loaders,
    ) -> Result<()> {
        if let (Err(problem), 0) = (task.model.check_training(), trainer.rank()) {
            warn(problem.to_string());
        }
        let report = cli.fit(trainer, task, loaders)?;
        match (&report.best_model_path, report.best_model_score) {
            (Some(best), Some(_)) => trainer.load_checkpoint(task, best)?,
            (Some(last), None) if trainer.rank() == 0 => {
                print(format!("checkpoint = {}", last.display()))
            }
            _ => {}
        }
        let path = self.output.clone().unwrap_or_else(|| default_output(&report.log_dir));
        trainer.with_whole_model(task, |task| task.model.export(&path))?;
        if trainer.rank() == 0 {
            print(format!("weights = {}", path.display()));
        }
        Ok(())
    }
}

struct Loaders<'a> {
    job: &'a Job,
    settings: Arc<Settings>,
    inputs: Vec<Input>,
}

impl DataModule for Loaders<'_> {
    type Batch = Vec<Value>;

    fn train_dataloader(&mut self) -> Result<Loader<Vec<Value>>> {
        self.job.data.loader(&self.inputs, &self.settings, Stage::Fit)
    }

    fn val_dataloaders(&mut self) -> Result<Vec<Loader<Vec<Value>>>> {
        let source = if self.job.stage == Stage::Fit {
            self.job.val_data.as_ref()
        } else {
            Some(&self.job.data)
        };
        source
            .into_iter()
            .map(|source| source.loader(&self.inputs, &self.settings, Stage::Validate))
            .collect()
    }

    fn test_dataloaders(&mut self) -> Result<Vec<Loader<Vec<Value>>>> {
        Ok(vec![self.job.data.loader(&self.inputs, &self.settings, Stage::Test)?])
    }

    fn predict_dataloader(&mut self) -> Result<Loader<Vec<Value>>> {
        self.job.data.loader(&self.inputs, &self.settings, Stage::Predict)
    }
}

/// A fit that keeps no folder of its own ends in the user's, whose files it must not replace.
fn default_output(folder: &Path) -> PathBuf {
    let (mut path, mut number) = (folder.join("model.safetensors"), 1);
    while path.exists() && !folder.join("run.json").exists() {
        number += 1;
        path = folder.join(format!("model-{number}.safetensors"));
    }
    path
}

/// Fails before any work is done if the result couldn't be written, or would replace a file that is read.
pub fn check_output(output: &Path, read: &[&PathBuf]) -> Result<()> {
    let name = output.display();
    ensure!(
        output.extension().is_some_and(|own| own == "safetensors"),
        "--output {name} must end in .safetensors"
    );
    let is_same = |path: &&PathBuf| {
        path.canonicalize().is_ok_and(|own| output.canonicalize().is_ok_and(|other| own == other))
    };
    ensure!(!read.iter().any(is_same), "--output would overwrite {name}, which is also read");
    check_writable(
        output.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")),
    )
}
