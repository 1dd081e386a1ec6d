use std::hint::select_unpredictable;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::operand::{Dense, Outcome, result};
use super::parallel::{TASK, on_pool, vectorized, zeros};
use super::window::Window;

/// As Burn's `max_pool2d`: the first of equal values wins, and a NaN over any number. Each window
/// must have a pixel that isn't padding.
pub fn max_pool2d(input: &Tensor<4>, kernel: [usize; 2], window: Window<2>) -> Outcome {
    let [batch, channels, rows, columns] = input.dims();
    let grid @ [down, across] = window.outputs([rows, columns], kernel)?;
    let pads_less =
        (0..2).all(|axis| window.padding[axis].0.max(window.padding[axis].1) < kernel[axis]);
    let x = Dense::of(input)
        .filter(|_| pads_less && window.dilation == [1; 2] && rows * columns < 1 << 30)?;
    let (area, pooled) = (rows * columns, down * across);
    let phases = Phases::new([rows, columns], grid, kernel, window);
    let mut places = vec![0; batch * channels * pooled];
    let y = on_pool(x.len(), || {
        let mut y = zeros(places.len());
        let planes = (y.par_chunks_mut(pooled), places.par_chunks_mut(pooled), x.par_chunks(area));
        planes.into_par_iter().with_min_len(TASK.div_ceil(area)).for_each(|(y, places, x)| {
            vectorized!(phases.pool(x, y, places));
        });
        y
    });
    result((y, [batch, channels, down, across]), [Some(input.clone().into())], move |dy, _| {
        let mut dx = zeros(batch * channels * area);
        let planes = (dx.par_chunks_mut(area), places.par_chunks(pooled), dy.par_chunks(pooled));
        planes.into_par_iter().with_min_len(TASK.div_ceil(area)).for_each(|(dx, places, dy)| {
            places.iter().zip(dy).for_each(|(&place, dy)| dx[place as usize] += dy);
        });
        vec![Some(dx)]
    })
}

/// The place of padding.
const NOWHERE: u32 = u32::MAX;
/// The windows whose winners stay in registers while the taps go by.
const LANES: usize = 16;

/// A padded plane, cut into one small plane for each remainder of a row and a column by the stride. Under
/// one tap, all windows then read neighbouring values.
struct Phases {
    /// For each of their values, its place in the plane. The last lanes may read on into more padding.
    places: Vec<u32>,
    /// Where the first window reads under each tap.
    starts: Vec<usize>,
    /// From one row to the next.
    pitch: usize,
    /// The rows and columns of windows.
    grid: [usize; 2],
}

impl Phases {
    fn new(plane: [usize; 2], grid: [usize; 2], kernel: [usize; 2], window: Window<2>) -> Self {
        let Window { stride, padding, .. } = window;
        let counts = [0, 1].map(|axis| stride[axis].min(kernel[axis]));
        let [rows, pitch] = [0, 1].map(|axis| grid[axis] + (kernel[axis] - 1) / stride[axis]);
        let along = |axis: usize, phase: usize, step: usize| {
            (step * stride[axis] + phase)
                .checked_sub(padding[axis].0)
                .filter(|&at| at < plane[axis])
        };
        let place = |index: usize| {
            let phase = index / (rows * pitch);
            let row = along(0, phase / counts[1], index / pitch % rows)?;
            Some((row * plane[1] + along(1, phase % counts[1], index % pitch)?) as u32)
        };
        let start = |tap: usize| {
            let (down, right) = (tap / kernel[1], tap % kernel[1]);
            let phase = down % stride[0] * counts[1] + right % stride[1];
            (phase * rows + down / stride[0]) * pitch + right / stride[1]
        };
        let len = counts[0] * counts[1] * rows * pitch;
        let places = (0..len).map(|index| place(index).unwrap_or(NOWHERE));
        let places = places.chain([NOWHERE; LANES]).collect();
        Self { places, starts: (0..kernel[0] * kernel[1]).map(start).collect(), pitch, grid }
    }

    #[inline(always)]
    fn pool(&self, x: &[f32], y: &mut [f32], winners: &mut [u32]) {
        let read = |&place: &u32| x.get(place as usize).copied().unwrap_or(f32::NEG_INFINITY);
        let values: Vec<_> = self.places.iter().map(read).collect();
        let [down, across] = self.grid;
        let len = (down - 1) * self.pitch + across;
        let mut all_tops = Vec::with_capacity(len + LANES);
        let mut all_places = Vec::with_capacity(len + LANES);
        for first in (0..len).step_by(LANES) {
            let (mut tops, mut places) = ([0.0; LANES], [NOWHERE; LANES]);
            for start in &self.starts {
                let values = &values[start + first..][..LANES];
                let own = &self.places[start + first..][..LANES];
                for lane in 0..LANES {
                    let value = values[lane];
                    let wins = (places[lane] == NOWHERE) | (value > tops[lane]) | value.is_nan();
                    tops[lane] = select_unpredictable(wins, value, tops[lane]);
                    places[lane] = select_unpredictable(wins, own[lane], places[lane]);
                }
            }
            all_tops.extend(tops);
            all_places.extend(places);
        }
        for (row, (y, winners)) in y.chunks_mut(across).zip(winners.chunks_mut(across)).enumerate()
        {
            y.copy_from_slice(&all_tops[row * self.pitch..][..across]);
            winners.copy_from_slice(&all_places[row * self.pitch..][..across]);
        }
    }
}
