//! What an optimizer does otherwise when parameters are sharded.

use burn::module::Module;
use burn::tensor::Tensor;
use nilas_kernels::AnyTensor;
use nilas_kernels::compile::Scope;
use nilas_kernels::device::squared_norms;

use super::Updater;
use crate::Result;
use crate::api::collective::Transfer;
use crate::api::ranks::layout_for;
use crate::sharding::Sharding;
use crate::step::gradient::{Gradient, Parts};

impl Updater {
    /// Each parameter's part is kept apart, since the ranks have yet to sum only some.
    fn take_parts(&mut self) -> Parts {
        match std::mem::take(&mut self.gradient) {
            Gradient::Lone(parts, _) => parts,
            Gradient::Zero | Gradient::Joined(..) | Gradient::Flat(_) => {
                vec![None; self.used.len()]
            }
        }
    }

    /// Adds a micro-batch's gradient, times `weight`. The sharded parameters' part goes to its owners at once.
    pub(in crate::step) fn backward_sharded(
        &mut self,
        sharding: &Sharding,
        task: &impl Module,
        (loss, weight): (Tensor<1>, usize),
        scope: Scope,
    ) -> Result<()> {
        let (_, params) = self.selection.find(task, &self.member, &self.groups.paths)?;
        sharding.begin_backward(weight as f64);
        let mut gradients = nilas_kernels::backward(&loss)?;
        let of_sharded = sharding.take_gradients(&mut gradients);
        let mut sums = self.take_parts();
        for ((param, sum), used) in params.iter().zip(&mut sums).zip(&mut self.used) {
            let Some(part) = param.take_gradient(&mut gradients) else { continue };
            let earlier = sum.take().map(AnyTensor::flatten);
            *sum = Some(part.widen().map_flat(|part| {
                earlier.into_iter().fold(part * weight as f64, |part, sum| sum + part)
            }));
            *used = true;
        }
        self.gradient = Gradient::Lone(sums, 1.0);
        self.weight = self.weight.saturating_add(weight);
        drop(gradients);
        scope.end()?;
        sharding.scatter(of_sharded)
    }

    /// Takes the sharded parameters' gradients, once all ranks have sent theirs.
    pub(in crate::step) fn collect_shards(&mut self, sharding: &Sharding) {
        let mut sums = sharding.take_sums();
        let mut parts = self.take_parts();
        for ((path, part), used) in self.groups.paths.iter().zip(&mut parts).zip(&mut self.used) {
            if let Some(sum) = sums.remove(path.as_str()) {
                (*part, *used) = (Some(sum), true);
            }
        }
        self.gradient = Gradient::Lone(parts, 1.0);
    }

    /// Sums the gradients of the parameters that are whole on every rank.
    pub(super) fn sum_whole_parts(&mut self, sharding: &Sharding) -> Result<()> {
        let mut parts = self.take_parts();
        let groups = &self.groups;
        let whole: Vec<_> =
            (0..parts.len()).filter(|&index| !sharding.has(&groups.paths[index])).collect();
        if !whole.is_empty() {
            let layout = layout_for(
                whole.iter().map(|&index| groups.layout.shapes()[index].clone()),
                groups.layout.dtype(),
            );
            let own = whole.iter().map(|&index| parts[index].take()).collect();
            let transfers =
                vec![Transfer::sum(layout.accumulate(None, own, 1.0, &groups.device)?)];
            let sums = layout.split(self.ranks.0.start("gradients", transfers)?()?.remove(0))?;
            whole.into_iter().zip(sums).for_each(|(index, sum)| parts[index] = Some(sum));
        }
        self.gradient = Gradient::Lone(parts, 1.0);
        Ok(())
    }

    /// The squared norm of each parameter's whole gradient over `divisor`, and then their sum. All ranks
    /// get the same.
    pub(super) fn whole_norms(&self, sharding: &Sharding, divisor: f64) -> Result<Vec<f64>> {
        let (parts, factor) =
            self.gradient.clone().into_parts(&self.groups.layout, &self.groups.device)?;
        let mut found = squared_norms(parts.iter().flatten())?.into_iter();
        let own: Vec<_> = parts
            .iter()
            .map(|part| part.as_ref().and_then(|_| found.next()).unwrap_or(0.0))
            .collect();
        let all = self.ranks.gather("the gradient's norm", own)?;
        let of_parameter = |(index, path): (usize, &String)| {
            let holders = if sharding.has(path) { sharding.table.group } else { 1 };
            all[..holders].iter().map(|norms| norms[index]).sum::<f64>()
                * (factor / divisor).powi(2)
        };
        let mut norms: Vec<_> = self.groups.paths.iter().enumerate().map(of_parameter).collect();
        // The update itself squares in f32, where this much is infinite.
        let total: f64 = norms.iter().sum();
        norms.push(if total > f32::MAX.into() { f64::INFINITY } else { total });
        Ok(norms)
    }
}
