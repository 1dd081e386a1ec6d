//! Fuses nearest-neighbour upsampling with the convolution after it, forward and backward.
//!
//! Taps that read copies of one pixel can be summed first. So the pair is a transposed convolution of
//! the small input, whose stride is the upsampling's factor. For a factor of 2, the taps `a b c` along
//! an axis become `c, b + c, a + b, a`. In two dimensions that is 4/9 of the work, and the large input
//! is never stored. Summing the taps changes the rounding, so `f32` convolutions are left as they are.

use burn_std::DType::F32;

use super::layout::address;
use crate::HashMap;
use crate::graph::{
    Binary, Builder, Convolution, Direction, Graph, Id, Node, Op, Reduction, Stride, is_half,
};

/// The sums of taps are written out, with this many terms along an axis.
const MAX_FACTOR: usize = 4;

pub(crate) fn fuse_upsampling(graph: &Graph) -> Graph {
    let has_one_use = graph.has_one_use();
    // The input's gradient doesn't read the input, so it finds its factors here, by the input's shape.
    let mut seen = HashMap::<&[usize], [usize; 3]>::default();
    graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        match (&node.op, &node.inputs[..]) {
            (Op::Convolve(Direction::Forward | Direction::FilterGradient, _), &[large, other]) => {
                let pair = Pair::new(graph, node, repeat_factors(graph, large))?;
                seen.insert(&graph[large].shape, pair.factors);
                let small = pair.without_repeats(builder, new_ids[large]);
                if matches!(node.op, Op::Convolve(Direction::Forward, _)) {
                    Some(pair.forward(builder, node, small, new_ids[other]))
                } else {
                    Some(pair.filter_gradient(builder, node, small, new_ids[other]))
                }
            }
            (Op::Reduce(Reduction::Sum, _), _) => {
                let (gradient, steps) = summed_input_gradient(graph, &has_one_use, node)?;
                let pair = Pair::new(graph, gradient, *seen.get(&gradient.shape[..])?)?;
                let operands = [0, 1].map(|side| new_ids[gradient.inputs[side]]);
                pair.input_gradient(builder, gradient, operands, &steps)
            }
            _ => None,
        }
    })
}

/// How many neighbours along each spatial axis of `x` show the same element. This follows from the
/// views' index arithmetic, so `interpolate`, `expand` and `repeat_dim` all give it.
fn repeat_factors(graph: &Graph, x: Id) -> [usize; 3] {
    let digits = address(graph, x).1.digits();
    [1, 2, 3].map(|axis| {
        let of_axis = digits.iter().filter(|digit| digit.variable.number == axis);
        let units: Vec<_> = of_axis.map(|digit| digit.unit as usize).collect();
        let divides_all = |factor: &usize| units.iter().all(|unit| unit.is_multiple_of(*factor));
        units.iter().copied().find(divides_all).unwrap_or(1)
    })
}

/// The input's gradient that only `sum` needs, and the views and sums that lead from it to `sum`.
fn summed_input_gradient<'a>(
    graph: &'a Graph,
    has_one_use: &[bool],
    sum: &'a Node,
) -> Option<(&'a Node, Vec<&'a Node>)> {
    let mut steps = vec![sum];
    while has_one_use[steps[0].inputs[0]] {
        let source = &graph[steps[0].inputs[0]];
        match source.op {
            Op::Convolve(Direction::InputGradient, _) => return Some((source, steps)),
            Op::Reshape | Op::Permute(_) | Op::Reduce(Reduction::Sum, _) => steps.insert(0, source),
            _ => break,
        }
    }
    None
}

/// An upsampling and its convolution.
struct Pair {
    factors: [usize; 3],
    /// The strided convolution that the pair is the transpose of.
    strided: Convolution,
}

impl Pair {
    /// `None` if the convolution can't be fused, or if that saves less than a third of the work.
    fn new(graph: &Graph, node: &Node, factors: [usize; 3]) -> Option<Self> {
        let Op::Convolve(direction, settings) = node.op else { return None };
        let filter = match direction {
            Direction::Forward => &graph[node.inputs[1]].shape,
            Direction::InputGradient => &graph[node.inputs[0]].shape,
            Direction::FilterGradient => &node.shape,
        };
        let is_plain = (settings.stride, settings.dilation, settings.groups) == ([1; 3], [1; 3], 1);
        if !is_half(node.dtype) || !is_plain || factors.iter().any(|&factor| factor > MAX_FACTOR) {
            return None;
        }
        let mut strided = Convolution { stride: factors, ..settings };
        let [mut plain_work, mut fused_work] = [1, 1];
        for (axis, (before, after)) in settings.padding.into_iter().enumerate() {
            let taps = filter[axis + 1];
            strided.padding[axis] = (taps.checked_sub(before + 1)?, taps.checked_sub(after + 1)?);
            plain_work *= taps * factors[axis];
            fused_work *= taps + factors[axis] - 1;
        }
        if 3 * fused_work > 2 * plain_work {
            return None;
        }
        Some(Self { factors, strided })
    }

    fn forward(&self, builder: &mut Builder, node: &Node, small: Id, filter: Id) -> Id {
        let inputs = [self.summed_taps(builder, filter), small];
        let op = Op::Convolve(Direction::InputGradient, self.strided);
        builder.add(op, &inputs, &node.shape, node.dtype)
    }

    /// Each tap's gradient is the sum of the gradients of the summed taps that it is part of.
    fn filter_gradient(&self, builder: &mut Builder, node: &Node, small: Id, dy: Id) -> Id {
        let mut shape = node.shape.clone();
        shape.swap(0, 4);
        for (taps, factor) in shape.iter_mut().zip(self.of_each_axis()) {
            *taps += factor - 1;
        }
        let op = Op::Convolve(Direction::FilterGradient, self.strided);
        let mut gradient = builder.add(op, &[dy, small], &shape, node.dtype);
        for axis in 1..=3 {
            let terms: Vec<_> = (0..self.factors[axis - 1])
                .map(|shift| reversed(builder, gradient, axis, shift, node.shape[axis]))
                .collect();
            gradient = builder.fold(Binary::Add, &terms, F32);
        }
        builder.swap(gradient, 0, 4)
    }

    /// Replaces the result of the `steps`, if they sum each block of copies and nothing else.
    fn input_gradient(
        &self,
        builder: &mut Builder,
        node: &Node,
        [filter, dy]: [Id; 2],
        steps: &[&Node],
    ) -> Option<Id> {
        let shape = self.small_shape(&node.shape);
        if steps.last()?.len() != shape.iter().product::<usize>() {
            return None;
        }
        let inputs = [dy, self.summed_taps(builder, filter)];
        let op = Op::Convolve(Direction::Forward, self.strided);
        let block_sums = builder.add(op, &inputs, &shape, node.dtype);

        // Each place gets its block's sum. No sum of the steps may then run over two blocks.
        let strides = self.of_each_axis().map(|repeats| Stride { repeats, ..Stride::WHOLE });
        let mut result = builder.window(block_sums, &strides, &node.shape);
        for step in steps {
            let Op::Reduce(_, axes) = &step.op else {
                result = builder.copy_onto(step, result);
                continue;
            };
            let digits = address(builder, result).1.digits();
            if digits.iter().any(|digit| axes.contains(&digit.variable.number)) {
                return None;
            }
            result = builder.window(result, &vec![Stride::WHOLE; step.shape.len()], &step.shape);
        }
        Some(as_permutation(builder, result).unwrap_or(result))
    }

    /// The filter of the strided convolution.
    fn summed_taps(&self, builder: &mut Builder, filter: Id) -> Id {
        let filter = before_rounding(builder, filter);
        let mut taps = builder.swap(filter, 0, 4);
        for axis in 1..=3 {
            let factor = self.factors[axis - 1];
            let flipped = reversed(builder, taps, axis, 0, builder[taps].shape[axis]);
            let mut terms = Vec::new();
            for shift in 0..factor {
                let mut padding = [(0, 0); 5];
                padding[axis] = (shift, factor - 1 - shift);
                terms.push(builder.pad(flipped, &padding, 0.0));
            }
            taps = builder.fold(Binary::Add, &terms, F32);
        }
        taps
    }

    /// The upsampling's input, as a view of its result.
    fn without_repeats(&self, builder: &mut Builder, large: Id) -> Id {
        let strides = self.of_each_axis().map(|factor| Stride::new(0, factor as isize));
        let small = builder.window(large, &strides, &self.small_shape(&builder.shape(large)));
        as_permutation(builder, small).unwrap_or(small)
    }

    fn of_each_axis(&self) -> [usize; 5] {
        [1, self.factors[0], self.factors[1], self.factors[2], 1]
    }

    fn small_shape(&self, large: &[usize]) -> Vec<usize> {
        large.iter().zip(self.of_each_axis()).map(|(len, factor)| len / factor).collect()
    }
}

/// The same views of the master weight, so that its taps are rounded only after they are summed.
fn before_rounding(builder: &mut Builder, filter: Id) -> Id {
    let node = builder[filter].clone();
    if !node.op.is_view() {
        return builder.unrounded(filter);
    }
    let input = before_rounding(builder, node.inputs[0]);
    builder.copy_onto(&node, input)
}

/// The `len` positions from `start` on along `axis`, in reverse order.
fn reversed(builder: &mut Builder, x: Id, axis: usize, start: usize, len: usize) -> Id {
    let mut shape = builder.shape(x);
    shape[axis] = len;
    let mut strides = [Stride::WHOLE; 5];
    strides[axis] = Stride::new(start + len - 1, if len > 1 { -1 } else { 1 });
    builder.window(x, &strides, &shape)
}

/// Rebuilds a view that shows each element of its base once, with no window or broadcast. The
/// layout pass can then store the base in the order that the view needs.
fn as_permutation(builder: &mut Builder, view: Id) -> Option<Id> {
    let (base, address) = address(builder, view);
    let mut digits = address.linear_terms()?;
    digits.sort_by_key(|(_, stride)| *stride);
    let mut len = 1;
    for (digit, stride) in &digits {
        if *stride != len {
            return None;
        }
        len *= digit.base;
    }
    if len == 1 || [builder[base].len(), builder[view].len()] != [len as usize; 2] {
        return None;
    }
    let digits: Vec<_> = digits.into_iter().rev().map(|(digit, _)| digit).collect();
    let split: Vec<_> = digits.iter().map(|digit| digit.base as usize).collect();
    let mut axes: Vec<_> = (0..digits.len()).collect();
    axes.sort_by_key(|&axis| (digits[axis].variable.number, -digits[axis].unit));
    let split = builder.reshape(base, &split);
    let permuted = builder.permute(split, &axes);
    Some(builder.reshape(permuted, &builder.shape(view)))
}

#[test]
fn an_upsampling_joins_the_convolution_and_both_gradients() {
    use burn_std::DType::F16;

    let padding = [(0, 0), (0, 0), (1, 1)];
    let same = Convolution { stride: [1; 3], padding, dilation: [1; 3], groups: 1 };
    let [small, filter, large] = [[1, 1, 1, 5, 8], [8, 1, 1, 3, 8], [1, 1, 1, 10, 8]];
    let inputs = [(F16, &small[..]), (F16, &filter), (F16, &large)];
    let before = crate::snapshots::graph(inputs, |b, [x, weight, dy]| {
        let x = b.window(
            x,
            &[1, 1, 1, 2, 1].map(|repeats| Stride { repeats, ..Stride::WHOLE }),
            &large,
        );
        let y = b.add(Op::Convolve(Direction::Forward, same), &[x, weight], &large, F16);
        let dw = b.add(Op::Convolve(Direction::FilterGradient, same), &[x, dy], &filter, F16);
        let dx = b.add(Op::Convolve(Direction::InputGradient, same), &[weight, dy], &large, F16);
        let pairs = b.reshape(dx, &[5, 2, 8]);
        vec![y, dw, b.reduce(Reduction::Sum, pairs, &[1])]
    });
    crate::snapshots::check("upsampling", &before);
}
