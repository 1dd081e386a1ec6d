//! The usual field at each time of the year, as means over five days.

use ndarray::{Array2, Zip, s};
use nilas_models::{Date, Series};
use nilas_trainer::core::Result;

use crate::figure::unscaled;

const PENTADS: usize = 73;

/// A pentad that isn't needed is empty.
pub struct Climatology(Vec<Array2<f32>>);

fn pentad(date: Date) -> usize {
    ((date.day_of_year() as usize - 1) / 5).min(PENTADS - 1)
}

impl Climatology {
    /// From the days of `all` that aren't `judged`, if they cover the seasons. The text says which it was.
    pub fn new(all: &Series, judged: &Series, channel: usize) -> Result<(Self, String)> {
        let covered = |series: &Series| {
            let mut covered = [false; PENTADS];
            series.dates().iter().for_each(|date| covered[pentad(*date)] = true);
            covered
        };
        let others = all.only(|date| judged.dates().binary_search(&date).is_err());
        let needed = covered(judged);
        let is_apart =
            needed.iter().zip(covered(&others)).all(|(needed, covered)| covered || !needed);
        let source = if is_apart { &others } else { all }.only(|date| needed[pentad(date)]);
        let mut sums = needed
            .map(|needed| Array2::<(f32, f32)>::default(if needed { all.size() } else { [0; 2] }));
        for (index, date) in source.dates().iter().enumerate() {
            let day = source.day(index)?;
            let values = unscaled(
                &all.variables()[channel],
                day.values.slice(s![channel, .., ..]),
                day.valid.slice(s![channel, .., ..]),
            );
            Zip::from(&mut sums[pentad(*date)]).and(&values).for_each(|(sum, days), value| {
                if !value.is_nan() {
                    *sum += value;
                    *days += 1.0;
                }
            });
        }
        let dates = source.dates();
        let caveat = if is_apart {
            "none of which is judged"
        } else {
            "which include the judged ones, and that flatters it"
        };
        let origin = format!(
            "Climatology is each cell's mean at that time of the year, in spans of five days, over {} days from {} to {}, {caveat}.",
            dates.len(),
            dates[0],
            dates[dates.len() - 1]
        );
        // A cell that was never valid then is given the lowest value of its range.
        let lowest = all.variables()[channel].unscale(0.0);
        Ok((
            Self(
                sums.map(|sums| {
                    sums.mapv(|(sum, days)| if days > 0.0 { sum / days } else { lowest })
                })
                .into(),
            ),
            origin,
        ))
    }

    pub fn of(&self, date: Date) -> &Array2<f32> {
        &self.0[pentad(date)]
    }
}
