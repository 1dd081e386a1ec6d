//! Writes checkpoints in the background, one set at a time.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use nilas_kernels::device::HostCopy;
use serde::{Deserialize, Serialize};

use super::checkpoint::{Contents, Manifest, Snapshot};
use super::mirror::Mirror;
use super::parts;
use super::store::Store;
use crate::files::atomic;
use crate::{Error, Result};

/// The files that the ranks have asked for at one step boundary.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct FileRequests {
    pub save: BTreeSet<(Contents, PathBuf)>,
    /// Deleted once the others are whole.
    pub remove: BTreeSet<PathBuf>,
}

#[derive(Default)]
pub(crate) struct Writer {
    /// On rank 0, if the run keeps checkpoints to resume from.
    pub store: Option<Store>,
    /// On rank 0, once it is open.
    pub mirror: Option<Arc<dyn Mirror>>,
    /// Of the run whose unused parts it removes.
    pub run_id: String,
    thread: Option<JoinHandle<Result<Option<Store>>>>,
}

impl Writer {
    /// Starts writing the files, and if `is_resumable`, a checkpoint to resume from.
    pub fn start(
        &mut self,
        snapshots: Vec<(Contents, Snapshot)>,
        files: FileRequests,
        is_resumable: bool,
    ) -> Result<()> {
        self.wait()?;
        let store = self.store.clone().filter(|_| is_resumable);
        let thread = std::thread::Builder::new().name("nilas-checkpoint".into());
        let mirror = self.mirror.clone();
        let run_id = self.run_id.clone();
        self.thread = Some(thread.spawn(move || {
            let store = write(snapshots, &files, store)?;
            let paths = files.save.iter().map(|(_, path)| path).chain(&files.remove);
            let folders = paths
                .map(|path| folder_of(path))
                .chain(store.iter().map(|store| store.folder.as_path()));
            folders
                .collect::<BTreeSet<_>>()
                .into_iter()
                .for_each(|folder| remove_unused_parts(folder, &run_id));
            mirror.map_or(Ok(()), |mirror| mirror.update()).map(|()| store)
        })?);
        Ok(())
    }

    /// Waits for the write under way, if there is one.
    pub fn wait(&mut self) -> Result<()> {
        if let Some(thread) = self.thread.take()
            && let Some(store) = thread.join().map_err(Error::from_panic)??
        {
            self.store = Some(store);
        }
        Ok(())
    }

    /// Waits until the mirror, if there is one, has all that was written. Later calls do nothing.
    pub fn finish_mirror(&mut self) -> Result<()> {
        let Some(mirror) = self.mirror.take() else { return Ok(()) };
        let written = self.wait();
        mirror.finish().and(written)
    }

    /// Fails if the last write has.
    pub fn check(&mut self) -> Result<()> {
        if self.thread.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(()) }
    }
}

/// The one to resume from comes last, so that every file that it knows of is there.
fn write(
    snapshots: Vec<(Contents, Snapshot)>,
    files: &FileRequests,
    mut store: Option<Store>,
) -> Result<Option<Store>> {
    for (contents, snapshot) in snapshots {
        let checkpoint = snapshot.finish()?;
        let mut twin = None::<PathBuf>;
        // Checkpoints are replaced and never changed, so equal ones can share their bytes.
        let mut write = |path: &Path| match twin.replace(path.to_owned()) {
            Some(twin)
                if atomic::publish(path, |draft| std::fs::hard_link(&twin, draft)).is_ok() =>
            {
                Ok(())
            }
            _ => checkpoint.write(path),
        };
        for (_, path) in files.save.iter().filter(|(kind, _)| *kind == contents) {
            write(path)?;
        }
        if let Some(store) = store.as_mut().filter(|_| contents == Contents::Everything) {
            store.add(write)?;
        }
    }
    for path in &files.remove {
        if files.save.iter().all(|(_, saved)| saved != path) {
            atomic::remove(path);
        }
    }
    Ok(store)
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Removes the run's parts in `folder` that no checkpoint there names, whatever that is called by now.
pub(crate) fn remove_unused_parts(folder: &Path, run_id: &str) {
    parts::remove_unused(folder, run_id, || {
        let mut in_use = BTreeSet::new();
        for entry in std::fs::read_dir(folder).ok()? {
            let path = entry.ok()?.path();
            match Manifest::read(&path) {
                Ok(manifest) => in_use.extend(manifest.parts.map(|parts| parts.folder)),
                // It may be readable another time.
                Err(_) if path.extension().is_some_and(|extension| extension == "ckpt") => {
                    return None;
                }
                Err(_) => {}
            }
        }
        Some(in_use)
    });
}

/// Writes one rank's parts in the background.
pub(crate) struct PartWriter(JoinHandle<Result<Vec<String>>>);

/// Some shards, and the files that are to have them.
pub(crate) struct Part {
    pub names: Vec<String>,
    pub copy: HostCopy,
    pub paths: Vec<PathBuf>,
}

impl PartWriter {
    pub fn start(own: Vec<Part>) -> Result<Self> {
        let write = |Part { names, copy, paths }| {
            let shards: Vec<_> = names.into_iter().zip(copy.finish()?).collect();
            let checksum = parts::write(&paths[0], &shards)?;
            for path in &paths[1..] {
                if atomic::publish(path, |draft| std::fs::hard_link(&paths[0], draft)).is_err() {
                    parts::write(path, &shards)?;
                }
            }
            Ok(checksum)
        };
        let thread = std::thread::Builder::new().name("nilas-parts".into());
        Ok(Self(thread.spawn(move || own.into_iter().map(write).collect())?))
    }

    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Each part's checksum.
    pub fn wait(self) -> Result<Vec<String>> {
        self.0.join().map_err(Error::from_panic)?
    }
}
