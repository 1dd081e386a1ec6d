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
    let mut builder = Builder::default();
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
    let viewed = views.iter().rev().fold(x, |x, &view| builder.copy_onto(&old[view], x));
    let stored = store(builder, viewed, dtype);
    views.iter().fold(stored, |x, &view| match &old[view].op {
        Op::Permute(axes) => builder.unpermute(x, axes),
        _ => builder.reshape(x, &old[old[view].inputs[0]].shape),
    })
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
