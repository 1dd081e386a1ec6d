//! The RMS norm along any axis.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::math::{dot, sum_in_order};
use super::norm::normalize_rows;
use super::operand::{Dense, Outcome, result};
use super::parallel::{TASK, on_pool, vectorized, zeros};
use crate::base::any_tensor::AnyTensor;

/// A task reduces the channels of at most this many neighbouring pixels.
const PIXELS: usize = 1024;

/// `input / √(mean(input²) + epsilon) · gamma`, where the mean is along `axis`.
pub fn rms_norm(input: &AnyTensor, gamma: &Tensor<1>, axis: usize, epsilon: f64) -> Outcome {
    let dims = input.shape();
    if axis + 1 == dims.num_dims() {
        return normalize_rows(input, gamma, None, epsilon, false);
    }
    let channels = *dims.as_slice().get(axis)?;
    let gains = Dense::of_optional(Some(gamma), channels)??;
    let x = Dense::of(input)?;
    let planes = Planes { channels, area: dims.as_slice()[axis + 1..].iter().product() };
    // This holds the inverse of each pixel's root mean square.
    let mut shrinks = vec![0.0; x.len() / channels];
    let y = on_pool(x.len(), || {
        planes.for_pixels(&mut shrinks, |sample, first, shrinks| {
            find_shrinks(planes.strips(&x, sample, first), shrinks, channels, epsilon as f32);
        });
        let mut y = zeros(x.len());
        y.par_chunks_mut(planes.task_len()).enumerate().for_each(|(task, y)| {
            planes.for_planes(
                task,
                y,
                #[inline(always)]
                |y, start, channel, pixel| {
                    let gain = gains[channel];
                    for ((y, x), shrink) in y.iter_mut().zip(&x[start..]).zip(&shrinks[pixel..]) {
                        *y = x * (shrink * gain);
                    }
                },
            );
        });
        y
    });

    let leaves = [Some(input.clone()), Some(gamma.clone().into())];
    result((y, dims), leaves, move |dy, _| {
        // For each pixel, the part of the gradient that lies along its normalized values.
        let mut means = vec![0.0; shrinks.len()];
        let d_gammas = planes.for_pixels(&mut means, |sample, first, means| {
            let strips = planes.strips(&x, sample, first).zip(planes.strips(&dy, sample, first));
            project(strips, &gains, &shrinks[sample * planes.area + first..], means)
        });
        let dx = dy.changed(planes.task_len(), |task, dy| {
            planes.for_planes(
                task,
                dy,
                #[inline(always)]
                |dy, start, channel, pixel| {
                    let gain = gains[channel];
                    let pixels = shrinks[pixel..].iter().zip(&means[pixel..]);
                    for ((dy, x), (shrink, mean)) in dy.iter_mut().zip(&x[start..]).zip(pixels) {
                        *dy = (*dy * gain - x * shrink * mean) * shrink;
                    }
                },
            );
        });
        vec![Some(dx), Some(sum_in_order(d_gammas))]
    })
}

fn find_shrinks<'a>(
    strips: impl Iterator<Item = &'a [f32]>,
    shrinks: &mut [f32],
    channels: usize,
    epsilon: f32,
) {
    vectorized!({
        for x in strips {
            shrinks.iter_mut().zip(x).for_each(|(sum, x)| *sum += x * x);
        }
        for sum in shrinks {
            *sum = (*sum / channels as f32 + epsilon).sqrt().recip();
        }
    });
}

/// Writes the mean over the channels of `dy · gain · x · shrink`, and returns these pixels' share of
/// gamma's gradient. `strips` has `x` and `dy` for each channel.
fn project<'a>(
    strips: impl Iterator<Item = (&'a [f32], &'a [f32])>,
    gains: &[f32],
    shrinks: &[f32],
    means: &mut [f32],
) -> Vec<f32> {
    vectorized!({
        let mut normed = vec![0.0; means.len()];
        let mut d_gamma = Vec::with_capacity(gains.len());
        for ((x, dy), gain) in strips.zip(gains) {
            let share = gain / gains.len() as f32;
            for ((normed, x), shrink) in normed.iter_mut().zip(x).zip(shrinks) {
                *normed = x * shrink;
            }
            for ((mean, normed), dy) in means.iter_mut().zip(&normed).zip(dy) {
                *mean += dy * normed * share;
            }
            d_gamma.push(dot(&normed, &dy[..normed.len()]));
        }
        d_gamma
    })
}

/// A tensor as `[samples, channels, area]`. A plane is one channel of one sample.
#[derive(Clone, Copy)]
struct Planes {
    channels: usize,
    area: usize,
}

impl Planes {
    fn task_len(self) -> usize {
        TASK.next_multiple_of(self.area)
    }

    /// Each plane of a sample, from the pixel `first` on.
    fn strips(self, values: &[f32], sample: usize, first: usize) -> impl Iterator<Item = &[f32]> {
        let planes = values.chunks(self.area).skip(sample * self.channels).take(self.channels);
        planes.map(move |plane| &plane[first..])
    }

    /// Cuts `per_pixel` into strips, and calls `work` in parallel with each strip's sample and first pixel.
    fn for_pixels<R: Send>(
        self,
        per_pixel: &mut [f32],
        work: impl Fn(usize, usize, &mut [f32]) -> R + Sync,
    ) -> Vec<R> {
        let work = &work;
        let samples = per_pixel.par_chunks_mut(self.area).enumerate();
        samples
            .flat_map(|(sample, pixels)| {
                let strips = pixels.par_chunks_mut(PIXELS).enumerate();
                strips.map(move |(number, strip)| work(sample, number * PIXELS, strip))
            })
            .collect()
    }

    /// Calls `work` for each plane in a task's `values`, with the plane's start in the tensor, its
    /// channel, and the start of its sample among the pixels.
    #[inline(always)]
    fn for_planes(
        self,
        task: usize,
        values: &mut [f32],
        work: impl Fn(&mut [f32], usize, usize, usize),
    ) {
        let first = task * self.task_len() / self.area;
        vectorized!({
            for (plane, values) in (first..).zip(values.chunks_mut(self.area)) {
                let pixel = plane / self.channels * self.area;
                work(values, plane * self.area, plane % self.channels, pixel);
            }
        });
    }
}
