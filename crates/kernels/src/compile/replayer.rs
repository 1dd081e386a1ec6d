//! Skips a step's code once its traces agree.

use burn::tensor::kind::Autodiff;
use burn::tensor::{DType, Device, Shape, Tensor};

use super::{Scope, Unfinished};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Error, Result};
use crate::base::layout::Layout;
use crate::base::notice::warn;
use crate::cuda::{Handle, Recording, Session};

/// A step is replayed after this many traces in a row have agreed, and never if this many have differed.
const AGREEING: u32 = 3;
const DIFFERING: u32 = 4;
const REPLAYS_BETWEEN_CHECKS: u32 = 100;
/// Left to the next trace, [`sweep_autodiff`] would hold it up for the length of many steps.
const REPLAYS_BETWEEN_SWEEPS: u32 = 4;
/// Inputs of further shapes are traced each time.
const MOST_VARIANTS: usize = 16;

/// A tensor of any kind that a step reads, and that the next step may have anew.
#[derive(Clone)]
pub struct Input(Option<Handle>);

impl<const D: usize, K: Autodiff> From<&Tensor<D, K>> for Input {
    fn from(tensor: &Tensor<D, K>) -> Self {
        Self(Handle::of(tensor))
    }
}

impl From<&AnyTensor> for Input {
    fn from(tensor: &AnyTensor) -> Self {
        (&tensor.0).into()
    }
}

impl Input {
    /// Whether both are the very same tensor on a GPU.
    #[doc(hidden)]
    pub fn is(&self, other: &Self) -> bool {
        self.0.as_ref().zip(other.0.as_ref()).is_some_and(|(own, other)| own.is(other))
    }
}

/// Compiles a step that depends only on its inputs and the device's seed, and after a few steps
/// skips its code. Now and then it is traced again, and a change is an error.
///
/// `N` is whatever else the step gives that must be the same each time.
pub struct Replayer<N = ()> {
    variants: Vec<Variant<N>>,
    obstacle: Option<String>,
}

/// What is known for inputs of one set of shapes.
struct Variant<N> {
    kinds: Vec<Option<(Shape, DType)>>,
    latest: Option<(Recording, N)>,
    agreeing: u32,
    differing: u32,
    /// Since the last trace.
    replays: u32,
    has_replayed: bool,
}

/// What a replay gives.
#[doc(hidden)]
pub struct Replayed<'a, N> {
    /// Without those that are `joined`.
    pub results: Vec<Option<AnyTensor>>,
    /// The last results in a flat tensor, with any values between them.
    pub joined: Option<Tensor<1>>,
    pub step: Unfinished,
    pub notes: &'a N,
}

/// What a trace has taught.
#[doc(hidden)]
pub enum Learning {
    /// The step is replayed, or may yet be.
    Hopeful,
    /// It never will be, for this new reason.
    Obstacle(String),
}

impl<N> Default for Replayer<N> {
    fn default() -> Self {
        Self { variants: Vec::new(), obstacle: None }
    }
}

impl Replayer {
    /// Runs or replays `step`, and gives its results. `inputs` must list every tensor that it reads
    /// and that changes from step to step, such as the weights and the batch, always in one order.
    /// It must keep no tensor but its results.
    pub fn step(
        &mut self,
        device: &Device,
        inputs: &[Input],
        step: impl FnOnce() -> Vec<AnyTensor>,
    ) -> Result<Vec<AnyTensor>> {
        let results = match self.replay(inputs, None)? {
            Some(Replayed { results, step, .. }) => step.finish().map(|()| results)?,
            None => {
                let scope = self.begin(device)?;
                let results: Vec<_> =
                    step().into_iter().map(|result| Some(result.without_autodiff())).collect();
                if let Learning::Obstacle(reason) = self.learn(scope, inputs, &results, Ok(()))? {
                    warn(format!("the step isn't replayed: {reason}"));
                }
                results
            }
        };
        Ok(results.into_iter().flatten().collect())
    }
}

#[doc(hidden)]
impl<N: PartialEq> Replayer<N> {
    /// Whether it is known that the step can't be replayed.
    pub fn has_given_up(&self) -> bool {
        self.obstacle.is_some()
    }

    /// Has each variant traced at its next step.
    pub fn check_soon(&mut self) {
        self.variants.iter_mut().for_each(|variant| variant.replays = REPLAYS_BETWEEN_CHECKS);
    }

    /// `None` if the step is to be traced. With a `layout` of its last results, it joins them if it can.
    pub fn replay(
        &mut self,
        inputs: &[Input],
        layout: Option<&Layout>,
    ) -> Result<Option<Replayed<'_, N>>> {
        let kinds = kinds(inputs);
        let is_due = |variant: &&mut Variant<N>| {
            variant.agreeing >= AGREEING
                && variant.replays < REPLAYS_BETWEEN_CHECKS
                && variant.kinds == kinds
        };
        let Some(variant) = self.variants.iter_mut().find(is_due) else { return Ok(None) };
        let Some((recording, notes)) = &variant.latest else { return Ok(None) };
        variant.replays += 1;
        variant.has_replayed = true;
        if variant.replays.is_multiple_of(REPLAYS_BETWEEN_SWEEPS) {
            sweep_autodiff();
        }
        let ((results, joined), step) = recording.replay(&handles(inputs), layout)?;
        Ok(Some(Replayed { results, joined, step: Unfinished(Some(step)), notes }))
    }

    /// Starts a trace.
    pub fn begin(&self, device: &Device) -> Result<Scope> {
        Session::begin(device, !self.has_given_up()).map(Scope)
    }

    /// Ends a trace. In place of its `notes` there may be a reason why it can't be replayed.
    pub fn learn(
        &mut self,
        scope: Scope,
        inputs: &[Input],
        results: &[Option<AnyTensor>],
        notes: std::result::Result<N, String>,
    ) -> Result<Learning> {
        let Some(session) = scope.0 else { return Ok(Learning::Hopeful) };
        let kinds = kinds(inputs);
        let known = self.variants.iter().position(|variant| variant.kinds == kinds);
        if self.has_given_up() || (known.is_none() && self.variants.len() >= MOST_VARIANTS) {
            return session.end().map(|()| Learning::Hopeful);
        }
        let results: Vec<_> =
            results.iter().map(|result| Handle::of(&result.as_ref()?.0)).collect();
        let recording = session.record(&handles(inputs), &results)?;
        let variant = match known {
            Some(place) => &mut self.variants[place],
            None => self.variants.push_mut(Variant {
                kinds,
                latest: None,
                agreeing: 0,
                differing: 0,
                replays: 0,
                has_replayed: false,
            }),
        };
        let Err(reason) = variant.compare(notes.and_then(|notes| Ok((recording?, notes)))) else {
            return Ok(Learning::Hopeful);
        };
        if variant.has_replayed {
            return Err(Error::Invalid(format!(
                "the step has changed since it was recorded: {reason}. The last {} steps or fewer replayed the \
                 old one; compile it as \"auto\", which runs its code each time",
                REPLAYS_BETWEEN_CHECKS
            )));
        }
        variant.agreeing = 1;
        variant.differing += 1;
        if variant.differing < DIFFERING {
            return Ok(Learning::Hopeful);
        }
        self.variants.clear();
        Ok(Learning::Obstacle(self.obstacle.insert(reason).clone()))
    }
}

impl<N: PartialEq> Variant<N> {
    /// Keeps the trace, and tells how it differs from the one before.
    fn compare(
        &mut self,
        trace: std::result::Result<(Recording, N), String>,
    ) -> std::result::Result<(), String> {
        let earlier = self.latest.take();
        let (recording, notes) = self.latest.insert(trace?);
        if let Some((old_recording, old_notes)) = earlier {
            let of_notes = (old_notes != *notes)
                .then_some("what it logs from the host differs from step to step");
            old_recording.difference(recording).or(of_notes).map_or(Ok(()), Err)?;
        }
        self.agreeing += 1;
        self.replays = 0;
        Ok(())
    }
}

/// Each new value of a weight gets a node in Burn's autodiff, and only a backward pass frees old ones.
fn sweep_autodiff() {
    Tensor::<1>::zeros([1], &Device::flex().autodiff()).require_grad().backward();
}

fn kinds(inputs: &[Input]) -> Vec<Option<(Shape, DType)>> {
    inputs.iter().map(|input| input.0.as_ref().map(Handle::kind)).collect()
}

fn handles(inputs: &[Input]) -> Vec<Handle> {
    inputs.iter().filter_map(|input| input.0.clone()).collect()
}
