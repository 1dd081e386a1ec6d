//! From channels to a series: their common days, and their units.

use std::path::{Path, PathBuf};

use nilas_core::{Error, Result, ensure};

use super::channels::Channels;
use super::find::in_any_case;
use super::formats::Quantity;
use super::missing::{Coverage, DEFAULT_MIN_COVERAGE};
use super::reading::Reading;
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
        Self::open_as(paths, options, &Reading::default())
    }

    /// Opens data as the first release saw it, so that a run which that release stored can resume.
    #[doc(hidden)]
    pub fn open_for_first_release(paths: &[PathBuf], options: &DataOptions) -> Result<Self> {
        Self::open_as(paths, options, &Reading { is_first_release: true, ..Reading::default() })
    }

    pub(super) fn open_as(
        paths: &[PathBuf],
        options: &DataOptions,
        reading: &Reading,
    ) -> Result<Self> {
        let min_coverage =
            options.min_coverage.or(reading.min_coverage).unwrap_or(DEFAULT_MIN_COVERAGE);
        ensure!(
            (0.0..=1.0).contains(&min_coverage),
            "min_coverage must be from 0 to 1, not {min_coverage}"
        );
        let Channels { sources, mut variables, grid, geometry, turn, step } =
            Channels::open(paths, options, reading)?;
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
            // A lone variable needn't be concentration if it has ranges, or another quantity's name.
            let may_be_other = ranges.is_some()
                || (options.concentration.is_none()
                    && concentration::is_named_otherwise(&sources[ice], &variables[ice].name));
            variables[ice].full_cover = match full_cover {
                Err(_) if may_be_other => None,
                found => Some(found?),
            };
            variables[ice].range = variables[ice].full_cover.map(|full| [0.0, full]);
        }
        variables
            .iter_mut()
            .zip(ranges.into_iter().flatten())
            .for_each(|(variable, range)| variable.range = Some(range));
        let longest_gap = options.interpolate.unwrap_or(0);
        let dates = common_dates(&sources, &variables, step, longest_gap)?;
        let mut series = Self {
            step,
            geometry: geometry.into(),
            turn,
            is_first_release: reading.is_first_release,
            coverage: Coverage::new(&sources, min_coverage, longest_gap).into(),
            ..Self::new(sources, variables, dates, grid)
        };
        // Which days are missing depends on which cells are, so these two come first.
        series.land = series.find_land_mask(options, reading)?.map(Into::into);
        series.water = series.find_water(options.fill_means, reading.fill_means)?;
        ensure!(
            series.days.listed.iter().any(|date| series.has_day(*date)),
            "{} has no day with data: on each, a variable is blank or has too few valid cells (see --min_coverage)",
            paths[0].display()
        );
        Ok(series)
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

/// The days that every channel has a file for, or a gap around that is short enough to fill.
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
