//! A user's model, with the mistakes that a new user makes. A comment marks each line that fails.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{Embedding, EmbeddingConfig, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use nilas_trainer::core::recompute;
use nilas_trainer::precision::nn;
use nilas_trainer::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mistake {
    None,
    Product,
    SecondProduct,
    Sum,
    Cat,
    Reshape,
    Narrow,
    LinearWidth,
    ConvChannels,
    Types,
    Devices,
    Index,
    IndexInLargeBatch,
    Class,
    TargetShape,
    DropInLinear,
    DropInNorm,
    InHelper,
    InRecompute,
    OwnIndex,
    NoBackward,
    OwnBackward,
    ContextBackward,
    Detached,
}

#[derive(Module, Debug)]
pub struct Model {
    linear: Linear,
    conv: Conv2d,
    words: Embedding,
    drop_in_linear: nn::Linear,
    drop_in_norm: nn::LayerNorm,
    #[module(skip)]
    mistake: Mistake,
}

impl Model {
    pub fn new(mistake: Mistake, device: &Device) -> Self {
        Self {
            linear: LinearConfig::new(4, 4).init(device),
            conv: Conv2dConfig::new([1, 1], [1, 1]).init(device),
            words: EmbeddingConfig::new(10, 256).init(device),
            drop_in_linear: LinearConfig::new(4, 4).init(device).into(),
            drop_in_norm: LayerNormConfig::new(4).init(device).into(),
            mistake,
        }
    }

    /// `x` has two rows of four. Each line is right unless it has the model's mistake, so the optimizer
    /// sees one long function, as it does in a real model.
    fn loss(&self, x: Tensor<2>) -> Result<Tensor<1>> {
        let device = x.device();
        let is = |mistake| self.mistake == mistake;
        let width = |mistake| if is(mistake) { 3 } else { 4 };
        let ones = |rows, columns| Tensor::<2>::ones([rows, columns], &device);
        let cut = |x: Tensor<2>, mistake| x.narrow(1, 0, width(mistake));

        let x = x.matmul(ones(width(Mistake::Product), 4)); // Product
        let x = x.matmul(ones(width(Mistake::SecondProduct), 4)); // SecondProduct
        let x = x + ones(2, width(Mistake::Sum)); // Sum
        let x = Tensor::cat(vec![x, ones(2, width(Mistake::Cat))], 0); // Cat
        let x = x.reshape([4, width(Mistake::Reshape)]); // Reshape
        let x = x.narrow(0, 4 - width(Mistake::Narrow), 4); // Narrow
        let x = self.linear.forward(cut(x, Mistake::LinearWidth)); // LinearWidth
        let picture = x.reshape([1, if is(Mistake::ConvChannels) { 2 } else { 1 }, 4, -1]);
        let mut picture = self.conv.forward(picture); // ConvChannels
        if is(Mistake::NoBackward) {
            picture = interpolate(picture, lanczos());
        }
        let x = picture.reshape([4, 4]);

        let dtype = if is(Mistake::Types) { FloatDType::F16 } else { FloatDType::F32 };
        let x = x * ones(4, 4).cast(dtype); // Types
        let other = if is(Mistake::Devices) { Device::flex().autodiff() } else { device.clone() };
        let x = x - Tensor::<2>::ones([4, 4], &other); // Devices

        // Burn looks up a large batch on its worker threads.
        let count = if is(Mistake::IndexInLargeBatch) { 8192 } else { 1 };
        let word = if is(Mistake::Index) || is(Mistake::IndexInLargeBatch) { 10 } else { 9 };
        let words = Tensor::<2, Int>::full([1, count], word, &device);
        let embedded = self.words.forward(words); // Index IndexInLargeBatch
        let x = x + embedded.mean().unsqueeze();

        let x = self.drop_in_linear.forward(cut(x, Mistake::DropInLinear)); // DropInLinear
        let x = self.drop_in_norm.forward(cut(x, Mistake::DropInNorm)); // DropInNorm
        let x = residual(&self.linear, cut(x, Mistake::InHelper)); // Calls InHelper
        let x = cut(x, Mistake::InRecompute);
        let x = recompute(&self.linear, x, residual)?; // Calls InRecompute
        let factors = vec![1.0; width(Mistake::OwnIndex)];
        let x = x * std::hint::black_box(factors)[3]; // OwnIndex

        let classes = Tensor::full([4], if is(Mistake::Class) { 4 } else { 3 }, &device);
        let first = loss::cross_entropy(x.clone(), classes); // Class
        let target = ones(4, if is(Mistake::TargetShape) { 1 } else { 4 });
        let second = loss::mse(x, target); // TargetShape
        Ok(first + second)
    }
}

fn residual(layer: &Linear, x: Tensor<2>) -> Tensor<2> {
    layer.forward(x.clone()) + x // InHelper InRecompute
}

/// Burn has no backward pass for this.
fn lanczos() -> InterpolateOptions {
    InterpolateOptions::new(InterpolateMode::Lanczos3).with_output_size([4, 4])
}

impl Task for Model {
    type Batch = Tensor<2>;

    fn training_step(&mut self, x: Tensor<2>, context: &mut Context) -> Result<Tensor<1>> {
        let loss = self.loss(x)?;
        match self.mistake {
            Mistake::OwnBackward => drop(loss.backward()),
            Mistake::ContextBackward => context.backward(self, "main", &loss)?,
            Mistake::Detached => return Ok(loss.detach()),
            _ => {}
        }
        Ok(loss)
    }

    fn validation_step(&mut self, x: Tensor<2>, context: &mut Context) -> Result<()> {
        context.log("val_loss", &self.loss(x)?);
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(1e-3)))
    }
}

impl Predict for Model {
    type Prediction = f32;

    fn predict_step(&mut self, x: Tensor<2>, _: &mut Context) -> Result<f32> {
        Ok(self.loss(x)?.into_scalar())
    }
}
