//! The blocks of both halves. Values are `[batch, frames, rows, columns, channels]`.

use burn::module::Module;
use burn::nn::Identity;
use nilas_kernels::{ConvGeometry, Value};

use super::layers::{Conv, Maker, Norm};
use super::walk::Walk;

#[derive(Module, Debug)]
pub(super) struct Residual {
    norm1: Norm<4>,
    conv1: Conv<5>,
    norm2: Norm<4>,
    conv2: Conv<5>,
    conv_shortcut: Option<Conv<5>>,
}

impl Residual {
    pub fn new(make: &mut Maker, inputs: usize, outputs: usize) -> Self {
        Self {
            norm1: make.norm(inputs),
            conv1: make.causal(inputs, outputs, [3; 3]),
            norm2: make.norm(outputs),
            conv2: make.causal(outputs, outputs, [3; 3]),
            conv_shortcut: (inputs != outputs).then(|| make.causal(inputs, outputs, [1; 3])),
        }
    }

    pub fn forward<'p>(&self, x: Value<'p>, walk: &mut Walk<'p, '_>) -> Value<'p> {
        let hidden = self.conv1.causal(self.norm1.with_silu(x), walk);
        let hidden = walk.dropout(self.norm2.with_silu(hidden));
        let shortcut = self.conv_shortcut.as_ref().map_or(x, |conv| conv.forward(x));
        self.conv2.causal(hidden, walk) + shortcut
    }
}

/// One head over the pixels of each frame.
#[derive(Module, Debug)]
pub(super) struct Attention {
    norm: Norm<3>,
    to_qkv: Conv<4>,
    proj: Conv<4>,
}

impl Attention {
    pub fn new(make: &mut Maker, channels: usize) -> Self {
        Self {
            norm: make.norm(channels),
            to_qkv: make.planar(channels, 3 * channels, 1),
            proj: make.planar(channels, channels, 1),
        }
    }

    pub fn forward<'p>(&self, x: Value<'p>) -> Value<'p> {
        self.proj.forward(self.to_qkv.forward(self.norm.forward(x)).attention()) + x
    }
}

/// Residual blocks, of which the first few are each followed by attention.
pub(super) fn forward_stack<'p>(
    resnets: &[Residual],
    attentions: &[Attention],
    x: Value<'p>,
    walk: &mut Walk<'p, '_>,
) -> Value<'p> {
    resnets.iter().enumerate().fold(x, |x, (index, resnet)| {
        let x = resnet.forward(x, walk);
        attentions.get(index).map_or(x, |attention| attention.forward(x))
    })
}

#[derive(Module, Debug)]
pub(super) struct Middle {
    resnets: [Residual; 2],
    attentions: [Attention; 1],
}

impl Middle {
    pub fn new(make: &mut Maker, channels: usize) -> Self {
        Self {
            resnets: std::array::from_fn(|_| Residual::new(make, channels, channels)),
            attentions: [Attention::new(make, channels)],
        }
    }

    pub fn forward<'p>(&self, x: Value<'p>, walk: &mut Walk<'p, '_>) -> Value<'p> {
        forward_stack(&self.resnets, &self.attentions, x, walk)
    }
}

/// Halves rows and columns. In time, keeps the first frame and halves the rest.
#[derive(Module, Debug)]
pub(super) struct Downsample {
    /// The stored name of the convolution is `resample.1`.
    resample: (Identity, Conv<4>),
    time_conv: Option<Conv<5>>,
}

impl Downsample {
    pub fn new(make: &mut Maker, channels: usize, in_time: bool) -> Self {
        let in_space = ConvGeometry::new([1, 2, 2], [(0, 0), (0, 1), (0, 1)]);
        let over_frames = ConvGeometry::new([2, 1, 1], [(0, 0); 3]);
        Self {
            resample: (Identity, make.conv([channels, channels, 3, 3], in_space)),
            time_conv: in_time.then(|| make.conv([channels, channels, 3, 1, 1], over_frames)),
        }
    }

    pub fn forward<'p>(&self, x: Value<'p>, walk: &mut Walk<'p, '_>) -> Value<'p> {
        let x = self.resample.1.forward(x);
        let Some(conv) = &self.time_conv else { return x };
        let all = walk.with_past(x, 1);
        match walk.is_at_start() {
            true if x.dims()[1] == 1 => x,
            true => x.narrow(1, 0, 1).concat(conv.forward(x), 1),
            false => conv.forward(all),
        }
    }
}

/// In time, keeps the first frame and doubles the rest, which don't see it. Then doubles rows and
/// columns, and halves the channels.
#[derive(Module, Debug)]
pub(super) struct Upsample {
    /// The stored name of the convolution is `resample.1`.
    resample: (Identity, Conv<4>),
    time_conv: Option<Conv<5>>,
}

impl Upsample {
    pub fn new(make: &mut Maker, channels: usize, in_time: bool) -> Self {
        Self {
            resample: (Identity, make.planar(channels, channels / 2, 3)),
            time_conv: in_time.then(|| make.causal(channels, 2 * channels, [3, 1, 1])),
        }
    }

    pub fn forward<'p>(&self, mut x: Value<'p>, walk: &mut Walk<'p, '_>) -> Value<'p> {
        let [batch, frames, rows, columns, channels] = x.dims();
        let first = usize::from(walk.is_at_start());
        match &self.time_conv {
            None => {}
            Some(_) if frames == first => walk.skip(),
            Some(conv) => {
                // Each half of the channels becomes a frame.
                let later = conv
                    .causal(x.narrow(1, first, frames - first), walk)
                    .reshape([batch, frames - first, rows * columns, 2, channels])
                    .permute([0, 1, 3, 2, 4])
                    .reshape([batch, 2 * (frames - first), rows, columns, channels]);
                x = if first == 1 { x.narrow(1, 0, 1).concat(later, 1) } else { later };
            }
        }
        self.resample.1.forward(x.upsample())
    }
}
