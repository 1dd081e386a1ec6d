//! Downloads a model's files from Hugging Face into the usual cache.
//!
//! `hf-hub` does the transfers. This module adds what that leaves out: waiting for other processes,
//! checking what was downloaded, using the cache whenever the Hub can't answer, and naming causes.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, HFResult, RepoTypeModel};
use nilas_core::{Error, Result};

type Repository = HFRepositorySync<RepoTypeModel>;

/// A model on the Hub, at one revision.
#[derive(Clone, Debug)]
pub(crate) struct HubModel {
    pub owner: String,
    pub name: String,
    pub revision: Option<String>,
}

/// A file in the cache.
pub(crate) struct CachedFile {
    /// The link that has the file's name. Another process may be renewing it at any moment.
    pub link: PathBuf,
    /// The file that it points to.
    pub contents: PathBuf,
}

impl CachedFile {
    fn at(link: PathBuf) -> HFResult<Self> {
        Ok(Self { contents: link.canonicalize()?, link })
    }

    fn size(&self) -> HFResult<u64> {
        Ok(self.contents.metadata()?.len())
    }
}

/// Hears how long the Hub says a file is. It stays 0 if the Hub doesn't say.
#[derive(Default)]
struct AnnouncedSize(AtomicU64);

impl ProgressHandler for AnnouncedSize {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) = event {
            self.0.store(*total_bytes, Ordering::Relaxed);
        }
    }
}

impl HubModel {
    /// The first of `files` that the model has, or `None` if it has none of them.
    pub fn find_first(&self, files: &[&str]) -> Result<Option<CachedFile>> {
        let client = HFClientSync::new().map_err(|cause| self.failure(files[0], &cause))?;
        let repository = client.model(&self.owner, &self.name);
        let from_cache =
            |files: &[&str]| files.iter().find_map(|file| self.cached(&repository, file));
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        if ["1", "true", "yes", "on"].contains(&offline.as_str()) {
            return from_cache(files).map(Some).ok_or_else(|| {
                Error::invalid(format!(
                    "HF_HUB_OFFLINE is set, and the cache in {} has no {} of {self}",
                    hf_hub::resolve_cache_dir().display(),
                    files.join(" or ")
                ))
            });
        }
        for (index, file) in files.iter().enumerate() {
            let cause = match self.fetch(&repository, file) {
                Ok(found) => return Ok(Some(found)),
                Err(cause) => cause,
            };
            match (&cause, error_code(&cause)) {
                (_, "RevisionNotFound") => {
                    let revision = self.revision.as_deref().unwrap_or("main");
                    let Self { owner, name, .. } = self;
                    return Err(Error::invalid(format!(
                        "{owner}/{name} has no revision {revision:?} on Hugging Face"
                    )));
                }
                (HFError::EntryNotFound { .. }, code) if code != "RepoNotFound" => {}
                _ => {
                    return from_cache(&files[index..])
                        .map(Some)
                        .ok_or_else(|| self.failure(file, &cause));
                }
            }
        }
        Ok(None)
    }

    fn cached(&self, repository: &Repository, file: &str) -> Option<CachedFile> {
        let request = repository.download_file().filename(file).local_files_only(true);
        request.maybe_revision(self.revision.clone()).send().and_then(CachedFile::at).ok()
    }

    fn fetch(&self, repository: &Repository, file: &str) -> HFResult<CachedFile> {
        // Only this request tells a missing file from a missing revision.
        let request = repository.get_file_metadata().filepath(file);
        let latest = match request.maybe_revision(self.revision.as_deref()).send() {
            Ok(metadata) => Some(metadata),
            // It follows a large file's redirect to a server that doesn't know the commit, or may
            // refuse the request. The download below tells whether access is really denied.
            Err(HFError::MalformedResponse { .. } | HFError::Forbidden { .. }) => None,
            Err(cause) => return Err(cause),
        };
        let size = latest.as_ref().map(|latest| latest.file_size).filter(|&size| size > 0);
        let _turn = self.wait_for_turn();
        if let Some((cached, latest)) = self.cached(repository, file).zip(latest) {
            let is_latest = cached.link.iter().any(|part| part == latest.commit_hash.as_str());
            if is_latest && Some(cached.size()?) == size {
                return Ok(cached);
            }
        }
        let (found, announced) = self.download(repository, file)?;
        if size.or(announced).is_none_or(|size| found.size().is_ok_and(|found| found == size)) {
            return Ok(found);
        }
        self.replace_damaged(repository, file, found, size)
    }

    /// Returns the file, and the size that the Hub announced for it.
    fn download(&self, repository: &Repository, file: &str) -> HFResult<(CachedFile, Option<u64>)> {
        let announced = Arc::new(AnnouncedSize::default());
        loop {
            let request =
                repository.download_file().filename(file).progress(Arc::clone(&announced));
            match request.maybe_revision(self.revision.clone()).send() {
                // Another program, such as one in Python, is downloading the file.
                Err(HFError::CacheLockTimeout { .. }) => {}
                outcome => {
                    let size = Some(announced.0.load(Ordering::Relaxed)).filter(|&size| size > 0);
                    return Ok((CachedFile::at(outcome?)?, size));
                }
            }
        }
    }

    /// `hf-hub` stores any answer in the cache, even an error page. It does check the status of a
    /// download to another folder, so that is how the file is fetched again.
    fn replace_damaged(
        &self,
        repository: &Repository,
        file: &str,
        damaged: CachedFile,
        size: Option<u64>,
    ) -> HFResult<CachedFile> {
        let target = std::fs::read_link(&damaged.link).ok();
        std::fs::remove_file(&damaged.contents)?;
        if target.is_some() {
            std::fs::remove_file(&damaged.link)?;
        }
        let drafts = tempfile::tempdir_in(damaged.contents.parent().unwrap_or(Path::new(".")))?;
        let request = repository.download_file().filename(file).local_dir(drafts.path());
        let draft = request.maybe_revision(self.revision.clone()).send()?;
        let found = draft.metadata()?.len();
        if let Some(size) = size.filter(|&size| size != found) {
            return Err(HFError::Other(format!("it announced {size} bytes, and sent {found}")));
        }
        std::fs::rename(draft, &damaged.contents)?;
        if let Some(target) = target {
            std::os::unix::fs::symlink(target, &damaged.link)?;
        }
        Ok(damaged)
    }

    /// Waits for as long as another rank is downloading from this model; `hf-hub` would wait only ten
    /// seconds. A cache that can't be written has no lock, and needs none.
    fn wait_for_turn(&self) -> Option<File> {
        let folder = hf_hub::resolve_cache_dir().join(".locks");
        let folder = folder.join(format!("models--{}--{}", self.owner, self.name));
        std::fs::create_dir_all(&folder).ok()?;
        let lock = File::create(folder.join("nilas.lock")).ok()?;
        lock.lock().ok()?;
        Some(lock)
    }

    fn failure(&self, file: &str, cause: &HFError) -> Error {
        let advice = match (cause, error_code(cause)) {
            (HFError::Forbidden { .. }, _) | (_, "GatedRepo") => {
                "access to it is restricted: accept its terms, and set HF_TOKEN"
            }
            (HFError::AuthRequired { .. }, _) | (_, "RepoNotFound") => {
                "there is no such model, or it is private and HF_TOKEN gives no access to it"
            }
            _ => {
                let cause = match cause {
                    HFError::Http { context } => format!("it answered {}", context.status),
                    other => other.to_string(),
                };
                return Error::failed(format!(
                    "{file} of {self} isn't in the cache, and Hugging Face didn't give it: {cause}"
                ));
            }
        };
        Error::invalid(format!("{self} is no path here, and on Hugging Face {advice} ({cause})"))
    }
}

/// The Hub's own name for what went wrong, or an empty text.
fn error_code(error: &HFError) -> &str {
    match error {
        HFError::EntryNotFound { context: Some(context), .. }
        | HFError::AuthRequired { context }
        | HFError::Http { context } => context.error_code.as_deref().unwrap_or_default(),
        _ => "",
    }
}

impl std::fmt::Display for HubModel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))
    }
}
