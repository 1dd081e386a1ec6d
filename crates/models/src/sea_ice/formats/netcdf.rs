//! NetCDF-3 and NetCDF-4: a variable's axes and cells.

use std::path::Path;
use std::sync::Arc;

use netcdf_reader::{
    FileStorage, NcDimension, NcFile, NcOpenOptions, NcSliceInfo, NcSliceInfoElem, NcVariable,
};
use nilas_core::{Error, Result, ensure};

use super::netcdf_time::{dates, is_time};
use super::netcdf_variable::{Packing, choose, quantity};
use super::{Header, MAX_PLANES, MAX_SIDE, check_grid};

pub struct NetCdf {
    file: NcFile,
    name: String,
    /// All of the grid, and the first entry of each other axis.
    selection: Vec<NcSliceInfoElem>,
    time_axis: Option<usize>,
    /// Whether the columns' axis comes before the rows'.
    is_transposed: bool,
    packing: Packing,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    let fault = match cause.to_string().contains("unsupported filter:") {
        true => "its compression is unknown; write it again with deflate (zlib)",
        false => "it is damaged or no NetCDF file",
    };
    Error::invalid(format!("{fault} ({cause})"))
}

fn is_along(variable: &NcVariable, axis: &NcDimension) -> bool {
    matches!(variable.dimensions(), [only] if only.name == axis.name && only.size == axis.size)
}

impl NetCdf {
    pub fn open(path: &Path, wanted: Option<&str>) -> Result<(Header, Self)> {
        // Read and not mapped, so that a long file takes no memory and a cut one gives an error.
        let storage = Arc::new(FileStorage::open(path).map_err(damaged)?);
        let options =
            NcOpenOptions { max_read_bytes: 8 * MAX_SIDE * MAX_SIDE, ..NcOpenOptions::default() };
        let file = NcFile::from_storage_with_options(storage, options).map_err(damaged)?;
        let all = file.variables().map_err(damaged)?;
        let variable = choose(all, wanted)?;
        let axes = variable.dimensions();
        let name = variable.name.clone();

        let times = || all.iter().filter(|other| is_time(&file, other));
        let on_axis = |(index, axis)| {
            times()
                .filter(|time| is_along(time, axis))
                .max_by_key(|time| time.name == axis.name)
                .map(|time| (index, time))
        };
        let clock = axes.iter().enumerate().find_map(on_axis).filter(|_| axes.len() > 2);
        let mut long: Vec<_> =
            (0..axes.len()).filter(|&axis| Some(axis) != clock.map(|(axis, _)| axis)).collect();
        while long.len() > 2
            && let Some(flat) = long.iter().position(|&axis| axes[axis].size == 1)
        {
            long.remove(flat);
        }
        let time_axis =
            clock.map(|(axis, _)| axis).or_else(|| (long.len() == 3).then(|| long.remove(0)));
        let &[first, second] = &long[..] else {
            return Err(Error::invalid(format!(
                "{name} has the shape {:?}, not days of one grid",
                variable.shape()
            )));
        };
        let is_x = |axis: usize| {
            ["x", "lon"].iter().any(|start| axes[axis].name.to_lowercase().starts_with(start))
        };
        let is_transposed = is_x(first) && !is_x(second);
        let [rows, columns] = if is_transposed { [second, first] } else { [first, second] };
        let grid = [rows, columns].map(|axis| axes[axis].size as usize);
        let frames = time_axis.map_or(1, |axis| axes[axis].size as usize);
        check_grid(grid)?;
        ensure!(
            (1..=MAX_PLANES).contains(&frames),
            "{name} has {frames} days, and the limit is from 1 to {MAX_PLANES}"
        );

        let lone_time = || {
            times().find(|time| {
                frames == 1
                    && time.num_elements().is_ok_and(|count| count == 1)
                    && time.name.eq_ignore_ascii_case("time")
            })
        };
        let dates = clock
            .map(|(_, time)| time)
            .or_else(lone_time)
            .map(|time| dates(&file, time))
            .transpose();
        let row_places = all
            .iter()
            .find(|other| is_along(other, &axes[rows]))
            .and_then(|places| file.read_variable_as_f64(&places.name).ok());
        let header = Header {
            grid,
            stack: vec![frames],
            // One day's file can do with the date in its name.
            dates: dates.or_else(|error| if frames == 1 { Ok(None) } else { Err(error) })?,
            name: Some(name.clone()),
            quantity: quantity(variable),
            rows_ascend: row_places.and_then(|places| Some(places.first()? < places.last()?)),
        };
        let whole =
            |axis: usize| NcSliceInfoElem::Slice { start: 0, end: axes[axis].size, step: 1 };
        let selection = (0..axes.len())
            .map(|axis| if long.contains(&axis) { whole(axis) } else { NcSliceInfoElem::Index(0) })
            .collect();
        let packing = Packing::of(variable);
        Ok((header, Self { file, name, selection, time_axis, is_transposed, packing }))
    }

    pub fn read(&self, frame: usize, cells: &mut [f32]) -> Result<()> {
        let mut selections = self.selection.clone();
        self.time_axis
            .into_iter()
            .for_each(|axis| selections[axis] = NcSliceInfoElem::Index(frame as u64));
        let stored = self
            .file
            .read_variable_slice_as_f64(&self.name, &NcSliceInfo { selections })
            .map_err(damaged)?;
        ensure!(
            stored.len() == cells.len(),
            "it is damaged: a day of {} has {} cells",
            self.name,
            stored.len()
        );
        let stored = if self.is_transposed { stored.reversed_axes() } else { stored };
        let stored = stored.as_standard_layout();
        cells
            .iter_mut()
            .zip(stored.as_slice().unwrap_or_default())
            .for_each(|(cell, &stored)| *cell = self.packing.unpack(stored));
        Ok(())
    }
}
