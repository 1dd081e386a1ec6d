use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::base::notice::notify;
use crate::{Callback, Context, Result, Stateful, compile, gpu};

const PARTS: [&str; 6] = ["loader", "forward", "backward", "all-reduce", "update", "other"];
const LOADER: usize = 0;
const OTHER: usize = 5;

/// Measures where a training step's time goes, and prints a table to standard error when the fit
/// ends. Each rank that is held up by its loader says so.
///
/// It waits for the device at each boundary, which slows a step on a GPU. The first step, which
/// compiles and tunes, is left out. With manual optimization, `forward` is all of `training_step`.
/// A compiled step runs as a whole, so `forward` is its tracing, `backward` has all its work on the
/// GPU, and a second table divides that by kernel. Neither table includes validation.
///
/// ```
/// let profiler = nilas_core::Profiler::new();
/// let kept = profiler.clone(); // for `kept.profile()` after the fit
/// ```
#[derive(Clone, Debug, Default)]
pub struct Profiler {
    profile: Rc<RefCell<Profile>>,
    /// The part under way, and when it began.
    current: Option<(usize, Instant)>,
    has_stepped: bool,
    /// Whether the first step was compiled.
    is_compiled: bool,
}

/// One rank's training time by part: `loader`, `forward`, `backward`, `all-reduce`, `update` and
/// `other`. It displays as a table.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    totals: [Duration; PARTS.len()],
    steps: u64,
    compiled: compile::Report,
}

impl Profile {
    /// Each part's mean time in a step.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        PARTS.into_iter().zip(self.totals.map(|total| total.div_f64(self.steps.max(1) as f64)))
    }

    /// The kernels of the compiled training steps by time, the breaks in their graphs, and what was left
    /// to Burn.
    pub fn compiled(&self) -> &compile::Report {
        &self.compiled
    }

    /// Whether over a quarter of the time went to waiting for batches.
    pub fn loader_is_the_bottleneck(&self) -> bool {
        self.totals[LOADER] * 4 > self.totals.iter().sum()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole: Duration = self.parts().map(|(_, time)| time).sum();
        write!(f, "Mean of {} steps", self.steps)?;
        for (name, time) in self.parts().chain([("total", whole)]) {
            let share = 100.0 * time.div_duration_f64(whole.max(Duration::from_nanos(1)));
            write!(f, "\n  {name:10} {:10.3} ms {share:5.1}%", time.as_secs_f64() * 1e3)?;
        }
        if self.compiled.steps > 0 {
            f.write_str("\n")?;
            self.compiled.fmt(f)?;
        }
        if self.loader_is_the_bottleneck() {
            write!(
                f,
                "\nThe loader is the bottleneck: give it more workers, or make samples cheaper."
            )?;
        }
        Ok(())
    }
}

impl Profiler {
    /// The callback. Its clones share what it measures.
    pub fn new() -> Self {
        Self::default()
    }

    /// What it has measured on this rank.
    pub fn profile(&self) -> Profile {
        self.profile.borrow().clone()
    }

    fn begin(&mut self, context: &Context, part: Option<usize>) -> Result<()> {
        gpu::wait(context.device())?;
        self.switch(part);
        Ok(())
    }

    /// Adds what the compiler has reported of the latest training steps, and stops timing kernels.
    fn collect_report(&self, context: &Context) {
        if self.has_stepped {
            add_report(&mut self.profile.borrow_mut().compiled, compile::report(context.device()));
        }
        compile::start_report(context.device(), false);
    }

    fn switch(&mut self, part: Option<usize>) {
        let now = Instant::now();
        if let Some((ended, start)) = self.current {
            self.profile.borrow_mut().totals[ended] += now - start;
        }
        self.current = part.map(|part| (part, now));
    }
}

fn add_report(total: &mut compile::Report, more: compile::Report) {
    total.steps += more.steps;
    total.replays += more.replays;
    total.plans += more.plans;
    for (name, seconds) in more.least_seconds {
        let sums = total.least_seconds.entry(name).or_default();
        *sums = [sums[0] + seconds[0], sums[1] + seconds[1]];
    }
    for (name, (calls, time)) in more.kernels {
        let sum = total.kernels.entry(name).or_default();
        *sum = (sum.0 + calls, sum.1 + time);
    }
    for (sums, counts) in [(&mut total.breaks, more.breaks), (&mut total.fallbacks, more.fallbacks)]
    {
        for (name, count) in counts {
            *sums.entry(name).or_default() += count;
        }
    }
}

/// Nothing that it sets at an epoch's start needs to outlast a resume.
impl Stateful for Profiler {}

impl<T> Callback<T> for Profiler {
    fn stateful(&mut self) -> Option<(&'static str, &mut dyn Stateful)> {
        Some(("Profiler", self))
    }

    fn on_fit_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.profile.take();
        self.has_stepped = false;
        compile::start_report(context.device(), false);
        Ok(())
    }

    fn on_train_epoch_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.begin(context, Some(OTHER))
    }

    fn on_train_batch_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.begin(context, Some(1))
    }

    fn on_before_backward(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        // Waiting here would cut a compiled step in two.
        if self.has_stepped && !self.is_compiled {
            return self.begin(context, Some(2));
        }
        self.switch(Some(2));
        Ok(())
    }

    fn on_after_backward(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.begin(context, Some(OTHER))
    }

    fn on_before_optimizer_step(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        // Since the last backward pass, the ranks have waited for each other and summed.
        if let Some((part, _)) = self.current.as_mut().filter(|_| context.world_size() > 1) {
            *part = 3;
        }
        self.begin(context, Some(4))
    }

    fn on_train_batch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.begin(context, Some(OTHER))
    }

    fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.begin(context, Some(OTHER))?;
        let mut profile = self.profile.borrow_mut();
        let waited = context.loader_wait().min(profile.totals[OTHER]);
        profile.totals[OTHER] -= waited;
        profile.totals[LOADER] += waited;
        profile.steps += 1;
        if context.progress().global_step == 1 {
            *profile = Profile::default();
        }
        if !std::mem::replace(&mut self.has_stepped, true) {
            self.is_compiled = compile::report(context.device()).steps > 0;
            compile::start_report(context.device(), true);
        }
        Ok(())
    }

    fn on_validation_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.begin(context, None)?;
        self.collect_report(context);
        Ok(())
    }

    fn on_validation_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.begin(context, (!context.sanity_checking()).then_some(OTHER))?;
        // This discards what the validation steps have reported.
        compile::start_report(context.device(), self.has_stepped);
        Ok(())
    }

    fn on_train_epoch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.begin(context, None)
    }

    fn on_fit_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.collect_report(context);
        let profile = self.profile.borrow();
        if context.rank() == 0 || profile.loader_is_the_bottleneck() {
            notify(format!("Rank {}: {profile}", context.rank()));
        }
        Ok(())
    }
}
