//! Frozen weights that a checkpoint leaves out, since the program supplies them.

use std::collections::{BTreeMap, HashMap};

use burn::module::Module;
use burn::tensor::{DType, TensorData};
use serde::{Deserialize, Serialize};

use super::checksum::tensor_checksum;
use crate::api::weights::was_drawn;
use crate::base::notice::short_list;
use crate::sharding::Table;
use crate::{Result, Weights, ensure};

/// What tells a tensor from all others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    dtype: DType,
    pub(crate) checksum: String,
}

impl Fingerprint {
    /// Whether `data` is the tensor that was left out.
    pub fn matches(&self, data: TensorData) -> bool {
        tensor_checksum(&self.converted(data)) == self.checksum
    }

    /// `bf16-true` and `64-true` had converted the weights that the program supplied.
    fn converted(&self, data: TensorData) -> TensorData {
        let are_floats = self.dtype.is_float() && data.dtype().is_float();
        if are_floats { data.convert_dtype(self.dtype) } else { data }
    }
}

/// Fingerprints, by the paths of their weights.
pub(crate) type Fingerprints = BTreeMap<String, Fingerprint>;

/// Takes the fingerprints of the weights that the program has supplied. Those that the trainer drew
/// at random exist nowhere else, so checkpoints must hold them.
pub(crate) fn fingerprints(task: &impl Module) -> Result<Fingerprints> {
    let mut all = Fingerprints::new();
    let weights = Weights::of(task);
    for ((path, weight), _) in weights.iter().zip(weights.ids()).filter(|(_, id)| !was_drawn(*id)) {
        let data = weight.clone().into_data()?;
        let fingerprint = Fingerprint { dtype: data.dtype(), checksum: tensor_checksum(&data) };
        all.insert(path.to_owned(), fingerprint);
    }
    Ok(all)
}

/// Adds to `stored` the weights that were `left_out`, from `task`, which must have those very ones.
/// If the task holds shards as `table` says, every rank calls it.
pub(crate) fn fill_in(
    stored: &mut HashMap<String, TensorData>,
    left_out: &Fingerprints,
    task: &impl Module,
    table: Option<&Table>,
) -> Result<()> {
    for (path, weight) in Weights::of(task).iter() {
        let Some(expected) = left_out.get(path).filter(|_| !stored.contains_key(path)) else {
            continue;
        };
        let own = weight.clone().into_data()?;
        // A fingerprint is that of a whole weight.
        let whole = match table.and_then(|table| Some((table, table.whole_shape(path)?))) {
            Some((table, shape)) => table.gather(weight.clone(), shape)?.into_data()?,
            None => own.clone(),
        };
        if expected.matches(whole) {
            stored.insert(path.to_owned(), expected.converted(own));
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
