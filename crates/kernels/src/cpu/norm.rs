//! Norms that take away a mean and divide by a deviation.

use burn::tensor::{Tensor, TensorData};
use rayon::prelude::*;

use super::math::{dot, sum, sum_in_order, sum_pairs};
use super::operand::{Dense, Outcome, result};
use super::parallel::{TASK, vectorized, zeros};
use crate::base::any_tensor::AnyTensor;

/// The statistics of the values that are normalized together.
#[derive(Clone, Copy)]
struct Moments {
    mean: f32,
    variance: f32,
    /// One over the deviation.
    shrink: f32,
}

impl Moments {
    /// Unless the norm `centers` its values, their mean counts as zero.
    #[inline(always)]
    fn of<'a>(runs: impl Iterator<Item = &'a [f32]> + Clone, epsilon: f64, centers: bool) -> Self {
        let (mut count, mut total, mut squares) = (0, 0.0, 0.0);
        for run in runs.clone() {
            count += run.len();
            total += if centers { sum(run) } else { 0.0 };
        }
        let mean = total / count as f32;
        for run in runs {
            squares += sum_pairs(
                run,
                run,
                #[inline(always)]
                |x, _| (x - mean) * (x - mean),
            );
        }
        let variance = squares / count as f32;
        Self { mean, variance, shrink: (variance + epsilon as f32).sqrt().recip() }
    }

    #[inline(always)]
    fn normalize(self, x: f32) -> f32 {
        (x - self.mean) * self.shrink
    }

    /// The gradient of `x`, from the `slope` of its normalized value. `means` are those of all the slopes,
    /// and of their products with the normalized values.
    #[inline(always)]
    fn differentiate(self, slope: f32, x: f32, means: [f32; 2]) -> f32 {
        (slope - means[0] - self.normalize(x) * means[1]) * self.shrink
    }
}

/// As Burn's, along the last axis.
pub fn layer_norm(
    input: &AnyTensor,
    gamma: &Tensor<1>,
    beta: Option<&Tensor<1>>,
    epsilon: f64,
) -> Outcome {
    normalize_rows(input, gamma, beta, epsilon, true)
}

/// A layer norm if it `centers` each row, and otherwise an RMS norm.
pub(super) fn normalize_rows(
    input: &AnyTensor,
    gamma: &Tensor<1>,
    beta: Option<&Tensor<1>>,
    epsilon: f64,
    centers: bool,
) -> Outcome {
    let width = *input.shape().as_slice().last()?;
    let gains = Dense::of_optional(Some(gamma), width)??.to_vec();
    let shifts = Dense::of_optional(beta, width)?.map_or(vec![0.0; width], |beta| beta.to_vec());
    let x = Dense::of(input)?;
    let task = TASK.next_multiple_of(width);
    let mut y = zeros(x.len());
    let tasks = y.par_chunks_mut(task).zip(x.par_chunks(task)).map(|(y, x)| {
        vectorized!({
            let mut all = Vec::with_capacity(task / width);
            for (y, x) in y.chunks_mut(width).zip(x.chunks(width)) {
                let moments = *all.push_mut(Moments::of([x].into_iter(), epsilon, centers));
                for (((y, x), gain), shift) in y.iter_mut().zip(x).zip(&gains).zip(&shifts) {
                    *y = moments.normalize(*x) * gain + shift;
                }
            }
            all
        })
    });
    let moments: Vec<_> = tasks.collect();
    let leaves = [Some(input.clone()), Some(gamma.clone().into()), beta.cloned().map(Into::into)];
    result((y, input.shape()), leaves, move |dy, _| {
        let mut dx = zeros(x.len());
        let tasks = (dx.par_chunks_mut(task), x.par_chunks(task), dy.par_chunks(task), &moments);
        let sums = tasks.into_par_iter().map(|(dx, x, dy, moments)| {
            vectorized!({
                let mut sums = vec![0.0; 2 * width];
                let (d_gamma, d_beta) = sums.split_at_mut(width);
                let mut normed = vec![0.0; width];
                for (((dx, x), dy), moments) in
                    dx.chunks_mut(width).zip(x.chunks(width)).zip(dy.chunks(width)).zip(moments)
                {
                    normed
                        .iter_mut()
                        .zip(x)
                        .for_each(|(normed, x)| *normed = moments.normalize(*x));
                    dx.iter_mut().zip(dy).zip(&gains).for_each(|((dx, dy), gain)| *dx = dy * gain);
                    d_gamma
                        .iter_mut()
                        .zip(dy)
                        .zip(&normed)
                        .for_each(|((sum, dy), normed)| *sum += dy * normed);
                    d_beta.iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
                    let total = if centers { sum(dx) } else { 0.0 };
                    let means = [total / width as f32, dot(dx, &normed) / width as f32];
                    dx.iter_mut()
                        .zip(x)
                        .for_each(|(dx, x)| *dx = moments.differentiate(*dx, *x, means));
                }
                sums
            })
        });
        let mut d_gamma = sum_in_order(sums.collect());
        let d_beta = d_gamma.split_off(width);
        vec![Some(dx), Some(d_gamma), Some(d_beta)]
    })
}

/// As Burn's, for a tensor of samples, channels and any further axes.
pub fn group_norm(
    input: &AnyTensor,
    affine: [&Tensor<1>; 2],
    groups: usize,
    epsilon: f64,
) -> Outcome {
    let &[samples, channels] = input.shape().as_slice().first_chunk()?;
    let size = channels.checked_div(groups).filter(|size| size * groups == channels)?;
    let sets = Sets { count: samples * groups, planes: size, spacing: [size, 1] };
    Some(of_planes(input, affine, sets, epsilon)?.map(|(output, _)| output))
}

/// As Burn's in training. It also gives each channel's mean and variance.
pub fn batch_norm(
    input: &AnyTensor,
    affine: [&Tensor<1>; 2],
    epsilon: f64,
) -> Outcome<(AnyTensor, [TensorData; 2])> {
    let &[samples, channels] = input.shape().as_slice().first_chunk()?;
    let sets = Sets { count: channels, planes: samples, spacing: [1, channels] };
    Some(of_planes(input, affine, sets, epsilon)?.map(|(output, moments)| {
        let (means, variances) = moments.iter().map(|own| (own.mean, own.variance)).unzip();
        (output, [means, variances].map(|values: Vec<f32>| TensorData::new(values, [channels])))
    }))
}

/// Which planes are normalized together. A plane is one channel of one sample.
#[derive(Clone, Copy)]
struct Sets {
    count: usize,
    /// In each set.
    planes: usize,
    /// The planes from one set to the next, and from one of its own to the next.
    spacing: [usize; 2],
}

impl Sets {
    fn members(self, set: usize) -> impl Iterator<Item = usize> + Clone {
        (0..self.planes).map(move |member| set * self.spacing[0] + member * self.spacing[1])
    }

    /// The set and the channel of each plane from `first` on.
    #[inline(always)]
    fn planes_from(self, first: usize, channels: usize) -> impl Iterator<Item = (usize, usize)> {
        let mut within = first % self.spacing[0];
        let (mut set, mut channel) = (first / self.spacing[0] % self.count, first % channels);
        let next = |place: usize, count: usize| if place + 1 < count { place + 1 } else { 0 };
        std::iter::repeat_with(move || {
            let own = (set, channel);
            (within, channel) = (next(within, self.spacing[0]), next(channel, channels));
            if within == 0 {
                set = next(set, self.count);
            }
            own
        })
    }
}

fn of_planes(
    input: &AnyTensor,
    [gamma, beta]: [&Tensor<1>; 2],
    sets: Sets,
    epsilon: f64,
) -> Outcome<(AnyTensor, Vec<Moments>)> {
    let channels = input.shape()[1];
    let gains = Dense::of_optional(Some(gamma), channels)??;
    let shifts = Dense::of_optional(Some(beta), channels)??;
    let x = Dense::of(input)?;
    let area = x.len() / (sets.count * sets.planes);
    let least = TASK.div_ceil(area);
    let values = &*x;
    let of_set = |set| {
        let runs = sets.members(set).map(|plane| &values[plane * area..][..area]);
        vectorized!(Moments::of(runs, epsilon, true))
    };
    let moments: Vec<_> = (0..sets.count)
        .into_par_iter()
        .with_min_len(least.div_ceil(sets.planes))
        .map(of_set)
        .collect();
    let mut y = zeros(x.len());
    let task = least * area;
    y.par_chunks_mut(task).zip(x.par_chunks(task)).enumerate().for_each(|(number, (y, x))| {
        let (gains, shifts) = (&*gains, &*shifts);
        vectorized!({
            let planes = y.chunks_mut(area).zip(x.chunks(area));
            for ((y, x), (set, channel)) in planes.zip(sets.planes_from(number * least, channels)) {
                let (own, gain, shift) = (moments[set], gains[channel], shifts[channel]);
                y.iter_mut().zip(x).for_each(|(y, x)| *y = own.normalize(*x) * gain + shift);
            }
        });
    });

    let kept = moments.clone();
    let leaves = [input.clone(), gamma.clone().into(), beta.clone().into()].map(Some);
    let output = result((y, input.shape()), leaves, move |dy, _| {
        let gains = &*gains;
        let tasks = x.par_chunks(task).zip(dy.par_chunks(task)).enumerate();
        // For each plane, those of the gradient and of its products with the normalized values.
        let mut sums = vec![[0.0; 2]; x.len() / area];
        sums.par_chunks_mut(least).zip(tasks).for_each(|(sums, (number, (x, dy)))| {
            vectorized!({
                let planes = sums.iter_mut().zip(x.chunks(area).zip(dy.chunks(area)));
                for ((sums, (x, dy)), (set, _)) in
                    planes.zip(sets.planes_from(number * least, channels))
                {
                    let own = moments[set];
                    *sums = [
                        sum(dy),
                        sum_pairs(
                            dy,
                            x,
                            #[inline(always)]
                            |dy, x| dy * own.normalize(x),
                        ),
                    ];
                }
            });
        });
        let mut means = vec![[0.0; 2]; sets.count];
        let [mut d_beta, mut d_gamma] = [(); 2].map(|()| vec![0.0; channels]);
        let share = ((sets.planes * area) as f32).recip();
        for (own, (set, channel)) in sums.iter().zip(sets.planes_from(0, channels)) {
            means[set]
                .iter_mut()
                .zip(own)
                .for_each(|(mean, sum)| *mean += sum * gains[channel] * share);
            d_beta[channel] += own[0];
            d_gamma[channel] += own[1];
        }
        let dx = dy.changed(task, |number, dy| {
            vectorized!({
                let planes = dy.chunks_mut(area).zip(x[number * task..].chunks(area));
                for ((dy, x), (set, channel)) in
                    planes.zip(sets.planes_from(number * least, channels))
                {
                    let (own, gain, means) = (moments[set], gains[channel], means[set]);
                    for (dy, x) in dy.iter_mut().zip(x) {
                        *dy = own.differentiate(*dy * gain, *x, means);
                    }
                }
            });
        });
        vec![Some(dx), Some(d_gamma), Some(d_beta)]
    });
    Some(output?.map(|output| (output, kept)))
}
