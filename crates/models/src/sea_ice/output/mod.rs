//! Results on a series's grid, as NetCDF that follows the CF conventions.

mod ensemble;
mod fields;
mod latents;
mod layout;

pub use ensemble::Ensemble;
pub use latents::Latents;
use nilas_core::Result;

use super::Series;

/// Takes one grid of a file: the place of its date, its channel, and its cells.
pub type PutField<'a> = &'a mut dyn FnMut(usize, usize, &[f32]) -> Result<()>;

const TAKEN_NAMES: [&str; 13] = [
    "time",
    "time_bounds",
    "bounds",
    "x",
    "y",
    "crs",
    "latitude",
    "longitude",
    "land",
    "member",
    "forecast_period",
    "forecast_reference_time",
    "probability_of_ice",
];

impl Series {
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

    /// What CF calls a channel, and its units.
    fn netcdf_kind(&self, channel: usize) -> Vec<(&str, &str)> {
        let variable = &self.variables[channel];
        match variable.full_cover {
            Some(_) => vec![("standard_name", "sea_ice_area_fraction"), ("units", "1")],
            None => variable.units.iter().map(|units| ("units", units.as_str())).collect(),
        }
    }
}
