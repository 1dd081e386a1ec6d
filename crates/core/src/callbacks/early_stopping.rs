use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::monitoring::{is_its_turn, monitored};
use crate::base::json::any_float;
use crate::base::notice::warn;
use crate::{Callback, Context, Effect, Mode, Result, Stateful, ensure};

/// Stops training when a metric no longer improves.
///
/// ```
/// let callback = nilas_core::EarlyStopping::new("val_loss").patience(10).min_delta(1e-4);
/// ```
#[derive(Clone, Debug)]
pub struct EarlyStopping {
    monitor: String,
    mode: Mode,
    min_delta: f64,
    patience: u32,
    strict: bool,
    check_finite: bool,
    stopping_threshold: Option<f64>,
    divergence_threshold: Option<f64>,
    check_on_train_epoch_end: Option<bool>,
    verbose: bool,
    state: State,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct State {
    #[serde(with = "any_float")]
    best_score: Option<f64>,
    wait_count: u32,
    /// The step of the value that it last checked.
    #[serde(default)]
    checked_step: Option<u64>,
    /// The metric and the mode that these are of.
    #[serde(default)]
    subject: Option<(String, String)>,
}

impl EarlyStopping {
    /// Stops after 3 checks in a row at which `monitor` hasn't fallen.
    pub fn new(monitor: impl Into<String>) -> Self {
        Self {
            monitor: monitor.into(),
            mode: Mode::Min,
            min_delta: 0.0,
            patience: 3,
            strict: true,
            check_finite: true,
            stopping_threshold: None,
            divergence_threshold: None,
            check_on_train_epoch_end: None,
            verbose: false,
            state: State::default(),
        }
    }

    setters! {
        /// Which way the metric improves.
        mode: Mode;
        /// An improvement must be more than this.
        min_delta: f64;
        /// The checks in a row without improvement at which it stops.
        patience: u32;
        /// Whether a metric that wasn't logged is an error, as it is by default.
        strict: bool;
        /// Whether it stops when the metric isn't finite, as it does by default.
        check_finite: bool;
        /// Stops as soon as the metric is better than this.
        stopping_threshold: f64;
        /// Stops as soon as the metric is worse than this.
        divergence_threshold: f64;
        /// Whether it checks after each training epoch or after each validation. By default it is
        /// the latter only when epochs are validated other than once each.
        check_on_train_epoch_end: bool;
        /// Whether it reports each check.
        verbose: bool;
    }

    fn check(&mut self, context: &mut Context, at_epoch_end: bool) -> Result<()> {
        if !is_its_turn(context, self.check_on_train_epoch_end, at_epoch_end) {
            return Ok(());
        }
        match monitored(context, "EarlyStopping", &self.monitor) {
            Ok(score) => {
                // A value that hasn't been logged anew says nothing about the steps since.
                let step = context.metric_step(&self.monitor);
                if step.is_none() || std::mem::replace(&mut self.state.checked_step, step) == step {
                    return Ok(());
                }
                if let Some(reason) = self.judge(score) {
                    context.request_stop(reason);
                }
                if self.verbose && context.rank() == 0 {
                    let name = &self.monitor;
                    let waited = self.state.wait_count;
                    tracing::info!("{name} is {score}; checks since it last improved: {waited}");
                }
            }
            Err(error) if self.strict => return Err(error),
            Err(error) => warn(error),
        }
        Ok(())
    }

    /// Why to stop, if it is time.
    fn judge(&mut self, score: f64) -> Option<String> {
        let name = &self.monitor;
        let mode = self.mode;
        let cost = self.mode.cost(score);
        if self.check_finite && !score.is_finite() {
            return Some(format!("{name} is {score}"));
        }
        if let Some(threshold) =
            self.stopping_threshold.filter(|&threshold| cost < mode.cost(threshold))
        {
            return Some(format!(
                "{name} is {score}, better than the stopping threshold {threshold}"
            ));
        }
        if let Some(threshold) =
            self.divergence_threshold.filter(|&threshold| cost > mode.cost(threshold))
        {
            return Some(format!(
                "{name} is {score}, worse than the divergence threshold {threshold}"
            ));
        }
        let best = self.state.best_score.unwrap_or(f64::NAN);
        if cost + self.min_delta < mode.cost(best) {
            self.state.best_score = Some(score);
            self.state.wait_count = 0;
            return None;
        }
        self.state.wait_count = self.state.wait_count.saturating_add(1);
        let waited = self.state.wait_count;
        (waited >= self.patience)
            .then(|| format!("{name} hasn't improved on {best} in {waited} checks"))
    }
}

impl<T> Callback<T> for EarlyStopping {
    fn monitors(&self) -> bool {
        true
    }

    fn effect(&self) -> Effect {
        Effect::Stopping(json!({
            "kind": "EarlyStopping",
            "monitor": self.monitor,
            "mode": self.mode.name(),
            "min_delta": self.min_delta,
            "patience": self.patience,
            "check_finite": self.check_finite,
            "stopping_threshold": self.stopping_threshold,
            "divergence_threshold": self.divergence_threshold,
            "check_on_train_epoch_end": self.check_on_train_epoch_end,
        }))
    }

    fn stateful(&mut self) -> Option<(&'static str, &mut dyn Stateful)> {
        Some(("EarlyStopping", self))
    }

    fn on_fit_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        if self.strict {
            context.require_metric(&self.monitor, "EarlyStopping");
        }
        ensure!(
            self.min_delta >= 0.0,
            "EarlyStopping's min_delta must be 0 or more, not {}",
            self.min_delta
        );
        self.state = State {
            subject: Some((self.monitor.clone(), self.mode.name().into())),
            ..State::default()
        };
        Ok(())
    }

    fn on_validation_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.check(context, false)
    }

    fn on_train_epoch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.check(context, true)
    }
}

impl Stateful for EarlyStopping {
    fn state(&self) -> Result<Value> {
        Ok(serde_json::to_value(&self.state)?)
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        let saved: State = serde_json::from_value(state)?;
        // Another metric's best is no mark to beat.
        if saved.subject.is_none() || saved.subject == self.state.subject {
            self.state = State { subject: self.state.subject.take(), ..saved };
        }
        Ok(())
    }
}
