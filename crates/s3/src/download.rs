//! Brings a run's folder up to its copy.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use nilas_core::files::{publish, read_text};
use nilas_core::{Error, Result, ensure};
use serde_json::Value;

use crate::bucket::Bucket;
use crate::snapshot::{self, RUN_FILE, Version, resume_number};

const MAX_RUN_FILE_BYTES: u64 = 64 << 20;

/// Returns the copy's objects, each with the version of its local file if that is known to be equal.
pub(crate) fn catch_up(
    bucket: &Bucket,
    url: &str,
    folder: &Path,
) -> Result<BTreeMap<String, Option<Version>>> {
    let remote = bucket.list()?;
    if remote.is_empty() {
        return Ok(BTreeMap::new());
    }
    let len = remote.get(RUN_FILE).copied().filter(|&len| len <= MAX_RUN_FILE_BYTES);
    let len = len.ok_or_else(|| {
        Error::invalid(format!("{url} holds files that aren't a run's; choose an empty prefix"))
    })?;
    let mut remote_run = Vec::new();
    bucket.download(RUN_FILE, len, &mut remote_run)?;

    let local = snapshot::take(folder)?;
    let has_run = local.iter().any(|file| file.name == RUN_FILE);
    let (mut is_superseded, mut supersedes) = (false, false);
    if has_run {
        let parse = |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap_or_default();
        let runs = [parse(read_text(&folder.join(RUN_FILE))?.as_bytes()), parse(&remote_run)];
        // A run that was taken back to one of its checkpoints has a new id.
        let follows = |new: &Value, old: &Value| {
            new["earlier_ids"].as_array().is_some_and(|ids| ids.contains(&old["id"]))
        };
        is_superseded = follows(&runs[1], &runs[0]);
        supersedes = follows(&runs[0], &runs[1]);
        ensure!(
            runs[0]["id"] == runs[1]["id"] || is_superseded || supersedes,
            "{url} and {} hold different runs; choose another prefix or another folder",
            folder.display()
        );
    }
    let newest_local = local.iter().filter_map(|file| resume_number(&file.name)).max();
    let newest_remote = remote.keys().filter_map(|name| resume_number(name)).max();
    let is_other = !has_run || is_superseded;
    let is_behind = is_other || (newest_local < newest_remote && !supersedes);
    if is_behind {
        // If this is cut short, the folder is still found to be behind.
        let mut objects: Vec<_> = remote.iter().collect();
        objects.sort_by_key(|(name, _)| (is_other && *name == RUN_FILE, resume_number(name)));
        for (name, &len) in objects {
            publish(&folder.join(name), |draft| {
                let mut file = File::create(draft)?;
                bucket.download(name, len, &mut file).map_err(std::io::Error::other)
            })?;
        }
    }
    let mut known: BTreeMap<_, _> = remote.into_keys().map(|name| (name, None)).collect();
    for file in snapshot::take(folder)?.into_iter().filter(|_| is_behind) {
        known.entry(file.name).and_modify(|version| *version = Some(file.version));
    }
    Ok(known)
}
