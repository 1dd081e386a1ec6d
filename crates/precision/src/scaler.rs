use nilas_core::{Error, NonFinite, Result, Stateful, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// High enough to lift any useful gradient into `f16`, and far from the end of `f32`.
const MAX_SCALE: f32 = (1u64 << 40) as f32;

/// PyTorch's `GradScaler`, with a floor and a ceiling.
///
/// Small gradients vanish in `f16`, so the loss is multiplied by a scale. The scale shrinks when a
/// gradient overflows, and grows after a long run of updates in which none did.
#[derive(Clone, Debug)]
pub struct LossScaler {
    init_scale: f32,
    growth_factor: f32,
    backoff_factor: f32,
    growth_interval: u32,
    min_scale: f32,
    state: State,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct State {
    scale: f32,
    clean_updates: u32,
}

impl Default for LossScaler {
    fn default() -> Self {
        Self::new()
    }
}

impl LossScaler {
    /// Starts at 65,536, halves on overflow down to 2^-10, and doubles after 2,000 clean updates.
    pub fn new() -> Self {
        let state = State { scale: 65536.0, clean_updates: 0 };
        Self {
            init_scale: state.scale,
            growth_factor: 2.0,
            backoff_factor: 0.5,
            growth_interval: 2000,
            min_scale: 1.0 / 1024.0,
            state,
        }
    }

    /// The first scale.
    pub fn init_scale(self, scale: f32) -> Self {
        Self { init_scale: scale, state: State { scale, clean_updates: 0 }, ..self }
    }

    /// What growth multiplies the scale by.
    pub fn growth_factor(self, growth_factor: f32) -> Self {
        Self { growth_factor, ..self }
    }

    /// What an overflow multiplies the scale by.
    pub fn backoff_factor(self, backoff_factor: f32) -> Self {
        Self { backoff_factor, ..self }
    }

    /// The clean updates in a row after which the scale grows.
    pub fn growth_interval(self, growth_interval: u32) -> Self {
        Self { growth_interval, ..self }
    }

    /// The floor. An overflow at this scale is an error, since scaling can't be its cause.
    pub fn min_scale(self, min_scale: f32) -> Self {
        Self { min_scale, ..self }
    }

    /// What to multiply the loss by, and to divide the gradients by.
    pub fn scale(&self) -> f32 {
        self.state.scale
    }

    /// Adjusts the scale after an update. One with a `fault` must have been skipped.
    pub fn record(&mut self, fault: Option<&NonFinite>) -> Result<()> {
        self.check()?;
        let scale = self.state.scale;
        if let Some(fault) = fault.filter(|_| scale <= self.min_scale) {
            return Err(Error::failed(format!(
                "{fault}, even at the lowest loss scale ({scale}); lower the learning rate, check \
                 the data, or try bf16-mixed"
            )));
        }
        self.state = self.state_after(fault.is_some());
        Ok(())
    }

    fn state_after(&self, is_skipped: bool) -> State {
        let State { scale, clean_updates } = self.state;
        if is_skipped {
            State { scale: (scale * self.backoff_factor).max(self.min_scale), clean_updates: 0 }
        } else if clean_updates.saturating_add(1) < self.growth_interval {
            State { scale, clean_updates: clean_updates + 1 }
        } else {
            State { scale: (scale * self.growth_factor).min(MAX_SCALE), clean_updates: 0 }
        }
    }

    /// If the coming update is applied, and if it is skipped.
    pub(crate) fn next_scales(&self) -> [f32; 2] {
        [false, true].map(|is_skipped| self.state_after(is_skipped).scale)
    }

    pub(crate) fn settings(&self) -> Value {
        serde_json::json!({
            "init_scale": self.init_scale,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "min_scale": self.min_scale,
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        let scale = self.state.scale;
        let floor = self.min_scale;
        ensure!(
            floor > 0.0 && (floor..=MAX_SCALE).contains(&scale),
            "the loss scale must be from a min_scale above 0 up to 2^40; it is {scale}, and min_scale is {floor}"
        );
        let growth = self.growth_factor;
        let backoff = self.backoff_factor;
        ensure!(growth >= 1.0, "the loss scaler's growth_factor must be at least 1, not {growth}");
        ensure!(
            backoff > 0.0 && backoff < 1.0,
            "the loss scaler's backoff_factor must be between 0 and 1, not {backoff}"
        );
        Ok(())
    }
}

impl Stateful for LossScaler {
    fn state(&self) -> Result<Value> {
        Ok(serde_json::to_value(&self.state)?)
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        let restored = Self { state: serde_json::from_value(state)?, ..self.clone() };
        restored.check()?;
        *self = restored;
        Ok(())
    }
}
