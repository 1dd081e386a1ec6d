//! Measures of a map against the truth, in which NaN is a cell that doesn't count.

use std::ops::AddAssign;

use ndarray::{Array2, Zip};
use nilas_models::Ensemble;

const EDGE: f32 = Ensemble::ICE_EDGE;

/// The area of the cells that have at least 15% ice.
pub fn extent(concentration: &Array2<f32>, areas: &Array2<f32>) -> f64 {
    Zip::from(concentration)
        .and(areas)
        .fold(0.0, |sum, &cell, &area| if cell >= EDGE { sum + f64::from(area) } else { sum })
}

#[derive(Clone, Copy, Default)]
pub struct Errors {
    cells: f64,
    absolute: f64,
    squared: f64,
}

impl Errors {
    pub fn of(truth: &Array2<f32>, guess: &Array2<f32>) -> Self {
        let mut sums = Self::default();
        for error in truth
            .iter()
            .zip(guess)
            .filter(|(truth, _)| !truth.is_nan())
            .map(|(truth, guess)| f64::from(guess - truth))
        {
            sums += Self { cells: 1.0, absolute: error.abs(), squared: error * error };
        }
        sums
    }

    pub fn mae(&self) -> f64 {
        self.absolute / self.cells
    }

    pub fn rmse(&self) -> f64 {
        (self.squared / self.cells).sqrt()
    }
}

impl AddAssign for Errors {
    fn add_assign(&mut self, other: Self) {
        self.cells = self.cells + other.cells;
        self.absolute = self.absolute + other.absolute;
        self.squared = self.squared + other.squared;
    }
}

/// Of one day, or of several: errors over all their cells, and areas as daily means.
#[derive(Clone, Copy, Default)]
pub struct Scores {
    pub errors: Errors,
    pub true_extent: f64,
    pub extent: f64,
    /// The integrated ice-edge error: the area where only one of the two has ice.
    pub iiee: f64,
}

impl Scores {
    /// The scores of a day that has no climatology. Every measure of it is NaN.
    pub const UNKNOWN: Self = Self {
        errors: Errors { cells: 0.0, absolute: 0.0, squared: 0.0 },
        true_extent: f64::NAN,
        extent: f64::NAN,
        iiee: f64::NAN,
    };

    pub fn is_known(&self) -> bool {
        !self.extent.is_nan()
    }

    pub fn of(
        truth: &Array2<f32>,
        guess: &Array2<f32>,
        areas: &Array2<f32>,
        pole_hole: f64,
    ) -> Self {
        let area_where = |holds: fn(bool, bool) -> bool| {
            let counted = Zip::from(truth).and(guess).map_collect(|&truth, &guess| {
                f32::from(!truth.is_nan() && holds(truth >= EDGE, guess >= EDGE))
            });
            extent(&counted, areas)
        };
        Self {
            errors: Errors::of(truth, guess),
            true_extent: extent(truth, areas) + pole_hole,
            extent: area_where(|_, guess| guess) + pole_hole,
            iiee: area_where(|truth, guess| truth != guess),
        }
    }

    /// The model's scores are over all the days, and climatology's over those that it has.
    pub fn total(days: &[[Self; 2]]) -> [Self; 2] {
        [0, 1].map(|source| {
            let scored: Vec<_> =
                days.iter().map(|day| day[source]).filter(Self::is_known).collect();
            let mut total = if scored.is_empty() { Self::UNKNOWN } else { Self::default() };
            let count = scored.len() as f64;
            for day in scored {
                total.errors += day.errors;
                total.true_extent += day.true_extent / count;
                total.extent += day.extent / count;
                total.iiee += day.iiee / count;
            }
            total
        })
    }
}
