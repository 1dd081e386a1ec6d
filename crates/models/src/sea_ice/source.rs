//! One channel: its files, and how their cells come onto the series's grid.

use std::sync::Arc;

use nilas_core::Result;

use super::Date;
use super::geometry::{Turn, turn_cells};
use super::index::Index;
use super::regrid::Regrid;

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
