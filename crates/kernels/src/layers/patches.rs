//! The matrix of a convolution's patches, which is read from the pictures a line at a time.
//!
//! It has a row for each channel and tap, and a column for each pixel of all samples.

use std::ops::Range;

use crate::cpu::gemm::WIDTH;
use crate::cpu::parallel::vectorized;

/// How a convolution moves along rows and along columns.
#[derive(Clone, Copy)]
pub struct Window {
    /// The step between outputs.
    pub stride: [usize; 2],
    /// The step between taps.
    pub dilation: [usize; 2],
    /// The zeros before and after the input.
    pub padding: [(usize, usize); 2],
}

impl Window {
    /// The rows and columns of the output, if there are any.
    pub(super) fn outputs(self, input: [usize; 2], kernel: [usize; 2]) -> Option<[usize; 2]> {
        let along = |axis: usize| {
            let (before, after) = self.padding[axis];
            let reach = kernel[axis].checked_sub(1)? * self.dilation[axis] + 1;
            Some(
                (before + input[axis] + after)
                    .checked_sub(reach)?
                    .checked_div(self.stride[axis])?
                    + 1,
            )
        };
        Some([along(0)?, along(1)?])
    }
}

/// The pixel `(row, column)` reads the pictures at `step` times that, plus each tap.
pub(super) struct Patches<'a> {
    pub pictures: &'a [f32],
    /// Samples, channels, rows and columns.
    pub dims: [usize; 4],
    /// The rows and columns of pixels that read.
    pub grid: [usize; 2],
    pub step: [usize; 2],
    pub taps: Vec<[isize; 2]>,
}

/// Where [`WIDTH`] neighbouring pixels read the first channel under one tap.
pub(super) struct Reads {
    /// [`OUTSIDE`] for padding.
    places: [u32; WIDTH],
    /// All bits set, or none for padding.
    mask: [u32; WIDTH],
    /// The first pixel's place, if those that aren't padding lie evenly from there.
    start: Option<i32>,
}

const OUTSIDE: u32 = u32::MAX;

impl Patches<'_> {
    pub fn pixels(&self) -> usize {
        self.dims[0] * self.grid[0] * self.grid[1]
    }

    pub fn depth(&self) -> usize {
        self.dims[1] * self.taps.len()
    }

    /// For each line of these pixels, one for each tap.
    pub fn reads(&self, pixels: Range<usize>) -> Vec<Reads> {
        vectorized(
            #[inline(always)]
            || self.find_reads(pixels),
        )
    }

    #[inline(always)]
    fn find_reads(&self, pixels: Range<usize>) -> Vec<Reads> {
        let [_, channels, rows, columns] = self.dims.map(|len| len as i32);
        let mut all = Vec::with_capacity(pixels.len().div_ceil(WIDTH) * self.taps.len());
        let line = pixels.start / self.grid[1];
        let [mut sample, mut row, mut column] =
            [line / self.grid[0], line % self.grid[0], pixels.start % self.grid[1]];
        let offsets: [_; WIDTH] = std::array::from_fn(|lane| (lane * self.step[1]) as i32);
        for first in pixels.clone().step_by(WIDTH) {
            let [mut bases, mut ys, mut xs] = [[0; WIDTH], [i32::MIN / 2; WIDTH], [0; WIDTH]];
            for lane in 0..WIDTH.min(pixels.end - first) {
                (ys[lane], xs[lane]) =
                    ((row * self.step[0]) as i32, (column * self.step[1]) as i32);
                bases[lane] = (sample as i32 * channels * rows)
                    .wrapping_add(ys[lane])
                    .wrapping_mul(columns)
                    .wrapping_add(xs[lane]);
                column += 1;
                if column == self.grid[1] {
                    column = 0;
                    (sample, row) =
                        if row + 1 < self.grid[0] { (sample, row + 1) } else { (sample + 1, 0) };
                }
            }
            for tap in &self.taps {
                let [down, across] = tap.map(|reach| reach as i32);
                let (mut places, mut mask) = ([0; WIDTH], [0; WIDTH]);
                let (mut least, mut most) = (i32::MAX, i32::MIN);
                for lane in 0..WIDTH {
                    // A negative place is a large one without its sign.
                    let is_inside = (((ys[lane] + down) as u32) < rows as u32)
                        & (((xs[lane] + across) as u32) < columns as u32);
                    let place =
                        bases[lane].wrapping_add(down.wrapping_mul(columns)).wrapping_add(across);
                    places[lane] = if is_inside { place as u32 } else { OUTSIDE };
                    mask[lane] = if is_inside { !0 } else { 0 };
                    least = least.min(if is_inside { place - offsets[lane] } else { i32::MAX });
                    most = most.max(if is_inside { place - offsets[lane] } else { i32::MIN });
                }
                all.push(Reads {
                    places,
                    mask,
                    start: (least >= most).then_some(most.max(0).min(least)),
                });
            }
        }
        all
    }

    #[inline(always)]
    pub fn read(&self, reads: &Reads, channel: usize, line: &mut [f32; WIDTH]) {
        let plane = channel * self.dims[2] * self.dims[3];
        let rest = reads
            .start
            .and_then(|start| self.pictures.get(plane.checked_add_signed(start as isize)?..));
        let rest = rest.unwrap_or_default();
        if let (1, Some(run)) = (self.step[1], rest.first_chunk::<WIDTH>()) {
            for lane in 0..WIDTH {
                line[lane] = f32::from_bits(run[lane].to_bits() & reads.mask[lane]);
            }
        } else if let (2, Some(run)) = (self.step[1], rest.first_chunk::<{ 2 * WIDTH }>()) {
            for lane in 0..WIDTH {
                line[lane] = f32::from_bits(run[2 * lane].to_bits() & reads.mask[lane]);
            }
        } else {
            // The place of padding is beyond any picture, and a branch on that would be mispredicted.
            let values = &self.pictures[plane..];
            let last = values.len() - 1;
            for lane in 0..WIDTH {
                line[lane] = f32::from_bits(
                    values[last.min(reads.places[lane] as usize)].to_bits() & reads.mask[lane],
                );
            }
        }
    }
}
