//! Optimizers and schedules.

mod adamw;
mod gradient;
mod one_cycle;
mod plateau;
mod reduction;
mod rule;
mod schedule;
mod shards;
mod updater;

use std::sync::Arc;

pub use adamw::AdamW;
use burn::optim::DynOptimizer;
pub use one_cycle::{Anneal, OneCycle};
pub use plateau::Plateau;
pub use schedule::{BurnSchedule, Cosine, Interval, Rates, Schedule, Warmup};
pub(crate) use updater::{OptimizerState, Updater, Verdict};

/// A rule for updating weights, with its learning rate.
#[derive(Clone)]
pub struct Optimizer {
    kind: Kind,
    lr: f64,
}

#[derive(Clone)]
enum Kind {
    AdamW(AdamW),
    Burn(Arc<dyn DynOptimizer>),
}

impl Optimizer {
    /// Any of Burn's optimizers, or your own: `Optimizer::burn(SgdConfig::new().build(), 0.1)`.
    ///
    /// Unlike our [`AdamW`], these work tensor by tensor, and each step waits for the device to
    /// check the gradient.
    pub fn burn(optimizer: impl burn::optim::Optimizer, lr: f64) -> Self {
        Self { kind: Kind::Burn(Arc::new(optimizer)), lr }
    }
}

impl From<AdamW> for Optimizer {
    fn from(adamw: AdamW) -> Self {
        Self { lr: adamw.lr, kind: Kind::AdamW(adamw) }
    }
}

/// How a gradient is limited before the update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClipAlgorithm {
    /// By the length of all of an optimizer's gradients together.
    #[default]
    Norm,
    /// Value by value.
    Value,
}

/// Accepts parameters by their paths, as [`Weights`](crate::Weights) lists them.
type Selector = Box<dyn Fn(&str) -> bool>;

/// How a task's weights are updated: what Lightning's `configure_optimizers` returns.
///
/// ```
/// use nilas_core::{AdamW, Cosine, Optimization, Warmup};
///
/// let optimization = Optimization::new(AdamW::new(1e-3))
///     .group(|path| path.ends_with("bias"), AdamW::new(1e-3).weight_decay(0.0))
///     .schedule(Warmup::new(100).then(Cosine::new()));
/// ```
pub struct Optimization {
    members: Vec<Member>,
    manual: bool,
}

/// One optimizer, as the loop steps it.
pub(crate) struct Member {
    name: String,
    only: Option<Selector>,
    optimizer: Optimizer,
    groups: Vec<(Selector, Optimizer)>,
    schedule: Option<Box<dyn Schedule>>,
    interval: Interval,
}

impl Optimization {
    /// One optimizer for all trainable parameters, at a constant rate.
    pub fn new(optimizer: impl Into<Optimizer>) -> Self {
        let member = Member {
            name: String::new(),
            only: None,
            optimizer: optimizer.into(),
            groups: Vec::new(),
            schedule: None,
            interval: Interval::Step,
        };
        Self { members: vec![member], manual: false }
    }

    /// Named optimizers that `training_step` drives itself, with
    /// [`Context::backward`](crate::Context::backward) and [`Context::step`](crate::Context::step).
    pub fn manual<'a>(optimizers: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        let named = |(name, part): (&'a str, Self)| {
            part.members.into_iter().map(|member| Member { name: name.to_owned(), ..member })
        };
        Self { members: optimizers.into_iter().flat_map(named).collect(), manual: true }
    }

    /// Trains only the parameters whose paths are accepted.
    pub fn only(self, paths: impl Fn(&str) -> bool + 'static) -> Self {
        self.change(|member| member.only = Some(Box::new(paths)))
    }

    /// Gives the parameters whose paths are accepted an optimizer of their own; the first group to
    /// accept one has it. A schedule changes every group's rate in the same proportion.
    pub fn group(
        self,
        paths: impl Fn(&str) -> bool + 'static,
        optimizer: impl Into<Optimizer>,
    ) -> Self {
        self.change(|member| member.groups.push((Box::new(paths), optimizer.into())))
    }

    /// Takes the rates from a schedule.
    pub fn schedule(self, schedule: impl Schedule + 'static) -> Self {
        self.change(|member| member.schedule = Some(Box::new(schedule)))
    }

    /// When the schedule ticks: by default, for each update that is applied.
    pub fn interval(self, interval: Interval) -> Self {
        self.change(|member| member.interval = interval)
    }

    fn change(mut self, change: impl FnOnce(&mut Member)) -> Self {
        self.members.last_mut().map(change);
        self
    }

    /// The settings that can be seen, which tell runs apart.
    pub(crate) fn describe(&self) -> String {
        let describe = |optimizer: &Optimizer| match &optimizer.kind {
            Kind::AdamW(adamw) => adamw.describe(),
            Kind::Burn(_) => optimizer.lr.to_string(),
        };
        self.members
            .iter()
            .flat_map(Member::optimizers)
            .map(describe)
            .collect::<Vec<_>>()
            .join("; ")
    }

    pub(crate) fn into_parts(self) -> (Vec<Member>, bool) {
        (self.members, self.manual)
    }
}
