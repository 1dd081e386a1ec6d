//! The forecasts that take no model.

use ndarray::{Array2, Zip};
use nilas_models::Step;
use nilas_trainer::core::Result;

use super::Case;
use crate::evaluate::caution;
use crate::forecast::{Climatology, DAYS_OF_CLIMATOLOGY, Record};

const CLIMATOLOGY_YEARS: usize = 10;

pub struct Baselines<'a> {
    record: &'a Record,
    /// With the share of an anomaly that is left at each lead.
    climatology: Option<(Climatology, Vec<f32>)>,
    pub notes: Vec<String>,
}

impl<'a> Baselines<'a> {
    /// All methods are scored on the same forecasts. So this removes the few `cases` that have no
    /// climatology, or, if those are most of them, does without the methods that need it.
    pub fn new(record: &'a Record, cases: &mut Vec<Case>, leads: usize) -> Result<Self> {
        let climatology = Climatology::new(record.clone(), CLIMATOLOGY_YEARS);
        let dates = record.series.dates();
        let date_without_climatology = |case: &Case| {
            let needed =
                [case.start].into_iter().chain(case.truths.iter().map(|(_, index)| *index));
            needed.map(|index| dates[index]).find(|date| !climatology.has(*date))
        };
        let lacking: Vec<_> = cases.iter().filter_map(date_without_climatology).collect();
        let mut notes = Vec::new();
        if 2 * lacking.len() > cases.len() {
            caution(
                &mut notes,
                format!(
                    "Climatology and damped anomaly persistence are left out, since the data has no year before {} of the {} start dates.",
                    lacking.len(),
                    cases.len()
                ),
            );
            return Ok(Self { record, climatology: None, notes });
        }
        if let Some(last) = lacking.last() {
            caution(
                &mut notes,
                format!(
                    "{} start dates are left out for every method, since the data has no year before them for a climatology; the last is near {last}.",
                    lacking.len()
                ),
            );
            cases.retain(|case| date_without_climatology(case).is_none());
        }
        let anomaly = |index| {
            Ok::<_, nilas_trainer::core::Error>(
                record.field(index)? - &*climatology.of(dates[index])?,
            )
        };
        let mut sums = vec![[0.0; 2]; leads];
        for case in cases.iter() {
            let known = anomaly(case.start)?;
            for &(lead, index) in &case.truths {
                for (known, later) in known
                    .iter()
                    .zip(anomaly(index)?)
                    .filter(|(known, later)| !(*known + later).is_nan())
                {
                    sums[lead][0] += f64::from(known * later);
                    sums[lead][1] += f64::from(known * known);
                }
            }
        }
        let shares: Vec<_> = sums
            .iter()
            .map(|[product, square]| if *square > 0.0 { (product / square) as f32 } else { 0.0 })
            .collect();
        let span = match record.series.step() {
            Step::Month => "the same month".to_owned(),
            _ => format!("{DAYS_OF_CLIMATOLOGY} days around the same date"),
        };
        notes.push(format!(
            "Climatology is the mean of {span} in up to {CLIMATOLOGY_YEARS} earlier years. Damped anomaly persistence adds to it a share of the last anomaly: {}, by lead. The shares are fitted to the scored dates, which favours it.",
            Vec::from_iter(shares.iter().map(|share| format!("{share:.2}"))).join(", ")
        ));
        Ok(Self { record, climatology: Some((climatology, shares)), notes })
    }

    pub fn count(&self) -> usize {
        if self.climatology.is_some() { 3 } else { 1 }
    }

    /// In the variable's units: persistence, damped anomaly persistence and climatology. For a cell that
    /// was never valid in earlier years, all three persist.
    pub fn forecasts(&self, start: usize, lead: usize, target: usize) -> Result<Vec<Array2<f32>>> {
        let (dates, variable) = (self.record.series.dates(), self.record.variable());
        let last = self.record.field(start)?;
        let mut fields = vec![last.clone()];
        if let Some((climatology, shares)) = &self.climatology {
            let [before, usual] = [climatology.of(dates[start])?, climatology.of(dates[target])?];
            let with_share = |share: f32| {
                Zip::from(&last).and(&*before).and(&*usual).map_collect(|&last, &before, &usual| {
                    match (usual.is_nan(), before.is_nan()) {
                        (true, _) => last,
                        (_, true) => usual,
                        _ => usual + share * (last - before),
                    }
                })
            };
            fields.extend([with_share(shares[lead]), with_share(0.0)]);
        }
        let [least, most] =
            if variable.full_cover.is_some() { [0.0, 1.0] } else { [f32::MIN, f32::MAX] };
        Ok(fields
            .into_iter()
            .map(|field| field.mapv_into(|value| variable.unscale(value).clamp(least, most)))
            .collect())
    }
}
