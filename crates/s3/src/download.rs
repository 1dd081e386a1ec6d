//! Brings a run's folder up to its copy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use nilas_core::files::read_text;
use nilas_core::internal::warn;
use nilas_core::{Error, Result, ensure};
use serde_json::Value;

use crate::bucket::{Bucket, Listing, Object};
use crate::folder::{RUN_FILE, SCRATCH, Version, has_checkpoint_extension};
use crate::folder::{link_or_copy, scan, starts_with};
use crate::ledger::{Entry, Ledger};
use crate::merge::{Comparison, Plan};

const MAX_RUN_FILE_BYTES: u64 = 64 << 20;
const SET_ASIDE: &str = ".mirror-set-aside";

/// Afterwards the folder has all that is worth having of the prefix, so uploads may replace and delete
/// the objects in the ledger that it returns. The caller must hold the folder's locks.
pub(crate) fn catch_up(bucket: &Bucket, folder: &Path) -> Result<Ledger> {
    let remote = bucket.list()?;
    check_is_same_run(bucket, &remote, folder)?;
    let scratch = folder.join(SCRATCH);
    // What a killed job has left there only costs room.
    let _ = std::fs::remove_dir_all(&scratch);
    let downloads = scratch.join("downloads");
    let mut ledger = Ledger::read(folder, &bucket.url)?;
    let local = scan(folder)?;

    let mut entries = BTreeMap::new();
    let mut differing = BTreeSet::new();
    for (name, object) in &remote {
        let file = local.get(name).copied();
        let known = ledger.entries.get(name).zip(file);
        let mut is_equal = known.is_some_and(|(entry, file)| entry.proves_equal(object, file));
        if !is_equal {
            let path = downloads.join(name);
            download(bucket, name, object, &path)?;
            is_equal = file.is_some_and(|file| file.len == object.len)
                && starts_with(&folder.join(name), &path)?;
            if is_equal {
                remove(&path)?;
            } else {
                differing.insert(name.as_str());
            }
        }
        entries.insert(name.clone(), Entry::new(object, file.filter(|_| is_equal)));
    }

    let comparison = Comparison {
        folder,
        downloads: &downloads,
        local: &local,
        remote: &remote,
        differing: &differing,
        ledger: &ledger,
    };
    let mut plan = comparison.plan()?;
    set_aside(&plan, folder, &bucket.url)?;
    for name in &plan.remove {
        remove(&folder.join(name))?;
    }
    // If this is cut short, the checkpoints that are still missing make the next start finish it.
    plan.install.sort_by_key(|name| (has_checkpoint_extension(name), name.matches('/').count()));
    for name in &plan.install {
        let version = install(&downloads.join(name), &folder.join(name))?;
        entries.insert(name.clone(), Entry::new(&remote[name], Some(version)));
    }
    ledger.entries = entries;
    ledger.write(folder)?;
    let _ = std::fs::remove_dir_all(&scratch);
    Ok(ledger)
}

fn check_is_same_run(bucket: &Bucket, remote: &Listing, folder: &Path) -> Result<()> {
    if remote.is_empty() {
        return Ok(());
    }
    let url = &bucket.url;
    let object = remote.get(RUN_FILE).filter(|object| object.len <= MAX_RUN_FILE_BYTES);
    let object = object.ok_or_else(|| {
        Error::invalid(format!("{url} holds files that aren't a run's; choose an empty prefix"))
    })?;
    if !folder.join(RUN_FILE).exists() {
        return Ok(());
    }
    let mut theirs = Vec::new();
    bucket.download(RUN_FILE, object.len, &mut theirs)?;
    let parse = |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap_or_default();
    let (ours, theirs) = (parse(read_text(&folder.join(RUN_FILE))?.as_bytes()), parse(&theirs));
    // A run that was taken back to one of its checkpoints has a new id.
    let follows = |new: &Value, old: &Value| {
        new["earlier_ids"].as_array().is_some_and(|ids| ids.contains(&old["id"]))
    };
    ensure!(
        ours["id"] == theirs["id"] || follows(&ours, &theirs) || follows(&theirs, &ours),
        "{url} and {} hold different runs; choose another prefix or another folder",
        folder.display()
    );
    Ok(())
}

fn make_parent(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)
}

fn download(bucket: &Bucket, name: &str, object: &Object, path: &Path) -> Result<()> {
    let failed = |cause| Error::writing(path, cause);
    let mut file = make_parent(path).and_then(|()| File::create(path)).map_err(failed)?;
    bucket.download(name, object.len, &mut file)
}

fn install(download: &Path, path: &Path) -> Result<Version> {
    // The path may lead through a symbolic link to another file system, where a rename can't reach.
    nilas_core::files::publish(path, |draft| link_or_copy(download, draft))?;
    Ok(Version::of(&path.metadata().map_err(|cause| Error::reading(path, cause))?))
}

fn remove(path: &Path) -> Result<()> {
    std::fs::remove_file(path).map_err(|cause| Error::writing(path, cause))
}

fn set_aside(plan: &Plan, folder: &Path, url: &str) -> Result<()> {
    if plan.set_aside.is_empty() {
        return Ok(());
    }
    let mut place = PathBuf::new();
    for number in 1u64.. {
        place = folder.join(SET_ASIDE).join(number.to_string());
        if !place.exists() {
            break;
        }
    }
    for (name, source) in &plan.set_aside {
        let path = place.join(name);
        let kept = make_parent(&path).and_then(|()| link_or_copy(source, &path));
        kept.map_err(|cause| Error::writing(&path, cause))?;
    }
    warn(format!(
        "{url} and {} disagree, and the run continues from {}. The files that this replaces are kept \
         in {}, which you can delete if you don't need them",
        folder.display(),
        if plan.keeps_local { "the folder, which is further" } else { "the copy on S3" },
        place.display()
    ));
    Ok(())
}
