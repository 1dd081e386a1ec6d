use burn::module::Module;
use burn::nn::conv::Conv3d;
use burn::tensor::Tensor;
use nilas_core::Result;

use super::IceVaeConfig;
use super::blocks::{Attention, Middle, Residual, Upsample, forward_stack, norm_silu};
use super::layers::{Maker, Norm};
use super::state::State;

#[derive(Module, Debug)]
pub(super) struct Decoder {
    conv_in: Conv3d,
    mid_block: Middle,
    up_blocks: Vec<Level>,
    norm_out: Norm<4>,
    conv_out: Conv3d,
}

#[derive(Module, Debug)]
struct Level {
    resnets: Vec<Residual>,
    attentions: Vec<Attention>,
    /// The last level has none, and each other level has one.
    upsamplers: Vec<Upsample>,
}

impl Decoder {
    pub fn new(make: &mut Maker, config: &IceVaeConfig) -> Self {
        let mut width = config.dim * config.dim_mult[config.dim_mult.len() - 1];
        let conv_in = make.conv3d(config.z_dim, width, [3; 3]);
        let mid_block = Middle::new(make, width);
        let mut up_blocks = Vec::new();
        for (level, mult) in config.dim_mult.iter().enumerate().rev() {
            let mut resnets = vec![];
            let mut attentions = vec![];
            let mut upsamplers = vec![];
            for _ in 0..=config.num_res_blocks {
                resnets.push(Residual::new(make, width, config.dim * mult));
                width = config.dim * mult;
                // The Wan VAE counts the decoder's scales from one halving too few.
                if config.attends_at(level as i32 - 1) {
                    attentions.push(Attention::new(make, width));
                }
            }
            if level > 0 {
                upsamplers.push(Upsample::new(make, width, config.temporal_downsample[level - 1]));
                width /= 2;
            }
            up_blocks.push(Level { resnets, attentions, upsamplers });
        }
        Self {
            conv_in,
            mid_block,
            up_blocks,
            norm_out: make.norm(width),
            conv_out: make.conv3d(width, config.out_channels, [3; 3]),
        }
    }

    pub fn forward(&self, z: Tensor<5>, state: &mut State) -> Result<Tensor<5>> {
        let x = state.causal_conv(&self.conv_in, z);
        let mut x = self.mid_block.forward(x, state)?;
        for level in &self.up_blocks {
            x = forward_stack(&level.resnets, &level.attentions, x, state)?;
            for upsampler in &level.upsamplers {
                x = upsampler.forward(x, state)?;
            }
        }
        state.activate_and_conv((&self.norm_out, &self.conv_out), x, norm_silu)
    }
}
