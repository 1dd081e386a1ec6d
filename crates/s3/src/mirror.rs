use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nilas_core::files::expand_home;
use nilas_core::internal::{Mirror, Watched};
use nilas_core::{Error, Result};

use crate::background::Background;
use crate::bucket::{self, Bucket};
use crate::download::catch_up;
use crate::folder::Locks;

/// One run's folder, and the prefix that keeps a copy of it. A job fails if it finds that another is
/// writing to the same prefix.
///
/// Credentials and the server come from the environment alone: `AWS_ACCESS_KEY_ID`,
/// `AWS_SECRET_ACCESS_KEY`, `AWS_SESSION_TOKEN`, `AWS_REGION`, `AWS_ENDPOINT_URL` and
/// `AWS_ALLOW_HTTP`, or a role of the machine's.
pub struct S3Mirror {
    url: String,
    folder: PathBuf,
    patience: Duration,
    /// During a fit: the thread that uploads, and the lock that keeps other jobs out of the folder.
    open: Watched<Option<(Background, File)>>,
}

impl S3Mirror {
    /// Copies `folder` to `url`, which is `s3://bucket/prefix`. It sends no request yet.
    pub fn new(url: &str, folder: impl Into<PathBuf>) -> Result<Self> {
        bucket::parse(url)?;
        Ok(Self {
            url: url.to_owned(),
            folder: expand_home(folder.into()),
            patience: Duration::from_secs(300),
            open: Watched::new(None),
        })
    }

    /// How long the end of a fit waits for an upload that isn't getting on: 5 minutes by default.
    /// The fit then fails, and the same command later sends what is left.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Brings the folder up to the copy, to read its checkpoints. A fit does so by itself.
    pub fn download(&self) -> Result<()> {
        // If a fit is running in the folder, it has done so already.
        match Locks::take(&self.folder)? {
            Some(_locks) => catch_up(&Bucket::connect(&self.url)?, &self.folder).map(drop),
            None => Ok(()),
        }
    }
}

impl Mirror for S3Mirror {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn open(&self) -> Result<()> {
        // A fit that failed before its first step may have left it open.
        *self.open.lock() = None;
        let bucket = Bucket::connect(&self.url)?;
        let locks = Locks::take(&self.folder)?.ok_or_else(|| {
            Error::invalid(format!("another job is using {}", self.folder.display()))
        })?;
        let ledger = catch_up(&bucket, &self.folder)?;
        let background = Background::start(bucket, self.folder.clone(), ledger)?;
        *self.open.lock() = Some((background, locks.end_download()));
        Ok(())
    }

    fn update(&self) -> Result<()> {
        self.open.lock().as_ref().map_or(Ok(()), |(background, _)| background.submit())
    }

    fn finish(&self) -> Result<()> {
        let Some((background, _lock)) = self.open.lock().take() else { return Ok(()) };
        background.submit()?;
        background.wait(self.patience)
    }
}

impl fmt::Debug for S3Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("S3Mirror");
        fields.field("url", &self.url).field("folder", &self.folder).finish_non_exhaustive()
    }
}
