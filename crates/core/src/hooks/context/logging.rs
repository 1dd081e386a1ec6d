//! Logging, and reading what was logged.

use std::collections::BTreeMap;

use super::Context;
use crate::report::logger::Media;
use crate::report::metrics::Period;
use crate::{Histogram, Image, Logged, MetricValue, Metrics, Result};

impl Context {
    /// Has the current micro-batch count for this much in place of its number of samples: in the
    /// gradient, over accumulation and ranks, and in the means that it logs. Give it the number of
    /// tokens that the loss is a mean over. A batch of weight 0 gets no backward pass.
    ///
    /// Call it in the step, and with manual optimization before [`backward`](Self::backward).
    pub fn set_batch_weight(&mut self, weight: usize) {
        self.metrics.set_weight(weight);
        self.stepper.rounds.set_weight(weight);
    }

    /// Records a number, a tensor of one value or one of the [`metrics`](crate::metrics), without
    /// waiting for the device.
    ///
    /// Values are reduced by name over all ranks. Those of training steps are written every
    /// `log_every_n_steps`; all others once an epoch, as a mean weighted by batch size. The result
    /// takes options: `context.log("loss", &loss).prog_bar(true)`. A run can have 10,000 names.
    pub fn log(&mut self, name: &str, value: impl Into<MetricValue>) -> &mut Logged {
        self.metrics.log(name, value.into())
    }

    /// Gives the loggers a picture. Only rank 0's are kept, and none from the sanity check.
    pub fn log_image(&mut self, name: &str, image: Image) {
        self.log_media(name, Media::Image(image));
    }

    /// Gives rank 0's text, such as a model's answer, to TensorBoard and MLflow.
    pub fn log_text(&mut self, name: &str, text: impl Into<String>) {
        self.log_media(name, Media::Text(text.into()));
    }

    /// Gives rank 0's histogram to TensorBoard and MLflow.
    pub fn log_histogram(&mut self, name: &str, histogram: Histogram) {
        self.log_media(name, Media::Histogram(histogram));
    }

    fn log_media(&mut self, name: &str, media: Media) {
        self.outbox.depends_on_position.set(true);
        if self.rank() == 0 && !self.sanity_checking() {
            self.outbox.media.push((name.to_owned(), media));
        }
    }

    /// Says in `on_fit_start` that `reader` will monitor a metric. The run then fails after its
    /// first step unless that step or the sanity check has logged it, or it is
    /// [expected](Self::expect_metric).
    pub fn require_metric(&mut self, name: &str, reader: &str) {
        self.outbox.required_metrics.push((name.to_owned(), reader.to_owned()));
    }

    /// Promises in `on_fit_start` a monitored metric that is first logged after the first step.
    pub fn expect_metric(&mut self, name: &str) {
        self.outbox.expected_metrics.insert(name.to_owned());
    }

    /// The latest reduced value of each metric, the same on every rank. After an epoch, that of a
    /// training step's metric is its mean over the epoch.
    pub fn metrics(&self) -> &Metrics {
        self.outbox.depends_on_position.set(true);
        &self.metrics.reduced
    }

    /// The `global_step` that a metric's latest value is of. An earlier one means that the weights
    /// have changed since.
    pub fn metric_step(&self, name: &str) -> Option<u64> {
        self.outbox.depends_on_position.set(true);
        self.metrics.reduced_at.get(name).copied()
    }

    /// In `on_step_end`, on all ranks: brings [`metrics`](Self::metrics) up to date with this step's
    /// values, as otherwise happens every `log_every_n_steps`. It waits for the device.
    #[track_caller]
    pub fn reduce_step_metrics(&mut self) -> Result<()> {
        self.check_all_ranks_are_here()?;
        self.metrics.check()?;
        self.reduce(Period::Step).map(drop)
    }

    /// The latest values that were logged for the progress bar. A training step's are this rank's own.
    pub fn progress_bar_metrics(&self) -> &BTreeMap<String, f64> {
        self.outbox.depends_on_position.set(true);
        &self.metrics.shown
    }
}
