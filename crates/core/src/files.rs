//! Files that are whole or absent.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use burn::tensor::{DType, TensorData};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{Error, Result};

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
pub(crate) fn publish(path: &Path, fill: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let attempt = || {
        std::fs::create_dir_all(folder)?;
        // A folder of its own lets `fill` make the file with the user's usual permissions.
        let drafts = tempfile::Builder::new().prefix(".partial-").tempdir_in(folder)?;
        let draft = drafts.path().join("draft");
        fill(&draft)?;
        File::open(&draft)?.sync_all()?;
        std::fs::rename(&draft, path)?;
        File::open(folder)?.sync_all()
    };
    attempt().map_err(|cause| Error::writing(path, cause))
}

/// Writes float tensors as a safetensors file with one metadata entry. Equal tensors give equal bytes.
pub fn write_tensors(
    path: &Path,
    tensors: &[(String, TensorData)],
    metadata: (&str, &str),
) -> Result<()> {
    let mut views = Vec::new();
    for (name, data) in tensors {
        let dtype = FLOAT_TYPES.iter().find(|(ours, _)| *ours == data.dtype());
        let (_, dtype) = dtype
            .ok_or_else(|| Error::writing(path, format!("{name} holds {:?}", data.dtype())))?;
        let view = TensorView::new(*dtype, data.shape().to_vec(), data.as_bytes());
        views.push((name, view.map_err(|cause| Error::writing(path, cause))?));
    }
    let metadata = HashMap::from([(metadata.0.to_owned(), metadata.1.to_owned())]);
    let bytes = safetensors::serialize(views, Some(metadata))
        .map_err(|cause| Error::writing(path, cause))?;
    write(path, &bytes)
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
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(damaged)?;
    let mut tensors = HashMap::new();
    for (name, view) in SafeTensors::deserialize(&bytes).map_err(damaged)?.tensors() {
        let dtype = FLOAT_TYPES.iter().find(|(_, theirs)| *theirs == view.dtype());
        let (dtype, _) = dtype.ok_or_else(|| {
            Error::reading(path, format!("{name} holds {}, not floats", view.dtype()))
        })?;
        // The file's bytes needn't be aligned for their type; a zeroed tensor's are.
        let mut data = TensorData::full_dtype(view.shape().to_vec(), 0.0, *dtype);
        TensorData::with_bytes_mut([&mut data], |mut bytes| bytes[0].copy_from_slice(view.data()));
        tensors.insert(name, data);
    }
    Ok(TensorFile { tensors, metadata: header.metadata().clone().unwrap_or_default() })
}
