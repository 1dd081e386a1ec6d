//! The measures of an ensemble against the truth. A single field is an ensemble of one.

use std::ops::AddAssign;

use nilas_models::Ensemble;

/// Sums over cells and dates.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    cells: f64,
    error: f64,
    absolute: f64,
    squared: f64,
    crps: f64,
    brier: f64,
    variance: f64,
    misplaced_area: f64,
}

/// Each has NaN if no cell counted.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Scores {
    pub rmse: f64,
    pub mae: f64,
    pub bias: f64,
    pub crps: f64,
    /// Scaled so that it equals the RMSE where the truth is like one more member.
    pub spread: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub brier: Option<f64>,
    /// The integrated ice-edge error, as a mean over the dates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iiee: Option<f64>,
}

impl Sums {
    /// Of one cell. It sorts the members.
    pub fn of(members: &mut [f32], truth: f32, area: f32) -> Self {
        members.sort_unstable_by(f32::total_cmp);
        let count = members.len() as f64;
        let mean_of = |term: &dyn Fn(usize, f64) -> f64| {
            members
                .iter()
                .enumerate()
                .map(|(rank, member)| term(rank, f64::from(*member)))
                .sum::<f64>()
                / count
        };
        let has_ice = |value: f64| value >= f64::from(Ensemble::ICE_EDGE);
        let (truth, mean) = (f64::from(truth), mean_of(&|_, member| member));
        // Half the mean distance between two members, from their order.
        let within = mean_of(&|rank, member| member * (2.0 * rank as f64 + 1.0 - count) / count);
        let probability = mean_of(&|_, member| has_ice(member).into());
        Self {
            cells: 1.0,
            error: mean - truth,
            absolute: (mean - truth).abs(),
            squared: (mean - truth).powi(2),
            crps: mean_of(&|_, member| (member - truth).abs()) - within,
            brier: (probability - f64::from(has_ice(truth))).powi(2),
            variance: mean_of(&|_, member| (member - mean).powi(2)) * (count + 1.0)
                / (count - 1.0).max(1.0),
            misplaced_area: if has_ice(mean) == has_ice(truth) { 0.0 } else { area.into() },
        }
    }

    pub fn rmse(&self) -> f64 {
        (self.squared / self.cells).sqrt()
    }

    pub fn scores(&self, dates: usize, is_concentration: bool) -> Scores {
        Scores {
            rmse: self.rmse(),
            mae: self.absolute / self.cells,
            bias: self.error / self.cells,
            crps: self.crps / self.cells,
            spread: (self.variance / self.cells).sqrt(),
            brier: is_concentration.then_some(self.brier / self.cells),
            iiee: is_concentration.then_some(self.misplaced_area / dates as f64),
        }
    }
}

impl AddAssign for Sums {
    fn add_assign(&mut self, other: Self) {
        self.cells += other.cells;
        self.error += other.error;
        self.absolute += other.absolute;
        self.squared += other.squared;
        self.crps += other.crps;
        self.brier += other.brier;
        self.variance += other.variance;
        self.misplaced_area += other.misplaced_area;
    }
}
