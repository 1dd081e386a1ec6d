//! From settings and flags to data.

use std::ops::Bound::{self, Excluded, Included, Unbounded};

use std::path::{Path, PathBuf};

use nilas_models::{Clips, DataCard, DataOptions, Date, IceVae, Series, Variable};
use nilas_trainer::core::{Limit, Result, ensure};
use nilas_trainer::prelude::Dataset;

use crate::first_release::resumable_records;
use crate::settings::{RunSettings, Settings, Size};

pub struct Data {
    pub train: Clips,
    pub validation: Option<Clips>,
    synthetic: bool,
    /// Whether it is read as the first release read it, for a run of that release.
    is_of_first_release: bool,
}

impl Data {
    pub fn open(settings: &Settings) -> Result<Self> {
        let data = Self::of_series(open(&settings.run.data, &settings.options)?, settings)?;
        Ok(data.as_an_old_run_saw_it(settings).unwrap_or(data))
    }

    /// The data as the first release read it, if the command continues a run that was trained on that.
    fn as_an_old_run_saw_it(&self, settings: &Settings) -> Option<Self> {
        let run = &settings.run;
        let records = resumable_records(run.out.as_deref(), &run.resume);
        let has_a_run = |data: &Self| {
            let identity = data.train.identity();
            records.iter().any(|record| record.contains(&identity))
        };
        if self.synthetic || records.is_empty() || has_a_run(self) {
            return None;
        }
        let series = Series::open_for_first_release(&run.data, &settings.options).ok()?;
        let data = Self::of_series(series, settings).ok().filter(has_a_run)?;
        Some(Self { is_of_first_release: true, ..data })
    }

    fn of_series(series: Series, Settings { run, training, .. }: &Settings) -> Result<Self> {
        let series = match run.size {
            Some(size) => series.resize(size.0)?,
            None => series.coarsen(run.coarsen)?,
        };
        let (train, validation) = split(&series, run)?;
        let days = run.input_length.saturating_add(run.pred_length);
        let in_training = |error: nilas_trainer::core::Error| {
            error.context("the training days (see start_time and end_time)")
        };
        let train =
            train.clips(days, 1).and_then(|_| train.scaled_by(&train)).map_err(in_training)?;
        let validation = validation.scaled_by(&train)?;
        // Validation clips don't overlap, so that each day counts once.
        let validation = match run.limit_val_batches {
            Limit::Batches(0) | Limit::Fraction(0.0) => None,
            _ => Some(validation.clips(days, days).map_err(|error| {
                error.context("the validation days (see val_start_time and val_end_time)")
            })),
        };
        let masked = |clips: Clips| clips.with_masks(training.ocean_mask);
        Ok(Self {
            train: masked(train.clips(days, 1)?),
            validation: validation.transpose()?.map(masked),
            synthetic: run.data.is_empty(),
            is_of_first_release: false,
        })
    }

    pub fn describe(&self) {
        if self.synthetic {
            tracing::info!("the data is synthetic; give --data to train on real sea ice");
        }
        let series = self.train.series();
        if !series.has_real_dates() {
            tracing::warn!(
                "the data has no dates, so its days are counted from 0001-01-01; first_date sets them"
            );
        }
        for Variable { name, range, full_cover, .. } in
            series.variables().iter().filter(|_| !self.synthetic)
        {
            let [low, high] = range.unwrap_or([0.0, 1.0]);
            let kind = if full_cover.is_some() { ", ice concentration," } else { "" };
            tracing::info!("{name}{kind} is scaled from {low} to {high}");
        }
        if self.is_of_first_release {
            tracing::warn!(
                "a run of the first release was trained on this data, so the data is read as it was then; for a new run, give another --out or --resume never"
            );
        }
        let parts = [("training", Some(&self.train)), ("validation", self.validation.as_ref())];
        for (purpose, clips) in parts {
            let Some(clips) = clips else { continue };
            let dates = clips.series().dates();
            let [rows, columns] = clips.series().size();
            let first = dates[0];
            let last = dates[dates.len() - 1];
            let count = clips.starts().len();
            tracing::info!("{count} {purpose} clips of {rows} × {columns}, {first} to {last}");
            let (missing, unit) = (clips.series().missing_steps(), series.step().unit());
            if let Some((days, _)) = clips.series().gaps().first() {
                let first = days.start();
                tracing::warn!(
                    "{missing} {purpose} {unit}s are missing, from {first} on, and no clip spans one; icevae inspect lists them"
                );
            }
        }
    }
}

fn open(paths: &[PathBuf], options: &DataOptions) -> Result<Series> {
    if paths.is_empty() { Ok(Series::synthetic()) } else { Series::open_with(paths, options) }
}

/// Data as the model in this folder was shown it, if the folder says how that was.
pub fn open_for_model(
    model: &Path,
    paths: &[PathBuf],
    options: &DataOptions,
    size: Option<Size>,
) -> Result<(Series, Option<DataCard>)> {
    let card = DataCard::load(model)?;
    let series =
        card.as_ref().map_or_else(|| open(paths, options), |card| card.open(paths, options))?;
    if let Some(Variable { name, .. }) =
        series.variables().iter().find(|variable| variable.range.is_none())
    {
        tracing::warn!(
            "nothing says how the model's {name} was scaled, so it is left as it is; give --min_values and --max_values"
        );
    }
    Ok((size.map_or(Ok(series.clone()), |size| series.as_stored().resize(size.0))?, card))
}

/// Checks that the model takes and gives the series's variables.
pub fn check_channels(model: &IceVae, series: &Series) -> Result<()> {
    let (config, channels) = (model.config(), series.channels());
    ensure!(
        [config.in_channels, config.out_channels] == [channels; 2],
        "the model has {} channels, and the data {channels}; choose with --variable",
        config.in_channels
    );
    Ok(())
}

#[derive(clap::Args)]
#[command(rename_all = "snake_case")]
pub struct DateRange {
    /// The first day to use.
    #[arg(long, value_name = "DATE")]
    pub start_time: Option<Date>,
    /// The last day to use.
    #[arg(long, value_name = "DATE")]
    end_time: Option<Date>,
}

impl DateRange {
    pub fn is_open(&self) -> bool {
        (self.start_time, self.end_time) == (None, None)
    }

    /// At least one day.
    pub fn select(&self, series: &Series) -> Result<Series> {
        let chosen = series.between((bound(self.start_time), bound(self.end_time)));
        if let (None, Some([first, last])) = (chosen.span(), series.span()) {
            return Err(nilas_trainer::core::Error::invalid(format!(
                "no day with data lies between start_time and end_time; the data runs from {first} to {last}"
            )));
        }
        Ok(chosen)
    }
}

fn bound(date: Option<Date>) -> Bound<Date> {
    date.map_or(Unbounded, Included)
}

fn split(series: &Series, run: &RunSettings) -> Result<(Series, Series)> {
    let train = series.between((bound(run.start_time), bound(run.end_time)));
    let (start, pool): (Bound<Date>, _) = match (run.val_start_time, run.val_end_time, run.end_time)
    {
        (Some(start), ..) => (Included(start), series),
        (None, Some(_), Some(end)) => (Excluded(end), series),
        (None, Some(_), None) => {
            return Err(nilas_trainer::core::Error::invalid("val_end_time needs a val_start_time"));
        }
        (None, None, _) => {
            let dates = train.dates();
            let first = dates.get(dates.len() - dates.len().div_ceil(10));
            (bound(first.copied()), &train)
        }
    };
    let validation = pool.between((start, bound(run.val_end_time)));
    let Some(&first) = validation.dates().first() else { return Ok((train, validation)) };
    // Unless its end is given, training stops where validation starts.
    let held_out = run.end_time.is_none() || (run.val_start_time, run.val_end_time) == (None, None);
    let train = if held_out && train.dates().first() < Some(&first) {
        train.between(..first)
    } else {
        train
    };
    let shared = train.dates().iter().find(|date| validation.dates().binary_search(date).is_ok());
    ensure!(
        shared.is_none(),
        "the training and validation dates overlap, from {}",
        shared.unwrap_or(&first)
    );
    Ok((train, validation))
}
