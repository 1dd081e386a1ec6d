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

use crate::data::{self, Source};
use crate::optimization::{adapt, optimization, with_callbacks};
use crate::predictions;
use crate::settings::Settings;
use crate::task::Imported;

pub struct Job {
    stage: Stage,
    program: PathBuf,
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
        let (data, own_val_data) = data::splits(&data, stage)?;
        let val_data = val_data.or(own_val_data).map(|path| Source::open(&path)).transpose()?;
        Ok(Self { stage, program, data: Source::open(&data)?, val_data, output })
    }

    /// The checkpoints record the classes, so that other data later gets the same numbers.
    pub fn complete(&self, settings: &mut Settings) -> Result<()> {
        if settings.classes.is_empty() {
            settings.classes = self.data.class_names(settings)?;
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
            builder = with_callbacks(builder, &settings, self.val_data.is_some())?;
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
                if trainer.rank() == 0 { predictions::write(path, &batches) } else { Ok(()) }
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
        if let Some(best) = report.best_model_path.filter(|_| report.best_model_score.is_some()) {
            trainer.load_checkpoint(task, best)?;
        }
        let path = self.output.clone().unwrap_or_else(|| report.log_dir.join("model.safetensors"));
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
