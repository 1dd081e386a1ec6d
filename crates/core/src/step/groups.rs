//! An optimizer's parameter groups, with their state. Each group is updated in one of three ways.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use burn::optim::{StateSink, StateSource, join_path};
use burn::tensor::{Device, Tensor};
use nilas_kernels::device::{
    FlatOptimizer, Group, Layout, Readback, UpdateArgs, UpdateFunction, runs_ahead,
};
use nilas_kernels::{AnyTensor, Autocast};

use super::burn_groups::{BurnGroups, has_own_state};
use super::gathered::GatheredGroup;
use super::gradient::Gradient;
use super::shards::{Exported, Shards};
use crate::base::memory::check_memory;
use crate::base::notice::warn;
use crate::base::panic::{guarded, guarded_quietly};
use crate::optim::optimization::Member;
use crate::optim::optimizer::Kind;
use crate::optim::trial::try_out;
use crate::{Optimizer, Ranks, Result, Weights, ensure};

/// Checkpoints keep each parameter's number of updates under this name, beside its state.
const STEP: &str = "step";

pub(super) struct Groups {
    pub paths: Vec<String>,
    pub layout: Layout,
    pub device: Device,
    /// This rank keeps the state of its own shard only.
    pub shards: Shards,
    /// The loss scale after the latest update, if the device has chosen it.
    pub next_scale: Option<Tensor<1>>,
    known_memory: Option<Arc<dyn Any + Send + Sync>>,
    /// How many updates each parameter has had.
    steps: Vec<u64>,
    /// It checks the whole gradient, and updates most groups.
    flat: FlatOptimizer,
    /// These have sharded parameters, but an update that needs them whole.
    gathered: Vec<GatheredGroup>,
    burn: BurnGroups,
    /// Whether Burn's updates are queued before the overflow check is known, so that the host needn't wait.
    /// The old state is then kept for a while, which would cost too much memory for most of a model.
    burn_runs_ahead: bool,
}

/// What to do with a gradient.
pub(super) struct Request<'a> {
    /// Each group's optimizer, at this update's rates.
    pub optimizers: &'a [Optimizer],
    /// Whether each parameter has a gradient on any rank. The others are left alone.
    pub used: &'a [bool],
    /// The loss scale times the batches' weights.
    pub divisor: f64,
    pub max_norm: f64,
    /// See [`Precision::next_scales`](crate::Precision::next_scales).
    pub next_scales: Option<[f32; 2]>,
}

impl Groups {
    /// Starts from whatever state `source` has for these weights. The `sharers` divide the state.
    pub fn new(
        weights: &Weights,
        member: &Member,
        source: &mut StateSource,
        device: &Device,
        sharers: &Ranks,
    ) -> Result<Self> {
        // A GPU traces the update here, and reports a panic in it by itself.
        let build = || guarded_quietly(|| Self::build(weights, member, source, device, sharers));
        Autocast::OFF.run(build)
    }

    fn build(
        weights: &Weights,
        member: &Member,
        source: &mut StateSource,
        device: &Device,
        sharers: &Ranks,
    ) -> Result<Self> {
        let layout = weights.layout();
        let device = device.clone().without_autodiff();
        let shards = Shards::new(&layout, sharers);
        let paths: Vec<_> = weights.iter().map(|(path, _)| path.to_owned()).collect();
        let group_of = member.groups_of(weights);
        let mut steps = vec![0; paths.len()];
        let (mut state_values, mut burn_values) = (0, 0);
        check_host_memory(&layout, state_values, &device)?;
        let mut burn = BurnGroups::new(member.max_value());
        let (mut flat, mut gathered) = (Vec::new(), Vec::new());
        for (number, optimizer) in member.optimizers().enumerate() {
            let all = (0..paths.len()).filter(|&index| group_of[index] == number);
            let own: Vec<_> = all.clone().filter(|index| shards.own().contains(index)).collect();
            if let Kind::Burn(code) = &optimizer.kind {
                // Other ranks' parameters count too, so that sharding changes no bit.
                burn_values += layout.part(all).sizes().sum::<usize>();
                burn.add(number, code, &own, (&paths, &layout), source, &device)?;
                continue;
            }
            // Every rank checks all of the group's parameters, so that they fail together.
            let all = all.map(|index| (&paths[index][..], &layout.shapes()[index][..]));
            let function = checked_function(optimizer, member, all)?;
            state_values +=
                function.state_names.len() * layout.part(own.clone()).sizes().sum::<usize>();
            check_host_memory(&layout, state_values, &device)?;
            let mut group = |parameters: Vec<usize>| {
                let (function, layout) = (function.clone(), layout.part(parameters.clone()));
                let mut group = Group { number, function, parameters, layout, state: Vec::new() };
                load_state(&mut group, &paths, &mut steps, source, &device).map(|()| group)
            };
            let table = member.shard_table.as_ref().filter(|_| !function.is_elementwise);
            let whole_shape = |index: usize| table?.whole_shape(&paths[index]).cloned();
            let (sharded, rest): (Vec<_>, Vec<_>) =
                own.iter().partition(|&&index| whole_shape(index).is_some());
            if !rest.is_empty() {
                flat.push(group(rest)?);
            }
            if let Some(table) = table {
                let sharded =
                    sharded.iter().filter_map(|&index| Some((index, whole_shape(index)?)));
                for (shape, parameters) in GatheredGroup::batches(sharded) {
                    gathered.push(GatheredGroup::new(group(parameters)?, shape, table, &device));
                }
            }
        }
        burn.note_narrowed_state(&paths, &layout);
        let flat = FlatOptimizer::new(layout.clone(), shards.own(), flat, &device);
        let burn_runs_ahead = !burn.is_empty() && 2 * burn_values <= layout.sizes().sum::<usize>();
        Ok(Self {
            paths,
            layout,
            device,
            shards,
            next_scale: None,
            known_memory: None,
            steps,
            flat,
            gathered,
            burn,
            burn_runs_ahead,
        })
    }

    /// Returns the new weights, and the squared norm of each gradient followed by their sum. If the sum
    /// isn't finite, nothing has changed.
    pub fn apply(
        &mut self,
        mut weights: Vec<AnyTensor>,
        gradient: Gradient,
        request: &Request,
    ) -> Result<(Vec<AnyTensor>, Readback)> {
        // A manual step is still inside `training_step`, and so inside its autocast.
        let apply = || guarded(|| self.apply_to_shard(&mut weights, gradient, request));
        let norms = Autocast::OFF.run(apply)?;
        let own = weights.drain(self.shards.own()).collect();
        drop(weights);
        Ok((self.shards.join_weights(own, &self.layout, &self.device)?, norms))
    }

    fn apply_to_shard(
        &mut self,
        weights: &mut [AnyTensor],
        gradient: Gradient,
        request: &Request,
    ) -> Result<Readback> {
        // Gradients that are needed afterwards are held, so that the flat update doesn't overwrite them.
        let mut held = Vec::new();
        if !self.burn.is_empty() || !self.gathered.is_empty() {
            held = gradient.clone().into_parts(&self.layout, &self.device)?.0;
            for &index in self.flat.groups.iter().flat_map(|group| &group.parameters) {
                held[index] = None;
            }
        }
        let (gradient, weight) = gradient.for_update(&self.layout, &self.device)?;
        let next_step = |(used, done): (&bool, &u64)| used.then_some(done + 1);
        let args = UpdateArgs {
            values: request.optimizers.iter().map(Optimizer::values).collect(),
            steps: request.used.iter().zip(&self.steps).map(next_step).collect(),
            unscale: weight / request.divisor,
            max_norm: request.max_norm,
            next_scales: request.next_scales,
            wants_factor: self.burn_runs_ahead,
        };
        let updated = self.flat.update(weights, gradient, &args)?;
        self.next_scale = updated.next_scale;
        // A shard is copied into the whole weights, and then needn't be kept.
        let is_whole = self.shards.own().len() == self.paths.len();
        self.known_memory = updated.known_memory.filter(|_| is_whole);
        for group in &mut self.gathered {
            group.apply(weights, &mut held, &args)?;
        }
        self.burn.apply(weights, held, &args, updated.factor, updated.squared_norms)
    }

    /// Hears whether the last update, which was for the `used` parameters, took effect.
    pub fn confirm(&mut self, used: &[bool], is_applied: bool) {
        self.burn.confirm(is_applied);
        for (steps, &used) in self.steps.iter_mut().zip(used) {
            *steps += u64::from(used && is_applied);
        }
    }

    /// Returns the shard's state, under each parameter's path.
    pub fn export(&self) -> Result<Exported> {
        let mut sink = StateSink::default();
        let mut tensors = Vec::new();
        for group in self.flat.groups.iter().chain(self.gathered.iter().map(|own| &own.shards)) {
            let names = &group.function.state_names;
            ensure!(group.state.len() == names.len(), "an update failed");
            for (name, flat) in names.iter().zip(&group.state) {
                let names = group.parameters.iter().map(|&own| join_path(&self.paths[own], name));
                tensors.extend(names.zip(group.layout.split(flat.clone())?));
            }
            for &index in &group.parameters {
                sink.push_scalar(&self.paths[index], STEP, self.steps[index].into());
            }
        }
        self.burn.export(&self.paths, &mut sink);
        for (name, data) in sink.tensors {
            tensors.push((name, AnyTensor::from_data(data, &Device::flex())?));
        }
        Ok((sink.scalars.into_iter().collect(), tensors))
    }
}

/// A CPU needs room for the weights, their gradient as it comes and as it is summed, and the state.
fn check_host_memory(layout: &Layout, state_values: usize, device: &Device) -> Result<()> {
    if runs_ahead(device) {
        return Ok(());
    }
    let count: usize = layout.sizes().sum();
    check_memory(4 * (3 * count + state_values) as u64, || format!("training {count} parameters"))
}

/// Returns an optimizer's tensor code, once it has accepted these paths and shapes and has been tried.
fn checked_function<'a>(
    optimizer: &Optimizer,
    member: &'a Member,
    parameters: impl Iterator<Item = (&'a str, &'a [usize])>,
) -> Result<UpdateFunction> {
    let function = optimizer.function(member.schedule.is_some(), member.max_value());
    let (Kind::Rule(rule), Some(mut function)) = (&optimizer.kind, function) else {
        unreachable!("Burn's optimizers have no tensor code")
    };
    let mut shapes = BTreeSet::new();
    for (path, shape) in parameters {
        let whole = member.shard_table.as_ref().and_then(|table| table.whole_shape(path));
        let shape = whole.map_or(shape, |whole| &whole[..]);
        rule.check_shape(shape).map_err(|error| error.context(format!("the parameter {path}")))?;
        shapes.insert(shape);
    }
    let is_scheduled = member.schedule.is_some() && optimizer.lr > 0.0;
    try_out(rule.as_ref(), &mut function, shapes, is_scheduled)
        .map_err(|error| error.context(format!("in {}", optimizer.name)))?;
    Ok(function)
}

/// Gives the group its state from `source`. A parameter that lacks any of it starts from zeros.
fn load_state(
    group: &mut Group,
    paths: &[String],
    steps: &mut [u64],
    source: &mut StateSource,
    device: &Device,
) -> Result<()> {
    let names = &group.function.state_names;
    let mut stored = vec![Vec::new(); names.len()];
    let mut restarted = None;
    for &index in &group.parameters {
        let path = &paths[index];
        let step = source.take_scalar(path, STEP).and_then(|step| step.try_into().ok());
        let mut own: Vec<_> = names.iter().map(|name| source.take_tensor(path, name)).collect();
        if own.iter().all(Option::is_some) {
            steps[index] = step.unwrap_or(0);
        } else {
            if step.map_or_else(|| has_own_state(source, paths, path), |step| step > 0) {
                restarted.get_or_insert(path);
            }
            own.fill(None);
        }
        stored.iter_mut().zip(own).for_each(|(all, own)| all.push(own));
    }
    if let Some(path) = restarted {
        warn(format!("the stored state of {path} is another optimizer's, so it starts afresh"));
    }
    for all in stored {
        let parts = all.into_iter().map(|data| data.map(|data| AnyTensor::from_data(data, device)));
        let parts = parts.map(Option::transpose).collect::<nilas_kernels::Result<_>>()?;
        group.state.push(group.layout.accumulate(None, parts, 1.0, device)?);
    }
    Ok(())
}
