//! The matrix of a convolution's patches, which is read from the pictures a line at a time.
//!
//! It has a row for each channel and tap, and a column for each pixel of all samples.

use std::ops::Range;

use crate::cpu::gemm::{Line, WIDTH};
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

/// Where some lines of [`WIDTH`] neighbouring pixels read the first channel.
pub(super) struct Reads {
    runs: Vec<Run>,
    /// For each line and tap, its first run. The last is their number.
    firsts: Vec<u32>,
}

/// Those of a line's pixels whose places lie evenly. A pixel that reads padding is in none.
struct Run {
    /// Where the line's first pixel would read.
    start: i32,
    /// All bits set, or none for a pixel of another run.
    mask: [u32; WIDTH],
}

impl Patches<'_> {
    pub fn pixels(&self) -> usize {
        self.dims[0] * self.grid[0] * self.grid[1]
    }

    pub fn depth(&self) -> usize {
        self.dims[1] * self.taps.len()
    }

    pub fn reads(&self, pixels: Range<usize>) -> Reads {
        vectorized(
            #[inline(always)]
            || self.find_reads(pixels),
        )
    }

    #[inline(always)]
    fn find_reads(&self, pixels: Range<usize>) -> Reads {
        let [_, channels, rows, columns] = self.dims.map(|len| len as i32);
        let count = pixels.len().div_ceil(WIDTH) * self.taps.len();
        let (mut runs, mut firsts) = (Vec::with_capacity(count), Vec::with_capacity(count + 1));
        let line = pixels.start / self.grid[1];
        let [mut sample, mut row, mut column] =
            [line / self.grid[0], line % self.grid[0], pixels.start % self.grid[1]];
        let offsets: [_; WIDTH] = std::array::from_fn(|lane| (lane * self.step[1]) as i32);
        let mut evens = Vec::new();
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
            // Under any tap, neighbours lie evenly if their windows' starts do.
            evens.clear();
            for lane in 0..WIDTH.min(pixels.end - first) {
                let start = bases[lane].wrapping_sub(offsets[lane]);
                if evens.last().is_none_or(|run: &Run| run.start != start) {
                    evens.push(Run { start, mask: [0; WIDTH] });
                }
                evens.last_mut().into_iter().for_each(|run| run.mask[lane] = !0);
            }
            for tap in &self.taps {
                let [down, across] = tap.map(|reach| reach as i32);
                let mut inside = [0; WIDTH];
                for lane in 0..WIDTH {
                    // A negative place is a large one without its sign.
                    let is_inside = (((ys[lane] + down) as u32) < rows as u32)
                        & (((xs[lane] + across) as u32) < columns as u32);
                    inside[lane] = if is_inside { !0 } else { 0 };
                }
                firsts.push(runs.len() as u32);
                for &Run { start, mut mask } in &evens {
                    mask.iter_mut().zip(inside).for_each(|(own, inside)| *own &= inside);
                    let start = start.wrapping_add(down.wrapping_mul(columns)).wrapping_add(across);
                    runs.push(Run { start, mask });
                }
            }
        }
        firsts.push(runs.len() as u32);
        Reads { runs, firsts }
    }

    /// Writes these `rows` of the matrix for one `line` of the pixels, `pitch` apart.
    #[inline(always)]
    pub fn read(
        &self,
        (reads, line): (&Reads, usize),
        rows: Range<usize>,
        (target, pitch): (&mut [Line], usize),
    ) {
        let (taps, area) = (self.taps.len(), self.dims[2] * self.dims[3]);
        let (mut channel, mut tap) = (rows.start / taps, rows.start % taps);
        for first in 0..taps.min(rows.len()) {
            let own = &reads.firsts[line * taps + tap..];
            let runs = &reads.runs[own[0] as usize..own[1] as usize];
            let (mut row, mut plane) = (first, channel * area);
            while row < rows.len() {
                let line = &mut target[row * pitch];
                let is_done = match self.step[1] {
                    1 => self.copy_runs::<1>(runs, plane, line),
                    2 => self.copy_runs::<2>(runs, plane, line),
                    _ => None,
                };
                is_done.unwrap_or_else(|| self.gather(runs, plane, line));
                (row, plane) = (row + taps, plane + area);
            }
            (channel, tap) = if tap + 1 < taps { (channel, tap + 1) } else { (channel + 1, 0) };
        }
    }

    /// `None` if a run's other pixels would read outside the pictures.
    #[inline(always)]
    fn copy_runs<const STEP: usize>(
        &self,
        runs: &[Run],
        plane: usize,
        line: &mut Line,
    ) -> Option<()> {
        let mut bits = [0; WIDTH];
        for Run { start, mask } in runs {
            let start = plane.wrapping_add_signed(*start as isize);
            let values = self.pictures.get(start..)?.get(..STEP * WIDTH)?;
            for lane in 0..WIDTH {
                bits[lane] |= values[STEP * lane].to_bits() & mask[lane];
            }
        }
        *line = bytemuck::cast(bits);
        Some(())
    }

    #[inline(never)]
    fn gather(&self, runs: &[Run], plane: usize, line: &mut Line) {
        *line = Line::default();
        for Run { start, mask } in runs {
            let start = plane.wrapping_add_signed(*start as isize);
            for lane in (0..WIDTH).filter(|&lane| mask[lane] != 0) {
                line.0[lane] = self.pictures[start.wrapping_add(lane * self.step[1])];
            }
        }
    }
}
