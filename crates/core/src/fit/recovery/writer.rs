//! Writes checkpoints in the background, one set at a time.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::state::Pooled;
use super::store::Store;
use super::{Arrivals, signals, state};
use crate::checkpoint::{Contents, Snapshot};
use crate::fit::Run;
use crate::{Error, Result, Task, files};

/// What the ranks have asked for at one step boundary.
#[derive(Default)]
pub(in crate::fit) struct Orders {
    pub save: BTreeSet<(Contents, PathBuf)>,
    /// Deleted once the others are whole.
    pub remove: BTreeSet<PathBuf>,
    /// Whether one to resume from is due, even if no other is asked for.
    pub resumable: bool,
}

/// Every rank calls it. The step waits only for an earlier write, and for the copy to be queued.
pub(in crate::fit) fn save<T: Task>(run: &mut Run<T>, orders: Orders) -> Result<()> {
    if orders.save.is_empty() && !(orders.resumable && run.recovery.signals.is_some()) {
        return Ok(());
    }
    run.settle()?;
    let whole = run.recovery.signals.is_some()
        || orders.save.iter().any(|(contents, _)| *contents == Contents::Everything);
    let pooled = Pooled::of_all(run, whole)?;
    run.recovery.saved_at = run.context.elapsed;
    if run.context.rank == 0 { start(run, orders, Some(pooled), true) } else { Ok(()) }
}

/// For a rank that has failed. It may be in the middle of a step, so the run doesn't resume from these.
pub(in crate::fit) fn save_alone<T: Task>(run: &mut Run<T>, orders: Orders) -> Result<()> {
    if !orders.save.is_empty() {
        let own = Pooled::of_one(run)?;
        start(run, orders, own, false)?;
    }
    join(run)
}

fn start<T: Task>(
    run: &mut Run<T>,
    orders: Orders,
    mut pooled: Option<Pooled>,
    resumable: bool,
) -> Result<()> {
    join(run)?;
    let store = run.recovery.store.clone().filter(|_| resumable);
    let mut kinds: BTreeSet<_> = orders.save.iter().map(|(contents, _)| *contents).collect();
    kinds.extend(store.as_ref().map(|_| Contents::Everything));
    let capture = |contents| {
        Ok((contents, state::capture(run, pooled.take_if(|_| contents == Contents::Everything))?))
    };
    let snapshots = kinds.into_iter().rev().map(capture).collect::<Result<Vec<_>>>()?;
    let writer = std::thread::Builder::new().name("nilas-checkpoint".into());
    run.recovery.writer = Some(writer.spawn(move || write(snapshots, &orders, store))?);
    Ok(())
}

/// The one to resume from comes last, so that every file that it knows of is there.
fn write(
    snapshots: Vec<(Contents, Snapshot)>,
    orders: &Orders,
    mut store: Option<Store>,
) -> Result<Option<Store>> {
    for (contents, snapshot) in snapshots {
        let (checkpoint, mut twin) = (snapshot.finish()?, None::<PathBuf>);
        // Checkpoints are replaced and never changed, so equal ones can share their bytes.
        let mut write = |path: &Path| match twin.replace(path.to_owned()) {
            Some(twin)
                if files::publish(path, |draft| std::fs::hard_link(&twin, draft)).is_ok() =>
            {
                Ok(())
            }
            _ => checkpoint.write(path),
        };
        orders
            .save
            .iter()
            .filter(|(kind, _)| *kind == contents)
            .try_for_each(|(_, path)| write(path))?;
        if let Some(store) = store.as_mut().filter(|_| contents == Contents::Everything) {
            store.add(write)?;
        }
    }
    let replaced = |path: &&PathBuf| orders.save.iter().any(|(_, saved)| saved == *path);
    orders.remove.iter().filter(|path| !replaced(path)).for_each(|path| files::remove(path));
    Ok(store)
}

fn join<T: Task>(run: &mut Run<T>) -> Result<()> {
    if let Some(writer) = run.recovery.writer.take() {
        run.context.enter("the wait for a checkpoint's write", false);
        let store = writer.join().map_err(Error::from_panic)??;
        run.recovery.store = store.or(run.recovery.store.take());
    }
    Ok(())
}

/// Fails if the last write has.
pub(in crate::fit) fn check_writer<T: Task>(run: &mut Run<T>) -> Result<()> {
    if run.recovery.writer.as_ref().is_some_and(|writer| writer.is_finished()) {
        join(run)
    } else {
        Ok(())
    }
}

/// Returns on every rank once all checkpoints are on disk.
pub(in crate::fit) fn await_writer<T: Task>(run: &mut Run<T>) -> Result<()> {
    join(run)?;
    run.context.ranks.gather("a checkpoint", ()).map(drop)
}

/// Follows the checkpoint that the signals asked for.
pub(in crate::fit) fn answer_signals<T: Task>(run: &mut Run<T>, arrivals: Arrivals) -> Result<()> {
    if arrivals.ending > 0 {
        // Once one rank has reported the end, the others may be ended at any moment.
        join(run)?;
        run.runner.loggers.close()?;
        await_writer(run)?;
        return Err(Error::interrupted(arrivals.ending as u8, run.context.progress.global_step));
    }
    if arrivals.save {
        await_writer(run)?;
        if run.context.rank == 0 {
            signals::requeue();
        }
    }
    Ok(())
}
