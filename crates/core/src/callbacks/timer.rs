use std::time::Duration;

use crate::{Callback, Context, Effect, Interval, Result};

/// Stops training once it has taken a given time, and logs `elapsed_s` after each epoch.
///
/// ```
/// use nilas_core::{Interval, Timer};
///
/// let callback = Timer::new(std::time::Duration::from_secs(12 * 3600)).interval(Interval::Epoch);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Timer {
    duration: Option<Duration>,
    interval: Interval,
}

impl Timer {
    /// With `None`, it only logs.
    pub fn new(duration: impl Into<Option<Duration>>) -> Self {
        Self { duration: duration.into(), interval: Interval::Step }
    }

    setters! {
        /// Whether it stops after any step, as it does by default, or only after a whole epoch.
        interval: Interval;
    }

    fn check(&self, context: &mut Context, at: Interval) {
        if let Some(limit) =
            self.duration.filter(|&limit| at == self.interval && context.elapsed() >= limit)
        {
            context.request_stop(format!("the timer's {limit:?} have passed"));
        }
    }
}

impl<T> Callback<T> for Timer {
    fn effect(&self) -> Effect {
        self.duration.map_or(Effect::None, |limit| {
            let whole_epochs = self.interval == Interval::Epoch;
            Effect::Stopping(serde_json::json!({ "kind": "Timer", "seconds": limit.as_secs_f64(), "whole epochs": whole_epochs }))
        })
    }

    fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.check(context, Interval::Step);
        Ok(())
    }

    fn on_train_epoch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        context.log("elapsed_s", context.elapsed().as_secs_f64());
        self.check(context, Interval::Epoch);
        Ok(())
    }
}
