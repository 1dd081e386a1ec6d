//! Has a convolution add its bias and a residual as it stores its result, where the GPU's kernels can.
//!
//! A bias alone stays outside unless the sum must be stored, since the next generated kernel adds it
//! at no cost.

use burn_std::DType::F32;

use super::layout::strided;
use crate::Options;
use crate::graph::{Binary, Builder, Direction, Graph, Id, Op, Stride};

pub(crate) fn fuse_addends(graph: &Graph, options: Options) -> Graph {
    if !options.fuses_addends || !graph.nodes.iter().any(|node| node.op.is_convolution()) {
        return graph.clone();
    }
    let mut sums = Sums {
        graph,
        has_one_use: graph.has_one_use(),
        is_stored: read_from_memory(graph),
        is_fused: vec![false; graph.nodes.len()],
    };
    graph.rewrite(|builder, id, new_ids| {
        let [a, b] = graph.operands(id, Binary::Add)?;
        let terms = [a, b].map(|term| sums.terms(builder, new_ids, term, true, MAX_DEPTH)).concat();
        let fused = fuse(builder, terms, id, &sums)?;
        sums.is_fused[id] = true;
        Some(fused)
    })
}

/// How many additions and views deep a sum's terms are looked for.
const MAX_DEPTH: usize = 8;

struct Sums<'a> {
    graph: &'a Graph,
    has_one_use: Vec<bool>,
    is_stored: Vec<bool>,
    is_fused: Vec<bool>,
}

#[derive(Clone, Copy)]
struct Term {
    /// The term in the new graph, with the sum's axes.
    value: Id,
    /// Whether it is a convolution that can take the other terms, and that only this sum needs.
    takes_addends: bool,
}

/// For each node, whether it is an output or a library call's operand, under any views.
fn read_from_memory(graph: &Graph) -> Vec<bool> {
    let calls =
        graph.nodes.iter().filter(|node| matches!(node.op, Op::Convolve(..) | Op::Matmul(_)));
    let operands = calls.flat_map(|node| node.inputs.iter().copied());
    let mut is_read = vec![false; graph.nodes.len()];
    for id in operands.chain(graph.outputs.iter().map(|output| output.0)) {
        is_read[graph.base(id)] = true;
    }
    is_read
}

impl Sums<'_> {
    /// The terms that `id` is the sum of. `is_private` says that only the outer sum needs its user.
    fn terms(
        &self,
        builder: &mut Builder,
        new_ids: &[Id],
        id: Id,
        is_private: bool,
        depth: usize,
    ) -> Vec<Term> {
        let node = &self.graph[id];
        let is_private = is_private && self.has_one_use[id];
        let mut terms = Vec::new();
        match node.op {
            Op::Reshape | Op::Permute(_) if depth > 0 => {
                terms = self.terms(builder, new_ids, node.inputs[0], is_private, depth - 1);
                for term in &mut terms {
                    term.value = builder.copy_onto(node, term.value);
                }
            }
            Op::Binary(Binary::Add) if depth > 0 && (is_private || self.only_adds_a_bias(id)) => {
                for &input in &node.inputs {
                    terms.extend(self.terms(builder, new_ids, input, is_private, depth - 1));
                }
            }
            _ => {
                let takes_addends = is_private && self.suits_the_kernels(id);
                terms.push(Term { value: new_ids[id], takes_addends });
            }
        }
        terms
    }

    /// Whether the sum is a call's result plus a broadcast, and is never stored. As a residual it then
    /// needn't be stored either, since its bias can join the convolution's own.
    fn only_adds_a_bias(&self, sum: Id) -> bool {
        let graph = self.graph;
        let [result, bias] = [0, 1].map(|side| &graph[graph.base(graph[sum].inputs[side])]);
        !self.is_stored[sum]
            && !self.is_fused[sum]
            && !result.op.is_inline()
            && bias.shape.iter().max() == Some(&bias.len())
    }

    fn suits_the_kernels(&self, id: Id) -> bool {
        let node = &self.graph[id];
        match (&node.op, &node.inputs[..]) {
            (Op::Convolve(Direction::Forward, settings), &[_, filter]) => {
                settings.suits_hopper(&self.graph[filter].shape, node.dtype)
            }
            _ => false,
        }
    }
}

/// The sum as one convolution, if its other terms are biases and at most one residual.
fn fuse(builder: &mut Builder, mut terms: Vec<Term>, sum: Id, sums: &Sums) -> Option<Id> {
    let place = terms.iter().rposition(|term| term.takes_addends)?;
    let mut convolution = terms.remove(place).value;

    // The other terms get the convolution's own axes, with the channels last.
    let mut views = Vec::new();
    while builder[convolution].op.is_view() {
        let view = builder[convolution].clone();
        convolution = view.inputs[0];
        for term in &mut terms {
            term.value = match &view.op {
                Op::Permute(axes) => builder.unpermute(term.value, axes),
                _ => builder.reshape(term.value, &builder.shape(convolution)),
            };
        }
        views.push(view);
    }

    let mut node = builder[convolution].clone();
    let channels = node.shape[4];
    let (mut biases, mut residuals) = (Vec::new(), Vec::new());
    for Term { value, .. } in terms {
        let base = &builder[builder.base(value)];
        if strided(builder, value).is_some_and(|view| view.strides[..4] == [0; 4]) {
            let bias = builder.window(value, &[Stride::WHOLE; 5], &[1, 1, 1, 1, channels]);
            biases.push(builder.reshape(bias, &[channels]));
        } else if (base.len(), base.dtype) == (node.len(), node.dtype) && base.constant().is_none()
        {
            residuals.push(value);
        } else {
            return None;
        }
    }
    let saves_a_store = !residuals.is_empty() || sums.is_stored[sum];
    if residuals.len() > 1 || !saves_a_store || sums.graph[sum].dtype != node.dtype {
        return None;
    }
    if !biases.is_empty() {
        node.inputs.push(builder.fold(Binary::Add, &biases, F32));
    }
    node.inputs.extend(residuals);
    let mut result = builder.add(node.op, &node.inputs, &node.shape, node.dtype);
    for view in views.iter().rev() {
        result = builder.copy_onto(view, result);
    }
    Some(result)
}

#[test]
fn a_convolution_takes_its_bias_a_shortcut_and_the_shortcuts_bias() {
    use burn_std::DType::F16;

    let [picture, row] = [[1, 1, 4, 4, 8], [1, 1, 1, 1, 8]];
    let inputs = [
        (F16, &picture[..]),
        (F16, &[8, 1, 3, 3, 8]),
        (F16, &[8, 1, 1, 1, 8]),
        (F32, &row),
        (F32, &row),
    ];
    let before = crate::snapshots::graph(inputs, |b, [x, wide, narrow, bias, other_bias]| {
        let [y, shortcut] =
            [(wide, bias, 1), (narrow, other_bias, 0)].map(|(filter, bias, zeros)| {
                let padding = [(0, 0), (zeros, zeros), (zeros, zeros)];
                let same =
                    crate::Convolution { stride: [1; 3], padding, dilation: [1; 3], groups: 1 };
                let y = b.add(Op::Convolve(Direction::Forward, same), &[x, filter], &picture, F16);
                b.binary(Binary::Add, y, bias, F16)
            });
        vec![b.binary(Binary::Add, y, shortcut, F16)]
    });
    crate::snapshots::check("addends", &before);
}
