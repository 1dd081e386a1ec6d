use serde_json::{Value, json};

use super::schedule::{Rates, Schedule};
use crate::{Error, Result, ensure};

/// The shape of a rise or a fall.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Anneal {
    /// Half a cosine.
    #[default]
    Cos,
    /// A straight line.
    Linear,
}

/// PyTorch's `OneCycleLR`: the rate rises to a peak and falls far below its start, and the momentum
/// does the opposite. The trainer supplies the length.
///
/// `max_lr` is the main optimizer's peak. Each group peaks in proportion to its own rate, as with a
/// list for PyTorch's `max_lr`. If the main rate is 0, `max_lr` is the fastest group's peak.
#[derive(Clone, Copy, Debug)]
pub struct OneCycle {
    max_lr: f64,
    total_steps: Option<u64>,
    planned_steps: u64,
    pct_start: f64,
    anneal: Anneal,
    momentum: Option<(f64, f64)>,
    div_factor: f64,
    final_div_factor: f64,
    three_phase: bool,
}

impl OneCycle {
    /// With PyTorch's defaults.
    pub fn new(max_lr: f64) -> Self {
        Self {
            max_lr,
            total_steps: None,
            planned_steps: 1,
            pct_start: 0.3,
            anneal: Anneal::Cos,
            momentum: Some((0.85, 0.95)),
            div_factor: 25.0,
            final_div_factor: 1e4,
            three_phase: false,
        }
    }

    /// The length, for a run whose own can't be known. Where it can, any other is an error.
    pub fn total_steps(self, steps: u64) -> Self {
        Self { total_steps: Some(steps), ..self }
    }

    /// The part of the run in which the rate rises; 0.3 by default.
    pub fn pct_start(self, pct_start: f64) -> Self {
        Self { pct_start, ..self }
    }

    /// The shape of each phase.
    pub fn anneal_strategy(self, anneal: Anneal) -> Self {
        Self { anneal, ..self }
    }

    /// The momentum at the peak and at the ends, by default 0.85 and 0.95. `None` leaves it alone.
    pub fn cycle_momentum(self, base_and_max: Option<(f64, f64)>) -> Self {
        Self { momentum: base_and_max, ..self }
    }

    /// The peak over the first rate; 25 by default.
    pub fn div_factor(self, div_factor: f64) -> Self {
        Self { div_factor, ..self }
    }

    /// The first rate over the last; 10,000 by default.
    pub fn final_div_factor(self, final_div_factor: f64) -> Self {
        Self { final_div_factor, ..self }
    }

    /// Whether the rate falls back to its start as fast as it rose, before it sinks to the end.
    pub fn three_phase(self, three_phase: bool) -> Self {
        Self { three_phase, ..self }
    }
}

impl Schedule for OneCycle {
    fn prepare(&mut self, planned_steps: Option<u64>) -> Result<()> {
        for (name, value) in [
            ("max_lr", self.max_lr),
            ("div_factor", self.div_factor),
            ("final_div_factor", self.final_div_factor),
        ] {
            ensure!(
                value > 0.0 && value.is_finite(),
                "OneCycle's {name} must be above 0, not {value}"
            );
        }
        let most = if self.three_phase { 0.5 } else { 1.0 };
        ensure!(
            (0.0..=most).contains(&self.pct_start),
            "OneCycle's pct_start must be from 0 to {most}, not {}",
            self.pct_start
        );
        if let (Some(given), Some(planned)) = (self.total_steps, planned_steps) {
            ensure!(
                given == planned,
                "OneCycle's total_steps is {given}, but this run makes {planned} updates; leave it \
                 out and the trainer supplies it"
            );
        }
        self.planned_steps = self.total_steps.or(planned_steps).ok_or_else(|| {
            Error::invalid("OneCycle needs the run's length, which isn't known: set max_steps, or its total_steps")
        })?;
        Ok(())
    }

    fn settings(&self) -> Option<Value> {
        Some(json!({
            "kind": "OneCycle",
            "max_lr": self.max_lr,
            "total_steps": self.total_steps,
            "pct_start": self.pct_start,
            "anneal_strategy": match self.anneal {
                Anneal::Cos => "cos",
                Anneal::Linear => "linear",
            },
            "cycle_momentum": self.momentum,
            "div_factor": self.div_factor,
            "final_div_factor": self.final_div_factor,
            "three_phase": self.three_phase,
        }))
    }

    fn rates(&mut self, applied: u64, _: f64) -> Rates {
        let total = self.total_steps.unwrap_or(self.planned_steps).max(1) as f64;
        let first_lr = self.max_lr / self.div_factor;
        let step = (applied as f64).min(total - 1.0);
        let (low, high) = self.momentum.unwrap_or_default();
        // Step, rate and momentum at each turning point.
        let start = (0.0, first_lr, high);
        let peak = (self.pct_start * total - 1.0, self.max_lr, low);
        let back = (2.0 * peak.0, first_lr, high);
        let end = (total - 1.0, first_lr / self.final_div_factor, high);
        let (from, to) = match (step <= peak.0, self.three_phase) {
            (true, _) => (start, peak),
            (false, true) if step <= back.0 => (peak, back),
            (false, true) => (back, end),
            (false, false) => (peak, end),
        };
        let done = if to.0 > from.0 { (step - from.0) / (to.0 - from.0) } else { 1.0 };
        let left = match self.anneal {
            Anneal::Cos => (1.0 + (std::f64::consts::PI * done).cos()) / 2.0,
            Anneal::Linear => 1.0 - done,
        };
        Rates {
            lr: to.1 + (from.1 - to.1) * left,
            momentum: self.momentum.map(|_| to.2 + (from.2 - to.2) * left),
        }
    }
}
