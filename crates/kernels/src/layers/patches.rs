//! The matrix of a convolution's patches, which is read from the pictures a line at a time.
//!
//! It has a row for each channel and tap, and a column for each pixel of all samples.

use std::ops::Range;

use crate::cpu::gemm::WIDTH;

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
    /// Of the first pixel's place, if those that aren't padding follow one another.
    start: Option<isize>,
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
        let [_, channels, rows, columns] = self.dims.map(|len| len as i32);
        let mut all = Vec::with_capacity(pixels.len().div_ceil(WIDTH) * self.taps.len());
        for first in pixels.clone().step_by(WIDTH) {
            let [mut bases, mut ys, mut xs] = [[0; WIDTH], [i32::MIN / 2; WIDTH], [0; WIDTH]];
            for (lane, pixel) in (first..pixels.end).take(WIDTH).enumerate() {
                let line = pixel / self.grid[1];
                ys[lane] = (line % self.grid[0] * self.step[0]) as i32;
                xs[lane] = (pixel % self.grid[1] * self.step[1]) as i32;
                bases[lane] = (line / self.grid[0]) as i32 * channels * rows * columns;
            }
            for tap in &self.taps {
                let places: [_; WIDTH] = std::array::from_fn(|lane| {
                    let (y, x) = (ys[lane] + tap[0] as i32, xs[lane] + tap[1] as i32);
                    let is_inside = (0..rows).contains(&y) && (0..columns).contains(&x);
                    if is_inside { (bases[lane] + y * columns + x) as u32 } else { OUTSIDE }
                });
                let inside = places.iter().enumerate().filter(|(_, place)| **place != OUTSIDE);
                let mut starts = inside.map(|(lane, &place)| place as isize - lane as isize);
                let start = starts.next().unwrap_or(0);
                all.push(Reads {
                    places,
                    mask: places.map(|place| if place == OUTSIDE { 0 } else { !0 }),
                    start: starts.all(|other| other == start).then_some(start),
                });
            }
        }
        all
    }

    #[inline(always)]
    pub fn read(&self, reads: &Reads, channel: usize, line: &mut [f32; WIDTH]) {
        let plane = channel * self.dims[2] * self.dims[3];
        let run = reads.start.and_then(|start| {
            self.pictures.get(plane.checked_add_signed(start)?..)?.first_chunk::<WIDTH>()
        });
        if let Some(run) = run {
            for lane in 0..WIDTH {
                line[lane] = f32::from_bits(run[lane].to_bits() & reads.mask[lane]);
            }
        } else {
            let values = &self.pictures[plane..];
            for (value, place) in line.iter_mut().zip(reads.places) {
                *value = values.get(place as usize).copied().unwrap_or(0.0);
            }
        }
    }
}
