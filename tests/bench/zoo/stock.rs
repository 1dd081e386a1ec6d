//! Burn's own layers, under the names that `tuned.rs` has for Nilas's.

pub use burn::nn::conv::Conv2d;
pub use burn::nn::pool::MaxPool2d;
pub use burn::nn::transformer::TransformerEncoder;
use burn::nn::transformer::TransformerEncoderInput;
pub use burn::nn::{BatchNorm, GroupNorm, LayerNorm, Linear};
use burn::prelude::*;
pub use burn::tensor::activation::{gelu, relu, silu};
pub use burn::tensor::module::attention;

pub fn layer<L>(stock: L) -> L {
    stock
}

pub fn product(x: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
    x.matmul(weight)
}

pub fn encode(body: &TransformerEncoder, x: Tensor<3>, padding: Tensor<2, Bool>) -> Tensor<3> {
    body.forward(TransformerEncoderInput::new(x).mask_pad(padding))
}
