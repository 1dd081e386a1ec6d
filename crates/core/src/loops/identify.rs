//! Works out the key of the run that is starting.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::options::Limit;
use super::probe::{self, FitData};
use super::run::{Run, Source};
use crate::api::weights::Switches;
use crate::base::json::flatten;
use crate::base::panic::guarded;
use crate::base::random;
use crate::optim::optimization::Member;
use crate::optim::probe::probe_schedule;
use crate::persist::decision::StartingRun;
use crate::persist::format_1::{self, Identity, Keys};
use crate::persist::key::{KEY_REVISION, PRECISION, Program, RunKey, TRAINING_DATA, TaskKey};
use crate::persist::starting_weights::StartingWeights;
use crate::{Effect, Error, Interval, Result, Seed, Task, Weights};

/// Whether what costs time to find out is wanted: the weights, the first batch and behaviour.
fn is_thorough<T: Task>(run: &Run<T>) -> bool {
    run.runner.options.resume.is_some() && run.context.rank() == 0
}

/// Sets the run's keys, once the ranks have agreed on them.
pub(super) fn identify<T: Task>(run: &mut Run<T>, data: &mut FitData<T>) -> Result<()> {
    let FitData { train, validation } = data;
    let options = &run.runner.options;
    let mut key = RunKey { revision: KEY_REVISION, task: task_key(run)?, ..RunKey::default() };
    key.data.insert(TRAINING_DATA, train.identity());
    key.data.insert_fields("the training data's ", &train.settings());
    options.describe(&mut key, run.context.world_size());

    let precision = run.context.stepper.precision();
    key.adjustable.insert(PRECISION, precision.name());
    key.adjustable.insert_fields("the precision's ", &precision.settings());
    for (source, number) in validation.iter().zip(1..) {
        key.adjustable.insert(format!("validation data {number}"), source.identity());
        key.adjustable.insert_fields(&format!("validation data {number}'s "), &source.settings());
    }
    let mut facts: Vec<_> = [
        &key.task.shapes,
        &key.data,
        &key.task.hyperparameters,
        &key.task.optimizers,
        &key.adjustable,
    ]
    .into_iter()
    .flat_map(|facts| facts.lines())
    .collect();
    facts.push(format!("{} validation sources", validation.len()));
    run.context.run.ranks.check_agree(facts)?;

    describe_callbacks(run, &mut key);
    if is_thorough(run) {
        key.program = Program::running();
        key.is_seeded = random::is_seeded() || options.seed != Seed(0);
        let device =
            if nilas_kernels::device::runs_ahead(&run.runner.device) { "a GPU" } else { "the CPU" };
        key.drawn_on = format!("{device} in {}", precision.name());
        // This comes first, since fits are counted by their settings alone.
        key.repetition = count_repetition(&key)?;
        key.first_batch = first_batch(run, *train)?;
        run.context.enter("the hashing of the data", false);
        key.contents = guarded(|| train.contents())?;
        for source in validation.iter_mut() {
            key.validation_contents.push(guarded(|| source.contents())?);
        }
    }
    let format_1 = format_1_identity(run, *train, validation)?;
    run.saving.keys = Keys { current: key, format_1 };
    run.saving.keys.current.task.probe = probe::probe(run, data)?;
    reseed(run);
    Ok(())
}

/// Adds what `setup` has changed of the task, if that hook `has_body` on any rank.
pub(super) fn identify_after_setup<T: Task>(
    run: &mut Run<T>,
    data: &mut FitData<T>,
    has_body: bool,
) -> Result<()> {
    if !run.context.run.ranks.gather("whether setup has a body", has_body)?.contains(&true) {
        return Ok(());
    }
    run.saving.keys.current.task_after_setup = Some(task_key(run)?);
    let probe = probe::probe(run, data)?;
    let key = &mut run.saving.keys.current;
    key.latest_task_mut().probe = probe;
    key.task_after_setup.take_if(|task| *task == key.task);
    reseed(run);
    Ok(())
}

/// Burn's generator can't be put back after a probe. So it is seeded here, with or without a probe, and
/// the start hooks draw the same either way. `setup` gets the seed that it has in the other stages.
pub(super) fn reseed<T: Task>(run: &Run<T>) {
    let purpose = if run.course.is_set_up { "after setup" } else { "weights" };
    run.runner.device.seed(run.runner.options.seed.derive(purpose, 0).0);
}

pub(super) fn first_batch<T: Task>(run: &mut Run<T>, train: Source<T>) -> Result<Option<u64>> {
    run.context.enter("the wait for a batch", false);
    let share = run.share(("train", 0), run.plan.train, 0);
    guarded(|| train.first_batch_hash(&share))
        .map_err(|error: Error| error.context("epoch 0, step 0"))
}

pub(super) fn starting_run<T: Task>(run: &Run<T>) -> StartingRun {
    let stopping = |effect| match effect {
        Effect::Stopping(settings) => Some(settings),
        Effect::None | Effect::Training(_) | Effect::Saving(_) => None,
    };
    StartingRun {
        key: RunKey::default(),
        limits: run.plan.limits.clone(),
        callbacks: run
            .runner
            .callbacks
            .iter()
            .map(|callback| stopping(callback.effect()))
            .collect(),
        is_set_up: run.course.is_set_up,
    }
}

/// How many fits with an equal key this process has begun. Starting weights are left out, since
/// they may be drawn anew on each start.
fn count_repetition(key: &RunKey) -> Result<u32> {
    /// Tells apart fits that differ only in what the trainer can't see, such as those of k folds.
    static BEGUN: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());
    let task = TaskKey { weights: StartingWeights::default(), ..key.task.clone() };
    let stable = RunKey { task, monitoring: Default::default(), ..key.clone() };
    let mut begun = BEGUN.lock().unwrap_or_else(PoisonError::into_inner);
    let count = begun.entry(xxh3_64(&serde_json::to_vec(&stable)?)).or_default();
    *count += 1;
    Ok(*count - 1)
}

fn describe_callbacks<T: Task>(run: &Run<T>, key: &mut RunKey) {
    let mut counts = [0; 3];
    for callback in &run.runner.callbacks {
        let (kind, role, facts, settings) = match callback.effect() {
            Effect::None => continue,
            Effect::Training(settings) => (0, "training", &mut key.method, settings),
            Effect::Stopping(settings) => (1, "stopping", &mut key.monitoring, settings),
            Effect::Saving(settings) => (2, "saving", &mut key.monitoring, settings),
        };
        if !settings.is_null() {
            counts[kind] += 1;
            facts.insert_fields(&format!("{role} callback {}'s ", counts[kind]), &settings);
        }
    }
}

fn task_key<T: Task>(run: &Run<T>) -> Result<TaskKey> {
    let mut key = TaskKey::default();
    let weights = Weights::of(run.task);
    for (path, weight) in weights.iter() {
        key.shapes.insert(
            format!("the shape of {path}"),
            format!("{:?}", run.whole_shape(path, weight).as_slice()),
        );
        if !weight.is_require_grad() {
            key.frozen.insert(format!("the freezing of {path}"), "on");
        }
    }
    for (path, weight) in weights.discrete() {
        key.shapes
            .insert(format!("the shape of {path}"), format!("{:?}", weight.shape().as_slice()));
    }
    for (is_on, number) in Switches::of(run.task).flags().iter().zip(1..) {
        if !is_on {
            key.frozen.insert(format!("the evaluation mode of layer {number}"), "on");
        }
    }
    key.hyperparameters.insert_fields("", &run.hyperparameters());
    let (members, is_manual) = run.task.configure_optimizers()?.into_parts();
    key.optimizers.insert("manual optimization", is_manual);
    for (index, mut member) in members.into_iter().enumerate() {
        member.shard_table = run.sharding().map(|sharding| sharding.table.clone());
        describe_optimizer(&member, &weights, &mut key);
        if is_thorough(run) {
            probe(run, index, member, &mut key)?;
        }
    }
    if is_thorough(run) {
        key.weights = StartingWeights::of(&weights.without_floats(|path, _| run.is_sharded(path)))?;
        key.weights.extend(&run.runner.sharded_starting_weights);
        key.weights.mark_loaded(&Weights::listed(run.task));
    }
    Ok(key)
}

fn group_title(member: &Member, group: usize) -> String {
    if group == 0 { member.title() } else { format!("group {group} of {}", member.title()) }
}

fn describe_optimizer(member: &Member, weights: &Weights, key: &mut TaskKey) {
    let own = weights.clone().filter_floats(|path, weight| member.accepts(path, weight));
    let groups = member.groups_of(&own);
    for (group, optimizer) in member.optimizers().enumerate() {
        let title = group_title(member, group);
        key.optimizers.insert_fields(&format!("{title}'s "), &optimizer.settings());
        let paths = own.iter().zip(&groups).filter(|(_, of)| **of == group);
        let paths: Vec<_> = paths.map(|((path, _), _)| path).collect();
        if paths.len() < weights.iter().len() {
            let hash = xxh3_64(paths.join("\n").as_bytes()) as u32;
            key.optimizers.insert(
                format!("{title}'s choice of parameters"),
                format!("{} ({hash:08x})", paths.len()),
            );
        }
    }
    if let Some((algorithm, limit)) = member.clip {
        let clip = format!("{} {limit}", algorithm.name());
        key.optimizers.insert(format!("{}'s clip", member.title()), clip);
    }
    if let Some(schedule) = &member.schedule {
        let prefix = format!("{}'s schedule's ", member.title());
        let settings = schedule.settings().unwrap_or(json!({ "kind": "one of the program's" }));
        key.optimizers.insert_fields(&prefix, &settings);
        key.optimizers.insert(
            format!("{prefix}interval"),
            if member.interval == Interval::Epoch { "epoch" } else { "step" },
        );
    }
}

/// Adds what the optimizers and the schedule of `member` do, where they don't show their settings.
fn probe<T: Task>(run: &Run<T>, index: usize, member: Member, key: &mut TaskKey) -> Result<()> {
    /// The length that a schedule is tried with, so that a run that is made longer gives the same rates.
    const ANY_LENGTH: u64 = 1 << 20;
    /// The ticks that are tried of a run whose length isn't known.
    const FIRST_TICKS: u64 = 1024;
    for (group, optimizer) in member.optimizers().enumerate() {
        let title = group_title(&member, group);
        key.updates.extend(optimizer.behaviour().map(|weights| (title, weights)));
    }
    let title = format!("{}'s schedule", member.title());
    let lr = crate::optim::schedule::reference_rate(&member.base_rates());
    let Some(mut schedule) = member.schedule.filter(|schedule| schedule.settings().is_none())
    else {
        return Ok(());
    };
    let planned = if member.interval == Interval::Epoch { run.plan.epochs } else { run.plan.steps };
    let ticks = planned.unwrap_or(FIRST_TICKS);
    let mut hashes = BTreeMap::new();
    for (count, hash) in probe_schedule(schedule.as_mut(), lr, Some(ANY_LENGTH), ticks) {
        hashes.insert(format!("the first {count}"), hash);
    }
    let (members, _) = run.task.configure_optimizers()?.into_parts();
    if let Some(mut schedule) = members.into_iter().nth(index).and_then(|member| member.schedule)
        && let Some((count, hash)) = probe_schedule(schedule.as_mut(), lr, planned, ticks).pop()
    {
        hashes.insert(format!("the first {count} of {ticks}"), hash);
    }
    key.rates.insert(title, hashes);
    Ok(())
}

/// The run as format 1 wrote it down, to be compared with runs that are stored in that format.
fn format_1_identity<T: Task>(
    run: &Run<T>,
    train: Source<T>,
    validation: &[Source<T>],
) -> Result<Identity> {
    /// That format numbered all of a process's fits.
    static FITS: AtomicU32 = AtomicU32::new(0);
    let options = &run.runner.options;
    let mut identity = Identity::default();
    for (path, weight) in Weights::listed(run.task).iter() {
        identity.substance.insert(
            format!("the shape of {path}"),
            format!("{:?}", run.whole_shape(path, weight).as_slice()),
        );
    }
    identity.substance.insert("the training data".into(), train.identity());
    identity.substance.insert("the seed".into(), options.seed.0.to_string());
    for (name, value) in flatten(&run.hyperparameters()) {
        identity.hyperparameters.insert(name, value.to_string());
    }
    let (members, _) = run.task.configure_optimizers()?.into_parts();
    let optimizers = members.iter().flat_map(Member::optimizers);
    let optimizers = optimizers.map(|optimizer| format_1::optimizer_text(&optimizer.settings()));
    let validation: Vec<_> = validation.iter().map(|source| source.identity()).collect();
    let length = (options.max_epochs, options.max_steps, options.min_epochs, options.min_steps);
    let settings = [
        ("fit", FITS.fetch_add(1, Ordering::Relaxed).to_string()),
        ("precision", run.context.stepper.precision().name().to_owned()),
        ("optimizers", optimizers.collect::<Vec<_>>().join("; ")),
        ("length", format!("{length:?}")),
        ("clipping", format!("{:?}", (options.gradient_clip_val, options.gradient_clip_algorithm))),
        (
            "validation",
            format!(
                "{:?}",
                (validation, options.val_check_interval, options.check_val_every_n_epoch)
            ),
        ),
    ];
    identity.settings.extend(settings.map(|(name, value)| (name.to_owned(), value)));
    for (name, limit) in [
        ("accumulation", Limit::Batches(options.accumulate_grad_batches)),
        ("training batches", options.overfit_batches.unwrap_or(options.limit_train_batches)),
    ] {
        let both = [limit, limit.on_all(run.context.world_size())];
        identity.shared_out.insert(name.into(), both.map(|limit| format!("{limit:?}")));
    }
    Ok(identity)
}
