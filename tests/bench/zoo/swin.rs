//! Swin-T: attention in shifted windows, with a learned bias for each offset within a window.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{Embedding, LayerNorm, LayerNormConfig, Linear};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::module::attention;
use nilas_trainer::prelude::*;

use super::layers::{linear, table};
use super::task::{Pictures, task};

const HEAD: usize = 32;
const WINDOW: usize = 7;
/// The number of offsets between two cells of a window, along one axis.
const OFFSETS: usize = 2 * WINDOW - 1;

#[derive(Module, Debug)]
struct Block {
    norms: [LayerNorm; 2],
    qkv: Linear,
    bias: Embedding,
    out: Linear,
    mlp: [Linear; 2],
}

impl Block {
    fn new(width: usize, device: &Device) -> Self {
        Self {
            norms: [(); 2].map(|()| LayerNormConfig::new(width).init(device)),
            qkv: linear(width, 3 * width, device),
            bias: table(OFFSETS * OFFSETS, width / HEAD, device),
            out: linear(width, width, device),
            mlp: [linear(width, 4 * width, device), linear(4 * width, width, device)],
        }
    }

    /// `x` has its channels last.
    fn forward(&self, x: Tensor<4>, offsets: Tensor<2, Int>, is_shifted: bool) -> Tensor<4> {
        let [batch, side, _, width] = x.dims();
        let across = side / WINDOW;
        let roll = |x: Tensor<4>, by: i32| if is_shifted { x.roll(&[by; 2], &[1, 2]) } else { x };
        let windows = roll(x.clone(), 3)
            .reshape([batch, across, WINDOW, across, WINDOW, width])
            .swap_dims(2, 3)
            .reshape([batch * across * across, WINDOW * WINDOW, width]);
        let mixed = self
            .attend(windows, offsets)
            .reshape([batch, across, across, WINDOW, WINDOW, width])
            .swap_dims(2, 3)
            .reshape(x.dims());
        let x = x + roll(mixed, -3);
        x.clone() + self.mlp[1].forward(gelu(self.mlp[0].forward(self.norms[1].forward(x))))
    }

    fn attend(&self, x: Tensor<3>, offsets: Tensor<2, Int>) -> Tensor<3> {
        let [windows, cells, width] = x.dims();
        let bias = self.bias.forward(offsets).permute([2, 0, 1]).unsqueeze::<4>();
        let qkv = self.qkv.forward(self.norms[0].forward(x)).chunk(3, 2);
        let [q, k, v] = [0, 1, 2].map(|part| {
            qkv[part].clone().reshape([windows, cells, width / HEAD, HEAD]).swap_dims(1, 2)
        });
        let mixed = attention(q, k, v, None, Some(bias), Default::default());
        self.out.forward(mixed.swap_dims(1, 2).flatten::<3>(2, 3))
    }
}

#[derive(Module, Debug)]
pub struct Swin {
    stages: Vec<(Conv2d, Vec<Block>)>,
    head: Linear,
}

impl Swin {
    pub fn new(width: usize, depths: &[usize], device: &Device) -> Self {
        let mut stages = Vec::new();
        for (level, &depth) in depths.iter().enumerate() {
            let to = width << level;
            let (from, patch) = if level == 0 { (3, 4) } else { (to / 2, 2) };
            let shrink = Conv2dConfig::new([from, to], [patch; 2]).with_stride([patch; 2]);
            stages
                .push((shrink.init(device), (0..depth).map(|_| Block::new(to, device)).collect()));
        }
        Self { stages, head: linear(width << (depths.len() - 1), 1000, device) }
    }

    fn loss(&self, (mut x, classes): Pictures) -> Tensor<1> {
        let [window, span] = [WINDOW as i64, OFFSETS as i64];
        let cells = Tensor::<1, Int>::arange(0..window * window, &x.device());
        let codes = cells.clone() / window * span + cells % window;
        let offsets =
            codes.clone().unsqueeze_dim::<2>(1) - codes.unsqueeze_dim::<2>(0) + span * span / 2;
        for (shrink, blocks) in &self.stages {
            let mut y = shrink.forward(x).permute([0, 2, 3, 1]);
            for (index, block) in blocks.iter().enumerate() {
                y = block.forward(y, offsets.clone(), index % 2 == 1);
            }
            x = y.permute([0, 3, 1, 2]);
        }
        let pooled = x.flatten::<3>(2, 3).mean_dim(2).squeeze_dim(2);
        loss::cross_entropy(self.head.forward(pooled), classes)
    }
}
task!(Swin, Pictures);
