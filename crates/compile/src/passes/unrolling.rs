//! Writes out reductions and matrix products of very few terms, so that they fuse with their neighbours.
//! A rotary embedding has both, and so has the gradient of grouped keys.

use crate::graph::{Binary, Builder, Graph, Id, Op, Stride, with_f32_range};

pub(super) const MOST_TERMS: usize = 4;

pub(crate) fn unroll_short_sums(graph: &Graph) -> Graph {
    graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        let (combine, terms) = match (&node.op, &node.inputs[..]) {
            (Op::Reduce(reduction, axes), &[x]) if graph[x].len() <= MOST_TERMS * node.len() => {
                let split = |terms: Vec<Id>, &axis: &usize| {
                    terms.into_iter().flat_map(|term| slices(builder, term, axis)).collect()
                };
                (reduction.combine()?, axes.iter().fold(vec![new_ids[x]], split))
            }
            (Op::Matmul(_), &[a, b]) if graph[a].shape.last() <= Some(&MOST_TERMS) => {
                let last = node.shape.len() - 1;
                let columns = slices(builder, new_ids[a], last);
                let rows = slices(builder, new_ids[b], last - 1);
                let dtype = if rows.len() == 1 { node.dtype } else { with_f32_range(node.dtype) };
                let product = |(column, row)| builder.binary(Binary::Mul, column, row, dtype);
                (Binary::Add, columns.into_iter().zip(rows).map(product).collect())
            }
            _ => return None,
        };
        let result = builder.fold(combine, &terms, node.dtype);
        // A product was rounded. Its users must still agree on its value, as `argmax` needs.
        Some(if node.op.is_matmul() { builder.cast(result, node.dtype) } else { result })
    })
}

fn slices(builder: &mut Builder, x: Id, axis: usize) -> Vec<Id> {
    let mut shape = builder.shape(x);
    let mut strides = vec![Stride::WHOLE; shape.len()];
    let slice_count = std::mem::replace(&mut shape[axis], 1);
    let slice = |place| {
        strides[axis] = Stride::new(place, 1);
        builder.window(x, &strides, &shape)
    };
    (0..slice_count).map(slice).collect()
}
