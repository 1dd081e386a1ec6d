//! The usual field at each time of the year: the mean of a month, or of five days, in other years.
//!
//! A day's own year is always left out. Its neighbours are so like it that a mean which included
//! them would have seen the answer.

use std::collections::BTreeMap;

use ndarray::{Array2, Zip, s};
use nilas_models::{Date, Series, Step};
use nilas_trainer::core::Result;

use crate::figure::unscaled;

const PENTADS: u32 = 73;

/// Each cell's sum, and the number of days on which it was valid.
type Sums = Array2<(f32, f32)>;

pub struct Climatology {
    series: Series,
    channel: usize,
    seasons: BTreeMap<u32, Season>,
    /// Whether it has to draw on judged days, of other years.
    uses_judged_days: bool,
}

/// One time of the year.
struct Season {
    /// The days that it is made of, as indices into the series.
    days: Vec<usize>,
    sums: Sums,
}

fn season_of(step: Step, date: Date) -> u32 {
    match step {
        Step::Month => date.month(),
        _ => ((date.day_of_year() - 1) / 5).min(PENTADS - 1),
    }
}

impl Climatology {
    /// Each time of the year comes from the days of `all` that aren't `judged`, if those are enough.
    pub fn new(all: &Series, judged: &Series, channel: usize) -> Result<Self> {
        let (dates, step) = (all.dates(), all.step());
        let mut judged_by_season = BTreeMap::<_, Vec<_>>::new();
        for date in judged.dates() {
            judged_by_season.entry(season_of(step, *date)).or_default().push(*date);
        }
        let mut climatology = Self {
            series: all.clone(),
            channel,
            seasons: BTreeMap::new(),
            uses_judged_days: false,
        };
        for (season, judged) in judged_by_season {
            let mut days: Vec<_> =
                (0..dates.len()).filter(|day| season_of(step, dates[*day]) == season).collect();
            let others = days.iter().copied().filter(|day| !judged.contains(&dates[*day]));
            let others: Vec<_> = others.collect();
            let has_other_year =
                |date: &Date| others.iter().any(|day| dates[*day].year() != date.year());
            if judged.iter().all(has_other_year) {
                days = others;
            } else {
                climatology.uses_judged_days |= judged[0].year() != judged[judged.len() - 1].year();
            }
            let sums = climatology.sum(&days)?;
            climatology.seasons.insert(season, Season { days, sums });
        }
        Ok(climatology)
    }

    fn sum(&self, days: &[usize]) -> Result<Sums> {
        let mut sums = Sums::default(self.series.size());
        for &index in days {
            let day = self.series.day(index)?;
            let values = unscaled(
                &self.series.variables()[self.channel],
                day.values.slice(s![self.channel, .., ..]),
                day.valid.slice(s![self.channel, .., ..]),
            );
            Zip::from(&mut sums).and(&values).for_each(|(sum, days), value| {
                if !value.is_nan() {
                    *sum += value;
                    *days += 1.0;
                }
            });
        }
        Ok(sums)
    }

    /// The usual field on a judged date, or `None` if the data has no other year of it.
    pub fn of(&self, date: Date) -> Result<Option<Array2<f32>>> {
        let season = &self.seasons[&season_of(self.series.step(), date)];
        let is_of_own_year = |day: &usize| self.series.dates()[*day].year() == date.year();
        let own_year: Vec<_> = season.days.iter().copied().filter(is_of_own_year).collect();
        if own_year.len() == season.days.len() {
            return Ok(None);
        }
        // A cell that was never valid then is given the lowest value of its range.
        let lowest = self.series.variables()[self.channel].unscale(0.0);
        let mean = |all: &(f32, f32), own: &(f32, f32)| {
            if all.1 > own.1 { (all.0 - own.0) / (all.1 - own.1) } else { lowest }
        };
        Ok(Some(Zip::from(&season.sums).and(&self.sum(&own_year)?).map_collect(mean)))
    }

    /// Says in a sentence or two where it comes from.
    pub fn describe(&self) -> String {
        let span = if self.series.step() == Step::Month { "a month" } else { "five days" };
        let source = match self.uses_judged_days {
            true => {
                "Where the days that aren't judged don't cover a time of the year, the judged days of the other years are used."
            }
            false => "No judged day is part of it.",
        };
        format!(
            "Climatology is each cell's mean at that time of the year, in spans of {span}, over years other than the day's own. {source}"
        )
    }
}
