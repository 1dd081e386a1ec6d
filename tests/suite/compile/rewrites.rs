//! Rewritten graphs give the user's function, however near it is to a pattern and whatever its values.

use burn::tensor::DType::{self, BF16, F16, F32, I32};
use burn::tensor::{Int, Tensor};
use burn_ir::FloatOperationIr::{Exp, Log, Sqrt};
use burn_ir::NumericOperationIr::{MaxDim, MeanDim, SumDim};
use burn_ir::{AvgPool2dOpIr, ModuleOperationIr};
use burn_ir::{BaseOperationIr, OperationIr, SelectOpIr, TensorId, TensorIr};
use nilas_compile::graph::{Builder, Op, Stride};
use nilas_compile::plan::Step;
use nilas_compile::{Options, Trace};
use nilas_core::{compile, gpu};
use nilas_tests::{Need, Place, Result, Suite, assert_fails};

use super::case::{Case, numbers, readable};
use super::emulator::Compiled;
use super::near_misses::{Trial, has_marker};
use super::patterns::{self, ATTENTION, ONE_PASS_VARIANCE, heads, mix, scores_mask, softmax};
use super::properties::run_compiled;
use super::script::{Script, Value};
use super::traces::OPTIONS;
use crate::support::values;

pub fn register(suite: &mut Suite) {
    suite.on_each_device(attention_keeps_a_second_mask_and_a_wide_clamp);
    suite.on_each_device(fused_attention_takes_extreme_biases_and_fills);
    suite.on_each_device(a_sum_of_scaled_squares_neither_overflows_nor_underflows);
    suite.on_each_device(a_one_pass_variance_is_exact_wherever_its_outlier_is);
    suite.on_each_device(simplified_arithmetic_stays_finite);
    suite.on_each_device(argmax_finds_the_maximum_of_a_rewritten_product);
    suite.test(lora_forms_only_the_large_matrices_that_are_needed_or_cheap);
    suite.test(a_wide_pool_of_a_large_tensor_is_compiled);
    suite.test(only_burn_reads_a_table_of_over_2_31_elements);
    suite.test_with(&[Need::Gpu], rows_are_selected_from_a_table_of_over_2_31_elements);
}

fn written(dtype: DType, magnitude: f64, write: impl FnOnce(&Script)) -> Case {
    let script = Script::new(dtype, magnitude, None);
    write(&script);
    script.finish()
}

/// The values of each case's only output.
fn results(place: Place, cases: &[Case], options: Options) -> Result<Vec<Vec<f64>>> {
    let found = run_compiled(place, cases, options)?;
    Ok(cases
        .iter()
        .zip(found)
        .map(|(case, found)| numbers(&found[&case.outputs()[0].id]))
        .collect())
}

fn attention_keeps_a_second_mask_and_a_wide_clamp(place: Place) -> Result<()> {
    // As speech toolkits write it. The first row is wholly masked, so its output is 0.
    let masked_twice = written(BF16, 1.0, |script| {
        let [q, k, v] = heads(script);
        let mask = scores_mask(script);
        let (weights, backward) = softmax(q.matmul(k.swap(2, 3)).mask_fill(mask, -1e9));
        let gradient = mix(script, weights.mask_fill(mask, 0.0), v).mask_fill(mask, 0.0);
        patterns::differentiate_products(backward(gradient).mask_fill(mask, 0.0), q, k);
    });
    // Most scores are beyond the clamp, which comes before the softmax or within it.
    let clamped = [false, true].map(|is_inside| {
        written(BF16, 64.0, |script| {
            let [q, k, v] = heads(script);
            let scores = q.matmul(k.swap(2, 3));
            let weights = if is_inside {
                let clamped = scores.clamp(70.0);
                let powers = (clamped - scores.reduce(MaxDim, 3).clamp(70.0)).apply(Exp);
                powers / powers.reduce(SumDim, 3)
            } else {
                softmax(scores.clamp(70.0)).0
            };
            weights.matmul(v).keep();
        })
    });
    let first_output = masked_twice.outputs()[0].id;
    let found = run_compiled(place, std::slice::from_ref(&masked_twice), OPTIONS)?;
    assert_eq!(numbers(&found[0][&first_output])[..8], [0.0; 8]);

    let [before, inside] = clamped;
    let cases =
        [("two masks", masked_twice), ("a clamp before", before), ("a clamp inside", inside)];
    Trial::check_all(place, cases.map(|(name, case)| Trial::new(name, case)).into())
}

fn fused_attention_takes_extreme_biases_and_fills(place: Place) -> Result<()> {
    let attention = |name, scores: for<'a> fn(&'a Script, Value<'a>) -> Value<'a>| {
        let case = written(BF16, 1.0, |script| {
            let [q, k, v] = heads(script);
            softmax(scores(script, q.matmul(k.swap(2, 3)) * 0.125)).0.matmul(v).keep();
        });
        assert!(has_marker(&case, ATTENTION), "{name} isn't fused");
        Trial::new(name, case)
    };
    let trials = vec![
        attention("a bias that is NaN where it is masked", |script, scores| {
            let is_masked = |place: usize| place % 3 == 1;
            let bias =
                script.data(&[1, 1, 1, 10], BF16, |at| if is_masked(at) { f64::NAN } else { 1.0 });
            let mask = script.data(&[1, 1, 1, 10], Builder::BOOL, |at| is_masked(at).into());
            (scores + bias).mask_fill(mask, f64::NEG_INFINITY)
        }),
        attention("biases that are all huge", |script, scores| {
            scores + script.data(&[1, 1, 1, 10], BF16, |at| -1e33 * (10 - at) as f64)
        }),
        attention("the lowest fill", |script, scores| {
            scores.mask_fill(scores_mask(script), -3.38e38)
        }),
    ];
    Trial::check_all(place, trials)
}

fn a_sum_of_scaled_squares_neither_overflows_nor_underflows(place: Place) -> Result<()> {
    let case = |magnitude: f64| {
        written(F32, 1.0, |script| {
            let x = script.data(&[2, 64], F32, |at| magnitude * [1.0, -0.5][at % 2]);
            patterns::sum_of_scaled_squares(x).keep();
        })
    };
    for sums in results(place, &[1e-24, 1e20, 1e-40, 3e38].map(case), OPTIONS)? {
        assert!(sums.iter().all(|sum| (sum - 40.0).abs() < 1e-3), "{sums:?}");
    }
    Ok(())
}

fn a_one_pass_variance_is_exact_wherever_its_outlier_is(place: Place) -> Result<()> {
    /// The variance of each of `lines` lines of `len` values, which `at(line, place)` gives.
    type Layout = for<'a> fn(&'a Script, &dyn Fn(usize, usize) -> f64) -> Value<'a>;
    let layouts: [(usize, usize, Layout); 5] = [
        (2, 40_960, |script, at| {
            let x = script.data(&[2, 40_960], BF16, |i| at(i / 40_960, i % 40_960));
            patterns::variance(x.cast(F32), 1)
        }),
        (3, 4100, |script, at| {
            let x = script.data(&[3, 4100], BF16, |i| at(i / 4100, i % 4100));
            patterns::variance(x.cast(F32), 1)
        }),
        (16, 4200, |script, at| {
            let x = script.data(&[4200, 16], BF16, |i| at(i % 16, i / 16));
            patterns::variance(x.cast(F32), 0)
        }),
        // BatchNorm computes the variance in this way.
        (3, 7 * 600, |script, at| {
            let x = script.data(&[7, 3, 600], BF16, |i| at(i / 600 % 3, i / 1800 * 600 + i % 600));
            let x = x.cast(F32);
            let mean = x.swap(0, 1).reshape(&[3, 4200]).reduce(MeanDim, 1);
            let centered = x - mean.reshape(&[1, 3, 1]);
            (centered * centered).swap(0, 1).reshape(&[3, 4200]).reduce(MeanDim, 1)
        }),
        // A prime length has no equal chunks, and takes two passes.
        (16, 4099, |script, at| {
            let x = script.data(&[4099, 16], BF16, |i| at(i % 16, i / 16));
            patterns::variance(x.cast(F32), 0)
        }),
    ];
    let (mut cases, mut expected) = (Vec::new(), Vec::new());
    for (lines, len, layout) in layouts {
        // The last has no outlier, but a mean far above its deviation.
        for (offset, outlier) in [(0.0, 4096.0), (0.0, 2f64.powi(60)), (128.0, 128.0)] {
            let at = |line: usize, place: usize| {
                let is_outlier = place == [0, len / 2 + len / 7, len - 1][line % 3];
                if is_outlier { outlier } else { offset + (place * 7 % 5) as f64 }
            };
            let case = written(BF16, 1.0, |script| _ = layout(script, &at).keep());
            assert_eq!(has_marker(&case, ONE_PASS_VARIANCE), len != 4099);
            cases.push(case);
            let variance = |line| {
                let mean = (0..len).map(|place| at(line, place)).sum::<f64>() / len as f64;
                (0..len).map(|place| (at(line, place) - mean).powi(2)).sum::<f64>() / len as f64
            };
            expected.push((0..lines).map(variance).collect::<Vec<_>>());
        }
    }
    for dynamic_sizes in [false, true] {
        let found = results(place, &cases, Options { dynamic_sizes, ..OPTIONS })?;
        for (found, expected) in found.iter().zip(&expected) {
            assert_eq!(found.len(), expected.len());
            let is_near = |(found, expected): (&f64, &f64)| (found / expected - 1.0).abs() < 2e-5;
            assert!(found.iter().zip(expected).all(is_near), "{found:?}, not {expected:?}");
        }
    }
    Ok(())
}

fn simplified_arithmetic_stays_finite(place: Place) -> Result<()> {
    let cases = [
        written(F32, 1.0, |script| {
            patterns::sigmoid_of(script.data(&[1], F32, |_| -88.0)).apply(Log).keep();
        }),
        // Adding 0 to -0 gives +0.
        written(F32, 1.0, |script| {
            let zero = script.data(&[1], F32, |_| -0.0) + 0.0;
            (script.data(&[1], F32, |_| -1.0) / zero).apply(Exp).keep();
        }),
        // Each product fits in `f16`, and their sum only in `f32`.
        written(F16, 1.0, |script| {
            let [a, b] = [(); 2].map(|()| script.data(&[6, 8, 8], F16, |_| 64.0));
            (a.matmul(b).cast(F32).reduce(SumDim, 0) / 1024.0).keep();
        }),
        // The inverse of the divisor doesn't fit in `bf16`.
        written(BF16, 1.0, |script| {
            let tiny = 2f64.powi(-130);
            (script.data(&[2, 8], BF16, |_| 3.0 * tiny) / script.data(&[2, 1], BF16, |_| tiny))
                .keep();
        }),
        // A product with the inverse would be just under 1, and the root's argument negative.
        written(F16, 1.0, |script| {
            (script.data(&[2, 8], F16, |_| 41.0) / 41.0 + -1.0).apply(Sqrt).keep();
        }),
        written(F32, 1.0, |script| {
            let length = script.data(&[2, 1], F32, |_| 41.0 * 41.0).apply(Sqrt);
            (script.data(&[2, 8], F32, |_| 41.0) / length + -1.0).apply(Sqrt).keep();
        }),
    ];
    let expected = [-88.0, 0.0, 192.0, 3.0, 0.0, 0.0];
    for (found, expected) in results(place, &cases, OPTIONS)?.iter().zip(expected) {
        assert!(found.iter().all(|x| (x - expected).abs() < 1e-3), "{found:?}, not {expected}");
    }
    Ok(())
}

/// Column 5 wins each row, with a sum that `bf16` has to round.
fn argmax_finds_the_maximum_of_a_rewritten_product(place: Place) -> Result<()> {
    fn one_column<'a>(script: &'a Script, rows: usize, value: f64) -> Value<'a> {
        script.data(&[rows, 96], BF16, |at| if at % 96 == 5 { value } else { 0.0 })
    }
    let lora = written(BF16, 1.0, |script| {
        let update = script.data(&[64, 2], BF16, |_| 1.0).matmul(one_column(script, 2, 1e-3));
        let weight = one_column(script, 64, 1.0) + update * 2.0;
        script.data(&[128, 64], BF16, |_| 1.1).matmul(weight).argmax(1).keep();
    });
    let short = written(BF16, 1.0, |script| {
        let x = script.data(&[128, 3], BF16, |_| 1.1);
        x.matmul(one_column(script, 3, 1.3)).argmax(1).keep();
    });
    assert_eq!(results(place, &[lora, short], OPTIONS)?, [[5.0; 128]; 2]);
    Ok(())
}

fn lora_forms_only_the_large_matrices_that_are_needed_or_cheap() -> Result<()> {
    const WEIGHT: [usize; 2] = [256, 384];
    const TOKENS: usize = 1024;
    // It gives the inner length of each product that is as large as the weight. The update's is its
    // rank of 5, and the gradient's is the number of tokens.
    let large_products = |[dtype, stored]: [DType; 2], tokens, kept: Option<usize>| -> Result<_> {
        let script = Script::new(if dtype == F16 { F16 } else { F32 }, 1.0, None);
        script.autocast(dtype, || {
            let weight = script.data(&WEIGHT, stored, |_| 1.0).cast(script.dtype);
            let matrices = patterns::lora_layer(&script, weight, tokens);
            kept.map(|place| matrices[place].keep());
        });
        let plan = Compiled::new(script.finish(), OPTIONS)?.plan;
        let depth = |step: &Step| match step {
            Step::Matmul(step) if [step.product.rows, step.product.columns] == WEIGHT => {
                Some(step.product.depth)
            }
            _ => None,
        };
        Ok(plan.steps.iter().filter_map(depth).collect::<Vec<_>>())
    };
    assert_eq!(large_products([F32, F32], TOKENS, None)?, [0; 0]);
    assert_eq!(large_products([BF16, BF16], TOKENS, None)?, [0; 0]);
    // The update joins the rounding of an `f32` weight, unless there are few tokens.
    assert_eq!(large_products([BF16, F32], TOKENS, None)?, [5]);
    assert_eq!(large_products([BF16, F32], 32, None)?, [0; 0]);
    // The sum is used elsewhere, or the weight is trained too.
    assert_eq!(large_products([BF16, BF16], TOKENS, Some(0))?, [5]);
    assert_eq!(large_products([BF16, BF16], TOKENS, Some(1))?, [TOKENS]);
    assert_eq!(large_products([F16, F16], TOKENS, None)?, [5, TOKENS]);
    Ok(())
}

const LARGE_TABLE: [usize; 2] = [(1 << 21) + 8, 1024];

/// Its windows have over 2^31 taps in all.
fn a_wide_pool_of_a_large_tensor_is_compiled() -> Result<()> {
    let x = readable(&TensorIr::uninit(TensorId::new(0), [16, 64, 256, 256].into(), F32));
    let id = || TensorId::new(1);
    let pool = AvgPool2dOpIr::create(x, [33; 2], [1; 2], [16; 2], true, false, id);
    let operations = vec![OperationIr::Module(ModuleOperationIr::AvgPool2d(pool))];
    let plan = Compiled::new(Case { operations, ..Case::default() }, OPTIONS)?.plan;
    assert!(plan.steps.iter().all(|step| matches!(step, Step::Launch(_))), "{:?}", plan.steps);
    Ok(())
}

fn only_burn_reads_a_table_of_over_2_31_elements() -> Result<()> {
    let tensor = |id, shape: &[usize], dtype| {
        readable(&TensorIr::uninit(TensorId::new(id), shape.to_vec().into(), dtype))
    };
    let [table, indices] = [tensor(0, &LARGE_TABLE, F16), tensor(1, &[3], I32)];
    let select = SelectOpIr::create(table, 0, indices, || TensorId::new(2));
    let operations = vec![OperationIr::BaseFloat(BaseOperationIr::Select(select))];
    assert_eq!(Trace::new(&operations).fallbacks, [0]);
    let plan = Compiled::new(Case { operations, ..Case::default() }, OPTIONS)?.plan;
    assert!(matches!(plan.steps[..], [Step::Fallback(_)]), "{:?}", plan.steps);

    // A graph that isn't imported has no fallbacks, so it is refused.
    let mut builder = Builder::default();
    let table = builder.add(Op::Input(0), &[], &LARGE_TABLE, F16);
    let last_row = builder.window(table, &[Stride::new(1 << 21, 1), Stride::WHOLE], &[1, 1024]);
    assert_fails(
        nilas_compile::compile(&builder.finish(vec![(last_row, F16)]), OPTIONS),
        &["2^31"],
    );
    Ok(())
}

fn rows_are_selected_from_a_table_of_over_2_31_elements() -> Result<()> {
    let device = gpu::open(0)?;
    let [rows, width] = LARGE_TABLE;
    let mut table = Tensor::<2>::zeros(LARGE_TABLE, (&device, F16));
    for (row, value) in [(5, 1.0), (rows - 2, 2.0)] {
        let values = Tensor::full([1, width], value, (&device, F16));
        table = table.slice_assign([row..row + 1, 0..width], values);
    }
    let indices = Tensor::<1, Int>::from_data([rows as i32 - 2, 5, rows as i32 - 1], &device);
    let selected = compile::step(&device, || table.clone().select(0, indices) + 10.0)?;
    assert_eq!(values(selected), [12.0, 11.0, 10.0].map(|value| vec![value; width]).concat());
    Ok(())
}
