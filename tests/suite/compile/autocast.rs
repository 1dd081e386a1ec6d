//! What the autocast pass rounds, and what it leaves in `f32`.

use std::collections::HashSet;

use burn::tensor::DType::{self, BF16, F16, F32};
use burn_ir::BaseOperationIr::Ones;
use burn_ir::FloatOperationIr::{Exp, Sqrt, Tanh};
use burn_ir::NumericOperationIr::{MaxDim, MeanDim, SumDim};
use burn_ir::{OperationIr, TensorIr, TensorStatus};
use nilas_compile::plan::{Plan, Step};
use nilas_compile::{AutocastState, Ending, Trace};
use nilas_tests::{Place, Result, Suite};

use super::case::{Case, Values, numbers};
use super::emulator::Compiled;
use super::host_kernels::HostKernels;
use super::layers::errors;
use super::properties::run_compiled;
use super::script::{Script, Value};
use super::traces::OPTIONS;

pub fn register(suite: &mut Suite) {
    suite.on_each_device(a_batch_keeps_its_digits_beside_a_product);
    suite.on_each_device(the_mean_of_the_targets_is_added_to_a_prediction_in_f32);
    suite.on_each_device(a_concatenation_of_many_parts_keeps_their_order_and_digits);
    suite.on_each_device(a_fully_masked_row_stays_finite_in_f16);
    suite.on_each_device(a_cast_to_half_and_back_rounds_once);
    suite.on_each_device(an_overflow_in_f16_reaches_the_weights_gradient);
    suite.on_each_device(ones_in_full_precision_start_no_backward_pass);
    suite.test(a_frozen_half_weight_is_never_widened);
    suite.test(each_gradient_has_the_type_of_its_forward_product);
    suite.test(saved_activations_cross_a_graph_break_in_half_precision);
}

const SQUARE: [usize; 2] = [16, 16];

/// Writes a trace under autocast, and gives the values of the tensors that `write` returns.
fn run<const N: usize>(
    place: Place,
    dtype: DType,
    write: impl FnOnce(&Script) -> [Value; N],
) -> Result<[Vec<f64>; N]> {
    let script = Script::new(F32, 1.0, None);
    let ids = script.autocast(dtype, || write(&script)).map(|value| value.keep().ir().id);
    let values = run_compiled(place, &[script.finish()], OPTIONS)?.remove(0);
    Ok(ids.map(|id| numbers(&values[&id])))
}

fn filled(script: &Script, value: f64) -> Value<'_> {
    script.data(&SQUARE, F32, |_| value)
}

/// The last layer has no bias, so the mean is where one would be.
fn the_mean_of_the_targets_is_added_to_a_prediction_in_f32(place: Place) -> Result<()> {
    let [error, prediction] = run(place, BF16, |script| {
        let mean = script.data(&[1, 16], F32, |_| 1013.25);
        let predict = |x| filled(script, x).matmul(filled(script, 1.0 / 16.0)) + mean;
        let error = predict(1.0) - filled(script, 1014.0);
        // A weight's gradient reads the error in the same way.
        error.matmul(error).keep();
        [error, Value::cat(&[predict(2.0), predict(3.0)], 0).clamp(2000.0)]
    })?;
    assert_eq!([error[0], prediction[0]], [0.25, 1015.25]);
    Ok(())
}

/// The parts are joined in groups of eight, and those in groups again.
fn a_concatenation_of_many_parts_keeps_their_order_and_digits(place: Place) -> Result<()> {
    let value = |part: usize| 1000.25 + part as f64;
    let [nine, seventy] = run(place, BF16, |script| {
        let part = |part| script.data(&[2, 1 + part % 3], F32, |_| value(part)) * 2.0;
        [9, 70].map(|count| Value::cat(&Vec::from_iter((0..count).map(part)), 1))
    })?;
    for (found, count) in [(nine, 9), (seventy, 70)] {
        let row = (0..count).flat_map(|part| vec![2.0 * value(part); 1 + part % 3]);
        assert_eq!(found, Vec::from_iter(row).repeat(2));
    }
    Ok(())
}

/// A forecast of air pressure adds a small change to its input. In `bf16`, 1013.25 would be 1012.
fn a_batch_keeps_its_digits_beside_a_product(place: Place) -> Result<()> {
    for dtype in [F16, BF16] {
        let [error, scaled] = run(place, dtype, |script| {
            let [batch, target] = [1013.25, 1013.5].map(|value| filled(script, value));
            let change = || filled(script, 1.0).matmul(filled(script, 1.0 / 256.0));
            let forecast = batch + change() + change();
            let scaled = batch * 0.5 + target * 0.5;
            // Products read both, so both are stored.
            (forecast.matmul(batch) + scaled.matmul(batch)).keep();
            [forecast - target, scaled - target]
        })?;
        assert!(error.iter().chain(&scaled).all(|&value| value == -0.125), "{error:?} {scaled:?}");
    }
    Ok(())
}

fn a_fully_masked_row_stays_finite_in_f16(place: Place) -> Result<()> {
    let [filled, added] = run(place, F16, |script| {
        let scores = || {
            let product = || script.input(&SQUARE).matmul(script.small_input(&SQUARE));
            product() + product()
        };
        let mask = script.mask(&SQUARE, 16);
        let bias = script.input(&[1]).full(&SQUARE, 0.0).mask_fill(mask, -1e9);
        [scores().mask_fill(mask, -1e9), scores() + bias].map(|scores| {
            let powers = (scores - scores.reduce(MaxDim, 1)).apply(Exp);
            (powers / powers.reduce(SumDim, 1)).matmul(script.data(&SQUARE, F32, |_| 1.0))
        })
    })?;
    assert!(
        filled.iter().chain(&added).all(|sum| (sum - 1.0).abs() < 0.01),
        "{filled:?} {added:?}"
    );
    Ok(())
}

fn a_cast_to_half_and_back_rounds_once(place: Place) -> Result<()> {
    let [found] = run(place, F16, |script| {
        let [a, b] = [1013.25, 1.001].map(|value| filled(script, value).cast(BF16).cast(F32));
        let sum = a + b + 0.125;
        sum.matmul(filled(script, 0.0)).keep();
        [sum * 2.0]
    })?;
    assert!(found.iter().all(|&value| value == 2.0 * (1012.0 + 1.0 + 0.125)), "{found:?}");
    Ok(())
}

fn an_overflow_in_f16_reaches_the_weights_gradient(place: Place) -> Result<()> {
    for (dtype, is_finite) in [(F16, false), (BF16, true)] {
        let [gradient] = run(place, dtype, |script| {
            let [x, first, second] = [1.0; 3].map(|value| filled(script, value));
            let output = x.matmul(first).matmul(second);
            let gradient = (output.like(Ones) * 8192.0).matmul(second.swap(0, 1));
            [x.swap(0, 1).matmul(gradient)]
        })?;
        assert!(gradient.iter().all(|value| value.is_finite() == is_finite), "{gradient:?}");
    }
    Ok(())
}

/// `W · Wᵀ` looks like the gradient of `x · W`, as an orthogonality penalty has it.
fn ones_in_full_precision_start_no_backward_pass(place: Place) -> Result<()> {
    let [penalty] = run(place, BF16, |script| {
        let weight = filled(script, 1.0 + 1.0 / 1024.0);
        filled(script, 1.0).matmul(weight).keep();
        script.autocast(F32, || [weight.like(Ones) * -16.0 + weight.matmul(weight.swap(0, 1))])
    })?;
    assert!(penalty.iter().all(|value| (value - 0.031265).abs() < 1e-5), "{penalty:?}");
    Ok(())
}

fn product_types(plan: &Plan) -> Vec<DType> {
    let dtype = |step: &Step| match step {
        Step::Matmul(step) => Some(step.product.dtype),
        _ => None,
    };
    plan.steps.iter().filter_map(dtype).collect()
}

fn a_frozen_half_weight_is_never_widened() -> Result<()> {
    let script = Script::new(F32, 1.0, None);
    let weight = script.data(&[16, 1024], BF16, |_| 1.0).cast(F32);
    let output = script.autocast(BF16, || script.input(&SQUARE).matmul(weight));
    (output.like(Ones) * output).matmul(weight.swap(0, 1)).keep();
    let plan = Compiled::new(script.finish(), OPTIONS)?.plan;
    assert_eq!(product_types(&plan), [BF16; 2]);
    assert!(plan.buffers.iter().all(|buffer| buffer.len < 16 * 1024 || buffer.dtype == BF16));
    Ok(())
}

/// The plans and the results of a trace that has a graph break before its backward pass.
fn run_with_a_break(case: &Case) -> Result<([Plan; 2], Values)> {
    let is_seed = |operation: &OperationIr| matches!(operation, OperationIr::BaseFloat(Ones(_)));
    let place = case.operations.iter().position(is_seed).expect("it has a backward pass");
    let (forward, backward) = case.operations.split_at(place);
    let later = backward.iter().filter(|operation| !matches!(operation, OperationIr::Drop(_)));
    let mut alive: HashSet<_> = later.flat_map(OperationIr::inputs).map(|x| x.id).collect();
    alive.extend(case.outputs().iter().map(|tensor| tensor.id));
    let dead = forward.iter().flat_map(OperationIr::outputs).filter(|x| !alive.contains(&x.id));
    let drop_of = |tensor: &TensorIr| {
        OperationIr::Drop(TensorIr { status: TensorStatus::ReadWrite, ..tensor.clone() })
    };
    let forward = forward.iter().cloned().chain(dead.map(drop_of)).collect();

    let mut values = case.inputs.clone();
    let mut state = AutocastState::default();
    let mut run = |operations: Vec<OperationIr>, ending| -> Result<Plan> {
        let trace = Trace::of_part(&operations, &[], state.clone(), ending);
        let plan = nilas_compile::compile(&trace.graph, OPTIONS)?;
        state = trace.autocast.clone();
        for (&id, &buffer) in trace.outputs.iter().zip(&plan.outputs) {
            let dtype = plan.buffers[buffer].dtype;
            if [F16, BF16].contains(&dtype) {
                state.narrowed.insert(id, dtype);
            }
        }
        let case = Case { operations, inputs: values.clone() };
        let compiled = Compiled { case, trace, plan, scalars: Vec::new() };
        values.extend(compiled.emulate(&HostKernels::of([&compiled.plan])?)?);
        Ok(compiled.plan)
    };
    let plans = [run(forward, Ending::Read)?, run(backward.to_vec(), Ending::Step)?];
    Ok((plans, values))
}

/// One weight is used in three scopes, and a product without weights in each. `bf16` rounds their
/// values to 1 and `f16` to 1 + 2⁻¹⁰, so each gradient shows the type of its product.
fn each_gradient_has_the_type_of_its_forward_product() -> Result<()> {
    const VALUE: f64 = 1.0 + 1.0 / 1024.0 + 1.0 / 8192.0;
    let expected = [(BF16, 1.0), (F32, VALUE), (F16, 1.0 + 1.0 / 1024.0)];
    for backward_scope in [None, Some(BF16), Some(F32)] {
        let script = Script::new(F32, 1.0, None);
        let weight = filled(&script, VALUE);
        let operands = expected.map(|_| [(); 3].map(|()| filled(&script, VALUE / 2.0) * 2.0));
        script.autocast(BF16, || {
            for ((dtype, _), [x, a, b]) in expected.into_iter().zip(operands) {
                script.autocast(dtype, || [x.matmul(weight).keep(), a.matmul(b).keep()]);
            }
        });
        let backward = || {
            let seed = script.input(&[1, 1]).like(Ones);
            operands.map(|[x, a, b]| {
                let gradients = [(x, weight), (a, b)].map(|(left, right)| {
                    let gradient = seed * filled(&script, 1.0);
                    [gradient.matmul(right.swap(0, 1)), left.swap(0, 1).matmul(gradient)]
                });
                gradients.concat().iter().map(|value| value.keep().ir().id).collect::<Vec<_>>()
            })
        };
        let ids = match backward_scope {
            Some(dtype) => script.autocast(dtype, backward),
            None => backward(),
        };
        let case = script.finish();
        let whole = run_compiled(Place::Cpu, std::slice::from_ref(&case), OPTIONS)?.remove(0);
        for values in [whole, run_with_a_break(&case)?.1] {
            for ((dtype, factor), ids) in expected.iter().zip(&ids) {
                let found: Vec<_> = ids.iter().map(|id| numbers(&values[id])[0] / 16.0).collect();
                assert_eq!(found, [*factor; 4], "{dtype:?}, with backward in {backward_scope:?}");
            }
        }
    }
    Ok(())
}

fn saved_activations_cross_a_graph_break_in_half_precision() -> Result<()> {
    const SHAPE: [usize; 2] = [16384, 16];
    let script = Script::new(F32, 1.0, None);
    let mut saved = Vec::new();
    let output = script.autocast(BF16, || {
        let mut x = script.input(&SHAPE);
        for _ in 0..4 {
            let weight = script.data(&SQUARE, F32, |_| script.draw() / 4.0);
            let scale = ((x * x).reduce(MeanDim, 1) + 1e-6).apply(Sqrt);
            let normalized = x / scale;
            x = normalized.matmul(weight).apply(Tanh);
            saved.push([scale, normalized, weight, x]);
        }
        x.keep()
    });
    // This treats each norm's scale as a constant.
    let mut gradient = output.like(Ones) * output;
    for [scale, normalized, weight, activated] in saved.into_iter().rev() {
        gradient = gradient * (-(activated * activated) + 1.0);
        normalized.swap(0, 1).matmul(gradient).keep();
        gradient = gradient.matmul(weight.swap(0, 1)) / scale;
    }
    let output = output.ir().id;
    let case = script.finish();

    let ([forward, backward], found) = run_with_a_break(&case)?;
    let large = forward.outputs.iter().map(|&id| &forward.buffers[id]);
    let types: Vec<_> = large.filter(|own| own.len == 1 << 18).map(|own| own.dtype).collect();
    // The normalized batch went through no product, and the user may read the model's output.
    assert_eq!(types, [F32, BF16, BF16, BF16, BF16, BF16, BF16, F32]);
    assert_eq!(found[&output].dtype(), F32);
    assert_eq!(product_types(&backward), [BF16; 7]);

    let [found, expected] = [found, case.on_flex()?].map(|values| {
        case.outputs().iter().map(|tensor| numbers(&values[&tensor.id])).collect::<Vec<_>>()
    });
    let errors = errors(&found, &expected);
    assert!(errors.iter().all(|&error| error < 8.0 / 256.0), "{errors:?}");
    Ok(())
}
