//! A batch of matrix products, on cuBLASLt.

use burn_std::DType;

use super::quantize::{self, Quantize};
use super::{Call, Need, Operand};
use crate::graph::{Graph, Id, Node};
use crate::passes::strided;
use crate::plan::{Lowering, Matmul, Matrices, Product, Step};

/// It holds the type of the factors.
#[derive(Debug)]
pub(super) struct MatmulCall(pub DType);

fn matrices(graph: &Graph, factor: Id) -> Matrices {
    let view = strided(graph, factor).expect("the factors have been laid out");
    let shape = &graph[factor].shape;
    let is_transposed = shape[2] > 1 && view.strides[2] != 1;
    let [outer, inner] = if is_transposed { [2, 1] } else { [1, 2] };
    let pitch = view.strides[outer].max(shape[inner]);
    Matrices { offset: view.offset, stride: view.strides[0], pitch, is_transposed }
}

/// Which of a quantized factor's two copies has the product's sums running along memory.
pub(super) fn copy_for(graph: &Graph, product: Id, side: usize) -> usize {
    usize::from(matrices(graph, graph[product].inputs[side]).is_transposed == (side == 0))
}

impl Call for MatmulCall {
    fn operands(&self, _: &Graph, _: &Node) -> Vec<Operand> {
        let needs = [("left", Need::Matrices), ("right", Need::Matrices), ("bias", Need::Dense)];
        needs.map(|(name, need)| Operand(name, need, self.0)).into()
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        let node = &graph[id];
        let factors = [node.inputs[0], node.inputs[1]];
        let bias = node.inputs.get(2).map(|&bias| lowering.buffer(bias));
        let mut product = Product {
            batch: node.shape[0],
            rows: node.shape[1],
            columns: node.shape[2],
            depth: graph[factors[0]].shape[2],
            factors: factors.map(|factor| matrices(graph, factor)),
            dtype: self.0,
            fp8: None,
            result_dtype: node.dtype,
            has_bias: bias.is_some(),
        };
        let bases = factors.map(|factor| graph.base(factor));
        let (factors, scales) = match bases.map(|base| graph[base].op.as_fused::<Quantize>()) {
            [Some(left), Some(right)] => {
                product.fp8 = Some([left.0, right.0]);
                product.factors = [false, true]
                    .map(|is_transposed| Matrices::single(product.depth, is_transposed));
                let find = |name, side: usize| lowering.companions[&(name, bases[side])];
                let copy = |side| find(quantize::COPIES[copy_for(graph, id, side)], side);
                ([0, 1].map(copy), Some([0, 1].map(|side| find(quantize::SCALE, side))))
            }
            _ => (factors.map(|factor| lowering.buffer(factor)), None),
        };
        let result = lowering.buffer(id);
        lowering.push(Step::Matmul(Matmul { product, factors, scales, bias, result }));
    }
}
