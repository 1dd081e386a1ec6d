//! One channel: its files, and how their cells come onto the series's grid.

use std::sync::Arc;

use nilas_core::{Result, ensure};

use super::Date;
use super::geometry::{Turn, turn_cells};
use super::index::Index;
use super::regrid::Regrid;

/// How many days are read to learn what is usual in a channel.
pub(super) const SAMPLED_DAYS: usize = 15;

/// At most `count` of `all`, evenly spaced.
pub(super) fn spread<T: Copy>(all: &[T], count: usize) -> impl Iterator<Item = T> {
    let count = count.min(all.len());
    (0..count).map(move |index| all[(2 * index + 1) * all.len() / (2 * count)])
}

pub(super) struct Source {
    pub index: Arc<Index>,
    pub layer: usize,
    /// For files without coordinates, which are stored as those that they are joined with.
    pub turn: Turn,
    pub regrid: Option<Regridding>,
}

pub(super) struct Regridding {
    pub weights: Regrid,
    /// Which part of a vector the channel is, and the files of the other.
    pub vector: Option<(usize, Index)>,
}

impl Source {
    /// A few of its dates, from all over the record.
    pub fn sampled_dates(&self) -> Vec<Date> {
        spread(&Vec::from_iter(self.index.dates()), SAMPLED_DAYS).collect()
    }

    /// Reads another variable of the file that holds this date.
    pub fn read_other_variable(&self, name: &str, date: Date, cells: &mut [f32]) -> Result<()> {
        ensure!(self.regrid.is_none(), "a regridded file's other variables aren't read");
        self.index.read_other_variable(name, date, cells)?;
        turn_cells(cells, self.index.header.grid[1], self.turn);
        Ok(())
    }

    /// Reads a date that it has.
    pub fn read(&self, date: Date, cells: &mut [f32]) -> Result<()> {
        let [rows, columns] = self.index.header.grid;
        let Some(Regridding { weights, vector }) = &self.regrid else {
            self.index.read(date, self.layer, cells)?;
            turn_cells(cells, columns, self.turn);
            return Ok(());
        };
        let mut own = vec![0.0; rows * columns];
        self.index.read(date, self.layer, &mut own)?;
        if let Some((part, partner)) = vector {
            let mut other = vec![0.0; own.len()];
            partner.read(date, self.layer, &mut other)?;
            weights.turn_vector(*part, &mut own, &other);
        }
        weights.apply(&own, cells);
        Ok(())
    }
}
