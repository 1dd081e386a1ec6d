//! Files that are whole or absent.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use burn::tensor::{DType, TensorData};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{Error, Result};

const DRAFTS: &str = ".partial-";
const FLOAT_TYPES: [(DType, Dtype); 4] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F64, Dtype::F64),
];

/// Writes `bytes` beside `path`, syncs them and renames them into place. Missing folders are made.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    publish(path, |draft| File::create(draft)?.write_all(bytes))
}

/// Text as any editor saves it: UTF-8 or UTF-16, with any line ends. The result has no mark of its byte order.
pub fn read_text(path: &Path) -> Result<String> {
    const MAX_BYTES: u64 = 1 << 28;
    let mut bytes = Vec::new();
    let len = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    if len.map_err(|cause| Error::reading(path, cause))? as u64 == MAX_BYTES {
        return Err(Error::reading(path, "it is too long for a text file"));
    }
    let wide = |from_pair: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(
            bytes.as_chunks().0.iter().copied().map(from_pair),
        ))
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => wide(u16::from_be_bytes),
        // What isn't UTF-8 is taken as Latin-1, which older Windows editors come close to.
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|other| other.as_bytes().iter().copied().map(char::from).collect()),
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Adds to a file, which is made if it is missing.
pub(crate) fn append(path: &Path, bytes: &[u8]) -> Result<()> {
    let file = File::options().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(bytes)).map_err(|cause| Error::writing(path, cause))
}

/// Checks that files can be made in `folder`, which is made if it is missing.
pub fn check_writable(folder: &Path) -> Result<()> {
    let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe
        .map(drop)
        .map_err(|cause| Error::invalid(format!("can't write in {}: {cause}", folder.display())))
}

/// Has `fill` make a file beside `path`, then syncs it and renames it into place.
pub fn publish(path: &Path, fill: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let attempt = || {
        std::fs::create_dir_all(folder)?;
        // A folder of its own lets `fill` make the file with the user's usual permissions.
        let drafts = tempfile::Builder::new().prefix(DRAFTS).tempdir_in(folder)?;
        let draft = drafts.path().join("draft");
        fill(&draft)?;
        File::open(&draft)?.sync_all()?;
        std::fs::rename(&draft, path)?;
        File::open(folder)?.sync_all()
    };
    attempt().map_err(|cause| Error::writing(path, cause))
}

/// Writes float tensors as a safetensors file. With at most one entry of metadata, equal
/// tensors give equal bytes.
pub fn write_tensors(
    path: &Path,
    tensors: &[(String, TensorData)],
    metadata: &[(&str, &str)],
) -> Result<()> {
    let mut views = Vec::new();
    for (name, data) in tensors {
        let dtype = FLOAT_TYPES.iter().find(|(ours, _)| *ours == data.dtype());
        let (_, dtype) = dtype
            .ok_or_else(|| Error::writing(path, format!("{name} holds {:?}", data.dtype())))?;
        let view = TensorView::new(*dtype, data.shape().to_vec(), data.as_bytes());
        views.push((name, view.map_err(|cause| Error::writing(path, cause))?));
    }
    let metadata = metadata.iter().map(|(key, value)| (key.to_string(), value.to_string()));
    publish(path, |draft| {
        // The library's own file would be private to its owner.
        let permissions = File::create(draft)?.metadata()?.permissions();
        safetensors::serialize_to_file(views, Some(metadata.collect()), draft).map_err(
            |error| match error {
                safetensors::SafeTensorError::IoError(cause) => cause,
                other => std::io::Error::other(other),
            },
        )?;
        std::fs::set_permissions(draft, permissions)
    })
}

/// As safetensors spells it.
pub(crate) fn type_name(dtype: DType) -> String {
    FLOAT_TYPES
        .iter()
        .find(|(ours, _)| *ours == dtype)
        .map(|(_, theirs)| theirs.to_string())
        .unwrap_or_default()
}

/// Removes a file that is no longer wanted. Failing to is no reason to end a run.
pub(crate) fn remove(path: &Path) {
    match std::fs::remove_file(path) {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
            tracing::warn!("can't remove {}: {cause}", path.display());
        }
        _ => {}
    }
}

/// Removes what a process that was killed had begun to write in `folder`.
pub(crate) fn remove_drafts(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(DRAFTS) {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

/// A log's length, once all of it is on disk; 0 if it isn't there.
pub(crate) fn synced_len(path: &Path) -> Result<u64> {
    let Ok(file) = File::open(path) else { return Ok(0) };
    let len = file.sync_data().and_then(|()| file.metadata()).map(|metadata| metadata.len());
    len.map_err(|cause| Error::writing(path, cause))
}

/// Cuts a log that is longer than `len`.
pub(crate) fn shorten(path: &Path, len: u64) -> Result<()> {
    if synced_len(path)? <= len {
        return Ok(());
    }
    File::options()
        .write(true)
        .open(path)
        .and_then(|file| file.set_len(len))
        .map_err(|cause| Error::writing(path, cause))
}

/// What a safetensors file holds.
#[derive(Debug)]
#[non_exhaustive]
pub struct TensorFile {
    /// The tensors, by name.
    pub tensors: HashMap<String, TensorData>,
    /// The header's free text, by key.
    pub metadata: HashMap<String, String>,
}

/// Reads a safetensors file of float tensors.
pub fn read_tensors(path: &Path) -> Result<TensorFile> {
    let damaged =
        |cause| Error::reading(path, format!("it is damaged or no safetensors file ({cause})"));
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(Error::reading(path, "it isn't a file"));
    }
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(damaged)?;
    let mut tensors = HashMap::new();
    for (name, view) in SafeTensors::deserialize(&bytes).map_err(damaged)?.tensors() {
        let dtype = FLOAT_TYPES.iter().find(|(_, theirs)| *theirs == view.dtype());
        let (dtype, _) = dtype.ok_or_else(|| {
            Error::reading(path, format!("{name} holds {}, not floats", view.dtype()))
        })?;
        // An empty tensor's other axes are bounded by nothing else.
        if view.shape().len() > 8 || view.shape().iter().any(|&len| len > bytes.len()) {
            return Err(Error::reading(path, format!("{name} has an impossible shape")));
        }
        // The file's bytes needn't be aligned for their type; a zeroed tensor's are.
        let mut data = TensorData::full_dtype(view.shape().to_vec(), 0.0, *dtype);
        TensorData::with_bytes_mut([&mut data], |mut bytes| bytes[0].copy_from_slice(view.data()));
        tensors.insert(name, data);
    }
    Ok(TensorFile { tensors, metadata: header.metadata().clone().unwrap_or_default() })
}
