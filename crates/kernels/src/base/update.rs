//! An optimizer's update as tensor code, and the flat state that it works on.

use std::cell::RefCell;
use std::sync::Arc;

use burn::tensor::Tensor;

use super::any_tensor::AnyTensor;
use super::error::{Result, ensure};
use super::layout::Layout;

/// The numbers that may change from one update to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepValues {
    /// The learning rate, as the schedule has set it.
    pub lr: f64,
    /// The momentum or first beta, as the schedule has set it. It is 0 if there is none.
    pub momentum: f64,
    /// The weight decay, which is 0 for parameters that are exempt from it.
    pub weight_decay: f64,
    /// The number of this update of the parameter, counted from 1. Skipped updates don't count.
    pub step: u64,
}

pub(crate) type Formula = Box<dyn Fn(StepValues) -> f64 + Send + Sync>;
type NamedState = Vec<(&'static str, Tensor<3>)>;
type WeightAndState = (Tensor<3>, NamedState);

/// Gives an optimizer's update its state, and the numbers that change from step to step.
pub struct UpdateContext<'a> {
    shape: &'a [usize],
    has_momentum: bool,
    state: RefCell<NamedState>,
    names_read: RefCell<Vec<&'static str>>,
    zeros: &'a dyn Fn() -> Tensor<3>,
    scalar: &'a dyn Fn(Formula) -> Tensor<3>,
}

impl UpdateContext<'_> {
    /// Returns the state of this name, which has the weight's shape and starts as zeros.
    pub fn state(&self, name: &'static str) -> Tensor<3> {
        self.names_read.borrow_mut().push(name);
        let state = self.state.borrow();
        let found = state.iter().find(|(own, _)| *own == name);
        found.map_or_else(self.zeros, |(_, tensor)| tensor.clone())
    }

    /// Keeps `tensor` as the state of this name. Checkpoints store it under the same name.
    pub fn set_state(&self, name: &'static str, tensor: Tensor<3>) {
        let mut state = self.state.borrow_mut();
        match state.iter_mut().find(|(own, _)| *own == name) {
            Some((_, old)) => *old = tensor,
            None => state.push((name, tensor)),
        }
    }

    /// Returns a tensor of one value, which `formula` computes on the host for each update.
    pub fn scalar(&self, formula: impl Fn(StepValues) -> f64 + Send + Sync + 'static) -> Tensor<3> {
        (self.scalar)(Box::new(formula))
    }

    /// The shape of each of the stacked parameters. It means nothing to an elementwise update.
    pub fn shape(&self) -> &[usize] {
        self.shape
    }

    /// Whether [`StepValues::momentum`] may be other than 0 at some step of the run.
    pub fn has_momentum(&self) -> bool {
        self.has_momentum
    }
}

/// The tensor code of one parameter group, with the settings that stay the same for a whole run.
#[derive(Clone)]
#[allow(missing_docs, clippy::type_complexity)] // `UpdateRule` in `nilas-core` describes them.
pub struct UpdateFunction {
    pub code: Arc<dyn Fn(Tensor<3>, Tensor<3>, &UpdateContext) -> Tensor<3> + Send + Sync>,
    pub is_elementwise: bool,
    pub has_momentum: bool,
    pub state_names: Vec<&'static str>,
    /// Each value of the gradient is first clipped to this magnitude.
    pub max_value: Option<f64>,
}

impl UpdateFunction {
    /// Runs the code on a stack of parameters of this `shape`, and returns the new weight and state.
    pub fn run(
        &self,
        shape: &[usize],
        [weight, gradient]: [Tensor<3>; 2],
        state: Vec<Tensor<3>>,
        values: StepValues,
    ) -> Result<WeightAndState> {
        let (device, dtype) = (weight.device(), weight.dtype());
        let scalar = |formula: Formula| Tensor::full([1; 3], formula(values), (&device, dtype));
        self.run_with(shape, [weight, gradient], state, &scalar)
    }

    /// As [`run`](Self::run), with the caller's way to make scalars.
    pub(crate) fn run_with(
        &self,
        shape: &[usize],
        [weight, mut gradient]: [Tensor<3>; 2],
        state: Vec<Tensor<3>>,
        scalar: &dyn Fn(Formula) -> Tensor<3>,
    ) -> Result<WeightAndState> {
        let (dims, device, dtype) = (weight.dims(), weight.device(), weight.dtype());
        let zeros = &|| Tensor::zeros(dims, (&device, dtype));
        let state = RefCell::new(self.state_names.iter().copied().zip(state).collect());
        let (has_momentum, names_read) = (self.has_momentum, RefCell::default());
        let context = UpdateContext { shape, has_momentum, state, names_read, zeros, scalar };
        if let Some(limit) = self.max_value {
            gradient = gradient.clamp(-limit, limit);
        }
        let weight = (self.code)(weight, gradient, &context);
        let state = context.state.into_inner();
        for name in context.names_read.into_inner() {
            let is_set = state.iter().any(|(own, _)| *own == name);
            ensure!(is_set, "its update reads the state {name:?}, but never calls set_state on it");
        }
        for (name, tensor) in state.iter().map(|(name, x)| (*name, x)).chain([("weight", &weight)])
        {
            ensure!(
                (tensor.dims(), tensor.dtype()) == (dims, dtype),
                "the optimizer's new {name} is {:?} of {:?}, but it must be {dims:?} of {dtype:?}",
                tensor.dims(),
                tensor.dtype()
            );
        }
        Ok((weight, state))
    }

    /// Lists what [`run`](Self::run) returned: the weight, and then each of the known states.
    pub(crate) fn results(&self, (weight, state): WeightAndState) -> Result<Vec<Tensor<3>>> {
        ensure!(
            state.len() == self.state_names.len(),
            "the optimizer sets the state {:?} for some sizes of parameter only",
            state[state.len() - 1].0
        );
        Ok([weight].into_iter().chain(state.into_iter().map(|(_, tensor)| tensor)).collect())
    }
}

/// The dimensions of a stack of `count` parameters, each flattened to a matrix.
pub fn stack_dims(count: usize, shape: &[usize]) -> [usize; 3] {
    [count, shape.first().copied().unwrap_or(1), shape.iter().skip(1).product()]
}

/// Parameters that share an update, and their state.
pub struct Group {
    /// The group's index in [`UpdateArgs::values`].
    pub number: usize,
    /// The update.
    pub function: UpdateFunction,
    /// The indices of its parameters among all.
    pub parameters: Vec<usize>,
    /// Where each of them is in the state.
    pub layout: Layout,
    /// A flat tensor for each of the function's state names. A failed update leaves none.
    pub state: Vec<Tensor<1>>,
}

/// The gradient of all parameters.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // There is one for each update.
pub enum Gradient {
    /// One flat tensor has it all.
    Flat(Tensor<1>),
    /// Each parameter has a tensor, where `None` counts as zeros.
    Parts(Vec<Option<AnyTensor>>),
}

/// What differs from one update to the next.
#[derive(Clone, Debug)]
pub struct UpdateArgs {
    /// Each group's rates. Their `step` is ignored.
    pub values: Vec<StepValues>,
    /// Each parameter's step. `None` leaves the parameter and its state as they are.
    pub steps: Vec<Option<u64>>,
    /// The gradient is first multiplied by this: one over the loss scale and the number of samples.
    pub unscale: f64,
    /// The gradient is then shrunk to this global norm if it is longer.
    pub max_norm: f64,
    /// The loss scales that follow if the update is applied, and if it is skipped.
    pub next_scales: Option<[f32; 2]>,
    /// Whether the caller wants the gradient's factor as a tensor on the GPU.
    pub wants_factor: bool,
}

impl UpdateArgs {
    /// The gradient's factor, given its squared norm after unscaling. It clips as PyTorch does.
    pub fn factor(&self, squared_norm: f64) -> f64 {
        self.unscale * (self.max_norm / (squared_norm.sqrt() + 1e-6)).min(1.0)
    }

    /// The values for the parameter at `index`, unless it is to be left alone.
    pub(crate) fn values_of(&self, group: &Group, index: usize) -> Option<StepValues> {
        Some(StepValues { step: self.steps[index]?, ..self.values[group.number] })
    }
}
