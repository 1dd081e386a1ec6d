//! A series, looked up by date.

use ndarray::{Array2, Zip};
use nilas_models::{Date, Series, Variable};
use nilas_trainer::core::{Error, Result};

#[derive(Clone, Debug)]
pub struct Record {
    pub series: Series,
    /// The place of the variable that is forecast.
    pub channel: usize,
}

impl Record {
    pub fn variable(&self) -> &Variable {
        &self.series.variables()[self.channel]
    }

    pub fn index(&self, date: Date) -> Option<usize> {
        self.series.dates().binary_search(&date).ok()
    }

    pub fn after(&self, date: Date, steps: usize) -> Result<Date> {
        let later = self.series.step().after(date, steps as i64);
        later.ok_or_else(|| Error::invalid("the forecast ends after the year 9999"))
    }

    /// Whether the `count` dates that end with the `last`-th have no gap.
    pub fn is_unbroken(&self, last: usize, count: usize) -> bool {
        let dates = self.series.dates();
        last < dates.len()
            && (last + 1).checked_sub(count).is_some_and(|first| {
                self.series.step().between(dates[first], dates[last]) == count as i64 - 1
            })
    }

    /// The variable that is forecast, scaled as the model sees it, with NaN where it is flagged.
    pub fn field(&self, index: usize) -> Result<Array2<f32>> {
        let day = self.series.day(index)?;
        let (values, valid) = (
            day.values.index_axis(ndarray::Axis(0), self.channel),
            day.valid.index_axis(ndarray::Axis(0), self.channel),
        );
        Ok(Zip::from(values)
            .and(valid)
            .map_collect(|&value, &valid| if valid { value } else { f32::NAN }))
    }
}
