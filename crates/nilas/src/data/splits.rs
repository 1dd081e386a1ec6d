//! Finds the training, validation and test data in a folder that holds them all.

use std::path::{Path, PathBuf};

use nilas_trainer::prelude::{Error, Result, Stage};

use super::{entries, pictures::is_picture};

const NAMES: [(Stage, &[&str]); 3] = [
    (Stage::Fit, &["train", "training"]),
    (Stage::Validate, &["val", "valid", "validation", "dev", "eval"]),
    (Stage::Test, &["test", "testing"]),
];

/// The files or folders of each split. Splits would otherwise pass for classes, or be read together.
pub struct Splits {
    root: PathBuf,
    /// It is empty if the root is one set of data.
    entries: Vec<(Stage, PathBuf)>,
}

impl Splits {
    pub fn find(root: &Path) -> Result<Self> {
        let (all, mut found) = (entries(root)?, Vec::new());
        for entry in &all {
            let stem = entry.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
            let has_word = |names: &[&str]| {
                stem.split(|c: char| !c.is_alphabetic()).any(|word| names.contains(&word))
            };
            if let Some((stage, _)) = NAMES.iter().find(|(_, names)| has_word(names)) {
                found.push((*stage, entry.clone()));
            }
        }
        let has = |stage| found.iter().any(|(own, _)| *own == stage);
        let mut are_splits = has(Stage::Fit) || (has(Stage::Validate) && has(Stage::Test));
        // A folder of pictures may be the class "train", among other vehicles.
        for (_, entry) in found.iter().filter(|(stage, _)| *stage == Stage::Fit) {
            are_splits &=
                !is_picture(entry) && !entries(entry)?.iter().any(|file| is_picture(file));
        }
        found.retain(|_| are_splits);
        Ok(Self { root: root.into(), entries: found })
    }

    /// The split's own files or folders, if it is there.
    pub fn optional(&self, stage: Stage) -> Option<Vec<PathBuf>> {
        let own = self.entries.iter().filter(|(own, _)| *own == stage);
        Some(Vec::from_iter(own.map(|(_, path)| path.clone()))).filter(|paths| !paths.is_empty())
    }

    /// The data that a stage runs on.
    pub fn of(&self, stage: Stage) -> Result<Vec<PathBuf>> {
        if self.entries.is_empty() {
            return Ok(vec![self.root.clone()]);
        }
        let (stage, names) = NAMES.into_iter().find(|(own, _)| *own == stage).unwrap_or(NAMES[2]);
        let lacks = format!(
            "it holds splits, and none is named {}; give the path of the one to use",
            names[0]
        );
        self.optional(stage).ok_or_else(|| Error::reading(&self.root, lacks))
    }
}
