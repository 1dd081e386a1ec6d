//! Small models of Burn's stock layers. Together they have each pattern that the compiler knows, in
//! sizes that fit no tile.

use burn::module::{Lora, ModuleMapper, Param};
use burn::nn::conv::{
    Conv1d, Conv1dConfig, Conv2d, Conv2dConfig, Conv3d, Conv3dConfig, ConvTranspose2d,
    ConvTranspose2dConfig,
};
use burn::nn::interpolate::Interpolate2dConfig;
use burn::nn::pool::{AdaptiveAvgPool2dConfig, AvgPool2dConfig, MaxPool2dConfig};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::activation::{gelu, relu, silu, softmax};
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use nilas_core::Seed;
use nilas_precision::loss;

pub const WORDS: usize = 24;

pub trait Model: Module + Sized + 'static {
    const NAME: &'static str;
    /// How many attentions it has.
    const ATTENTIONS: usize = 0;
    const HAS_DROPOUT: bool = false;
    /// Whether its gradient jumps where a value changes its sign or its rank.
    const HAS_KINKS: bool = false;

    fn new(device: &Device) -> Self;

    /// On a batch of its own.
    fn loss(&self, device: &Device) -> Tensor<1>;
}

/// Calls a generic function for each model.
macro_rules! for_each_model {
    ($function:ident($($argument:expr),*)) => {{
        use super::models::*;
        $function::<Gpt>($($argument),*)?;
        $function::<Encoder>($($argument),*)?;
        $function::<Decoder>($($argument),*)?;
        $function::<Residual>($($argument),*)?;
        $function::<Denoiser>($($argument),*)?;
        $function::<Signals>($($argument),*)?;
        $function::<Adapted>($($argument),*)?;
        $function::<super::autoencoder::Autoencoder>($($argument),*)
    }};
}
pub(super) use for_each_model;

fn noise<const D: usize>(dims: [usize; D], device: &Device) -> Tensor<D> {
    Seed(1).rng().normal_tensor(dims, device)
}

pub fn words([batch, length]: [usize; 2], device: &Device) -> Tensor<2, Int> {
    let mut rng = Seed(2).rng();
    let values: Vec<_> = (0..batch * length).map(|_| rng.below(WORDS) as i32).collect();
    Tensor::from_data(TensorData::new(values, [batch, length]), device)
}

fn linear(from: usize, to: usize, device: &Device) -> Linear {
    LinearConfig::new(from, to).init(device)
}

fn heads(x: Tensor<3>, width: usize) -> Tensor<4> {
    let [batch, length, all] = x.dims();
    x.reshape([batch, length, all / width, width]).swap_dims(1, 2)
}

fn joined(x: Tensor<4>) -> Tensor<3> {
    x.swap_dims(1, 2).flatten(2, 3)
}

/// Causal attention, LayerNorm, GELU and a tied embedding.
#[derive(Module, Debug)]
pub struct Gpt {
    words: Embedding,
    norms: [LayerNorm; 2],
    layers: [Linear; 4],
}

impl Gpt {
    pub fn logits(&self, words: Tensor<2, Int>) -> Tensor<2> {
        let x = self.words.forward(words);
        let qkv = self.layers[0].forward(self.norms[0].forward(x.clone()));
        let [q, k, v] = [0, 1, 2].map(|part| heads(qkv.clone().narrow(2, 64 * part, 64), 32));
        let mixed = attention(
            q,
            k,
            v,
            None,
            None,
            AttentionModuleOptions { is_causal: true, ..Default::default() },
        );
        let x = x + self.layers[1].forward(joined(mixed));
        let x = x.clone()
            + self.layers[3].forward(gelu(self.layers[2].forward(self.norms[1].forward(x))));
        x.flatten::<2>(0, 1).matmul(self.words.weight.val().transpose())
    }
}

impl Model for Gpt {
    const NAME: &'static str = "gpt";
    const ATTENTIONS: usize = 1;

    fn new(device: &Device) -> Self {
        Self {
            words: EmbeddingConfig::new(WORDS, 64)
                .with_initializer(Initializer::Normal { mean: 0.0, std: 0.2 })
                .init(device),
            norms: [(); 2].map(|()| LayerNormConfig::new(64).init(device)),
            layers: [[64, 192], [64, 64], [64, 72], [72, 64]]
                .map(|[from, to]| linear(from, to, device)),
        }
    }

    fn loss(&self, device: &Device) -> Tensor<1> {
        let words = words([2, 150], device);
        loss::cross_entropy(self.logits(words.clone()), words.flip([1]).flatten(0, 1))
    }
}

/// Burn's own attention, with a padding mask and dropout.
#[derive(Module, Debug)]
pub struct Encoder {
    words: Embedding,
    body: TransformerEncoder,
}

impl Model for Encoder {
    const NAME: &'static str = "encoder";
    const ATTENTIONS: usize = 1;
    const HAS_DROPOUT: bool = true;

    fn new(device: &Device) -> Self {
        let body = TransformerEncoderConfig::new(32, 40, 2, 1).with_dropout(0.2).init(device);
        Self { words: EmbeddingConfig::new(WORDS, 32).init(device), body }
    }

    fn loss(&self, device: &Device) -> Tensor<1> {
        let words = words([3, 70], device);
        // All of the first sample is padding.
        let is_padding =
            (words.clone() * Tensor::<1, Int>::arange(0..3, device).unsqueeze_dim(1)).lower_elem(3);
        let input =
            TransformerEncoderInput::new(self.words.forward(words.clone())).mask_pad(is_padding);
        loss::cross_entropy(self.body.forward(input).flatten(0, 1), words.flatten(0, 1))
    }
}

/// RMSNorm, rotary embeddings, grouped queries, cross-attention with a bias written by hand, and SwiGLU.
#[derive(Module, Debug)]
pub struct Decoder {
    norm: RmsNorm,
    rotary: RotaryEncoding,
    layers: [Linear; 5],
    gate: SwiGlu,
}

impl Model for Decoder {
    const NAME: &'static str = "decoder";
    const ATTENTIONS: usize = 2;

    fn new(device: &Device) -> Self {
        Self {
            norm: RmsNormConfig::new(96).init(device),
            rotary: RotaryEncodingConfig::new(40, 24).init(device),
            layers: [96, 48, 48, 96, 96].map(|width| linear(96, width, device)),
            gate: SwiGluConfig::new(96, 20).init(device),
        }
    }

    fn loss(&self, device: &Device) -> Tensor<1> {
        let x = noise([2, 33, 96], device);
        let normed = self.norm.forward(x.clone());
        let [q, k, v] = [0, 1, 2].map(|part| heads(self.layers[part].forward(normed.clone()), 24));
        let shared = |x: Tensor<4>| x.unsqueeze_dim::<5>(2).repeat_dim(2, 2).flatten::<4>(1, 2);
        let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let x = x + joined(attention(
            self.rotary.forward(q),
            shared(self.rotary.forward(k)),
            shared(v),
            None,
            None,
            options,
        ));

        let memory = heads(self.layers[3].forward(noise([2, 77, 96], device)), 96);
        let scores =
            heads(self.layers[4].forward(x.clone()), 96).matmul(memory.clone().transpose()) * 0.1;
        let x = x + joined(softmax(scores + noise([1, 1, 33, 77], device), 3).matmul(memory));
        loss::mse(self.gate.forward(x), noise([2, 33, 20], device))
    }
}

/// BatchNorm, ReLU, a shortcut, pooling, and depthwise, grouped and dilated convolutions.
#[derive(Module, Debug)]
pub struct Residual {
    convolutions: [Conv2d; 3],
    norms: [BatchNorm; 3],
    head: Linear,
}

impl Residual {
    pub fn logits(&self, x: Tensor<4>) -> Tensor<2> {
        let layer =
            |index: usize, x| self.norms[index].forward(self.convolutions[index].forward(x));
        let pool = MaxPool2dConfig::new([3, 3])
            .with_strides([2, 2])
            .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1));
        let x = pool.init().forward(relu(layer(0, x)));
        let x = relu(layer(2, relu(layer(1, x.clone()))) + x);
        self.head.forward(AdaptiveAvgPool2dConfig::new([2, 2]).init().forward(x).flatten(1, 3))
    }
}

impl Model for Residual {
    const NAME: &'static str = "residual";
    const HAS_KINKS: bool = true;

    fn new(device: &Device) -> Self {
        let convolution = |[from, groups, dilation]: [usize; 3]| {
            let config = Conv2dConfig::new([from, 16], [3, 3])
                .with_groups(groups)
                .with_dilation([dilation; 2])
                .with_bias(false);
            config
                .with_padding(PaddingConfig2d::Explicit(dilation, dilation, dilation, dilation))
                .init(device)
        };
        Self {
            convolutions: [[3, 1, 1], [16, 16, 1], [16, 2, 2]].map(convolution),
            norms: [(); 3].map(|()| BatchNormConfig::new(16).init(device)),
            head: linear(64, WORDS, device),
        }
    }

    fn loss(&self, device: &Device) -> Tensor<1> {
        loss::cross_entropy(
            self.logits(noise([8, 3, 28, 23], device)),
            words([8, 1], device).flatten(0, 1),
        )
    }
}

/// GroupNorm, InstanceNorm, SiLU, both ways to upsample, and a concatenation.
#[derive(Module, Debug)]
pub struct Denoiser {
    convolutions: [Conv2d; 3],
    grow: ConvTranspose2d,
    groups: GroupNorm,
    instances: InstanceNorm,
}

impl Model for Denoiser {
    const NAME: &'static str = "denoiser";

    fn new(device: &Device) -> Self {
        let convolution = |[from, to, stride]: [usize; 3]| {
            Conv2dConfig::new([from, to], [3, 3])
                .with_stride([stride; 2])
                .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
                .init(device)
        };
        Self {
            convolutions: [[4, 24, 1], [24, 8, 2], [40, 4, 1]].map(convolution),
            grow: ConvTranspose2dConfig::new([8, 8], [3, 3])
                .with_stride([2, 2])
                .with_padding([1, 1])
                .with_padding_out([1, 1])
                .init(device),
            groups: GroupNormConfig::new(4, 24).init(device),
            instances: InstanceNormConfig::new(8).init(device),
        }
    }

    fn loss(&self, device: &Device) -> Tensor<1> {
        let wide =
            silu(self.groups.forward(self.convolutions[0].forward(noise([2, 4, 28, 30], device))));
        let narrow = self.convolutions[1].forward(wide.clone());
        let doubled = Interpolate2dConfig::new()
            .with_scale_factor(Some([2.0; 2]))
            .init()
            .forward(narrow.clone());
        let all =
            Tensor::cat(vec![wide, self.instances.forward(doubled), self.grow.forward(narrow)], 1);
        let pooled = AvgPool2dConfig::new([2, 2])
            .with_strides([2, 2])
            .init()
            .forward(self.convolutions[2].forward(all));
        loss::mse(pooled, noise([2, 4, 14, 15], device))
    }
}

/// Convolutions of one and of three axes, and the drop-in LSTM, which has one product for all gates.
#[derive(Module, Debug)]
pub struct Signals {
    volume: Conv3d,
    line: Conv1d,
    memory: nilas_precision::nn::Lstm,
}

impl Model for Signals {
    const NAME: &'static str = "signals";

    fn new(device: &Device) -> Self {
        Self {
            volume: Conv3dConfig::new([2, 8], [2, 3, 3])
                .with_padding(PaddingConfig3d::Explicit(0, 1, 1))
                .init(device),
            line: Conv1dConfig::new(8, 6, 5).with_stride(12).with_dilation(2).init(device),
            memory: LstmConfig::new(6, 8, true).init(device).into(),
        }
    }

    fn loss(&self, device: &Device) -> Tensor<1> {
        let x = self.volume.forward(noise([3, 2, 3, 4, 5], device)).tanh();
        let (x, _) = self.memory.forward(self.line.forward(x.flatten(2, 4)).swap_dims(1, 2), None);
        loss::mse(x, noise([3, 3, 8], device))
    }
}

/// Two linear layers with Burn's LoRA adapters.
#[derive(Module, Debug)]
pub struct Adapted {
    layers: [Linear; 2],
}

impl Model for Adapted {
    const NAME: &'static str = "adapted";

    fn new(device: &Device) -> Self {
        /// An adapter's second factor starts as zeros, which would leave the first without a gradient.
        struct Disturb;
        impl ModuleMapper for Disturb {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                param.map(|old| {
                    let new = noise(old.dims(), &old.device()) / 16.0;
                    new.set_require_grad(old.is_require_grad())
                })
            }
        }
        let layers = [linear(88, 104, device), linear(104, 96, device)];
        Self { layers }.apply_lora(Lora::new(8, 12.0)).map(&mut Disturb)
    }

    fn loss(&self, device: &Device) -> Tensor<1> {
        let hidden = self.layers[0].forward(noise([2, 9, 88], device)).tanh();
        loss::mse(self.layers[1].forward(hidden), noise([2, 9, 96], device))
    }
}
