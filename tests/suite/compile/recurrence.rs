//! A recurrent layer's loop gives the same outputs and gradients as one operation as it does step by step.

use burn::nn::activation::ActivationConfig;
use burn::nn::{BiGruConfig, BiLstmConfig, GruConfig, LstmConfig, LstmState, RnnConfig, RnnState};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::{relu, sigmoid};
use burn_ir::{CustomOpIr, OperationIr, TensorId, TensorIr, TensorStatus};
use nilas_compile::{Cell, Options, Recurrence};
use nilas_core::{AnyTensor, Seed, Weights, compile, gpu, recompute};
use nilas_precision::PrecisionMode;
use nilas_precision::nn::Tuned;
use nilas_tests::{Need, Result, Suite};

use super::case::{Case, numbers};
use super::emulator::Compiled;
use super::host_kernels::HostKernels;
use super::layers::{errors, gradients, without_tf32};

pub fn register(suite: &mut Suite) {
    suite.test(the_loop_and_its_gradient_match_the_formulas);
    suite.test_with(&[Need::Gpu], drop_in_layers_match_the_stock_layers_on_the_cpu);
    suite.test_with(&[Need::Gpu], the_backward_pass_may_come_after_the_compiled_step);
}

const BATCH: usize = 3;
const WIDTH: usize = 5;
const CELLS: [(Cell, usize); 4] =
    [(Cell::Lstm, 4), (Cell::Gru, 3), (Cell::Tanh, 1), (Cell::Relu, 1)];

/// The five inputs, and then the gradients of the outputs and of the last cell.
fn operands(gates: usize, length: usize) -> [TensorData; 7] {
    let all = gates * WIDTH;
    let shapes: [&[usize]; 7] = [
        &[BATCH, length, all],
        &[WIDTH, all],
        &[all],
        &[BATCH, WIDTH],
        &[BATCH, WIDTH],
        &[BATCH, length, WIDTH],
        &[BATCH, WIDTH],
    ];
    let mut rng = Seed(0).rng();
    // Every half type holds these values exactly.
    shapes.map(|shape| {
        let values = (0..shape.iter().product()).map(|_| rng.below(64) as f32 / 32.0 - 63.0 / 64.0);
        TensorData::new(values.collect(), shape.to_vec())
    })
}

/// The outputs, the last cell and the gradients of the five inputs, by Burn's autodiff on the CPU.
fn by_the_formulas(settings: Recurrence, operands: &[TensorData; 7]) -> Vec<Vec<f64>> {
    let device = Device::flex().autodiff();
    let flat = operands
        .each_ref()
        .map(|data| Tensor::<1>::from_floats(&numbers(data)[..], &device).require_grad());
    let length = operands[0].shape()[1];
    let all = operands[2].num_elements();
    let by_sample = |place: usize| flat[place].clone().reshape([BATCH as i32, -1]);
    let (mut hidden, mut cell) = (by_sample(3), by_sample(4));
    let mut outputs = Vec::new();
    for turn in 0..length {
        let time = if settings.is_reversed { length - 1 - turn } else { turn };
        let of_input = by_sample(0).narrow(1, time * all, all);
        let of_hidden = hidden.matmul(flat[1].clone().reshape([WIDTH, all]));
        let of_hidden = of_hidden + flat[2].clone().unsqueeze();
        let part = |x: &Tensor<2>, gate: usize| x.clone().narrow(1, gate * WIDTH, WIDTH);
        let sum = |gate| part(&of_input, gate) + part(&of_hidden, gate);
        cell = match settings.cell {
            Cell::Lstm => sigmoid(sum(3)) * cell + sigmoid(sum(0)) * sum(2).tanh(),
            Cell::Gru => {
                let new = (part(&of_input, 2) + sigmoid(sum(1)) * part(&of_hidden, 2)).tanh();
                (1.0 - sigmoid(sum(0))) * new + sigmoid(sum(0)) * cell
            }
            Cell::Tanh => sum(0).tanh() + cell * 0.0,
            Cell::Relu => relu(sum(0)) + cell * 0.0,
        };
        hidden = match settings.cell {
            Cell::Lstm => sigmoid(sum(1)) * cell.clone().tanh(),
            _ => cell.clone(),
        };
        outputs.push(hidden.clone());
    }
    if settings.is_reversed {
        outputs.reverse();
    }
    let outputs = Tensor::cat(outputs, 1);
    let loss = (outputs.clone() * by_sample(5)).sum() + (cell.clone() * by_sample(6)).sum();
    let gradients = loss.backward();
    let of_inputs = flat[..5].iter().map(|x| x.grad(&gradients).expect("it is used").into_data());
    let all = [outputs.into_data(), cell.into_data()].into_iter().chain(of_inputs);
    all.map(|data| numbers(&data)).collect()
}

/// The forward and the backward operation. Their outputs have the ids from 7 on.
fn as_operations(settings: Recurrence, operands: &[TensorData; 7]) -> Case {
    let mut shapes: Vec<_> = operands.iter().map(|data| data.shape().to_vec()).collect();
    let sums = vec![BATCH, shapes[0][1], settings.cell.saved_sums() * WIDTH];
    shapes.extend([shapes[5].clone(), shapes[6].clone(), shapes[5].clone(), sums]);
    shapes.extend_from_within(..5);
    let tensors = |places: &[usize], status| {
        let tensor = |&place: &usize| TensorIr {
            id: TensorId::new(place as u64),
            shape: shapes[place].clone().into(),
            status,
            dtype: DType::F32,
        };
        places.iter().map(tensor).collect()
    };
    let operation = |is_gradient, inputs: &[usize], outputs: &[usize]| {
        OperationIr::Custom(CustomOpIr {
            id: Recurrence { is_gradient, ..settings }.name(),
            inputs: tensors(inputs, TensorStatus::ReadOnly),
            outputs: tensors(outputs, TensorStatus::NotInit),
            scalars: Vec::new(),
        })
    };
    Case {
        operations: vec![
            operation(false, &[0, 1, 2, 3, 4], &[7, 8, 9, 10]),
            operation(true, &[1, 3, 4, 7, 9, 10, 5, 6], &[11, 12, 13, 14, 15]),
        ],
        inputs: (0..).map(TensorId::new).zip(operands.clone()).collect(),
    }
}

/// A short loop of each kind.
pub fn examples() -> Vec<Case> {
    let example = |(cell, gates)| {
        let settings =
            Recurrence { cell, is_reversed: false, dtype: DType::F16, is_gradient: false };
        as_operations(settings, &operands(gates, 2))
    };
    CELLS.map(example).into()
}

fn the_loop_and_its_gradient_match_the_formulas() -> Result<()> {
    let forms = [
        (4, false, DType::F32, 1e-5),
        (4, true, DType::F32, 1e-5),
        (1, true, DType::F32, 1e-5),
        (4, true, DType::F16, 4.0 / 2048.0),
        (4, false, DType::BF16, 4.0 / 256.0),
    ];
    let mut cases = Vec::new();
    for (cell, gates) in CELLS {
        for (length, is_reversed, dtype, limit) in forms {
            let settings = Recurrence { cell, is_reversed, dtype, is_gradient: false };
            let operands = operands(gates, length);
            let compiled = Compiled::new(as_operations(settings, &operands), Options::default())?;
            cases.push((settings, limit, by_the_formulas(settings, &operands), compiled));
        }
    }
    let kernels = HostKernels::of(cases.iter().map(|case| &case.3.plan))?;
    for (settings, limit, expected, compiled) in cases {
        let values = compiled.emulate(&kernels)?;
        let found = [7, 8, 11, 12, 13, 14, 15].map(|id| numbers(&values[&TensorId::new(id)]));
        let errors = errors(&found, &expected);
        assert!(errors.iter().all(|&error| error <= limit), "{settings:?}: {errors:?}");
    }
    Ok(())
}

const INPUTS: usize = 6;
const LENGTH: usize = 7;

fn sequences(device: &Device) -> Tensor<3> {
    Seed(1).rng().normal_tensor([BATCH, LENGTH, INPUTS], device)
}

/// It depends on each value in its own way.
fn score<const D: usize>(x: Tensor<D>) -> Tensor<1> {
    (Seed(2).rng().normal_tensor(x.dims(), &x.device()) * x).sum().tanh() + 2.0
}

fn drop_in_layers_match_the_stock_layers_on_the_cpu() -> Result<()> {
    let [device, cpu] = [gpu::open(0)?.autodiff(), Device::flex().autodiff()];
    without_tf32();
    cpu.seed(0);
    // Each layer runs twice, and the second run starts from the first one's last state.
    macro_rules! check {
        ($config:expr, |$layer:ident, $x:ident| $loss:expr) => {{
            let stock = $config.init(&cpu);
            Weights::of(&stock);
            let expected = gradients(&stock, PrecisionMode::F32, &cpu, |$layer| {
                let $x = sequences(&cpu);
                $loss
            })?;
            for (mode, limit) in [(PrecisionMode::F32, 1e-4), (PrecisionMode::F16Mixed, 0.02)] {
                let found = gradients(&Tuned::from(stock.clone()), mode, &device, |$layer| {
                    let $x = sequences(&device);
                    $loss
                })?;
                let errors = errors(&found, &expected);
                let name = stringify!($config);
                assert!(errors.iter().all(|&error| error <= limit), "{name}, {mode}: {errors:?}");
            }
        }};
    }
    let lstm = || LstmConfig::new(INPUTS, WIDTH, true);
    for config in [
        lstm(),
        lstm().with_reverse(true).with_batch_first(false),
        LstmConfig::new(INPUTS, WIDTH, false),
        lstm().with_input_forget(true),
    ] {
        check!(config, |layer, x| {
            let (first, state) = layer.forward(x.clone(), None);
            let (second, LstmState { cell, hidden }) = layer.forward(x, Some(state));
            score((first + second) * 0.1) + score(cell * hidden)
        });
    }
    check!(BiLstmConfig::new(INPUTS, WIDTH, true), |layer, x| {
        let (_, state) = layer.forward(x.clone(), None);
        score(layer.forward(x, Some(state)).0 * 0.1)
    });
    for reset_after in [true, false] {
        check!(GruConfig::new(INPUTS, WIDTH, true).with_reset_after(reset_after), |layer, x| {
            let state = layer.forward(x.clone(), None).narrow(1, 2, 1).squeeze_dim(1);
            score(layer.forward(x, Some(state)) * 0.1)
        });
    }
    check!(BiGruConfig::new(INPUTS, WIDTH, true).with_batch_first(false), |layer, x| {
        let (_, state) = layer.forward(x.clone(), None);
        let (output, state) = layer.forward(x, Some(state));
        score(output * 0.1) + score(state * 0.1)
    });
    let rnn = || RnnConfig::new(INPUTS, WIDTH, true);
    for config in [rnn().with_reverse(true), rnn().with_hidden_activation(ActivationConfig::Relu)] {
        check!(config, |layer, x| {
            let (_, state) = layer.forward(x.clone(), None);
            let (output, RnnState { hidden }) = layer.forward(x, Some(state));
            score(output * 0.02) + score(hidden * 0.02)
        });
    }
    let report = compile::report(&device);
    assert!(report.breaks.is_empty() && report.fallbacks.is_empty(), "{report}");
    Ok(())
}

fn the_backward_pass_may_come_after_the_compiled_step() -> Result<()> {
    type Lstm = nilas_precision::nn::Lstm;
    let device = gpu::open(0)?.autodiff();
    without_tf32();
    let layer: Lstm = LstmConfig::new(INPUTS, WIDTH, true).init(&device).into();
    let weights = Weights::of(&layer).trainable();
    let forward = |layer: &Lstm, x: Tensor<3>| layer.forward(x, None).0;
    let loss = || forward(&layer, sequences(&device)).square().sum();
    let read = |mut gradients| -> Result<Vec<Vec<f64>>> {
        let mut own =
            |weight: &AnyTensor| weight.take_gradient(&mut gradients).expect("it is used");
        weights.iter().map(|(_, weight)| Ok(numbers(&own(weight).into_data()?))).collect()
    };
    let step_by_step = read(loss().backward())?;
    let afterwards = read(compile::step(&device, loss)?.backward())?;
    let recomputed = read(compile::step(&device, || -> Result<_> {
        Ok(recompute(&layer, sequences(&device), forward)?.square().sum().backward())
    })??)?;
    for found in [afterwards, recomputed] {
        let errors = errors(&found, &step_by_step);
        assert!(errors.iter().all(|&error| error <= 2e-3), "{errors:?}");
    }
    Ok(())
}
