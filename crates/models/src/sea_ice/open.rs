//! From channels to a series: their common days, and their units.

use std::path::{Path, PathBuf};

use nilas_core::{Error, Result, ensure};

use super::channels::Channels;
use super::find::in_any_case;
use super::formats::Quantity;
use super::series::Variable;
use super::source::Source;
use super::{DataOptions, Date, Series, Step, concentration};
use crate::npy;

impl Series {
    /// Indexes a folder tree of daily files, a text file that lists them, or one file of many days.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(&[path.as_ref().to_owned()], &DataOptions::default())
    }

    /// As [`open`](Self::open), with a channel for each path or each of the `options`' variables.
    /// The days are those that all channels have.
    pub fn open_with(paths: &[PathBuf], options: &DataOptions) -> Result<Self> {
        let Channels { sources, mut variables, grid, geometry, turn, step } =
            Channels::open(paths, options)?;
        let ranges = read_ranges(paths, options, variables.len())?;
        let is_explained =
            options.full_cover.is_some() || options.concentration.is_some() || ranges.is_some();
        for Source { index, .. } in sources.iter().filter(|_| !is_explained) {
            ensure!(
                index.header.quantity != Quantity::Unscaled,
                "{} doesn't say what its whole numbers mean; for ice concentration give its --full_cover, \
                 such as 100 or 1000, and otherwise --concentration none",
                index.first_file().display()
            );
        }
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
        let dates = common_dates(&sources, &variables, step, options.interpolate.unwrap_or(0))?;
        let series = Self {
            step,
            geometry: geometry.into(),
            turn,
            averages_flags: options.old_reading,
            ..Self::new(sources, variables, dates, grid)
        };
        options.land_mask.iter().try_fold(series, |series, mask| series.with_land_mask(mask))
    }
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

fn common_dates(
    sources: &[Source],
    variables: &[Variable],
    step: Step,
    longest_gap: u32,
) -> Result<Vec<Date>> {
    let filled = |Source { index, .. }: &Source| {
        let mut dates: Vec<Date> = Vec::with_capacity(index.dates().len());
        for date in index.dates() {
            let missing = dates
                .last()
                .map(|last| step.between(*last, date) - 1)
                .filter(|&days| days <= longest_gap.into());
            dates.extend(
                (1..=missing.unwrap_or(0))
                    .rev()
                    .filter_map(|days| step.after(date, -days))
                    .chain([date]),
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
