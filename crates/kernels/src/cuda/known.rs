//! The memory of the weights that the latest update wrote in one flat tensor. The next step and the next
//! update would otherwise each ask Burn's two threads for every one of them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use burn_fusion::FusionTensor;
use burn_ir::TensorId;

use super::bridge::{Fusion, Lease, index_of, pin, primitives, resolve};
use super::locks::PerGpu;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;

/// It keeps the memory alive, and is consulted for as long as its owner keeps it. An entry can't go stale,
/// since Burn gives each result a new id, and writes to no memory that is shared.
pub(crate) struct Known(HashMap<TensorId, Arc<Lease>>);

static LATEST: PerGpu<Weak<Known>> = PerGpu::new();

impl Known {
    pub(super) fn install(gpu: usize, leases: HashMap<TensorId, Arc<Lease>>) -> Arc<Self> {
        let known = Arc::new(Self(leases));
        *LATEST.lock(gpu) = Arc::downgrade(&known);
        known
    }

    pub(super) fn latest(gpu: usize) -> Option<Arc<Self>> {
        LATEST.lock(gpu).upgrade()
    }

    pub(super) fn get(&self, id: TensorId) -> Option<Arc<Lease>> {
        self.0.get(&id).cloned()
    }

    /// The lease of each of the `tensors` that is known, and then all the others.
    #[allow(clippy::type_complexity)]
    pub(super) fn sort(
        gpu: usize,
        tensors: Vec<FusionTensor<Fusion>>,
    ) -> (Vec<Option<Arc<Lease>>>, Vec<FusionTensor<Fusion>>) {
        let latest = Self::latest(gpu);
        let mut others = Vec::new();
        let look_up = |tensor: FusionTensor<Fusion>| {
            let lease = latest.as_ref().and_then(|known| known.get(tensor.id));
            others.extend(lease.is_none().then_some(tensor));
            lease
        };
        (tensors.into_iter().map(look_up).collect(), others)
    }
}

/// Has Burn queue all that the tensors wait for, and leases them. However many they are, that
/// takes two round trips to Burn's threads.
pub(super) fn lease(tensors: Vec<AnyTensor>) -> Result<Vec<Arc<Lease>>> {
    let gpu = tensors.first().and_then(|tensor| index_of(&tensor.device())).unwrap_or(0);
    let (known, others) = Known::sort(gpu, primitives(tensors)?);
    let mut others = pin(resolve(others)?)?.into_iter();
    Ok(known.into_iter().filter_map(|lease| lease.or_else(|| others.next())).collect())
}
