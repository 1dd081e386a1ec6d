//! What the regression is shown for a start date.

use std::f32::consts::TAU;

use ndarray::{Array2, Array3, Axis, Zip, s};
use nilas_models::Date;
use nilas_trainer::core::{Error, Result, ensure};

use super::design::Design;
use super::{Climatology, Record};

/// Finds a record's windows. A start is the place of the last known date.
pub struct Windows {
    pub record: Record,
    pub design: Design,
    climatology: Option<Climatology>,
}

/// All scaled as the model sees the data.
pub struct Window {
    /// The last field, with NaN for a cell that is flagged on all the known dates.
    pub last: Array2<f32>,
    /// For each lead, what the regression corrects: the last field, or climatology.
    pub baseline: Array3<f32>,
    /// How the known fields differ from the last, or from climatology; the latest first.
    departures: Vec<Array2<f32>>,
    others: Vec<Array2<f32>>,
    /// The time of the year, in radians.
    pub season: f32,
}

fn or_zero(value: f32) -> f32 {
    if value.is_nan() { 0.0 } else { value }
}

fn or_else(field: &Array2<f32>, other: &Array2<f32>) -> Array2<f32> {
    Zip::from(field).and(other).map_collect(|&own, &other| if own.is_nan() { other } else { own })
}

fn stack(planes: &[Array2<f32>]) -> Result<Array3<f32>> {
    ndarray::stack(Axis(0), &Vec::from_iter(planes.iter().map(|plane| plane.view())))
        .map_err(Error::failed)
}

/// The planes of [`Window::planes`], for data of this many variables.
pub fn count_planes(design: &Design, channels: usize) -> usize {
    let usual = if design.climatology_years > 0 { design.pred_length } else { 0 };
    2 + channels * design.input_length + usual
}

impl Windows {
    pub fn new(record: Record, design: Design) -> Self {
        let years = design.climatology_years;
        let climatology = (years > 0).then(|| Climatology::new(record.clone(), years));
        Self { record, design, climatology }
    }

    /// The same windows, with only the dates that a forecast from `start` is made of. No other
    /// date's file then has to be read.
    pub fn only_for(&self, start: Date) -> Self {
        let Record { series, channel } = &self.record;
        let first = match self.climatology {
            Some(_) => None,
            None => series.step().after(start, 1 - self.design.input_length as i64),
        };
        let series = series.only(|date| Some(date) >= first && date <= start);
        Self::new(Record { series, channel: *channel }, self.design.clone())
    }

    /// Says what the record lacks for a forecast from this start.
    pub fn check(&self, start: usize) -> Result<()> {
        let Design { input_length, pred_length, .. } = self.design;
        let (dates, unit) = (self.record.series.dates(), self.record.series.step().unit());
        ensure!(
            self.record.is_unbroken(start, input_length),
            "a forecast from {} takes the {input_length} {unit}s up to it, and some are absent or blank; --interpolate fills short gaps",
            dates[start]
        );
        ensure!(
            !self.record.series.is_interpolated(dates[start]),
            "a forecast can't start from {}, which is interpolated from a later {unit}",
            dates[start]
        );
        let Some(climatology) = &self.climatology else { return Ok(()) };
        for steps in 0..input_length + pred_length {
            let date = self.record.after(dates[start + 1 - input_length], steps)?;
            ensure!(
                climatology.has(date),
                "a forecast from {} takes the climatology of {date}, and the data has no earlier year of that",
                dates[start]
            );
        }
        Ok(())
    }

    pub fn at(&self, start: usize) -> Result<Window> {
        self.check(start)?;
        let Design { input_length, pred_length, .. } = self.design;
        let (record, dates) = (&self.record, self.record.series.dates());
        let known = (start + 1 - input_length..=start).rev();
        let fields = known.clone().map(|index| record.field(index)).collect::<Result<Vec<_>>>()?;
        let last =
            fields[1..].iter().fold(fields[0].clone(), |later, field| or_else(&later, field));
        let usual = |date| match &self.climatology {
            Some(climatology) => Ok(or_else(&*climatology.of(date)?, &last)),
            None => Ok::<_, Error>(last.clone()),
        };
        let mut departures = Vec::new();
        let mut others = Vec::new();
        for (index, field) in known.zip(&fields) {
            departures.push((field - usual(dates[index])?).mapv_into(or_zero));
            if record.series.channels() > 1 {
                let values = record.series.day(index)?.values;
                let channels =
                    (0..record.series.channels()).filter(|other| *other != record.channel);
                others.extend(channels.map(|channel| {
                    values.slice(s![channel, .., ..]).mapv(|value| 2.0 * value - 1.0)
                }));
            }
        }
        let baseline = (1..=pred_length)
            .map(|lead| Ok(usual(record.after(dates[start], lead)?)?.mapv_into(or_zero)))
            .collect::<Result<Vec<_>>>()?;
        if self.climatology.is_some() {
            others.extend(baseline.iter().map(|field| field * 2.0));
        } else {
            // The last field doesn't differ from itself.
            departures.rotate_left(1);
        }
        let season = TAU * dates[start].day_of_year() as f32 / 365.25;
        Ok(Window { last, baseline: stack(&baseline)?, departures, others, season })
    }

    /// The fields that follow a start, with NaN where they are flagged.
    pub fn truth(&self, start: usize) -> Result<Array3<f32>> {
        let fields = (1..=self.design.pred_length).map(|lead| self.record.field(start + lead));
        stack(&fields.collect::<Result<Vec<_>>>()?)
    }
}

impl Window {
    /// The regression's input, with differences in multiples of `unit`. The first is the latest departure.
    pub fn planes(&self, unit: f32) -> Result<Array3<f32>> {
        let departures = self.departures.iter().map(|field| field / unit);
        let last = [
            self.last.mapv(|value| 2.0 * or_zero(value)),
            self.last.mapv(|value| f32::from(!value.is_nan())),
        ];
        stack(&Vec::from_iter(departures.chain(last).chain(self.others.iter().cloned())))
    }
}
