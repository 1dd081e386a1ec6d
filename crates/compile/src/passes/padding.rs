//! Folds explicit zero padding into a convolution and its two gradients.
//!
//! Causal and uneven padding is written as `pad`, or as `cat` with zeros. Once the convolution knows
//! of it, no padded copy is stored, and the kernels can skip the frames that are all zeros.

use std::ops::Range;

use crate::graph::{Builder, Convolution, Direction, Graph, Id, Node, Op, Stride};

/// How many views and overlays deep the zeros are looked for.
const MAX_DEPTH: usize = 16;

pub(crate) fn fold_padding(graph: &Graph) -> Graph {
    let has_one_use = graph.has_one_use();
    graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        match node.op {
            Op::Convolve(
                direction @ (Direction::Forward | Direction::FilterGradient),
                settings,
            ) => {
                let inputs = node.inputs.iter().map(|&input| new_ids[input]).collect();
                Some(convolve_without_zeros(builder, node, inputs, direction, settings))
            }
            Op::Window(ref strides) if is_unshared_input_gradient(graph, &has_one_use, node) => {
                compute_only_the_slice(builder, new_ids[node.inputs[0]], strides, &node.shape)
            }
            _ => None,
        }
    })
}

/// Moves the zeros at the ends of the input's spatial axes into the convolution's padding.
fn convolve_without_zeros(
    builder: &mut Builder,
    node: &Node,
    mut inputs: Vec<Id>,
    direction: Direction,
    mut settings: Convolution,
) -> Id {
    let is_forward = direction == Direction::Forward;
    let filter = if is_forward { builder.shape(inputs[1]) } else { node.shape.to_vec() };
    for axis in 1..=3 {
        let kept = nonzero_range(builder, inputs[0], axis, MAX_DEPTH);
        let len = builder[inputs[0]].shape[axis];
        if !kept.is_empty()
            && let Some(padded) = with_more_padding(settings, &filter, axis, &kept, len)
            && let Some(input) = narrow(builder, inputs[0], axis, kept)
        {
            settings = padded;
            inputs[0] = input;
        }
    }
    builder.add(Op::Convolve(direction, settings), &inputs, &node.shape, node.dtype)
}

/// Whether `view` is the only user of an input's gradient. Otherwise all of that is needed anyway.
fn is_unshared_input_gradient(graph: &Graph, has_one_use: &[bool], view: &Node) -> bool {
    let source = view.inputs[0];
    has_one_use[source]
        && match &graph[source].op {
            Op::Convolve(direction, _) => *direction == Direction::InputGradient,
            op => op.is_view() && is_unshared_input_gradient(graph, has_one_use, &graph[source]),
        }
}

/// Autodiff computes the gradient of the padded input, and slices off the padding's part.
fn compute_only_the_slice(
    builder: &mut Builder,
    mut gradient: Id,
    strides: &[Stride],
    shape: &[usize],
) -> Option<Id> {
    for (axis, stride) in strides.iter().enumerate() {
        if *stride != Stride::new(stride.offset, 1) {
            return None;
        }
        gradient = narrow(builder, gradient, axis, stride.offset..stride.offset + shape[axis])?;
    }
    Some(gradient)
}

/// The settings for an input of which only `kept`, out of `len` positions along `axis`, is left.
/// `None` if an output would then see nothing but padding, which not every kernel allows.
fn with_more_padding(
    mut settings: Convolution,
    filter: &[usize],
    axis: usize,
    kept: &Range<usize>,
    len: usize,
) -> Option<Convolution> {
    let (before, after) = settings.padding[axis - 1];
    let (before, after) = (before + kept.start, after + len - kept.end);
    if before.max(after) > (filter[axis] - 1) * settings.dilation[axis - 1] {
        return None;
    }
    settings.padding[axis - 1] = (before, after);
    Some(settings)
}

/// The range along `axis` outside which `x` is known to be zero.
fn nonzero_range(graph: &Graph, x: Id, axis: usize, depth: usize) -> Range<usize> {
    let node = &graph[x];
    let whole = 0..node.shape[axis];
    if node.constant() == Some(0.0) {
        return 0..0;
    }
    if depth == 0 {
        return whole;
    }
    if let Some(inner_axis) = axis_of_input(graph, node, axis) {
        return nonzero_range(graph, node.inputs[0], inner_axis, depth - 1);
    }
    let Op::Overlay(starts) = &node.op else { return whole };
    let base = nonzero_range(graph, node.inputs[0], axis, depth - 1);
    let patch = nonzero_range(graph, node.inputs[1], axis, depth - 1);
    let patch = patch.start + starts[axis]..patch.end + starts[axis];
    match (base.is_empty(), patch.is_empty()) {
        (_, true) => base,
        (true, false) => patch,
        (false, false) => base.start.min(patch.start)..base.end.max(patch.end),
    }
}

/// Builds `x` again with only the positions `kept` along `axis`. `None` if that would take a slice
/// of a tensor, which a convolution can't read without a copy.
fn narrow(builder: &mut Builder, x: Id, axis: usize, kept: Range<usize>) -> Option<Id> {
    let mut node = builder[x].clone();
    let inner_axis = axis_of_input(builder, &node, axis);
    let len = std::mem::replace(&mut node.shape[axis], kept.len());
    if kept.len() == len {
        return Some(x);
    }
    if let Some(inner_axis) = inner_axis {
        let input = narrow(builder, node.inputs[0], inner_axis, kept)?;
        return Some(builder.copy_onto(&node, input));
    }
    match node.op {
        Op::Constant(value) => Some(builder.constant(value.get(), &node.shape, node.dtype)),
        Op::Overlay(mut starts) => {
            let base = narrow(builder, node.inputs[0], axis, kept.clone())?;
            let start = starts[axis];
            let end = start + builder[node.inputs[1]].shape[axis];
            let shared = kept.start.max(start)..kept.end.min(end);
            if shared.is_empty() {
                return Some(base);
            }
            starts[axis] = shared.start - kept.start;
            let patch =
                narrow(builder, node.inputs[1], axis, shared.start - start..shared.end - start)?;
            if builder[patch].shape != node.shape {
                return Some(builder.add(
                    Op::Overlay(starts),
                    &[base, patch],
                    &node.shape,
                    node.dtype,
                ));
            }
            // Without the overlay, a wider patch would be stored in its own type before it is rounded.
            let has_type = builder[patch].dtype == node.dtype;
            Some(if has_type { patch } else { builder.cast(patch, node.dtype) })
        }
        Op::Convolve(Direction::InputGradient, settings) if (1..=3).contains(&axis) => {
            let filter = builder.shape(node.inputs[0]);
            let settings = with_more_padding(settings, &filter, axis, &kept, len)?;
            let op = Op::Convolve(Direction::InputGradient, settings);
            Some(builder.add(op, &node.inputs, &node.shape, node.dtype))
        }
        _ => None,
    }
}

/// The axis of the node's input that becomes `axis`, if the node leaves that axis as it is.
fn axis_of_input(graph: &Graph, node: &Node, axis: usize) -> Option<usize> {
    match &node.op {
        Op::Cast => Some(axis),
        Op::Permute(axes) => Some(axes[axis]),
        Op::Reshape => {
            let input = &graph[node.inputs[0]].shape;
            let len_and_stride = |shape: &[usize], axis: usize| {
                (shape[axis], shape[axis + 1..].iter().product::<usize>())
            };
            let wanted = len_and_stride(&node.shape, axis);
            (0..input.len()).find(|&inner| len_and_stride(input, inner) == wanted)
        }
        _ => None,
    }
}

#[test]
fn causal_zeros_join_the_convolution_and_both_gradients() {
    use burn_std::DType::F32;

    let plain = Convolution { stride: [1; 3], padding: [(0, 0); 3], dilation: [1; 3], groups: 1 };
    let [input, filter, padded] = [[1, 4, 1, 1, 8], [8, 3, 1, 1, 8], [1, 6, 1, 1, 8]];
    let inputs = [(F32, &input[..]), (F32, &filter), (F32, &input)];
    let before = crate::snapshots::graph(inputs, |b, [x, weight, dy]| {
        let x = b.pad(x, &[(0, 0), (2, 0), (0, 0), (0, 0), (0, 0)], 0.0);
        let y = b.add(Op::Convolve(Direction::Forward, plain), &[x, weight], &input, F32);
        let dw = b.add(Op::Convolve(Direction::FilterGradient, plain), &[x, dy], &filter, F32);
        let dx = b.add(Op::Convolve(Direction::InputGradient, plain), &[weight, dy], &padded, F32);
        vec![y, dw, b.window(dx, &[0, 2, 0, 0, 0].map(|start| Stride::new(start, 1)), &input)]
    });
    crate::snapshots::check("padding", &before);
}
