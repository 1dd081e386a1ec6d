//! From stored cells to what the model sees: flags, interpolation, scale and blocks.

use std::sync::Arc;

use ndarray::{Array2, Array3};
use nilas_core::{Error, Result, ensure};

use super::cache::Plane;
use super::formats::POLE_HOLE;
use super::{Date, Series, synthetic};

/// The Sea Ice Index's full cover and its flag for the pole hole. Its files keep them when converted.
const SEA_ICE_INDEX: [f32; 2] = [1000.0, 2510.0];

/// One day's fields, `[channels, rows, columns]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Day {
    /// Scaled by each variable's range. A flagged cell counts as 0.
    pub values: Array3<f32>,
    /// False where a cell, or most of an averaged block, is flagged: land, coast or missing.
    pub valid: Array3<bool>,
}

impl Series {
    /// The fields of the `index`-th of [`dates`](Self::dates).
    pub fn day(&self, index: usize) -> Result<Day> {
        let date = self.date(index)?;
        let dims = [self.channels(), self.size[0], self.size[1]];
        let planes = (0..self.channels())
            .map(|channel| self.plane(date, channel))
            .collect::<Result<Vec<_>>>()?;
        let (values, valid): (Vec<_>, Vec<_>) =
            planes.iter().map(|plane| (&plane.values[..], &plane.valid[..])).unzip();
        Ok(Day {
            values: Array3::from_shape_vec(dims, values.concat()).map_err(Error::failed)?,
            valid: Array3::from_shape_vec(dims, valid.concat()).map_err(Error::failed)?,
        })
    }

    /// One channel of that day on the stored grid and in the stored units, with NaN for a flag.
    pub fn stored(&self, index: usize, channel: usize) -> Result<Array2<f32>> {
        ensure!(
            channel < self.channels(),
            "there is no channel {channel} among {}",
            self.channels()
        );
        let mut cells = vec![0.0; self.stored_grid().iter().product()];
        self.read_stored(self.date(index)?, channel, &mut cells)?;
        Array2::from_shape_vec(self.stored_grid(), cells).map_err(Error::failed)
    }

    pub(super) fn date(&self, index: usize) -> Result<Date> {
        let count = self.dates().len();
        self.dates().get(index).copied().ok_or_else(|| {
            Error::invalid(format!("there is no day {index} in a series of {count}"))
        })
    }

    /// Generated data is made at the size that is asked for.
    fn stored_grid(&self) -> [usize; 2] {
        if self.sources.is_empty() { self.size } else { self.grid }
    }

    /// Reads a day that a file holds, with NaN for a flag and for a value beyond the variable's bounds.
    pub(super) fn read_flagged(&self, date: Date, channel: usize, cells: &mut [f32]) -> Result<()> {
        self.sources[channel].read(date, cells)?;
        let full_cover = self.variables[channel].full_cover;
        // Rounding may put a real value just outside its bounds.
        let [low, high] =
            full_cover.map_or([f32::MIN, f32::MAX], |full| [-0.001 * full, 1.001 * full]);
        for cell in cells.iter_mut().filter(|cell| **cell < low || **cell > high) {
            let is_hole = full_cover.is_some_and(|full| [full, *cell] == SEA_ICE_INDEX);
            *cell = if is_hole { POLE_HOLE } else { f32::NAN };
        }
        Ok(())
    }

    /// A few days from all over a channel's record, as [`read_flagged`](Self::read_flagged) gives
    /// them. Blank days are passed over, and so are damaged ones, which are reported when they are used.
    pub(super) fn sampled_days(&self, channel: usize) -> impl Iterator<Item = Vec<f32>> {
        let read = move |date| {
            let mut cells = vec![0.0; self.grid[0] * self.grid[1]];
            self.read_flagged(date, channel, &mut cells).ok().map(|()| cells)
        };
        let days = self.sources[channel].sampled_dates().into_iter().filter_map(read);
        days.filter(|cells| cells.iter().any(|cell| !cell.is_nan()))
    }

    /// Reads a day that a file holds, with NaN for exactly the cells that are land or missing.
    pub(super) fn read_file_day(
        &self,
        date: Date,
        channel: usize,
        cells: &mut [f32],
    ) -> Result<()> {
        self.read_flagged(date, channel, cells)?;
        if self.concentration() == Some(channel) {
            self.water.restore(cells);
        }
        if let Some(land) = &self.land {
            for (cell, _) in cells.iter_mut().zip(land.iter()).filter(|(_, is_land)| **is_land) {
                *cell = f32::NAN;
            }
        }
        Ok(())
    }

    /// Reads any of the series's days, which may be generated or interpolated.
    pub(super) fn read_stored(&self, date: Date, channel: usize, cells: &mut [f32]) -> Result<()> {
        if self.sources.is_empty() {
            cells
                .iter_mut()
                .zip(synthetic::generate(date, self.size))
                .for_each(|(cell, made)| *cell = made);
            return Ok(());
        }
        let [before, after] = self.observed_around(date, channel).unwrap_or([date; 2]);
        self.read_file_day(before, channel, cells)?;
        if before != after {
            let mut later = vec![0.0; cells.len()];
            let share =
                self.step.between(before, date) as f32 / self.step.between(before, after) as f32;
            self.read_file_day(after, channel, &mut later)?;
            cells.iter_mut().zip(later).for_each(|(cell, later)| *cell += share * (later - *cell));
        }
        Ok(())
    }

    /// Scales a channel's stored values, and makes flags 0.
    fn scale(&self, channel: usize, cells: &mut [f32]) {
        let [low, high] = self.variables[channel].range.unwrap_or([0.0, 1.0]);
        cells.iter_mut().for_each(|cell| {
            *cell = if cell.is_nan() { 0.0 } else { (*cell - low) / (high - low) }
        });
    }

    pub(super) fn plane(&self, date: Date, channel: usize) -> Result<Arc<Plane>> {
        self.cache.get((date, channel), || {
            let grid = self.stored_grid();
            let mut values = vec![0.0; grid[0] * grid[1]];
            self.read_stored(date, channel, &mut values)?;
            let valid = values.iter().map(|cell| !cell.is_nan()).collect();
            self.scale(channel, &mut values);
            let whole = Plane { values, valid };
            Ok(if grid == self.size { whole } else { self.average_blocks(&whole) })
        })
    }

    /// A plane's values alone. For plain floats at full size, the system's own cache is as quick as ours.
    pub(super) fn read_values(&self, date: Date, channel: usize, values: &mut [f32]) -> Result<()> {
        if self.size == self.grid
            && self.sources.get(channel).is_some_and(|source| source.index.is_plain_f32)
        {
            return self.read_stored(date, channel, values).map(|()| self.scale(channel, values));
        }
        self.plane(date, channel).map(|plane| values.copy_from_slice(&plane.values))
    }

    /// The mean of each block's valid cells, if those are at least half of it.
    fn average_blocks(&self, whole: &Plane) -> Plane {
        let width = self.grid[1];
        let mut tallies = vec![(0.0, 0, 0); self.size[0] * self.size[1]];
        for (row, (values, valid)) in
            whole.values.chunks(width).zip(whole.valid.chunks(width)).enumerate()
        {
            let parts = values.chunks(self.block[1]).zip(valid.chunks(self.block[1]));
            for ((sum, good, all), (values, valid)) in
                tallies[row / self.block[0] * self.size[1]..].iter_mut().zip(parts)
            {
                *sum += values.iter().sum::<f32>();
                *good += valid.iter().filter(|valid| **valid).count();
                *all += values.len();
            }
        }
        let mean = |(sum, good, all): (f32, usize, usize)| match 2 * good >= all {
            is_valid if self.is_first_release => (sum / all as f32, is_valid),
            true => (sum / good as f32, true),
            false => (0.0, false),
        };
        let (values, valid) = tallies.into_iter().map(mean).unzip();
        Plane { values, valid }
    }
}
