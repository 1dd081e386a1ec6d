//! Fused attention with a learned bias, with wide heads, and in `f32`.

use burn::tensor::DType::{self, BF16, F32};
use burn_ir::NumericOperationIr::SumDim;
use nilas_compile::Options;
use nilas_compile::graph::Builder;
use nilas_tests::{Place, Result, Suite};

use super::case::{Case, numbers};
use super::emulator::Compiled;
use super::host_kernels::HostKernels;
use super::layers::errors;
use super::patterns::{attention_that_keeps, differentiate_products, mix, softmax};
use super::properties::run_compiled;
use super::script::{Script, Value};
use super::traces::{OPTIONS, with_floats};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(a_learned_bias_gets_its_gradient_from_the_fused_kernel);
    suite.on_each_device(heads_of_up_to_256_channels_are_fused);
    suite.on_each_device(attention_in_f32_is_fused_with_the_precision_of_tf32);
    suite.on_each_device(repeated_keys_and_values_are_read_where_they_are);
    suite.test(attention_stays_fused_while_its_dropout_rate_changes);
    suite.test(attention_is_not_fused_without_tf32_or_enough_shared_memory);
}

/// An H100 has this much shared memory.
const ROOMY: Options = Options { attention_shared_bytes: Some(227 << 10), tf32: true, ..OPTIONS };

/// Both lengths are odd, and each takes two tiles.
const QUERIES: usize = 67;
const KEYS: usize = 71;

/// Writes attention and its gradients. `alter` turns the products into scores, and `back` turns the
/// scores' gradient into theirs.
fn attention<'a>(
    script: &'a Script,
    width: usize,
    alter: impl Fn(Value<'a>) -> Value<'a>,
    back: impl Fn(Value<'a>) -> Value<'a>,
) {
    let [q, k, v] = [QUERIES, KEYS, KEYS].map(|len| script.input(&[2, 1, len, width]));
    let scale = 1.0 / width as f64;
    let (weights, backward) = softmax(alter(q.matmul(k.swap(2, 3)) * scale));
    differentiate_products(back(backward(mix(script, weights, v))) * scale, q, k);
}

fn plain(dtype: DType, width: usize) -> Case {
    let script = Script::new(dtype, 1.0, None);
    attention(&script, width, |products| products, |gradient| gradient);
    script.finish()
}

/// The mask hides the second tile of keys from the first tile of queries. With a finite `fill` it also
/// hides all keys from the first query, whose bias then still has a gradient.
pub fn with_learned_bias(dtype: DType, width: usize, fill: Option<f64>) -> Case {
    let script = Script::new(dtype, 1.0, None);
    let is_hidden = |at: usize| at % KEYS > at / KEYS || (at == 0 && fill > Some(f64::MIN));
    let shape = [1, 1, QUERIES, KEYS];
    let mask = script.data(&shape, Builder::BOOL, |at| is_hidden(at).into());
    attention(
        &script,
        width,
        |x| fill.map_or(x, |fill| x.mask_fill(mask, fill)) + script.input(&shape),
        |gradient| {
            gradient.reduce(SumDim, 0).keep();
            fill.map_or(gradient, |_| gradient.mask_fill(mask, 0.0))
        },
    );
    script.finish()
}

fn products(case: &Case, options: Options) -> Result<usize> {
    let plan = Compiled::new(case.clone(), options)?.plan;
    Ok(plan.steps.iter().filter(|step| step.label().starts_with("matmul")).count())
}

/// Each case must need no product outside the kernels, and give the results of Burn's CPU in `f32`.
fn check(place: Place, cases: &[Case], limit: f64) -> Result<()> {
    for (case, found) in cases.iter().zip(run_compiled(place, cases, ROOMY)?) {
        assert_eq!(products(case, ROOMY)?, 0);
        let mut exact = with_floats(case.clone(), BF16, F32);
        for data in exact.inputs.values_mut().filter(|data| data.dtype().is_float()) {
            *data = data.clone().convert_dtype(F32);
        }
        let [found, exact] = [found, exact.on_flex()?]
            .map(|all| Vec::from_iter(case.outputs().iter().map(|own| numbers(&all[&own.id]))));
        let errors = errors(&found, &exact);
        assert!(errors.iter().all(|&error| error < limit), "{errors:?}");
    }
    Ok(())
}

fn a_learned_bias_gets_its_gradient_from_the_fused_kernel(place: Place) -> Result<()> {
    let fills = [None, Some(f64::NEG_INFINITY), Some(-4.0)];
    check(place, &fills.map(|fill| with_learned_bias(BF16, 16, fill)), 2.0 / 256.0)
}

fn heads_of_up_to_256_channels_are_fused(place: Place) -> Result<()> {
    let cases = [plain(BF16, 136), with_learned_bias(BF16, 256, Some(f64::NEG_INFINITY))];
    check(place, &cases, 2.0 / 256.0)
}

fn attention_in_f32_is_fused_with_the_precision_of_tf32(place: Place) -> Result<()> {
    let cases = [plain(F32, 8), plain(F32, 104), with_learned_bias(F32, 64, Some(-4.0))];
    check(place, &cases, 2.0 / 2048.0)
}

/// Six heads of queries share two of keys and two of values. Each of those is repeated along its
/// own axis: 2 puts the copies side by side, as grouped-query attention does, and 1 alternates them.
fn with_shared_heads(axes: [usize; 2]) -> Case {
    const WIDTH: usize = 16;
    let script = Script::new(BF16, 1.0, None);
    let q = script.input(&[2, 6, QUERIES, WIDTH]);
    let [k, v] = axes.map(|axis| {
        let mut shape = vec![2, 2, KEYS, WIDTH];
        shape.insert(axis, 1);
        let distinct = script.input(&shape);
        shape[axis] = 3;
        distinct.expand(&shape).reshape(&[2, 6, KEYS, WIDTH])
    });
    let (weights, backward) = softmax(q.matmul(k.swap(2, 3)) * 0.25);
    differentiate_products(backward(mix(&script, weights, v)) * 0.25, q, k);
    drop(backward);
    script.finish()
}

fn repeated_keys_and_values_are_read_where_they_are(place: Place) -> Result<()> {
    let cases = [[2, 2], [2, 1], [1, 1]].map(with_shared_heads);
    let plan = Compiled::new(cases[0].clone(), ROOMY)?.plan;
    assert!(plan.steps[0].label().starts_with("attention"), "{plan}");
    check(place, &cases, 2.0 / 256.0)
}

fn attention_stays_fused_while_its_dropout_rate_changes() -> Result<()> {
    let [earlier, case] = [0.5, 0.8].map(|chance| {
        let script = Script::new(BF16, 1.0, None);
        attention_that_keeps(&script, chance);
        script.finish()
    });
    let both =
        [Compiled::after(&earlier, case.clone(), ROOMY)?, Compiled::new(case.clone(), ROOMY)?];
    assert!(both[0].trace.graph.to_string().contains("Scalar("));
    assert!(!both[0].plan.steps.iter().any(|step| step.label().starts_with("matmul")));

    let kernels = HostKernels::of(both.iter().map(|compiled| &compiled.plan))?;
    let [found, expected] = [both[0].emulate(&kernels)?, both[1].emulate(&kernels)?]
        .map(|all| Vec::from_iter(case.outputs().iter().map(|own| numbers(&all[&own.id]))));
    let errors = errors(&found, &expected);
    assert!(errors.iter().all(|&error| error < 1.0 / 256.0), "{errors:?}");
    Ok(())
}

fn attention_is_not_fused_without_tf32_or_enough_shared_memory() -> Result<()> {
    let small = Options { tf32: true, ..OPTIONS };
    for (dtype, width, options, expected) in [
        (BF16, 128, small, 0),
        (BF16, 136, small, 6),
        (F32, 64, small, 0),
        (F32, 72, small, 6),
        (F32, 64, OPTIONS, 6),
    ] {
        assert_eq!(products(&plain(dtype, width), options)?, expected, "{width} of {dtype:?}");
    }
    Ok(())
}
