//! Runs a program forward and backward on an engine.

use super::attention::Attention;
use super::engine::Engine;
use super::geometry::{View, volume};
use super::graph::{Node, Op, Program};
use crate::error::Result;

/// What the backward pass needs of a forward pass.
pub(crate) struct Tape<E: Engine> {
    program: Program,
    /// For each node, whether a gradient has to reach it.
    tracked: Vec<bool>,
    /// For each node, the buffers that its backward step reads.
    saved: Vec<Vec<E::Buffer>>,
    /// Burn's memory stays borrowed until the last kernel that reads it is queued.
    leaves: Vec<E::Buffer>,
}

impl<E: Engine> Clone for Tape<E> {
    fn clone(&self) -> Self {
        let Self { program, tracked, saved, leaves } = self;
        Self {
            program: program.clone(),
            tracked: tracked.clone(),
            saved: saved.clone(),
            leaves: leaves.clone(),
        }
    }
}

impl<E: Engine> Tape<E> {
    /// Returns the outputs and the tape. `tracked_leaves` tells which leaves want a gradient.
    pub fn forward(
        engine: &mut E,
        program: Program,
        leaves: Vec<E::Buffer>,
        tracked_leaves: &[bool],
    ) -> Result<(Vec<E::Buffer>, Self)> {
        let count = program.nodes.len();
        let mut readers = vec![0; count];
        let reads = program.nodes.iter().flat_map(|node| &node.inputs);
        reads.chain(&program.outputs).for_each(|&id| readers[id] += 1);
        let mut values: Vec<Option<E::Buffer>> = Vec::with_capacity(count);
        // The last reader takes a value, so that its memory is free as early as can be.
        let mut read = |values: &mut [Option<E::Buffer>], id: usize| {
            readers[id] -= 1;
            let value = if readers[id] == 0 { values[id].take() } else { values[id].clone() };
            value.expect("a value lives until its last reader")
        };

        let mut tape = Self { program, tracked: Vec::new(), saved: Vec::new(), leaves };
        for node in &tape.program.nodes {
            let inputs: Vec<_> = node.inputs.iter().map(|&id| read(&mut values, id)).collect();
            let (value, saved) = tape.compute(engine, node, inputs)?;
            let tracked = match node.op {
                Op::Leaf(index, _) => tracked_leaves[index],
                _ => node.inputs.iter().any(|&id| tape.tracked[id]),
            };
            values.push(Some(value));
            tape.tracked.push(tracked);
            tape.saved.push(if tracked { saved } else { Vec::new() });
        }
        let outputs = tape.program.outputs.iter().map(|&id| read(&mut values, id)).collect();
        Ok((outputs, tape))
    }

    /// From the outputs' gradients to the leaves'. `None` is a gradient that nothing fed.
    #[cfg(feature = "cuda")]
    pub fn backward(
        &mut self,
        engine: &mut E,
        output_gradients: Vec<Option<E::Buffer>>,
    ) -> Result<Vec<Option<E::Buffer>>> {
        let mut unwound = self.begin_backward(engine, output_gradients)?;
        self.unwind(engine, &mut unwound, 0)?;
        Ok(unwound.of_leaves)
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn begin_backward(
        &self,
        engine: &mut E,
        output_gradients: Vec<Option<E::Buffer>>,
    ) -> Result<Unwound<E>> {
        let count = self.program.nodes.len();
        let (of_node, over_pixels) = (vec![None; count], vec![None; count]);
        let mut unwound =
            Unwound { left: count, of_node, over_pixels, of_leaves: vec![None; self.leaves.len()] };
        let mut sums =
            Sums { engine, of_node: &mut unwound.of_node, over_pixels: &mut unwound.over_pixels };
        for (&id, gradient) in self.program.outputs.iter().zip(output_gradients) {
            if let Some(gradient) = gradient {
                sums.add(id, gradient)?;
            }
        }
        Ok(unwound)
    }

    /// Takes the backward pass on, down to and including the node `last`.
    pub fn unwind(&mut self, engine: &mut E, unwound: &mut Unwound<E>, last: usize) -> Result<()> {
        let mut sums =
            Sums { engine, of_node: &mut unwound.of_node, over_pixels: &mut unwound.over_pixels };
        for id in (last..std::mem::replace(&mut unwound.left, last)).rev() {
            let saved = std::mem::take(&mut self.saved[id]);
            let Some(dy) = sums.of_node[id].take().filter(|_| self.tracked[id]) else { continue };
            match self.program.nodes[id].op {
                Op::Leaf(index, _) => unwound.of_leaves[index] = Some(dy),
                _ => self.differentiate(&mut sums, id, &dy, &saved)?,
            }
        }
        Ok(())
    }

    /// A node's value, and what to save for its backward step.
    fn compute(
        &self,
        engine: &mut E,
        node: &Node,
        inputs: Vec<E::Buffer>,
    ) -> Result<(E::Buffer, Vec<E::Buffer>)> {
        let dtype = self.program.dtype;
        let with_input =
            |filter| [filter].into_iter().chain(self.to_keep(node.inputs[0], &inputs[0])).collect();
        let value = match node.op {
            Op::Leaf(index, _) => self.leaves[index].clone(),
            Op::Cast => engine.cast(&inputs[0], dtype)?,
            Op::Reshape => inputs[0].clone(),
            Op::Permute(_) | Op::Narrow { .. } => engine.gather(&inputs[0], self.window(node))?,
            Op::Concat { axis } => {
                let [first, second] = self.halves(node, axis);
                engine.scatter(&[(&inputs[0], first), (&inputs[1], second)], volume(&node.dims))?
            }
            Op::Add => engine.add(&inputs[0], &inputs[1])?,
            Op::Upsample | Op::Dropout(_) => {
                let value = match node.op {
                    Op::Dropout(dropout) => engine.dropout(&inputs[0], dropout)?,
                    _ => engine.gather(&inputs[0], View::doubled(self.source(node).dims))?,
                };
                let kept =
                    self.to_keep(node.inputs[0], &inputs[0]).filter(|_| self.program.recompute);
                return Ok((value, kept.into_iter().collect()));
            }
            Op::Conv { shape, bias, residual } => {
                let filter = engine.filter(&inputs[1], &shape, dtype)?;
                let (bias, residual) =
                    (bias.then(|| &inputs[2]), inputs.last().filter(|_| residual));
                let value = engine.conv(&inputs[0], &filter, bias, residual, &shape)?;
                return Ok((value, with_input(filter)));
            }
            Op::UpsampledConv(conv) => {
                let (value, filter) =
                    conv.forward(engine, [&inputs[0], &inputs[1]], inputs.get(2), dtype)?;
                return Ok((value, with_input(filter)));
            }
            Op::Norm { silu } => return Ok((engine.norm(&inputs[0], &inputs[1], silu)?, inputs)),
            Op::Attention => {
                let (value, shares) =
                    Attention::new(node.dims, dtype).forward(engine, &inputs[0])?;
                return Ok((value, vec![inputs[0].clone(), shares]));
            }
        };
        Ok((value, Vec::new()))
    }

    /// Passes a node's gradient `dy` on to those of its inputs that want one.
    fn differentiate(
        &self,
        sums: &mut Sums<E>,
        id: usize,
        dy: &E::Buffer,
        saved: &[E::Buffer],
    ) -> Result<()> {
        let node = &self.program.nodes[id];
        let source = self.source(node);
        if let Op::Norm { silu } = node.op {
            let earlier = sums.of_node[node.inputs[0]].take();
            let (dx, d_gamma, over_pixels) =
                sums.engine.norm_gradients(dy, &saved[0], &saved[1], earlier.as_ref(), silu)?;
            sums.add(node.inputs[0], dx)?;
            sums.over_pixels[node.inputs[0]] = over_pixels;
            return sums.add(node.inputs[1], d_gamma);
        }
        // Last to first, so that a convolution's rebuilt input is gone before its gradient is made.
        for (position, &input) in
            node.inputs.iter().enumerate().rev().filter(|(_, id)| self.tracked[**id])
        {
            let engine = &mut *sums.engine;
            let gradient = match (node.op, source.op) {
                (Op::Cast, Op::Leaf(_, dtype)) => engine.cast(dy, dtype)?,
                (Op::Permute(_) | Op::Narrow { .. }, _) => {
                    engine.scatter(&[(dy, self.window(node))], volume(&source.dims))?
                }
                (Op::Concat { axis }, _) => engine.gather(dy, self.halves(node, axis)[position])?,
                (Op::Upsample, _) => engine.sum_quads(dy, source.dims)?,
                (Op::Dropout(dropout), _) => engine.dropout(dy, dropout)?,
                (Op::Conv { shape, bias, .. }, _) => match position {
                    0 => engine.conv_input_gradient(dy, &saved[0], None, &shape)?,
                    1 => {
                        let x = self.kept_or_rebuilt(engine, node.inputs[0], saved.get(1))?;
                        engine.conv_weight_gradient(dy, &x, &shape)?
                    }
                    2 if bias => sums.for_bias(id, dy, node.dims[4])?,
                    _ => dy.clone(),
                },
                (Op::UpsampledConv(conv), _) => match position {
                    0 => conv.input_gradient(engine, dy, &saved[0])?,
                    1 => {
                        let x = self.kept_or_rebuilt(engine, node.inputs[0], saved.get(1))?;
                        conv.weight_gradient(engine, dy, &x)?
                    }
                    _ => sums.for_bias(id, dy, node.dims[4])?,
                },
                (Op::Attention, _) => Attention::new(node.dims, self.program.dtype)
                    .backward(engine, dy, &saved[0], &saved[1])?,
                (Op::Reshape | Op::Add, _) => dy.clone(),
                (Op::Leaf(..) | Op::Cast | Op::Norm { .. }, _) => unreachable!("handled above"),
            };
            sums.add(input, gradient)?;
        }
        Ok(())
    }

    /// The value of node `id`, unless the backward pass is to rebuild it from what that node saved.
    fn to_keep(&self, id: usize, value: &E::Buffer) -> Option<E::Buffer> {
        let cheap =
            matches!(self.program.nodes[id].op, Op::Norm { .. } | Op::Upsample | Op::Dropout(_));
        (!(self.program.recompute && cheap && self.tracked[id])).then(|| value.clone())
    }

    fn kept_or_rebuilt(
        &self,
        engine: &mut E,
        id: usize,
        kept: Option<&E::Buffer>,
    ) -> Result<E::Buffer> {
        if let Some(value) = kept {
            return Ok(value.clone());
        }
        let (node, saved) = (&self.program.nodes[id], &self.saved[id]);
        let first = self.kept_or_rebuilt(engine, node.inputs[0], saved.first())?;
        let inputs = [first].into_iter().chain(saved.iter().skip(1).cloned()).collect();
        Ok(self.compute(engine, node, inputs)?.0)
    }

    fn source(&self, node: &Node) -> &Node {
        &self.program.nodes[node.inputs[0]]
    }

    /// Where a permuted or narrowed node lies in its source.
    fn window(&self, node: &Node) -> View {
        let whole = View::dense(self.source(node).dims);
        match node.op {
            Op::Permute(axes) => whole.permute(axes),
            Op::Narrow { axis, start } => whole.narrow(axis, start, node.dims[axis]),
            _ => whole,
        }
    }

    /// Where the two inputs of a concatenation lie in it.
    fn halves(&self, node: &Node, axis: usize) -> [View; 2] {
        let (whole, cut) = (View::dense(node.dims), self.source(node).dims[axis]);
        [whole.narrow(axis, 0, cut), whole.narrow(axis, cut, node.dims[axis] - cut)]
    }
}

/// A backward pass under way.
pub(crate) struct Unwound<E: Engine> {
    /// The nodes still to be differentiated.
    left: usize,
    /// The gradients that have reached each node so far.
    of_node: Vec<Option<E::Buffer>>,
    /// Their channel sums, where an operation has left those too.
    over_pixels: Vec<Option<E::Buffer>>,
    pub of_leaves: Vec<Option<E::Buffer>>,
}

struct Sums<'e, E: Engine> {
    engine: &'e mut E,
    of_node: &'e mut [Option<E::Buffer>],
    over_pixels: &'e mut [Option<E::Buffer>],
}

impl<E: Engine> Sums<'_, E> {
    fn for_bias(&mut self, id: usize, dy: &E::Buffer, channels: usize) -> Result<E::Buffer> {
        self.over_pixels[id].take().map_or_else(|| self.engine.channel_sums(dy, channels), Ok)
    }

    fn add(&mut self, id: usize, gradient: E::Buffer) -> Result<()> {
        self.over_pixels[id] = None;
        self.of_node[id] = Some(match self.of_node[id].take() {
            Some(earlier) => self.engine.add(&earlier, &gradient)?,
            None => gradient,
        });
        Ok(())
    }
}
