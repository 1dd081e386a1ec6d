//! Random networks and their backward passes stay near `f32` under autocast.
//!
//! Burn can trace its autodiff only on a GPU. So each layer here spells its gradient as Burn does, and
//! the emulator can run it too.

use anyhow::ensure;
use burn::tensor::DType::{BF16, F16, F32};
use burn_ir::BaseOperationIr::Ones;
use burn_ir::Conv3dOptionsIr;
use burn_ir::FloatOperationIr::{Exp, Log, Recip, Sqrt, Tanh};
use burn_ir::NumericOperationIr::{MeanDim, SumDim};
use nilas_compile::Options;
use nilas_core::{Rng, Seed};
use nilas_tests::{Place, Result, Suite};

use super::case::{Case, Values, numbers};
use super::layers::errors;
use super::patterns::softmax;
use super::properties::{run_compiled, seeds};
use super::script::{Script, Value};
use super::traces::OPTIONS;

pub fn register(suite: &mut Suite) {
    suite.on_each_device(random_networks_stay_near_f32_in_each_mixed_precision);
}

const WIDTH: usize = 16;
/// Two samples of 16 tokens, or of 4 × 4 pixels.
const SHAPE: [usize; 2] = [32, WIDTH];

/// Takes the gradient of a layer's output, keeps those of its parameters, and gives that of its input.
type Backward<'a> = Box<dyn FnOnce(Value<'a>) -> Value<'a> + 'a>;

struct Network<'a> {
    script: &'a Script,
    rng: Rng,
}

impl<'a> Network<'a> {
    /// No half type holds its values exactly.
    fn tensor(&self, shape: &[usize], scale: f64, shift: f64) -> Value<'a> {
        self.script.data(shape, F32, |_| self.script.draw() * 0.87 * scale + shift)
    }

    fn layers(
        &mut self,
        mut x: Value<'a>,
        count: usize,
        depth: usize,
    ) -> (Value<'a>, Backward<'a>) {
        let mut backwards = Vec::new();
        for _ in 0..count {
            let (y, backward) = self.layer(x, depth);
            backwards.push(backward);
            x = y;
        }
        (x, Box::new(|gradient| backwards.into_iter().rfold(gradient, |g, backward| backward(g))))
    }

    fn layer(&mut self, x: Value<'a>, depth: usize) -> (Value<'a>, Backward<'a>) {
        match self.rng.below(if depth < 2 { 10 } else { 7 }) {
            0 | 1 => self.linear(x),
            2 => self.convolution(x),
            3 => self.attention(x),
            4 => self.norm(x),
            5 => {
                let y = x.apply(Tanh);
                (y, Box::new(move |gradient| gradient * (-(y * y) + 1.0)))
            }
            6 => {
                let sigmoid = (-((-x).apply(Exp) + 1.0).apply(Log)).apply(Exp);
                let backward = move |g| g * sigmoid + sigmoid * (-sigmoid + 1.0) * (g * x);
                (x * sigmoid, Box::new(backward))
            }
            7 | 8 => {
                let (y, backward) = self.layers(x, 2, depth + 1);
                (x + y, Box::new(move |gradient| gradient + backward(gradient)))
            }
            _ => self.script.autocast(F32, || self.layers(x, 2, depth + 1)),
        }
    }

    fn linear(&mut self, x: Value<'a>) -> (Value<'a>, Backward<'a>) {
        let weight = self.tensor(&[WIDTH; 2], 0.25, 0.0);
        let backward = move |gradient: Value<'a>| {
            let of_input = gradient.matmul(weight.swap(0, 1));
            x.swap(0, 1).matmul(gradient).keep();
            gradient.reduce(SumDim, 0).keep();
            of_input
        };
        (x.matmul(weight) + self.tensor(&[1, WIDTH], 0.1, 0.0), Box::new(backward))
    }

    fn convolution(&mut self, x: Value<'a>) -> (Value<'a>, Backward<'a>) {
        let pictures = |x: Value<'a>| x.reshape(&[2, 4, 4, WIDTH]).swap(1, 3);
        let rows = |x: Value<'a>| x.swap(1, 3).reshape(&SHAPE);
        let filter = self.tensor(&[WIDTH, WIDTH, 3, 3], 0.1, 0.0);
        let bias = self.tensor(&[WIDTH], 0.1, 0.0);
        let options =
            Conv3dOptionsIr { stride: [1; 3], padding: [1; 3], dilation: [1; 3], groups: 1 };
        let (y, gradients) = pictures(x).convolve(filter, Some(bias), options);
        let backward = move |gradient| {
            let [of_input, of_filter] = gradients(pictures(gradient));
            of_filter.keep();
            rows(of_input)
        };
        (rows(y), Box::new(backward))
    }

    /// Its mask has a constant that `f16` can't hold, and covers one whole row.
    fn attention(&mut self, x: Value<'a>) -> (Value<'a>, Backward<'a>) {
        let heads = x.reshape(&[2, 1, 16, WIDTH]);
        let [queries, keys] = [(); 2].map(|()| heads * self.tensor(&[1, 1, 1, WIDTH], 0.5, 0.0));
        let mask = self.script.mask(&[1, 1, 16, 16], 16);
        let scores = (queries.matmul(keys.swap(2, 3)) * 0.25).mask_fill(mask, -1e9);
        let (weights, of_scores) = softmax(scores);
        let backward = move |gradient: Value<'a>| {
            let own = gradient.reshape(&heads.shape());
            let of_weights = own.matmul(heads.swap(2, 3));
            let of_values = weights.swap(2, 3).matmul(own);
            let of_products = of_scores(of_weights).mask_fill(mask, 0.0) * 0.25;
            of_products.matmul(keys.swap(2, 3).swap(2, 3)).keep();
            queries.swap(2, 3).matmul(of_products).keep();
            gradient + of_values.reshape(&SHAPE)
        };
        (x + weights.matmul(heads).reshape(&SHAPE), Box::new(backward))
    }

    /// A layer norm, an RMS norm or a batch norm.
    fn norm(&mut self, x: Value<'a>) -> (Value<'a>, Backward<'a>) {
        let (axis, is_centered) = [(1, true), (1, false), (0, true)][self.rng.below(3)];
        let spread = move |g: Value<'a>| (g / SHAPE[axis] as f64).expand(&SHAPE);
        let centered = if is_centered { x - x.reduce(MeanDim, axis) } else { x };
        let deviation = ((centered * centered).reduce(MeanDim, axis) + 1e-5).apply(Sqrt);
        let normalized = centered / deviation;
        let gain = self.tensor(&[1, WIDTH], 0.1, 1.0);
        let backward = move |gradient: Value<'a>| {
            (gradient * normalized).reduce(SumDim, 0).keep();
            let gradient = gradient * gain;
            let slope = -centered / (deviation * deviation);
            let of_variance = (gradient * slope).reduce(SumDim, axis) / deviation * 0.5;
            let of_square = spread(of_variance) * centered;
            let gradient = gradient * deviation.apply(Recip) + of_square + of_square;
            if is_centered { gradient + spread((-gradient).reduce(SumDim, axis)) } else { gradient }
        };
        (normalized * gain, Box::new(backward))
    }
}

/// A network in `bf16-mixed`. Its backward pass is outside the scope, inside it, or left out.
fn draw(seed: u64) -> Case {
    let script = Script::new(F32, 1.0, None);
    let mut network = Network { script: &script, rng: Seed(seed).rng() };
    let [batch, target] = [(); 2].map(|()| network.tensor(&SHAPE, 1.0, 0.0));
    let count = 2 + network.rng.below(4);
    let mut forward = || {
        let (hidden, of_hidden) = network.layers(batch, count, 0);
        let (output, of_output) = network.linear(hidden);
        let error = output - target;
        let loss = (error * error).reduce(MeanDim, 1).reduce(MeanDim, 0).keep();
        if seed % 3 == 2 {
            output.keep();
        }
        // This scales the loss by 256.
        move || {
            of_hidden(of_output(loss.like(Ones) * error)).keep();
        }
    };
    match seed % 3 {
        0 => script.autocast(BF16, forward)(),
        1 => script.autocast(BF16, || forward()()),
        _ => drop(script.autocast(BF16, forward)),
    }
    script.finish()
}

/// Each result's relative error is at most 8 roundings of the half type. In FP8 it is at most 4
/// roundings of E5M2, which the gradients have. A GPU has FP8 only for larger products than these.
fn random_networks_stay_near_f32_in_each_mixed_precision(place: Place) -> Result<()> {
    let seeds = seeds(0..24)?;
    let cases: Vec<_> = seeds.clone().map(draw).collect();
    let expected = cases.iter().map(Case::on_flex).collect::<Result<Vec<_>>>()?;
    let mut modes = vec![(F16, OPTIONS, 8.0 / 2048.0), (BF16, OPTIONS, 8.0 / 256.0)];
    if place == Place::Cpu {
        modes.push((BF16, Options { least_fp8_len: Some(16), ..OPTIONS }, 4.0 / 8.0));
    }
    for (dtype, options, limit) in modes {
        let cases: Vec<_> = cases.iter().map(|case| case.clone().with_half_type(dtype)).collect();
        let results = run_compiled(place, &cases, options)?;
        let mut worst = 0.0f64;
        for (index, seed) in seeds.clone().enumerate() {
            let outputs = |values: &Values| -> Vec<_> {
                cases[index].outputs().iter().map(|tensor| numbers(&values[&tensor.id])).collect()
            };
            let errors = errors(&outputs(&results[index]), &outputs(&expected[index]));
            // This fails for a NaN too.
            ensure!(
                errors.iter().all(|&error| error <= limit),
                "network {seed} in {dtype:?} has the errors {errors:.5?}, above {limit}"
            );
            worst = errors.into_iter().fold(worst, f64::max);
        }
        println!("in {dtype:?}, the worst error is {:.2} of its limit", worst / limit);
        ensure!(worst > limit / 100.0, "nothing was rounded in {dtype:?}");
    }
    Ok(())
}
