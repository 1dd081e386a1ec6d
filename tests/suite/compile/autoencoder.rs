//! A small video autoencoder of stock layers gets the same rewrites as IceVAE. It shares no code with
//! IceVAE, and spells each step in another way.

use burn::nn::conv::{Conv2d, Conv2dConfig, Conv3d, Conv3dConfig};
use burn::nn::interpolate::Interpolate2dConfig;
use burn::nn::{PaddingConfig2d, PaddingConfig3d, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::activation::silu;
use nilas_compile::plan::{Convolve, Step};
use nilas_core::Seed;
use nilas_precision::loss;
use nilas_tests::{Result, Suite};

use super::emulator::Compiled;
use super::models::Model;
use super::traces::{OPTIONS, load};

pub fn register(suite: &mut Suite) {
    suite.test(a_stock_autoencoder_gets_every_convolution_rewrite);
}

const CHANNELS: usize = 16;
const CLIP: [usize; 5] = [2, 8, 3, 8, 12];

#[derive(Module, Debug)]
pub struct Autoencoder {
    stem: Conv3d,
    norms: [RmsNorm; 2],
    block: [Conv3d; 2],
    down: Conv2d,
    up: [Conv2d; 2],
}

/// Puts two frames of zeros first, with `cat`.
fn causal(layer: &Conv3d, x: Tensor<5>) -> Tensor<5> {
    let past = x.clone().narrow(2, 0, 2).zeros_like();
    layer.forward(Tensor::cat(vec![past, x], 2))
}

/// Doubles the rows and then the columns, with `repeat_dim`.
fn doubled(x: Tensor<4>) -> Tensor<4> {
    let [batch, channels, rows, columns] = x.dims();
    let x = x.unsqueeze_dim::<5>(3).repeat_dim(3, 2).reshape([batch, channels, 2 * rows, columns]);
    x.unsqueeze_dim::<5>(4).repeat_dim(4, 2).reshape([batch, channels, 2 * rows, 2 * columns])
}

impl Model for Autoencoder {
    const NAME: &'static str = "autoencoder";

    fn new(device: &Device) -> Self {
        let solid = |inputs| {
            let padding = PaddingConfig3d::Explicit(0, 1, 1);
            Conv3dConfig::new([inputs, CHANNELS], [3; 3]).with_padding(padding).init(device)
        };
        let planar = |outputs| Conv2dConfig::new([CHANNELS, outputs], [3; 2]);
        Self {
            stem: solid(CLIP[1]),
            norms: [(); 2].map(|()| RmsNormConfig::new(CHANNELS).init(device)),
            block: [CHANNELS; 2].map(solid),
            down: planar(CHANNELS).with_stride([2; 2]).init(device),
            up: [CHANNELS, CLIP[1]]
                .map(|outputs| planar(outputs).with_padding(PaddingConfig2d::Same).init(device)),
        }
    }

    fn loss(&self, device: &Device) -> Tensor<1> {
        let clip: Tensor<5> = Seed(1).rng().normal_tensor(CLIP, device);
        let x = causal(&self.stem, clip.clone());
        let mut hidden = x.clone();
        for (norm, layer) in self.norms.iter().zip(&self.block) {
            hidden = causal(layer, silu(norm.forward(hidden.swap_dims(1, 4)).swap_dims(1, 4)));
        }
        let frames = |x: Tensor<5>| x.swap_dims(1, 2).flatten::<4>(0, 1);
        let mut x = frames(x + hidden);
        for axis in [2, 3] {
            x = Tensor::cat(vec![x.clone(), x.narrow(axis, 0, 1).zeros_like()], axis);
        }
        let x = self.down.forward(x);
        let x = self.up[0].forward(doubled(x));
        let interpolate = Interpolate2dConfig::new().with_scale_factor(Some([2.0; 2])).init();
        let x = self.up[1].forward(interpolate.forward(silu(x)));
        loss::mse(x, doubled(frames(clip)))
    }
}

fn a_stock_autoencoder_gets_every_convolution_rewrite() -> Result<()> {
    let plan = Compiled::new(load::<Autoencoder>()?, OPTIONS)?.plan;
    let count = |is_counted: &dyn Fn(&Convolve) -> bool| {
        plan.steps
            .iter()
            .filter(|step| matches!(step, Step::Convolve(step) if is_counted(step)))
            .count()
    };
    // Each layer has three convolutions, but nothing needs the gradient of the stem's input.
    assert_eq!(count(&|_| true), 17);
    assert_eq!(count(&|step| step.convolution.padding == [(2, 0), (1, 1), (1, 1)]), 8);
    assert_eq!(count(&|step| step.convolution.padding == [(0, 0), (0, 1), (0, 1)]), 3);
    assert_eq!(count(&|step| step.shapes[1][1..4] == [1, 4, 4]), 6);
    assert_eq!(count(&|step| step.bias.is_some() && step.residual.is_some()), 1);

    // Each norm has one kernel forward, and one backward that also sums its gain's gradient.
    let kernels = |text: &str| plan.steps.iter().filter(|step| step.label().contains(text)).count();
    assert_eq!(kernels("×16: 1 stores, 1 row and 0 column"), 2);
    assert_eq!(kernels("×16: 1 stores, 1 row and 2 column"), 2);
    Ok(())
}
