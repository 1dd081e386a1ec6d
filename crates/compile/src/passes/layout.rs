//! Gives every stored value its place in memory.
//!
//! Afterwards each store is dense in its own shape, and views restore the shape that its users know.
//! Each reduction is along the rows of a matrix, or along the middle axis of three.

use burn_std::DType;

use super::memory_order::Order;
use super::reductions::reduce_in_stages;
use super::running_sums;
use super::storage::{self, Storage};
use crate::calls::{self, Need, Operand};
use crate::graph::{Builder, Graph, Id, Op, is_half};
use crate::index::{Index, flatten, through_view};

/// A node's values as a strided view of the node under its views.
pub(crate) struct Strided {
    pub base: Id,
    pub offset: usize,
    /// 0 along an axis of length 1.
    pub strides: Vec<usize>,
}

pub(crate) fn strided(graph: &Graph, id: Id) -> Option<Strided> {
    let (base, address) = address(graph, id);
    Some(Strided {
        base,
        offset: address.constant.try_into().ok()?,
        strides: address.strides(graph[id].shape.len())?,
    })
}

/// The node under the views of `id`, and the element of it that each position shows. The variables
/// have the numbers of the axes.
pub(super) fn address(graph: &Graph, mut id: Id) -> (Id, Index) {
    let axes = graph[id].shape.iter().enumerate();
    let mut position: Vec<_> = axes.map(|(axis, &len)| Index::variable(axis, len)).collect();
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
    let mut builder = Builder::with_capacity(2 * graph.nodes.len());
    let mut new_ids = Vec::with_capacity(graph.nodes.len());
    // For each node, what computes it even if it is stored.
    let mut unstored = Vec::with_capacity(graph.nodes.len());
    // What library calls and outputs read in its place: for a running sum, a copy in its own type.
    let mut rounded: Vec<Id> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate() {
        let inputs: Vec<Id> = node.inputs.iter().map(|&input| rounded[input]).collect();
        let needs = calls::operands(graph, node);
        let new = match &node.op {
            Op::Reduce(reduction, axes) => reduce_in_stages(
                &mut builder,
                *reduction,
                new_ids[node.inputs[0]],
                axes,
                &node.shape,
            ),
            Op::Matmul(_) if node.shape.len() != 3 => {
                let mut inputs = inputs.clone();
                inputs[..2]
                    .iter_mut()
                    .for_each(|x| *x = builder.reshape(*x, &with_three_axes(&builder[*x].shape)));
                let inputs = operands(&mut builder, &inputs, &needs);
                let product = builder.add(
                    node.op.clone(),
                    &inputs,
                    &with_three_axes(&node.shape),
                    node.dtype,
                );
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
        let [kept, copy] = match storage[id] {
            Some(own) if is_running_sum[id] && is_half(own.dtype) => {
                let wide = keep(&mut builder, graph, id, new, Storage { dtype: DType::F32, ..own });
                [wide, keep(&mut builder, graph, id, wide, own)]
            }
            Some(own) => [keep(&mut builder, graph, id, new, own); 2],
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

/// The shape of a batch of matrices, with one axis for the batch.
fn with_three_axes(shape: &[usize]) -> Vec<usize> {
    let (batch, matrix) = shape.split_at(shape.len() - 2);
    [&[batch.iter().product()], matrix].concat()
}

/// Stores `x`, which was `id` in the `old` graph. Unless a call needs another order, the store has
/// the order of the largest value that it is computed from.
fn keep(builder: &mut Builder, old: &Graph, id: Id, x: Id, storage: Storage) -> Id {
    let Storage { dtype, dense_view, factor_view } = storage;
    if let Some(view) = dense_view {
        let views = Views::between(old, id, view);
        let viewed = views.apply(builder, x);
        let stored = store(builder, viewed, dtype);
        return views.undo(builder, stored);
    }
    let order = Order::of(builder, x);
    let ordered = order.apply(builder, x);
    let stored = store(builder, ordered, dtype);
    let stored = order.undo(builder, stored, &old[id].shape);
    let Some(view) = factor_view else { return stored };

    // A product would copy a factor whose batch axes have no common stride. Storing it in the product's
    // order costs nothing, as long as the same axis stays contiguous.
    let views = Views::between(old, id, view);
    let factor = views.apply(builder, stored);
    let matrices = builder.reshape(factor, &with_three_axes(&old[view].shape));
    let (_, address) = address(builder, factor);
    let last = old[view].shape.len() - 1;
    let [by_rows, by_columns] =
        [last, last - 1].map(|axis| address.at(axis, 1) - address.at(axis, 0) == 1);
    if is_laid_out(builder, matrices, Need::Matrices, dtype) || !(by_rows || by_columns) {
        return stored;
    }
    let orient = |builder: &mut Builder, x| if by_rows { x } else { builder.transpose(x) };
    let factor = views.apply(builder, x);
    let factor = orient(builder, factor);
    let stored = store(builder, factor, dtype);
    let stored = orient(builder, stored);
    views.undo(builder, stored)
}

/// Reshapes and permutations of the old graph, from the outermost.
struct Views<'a> {
    old: &'a Graph,
    ids: Vec<Id>,
}

impl<'a> Views<'a> {
    fn between(old: &'a Graph, base: Id, mut view: Id) -> Self {
        let mut ids = Vec::new();
        while view != base {
            ids.push(view);
            view = old[view].inputs[0];
        }
        Self { old, ids }
    }

    fn apply(&self, builder: &mut Builder, x: Id) -> Id {
        self.ids.iter().rev().fold(x, |x, &view| builder.copy_onto(&self.old[view], x))
    }

    fn undo(&self, builder: &mut Builder, x: Id) -> Id {
        self.ids.iter().fold(x, |x, &view| match &self.old[view].op {
            Op::Permute(axes) => builder.unpermute(x, axes),
            _ => builder.reshape(x, &self.old[self.old[view].inputs[0]].shape),
        })
    }
}

fn operands(builder: &mut Builder, inputs: &[Id], needs: &[Operand]) -> Vec<Id> {
    inputs
        .iter()
        .zip(needs)
        .map(|(&x, &Operand(_, need, dtype))| operand(builder, x, need, dtype))
        .collect()
}

/// `x` if it is in memory as it is needed, and otherwise a dense copy.
fn operand(builder: &mut Builder, x: Id, need: Need, dtype: DType) -> Id {
    if is_laid_out(builder, x, need, dtype) { x } else { store(builder, x, dtype) }
}

fn is_laid_out(builder: &Builder, x: Id, need: Need, dtype: DType) -> bool {
    let base = &builder[builder.base(x)];
    let is_stored = !base.op.is_inline() && base.dtype == dtype;
    let shape = &builder[x].shape;
    if matches!(need, Need::DenseOrConstant) && builder[x].constant().is_some() {
        return true;
    }
    let is_dense_from = |first: usize, view: &Strided| {
        (first..shape.len()).all(|axis| {
            shape[axis] == 1 || view.strides[axis] == shape[axis + 1..].iter().product::<usize>()
        })
    };
    let is_dense = |view: &Strided| base.len() == builder[x].len() && is_dense_from(0, view);
    let fits = |view: Strided| match need {
        Need::Dense | Need::DenseOrConstant => is_dense(&view),
        Need::Rows => {
            let is_aligned = view.strides[0].is_multiple_of(8) && view.offset.is_multiple_of(8);
            is_dense(&view) || (is_aligned && is_dense_from(1, &view))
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
    let is_whole = !builder[x].op.is_view() && matches!(need, Need::Dense);
    is_stored && (is_whole || strided(builder, x).is_some_and(fits))
}
