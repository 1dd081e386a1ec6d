//! Gradient accumulation, norms, and elementwise updates in chunks that fit the cache.

use burn::backend::Flex;
use burn::tensor::{DType, Device, Tensor};
use rayon::prelude::*;

use super::operand::{Dense, flex};
use super::parallel::{TASK, vectorized, zeros};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::layout::Layout;
use crate::base::update::{Group, StepValues, UpdateArgs, UpdateFunction};

/// Burn runs an update one operation at a time. With this many values, its tensors stay in the cache.
const CHUNK: usize = 24 * 1024;

fn values(flat: Tensor<1>) -> Result<Vec<f32>> {
    AnyTensor::from(flat).into_vec()
}

fn flat(values: Vec<f32>, device: &Device) -> Tensor<1> {
    let shape = [values.len()].into();
    AnyTensor::from_vec(values, shape, device).0
}

/// Returns each parameter's part.
fn split<'a>(mut flat: &'a mut [f32], layout: &Layout) -> impl Iterator<Item = &'a mut [f32]> {
    let mut done = 0;
    layout.ranges.iter().map(move |range| {
        let gap = range.start - std::mem::replace(&mut done, range.end);
        &mut flat.split_off_mut(..gap + range.len()).expect("the layout fits")[gap..]
    })
}

/// Uses all threads, unless the `items` have only a few `values` between them.
fn for_each<T: Send>(
    values: usize,
    mut items: impl Iterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync + Send,
) -> Result<()> {
    if values < 8 * TASK {
        return items.try_for_each(work);
    }
    items.collect::<Vec<_>>().into_par_iter().with_max_len(1).try_for_each(work)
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
    for_each(layout.len, tasks, |(part, sums)| {
        let add = |values: &[f32]| {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value)
        };
        part.map_or(Ok(()), |part| part.read(add))
    })?;
    Ok(flat(sum, device))
}

#[inline(always)]
fn sum_of_squares(values: &[f32]) -> f64 {
    let square = |value: &f32| f64::from(*value).powi(2);
    // Separate sums can share a vector.
    let (chunks, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += square(value));
    }
    sums.into_iter().chain(rest.iter().map(square)).sum()
}

/// Reads the tensors on the host. Other threads take part only if they are all on the CPU.
pub(crate) fn squared_norms(tensors: &[&AnyTensor], are_on_cpu: bool) -> Result<Vec<f64>> {
    let values = if are_on_cpu { tensors.iter().map(|tensor| tensor.len()).sum() } else { 0 };
    let mut norms = vec![0.0; tensors.len()];
    for_each(values, tensors.iter().zip(&mut norms), |(&tensor, norm)| {
        let tensor = tensor.clone().without_autodiff().widen();
        *norm = match tensor.dtype() {
            DType::F32 => tensor.read(|values| vectorized!(sum_of_squares(values)))?,
            _ => tensor.into_data()?.iter::<f64>().map(|value| value * value).sum(),
        };
        Ok(())
    })?;
    Ok(norms)
}

/// Copies the transposed gradients now, so that the norms and the update don't each do it.
pub(crate) fn make_contiguous(layout: &Layout, parts: &mut [Option<AnyTensor>]) -> Result<()> {
    for_each(layout.len, parts.iter_mut().flatten(), |part| {
        if let Some(own) = flex(part.clone()).filter(|own| !own.is_contiguous()) {
            *part = AnyTensor(Tensor::from_primitive::<Flex>(own.to_contiguous()));
        }
        Ok(())
    })
}

/// A run of one parameter's values.
struct Piece<'a> {
    weight: &'a [f32],
    /// The gradient, which the new weight overwrites, and then each state.
    written: Vec<&'a mut [f32]>,
}

/// Pieces that go through the update together, since they are at the same step.
struct Chunk<'a> {
    values: StepValues,
    len: usize,
    pieces: Vec<Piece<'a>>,
}

/// Runs an elementwise update over all of the group's values, as if they were one tensor.
pub(crate) fn update_in_chunks(
    group: &mut Group,
    weights: &mut [AnyTensor],
    gradients: &mut [Option<AnyTensor>],
    args: &UpdateArgs,
    factor: f64,
) -> Result<()> {
    // Otherwise glibc gives a chunk's tensors back to the system, and each update faults them in again.
    super::allocator::keep_freed_memory();
    let device = Device::flex();
    let dense = |tensor: AnyTensor| flex(tensor.widen()).map(Dense::new);
    // Each parameter that is to be updated has its old weight, and its gradient in memory of its own.
    let mut parameters = Vec::new();
    for &index in &group.parameters {
        let gradient = gradients[index].take().filter(|gradient| gradient.len() > 0);
        let gradient = gradient.filter(|_| args.steps[index].is_some()).and_then(dense);
        let target = gradient.map(|gradient| gradient.changed(16 * CHUNK, |_, _| {}));
        parameters.push(target.and_then(|target| Some((dense(weights[index].clone())?, target))));
    }

    let state = std::mem::take(&mut group.state).into_iter().map(values);
    let mut state = state.collect::<Result<Vec<_>>>()?;
    let mut parts: Vec<_> = state.iter_mut().map(|flat| split(flat, &group.layout)).collect();
    let mut chunks: Vec<Chunk> = Vec::new();
    for (&index, parameter) in group.parameters.iter().zip(&mut parameters) {
        let mut rest: Vec<_> = parts.iter_mut().filter_map(Iterator::next).collect();
        let (Some((weight, target)), Some(values)) = (parameter, args.values_of(group, index))
        else {
            continue;
        };
        rest.insert(0, target);
        for weight in weight.chunks(CHUNK) {
            let len = weight.len();
            let written = rest.iter_mut().filter_map(|rest| rest.split_off_mut(..len)).collect();
            if chunks.last().is_none_or(|last| last.values != values || last.len + len > CHUNK) {
                chunks.push(Chunk { values, len: 0, pieces: Vec::new() });
            }
            let chunk = chunks.last_mut().expect("there is one by now");
            chunk.len += len;
            chunk.pieces.push(Piece { weight, written });
        }
    }
    let update = |chunk| update_chunk(&group.function, chunk, factor as f32);
    for_each(group.layout.len, chunks.into_iter(), update)?;

    drop(parts);
    for (&index, parameter) in group.parameters.iter().zip(parameters) {
        if let Some((_, target)) = parameter {
            weights[index] = AnyTensor::from_vec(target, weights[index].shape(), &device);
        }
    }
    group.state = state.into_iter().map(|values| flat(values, &device)).collect();
    Ok(())
}

fn update_chunk(function: &UpdateFunction, chunk: Chunk, factor: f32) -> Result<()> {
    let Chunk { values, len, mut pieces } = chunk;
    let gather = |append: &dyn Fn(&mut Vec<f32>, &Piece)| {
        let mut all = Vec::with_capacity(len);
        pieces.iter().for_each(|piece| append(&mut all, piece));
        AnyTensor::from_vec(all, [len].into(), &Device::flex()).with_dims([1, len, 1])
    };
    let weight = gather(&|all, piece| all.extend_from_slice(piece.weight));
    let gradient = gather(&|all, piece| all.extend(piece.written[0].iter().map(|x| x * factor)));
    let state = (1..=function.state_names.len())
        .map(|slot| gather(&|all, piece| all.extend_from_slice(piece.written[slot])));
    let results = function.run(&[len], [weight, gradient], state.collect(), values)?;
    for (slot, result) in function.results(results)?.into_iter().enumerate() {
        AnyTensor::from(result).read(|mut rest| {
            for piece in &mut pieces {
                let (own, others) = rest.split_at(piece.weight.len());
                piece.written[slot].copy_from_slice(own);
                rest = others;
            }
        })?;
    }
    Ok(())
}
