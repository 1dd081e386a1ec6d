//! Reads a safetensors file one tensor at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use burn::tensor::TensorData;
use safetensors::tensor::Metadata;

use super::tensors::{read_header, tensor_data};
use crate::{Error, Result};

pub(crate) struct TensorReader {
    path: PathBuf,
    file: File,
    /// Parsing it has checked that the tensors' places and sizes agree.
    header: Metadata,
    start: u64,
}

impl TensorReader {
    pub fn open(path: &Path) -> Result<Self> {
        let (header, file, start) = read_header::<Metadata>(path)?;
        let len = file.metadata().map_err(|cause| Error::read_failed(path, cause))?.len();
        if len.checked_sub(start) != Some(header.data_len() as u64) {
            return Err(Error::reading(path, "it isn't as long as its header says"));
        }
        Ok(Self { path: path.to_owned(), file, header, start })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn metadata(&self, key: &str) -> Option<&String> {
        self.header.metadata().as_ref()?.get(key)
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.header.offset_keys().into_iter()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.header.info(name)?.shape)
    }

    pub fn read(&self, name: &str) -> Result<TensorData> {
        let info = self
            .header
            .info(name)
            .ok_or_else(|| Error::reading(&self.path, format!("it lacks {name}")))?;
        let (first, end) = info.data_offsets;
        let mut bytes = vec![0; end - first];
        self.file
            .read_exact_at(&mut bytes, self.start + first as u64)
            .map_err(|cause| Error::read_failed(&self.path, cause))?;
        tensor_data(&self.path, name, (info.dtype, &info.shape), &bytes, self.header.data_len())
    }
}
