//! Models as a new user writes them: stock layers, no casts, and one setting for the precision.

use burn::module::{Module, Param, Reparameterization, Reparameterizer};
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::{CrossEntropyLossConfig, MseLoss, Reduction};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::*;
use burn::tensor::activation::{relu, softmax};
use burn::tensor::{DType, Device, FloatDType, Int, Tensor};
use ndarray::Array2;
use nilas_core::{
    AdamW, Compile, Context, Error, FixedBatches, LoraConfig, Optimization, Rng, Task, Weights,
};
use nilas_data::{DataLoader, from_fn};
use nilas_precision::{LossScaler, PrecisionMode, autocast, prepare, release};
use nilas_tests::{Need, Place, Result, Suite};
use nilas_trainer::TrainerBuilder;

use crate::support::{all_weights, assert_close, device, quiet, values};
use crate::toy::{script, watch};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(a_stock_vision_transformer_needs_no_edits);
    suite.on_each_device(stock_batch_norm_needs_no_edits);
    suite.on_each_device(stock_recurrent_layers_need_no_edits);
    suite.on_each_device(attention_with_a_mask_of_minus_a_billion_needs_no_edits);
    suite.on_each_device(the_loss_scaler_backs_off_until_f16_gradients_fit);
    suite.on_each_device(a_custom_reparameterization_trains_in_half_precision_and_stays);
    suite.on_each_device(a_frozen_bf16_layer_trains_with_and_without_lora);
    suite.test(a_start_hook_can_run_a_model_with_frozen_bf16_weights);
    suite.on_each_device(running_bf16_weights_in_setup_names_the_hook_to_use);
    suite.on_each_device(a_start_hook_can_attach_lora_in_half_precision);
    suite.on_each_device(a_target_arrives_exactly_in_every_precision);
    suite.on_each_device(a_loop_of_ones_own_needs_only_autocast);
    suite.test(release_gives_back_the_model_that_was_prepared);
    suite.test_with(&[Need::Gpu], stock_layers_need_no_edits_with_compile_off);
}

const HALF_MODES: [PrecisionMode; 3] =
    [PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed, PrecisionMode::Bf16True];
const SIDE: usize = 8;
const WIDTH: usize = 16;

/// A square of values, and whether its fourth column has a positive sum.
type Batch = (Tensor<3>, Tensor<1, Int>);

fn squares(batches: usize) -> DataLoader<impl nilas_data::Dataset<Sample = (Array2<f32>, i64)>> {
    let sample = |_, rng: &mut Rng| {
        let square = Array2::from_shape_simple_fn([SIDE; 2], || rng.normal());
        let class = i64::from(square.column(3).sum() > 0.0);
        Ok((square, class))
    };
    DataLoader::new(from_fn(32 * batches, sample)).batch_size(32)
}

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant)]
enum Body {
    Vit(Vit),
    Cnn((Conv2d, BatchNorm, Linear)),
    Recurrent((Lstm, Gru)),
    Attention((Linear, RotaryEncoding, RmsNorm)),
    Mlp(Linear),
}

#[derive(Module, Debug)]
struct Vit {
    patches: Conv2d,
    class_token: Param<Tensor<3>>,
    positions: Param<Tensor<2>>,
    encoder: TransformerEncoder,
}

impl Body {
    fn features(&self, x: Tensor<3>) -> Tensor<2> {
        let [batch, ..] = x.dims();
        let device = x.device();
        match self {
            Self::Vit(vit) => {
                let patches = vit.patches.forward(x.unsqueeze_dim(1)).flatten(2, 3).swap_dims(1, 2);
                let class_token = vit.class_token.val().expand([batch, 1, WIDTH]);
                let places = Tensor::arange(0..SIDE as i64 + 1, &device);
                let tokens = Tensor::cat(vec![class_token, patches], 1)
                    + vit.positions.val().select(0, places).unsqueeze();
                let encoded = vit.encoder.forward(TransformerEncoderInput::new(tokens));
                encoded.narrow(1, 0, 1).squeeze_dim(1)
            }
            Self::Cnn((conv, norm, linear)) => {
                linear.forward(relu(norm.forward(conv.forward(x.unsqueeze_dim(1)))).flatten(1, 3))
            }
            Self::Recurrent((lstm, gru)) => {
                gru.forward(lstm.forward(x, None).0, None).mean_dim(1).squeeze_dim(1)
            }
            Self::Attention((linear, rotary, norm)) => {
                let tokens = linear.forward(x);
                let rotated = rotary.forward(norm.forward(tokens.clone()));
                let scores = rotated.clone().matmul(rotated.swap_dims(1, 2)) / WIDTH as f32;
                // Both ways to mask. The last query has no key left, where -inf would give NaN.
                let future = generate_autoregressive_mask(batch, SIDE, &device);
                let is_padding =
                    Tensor::arange(0..SIDE as i64, &device).equal_elem(SIDE as i64 - 1);
                let padding = is_padding.float().reshape([1, SIDE, 1]) * -1e9;
                let weights = softmax(scores.mask_fill(future, -1e9) + padding, 2);
                weights.matmul(tokens).mean_dim(1).squeeze_dim(1)
            }
            Self::Mlp(linear) => linear.forward(x.flatten(1, 2)).tanh(),
        }
    }
}

#[derive(Module, Debug)]
struct Classifier {
    body: Body,
    head: Linear,
}

impl Classifier {
    fn new(body: fn(&Device) -> Body, device: &Device) -> Self {
        Self { body: body(device), head: LinearConfig::new(WIDTH, 2).init(device) }
    }

    fn loss(&self, (squares, classes): Batch) -> Tensor<1> {
        let logits = self.head.forward(self.body.features(squares));
        assert_eq!(logits.dtype(), DType::F32);
        CrossEntropyLossConfig::new().init(&logits.device()).forward(logits, classes)
    }
}

impl Task for Classifier {
    type Batch = Batch;

    fn training_step(&mut self, batch: Batch, _: &mut Context) -> Result<Tensor<1>, Error> {
        Ok(self.loss(batch))
    }

    fn validation_step(&mut self, batch: Batch, context: &mut Context) -> Result<(), Error> {
        context.log("val_loss", self.loss(batch));
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization, Error> {
        Ok(Optimization::new(AdamW::new(0.01)))
    }
}

/// Trains briefly, and returns the validation loss. Guessing gives 0.69.
fn train(
    builder: TrainerBuilder<Classifier>,
    mode: PrecisionMode,
    body: fn(&Device) -> Body,
) -> Result<(f64, Classifier)> {
    let mut builder = builder.precision(mode).max_epochs(1).num_sanity_val_steps(0);
    if mode == PrecisionMode::F16Mixed {
        builder = builder.loss_scaler(LossScaler::new().init_scale(1024.0));
    }
    let mut trainer = builder.build()?;
    let mut task = Classifier::new(body, trainer.device());
    let report = trainer.fit(&mut task, &mut squares(60), &mut squares(8))?;
    assert_eq!(report.progress.skipped_updates, 0, "{mode}");
    Ok((report.metrics["val_loss"], task))
}

fn assert_learns_as_in_f32(
    builder: impl Fn() -> TrainerBuilder<Classifier>,
    body: fn(&Device) -> Body,
) -> Result<()> {
    let (full, _) = train(builder(), PrecisionMode::F32, body)?;
    assert!(full < 0.45, "it didn't learn: {full}");
    for mode in HALF_MODES {
        let (half, _) = train(builder(), mode, body)?;
        println!("{mode}: {half:.5} against {full:.5}");
        assert!(half != full && (half - full).abs() < 0.04, "{mode}: {half} against {full}");
    }
    Ok(())
}

fn vit(device: &Device) -> Body {
    let small = Initializer::Normal { mean: 0.0, std: 0.02 };
    let encoder = TransformerEncoderConfig::new(WIDTH, 32, 2, 1).with_norm_first(true);
    Body::Vit(Vit {
        patches: Conv2dConfig::new([1, WIDTH], [1, SIDE]).with_stride([1, SIDE]).init(device),
        class_token: small.init([1, 1, WIDTH], device),
        positions: small.init([SIDE + 1, WIDTH], device),
        encoder: encoder.with_dropout(0.0).init(device),
    })
}

fn cnn(device: &Device) -> Body {
    let conv = Conv2dConfig::new([1, 4], [3, 3]).with_bias(false).init(device);
    let linear = LinearConfig::new(4 * 36, WIDTH).init(device);
    Body::Cnn((conv, BatchNormConfig::new(4).init(device), linear))
}

fn recurrent(device: &Device) -> Body {
    let lstm = LstmConfig::new(SIDE, WIDTH, true).init(device);
    Body::Recurrent((lstm, GruConfig::new(WIDTH, WIDTH, true).init(device)))
}

fn linear(device: &Device) -> Linear {
    LinearConfig::new(SIDE * SIDE, WIDTH).init(device)
}

fn a_stock_vision_transformer_needs_no_edits(place: Place) -> Result<()> {
    assert_learns_as_in_f32(|| quiet(place, 1), vit)
}

fn stock_batch_norm_needs_no_edits(place: Place) -> Result<()> {
    assert_learns_as_in_f32(|| quiet(place, 1), cnn)
}

fn stock_recurrent_layers_need_no_edits(place: Place) -> Result<()> {
    assert_learns_as_in_f32(|| quiet(place, 1), recurrent)
}

fn attention_with_a_mask_of_minus_a_billion_needs_no_edits(place: Place) -> Result<()> {
    let body = |device: &Device| {
        Body::Attention((
            LinearConfig::new(SIDE, WIDTH).init(device),
            RotaryEncodingConfig::new(SIDE, WIDTH).init(device),
            RmsNormConfig::new(WIDTH).init(device),
        ))
    };
    assert_learns_as_in_f32(|| quiet(place, 1), body)
}

fn stock_layers_need_no_edits_with_compile_off() -> Result<()> {
    let device = device(Place::Gpu)?;
    let report = || format!("{:?}", nilas_core::compile::report(&device));
    let before = report();
    assert_learns_as_in_f32(|| quiet(Place::Gpu, 1).compile(Compile::Off), cnn)?;
    assert_eq!(report(), before, "something was compiled");
    Ok(())
}

/// The first gradients are far beyond the range of `f16`, and well within that of `f32`.
fn the_loss_scaler_backs_off_until_f16_gradients_fit(place: Place) -> Result<()> {
    let scaler = LossScaler::new().init_scale(2_f32.powi(30));
    let builder = quiet(place, 1).precision(PrecisionMode::F16Mixed).loss_scaler(scaler);
    let mut trainer = builder.max_epochs(1).build()?;
    let mut task = Classifier::new(|device| Body::Mlp(linear(device)), trainer.device());
    let report = trainer.fit(&mut task, &mut squares(80), &mut squares(8))?;
    let skipped = report.progress.skipped_updates;
    assert!((5..20).contains(&skipped), "{skipped} updates were skipped");
    assert!(report.metrics["val_loss"] < 0.3, "{:?}", report.metrics);
    Ok(())
}

/// Multiplies a weight by a gain that it learns.
#[derive(Module, Debug)]
struct Scaled {
    gain: Param<Tensor<1>>,
}

impl Reparameterization for Scaled {
    const NAME: &'static str = "scaled";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        base * self.gain.val().reshape([1; D])
    }
}

struct ScaleMatrices;

impl Reparameterizer for ScaleMatrices {
    type Reparam = Scaled;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Scaled>) {
        let gain = Param::from_data([1.0], &param.lazy_device());
        (param, (D == 2).then_some(Scaled { gain }))
    }
}

fn a_custom_reparameterization_trains_in_half_precision_and_stays(place: Place) -> Result<()> {
    let body = |device: &Device| Body::Mlp(linear(device).apply_reparameterization(ScaleMatrices));
    for mode in HALF_MODES {
        let (loss, task) = train(quiet(place, 1), mode, body)?;
        assert!(loss < 0.3, "{mode}: {loss}");
        let Body::Mlp(layer) = &task.body else { unreachable!() };
        let scaled = layer.weight.reparameterization::<Scaled>().expect("it is still attached");
        assert!(values(scaled.gain.val())[0] > 1.1, "{mode}");
    }
    Ok(())
}

fn frozen_bf16(device: &Device) -> Linear {
    let Linear { weight, bias } = linear(device).freeze();
    let bias = bias.map(|bias| bias.map(|values| values.cast(FloatDType::BF16)));
    Linear { weight: weight.map(|values| values.cast(FloatDType::BF16)), bias }
}

fn a_frozen_bf16_layer_trains_with_and_without_lora(place: Place) -> Result<()> {
    let with_lora = |device: &Device| {
        let mut layer = frozen_bf16(device);
        LoraConfig::new(4, 8.0).target_modules(["weight"]).apply(&mut layer).expect("an adapter");
        Body::Mlp(layer)
    };
    for mode in HALF_MODES {
        let (loss, task) = train(quiet(place, 1), mode, |device| Body::Mlp(frozen_bf16(device)))?;
        assert!(loss < 0.68, "{mode}: {loss}");
        let weights = Weights::of(&task.body);
        assert!(weights.iter().all(|(_, weight)| weight.dtype() == DType::BF16));
        let (loss, _) = train(quiet(place, 1), mode, with_lora)?;
        assert!(loss < 0.3, "{mode} with LoRA: {loss}");
    }
    Ok(())
}

fn a_start_hook_can_run_a_model_with_frozen_bf16_weights() -> Result<()> {
    for hook in ["on_fit_start", "on_train_start", "on_train_epoch_start"] {
        let (watcher, dtypes) = watch(hook, |context, task: &mut Classifier| {
            task.body.features(Tensor::ones([1, SIDE, SIDE], context.device())).dtype()
        });
        let builder = quiet(Place::Cpu, 1).callback(watcher);
        train(builder, PrecisionMode::Bf16Mixed, |device| Body::Mlp(frozen_bf16(device)))?;
        assert_eq!(dtypes.take(), [DType::F32], "{hook}");
    }
    Ok(())
}

fn running_bf16_weights_in_setup_names_the_hook_to_use(place: Place) -> Result<()> {
    let frozen: fn(&Device) -> Body = |device| Body::Mlp(frozen_bf16(device));
    let plain: fn(&Device) -> Body = |device| Body::Mlp(linear(device));
    for (mode, body) in [(PrecisionMode::Bf16Mixed, frozen), (PrecisionMode::Bf16True, plain)] {
        let (watcher, _) = watch("setup", |context, task: &mut Classifier| {
            task.body.features(Tensor::ones([1, SIDE, SIDE], context.device()))
        });
        let outcome = train(quiet(place, 1).callback(watcher), mode, body);
        nilas_tests::assert_fails(outcome, &["stored in bf16 can't run in setup", "on_fit_start"]);
    }
    Ok(())
}

fn a_start_hook_can_attach_lora_in_half_precision(place: Place) -> Result<()> {
    let cases = HALF_MODES.map(|mode| (mode, "setup"));
    for (mode, when) in cases.into_iter().chain([(PrecisionMode::Bf16Mixed, "on_fit_start")]) {
        let attach = script(move |hook, _, task: &mut Classifier| {
            if hook == when {
                let lora = LoraConfig::new(4, 6.0).target_modules(["body"]);
                lora.modules_to_save(["head"]).apply(task).expect("an adapter");
            }
        });
        let builder = quiet(place, 1).callback(attach);
        let (loss, task) = train(builder, mode, |device| Body::Mlp(linear(device)))?;
        let Body::Mlp(layer) = &task.body else { unreachable!() };
        assert_eq!(layer.weight.adapter().map(|adapter| adapter.scale), Some(1.5), "{mode}");
        assert!(loss < 0.3, "{mode}: {loss}");
    }
    Ok(())
}

#[derive(Module, Debug)]
struct Barometer {
    line: Linear,
}

impl Task for Barometer {
    type Batch = (Tensor<2>, Tensor<2>);

    fn training_step(
        &mut self,
        (x, pressure): Self::Batch,
        context: &mut Context,
    ) -> Result<Tensor<1>, Error> {
        assert_eq!(pressure.dtype(), context.compute_dtype().into());
        context.log("pressure", pressure.clone().mean());
        // The residual is exact only if neither the target nor the offset is rounded.
        let guess = self.line.forward(x) + 1013.0;
        let loss = MseLoss::new().forward(guess, pressure, Reduction::Mean);
        context.log("loss", &loss);
        Ok(loss)
    }

    fn configure_optimizers(&self) -> Result<Optimization, Error> {
        Ok(Optimization::new(AdamW::new(0.0)))
    }
}

fn a_target_arrives_exactly_in_every_precision(place: Place) -> Result<()> {
    for mode in HALF_MODES.into_iter().chain([PrecisionMode::F32, PrecisionMode::F64]) {
        let (watcher, dtypes) = watch("on_train_start", |context, _| context.compute_dtype());
        let mut trainer = quiet(place, 1).precision(mode).max_steps(1).callback(watcher).build()?;
        let line = LinearConfig::new(1, 1).with_initializer(Initializer::Zeros);
        let mut task = Barometer { line: line.init(trainer.device()) };
        let mut loader = DataLoader::new(vec![([1.0_f32], [1013.25_f32]); 2]).batch_size(2);
        let metrics = trainer.fit(&mut task, &mut loader, ())?.metrics;
        assert_eq!((metrics["pressure"], metrics["loss"]), (1013.25, 0.0625), "{mode}");
        assert_eq!(dtypes.take(), [mode.compute_dtype()], "a hook is told what to give autocast");
    }

    // Only `64-true` can mix float types, and its error says what to do.
    let mut trainer = quiet(Place::Cpu, 1).precision(PrecisionMode::F64).max_steps(1).build()?;
    let mut task = Classifier::new(recurrent, trainer.device());
    let batch = squares(1).iter(0, trainer.device())?.next().expect("a batch")?;
    let outcome = trainer.fit(&mut task, &mut FixedBatches::new([(batch, 32)]), ());
    nilas_tests::assert_fails(outcome, &["64-true", "nilas_precision::cast"]);
    Ok(())
}

fn a_loop_of_ones_own_needs_only_autocast(place: Place) -> Result<()> {
    let device = device(place)?;
    for body in [vit, cnn, recurrent] {
        let model = Classifier::new(body, &device);
        let batch = squares(1).iter(0, &device)?.next().expect("a batch")?;
        let gradient = |model: &Classifier, dtype: FloatDType| {
            let loss = autocast(dtype, || model.loss(batch.clone()));
            let mut gradients = (loss * 256.0).backward();
            let weights = Weights::of(model).trainable();
            let parts = weights.iter().map(|(_, weight)| weight.take_gradient(&mut gradients));
            parts.flat_map(|part| values(part.expect("a gradient"))).collect::<Vec<_>>()
        };
        let exact = gradient(&model, FloatDType::F32);
        for (mode, tolerance) in HALF_MODES.into_iter().zip([0.03, 0.1, 0.1]) {
            let unprepared = gradient(&model, mode.compute_dtype());
            assert_close(&mode.to_string(), &unprepared, &exact, tolerance);
            assert_eq!(unprepared != exact, place == Place::Gpu, "a GPU never stays in f32");

            let mut prepared = model.clone();
            prepare(&mut prepared, mode)?;
            let rounded = gradient(&prepared, mode.compute_dtype());
            assert_close(&mode.to_string(), &rounded, &exact, tolerance);
            assert_ne!(rounded, exact);
        }
    }
    Ok(())
}

fn release_gives_back_the_model_that_was_prepared() -> Result<()> {
    let device = device(Place::Cpu)?;
    let mut model = (cnn(&device), linear(&device));
    LoraConfig::new(3, 1.0).target_modules(["2"]).modules_to_save(["0.0"]).apply(&mut model)?;
    let before = (all_weights(&model), Weights::of(&model));
    for _ in 0..2 {
        prepare(&mut model, PrecisionMode::F16Mixed)?;
    }
    release(&mut model, PrecisionMode::F16Mixed);
    assert_eq!(all_weights(&model), before.0);
    let Body::Cnn((conv, _, adapted)) = &model.0 else { unreachable!() };
    assert_eq!(adapted.weight.adapter().map(|adapter| adapter.scale), Some(1.0 / 3.0));

    // The weight is no longer rounded, and is still the same leaf of the autodiff graph.
    let weight = autocast(FloatDType::F16, || conv.weight.val());
    assert_eq!(values(weight.clone()), values(conv.weight.base()));
    let (_, first) = before.1.iter().next().expect("the filter");
    assert!(first.take_gradient(&mut weight.sum().backward()).is_some());
    Ok(())
}
