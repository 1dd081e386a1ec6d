//! The matrix of a convolution's patches, which is read from the pictures a line at a time.
//!
//! It has a row for each channel and tap, and a column for each pixel of all samples.

use std::ops::Range;

use crate::cpu::gemm::{Line, WIDTH};
use crate::cpu::parallel::vectorized;

/// Frames, rows and columns.
pub(super) const AXES: [usize; 3] = [0, 1, 2];

/// The frame, row and column of the pixel that has this `index` in a box of this size.
pub(super) fn position(index: usize, [_, rows, columns]: [usize; 3]) -> [usize; 3] {
    [index / (rows * columns), index / columns % rows, index % columns]
}

/// A pixel reads the pictures at `step` times its position, plus each tap.
pub(super) struct Patches<'a> {
    pub pictures: &'a [f32],
    /// Samples, channels, frames, rows and columns.
    pub dims: [usize; 5],
    /// The frames, rows and columns of pixels that read.
    pub grid: [usize; 3],
    pub step: [usize; 3],
    pub taps: Vec<[isize; 3]>,
}

/// Where some lines of [`WIDTH`] neighbouring pixels read the first channel.
pub(super) struct Reads {
    pub lines: usize,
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
    /// The number of pixels in one sample.
    pub fn area(&self) -> usize {
        self.grid.iter().product()
    }

    pub fn pixels(&self) -> usize {
        self.dims[0] * self.area()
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
        let [_, channels, frames, rows, columns] = self.dims.map(|len| len as i32);
        let count = pixels.len().div_ceil(WIDTH) * self.taps.len();
        let (mut runs, mut firsts) = (Vec::with_capacity(count), Vec::with_capacity(count + 1));
        let flatten = |sample: i32, [frame, row, column]: [i32; 3]| {
            let frame = (sample * channels * frames).wrapping_add(frame);
            frame.wrapping_mul(rows).wrapping_add(row).wrapping_mul(columns).wrapping_add(column)
        };
        let mut sample = pixels.start / self.area();
        let [mut frame, mut row, mut column] = position(pixels.start % self.area(), self.grid);
        let offsets: [_; WIDTH] = std::array::from_fn(|lane| (lane * self.step[2]) as i32);
        let mut evens = Vec::new();
        for first in pixels.clone().step_by(WIDTH) {
            let [mut bases, mut zs, mut xs] = [[0; WIDTH]; 3];
            let mut ys = [i32::MIN / 2; WIDTH];
            for lane in 0..WIDTH.min(pixels.end - first) {
                zs[lane] = (frame * self.step[0]) as i32;
                ys[lane] = (row * self.step[1]) as i32;
                xs[lane] = (column * self.step[2]) as i32;
                bases[lane] = flatten(sample as i32, [zs[lane], ys[lane], xs[lane]]);
                column += 1;
                if column == self.grid[2] {
                    (row, column) = (row + 1, 0);
                    if row == self.grid[1] {
                        (frame, row) = (frame + 1, 0);
                        if frame == self.grid[0] {
                            (sample, frame) = (sample + 1, 0);
                        }
                    }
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
                let [later, down, across] = tap.map(|reach| reach as i32);
                let mut inside = [0; WIDTH];
                for lane in 0..WIDTH {
                    // A negative place is a large one without its sign.
                    let is_inside = (((zs[lane] + later) as u32) < frames as u32)
                        & (((ys[lane] + down) as u32) < rows as u32)
                        & (((xs[lane] + across) as u32) < columns as u32);
                    inside[lane] = if is_inside { !0 } else { 0 };
                }
                let offset = flatten(0, [later, down, across]);
                firsts.push(runs.len() as u32);
                for &Run { start, mut mask } in &evens {
                    mask.iter_mut().zip(inside).for_each(|(own, inside)| *own &= inside);
                    runs.push(Run { start: start.wrapping_add(offset), mask });
                }
            }
        }
        firsts.push(runs.len() as u32);
        Reads { lines: pixels.len().div_ceil(WIDTH), runs, firsts }
    }

    /// Writes these `rows` of the matrix for one `line` of the pixels, `pitch` apart.
    #[inline(always)]
    pub fn read(
        &self,
        (reads, line): (&Reads, usize),
        rows: Range<usize>,
        (target, pitch): (&mut [Line], usize),
    ) {
        let (taps, area) = (self.taps.len(), self.dims[2..].iter().product::<usize>());
        let (mut channel, mut tap) = (rows.start / taps, rows.start % taps);
        for first in 0..taps.min(rows.len()) {
            let own = &reads.firsts[line * taps + tap..];
            let runs = &reads.runs[own[0] as usize..own[1] as usize];
            let count = (rows.len() - first).div_ceil(taps);
            let lines = &mut target[first * pitch..][..(count - 1) * taps * pitch + 1];
            let (planes, gap) = ((channel * area, area), taps * pitch);
            for (number, run) in runs.iter().enumerate() {
                match (self.step[2], number == 0) {
                    (1, true) => self.copy::<1, true>(run, planes, (lines, gap)),
                    (1, false) => self.copy::<1, false>(run, planes, (lines, gap)),
                    (2, true) => self.copy::<2, true>(run, planes, (lines, gap)),
                    (2, false) => self.copy::<2, false>(run, planes, (lines, gap)),
                    (_, true) => self.copy::<0, true>(run, planes, (lines, gap)),
                    (_, false) => self.copy::<0, false>(run, planes, (lines, gap)),
                }
            }
            (channel, tap) = if tap + 1 < taps { (channel, tap + 1) } else { (channel + 1, 0) };
        }
    }

    /// Copies a run from one plane after another into `lines` that are `gap` apart. A `STEP` of 0 stands
    /// for any other. The loop is short so that the processor waits for many planes at once.
    #[inline(always)]
    fn copy<const STEP: usize, const IS_FIRST: bool>(
        &self,
        run: &Run,
        (first_plane, area): (usize, usize),
        (lines, gap): (&mut [Line], usize),
    ) {
        let (pictures, mask) = (self.pictures, run.mask);
        let (mut start, mut place) = (first_plane.wrapping_add_signed(run.start as isize), 0);
        while let Some(line) = lines.get_mut(place) {
            let mut bits: [u32; WIDTH] = if IS_FIRST { [0; WIDTH] } else { bytemuck::cast(*line) };
            match pictures.get(start..start.wrapping_add(STEP * WIDTH)) {
                Some(values) if STEP > 0 => {
                    for lane in 0..WIDTH {
                        bits[lane] |= values[STEP * lane].to_bits() & mask[lane];
                    }
                    *line = bytemuck::cast(bits);
                }
                _ => {
                    *line = bytemuck::cast(bits);
                    self.gather(run, start, line);
                }
            }
            (start, place) = (start.wrapping_add(area), place + gap);
        }
    }

    /// Reads only the run's own pixels, for where the others would be outside the pictures.
    #[cold]
    #[inline(never)]
    fn gather(&self, run: &Run, start: usize, line: &mut Line) {
        for lane in (0..WIDTH).filter(|&lane| run.mask[lane] != 0) {
            line.0[lane] = self.pictures[start.wrapping_add(lane * self.step[2])];
        }
    }
}
