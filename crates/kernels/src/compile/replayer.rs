//! Skips a step's code once its traces agree.

use burn::tensor::kind::Autodiff;
use burn::tensor::{Device, Tensor};

use super::recordings::{Access, Given, Learning, Recorded, Recordings};
use super::{Scope, Unfinished};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::layout::Layout;
use crate::base::notice::warn;
use crate::cuda::{Handle, Recording, Session};

/// Left to the next trace, [`sweep_autodiff`] would hold it up for the length of many steps.
const REPLAYS_BETWEEN_SWEEPS: u64 = 4;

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
        self.0.as_ref().zip(other.0.as_ref()).is_some_and(|(own, other)| own.id() == other.id())
    }
}

/// Compiles a step that depends only on its inputs and the device's seed, and after a few steps
/// skips its code. Now and then it is traced again, and a change is an error.
///
/// `N` is whatever else the step gives that must be the same each time.
pub struct Replayer<N = ()> {
    recordings: Recordings<(Recording, N)>,
    replays: u64,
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

impl<N> Default for Replayer<N> {
    fn default() -> Self {
        Self { recordings: Recordings::default(), replays: 0 }
    }
}

impl Replayer {
    /// Runs or replays `step`, and gives its results. `inputs` must list every tensor that it reads
    /// and that changes from step to step, such as the weights and the batch, always in one order.
    /// It must keep no tensor but its results. After any other change to what it does, such as a new
    /// weight of a loss, make a new `Replayer`.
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
        self.recordings.has_given_up()
    }

    /// See [`Recordings::check_soon`].
    pub fn check_soon(&mut self) {
        self.recordings.check_soon();
    }

    /// See [`Recordings::note_access`].
    pub fn note_access(&mut self, access: Access, fields: u64) {
        self.recordings.note_access(access, fields);
    }

    /// `None` if the step is to be traced. With a `layout` of its last results, it joins them if it can.
    pub fn replay(
        &mut self,
        inputs: &[Input],
        layout: Option<&Layout>,
    ) -> Result<Option<Replayed<'_, N>>> {
        let Some((recording, notes)) = self.recordings.next_replay(&given(inputs)) else {
            return Ok(None);
        };
        self.replays += 1;
        if self.replays.is_multiple_of(REPLAYS_BETWEEN_SWEEPS) {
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
        let given = given(inputs);
        if !self.recordings.wants_trace(&given) {
            return session.end().map(|()| Learning::Hopeful);
        }
        let results: Vec<_> =
            results.iter().map(|result| Handle::of(&result.as_ref()?.0)).collect();
        let recording = session.record(&handles(inputs), &results)?;
        self.recordings.learn(&given, notes.and_then(|notes| Ok((recording?, notes))))
    }
}

impl<N: PartialEq> Recorded for (Recording, N) {
    fn difference(&self, later: &Self) -> Option<&'static str> {
        let of_notes =
            (self.1 != later.1).then_some("what it logs from the host differs from step to step");
        self.0.difference(&later.0).or(of_notes)
    }

    fn reads_held_tensor(&self) -> bool {
        self.0.reads_held_tensor()
    }
}

/// Each new value of a weight gets a node in Burn's autodiff, and only a backward pass frees old ones.
fn sweep_autodiff() {
    Tensor::<1>::zeros([1], &Device::flex().autodiff()).require_grad().backward();
}

/// The inputs that are on a GPU, in the order of their [`handles`].
fn given(inputs: &[Input]) -> Vec<Given> {
    let describe = |handle: &Handle| {
        let (shape, dtype) = handle.kind();
        Given { id: handle.id(), shape, dtype }
    };
    inputs.iter().filter_map(|input| input.0.as_ref().map(describe)).collect()
}

fn handles(inputs: &[Input]) -> Vec<Handle> {
    inputs.iter().filter_map(|input| input.0.clone()).collect()
}
