//! The matrix of a convolution's patches, which is read from the pictures a line at a time.
//!
//! It has a row for each channel and tap, and a column for each pixel of all samples.

use std::ops::Range;

use crate::cpu::gemm::{Line, WIDTH};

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
    /// One bit for each of the line's pixels, which is set for those of this run.
    lanes: u32,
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
        let [_, channels, frames, rows, columns] = self.dims.map(|len| len as isize);
        let flatten = |[frame, row, column]: [isize; 3]| (frame * rows + row) * columns + column;
        let step = self.step[2] as isize;
        let count = pixels.len().div_ceil(WIDTH) * self.taps.len();
        let (mut runs, mut firsts) = (Vec::with_capacity(count), Vec::with_capacity(count + 1));
        let mut sample = pixels.start / self.area();
        let mut pixel = position(pixels.start % self.area(), self.grid);
        let mut segments = Vec::new();
        for first in pixels.clone().step_by(WIDTH) {
            // Each segment of the line lies in one row. It has its lanes, and where its first pixel reads.
            segments.clear();
            let (mut lane, len) = (0, WIDTH.min(pixels.end - first));
            while lane < len {
                let end = len.min(lane + self.grid[2] - pixel[2]);
                let origin = AXES.map(|axis| (pixel[axis] * self.step[axis]) as isize);
                let base = flatten([sample as isize * channels * frames, 0, 0]) + flatten(origin);
                segments.push((lane..end, origin, base - lane as isize * step));
                pixel[2] += end - lane;
                lane = end;
                for axis in [2, 1, 0] {
                    if pixel[axis] == self.grid[axis] {
                        pixel[axis] = 0;
                        *(if axis > 0 { &mut pixel[axis - 1] } else { &mut sample }) += 1;
                    }
                }
            }
            for &tap in &self.taps {
                let first_run = runs.len();
                firsts.push(first_run as u32);
                for (lanes, origin, base) in &segments {
                    let [frame, row, column] = AXES.map(|axis| origin[axis] + tap[axis]);
                    let mut inside = 0;
                    if (0..frames).contains(&frame) && (0..rows).contains(&row) {
                        // The bits of the lanes that read before the column `bound`.
                        let before = |bound: isize| {
                            let room = (bound - column).max(0) as usize;
                            let count = if step == 1 { room } else { room.div_ceil(self.step[2]) };
                            (1u32 << lanes.end.min(lanes.start + count)) - 1
                        };
                        inside = before(columns) & !before(0);
                    }
                    let start = (base + flatten(tap)) as i32;
                    match runs[first_run..].last_mut() {
                        Some(Run { start: own, lanes }) if *own == start => *lanes |= inside,
                        Some(_) if inside == 0 => {}
                        _ => runs.push(Run { start, lanes: inside }),
                    }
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
        let pictures = self.pictures;
        let mut mask = [0; WIDTH];
        for (lane, mask) in mask.iter_mut().enumerate() {
            *mask = if run.lanes & (1 << lane) == 0 { 0 } else { u32::MAX };
        }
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
        for lane in (0..WIDTH).filter(|&lane| run.lanes & (1 << lane) != 0) {
            line.0[lane] = self.pictures[start.wrapping_add(lane * self.step[2])];
        }
    }
}
