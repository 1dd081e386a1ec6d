use std::cell::RefCell;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use nilas_core::internal::check_tied_adapters;
use nilas_core::{
    BatchSource, FitReport, LrCurve, LrSweep, Metrics, PerRank, Predict, Ranks, Result, Runner,
    Sources, Stage, Task, Tuning,
};
use nilas_precision::internal::{check_sync_batchnorm, has_only_f32_weights};
use nilas_precision::{PrecisionMode, prepare, release};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::data_module::Reloading;
use crate::{DataModule, Loader, TrainerBuilder};

type Source<'a, T> = &'a mut dyn BatchSource<Batch = <T as Task>::Batch>;

/// Trains and runs tasks of type `T` on one rank of a job.
pub struct Trainer<T> {
    pub(crate) runner: Runner<T>,
    pub(crate) precision: StepPrecision,
    pub(crate) use_distributed_sampler: bool,
    pub(crate) reload_every: u64,
}

impl<T: Task> Trainer<T> {
    /// Starts from Lightning's defaults.
    pub fn builder() -> TrainerBuilder<T> {
        TrainerBuilder::new()
    }

    /// Trains `task` in place. `validation` is `()`, `&mut loader`, or [several](Sources).
    /// [`Runner::fit`] gives the order of the hooks.
    pub fn fit(
        &mut self,
        task: &mut T,
        train: Source<T>,
        mut validation: impl Sources<T::Batch>,
    ) -> Result<FitReport> {
        let precision = self.precision;
        let mut train = self.shard(train);
        let validation = self.shard_all(&mut validation);
        self.runner.with_placed(task, |runner, task| {
            check_tied_adapters(task).map_err(|error| runner.ranks.abort(error))?;
            in_precision(runner, task, precision, |runner, task| {
                // A start hook may attach adapters too.
                runner.prepare_again = Some(Box::new(move |task| {
                    check_tied_adapters(task)?;
                    precision.prepare(task)
                }));
                runner.fit(task, &mut train, validation)
            })
        })
    }

    /// One epoch of `validation_step`. Returns what was logged.
    pub fn validate(&mut self, task: &mut T, mut data: impl Sources<T::Batch>) -> Result<Metrics> {
        let data = self.shard_all(&mut data);
        self.in_precision(task, |runner, task| runner.validate(task, data))
    }

    /// One epoch of `test_step`. Returns what was logged.
    pub fn test(&mut self, task: &mut T, mut data: impl Sources<T::Batch>) -> Result<Metrics> {
        let data = self.shard_all(&mut data);
        self.in_precision(task, |runner, task| runner.test(task, data))
    }

    /// Each batch's prediction, in the order of the dataset, on every rank.
    pub fn predict(&mut self, task: &mut T, data: Source<T>) -> Result<Vec<T::Prediction>>
    where
        T: Predict,
    {
        let mut data = self.shard(data);
        self.in_precision(task, |runner, task| runner.predict(task, &mut data))
    }

    /// [`fit`](Self::fit), on a data module.
    pub fn fit_with(
        &mut self,
        task: &mut T,
        data: &mut impl DataModule<Batch = T::Batch>,
    ) -> Result<FitReport> {
        self.with_module(data, Stage::Fit, |trainer, data| {
            let train = data.train_dataloader()?;
            let validation = data.val_dataloaders()?;
            let module = &RefCell::new(data);
            let every = trainer.reload_every;
            let reloading = |place, loader: Loader<T::Batch>| Reloading {
                module,
                place,
                every,
                reloads: 0,
                loader,
            };
            let validation = validation
                .into_iter()
                .enumerate()
                .map(|(place, loader)| reloading(Some(place), loader));
            trainer.fit(task, &mut reloading(None, train), validation.collect::<Vec<_>>())
        })
    }

    /// [`validate`](Self::validate), on a data module.
    pub fn validate_with(
        &mut self,
        task: &mut T,
        data: &mut impl DataModule<Batch = T::Batch>,
    ) -> Result<Metrics> {
        self.with_module(data, Stage::Validate, |trainer, data| {
            trainer.validate(task, data.val_dataloaders()?)
        })
    }

    /// [`test`](Self::test), on a data module.
    pub fn test_with(
        &mut self,
        task: &mut T,
        data: &mut impl DataModule<Batch = T::Batch>,
    ) -> Result<Metrics> {
        self.with_module(data, Stage::Test, |trainer, data| {
            trainer.test(task, data.test_dataloaders()?)
        })
    }

    /// [`predict`](Self::predict), on a data module.
    pub fn predict_with(
        &mut self,
        task: &mut T,
        data: &mut impl DataModule<Batch = T::Batch>,
    ) -> Result<Vec<T::Prediction>>
    where
        T: Predict,
    {
        self.with_module(data, Stage::Predict, |trainer, data| {
            trainer.predict(task, &mut data.predict_dataloader()?)
        })
    }

    /// Has the next `validate`, `test` or `predict` evaluate this checkpoint, as Lightning's `ckpt_path`
    /// does: `trainer.with_checkpoint(best).test(&mut task, &mut loader)`. It is
    /// [loaded](Self::load_checkpoint) after `setup`, so that nothing which that hook loads replaces it.
    pub fn with_checkpoint(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.runner.with_checkpoint(path);
        self
    }

    /// Gives `task` what earned a checkpoint its score; see [`Runner::load_checkpoint`]. Every rank calls it.
    pub fn load_checkpoint(&mut self, task: &mut T, path: impl AsRef<Path>) -> Result<()> {
        self.runner.load_checkpoint(task, path)
    }

    /// Runs `work`, such as an export, once on rank 0 with the whole model, whether or not that is
    /// sharded; see [`Runner::with_whole_model`]. Every rank calls it.
    pub fn with_whole_model<R: Serialize + DeserializeOwned>(
        &self,
        task: &T,
        work: impl FnOnce(&T) -> Result<R>,
    ) -> Result<R> {
        self.runner.with_whole_model(task, work)
    }

    /// Finds a learning rate; see [`Runner::lr_find`].
    pub fn lr_find(&mut self, task: &mut T, train: Source<T>, sweep: LrSweep) -> Result<LrCurve> {
        let mut train = self.shard(train);
        self.in_precision(task, |runner, task| runner.lr_find(task, &mut train, sweep))
    }

    /// Finds the largest batch size that fits; see [`Runner::scale_batch_size`].
    pub fn scale_batch_size<S: BatchSource<Batch = T::Batch>>(
        &mut self,
        task: &mut T,
        most: usize,
        source: impl FnMut(usize) -> Result<S>,
    ) -> Result<usize> {
        self.in_precision(task, |runner, task| runner.scale_batch_size(task, most, source))
    }

    /// Where this rank computes, with autodiff.
    pub fn device(&self) -> &Device {
        &self.runner.device
    }

    /// This process's number, from 0. Leave the writing of results to rank 0.
    pub fn rank(&self) -> usize {
        self.runner.ranks.rank()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.runner.ranks.world_size()
    }

    /// The collectives, for work outside the loops.
    pub fn ranks(&self) -> &Ranks {
        &self.runner.ranks
    }

    fn shard<'a>(&self, source: Source<'a, T>) -> Box<dyn BatchSource<Batch = T::Batch> + 'a> {
        match self.use_distributed_sampler || self.world_size() == 1 {
            true => Box::new(source),
            false => Box::new(PerRank(source)),
        }
    }

    fn shard_all<'a>(
        &self,
        sources: &'a mut impl Sources<T::Batch>,
    ) -> Vec<Box<dyn BatchSource<Batch = T::Batch> + 'a>> {
        sources.list().into_iter().map(|source| self.shard(source)).collect()
    }

    fn in_precision<R>(
        &mut self,
        task: &mut T,
        work: impl FnOnce(&mut Runner<T>, &mut T) -> Result<R>,
    ) -> Result<R> {
        let precision = self.precision;
        self.runner.with_placed_for_evaluation(task, |runner, task| {
            in_precision(runner, task, precision, work)
        })
    }

    fn with_module<M: DataModule, R>(
        &mut self,
        data: &mut M,
        stage: Stage,
        work: impl FnOnce(&mut Self, &mut M) -> Result<R>,
    ) -> Result<R> {
        let attempt = || {
            if self.runner.ranks.local_rank() == 0 {
                data.prepare_data().map_err(|error| error.context("prepare_data"))?;
            }
            self.runner.ranks.barrier()?;
            data.setup(stage)?;
            let value = work(self, data)?;
            data.teardown(stage).map(|()| value)
        };
        attempt().map_err(|error| self.runner.ranks.abort(error))
    }
}

/// The precision of a trainer's steps.
#[derive(Clone, Copy)]
pub(crate) struct StepPrecision {
    pub mode: PrecisionMode,
    /// Whether steps run on a GPU and through the compiler.
    pub is_compiled: bool,
}

impl StepPrecision {
    fn prepare<T: Task>(self, task: &mut T) -> Result<()> {
        if self.is_compiled && !self.mode.converts_weights() && has_only_f32_weights(task) {
            return Ok(());
        }
        prepare(task, self.mode)
    }

    /// Burn attaches no adapter to a weight that is prepared, so a start hook gets the plain model.
    /// After `setup`, a model with weights of other types than `f32` stays prepared, since a hook
    /// couldn't run it otherwise.
    fn release_for_hook<T: Task>(self, task: &mut T, is_setup: bool) -> bool {
        let releases = self.mode != PrecisionMode::F32 && (is_setup || has_only_f32_weights(task));
        if releases {
            release(task, self.mode);
        }
        releases
    }
}

/// Runs `work` while the task, which has been placed, is prepared for the precision.
fn in_precision<T: Task, R>(
    runner: &mut Runner<T>,
    task: &mut T,
    precision: StepPrecision,
    work: impl FnOnce(&mut Runner<T>, &mut T) -> Result<R>,
) -> Result<R> {
    let syncs = if runner.options.sync_batchnorm { check_sync_batchnorm(task) } else { Ok(()) };
    syncs.and_then(|()| precision.prepare(task)).map_err(|error| runner.ranks.abort(error))?;
    runner.prepare_again = Some(Box::new(move |task| precision.prepare(task)));
    runner.release =
        Some(Box::new(move |task, is_setup| precision.release_for_hook(task, is_setup)));
    // Only for this call, since another trainer of the process may have another precision.
    let use_fp8 = |is_on: bool| {
        let mut tuning = Tuning::current();
        tuning.fp8 = is_on;
        tuning.install();
    };
    use_fp8(precision.mode == PrecisionMode::Fp8Mixed);
    let outcome = work(runner, task);
    use_fp8(false);
    release(task, precision.mode);
    outcome
}
