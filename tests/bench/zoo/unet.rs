//! A latent-diffusion denoiser of three levels.

use burn::nn::GroupNormConfig;
use burn::nn::interpolate::Interpolate2dConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use nilas_trainer::prelude::*;

use super::layers::{Attention, conv, linear};
use super::nn::{Conv2d, GroupNorm, Linear, layer, silu};
use super::task::{Pictures, task};

#[derive(Module, Debug)]
pub struct UnetBlock {
    norms: [GroupNorm; 2],
    convs: [Conv2d; 2],
    time: Linear,
    shortcut: Option<Conv2d>,
    attention: Option<(GroupNorm, Attention)>,
}

impl UnetBlock {
    fn new([from, to]: [usize; 2], width: usize, device: &Device) -> Self {
        let norm = |channels| layer(GroupNormConfig::new(32, channels).init(device));
        let conv = |channels, kernel| layer(conv(channels, kernel, 1).init(device));
        Self {
            norms: [norm(from), norm(to)],
            convs: [conv([from, to], 3), conv([to, to], 3)],
            time: linear(4 * width, to, device),
            shortcut: (from != to).then(|| conv([from, to], 1)),
            attention: (to > width).then(|| (norm(to), Attention::new(to, device))),
        }
    }

    fn forward(&self, x: Tensor<4>, time: &Tensor<2>) -> Tensor<4> {
        let y = self.convs[0].forward(silu(self.norms[0].forward(x.clone())));
        let y = y + self.time.forward(time.clone()).unsqueeze_dims(&[2, 3]);
        let y = self.convs[1].forward(silu(self.norms[1].forward(y)));
        let x = y + self.shortcut.iter().fold(x, |x, conv| conv.forward(x));
        let Some((norm, attention)) = &self.attention else { return x };
        let mixed =
            attention.forward(norm.forward(x.clone()).flatten::<3>(2, 3).swap_dims(1, 2), false);
        x.clone() + mixed.swap_dims(1, 2).reshape(x.dims())
    }
}

#[derive(Module, Debug)]
pub struct Unet {
    time: [Linear; 2],
    ends: [Conv2d; 2],
    down: Vec<[UnetBlock; 2]>,
    up: Vec<[UnetBlock; 2]>,
    shrink: Vec<Conv2d>,
    grow: Vec<Conv2d>,
    norm: GroupNorm,
    width: usize,
}

impl Unet {
    pub fn new(width: usize, device: &Device) -> Self {
        let conv = |channels, stride| layer(conv(channels, 3, stride).init(device));
        let pair = |[from, to]: [usize; 2]| {
            [[from, to], [to, to]]
                .map(|channels| UnetBlock::new(channels.map(|times| times * width), width, device))
        };
        Self {
            time: [linear(width, 4 * width, device), linear(4 * width, 4 * width, device)],
            ends: [conv([4, width], 1), conv([width, 4], 1)],
            down: [[1, 1], [1, 2], [2, 4]].map(pair).into(),
            up: [[6, 2], [3, 1]].map(pair).into(),
            shrink: [1, 2].map(|times| conv([times * width; 2], 2)).into(),
            grow: [4, 2].map(|times| conv([times * width; 2], 1)).into(),
            norm: layer(GroupNormConfig::new(32, width).init(device)),
            width,
        }
    }

    fn loss(&self, batch: Pictures) -> Tensor<1> {
        let noise =
            Tensor::random(batch.0.dims(), Distribution::Normal(0.0, 1.0), &batch.0.device());
        self.denoising_loss(batch, noise)
    }

    pub fn denoising_loss(&self, (latent, steps): Pictures, noise: Tensor<4>) -> Tensor<1> {
        let device = latent.device();
        let steps = steps.float().unsqueeze_dim::<2>(1);
        let half = self.width / 2;
        let angle = (steps.clone() * 1.5e-3).unsqueeze_dims::<4>(&[2, 3]);
        let noisy = latent * angle.clone().cos() + noise.clone() * angle.sin();
        let rates = (Tensor::<1, Int>::arange(0..half as i64, &device).float()
            * (-9.21 / half as f32))
            .exp();
        let phases = steps * rates.unsqueeze();
        let time = Tensor::cat(vec![phases.clone().cos(), phases.sin()], 1);
        let time = silu(self.time[1].forward(silu(self.time[0].forward(time))));
        let through =
            |x, pair: &[UnetBlock; 2]| pair.iter().fold(x, |x, block| block.forward(x, &time));
        let double = Interpolate2dConfig::new().with_scale_factor(Some([2.0; 2])).init();

        let (mut x, mut skips) = (through(self.ends[0].forward(noisy), &self.down[0]), Vec::new());
        for (shrink, pair) in self.shrink.iter().zip(&self.down[1..]) {
            skips.push(x.clone());
            x = through(shrink.forward(x), pair);
        }
        for ((grow, pair), skip) in self.grow.iter().zip(&self.up).zip(skips.into_iter().rev()) {
            x = through(Tensor::cat(vec![grow.forward(double.forward(x)), skip], 1), pair);
        }
        loss::mse(self.ends[1].forward(silu(self.norm.forward(x))), noise)
    }
}
task!(Unet, Pictures);
