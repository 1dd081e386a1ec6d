//! Saves a run whose parameters are sharded. Each rank writes its part in the background, and rank 0
//! publishes the checkpoint at a later step boundary, once all have.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use nilas_kernels::AnyTensor;
use nilas_kernels::device::HostCopy;

use super::run::{Run, Unpublished};
use crate::persist::checkpoint::{Contents, Entries, Manifest, Snapshot};
use crate::persist::parts::{self, Parts};
use crate::persist::record::new_run_id;
use crate::persist::writer::{FileRequests, Part, PartWriter, folder_of};
use crate::sharding::Table;
use crate::{Result, Task, ensure};

/// Starts to write this rank's parts. Every rank must call it, once the previous checkpoint is on disk.
pub(super) fn start<T: Task>(
    run: &mut Run<T>,
    table: &Table,
    checkpoints: Vec<(Contents, Manifest, Entries)>,
    (files, is_resumable): (FileRequests, bool),
) -> Result<()> {
    let rank = run.context.rank();
    let store =
        run.saving.writer.store.as_ref().filter(|_| is_resumable).map(|store| store.folder.clone());
    let (store, unique): (Option<PathBuf>, _) =
        run.context.run.ranks.gather("where parts go", (store, new_run_id()))?.swap_remove(0);
    let (mut own, mut part_paths, mut snapshots) = (Vec::new(), Vec::new(), Vec::new());
    for (number, (contents, mut manifest, mut entries)) in checkpoints.into_iter().enumerate() {
        let (shards, shapes) = take_shards(&mut entries, table)?;
        let name = format!("{}{unique}-{number}", parts::folder_prefix(&manifest.run_id));
        let asked_for = files
            .save
            .iter()
            .filter(|(kind, _)| *kind == contents)
            .map(|(_, path)| folder_of(path));
        let folders: BTreeSet<_> = asked_for
            .chain(store.as_deref().filter(|_| contents == Contents::Everything))
            .collect();
        let paths_of = |place| {
            folders
                .iter()
                .map(|folder| parts::file_in(&folder.join(&name), place))
                .collect::<Vec<_>>()
        };
        part_paths.extend((0..table.group).flat_map(paths_of));
        if rank < table.group {
            let (names, tensors) = shards.into_iter().unzip();
            let paths = paths_of(rank);
            own.push(Part { names, copy: HostCopy::start(tensors)?, paths });
        }
        if rank == 0 {
            manifest.parts = Some(Parts { folder: name, shapes, checksums: Vec::new() });
            snapshots.push((contents, Snapshot::start(manifest, entries)?));
        }
    }
    run.saving.unpublished = Some(Unpublished {
        parts: PartWriter::start(own)?,
        part_paths,
        snapshots,
        files,
        is_resumable,
    });
    Ok(())
}

type Shapes = BTreeMap<String, Vec<usize>>;

/// Removes the shards from `entries`, and returns them with their whole shapes.
fn take_shards(entries: &mut Entries, table: &Table) -> Result<(Vec<(String, AnyTensor)>, Shapes)> {
    let mut shapes = Shapes::new();
    for (name, tensor) in &entries.tensors {
        if let Some(whole) = table.whole_shape_of_saved(name, &tensor.shape())? {
            shapes.insert(name.clone(), whole.to_vec());
        }
    }
    Ok((entries.tensors.extract_if(.., |(name, _)| shapes.contains_key(name)).collect(), shapes))
}

/// Has rank 0 start to write the checkpoint's main file, once all of its parts are on disk. Every rank
/// must call it. If parts are still being written, it either `waits` or leaves them to a later call.
pub(super) fn publish<T: Task>(run: &mut Run<T>, waits: bool) -> Result<()> {
    let ranks = run.context.run.ranks.clone();
    let Some(unpublished) = &run.saving.unpublished else { return Ok(()) };
    if !waits
        && ranks.gather("the state of the parts", unpublished.parts.is_finished())?.contains(&false)
    {
        return Ok(());
    }
    let Some(Unpublished { parts, part_paths, mut snapshots, files, is_resumable }) =
        run.saving.unpublished.take()
    else {
        return Ok(());
    };
    run.context.enter("the wait for a checkpoint's write", false);
    let all = ranks
        .gather("the parts of a checkpoint", parts.wait())?
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    if ranks.rank() > 0 {
        return Ok(());
    }
    // Otherwise checkpoints that can't be read would push out the ones that can.
    for path in &part_paths {
        ensure!(
            path.exists(),
            "rank 0 doesn't see {}; all machines must share the run's folder",
            path.display()
        );
    }
    for (number, (_, snapshot)) in snapshots.iter_mut().enumerate() {
        snapshot.set_checksums_of_parts(
            all.iter().filter_map(|own| own.get(number).cloned()).collect(),
        );
    }
    run.saving.writer.start(snapshots, files, is_resumable)
}
