//! Moves elements between layouts.

use super::parallel::add_to;
use crate::base::geometry::{Dims, View, volume};

/// Copies between two views of the same dimensions.
pub(super) fn copy(source: &[f32], from: View, target: &mut [f32], to: View) {
    let [.., len] = from.dims;
    let from_step = from.strides[4];
    let to_step = to.strides[4];
    let start = |view: &View, index: [usize; 4]| {
        view.offset + index.iter().zip(view.strides).map(|(i, stride)| i * stride).sum::<usize>()
    };
    for a in 0..from.dims[0] {
        for b in 0..from.dims[1] {
            for c in 0..from.dims[2] {
                for d in 0..from.dims[3] {
                    let source = &source[start(&from, [a, b, c, d])..];
                    let target = &mut target[start(&to, [a, b, c, d])..];
                    if from_step == 1 && to_step == 1 {
                        target[..len].copy_from_slice(&source[..len]);
                    } else {
                        (0..len).for_each(|i| target[i * to_step] = source[i * from_step]);
                    }
                }
            }
        }
    }
}

pub(super) fn sum_quads(x: &[f32], dims: Dims) -> Vec<f32> {
    let channels = dims[4];
    let line_len = dims[3] * dims[4];
    let mut sums = vec![0.0; volume(&dims)];
    for (line, pair) in sums.chunks_mut(line_len).zip(x.chunks(4 * line_len)) {
        for large_line in pair.chunks(2 * line_len) {
            for (pixel, two) in line.chunks_mut(channels).zip(large_line.chunks(2 * channels)) {
                add_to(pixel, &two[..channels]);
                add_to(pixel, &two[channels..]);
            }
        }
    }
    sums
}
