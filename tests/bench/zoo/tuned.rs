//! Four of the models again, built from Nilas's drop-in layers, which are faster on a CPU.
#![allow(clippy::duplicate_mod)]

#[path = "encoder.rs"]
pub mod encoder;
#[path = "gpt.rs"]
pub mod gpt;
#[path = "layers.rs"]
mod layers;
#[path = "resnet.rs"]
pub mod resnet;
#[path = "unet.rs"]
pub mod unet;

use super::task;

mod nn {
    use burn::prelude::*;
    pub use nilas_trainer::precision::nn::*;

    pub fn layer<L>(stock: L) -> Tuned<L> {
        stock.into()
    }

    pub fn product(x: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
        linear(x, weight, None)
    }

    pub fn encode(body: &TransformerEncoder, x: Tensor<3>, padding: Tensor<2, Bool>) -> Tensor<3> {
        body.forward(x, Some(padding), None)
    }
}
