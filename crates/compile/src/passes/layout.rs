//! Gives every stored value its place in memory.
//!
//! Afterwards each store is dense in its own shape, and views restore the shape that its users know.
//! Each reduction is along the rows of a matrix, or along the middle axis of three.

use burn_std::DType;

use super::memory_order::Order;
use super::running_sums;
use super::storage::{self, Need, Storage};
use crate::graph::{Builder, Graph, Id, Op, Reduction, is_half};
use crate::index::{Index, flatten, through_view};

/// A node's values as a strided view of the node under its views.
pub(crate) struct Strided {
    pub base: Id,
    pub offset: usize,
    /// 0 along an axis of length 1.
    pub strides: Vec<usize>,
}

pub(crate) fn strided(graph: &Graph, id: Id) -> Option<Strided> {
    let shape = &graph[id].shape;
    let variables = shape.iter().enumerate().map(|(axis, &len)| Index::variable(axis, len));
    let (base, address) = address(graph, id, variables.collect());
    Some(Strided {
        base,
        offset: address.constant.try_into().ok()?,
        strides: address.strides(shape.len())?,
    })
}

fn address(graph: &Graph, mut id: Id, mut position: Vec<Index>) -> (Id, Index) {
    while graph[id].op.is_view() {
        position = through_view(graph, &graph[id], &position);
        id = graph[id].inputs[0];
    }
    (id, flatten(&position, &graph[id].shape))
}

pub(crate) fn lay_out(graph: &Graph) -> Graph {
    const FEW: usize = 4096;
    let storage = storage::choose(graph);
    let is_running_sum = running_sums::find(graph, &storage);
    let mut builder = Builder::default();
    let mut new_ids = Vec::with_capacity(graph.nodes.len());
    // For each node, what computes it even if it is stored.
    let mut unstored = Vec::with_capacity(graph.nodes.len());
    // What library calls and outputs read in its place: for a running sum, a copy in its own type.
    let mut rounded: Vec<Id> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate() {
        let inputs: Vec<Id> = node.inputs.iter().map(|&input| rounded[input]).collect();
        let needs = storage::needs(graph, node);
        let new = match &node.op {
            Op::Reduce(reduction, axes) => {
                reduce(&mut builder, *reduction, new_ids[node.inputs[0]], axes, &node.shape)
            }
            Op::Matmul(_) if node.shape.len() != 3 => {
                let batch = node.len() / node.shape.iter().rev().take(2).product::<usize>();
                let of_three = |shape: &[usize]| [&[batch], &shape[shape.len() - 2..]].concat();
                let mut inputs = inputs.clone();
                inputs[..2]
                    .iter_mut()
                    .for_each(|x| *x = builder.reshape(*x, &of_three(&builder[*x].shape)));
                let inputs = operands(&mut builder, &inputs, &needs);
                let product =
                    builder.add(node.op.clone(), &inputs, &of_three(&node.shape), node.dtype);
                builder.reshape(product, &node.shape)
            }
            op if !needs.is_empty() => {
                let inputs = operands(&mut builder, &inputs, &needs);
                builder.add(op.clone(), &inputs, &node.shape, node.dtype)
            }
            // A few values are computed again, so that their users needn't wait for the store.
            Op::Window(strides) if node.len() * FEW <= graph[node.inputs[0]].len() => {
                builder.window(unstored[node.inputs[0]], strides, &node.shape)
            }
            _ => builder.copy(node, &new_ids),
        };
        unstored.push(if node.op.is_view() { builder.copy(node, &unstored) } else { new });
        let mut keep = |x: Id, dtype: DType, dense_view: Option<Id>| match dense_view {
            Some(view) => store_as(&mut builder, graph, [id, view], x, dtype),
            None => {
                let order = Order::of(&builder, x);
                let ordered = order.apply(&mut builder, x);
                let stored = store(&mut builder, ordered, dtype);
                order.undo(&mut builder, stored, &node.shape)
            }
        };
        let [kept, copy] = match storage[id] {
            Some(Storage { dtype, dense_view }) if is_running_sum[id] && is_half(dtype) => {
                let wide = keep(new, DType::F32, dense_view);
                [wide, keep(wide, dtype, dense_view)]
            }
            Some(Storage { dtype, dense_view }) => [keep(new, dtype, dense_view); 2],
            None if node.op.is_view() && inputs[0] != new_ids[node.inputs[0]] => {
                [new, builder.copy(node, &rounded)]
            }
            None => [new; 2],
        };
        new_ids.push(kept);
        rounded.push(copy);
    }
    let output = |&(id, dtype): &(Id, DType)| {
        (operand(&mut builder, rounded[id], Need::Dense, dtype), dtype)
    };
    let outputs = graph.outputs.iter().map(output).collect();
    builder.finish(outputs)
}

fn store(builder: &mut Builder, x: Id, dtype: DType) -> Id {
    builder.add(Op::Store, &[x], &builder.shape(x), dtype)
}

/// Stores `x`, which was `base` in the `old` graph, so that what was its `view` is dense.
fn store_as(builder: &mut Builder, old: &Graph, [base, view]: [Id; 2], x: Id, dtype: DType) -> Id {
    let mut views = Vec::from_iter(std::iter::successors(Some(view), |&id| {
        (id != base).then(|| old[id].inputs[0])
    }));
    views.pop();
    let viewed = views.iter().rev().fold(x, |x, &view| match &old[view].op {
        Op::Permute(axes) => builder.permute(x, axes),
        _ => builder.reshape(x, &old[view].shape),
    });
    let stored = store(builder, viewed, dtype);
    views.iter().fold(stored, |x, &view| match &old[view].op {
        Op::Permute(axes) => builder.unpermute(x, axes),
        _ => builder.reshape(x, &old[old[view].inputs[0]].shape),
    })
}

fn operands(builder: &mut Builder, inputs: &[Id], needs: &[(Need, DType)]) -> Vec<Id> {
    inputs.iter().zip(needs).map(|(&x, &(need, dtype))| operand(builder, x, need, dtype)).collect()
}

/// `x` if it is in memory as it is needed, and otherwise a dense copy.
fn operand(builder: &mut Builder, x: Id, need: Need, dtype: DType) -> Id {
    let base = &builder[builder.base(x)];
    let is_stored = !base.op.is_inline() && base.dtype == dtype;
    let shape = &builder[x].shape;
    let fits = |view: Strided| match need {
        Need::Dense => {
            let mut axes = shape.iter().zip(&view.strides).enumerate();
            base.len() == builder[x].len()
                && axes.all(|(axis, (&len, &stride))| {
                    len == 1 || stride == shape[axis + 1..].iter().product::<usize>()
                })
        }
        Need::Matrices => {
            let runs_along = |inner: usize, outer: usize| {
                (shape[inner] == 1 || view.strides[inner] == 1)
                    && (shape[outer] == 1 || view.strides[outer] >= shape[inner])
            };
            runs_along(2, 1) || runs_along(1, 2)
        }
        Need::AlignedRows => {
            view.strides[3] == 1
                && view.strides[..3].iter().chain([&view.offset]).all(|step| step % 8 == 0)
        }
        Need::Strided => true,
    };
    // What Burn has made and only Burn reads may be empty, or of any type.
    if is_stored
        && (!builder[x].op.is_view() && matches!(need, Need::Dense)
            || strided(builder, x).is_some_and(fits))
    {
        return x;
    }
    store(builder, x, dtype)
}

/// Reduces the runs of neighbouring factors one by one, the longest first.
fn reduce(
    builder: &mut Builder,
    reduction: Reduction,
    x: Id,
    axes: &[usize],
    shape: &[usize],
) -> Id {
    let order = Order::of(builder, x);
    let mut x = order.apply(builder, x);
    let mut factors = order.in_memory();
    loop {
        let len = |range: std::ops::Range<usize>| {
            factors[range].iter().map(|factor| factor.len).product::<usize>()
        };
        let is_reduced =
            |place: &usize| axes.contains(&factors[*place].axis) || factors[*place].len == 1;
        let run =
            |start: usize| start..start + (start..factors.len()).take_while(is_reduced).count();
        let longest = (0..factors.len()).map(run).max_by_key(|run| len(run.clone()));
        let Some(run) = longest.filter(|run| len(run.clone()) > 1) else { break };
        let lens = [len(0..run.start), len(run.clone()), len(run.end..factors.len())];
        x = reduce_middle(builder, reduction, x, lens);
        factors[run].iter_mut().for_each(|factor| factor.len = 1);
    }
    let x = builder.reshape(x, &factors.iter().map(|factor| factor.len).collect::<Vec<_>>());
    order.undo(builder, x, shape)
}

/// A long reduction with few results goes in chunks first, so that every multiprocessor has work.
fn reduce_middle(
    builder: &mut Builder,
    reduction: Reduction,
    x: Id,
    [outer, len, inner]: [usize; 3],
) -> Id {
    const BLOCKS: usize = 768;
    const COLUMNS_IN_A_BLOCK: usize = 256;
    /// With longer blocks, much of the GPU would idle during the last of them.
    const MOST_IN_A_BLOCK: usize = 1 << 16;
    const FEW_ELEMENTS: usize = 1 << 15;
    const PARTIAL_RESULTS: usize = 1024;
    let dtype = if builder[x].dtype.is_float() { DType::F32 } else { builder[x].dtype };
    let is_partial = matches!(builder[builder.base(x)].op, Op::Reduce(..));
    let wanted = match inner {
        _ if len * inner <= FEW_ELEMENTS || (is_partial && len <= PARTIAL_RESULTS) => len,
        1 if outer >= BLOCKS / 4 => len,
        1 => (outer * len / BLOCKS).max(FEW_ELEMENTS / 8),
        _ => {
            let rows = outer * len * inner.div_ceil(COLUMNS_IN_A_BLOCK) / BLOCKS;
            rows.min(MOST_IN_A_BLOCK / inner.min(COLUMNS_IN_A_BLOCK)).max(16).max(2048 / inner)
        }
    };
    let mut chunk = len;
    let mut x = builder.reshape(x, &[outer, len, inner]);
    if 2 * wanted <= len {
        let divisors = (wanted / 2..=2 * wanted).filter(|divisor| len % divisor == 0);
        let fit = |divisor: &usize| (!divisor.is_multiple_of(8), divisor.abs_diff(wanted));
        chunk = divisors.min_by_key(fit).unwrap_or(wanted.next_multiple_of(8));
        x = builder.pad(
            x,
            &[(0, 0), (0, len.next_multiple_of(chunk) - len), (0, 0)],
            reduction.identity(),
        );
    }
    let chunks = len.div_ceil(chunk);
    let [from, to] = [chunk, 1]
        .map(|middle| [outer * chunks, middle, inner][..2 + usize::from(inner > 1)].to_vec());
    let x = builder.reshape(x, &from);
    let result = builder.add(Op::Reduce(reduction, vec![1]), &[x], &to, dtype);
    if chunks == 1 {
        result
    } else {
        reduce_middle(builder, reduction, result, [outer, chunks, inner])
    }
}
