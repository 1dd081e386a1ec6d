//! The drop-in layers against Burn's own, which compute in `f64`.

use burn::module::{Module, ModuleMapper, Param};
use burn::nn::conv::{Conv2dConfig, Conv3d, Conv3dConfig};
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::ops::{AttentionModuleOptions, ConvOptions};
use burn::tensor::{DType, activation, module};
use nilas_core::{Rng, Seed, Weights};
use nilas_kernels::{AnyTensor, backward, plain};
use nilas_precision::nn::{self, Tuned};
use nilas_precision::{autocast, loss};
use nilas_tests::{Place, Result, Suite, program, run};
use proptest::prelude::*;

use crate::support::{assert_close, device, properties, values};

pub fn register(suite: &mut Suite) {
    suite.test(linear_layers_match_burns);
    suite.test(convolutions_match_burns);
    suite.test(wide_convolutions_of_three_rows_match_burns);
    suite.test(convolutions_of_three_axes_match_burns);
    suite.test(wide_causal_convolutions_match_burns);
    suite.test(rms_norms_along_any_axis_match_burns);
    suite.test(pooling_matches_burns);
    suite.test(norms_match_burns);
    suite.test(activations_match_burns);
    suite.test(a_gradient_that_two_layers_share_reaches_both_whole);
    suite.test(attention_matches_burns);
    suite.test(encoders_match_burns);
    suite.test(cross_entropy_matches_burns);
    suite.test(dropout_is_fair_and_its_gradient_has_its_mask);
    suite.test(attention_with_dropout_has_the_gradient_of_its_values);
    suite.test(a_value_that_isnt_finite_reaches_the_result);
    suite.program(print_gradients);
    suite.test(the_number_of_threads_changes_no_bit);
}

/// Gives each parameter random values, in a type.
struct Randomize(Rng, DType);

impl ModuleMapper for Randomize {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|old| {
            let new = self.0.normal_tensor(old.dims(), &old.device()).abs() * 0.3 - 0.2;
            new.cast(self.1).detach().set_require_grad(old.is_require_grad())
        })
    }
}

/// The output, the gradient of the input and of each weight, and then the buffers.
fn evaluate<M: Module, const I: usize, const O: usize>(
    layer: M,
    (dims, dtype): ([usize; I], DType),
    forward: impl Fn(&M, Tensor<I>) -> Tensor<O>,
) -> Result<Vec<Vec<f32>>> {
    let device = device(Place::Cpu)?;
    let layer = layer.map(&mut Randomize(Seed(0).rng(), dtype));
    let mut rng = Seed(1).rng();
    let x = (rng.normal_tensor(dims, &device) * 2.0 + 0.5).cast(dtype).detach().require_grad();
    let y = autocast(dtype.into(), || forward(&layer, x.clone()));
    let mut gradients =
        backward(&(y.clone() * rng.normal_tensor(y.dims(), &device).cast(dtype)).sum())?;
    let weights = Weights::of(&layer);
    let leaves =
        [AnyTensor::from(x)].into_iter().chain(weights.iter().map(|(_, weight)| weight.clone()));
    let found = leaves.map(|leaf| values(leaf.take_gradient(&mut gradients).unwrap_or(leaf)));
    Ok([values(y)].into_iter().chain(found).collect())
}

fn assert_match(what: &str, tuned: &[Vec<f32>], stock: &[Vec<f32>]) {
    assert_eq!(tuned.len(), stock.len());
    for (index, (tuned, stock)) in tuned.iter().zip(stock).enumerate() {
        // Such as that of a key's bias, which softmax cancels.
        let is_zero = |values: &[f32], limit| values.iter().all(|value| value.abs() < limit);
        if !(is_zero(stock, 1e-9) && is_zero(tuned, 1e-4)) {
            assert_close(&format!("result {index} of {what}"), tuned, stock, 1e-5);
        }
    }
}

fn compare<M: Module, const I: usize, const O: usize>(
    layer: M,
    dims: [usize; I],
    tuned: impl Fn(&Tuned<M>, Tensor<I>) -> Tensor<O>,
    stock: impl Fn(&M, Tensor<I>) -> Tensor<O>,
) -> Result<()> {
    let what = format!("{} on {dims:?}", std::any::type_name::<M>());
    let tuned = evaluate(layer.clone().into(), (dims, DType::F32), tuned)?;
    assert_match(&what, &tuned, &evaluate(layer, (dims, DType::F64), stock)?);
    Ok(())
}

fn linear_layers_match_burns() -> Result<()> {
    let device = device(Place::Cpu)?;
    for (rows, inputs, outputs) in
        [(1, 1, 1), (5, 3, 17), (7, 300, 33), (130, 50, 290), (200, 16, 16)]
    {
        for (has_bias, layout) in [(true, LinearLayout::Row), (false, LinearLayout::Col)] {
            let layer = LinearConfig::new(inputs, outputs)
                .with_bias(has_bias)
                .with_layout(layout)
                .init(&device);
            compare(layer, [2, rows, inputs], |own, x| own.forward(x), |own, x| own.forward(x))?;
        }
    }
    // Both factors are views of one tensor.
    let factors = |x: Tensor<2>| (x.clone().narrow(0, 1, 7), x.narrow(0, 3, 20).transpose());
    compare(
        Relu::new(),
        [30, 19],
        |_, x| nn::linear(factors(x.clone()).0, factors(x).1, None),
        |_, x| factors(x.clone()).0.matmul(factors(x).1),
    )
}

/// The size beyond the kernel's reach, the kernel, the stride, the dilation, and the padding at both ends.
type Axis = (usize, usize, usize, usize, usize, usize);

fn any_axis() -> impl Strategy<Value = Axis> {
    (0..20usize, 1..=4usize, 1..=3usize, 1..=2usize, 0..3usize, 0..3usize)
}

fn compare_convolution(
    (axes @ [down, across], batch, inputs, outputs, has_bias): (
        [Axis; 2],
        usize,
        usize,
        usize,
        bool,
    ),
) -> Result<(), TestCaseError> {
    let layer = Conv2dConfig::new([inputs, outputs], axes.map(|axis| axis.1))
        .with_stride(axes.map(|axis| axis.2))
        .with_dilation(axes.map(|axis| axis.3))
        .with_padding(PaddingConfig2d::Explicit(down.4, across.4, down.5, across.5))
        .with_bias(has_bias)
        .init(&Device::flex().autodiff());
    let [rows, columns] = axes.map(|axis| axis.0 + (axis.1 - 1) * axis.3 + 1);
    compare(layer, [batch, inputs, rows, columns], |own, x| own.forward(x), |own, x| own.forward(x))
        .map_err(|error| TestCaseError::fail(error.to_string()))
}

fn convolutions_match_burns() -> Result<()> {
    let cases = ([any_axis(), any_axis()], 1..=3usize, 1..=40usize, 1..=35usize, any::<bool>());
    Ok(properties(60).run(&cases, compare_convolution)?)
}

/// Most of these take Winograd's way, and some have enough pixels for the filter's gradient to be summed in shares.
fn wide_convolutions_of_three_rows_match_burns() -> Result<()> {
    let down = (6..30usize, Just(3), Just(1), Just(1), 0..4usize, 0..4usize);
    let axes = (down, any_axis()).prop_map(<[Axis; 2]>::from);
    let cases = (axes, 4..=12usize, 24..=60usize, 24..=50usize, any::<bool>());
    Ok(properties(24).run(&cases, compare_convolution)?)
}

fn compare_conv3d(
    (axes, batch, inputs, outputs): ([Axis; 3], usize, usize, usize),
) -> Result<(), TestCaseError> {
    let layer = Conv3dConfig::new([inputs, outputs], axes.map(|axis| axis.1))
        .with_stride(axes.map(|axis| axis.2))
        .with_dilation(axes.map(|axis| axis.3))
        .init(&Device::flex().autodiff());
    let padding @ [before_and_after, above_and_below, left_and_right] =
        axes.map(|axis| (axis.4, axis.5));
    let [frames, rows, columns] = axes.map(|axis| axis.0 + (axis.1 - 1) * axis.3 + 1);
    compare(
        layer,
        [batch, inputs, frames, rows, columns],
        |own, x| {
            let options = ConvOptions::new_with_padding(own.stride, padding, own.dilation, 1);
            nn::conv3d(x, own.weight.val(), own.bias.as_ref().map(Param::val), options)
        },
        |own: &Conv3d, x| {
            let zeros = [(0, 0), (0, 0), before_and_after, above_and_below, left_and_right];
            own.forward(x.pad(zeros, 0.0))
        },
    )
    .map_err(|error| TestCaseError::fail(error.to_string()))
}

fn convolutions_of_three_axes_match_burns() -> Result<()> {
    let axis = |most: usize| (0..most, 1..=3usize, 1..=3usize, 1..=2usize, 0..3usize, 0..3usize);
    let cases = ([axis(4), axis(8), axis(19)], 1..=2usize, 1..=19usize, 1..=20usize);
    Ok(properties(40).run(&cases, compare_conv3d)?)
}

/// These take Winograd's way. The last one's input is large enough to be mixed twice.
fn wide_causal_convolutions_match_burns() -> Result<()> {
    let causal = |frames: usize| (frames - 3, 3, 1, 1, 2, 0);
    let centred = |len: usize| (len - 3, 3, 1, 1, 1, 1);
    for (frames, rows, columns, batch, inputs, outputs) in
        [(3, 16, 13, 1, 6, 7), (5, 15, 9, 2, 17, 16), (4, 64, 64, 3, 16, 6)]
    {
        let axes = [causal(frames), centred(rows), centred(columns)];
        compare_conv3d((axes, batch, inputs, outputs)).map_err(|error| anyhow::anyhow!(error))?;
    }
    Ok(())
}

fn rms_norms_along_any_axis_match_burns() -> Result<()> {
    for dims in [[2, 3, 5, 7], [5, 37, 40, 30], [3, 4, 130, 130], [300, 20, 3, 2]] {
        for (axis, epsilon) in [(0, 0.5), (1, 1e-24), (2, 1e-5), (3, 0.1)] {
            compare(
                RmsNormConfig::new(dims[axis]).init(&device(Place::Cpu)?),
                dims,
                |own, x| nn::rms_norm(x, own.gamma.val(), axis, epsilon),
                |own, x| plain(|| nn::rms_norm(x, own.gamma.val(), axis, epsilon)),
            )?;
        }
    }
    let layer = RmsNormConfig::new(37).with_epsilon(0.1).init(&device(Place::Cpu)?);
    compare(layer, [3, 50, 37], |own, x| own.forward(x), |own, x| own.forward(x))
}

/// On whole numbers, so that there are ties.
fn pooling_matches_burns() -> Result<()> {
    let axis = || {
        (2..=4usize).prop_flat_map(|kernel| {
            (kernel..30, Just(kernel), 1..=3usize, 0..=kernel / 2, 0..=kernel / 2)
        })
    };
    Ok(properties(60).run(&[axis(), axis()], |axes @ [down, across]| {
        let layer = pool::MaxPool2dConfig::new(axes.map(|axis| axis.1))
            .with_strides(axes.map(|axis| axis.2))
            .with_padding(PaddingConfig2d::Explicit(down.3, across.3, down.4, across.4))
            .init();
        let tied = |x: Tensor<4>| x.clone() - (x.clone() - x.round()).detach();
        compare(
            layer,
            [2, 3, down.0, across.0],
            |own, x| own.forward(tied(x)),
            |own, x| own.forward(tied(x)),
        )
        .map_err(|error| TestCaseError::fail(error.to_string()))
    })?)
}

fn norms_match_burns() -> Result<()> {
    let device = device(Place::Cpu)?;
    for (width, epsilon, has_bias) in
        [(3, 1e-5, true), (37, 0.5, false), (5000, 1e-12, true), (128, 1e-3, true)]
    {
        let layer =
            LayerNormConfig::new(width).with_epsilon(epsilon).with_bias(has_bias).init(&device);
        compare(layer, [3, 50, width], |own, x| own.forward(x), |own, x| own.forward(x))?;
    }
    for (dims @ [_, channels, ..], groups) in
        [([2, 6, 5, 7], 3), ([1, 8, 1, 3], 1), ([3, 4, 70, 70], 4)]
    {
        let layer = GroupNormConfig::new(groups, channels).with_epsilon(0.1).init(&device);
        compare(layer, dims, |own, x| own.forward(x), |own, x| own.forward(x))?;
        let layer = || BatchNormConfig::new(channels).with_epsilon(0.1).init(&device);
        let tuned =
            evaluate(nn::BatchNorm::from(layer()), (dims, DType::F32), |own, x| own.forward(x))?;
        assert_match(
            "BatchNorm",
            &tuned,
            &evaluate(layer(), (dims, DType::F64), |own, x| own.forward(x))?,
        );
    }
    Ok(())
}

fn activations_match_burns() -> Result<()> {
    type Activation = fn(Tensor<2>) -> Tensor<2>;
    let pairs: [(Activation, Activation); 3] =
        [(nn::gelu, activation::gelu), (nn::silu, activation::silu), (nn::relu, activation::relu)];
    for (tuned, stock) in pairs {
        for gain in [0.01, 1.0, 100.0] {
            compare(Relu::new(), [3, 9001], |_, x| tuned(x * gain), |_, x| stock(x * gain))?;
        }
    }
    Ok(())
}

/// A sum hands one tensor to both of its terms, which these layers would otherwise write over.
fn a_gradient_that_two_layers_share_reaches_both_whole() -> Result<()> {
    let layer = GroupNormConfig::new(2, 4).init(&device(Place::Cpu)?);
    compare(
        layer,
        [3, 4, 70, 70],
        |own, x| nn::relu(x.clone()) + own.forward(x.clone()) + nn::relu(-x),
        |own, x| activation::relu(x.clone()) + own.forward(x.clone()) + activation::relu(-x),
    )
}

fn mask<const D: usize>(dims: [usize; D]) -> Tensor<D, Bool> {
    Seed(2).rng().normal_tensor(dims, &Device::flex().autodiff()).greater_elem(0.5)
}

fn attention_matches_burns() -> Result<()> {
    for (queries, keys, is_causal, mask_dims) in [
        (5, 5, true, None),
        (20, 33, true, Some([2, 1, 1, 33])),
        (33, 20, true, None),
        (7, 300, false, Some([1, 3, 7, 300])),
        (9, 2, false, Some([2, 3, 9, 2])),
    ] {
        let options = AttentionModuleOptions {
            is_causal,
            scale: mask_dims.map(|_| 0.1),
            ..Default::default()
        };
        let with = |function: fn(_, _, _, _, _, _) -> Tensor<4>, x: Tensor<4>| {
            let [q, k, v] =
                [(queries, 0, 7), (keys, 7, 7), (keys, 14, 18)].map(|(len, first, width)| {
                    x.clone().narrow(1, 0, len).narrow(3, first, width).swap_dims(1, 2)
                });
            function(q, k, v, mask_dims.map(mask), None, options)
        };
        compare(
            Relu::new(),
            [2, queries.max(keys), 3, 32],
            |_, x| with(nn::attention, x),
            |_, x| with(module::attention, x),
        )?;
    }
    Ok(())
}

fn encoders_match_burns() -> Result<()> {
    for (norm_first, has_padding, has_mask) in
        [(false, true, false), (true, true, true), (false, false, true), (true, false, false)]
    {
        let config = TransformerEncoderConfig::new(12, 20, 3, 2)
            .with_dropout(0.0)
            .with_norm_first(norm_first);
        let masks = || (has_padding.then(|| mask([2, 3])), has_mask.then(|| mask([2, 3, 3])));
        compare(
            config.init(&device(Place::Cpu)?),
            [2, 3, 12],
            |own, x| own.forward(x, masks().0, masks().1),
            |own, x| {
                let input = masks()
                    .0
                    .into_iter()
                    .fold(TransformerEncoderInput::new(x), TransformerEncoderInput::mask_pad);
                own.forward(masks().1.into_iter().fold(input, TransformerEncoderInput::mask_attn))
            },
        )?;
    }
    Ok(())
}

fn cross_entropy_matches_burns() -> Result<()> {
    let device = device(Place::Cpu)?;
    for classes in [[0, 36, -100, 5], [-100; 4]] {
        let of = |x: Tensor<2>| loss::cross_entropy(x * 3.0, Tensor::from_ints(classes, &device));
        compare(Relu::new(), [4, 37], |_, x| of(x), |_, x| plain(|| of(x)))?;
    }
    Ok(())
}

fn dropout_is_fair_and_its_gradient_has_its_mask() -> Result<()> {
    let device = device(Place::Cpu)?;
    let layer = nn::Dropout::from(DropoutConfig::new(0.25).init());
    let x = Tensor::<1>::ones([100_000], &device).require_grad();
    device.seed(3);
    let [first, second] = [(); 2].map(|()| layer.forward(x.clone()));
    let gradient = x.grad(&backward(&first.clone().sum())?).expect("a gradient");
    let [first, second] = [first, second].map(values);
    assert_eq!(values(gradient), first);
    assert!(first.iter().all(|&value| value == 0.0 || value == 4.0 / 3.0));
    for other in [&second[..], &first[1..], &first[16 * 1024..]] {
        let both = first.iter().zip(other).filter(|(a, b)| **a + **b == 0.0).count();
        assert!((both as f64 / other.len() as f64 - 0.0625).abs() < 0.004, "{both}");
    }
    device.seed(3);
    assert_eq!(values(layer.forward(x.clone())), first);
    assert!(values(layer.valid().forward(x)).iter().all(|&value| value == 1.0));
    Ok(())
}

fn attention_with_dropout_has_the_gradient_of_its_values() -> Result<()> {
    let device = device(Place::Cpu)?;
    let layer = nn::TransformerEncoder::from(
        TransformerEncoderConfig::new(8, 8, 2, 1).with_dropout(0.3).init(&device),
    );
    let layer = layer.map(&mut Randomize(Seed(0).rng(), DType::F32));
    let mut rng = Seed(1).rng();
    let [x, probe, direction] = [(); 3].map(|()| rng.normal_tensor([2, 9, 8], &device));
    let at = |x: Tensor<3>| {
        device.seed(4);
        (layer.forward(x * 3.0, None, None) * probe.clone()).sum()
    };
    let leaf = x.clone().require_grad();
    let gradient = leaf.grad(&backward(&at(leaf.clone()))?).expect("a gradient");
    let slope = values((Tensor::from_inner(gradient) * direction.clone()).sum());
    let step = direction * 2e-3;
    assert_close(
        "the slope",
        &slope,
        &values((at(x.clone() + step.clone()) - at(x - step)) / 4e-3),
        5e-3,
    );
    Ok(())
}

fn a_value_that_isnt_finite_reaches_the_result() -> Result<()> {
    let device = device(Place::Cpu)?;
    for bad in [f32::NAN, f32::INFINITY] {
        let x = Tensor::<4>::ones([1, 2, 4, 20], &device).slice_fill([0..1, 0..1, 0..1, 0..1], bad);
        let results: [AnyTensor; 7] = [
            nn::relu(x.clone()).into(),
            nn::gelu(x.clone()).into(),
            nn::silu(x.clone()).into(),
            nn::LayerNorm::from(LayerNormConfig::new(20).init(&device)).forward(x.clone()).into(),
            nn::Conv2d::from(Conv2dConfig::new([2, 2], [3, 3]).init(&device))
                .forward(x.clone())
                .into(),
            nn::attention(x.clone(), x.ones_like(), x.ones_like(), None, None, Default::default())
                .into(),
            loss::cross_entropy(x.reshape([8, 20]), Tensor::ones([8], &device)).into(),
        ];
        for (index, result) in results.into_iter().enumerate() {
            assert!(!values(result)[0].is_finite(), "result {index} of {bad}");
        }
    }
    Ok(())
}

fn print_gradients() -> Result<()> {
    let device = device(Place::Cpu)?;
    let layers = (
        nn::Conv2d::from(Conv2dConfig::new([20, 24], [3, 3]).init(&device)),
        nn::GroupNorm::from(GroupNormConfig::new(4, 24).init(&device)),
        nn::TransformerEncoder::from(TransformerEncoderConfig::new(24, 40, 2, 1).init(&device)),
    );
    let all = evaluate(layers, ([5, 20, 18, 18], DType::F32), |(conv, norm, encoder), x| {
        device.seed(0);
        encoder.forward(
            norm.forward(conv.forward(x)).flatten::<3>(2, 3).swap_dims(1, 2),
            None,
            None,
        )
    })?;
    println!("{all:?}");
    Ok(())
}

fn the_number_of_threads_changes_no_bit() -> Result<()> {
    let [one, five] =
        ["1", "5"].map(|count| run(program(print_gradients).env("RAYON_NUM_THREADS", count)));
    assert!(one?.succeeded().stdout == five?.succeeded().stdout);
    Ok(())
}
