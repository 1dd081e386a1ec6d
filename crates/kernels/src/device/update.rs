//! Applies optimizers' updates to many parameters at once, and finds the norms of gradients.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, Tensor};

use super::transfer::Readback;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Result, ensure};
use crate::base::layout::Layout;
use crate::base::update::{Gradient, Group, UpdateArgs, stack_dims};
use crate::route::Route;

/// The parameter groups of one optimizer. On a GPU, their updates are compiled once, here.
pub struct FlatOptimizer {
    /// A parameter that is in no group counts for the gradient's norm, and is left as it is.
    pub groups: Vec<Group>,
    layout: Layout,
    device: Device,
    /// The run of parameters that the groups' parameters are in.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    shard: Range<usize>,
    #[cfg(feature = "cuda")]
    compiled: Option<Vec<crate::cuda::CompiledUpdate>>,
}

/// What [`FlatOptimizer::update`] returns beside the weights.
pub struct Updated {
    /// The squared norm of each parameter's unscaled gradient, and then their sum. If the sum isn't
    /// finite, the weights and the state are unchanged.
    pub squared_norms: Readback,
    /// On a GPU, the one of the `next_scales` that the device has chosen.
    pub next_scale: Option<Tensor<1>>,
    /// On a GPU, the factor that unscales and clips the gradient. It is NaN if the update is skipped.
    pub factor: Option<Tensor<1>>,
    /// While this is kept, a GPU finds the new weights' memory sooner, and doesn't free it.
    pub known_memory: Option<Arc<dyn Any + Send + Sync>>,
}

impl FlatOptimizer {
    /// `layout` has all parameters, and those of the `groups` must be within the `shard`.
    pub fn new(layout: Layout, shard: Range<usize>, groups: Vec<Group>, device: &Device) -> Self {
        #[cfg(feature = "cuda")]
        let compiled = if layout.route(device) == Route::Cuda {
            let compile = |group| crate::cuda::CompiledUpdate::new(group, device);
            let warn = |error: &_| {
                crate::base::notice::warn(format!(
                    "the optimizer can't be compiled, so it updates one tensor at a time: {error}"
                ))
            };
            groups.iter().map(compile).collect::<Result<_>>().inspect_err(warn).ok()
        } else {
            None
        };
        Self {
            shard: if groups.is_empty() { 0..0 } else { shard },
            groups,
            layout,
            device: device.clone().without_autodiff(),
            #[cfg(feature = "cuda")]
            compiled,
        }
    }

    /// Unscales, checks and clips the gradient, and replaces `weights` by the updated ones. Those
    /// have no autodiff, and at least 32 bits. A GPU does the check itself, so the host doesn't wait.
    pub fn update(
        &mut self,
        weights: &mut [AnyTensor],
        mut gradient: Gradient,
        args: &UpdateArgs,
    ) -> Result<Updated> {
        let Self { layout, device, groups, .. } = self;
        layout.check_parts(weights.iter().map(Some), device)?;
        let has_state = |group: &Group| group.state.len() == group.function.state_names.len();
        ensure!(groups.iter().all(has_state), "an earlier update failed");
        match &mut gradient {
            Gradient::Flat(flat) => layout.check_flat(flat, device)?,
            Gradient::Parts(parts) => {
                *parts = layout.fit(std::mem::take(parts), device)?;
                for ((part, step), shape) in parts.iter_mut().zip(&args.steps).zip(&layout.shapes) {
                    if part.is_none() && step.is_some() {
                        let len = shape.num_elements();
                        let zeros = Tensor::<1>::zeros([len], (&*device, layout.dtype));
                        *part = Some(AnyTensor(zeros).reshape(shape.clone()));
                    }
                }
            }
        }
        #[cfg(feature = "cuda")]
        if let Some(compiled) = &self.compiled {
            let groups = groups.iter_mut().zip(compiled).collect();
            let shard = (self.shard.clone(), &mut weights[self.shard.clone()]);
            let outcome = crate::cuda::update(device, layout, groups, shard, gradient, args)?;
            return Ok(Updated {
                squared_norms: Readback::pending(outcome.squared_norms),
                next_scale: outcome.next_scale,
                factor: outcome.factor,
                known_memory: outcome.known.map(|known| known as _),
            });
        }

        let mut parts = match gradient {
            Gradient::Flat(flat) => layout.split(flat)?.into_iter().map(Some).collect(),
            Gradient::Parts(parts) => parts,
        };
        let is_simd = layout.route(device) == Route::Cpu;
        if is_simd {
            crate::cpu::make_contiguous(layout, &mut parts)?;
        }
        let mut found = squared_norms(parts.iter().flatten())?.into_iter();
        let mut norm = |part: &Option<_>| part.as_ref().and_then(|_| found.next()).unwrap_or(0.0);
        let mut norms: Vec<_> = parts.iter().map(|x| norm(x) * args.unscale.powi(2)).collect();
        // Updates square the gradient in its own type, so its norm must be finite in that type.
        let total: f64 = norms.iter().sum();
        let overflows = layout.dtype == DType::F32 && total > f32::MAX.into();
        norms.push(if overflows { f64::INFINITY } else { total });
        if total.is_finite() && !overflows {
            for group in groups {
                let update = match is_simd && group.function.is_elementwise {
                    true => crate::cpu::update_in_chunks,
                    false => update_one_by_one,
                };
                update(group, weights, &mut parts, args, args.factor(total))?;
            }
        }
        let squared_norms = Readback::ready(norms);
        Ok(Updated { squared_norms, next_scale: None, factor: None, known_memory: None })
    }
}

/// Runs the group's tensor code on each parameter by itself, on any device and in any type.
fn update_one_by_one(
    group: &mut Group,
    weights: &mut [AnyTensor],
    gradients: &mut [Option<AnyTensor>],
    args: &UpdateArgs,
    factor: f64,
) -> Result<()> {
    let Layout { ranges, shapes, dtype, .. } = &group.layout;
    let mut state = std::mem::take(&mut group.state);
    for ((&index, range), shape) in group.parameters.iter().zip(ranges).zip(shapes) {
        let values = args.values_of(group, index).filter(|_| !range.is_empty());
        let Some((values, gradient)) = values.zip(gradients[index].take()) else { continue };
        let dims = stack_dims(1, shape);
        let weight = weights[index].clone().without_autodiff().cast((*dtype).into());
        let tensors = [weight.with_dims(dims), gradient.with_dims(dims) * factor];
        let old = state.iter().map(|flat| flat.clone().slice([range.clone()]).reshape(dims));
        let results = group.function.run(shape, tensors, old.collect(), values)?;
        let mut results = group.function.results(results)?;
        weights[index] = AnyTensor::from(results.remove(0)).reshape(shape.clone());
        let assign = |(flat, new): (Tensor<1>, Tensor<3>)| {
            flat.slice_assign([range.clone()], new.reshape([range.len()]))
        };
        state = state.into_iter().zip(results).map(assign).collect();
    }
    group.state = state;
    Ok(())
}

/// The sum of each tensor's squared values. It waits for the device.
///
/// The sums are formed in a fixed order, so equal tensors give equal bits on every rank. Burn's own
/// `sum` on a GPU doesn't, and ranks that clip by it drift apart.
pub fn squared_norms<'a>(tensors: impl IntoIterator<Item = &'a AnyTensor>) -> Result<Vec<f64>> {
    let tensors: Vec<_> = tensors.into_iter().collect();
    #[cfg(feature = "cuda")]
    if let Some(device) = tensors.first().map(|tensor| tensor.device().without_autodiff())
        && crate::route::runs_ahead(&device)
        && tensors.iter().all(|tensor| {
            tensor.device().without_autodiff() == device && tensor.dtype() != DType::F64
        })
    {
        let widen = |tensor: &AnyTensor| tensor.clone().without_autodiff().widen();
        let tensors = tensors.into_iter().map(widen).collect();
        return Readback::pending(crate::cuda::squared_norms(tensors, &device)?).wait();
    }
    let is_on_cpu = tensors.iter().all(|tensor| Route::of(&tensor.device()) == Route::Cpu);
    crate::cpu::squared_norms(&tensors, is_on_cpu)
}
