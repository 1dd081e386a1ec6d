//! The grids that go with a series: its land, its pole hole, and its cells' places, areas and regions.

use std::path::Path;

use ndarray::Array2;
use nilas_core::internal::warn;
use nilas_core::{Error, Result, ensure};

use super::Series;
use super::formats::{Format, POLE_HOLE, Reader, Request};
use super::geometry::turn_cells;
use super::projection::Projection;
use super::series::spread;

/// A cell that is flagged on this many days, spread over the series, is taken for land.
const DAYS_FOR_LAND: usize = 12;

impl Series {
    /// A file of one grid, with its units: in a known format, or NSIDC's headerless areas.
    fn read_grid(&self, path: &Path) -> Result<(Vec<f32>, String)> {
        let [rows, columns] = self.grid;
        let mut cells = vec![0.0; rows * columns];
        if Format::of(path).is_none() {
            let len = path.metadata().map_err(|cause| Error::reading(path, cause))?.len();
            ensure!(
                len == 4 * cells.len() as u64,
                "{} has {len} bytes, and not 4 for each of {rows} × {columns} cells",
                path.display()
            );
            let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
            let areas =
                bytes.as_chunks().0.iter().map(|word| i32::from_le_bytes(*word) as f32 / 1000.0);
            return Ok((areas.collect(), "km2".into()));
        }
        let file = Reader::open(path, &Request::default())?;
        let header = &file.header;
        let ([found_rows, found_columns], planes) = (header.grid, header.planes());
        ensure!(
            header.grid == self.grid && planes == 1,
            "the grids differ: the data has {rows} × {columns}, and {} has {planes} of {found_rows} × {found_columns}",
            path.display()
        );
        // With `old_reading`, the data isn't upright.
        let to_data = self.geometry.turn_upright();
        if let Some(difference) = self.geometry.difference(&header.geometry.clone().turned(to_data))
        {
            return Err(Error::invalid(format!(
                "the grids of the data and {} differ: {difference}",
                path.display()
            )));
        }
        file.read(0, &mut cells)?;
        // Whichever of the two has no coordinates is stored as the other is.
        match (header.geometry.is_known(), self.geometry.is_known()) {
            (false, _) => turn_cells(&mut cells, columns, self.turn),
            (true, false) => turn_cells(&mut cells, columns, header.turn),
            (true, true) => turn_cells(&mut cells, columns, to_data),
        }
        Ok((cells, header.units.clone()))
    }

    pub(super) fn with_land_mask(self, path: &Path) -> Result<Self> {
        let land: Vec<_> = self.read_grid(path)?.0.iter().map(|cell| *cell != 0.0).collect();
        let cells = self.stored(0, self.concentration().unwrap_or(0))?;
        let share_on_land = |counts: fn(f32) -> bool| {
            let chosen: Vec<_> =
                cells.iter().zip(&land).filter(|(cell, _)| counts(**cell)).collect();
            chosen.iter().filter(|(_, is_land)| **is_land).count() as f64 / chosen.len() as f64
        };
        ensure!(
            !(share_on_land(f32::is_nan) < 0.5 && share_on_land(|cell| !cell.is_nan()) > 0.9),
            "{} has land where the data is valid, and ocean where it is flagged; a land mask must be 0 on the ocean",
            path.display()
        );
        let of_ice = share_on_land(|cell| cell > 0.0);
        if self.concentration().is_some() && of_ice > 0.9 {
            warn(format!(
                "{} puts {:.0}% of the ice on land; a land mask must be 0 on the ocean",
                path.display(),
                100.0 * of_ice
            ));
        }
        Ok(Self { land: Some(land.into()), ..self })
    }

    /// Sums a value of each stored cell over the blocks.
    fn sum_blocks(&self, stored: impl Iterator<Item = f32>) -> Array2<f32> {
        let mut sums = Array2::zeros(self.size);
        for (cell, value) in stored.enumerate().filter(|(_, value)| value.is_finite()) {
            let place = [cell / self.grid[1], cell % self.grid[1]];
            sums[[0, 1].map(|axis| (place[axis] / self.block[axis]).min(self.size[axis] - 1))] +=
                value;
        }
        sums
    }

    /// Each cell's area in km²: from NSIDC's file of areas or a grid of them, or else the nominal area
    /// of NSIDC's 25 km grids. `None` if neither tells.
    pub fn cell_areas(&self, file: Option<&Path>) -> Result<Option<Array2<f32>>> {
        let (stored, units) = match file {
            Some(path) => self.read_grid(path)?,
            None if [[448, 304], [332, 316]].contains(&self.grid) => {
                (vec![625.0; self.grid[0] * self.grid[1]], String::new())
            }
            None => return Ok(None),
        };
        let in_a_km2 =
            match units.to_lowercase().replace([' ', '^', '*'], "").replace('²', "2").as_str() {
                "m2" | "meter2" | "meters2" => 1e6,
                "cm2" | "centimeter2" => 1e10,
                _ => 1.0,
            };
        let areas = || stored.iter().map(|area| area / in_a_km2);
        if let Some(area) = areas().find(|area| area.is_finite() && !(0.0..1e6).contains(area)) {
            return Err(Error::invalid(format!(
                "a cell's area is {area}, and must be in km² or say its units"
            )));
        }
        Ok(Some(self.sum_blocks(areas())))
    }

    /// Each cell's latitude and longitude, where the data has a projection or is on such a grid.
    pub fn places(&self) -> Option<Array2<[f64; 2]>> {
        let geometry = self.geometry.coarsened(self.block);
        if geometry.projection == Some(Projection::LatitudeLongitude) {
            let place =
                |(row, column): (usize, usize)| [geometry.rows[row], geometry.columns[column]];
            return Some(Array2::from_shape_fn(self.size, place));
        }
        Array2::from_shape_vec(self.size, geometry.polar_places()?).ok()
    }

    /// Each cell's region, from a file of one grid of whole numbers. A block has that of its middle,
    /// and a flagged cell has 0.
    #[doc(hidden)]
    pub fn regions(&self, path: &Path) -> Result<Array2<u16>> {
        if Format::of(path).is_none() {
            path.metadata().map_err(|cause| Error::reading(path, cause))?;
            return Err(Error::reading(path, "regions must be in NetCDF, GeoTIFF or .npy"));
        }
        let cells = self.read_grid(path)?.0;
        if let Some(cell) =
            cells.iter().find(|cell| !cell.is_nan() && f32::from(**cell as u16) != **cell)
        {
            let cause = format!("a region must be a whole number from 0 to 65535, not {cell}");
            return Err(Error::reading(path, cause));
        }
        let middle = |axis: usize, place: usize| {
            (place * self.block[axis] + self.block[axis] / 2).min(self.grid[axis] - 1)
        };
        Ok(Array2::from_shape_fn(self.size, |(row, column)| {
            cells[middle(0, row) * self.grid[1] + middle(1, column)] as u16
        }))
    }

    /// The cells of the `index`-th date that are flagged because the satellite doesn't see the pole.
    /// NSIDC's extent counts them as ice.
    #[doc(hidden)]
    pub fn pole_hole(&self, index: usize) -> Result<Array2<bool>> {
        let Some((channel, source)) =
            self.concentration().and_then(|channel| Some((channel, self.sources.get(channel)?)))
        else {
            return Ok(Array2::default(self.size));
        };
        let date = self.date(index)?;
        let mut cells = vec![0.0; self.grid[0] * self.grid[1]];
        source.read(source.index.around(date).map_or(date, |[before, _]| before), &mut cells)?;
        let votes = self.sum_blocks(
            cells.iter().map(|cell| if cell.to_bits() == POLE_HOLE.to_bits() { 1.0 } else { -1.0 }),
        );
        let valid = &self.plane(date, channel)?.valid;
        Ok(Array2::from_shape_fn(self.size, |(row, column)| {
            votes[[row, column]] >= 0.0 && !valid[row * self.size[1] + column]
        }))
    }

    /// The cells that are always flagged, other than the pole hole.
    pub fn land(&self) -> Result<Array2<bool>> {
        let channel = self.concentration().unwrap_or(0);
        let mut land = Array2::from_elem(self.size, true);
        for index in spread(&Vec::from_iter(0..self.dates.len()), DAYS_FOR_LAND) {
            let (plane, hole) = (self.plane(self.dates[index], channel)?, self.pole_hole(index)?);
            for (is_land, (is_valid, is_hole)) in land.iter_mut().zip(plane.valid.iter().zip(hole))
            {
                *is_land &= !is_valid && !is_hole;
            }
        }
        Ok(land)
    }
}
