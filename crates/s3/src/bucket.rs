//! The objects under a prefix.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use nilas_core::{Error, Result};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{ClientConfigKey, MultipartUpload, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::Runtime;

use crate::folder::is_mirrored;

/// S3 wants parts of 5 MiB to 5 GiB, and 10,000 of them at most.
const PART_BYTES: u64 = 16 << 20;
const MOST_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;

/// An object, as a listing shows it.
pub(crate) struct Object {
    pub len: u64,
    /// It changes whenever the contents do.
    pub tag: String,
}

pub(crate) type Listing = BTreeMap<String, Object>;

/// Hears how an upload gets on.
pub(crate) trait UploadObserver {
    /// A part has arrived.
    fn on_progress(&self);

    /// The object is about to appear, in place of any older one. An error calls that off.
    fn before_commit(&self) -> Result<()>;
}

pub(crate) struct Bucket {
    pub url: String,
    store: AmazonS3,
    prefix: Path,
    secrets: Vec<String>,
    runtime: Runtime,
}

/// The bucket and the prefix of `s3://bucket/prefix`.
pub(crate) fn parse(url: &str) -> Result<(&str, Path)> {
    if url.contains(['@', '?']) {
        return Err(Error::invalid(
            "an S3 address can't hold credentials or a query: set AWS_ACCESS_KEY_ID and \
             AWS_SECRET_ACCESS_KEY",
        ));
    }
    let parts = url.strip_prefix("s3://").and_then(|rest| rest.split_once('/'));
    let parsed = parts.and_then(|(bucket, prefix)| Some((bucket, Path::parse(prefix).ok()?)));
    parsed
        .filter(|(bucket, prefix)| !bucket.is_empty() && !prefix.as_ref().is_empty())
        .ok_or_else(|| Error::invalid(format!("{url:?} isn't of the form s3://bucket/prefix")))
}

impl Bucket {
    pub fn connect(url: &str) -> Result<Self> {
        let (bucket, prefix) = parse(url)?;
        // The uploader tries again for as long as it takes, so these cover only short faults.
        let retry = RetryConfig {
            max_retries: 5,
            retry_timeout: Duration::from_secs(30),
            ..Default::default()
        };
        let builder = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            .with_retry(retry)
            // Some stores lack it, and objects are deleted one at a time anyway.
            .with_disable_bulk_delete(true)
            // For a whole part, on a slow line.
            .with_config(Key::Client(ClientConfigKey::Timeout), "300s");
        if builder.get_config_value(&Key::Endpoint).is_some_and(|endpoint| endpoint.contains('@')) {
            return Err(Error::invalid("AWS_ENDPOINT_URL can't hold credentials"));
        }
        let secrets = [Key::AccessKeyId, Key::SecretAccessKey, Key::Token];
        let secrets = secrets.iter().filter_map(|key| builder.get_config_value(key));
        let secrets: Vec<_> = secrets.filter(|secret| !secret.is_empty()).collect();
        let store = builder.build().map_err(|cause| describe(url, &secrets, &cause))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { url: url.to_owned(), store, prefix, secrets, runtime })
    }

    fn error(&self, cause: &dyn std::error::Error) -> Error {
        describe(&self.url, &self.secrets, cause)
    }

    fn wait<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        self.runtime.block_on(request).map_err(|cause| self.error(&cause))
    }

    fn key(&self, name: &str) -> Result<Path> {
        Path::parse(format!("{}/{name}", self.prefix)).map_err(|cause| self.error(&cause))
    }

    /// The objects that stand for files of a run, by their names below the prefix.
    pub fn list(&self) -> Result<Listing> {
        let objects: Vec<_> = self.wait(self.store.list(Some(&self.prefix)).try_collect())?;
        let prefix = format!("{}/", self.prefix);
        let mut listing = Listing::new();
        for object in objects {
            let Some(name) = object.location.as_ref().strip_prefix(&prefix) else { continue };
            if name.split('/').all(is_mirrored) {
                let tag = object.e_tag.clone().unwrap_or_else(|| object.last_modified.to_string());
                listing.insert(name.to_owned(), Object { len: object.size, tag });
            }
        }
        // Web consoles and some stores show a folder as an empty object.
        let folders: BTreeSet<String> = listing
            .keys()
            .flat_map(|name| name.match_indices('/').map(move |(end, _)| name[..end].to_owned()))
            .collect();
        listing.retain(|name, object| object.len > 0 || !folders.contains(name));
        Ok(listing)
    }

    pub fn download(&self, name: &str, len: u64, to: &mut impl Write) -> Result<()> {
        let key = self.key(name)?;
        for start in (0..len).step_by(PART_BYTES as usize) {
            let range = start..len.min(start + PART_BYTES);
            to.write_all(&self.wait(self.store.get_range(&key, range))?)?;
        }
        Ok(())
    }

    /// The object appears whole or not at all.
    pub fn upload(
        &self,
        name: &str,
        file: &File,
        len: u64,
        observer: &dyn UploadObserver,
    ) -> Result<()> {
        let key = self.key(name)?;
        let part_len = PART_BYTES.max(len.div_ceil(MOST_PARTS));
        let read = |start: u64| {
            let mut part = vec![0; part_len.min(len - start) as usize];
            file.read_exact_at(&mut part, start)
                .map_err(|cause| Error::reading(name.as_ref(), cause))?;
            Result::Ok(part)
        };
        if len <= part_len {
            let contents = read(0)?;
            observer.before_commit()?;
            return self.wait(self.store.put(&key, contents.into())).map(drop);
        }
        let mut upload = self.wait(self.store.put_multipart(&key))?;
        let parts = stream::iter((0..len).step_by(part_len as usize)).map(|start| {
            let sent = read(start).map(|part| upload.put_part(part.into()));
            async {
                sent?.await.map(|()| observer.on_progress()).map_err(|cause| self.error(&cause))
            }
        });
        let sent: Result<()> =
            self.runtime.block_on(parts.buffer_unordered(PARTS_AT_ONCE).try_collect());
        let outcome = sent
            .and_then(|()| observer.before_commit())
            .and_then(|()| self.wait(upload.complete()).map(drop));
        if outcome.is_err() {
            // The first error is the one to report.
            let _ = self.wait(upload.abort());
        }
        outcome
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        match self.runtime.block_on(self.store.delete(&self.key(name)?)) {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(cause) => Err(self.error(&cause)),
        }
    }
}

/// A refusal's body repeats the request, with its key and token, so only its code is kept.
fn describe(url: &str, secrets: &[String], cause: &dyn std::error::Error) -> Error {
    let text = cause.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
    let mut message = text.split('<').next().unwrap_or_default().trim().to_owned();
    // The client nests its messages, which would read as several errors.
    message = message.replace("Generic S3 error: ", "").replace(" error: ", " error, ");
    message.extend(code.map(|(code, _)| format!(" {code}")));
    let message = secrets.iter().fold(message, |message, secret| message.replace(secret, "***"));
    Error::failed(format!("{url}: {message}"))
}
