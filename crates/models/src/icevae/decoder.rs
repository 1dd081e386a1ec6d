use burn::module::Module;
use nilas_kernels::Value;

use super::IceVaeConfig;
use super::blocks::{Attention, Middle, Residual, Upsample, forward_stack};
use super::layers::{Conv, Maker, Norm};
use super::walk::Walk;

#[derive(Module, Debug)]
pub(super) struct Decoder {
    conv_in: Conv<5>,
    mid_block: Middle,
    up_blocks: Vec<Level>,
    norm_out: Norm<4>,
    conv_out: Conv<5>,
}

#[derive(Module, Debug)]
struct Level {
    resnets: Vec<Residual>,
    attentions: Vec<Attention>,
    /// One, except at the last level.
    upsamplers: Vec<Upsample>,
}

impl Decoder {
    pub fn new(make: &mut Maker, config: &IceVaeConfig) -> Self {
        let mut width = config.dim * config.dim_mult[config.dim_mult.len() - 1];
        let conv_in = make.causal(config.z_dim, width, [3; 3]);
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
            conv_out: make.causal(width, config.out_channels, [3; 3]),
        }
    }

    pub fn forward<'p>(&self, z: Value<'p>, walk: &mut Walk<'p, '_>) -> Value<'p> {
        let mut x = self.mid_block.forward(self.conv_in.causal(z, walk), walk);
        for level in &self.up_blocks {
            x = forward_stack(&level.resnets, &level.attentions, x, walk);
            x = level.upsamplers.iter().fold(x, |x, upsampler| upsampler.forward(x, walk));
        }
        self.conv_out.causal(self.norm_out.with_silu(x), walk)
    }
}
