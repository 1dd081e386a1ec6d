//! `.mirror.json`: what the prefix and the folder held when this machine last copied each file.
//!
//! It tells which side has changed a file since. Without it, both sides count as changed.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use nilas_core::files::write;
use nilas_core::{Error, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bucket::Object;
use crate::folder::{Files, Version};

const FILE: &str = ".mirror.json";
const FORMAT_VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Ledger {
    format_version: u64,
    url: String,
    pub entries: BTreeMap<String, Entry>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The object's tag in the latest listing.
    pub tag: Option<String>,
    /// The local file that has the object's contents, if one is known to.
    pub file: Option<Version>,
    /// The length of an upload that no listing has shown yet. Its answer may have been lost, and
    /// stores differ in how an answer's tag compares with a listing's, so only listings give tags.
    pub sent_len: Option<u64>,
}

impl Entry {
    pub fn new(object: &Object, file: Option<Version>) -> Self {
        Self { tag: Some(object.tag.clone()), file, sent_len: None }
    }

    /// Whether `object` is the one that this machine last saw or sent.
    pub fn knows(&self, object: &Object) -> bool {
        self.tag.as_ref() == Some(&object.tag) || self.sent_len == Some(object.len)
    }

    /// Whether `object` and the local `file` are sure to have the same contents.
    pub fn proves_equal(&self, object: &Object, file: Version) -> bool {
        self.sent_len.is_none() && self.knows(object) && self.file == Some(file)
    }
}

impl Ledger {
    /// A ledger that is missing, damaged or for another prefix is empty.
    pub fn read(folder: &Path, url: &str) -> Result<Self> {
        let path = folder.join(FILE);
        let json: Value = match std::fs::read(&path) {
            Ok(text) => serde_json::from_slice(&text).unwrap_or_default(),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Value::Null,
            Err(cause) => return Err(Error::reading(&path, cause)),
        };
        ensure!(
            json["format_version"].as_u64() <= Some(FORMAT_VERSION),
            "{} was written by a later version of Nilas",
            path.display()
        );
        let stored = Self::deserialize(json).ok().filter(|ledger| ledger.url == url);
        let entries = stored.map(|ledger| ledger.entries).unwrap_or_default();
        Ok(Self { format_version: FORMAT_VERSION, url: url.to_owned(), entries })
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        write(&folder.join(FILE), &serde_json::to_vec(self)?)
    }

    /// The version of the local file `name` that the prefix has.
    pub fn copied_version(&self, name: &str) -> Option<Version> {
        self.entries.get(name)?.file
    }

    /// The local files that the prefix has.
    pub fn copied_files(&self) -> Files {
        self.entries.iter().filter_map(|(name, entry)| Some((name.clone(), entry.file?))).collect()
    }
}
