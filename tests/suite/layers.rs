//! Burn's layers, and our stand-ins for them, in each precision.

mod no_edits;

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig, Conv3dConfig};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::*;
use burn::tensor::activation::relu;
use burn::tensor::{DType, Device, FloatDType, Tensor};
use ndarray::Array2;
use nilas_core::{AdamW, Context, Cosine, FixedBatches, Optimization, Seed, Task, Weights};
use nilas_data::{DataLoader, from_fn};
use nilas_precision::nn::{self, Tuned};
use nilas_precision::{PrecisionMode, autocast, full_precision, loss, prepare};
use nilas_tests::{Place, Result, Suite};

use crate::support::{assert_close, device, quiet, rounding, values};

pub fn register(suite: &mut Suite) {
    no_edits::register(suite);
    suite.on_each_device(an_mlp_trains_as_in_f32);
    suite.on_each_device(a_cnn_trains_as_in_f32);
    suite.on_each_device(batch_norm_keeps_the_statistics_of_an_f32_run);
    suite.on_each_device(an_lstm_trains_as_in_f32);
    suite.on_each_device(a_transformer_trains_as_in_f32);
    suite.on_each_device(products_really_run_in_half_precision);
    suite.test(the_true_modes_convert_the_weights);
    suite.on_each_device(stand_ins_compute_what_the_stock_layers_do);
    suite.test_with(&[nilas_tests::Need::Gpu], tf32_can_be_turned_off);
}

const WIDTH: usize = 16;

/// From 8 × 8 values to `WIDTH` features.
#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant)]
enum Body {
    Mlp((Linear, LayerNorm)),
    Cnn((Conv2d, BatchNorm, Linear)),
    /// This is the stand-in, since the stock layer can't run in `64-true`.
    Lstm(nn::Lstm),
    Transformer((Linear, PositionalEncoding, TransformerEncoder)),
}

#[derive(Module, Debug)]
struct Regressor {
    body: Body,
    head: Linear,
}

impl Regressor {
    fn loss(&self, (x, target): (Tensor<3>, Tensor<2>)) -> Tensor<1> {
        let features = match &self.body {
            Body::Mlp((linear, norm)) => relu(norm.forward(linear.forward(x.flatten(1, 2)))),
            Body::Cnn((conv, norm, linear)) => {
                linear.forward(relu(norm.forward(conv.forward(x.unsqueeze_dim(1)))).flatten(1, 3))
            }
            Body::Lstm(lstm) => lstm.forward(x, None).0.mean_dim(1).squeeze_dim(1),
            Body::Transformer((linear, positions, encoder)) => {
                let tokens = TransformerEncoderInput::new(positions.forward(linear.forward(x)));
                encoder.forward(tokens).mean_dim(1).squeeze_dim(1)
            }
        };
        loss::mse(self.head.forward(features), target)
    }
}

impl Task for Regressor {
    type Batch = (Tensor<3>, Tensor<2>);

    fn training_step(
        &mut self,
        batch: Self::Batch,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        assert_eq!(batch.0.dtype(), nilas_precision::compute_dtype().into());
        Ok(self.loss(batch))
    }

    fn validation_step(
        &mut self,
        batch: Self::Batch,
        context: &mut Context,
    ) -> nilas_core::Result<()> {
        context.log("val_loss", self.loss(batch));
        Ok(())
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.01)).schedule(Cosine::new()))
    }
}

/// The target has a variance of 1.09, of which 0.09 is noise.
fn train(place: Place, mode: PrecisionMode, body: fn(&Device) -> Body) -> Result<(f64, Regressor)> {
    let sample = |_, rng: &mut nilas_core::Rng| {
        let x = Array2::from_shape_simple_fn([8, 8], || rng.normal());
        let target = x.column(3).sum() / 8f32.sqrt() + 0.3 * rng.normal();
        Ok((x, [target]))
    };
    let mut builder = quiet(place, 1).precision(mode).max_epochs(1).num_sanity_val_steps(0);
    if mode == PrecisionMode::F16Mixed {
        builder = builder.loss_scaler(nilas_precision::LossScaler::new().init_scale(1024.0));
    }
    let mut trainer = builder.build()?;
    let mut task = Regressor {
        body: body(trainer.device()),
        head: LinearConfig::new(WIDTH, 1).init(trainer.device()),
    };
    let data = |batches: usize| DataLoader::new(from_fn(64 * batches, sample)).batch_size(64);
    Ok((trainer.fit(&mut task, &mut data(150), &mut data(16))?.metrics["val_loss"], task))
}

fn compare(place: Place, body: fn(&Device) -> Body) -> Result<()> {
    let (full, _) = train(place, PrecisionMode::F32, body)?;
    assert!(full < 0.2, "it didn't learn: {full}");

    for mode in [PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed] {
        let (mixed, model) = train(place, mode, body)?;
        println!("{mode}: {mixed:.5} against {full:.5}");
        assert!(
            mixed != full && (mixed / full - 1.0).abs() < 0.02,
            "{mode}: {mixed} against {full}"
        );
        assert!(Weights::of(&model).iter().all(|(_, weight)| weight.dtype() == DType::F32));
    }
    Ok(())
}

fn an_mlp_trains_as_in_f32(place: Place) -> Result<()> {
    compare(place, |device| {
        Body::Mlp((
            LinearConfig::new(64, WIDTH).init(device),
            LayerNormConfig::new(WIDTH).init(device),
        ))
    })
}

fn cnn(device: &Device) -> Body {
    let conv = Conv2dConfig::new([1, 4], [3, 3]).with_bias(false).init(device);
    let norm = BatchNormConfig::new(4).init(device);
    Body::Cnn((conv, norm, LinearConfig::new(4 * 36, WIDTH).init(device)))
}

fn a_cnn_trains_as_in_f32(place: Place) -> Result<()> {
    compare(place, cnn)
}

fn batch_norm_keeps_the_statistics_of_an_f32_run(place: Place) -> Result<()> {
    let device = device(place)?;
    let [full, mixed @ ..] =
        [PrecisionMode::F32, PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed].map(|mode| {
            let mut norm = BatchNormConfig::new(4).with_momentum(0.01).init(&device);
            prepare(&mut norm, mode).unwrap();
            // In a half type the variance would overflow, or the mean's small steps would be lost.
            for batch in 0..100 {
                let input = Seed(batch).rng().normal_tensor([256, 4], &device) * 400.0 + 1000.0;
                autocast(mode.compute_dtype(), || norm.forward(input));
            }
            assert!(Weights::of(&norm).iter().all(|(_, weight)| weight.dtype() == DType::F32));
            [norm.running_mean.value(), norm.running_var.value()].map(values)
        });
    assert!(full[1][0] > 65504.0);
    for (found, expected) in mixed.iter().flatten().zip(full.iter().cycle()) {
        assert_close("the statistics", found, expected, 1e-3);
    }
    Ok(())
}

fn lstm(device: &Device) -> Body {
    Body::Lstm(LstmConfig::new(8, WIDTH, true).init(device).into())
}

fn an_lstm_trains_as_in_f32(place: Place) -> Result<()> {
    compare(place, lstm)
}

fn a_transformer_trains_as_in_f32(place: Place) -> Result<()> {
    let body = |device: &Device| {
        let encoder = TransformerEncoderConfig::new(WIDTH, 32, 2, 1).with_dropout(0.0).init(device);
        let positions = PositionalEncodingConfig::new(WIDTH).with_max_sequence_size(8).init(device);
        Body::Transformer((LinearConfig::new(8, WIDTH).init(device), positions, encoder))
    };
    compare(place, body)
}

/// 1 + 2^-12 is 1 in either half type, so only a product in `f32` tells it from 1.
fn products_really_run_in_half_precision(place: Place) -> Result<()> {
    #[derive(Module, Debug)]
    struct Probe {
        linear: Linear,
    }
    impl Task for Probe {
        type Batch = Tensor<2>;
        fn training_step(
            &mut self,
            x: Tensor<2>,
            context: &mut Context,
        ) -> nilas_core::Result<Tensor<1>> {
            let product = self.linear.forward(x.clone());
            assert_eq!(product.dtype(), context.compute_dtype().into());
            context.log("product", product.clone().sum());
            let region = full_precision(|| self.linear.forward(x).sum());
            context.log("region", region);
            Ok(product.sum() * 0.0)
        }
        fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
            Ok(Optimization::new(AdamW::new(0.0)))
        }
    }
    for mode in [PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed] {
        let mut trainer = quiet(place, 1).precision(mode).tf32(false).max_steps(2).build()?;
        let device = trainer.device();
        // The zeros make the product long enough. The compiler writes a very short one out in f32.
        let mut weight = [[1.0]; 16];
        weight[0] = [1.0 + 1.0 / 4096.0];
        let mut input = [0.0; 16];
        input[..2].copy_from_slice(&[4096.0, -4096.0]);
        let weight = burn::module::Param::from_data(weight, device);
        let mut batches = FixedBatches::new([(Tensor::from_floats([input], device), 1)]);
        let metrics = trainer
            .fit(&mut Probe { linear: Linear { weight, bias: None } }, &mut batches, ())?
            .metrics;
        assert_eq!((metrics["product"], metrics["region"]), (0.0, 1.0), "{mode}");
    }
    Ok(())
}

fn the_true_modes_convert_the_weights() -> Result<()> {
    for body in [cnn, lstm] {
        let (full, _) = train(Place::Cpu, PrecisionMode::F32, body)?;
        for (mode, tolerance) in [(PrecisionMode::F64, 1e-3), (PrecisionMode::Bf16True, 0.15)] {
            let (found, model) = train(Place::Cpu, mode, body)?;
            assert!((found / full - 1.0).abs() < tolerance, "{mode}: {found} against {full}");
            for (path, weight) in Weights::of(&model).iter() {
                let in_norm = path.starts_with("body.1.") && mode == PrecisionMode::Bf16True;
                assert_eq!(
                    weight.dtype(),
                    if in_norm { DType::F32 } else { mode.compute_dtype().into() },
                    "{path}"
                );
            }
        }
    }
    Ok(())
}

/// Compares a stand-in on the device, in each type, with the stock layer on the CPU in `f32`.
fn stands_in<M: Module, W: Module + From<M>, const I: usize, const O: usize>(
    place: Place,
    (stock, dims): (M, [usize; I]),
    theirs: impl Fn(&M, Tensor<I>) -> Tensor<O>,
    ours: impl Fn(&W, Tensor<I>) -> Tensor<O>,
) -> Result<()> {
    let input = |device: &Device| Seed(1).rng().normal_tensor(dims, device);
    let expected = values(theirs(&stock, input(&Device::flex())));
    let device = device(place)?;
    for mode in [PrecisionMode::F32, PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed] {
        let mut layer = W::from(stock.clone().to_device(&device).train());
        let dtype = mode.compute_dtype();
        prepare(&mut layer, mode)?;
        let paths =
            |weights: Weights| weights.iter().map(|(path, _)| path.to_owned()).collect::<Vec<_>>();
        assert_eq!(paths(Weights::of(&layer)), paths(Weights::of(&stock)));
        let output = autocast(dtype, || ours(&layer, input(&device)));
        assert_eq!(output.dtype(), DType::F32);
        let what = format!("{} in {mode}", std::any::type_name::<M>());
        assert_close(&what, &values(output), &expected, 4.0 * rounding(place, dtype) + 1e-5);
    }
    Ok(())
}

fn stand_ins_compute_what_the_stock_layers_do(place: Place) -> Result<()> {
    let cpu = &Device::flex();
    let lstm = LstmConfig::new(5, 6, true);
    for config in [
        lstm.clone(),
        lstm.with_reverse(true)
            .with_batch_first(false)
            .with_input_forget(true)
            .with_clip(Some(0.3)),
    ] {
        let layer = (config.init(cpu), [3, 4, 5]);
        stands_in(
            place,
            layer,
            |l, x| l.forward(x, None).0,
            |l: &nn::Lstm, x| l.forward(x, None).0,
        )?;
    }
    let layer = (BiLstmConfig::new(5, 6, false).init(cpu), [3, 4, 5]);
    stands_in(
        place,
        layer,
        |l, x| l.forward(x.clone(), Some(l.forward(x, None).1)).0,
        |l: &nn::BiLstm, x| l.forward(x.clone(), Some(l.forward(x, None).1)).0,
    )?;
    let layer = (GruConfig::new(5, 6, true).init(cpu), [3, 4, 5]);
    stands_in(place, layer, |l, x| l.forward(x, None), |l: &nn::Gru, x| l.forward(x, None))?;
    let layer = (RnnConfig::new(5, 6, true).init(cpu), [3, 4, 5]);
    stands_in(place, layer, |l, x| l.forward(x, None).0, |l: &Tuned<Rnn>, x| l.forward(x, None).0)?;
    let layer = (RotaryEncodingConfig::new(8, 6).init(cpu), [3, 4, 6]);
    stands_in(place, layer, RotaryEncoding::forward, Tuned::<RotaryEncoding>::forward)?;
    for padding in [
        PaddingConfig2d::Same,
        PaddingConfig2d::Explicit(1, 0, 2, 1),
        PaddingConfig2d::Explicit(4, 4, 4, 4),
    ] {
        let layer =
            Conv2dConfig::new([3, 5], [3, 2]).with_stride([2, 1]).with_padding(padding).init(cpu);
        stands_in(place, (layer, [2, 3, 8, 7]), Conv2d::forward, nn::Conv2d::forward)?;
    }
    let layer = Conv3dConfig::new([3, 5], [3; 3]).with_padding(PaddingConfig3d::Same).init(cpu);
    stands_in(place, (layer, [2, 3, 4, 5, 6]), conv::Conv3d::forward, nn::Conv3d::forward)?;
    stands_in(
        place,
        (RmsNormConfig::new(24).init(cpu), [3, 4, 24]),
        RmsNorm::forward,
        nn::RmsNorm::forward,
    )
}

fn tf32_can_be_turned_off() -> Result<()> {
    let layer = Conv2dConfig::new([64, 64], [3, 3]).init(&Device::flex());
    let input = |device: &Device| Seed(1).rng().normal_tensor([4, 64, 32, 32], device);
    let expected = values(layer.forward(input(&Device::flex())));
    let trainer = quiet::<Regressor>(Place::Gpu, 1).tf32(false).deterministic(true).build()?;
    let device = trainer.device().clone().without_autodiff();
    let found = autocast(FloatDType::F32, || {
        nn::Conv2d::from(layer.to_device(&device)).forward(input(&device))
    });
    assert_close("the convolution", &values(found), &expected, 1e-5);
    Ok(())
}
