//! Burn's transformer encoder, made of the CPU's kernels.

use burn::nn::activation::Activation;
use burn::nn::attention::MultiHeadAttention;
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderLayer};
use burn::tensor::{Bool, Tensor};
use nilas_kernels::cpu::{self, Attention};

use super::functions::{gelu, or_none};
use super::layers::{dense, dropout, layer_norm, probability};
use super::wrapper::Tuned;
use crate::cast;

impl Tuned<TransformerEncoder> {
    /// It matches the stock layer, but draws other numbers. It takes the parts of a `TransformerEncoderInput`,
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
            let tuned = (cpu::serves(&x) && !layer.mha.quiet_softmax)
                .then(|| encoder_layer(layer, x.clone(), mask()));
            tuned.flatten().unwrap_or_else(|| layer.forward(x, mask_pad.clone(), mask_attn.clone()))
        })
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
    let mixed: Tensor<4> = or_none(cpu::attention(heads.each_ref(), settings))?;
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
