//! A convolution or one of its gradients, on cuDNN or on a kernel that is timed against it.

use burn_std::DType;

use super::{Call, Need, Operand};
use crate::graph::{Convolution, Direction, Graph, Id, Node, is_half};
use crate::plan::{Convolve, Lowering, Matmul, Matrices, Product, Step};

impl Convolution {
    /// Whether our own kernels for Hopper GPUs cover it. `filter` is the shape with the channels last.
    pub fn suits_hopper(&self, filter: &[usize], dtype: DType) -> bool {
        is_half(dtype)
            && filter[0].is_multiple_of(8)
            && filter[4].is_multiple_of(8)
            && filter[2..4] == [3, 3]
            && (self.stride, self.dilation, self.groups) == ([1; 3], [1; 3], 1)
            && self.padding[0].0.max(self.padding[0].1) < filter[1]
            && self.padding[1..] == [(1, 1); 2]
    }
}

#[derive(Debug)]
pub(super) struct ConvolutionCall(pub Direction, pub Convolution);

impl Call for ConvolutionCall {
    fn operands(&self, graph: &Graph, node: &Node) -> Vec<Operand> {
        let mut names = vec!["input", "filter", "output"];
        names.remove(self.0.place());
        let mut operands: Vec<_> =
            names.into_iter().map(|name| Operand(name, Need::Dense, node.dtype)).collect();
        for &addend in node.inputs.iter().skip(2) {
            operands.push(match graph[addend].shape.len() {
                1 => Operand("bias", Need::Dense, DType::F32),
                _ => Operand("residual", Need::Dense, node.dtype),
            });
        }
        operands
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        let (factors, addends) = graph[id].inputs.split_at(2);
        let addend =
            |rank: usize| addends.iter().find(|&&addend| graph[addend].shape.len() == rank);
        let mut nodes = factors.to_vec();
        nodes.insert(self.0.place(), id);
        let nodes = [nodes[0], nodes[1], nodes[2]];
        let step = Convolve {
            direction: self.0,
            convolution: self.1,
            operands: nodes.map(|operand| lowering.buffer(operand)),
            bias: addend(1).map(|&bias| lowering.buffer(bias)),
            residual: addend(5).map(|&residual| lowering.buffer(residual)),
            shapes: nodes.map(|operand| std::array::from_fn(|axis| graph[operand].shape[axis])),
        };
        lowering
            .push(as_product(&step, graph[id].dtype).map_or(Step::Convolve(step), Step::Matmul));
    }
}

/// A convolution that takes each pixel alone is a matrix product, which is quicker to plan and to queue.
fn as_product(step: &Convolve, dtype: DType) -> Option<Matmul> {
    let Convolve { direction, convolution, operands: [x, filter, y], shapes, .. } = *step;
    let [outputs, taps @ .., inputs] = shapes[1];
    if [taps, convolution.stride] != [[1; 3]; 2]
        || convolution.padding != [(0, 0); 3]
        || convolution.groups > 1
        || step.bias.or(step.residual).is_some()
    {
        return None;
    }
    let pixels = shapes[0][..4].iter().product();
    // Each factor with the length of its rows in memory, and whether it is transposed.
    let (factors, result, [rows, depth, columns]) = match direction {
        Direction::Forward => {
            ([(x, inputs, false), (filter, inputs, true)], y, [pixels, inputs, outputs])
        }
        Direction::InputGradient => {
            ([(y, outputs, false), (filter, inputs, false)], x, [pixels, outputs, inputs])
        }
        Direction::FilterGradient => {
            ([(y, outputs, true), (x, inputs, false)], filter, [outputs, pixels, inputs])
        }
    };
    let product = Product {
        batch: 1,
        rows,
        columns,
        depth,
        factors: factors.map(|(_, pitch, is_transposed)| Matrices::single(pitch, is_transposed)),
        dtype,
        fp8: None,
        result_dtype: dtype,
        has_bias: false,
    };
    let factors = factors.map(|factor| factor.0);
    Some(Matmul { product, factors, scales: None, bias: None, result })
}
