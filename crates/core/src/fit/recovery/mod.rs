//! Checkpoints that are written as a fit goes, and going on from them.

mod identity;
mod signals;
mod state;
mod store;
mod writer;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use identity::Identity;
pub(super) use signals::Arrivals;
use state::Saved;
use store::{Outset, Store};
pub(super) use writer::{Orders, answer_signals, await_writer, check_writer, save, save_alone};

use super::{Limit, Run, Source, start};
use crate::{Checkpoint, Error, LogDir, Result, Task, Weights};

/// Where a fit starts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// At the newest whole checkpoint of the same run, if there is one.
    #[default]
    Auto,
    /// At step 0, in a folder that holds no run.
    Never,
    /// At this checkpoint; once the run has saved one of its own, at that.
    From(PathBuf),
}

impl FromStr for Resume {
    type Err = Error;

    /// `auto`, `never`, or a path.
    fn from_str(text: &str) -> Result<Self> {
        Ok(match text {
            "auto" => Self::Auto,
            "never" => Self::Never,
            path => Self::From(path.into()),
        })
    }
}

#[derive(Default)]
pub(super) struct Recovery {
    identity: Identity,
    /// On rank 0, if the run keeps checkpoints to resume from.
    store: Option<Store>,
    /// On every rank, if it does.
    signals: Option<signals::Listener>,
    writer: Option<std::thread::JoinHandle<Result<Option<Store>>>>,
    saved_at: Duration,
}

impl Recovery {
    pub fn arrivals(&self) -> Arrivals {
        self.signals.as_ref().map(signals::Listener::take).unwrap_or_default()
    }

    pub fn is_due(&self, elapsed: Duration, interval: Duration) -> bool {
        elapsed.saturating_sub(self.saved_at) >= interval
    }
}

/// A checkpoint whose weights the task has taken, and whose other state is still to be restored.
pub(super) struct Resumption {
    path: PathBuf,
    checkpoint: Checkpoint,
    saved: Saved,
}

fn identify<T: Task>(run: &Run<T>, train: Source<T>, validation: &[Source<T>]) -> Result<Identity> {
    /// Tells apart fits that one program makes with the same settings, such as those of k folds.
    static FITS: AtomicU32 = AtomicU32::new(0);
    let (options, mut identity) = (&run.runner.options, Identity::default());
    let weights = Weights::listed(run.task);
    let shapes = weights.iter().map(|(path, weight)| {
        (format!("the shape of {path}"), format!("{:?}", weight.shape().as_slice()))
    });
    identity.substance.extend(shapes.chain([
        ("the training data".into(), train.identity()),
        ("the seed".into(), options.seed.0.to_string()),
    ]));
    let hyperparameters = run.task.hyperparameters();
    let hyperparameters = crate::logger::flatten(&hyperparameters).into_iter();
    identity.hyperparameters.extend(hyperparameters.map(|(name, value)| (name, value.to_string())));

    let validation: Vec<_> = validation.iter().map(|source| source.identity()).collect();
    let settings = [
        ("fit", FITS.fetch_add(1, Ordering::Relaxed).to_string()),
        ("precision", run.context.precision.name().to_owned()),
        ("optimizers", run.task.configure_optimizers()?.describe()),
        (
            "length",
            format!(
                "{:?}",
                (options.max_epochs, options.max_steps, options.min_epochs, options.min_steps)
            ),
        ),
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
        let of_all = match limit {
            Limit::Batches(each) => Limit::Batches(each.saturating_mul(run.context.world_size)),
            other => other,
        };
        identity.shared_out.insert(name.into(), [limit, of_all].map(|limit| format!("{limit:?}")));
    }
    Ok(identity)
}

/// Takes the run's folders. If there is a checkpoint to go on from, takes its weights and sizes.
pub(super) fn open<T: Task>(
    run: &mut Run<T>,
    train: Source<T>,
    validation: &[Source<T>],
) -> Result<Option<Resumption>> {
    run.recovery.identity = identify(run, train, validation)?;
    let Identity { substance, hyperparameters, settings, .. } = &run.recovery.identity;
    let facts = substance
        .iter()
        .chain(hyperparameters)
        .chain(settings.get_key_value("optimizers"))
        .chain(settings.get_key_value("validation"));
    run.context
        .ranks
        .check_agree(facts.map(|(name, value)| format!("{value} as {name}")).collect())?;
    if run.runner.options.resume.is_none() {
        return Ok(None);
    }
    run.recovery.signals = Some(signals::Listener::new()?);
    run.runner.fits += 1;
    let mut found = None;
    if run.context.rank == 0 {
        let (options, loggers) = (&run.runner.options, &mut run.runner.loggers);
        let location =
            loggers.location().unwrap_or_else(|| LogDir::exactly(&options.default_root_dir));
        let (store, checkpoint) =
            Store::open(&location, run.runner.fits, options, &run.recovery.identity)?;
        loggers.settle_in(&store.log_dir);
        (run.recovery.store, found) = (Some(store), checkpoint);
    }
    let path = found.as_ref().map(|(path, _)| path.clone());
    let Some(path) = run.context.ranks.gather("where to resume", path)?.swap_remove(0) else {
        return Ok(None);
    };
    let read = || {
        Checkpoint::read(&path)
            .map_err(|error| error.context("every rank must see rank 0's checkpoint"))
    };
    let checkpoint = found.map_or_else(read, |(_, checkpoint)| Ok(checkpoint))?;
    let is_named = matches!(run.runner.options.resume, Some(Resume::From(_)));
    let saved = Saved::of(&checkpoint).and_then(|saved| {
        run.recovery.identity.check(&saved.identity, !is_named)?;
        checkpoint.load_weights(run.task)?;
        saved.switches.apply(run.task);
        Ok(saved)
    });
    let saved =
        saved.map_err(|error| error.context(format!("can't resume from {}", path.display())))?;
    run.inherited = Some(saved.sizes);
    start::plan(run, train, validation)?;
    Ok(Some(Resumption { path, checkpoint, saved }))
}

/// After `on_fit_start`: restores the rest, and takes the logs back to where the run goes on from.
pub(super) fn begin<T: Task>(run: &mut Run<T>, resumption: Option<Resumption>) -> Result<()> {
    let mut own_marks = None;
    if let Some(Resumption { path, checkpoint, mut saved }) = resumption {
        own_marks = Some((std::mem::take(&mut saved.run_id), std::mem::take(&mut saved.log_marks)));
        // Burn's optimizers and schedulers panic on state that isn't theirs.
        let restored = catch_unwind(AssertUnwindSafe(|| state::restore(run, &checkpoint, saved)));
        let restored = restored.map_err(Error::from_panic).flatten();
        restored.map_err(|error| {
            Error::invalid(format!("can't resume from {}: {error}", path.display()))
        })?;
        run.context.resumed_from = Some(path);
        run.recovery.saved_at = run.context.elapsed;
    }
    let mut store = run.recovery.store.take();
    let is_named = matches!(run.runner.options.resume, Some(Resume::From(_)));
    let outset = store.as_mut().map(|store| match own_marks {
        Some((id, log_marks)) if id == store.record.id || !is_named => {
            store.record.id = id;
            Outset { log_marks, ..Outset::default() }
        }
        _ => store.record.outset.clone().unwrap_or_default(),
    });
    let Outset { log_marks, states } = outset.unwrap_or_default();
    let states = run.context.ranks.gather("the folder's first state", states)?.swap_remove(0);
    let states = state::file_states(run, states)?;
    let Some(mut store) = store else { return Ok(()) };
    // What follows a finished fit in its logs is another stage's.
    if run.has_work() {
        run.runner.loggers.rewind(log_marks)?;
    }
    let goes_on =
        run.context.resumed_from.as_ref().is_some_and(|path| path.starts_with(&store.folder));
    store.record.outset = match goes_on {
        true => None,
        false => Some(Outset { log_marks: run.runner.loggers.marks()?, states }),
    };
    run.recovery.store.insert(store).begin()?;
    // Weights, and AdamW's two moments.
    let bytes: usize = Weights::listed(run.task)
        .iter()
        .map(|(_, weight)| 3 * 4 * weight.shape().num_elements())
        .sum();
    Ok(nilas_kernels::internal::HostCopy::reserve(bytes, &run.runner.device)?)
}
