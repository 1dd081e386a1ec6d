//! Callbacks that log what the run itself is doing.

use std::time::Instant;

use crate::{Callback, Context, Reduction, Result, Stateful, ensure, gpu};

/// Logs each optimizer's learning rate: `lr`, with `-name` for a named optimizer and `/groupN`
/// for its groups.
#[derive(Clone, Copy, Debug, Default)]
pub struct LearningRateMonitor {
    log_momentum: bool,
}

impl LearningRateMonitor {
    /// The callback.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Whether the momentum or first beta is logged too, with `-momentum`.
        log_momentum: bool;
    }
}

impl<T> Callback<T> for LearningRateMonitor {
    fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        for (optimizer, groups) in context.all_rates() {
            for (group, rates) in groups.into_iter().enumerate() {
                let mut name =
                    if optimizer.is_empty() { "lr".to_owned() } else { format!("lr-{optimizer}") };
                if group > 0 {
                    name += &format!("/group{group}");
                }
                context.log(&name, rates.lr).reduce_fx(Reduction::Max);
                if let Some(momentum) = rates.momentum.filter(|_| self.log_momentum) {
                    context.log(&format!("{name}-momentum"), momentum).reduce_fx(Reduction::Max);
                }
            }
        }
        Ok(())
    }
}

/// Logs `samples_per_sec` over all ranks and `steps_per_sec`, each over the last 100 steps of
/// the epoch, less the time spent validating.
#[derive(Clone, Debug, Default)]
pub struct ThroughputMonitor {
    /// When each recent step ended, and the samples by then.
    marks: std::collections::VecDeque<(Instant, u64)>,
}

impl ThroughputMonitor {
    /// The callback.
    pub fn new() -> Self {
        Self::default()
    }

    fn restart(&mut self, context: &Context) -> Result<()> {
        self.marks = [(Instant::now(), context.progress().samples)].into();
        Ok(())
    }
}

/// Nothing that it sets at an epoch's start needs to outlast a resume.
impl Stateful for ThroughputMonitor {}

impl<T> Callback<T> for ThroughputMonitor {
    fn stateful(&mut self) -> Option<(&'static str, &mut dyn Stateful)> {
        Some(("ThroughputMonitor", self))
    }

    fn on_train_epoch_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.restart(context)
    }

    fn on_validation_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.restart(context)
    }

    fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        const WINDOW: usize = 100;
        let now = Instant::now();
        let samples = context.progress().samples;
        if let Some(&(start, earlier)) = self.marks.front() {
            let seconds = (now - start).as_secs_f64();
            context.log("samples_per_sec", (samples - earlier) as f64 / seconds);
            context.log("steps_per_sec", self.marks.len() as f64 / seconds);
        }
        self.marks.push_back((now, samples));
        self.marks.drain(..self.marks.len().saturating_sub(WINDOW));
        Ok(())
    }
}

/// Logs after each epoch the most memory that any rank holds, in GiB: `memory/host` where the
/// system tells, and on a GPU `memory/device_peak` and `memory/device_reserved`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct DeviceStatsMonitor;

impl DeviceStatsMonitor {
    /// The callback.
    pub fn new() -> Self {
        Self
    }
}

fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// Nothing that it sets at an epoch's start needs to outlast a resume.
impl Stateful for DeviceStatsMonitor {}

impl<T> Callback<T> for DeviceStatsMonitor {
    fn stateful(&mut self) -> Option<(&'static str, &mut dyn Stateful)> {
        Some(("DeviceStatsMonitor", self))
    }

    fn on_train_epoch_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        Ok(gpu::reset_memory_peak(context.device())?)
    }

    fn on_train_epoch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        let device = gpu::memory(context.device())?;
        for (name, bytes) in [
            ("memory/host", resident_bytes()),
            ("memory/device_peak", device.map(|memory| memory.peak)),
            ("memory/device_reserved", device.map(|memory| memory.reserved)),
        ] {
            if let Some(bytes) = bytes {
                context.log(name, bytes as f64 / f64::from(1 << 30)).reduce_fx(Reduction::Max);
            }
        }
        Ok(())
    }
}

/// Logs the norm of each parameter's gradient as `grad_2.0_norm/<path>`, and of all together as
/// `grad_2.0_norm_total`, as Lightning's `grad_norm` names them.
#[derive(Clone, Debug)]
pub struct GradientNormMonitor {
    every_n_steps: u64,
}

impl Default for GradientNormMonitor {
    fn default() -> Self {
        Self { every_n_steps: 50 }
    }
}

impl GradientNormMonitor {
    /// The callback, for one of every 50 steps.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// It measures one of every this many steps. Loggers get those of `log_every_n_steps`,
        /// so choose a multiple of that.
        every_n_steps: u64;
    }
}

impl<T> Callback<T> for GradientNormMonitor {
    fn on_fit_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        ensure!(self.every_n_steps > 0, "GradientNormMonitor's every_n_steps must be at least 1");
        ensure!(
            !context.stepper.is_manual(),
            "GradientNormMonitor doesn't see manual optimization: log Context::gradient_norms in \
             training_step"
        );
        Ok(())
    }

    fn on_before_optimizer_step(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        if !(context.progress().global_step + 1).is_multiple_of(self.every_n_steps) {
            return Ok(());
        }
        let norms = context.gradient_norms()?;
        let squares = norms.iter().map(|(_, norm)| norm.clone().square());
        if let Some(sum) = squares.reduce(|sum, square| sum + square) {
            context.log("grad_2.0_norm_total", sum.sqrt());
        }
        for (path, norm) in norms {
            context.log(&format!("grad_2.0_norm/{path}"), norm);
        }
        Ok(())
    }
}
