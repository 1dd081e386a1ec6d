//! From paths and options to channels: their sources, their common days, and their units.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use nilas_core::{Error, Result, ensure};

use super::find::in_any_case;
use super::formats::{Format, Reader};
use super::index::{Index, check_same_grid};
use super::series::{Source, Variable};
use super::{DataOptions, Date, Series, concentration};
use crate::npy;

/// A bound on what a header can make a clip allocate.
const MAX_CHANNELS: usize = 256;

impl Series {
    /// Indexes a folder tree of daily files, a text file that lists them, or one file of many days.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(&[path.as_ref().to_owned()], &DataOptions::default())
    }

    /// As [`open`](Self::open), with a channel for each path or each of the `options`' variables.
    /// The days are those that all channels have.
    pub fn open_with(paths: &[PathBuf], options: &DataOptions) -> Result<Self> {
        let mut sources = Vec::new();
        let mut variables = Vec::new();
        for (path, wanted) in channels(paths, &options.variables)? {
            let index = Arc::new(Index::open(&path, wanted.as_deref(), options)?);
            ensure!(
                sources.len() + index.layers <= MAX_CHANNELS,
                "{} gives more than {MAX_CHANNELS} channels",
                path.display()
            );
            let stem = std::path::absolute(&path)?
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned();
            let wanted = wanted.filter(|_| index.header.name.is_none());
            ensure!(
                wanted.is_none() || paths.len() > 1,
                "{} has no folder, list or NetCDF variable named {}",
                path.display(),
                wanted.unwrap_or_default()
            );
            let name = index.header.name.clone().or(wanted).unwrap_or(stem);
            for layer in 0..index.layers {
                let name = if index.layers > 1 { format!("{name}[{layer}]") } else { name.clone() };
                variables.push(Variable { name, range: None, full_cover: None });
                sources.push(Source { index: Arc::clone(&index), layer });
            }
        }
        let first = Arc::clone(&sources[0].index);
        for Source { index, .. } in &sources {
            check_same_grid(
                (first.first_file(), &first.header),
                (index.first_file(), &index.header),
            )?;
        }
        let ranges = read_ranges(paths, options, variables.len())?;
        if let Some(ice) = concentration::find(&variables, &sources, options)? {
            ensure!(
                options.full_cover.is_none_or(|full| full.is_normal() && full > 0.0),
                "full_cover must be above 0"
            );
            let found = || concentration::full_cover(&sources[ice], &variables[ice].name);
            let full_cover = options.full_cover.map_or_else(found, Ok);
            // With ranges, a lone variable needn't be concentration.
            variables[ice].full_cover =
                full_cover.map(Some).or_else(|error| ranges.as_ref().map(|_| None).ok_or(error))?;
            variables[ice].range = variables[ice].full_cover.map(|full| [0.0, full]);
        }
        variables
            .iter_mut()
            .zip(ranges.into_iter().flatten())
            .for_each(|(variable, range)| variable.range = Some(range));
        let dates = common_dates(&sources, &variables, options.interpolate.unwrap_or(0))?;
        let land = options
            .land_mask
            .as_deref()
            .map(|path| read_grid(path, first.header.grid))
            .transpose()?;
        Ok(Self::new(
            sources,
            variables,
            dates,
            first.header.grid,
            land.map(|land| land.iter().map(|cell| *cell != 0.0).collect()),
        ))
    }
}

/// Each channel's path, and its variable if that is a NetCDF file's.
fn channels(paths: &[PathBuf], names: &[String]) -> Result<Vec<(PathBuf, Option<String>)>> {
    ensure!(!paths.is_empty(), "no data was given");
    ensure!(
        paths.len() == 1 || names.is_empty() || names.len() == paths.len(),
        "{} paths of data need as many variables, or none, and there are {}",
        paths.len(),
        names.len()
    );
    let channel = |number: usize| {
        let path = &paths[number.min(paths.len() - 1)];
        let Some(name) = names.get(number).map(|name| name.trim()).filter(|name| !name.is_empty())
        else {
            return Ok((path.clone(), None));
        };
        let inside = ["", ".txt", "_path.txt", "_paths.txt", ".npy", ".nc"]
            .iter()
            .find_map(|ending| in_any_case(&path.join(format!("{name}{ending}"))));
        Ok(inside
            .filter(|_| path.is_dir())
            .map_or((path.clone(), Some(name.to_owned())), |inside| (inside, None)))
    };
    (0..paths.len().max(names.len())).map(channel).collect()
}

fn read_ranges(
    paths: &[PathBuf],
    options: &DataOptions,
    channels: usize,
) -> Result<Option<Vec<[f32; 2]>>> {
    // In a lone folder; otherwise beside the first list, file or folder.
    let folder = Some(paths[0].as_path())
        .filter(|path| paths.len() == 1 && path.is_dir())
        .or(paths[0].parent())
        .unwrap_or(Path::new(""));
    let read = |setting: &str, chosen: &Option<PathBuf>| {
        let Some(path) =
            chosen.clone().or_else(|| in_any_case(&folder.join(format!("{setting}.npy"))))
        else {
            return Ok(None);
        };
        let file = npy::Reader::open(&path)?;
        let count = file.shape().iter().product::<usize>();
        let mut values = vec![0.0; channels];
        ensure!(
            count == channels,
            "{} has {count} values for {channels} channels; give all its variables, or another --{setting}",
            path.display()
        );
        file.read(0, usize::MAX, &mut values).map(|()| Some(values))
    };
    let (lows, highs) = match (
        read("min_values", &options.min_values)?,
        read("max_values", &options.max_values)?,
    ) {
        (Some(lows), Some(highs)) => (lows, highs),
        (None, None) => return Ok(None),
        _ => {
            return Err(Error::invalid(
                "min_values and max_values go together, and only one was found",
            ));
        }
    };
    for (channel, (low, high)) in lows.iter().zip(&highs).enumerate() {
        ensure!(
            (high - low).is_normal() && low < high,
            "channel {channel} has {low} in min_values and {high} in max_values"
        );
    }
    Ok(Some(lows.into_iter().zip(highs).map(Into::into).collect()))
}

fn common_dates(sources: &[Source], variables: &[Variable], longest_gap: u32) -> Result<Vec<Date>> {
    let filled = |Source { index, .. }: &Source| {
        let mut dates: Vec<Date> = Vec::with_capacity(index.dates().len());
        for date in index.dates() {
            let missing = dates
                .last()
                .map(|last| date.days_since(*last) - 1)
                .filter(|&days| days <= longest_gap.into());
            dates.extend(
                (1..=missing.unwrap_or(0)).rev().filter_map(|days| date.plus(-days)).chain([date]),
            );
        }
        dates
    };
    let all: Vec<_> = sources.iter().map(filled).collect();
    let common: Vec<_> = all[0]
        .iter()
        .copied()
        .filter(|date| all[1..].iter().all(|dates| dates.binary_search(date).is_ok()))
        .collect();
    let span = |(variable, dates): (&Variable, &Vec<Date>)| {
        format!("{} from {} to {}", variable.name, dates[0], dates[dates.len() - 1])
    };
    ensure!(
        !common.is_empty(),
        "the variables have no day in common: {}; a file without dates needs --first_date",
        Vec::from_iter(variables.iter().zip(&all).map(span)).join(", ")
    );
    Ok(common)
}

/// A file of one grid: in a known format, or NSIDC's headerless areas, in thousandths of a km².
pub(super) fn read_grid(path: &Path, grid @ [rows, columns]: [usize; 2]) -> Result<Vec<f32>> {
    let mut cells = vec![0.0; rows * columns];
    if Format::of(path).is_some() {
        let file = Reader::open(path, None)?;
        let [found_rows, found_columns] = file.header.grid;
        let planes = file.header.planes();
        ensure!(
            file.header.grid == grid && planes == 1,
            "the grids differ: the data has {rows} × {columns}, and {} has {planes} of {found_rows} × {found_columns}",
            path.display()
        );
        return file.read(0, &mut cells).map(|()| cells);
    }
    let len = path.metadata().map_err(|cause| Error::reading(path, cause))?.len();
    ensure!(
        len == 4 * cells.len() as u64,
        "{} has {len} bytes, and not 4 for each of {rows} × {columns} cells",
        path.display()
    );
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
    Ok(bytes.as_chunks().0.iter().map(|word| i32::from_le_bytes(*word) as f32 / 1000.0).collect())
}
