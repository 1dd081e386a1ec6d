//! The two ways to apply a gradient, and the state that each keeps.

use std::any::Any;
use std::sync::Arc;

use burn::optim::{DynOptimizer, DynState, StateSink, StateSource, join_path};
use burn::tensor::{DType, Device, FloatDType, Tensor};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{AdamWStep, Layout, Moments, Readback, adamw, squared_norms};

use super::gradient::Gradient;
use super::shards::{Exported, Shards};
use crate::base::notice::warn;
use crate::optim::adamw::{MOMENTS, STEP, Unfused};
use crate::optim::optimization::Kind;
use crate::{AdamW, ClipAlgorithm, Error, Optimizer, Ranks, Result, Weights};

/// What to do with a gradient.
pub(super) struct Order<'a> {
    /// Each parameter's optimizer at this update's rates, or `None` to leave it alone.
    pub optimizers: Vec<Option<&'a Optimizer>>,
    /// The loss scale times the batches' weights.
    pub divisor: f64,
    pub clip: Option<(ClipAlgorithm, f64)>,
    /// See [`Precision::next_scales`](crate::Precision::next_scales).
    pub next_scales: Option<[f32; 2]>,
}

impl Order<'_> {
    /// Has a shard clipped as the whole gradient, of this squared norm, would be.
    pub fn clip_by_whole(&mut self, squared_norm: f64) {
        if let Some((ClipAlgorithm::Norm, most)) = self.clip {
            self.divisor /= (most / (squared_norm.sqrt() + 1e-6)).min(1.0);
            self.clip = None;
        }
    }
}

/// A set of parameters, with their optimizers' state.
pub(super) struct Rule {
    pub paths: Vec<String>,
    pub layout: Layout,
    pub device: Device,
    pub shards: Shards,
    /// The loss scale after the latest update, if the device has chosen it.
    pub next_scale: Option<Tensor<1>>,
    known_memory: Option<Arc<dyn Any + Send + Sync>>,
    /// Of this rank's shard.
    state: State,
    /// Whether the weights are `f64` and the state has come back in `f32`, as Burn restores it.
    is_state_narrowed: bool,
}

#[allow(clippy::large_enum_variant)] // There is one for each optimizer.
enum State {
    /// Our AdamW for all of them. The moments are absent only while an update has them.
    Fused {
        moments: Option<Moments>,
        steps: Vec<u64>,
    },
    PerTensor(Vec<Option<DynState>>),
}

impl Optimizer {
    fn as_adamw(&self) -> Option<&AdamW> {
        match &self.kind {
            Kind::AdamW(adamw) => Some(adamw),
            Kind::Burn(_) => None,
        }
    }

    fn per_tensor<R>(&self, work: impl FnOnce(&dyn DynOptimizer) -> R) -> R {
        match &self.kind {
            Kind::AdamW(adamw) => work(&Unfused(*adamw)),
            Kind::Burn(optimizer) => work(optimizer.as_ref()),
        }
    }
}

impl Rule {
    /// Starts from whatever state `source` has for these weights, which `sharers` divide.
    pub fn new(
        weights: &Weights,
        optimizers: &[&Optimizer],
        source: &mut StateSource,
        device: &Device,
        sharers: &Ranks,
    ) -> Result<Self> {
        let layout = weights.layout();
        let device = device.clone().without_autodiff();
        let shards = Shards::new(&layout, sharers);
        let own = || weights.iter().take(shards.own().end).skip(shards.own().start);
        let fusable = optimizers.iter().all(|optimizer| optimizer.as_adamw().is_some())
            && weights.iter().all(|(_, weight)| weight.dtype() == DType::F32);
        let state = if fusable {
            let [first, second] = MOMENTS.map(|name| -> Result<_> {
                let stored = own().map(|(path, _)| source.take_tensor(path, name));
                let parts = stored.map(|data| data.map(|data| AnyTensor::from_data(data, &device)));
                let parts = parts.map(Option::transpose).collect::<nilas_kernels::Result<_>>()?;
                Ok(layout.part(shards.own()).accumulate(None, parts, 1.0, &device)?)
            });
            let step = |(path, _)| source.take_scalar(path, STEP)?.try_into().ok();
            State::Fused {
                moments: Some(Moments { first: first?, second: second? }),
                steps: weights.iter().map(step).map(Option::unwrap_or_default).collect(),
            }
        } else {
            let restore = |((path, weight), optimizer): ((&str, &AnyTensor), &&Optimizer)| {
                let axes = weight.shape().num_dims();
                if !source.has_under(path) {
                    return Ok(None);
                }
                let state =
                    optimizer.per_tensor(|rule| rule.state_unflatten(axes, path, source, &device));
                // An adapter's state is under the path of its base, which may have none of its own.
                let prefix = format!("{path}.");
                let has_adapter = || weights.iter().any(|(other, _)| other.starts_with(&prefix));
                crate::ensure!(
                    state.is_some() || has_adapter(),
                    "the state of {path} is another optimizer's"
                );
                Ok(state)
            };
            State::PerTensor(
                own().zip(&optimizers[shards.own()]).map(restore).collect::<Result<_>>()?,
            )
        };
        let paths = weights.iter().map(|(path, _)| path.to_owned()).collect();
        let mut rule = Self {
            paths,
            layout,
            device,
            shards,
            next_scale: None,
            known_memory: None,
            state,
            is_state_narrowed: false,
        };
        if rule.layout.dtype() == DType::F64 {
            let (_, tensors) = rule.export(optimizers)?;
            rule.is_state_narrowed = tensors.iter().any(|(_, tensor)| tensor.dtype() == DType::F32);
        }
        if rule.is_state_narrowed {
            warn(
                "Burn restores the state of its optimizers in f32, so from here on their updates are computed \
                 in f32; Nilas's own AdamW keeps f64",
            );
        }
        Ok(rule)
    }

    /// The new weights, and the squared norm of each gradient followed by their sum. If that isn't
    /// finite, nothing has changed.
    pub fn apply(
        &mut self,
        weights: Vec<AnyTensor>,
        gradient: Gradient,
        order: &Order,
    ) -> Result<(Vec<AnyTensor>, Readback)> {
        let (own, norms) = self.apply_to_shard(weights, gradient, order)?;
        Ok((self.shards.join_weights(own, &self.layout, &self.device)?, norms))
    }

    fn apply_to_shard(
        &mut self,
        mut weights: Vec<AnyTensor>,
        gradient: Gradient,
        order: &Order,
    ) -> Result<(Vec<AnyTensor>, Readback)> {
        let limit = |by| order.clip.filter(|(algorithm, _)| *algorithm == by).map(|clip| clip.1);
        let max_norm = limit(ClipAlgorithm::Norm);
        let max_value = limit(ClipAlgorithm::Value);
        let own = self.shards.own();
        let states = match &mut self.state {
            State::PerTensor(states) => states,
            State::Fused { moments, steps } => {
                let coefficients = |(optimizer, done): (&Option<&Optimizer>, &u64)| {
                    optimizer.and_then(|own| Some(own.as_adamw()?.coefficients(own.lr, done + 1)))
                };
                let (gradient, weight) = gradient.for_update(&self.layout, &self.device)?;
                let mut step = AdamWStep::new(
                    order.optimizers.iter().zip(&*steps).map(coefficients).collect(),
                );
                step.unscale = (weight / order.divisor) as f32;
                step.shard = own;
                step.next_scales = order.next_scales;
                [step.max_norm, step.max_value] =
                    [max_norm, max_value].map(|limit| limit.unwrap_or(f64::INFINITY) as f32);
                let old =
                    moments.take().ok_or_else(|| Error::failed("an earlier update failed"))?;
                let update = adamw(&self.layout, weights, gradient, old, &step)?;
                *moments = Some(update.moments);
                self.next_scale = update.next_scale;
                // A shard is copied into the whole weights, and then needn't be kept.
                self.known_memory =
                    update.known_memory.filter(|_| step.shard.len() == self.paths.len());
                return Ok((update.weights, update.squared_norms));
            }
        };

        let times = |part: AnyTensor, factor: f64| match factor {
            1.0 => part.widen(),
            _ => part.widen().map_flat(|values| values * factor),
        };
        let (parts, weight) = gradient.into_parts(&self.layout, &self.device)?;
        let parts: Vec<_> = parts
            .into_iter()
            .map(|part| part.map(|part| times(part, weight / order.divisor)))
            .collect();
        let mut found = squared_norms(parts.iter().flatten())?.into_iter();
        let mut norms: Vec<_> = parts
            .iter()
            .map(|part| part.as_ref().and_then(|_| found.next()).unwrap_or(0.0))
            .collect();
        let total: f64 = norms.iter().sum();
        norms.push(total);
        let shrink = max_norm.map_or(1.0, |most| (most / (total.sqrt() + 1e-6)).min(1.0));
        for (index, part) in parts
            .into_iter()
            .enumerate()
            .filter(|(index, _)| total.is_finite() && own.contains(index))
        {
            let (Some(part), Some(optimizer)) = (part, order.optimizers[index]) else { continue };
            let mut part = times(part, shrink);
            if let Some(most) = max_value {
                part = part.map_flat(|values| values.clamp(-most, most));
            }
            let weight = weights[index].clone().without_autodiff().widen();
            let axes = weight.shape().num_dims();
            let state = states[index - own.start].take();
            let step = |weight: AnyTensor, part: AnyTensor| {
                let (weight, state) = optimizer.per_tensor(|rule| {
                    rule.step_dyn(axes, optimizer.lr, weight.into(), part.into(), state)
                });
                (AnyTensor::from(weight), state)
            };
            let (weight, state) = if self.is_state_narrowed {
                let narrow = weight.clone().cast(FloatDType::F32);
                let (updated, state) = step(narrow.clone(), part.cast(FloatDType::F32));
                let change = (updated.flatten() - narrow.flatten()).cast(FloatDType::F64);
                (weight.map_flat(|values| values + change), state)
            } else {
                step(weight, part)
            };
            weights[index] = weight;

            states[index - own.start] = state;
        }
        weights.truncate(own.end);
        weights.drain(..own.start);
        Ok((weights, Readback::ready(norms)))
    }

    /// Hears that the last update, which was for the `used` parameters, took effect.
    pub fn confirm(&mut self, used: &[bool]) {
        if let State::Fused { steps, .. } = &mut self.state {
            steps.iter_mut().zip(used).for_each(|(steps, used)| *steps += u64::from(*used));
        }
    }

    /// The shard's state, under each parameter's path.
    pub fn export(&self, optimizers: &[&Optimizer]) -> Result<Exported> {
        let own = self.shards.own();
        let paths = &self.paths[self.shards.own()];
        let mut sink = StateSink::default();
        let mut tensors = Vec::new();
        match &self.state {
            State::Fused { moments, steps } => {
                let moments = moments.as_ref().ok_or_else(|| Error::failed("an update failed"))?;
                for (name, flat) in MOMENTS.into_iter().zip([&moments.first, &moments.second]) {
                    let names = paths.iter().map(|path| join_path(path, name));
                    tensors.extend(names.zip(self.layout.part(own.clone()).split(flat.clone())?));
                }
                for (path, steps) in paths.iter().zip(&steps[own]) {
                    sink.push_scalar(path, STEP, (*steps).into());
                }
            }
            State::PerTensor(states) => {
                for ((path, state), optimizer) in paths.iter().zip(states).zip(&optimizers[own]) {
                    if let Some(state) = state {
                        optimizer.per_tensor(|rule| rule.state_flatten(path, state, &mut sink));
                    }
                }
            }
        }
        for (name, data) in sink.tensors {
            tensors.push((name, AnyTensor::from_data(data, &Device::flex())?));
        }
        Ok((sink.scalars.into_iter().collect(), tensors))
    }
}
