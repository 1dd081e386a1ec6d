//! What the crates that copy checkpoints elsewhere need to know about one.

use std::path::Path;

use super::checkpoint::Manifest;
use super::parts;
use crate::Result;

/// The facts in a checkpoint's manifest that tell which work it holds, and in which files.
#[derive(Clone, Debug)]
pub struct CheckpointHeader {
    /// The id of the run that wrote it.
    pub run_id: String,
    /// The number of steps that the run had made.
    pub step: u64,
    /// The files that hold its shards, relative to the checkpoint's folder. Empty if it isn't sharded.
    pub part_files: Vec<String>,
}

impl CheckpointHeader {
    /// Reads the manifest of the checkpoint at `path`, and none of its tensors.
    pub fn read(path: &Path) -> Result<Self> {
        let manifest = Manifest::read(path)?;
        let mut part_files = Vec::new();
        if let Some(sharded) = &manifest.parts {
            // It checks that the parts' folder is beside the checkpoint.
            parts::Reader::new(path, sharded)?;
            for place in 0..sharded.checksums.len() {
                part_files
                    .push(parts::file_in(Path::new(&sharded.folder), place).display().to_string());
            }
        }
        Ok(Self { run_id: manifest.run_id, step: manifest.progress.global_step, part_files })
    }
}
