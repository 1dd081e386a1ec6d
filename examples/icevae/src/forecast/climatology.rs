//! The usual field on a date: the mean at that time of the year over the years before it.

use std::num::NonZero;
use std::sync::{Arc, Mutex, PoisonError};

use lru::LruCache;
use ndarray::{Array2, Zip};
use nilas_models::{Date, Step};
use nilas_trainer::core::Result;

use super::{DAYS_OF_CLIMATOLOGY, Record};

const CACHE_BYTES: usize = 256 << 20;

pub struct Climatology {
    record: Record,
    years: usize,
    cache: Mutex<LruCache<Date, Arc<Array2<f32>>>>,
}

impl Climatology {
    pub fn new(record: Record, years: usize) -> Self {
        let [rows, columns] = record.series.size();
        let fields = (CACHE_BYTES / (4 * rows * columns)).min(4096);
        let cache = LruCache::new(NonZero::new(fields).unwrap_or(NonZero::<usize>::MIN));
        Self { record, years, cache: Mutex::new(cache) }
    }

    /// The places in the record of the fields that make the mean.
    fn sources(&self, date: Date) -> impl Iterator<Item = usize> {
        let step = self.record.series.step();
        let (steps_in_a_year, reach) = match step {
            Step::Month => (12.0, 0),
            Step::Day360 => (360.0, DAYS_OF_CLIMATOLOGY / 2),
            Step::NoLeapDay => (365.0, DAYS_OF_CLIMATOLOGY / 2),
            _ => (365.2425, DAYS_OF_CLIMATOLOGY / 2),
        };
        (1..=self.years)
            .map(move |years| (years as f64 * steps_in_a_year).round() as i64)
            .flat_map(move |back| -back - reach..=-back + reach)
            .filter_map(move |steps| self.record.index(step.after(date, steps)?))
    }

    pub fn has(&self, date: Date) -> bool {
        self.sources(date).next().is_some()
    }

    /// Scaled as the model sees it, with NaN for a cell that was never valid then.
    pub fn of(&self, date: Date) -> Result<Arc<Array2<f32>>> {
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(mean) = cache().get(&date) {
            return Ok(Arc::clone(mean));
        }
        let mut sums = Array2::<(f32, f32)>::default(self.record.series.size());
        for index in self.sources(date) {
            Zip::from(&mut sums).and(&self.record.field(index)?).for_each(|(sum, count), value| {
                if !value.is_nan() {
                    *sum += value;
                    *count += 1.0;
                }
            });
        }
        let mean = Arc::new(sums.mapv(|(sum, count)| sum / count));
        cache().put(date, Arc::clone(&mean));
        Ok(mean)
    }
}
