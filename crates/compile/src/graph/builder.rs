//! Builds a graph, sharing equal nodes and simplifying arithmetic as it goes.

use crate::HashMap;
use burn_std::{BoolStore, DType};

use super::{Binary, Class, Graph, Id, Node, Number, Op, Reduction, Unary, is_half};

#[derive(Default)]
pub struct Builder {
    graph: Graph,
    known: HashMap<Node, Id>,
}

impl std::ops::Deref for Builder {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl Builder {
    pub const BOOL: DType = DType::Bool(BoolStore::U8);

    pub fn finish(self, outputs: Vec<(Id, DType)>) -> Graph {
        Graph { nodes: self.graph.nodes, outputs }.pruned()
    }

    /// The node as it is given.
    pub fn add(&mut self, op: Op, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        let node = Node { op, inputs: inputs.to_vec(), shape: shape.to_vec(), dtype };
        *self.known.entry(node).or_insert_with_key(|node| {
            self.graph.nodes.push(node.clone());
            self.graph.nodes.len() - 1
        })
    }

    /// A node of another graph, whose inputs have these ids here.
    pub fn copy(&mut self, node: &Node, new_ids: &[Id]) -> Id {
        let inputs: Vec<_> = node.inputs.iter().map(|&input| new_ids[input]).collect();
        match &node.op {
            Op::Reshape => self.reshape(inputs[0], &node.shape),
            Op::Permute(axes) => self.permute(inputs[0], axes),
            Op::Expand => self.expand(inputs[0], &node.shape),
            Op::Window(strides) => self.window(inputs[0], strides, &node.shape),
            op => self.add(op.clone(), &inputs, &node.shape, node.dtype),
        }
    }

    pub fn shape(&self, id: Id) -> Vec<usize> {
        self[id].shape.clone()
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
        let mut shape = vec![1; self[inputs[0]].shape.len()];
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
        let inputs: Vec<_> = inputs.iter().map(fit).collect();
        let result = self.simplified(&op, &inputs, dtype);
        let result = result.unwrap_or_else(|| self.add(op, &inputs, &least, dtype));
        self.expand(result, &shape)
    }

    fn simplified(&mut self, op: &Op, inputs: &[Id], dtype: DType) -> Option<Id> {
        let constants: Vec<_> = inputs.iter().map(|&input| self[input].constant()).collect();
        let is_float = dtype.is_float();
        match (op, &constants[..]) {
            (Op::Binary(function), &[Some(a), Some(b)]) if is_float => {
                Some(self.constant(function.apply(a, b)?, &self.shape(inputs[0]), dtype))
            }
            (Op::Binary(Binary::Mul | Binary::Div), [_, Some(1.0)])
            | (Op::Binary(Binary::Add | Binary::Sub), [_, Some(0.0)]) => Some(inputs[0]),
            (Op::Binary(Binary::Mul), [Some(1.0), _])
            | (Op::Binary(Binary::Add), [Some(0.0), _]) => Some(inputs[1]),
            (Op::Binary(Binary::Mul), [_, Some(-1.0)]) => {
                Some(self.unary(Unary::Neg, inputs[0], dtype))
            }
            (Op::Binary(Binary::Div), _) if is_float && self.may_invert(inputs[1], dtype) => {
                let inverse = match constants[1] {
                    Some(divisor) => self.constant_for(divisor.recip(), inputs[1]),
                    None => self.unary(Unary::Recip, inputs[1], dtype),
                };
                Some(self.binary(Binary::Mul, inputs[0], inverse, dtype))
            }
            (Op::Unary(Unary::Exp), _) => {
                let x = self.sigmoid_argument(inputs[0])?;
                Some(self.unary(Unary::Sigmoid, x, dtype))
            }
            _ => None,
        }
    }

    /// A product with the inverse is cheaper than a quotient, but can be just under a whole number
    /// that the quotient would be. Half precision's rounding hides that, and a root has no such case.
    fn may_invert(&self, divisor: Id, dtype: DType) -> bool {
        let is_root = self[self.base(divisor)].op == Op::Unary(Unary::Call("sqrtf"));
        match self[divisor].constant() {
            Some(value) => is_half(dtype) && (value.recip() as f32).is_normal(),
            None => {
                self[divisor].op == Op::Expand
                    && (is_root || is_half(dtype) || self.is_of_sum(divisor))
            }
        }
    }

    fn is_of_sum(&self, id: Id) -> bool {
        let base = &self[self.base(id)];
        let is_exponential = |&input: &Id| self[input].op == Op::Unary(Unary::Exp);
        matches!(base.op, Op::Reduce(Reduction::Sum, _)) && base.inputs.iter().all(is_exponential)
    }

    /// The `x` of `-log(exp(-x) + 1)`, as Burn spells a sigmoid's logarithm.
    fn sigmoid_argument(&self, id: Id) -> Option<Id> {
        let under = |id: Id, op: Op| (self[id].op == op).then(|| self[id].inputs[0]);
        let sum = under(under(id, Op::Unary(Unary::Neg))?, Op::Unary(Unary::Log))?;
        let power = under(sum, Op::Binary(Binary::Add))?;
        let x = under(under(power, Op::Unary(Unary::Exp))?, Op::Unary(Unary::Neg))?;
        (self[self[sum].inputs[1]].constant() == Some(1.0)).then_some(x)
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
