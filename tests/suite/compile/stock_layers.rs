//! Every layer and loss of `burn::nn` compiles on a GPU, forward and backward, and gives the CPU's results.

use burn::nn::activation::*;
use burn::nn::attention::*;
use burn::nn::conv::*;
use burn::nn::interpolate::*;
use burn::nn::loss::{Reduction::Mean, *};
use burn::nn::pool::*;
use burn::nn::transformer::*;
use burn::nn::*;
use burn::prelude::*;
use nilas_core::{Seed, Weights, compile, gpu};
use nilas_tests::{Need, Result, Suite};

use super::layers::{errors, without_tf32};
use crate::support::values;

pub fn register(suite: &mut Suite) {
    suite.test(each_stock_example_has_a_gradient);
    suite.test_with(&[Need::Gpu], stock_layers_compile_whole_and_match_the_cpu);
}

/// It gives the mean square of a layer's output, for an input of 2 × 4 × 4 × 6 values.
type Forward = Box<dyn Fn(Tensor<4>) -> Tensor<1>>;

/// A layer's name, and a function that moves it to a device.
type Example = (String, Box<dyn Fn(&Device) -> Forward>);

fn example<M: Module + 'static, const D: usize>(
    layer: M,
    forward: fn(&M, Tensor<4>) -> Tensor<D>,
) -> Example {
    // It draws the lazy weights now, so that both devices get the same ones.
    Weights::of(&layer);
    let on = move |device: &Device| -> Forward {
        let layer = layer.clone().fork(device);
        Box::new(move |x| forward(&layer, x).square().mean())
    };
    (std::any::type_name::<M>().into(), Box::new(on))
}

fn matrix(x: Tensor<4>) -> Tensor<2> {
    x.reshape([32, 6])
}

fn sequences(x: Tensor<4>) -> Tensor<3> {
    x.reshape([8, 4, 6])
}

fn volumes(x: Tensor<4>) -> Tensor<5> {
    x.reshape([2, 4, 2, 2, 6])
}

/// Two different matrices.
fn halves(x: Tensor<4>) -> (Tensor<2>, Tensor<2>) {
    (matrix(x.clone()).narrow(0, 0, 16), matrix(x).narrow(0, 16, 16))
}

fn integers<const D: usize>(shape: [usize; D], values: &[i32], like: &Tensor<4>) -> Tensor<D, Int> {
    let values: Vec<_> = values.iter().copied().cycle().take(shape.iter().product()).collect();
    Tensor::from_data(TensorData::new(values, shape), &like.device())
}

/// `$input` makes each layer's only input from the picture.
macro_rules! examples {
    ($input:expr => $($layer:expr),+ $(,)?) => {
        vec![$(example($layer, |layer, x| layer.forward($input(x)))),+]
    };
}

fn activations(cpu: &Device) -> Vec<Example> {
    examples![matrix =>
        CeluConfig::new().init(), EluConfig::new().init(), Gelu::new(), GLU::new(1),
        HardShrinkConfig::new().init(), HardSigmoidConfig::new().init(), HardSwish::new(),
        HardtanhConfig::new().init(), LeakyReluConfig::new().init(), LogSigmoid::new(), Mish::new(),
        PReluConfig::new().init(cpu), Relu::new(), Relu6::new(), Selu::new(), ShrinkConfig::new().init(),
        Sigmoid::new(), SiLU::new(), SoftplusConfig::new().init(), SoftShrinkConfig::new().init(),
        Softsign::new(), SwiGluConfig::new(6, 6).init(cpu), Tanh::new(), Tanhshrink::new(),
        ThresholdConfig::new(0.5, 2.0).init(), ThresholdedReluConfig::new().init(), Identity::new(),
    ]
}

fn picture_layers(cpu: &Device) -> Vec<Example> {
    let resize = |mode| Interpolate2dConfig::new().with_output_size(Some([7, 5])).with_mode(mode);
    let transposed = ConvTranspose2dConfig::new([4, 6], [3, 3]).with_stride([2, 2]).with_groups(2);
    let mut all = examples![std::convert::identity =>
        Conv2dConfig::new([4, 4], [3, 3]).init(cpu), transposed.with_padding_out([1, 1]).init(cpu),
        AvgPool2dConfig::new([3, 3]).with_ceil_mode(true).init(),
        MaxPool2dConfig::new([3, 3]).with_ceil_mode(true).init(),
        AdaptiveAvgPool2dConfig::new([3, 4]).init(),
        resize(InterpolateMode::Nearest).init(), resize(InterpolateMode::Linear).init(),
        resize(InterpolateMode::Cubic).init(),
        BatchNormConfig::new(4).with_epsilon(1.0).init(cpu),
        GroupNormConfig::new(2, 4).with_epsilon(1.0).init(cpu),
        InstanceNormConfig::new(4).with_epsilon(1.0).init(cpu),
        LocalResponseNormConfig::new(3).init(),
        PixelShuffleConfig::new(2).init(), PixelUnshuffleConfig::new(2).init(),
        Unfold4dConfig::new([2, 3]).init(), Unfold4dConfig::new([2, 3]).with_padding([1, 1]).init(),
    ];
    all.extend(examples![volumes =>
        Conv3dConfig::new([4, 4], [2; 3]).init(cpu), AdaptiveAvgPool3dConfig::new([1, 2, 4]).init(),
        ConvTranspose3dConfig::new([4, 4], [2; 3]).with_stride([2; 3]).init(cpu),
    ]);
    all.push(example(DeformConv2dConfig::new([4, 4], [2, 1]).init(cpu), |layer, x| {
        layer.forward(x.clone(), x.narrow(2, 0, 3), None)
    }));
    all
}

fn sequence_layers(cpu: &Device) -> Vec<Example> {
    let mut all = examples![sequences =>
        LinearConfig::new(6, 6).init(cpu), Conv1dConfig::new(4, 4, 3).init(cpu),
        ConvTranspose1dConfig::new([4, 4], 3).with_stride(2).init(cpu),
        AvgPool1dConfig::new(4).init(), MaxPool1dConfig::new(4).init(),
        AdaptiveAvgPool1dConfig::new(4).init(), Fold4dConfig::new([3, 4], [2, 2]).init(),
        Interpolate1dConfig::new().with_output_size(Some(9)).with_mode(InterpolateMode::Linear).init(),
        LayerNormConfig::new(6).with_epsilon(1.0).init(cpu),
        RmsNormConfig::new(6).with_epsilon(1.0).init(cpu),
        PositionalEncodingConfig::new(6).with_max_sequence_size(4).init(cpu),
        RotaryEncodingConfig::new(4, 6).init(cpu),
    ];
    let encoder = TransformerEncoderConfig::new(6, 8, 2, 1).with_dropout(0.0).with_norm_first(true);
    let decoder = TransformerDecoderConfig::new(6, 8, 2, 1).with_dropout(0.0).with_norm_first(true);
    let cross = CrossAttentionConfig::new(6, 6, 2, 1, 4).with_dropout(0.0);
    all.extend([
        example(EmbeddingConfig::new(5, 6).init(cpu), |layer, x| {
            layer.forward(integers([8, 4], &[0, 4, 2], &x)) * sequences(x)
        }),
        example(encoder.init(cpu), |layer, x| {
            layer.forward(TransformerEncoderInput::new(sequences(x)))
        }),
        example(decoder.init(cpu), |layer, x| {
            layer.forward(TransformerDecoderInput::new(sequences(x.clone()), sequences(x)))
        }),
        example(cross.init(cpu), |layer, x| {
            layer.forward(sequences(x.clone()), sequences(x), None)
        }),
        example(RnnConfig::new(6, 6, true).init(cpu), |rnn, x| rnn.forward(sequences(x), None).0),
        example(GruConfig::new(6, 6, true).init(cpu), |rnn, x| rnn.forward(sequences(x), None)),
        example(LstmConfig::new(6, 6, true).init(cpu), |rnn, x| rnn.forward(sequences(x), None).0),
        example(BiRnnConfig::new(6, 6, true).init(cpu), |rnn, x| rnn.forward(sequences(x), None).0),
        example(BiGruConfig::new(6, 6, true).init(cpu), |rnn, x| rnn.forward(sequences(x), None).0),
        example(BiLstmConfig::new(6, 6, true).init(cpu), |rnn, x| {
            rnn.forward(sequences(x), None).0
        }),
    ]);
    all
}

/// `$call` has the two halves of the picture, and the picture.
macro_rules! losses {
    ($($loss:expr => |$a:pat_param, $b:pat_param, $x:pat_param| ($($argument:expr),+)),+ $(,)?) => {
        vec![$(example($loss, |loss, picture| {
            let (($a, $b), $x) = (halves(picture.clone()), &picture);
            loss.forward($($argument),+)
        })),+]
    };
}

/// `PoissonNllLoss` is missing, because it reads its targets on the host to check them.
fn losses(cpu: &Device) -> Vec<Example> {
    let smoothed = CrossEntropyLossConfig::new().with_smoothing(Some(0.1));
    let weighted = CrossEntropyLossConfig::new().with_weights(Some(vec![0.5; 6]));
    let binary = BinaryCrossEntropyLossConfig::new().with_logits(true);
    losses![
        MseLoss::new() => |a, b, _| (a, b, Mean),
        LpLossConfig::new(1.5).init() => |a, b, _| (a, b, Mean),
        HuberLossConfig::new(0.5).init() => |a, b, _| (a, b, Mean),
        SmoothL1LossConfig::new().init() => |a, b, _| (a, b),
        SoftMarginLoss::new() => |a, b, _| (a, b.sign(), Mean),
        HingeEmbeddingLossConfig::new().init() => |a, b, _| (a, b.sign(), Mean),
        MarginRankingLossConfig::new().init() => |a, b, _| (a, b.clone(), b.sign(), Mean),
        KLDivLossConfig::new().init() => |a, b, _| (a, b.exp(), Mean),
        GaussianNLLLossConfig::new().init() => |a, b, _| (a, b.clone(), b.exp(), Mean),
        TripletMarginLossConfig::new().init() => |a, b, _| (a, b.clone(), -b, Mean),
        CosineSimilarityConfig::new().init() => |a, b, _| (a, b),
        PairwiseDistanceConfig::new().init() => |a, b, _| (a, b),
        CosineEmbeddingLossConfig::new().init() => |a, b, x| (a, b, integers([16], &[1, -1], x)),
        MultiMarginLossConfig::new().init() => |a, _, x| (a, integers([16], &[0, 5, 2], x), Mean),
        smoothed.init(cpu) => |a, _, x| (a, integers([16], &[0, 5, 2], x)),
        weighted.with_pad_tokens(Some(vec![2])).init(cpu) => |a, _, x| (a, integers([16], &[0, 5, 2], x)),
        binary.init(cpu) => |a, _, x| (a, integers([16, 6], &[0, 1, 1], x)),
        CTCLossConfig::new().init() => |_, _, x| (
            sequences(x.clone()) - 3.0,
            integers([4, 3], &[1, 5, 5, 2], x),
            integers([4], &[8, 6], x),
            integers([4], &[3, 1, 2], x)
        ),
        RNNTLossConfig::new().init() => |_, _, x| (
            x.clone(),
            integers([2, 3], &[1, 5, 2], x),
            integers([2], &[4, 3], x),
            integers([2], &[3, 2], x)
        ),
    ]
}

/// The devices draw different numbers, so these layers only have to compile.
fn random_layers() -> Vec<Example> {
    examples![matrix =>
        DropoutConfig::new(0.5).init(), GaussianNoiseConfig::new(0.5).init(), RReluConfig::new().init(),
    ]
}

fn families(cpu: &Device) -> [Vec<Example>; 4] {
    cpu.seed(0);
    [activations(cpu), picture_layers(cpu), sequence_layers(cpu), losses(cpu)]
}

/// Runs all the examples in one step, and returns each one's loss and its input's gradient.
fn results(examples: &[Example], device: &Device) -> Result<Vec<[Vec<f64>; 2]>> {
    let layers: Vec<_> = examples.iter().map(|(_, on)| on(device)).collect();
    let picture = || Seed(1).rng().normal_tensor([2, 4, 4, 6], device).require_grad();
    let inputs: Vec<Tensor<4>> = layers.iter().map(|_| picture()).collect();
    let tensors = compile::step(device, || {
        let run = |(layer, x): (&Forward, &Tensor<4>)| {
            let loss = layer(x.clone());
            (x.grad(&loss.backward()).expect("it is tracked"), loss.without_autodiff())
        };
        layers.iter().zip(&inputs).map(run).collect::<Vec<_>>()
    })?;
    let widened = |values: Vec<f32>| values.into_iter().map(f64::from).collect();
    let read = |(gradient, loss)| [widened(values(loss)), widened(values(gradient))];
    Ok(tensors.into_iter().map(read).collect())
}

fn each_stock_example_has_a_gradient() -> Result<()> {
    let cpu = Device::flex().autodiff();
    for examples in families(&cpu).into_iter().chain([random_layers()]) {
        for ((name, _), [_, gradient]) in examples.iter().zip(results(&examples, &cpu)?) {
            let size: f64 = gradient.iter().map(|value| value.abs()).sum();
            assert!(size.is_finite() && size > 1e-2, "{name}: {size}");
        }
    }
    Ok(())
}

fn stock_layers_compile_whole_and_match_the_cpu() -> Result<()> {
    let [cpu, device] = [Device::flex().autodiff(), gpu::open(0)?.autodiff()];
    let mut tuning = nilas_core::Tuning::current();
    tuning.benchmark = false;
    tuning.install();
    without_tf32();
    let mut failures = Vec::new();
    for examples in families(&cpu) {
        let pairs = results(&examples, &device)?.into_iter().zip(results(&examples, &cpu)?);
        for ((name, _), (found, expected)) in examples.iter().zip(pairs) {
            let errors = errors(&found, &expected);
            if !errors.iter().all(|&error| error <= 1e-4) {
                failures.push(format!("{name}: {errors:?}"));
            }
        }
    }
    results(&random_layers(), &device)?;
    let report = compile::report(&device);
    assert!(report.breaks.is_empty() && report.fallbacks.is_empty(), "{report}");
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}
