use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nilas_core::Result;
use nilas_core::internal::Mirror;

use crate::bucket::{self, Bucket};
use crate::download::catch_up;
use crate::snapshot;
use crate::uploader::Uploader;

/// One run's folder, and the prefix that keeps a copy of it. Only one job may use a prefix at a time.
///
/// Credentials and the server come from the environment alone: `AWS_ACCESS_KEY_ID`,
/// `AWS_SECRET_ACCESS_KEY`, `AWS_SESSION_TOKEN`, `AWS_REGION`, `AWS_ENDPOINT_URL` and
/// `AWS_ALLOW_HTTP`, or a role of the machine's.
pub struct S3Mirror {
    url: String,
    folder: PathBuf,
    patience: Duration,
    uploader: Mutex<Option<Uploader>>,
}

impl S3Mirror {
    /// Copies `folder` to `url`, which is `s3://bucket/prefix`. It sends no request yet.
    pub fn new(url: &str, folder: impl Into<PathBuf>) -> Result<Self> {
        bucket::parse(url)?;
        Ok(Self {
            url: url.to_owned(),
            folder: folder.into(),
            patience: Duration::from_secs(300),
            uploader: Mutex::new(None),
        })
    }

    /// How long the end of a fit waits for an upload that isn't getting on: 5 minutes by default.
    /// The fit then fails, and the same command later sends what is left.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Brings the folder up to the copy, to read its checkpoints. A fit does so by itself.
    pub fn download(&self) -> Result<()> {
        catch_up(&Bucket::connect(&self.url)?, &self.url, &self.folder).map(drop)
    }

    fn uploader(&self) -> MutexGuard<'_, Option<Uploader>> {
        self.uploader.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Mirror for S3Mirror {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn open(&self) -> Result<()> {
        let bucket = Bucket::connect(&self.url)?;
        let known = catch_up(&bucket, &self.url, &self.folder)?;
        *self.uploader() = Some(Uploader::start(bucket, known)?);
        Ok(())
    }

    fn update(&self) -> Result<()> {
        let files = snapshot::take(&self.folder)?;
        // Without its run.json the copy would be refused as someone else's files.
        let is_run = files.iter().any(|file| file.name == snapshot::RUN_FILE);
        if let Some(uploader) = self.uploader().as_ref().filter(|_| is_run) {
            uploader.submit(files);
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        self.update()?;
        let Some(uploader) = self.uploader().take() else { return Ok(()) };
        uploader.wait(self.patience).map_err(|error| {
            error.context(format!(
                "the run is safe in {}, but its copy is behind; the same command sends the rest",
                self.folder.display()
            ))
        })
    }
}

impl fmt::Debug for S3Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("S3Mirror");
        fields.field("url", &self.url).field("folder", &self.folder).finish_non_exhaustive()
    }
}
