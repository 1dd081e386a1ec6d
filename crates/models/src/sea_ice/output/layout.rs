//! What all of our NetCDF files share: times, coordinates, the projection and land.

use std::path::Path;

use ndarray::Array2;
use netcdf3::{DataSet, FileWriter, Version};
use nilas_core::{Error, Result, ensure, files};

use crate::sea_ice::geometry::Geometry;
use crate::sea_ice::projection::{Polar, Projection};
use crate::{Date, Series, Step};

pub(super) const FILL: f32 = 9.969_21e36;
const GRID: [&str; 2] = ["y", "x"];

pub(super) fn failed(cause: impl std::fmt::Debug) -> Error {
    Error::failed(format!("{cause:?}"))
}

/// A file's definition, with the values of all but its fields.
pub(super) struct Layout {
    pub set: DataSet,
    /// The variables that each field names as its coordinates.
    pub coordinates: Vec<&'static str>,
    step: Step,
    values: Vec<(&'static str, Vec<f64>)>,
    land: Option<Vec<i8>>,
}

impl Layout {
    /// On the series's grid, with `side` × `side` of its cells in one. The time axis is left to add.
    pub fn new(series: &Series, title: &str, side: usize) -> Result<Self> {
        ensure!(
            series.has_real_dates(),
            "NetCDF needs dates, and the data has none; give its --first_date"
        );
        let mut layout = Self {
            set: DataSet::new(),
            coordinates: Vec::new(),
            step: series.step,
            values: Vec::new(),
            land: None,
        };
        let history = format!("Written by Nilas {}", env!("CARGO_PKG_VERSION"));
        for (name, text) in [("Conventions", "CF-1.8"), ("title", title), ("history", &history)] {
            layout.set.add_global_attr_string(name, text).map_err(failed)?;
        }
        for (name, len) in GRID.into_iter().zip(series.size) {
            layout.set.add_fixed_dim(name, len.div_ceil(side)).map_err(failed)?;
        }
        layout.add_grid(&series.geometry.coarsened(series.block.map(|block| block * side)))?;
        Ok(layout)
    }

    /// The file is whole or absent.
    pub fn write(
        &self,
        path: &Path,
        fill: impl FnOnce(&mut FileWriter) -> Result<()>,
    ) -> Result<()> {
        let write = |draft: &Path| {
            let mut file = FileWriter::open(draft).map_err(failed)?;
            file.set_def(&self.set, Version::Offset64Bit, 0).map_err(failed)?;
            for (name, values) in &self.values {
                file.write_var_f64(name, values).map_err(failed)?;
            }
            if let Some(land) = &self.land {
                file.write_var_i8("land", land).map_err(failed)?;
            }
            if self.set.has_var("crs") {
                file.write_var_i32("crs", &[0]).map_err(failed)?;
            }
            fill(&mut file)?;
            file.close().map_err(failed)
        };
        let mut outcome = Ok(());
        let published = files::publish(path, |draft| {
            outcome = write(draft);
            outcome.clone().map_err(std::io::Error::other)
        });
        outcome.and(published)
    }

    pub fn describe(&mut self, name: &str, texts: &[(&str, &str)]) -> Result<()> {
        texts.iter().try_for_each(|(key, text)| {
            self.set.add_var_attr_string(name, key, text).map_err(failed)
        })
    }

    pub fn add(
        &mut self,
        name: &'static str,
        axes: &[&str],
        values: Vec<f64>,
        texts: &[(&str, &str)],
    ) -> Result<()> {
        self.set.add_var_f64(name, axes).map_err(failed)?;
        self.values.push((name, values));
        self.describe(name, texts)
    }

    /// A variable with the grid's axes after its `outer` ones.
    pub fn add_field(&mut self, name: &str, outer: &[&str], texts: &[(&str, &str)]) -> Result<()> {
        self.set.add_var_f32(name, &[outer, &GRID].concat()).map_err(failed)?;
        self.set.add_var_attr_f32(name, "_FillValue", vec![FILL]).map_err(failed)?;
        self.describe(name, texts)?;
        self.tie_to_grid(name)
    }

    pub fn add_land(&mut self, land: &Array2<bool>) -> Result<()> {
        self.land = Some(land.iter().map(|&is_land| is_land.into()).collect());
        self.set.add_var_i8("land", &GRID).map_err(failed)?;
        let texts = [
            ("standard_name", "land_binary_mask"),
            ("long_name", "Cells that the data always flags"),
            ("units", "1"),
        ];
        self.describe("land", &texts)?;
        self.tie_to_grid("land")
    }

    fn tie_to_grid(&mut self, name: &str) -> Result<()> {
        if self.set.has_var("crs") {
            self.describe(name, &[("grid_mapping", "crs")])?;
        }
        if !self.coordinates.is_empty() {
            self.describe(name, &[("coordinates", &self.coordinates.join(" "))])?;
        }
        Ok(())
    }

    /// Since 1970, in the data's calendar.
    pub fn days(&self, date: Date) -> f64 {
        let in_days = if self.step == Step::Month { Step::Day } else { self.step };
        in_days.number(date) as f64
    }

    pub fn add_dates(&mut self, name: &'static str, axes: &[&str], dates: &[Date]) -> Result<()> {
        let texts = [
            ("standard_name", name),
            ("units", "days since 1970-01-01"),
            ("calendar", self.step.calendar()),
        ];
        self.add(name, axes, dates.iter().map(|date| self.days(*date)).collect(), &texts)
    }

    /// For a dimension `time` that is there, on which each field is the mean of its day or month.
    pub fn add_times(&mut self, dates: &[Date]) -> Result<()> {
        self.add_dates("time", &["time"], dates)?;
        self.describe("time", &[("axis", "T"), ("bounds", "time_bounds")])?;
        self.set.add_fixed_dim("bounds", 2).map_err(failed)?;
        let span =
            |&date| [date, self.step.after(date, 1).unwrap_or(date)].map(|date| self.days(date));
        self.add("time_bounds", &["time", "bounds"], dates.iter().flat_map(span).collect(), &[])
    }

    fn add_grid(&mut self, geometry: &Geometry) -> Result<()> {
        let angles = [
            [("standard_name", "latitude"), ("units", "degrees_north")],
            [("standard_name", "longitude"), ("units", "degrees_east")],
        ];
        let places = [geometry.rows.clone(), geometry.columns.clone()];
        if geometry.projection == Some(Projection::LatitudeLongitude) {
            for ((name, places), texts) in GRID.into_iter().zip(places).zip(angles) {
                self.add(name, &[name], places, &texts)?;
            }
            return Ok(());
        }
        let Some((polar, cells)) = geometry.polar().zip(geometry.polar_places()) else {
            return Ok(());
        };
        for (name, places) in GRID.into_iter().zip(places) {
            let (standard_name, axis) =
                (format!("projection_{name}_coordinate"), name.to_uppercase());
            self.add(
                name,
                &[name],
                places,
                &[("standard_name", &standard_name), ("units", "m"), ("axis", &axis)],
            )?;
        }
        for (part, name) in ["latitude", "longitude"].into_iter().enumerate() {
            self.add(name, &GRID, cells.iter().map(|cell| cell[part]).collect(), &angles[part])?;
        }
        self.coordinates.extend(["latitude", "longitude"]);
        self.add_projection(polar)
    }

    fn add_projection(&mut self, polar: Polar) -> Result<()> {
        let Polar { longitude, true_latitude, ellipsoid, .. } = polar;
        let (kind, mut numbers) = match true_latitude {
            Some(latitude) => (
                "polar_stereographic",
                vec![
                    ("straight_vertical_longitude_from_pole", longitude),
                    ("standard_parallel", polar.sign() * latitude),
                ],
            ),
            None => (
                "lambert_azimuthal_equal_area",
                vec![("longitude_of_projection_origin", longitude)],
            ),
        };
        numbers.extend([
            ("latitude_of_projection_origin", polar.sign() * 90.0),
            ("false_easting", 0.0),
            ("false_northing", 0.0),
            ("semi_major_axis", ellipsoid.radius),
            ("semi_minor_axis", ellipsoid.radius * (1.0 - ellipsoid.flattening)),
        ]);
        self.set.add_var_i32::<&str>("crs", &[]).map_err(failed)?;
        self.describe("crs", &[("grid_mapping_name", kind)])?;
        numbers.into_iter().try_for_each(|(key, number)| {
            self.set.add_var_attr_f64("crs", key, vec![number]).map_err(failed)
        })
    }
}
