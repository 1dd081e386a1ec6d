//! Runs a program forward and backward on an engine.

use super::graph::Program;
use crate::base::error::Result;
use crate::engine::Engine;
use crate::ops::operation::{Backward, Forward, Gradients, Operation};

/// What the backward pass needs of a forward pass.
pub(crate) struct Tape<E: Engine> {
    program: Program,
    /// For each node, whether a gradient has to reach it.
    tracked: Vec<bool>,
    saved: Vec<Saved<E::Buffer>>,
    leaves: Vec<E::Buffer>,
}

/// What one node's backward step reads.
#[derive(Clone)]
struct Saved<B> {
    /// `None` if it isn't needed, or is to be computed again.
    first_input: Option<B>,
    by_operation: Vec<B>,
}

impl<B> Default for Saved<B> {
    fn default() -> Self {
        Self { first_input: None, by_operation: Vec::new() }
    }
}

/// A backward pass under way.
pub(crate) struct Unwound<E: Engine> {
    /// The nodes still to be differentiated.
    left: usize,
    pub gradients: Gradients<E>,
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
        for id in 0..count {
            let node = &tape.program.nodes[id];
            let inputs: Vec<_> = node.inputs.iter().map(|&id| read(&mut values, id)).collect();
            let (value, by_operation) = tape.compute(engine, id, &inputs)?;
            let tracked = match node.op.leaf_index() {
                Some(index) => tracked_leaves[index],
                None => node.inputs.iter().any(|&id| tape.tracked[id]),
            };
            values.push(Some(value));
            tape.tracked.push(tracked);
            let mut saved = Saved::default();
            if tracked {
                let is_needed = node.op.properties().needs_first_input || tape.is_recomputed(id);
                if is_needed && !tape.is_recomputed(node.inputs[0]) {
                    saved.first_input = Some(inputs[0].clone());
                }
                saved.by_operation = by_operation;
            }
            tape.saved.push(saved);
        }
        let outputs = tape.program.outputs.iter().map(|&id| read(&mut values, id)).collect();
        Ok((outputs, tape))
    }

    /// From the outputs' gradients to the leaves'. `None` is a gradient that nothing fed.
    #[cfg(feature = "internal-lowering")]
    pub fn backward(
        &mut self,
        engine: &mut E,
        output_gradients: Vec<Option<E::Buffer>>,
    ) -> Result<Vec<Option<E::Buffer>>> {
        let mut unwound = self.begin_backward(engine, output_gradients)?;
        self.unwind(engine, &mut unwound, 0)?;
        Ok(unwound.gradients.of_leaves)
    }

    /// All that the backward pass reads of the forward one.
    #[cfg(feature = "internal-lowering")]
    pub fn saved_mut(&mut self) -> impl Iterator<Item = &mut E::Buffer> {
        self.saved
            .iter_mut()
            .flat_map(|saved| saved.first_input.iter_mut().chain(&mut saved.by_operation))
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
        let mut gradients = Gradients {
            of_nodes: vec![None; count],
            channel_sums: vec![None; count],
            of_leaves: vec![None; self.leaves.len()],
        };
        for (&id, gradient) in self.program.outputs.iter().zip(output_gradients) {
            if let Some(gradient) = gradient {
                gradients.add(engine, id, gradient)?;
            }
        }
        Ok(Unwound { left: count, gradients })
    }

    /// Takes the backward pass on, down to and including the node `last`.
    pub fn unwind(&mut self, engine: &mut E, unwound: &mut Unwound<E>, last: usize) -> Result<()> {
        for id in (last..unwound.left).rev() {
            if let Some(dy) = unwound.gradients.of_nodes[id].take()
                && self.tracked[id]
            {
                let node = &self.program.nodes[id];
                node.op.backward(&mut Backward {
                    engine,
                    dy: &dy,
                    saved: &self.saved[id].by_operation,
                    dims: node.dims,
                    dtype: self.program.dtype,
                    node: id,
                    input_nodes: &node.inputs,
                    tracked: &self.tracked,
                    gradients: &mut unwound.gradients,
                    get_first_input: &|engine| self.first_input(engine, id),
                })?;
            }
            self.saved[id] = Saved::default();
        }
        unwound.left = last;
        Ok(())
    }

    /// A node's value, and what its operation saved.
    fn compute(
        &self,
        engine: &mut E,
        id: usize,
        inputs: &[E::Buffer],
    ) -> Result<(E::Buffer, Vec<E::Buffer>)> {
        let node = &self.program.nodes[id];
        let mut forward = Forward {
            engine,
            inputs,
            leaves: &self.leaves,
            dims: node.dims,
            dtype: self.program.dtype,
            saved: Vec::new(),
        };
        let value = node.op.forward(&mut forward)?;
        Ok((value, forward.saved))
    }

    /// Whether the backward pass computes this node's value again, from what the node saved.
    fn is_recomputed(&self, id: usize) -> bool {
        self.program.recompute
            && self.tracked[id]
            && self.program.nodes[id].op.properties().is_cheap
    }

    fn first_input(&self, engine: &mut E, id: usize) -> Result<E::Buffer> {
        if let Some(kept) = &self.saved[id].first_input {
            return Ok(kept.clone());
        }
        let source = self.program.nodes[id].inputs[0];
        let first = self.first_input(engine, source)?;
        let mut inputs = vec![engine.again(&first)];
        inputs.extend_from_slice(&self.saved[source].by_operation);
        Ok(self.compute(engine, source, &inputs)?.0)
    }
}
