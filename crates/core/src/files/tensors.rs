//! Safetensors files.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use burn::tensor::{DType, TensorData};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::publish;
use crate::{Error, Result};

const FLOAT_TYPES: [(DType, Dtype); 4] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F64, Dtype::F64),
];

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
