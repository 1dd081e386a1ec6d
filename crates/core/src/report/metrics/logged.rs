//! What `log` takes.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::metric::{Described, Metric};

/// Values by name.
pub type Metrics = BTreeMap<String, f64>;

/// A number, a tensor that holds one, or one of the [`metrics`](crate::metrics).
pub struct MetricValue {
    pub(super) source: Source,
    /// What makes a score of the source, if that holds statistics.
    pub(super) metric: Option<Described>,
}

impl MetricValue {
    /// A batch's statistics for a metric of one's own.
    pub fn of(metric: impl Metric, statistics: Tensor<1>) -> Self {
        let described = Described { description: format!("{metric:?}"), metric: Arc::new(metric) };
        Self { metric: Some(described), ..statistics.into() }
    }
}

pub(super) enum Source {
    Host(f64),
    Device(Box<Tensor<1>>),
}

impl From<Tensor<1>> for MetricValue {
    fn from(tensor: Tensor<1>) -> Self {
        Self { source: Source::Device(Box::new(tensor.without_autodiff())), metric: None }
    }
}

impl From<&Tensor<1>> for MetricValue {
    fn from(tensor: &Tensor<1>) -> Self {
        tensor.clone().into()
    }
}

macro_rules! from_numbers {
    ($($number:ty),*) => {$(
        impl From<$number> for MetricValue {
            fn from(number: $number) -> Self {
                Self { source: Source::Host(number as f64), metric: None }
            }
        }
    )*};
}
from_numbers!(f32, f64, i32, i64, u32, u64, usize);

/// How a metric's values become one, over batches and ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reduction {
    /// Weighted by batch size.
    #[default]
    Mean,
    /// The total.
    Sum,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Options {
    pub on_step: bool,
    pub on_epoch: bool,
    pub prog_bar: bool,
    pub logger: bool,
    pub reduction: Reduction,
}

/// Which way a monitored metric improves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Lower is better.
    #[default]
    Min,
    /// Higher is better.
    Max,
}

impl Mode {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Min => "min",
            Self::Max => "max",
        }
    }

    /// The score as a cost: lower is better, and NaN is worst.
    pub(crate) fn cost(self, score: f64) -> f64 {
        match self {
            _ if score.is_nan() => f64::INFINITY,
            Self::Min => score,
            Self::Max => -score,
        }
    }
}

/// Where `log` was called, which sets its defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Scope {
    #[default]
    Closed,
    TrainBatch,
    TrainStep,
    TrainEpoch,
    EvaluationBatch,
    EvaluationEpoch,
}

/// A value that was just logged, whose options can still be set.
pub struct Logged {
    pub(super) name: String,
    pub(super) value: Source,
    pub(super) metric: Option<Described>,
    pub(super) options: Options,
    pub(super) weight: usize,
    /// Whether `weight` is the batch's, and so changes with it.
    pub(super) follows_batch: bool,
    pub(super) scope: Scope,
    pub(super) step: u64,
    pub(super) source: Option<usize>,
}

impl Logged {
    /// Whether it is written every `log_every_n_steps`. Only training steps and their hooks can.
    pub fn on_step(&mut self, on: bool) -> &mut Self {
        self.options.on_step = on;
        self
    }

    /// Whether it is written once an epoch. With both, loggers get `name_step` and `name_epoch`.
    pub fn on_epoch(&mut self, on: bool) -> &mut Self {
        self.options.on_epoch = on;
        self
    }

    /// Whether the progress bar shows it. Off by default.
    pub fn prog_bar(&mut self, on: bool) -> &mut Self {
        self.options.prog_bar = on;
        self
    }

    /// Whether loggers get it. On by default.
    pub fn logger(&mut self, on: bool) -> &mut Self {
        self.options.logger = on;
        self
    }

    /// How its values become one.
    pub fn reduce_fx(&mut self, reduction: Reduction) -> &mut Self {
        self.options.reduction = reduction;
        self
    }

    /// Whether its name gets `/dataloader_idx_N` when there are several evaluation sources, as it
    /// does by default. Without that, it is reduced over them all.
    pub fn add_dataloader_idx(&mut self, on: bool) -> &mut Self {
        self.source = self.source.filter(|_| on);
        self
    }

    /// Its weight in a mean, in place of the batch's number of samples.
    pub fn batch_size(&mut self, samples: usize) -> &mut Self {
        self.weight = samples;
        self.follows_batch = false;
        self
    }
}

/// A call of `log` in a training step, apart from its tensor.
#[derive(PartialEq)]
pub(crate) struct Entry {
    pub(super) name: String,
    /// The bits of a number from the host.
    pub(super) number: Option<u64>,
    pub(super) metric: Option<Described>,
    pub(super) options: Options,
    /// Unless it follows the batch's.
    pub(super) weight: Option<usize>,
}
