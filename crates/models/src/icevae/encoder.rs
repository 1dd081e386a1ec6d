use burn::module::Module;
use burn::nn::conv::Conv3d;
use burn::tensor::Tensor;
use nilas_core::Result;

use super::IceVaeConfig;
use super::blocks::{Attention, Downsample, Middle, Residual, norm_silu};
use super::layers::{Maker, Norm};
use super::state::State;

#[derive(Module, Debug)]
pub(super) struct Encoder {
    conv_in: Conv3d,
    down_blocks: Vec<DownBlock>,
    mid_block: Middle,
    norm_out: Norm<4>,
    conv_out: Conv3d,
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
        let conv_in = make.conv3d(config.in_channels, width, [3; 3]);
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
            conv_out: make.conv3d(width, 2 * config.z_dim, [3; 3]),
        }
    }

    pub fn forward(&self, clip: Tensor<5>, state: &mut State) -> Result<Tensor<5>> {
        let mut x = state.causal_conv(&self.conv_in, clip);
        for block in &self.down_blocks {
            x = match block {
                DownBlock::Residual(block) => block.forward(x, state)?,
                DownBlock::Attention(block) => block.forward(x),
                DownBlock::Downsample(block) => block.forward(x, state),
            };
        }
        let x = self.mid_block.forward(x, state)?;
        state.activate_and_conv((&self.norm_out, &self.conv_out), x, norm_silu)
    }
}
