use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Date;

/// How to read files that don't explain themselves. Most data needs none of these.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(rename_all = "snake_case", about = None, long_about = None))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DataOptions {
    /// The channels, in order: NetCDF variables, or the folders or path lists inside the data's folder.
    /// With several paths, one for each. A `*` stands for any text.
    #[cfg_attr(
        feature = "clap",
        arg(long = "variable", value_delimiter = ',', value_name = "NAME")
    )]
    pub variables: Vec<String>,
    /// Takes only files whose paths contain this. A `*` stands for any text.
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT"))]
    pub file_pattern: Option<String>,
    /// How paths spell dates that could be misread, as in strftime: `%d%m%Y`, `%y%m%d` or `%Y/%j`.
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT"))]
    pub date_pattern: Option<String>,
    /// The first day of a file of many days that has no dates.
    #[cfg_attr(feature = "clap", arg(long, value_name = "DATE"))]
    pub first_date: Option<Date>,
    /// Fills gaps of up to this many absent or blank days, linearly. 1 suits the record before mid-1987.
    #[cfg_attr(feature = "clap", arg(long, value_name = "DAYS"))]
    pub interpolate: Option<u32>,
    /// The variable that is ice concentration, or "none", where names and attributes don't tell.
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub concentration: Option<String>,
    /// The stored value of full ice cover, if it is neither 1 nor 100.
    #[cfg_attr(feature = "clap", arg(long, value_name = "VALUE"))]
    pub full_cover: Option<f32>,
    /// A .npy file of the value that each channel's 0 stands for; by default, the data's `min_values.npy`.
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub min_values: Option<PathBuf>,
    /// The same for 1; by default, the data's `max_values.npy`.
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub max_values: Option<PathBuf>,
    /// A grid that is 0 on the ocean, for data whose land isn't flagged.
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub land_mask: Option<PathBuf>,
    /// Takes the land mask to be 0 on land instead, as an ocean mask is.
    #[cfg_attr(feature = "clap", arg(long))]
    pub invert_land_mask: bool,
    /// What the concentration's flagged cells are, other than land. By default, its values tell.
    #[cfg_attr(feature = "clap", arg(long, value_name = "WHAT"))]
    pub fill_means: Option<FillMeans>,
    /// A day is missing if it has less than this share of the usual valid cells; 0.8 by default.
    /// With 0, only a day without any valid cell is missing.
    #[cfg_attr(feature = "clap", arg(long, value_name = "SHARE"))]
    pub min_coverage: Option<f32>,
    /// What to make of an axis that is neither the grid's nor dated: NAME=0 picks an entry, NAME=mean,
    /// sum or first combines them, and NAME=days or months takes it for time.
    #[cfg_attr(
        feature = "clap",
        arg(long = "axis", value_delimiter = ',', value_name = "NAME=USE")
    )]
    pub axes: Vec<String>,
    /// nsidc, for files without coordinates that are on one of NSIDC's polar stereographic grids.
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub grid: Option<String>,
    /// Takes several paths as the parts of one record, and not as a channel each.
    #[cfg_attr(feature = "clap", arg(long))]
    pub concatenate: bool,
    /// Lets a model have data of another grid, place, step or kind than it was trained on.
    #[cfg_attr(feature = "clap", arg(long))]
    pub other_data: bool,
}

/// What a flagged cell of ice concentration stands for, where it isn't land.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FillMeans {
    /// It wasn't observed.
    Missing,
    /// It is open water, as in NOAA's OISST.
    Water,
}
