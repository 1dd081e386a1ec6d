//! The grids that go with a series: its land, its pole hole, and its cells' places, areas and regions.

use std::path::Path;

use ndarray::Array2;
use nilas_core::{Error, Result, ensure};

use super::formats::{Format, POLE_HOLE, Reader, Request, ZERO_FILL};
use super::geometry::{Geometry, turn_cells};
use super::projection::Projection;
use super::reading::Reading;
use super::source::spread;
use super::{DataOptions, Date, Series};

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
        // The data of a model of the first release isn't upright.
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

    /// The user's land mask, or else the one that the model was trained with.
    pub(super) fn find_land_mask(
        &self,
        options: &DataOptions,
        reading: &Reading,
    ) -> Result<Option<Vec<bool>>> {
        let is_inverted = options.invert_land_mask;
        let Some(path) = &options.land_mask else {
            ensure!(!is_inverted, "invert_land_mask needs a land_mask");
            let remembered = reading.land_mask.as_ref().filter(|(grid, _)| *grid == self.grid);
            return Ok(remembered.map(|(_, land)| land.clone()));
        };
        // A flagged cell is land in either kind of mask, unless the flag is a fill value of 0.
        let is_land = |cell: &f32| match cell.to_bits() == ZERO_FILL.to_bits() {
            true => is_inverted,
            false => cell.is_nan() || (*cell == 0.0) == is_inverted,
        };
        let land: Vec<_> = self.read_grid(path)?.0.iter().map(is_land).collect();
        ensure!(
            !self.contradicts(&land),
            "{} has land where the data has ocean; {}",
            path.display(),
            match is_inverted {
                true => "with --invert_land_mask, it must be 0 on land",
                false =>
                    "a land mask must be 0 on the ocean, and one that is 0 on land needs --invert_land_mask",
            }
        );
        Ok(Some(land))
    }

    /// Whether a mask would hide the data's valid cells and keep its flagged ones, or hide its ice.
    fn contradicts(&self, land: &[bool]) -> bool {
        let channel = self.concentration().unwrap_or(0);
        let full_cover = self.variables[channel].full_cover.unwrap_or(0.0);
        // For each kind of cell, how many lie on the ocean and on land.
        let [mut flagged, mut valid, mut ice] = [[0_u64; 2]; 3];
        for cells in self.sampled_days(channel) {
            for (cell, is_land) in cells.into_iter().zip(land) {
                let side = usize::from(*is_land);
                flagged[side] += u64::from(cell.is_nan());
                valid[side] += u64::from(!cell.is_nan());
                // Land that isn't flagged may be stored as full cover.
                ice[side] += u64::from(cell > 0.0 && cell < full_cover);
            }
        }
        let on_land = |[ocean, land]: [u64; 2]| land as f64 / (ocean + land) as f64;
        (on_land(flagged) < 0.5 && on_land(valid) > 0.9) || on_land(ice) > 0.9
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

    /// Each cell's area in km²: from NSIDC's file of areas or a grid of them, or else from the
    /// projection. A grid that has none, and has the size of one of NSIDC's, is taken to be that one.
    /// `None` if nothing tells.
    pub fn cell_areas(&self, file: Option<&Path>) -> Result<Option<Array2<f32>>> {
        let Some(path) = file else {
            let areas = match self.geometry.projection {
                Some(_) => self.geometry.cell_areas(),
                None => Geometry::nsidc(self.grid).and_then(|geometry| geometry.cell_areas()),
            };
            return Ok(areas.map(|areas| self.sum_blocks(areas.into_iter())));
        };
        let (stored, units) = self.read_grid(path)?;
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
        self.pole_hole_on(self.date(index)?)
    }

    fn pole_hole_on(&self, date: Date) -> Result<Array2<bool>> {
        let Some(channel) = self.concentration().filter(|_| !self.sources.is_empty()) else {
            return Ok(Array2::default(self.size));
        };
        let mut cells = vec![0.0; self.grid[0] * self.grid[1]];
        let [before, _] = self.observed_around(date, channel).unwrap_or([date; 2]);
        self.read_flagged(before, channel, &mut cells)?;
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
        // Only these few days are judged, so that a long record needn't be read.
        let sampled = spread(&self.days.listed, DAYS_FOR_LAND);
        let mut dates: Vec<_> = sampled.filter(|date| self.has_day(*date)).collect();
        if dates.len() < DAYS_FOR_LAND / 2 {
            dates = spread(self.dates(), DAYS_FOR_LAND).collect();
        }
        for date in dates {
            let (plane, hole) = (self.plane(date, channel)?, self.pole_hole_on(date)?);
            for (is_land, (is_valid, is_hole)) in land.iter_mut().zip(plane.valid.iter().zip(hole))
            {
                *is_land &= !is_valid && !is_hole;
            }
        }
        Ok(land)
    }
}
