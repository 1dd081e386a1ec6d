//! An optimizer's state, on its way to a checkpoint and back.

use std::collections::{HashMap, HashSet};

use burn::module::Module;
use burn::optim::StateSource;
use burn::tensor::{DType, TensorData};
use nilas_kernels::AnyTensor;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Updater;
use crate::optim::schedule::in_proportion;
use crate::step::groups::Groups;
use crate::step::selection::Selection;
use crate::step::shards::{Exported, Scalars};
use crate::{Rates, Result, Weights, ensure};

/// One rank's gradient that a manual optimizer has yet to apply, apart from its tensors.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PendingGradient {
    weight: usize,
    /// What the tensors are to be multiplied by.
    factor: f64,
    /// The parameters that they are for.
    pub paths: Vec<String>,
}

/// What a checkpoint keeps of an optimizer, apart from its tensors and its schedule's own state.
#[derive(Serialize, Deserialize)]
struct Saved {
    applied: u64,
    parameters: Vec<String>,
    scalars: Scalars,
    /// The schedule's latest rate and momentum for the main group.
    #[serde(default)]
    rates: Option<(f64, Option<f64>)>,
    /// The same for the other groups. Older checkpoints lack them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    group_rates: Vec<(f64, Option<f64>)>,
}

impl Updater {
    /// Takes on the parameters that have been unfrozen. Those that were frozen keep their state.
    pub fn adopt_unfrozen(&mut self, task: &impl Module) -> Result<()> {
        let known: HashSet<_> = self.groups.paths.iter().map(String::as_str).collect();
        let weights = Weights::listed(task).filter_floats(|path, weight| {
            self.member.accepts(path, weight) && (weight.is_require_grad() || known.contains(path))
        });
        if weights.iter().len() <= known.len() {
            return Ok(());
        }
        let (scalars, tensors) = self.export(true)?;
        let tensors = tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.into_data()?)));
        let pending = self.pending_gradient()?;
        self.rebuild(&weights, scalars, tensors.collect::<Result<_>>()?)?;
        match pending {
            Some((pending, tensors)) => self.add_pending(pending, tensors),
            None => Ok(()),
        }
    }

    fn rebuild(
        &mut self,
        weights: &Weights,
        scalars: Scalars,
        tensors: HashMap<String, TensorData>,
    ) -> Result<()> {
        // State that was saved in another precision takes this one's type.
        let is_wide = weights.iter().any(|(_, weight)| weight.dtype() == DType::F64);
        let dtype = if is_wide { DType::F64 } else { DType::F32 };
        let mut source = StateSource::new(scalars);
        for (name, data) in tensors {
            let data = if data.dtype().is_float() { data.convert_dtype(dtype) } else { data };
            source.insert_tensor(name, data);
        }
        let Groups { device, shards, .. } = &self.groups;
        self.groups = Groups::new(weights, &self.member, &mut source, device, shards.ranks())?;
        self.selection = Selection::default();
        self.ever_used = vec![false; self.groups.paths.len()];
        self.clear_gradient();
        Ok(())
    }

    /// With sharded state all ranks call it, and those that `want` it get the tensors.
    fn export(&self, want: bool) -> Result<Exported> {
        let own = self.groups.export()?;
        self.groups.shards.join_state(own, &self.groups.device, want)
    }

    pub fn is_sharded(&self) -> bool {
        self.groups.shards.ranks().world_size() > 1
    }

    /// If it [is sharded](Self::is_sharded), all ranks call this, and rank 0 gets the tensors.
    pub fn state(&self) -> Result<(Value, Vec<(String, AnyTensor)>)> {
        let (scalars, tensors) = self.export(self.ranks.rank() == 0)?;
        let scheduled = self.rates().filter(|_| self.member.schedule.is_some());
        let mut rates = scheduled.map(|rates| (rates.lr, rates.momentum));
        let saved = Saved {
            applied: self.applied,
            parameters: self.groups.paths.clone(),
            scalars,
            rates: rates.next(),
            group_rates: rates.collect(),
        };
        Ok((serde_json::to_value(saved)?, tensors))
    }

    /// Takes back what [`state`](Self::state) gave, and returns the schedule's rate at that time.
    /// Its rates are taken back only if it `is_unchanged`, since they'd otherwise outlast new settings.
    pub fn restore(
        &mut self,
        task: &impl Module,
        state: &Value,
        tensors: HashMap<String, TensorData>,
        is_unchanged: bool,
    ) -> Result<Option<f64>> {
        let Saved { applied, parameters, scalars, rates, group_rates } = Saved::deserialize(state)?;
        let counts = scalars.values().filter_map(|scalar| u64::try_from(*scalar).ok());
        ensure!(
            counts.chain([applied]).all(|count| count <= 1 << 53),
            "an optimizer's counter is impossible"
        );
        let known: HashSet<_> = parameters.iter().map(String::as_str).collect();
        let weights = Weights::listed(task).filter_floats(|path, weight| {
            self.member.accepts(path, weight) && known.contains(path)
        });
        ensure!(
            weights.iter().len() == parameters.len() && !parameters.is_empty(),
            "{} had other parameters",
            self.member.title()
        );
        self.rebuild(&weights, scalars, tensors)?;
        self.applied = applied;
        if let Some((lr, momentum)) = rates.filter(|_| is_unchanged) {
            let main = Rates { lr, momentum };
            let groups = group_rates.into_iter().map(|(lr, momentum)| Rates { lr, momentum });
            let mut all: Vec<_> = [main].into_iter().chain(groups).collect();
            if all.len() != self.current.len() {
                // The releases that saved only the main rate kept the others in proportion to it.
                all = in_proportion(main, &self.member.base_rates());
            }
            self.apply_rates(&all)?;
        }
        Ok(rates.map(|(lr, _)| lr))
    }

    /// The gradient that it has yet to apply, with a tensor for each of its paths.
    pub fn pending_gradient(&self) -> Result<Option<(PendingGradient, Vec<AnyTensor>)>> {
        if !self.has_gradient() {
            return Ok(None);
        }
        let (parts, factor) =
            self.gradient.clone().into_parts(&self.groups.layout, &self.groups.device)?;
        let all = self.groups.paths.iter().zip(parts).zip(&self.used);
        let used =
            all.filter_map(|((path, part), &used)| Some((path.clone(), part.filter(|_| used)?)));
        let (paths, tensors) = used.unzip();
        Ok(Some((PendingGradient { weight: self.weight, factor, paths }, tensors)))
    }

    /// Adds what [`pending_gradient`](Self::pending_gradient) gave.
    pub fn add_pending(&mut self, pending: PendingGradient, tensors: Vec<AnyTensor>) -> Result<()> {
        let Groups { paths, layout, device, .. } = &self.groups;
        let mut by_path: HashMap<_, _> = pending.paths.iter().zip(tensors).collect();
        let part = |path| Some(by_path.remove(path)?.to_device(device).cast(layout.dtype().into()));
        let parts = paths.iter().map(part).collect();
        self.weight = self.weight.saturating_add(pending.weight);
        self.add(parts, pending.factor)
    }
}
