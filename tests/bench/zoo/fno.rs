//! A Fourier neural operator. It keeps only the lowest modes, so its transforms are matrix products.
//! It learns to shift its input, under a relative L2 loss.

use std::f32::consts::TAU;

use burn::module::Param;
use burn::nn::Initializer;
use burn::nn::conv::Conv2d;
use burn::prelude::*;
use burn::tensor::activation::gelu;
use nilas_trainer::prelude::*;

use super::layers::conv;
use super::task::{Pictures, task};

/// A real and an imaginary part.
type Complex = [Tensor<4>; 2];

fn multiply([a, b]: Complex, [c, d]: Complex) -> Complex {
    let real = a.clone().matmul(c.clone()) - b.clone().matmul(d.clone());
    [real, a.matmul(d) + b.matmul(c)]
}

/// The Fourier transform to the `modes` frequencies from `first` on, as a matrix of positions by modes.
fn waves(side: usize, first: i64, modes: usize, device: &Device) -> Complex {
    let count = |range| Tensor::<1, Int>::arange(range, device).float();
    let phases = count(0..side as i64).reshape([1, 1, side, 1])
        * count(first..first + modes as i64).reshape([1, 1, 1, modes])
        * (-TAU / side as f32);
    [phases.clone().cos(), phases.sin()].map(|part| part / (side as f32).sqrt())
}

fn conjugate_transpose([real, imaginary]: Complex) -> Complex {
    [real.transpose(), -imaginary.transpose()]
}

#[derive(Module, Debug)]
struct Layer {
    /// A complex matrix of channels for each pair of modes.
    weights: [Param<Tensor<4>>; 2],
    bypass: Conv2d,
}

impl Layer {
    fn forward(&self, x: Tensor<4>, along_rows: &Complex, down_columns: &Complex) -> Tensor<4> {
        let spectrum = along_rows.clone().map(|waves| x.clone().matmul(waves));
        let spectrum = multiply(spectrum.map(Tensor::transpose), down_columns.clone());
        let by_mode = spectrum.map(|part| part.permute([2, 3, 0, 1]));
        let mixed = multiply(by_mode, self.weights.each_ref().map(Param::val));
        let mixed = mixed.map(|part| part.permute([2, 3, 0, 1]));
        let [a, b] = multiply(mixed, conjugate_transpose(down_columns.clone()));
        let [c, d] = conjugate_transpose(along_rows.clone());
        gelu(a.transpose().matmul(c) - b.transpose().matmul(d) + self.bypass.forward(x))
    }
}

#[derive(Module, Debug)]
pub struct NeuralOperator {
    lift: Conv2d,
    layers: [Layer; 4],
    head: [Conv2d; 2],
    modes: usize,
}

impl NeuralOperator {
    pub fn new(width: usize, modes: usize, device: &Device) -> Self {
        let weight = |()| {
            Initializer::Normal { mean: 0.0, std: 0.02 }
                .init([modes, 2 * modes, width, width], device)
        };
        let pointwise = |channels| conv(channels, 1, 1).init(device);
        Self {
            lift: pointwise([3, width]),
            layers: [(); 4]
                .map(|()| Layer { weights: [(); 2].map(weight), bypass: pointwise([width; 2]) }),
            head: [[width, 128], [128, 3]].map(pointwise),
            modes,
        }
    }

    fn loss(&self, (field, _): Pictures) -> Tensor<1> {
        let (side, device) = (field.dims()[3], field.device());
        let along_rows = waves(side, 0, self.modes, &device);
        let down_columns = waves(side, -(self.modes as i64), 2 * self.modes, &device);
        let mut x = self.lift.forward(field.clone());
        for layer in &self.layers {
            x = layer.forward(x, &along_rows, &down_columns);
        }
        let guess = self.head[1].forward(gelu(self.head[0].forward(x)));
        let truth = field.roll_dim(1, 3);
        let norm = |x: Tensor<4>| x.flatten::<2>(1, 3).square().sum_dim(1).sqrt();
        (norm(guess - truth.clone()) / norm(truth)).mean()
    }
}
task!(NeuralOperator, Pictures);
