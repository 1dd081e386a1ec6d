//! Daily sea-ice fields, read lazily.

mod clips;
mod date;
mod folder;
mod nasa_team;
mod synthetic;

use std::ops::{Range, RangeBounds};
use std::path::Path;
use std::sync::Arc;

pub use clips::Clips;
pub use date::Date;
use folder::Folder;
use ndarray::{Array2, Array3, Axis};
use nilas_core::{Result, ensure};

const MAX_SIDE: usize = 8192;

fn check_grid(grid @ [rows, columns]: [usize; 2]) -> Result<()> {
    ensure!(
        grid.iter().all(|side| (1..=MAX_SIDE).contains(side)),
        "a grid's sides must be from 1 to {MAX_SIDE} cells, not {rows} × {columns}"
    );
    Ok(())
}

/// Daily fields on one grid, in the order of their dates. A day is read when it is asked for.
///
/// ```
/// use nilas_models::{Date, Series};
///
/// let series = Series::synthetic().coarsen(8)?;
/// let training = series.between(.."2016-01-01".parse::<Date>()?);
/// assert_eq!((training.dates().len(), training.size()), (365, [56, 38]));
/// assert_eq!(training.day(0)?.values.shape(), [1, 56, 38]);
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Series {
    /// `None` for generated data.
    folder: Option<Arc<Folder>>,
    dates: Arc<[Date]>,
    size: [usize; 2],
    /// The stored rows and columns that are averaged into one cell.
    block: [usize; 2],
}

/// One day's fields, `[channels, rows, columns]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Day {
    /// Concentration is a fraction. A flagged cell counts as 0.
    pub values: Array3<f32>,
    /// False where a cell, or most of an averaged block, is flagged: land, coast or missing.
    pub valid: Array3<bool>,
}

impl Series {
    /// Indexes a folder tree of NASA Team binaries by the dates in their names.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let folder = Folder::open(path.as_ref())?;
        let (dates, size) = (folder.files.keys().copied().collect(), folder.grid);
        Ok(Self { folder: Some(Arc::new(folder)), dates, size, block: [1, 1] })
    }

    /// Generated concentration for 2015 and 2016 on 448 × 304 cells. It is the same every time.
    pub fn synthetic() -> Self {
        let dates = synthetic::dates().collect();
        Self { folder: None, dates, size: synthetic::GRID, block: [1, 1] }
    }

    /// The days that there are data for.
    pub fn dates(&self) -> &[Date] {
        &self.dates
    }

    /// The number of variables.
    pub fn channels(&self) -> usize {
        1
    }

    /// Rows and columns.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// Averages blocks down to `size`, which must be a whole fraction of the present one.
    /// Generated data takes any size.
    pub fn resize(&self, size: [usize; 2]) -> Result<Self> {
        check_grid(size)?;
        ensure!(
            self.folder.is_none() || [0, 1].iter().all(|&a| self.size[a].is_multiple_of(size[a])),
            "the size {} × {} is no whole fraction of the data's {} rows × {} columns",
            size[0],
            size[1],
            self.size[0],
            self.size[1]
        );
        let block = [0, 1].map(|axis| self.block[axis] * (self.size[axis] / size[axis]));
        Ok(Self { size, block, ..self.clone() })
    }

    /// Averages blocks of `factor` × `factor` cells. Those at the far edges may be smaller.
    pub fn coarsen(&self, factor: usize) -> Result<Self> {
        let most = self.size[0].max(self.size[1]);
        ensure!((1..=most).contains(&factor), "coarsen must be from 1 to {most}, not {factor}");
        let size = self.size.map(|side| side.div_ceil(factor));
        Ok(Self { size, block: self.block.map(|side| side * factor), ..self.clone() })
    }

    /// The days in a range of dates.
    pub fn between(&self, range: impl RangeBounds<Date>) -> Self {
        let dates = self.dates.iter().copied().filter(|date| range.contains(date)).collect();
        Self { dates, ..self.clone() }
    }

    /// The fields of the `index`-th of [`dates`](Self::dates).
    pub fn day(&self, index: usize) -> Result<Day> {
        let count = self.dates.len();
        ensure!(index < count, "there is no day {index} in a series of {count}");
        let (values, valid) = match &self.folder {
            Some(folder) => average_blocks(&folder.read(self.dates[index])?, self.block),
            None => average_blocks(&synthetic::generate(self.dates[index], self.size), [1, 1]),
        };
        Ok(Day { values: values.insert_axis(Axis(0)), valid: valid.insert_axis(Axis(0)) })
    }

    /// The stretches of days that have no gap, as ranges of indices.
    fn unbroken_runs(&self) -> impl Iterator<Item = Range<usize>> {
        let runs = self.dates.chunk_by(|earlier, later| later.days_since(*earlier) == 1);
        runs.scan(0, |end, run| {
            *end += run.len();
            Some(*end - run.len()..*end)
        })
    }
}

/// Each block's mean, with NaN as 0, and whether at least half of it is valid.
fn average_blocks(cells: &Array2<f32>, block: [usize; 2]) -> (Array2<f32>, Array2<bool>) {
    let or_zero = |cell: f32| if cell.is_nan() { 0.0 } else { cell };
    if block == [1, 1] {
        return (cells.mapv(or_zero), cells.mapv(|cell| !cell.is_nan()));
    }
    let size = [0, 1].map(|axis| cells.shape()[axis].div_ceil(block[axis]));
    let mut tallies = Array2::from_elem(size, (0.0, 0u32, 0u32));
    for (row, cells) in cells.outer_iter().enumerate() {
        let cells = cells.to_vec();
        for ((sum, valid, all), part) in
            tallies.row_mut(row / block[0]).into_iter().zip(cells.chunks(block[1]))
        {
            *sum += part.iter().copied().map(or_zero).sum::<f32>();
            *valid += part.iter().filter(|cell| !cell.is_nan()).count() as u32;
            *all += part.len() as u32;
        }
    }
    (
        tallies.mapv(|(sum, _, all)| sum / all as f32),
        tallies.mapv(|(_, valid, all)| 2 * valid >= all),
    )
}
