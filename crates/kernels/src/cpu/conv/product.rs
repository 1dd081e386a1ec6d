//! The two products with a matrix of patches: by filters, and by the gradient of the result.

use std::ops::Range;

use rayon::prelude::*;

use super::patches::{AXES, Patches, Reads, position};
use crate::cpu::gemm::{DEPTH, Line, Matrix, Packed, WIDTH};
use crate::cpu::linear::ROWS;
use crate::cpu::math::sum_in_order;
use crate::cpu::parallel::{vectorized, zeros};
use crate::cpu::transpose::transpose;

/// Pictures, in which the patches' pixel lies at `first` plus `spacing` times its position.
pub(super) struct Target<'a> {
    pub pictures: &'a mut [f32],
    pub dims: [usize; 5],
    pub first: [usize; 3],
    pub spacing: [usize; 3],
}

/// Writes `filters` times the patches, plus a `bias` for each channel.
pub(super) fn convolve(filters: Matrix, patches: &Patches, bias: Option<&[f32]>, target: Target) {
    const MOST_PIXELS: usize = 128;
    let Target { pictures, dims: [_, channels, frames, rows, columns], first, spacing } = target;
    let (pixels, area, plane) = (patches.pixels(), patches.area(), frames * rows * columns);
    let len =
        pixels.div_ceil(pixels.div_ceil(MOST_PIXELS).next_multiple_of(2)).next_multiple_of(WIDTH);
    let place = |pixel: usize| {
        let position = position(pixel, patches.grid);
        let [frame, row, column] = AXES.map(|axis| first[axis] + position[axis] * spacing[axis]);
        (frame * rows + row) * columns + column
    };

    // Each block of pixels gets its part of each plane, by sample and channel.
    let mut blocks: Vec<_> = (0..pixels.div_ceil(len)).map(|_| Vec::new()).collect();
    for (sample, picture) in pictures.chunks_mut(channels * plane).enumerate() {
        let mut planes: Vec<_> = picture.chunks_mut(plane).collect();
        for (block, _, done) in runs(sample * area..(sample + 1) * area, len).rev() {
            let start = place(done);
            blocks[block]
                .extend(planes.iter_mut().filter_map(|plane| plane.split_off_mut(start..)));
        }
    }

    blocks.into_par_iter().enumerate().for_each(|(number, mut parts)| {
        let range = number * len..pixels.min((number + 1) * len);
        let block = Packed::with_spare(|right| {
            multiply((filters, channels), patches, range.clone(), right)
        });
        for ((_, within, done), parts) in runs(range.clone(), area).zip(parts.chunks_mut(channels))
        {
            let offsets: Option<Vec<_>> = (spacing != [1; 3])
                .then(|| within.clone().map(|pixel| place(pixel) - place(within.start)).collect());
            for (channel, (part, row)) in
                parts.iter_mut().zip(block.chunks(range.len())).enumerate()
            {
                let bias = bias.map_or(0.0, |bias| bias[channel]);
                let values = row[done..][..within.len()].iter().map(|value| value + bias);
                match &offsets {
                    Some(offsets) => {
                        offsets.iter().zip(values).for_each(|(&at, own)| part[at] = own)
                    }
                    None => part.iter_mut().zip(values).for_each(|(pixel, own)| *pixel = own),
                }
            }
        }
    });
}

/// The product for these `pixels`, by channel and pixel.
fn multiply(
    (filters, channels): (Matrix, usize),
    patches: &Patches,
    pixels: Range<usize>,
    right: &mut Packed,
) -> Vec<f32> {
    let (reads, depth) = (patches.reads(pixels.clone()), patches.depth());
    let mut block = vec![0.0; channels * pixels.len()];
    let most = depth.div_ceil(depth.div_ceil(DEPTH));
    for first_row in (0..depth).step_by(most) {
        let rows = first_row..depth.min(first_row + most);
        let mut panels: Vec<_> = right.panels(rows.len(), pixels.len()).collect();
        vectorized!({
            // The processor reads ahead in only so many planes at once.
            let step = 16 * patches.taps.len();
            for first in rows.clone().step_by(step) {
                for (line, panel) in panels.iter_mut().enumerate() {
                    let target = (&mut panel[first - first_row..], 1);
                    patches.read((&reads, line), first..rows.end.min(first + step), target);
                }
            }
        });
        right.add_product(filters.from(0, first_row), &mut block);
    }
    block
}

/// The patches times `dy`, which has so many `channels`, by row of the patches and channel.
pub(super) fn correlate(patches: &Patches, dy: &[f32], channels: usize) -> Vec<f32> {
    const MOST_SHARES: usize = 16;
    /// This many sums stay in the second-level cache.
    const FEW_SUMS: usize = 64 * 1024;
    let (count, depth) = (patches.pixels().div_ceil(DEPTH), patches.depth());
    if count >= 4 && depth * channels <= FEW_SUMS {
        // Each share of the pixels has sums of its own, and uses a block while it is in the cache.
        let len = count.div_ceil(MOST_SHARES);
        let height = (3 * patches.taps.len()).next_multiple_of(ROWS / 2);
        let shares = (0..count).into_par_iter().step_by(len).map(|first| {
            let (mut sums, mut left) = (vec![0.0; depth * channels], Vec::new());
            for number in first..count.min(first + len) {
                Packed::with_spare(|right| {
                    let reads = prepare(patches, (dy, channels), number, right);
                    for (task, sums) in sums.chunks_mut(height * channels).enumerate() {
                        let rows = task * height..task * height + sums.len() / channels;
                        add_rows(patches, (&reads, right), rows, &mut left, sums);
                    }
                });
            }
            sums
        });
        return sum_in_order(shares.collect());
    }
    let blocks = (0..count).into_par_iter().map(|number| {
        let mut right = Packed::default();
        (prepare(patches, (dy, channels), number, &mut right), right)
    });
    let blocks: Vec<_> = blocks.collect();
    let mut sums = zeros(depth * channels);
    let height = if depth < 8 * ROWS { ROWS / 4 } else { ROWS };
    sums.par_chunks_mut(height * channels).enumerate().for_each(|(task, sums)| {
        let (rows, mut left) = (task * height..task * height + sums.len() / channels, Vec::new());
        for (reads, right) in &blocks {
            add_rows(patches, (reads, right), rows.clone(), &mut left, sums);
        }
    });
    sums
}

/// Packs the block of `dy`'s pixels that has this `number`, and gives the places that they read.
fn prepare(
    patches: &Patches,
    (dy, channels): (&[f32], usize),
    number: usize,
    right: &mut Packed,
) -> Reads {
    let pixels = number * DEPTH..patches.pixels().min((number + 1) * DEPTH);
    let area = patches.area();
    for (first, panel) in (0..channels).step_by(WIDTH).zip(right.panels(pixels.len(), channels)) {
        let width = WIDTH.min(channels - first);
        if width < WIDTH {
            panel.fill(Line::default());
        }
        for (sample, within, done) in runs(pixels.clone(), area) {
            let values = &dy[(sample * channels + first) * area + within.start..];
            let lines = bytemuck::cast_slice_mut(&mut panel[done..]);
            transpose((values, area), (lines, WIDTH), [width, within.len()]);
        }
    }
    patches.reads(pixels)
}

/// Adds these `rows` of the patches times a block of `dy`. `left` is room for them.
fn add_rows(
    patches: &Patches,
    (reads, right): (&Reads, &Packed),
    rows: Range<usize>,
    left: &mut Vec<Line>,
    sums: &mut [f32],
) {
    // One line more keeps the rows from sharing the cache's sets.
    const LINES: usize = DEPTH / WIDTH + 1;
    left.resize(left.len().max(rows.len() * LINES), Line::default());
    vectorized!({
        for line in 0..reads.lines {
            patches.read((reads, line), rows.clone(), (&mut left[line..], LINES));
        }
    });
    right.add_product(Matrix::new(bytemuck::cast_slice(left), LINES * WIDTH), sums);
}

/// Cuts `range` at each multiple of `len`. Each part comes with that multiple's number, its place from
/// there, and the length of the parts before it.
fn runs(
    range: Range<usize>,
    len: usize,
) -> impl DoubleEndedIterator<Item = (usize, Range<usize>, usize)> {
    (range.start / len..range.end.div_ceil(len)).map(move |number| {
        let (start, end) = (range.start.max(number * len), range.end.min((number + 1) * len));
        (number, start - number * len..end - number * len, start - range.start)
    })
}
