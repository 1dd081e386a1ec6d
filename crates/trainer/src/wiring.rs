//! From the settings to a rank's runner.

use burn::tensor::FloatDType;
use nilas_core::internal::warn;
use nilas_core::{
    Compile, CsvLogger, Effect, HtmlReport, Limit, LogDir, ModelCheckpoint, ModelSummary,
    NonFiniteGuard, Precision, Profiler, ProgressBar, Ranks, Result, Resume, Runner, Task,
    TensorBoardLogger, ValCheckInterval, ensure, gpu,
};
use nilas_distributed::{Group, Job};
use nilas_precision::{MixedPrecision, PrecisionMode};

use crate::builder::Settings;
use crate::trainer::StepPrecision;
use crate::{Trainer, TrainerBuilder};

impl<T: Task> TrainerBuilder<T> {
    /// Checks the settings and the hardware, and starts the ranks.
    ///
    /// With several ranks the program is executed afresh for each, and this call returns only in
    /// those; see [`Job::launch`]. So check the input before it, and build the model after it.
    pub fn build(mut self) -> Result<Trainer<T>> {
        self.add_defaults()?;
        self.shorten_for_development();
        let mut settings = self.settings;
        settings.options.check()?;
        let precision = settings.build_precision()?;
        let gpus = settings.hardware.chosen_gpus()?;
        let is_compiled = gpus.is_some() && settings.options.compile != Compile::Off;
        let group = settings.launch(gpus, is_compiled)?;
        settings.options.job_id = group.job_id();
        settings.options.is_restart = group.restarts() > 0;
        // What an earlier start of this job saved is its own.
        if settings.options.is_restart && settings.options.resume == Some(Resume::Never) {
            settings.options.resume = Some(Resume::Auto);
        }
        settings.tuning.install();
        group.device().seed(settings.options.seed.0);

        let mut runner = Runner::new(group.device());
        runner.options = settings.options;
        runner.precision = precision;
        runner.ranks = Ranks::clone(&group);
        runner.callbacks = self.callbacks;
        self.loggers.into_iter().for_each(|logger| runner.add_logger(logger));
        Ok(Trainer {
            runner,
            precision: StepPrecision { mode: settings.precision, is_compiled },
            use_distributed_sampler: !settings.own_data_per_rank,
            reload_every: settings.reload_every,
        })
    }

    fn add_defaults(&mut self) -> Result<()> {
        let Self { settings, callbacks, loggers, extra_loggers } = self;
        let saves = callbacks.iter().any(|callback| matches!(callback.effect(), Effect::Saving(_)));
        for (name, asked) in [
            ("a logger", settings.logging == Some(true) || loggers.len() + extra_loggers.len() > 0),
            ("checkpoints", settings.checkpointing == Some(true) || saves),
            ("enable_progress_bar", settings.progress_bar == Some(true)),
            ("enable_model_summary", settings.model_summary == Some(true)),
            ("profiler", settings.profiler),
            ("detect_anomaly", settings.detect_anomaly),
            ("fast_dev_run", settings.fast_dev_run > 0),
        ] {
            ensure!(!(settings.barebones && asked), "barebones rules out {name}");
        }
        if settings.barebones {
            settings.options.num_sanity_val_steps = Some(0);
        }
        let is_on = |switch: Option<bool>| switch.unwrap_or(!settings.barebones);
        if settings.log_dir.is_some() && !(is_on(settings.logging) && loggers.is_empty()) {
            warn(
                "log_dir has no effect: it is for the default loggers, which this trainer doesn't have",
            );
        }
        let mut folder = LogDir::new(&settings.options.default_root_dir);
        if let Some(mirror) = &settings.options.mirror {
            ensure!(is_on(settings.checkpointing), "a mirror needs enable_checkpointing");
            folder = LogDir::exactly(mirror.folder());
            settings.options.default_root_dir = mirror.folder().to_owned();
        }
        let folder = settings.log_dir.clone().unwrap_or(folder);
        if is_on(settings.logging) && loggers.is_empty() {
            loggers.push(Box::new(CsvLogger::new(folder.clone())));
            loggers.push(Box::new(TensorBoardLogger::new(folder.clone())));
            loggers.push(Box::new(HtmlReport::new(folder.clone())));
        }
        loggers.append(extra_loggers);
        loggers.iter_mut().for_each(|logger| logger.use_default_location(&folder));
        if is_on(settings.model_summary) {
            callbacks.push(Box::new(ModelSummary::new()));
        }
        if is_on(settings.progress_bar) {
            callbacks.push(Box::new(ProgressBar::new()));
        }
        if is_on(settings.checkpointing) && !saves {
            callbacks.push(Box::new(ModelCheckpoint::new()));
        }
        if is_on(settings.checkpointing) {
            settings.options.resume.get_or_insert_default();
        }
        if settings.profiler {
            callbacks.push(Box::new(Profiler::new()));
        }
        if settings.detect_anomaly {
            callbacks.push(Box::new(NonFiniteGuard::new().immediate(true)));
        }
        Ok(())
    }

    fn shorten_for_development(&mut self) {
        let batches = self.settings.fast_dev_run;
        let options = &mut self.settings.options;
        if batches > 0 {
            [options.limit_train_batches, options.limit_val_batches] = [Limit::Batches(batches); 2];
            [options.limit_test_batches, options.limit_predict_batches] =
                [Limit::Batches(batches); 2];
            options.max_epochs = Some(1);
            options.max_steps = None;
            options.max_time = None;
            options.val_check_interval = ValCheckInterval::Epoch;
            options.check_val_every_n_epoch = Some(1);
            options.num_sanity_val_steps = Some(0);
            options.overfit_batches = None;
            options.resume = None;
            self.loggers.clear();
            self.callbacks.retain(|callback| !callback.monitors());
        }
    }
}

impl Settings {
    fn build_precision(&self) -> Result<Box<dyn Precision>> {
        let Some(scaler) = self.scaler.clone() else { return Ok(self.precision.build()) };
        ensure!(
            self.precision == PrecisionMode::F16Mixed,
            "a loss scaler is for 16-mixed, not {}",
            self.precision
        );
        Ok(Box::new(MixedPrecision::f16(scaler)?))
    }

    fn launch(&self, gpus: Option<Vec<usize>>, is_compiled: bool) -> Result<Group> {
        let is_fp8 = self.precision == PrecisionMode::Fp8Mixed;
        ensure!(
            !is_fp8 || is_compiled,
            "fp8-mixed needs a GPU, and compile = \"auto\" or \"replay\"; use the precision bf16-mixed"
        );
        for &index in gpus.iter().flatten() {
            let description = gpu::describe(index)?;
            description.require(self.precision.compute_dtype())?;
            if is_fp8 {
                description.require_fp8()?;
            }
            ensure!(
                !self.options.bf16_gradients || description.require(FloatDType::BF16).is_ok(),
                "{} has no bf16, so it can't take bf16_gradients",
                description.name
            );
        }
        let job = gpus.clone().map_or(Job::cpu(self.hardware.devices.unwrap_or(1)), Job::gpus);
        let job = job.num_nodes(self.nodes.unwrap_or(1));
        let mut job = job.engine(self.engine).max_restarts(self.max_restarts);
        if let Some(timeout) = self.timeout {
            job = job.timeout(timeout);
        }
        let group = job.launch()?;
        if group.rank() == 0 {
            let ranks = group.world_size();
            let place = self.hardware.describe(gpus.as_deref())?;
            tracing::info!(
                "{ranks} rank{} in {} on {place}",
                if ranks == 1 { "" } else { "s" },
                self.precision
            );
            let is_half =
                matches!(self.precision.compute_dtype(), FloatDType::F16 | FloatDType::BF16);
            if is_half && !is_compiled {
                warn(format!(
                    "{} computes in half precision only in a compiled step on a GPU. This run \
                     computes in f32, and only rounds weights and their gradients",
                    self.precision
                ));
            }
        }
        Ok(group)
    }
}
