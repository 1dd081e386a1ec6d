//! Collects the outputs of `nilas predict`, and writes them as one safetensors file.

use std::path::Path;

use burn::tensor::TensorData;
use nilas_pytorch::Value;
use nilas_trainer::core::files::write_tensors;
use nilas_trainer::core::{Result, ensure};
use serde::{Deserialize, Serialize};

/// Each output of one batch that has a row for each sample, under the name that the file gives it.
#[derive(Serialize, Deserialize)]
pub struct Prediction(Vec<(String, TensorData)>);

impl Prediction {
    pub fn of(outputs: Vec<(String, Value)>, samples: usize) -> Result<Self> {
        let mut kept = Vec::new();
        for (name, value) in outputs.into_iter().filter(|(_, value)| !value.shape().is_empty()) {
            let shape = value.shape();
            ensure!(
                shape[0] == samples,
                "the output {name} has the shape {shape:?}, for a batch of {samples} samples"
            );
            let is_position = name.starts_with(|first: char| first.is_ascii_digit());
            kept.push((
                if is_position { format!("output.{name}") } else { name },
                value.into_data()?,
            ));
        }
        ensure!(!kept.is_empty(), "the model returns only scalars, so it has nothing to predict");
        Ok(Self(kept))
    }
}

pub fn write(path: &Path, batches: &[Prediction], classes: &[String]) -> Result<()> {
    let mut tensors = Vec::new();
    for (place, (name, _)) in batches.iter().take(1).flat_map(|first| first.0.iter().enumerate()) {
        let parts: Vec<_> = batches.iter().map(|batch| &batch.0[place].1).collect();
        tensors.push((name.clone(), join(name, &parts)?));
    }
    write_tensors(path, &tensors, &[("classes", &serde_json::to_string(classes)?)])
}

/// Batches of text differ in length, so each sample is padded with zeros to the longest.
fn join(name: &str, parts: &[&TensorData]) -> Result<TensorData> {
    let longest = parts
        .iter()
        .max_by_key(|part| part.shape().as_slice().get(1).copied())
        .unwrap_or(&parts[0]);
    let mut shape = longest.shape().to_vec();
    let sample_bytes = longest.as_bytes().len() / shape[0];
    let mut bytes = Vec::new();
    for part in parts {
        let own = part.shape().as_slice();
        ensure!(
            own.get(2..) == shape.get(2..),
            "batches of the output {name} have the shapes {own:?} and {shape:?}"
        );
        for sample in part.as_bytes().chunks((part.as_bytes().len() / own[0]).max(1)) {
            bytes.extend_from_slice(sample);
            bytes.resize(bytes.len() + sample_bytes - sample.len(), 0);
        }
    }
    shape[0] = parts.iter().map(|part| part.shape()[0]).sum();
    Ok(TensorData::from_bytes_vec(bytes, shape, longest.dtype()))
}
