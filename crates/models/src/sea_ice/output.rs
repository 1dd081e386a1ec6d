//! Fields on a series's grid, as NetCDF that follows the CF conventions.

use std::path::Path;

use ndarray::Array2;
use netcdf3::{DataSet, FileWriter, Version};
use nilas_core::{Error, Result, ensure, files};

use super::geometry::Geometry;
use super::projection::{Polar, Projection};
use super::{Series, Step};

const FILL: f32 = 9.969_21e36;
const GRID: [&str; 2] = ["y", "x"];
const TAKEN_NAMES: [&str; 9] =
    ["time", "time_bounds", "bounds", "x", "y", "crs", "latitude", "longitude", "land"];

/// Takes the fields of [`Series::write_netcdf`].
pub struct NetCdfWriter<'a> {
    series: &'a Series,
    file: FileWriter<'a>,
    names: &'a [String],
}

fn failed(cause: impl std::fmt::Debug) -> Error {
    Error::failed(format!("{cause:?}"))
}

impl NetCdfWriter<'_> {
    /// Writes a channel's field for the `index`-th date. `values` are scaled as the model sees them.
    /// They are stored in the variable's units, concentration as a fraction from 0 to 1, and cells
    /// that are flagged in the series are left out.
    pub fn put(&mut self, index: usize, channel: usize, values: &[f32]) -> Result<()> {
        let series = self.series;
        ensure!(
            channel < series.channels(),
            "there is no channel {channel} among {}",
            series.channels()
        );
        let (variable, plane) =
            (&series.variables[channel], series.plane(series.date(index)?, channel)?);
        ensure!(
            values.len() == plane.valid.len(),
            "a field has {} cells, not {}",
            plane.valid.len(),
            values.len()
        );
        let [least, most] =
            if variable.full_cover.is_some() { [0.0, 1.0] } else { [f32::MIN, f32::MAX] };
        let stored = values.iter().zip(&plane.valid).map(|(value, is_valid)| {
            if *is_valid { variable.unscale(*value).clamp(least, most) } else { FILL }
        });
        self.file
            .write_record_f32(&self.names[channel], index, &Vec::from_iter(stored))
            .map_err(failed)
    }
}

impl std::fmt::Debug for NetCdfWriter<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NetCdfWriter").field("names", &self.names).finish_non_exhaustive()
    }
}

/// A file's definition, with the values of all but its fields.
struct Layout {
    set: DataSet,
    values: Vec<(&'static str, Vec<f64>)>,
}

impl Series {
    /// Writes a NetCDF file with this series's dates, coordinates and land, and the fields that
    /// `fill` puts. The file is whole or absent.
    pub fn write_netcdf(
        &self,
        path: &Path,
        title: &str,
        fill: impl FnOnce(&mut NetCdfWriter) -> Result<()>,
    ) -> Result<()> {
        ensure!(
            self.has_real_dates(),
            "NetCDF needs dates, and the data has none; give its --first_date"
        );
        let (names, land) = (self.netcdf_names(), self.land()?);
        let Layout { set, values } = self.layout(title, &names)?;
        let write = |draft: &Path| {
            let mut writer = NetCdfWriter {
                series: self,
                file: FileWriter::open(draft).map_err(failed)?,
                names: &names,
            };
            writer.file.set_def(&set, Version::Offset64Bit, 0).map_err(failed)?;
            for (name, values) in &values {
                writer.file.write_var_f64(name, values).map_err(failed)?;
            }
            writer.file.write_var_i8("land", &as_flags(&land)).map_err(failed)?;
            if set.has_var("crs") {
                writer.file.write_var_i32("crs", &[0]).map_err(failed)?;
            }
            fill(&mut writer)?;
            writer.file.close().map_err(failed)
        };
        let mut outcome = Ok(());
        let published = files::publish(path, |draft| {
            outcome = write(draft);
            outcome.clone().map_err(std::io::Error::other)
        });
        outcome.and(published)
    }

    /// CF's names have letters, digits and underscores, and start with a letter.
    fn netcdf_names(&self) -> Vec<String> {
        let mut names: Vec<String> = Vec::new();
        for (channel, variable) in self.variables.iter().enumerate() {
            let is_named =
                self.sources.get(channel).is_some_and(|source| source.index.header.name.is_some());
            let own =
                if variable.full_cover.is_some() && !is_named { "siconc" } else { &variable.name };
            let mut name = own.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            name.truncate(200);
            while !name.starts_with(|letter: char| letter.is_ascii_alphabetic())
                || names.contains(&name)
                || TAKEN_NAMES.contains(&name.as_str())
            {
                name.insert_str(0, &format!("channel{channel}_"));
            }
            names.push(name);
        }
        names
    }

    fn layout(&self, title: &str, names: &[String]) -> Result<Layout> {
        let mut layout = Layout { set: DataSet::new(), values: Vec::new() };
        let history = format!("Written by Nilas {}", env!("CARGO_PKG_VERSION"));
        for (name, text) in [("Conventions", "CF-1.8"), ("title", title), ("history", &history)] {
            layout.set.add_global_attr_string(name, text).map_err(failed)?;
        }
        layout.set.set_unlimited_dim("time", self.dates.len()).map_err(failed)?;
        for (name, len) in [("y", self.size[0]), ("x", self.size[1]), ("bounds", 2)] {
            layout.set.add_fixed_dim(name, len).map_err(failed)?;
        }
        layout.add_times(self)?;
        let place = layout.add_grid(&self.geometry.coarsened(self.block))?;

        layout.set.add_var_i8("land", &GRID).map_err(failed)?;
        layout.describe(
            "land",
            &[
                ("standard_name", "land_binary_mask"),
                ("long_name", "Cells that the data always flags"),
                ("units", "1"),
            ],
        )?;
        layout.describe("land", place)?;
        for (channel, (name, variable)) in names.iter().zip(&*self.variables).enumerate() {
            layout.set.add_var_f32(name, &["time", "y", "x"]).map_err(failed)?;
            layout.set.add_var_attr_f32(name, "_FillValue", vec![FILL]).map_err(failed)?;
            let turned = self
                .sources
                .get(channel)
                .and_then(|source| Some(source.regrid.as_ref()?.vector.as_ref()?.0));
            let long_name = turned.map_or(variable.name.clone(), |part| {
                format!("{}, turned to lie along {}", variable.name, ["x", "y"][part])
            });
            layout.describe(name, &[("long_name", &long_name)])?;
            layout.describe(name, place)?;
            if variable.full_cover.is_some() {
                layout.describe(
                    name,
                    &[("standard_name", "sea_ice_area_fraction"), ("units", "1")],
                )?;
            } else if let Some(units) = &variable.units {
                layout.describe(name, &[("units", units)])?;
            }
        }
        Ok(layout)
    }
}

fn as_flags(land: &Array2<bool>) -> Vec<i8> {
    land.iter().map(|&is_land| is_land.into()).collect()
}

impl Layout {
    fn describe(&mut self, name: &str, texts: &[(&str, &str)]) -> Result<()> {
        texts.iter().try_for_each(|(key, text)| {
            self.set.add_var_attr_string(name, key, text).map_err(failed)
        })
    }

    fn add(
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

    fn add_times(&mut self, Series { dates, step, .. }: &Series) -> Result<()> {
        let in_days = if *step == Step::Month { Step::Day } else { *step };
        let span = |&date| {
            [date, step.after(date, 1).unwrap_or(date)].map(|date| in_days.number(date) as f64)
        };
        let texts = [
            ("standard_name", "time"),
            ("units", "days since 1970-01-01"),
            ("calendar", step.calendar()),
            ("axis", "T"),
            ("bounds", "time_bounds"),
        ];
        self.add("time", &["time"], dates.iter().map(|date| span(date)[0]).collect(), &texts)?;
        self.add("time_bounds", &["time", "bounds"], dates.iter().flat_map(span).collect(), &[])
    }

    /// Returns the attributes that tie a field to it.
    fn add_grid(&mut self, geometry: &Geometry) -> Result<&'static [(&'static str, &'static str)]> {
        let angles = [
            [("standard_name", "latitude"), ("units", "degrees_north")],
            [("standard_name", "longitude"), ("units", "degrees_east")],
        ];
        let places = [geometry.rows.clone(), geometry.columns.clone()];
        if geometry.projection == Some(Projection::LatitudeLongitude) {
            for ((name, places), texts) in GRID.into_iter().zip(places).zip(angles) {
                self.add(name, &[name], places, &texts)?;
            }
            return Ok(&[]);
        }
        let Some((polar, cells)) = geometry.polar().zip(geometry.polar_places()) else {
            return Ok(&[]);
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
        self.add_projection(polar)?;
        Ok(&[("grid_mapping", "crs"), ("coordinates", "latitude longitude")])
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
