//! Gradient accumulation and AdamW.

use burn::tensor::{Device, Tensor};
use rayon::prelude::*;

use super::parallel::{TASK, vectorized, zeros};
use crate::base::adamw::{AdamWStep, Moments, Updated};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::layout::Layout;

fn values(flat: Tensor<1>) -> Result<Vec<f32>> {
    AnyTensor::from(flat).into_vec()
}

fn flat(values: Vec<f32>, device: &Device) -> Tensor<1> {
    let shape = [values.len()].into();
    AnyTensor::from_vec(values, shape, device).0
}

/// Each parameter's part.
fn split<'a>(mut flat: &'a mut [f32], layout: &Layout) -> impl Iterator<Item = &'a mut [f32]> {
    let mut done = 0;
    layout.ranges.iter().map(move |range| {
        let gap = range.start - std::mem::replace(&mut done, range.end);
        &mut flat.split_off_mut(..gap + range.len()).expect("the layout fits")[gap..]
    })
}

/// On all threads, unless the model is tiny.
fn for_each<T: Send>(
    layout: &Layout,
    mut parameters: impl Iterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync + Send,
) -> Result<()> {
    if layout.len < 8 * TASK {
        return parameters.try_for_each(work);
    }
    parameters.collect::<Vec<_>>().into_par_iter().with_max_len(1).try_for_each(work)
}

pub(crate) fn accumulate(
    layout: &Layout,
    sum: Option<Tensor<1>>,
    parts: Vec<Option<AnyTensor>>,
    weight: f32,
    device: &Device,
) -> Result<Tensor<1>> {
    let mut sum = sum.map_or_else(|| Ok(zeros(layout.len)), values)?;
    let tasks = parts.into_iter().zip(split(&mut sum, layout));
    for_each(layout, tasks, |(part, sums)| {
        let add = |values: &[f32]| {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value)
        };
        part.map_or(Ok(()), |part| part.read(add))
    })?;
    Ok(flat(sum, device))
}

/// Of `values · factor`.
#[inline(always)]
pub(crate) fn squared_norm(values: &[f32], factor: f32) -> f64 {
    let square = |value: &f32| f64::from(value * factor).powi(2);
    // Separate sums can share a vector.
    let (chunks, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += square(value));
    }
    sums.into_iter().chain(rest.iter().map(square)).sum()
}

pub(crate) fn adamw(
    layout: &Layout,
    mut weights: Vec<AnyTensor>,
    gradient: Tensor<1>,
    moments: Moments,
    step: &AdamWStep,
) -> Result<Updated<Vec<f64>>> {
    let device = gradient.device();
    let gradient = values(gradient)?;
    let norm = |range: &std::ops::Range<usize>| {
        squared_norm(&gradient[range.clone()], step.unscale) as f32
    };
    let mut norms = vec![0.0; layout.ranges.len()];
    for_each(layout, norms.iter_mut().zip(&layout.ranges), |(own, range)| {
        *own = vectorized(
            #[inline(always)]
            || norm(range),
        );
        Ok(())
    })?;
    let total: f32 = norms.iter().sum();
    norms.push(total);
    let squared_norms = norms.into_iter().map(f64::from).collect();
    if !total.is_finite() {
        return Ok((weights, moments, squared_norms));
    }

    let mut first = values(moments.first)?;
    let mut second = values(moments.second)?;
    let factor = step.factor(total);
    let gradient = &gradient[layout.start_of(step.shard.start)..];
    let layout = layout.part(step.shard.clone());
    let rates = &step.rates[step.shard.clone()];
    let moments = split(&mut first, &layout).zip(split(&mut second, &layout));
    let parameters = weights.iter_mut().zip(&layout.ranges).zip(rates).zip(moments);
    for_each(&layout, parameters, |(((tensor, range), rates), (first, second))| {
        let Some(rates) = rates else { return Ok(()) };
        // Burn would copy a shared tensor three times on the way to a `Vec`.
        let mut weight = tensor.clone().read(<[f32]>::to_vec)?;
        let moments = first.iter_mut().zip(second);
        let elements = weight.iter_mut().zip(&gradient[range.clone()]).zip(moments);
        vectorized(
            #[inline(always)]
            || {
                for ((weight, gradient), (first, second)) in elements {
                    let clipped = (gradient * factor).min(step.max_value).max(-step.max_value);
                    rates.apply(weight, clipped, first, second);
                }
            },
        );
        *tensor = AnyTensor::from_vec(weight, tensor.shape(), &device);
        Ok(())
    })?;
    let moments = Moments { first: flat(first, &device), second: flat(second, &device) };
    Ok((weights, moments, squared_norms))
}
