//! A variable of a NetCDF, HDF5 or Zarr store, as a grid for each of its times.

use std::path::Path;

use netcdf_reader::NcVariable;
use nilas_core::{Result, ensure};

use super::netcdf_axes::{Axes, Combine};
use super::netcdf_grid::geometry;
use super::netcdf_time::{is_time, times};
use super::netcdf_variable::{Packing, choose, quantity, text};
use super::store::{Store, own_name};
use super::{Header, MAX_PLANES, Request, check_grid};
use crate::sea_ice::Step;

pub struct NetCdf {
    store: Store,
    variable: NcVariable,
    selection: Vec<Option<u64>>,
    time_axis: Option<usize>,
    combined: Vec<(usize, Combine)>,
    /// The grid's rows, if the columns' axis comes before theirs.
    transposed: Option<usize>,
    packing: Packing,
}

impl NetCdf {
    pub fn open(path: &Path, request: &Request) -> Result<(Header, Self)> {
        let store = Store::open(path)?;
        let variable = choose(&store.variables, request.variable.as_deref())?.clone();
        let (all, name) = (variable.dimensions(), own_name(&variable));
        let axes = Axes::of(&store, &variable, request)?;
        let of_grid = [&all[axes.rows], &all[axes.columns]];
        let grid = of_grid.map(|axis| axis.size as usize);
        let frames = axes.time.map_or(1, |axis| all[axis].size as usize);
        check_grid(grid)?;
        ensure!(
            (1..=MAX_PLANES).contains(&frames),
            "{name} has {frames} days, and the limit is from 1 to {MAX_PLANES}"
        );

        let mut header = Header {
            stack: vec![frames],
            name: Some(name.to_owned()),
            units: text(&variable, "units"),
            standard_name: text(&variable, "standard_name"),
            geometry: geometry(&store, &variable, of_grid),
            ..Header::plain(grid, quantity(&variable))
        };
        let lone_clock = |name: &str| {
            store.variables.iter().find(|other| {
                own_name(other).eq_ignore_ascii_case(name)
                    && other.num_elements().is_ok_and(|count| count == 1)
                    && is_time(&store, other)
            })
        };
        let lone_clock =
            || ["valid_time", "time"].into_iter().find_map(lone_clock).filter(|_| frames == 1);
        let pattern = request.options.date_pattern.as_deref();
        match axes.clock.or_else(lone_clock).map(|clock| times(&store, clock, pattern)) {
            Some(Ok(times)) => {
                (header.dates, header.step) = (Some(times.dates), times.step);
                header.notice = times.notice;
            }
            // One day's file can do with the date in its name, and the user may have said what it counts.
            Some(Err(error)) if frames > 1 && axes.step.is_none() => return Err(error),
            _ => {}
        }
        if axes.step == Some(Step::Month) {
            header.step = Step::Month;
        }
        let transposed = (axes.columns < axes.rows).then_some(grid[0]);
        let Axes { selection, time: time_axis, combined, .. } = axes;
        let packing = Packing::of(&variable);
        Ok((header, Self { store, variable, selection, time_axis, combined, transposed, packing }))
    }

    pub fn read(&self, frame: usize, cells: &mut [f32]) -> Result<()> {
        let mut selection = self.selection.clone();
        if let Some(axis) = self.time_axis {
            selection[axis] = Some(frame as u64);
        }
        self.combine(&self.combined, &mut selection, cells)
    }

    /// A cell is flagged only if it is in every entry of the `axes`.
    fn combine(
        &self,
        axes: &[(usize, Combine)],
        selection: &mut [Option<u64>],
        cells: &mut [f32],
    ) -> Result<()> {
        let Some((&(axis, how), inner)) = axes.split_first() else {
            return self.read_grid(selection, cells);
        };
        let mut tallies = vec![(0.0, 0); cells.len()];
        for entry in 0..self.variable.dimensions()[axis].size {
            selection[axis] = Some(entry);
            self.combine(inner, selection, cells)?;
            for ((sum, count), cell) in tallies.iter_mut().zip(&*cells) {
                if !cell.is_nan() && (how != Combine::First || *count == 0) {
                    (*sum, *count) = (*sum + f64::from(*cell), *count + 1);
                }
            }
        }
        for (cell, (sum, count)) in
            cells.iter_mut().zip(tallies).filter(|(_, (_, count))| *count > 0)
        {
            *cell = (sum / f64::from(if how == Combine::Mean { count } else { 1 })) as f32;
        }
        Ok(())
    }

    fn read_grid(&self, selection: &[Option<u64>], cells: &mut [f32]) -> Result<()> {
        let stored = self.store.read(&self.variable, selection)?;
        ensure!(
            stored.len() == cells.len(),
            "it is damaged: a day of {} has {} cells",
            self.variable.name,
            stored.len()
        );
        let count = cells.len();
        for (place, stored) in stored.into_iter().enumerate() {
            let place =
                self.transposed.map_or(place, |rows| place % rows * (count / rows) + place / rows);
            cells[place] = self.packing.unpack(stored);
        }
        Ok(())
    }
}
