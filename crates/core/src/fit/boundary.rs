//! What ranks decide together between steps.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{Run, train};
use crate::collective::gather;
use crate::{Checkpoint, Error, Result, Task, Weights, files};

/// Pools the ranks' requests to stop and to save, and acts on them.
pub(super) fn agree<T: Task>(run: &mut Run<T>) -> Result<()> {
    let own = std::mem::take(&mut run.context.requests);
    let (mut save, mut remove) = (BTreeSet::new(), BTreeSet::new());
    for requests in gather(run.runner.collective.as_mut(), "requests to stop or save", own)? {
        run.stop_reason = run.stop_reason.take().or(requests.stop);
        save.extend(requests.save);
        remove.extend(requests.remove);
    }
    if save.is_empty() {
        return Ok(());
    }
    train::settle(run)?;
    if run.context.rank == 0 {
        write_checkpoints(run, &save)?;
        for path in remove {
            match std::fs::remove_file(&path) {
                Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
                    tracing::warn!("can't remove the old checkpoint {}: {cause}", path.display());
                }
                _ => {}
            }
        }
    }
    // No rank goes on as though the checkpoint were there before it is.
    gather(run.runner.collective.as_mut(), "a checkpoint", ()).map(drop)
}

fn write_checkpoints<T: Task>(run: &mut Run<T>, paths: &BTreeSet<PathBuf>) -> Result<()> {
    let (optimizer, moments) = run.updater.state()?;
    let mut states = BTreeMap::from([
        ("seed".to_owned(), run.runner.options.seed.0.into()),
        ("optimizer".to_owned(), optimizer),
        ("precision".to_owned(), run.runner.precision.state()?),
    ]);
    for (name, callback) in
        run.runner.callbacks.iter_mut().filter_map(|callback| callback.stateful())
    {
        let twins = states.keys().filter(|key| key.starts_with(&format!("{name}."))).count();
        states.insert(format!("{name}.{twins}"), callback.state()?);
    }
    let checkpoint = Checkpoint::new(
        run.context.progress,
        run.task.hyperparameters(),
        states,
        &Weights::of(run.task),
        moments,
    )?;
    let mut written: Option<&PathBuf> = None;
    for path in paths {
        // Checkpoints are replaced and never changed, so equal ones can share their bytes.
        if written.is_none_or(|first| {
            files::publish(path, |draft| std::fs::hard_link(first, draft)).is_err()
        }) {
            checkpoint.write(path)?;
        }
        written = Some(path);
    }
    Ok(())
}

/// Fails if the ranks' trainable weights differ in any bit.
pub(super) fn compare_weights<T: Task>(run: &mut Run<T>) -> Result<Option<u64>> {
    if run.context.world_size == 1 {
        return Ok(None);
    }
    let own = Weights::of(run.task).trainable().checksum()?;
    let checksums = gather(run.runner.collective.as_mut(), "the final weights", own)?;
    match checksums.iter().position(|checksum| *checksum != checksums[0]) {
        None => Ok(Some(own)),
        Some(rank) => Err(Error::failed(format!(
            "ranks 0 and {rank} ended with different weights; does a hook change them on some ranks only?"
        ))),
    }
}
