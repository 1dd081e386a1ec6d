//! The files in which the ranks keep a sharded checkpoint's shards. `docs/checkpoints.md` describes them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};

use super::checksum::{checksum, checksums, tensor_checksum};
use crate::files::tensor_reader::TensorReader;
use crate::files::tensors::write_tensors;
use crate::sharding::{Cut, copy_overlap};
use crate::{Error, Result};

const CHECKSUMS_KEY: &str = "nilas_part";

/// What a manifest says of its parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Parts {
    /// The name of their folder, which is beside the checkpoint.
    pub folder: String,
    /// The whole shape of each tensor that they hold.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// Of each part's own list of checksums.
    pub checksums: Vec<String>,
}

/// What the names of a run's folders of parts start with.
pub(crate) fn folder_prefix(run_id: &str) -> String {
    format!("parts-{run_id}-")
}

pub(crate) fn file_in(folder: &Path, place: usize) -> PathBuf {
    folder.join(format!("{place}.safetensors"))
}

/// Returns the checksum that the manifest is to have.
pub(super) fn write(path: &Path, shards: &[(String, TensorData)]) -> Result<String> {
    let listing = serde_json::to_string(&checksums(shards))?;
    write_tensors(path, shards, &[(CHECKSUMS_KEY, &listing)])?;
    Ok(checksum(&listing))
}

/// Opens each part when it is first needed.
pub(super) struct Reader<'a> {
    parts: &'a Parts,
    folder: PathBuf,
    open: BTreeMap<usize, (TensorReader, BTreeMap<String, String>)>,
}

impl<'a> Reader<'a> {
    pub fn new(checkpoint: &Path, parts: &'a Parts) -> Result<Self> {
        let is_sound = Path::new(&parts.folder).file_name() == Some(parts.folder.as_ref())
            && !parts.checksums.is_empty()
            && parts.shapes.values().all(|shape| {
                shape
                    .iter()
                    .try_fold(1, |len: usize, &axis| len.checked_mul(axis))
                    .is_some_and(|len| (1..1 << 48).contains(&len))
            });
        if !is_sound {
            return Err(Error::reading(checkpoint, "its list of parts is impossible"));
        }
        Ok(Self { parts, folder: checkpoint.with_file_name(&parts.folder), open: BTreeMap::new() })
    }

    /// One part's shard of a tensor, checked.
    fn shard(&mut self, place: usize, name: &str) -> Result<TensorData> {
        /// A process may have about a thousand files open.
        const MOST_OPEN: usize = 128;
        let path = file_in(&self.folder, place);
        if !self.open.contains_key(&place) {
            let file = TensorReader::open(&path)?;
            let listing = file
                .metadata(CHECKSUMS_KEY)
                .filter(|text| checksum(text) == self.parts.checksums[place]);
            let listing = listing.ok_or_else(|| {
                Error::reading(&path, "it is damaged, or another checkpoint's part")
            })?;
            let listing =
                serde_json::from_str(listing).map_err(|cause| Error::reading(&path, cause))?;
            if self.open.len() >= MOST_OPEN {
                self.open.pop_last();
            }
            self.open.insert(place, (file, listing));
        }
        let (file, listing) = &self.open[&place];
        let data = file.read(name)?;
        let cut = Cut::new(&self.parts.shapes[name], place, self.parts.checksums.len());
        if listing.get(name) != Some(&tensor_checksum(&data)) || *data.shape() != cut.shape {
            return Err(Error::reading(&path, format!("the tensor {name} is damaged")));
        }
        Ok(data)
    }

    /// Reads all of them, a shard at a time.
    pub fn check(&mut self) -> Result<()> {
        for place in 0..self.parts.checksums.len() {
            self.parts.shapes.keys().try_for_each(|name| self.shard(place, name).map(drop))?;
        }
        Ok(())
    }

    /// The `wanted` values of a tensor, or with `None` all of it.
    pub fn read(&mut self, name: &str, wanted: Option<Cut>) -> Result<TensorData> {
        let whole = &self.parts.shapes[name];
        let wanted = wanted.unwrap_or_else(|| Cut {
            values: 0..whole.iter().product(),
            shape: whole.clone().into(),
        });
        let count = self.parts.checksums.len();
        let len = Cut::new(whole, 0, count).shape[0];
        // A shard that is all zeros still takes its type from a part.
        let first = (wanted.values.start / len).min(count - 1);
        let mut result = None;
        for place in first..wanted.values.end.div_ceil(len).max(first + 1) {
            let shard = self.shard(place, name)?;
            let result = result.get_or_insert_with(|| {
                TensorData::full_dtype(wanted.shape.clone(), 0.0, shard.dtype())
            });
            if shard.dtype() != result.dtype() {
                return Err(Error::reading(
                    &self.folder,
                    format!("its parts have {name} in different types"),
                ));
            }
            copy_overlap(
                (&shard, Cut::new(whole, place, count).values),
                (result, wanted.values.clone()),
            );
        }
        Ok(result.expect("at least one part has been read"))
    }
}

/// Removes the run's folders of parts in `folder` that aren't `in_use`.
pub(super) fn remove_unused(
    folder: &Path,
    run_id: &str,
    in_use: impl FnOnce() -> Option<BTreeSet<String>>,
) {
    let names = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let own: Vec<_> = names.filter(|name| name.starts_with(&folder_prefix(run_id))).collect();
    let Some(in_use) = (!own.is_empty()).then(in_use).flatten() else { return };
    for name in own.iter().filter(|name| !in_use.contains(*name)) {
        // What is left over costs only room.
        let _ = std::fs::remove_dir_all(folder.join(name));
    }
}
