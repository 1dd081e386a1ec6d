//! Moves into a matrix product what cuBLASLt does at no cost: a bias, a transposition, a wider result.

use burn_std::DType;

use crate::graph::{Binary, Graph, Id, Op};

pub(crate) fn fuse_epilogues(graph: &Graph) -> Graph {
    let users = graph.users();
    let is_output = graph.is_output();
    // The product under `id` and any reshape, if nothing else needs it.
    let lone_product = |id: Id| {
        let inner = if graph[id].op == Op::Reshape { graph[id].inputs[0] } else { id };
        let is_lone = |id: Id| users[id].len() == 1 && !is_output[id];
        let is_plain = graph[inner].op.is_matmul() && graph[inner].inputs.len() == 2;
        (is_plain && is_lone(id) && is_lone(inner)).then_some(inner)
    };
    let fused = graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        match &node.op {
            Op::Permute(axes) if *axes == [1, 0] && graph[node.inputs[0]].op.is_matmul() => {
                let product = &graph[lone_product(node.inputs[0])?];
                let inputs = [1, 0].map(|side| builder.transpose(new_ids[product.inputs[side]]));
                Some(builder.add(product.op.clone(), &inputs, &node.shape, product.dtype))
            }
            Op::Binary(Binary::Add) => {
                let product = &graph[lone_product(node.inputs[0])?];
                let bias = graph.unexpanded(node.inputs[1]);
                let [_, columns] = product.shape[..] else { return None };
                let is_row =
                    graph[bias].len() == columns && graph[bias].shape.last() == Some(&columns);
                // The library rounds the bias to the factors' type, and the sum to the product's.
                let has_one_type =
                    node.dtype == product.dtype && product.op == Op::Matmul(node.dtype);
                if !is_row || !has_one_type || bias == node.inputs[0] {
                    return None;
                }
                let bias = builder.reshape(new_ids[bias], &[columns]);
                let inputs = [new_ids[product.inputs[0]], new_ids[product.inputs[1]], bias];
                let sum = builder.add(product.op.clone(), &inputs, &product.shape, product.dtype);
                Some(builder.reshape(sum, &node.shape))
            }
            _ => None,
        }
    });
    widen_results(fused)
}

/// A product that is only an `f32` output, as a weight's gradient is, is written as one at once.
fn widen_results(graph: Graph) -> Graph {
    let users = graph.users();
    let mut is_wide = vec![false; graph.nodes.len()];
    for &(id, dtype) in &graph.outputs {
        let inner = if graph[id].op == Op::Reshape { graph[id].inputs[0] } else { id };
        let is_alone =
            graph.outputs.iter().filter(|output| [id, inner].contains(&output.0)).count() == 1;
        is_wide[inner] = dtype == DType::F32
            && is_alone
            && users[id].is_empty()
            && users[inner].len() == usize::from(inner != id);
    }
    graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        let [a, b] = node.inputs[..] else { return None };
        (is_wide[id] && node.op.is_matmul()).then(|| {
            builder.add(node.op.clone(), &[new_ids[a], new_ids[b]], &node.shape, DType::F32)
        })
    })
}
