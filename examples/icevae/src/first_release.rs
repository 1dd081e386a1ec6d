//! Finds out whether a command continues a run that the first release stored.
//!
//! That release read some data differently, so such a run resumes only on data that is read as it
//! was then. Its `run.json` doesn't name the reading, but it does hold the identity of its clips.

use std::path::{Path, PathBuf};

use nilas_trainer::prelude::Resume;

/// The text of the `run.json` of the run that the user named, by its folder `out` or by a checkpoint.
/// The `version_N` folders aren't searched, since a new run there must get today's reading.
pub fn resumable_records(out: Option<&Path>, resume: &Resume) -> Vec<String> {
    let folders: Vec<PathBuf> = match (resume, out) {
        // A checkpoint lies in `checkpoints/` or in `checkpoints/resume/`.
        (Resume::From(checkpoint), _) => {
            checkpoint.ancestors().skip(2).take(2).map(Path::to_owned).collect()
        }
        (Resume::Auto, Some(out)) => vec![out.to_owned()],
        _ => Vec::new(),
    };
    folders.iter().filter_map(|run| std::fs::read_to_string(run.join("run.json")).ok()).collect()
}
