//! From the settings to training and validation clips.

use std::ops::Bound::{self, Excluded, Included, Unbounded};

use nilas_models::{Clips, Date, Series};
use nilas_trainer::core::{Limit, Result, ensure};

use crate::settings::{RunSettings, Settings};

pub struct Data {
    pub train: Clips,
    pub validation: Option<Clips>,
    synthetic: bool,
}

impl Data {
    pub fn open(Settings { run, .. }: &Settings) -> Result<Self> {
        let series = run.data.as_ref().map_or(Ok(Series::synthetic()), Series::open)?;
        let series = match run.size {
            Some(size) => series.resize(size.0)?,
            None => series.coarsen(run.coarsen)?,
        };
        let (train, validation) = split(&series, run)?;
        let days = run.input_length.saturating_add(run.pred_length);
        // Validation clips don't overlap, so that each day counts once.
        let validation = match run.limit_val_batches {
            Limit::Batches(0) | Limit::Fraction(0.0) => None,
            _ => Some(validation.clips(days, days).map_err(|error| {
                error.context("the validation days (see val_start_time and val_end_time)")
            })),
        };
        let train = train
            .clips(days, 1)
            .map_err(|error| error.context("the training days (see start_time and end_time)"))?;
        Ok(Self { train, validation: validation.transpose()?, synthetic: run.data.is_none() })
    }

    pub fn describe(&self) {
        if self.synthetic {
            tracing::info!("the data is synthetic; give --data to train on real sea ice");
        }
        let parts = [("training", Some(&self.train)), ("validation", self.validation.as_ref())];
        for (purpose, clips) in parts {
            let Some(clips) = clips else { continue };
            let (dates, [rows, columns]) = (clips.series().dates(), clips.series().size());
            let (first, last, count) = (dates[0], dates[dates.len() - 1], clips.starts().len());
            tracing::info!("{count} {purpose} clips of {rows} × {columns}, {first} to {last}");
            let missing = last.days_since(first) + 1 - dates.len() as i64;
            if missing > 0 {
                tracing::warn!("{missing} {purpose} days are missing, and no clip spans one");
            }
        }
    }
}

fn split(series: &Series, run: &RunSettings) -> Result<(Series, Series)> {
    let bound = |date: Option<Date>| date.map_or(Unbounded, Included);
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
