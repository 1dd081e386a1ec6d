//! Builds a graph, sharing equal nodes and simplifying arithmetic as it goes.

use std::hash::BuildHasher;
use std::sync::Arc;

use burn_std::{BoolStore, DType};

use super::{
    Binary, Class, Graph, Id, Node, Number, Numbers, Op, Reduction, Unary, is_half, with_f32_range,
};
use crate::HashMap;

#[derive(Default)]
pub struct Builder {
    graph: Graph,
    /// Each node, by its hash. If that is taken, it is under the next free number.
    known: HashMap<u64, Id>,
    /// While this is set, the nodes are another graph's, and only so many of them count as built.
    shared_len: Option<usize>,
}

impl std::ops::Deref for Builder {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl Builder {
    pub const BOOL: DType = DType::Bool(BoolStore::U8);

    /// A builder with room for about so many nodes.
    pub(crate) fn with_capacity(nodes: usize) -> Self {
        let graph = Graph { nodes: Vec::with_capacity(nodes).into(), ..Graph::default() };
        let known = HashMap::with_capacity_and_hasher(nodes, Default::default());
        Self { graph, known, shared_len: None }
    }

    pub fn finish(self, outputs: Vec<(Id, DType)>) -> Graph {
        Graph { outputs, ..self.graph }.pruned()
    }

    /// Starts a rewrite of `graph`. Most passes change nothing in most graphs, so nothing is copied
    /// until a node is added.
    pub(super) fn sharing(graph: &Graph) -> Self {
        let graph = Graph { nodes: graph.nodes.clone(), ..Graph::default() };
        Self { graph, known: HashMap::default(), shared_len: Some(0) }
    }

    /// Counts the shared graph's next node as built. Returns false if the nodes are no longer shared.
    pub(super) fn keep_shared(&mut self) -> bool {
        self.shared_len.as_mut().map(|len| *len += 1).is_some()
    }

    pub(super) fn stop_sharing(&mut self) {
        let Some(len) = self.shared_len.take() else { return };
        let mut nodes = Vec::with_capacity(self.nodes.len() * 5 / 4);
        nodes.extend_from_slice(&self.nodes[..len]);
        self.known.reserve(nodes.capacity());
        self.graph.nodes = nodes.into();
        for id in 0..len {
            let Node { op, inputs, shape, dtype } = &self[id];
            if let Err(key) = self.find(op, inputs, shape, *dtype) {
                self.known.insert(key, id);
            }
        }
    }

    /// The node that has these fields, or else the key for a new one.
    fn find(&self, op: &Op, inputs: &[Id], shape: &[usize], dtype: DType) -> Result<Id, u64> {
        let mut key = self.known.hasher().hash_one((op, inputs, shape));
        while let Some(&id) = self.known.get(&key) {
            let node = &self[id];
            if node.op == *op
                && *node.inputs == *inputs
                && *node.shape == *shape
                && node.dtype == dtype
            {
                return Ok(id);
            }
            key = key.wrapping_add(1);
        }
        Err(key)
    }

    /// The node as it is given.
    pub fn add(&mut self, op: Op, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        self.stop_sharing();
        self.find(&op, inputs, shape, dtype).unwrap_or_else(|key| {
            let nodes = Arc::make_mut(&mut self.graph.nodes);
            self.known.insert(key, nodes.len());
            nodes.push(Node {
                op,
                inputs: Numbers::from(inputs),
                shape: Numbers::from(shape),
                dtype,
            });
            nodes.len() - 1
        })
    }

    /// A node of another graph, whose inputs have these ids here.
    pub fn copy(&mut self, node: &Node, new_ids: &[Id]) -> Id {
        let inputs: Numbers = node.inputs.iter().map(|&input| new_ids[input]).collect();
        match &node.op {
            Op::Reshape => self.reshape(inputs[0], &node.shape),
            Op::Permute(axes) => self.permute(inputs[0], axes),
            Op::Expand => self.expand(inputs[0], &node.shape),
            // A pass may have put a value that is rounded already under the cast.
            Op::Cast if is_half(node.dtype) => self.cast(inputs[0], node.dtype),
            Op::Unary(Unary::Again) => self.again(inputs[0]),
            Op::Window(strides) => self.window(inputs[0], strides, &node.shape),
            op => self.add(op.clone(), &inputs, &node.shape, node.dtype),
        }
    }

    /// A node of one input, such as a view, applied to `input` in place of its own.
    pub(crate) fn copy_onto(&mut self, node: &Node, input: Id) -> Id {
        self.copy(&Node { inputs: Numbers::from([0]), ..node.clone() }, &[input])
    }

    pub fn shape(&self, id: Id) -> Vec<usize> {
        self[id].shape.to_vec()
    }

    pub fn constant(&mut self, value: f64, shape: &[usize], dtype: DType) -> Id {
        self.add(Op::Constant(Number::new(value)), &[], shape, dtype)
    }

    /// A constant that broadcasts to `like`.
    pub fn constant_for(&mut self, value: f64, like: Id) -> Id {
        self.constant(value, &vec![1; self[like].shape.len()], self[like].dtype)
    }

    pub fn iota(&mut self, axis: usize, shape: &[usize], dtype: DType) -> Id {
        let mut own = vec![1; shape.len()];
        own[axis] = shape[axis];
        let iota = self.add(Op::Iota(axis), &[], &own, dtype);
        self.expand(iota, shape)
    }

    /// Broadcasts the inputs, and computes in the smallest shape that they vary in.
    pub fn pointwise(&mut self, op: Op, inputs: &[Id], dtype: DType) -> Id {
        let mut shape: Numbers = self[inputs[0]].shape.iter().map(|_| 1).collect();
        let mut least = shape.clone();
        for &input in inputs {
            let own = &self[self.unexpanded(input)];
            for axis in 0..shape.len() {
                shape[axis] = shape[axis].max(self[input].shape[axis]);
                if own.constant().is_none() {
                    least[axis] = least[axis].max(own.shape[axis]);
                }
            }
        }
        let fit = |&input: &Id| match self[input].constant() {
            Some(value) => self.constant(value, &least, self[input].dtype),
            None => self.expand(self.unexpanded(input), &least),
        };
        let inputs: Numbers = inputs.iter().map(fit).collect();
        let result = self.simplified(&op, &inputs, dtype);
        let result = result.unwrap_or_else(|| self.add(op, &inputs, &least, dtype));
        self.expand(result, &shape)
    }

    pub fn unary(&mut self, function: Unary, x: Id, dtype: DType) -> Id {
        self.pointwise(Op::Unary(function), &[x], dtype)
    }

    pub fn binary(&mut self, function: Binary, a: Id, b: Id, dtype: DType) -> Id {
        self.pointwise(Op::Binary(function), &[a, b], dtype)
    }

    pub fn with_constant(&mut self, function: Binary, a: Id, b: f64, dtype: DType) -> Id {
        let b = self.constant_for(b, a);
        self.binary(function, a, b, dtype)
    }

    /// Combines the terms from left to right. There must be at least one.
    pub(crate) fn fold(&mut self, function: Binary, terms: &[Id], dtype: DType) -> Id {
        let mut result = terms[0];
        for (place, &term) in terms.iter().enumerate().skip(1) {
            let is_last = place + 1 == terms.len();
            let dtype = if is_last { dtype } else { with_f32_range(dtype) };
            result = self.binary(function, result, term, dtype);
        }
        result
    }

    pub fn choose(&mut self, condition: Id, yes: Id, no: Id, dtype: DType) -> Id {
        self.pointwise(Op::Where, &[condition, yes, no], dtype)
    }

    /// Rounds to a half type, or converts between classes. Widening a float is no operation.
    pub fn cast(&mut self, x: Id, dtype: DType) -> Id {
        let base = &self[self.base(x)];
        let is_rounded = base.dtype == dtype && (base.op == Op::Cast || !base.op.is_inline());
        let keeps_class = Class::of(self[x].dtype) == Class::of(dtype);
        if keeps_class && (!is_half(dtype) || is_rounded) {
            return x;
        }
        self.pointwise(Op::Cast, &[x], dtype)
    }

    /// Floats give an `f32`.
    pub fn reduce(&mut self, reduction: Reduction, mut x: Id, axes: &[usize]) -> Id {
        let mut shape = self.shape(x);
        let mut axes: Vec<_> = axes.iter().copied().filter(|&axis| shape[axis] > 1).collect();
        if axes.is_empty() {
            return x;
        }
        axes.iter().for_each(|&axis| shape[axis] = 1);
        if let Op::Reduce(inner, more) = &self[x].op
            && *inner == reduction
        {
            axes.extend(more);
            x = self[x].inputs[0];
        }
        axes.sort_unstable();
        let dtype = if self[x].dtype.is_float() { DType::F32 } else { self[x].dtype };
        self.add(Op::Reduce(reduction, axes), &[x], &shape, dtype)
    }
}
