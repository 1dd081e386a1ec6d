//! One optimizer during a run: it accumulates gradients and applies them.

mod sharded;
mod state;
mod summing;

use std::collections::BTreeSet;

use burn::module::Module;
use burn::optim::StateSource;
use burn::tensor::{Device, Tensor};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{Layout, Readback, drop_all, runs_ahead};
use serde::{Deserialize, Serialize};

pub(crate) use self::state::PendingGradient;
use super::all_reduce::AllReduce;
use super::gradient::{Gradient, Parts};
use super::groups::{Groups, Request};
use super::selection::Selection;
use crate::api::weights::Replacements;
use crate::optim::optimization::Member;
use crate::sharding::Sharding;
use crate::{ClipAlgorithm, Error, Interval, Optimizer, Ranks, Rates, Result, Weights, ensure};

/// The trainer's settings that concern each optimizer.
pub(crate) struct UpdateSettings {
    pub clip: Option<(ClipAlgorithm, f64)>,
    pub shard_optimizer: bool,
    pub bf16_gradients: bool,
    pub sharding: Option<Sharding>,
}

pub(crate) struct Updater {
    pub member: Member,
    groups: Groups,
    selection: Selection,
    gradient: Gradient,
    /// Has the gradient while it is summed over the ranks.
    all_reduce: Option<AllReduce>,
    ranks: Ranks,
    in_bf16: bool,
    sharding: Option<Sharding>,
    /// The weights of the batches in `gradient`, together.
    weight: usize,
    /// What all ranks put into `gradient`, from their sum until the update.
    summed: Option<Contribution>,
    /// The parameters that have a part in `gradient`.
    used: Vec<bool>,
    /// Those that have had one on any rank since [`take_idle_paths`](Self::take_idle_paths).
    ever_used: Vec<bool>,
    /// The latest update's norms, and the parameters that it was for.
    in_flight: Option<(Readback, Vec<bool>)>,
    applied: u64,
    /// The updates that it has been asked for since the program started.
    pub attempted: u64,
    /// Each group's optimizer at the latest rates.
    current: Vec<Optimizer>,
}

pub(super) enum OverflowCheck {
    Applied {
        gradient_norm: f64,
    },
    /// With the path of a parameter whose gradient wasn't finite.
    Skipped(String),
}

/// What went into one optimizer's gradient: on one rank, or on all.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Contribution {
    /// The weights of its batches, together.
    pub weight: usize,
    /// The positions of the parameters that got no gradient.
    unused: Vec<usize>,
}

impl Contribution {
    pub fn merge(mut self, other: Self) -> Self {
        self.weight = self.weight.saturating_add(other.weight);
        self.unused.retain(|index| other.unused.binary_search(index).is_ok());
        self
    }
}

impl Updater {
    pub fn new(
        task: &impl Module,
        mut member: Member,
        settings: &UpdateSettings,
        device: &Device,
        ranks: &Ranks,
    ) -> Result<Self> {
        let weights = Weights::of(task);
        member.shard_table = settings.sharding.as_ref().map(|sharding| sharding.table.clone());
        member.check(&weights)?;
        let weights =
            weights.trainable().filter_floats(|path, weight| member.accepts(path, weight));
        ensure!(weights.iter().len() > 0, "{} has no trainable parameter", member.title());
        member.clip = member.clip.or(settings.clip);
        ensure!(
            settings.sharding.is_none() || !member.optimizers().any(Optimizer::is_burns),
            "shard_parameters needs one of Nilas's optimizers or an UpdateRule, and {} has one of Burn's",
            member.title()
        );
        let sharers = if settings.shard_optimizer { ranks } else { &Ranks::default() };
        let groups = Groups::new(&weights, &member, &mut StateSource::default(), device, sharers)?;
        Ok(Self {
            current: member.optimizers().cloned().collect(),
            used: vec![false; groups.paths.len()],
            ever_used: vec![false; groups.paths.len()],
            member,
            groups,
            selection: Selection::default(),
            gradient: Gradient::Zero,
            all_reduce: None,
            ranks: ranks.clone(),
            in_bf16: settings.bf16_gradients,
            sharding: settings.sharding.clone(),
            weight: 0,
            summed: None,
            in_flight: None,
            applied: 0,
            attempted: 0,
        })
    }

    pub fn paths(&self) -> &[String] {
        &self.groups.paths
    }

    fn clear_gradient(&mut self) {
        self.gradient = Gradient::Zero;
        self.weight = 0;
        self.summed = None;
        self.used.clear();
        self.used.resize(self.groups.paths.len(), false);
    }

    pub fn has_gradient(&self) -> bool {
        self.weight > 0
    }

    /// The gradient of each of its parameters.
    pub(super) fn gradients(
        &mut self,
        task: &impl Module,
        loss: Tensor<1>,
    ) -> Result<Vec<Option<AnyTensor>>> {
        let (_, params) = self.selection.find(task, &self.member, &self.groups.paths)?;
        let mut gradients = nilas_kernels::backward(&loss)?;
        Ok(params.iter().map(|param| param.take_gradient(&mut gradients)).collect())
    }

    /// Adds a micro-batch's gradient, times `weight` and `factor`.
    pub(super) fn add_batch(
        &mut self,
        parts: Vec<Option<AnyTensor>>,
        weight: usize,
        factor: f64,
    ) -> Result<()> {
        self.weight = self.weight.saturating_add(weight);
        self.add(parts, weight as f64 * factor)
    }

    /// The layout that [`add_joined`](Self::add_joined) takes, unless it has a gradient already.
    pub(super) fn layout_to_join(&self) -> Option<&Layout> {
        matches!(self.gradient, Gradient::Zero).then_some(&self.groups.layout)
    }

    /// As [`add_batch`](Self::add_batch), for a first gradient that has all its parts in one tensor.
    pub(super) fn add_joined(&mut self, gradient: Tensor<1>, weight: usize) {
        self.weight = self.weight.saturating_add(weight);
        self.used.fill(true);
        self.gradient = Gradient::Joined(gradient, weight as f64);
    }

    fn add(&mut self, parts: Vec<Option<AnyTensor>>, factor: f64) -> Result<()> {
        for (used, part) in self.used.iter_mut().zip(&parts) {
            *used |= part.is_some();
        }
        let sum = std::mem::take(&mut self.gradient);
        self.gradient = sum.add(parts, factor, &self.groups.layout, &self.groups.device)?;
        Ok(())
    }

    /// Each parameter's gradient of the mean loss, and the weight of the batches in that mean. The
    /// gradient that it holds is `scale` times too large.
    pub(super) fn mean_gradient(&self, scale: f64) -> Result<(Parts, usize)> {
        let Contribution { weight, unused, .. } =
            self.summed.clone().unwrap_or_else(|| self.contribution());
        if weight == 0 {
            return Ok((Vec::new(), 0));
        }
        let Groups { layout, device, .. } = &self.groups;
        let (mut parts, factor) = self.gradient.clone().into_parts(layout, device)?;
        for index in unused {
            parts[index] = None;
        }
        let factor = factor / (scale * weight as f64);
        let mean = |part: AnyTensor| part.cast(layout.dtype().into()).map_flat(|x| x * factor);
        Ok((parts.into_iter().map(|part| part.map(mean)).collect(), weight))
    }

    /// Has `parts` times `factor` for its gradient.
    pub(super) fn replace_gradient(&mut self, parts: Parts, factor: f64) {
        self.gradient = Gradient::Lone(parts, factor);
    }

    pub(super) fn discard_gradient(&mut self) -> Result<()> {
        if let Some(begun) = self.all_reduce.take() {
            begun.finish()?;
        }
        self.clear_gradient();
        Ok(())
    }

    /// Each group's rates for the coming update, if there is a schedule.
    fn scheduled_rates(&mut self, epoch: u64) -> Option<Vec<Rates>> {
        let ticks = if self.member.interval == Interval::Epoch { epoch } else { self.applied };
        let lrs = self.member.base_rates();
        Some(self.member.schedule.as_mut()?.group_rates(ticks, &lrs))
    }

    /// The main group's rates for the coming update, if there is a schedule.
    pub fn coming_rates(&mut self, epoch: u64) -> Option<Rates> {
        self.scheduled_rates(epoch)?.first().copied()
    }

    pub(super) fn set_rates(&mut self, epoch: u64) -> Result<()> {
        self.scheduled_rates(epoch).map_or(Ok(()), |rates| self.apply_rates(&rates))
    }

    fn apply_rates(&mut self, rates: &[Rates]) -> Result<()> {
        ensure!(
            rates.len() == self.current.len(),
            "the schedule gave {} rates for {} groups",
            rates.len(),
            self.current.len()
        );
        for (current, &Rates { lr, momentum }) in self.current.iter_mut().zip(rates) {
            ensure!(
                (0.0..f64::INFINITY).contains(&lr)
                    && momentum.is_none_or(|beta| (0.0..1.0).contains(&beta)),
                "the schedule gave the learning rate {lr} and the momentum {momentum:?}"
            );
            current.lr = lr;
            if !current.is_burns() {
                current.momentum = momentum.or(current.momentum);
            }
        }
        Ok(())
    }

    /// The latest rates: the main ones, then each group's.
    pub fn rates(&self) -> impl Iterator<Item = Rates> {
        self.current.iter().map(|own| Rates { lr: own.lr, momentum: own.momentum })
    }

    /// Queues an update by the gradient, which is `scale` times too large.
    /// [`wait_for_check`](Self::wait_for_check) must follow before the next.
    pub(super) fn update(
        &mut self,
        task: &mut impl Module,
        (scale, next_scales): (f64, Option<[f32; 2]>),
        all: &Contribution,
    ) -> Result<()> {
        let mut used = vec![true; self.used.len()];
        for &index in &all.unused {
            used[index] = false;
        }
        let mut divisor = scale * all.weight as f64;
        let mut max_norm = self.member.max_norm();
        let whole_norms =
            self.sharding.as_ref().map(|sharding| self.whole_norms(sharding, divisor));
        let whole_norms = whole_norms.transpose()?;
        let total = whole_norms.as_ref().map(|norms| norms[used.len()]);
        if let Some(total) = total {
            // A shard is clipped as the whole gradient would be.
            divisor /= (max_norm / (total.sqrt() + 1e-6)).min(1.0);
            max_norm = f64::INFINITY;
        }
        let request =
            Request { optimizers: &self.current, used: &used, divisor, max_norm, next_scales };
        let mut norms = whole_norms.map(Readback::ready);
        if total.is_none_or(f64::is_finite) {
            let (ids, weights) = self.selection.find(task, &self.member, &self.groups.paths)?;
            // A GPU frees them faster all at once.
            let old = if runs_ahead(&self.groups.device) { weights.clone() } else { Vec::new() };
            let (new, own_norms) =
                self.groups.apply(weights, std::mem::take(&mut self.gradient), &request)?;
            Replacements::floats(ids.into_iter().zip(new)).apply(task);
            drop_all(old);
            norms.get_or_insert(own_norms);
        }
        for (ever, now) in self.ever_used.iter_mut().zip(&used) {
            *ever |= now;
        }
        self.clear_gradient();
        self.attempted += 1;
        self.in_flight = norms.map(|norms| (norms, used));
        Ok(())
    }

    /// The loss scale that follows the update in flight, if the device chooses it.
    pub(super) fn next_scale(&self) -> Option<Tensor<1>> {
        self.groups.next_scale.clone()
    }

    /// Waits for the update in flight.
    pub(super) fn wait_for_check(&mut self) -> Result<OverflowCheck> {
        self.groups.next_scale = None;
        let (norms, used) =
            self.in_flight.take().ok_or_else(|| Error::failed("no update is in flight"))?;
        let norms = norms.wait()?;
        let total = norms[used.len()];
        let norms = &norms[..used.len()];
        self.groups.confirm(&used, total.is_finite());
        if total.is_finite() {
            self.applied += 1;
            return Ok(OverflowCheck::Applied { gradient_norm: total.sqrt() });
        }
        // Finite norms can still overflow in their sum; the largest is then to blame.
        let largest = || (0..norms.len()).max_by(|&a, &b| norms[a].total_cmp(&norms[b]));
        let culprit = norms.iter().position(|norm| !norm.is_finite()).or_else(largest).unwrap_or(0);
        Ok(OverflowCheck::Skipped(self.groups.paths[culprit].clone()))
    }

    /// The parameters that have had no gradient since the last call.
    pub fn take_idle_paths(&mut self) -> BTreeSet<String> {
        let is_idle = |&index: &usize| !self.ever_used[index] && !self.used[index];
        let idle =
            (0..self.used.len()).filter(is_idle).map(|index| self.groups.paths[index].clone());
        let idle = idle.collect();
        self.ever_used.fill(false);
        idle
    }
}
