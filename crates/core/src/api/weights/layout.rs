//! How a file of weights names its tensors, and which of them it transposes.

use std::collections::BTreeSet;
use std::path::Path;

use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};

use crate::files::tensors::read_optional_metadata;
use crate::{Error, Result, ensure};

const LAYOUT_KEY: &str = "nilas_layout";
const LAYOUT_VERSION: u64 = 1;
/// The entry that transformers writes, and expects, in a file of PyTorch's tensors.
const PYTORCH_FORMAT: (&str, &str) = ("format", "pt");
const NORMALIZATIONS: [&str; 5] =
    ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RmsNorm"];

/// Whose names and layouts a file has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Convention {
    /// A `Linear`'s weight is `[outputs, inputs]`, and a normalization has a `weight` and a `bias`.
    PyTorch,
    /// Each tensor is under its path, as the module holds it.
    Nilas,
}

/// The value of [`LAYOUT_KEY`] in a safetensors file's metadata.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u64,
    convention: Convention,
    untransposed: BTreeSet<String>,
}

/// What is known of a file's layout.
#[derive(Clone, Debug)]
pub struct FileLayout {
    /// The convention that the file follows.
    pub convention: Convention,
    /// The `Linear` weights that are `[inputs, outputs]` despite it, if the file lists them.
    pub untransposed: Option<BTreeSet<String>>,
    /// Whether the file suggests another convention than the one that was assumed for it.
    is_doubtful: bool,
}

impl FileLayout {
    /// The layout of a file whose format leaves no doubt about its convention.
    pub fn of(convention: Convention) -> Self {
        Self { convention, untransposed: None, is_doubtful: false }
    }

    /// Reads the layout that a safetensors file records. One that records none has the `assumed` one.
    pub fn read(path: &Path, assumed: Convention) -> Result<Self> {
        let metadata = read_optional_metadata(path)?;
        let entry = |key: &str| metadata.as_ref()?.get(key).map(String::as_str);
        if let Some(text) = entry(LAYOUT_KEY) {
            let record = serde_json::from_str::<Record>(text).ok();
            let record = record.filter(|record| record.version == LAYOUT_VERSION);
            let Record { convention, untransposed, .. } = record.ok_or_else(|| {
                Error::reading(path, "its record of its layout is damaged, or from a later Nilas")
            })?;
            return Ok(Self { untransposed: Some(untransposed), ..Self::of(convention) });
        }
        if entry(PYTORCH_FORMAT.0) == Some(PYTORCH_FORMAT.1) {
            return Ok(Self::of(Convention::PyTorch));
        }
        // Before files recorded their layout, `join` wrote an empty table of metadata.
        let looks_joined = metadata.is_some_and(|metadata| metadata.is_empty());
        let likely = if looks_joined { Convention::Nilas } else { Convention::PyTorch };
        Ok(Self { is_doubtful: likely != assumed, ..Self::of(assumed) })
    }

    /// The metadata with which a safetensors file records its layout.
    pub fn metadata(
        convention: Convention,
        untransposed: BTreeSet<String>,
    ) -> Result<Vec<(&'static str, String)>> {
        let record = Record { version: LAYOUT_VERSION, convention, untransposed };
        let mut metadata = vec![(LAYOUT_KEY, serde_json::to_string(&record)?)];
        if convention == Convention::PyTorch {
            metadata.push((PYTORCH_FORMAT.0, PYTORCH_FORMAT.1.to_owned()));
        }
        Ok(metadata)
    }

    /// Fails if the layout is in doubt and a wrong one would go unnoticed, because all the `Linear`
    /// weights that are loaded have square `shapes`.
    pub fn check_is_certain<'a>(&self, shapes: impl Iterator<Item = &'a [usize]>) -> Result<()> {
        let shapes: Vec<_> = shapes.filter(|shape| shape != &[1, 1]).collect();
        let are_square = shapes.iter().all(|shape| shape.first() == shape.last());
        ensure!(
            !self.is_doubtful || shapes.is_empty() || !are_square,
            "the file doesn't record whether its Linear weights are transposed, and their square \
             shapes don't tell. If it comes from PyTorch, save it with metadata={{\"format\": \"pt\"}}; \
             if it comes from a checkpoint, join that again"
        );
        Ok(())
    }
}

/// Follows a visit of a module, and tells how a file names the tensor that is being visited.
#[derive(Default)]
pub struct FieldTracker {
    /// Each field's name, with the kind of module that it belongs to.
    fields: Vec<(String, String)>,
}

impl FieldTracker {
    /// Takes the arguments of a visitor's `enter_module`.
    pub fn enter(&mut self, name: &str, container: &str) {
        self.fields.push((name.to_owned(), container.to_owned()));
    }

    /// Undoes the latest [`enter`](Self::enter).
    pub fn exit(&mut self) {
        self.fields.pop();
    }

    fn layer_and_field(&self) -> (&str, &str) {
        let Some((field, container)) = self.fields.last() else { return ("", "") };
        (container.strip_prefix("Struct:").unwrap_or_default(), field)
    }

    fn path_ending_in(&self, field: Option<&str>) -> String {
        let named = self.fields.iter().filter(|(_, container)| !container.starts_with("Enum:"));
        let mut parts: Vec<&str> = named.map(|(name, _)| name.as_str()).collect();
        if let (Some(last), Some(field)) = (parts.last_mut(), field) {
            *last = field;
        }
        parts.join(".")
    }

    /// The tensor's name under a convention. Nilas's is its path.
    pub fn name(&self, convention: Convention) -> String {
        self.path_ending_in(match self.layer_and_field() {
            _ if convention == Convention::Nilas => None,
            (layer, "gamma") if NORMALIZATIONS.contains(&layer) => Some("weight"),
            (layer, "beta") if NORMALIZATIONS.contains(&layer) => Some("bias"),
            ("PRelu", "alpha") => Some("weight"),
            _ => None,
        })
    }

    /// The name of the count of batches that PyTorch keeps beside this tensor, and Burn doesn't.
    pub fn counter(&self, convention: Convention) -> Option<String> {
        let has_counter = convention == Convention::PyTorch
            && self.layer_and_field() == ("BatchNorm", "running_mean");
        has_counter.then(|| self.path_ending_in(Some("num_batches_tracked")))
    }

    /// Whether the tensor is a `Linear`'s weight, which PyTorch transposes.
    pub fn is_linear_weight(&self) -> bool {
        self.layer_and_field() == ("Linear", "weight")
    }

    /// Whether the tensor is part of a reparameterization, such as a LoRA adapter.
    pub fn is_in_adapter(&self) -> bool {
        self.fields.iter().any(|(_, container)| container == "Reparameterization")
    }
}

/// Swaps a matrix's axes. Any other tensor stays as it is.
pub fn transposed(data: TensorData) -> TensorData {
    let &[rows, columns] = data.shape().as_slice() else { return data };
    let (size, bytes) = (data.dtype().size(), data.as_bytes());
    let mut swapped = Vec::with_capacity(bytes.len());
    for column in 0..columns {
        for row in 0..rows {
            swapped.extend_from_slice(&bytes[(row * columns + column) * size..][..size]);
        }
    }
    TensorData::from_bytes_vec(swapped, [columns, rows], data.dtype())
}
