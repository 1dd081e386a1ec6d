//! Which optimizers update which parameters.

use std::sync::Arc;

use burn::optim::DynOptimizer;
use serde_json::{Value, json};

use super::adamw::AdamW;
use super::schedule::{Interval, Schedule};
use crate::{Result, Weights, ensure};

/// A rule for updating weights, with its learning rate.
#[derive(Clone)]
pub struct Optimizer {
    pub(crate) kind: Kind,
    pub(crate) lr: f64,
}

#[derive(Clone)]
pub(crate) enum Kind {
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

    /// Those that can be read. Burn's optimizers show none but the rate.
    pub(crate) fn settings(&self) -> Value {
        match &self.kind {
            Kind::AdamW(AdamW { lr, betas, eps, weight_decay }) => {
                json!({ "kind": "AdamW", "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay })
            }
            Kind::Burn(_) => json!({ "kind": "one of Burn's", "lr": self.lr }),
        }
    }
}

impl From<AdamW> for Optimizer {
    fn from(adamw: AdamW) -> Self {
        Self { lr: adamw.lr, kind: Kind::AdamW(adamw) }
    }
}

/// How a gradient is limited before the update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ClipAlgorithm {
    /// By the length of all of an optimizer's gradients together.
    #[default]
    Norm,
    /// Value by value.
    Value,
}

impl ClipAlgorithm {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Norm => "norm",
            Self::Value => "value",
        }
    }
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
    pub name: String,
    only: Option<Selector>,
    pub optimizer: Optimizer,
    groups: Vec<(Selector, Optimizer)>,
    pub schedule: Option<Box<dyn Schedule>>,
    pub interval: Interval,
    pub clip: Option<(ClipAlgorithm, f64)>,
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
            clip: None,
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

    /// Takes the rates from a schedule, in place of any earlier one.
    pub fn schedule(self, schedule: impl Schedule + 'static) -> Self {
        self.change(|member| member.schedule = Some(Box::new(schedule)))
    }

    /// When the schedule ticks: by default, for each update that is applied.
    pub fn interval(self, interval: Interval) -> Self {
        self.change(|member| member.interval = interval)
    }

    /// Clips this optimizer's gradient to `limit`, whatever the trainer's `gradient_clip_val`.
    pub fn clip(self, algorithm: ClipAlgorithm, limit: f64) -> Self {
        self.change(|member| member.clip = Some((algorithm, limit)))
    }

    fn change(mut self, change: impl FnOnce(&mut Member)) -> Self {
        self.members.last_mut().map(change);
        self
    }

    pub(crate) fn into_parts(self) -> (Vec<Member>, bool) {
        (self.members, self.manual)
    }
}

impl Member {
    /// The main one, then the groups'.
    pub fn optimizers(&self) -> impl Iterator<Item = &Optimizer> {
        [&self.optimizer].into_iter().chain(self.groups.iter().map(|(_, optimizer)| optimizer))
    }

    pub fn accepts(&self, path: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only(path))
    }

    pub fn group_of(&self, path: &str) -> usize {
        self.groups.iter().position(|(accepts, _)| accepts(path)).map_or(0, |group| group + 1)
    }

    pub fn check(&self, weights: &Weights) -> Result<()> {
        if let Some((_, limit)) = self.clip {
            ensure!(limit as f32 > 0.0, "{}'s clip must be above 0, not {limit}", self.title());
        }
        for optimizer in self.optimizers() {
            let lr = optimizer.lr;
            ensure!(
                (0.0..f64::INFINITY).contains(&lr),
                "a learning rate must be 0 or more, not {lr}"
            );
            if let Kind::AdamW(adamw) = &optimizer.kind {
                adamw.check()?;
            }
        }
        let paths: Vec<_> = weights.iter().map(|(path, _)| path).collect();
        let own = || paths.iter().filter(|path| self.accepts(path));
        let name = self.title();
        ensure!(own().count() > 0, "{name} selects no parameter; the task has {paths:?}");
        for group in 1..=self.groups.len() {
            ensure!(
                own().any(|path| self.group_of(path) == group),
                "group {group} of {name} selects no parameter; there are {:?}",
                own().collect::<Vec<_>>()
            );
        }
        Ok(())
    }

    pub fn title(&self) -> String {
        format!("the optimizer {}", self.name).trim_end().to_owned()
    }

    /// Each weight's place in [`optimizers`](Self::optimizers).
    pub fn groups_of(&self, weights: &Weights) -> Vec<usize> {
        weights.iter().map(|(path, _)| self.group_of(path)).collect()
    }

    pub fn of_groups(&self, groups: &[usize]) -> Vec<&Optimizer> {
        groups.iter().filter_map(|&group| self.optimizers().nth(group)).collect()
    }
}
