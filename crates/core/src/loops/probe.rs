//! Runs `training_step` on a copy of the task before a fit, to see what the settings don't show: edited
//! code, and values that come from the environment or a file.
//!
//! The copy's trainable weights are fixed values. So the result is known before any checkpoint is
//! chosen, doesn't depend on how the weights were drawn, and covers paths that start at zero, as LoRA's
//! do. The step gets a context of its own, and nothing that it logs or asks for is kept.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use burn::module::{Module, ParamId};
use burn::tensor::{FloatDType, TensorData};
use nilas_kernels::device::runs_ahead;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::plan::Extent;
use super::run::{Run, Source};
use crate::api::weights::for_training;
use crate::base::mutex::lock;
use crate::base::panic::{guarded, try_quietly};
use crate::persist::loss_probe::LossProbe;
use crate::report::metrics::Scope;
use crate::{
    AnyTensor, Context, Error, Precision, Ranks, Result, Seed, Share, Stage, Stateful, Task,
    Tuning, Weights,
};

/// The first parameter of each task for which this process has reused a finished fit. Such a task
/// lacks what that fit's hooks would have left in its fields.
static SKIPPED_TASKS: Mutex<Vec<ParamId>> = Mutex::new(Vec::new());

pub(super) fn note_skipped_fit(task: &impl Module) {
    lock(&SKIPPED_TASKS).extend(Weights::listed(task).ids().next());
}

/// The batch that is probed.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct ProbedBatch {
    /// Which validation source it is the first batch of. `None` stands for the training data.
    validation: Option<usize>,
    hash: Option<u64>,
}

/// The data of a fit.
pub(super) struct FitData<'a, 'b, T: Task> {
    pub train: Source<'a, T>,
    pub validation: &'a mut [Source<'b, T>],
}

/// Probes the task, once the rest of its key is known. All ranks call it, since a step may need the
/// others' shards, and rank 0's result counts. It is `None` if the step can't be tried. The real step
/// reports any error in its turn.
pub(super) fn probe<T: Task>(run: &mut Run<T>, data: &mut FitData<T>) -> Result<Option<LossProbe>> {
    if run.runner.options.resume.is_none() {
        return Ok(None);
    }
    run.context.enter("the trial of training_step", false);
    let ranks = run.context.run.ranks.clone();
    let own = if ranks.rank() == 0 { choose_batch(run, data) } else { None };
    let Some(batch) = ranks.gather("the batch to try", own)?.swap_remove(0) else {
        return Ok(None);
    };

    // The first position has a made-up length, so that it holds for a run that is made longer.
    const ANY_LENGTH: u64 = 1000;
    let planned = [run.plan.epochs, run.plan.steps];
    let start = Position { planned: planned.map(|count| count.and(Some(ANY_LENGTH))), at: [0, 0] };
    let [epochs, steps] = planned.map(Option::unwrap_or_default);
    let end = Position { planned, at: [epochs.saturating_sub(1), steps] };
    let state = state_of(run.task);
    let mut results = BTreeMap::new();
    for (name, position) in
        [("the start".to_owned(), start), (format!("the end, {planned:?}"), end)]
    {
        let mut trial = None;
        // A step that fails may take gradients itself, as a VQGAN's does to weigh its losses.
        for tracks_gradients in [false, true] {
            trial = guarded(|| try_step(run, data, batch, position, tracks_gradients)).ok();
            put_state_back(run.task, state.as_ref())?;
            if trial.is_some() || run.sharding().is_some() {
                break;
            }
        }
        run.serve_other_ranks()?;
        let reads_position = trial.as_ref().is_some_and(|trial| trial.reads_position);
        // JSON has no NaN.
        let values = trial.map(|trial| trial.values);
        if let Some(values) = values.filter(|values| values.iter().all(|value| value.is_finite())) {
            results.insert(name, values);
        }
        // A term that is warmed up, or that starts later, shows only at the end.
        if !ranks.gather("the trial of training_step", reads_position)?[0] {
            break;
        }
    }
    if results.is_empty() {
        return Ok(None);
    }
    let conditions = conditions(run, batch);
    Ok(Some(LossProbe { conditions, tolerance: tolerance(run), results }))
}

type TaskState = (Value, HashMap<String, TensorData>);

/// It is `None` if the task keeps no state, or can't give it before its start hooks.
fn state_of(task: &mut impl Task) -> Option<TaskState> {
    let stateful = task.stateful()?;
    let read = || {
        let tensors = stateful.tensors().ok()?.into_iter();
        let tensors = tensors.map(|(name, tensor)| Some((name, tensor.into_data().ok()?)));
        Some((stateful.state().ok()?, tensors.collect::<Option<_>>()?))
    };
    try_quietly(read)?
}

/// The copy may share a part of the task's state, such as a queue in an `Arc`.
fn put_state_back(task: &mut impl Task, before: Option<&TaskState>) -> Result<()> {
    let changed = before.filter(|&before| state_of(task).as_ref() != Some(before));
    let Some(((state, tensors), stateful)) = changed.cloned().zip(task.stateful()) else {
        return Ok(());
    };
    guarded(|| stateful.restore(state).and_then(|()| stateful.restore_tensors(tensors)))
        .map_err(|error| error.context("the task's state, after the trial of training_step"))
}

/// The first batch of the first source that can be read twice. A stream of unknown length and contents
/// may be a pipe, whose batch would be lost to the run.
fn choose_batch<T: Task>(run: &Run<T>, data: &mut FitData<T>) -> Option<ProbedBatch> {
    let key = &run.saving.keys.current;
    if data.train.batch_count().is_some() || key.contents.is_some() {
        return Some(ProbedBatch { validation: None, hash: key.first_batch });
    }
    for (index, source) in data.validation.iter_mut().enumerate() {
        if source.batch_count().is_some() || key.validation_contents[index].is_some() {
            let hash = guarded(|| source.first_batch_hash(&first_batch_only(run))).ok()?;
            return Some(ProbedBatch { validation: Some(index), hash });
        }
    }
    None
}

fn first_batch_only<T: Task>(run: &Run<T>) -> Share {
    let mut share = run.share(("train", 0), Extent::default(), 0).of_rank(0, 1);
    share.end = 1;
    share
}

/// Where the step is told that the run is, in epochs and in steps.
#[derive(Clone, Copy)]
struct Position {
    planned: [Option<u64>; 2],
    at: [u64; 2],
}

struct Trial {
    /// The losses, and then the batch's weight.
    values: Vec<f64>,
    reads_position: bool,
}

fn try_step<T: Task>(
    run: &mut Run<T>,
    data: &mut FitData<T>,
    probed: ProbedBatch,
    position: Position,
    tracks_gradients: bool,
) -> Result<Trial> {
    let share = first_batch_only(run);
    let batch = match probed.validation {
        None => data.train.batches(&share)?.next(),
        Some(index) => data.validation[index].batches(&share)?.next(),
    };
    let batch = batch.transpose()?.and_then(|batch| Some((batch.data?, batch.samples)));
    let (batch, samples) = batch.ok_or_else(|| Error::failed("there is no first batch"))?;

    // What the step writes into the run's folders is thrown away too.
    let folder = tempfile::tempdir()?;
    let mut context = trial_context(run, position);
    context.run.log_dir = folder.path().to_owned();
    context.run.checkpoint_dir = folder.path().to_owned();
    let mut task = copy_with_fixed_weights(run)?;
    if !tracks_gradients {
        // Burn would keep the activations until the next backward pass.
        task = task.no_grad();
    }
    std::mem::swap(run.task, &mut task);
    std::mem::swap(&mut run.context, &mut context);
    let loss = guarded(|| {
        run.begin_batch(&share, 0, samples);
        let scope = run.compile_scope()?;
        let loss = run.call_step(("training_step", Scope::TrainBatch), |task, context| {
            let outcome = try_quietly(|| task.training_step(batch, context));
            outcome.unwrap_or_else(|| Err(Error::failed("training_step panicked")))
        })?;
        scope.end()?;
        Ok(loss)
    });
    std::mem::swap(run.task, &mut task);
    std::mem::swap(&mut run.context, &mut context);

    let mut values = Vec::new();
    for loss in context.outbox.probed_losses.take().into_iter().flatten().chain([loss?]) {
        values.extend(AnyTensor::from(loss.clone()).into_vec()?.into_iter().map(f64::from));
        if tracks_gradients {
            // This frees the activations.
            try_quietly(|| loss.backward());
        }
    }
    values.push(context.metrics.weight as f64);
    Ok(Trial { values, reads_position: context.outbox.depends_on_position.get() })
}

/// The context of a job of one rank, so that the result holds for any number of ranks.
fn trial_context<T: Task>(run: &Run<T>, position: Position) -> Context {
    let precision = Box::new(Unscaled(run.context.compute_dtype()));
    let device = run.runner.device.clone();
    let seed = run.runner.options.seed;
    let mut context = Context::new(Stage::Fit, Ranks::default(), precision, device, seed);
    context.stepper.sharding = run.sharding().cloned();
    context.outbox.probed_losses = Some(Vec::new());
    context.position.sanity_checking = true;
    context.position.batch_count = run.plan.train.count();
    [context.run.planned_epochs, context.run.planned_steps] = position.planned;
    let progress = &mut context.position.progress;
    [progress.epoch, progress.global_step] = position.at;
    progress.applied_updates = progress.global_step;
    progress.total_batches = progress.global_step;
    context
}

/// The run's compute type, without its loss scale.
struct Unscaled(FloatDType);

impl Precision for Unscaled {
    fn name(&self) -> &'static str {
        "of a trial"
    }

    fn compute_dtype(&self) -> FloatDType {
        self.0
    }
}

impl Stateful for Unscaled {}

fn copy_with_fixed_weights<T: Task>(run: &Run<T>) -> Result<T> {
    /// A prime, so that the rows of a matrix differ.
    const PERIOD: usize = 4093;
    let mut rng = Seed(0).rng();
    let noise: Vec<f32> = (0..PERIOD).map(|_| 2.0 * rng.uniform() - 1.0).collect();
    let device = run.runner.device.clone().without_autodiff();
    // A clone would share its running statistics with the task.
    let mut copy = for_training(run.task.valid());
    let trainable = Weights::listed(&copy).trainable();
    let mut fixed = Vec::new();
    for (path, weight) in trainable.iter() {
        let whole = run.whole_shape(path, weight);
        // Activations keep their size through such matrices, and a vector may be a norm's gain.
        let (mean, spread) = match whole.as_slice() {
            [rows, columns, ..] => {
                let inputs = whole.num_elements() as f32 / ((rows * columns) as f32).sqrt();
                (0.0, (3.0 / inputs).sqrt())
            }
            _ => (0.5, 0.25),
        };
        let sharding = run.sharding().filter(|sharding| sharding.has(path));
        let first = sharding.map_or(0, |sharding| sharding.table.cut(&whole).values.start);
        let offset = (xxh3_64(path.as_bytes()) % PERIOD as u64) as usize;
        let values = noise.iter().cycle().skip((offset + first) % PERIOD);
        let values = values.take(weight.shape().num_elements()).map(|value| mean + spread * value);
        let values = TensorData::new(values.collect::<Vec<f32>>(), weight.shape());
        fixed.push(AnyTensor::from_data(values, &device)?);
    }
    trainable.replace(&mut copy, fixed)?;
    Ok(copy)
}

fn conditions<T: Task>(run: &Run<T>, batch: ProbedBatch) -> u64 {
    let device = if runs_ahead(&run.runner.device) {
        // Burn's random draws may differ between models of GPU.
        let name = crate::gpu::describe(0).map(|gpu| gpu.name).unwrap_or_default();
        json!([name, Tuning::current().tf32])
    } else {
        json!(std::env::consts::ARCH)
    };
    let weights = Weights::listed(run.task);
    let starting = &run.saving.keys.current.latest_task().weights;
    // A clone of the untrained task has the same ids, and lacks nothing.
    let was_skipped = weights.ids().next().is_some_and(|id| lock(&SKIPPED_TASKS).contains(&id))
        && !starting.trained_earlier(&weights).is_empty();
    let trainable = weights.trainable();
    let conditions = json!([
        env!("CARGO_PKG_VERSION"),
        device,
        run.context.stepper.precision().name(),
        run.runner.options.compile.name(),
        batch.validation,
        batch.hash,
        starting.hash_without(&trainable.iter().map(|(path, _)| path).collect()),
        was_skipped,
    ]);
    xxh3_64(conditions.to_string().as_bytes())
}

/// Another machine, or another choice of kernels, sums in another order.
fn tolerance<T: Task>(run: &Run<T>) -> f64 {
    match run.context.compute_dtype() {
        FloatDType::F16 | FloatDType::BF16 => 2e-2,
        _ if runs_ahead(&run.runner.device) => 2e-3,
        _ => 1e-4,
    }
}
