//! Short trial runs on a copy of a task, which find a learning rate or a batch size.

use std::cell::RefCell;
use std::rc::Rc;

use burn::tensor::FloatDType;
use nilas_kernels::device::Readback;

use super::options::FitOptions;
use super::runner::Runner;
use crate::{
    BatchSource, Callback, Context, ErrorKind, Interval, NonFinite, Precision, Rates, Result,
    Schedule, Stateful, Task, ensure,
};

/// The learning rates that [`Runner::lr_find`] tries, evenly spaced in their logarithm.
#[derive(Clone, Copy, Debug)]
pub struct LrSweep {
    min_lr: f64,
    max_lr: f64,
    num_training: u64,
}

impl Default for LrSweep {
    fn default() -> Self {
        Self { min_lr: 1e-8, max_lr: 1.0, num_training: 100 }
    }
}

impl LrSweep {
    setters! {
        /// The first rate; 1e-8 by default.
        min_lr: f64;
        /// The last; 1 by default.
        max_lr: f64;
        /// The steps from one to the other; 100 by default.
        num_training: u64;
    }
}

impl Schedule for LrSweep {
    fn rates(&mut self, ticks: u64, _: f64) -> Rates {
        let done = ticks as f64 / (self.num_training - 1) as f64;
        Rates::new(self.min_lr * (self.max_lr / self.min_lr).powf(done))
    }
}

/// How the loss went as the learning rate rose.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LrCurve {
    /// Each step's rate and smoothed loss, until the loss rose far above its best.
    pub points: Vec<(f64, f64)>,
}

impl LrCurve {
    /// The rate at which the loss fell fastest. `None` if it never fell, or after too few steps.
    pub fn suggestion(&self) -> Option<f64> {
        const UNSETTLED: usize = 10;
        let slopes =
            self.points.windows(3).skip(UNSETTLED).map(|near| (near[1].0, near[2].1 - near[0].1));
        slopes
            .filter(|(_, slope)| *slope < 0.0)
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(lr, _)| lr)
    }
}

struct Sweeper {
    sweep: LrSweep,
    points: Rc<RefCell<Vec<(f64, f64)>>>,
    /// The running mean of the loss, and the weight that it has gathered.
    mean: (f64, f64),
}

impl<T> Callback<T> for Sweeper {
    fn on_fit_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        ensure!(!context.stepper.is_manual(), "lr_find needs automatic optimization");
        let (_, updaters) = context.stepper.parts(&mut context.position.progress)?;
        updaters[0].member.schedule = Some(Box::new(self.sweep));
        updaters[0].member.interval = Interval::Step;
        Ok(())
    }

    fn on_before_optimizer_step(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        const KEPT: f64 = 0.98;
        // Every rank calls this hook, so it may communicate.
        let own = Readback::start(context.stepper.losses().to_vec())?.wait()?;
        let losses = context.ranks()?.gather("the sweep's loss", own)?.concat();
        let loss = losses.iter().sum::<f64>() / losses.len() as f64;
        self.mean = (KEPT * self.mean.0 + (1.0 - KEPT) * loss, KEPT * self.mean.1 + (1.0 - KEPT));
        let smoothed = self.mean.0 / self.mean.1;
        let mut points = self.points.borrow_mut();
        let best = points.iter().map(|point| point.1).fold(smoothed, f64::min);
        match context.rates().filter(|_| smoothed <= best + 3.0 * best.abs()) {
            Some(rates) => points.push((rates.lr, smoothed)),
            None => context.request_stop("the loss diverged"),
        }
        Ok(())
    }
}

/// The run's compute type, under a scale of its own that any overflow halves. A trial is meant to
/// go too far, so none is an error.
struct Lenient {
    dtype: FloatDType,
    scale: f32,
}

impl Precision for Lenient {
    fn name(&self) -> &'static str {
        "of a trial"
    }

    fn compute_dtype(&self) -> FloatDType {
        self.dtype
    }

    fn loss_scale(&self) -> f32 {
        self.scale
    }

    fn record(&mut self, fault: Option<&NonFinite>) -> Result<()> {
        self.scale = if fault.is_some() { (self.scale / 2.0).max(1.0) } else { self.scale };
        Ok(())
    }
}

impl Stateful for Lenient {}

impl<T: Task> Runner<T> {
    /// A runner with these ranks' settings that logs and saves nothing, and has no other rank.
    fn trial(&self, steps: u64) -> Self {
        let mut trial = Self::new(&self.device);
        trial.precision = Box::new(Lenient {
            dtype: self.precision.compute_dtype(),
            scale: self.precision.loss_scale(),
        });
        trial.callbacks.push(Box::new(Unmonitored));
        trial.options = FitOptions {
            max_steps: Some(steps),
            accumulate_grad_batches: self.options.accumulate_grad_batches,
            gradient_clip_val: self.options.gradient_clip_val,
            gradient_clip_algorithm: self.options.gradient_clip_algorithm,
            seed: self.options.seed,
            ..FitOptions::default()
        };
        trial
    }

    /// Trains a copy of `task` while the learning rate rises, as Lightning's `Tuner.lr_find` does.
    pub fn lr_find(
        &mut self,
        task: &mut T,
        train: &mut dyn BatchSource<Batch = T::Batch>,
        sweep: LrSweep,
    ) -> Result<LrCurve> {
        let LrSweep { min_lr, max_lr, num_training } = sweep;
        ensure!(
            min_lr > 0.0 && max_lr > min_lr && num_training > 1,
            "a sweep needs 0 < min_lr < max_lr and at least 2 steps, not {sweep:?}"
        );
        self.check_is_whole()?;
        self.place(task);
        let mut trial = self.trial(num_training);
        let points = Rc::default();
        trial.callbacks.push(Box::new(Sweeper {
            sweep,
            points: Rc::clone(&points),
            mean: (0.0, 0.0),
        }));
        trial.ranks = self.ranks.clone();
        let outcome = trial.fit(&mut task.valid(), train, ());
        outcome.map(|_| LrCurve { points: points.take() })
    }

    /// The largest batch size up to `most` at which a copy of `task` makes three steps on every rank
    /// without filling its GPU. It doubles, then bisects. A CPU can't be seen to be full, so there
    /// `most` and the size of the data are the only bounds.
    pub fn scale_batch_size<S: BatchSource<Batch = T::Batch>>(
        &mut self,
        task: &mut T,
        most: usize,
        mut source: impl FnMut(usize) -> Result<S>,
    ) -> Result<usize> {
        ensure!(most > 0, "the largest batch size to try must be at least 1");
        self.check_is_whole()?;
        self.place(task);
        let mut fits = 0;
        let mut too_large = None::<usize>;
        while fits < too_large.map_or(most, |size| size - 1) {
            let size =
                too_large.map_or(fits.saturating_mul(2).clamp(1, most), |size| fits.midpoint(size));
            let mut trial = self.trial(3);
            let mut data = source(size)?;
            match trial.fit(&mut task.valid(), &mut data, ()) {
                Ok(_) => fits = size,
                Err(error) if error.kind() == ErrorKind::OutOfMemory && size > 1 => {
                    too_large = Some(size)
                }
                Err(error) => {
                    return Err(self.ranks.abort(error.context(format!("batch size {size}"))));
                }
            }
            crate::gpu::reset_memory_peak(&self.device)?;
            if fits == size && data.batch_count().is_some_and(|count| count <= 1) {
                break;
            }
        }
        Ok(self.ranks.gather("batch sizes", fits)?.into_iter().fold(fits, usize::min))
    }
}

/// A trial has no validation for a schedule to follow.
struct Unmonitored;

impl<T> Callback<T> for Unmonitored {
    fn on_fit_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        context.outbox.required_metrics.clear();
        Ok(())
    }
}
