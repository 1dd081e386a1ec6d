//! What the compiler has done.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

/// Where compiled steps spent their time, and what kept them from being one graph of our own
/// kernels. It displays as a table.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The steps that ran, replayed ones included.
    pub steps: u64,
    /// Those whose code was skipped.
    pub replays: u64,
    /// The plans that were made.
    pub plans: u64,
    /// The kernels that those plans needed, and that no earlier plan had.
    pub generated_kernels: u64,
    /// The time that the host spent on making those plans and compiling those kernels.
    pub compile_time: Duration,
    /// The calls of each kernel and their time on the GPU, if they were timed.
    pub kernels: BTreeMap<String, (u64, Duration)>,
    /// The time that each kernel's calls would take at the memory's bandwidth, and at the peak arithmetic.
    #[doc(hidden)]
    pub least_seconds: BTreeMap<String, [f64; 2]>,
    /// How often each cause cut a step's graph in two.
    pub breaks: BTreeMap<String, u64>,
    /// How often Burn ran each operation itself.
    pub fallbacks: BTreeMap<String, u64>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// The rest are shown together, unless the format is `{:#}`.
        const SHOWN: usize = 25;
        let steps = self.steps.max(1) as f64;
        write!(
            f,
            "Mean of {} compiled steps, {} of them replayed; {} new plans, with {} new kernels",
            self.steps, self.replays, self.plans, self.generated_kernels
        )?;
        if self.plans > 0 {
            let milliseconds = self.compile_time.as_secs_f64() * 1e3 / steps;
            write!(f, "\n  {milliseconds:8.3} ms on the host to plan and compile")?;
        }
        let total = |kernels: &[(&str, (u64, Duration))]| {
            kernels.iter().fold((0, Duration::ZERO), |sum, (_, own)| (sum.0 + own.0, sum.1 + own.1))
        };
        let mut kernels: Vec<_> =
            self.kernels.iter().map(|(name, own)| (&name[..], *own)).collect();
        kernels.sort_by_key(|(_, (_, time))| std::cmp::Reverse(*time));
        let all = total(&kernels);
        if kernels.len() > SHOWN && !f.alternate() {
            let others = total(&kernels.split_off(SHOWN));
            kernels.push(("others", others));
        }
        kernels.extend((all.0 > 0).then_some(("all kernels", all)));
        for (name, (calls, time)) in kernels {
            let (seconds, calls) = (time.as_secs_f64(), calls as f64 / steps);
            let percent = |least: f64| 100.0 * least / seconds;
            let share = match self.least_seconds.get(name) {
                Some(&[moving, computing]) if computing > moving => {
                    format!("{:3.0}% of arithmetic", percent(computing))
                }
                Some(&[moving, _]) => format!("{:3.0}% of bandwidth", percent(moving)),
                None => String::new(),
            };
            write!(
                f,
                "\n  {:8.3} ms {calls:6.1} calls  {share:18}  {name}",
                seconds * 1e3 / steps
            )?;
        }
        for (cause, count) in &self.breaks {
            write!(f, "\n  {:6.1} breaks: {cause}", *count as f64 / steps)?;
        }
        for (name, count) in &self.fallbacks {
            write!(f, "\n  {:6.1} left to Burn: {name}", *count as f64 / steps)?;
        }
        Ok(())
    }
}
