//! Which optimizers update which parameters.

use std::sync::Arc;

use burn::tensor::Shape;
use nilas_kernels::AnyTensor;

use super::optimizer::Optimizer;
use super::schedule::{Interval, Schedule};
use crate::sharding::Table;
use crate::{Result, Weights, ensure};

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

/// Accepts a parameter by its path, as [`Weights`] lists it, and its whole shape.
type Selector = Box<dyn Fn(&str, &[usize]) -> bool>;

/// Burn calls a norm's weight and bias `gamma` and `beta`. The names catch those that a layer keeps
/// in a shape for broadcasting, such as `[1, channels, 1, 1]`.
fn is_bias_or_norm(path: &str, shape: &[usize]) -> bool {
    shape.len() <= 1 || matches!(path.rsplit('.').next(), Some("bias" | "gamma" | "beta"))
}

/// How a task's weights are updated: what Lightning's `configure_optimizers` returns.
///
/// ```
/// use nilas_core::{AdamW, Cosine, Optimization, Warmup};
///
/// let optimization = Optimization::new(AdamW::new(1e-3))
///     .group(|path| path.starts_with("backbone."), AdamW::new(1e-4))
///     .no_decay_on_biases_and_norms()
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
    exempts_biases_and_norms: bool,
    /// If biases and norms are exempt from weight decay: a copy without it of the main optimizer,
    /// and then of each group's.
    without_decay: Vec<Optimizer>,
    /// Has the whole shapes of sharded parameters, so that selectors choose the same on any ranks.
    pub shard_table: Option<Arc<Table>>,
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
            exempts_biases_and_norms: false,
            without_decay: Vec::new(),
            shard_table: None,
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
        self.only_by(move |path, _| paths(path))
    }

    /// As [`only`](Self::only), with a selector that sees each parameter's path and shape.
    pub fn only_by(self, selector: impl Fn(&str, &[usize]) -> bool + 'static) -> Self {
        self.change(|member| member.only = Some(Box::new(selector)))
    }

    /// Gives the parameters whose paths are accepted an optimizer of their own; the first group to
    /// accept one has it. A schedule starts from each group's own rate.
    pub fn group(
        self,
        paths: impl Fn(&str) -> bool + 'static,
        optimizer: impl Into<Optimizer>,
    ) -> Self {
        self.group_by(move |path, _| paths(path), optimizer)
    }

    /// As [`group`](Self::group), with a selector that sees each parameter's path and shape:
    /// `|_, shape| shape.len() == 2` chooses the matrices. A sharded parameter shows its whole shape.
    pub fn group_by(
        self,
        selector: impl Fn(&str, &[usize]) -> bool + 'static,
        optimizer: impl Into<Optimizer>,
    ) -> Self {
        self.change(|member| member.groups.push((Box::new(selector), optimizer.into())))
    }

    /// Turns weight decay off for biases and norms, in every group. Those are the
    /// parameters with one axis, and those named `bias`, `gamma` or `beta`. They keep the rest of
    /// their group's settings.
    ///
    /// As in PyTorch, each group becomes two. The groups without decay come after all the others.
    pub fn no_decay_on_biases_and_norms(self) -> Self {
        self.change(|member| member.exempts_biases_and_norms = true)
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

    pub(crate) fn into_parts(mut self) -> (Vec<Member>, bool) {
        for member in self.members.iter_mut().filter(|member| member.exempts_biases_and_norms) {
            member.without_decay = member.optimizers().map(Optimizer::without_decay).collect();
        }
        (self.members, self.manual)
    }
}

impl Member {
    /// The main one, then the groups', and then any copies of them without weight decay.
    pub fn optimizers(&self) -> impl Iterator<Item = &Optimizer> {
        let groups = self.groups.iter().map(|(_, optimizer)| optimizer);
        [&self.optimizer].into_iter().chain(groups).chain(&self.without_decay)
    }

    /// The rate of each of the [`optimizers`](Self::optimizers), before any schedule.
    pub fn base_rates(&self) -> Vec<f64> {
        self.optimizers().map(|optimizer| optimizer.lr).collect()
    }

    fn whole_shape(&self, path: &str, weight: &AnyTensor) -> Shape {
        let whole = self.shard_table.as_ref().and_then(|table| table.whole_shape(path));
        whole.cloned().unwrap_or_else(|| weight.shape())
    }

    pub fn accepts(&self, path: &str, weight: &AnyTensor) -> bool {
        self.only.as_ref().is_none_or(|only| only(path, self.whole_shape(path, weight).as_slice()))
    }

    /// The group that the user's selectors put a parameter in, where 0 is the main optimizer.
    fn chosen_group(&self, path: &str, weight: &AnyTensor) -> usize {
        let shape = self.whole_shape(path, weight);
        let first = self.groups.iter().position(|(accepts, _)| accepts(path, shape.as_slice()));
        first.map_or(0, |group| group + 1)
    }

    fn is_exempt(&self, path: &str, weight: &AnyTensor) -> bool {
        self.exempts_biases_and_norms
            && is_bias_or_norm(path, self.whole_shape(path, weight).as_slice())
    }

    fn group_of(&self, path: &str, weight: &AnyTensor) -> usize {
        let offset = if self.is_exempt(path, weight) { 1 + self.groups.len() } else { 0 };
        self.chosen_group(path, weight) + offset
    }

    pub fn check(&self, weights: &Weights) -> Result<()> {
        if let Some((_, limit)) = self.clip {
            ensure!(limit as f32 > 0.0, "{}'s clip must be above 0, not {limit}", self.title());
        }
        for optimizer in self.optimizers() {
            optimizer.check()?;
        }
        let own: Vec<_> =
            weights.iter().filter(|(path, weight)| self.accepts(path, weight)).collect();
        let name = self.title();
        ensure!(
            !own.is_empty(),
            "{name} selects no parameter; the task has {:?}",
            Vec::from_iter(weights.iter().map(|(path, _)| path))
        );
        for group in 1..=self.groups.len() {
            ensure!(
                own.iter().any(|(path, weight)| self.chosen_group(path, weight) == group),
                "group {group} of {name} selects no parameter; there are {:?}",
                Vec::from_iter(own.iter().map(|(path, _)| path))
            );
        }
        for (path, weight) in own.iter().filter(|(path, weight)| self.is_exempt(path, weight)) {
            let optimizer = &self.without_decay[self.chosen_group(path, weight)];
            ensure!(
                !optimizer.is_burns(),
                "no_decay_on_biases_and_norms needs one of Nilas's optimizers, but {path} has one of \
                 Burn's, whose decay can't be changed; use group_by to give such parameters an \
                 optimizer without decay"
            );
        }
        Ok(())
    }

    /// The magnitude that each value of the gradient is clipped to, if it is clipped by value.
    pub fn max_value(&self) -> Option<f64> {
        self.clip.filter(|clip| clip.0 == ClipAlgorithm::Value).map(|clip| clip.1)
    }

    /// The norm that the gradient is clipped to, which is infinite unless it is clipped by norm.
    pub fn max_norm(&self) -> f64 {
        self.clip.filter(|clip| clip.0 == ClipAlgorithm::Norm).map_or(f64::INFINITY, |clip| clip.1)
    }

    pub fn title(&self) -> String {
        format!("the optimizer {}", self.name).trim_end().to_owned()
    }

    /// Each weight's place in [`optimizers`](Self::optimizers).
    pub fn groups_of(&self, weights: &Weights) -> Vec<usize> {
        weights.iter().map(|(path, weight)| self.group_of(path, weight)).collect()
    }
}
