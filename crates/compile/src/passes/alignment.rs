//! Gives library calls the shapes that tensor cores need: rows of whole multiples of 16 bytes.

use crate::graph::{Builder, Convolution, Direction, Graph, Id, Node, Op, Stride};

const ROW_BYTES: usize = 16;

pub(crate) fn align_calls(graph: &Graph) -> Graph {
    graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        let inputs = || node.inputs.iter().map(|&input| new_ids[input]).collect::<Vec<_>>();
        match node.op {
            Op::Matmul(dtype) => align_product(builder, node, inputs(), ROW_BYTES / dtype.size()),
            Op::Convolve(direction, settings) if settings.groups == 1 && node.inputs.len() == 2 => {
                align_convolution(builder, node, inputs(), direction, settings)
            }
            _ => None,
        }
    })
}

/// `x` cut or padded with zeros at the end of each axis.
fn resized(builder: &mut Builder, x: Id, shape: &[usize]) -> Id {
    let common: Vec<_> = builder[x].shape.iter().zip(shape).map(|(&a, &b)| a.min(b)).collect();
    let x = builder.window(x, &vec![Stride::WHOLE; shape.len()], &common);
    let padding: Vec<_> = shape.iter().zip(common).map(|(len, kept)| (0, len - kept)).collect();
    builder.pad(x, &padding, 0.0)
}

fn align_product(
    builder: &mut Builder,
    node: &Node,
    mut inputs: Vec<Id>,
    unit: usize,
) -> Option<Id> {
    /// Below either, the copies may cost more than the slow product.
    const LEAST_MULTIPLICATIONS: usize = 1 << 24;
    const LEAST_LEN: usize = 32;
    let [rows, columns] = node.shape[..] else { return None };
    let depth = builder[inputs[0]].shape[1];
    let is_transposed = [0, 1].map(|side| matches!(builder[inputs[side]].op, Op::Permute(_)));
    let aligned = |len: usize, is_along_memory: bool| match is_along_memory {
        true => len.next_multiple_of(unit),
        false => len,
    };
    let lens = [rows, depth, columns];
    let padded @ [new_rows, new_depth, new_columns] = [
        aligned(rows, is_transposed[0]),
        aligned(depth, !is_transposed[0] || is_transposed[1]),
        aligned(columns, true),
    ];
    let is_worth_it = lens.iter().product::<usize>() >= LEAST_MULTIPLICATIONS
        && lens.iter().filter(|&&len| len >= LEAST_LEN).count() >= 2;
    if padded == lens || !is_worth_it {
        return None;
    }
    for (side, [outer, inner]) in
        [[new_rows, new_depth], [new_depth, new_columns]].into_iter().enumerate()
    {
        // Under its transposition, a factor's copy serves the backward pass too.
        inputs[side] = if is_transposed[side] {
            let plain = builder.transpose(inputs[side]);
            let plain = resized(builder, plain, &[inner, outer]);
            builder.transpose(plain)
        } else {
            resized(builder, inputs[side], &[outer, inner])
        };
    }
    if let Some(bias) = inputs.get_mut(2) {
        *bias = resized(builder, *bias, &[new_columns]);
    }
    let product = builder.add(node.op.clone(), &inputs, &[new_rows, new_columns], node.dtype);
    Some(resized(builder, product, &node.shape))
}

/// Pads the channels. A picture has so few that most would be zeros, so with a stride, each block of
/// pixels that a step passes over first becomes the channels of one pixel.
fn align_convolution(
    builder: &mut Builder,
    node: &Node,
    inputs: Vec<Id>,
    direction: Direction,
    mut settings: Convolution,
) -> Option<Id> {
    const FEW_CHANNELS: usize = 4;
    let unit = ROW_BYTES / node.dtype.size();
    let mut shapes: Vec<_> = inputs.iter().map(|&input| builder.shape(input)).collect();
    shapes.insert(direction.place(), node.shape.to_vec());
    let [input, filter, output] = <[Vec<usize>; 3]>::try_from(shapes).ok()?;
    let folds =
        input[4] <= FEW_CHANNELS && settings.dilation == [1; 3] && settings.stride != [1; 3];
    if !folds && input[4] % unit == 0 && output[4] % unit == 0 {
        return None;
    }

    let mut foldings = [&input, &filter, &output].map(|shape| Folding::none(shape));
    if folds {
        for axis in 0..3 {
            let block = std::mem::replace(&mut settings.stride[axis], 1);
            let before = std::mem::take(&mut settings.padding[axis]).0;
            let taps = filter[axis + 1].div_ceil(block);
            foldings[0].axes[axis] =
                FoldedAxis { before, blocks: output[axis + 1] + taps - 1, block };
            foldings[1].axes[axis] = FoldedAxis { before: 0, blocks: taps, block };
        }
    }
    let mut aligned = foldings.each_ref().map(Folding::folded_shape);
    aligned.iter_mut().for_each(|shape| shape[4] = shape[4].next_multiple_of(unit));
    aligned[1][0] = aligned[2][4];

    let places = (0..3).filter(|&place| place != direction.place());
    let operand = |(place, x): (usize, Id)| {
        let folded = foldings[place].fold(builder, x);
        resized(builder, folded, &aligned[place])
    };
    let operands: Vec<_> = places.zip(inputs).map(operand).collect();
    let folding = &foldings[direction.place()];
    let result = builder.add(
        Op::Convolve(direction, settings),
        &operands,
        &aligned[direction.place()],
        node.dtype,
    );
    let result = resized(builder, result, &folding.folded_shape());
    Some(folding.unfold(builder, result))
}

/// How a channels-last tensor of this `shape` is cut into blocks, each of which becomes a pixel.
struct Folding<'a> {
    shape: &'a [usize],
    axes: [FoldedAxis; 3],
}

#[derive(Clone, Copy)]
struct FoldedAxis {
    /// The zeros that come first.
    before: usize,
    blocks: usize,
    block: usize,
}

impl<'a> Folding<'a> {
    /// Takes each axis's place within a block to just before the channels.
    const ORDER: [usize; 8] = [0, 1, 3, 5, 2, 4, 6, 7];

    fn none(shape: &'a [usize]) -> Self {
        Self {
            shape,
            axes: [1, 2, 3].map(|axis| FoldedAxis { before: 0, blocks: shape[axis], block: 1 }),
        }
    }

    fn is_none(&self) -> bool {
        self.axes.iter().all(|axis| axis.block == 1)
    }

    /// The shape with these in place of the three middle axes.
    fn with(&self, middle: impl IntoIterator<Item = usize>) -> Vec<usize> {
        [self.shape[0]].into_iter().chain(middle).chain([self.shape[4]]).collect()
    }

    fn covered_shape(&self) -> Vec<usize> {
        self.with(self.axes.map(|axis| axis.blocks * axis.block))
    }

    fn split_shape(&self) -> Vec<usize> {
        self.with(self.axes.iter().flat_map(|axis| [axis.blocks, axis.block]))
    }

    fn folded_shape(&self) -> Vec<usize> {
        let mut shape = self.with(self.axes.map(|axis| axis.blocks));
        shape[4] *= self.axes.iter().map(|axis| axis.block).product::<usize>();
        shape
    }

    fn starts(&self) -> [usize; 5] {
        [0, self.axes[0].before, self.axes[1].before, self.axes[2].before, 0]
    }

    fn fold(&self, builder: &mut Builder, x: Id) -> Id {
        if self.is_none() {
            return x;
        }
        let x = builder.pad(x, &self.starts().map(|before| (before, 0)), 0.0);
        let x = resized(builder, x, &self.covered_shape());
        let x = builder.reshape(x, &self.split_shape());
        let x = builder.permute(x, &Self::ORDER);
        builder.reshape(x, &self.folded_shape())
    }

    fn unfold(&self, builder: &mut Builder, x: Id) -> Id {
        if self.is_none() {
            return x;
        }
        let split = self.split_shape();
        let x = builder.reshape(x, &Self::ORDER.map(|axis| split[axis]));
        let x = builder.unpermute(x, &Self::ORDER);
        let x = builder.reshape(x, &self.covered_shape());
        let starts = self.starts();
        let padded: Vec<_> =
            self.shape.iter().zip(starts).map(|(len, before)| before + len).collect();
        let x = resized(builder, x, &padded);
        builder.window(x, &starts.map(|before| Stride::new(before, 1)), self.shape)
    }
}
