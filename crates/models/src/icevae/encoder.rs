use burn::module::Module;
use nilas_kernels::Value;

use super::IceVaeConfig;
use super::blocks::{Attention, Downsample, Middle, Residual};
use super::layers::{Conv, Maker, Norm};
use super::walk::Walk;

#[derive(Module, Debug)]
pub(super) struct Encoder {
    conv_in: Conv<5>,
    down_blocks: Vec<DownBlock>,
    mid_block: Middle,
    norm_out: Norm<4>,
    conv_out: Conv<5>,
}

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant)] // Most are the large one.
enum DownBlock {
    Residual(Residual),
    Attention(Attention),
    Downsample(Downsample),
}

impl Encoder {
    pub fn new(make: &mut Maker, config: &IceVaeConfig) -> Self {
        let mut width = config.dim;
        let mut blocks = Vec::new();
        let conv_in = make.causal(config.in_channels, width, [3; 3]);
        for (level, mult) in config.dim_mult.iter().enumerate() {
            for _ in 0..config.num_res_blocks {
                blocks.push(DownBlock::Residual(Residual::new(make, width, config.dim * mult)));
                width = config.dim * mult;
                if config.attends_at(level as i32) {
                    blocks.push(DownBlock::Attention(Attention::new(make, width)));
                }
            }
            if let Some(&in_time) = config.temporal_downsample.get(level) {
                blocks.push(DownBlock::Downsample(Downsample::new(make, width, in_time)));
            }
        }
        Self {
            conv_in,
            down_blocks: blocks,
            mid_block: Middle::new(make, width),
            norm_out: make.norm(width),
            conv_out: make.causal(width, 2 * config.z_dim, [3; 3]),
        }
    }

    pub fn forward<'p>(&self, clip: Value<'p>, walk: &mut Walk<'p, '_>) -> Value<'p> {
        let x =
            self.down_blocks.iter().fold(self.conv_in.causal(clip, walk), |x, block| match block {
                DownBlock::Residual(block) => block.forward(x, walk),
                DownBlock::Attention(block) => block.forward(x),
                DownBlock::Downsample(block) => block.forward(x, walk),
            });
        self.conv_out.causal(self.norm_out.with_silu(self.mid_block.forward(x, walk)), walk)
    }
}
