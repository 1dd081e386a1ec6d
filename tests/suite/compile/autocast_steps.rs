//! Autocast on a GPU, with Burn's own autodiff: scopes, graph breaks, and use without a trainer.

use burn::nn::{LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::{DType, FloatDType};
use nilas_core::{Seed, Weights, compile, gpu};
use nilas_kernels::{Autocast, is_compiling};
use nilas_precision::{PrecisionMode, autocast, full_precision, loss};
use nilas_tests::{Need, Result, Suite};

use super::case::numbers;
use super::layers::{errors, gradients, without_tf32};

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], gradients_follow_their_scopes_with_or_without_a_step_or_a_break);
    suite.test_with(&[Need::Gpu], autocast_alone_compiles_until_the_backward_pass_has_run);
    suite.test_with(&[Need::Gpu], a_step_that_reads_its_loss_saves_activations_in_half);
    suite.test_with(&[Need::Gpu], a_narrowed_activation_is_right_for_whoever_uses_it);
    suite.test_with(&[Need::Gpu], the_backward_pass_reuses_only_activations_that_nobody_keeps);
    suite.test_with(&[Need::Gpu], a_later_part_reads_what_an_earlier_one_has_had_burn_widen);
    suite.test_with(&[Need::Gpu], another_thread_gets_a_narrowed_activation_in_f32);
    #[cfg(feature = "cuda")]
    suite.test_with(&[Need::Gpu], steps_are_compiled_even_if_the_gpu_was_used_first);
    suite.test_with(&[Need::Gpu], an_indexed_parameters_gradient_is_summed_in_f32);
}

const BF16: FloatDType = FloatDType::BF16;

fn first<const D: usize>(tensor: Tensor<D>) -> f64 {
    numbers(&tensor.into_data())[0]
}

/// `bf16` rounds the operands to 1, so each gradient shows the type of its product.
fn gradients_follow_their_scopes_with_or_without_a_step_or_a_break() -> Result<()> {
    const VALUE: f64 = 1.0 + 1.0 / 1024.0;
    let device = gpu::open(0)?.autodiff();
    without_tf32();
    for (is_in_step, is_read, is_backward_inside) in
        (0..8).map(|bits| (bits & 1 > 0, bits & 2 > 0, bits & 4 > 0))
    {
        let leaves = [(); 7].map(|()| Tensor::<2>::full([16, 16], VALUE, &device).require_grad());
        let [weight, x, y, a, b, c, d] = leaves.clone();
        let forward = || {
            let rounded = x.matmul(weight.clone()) + (a * 2.0).matmul(b / 2.0);
            (rounded + full_precision(|| y.matmul(weight) + (c * 2.0).matmul(d / 2.0))).sum()
        };
        let backward = |loss: Tensor<1>| {
            if is_read {
                first(loss.clone());
            }
            loss.backward()
        };
        let work = || match is_backward_inside {
            true => autocast(BF16, || backward(forward())),
            false => backward(autocast(BF16, forward)),
        };
        let gradients = if is_in_step { compile::step(&device, work)? } else { work() };
        let found = leaves.map(|leaf| first(leaf.grad(&gradients).expect("it is used")) / 16.0);
        assert_eq!(
            found,
            [1.0 + VALUE, 1.0, VALUE, 1.0, 1.0, VALUE, VALUE],
            "in a step: {is_in_step}, read: {is_read}, backward inside: {is_backward_inside}"
        );
    }
    Ok(())
}

#[derive(Module, Debug)]
struct Perceptron {
    layers: Vec<(LayerNorm, Linear)>,
}

const ROWS: usize = 16384;
const WIDTH: usize = 128;

impl Perceptron {
    fn new(device: &Device) -> Self {
        let layer = |_| {
            (LayerNormConfig::new(WIDTH).init(device), LinearConfig::new(WIDTH, WIDTH).init(device))
        };
        let model = Self { layers: (0..8).map(layer).collect() };
        Weights::of(&model);
        model
    }

    /// The output of each layer.
    fn forward(&self, mut x: Tensor<2>) -> Vec<Tensor<2>> {
        let mut outputs = Vec::new();
        for (norm, linear) in &self.layers {
            x = linear.forward(gelu(norm.forward(x)));
            outputs.push(x.clone());
        }
        outputs
    }

    fn output(&self, x: &Tensor<2>) -> Tensor<2> {
        self.forward(x.clone()).pop().expect("it has layers")
    }
}

fn batch(device: &Device) -> Tensor<2> {
    Seed(1).rng().normal_tensor([ROWS, WIDTH], device)
}

fn autocast_alone_compiles_until_the_backward_pass_has_run() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let (model, x) = (Perceptron::new(&device), batch(&device));
    // A trainer that doesn't compile has to stay in charge.
    Autocast::of(BF16).run(|| autocast(BF16, || assert!(!is_compiling(&device))));

    let gradient = |loss: Tensor<1>| {
        let gradients = loss.backward();
        drop(loss);
        model.layers[0].1.weight.grad(&gradients).expect("it is used")
    };
    let loss = || loss::mse(autocast(BF16, || model.output(&x)), x.clone());
    let expected = numbers(&compile::step(&device, || gradient(loss()))?.into_data());
    for is_read in [false, true] {
        let loss = loss();
        if is_read {
            first(loss.clone());
        }
        assert!(is_compiling(&device));
        let found = numbers(&gradient(loss).into_data());
        assert!(!is_compiling(&device));
        let error = errors(&[found], std::slice::from_ref(&expected))[0];
        assert!(error <= if is_read { 8.0 / 256.0 } else { 0.0 }, "{error}");
    }
    Ok(())
}

fn a_step_that_reads_its_loss_saves_activations_in_half() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    without_tf32();
    let (model, x) = (Perceptron::new(&device), batch(&device));
    let saved_bytes = std::cell::RefCell::new(Vec::new());
    let in_use = || gpu::memory(&device).unwrap().expect("it is a GPU").in_use;
    let at = |mode| {
        gradients(&model, mode, &device, |model| {
            let before = in_use();
            let output = model.output(&x);
            let loss = loss::mse(output.clone(), x.clone());
            assert_eq!(output.into_data().dtype(), DType::F32);
            saved_bytes.borrow_mut().push(in_use() - before);
            loss
        })
    };
    let exact = at(PrecisionMode::F32)?;
    let [in_f16, in_bf16] = [at(PrecisionMode::F16Mixed)?, at(PrecisionMode::Bf16Mixed)?];
    let saved_bytes = saved_bytes.into_inner();
    // The first layer's activations went through no product, so they stay `f32`.
    assert!(saved_bytes[1..].iter().all(|&own| 10 * own < 6 * saved_bytes[0]), "{saved_bytes:?}");
    for (found, limit) in [(in_f16, 16.0 / 2048.0), (in_bf16, 16.0 / 256.0)] {
        let errors = errors(&found, &exact);
        assert!(errors.iter().all(|&error| error <= limit), "{errors:.5?}");
    }
    Ok(())
}

fn a_narrowed_activation_is_right_for_whoever_uses_it() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let (model, x) = (Perceptron::new(&device), batch(&device));
    // Burn makes a plan of its own for what follows the break below.
    let square = |x: &Tensor<2>| x.clone().inner() * x.clone().inner();
    // The compiler leaves `f64` to Burn.
    let through_f64 = |x: &Tensor<2>| x.clone().inner().cast(DType::F64).cast(DType::F32);
    let by_burn = |x: &Tensor<2>| [square(x), through_f64(x)].map(Tensor::into_data);
    by_burn(&x);

    let (hidden, read, shared, computed) = compile::step(&device, || {
        let hidden = autocast(BF16, || model.forward(x.clone()));
        let read = hidden[1].to_data();
        let elsewhere = || hidden[4].clone().inner().abs().into_data();
        let shared = std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
        let computed = [by_burn(&hidden[1]), by_burn(&hidden[2])];
        (hidden, read, shared, computed)
    })?;
    assert!(hidden.iter().all(|tensor| tensor.to_data().dtype() == DType::F32));
    assert_eq!(numbers(&read), numbers(&hidden[1].to_data()));
    assert_eq!(shared, hidden[4].clone().abs().into_data());
    for (tensor, computed) in hidden[1..].iter().zip(computed) {
        assert!(computed.iter().all(|data| data.dtype() == DType::F32));
        let [found, expected] = [computed, by_burn(tensor)].map(|all| all.map(|x| numbers(&x)));
        assert!(errors(&found, &expected).iter().all(|&error| error < 1e-6));
    }
    let exact = numbers(&model.forward(x)[3].to_data());
    let error = errors(
        &[numbers(&square(&hidden[3]).into_data())],
        &[exact.iter().map(|value| value * value).collect()],
    )[0];
    assert!(error < 16.0 / 256.0, "{error}");
    Ok(())
}

/// A reshaped activation shares the memory of one that the backward pass consumes.
fn the_backward_pass_reuses_only_activations_that_nobody_keeps() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let (model, x) = (Perceptron::new(&device), batch(&device));
    let kept = |differentiates: bool| {
        let step = || {
            let (loss, kept) = autocast(BF16, || {
                let (mut hidden, mut kept) = (x.clone(), Vec::new());
                for (norm, linear) in &model.layers {
                    let activated = gelu(norm.forward(hidden));
                    let halves = activated.clone().reshape([2, ROWS / 2, WIDTH]);
                    hidden =
                        linear.forward(activated) + linear.forward(halves.clone()).flatten(0, 1);
                    kept.push(halves.inner());
                }
                (loss::mse(hidden, x.clone()), kept)
            });
            first(loss.clone());
            (differentiates.then(|| loss.backward()), kept)
        };
        let (_gradients, kept) = compile::step(&device, step)?;
        anyhow::Ok(Vec::from_iter(kept.into_iter().map(Tensor::into_data)))
    };
    assert!(kept(true)? == kept(false)?, "the backward pass has overwritten an activation");
    Ok(())
}

/// The changing slice cuts the graph after the break in two, and only Burn computes in `f64`.
fn a_later_part_reads_what_an_earlier_one_has_had_burn_widen() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let (model, x) = (Perceptron::new(&device), batch(&device));
    let weight = model.layers[0].1.weight.val().inner();
    let product_after_slice_at = |start: usize| {
        let step = || {
            let mut hidden = autocast(BF16, || model.forward(x.clone()));
            first(hidden[7].clone().mean());
            let narrowed = hidden.remove(3).inner();
            let rows = narrowed.clone().cast(DType::F64).narrow(0, start, 5).sum();
            (narrowed.matmul(weight.clone()), rows, hidden)
        };
        anyhow::Ok(numbers(&compile::step(&device, step)?.0.into_data()))
    };
    let expected = [product_after_slice_at(0)?];
    for start in 1..6 {
        let error = errors(&[product_after_slice_at(start)?], &expected)[0];
        assert!(error < 1e-3, "{error} at {start}");
    }
    Ok(())
}

/// Burn has a plan of its own for the thread's operations, which would misread half-precision memory.
fn another_thread_gets_a_narrowed_activation_in_f32() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let (model, x) = (Perceptron::new(&device), batch(&device));
    let square = |x: &Tensor<2>| (x.clone().inner() * x.clone().inner()).into_data();
    let share = |x: &Tensor<2>| {
        let work = || (x.to_data(), square(x), x.clone());
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    };
    share(&x);
    for reads_loss_first in [false, true] {
        let (hidden, (read, squared, kept), read_again) = compile::step(&device, || {
            let hidden = autocast(BF16, || model.forward(x.clone()));
            if reads_loss_first {
                first(hidden[7].clone().mean());
            }
            let shared = share(&hidden[3]);
            (hidden[3].clone(), shared, hidden[4].to_data())
        })?;
        assert_eq!([read.dtype(), read_again.dtype()], [DType::F32; 2]);
        assert_eq!([read, kept.into_data()], [hidden.to_data(), hidden.to_data()]);
        assert_eq!(squared, square(&hidden));
    }
    Ok(())
}

#[cfg(feature = "cuda")]
fn steps_are_compiled_even_if_the_gpu_was_used_first() -> Result<()> {
    gpu::count()?;
    let x = Tensor::<2>::full([16, 16], 1.0 + 1.0 / 1024.0, &Device::cuda(0));
    first(x.clone().sum());
    assert_eq!(first(autocast(BF16, || x.clone().matmul(x))), 16.0);
    Ok(())
}

/// A sum in `bf16` would stop growing at 256.
fn an_indexed_parameters_gradient_is_summed_in_f32() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let table = Tensor::<2>::ones([4, 16], &device).require_grad();
    let weight = Tensor::<2>::full([16, 16], 1.0 / 16.0, &device);
    let rows = Tensor::<1, Int>::zeros([1001], &device);
    let gradients = autocast(BF16, || {
        let places = rows.clone().unsqueeze_dim::<2>(1).expand([1001, 16]);
        let looked_up = table.clone().select(0, rows) + table.clone().gather(0, places);
        looked_up.matmul(weight).sum()
    })
    .backward();
    assert_eq!(first(table.grad(&gradients).expect("it is used")), 2002.0);
    Ok(())
}
