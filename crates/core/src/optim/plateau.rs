use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::schedule::{Rates, Schedule};
use crate::{Metrics, Mode, Result, Stateful, ensure};

/// PyTorch's `ReduceLROnPlateau`: lowers the rate when a metric has stopped improving. It checks
/// after each validation or epoch that has logged the metric.
#[derive(Clone, Debug)]
pub struct Plateau {
    monitor: String,
    mode: Mode,
    factor: f64,
    patience: u32,
    threshold: f64,
    cooldown: u32,
    min_lr: f64,
    state: State,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct State {
    best: Option<f64>,
    bad_checks: u32,
    cooling: u32,
    reductions: u32,
}

impl Plateau {
    /// With PyTorch's defaults: a tenth of the rate after more than 10 checks without a fall.
    pub fn new(monitor: impl Into<String>) -> Self {
        Self {
            monitor: monitor.into(),
            mode: Mode::Min,
            factor: 0.1,
            patience: 10,
            threshold: 1e-4,
            cooldown: 0,
            min_lr: 0.0,
            state: State::default(),
        }
    }

    setters! {
        /// Which way the metric improves.
        mode: Mode;
        /// What each reduction multiplies the rate by.
        factor: f64;
        /// The checks in a row without improvement that are tolerated.
        patience: u32;
        /// An improvement must be more than this part of the best value; 1e-4 by default.
        threshold: f64;
        /// The checks after a reduction that don't count.
        cooldown: u32;
        /// No group's rate is reduced below this.
        min_lr: f64;
    }
}

impl Schedule for Plateau {
    fn prepare(&mut self, _: Option<u64>) -> Result<()> {
        let factor = self.factor;
        ensure!(
            factor > 0.0 && factor < 1.0,
            "Plateau's factor must be between 0 and 1, not {factor}"
        );
        Ok(())
    }

    fn rates(&mut self, _: u64, lr: f64) -> Rates {
        Rates::new((lr * self.factor.powf(self.state.reductions.into())).max(self.min_lr.min(lr)))
    }

    fn group_rates(&mut self, ticks: u64, lrs: &[f64]) -> Vec<Rates> {
        lrs.iter().map(|&lr| self.rates(ticks, lr)).collect()
    }

    fn settings(&self) -> Option<Value> {
        Some(json!({
            "kind": "Plateau",
            "monitor": self.monitor,
            "mode": self.mode.name(),
            "factor": self.factor,
            "patience": self.patience,
            "threshold": self.threshold,
            "cooldown": self.cooldown,
            "min_lr": self.min_lr,
        }))
    }

    fn monitor(&self) -> Option<&str> {
        Some(&self.monitor)
    }

    fn observe(&mut self, metrics: &Metrics) {
        let Some(&score) = metrics.get(&self.monitor) else { return };
        let state = &mut self.state;
        let mode = self.mode;
        let bar = |best: f64| mode.cost(best) - self.threshold * best.abs();
        if score.is_finite() && state.best.is_none_or(|best| mode.cost(score) < bar(best)) {
            state.best = Some(score);
            state.bad_checks = 0;
        } else {
            state.bad_checks += 1;
        }
        if state.cooling > 0 {
            state.cooling -= 1;
            state.bad_checks = 0;
        }
        if state.bad_checks > self.patience {
            state.cooling = self.cooldown;
            state.bad_checks = 0;
            state.reductions += 1;
        }
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        Some(self)
    }
}

impl Stateful for Plateau {
    fn state(&self) -> Result<Value> {
        Ok(serde_json::to_value(&self.state)?)
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        self.state = serde_json::from_value(state)?;
        Ok(())
    }
}
