//! Decides when a step is replayed and when its code runs again. It knows no device.

use std::collections::HashMap;
use std::fmt::{Debug, Write};
use std::hash::{DefaultHasher, Hasher};

use burn::tensor::{DType, Shape};

use crate::base::error::{Error, Result};

/// A step is replayed after this many traces. All but the first, which may fill caches, must agree.
const TRACES_BEFORE_REPLAY: u32 = 9;
const REPLAYS_BETWEEN_CHECKS: u32 = 100;
/// Inputs of further shapes are traced each time.
const MOST_VARIANTS: usize = 16;

/// What a trace of a step leaves behind.
pub trait Recorded {
    /// How a later trace differs from this one.
    fn difference(&self, later: &Self) -> Option<&'static str>;

    /// Whether it reads a tensor that it is neither given nor makes, and that the task may hold.
    fn reads_held_tensor(&self) -> bool;
}

/// One of the tensors that a step is given.
#[derive(Clone, Debug)]
pub struct Given {
    /// Clones of a tensor have the same, and a new value has another.
    pub id: u64,
    /// Its shape.
    pub shape: Shape,
    /// Its type.
    pub dtype: DType,
}

/// How often some code that may change the task runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// The code runs in every step, as a step hook does.
    EachStep,
    /// The code runs now and then, as validation and epoch hooks do.
    Occasional,
}

/// What a trace has taught.
#[derive(Debug, PartialEq)]
pub enum Learning {
    /// The step is replayed, or may yet be.
    Hopeful,
    /// It never will be, for this new reason.
    Obstacle(String),
}

/// The latest trace of a step for each kind of inputs, and whether it still holds.
pub struct Recordings<R> {
    variants: Vec<Variant<R>>,
    /// Whether any of the variants has been replayed.
    has_replayed: bool,
    has_given_up: bool,
    /// The task's [`fingerprint`] after other code last had access to it.
    fields: Option<u64>,
}

struct Variant<R> {
    signature: Signature,
    latest: Option<R>,
    traces: u32,
    /// Before the next trace.
    replays_left: u32,
    /// Whether other code has run since the latest trace, and may have changed the step on purpose.
    expects_change: bool,
    /// For each input that was the same tensor in every trace, its id. A trace can't tell such an
    /// input from a clone that is kept elsewhere, as in a teacher that began as a copy of the student.
    constant_inputs: Vec<Option<u64>>,
}

/// Each input's shape and type, and the first place of the same tensor. A trace reads inputs that are
/// one tensor from one place, so it holds only while they still are.
type Signature = Vec<(Shape, DType, usize)>;

fn signature(inputs: &[Given]) -> Signature {
    let mut first_places = HashMap::with_capacity(inputs.len());
    let describe = |(place, input): (usize, &Given)| {
        (input.shape.clone(), input.dtype, *first_places.entry(input.id).or_insert(place))
    };
    inputs.iter().enumerate().map(describe).collect()
}

/// A hash of all that `Debug` shows of a task. That is each of its fields, but nothing that tells one
/// value of a tensor from another.
pub fn fingerprint(task: &impl Debug) -> u64 {
    struct Sink(DefaultHasher);
    impl Write for Sink {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            self.0.write(text.as_bytes());
            Ok(())
        }
    }
    let mut sink = Sink(DefaultHasher::new());
    // Only a user's own `Debug` can fail, and what it wrote before that still counts.
    let _ = write!(sink, "{task:?}");
    sink.0.finish()
}

impl<R> Default for Recordings<R> {
    fn default() -> Self {
        Self { variants: Vec::new(), has_replayed: false, has_given_up: false, fields: None }
    }
}

impl<R: Recorded> Recordings<R> {
    /// Whether it is known that the step can't be replayed.
    pub fn has_given_up(&self) -> bool {
        self.has_given_up
    }

    /// Has each variant traced at its next step, to check that the replays were right.
    pub fn check_soon(&mut self) {
        self.variants.iter_mut().for_each(|variant| variant.replays_left = 0);
    }

    /// Notes that other code has had mutable access to the task, whose fingerprint is now `fields`.
    pub fn note_access(&mut self, access: Access, fields: u64) {
        if self.fields.replace(fields) != Some(fields) {
            self.forget();
        }
        // A trace after each step's hooks would leave nothing to replay. The fingerprint stands in
        // for it, except for a tensor that the task holds, which may have been replaced unseen.
        for variant in &mut self.variants {
            let reads_held_tensor = variant.latest.as_ref().is_some_and(R::reads_held_tensor);
            variant.expects_change |= access == Access::Occasional || reads_held_tensor;
        }
    }

    /// The recording to replay for these inputs, or `None` if the step is to be traced.
    pub fn next_replay(&mut self, inputs: &[Given]) -> Option<&R> {
        let signature = signature(inputs);
        let variant = self.variants.iter_mut().find(|variant| variant.signature == signature)?;
        if variant.replays_left == 0 || variant.may_differ(inputs) {
            return None;
        }
        variant.replays_left -= 1;
        self.has_replayed = true;
        variant.latest.as_ref()
    }

    /// Whether a trace with these inputs is of any use.
    pub fn wants_trace(&self, inputs: &[Given]) -> bool {
        let signature = signature(inputs);
        let is_known = self.variants.iter().any(|variant| variant.signature == signature);
        !self.has_given_up && (is_known || self.variants.len() < MOST_VARIANTS)
    }

    /// Takes a trace, or the reason why it can't be replayed. It is an error if the trace shows that
    /// earlier replays may have been wrong.
    pub fn learn(
        &mut self,
        inputs: &[Given],
        trace: std::result::Result<R, String>,
    ) -> Result<Learning> {
        let signature = signature(inputs);
        let Some(variant) = self.variants.iter_mut().find(|known| known.signature == signature)
        else {
            self.variants.push(Variant::new(signature, inputs));
            return Ok(Learning::Hopeful);
        };
        let was_recorded = variant.latest.is_some();
        let may_differ = variant.may_differ(inputs);
        let Err(reason) = variant.take(inputs, trace) else { return Ok(Learning::Hopeful) };
        if was_recorded && may_differ {
            self.forget();
            return Ok(Learning::Hopeful);
        }
        if was_recorded && self.has_replayed {
            return Err(Error::Invalid(format!(
                "the step has changed since it was recorded: {reason}. Its replays may have been \
                 wrong; compile it as \"auto\", which runs its code each time"
            )));
        }
        self.forget();
        self.has_given_up = true;
        Ok(Learning::Obstacle(reason))
    }

    fn forget(&mut self) {
        self.variants.clear();
        self.has_replayed = false;
    }
}

impl<R: Recorded> Variant<R> {
    /// After its first trace, which isn't kept.
    fn new(signature: Signature, inputs: &[Given]) -> Self {
        Self {
            signature,
            latest: None,
            traces: 1,
            replays_left: 0,
            expects_change: false,
            constant_inputs: inputs.iter().map(|input| Some(input.id)).collect(),
        }
    }

    /// Whether the step may have changed since its latest replay or trace, with no fault of its own.
    fn may_differ(&self, inputs: &[Given]) -> bool {
        let is_new = |(id, input): (&Option<u64>, &Given)| id.is_some_and(|id| id != input.id);
        self.expects_change || self.constant_inputs.iter().zip(inputs).any(is_new)
    }

    /// Keeps the trace if it agrees with the one before, and otherwise tells how it differs.
    fn take(
        &mut self,
        inputs: &[Given],
        trace: std::result::Result<R, String>,
    ) -> std::result::Result<(), String> {
        let trace = trace?;
        if let Some(earlier) = &self.latest {
            earlier.difference(&trace).map_or(Ok(()), Err)?;
        }
        for (id, input) in self.constant_inputs.iter_mut().zip(inputs) {
            id.take_if(|id| *id != input.id);
        }
        self.latest = Some(trace);
        self.expects_change = false;
        self.traces = self.traces.saturating_add(1);
        if self.traces >= TRACES_BEFORE_REPLAY {
            self.replays_left = REPLAYS_BETWEEN_CHECKS;
        }
        Ok(())
    }
}
