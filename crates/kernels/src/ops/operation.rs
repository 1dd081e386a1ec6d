//! What an operation implements, and what it is given.

use burn::tensor::{FloatDType, Tensor};

use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::geometry::Dims;
use crate::engine::Engine;

pub(crate) trait Operation {
    fn properties(&self) -> Properties;

    /// The result in plain Burn operations, which Burn differentiates.
    fn twin(&self, twin: &Twin) -> Tensor<5>;

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer>;

    /// Passes the result's gradient on. At least one input needs it.
    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()>;
}

pub(crate) struct Properties {
    /// Multiply-adds for each value of the result, roughly.
    pub work_per_value: usize,
    /// Whether `backward` calls [`Backward::first_input`].
    pub needs_first_input: bool,
    /// Whether [`Pass::recompute`](super::Pass::recompute) computes the result again instead of
    /// keeping it. `forward` must then save its inputs after the first, in order, and nothing else.
    pub is_cheap: bool,
}

impl Properties {
    /// Of an operation that moves or adds values, and whose gradient doesn't depend on them.
    pub const LINEAR: Self = Self { work_per_value: 1, needs_first_input: false, is_cheap: false };
}

/// A node in plain Burn. Its inputs are in the type `wide`, and so must its result be.
pub(crate) struct Twin<'a> {
    pub inputs: Vec<Tensor<5>>,
    pub leaves: &'a [AnyTensor],
    /// Of the result.
    pub dims: Dims,
    /// The pass's type.
    pub dtype: FloatDType,
    /// `f32`, or `f64` in a pass of that type.
    pub wide: FloatDType,
}

impl Twin<'_> {
    pub fn input(&self, position: usize) -> Tensor<5> {
        self.inputs[position].clone()
    }

    /// Rounds to the pass's type, as an engine does when it stores a result.
    pub fn round(&self, tensor: Tensor<5>) -> Tensor<5> {
        tensor.cast(self.dtype).cast(self.wide)
    }
}

/// A node in the forward pass.
pub(crate) struct Forward<'a, E: Engine> {
    pub engine: &'a mut E,
    pub inputs: &'a [E::Buffer],
    pub leaves: &'a [E::Buffer],
    /// Of the result.
    pub dims: Dims,
    /// The pass's type.
    pub dtype: FloatDType,
    /// What is pushed here comes back as [`Backward::saved`].
    pub saved: Vec<E::Buffer>,
}

/// The gradients of a backward pass so far, by node and by leaf.
pub(crate) struct Gradients<E: Engine> {
    pub of_nodes: Vec<Option<E::Buffer>>,
    /// The channel sums of those, where a kernel has left them too.
    pub channel_sums: Vec<Option<E::Buffer>>,
    pub of_leaves: Vec<Option<E::Buffer>>,
}

impl<E: Engine> Gradients<E> {
    pub fn add(&mut self, engine: &mut E, node: usize, gradient: E::Buffer) -> Result<()> {
        self.channel_sums[node] = None;
        self.of_nodes[node] = Some(match self.of_nodes[node].take() {
            Some(earlier) => engine.add(&earlier, &gradient)?,
            None => gradient,
        });
        Ok(())
    }
}

/// A node in the backward pass. Its inputs are named by their positions.
pub(crate) struct Backward<'a, E: Engine> {
    pub engine: &'a mut E,
    /// The gradient of the result.
    pub dy: &'a E::Buffer,
    pub saved: &'a [E::Buffer],
    /// Of the result.
    pub dims: Dims,
    /// The pass's type.
    pub dtype: FloatDType,
    pub node: usize,
    pub input_nodes: &'a [usize],
    /// For each node, whether a gradient has to reach it.
    pub tracked: &'a [bool],
    pub gradients: &'a mut Gradients<E>,
    pub get_first_input: &'a dyn Fn(&mut E) -> Result<E::Buffer>,
}

impl<E: Engine> Backward<'_, E> {
    /// Whether the node has this input, and it needs a gradient.
    pub fn needs(&self, position: usize) -> bool {
        self.input_nodes.get(position).is_some_and(|&node| self.tracked[node])
    }

    /// The value of the first input, which may have to be computed again.
    pub fn first_input(&mut self) -> Result<E::Buffer> {
        (self.get_first_input)(self.engine)
    }

    /// Adds a term to an input's gradient.
    pub fn add(&mut self, position: usize, gradient: E::Buffer) -> Result<()> {
        self.gradients.add(self.engine, self.input_nodes[position], gradient)
    }

    /// Takes the terms of an input's gradient so far, for a kernel that adds to them itself.
    pub fn take_earlier(&mut self, position: usize) -> Option<E::Buffer> {
        self.gradients.of_nodes[self.input_nodes[position]].take()
    }

    /// Notes the channel sums of an input's gradient, which spares its bias a pass over the memory.
    pub fn offer_channel_sums(&mut self, position: usize, sums: Option<E::Buffer>) {
        self.gradients.channel_sums[self.input_nodes[position]] = sums;
    }

    /// The gradient of a bias that was added to the result.
    pub fn bias_gradient(&mut self) -> Result<E::Buffer> {
        match self.gradients.channel_sums[self.node].take() {
            Some(sums) => Ok(sums),
            None => self.engine.channel_sums(self.dy, self.dims[4]),
        }
    }
}
