//! Checks that each node's shape and type follow from its inputs'.

use super::{Class, Convolution, Graph, Id, Node, Op, Stride};
use crate::calls;

impl Graph {
    /// The error describes the first invalid node, and shows its line and those of its inputs.
    pub(crate) fn verify(&self) -> Result<(), String> {
        for (id, node) in self.nodes.iter().enumerate() {
            if node.inputs.iter().any(|&input| input >= id) {
                return Err(format!("%{id} has an input that doesn't come before it"));
            }
            let problem = if !self.has_right_shape(node) {
                "shape"
            } else if !self.has_right_type(node) {
                "type"
            } else {
                continue;
            };
            let lines: Vec<_> = node.inputs.iter().chain([&id]).map(|&id| self.line(id)).collect();
            return Err(format!(
                "the {problem} of %{id} doesn't fit its inputs:\n{}",
                lines.join("\n")
            ));
        }
        let is_output = |&(id, dtype): &(Id, _)| {
            self.nodes.get(id).is_some_and(|node| Class::of(node.dtype) == Class::of(dtype))
        };
        match self.outputs.iter().position(|output| !is_output(output)) {
            Some(number) => Err(format!("output {number} is no node of its type")),
            None => Ok(()),
        }
    }

    fn has_right_shape(&self, node: &Node) -> bool {
        let own = &node.shape[..];
        let inputs: Vec<_> = node.inputs.iter().map(|&input| &self[input].shape[..]).collect();
        // This tests each axis of an input that must have the node's rank.
        let each = |input: &[usize], fits: &dyn Fn(usize) -> bool| {
            input.len() == own.len() && (0..own.len()).all(fits)
        };
        match (&node.op, &inputs[..]) {
            (Op::Input(_) | Op::Constant(_) | Op::Scalar(_), []) | (Op::Uniform, [_]) => true,
            (&Op::Iota(axis), []) => axis < own.len(),
            (Op::Unary(_) | Op::Cast | Op::Store, [_])
            | (Op::Binary(_), [_, _])
            | (Op::Where, [_, _, _]) => inputs.iter().all(|&input| input == own),
            (Op::Overlay(starts), &[base, patch]) => {
                base == own && each(patch, &|axis| starts[axis] + patch[axis] <= own[axis])
            }
            (&Op::Gather(along), &[x, indices]) => {
                indices == own && each(x, &|axis| axis == along || own[axis] <= x[axis])
            }
            (Op::Reshape, [x]) => x.iter().product::<usize>() == node.len(),
            (Op::Permute(axes), [x]) => {
                each(x, &|axis| axes.contains(&axis) && own[axis] == x[axes[axis]])
            }
            (Op::Expand, [x]) => each(x, &|axis| x[axis] == 1 || x[axis] == own[axis]),
            (Op::Window(strides), [x]) => each(x, &|axis| strides[axis].fits(own[axis], x[axis])),
            (Op::Reduce(_, axes), [x]) => {
                each(x, &|axis| own[axis] == if axes.contains(&axis) { 1 } else { x[axis] })
            }
            (Op::Matmul(_), [left, right] | [left, right, _]) => {
                let Some((batch, &[rows, columns])) = own.split_last_chunk() else { return false };
                let depth = left.last().copied().unwrap_or(0);
                *left == [batch, &[rows, depth]].concat()
                    && *right == [batch, &[depth, columns]].concat()
            }
            (Op::Convolve(direction, settings), &[first, second, ..]) => {
                let mut shapes = vec![first, second];
                shapes.insert(direction.place(), own);
                settings.fits(shapes[0], shapes[1], shapes[2])
            }
            (Op::AddRows, &[table, _, _]) => table == own,
            (Op::Result(_), [_]) => self[node.inputs[0]].op.call().is_some(),
            (Op::Fused(_) | Op::Fallback(..), _) => {
                calls::operands(self, node).len() == inputs.len()
            }
            _ => false,
        }
    }

    fn has_right_type(&self, node: &Node) -> bool {
        let class = |place: usize| Class::of(self[node.inputs[place]].dtype);
        let own = Class::of(node.dtype);
        match &node.op {
            Op::Where => class(0) == Some(Class::Bool) && class(1) == own && class(2) == own,
            Op::Overlay(_) => class(0) == own && class(1) == own,
            Op::Store | Op::Gather(_) | Op::Reduce(..) => class(0) == own,
            op if op.is_view() => class(0) == own,
            _ => {
                let mut operands =
                    calls::operands(self, node).into_iter().zip(0..node.inputs.len());
                operands.all(|(operand, place)| Class::of(operand.2) == class(place))
            }
        }
    }
}

impl Stride {
    /// Whether a window of `len` positions stays inside an axis of `whole`.
    fn fits(self, len: usize, whole: usize) -> bool {
        let last = self.offset as isize + self.step * (len as isize - 1);
        [self.offset as isize, last]
            .iter()
            .all(|end| (0..(whole * self.repeats) as isize).contains(end))
    }
}

impl Convolution {
    fn fits(&self, input: &[usize], filter: &[usize], output: &[usize]) -> bool {
        let has_output_len = |axis: usize| {
            let (before, after) = self.padding[axis];
            let reach = (filter[axis + 1] - 1) * self.dilation[axis] + 1;
            let room = (before + input[axis + 1] + after).checked_sub(reach);
            room.is_some_and(|room| room / self.stride[axis] + 1 == output[axis + 1])
        };
        [input, filter, output].iter().all(|shape| shape.len() == 5)
            && [input[0], input[4], filter[0]] == [output[0], filter[4] * self.groups, output[4]]
            && (0..3).all(has_output_len)
    }
}
