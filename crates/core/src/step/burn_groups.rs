//! The parameters that have one of Burn's optimizers, which updates one tensor at a time.

use std::sync::Arc;

use burn::optim::{DynOptimizer, DynState, StateSink, StateSource};
use burn::tensor::{DType, Device, FloatDType, Tensor};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{Layout, Readback, UpdateArgs};

use super::gradient::Parts;
use crate::base::notice::warn;
use crate::{Result, ensure};

pub(super) struct BurnGroups {
    parameters: Vec<Parameter>,
    /// Each value of the gradient is clipped to this magnitude.
    max_value: Option<f64>,
    /// Whether the weights are `f64` and the state has come back in `f32`, as Burn restores it.
    is_state_narrowed: bool,
}

struct Parameter {
    index: usize,
    group: usize,
    optimizer: Arc<dyn DynOptimizer>,
    state: Option<DynState>,
    /// The state after an update that the GPU may yet skip.
    unconfirmed: Option<Option<DynState>>,
}

/// Whether `source` has state for the parameter at `path`. An adapter's state is under the path of its
/// base, so it can't be told for a base.
pub(super) fn has_own_state(source: &StateSource, paths: &[String], path: &str) -> bool {
    let prefix = format!("{path}.");
    source.has_under(path) && !paths.iter().any(|other| other.starts_with(&prefix))
}

impl BurnGroups {
    pub fn new(max_value: Option<f64>) -> Self {
        Self { parameters: Vec::new(), max_value, is_state_narrowed: false }
    }

    /// Adds the parameters at these `indices`, with their state from `source`.
    pub fn add(
        &mut self,
        group: usize,
        optimizer: &Arc<dyn DynOptimizer>,
        indices: &[usize],
        (paths, layout): (&[String], &Layout),
        source: &mut StateSource,
        device: &Device,
    ) -> Result<()> {
        for &index in indices {
            let (path, axes) = (&paths[index], layout.shapes()[index].num_dims());
            let must_load = has_own_state(source, paths, path);
            let mut state = None;
            if source.has_under(path) {
                state = optimizer.state_unflatten(axes, path, source, device);
            }
            ensure!(state.is_some() || !must_load, "the state of {path} is another optimizer's");
            let optimizer = optimizer.clone();
            self.parameters.push(Parameter { index, group, optimizer, state, unconfirmed: None });
        }
        Ok(())
    }

    /// Warns if Burn has restored the state of `f64` weights in `f32`.
    pub fn note_narrowed_state(&mut self, paths: &[String], layout: &Layout) {
        if layout.dtype() == DType::F64 {
            let mut sink = StateSink::default();
            self.export(paths, &mut sink);
            self.is_state_narrowed =
                sink.tensors.iter().any(|(_, data)| data.dtype() == DType::F32);
        }
        if self.is_state_narrowed {
            warn(
                "Burn restores the state of its optimizers in f32, so from here on their updates are \
                 computed in f32; Nilas's own optimizers keep f64",
            );
        }
    }

    pub fn is_empty(&self) -> bool {
        self.parameters.is_empty()
    }

    /// Updates its parameters among the `weights`, and hands the gradient's `norms` back. It waits for
    /// those, unless the GPU has the gradient's factor.
    pub fn apply(
        &mut self,
        weights: &mut [AnyTensor],
        mut gradients: Parts,
        args: &UpdateArgs,
        factor_on_gpu: Option<Tensor<1>>,
        mut norms: Readback,
    ) -> Result<Readback> {
        let mut factor = 1.0;
        if factor_on_gpu.is_none() && !self.is_empty() {
            let found = norms.wait()?;
            let total = found[weights.len()];
            norms = Readback::ready(found);
            if !total.is_finite() {
                return Ok(norms);
            }
            factor = args.factor(total);
        }
        let prepare = |mut gradient: Tensor<1>| {
            if let Some(factor) = &factor_on_gpu {
                gradient = gradient * factor.clone();
            } else if factor != 1.0 {
                gradient = gradient * factor;
            }
            self.max_value.into_iter().fold(gradient, |x, limit| x.clamp(-limit, limit))
        };
        for parameter in &mut self.parameters {
            let index = parameter.index;
            let gradient = gradients[index].take().filter(|_| args.steps[index].is_some());
            let Some(gradient) = gradient else { continue };
            let gradient = gradient.widen().map_flat(prepare);
            let weight = weights[index].clone().without_autodiff().widen();
            let lr = args.values[parameter.group].lr;
            let step = |weight: AnyTensor, gradient: AnyTensor, state| {
                let axes = weight.shape().num_dims();
                let (weight, state) =
                    parameter.optimizer.step_dyn(axes, lr, weight.into(), gradient.into(), state);
                (AnyTensor::from(weight), state)
            };
            weights[index] = if let Some(factor) = &factor_on_gpu {
                let (new, state) = step(weight.clone(), gradient, parameter.state.clone());
                parameter.unconfirmed = Some(state);
                new.map_flat(|new| {
                    let is_skipped = factor.clone().is_nan().expand(new.dims());
                    new.mask_where(is_skipped, weight.flatten())
                })
            } else if self.is_state_narrowed {
                let [narrow, gradient] =
                    [weight.clone(), gradient].map(|x| x.cast(FloatDType::F32));
                let (new, state) = step(narrow.clone(), gradient, parameter.state.take());
                parameter.state = state;
                let change = (new.flatten() - narrow.flatten()).cast(FloatDType::F64);
                weight.map_flat(|values| values + change)
            } else {
                let (new, state) = step(weight, gradient, parameter.state.take());
                parameter.state = state;
                new
            };
        }
        Ok(norms)
    }

    pub fn confirm(&mut self, is_applied: bool) {
        for parameter in &mut self.parameters {
            if let Some(state) = parameter.unconfirmed.take().filter(|_| is_applied) {
                parameter.state = state;
            }
        }
    }

    pub fn export(&self, paths: &[String], sink: &mut StateSink) {
        for Parameter { index, optimizer, state, .. } in &self.parameters {
            if let Some(state) = state {
                optimizer.state_flatten(&paths[*index], state, sink);
            }
        }
    }
}
