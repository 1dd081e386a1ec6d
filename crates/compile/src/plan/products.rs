//! Lowers matrix products, and the FP8 copies of their factors.

use burn_std::DType;

use super::lower::Lowering;
use super::{BufferId, Convolve, Matmul, Matrices, Product};
use crate::graph::{Direction, Fp8, Graph, Id};
use crate::passes::strided;
use crate::source;

/// A matrix in FP8.
#[derive(Clone, Copy)]
pub(super) struct Quantized {
    format: Fp8,
    scale: BufferId,
    /// As it lies, and transposed. One that no product reads is empty.
    copies: [BufferId; 2],
}

fn matrices(graph: &Graph, factor: Id) -> Matrices {
    let view = strided(graph, factor).expect("the factors have been laid out");
    let shape = &graph[factor].shape;
    let is_transposed = shape[2] > 1 && view.strides[2] != 1;
    let [outer, inner] = if is_transposed { [2, 1] } else { [1, 2] };
    let pitch = view.strides[outer].max(shape[inner]);
    Matrices { offset: view.offset, stride: view.strides[0], pitch, is_transposed }
}

/// The one of a [`Quantized`] factor's copies in which the product's sums run along memory.
fn copy_for(graph: &Graph, product: Id, side: usize) -> usize {
    usize::from(matrices(graph, graph[product].inputs[side]).is_transposed == (side == 0))
}

impl Lowering<'_> {
    pub(super) fn quantize(&mut self, id: Id, format: Fp8) {
        let graph = self.graph;
        let mut wanted = [false; 2];
        let mut views = vec![id];
        while let Some(view) = views.pop() {
            for &user in &self.users[view] {
                if graph[user].op.is_view() {
                    views.push(user);
                } else {
                    let sides = (0..2).filter(|&side| graph[user].inputs[side] == view);
                    sides.for_each(|side| wanted[copy_for(graph, user, side)] = true);
                }
            }
        }
        let scale = self.temporary(1, DType::F32);
        let copies = wanted
            .map(|is_wanted| self.temporary(usize::from(is_wanted) * graph[id].len(), DType::U8));
        self.launch(source::quantize(graph, id, format, wanted), &[scale, copies[0], copies[1]]);
        self.quantized.insert(id, Quantized { format, scale, copies });
    }

    pub(super) fn matmul(&mut self, id: Id, dtype: DType) -> Matmul {
        let graph = self.graph;
        let node = &graph[id];
        let factors = [node.inputs[0], node.inputs[1]];
        let bias = node.inputs.get(2).map(|&bias| self.buffer(bias));
        let mut product = Product {
            batch: node.shape[0],
            rows: node.shape[1],
            columns: node.shape[2],
            depth: graph[factors[0]].shape[2],
            factors: factors.map(|factor| matrices(graph, factor)),
            dtype,
            fp8: None,
            result_dtype: node.dtype,
            has_bias: bias.is_some(),
        };
        let [left, right] = factors.map(|factor| self.quantized.get(&graph.base(factor)).copied());
        let Some(both) = left.zip(right).map(<[Quantized; 2]>::from) else {
            let factors = factors.map(|factor| self.buffer(factor));
            return Matmul { product, factors, scales: None, bias, result: self.buffer(id) };
        };
        product.fp8 = Some(both.map(|factor| factor.format));
        product.factors = [false, true].map(|is_transposed| Matrices {
            offset: 0,
            stride: 0,
            pitch: product.depth,
            is_transposed,
        });
        Matmul {
            product,
            factors: [0, 1].map(|side| both[side].copies[copy_for(graph, id, side)]),
            scales: Some(both.map(|factor| factor.scale)),
            bias,
            result: self.buffer(id),
        }
    }
}

/// A convolution that takes each pixel alone is a matrix product, which is quicker to plan and to queue.
pub(super) fn as_product(step: &Convolve, dtype: DType) -> Option<Matmul> {
    let Convolve {
        direction,
        convolution,
        operands: [x, filter, y],
        shapes,
        bias: None,
        residual: None,
    } = *step
    else {
        return None;
    };
    let [outputs, taps @ .., inputs] = shapes[1];
    if [taps, convolution.stride] != [[1; 3]; 2]
        || convolution.padding != [(0, 0); 3]
        || convolution.groups > 1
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
        factors: factors.map(|(_, pitch, is_transposed)| Matrices {
            offset: 0,
            stride: 0,
            pitch,
            is_transposed,
        }),
        dtype,
        fp8: None,
        result_dtype: dtype,
        has_bias: false,
    };
    Some(Matmul {
        product,
        factors: factors.map(|factor| factor.0),
        scales: None,
        bias: None,
        result,
    })
}
