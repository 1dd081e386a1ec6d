//! The checksums in a checkpoint.

use std::collections::BTreeMap;

use burn::tensor::TensorData;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::files::tensors::type_name;

pub(super) fn checksum(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

/// It covers the tensor's type and shape too.
pub(super) fn tensor_checksum(data: &TensorData) -> String {
    let axes: String = data.shape().iter().map(|len| format!(" {len}")).collect();
    let seed = xxh3_64(format!("{}{axes}", type_name(data.dtype())).as_bytes());
    format!("{:016x}", xxh3_64_with_seed(data.as_bytes(), seed))
}

pub(super) fn checksums(tensors: &[(String, TensorData)]) -> BTreeMap<String, String> {
    tensors.iter().map(|(name, data)| (name.clone(), tensor_checksum(data))).collect()
}
