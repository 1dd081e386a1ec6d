//! Gradient accumulation and AdamW.

use burn::tensor::{Device, Tensor};

use super::parallel::vectorized;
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

pub(crate) fn accumulate(
    layout: &Layout,
    sum: Option<Tensor<1>>,
    parts: Vec<Option<AnyTensor>>,
    weight: f32,
    device: &Device,
) -> Result<Tensor<1>> {
    let mut sum = sum.map_or_else(|| Ok(vec![0.0; layout.len]), values)?;
    for (part, range) in parts.into_iter().zip(&layout.ranges) {
        let Some(part) = part else { continue };
        let sums = sum[range.clone()].iter_mut();
        part.read(|values| sums.zip(values).for_each(|(sum, value)| *sum += weight * value))?;
    }
    Ok(flat(sum, device))
}

/// Of `values · factor`.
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
    let mut norms: Vec<_> = layout.ranges.iter().map(norm).collect();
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
    for ((tensor, range), rates) in weights.iter_mut().zip(&layout.ranges).zip(rates) {
        let Some(rates) = rates else { continue };
        let mut weight = tensor.clone().into_vec()?;
        let moments = first[range.clone()].iter_mut().zip(&mut second[range.clone()]);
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
    }
    let moments = Moments { first: flat(first, &device), second: flat(second, &device) };
    Ok((weights, moments, squared_norms))
}
