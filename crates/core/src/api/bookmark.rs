//! Places in a stream, as the checkpoints of an earlier release have them.
//!
//! A stream now finds its place from a batch's number alone. A run that resumes from such a
//! checkpoint keeps its bookmarks until the epoch ends, since they say which records are left.

use serde::{Deserialize, Serialize};

/// Where one part of a stream continues after a batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    /// Tells the part from all others, of this epoch and of any other.
    pub key: u64,
    /// The batches of the part that come before it.
    pub batches: u64,
    /// What the source needs to go on.
    pub place: Vec<u64>,
}

/// The furthest bookmark of each part.
#[derive(Clone, Debug, Default)]
pub(crate) struct Bookmarks {
    pub kept: Vec<Bookmark>,
    /// Those of a step that may yet fail.
    pub pending: Vec<Bookmark>,
}

impl Bookmarks {
    pub fn of(bookmarks: Vec<Bookmark>) -> Self {
        let mut all = Self { kept: Vec::new(), pending: bookmarks };
        all.keep_pending();
        all
    }

    pub fn keep_pending(&mut self) {
        for new in self.pending.drain(..) {
            match self.kept.iter_mut().find(|old| old.key == new.key) {
                Some(old) if old.batches < new.batches => *old = new,
                Some(_) => {}
                None => self.kept.push(new),
            }
        }
    }
}
