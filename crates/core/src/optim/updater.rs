//! One optimizer during a run: it accumulates gradients and applies them.

use std::collections::{HashMap, HashSet};

use burn::module::Module;
use burn::optim::StateSource;
use burn::tensor::{Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::internal::{GradientSink, Readback};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::gradient::Gradient;
use super::reduction::Reduction;
use super::rule::{Order, Rule, Scalars};
use super::shards::Exported;
use super::{ClipAlgorithm, Interval, Kind, Member, Optimizer, Rates, Schedule};
use crate::{FitOptions, Ranks, Result, Weights, ensure};

/// What a checkpoint keeps of an optimizer.
pub(crate) type OptimizerState = (Value, Vec<(String, AnyTensor)>);

pub(crate) struct Updater {
    member: Member,
    clip: Option<(ClipAlgorithm, f64)>,
    rule: Rule,
    /// Each parameter's place in [`Member::optimizers`].
    group_of: Vec<usize>,
    gradient: Gradient,
    /// Has the gradient while it is summed over the ranks.
    reduction: Option<Reduction>,
    ranks: Ranks,
    in_bf16: bool,
    /// The samples in `gradient`.
    pub samples: usize,
    /// The parameters that have a part in `gradient`.
    used: Vec<bool>,
    /// The latest update's norms, and the parameters that it was for.
    in_flight: Option<(Readback, Vec<bool>)>,
    applied: u64,
    /// Each group's optimizer at the latest rates.
    current: Vec<Optimizer>,
}

pub(crate) enum Verdict {
    Applied {
        gradient_norm: f64,
    },
    /// With the path of a parameter whose gradient wasn't finite.
    Skipped(String),
}

impl Member {
    /// The main one, then the groups'.
    pub(super) fn optimizers(&self) -> impl Iterator<Item = &Optimizer> {
        [&self.optimizer].into_iter().chain(self.groups.iter().map(|(_, optimizer)| optimizer))
    }

    fn accepts(&self, path: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only(path))
    }

    fn group_of(&self, path: &str) -> usize {
        self.groups.iter().position(|(accepts, _)| accepts(path)).map_or(0, |group| group + 1)
    }

    fn check(&self, weights: &Weights) -> Result<()> {
        for optimizer in self.optimizers() {
            let lr = optimizer.lr;
            ensure!(
                (0.0..f64::INFINITY).contains(&lr),
                "a learning rate must be 0 or more, not {lr}"
            );
            if let Kind::AdamW(adamw) = &optimizer.kind {
                adamw.check()?;
            }
        }
        let paths: Vec<_> = weights.iter().map(|(path, _)| path).collect();
        let own = || paths.iter().filter(|path| self.accepts(path));
        let name = self.title();
        ensure!(own().count() > 0, "{name} selects no parameter; the task has {paths:?}");
        for group in 1..=self.groups.len() {
            ensure!(
                own().any(|path| self.group_of(path) == group),
                "group {group} of {name} selects no parameter; there are {:?}",
                own().collect::<Vec<_>>()
            );
        }
        Ok(())
    }

    fn title(&self) -> String {
        format!("the optimizer {}", self.name).trim_end().to_owned()
    }

    /// Its rule for the parameters that are trainable now, and the group of each.
    fn rule(
        &self,
        weights: &Weights,
        mut source: StateSource,
        device: &Device,
        sharers: &Ranks,
    ) -> Result<(Rule, Vec<usize>)> {
        let group_of: Vec<_> = weights.iter().map(|(path, _)| self.group_of(path)).collect();
        Ok((
            Rule::new(weights, &self.of_groups(&group_of), &mut source, device, sharers)?,
            group_of,
        ))
    }

    fn of_groups(&self, groups: &[usize]) -> Vec<&Optimizer> {
        groups.iter().filter_map(|&group| self.optimizers().nth(group)).collect()
    }
}

impl Updater {
    /// `planned` has the run's updates and its epochs, where they are known.
    pub fn new(
        task: &impl Module,
        mut member: Member,
        planned: [Option<u64>; 2],
        options: &FitOptions,
        device: &Device,
        ranks: &Ranks,
    ) -> Result<Self> {
        let weights = Weights::of(task);
        member.check(&weights)?;
        if let Some(schedule) = &mut member.schedule {
            schedule.prepare(planned[usize::from(member.interval == Interval::Epoch)])?;
        }
        let weights = weights.trainable().filter(|path| member.accepts(path));
        ensure!(weights.iter().len() > 0, "{} has no trainable parameter", member.title());
        let sharers = if options.shard_optimizer { ranks } else { &Ranks::default() };
        let (rule, group_of) = member.rule(&weights, StateSource::default(), device, sharers)?;
        Ok(Self {
            current: member.optimizers().cloned().collect(),
            used: vec![false; group_of.len()],
            member,
            clip: options.gradient_clip_val.map(|limit| (options.gradient_clip_algorithm, limit)),
            rule,
            group_of,
            gradient: Gradient::Zero,
            reduction: None,
            ranks: ranks.clone(),
            in_bf16: options.bf16_gradients,
            samples: 0,
            in_flight: None,
            applied: 0,
        })
    }

    pub fn name(&self) -> &str {
        &self.member.name
    }

    pub fn paths(&self) -> &[String] {
        &self.rule.paths
    }

    pub fn schedule(&mut self) -> &mut Option<Box<dyn Schedule>> {
        &mut self.member.schedule
    }

    pub fn replace_schedule(&mut self, schedule: Box<dyn Schedule>, interval: Interval) {
        (self.member.schedule, self.member.interval) = (Some(schedule), interval);
    }

    /// Takes on the parameters that have been unfrozen. Those that were frozen keep their state.
    pub fn adopt_unfrozen(&mut self, task: &impl Module) -> Result<()> {
        let known: HashSet<_> = self.rule.paths.iter().map(String::as_str).collect();
        let weights = Weights::listed(task).filter(|path| self.member.accepts(path));
        let weights =
            weights.filter_by(|path, weight| weight.is_require_grad() || known.contains(path));
        if weights.iter().len() > known.len() {
            let (scalars, tensors) = self.export(true)?;
            let tensors = tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.into_data()?)));
            self.rebuild(&weights, scalars, tensors.collect::<Result<_>>()?)?;
        }
        Ok(())
    }

    fn rebuild(
        &mut self,
        weights: &Weights,
        scalars: Scalars,
        tensors: HashMap<String, TensorData>,
    ) -> Result<()> {
        let mut source = StateSource::new(scalars);
        tensors.into_iter().for_each(|(name, data)| source.insert_tensor(name, data));
        (self.rule, self.group_of) =
            self.member.rule(weights, source, &self.rule.device, self.rule.shards.ranks())?;
        self.used = vec![false; self.group_of.len()];
        Ok(())
    }

    fn weights(&self, task: &impl Module) -> Result<Weights> {
        Weights::listed(task).filter(|path| self.member.accepts(path)).select(&self.rule.paths)
    }

    /// Adds a micro-batch's gradient, times `factor`. If it `sends`, the sum over the ranks starts
    /// during the backward pass.
    pub fn backward(
        &mut self,
        task: &impl Module,
        loss: &Tensor<1>,
        samples: usize,
        factor: f64,
        sends: bool,
    ) -> Result<()> {
        let (weights, weight) = (self.weights(task)?, samples as f64 * factor);
        self.samples += samples;
        if sends {
            return self.backward_and_send(&weights.tensors(), loss, weight);
        }
        let mut gradients = nilas_kernels::backward(loss)?;
        let parts: Vec<_> =
            weights.iter().map(|(_, weight)| weight.take_gradient(&mut gradients)).collect();
        self.used.iter_mut().zip(&parts).for_each(|(used, part)| *used |= part.is_some());
        let (sum, Rule { layout, device, .. }) = (std::mem::take(&mut self.gradient), &self.rule);
        self.gradient = sum.add(parts, weight, layout, device)?;
        Ok(())
    }

    fn backward_and_send(
        &mut self,
        weights: &[AnyTensor],
        loss: &Tensor<1>,
        weight: f64,
    ) -> Result<()> {
        let mut reduction = self.take_reduction()?;
        reduction.expect(weights, weight);
        let (mut gradients, mut reduction) =
            nilas_kernels::internal::backward_into(loss, weights, reduction)?;
        for (index, weight) in weights.iter().enumerate() {
            weight
                .take_gradient(&mut gradients)
                .into_iter()
                .for_each(|part| reduction.receive(index, part));
            self.used[index] |= reduction.received[index];
        }
        self.reduction.insert(reduction).send_rest()
    }

    /// The positions of the parameters that have no gradient.
    pub fn unused(&self) -> Vec<usize> {
        (0..self.used.len()).filter(|&index| !self.used[index]).collect()
    }

    fn take_reduction(&mut self) -> Result<Reduction> {
        let (earlier, Rule { layout, device, .. }) =
            (std::mem::take(&mut self.gradient), &self.rule);
        self.reduction
            .take()
            .map_or_else(|| Reduction::new(earlier, layout, device, &self.ranks, self.in_bf16), Ok)
    }

    /// Starts what the backward pass hasn't of the sum over the ranks.
    pub fn start_sum(&mut self) -> Result<()> {
        let reduction = self.take_reduction()?;
        self.reduction.insert(reduction).send_rest()
    }

    /// The buckets that this rank has more for.
    pub fn late(&self) -> Vec<usize> {
        self.reduction.as_ref().map(Reduction::late).unwrap_or_default()
    }

    /// `late` has the buckets that any rank has more for.
    pub fn finish_sum(&mut self, late: &[usize]) -> Result<()> {
        if self.ranks.world_size() > 1 {
            self.gradient = self.take_reduction()?.finish(late)?;
        }
        Ok(())
    }

    /// For a sum to which no rank had anything to add.
    pub fn discard_sum(&mut self) -> Result<()> {
        self.take_reduction()?.finish(&[]).map(drop)
    }

    /// Asks the schedule for the coming update's rates.
    pub fn set_rates(&mut self, epoch: u64) -> Result<()> {
        let (main, interval) = (self.member.optimizer.lr, self.member.interval);
        let Some(schedule) = &mut self.member.schedule else { return Ok(()) };
        let ticks = if interval == Interval::Epoch { epoch } else { self.applied };
        let Rates { lr, momentum } = schedule.rates(ticks, main);
        ensure!(
            (0.0..f64::INFINITY).contains(&lr)
                && momentum.is_none_or(|beta| (0.0..1.0).contains(&beta)),
            "the schedule gave the learning rate {lr} and the momentum {momentum:?}"
        );
        for (current, given) in self.current.iter_mut().zip(self.member.optimizers()) {
            current.lr = if main > 0.0 { lr * (given.lr / main) } else { lr };
            if let (Kind::AdamW(adamw), Some(momentum)) = (&mut current.kind, momentum) {
                adamw.betas.0 = momentum;
            }
        }
        Ok(())
    }

    /// The latest rates: the main ones, then each group's.
    pub fn rates(&self) -> impl Iterator<Item = Rates> {
        self.current.iter().map(|optimizer| match &optimizer.kind {
            Kind::AdamW(adamw) => Rates { lr: optimizer.lr, momentum: Some(adamw.betas.0) },
            Kind::Burn(_) => Rates::new(optimizer.lr),
        })
    }

    /// Queues an update by `gradient / divisor`. [`verdict`](Self::verdict) must follow before the next.
    pub fn update(&mut self, task: &mut impl Module, divisor: f64, unused: &[usize]) -> Result<()> {
        let mut used = vec![true; self.used.len()];
        unused.iter().for_each(|&index| used[index] = false);
        let of_parameter = |(used, group): (&bool, &usize)| used.then(|| &self.current[*group]);
        let optimizers = used.iter().zip(&self.group_of).map(of_parameter).collect();
        let (weights, order) =
            (self.weights(task)?, Order { optimizers, divisor, clip: self.clip });
        let (updated, norms) =
            self.rule.apply(weights.tensors(), std::mem::take(&mut self.gradient), &order)?;
        weights.replace(task, updated);
        self.used.fill(false);
        (self.samples, self.in_flight) = (0, Some((norms, used)));
        Ok(())
    }

    /// Waits for the update in flight, if there is one.
    pub fn verdict(&mut self) -> Result<Option<Verdict>> {
        let Some((norms, used)) = self.in_flight.take() else { return Ok(None) };
        let norms = norms.wait()?;
        let (total, norms) = (norms[used.len()], &norms[..used.len()]);
        if total.is_finite() {
            self.rule.confirm(&used);
            self.applied += 1;
            return Ok(Some(Verdict::Applied { gradient_norm: total.sqrt() }));
        }
        // Finite norms can still overflow in their sum; the largest is then to blame.
        let largest = || (0..norms.len()).max_by(|&a, &b| norms[a].total_cmp(&norms[b]));
        let culprit = norms.iter().position(|norm| !norm.is_finite()).or_else(largest).unwrap_or(0);
        Ok(Some(Verdict::Skipped(self.rule.paths[culprit].clone())))
    }

    /// With sharded state all ranks call it, and those that `want` it get the tensors.
    fn export(&self, want: bool) -> Result<Exported> {
        let own = self.rule.export(&self.member.of_groups(&self.group_of))?;
        self.rule.shards.join_state(own, &self.rule.device, want)
    }

    pub fn is_sharded(&self) -> bool {
        self.rule.shards.ranks().world_size() > 1
    }

    /// If it [is sharded](Self::is_sharded), all ranks call this, and rank 0 gets the tensors.
    pub fn state(&mut self) -> Result<OptimizerState> {
        let (scalars, tensors) = self.export(self.ranks.rank() == 0)?;
        let schedule = self.member.schedule.as_mut().and_then(|schedule| schedule.stateful());
        let schedule = schedule.map(|schedule| schedule.state()).transpose()?;
        let saved =
            Saved { applied: self.applied, parameters: self.rule.paths.clone(), scalars, schedule };
        Ok((serde_json::to_value(saved)?, tensors))
    }

    pub fn restore(
        &mut self,
        task: &impl Module,
        state: &Value,
        tensors: HashMap<String, TensorData>,
    ) -> Result<()> {
        let Saved { applied, parameters, scalars, schedule } = Saved::deserialize(state)?;
        let counts = scalars.values().filter_map(|scalar| u64::try_from(*scalar).ok());
        ensure!(
            counts.chain([applied]).all(|count| count <= 1 << 53),
            "an optimizer's counter is impossible"
        );
        let known: HashSet<_> = parameters.iter().map(String::as_str).collect();
        let weights =
            Weights::listed(task).filter(|path| self.member.accepts(path) && known.contains(path));
        ensure!(
            weights.iter().len() == parameters.len(),
            "{} had other parameters",
            self.member.title()
        );
        self.rebuild(&weights, scalars, tensors)?;
        self.applied = applied;
        let own = self.member.schedule.as_mut().and_then(|schedule| schedule.stateful());
        own.zip(schedule).map_or(Ok(()), |(own, state)| own.restore(state))
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    applied: u64,
    parameters: Vec<String>,
    scalars: Scalars,
    schedule: Option<Value>,
}
