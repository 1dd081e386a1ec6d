//! Makes the prefix equal to a snapshot, unless another job has written there.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, SystemTime};

use nilas_core::{Error, Result};

use crate::bucket::{Bucket, UploadObserver};
use crate::folder::{RUN_FILE, has_checkpoint_extension};
use crate::ledger::{Entry, Ledger};
use crate::snapshot::Snapshot;

/// An object is written or deleted only this soon after a listing has shown no other job's work. Not
/// all stores have conditional writes, and none has them for a whole folder.
const LISTING_LIFETIME: Duration = Duration::from_secs(10);

pub(crate) enum Failure {
    /// It may work later.
    Passing(Error),
    /// Another job has written to the prefix, so this one must never write there again.
    OtherWriter(Error),
}

pub(crate) struct Upload<'a> {
    bucket: &'a Bucket,
    snapshot: &'a Snapshot,
    ledger: RefCell<&'a mut Ledger>,
    /// It is told of each step forward.
    on_progress: &'a dyn Fn(),
    is_cancelled: &'a dyn Fn() -> bool,
    /// By the wall clock, which also runs while the machine is suspended.
    listed_at: Cell<SystemTime>,
    has_other_writer: Cell<bool>,
}

impl<'a> Upload<'a> {
    pub fn new(
        bucket: &'a Bucket,
        snapshot: &'a Snapshot,
        ledger: &'a mut Ledger,
        on_progress: &'a dyn Fn(),
        is_cancelled: &'a dyn Fn() -> bool,
    ) -> Self {
        Self {
            bucket,
            snapshot,
            ledger: RefCell::new(ledger),
            on_progress,
            is_cancelled,
            listed_at: Cell::new(SystemTime::UNIX_EPOCH),
            has_other_writer: Cell::new(false),
        }
    }

    pub fn run(self) -> std::result::Result<(), Failure> {
        nilas_core::internal::guarded(|| self.send_and_delete()).map_err(|error| {
            match self.has_other_writer.get() {
                true => Failure::OtherWriter(error),
                false => Failure::Passing(error),
            }
        })
    }

    fn send_and_delete(&self) -> Result<()> {
        self.check_listing()?;
        let mut files: Vec<_> = self.snapshot.files.iter().collect();
        files.sort_by_cached_key(|(name, _)| self.place_in_order(name));
        for (name, (version, path)) in files {
            if self.ledger.borrow().copied_version(name) != Some(*version)
                && self.send(name, path, version.len)?
            {
                self.ledger.borrow_mut().entries.entry(name.clone()).or_default().file =
                    Some(*version);
                (self.on_progress)();
            }
        }
        // This also learns the tags of what was sent.
        self.check_listing()?;

        // Old files are deleted only now that their successors are there.
        let mut gone: Vec<_> = self.ledger.borrow().entries.keys().cloned().collect();
        gone.retain(|name| !self.snapshot.files.contains_key(name));
        for name in gone {
            self.check_may_write()?;
            self.bucket.delete(&name)?;
            self.ledger.borrow_mut().entries.remove(&name);
            (self.on_progress)();
        }
        Ok(())
    }

    /// A file is sent after those that it refers to, so that a job that is killed leaves a usable copy.
    fn place_in_order(&self, name: &str) -> (u8, usize) {
        let is_record = name == RUN_FILE || (name.starts_with("run-") && name.ends_with(".json"));
        let depth = name.matches('/').count();
        match is_record {
            // A prefix without it would be refused as someone else's files.
            true if !self.ledger.borrow().entries.contains_key(name) => (0, name.len()),
            // It says whether the run has a checkpoint.
            true => (3, 0),
            // Those to resume from refer to the others, and are in a folder below them.
            false if has_checkpoint_extension(name) => (2, depth),
            false => (1, 0),
        }
    }

    /// Returns `false` if the file is gone. Only one that the prefix has lost is read from the run's
    /// folder itself, where that can happen.
    fn send(&self, name: &str, path: &Path, len: u64) -> Result<bool> {
        let file = match File::open(path) {
            Ok(file) => file,
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(false),
            Err(cause) => return Err(Error::reading(path, cause)),
        };
        // A resume cuts logs back to its checkpoint.
        let len = len.min(file.metadata()?.len());
        self.bucket.upload(name, &file, len, &OneObject { upload: self, name, len })?;
        Ok(true)
    }

    fn check_may_write(&self) -> Result<()> {
        if (self.is_cancelled)() {
            return Err(Error::failed("the upload was cancelled"));
        }
        match self.listed_at.get().elapsed() {
            Ok(age) if age < LISTING_LIFETIME => Ok(()),
            _ => self.check_listing(),
        }
    }

    /// Brings the ledger up to a new listing. It fails if someone else has written a checkpoint, or an
    /// object that this upload would replace or delete. Their other objects are left alone.
    fn check_listing(&self) -> Result<()> {
        let listing = self.bucket.list()?;
        self.listed_at.set(SystemTime::now());
        let mut ledger = self.ledger.borrow_mut();
        let is_in_the_way = |name: &str, entry: Option<&Entry>| match self.snapshot.files.get(name)
        {
            Some((version, _)) => entry.and_then(|entry| entry.file) != Some(*version),
            None => entry.is_some(),
        };
        for (name, object) in &listing {
            match ledger.entries.get_mut(name) {
                Some(entry) if entry.knows(object) => *entry = Entry::new(object, entry.file),
                entry => {
                    if has_checkpoint_extension(name) || is_in_the_way(name, entry.as_deref()) {
                        self.has_other_writer.set(true);
                        return Err(Error::failed(format!(
                            "another job has written {name} to {}, so this one copies nothing more; \
                             let only one job use the prefix, and start it again",
                            self.bucket.url
                        )));
                    }
                }
            }
        }
        // Whatever the prefix has lost is sent again.
        ledger.entries.retain(|name, _| listing.contains_key(name));
        Ok(())
    }
}

struct OneObject<'a, 'b> {
    upload: &'a Upload<'b>,
    name: &'a str,
    len: u64,
}

impl UploadObserver for OneObject<'_, '_> {
    fn on_progress(&self) {
        (self.upload.on_progress)();
    }

    fn before_commit(&self) -> Result<()> {
        self.upload.check_may_write()?;
        let mut ledger = self.upload.ledger.borrow_mut();
        let entry = ledger.entries.entry(self.name.to_owned()).or_default();
        (entry.file, entry.sent_len) = (None, Some(self.len));
        Ok(())
    }
}
