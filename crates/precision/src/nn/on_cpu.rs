//! The [`Tuned`] layers that differ from the stock ones only on the CPU, in `f32`.

use burn::module::Param;
use burn::nn::activation::Activation;
use burn::nn::attention::MultiHeadAttention;
use burn::nn::pool::MaxPool2d;
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderLayer};
use burn::nn::{Dropout, GroupNorm, LayerNorm, Linear, PaddingConfig2d};
use burn::tensor::{Bool, DType, Tensor, TensorData};
use nilas_kernels::layers::{self, Attention, Window};

use super::functions::{gelu, linear, or_stock};
use super::tuned::Tuned;
use crate::cast;

impl Tuned<Linear> {
    /// As the stock layer's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        dense(self, cast(input))
    }
}

impl Tuned<LayerNorm> {
    /// As the stock layer's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        layer_norm(self, input)
    }
}

impl Tuned<GroupNorm> {
    /// As the stock layer's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let affine = self
            .gamma
            .as_ref()
            .zip(self.beta.as_ref())
            .filter(|_| self.affine && layers::serves(&input));
        let tuned = affine.and_then(|(gamma, beta)| {
            layers::group_norm(&input, [&gamma.val(), &beta.val()], self.num_groups, self.epsilon)
        });
        or_stock(tuned, || GroupNorm::forward(self, input))
    }
}

impl Tuned<MaxPool2d> {
    /// As the stock layer's.
    pub fn forward(&self, input: Tensor<4>) -> Tensor<4> {
        let padding = match self.padding {
            _ if self.ceil_mode => None,
            PaddingConfig2d::Valid => Some([(0, 0); 2]),
            PaddingConfig2d::Same => None,
            PaddingConfig2d::Explicit(top, left, bottom, right) => {
                Some([(top, bottom), (left, right)])
            }
        };
        let tuned = padding.and_then(|padding| {
            layers::max_pool2d(
                &input,
                self.kernel_size,
                Window { stride: self.stride, dilation: self.dilation, padding },
            )
        });
        or_stock(tuned, || MaxPool2d::forward(self, input))
    }
}

impl Tuned<Dropout> {
    /// As the stock layer's, with other random numbers.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        dropout(self, input)
    }
}

impl Tuned<TransformerEncoder> {
    /// As the stock layer's, with other random numbers. It takes the parts of a `TransformerEncoderInput`,
    /// whose fields are private.
    pub fn forward(
        &self,
        input: Tensor<3>,
        mask_pad: Option<Tensor<2, Bool>>,
        mask_attn: Option<Tensor<3, Bool>>,
    ) -> Tensor<3> {
        let pad = mask_pad.clone().map(|mask| mask.unsqueeze_dims::<4>(&[1, 2]));
        let mask = || match (pad.clone(), mask_attn.clone().map(|mask| mask.unsqueeze_dim::<4>(1)))
        {
            (Some(pad), Some(own)) => Some(pad.expand(own.shape()).bool_or(own)),
            (pad, own) => pad.or(own),
        };
        self.layers.iter().fold(cast(input), |x, layer| {
            let tuned = (layers::serves(&x) && !layer.mha.quiet_softmax)
                .then(|| encoder_layer(layer, x.clone(), mask()));
            tuned.flatten().unwrap_or_else(|| layer.forward(x, mask_pad.clone(), mask_attn.clone()))
        })
    }
}

fn dense<const D: usize>(layer: &Linear, input: Tensor<D>) -> Tensor<D> {
    linear(input, layer.weight.val(), layer.bias.as_ref().map(Param::val))
}

fn layer_norm<const D: usize>(layer: &LayerNorm, input: Tensor<D>) -> Tensor<D> {
    let tuned = layers::serves(&input).then(|| {
        let beta = layer.beta.as_ref().map(Param::val);
        layers::layer_norm(&input, &layer.gamma.val(), beta.as_ref(), epsilon(layer, &input))
    });
    or_stock(tuned.flatten(), || layer.forward(input))
}

/// Burn keeps it private. But the layer takes `[x, -x]` to `x / √(x² + ε)`, which in `f64` tells it exactly enough.
fn epsilon<const D: usize>(layer: &LayerNorm, like: &Tensor<D>) -> f64 {
    const X: f64 = 1e-15;
    let device = like.device().without_autodiff();
    let pair =
        |values: [f64; 2]| Tensor::<1>::from_data(TensorData::from(values), (&device, DType::F64));
    let mut bare = layer.clone();
    bare.gamma = Param::initialized(layer.gamma.id, pair([1.0; 2]));
    bare.beta = None;
    let y: f64 = bare.forward(pair([X, -X])).max().into_scalar();
    X * X * ((y * y).recip() - 1.0)
}

fn probability<const D: usize>(layer: &Dropout, input: &Tensor<D>) -> f64 {
    if layer.training.is_enabled() && input.device().is_autodiff() { layer.prob } else { 0.0 }
}

fn dropout<const D: usize>(layer: &Dropout, input: Tensor<D>) -> Tensor<D> {
    match probability(layer, &input) {
        0.0 => input,
        probability => or_stock(layers::dropout(&input, probability), || layer.forward(input)),
    }
}

fn self_attention(
    layer: &MultiHeadAttention,
    x: Tensor<3>,
    mask: Option<Tensor<4, Bool>>,
) -> Option<Tensor<3>> {
    let [batch, length, _] = x.dims();
    let heads = [&layer.query, &layer.key, &layer.value].map(|part| {
        dense(part, x.clone()).reshape([batch, length, layer.n_heads, layer.d_k]).swap_dims(1, 2)
    });
    let settings = Attention {
        scale: (layer.d_k as f64).sqrt().recip(),
        mask,
        hidden_score: layer.min_float as f32,
        is_causal: false,
        dropout: probability(&layer.dropout, &x),
    };
    let mixed = or_stock(
        layers::attention(heads.each_ref(), settings).map(|mixed| mixed.map(Some)),
        || None,
    )?;
    Some(dense(&layer.output, mixed.swap_dims(1, 2).flatten(2, 3)))
}

fn encoder_layer(
    layer: &TransformerEncoderLayer,
    x: Tensor<3>,
    mask: Option<Tensor<4, Bool>>,
) -> Option<Tensor<3>> {
    let feed_forward = |x| {
        let inner = dense(&layer.pwff.linear_inner, x);
        let inner = match &layer.pwff.activation {
            Activation::Gelu(kind) if !kind.approximate => gelu(inner),
            other => other.forward(inner),
        };
        dropout(
            &layer.dropout,
            dense(&layer.pwff.linear_outer, dropout(&layer.pwff.dropout, inner)),
        )
    };
    let attend = |x| Some(dropout(&layer.dropout, self_attention(&layer.mha, x, mask)?));
    // Burn gives the two norms each other's places when they come first.
    Some(if layer.norm_first {
        let x = attend(layer_norm(&layer.norm_2, x.clone()))? + x;
        feed_forward(layer_norm(&layer.norm_1, x.clone())) + x
    } else {
        let x = layer_norm(&layer.norm_1, attend(x.clone())? + x);
        layer_norm(&layer.norm_2, feed_forward(x.clone()) + x)
    })
}
