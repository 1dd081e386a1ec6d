//! Updates sharded parameters with an optimizer that needs them whole, such as Muon.
//!
//! The ranks gather a few parameters at a time, with their gradients and state. Each rank then makes
//! the same update, and keeps its own shard of the results.

use std::sync::Arc;

use burn::tensor::{Device, Shape, Tensor};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{FlatOptimizer, Gradient, Group, UpdateArgs};

use super::gradient::Parts;
use crate::Result;
use crate::api::ranks::layout_for;
use crate::sharding::Table;

/// No more values than this are whole at once, unless one parameter has more.
const MOST_VALUES: usize = 1 << 25;

/// Sharded parameters of one shape.
pub(super) struct GatheredGroup {
    /// It keeps this rank's shards of the state.
    pub shards: Group,
    /// Its one group has the whole state, during an update only.
    whole: FlatOptimizer,
    shape: Shape,
    table: Arc<Table>,
    device: Device,
}

impl GatheredGroup {
    /// Sorts parameters, each with its index and its whole shape, into those that are gathered together.
    pub fn batches(parameters: impl Iterator<Item = (usize, Shape)>) -> Vec<(Shape, Vec<usize>)> {
        let mut batches: Vec<(Shape, Vec<usize>)> = Vec::new();
        for (index, shape) in parameters {
            let room = MOST_VALUES / shape.num_elements();
            match batches.iter_mut().find(|(own, batch)| *own == shape && batch.len() < room) {
                Some((_, batch)) => batch.push(index),
                None => batches.push((shape, vec![index])),
            }
        }
        batches
    }

    pub fn new(shards: Group, shape: Shape, table: &Arc<Table>, device: &Device) -> Self {
        let count = shards.parameters.len();
        let layout = layout_for(vec![shape.clone(); count], shards.layout.dtype());
        let group = Group {
            number: shards.number,
            function: shards.function.clone(),
            parameters: (0..count).collect(),
            layout: layout.clone(),
            state: Vec::new(),
        };
        let whole = FlatOptimizer::new(layout, 0..count, vec![group], device);
        Self { shards, whole, shape, table: table.clone(), device: device.clone() }
    }

    /// Replaces its parameters among the `weights`. Every rank calls it, with a gradient that is finite
    /// and needs no more clipping by norm.
    pub fn apply(
        &mut self,
        weights: &mut [AnyTensor],
        gradients: &mut Parts,
        args: &UpdateArgs,
    ) -> Result<()> {
        let indices = self.shards.parameters.clone();
        let steps: Vec<_> = indices.iter().map(|&index| args.steps[index]).collect();
        if steps.iter().all(Option::is_none) {
            return Ok(());
        }
        let own_weights = indices.iter().map(|&index| Some(weights[index].clone())).collect();
        let mut whole_weights = self.gather(self.join(own_weights)?)?;
        let own_gradients = indices.iter().map(|&index| gradients[index].take()).collect();
        let whole_gradients = self.gather(self.join(own_gradients)?)?;
        for flat in std::mem::take(&mut self.shards.state) {
            let parts = self.gather(flat)?.into_iter().map(Some).collect();
            let group = &mut self.whole.groups[0];
            group.state.push(group.layout.accumulate(None, parts, 1.0, &self.device)?);
        }

        let args = UpdateArgs { steps, next_scales: None, wants_factor: false, ..args.clone() };
        let gradient = Gradient::Parts(whole_gradients.into_iter().map(Some).collect());
        self.whole.update(&mut whole_weights, gradient, &args)?;

        for flat in std::mem::take(&mut self.whole.groups[0].state) {
            let own = self.cut(self.whole.groups[0].layout.split(flat)?)?;
            self.shards.state.push(own);
        }
        for (index, new) in
            indices.into_iter().zip(self.shards.layout.split(self.cut(whole_weights)?)?)
        {
            weights[index] = new;
        }
        Ok(())
    }

    fn join(&self, shards: Parts) -> Result<Tensor<1>> {
        Ok(self.shards.layout.accumulate(None, shards, 1.0, &self.device)?)
    }

    /// Returns the whole tensors, given a flat tensor of this rank's shards.
    fn gather(&self, flat: Tensor<1>) -> Result<Vec<AnyTensor>> {
        let shards = self.shards.layout.split(flat)?;
        shards.into_iter().map(|shard| self.table.gather(shard, &self.shape)).collect()
    }

    /// Returns a flat tensor of this rank's shards, given the whole tensors.
    fn cut(&self, wholes: Vec<AnyTensor>) -> Result<Tensor<1>> {
        let cut = self.table.cut(&self.shape);
        let shard = |whole: AnyTensor| {
            let whole = (!cut.values.is_empty()).then_some(whole)?;
            let values = whole.flatten().slice([cut.values.clone()]);
            let zeros = Tensor::<1>::zeros([cut.shape[0]], (&self.device, values.dtype()));
            let padded = zeros.slice_assign(0..cut.values.len(), values);
            Some(AnyTensor::from(padded).reshape(cut.shape.clone()))
        };
        self.join(wholes.into_iter().map(shard).collect())
    }
}
