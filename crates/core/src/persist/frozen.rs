//! Frozen weights that a checkpoint leaves out, since the program supplies them.

use std::collections::{BTreeMap, HashMap};

use burn::module::Module;
use burn::tensor::{DType, TensorData};
use serde::{Deserialize, Serialize};

use super::checksum::tensor_checksum;
use crate::base::notice::short_list;
use crate::{Result, Weights, ensure};

/// What tells a tensor from all others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    dtype: DType,
    pub checksum: String,
}

/// Fingerprints, by the paths of their weights.
pub(crate) type Fingerprints = BTreeMap<String, Fingerprint>;

pub(crate) fn fingerprints(task: &impl Module) -> Result<Fingerprints> {
    let mut all = Fingerprints::new();
    for (path, weight) in Weights::of(task).iter() {
        let data = weight.clone().into_data()?;
        let fingerprint = Fingerprint { dtype: data.dtype(), checksum: tensor_checksum(&data) };
        all.insert(path.to_owned(), fingerprint);
    }
    Ok(all)
}

/// Adds to `stored` the weights that were `left_out`, from `task`, which must have those very ones.
pub(crate) fn fill_in(
    stored: &mut HashMap<String, TensorData>,
    left_out: &Fingerprints,
    task: &impl Module,
) -> Result<()> {
    for (path, weight) in Weights::of(task).iter() {
        let Some(expected) = left_out.get(path).filter(|_| !stored.contains_key(path)) else {
            continue;
        };
        // `bf16-true` and `64-true` had converted the weights that the program supplied.
        let data = weight.clone().into_data()?;
        let data =
            if expected.dtype.is_float() { data.convert_dtype(expected.dtype) } else { data };
        if tensor_checksum(&data) == expected.checksum {
            stored.insert(path.to_owned(), data);
        }
    }
    let others: Vec<_> = left_out.keys().filter(|path| !stored.contains_key(*path)).collect();
    ensure!(
        others.is_empty(),
        "the checkpoint leaves out frozen weights, and the model doesn't have the ones that the run \
         began with: {}. Give it those first",
        short_list(&others, ", ")
    );
    Ok(())
}
