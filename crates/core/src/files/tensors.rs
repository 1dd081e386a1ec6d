//! Safetensors files.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use burn::tensor::{BoolStore, DType, TensorData};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::atomic::{check_local, publish};
use crate::{Error, Result};

const TYPES: [(DType, Dtype); 13] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F64, Dtype::F64),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I16, Dtype::I16),
    (DType::I8, Dtype::I8),
    (DType::U64, Dtype::U64),
    (DType::U32, Dtype::U32),
    (DType::U16, Dtype::U16),
    (DType::U8, Dtype::U8),
    (DType::Bool(BoolStore::Native), Dtype::BOOL),
];
/// The limit that safetensors sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Writes tensors as a safetensors file. Equal tensors and metadata give equal bytes.
pub fn write_tensors(
    path: &Path,
    tensors: &[(String, TensorData)],
    metadata: &[(&str, &str)],
) -> Result<()> {
    let mut views = Vec::new();
    for (name, data) in tensors {
        let dtype = TYPES.iter().find(|(ours, _)| *ours == data.dtype());
        let (_, dtype) = dtype
            .ok_or_else(|| Error::writing(path, format!("{name} holds {:?}", data.dtype())))?;
        let view = TensorView::new(*dtype, data.shape().to_vec(), data.as_bytes());
        views.push((name, view.map_err(|cause| Error::writing(path, cause))?));
    }
    let sorted = serde_json::to_vec(&BTreeMap::from_iter(metadata.iter().copied()))?;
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
        // The library writes the metadata first, in the random order of a hash map.
        let start = size_of::<u64>() + r#"{"__metadata__":"#.len();
        File::options().write(true).open(draft)?.write_all_at(&sorted, start as u64)?;
        std::fs::set_permissions(draft, permissions)
    })
}

/// As safetensors spells it.
pub(crate) fn type_name(dtype: DType) -> String {
    TYPES
        .iter()
        .find(|(ours, _)| *ours == dtype)
        .map(|(_, theirs)| theirs.to_string())
        .unwrap_or_default()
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

/// A safetensors file's metadata, without reading its tensors.
pub(crate) fn read_metadata(path: &Path) -> Result<HashMap<String, String>> {
    Ok(read_optional_metadata(path)?.unwrap_or_default())
}

/// As [`read_metadata`], but it tells a file with no table of metadata from one whose table is empty.
pub(crate) fn read_optional_metadata(path: &Path) -> Result<Option<HashMap<String, String>>> {
    #[derive(serde::Deserialize)]
    struct Header {
        #[serde(rename = "__metadata__", default)]
        metadata: Option<HashMap<String, String>>,
    }
    Ok(read_header::<Header>(path)?.0.metadata)
}

/// A safetensors file's header, the file, and where its tensors start.
pub fn read_header<H: serde::de::DeserializeOwned>(path: &Path) -> Result<(H, File, u64)> {
    check_is_file(path)?;
    let read = || -> std::io::Result<_> {
        let mut file = File::open(path)?;
        let mut len = [0; 8];
        file.read_exact(&mut len)?;
        let mut header = Vec::new();
        (&file).take(u64::from_le_bytes(len).min(MAX_HEADER_BYTES)).read_to_end(&mut header)?;
        Ok((serde_json::from_slice(&header)?, file, (len.len() + header.len()) as u64))
    };
    read().map_err(|cause| Error::read_failed(path, cause))
}

fn check_is_file(path: &Path) -> Result<()> {
    check_local(path)?;
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(Error::reading(path, "it isn't a file"));
    }
    Ok(())
}

/// Reads a safetensors file.
pub fn read_tensors(path: &Path) -> Result<TensorFile> {
    let damaged =
        |cause| Error::reading(path, format!("it is damaged or no safetensors file ({cause})"));
    check_is_file(path)?;
    let bytes = std::fs::read(path).map_err(|cause| Error::read_failed(path, cause))?;
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(damaged)?;
    let mut tensors = HashMap::new();
    for (name, view) in SafeTensors::deserialize(&bytes).map_err(damaged)?.tensors() {
        let data =
            tensor_data(path, &name, (view.dtype(), view.shape()), view.data(), bytes.len())?;
        tensors.insert(name, data);
    }
    Ok(TensorFile { tensors, metadata: header.metadata().clone().unwrap_or_default() })
}

/// Of one tensor's `bytes`, in a file of `file_len`.
pub(super) fn tensor_data(
    path: &Path,
    name: &str,
    (stored, shape): (Dtype, &[usize]),
    bytes: &[u8],
    file_len: usize,
) -> Result<TensorData> {
    let dtype = TYPES.iter().find(|(_, theirs)| *theirs == stored);
    let (dtype, _) = dtype
        .ok_or_else(|| Error::reading(path, format!("{name} holds {stored}, which Burn lacks")))?;
    // An empty tensor's other axes are bounded by nothing else.
    if shape.len() > 8 || shape.iter().any(|&len| len > file_len) {
        return Err(Error::reading(path, format!("{name} has an impossible shape")));
    }
    if stored == Dtype::BOOL {
        return Ok(TensorData::new::<bool, _>(
            bytes.iter().map(|&byte| byte != 0).collect(),
            shape.to_vec(),
        ));
    }
    // The file's bytes needn't be aligned for their type; a zeroed tensor's are.
    let mut data = TensorData::full_dtype(shape.to_vec(), 0.0, *dtype);
    TensorData::with_bytes_mut([&mut data], |mut own| own[0].copy_from_slice(bytes));
    Ok(data)
}
