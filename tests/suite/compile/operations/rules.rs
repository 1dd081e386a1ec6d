//! What the compiler promises where the CPU gives no reference: ties, indices out of range, the order
//! of sums, random integers and the types under autocast.

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::tensor::IndexingUpdateOp::{Add, Assign, Max, Mul};
use burn::tensor::{DType, Distribution, IntDType};
use burn_ir::{FloatOperationIr, IntOperationIr, OperationIr};
use nilas_compile::Options;
use nilas_compile::plan::Step;
use nilas_tests::{Place, Result, Suite};

use super::example::{BOOL, Example, differences, plain, record};
use super::recorder::{Plain, Recorder as B, Tape};
use super::{run, structure};
use crate::compile::case::{Case, numbers, scope_markers};
use crate::compile::emulator::Compiled;

pub fn register(suite: &mut Suite) {
    suite.on_each_device(equal_values_keep_their_order_in_a_top_k);
    suite.on_each_device(an_index_out_of_range_gathers_nan_and_scatters_nothing);
    suite.on_each_device(deterministic_scatters_give_the_cpus_bits);
    suite.on_each_device(random_integers_have_their_distributions);
    suite.on_each_device(autocast_keeps_products_and_running_sums_in_f32);
    suite.test(scans_scatters_and_sorts_need_no_new_kernels_for_new_sizes);
    suite.test(the_gradient_of_many_windows_takes_few_kernels);
    suite.test(no_product_of_integers_goes_to_cublas);
}

/// The values of each output, in the order of their operations.
fn outputs(place: Place, write: impl FnOnce(&Example)) -> Result<Vec<Vec<f64>>> {
    let case = record(write);
    let found = run(place, std::slice::from_ref(&case), false)?.remove(0);
    Ok(case.outputs().iter().map(|tensor| numbers(&found[&tensor.id])).collect())
}

fn equal_values_keep_their_order_in_a_top_k(place: Place) -> Result<()> {
    // The longest line has three tiles, and the smallest integer is also the key of a tile's padding.
    const CASES: [(usize, usize); 3] = [(11, 4), (5000, 40), (5000, 5000)];
    let value = |at: usize| [f64::from(i32::MIN), 5.0, -2.0, 5.0, 0.0][at * at % 7 % 5];
    let found = outputs(place, |t| {
        for (len, k) in CASES {
            let values: Vec<_> = (0..len).map(value).collect();
            t.keep(
                Plain::float_topk_with_indices(
                    plain(t.given(&[len], &values)),
                    0,
                    k,
                    IntDType::I32,
                )
                .1,
            );
            t.keep(
                Plain::int_topk_with_indices(t.given_integers(&[len], DType::I32, &values), 0, k).1,
            );
        }
    })?;
    for ((len, k), found) in CASES.into_iter().zip(found.chunks(2)) {
        let mut order: Vec<_> = (0..len).collect();
        order.sort_by(|&a, &b| value(b).total_cmp(&value(a)));
        let expected: Vec<_> = order[..k].iter().map(|&at| at as f64).collect();
        assert!(found == [expected.clone(), expected], "{k} of {len}");
    }
    Ok(())
}

fn an_index_out_of_range_gathers_nan_and_scatters_nothing(place: Place) -> Result<()> {
    const COUNTS: [usize; 2] = [4, 40];
    const UPDATES: [(burn::tensor::IndexingUpdateOp, f64); 4] =
        [(Assign, 5.0), (Add, 7.0), (Mul, 10.0), (Max, 5.0)];
    let found = outputs(place, |t| {
        let table = || t.given(&[2, 2], &[1.0, 2.0, 3.0, 4.0]);
        // As flat positions, the first two would be in range.
        let tuples = || t.given_integers(&[3, 2], DType::I32, &[0.0, 2.0, 1.0, -1.0, 1.0, 1.0]);
        t.check(B::float_gather_nd(table(), tuples()));
        t.check(B::float_scatter_nd(table(), tuples(), t.given(&[3], &[10.0; 3]), Add));
        for count in COUNTS {
            let mut indices = [-1.0, 2.0, 2f64.powi(32), -2f64.powi(40)].repeat(count / 4);
            indices[0] = 1.0;
            for (update, _) in UPDATES {
                let indices = t.given_integers(&[count], DType::I64, &indices);
                let values = t.given(&[count], &vec![5.0; count]);
                t.check(B::float_scatter(0, t.given(&[2], &[1.0, 2.0]), indices, values, update));
            }
        }
    })?;
    assert_eq!(format!("{:?}", found[0]), "[NaN, NaN, 4.0]");
    assert_eq!(found[1], [1.0, 2.0, 3.0, 14.0]);
    assert_eq!(found[2..], COUNTS.map(|_| UPDATES.map(|(_, second)| vec![1.0, second])).concat());
    Ok(())
}

/// The emulator's atomic updates have a fixed order too, so the plan is checked as well.
fn deterministic_scatters_give_the_cpus_bits(place: Place) -> Result<()> {
    let case = record(structure::long_scatters);
    let has_atomics = |deterministic| -> Result<bool> {
        let plan =
            Compiled::new(case.clone(), Options { deterministic, ..Options::default() })?.plan;
        Ok(plan.sources.iter().any(|source| source.contains("#define METHOD Method::Atomic")))
    };
    assert_eq!([has_atomics(false)?, has_atomics(true)?], [true, false]);
    let found = run(place, std::slice::from_ref(&case), true)?;
    assert_eq!(differences(&case, &found[0], 0.0)?, [""; 0]);
    Ok(())
}

fn random_integers_have_their_distributions(place: Place) -> Result<()> {
    const COUNT: usize = 1 << 16;
    let draws = [
        (Distribution::Uniform(-3.0, 4.0), IntDType::I32),
        (Distribution::Uniform(0.0, 1e15), IntDType::I64),
        (Distribution::Default, IntDType::I8),
        (Distribution::Bernoulli(0.25), IntDType::U8),
        (Distribution::Normal(500.5, 20.0), IntDType::I16),
    ];
    let found = outputs(place, |t| {
        for (distribution, dtype) in draws {
            t.keep(B::int_random([COUNT].into(), distribution, &Tape, dtype));
        }
    })?;
    // The limit is five standard deviations.
    let assert_share = |draw: usize, chance: f64, holds: &dyn Fn(f64) -> bool| {
        let share = found[draw].iter().filter(|&&value| holds(value)).count() as f64 / COUNT as f64;
        let limit = 5.0 * (chance * (1.0 - chance) / COUNT as f64).sqrt();
        assert!((share - chance).abs() <= limit, "{:?}: {share}, not {chance}", draws[draw]);
    };
    assert_share(0, 1.0, &|value| (-3.0..4.0).contains(&value));
    (-3..4).for_each(|each| assert_share(0, 1.0 / 7.0, &|value| value == f64::from(each)));
    assert_share(1, 1.0, &|value| (0.0..1e15).contains(&value));
    assert_share(1, 0.1, &|value| value >= 9e14);
    assert_share(1, 0.5, &|value| value % 2.0 == 1.0);
    [-128.0, 127.0].iter().for_each(|&each| assert_share(2, 1.0 / 256.0, &|value| value == each));
    assert_share(3, 0.25, &|value| value == 1.0);
    assert_share(4, 0.6945, &|value| (480.0..=520.0).contains(&value));
    Ok(())
}

/// The matrix products are exact in `f16`. What follows them isn't, or would overflow it.
fn autocast_keeps_products_and_running_sums_in_f32(place: Place) -> Result<()> {
    let case = record(|t| {
        let [entry, exit] = scope_markers(DType::F16);
        Tape::push(entry);
        let activation = |shape: &[usize]| {
            let weight = t.among(&[8, shape[1]], &[3.0, 5.0, 7.0, 10.0]);
            B::float_matmul(t.among(&[shape[0], 8], &[2.0, 3.0, 9.0]), weight)
        };
        // Each result is used twice and leads to another product, so it could be stored in `f16`.
        let check = |result| {
            let doubled = B::float_mul_scalar(result, 2.0.into());
            let steps = B::float_sign(B::float_sin(doubled.clone()));
            t.check(B::float_matmul(B::float_abs(steps), t.among(&[8, 8], &[1.0])));
            t.check(doubled);
        };
        check(B::float_cumsum(activation(&[512, 8]), 0));
        check(B::float_cumprod(activation(&[2, 8]), 0));
        check(B::float_prod_dim(activation(&[2, 8]), 0));
        let (table, indices) = (activation(&[2, 8]), t.indices(&[512, 8], 2));
        check(B::float_scatter(0, table, indices, activation(&[512, 8]), Add));
        check(B::float_topk(activation(&[512, 8]), 0, 5));
        // The gradient compares the result with the input, so the two must be rounded alike.
        let scores = B::float_mul_scalar(activation(&[64, 8]), 0.3.into());
        let is_record = B::float_equal(B::float_cummax(scores.clone(), 0), scores, BOOL);
        t.keep(is_record);
        Tape::push(exit);
    });
    let found = run(place, std::slice::from_ref(&case), false)?;
    assert_eq!(differences(&case, &found[0], 0.0)?, [""; 0]);
    Ok(())
}

fn scans_scatters_and_sorts_need_no_new_kernels_for_new_sizes() -> Result<()> {
    let sources = |lines: usize, len: usize| -> Result<_> {
        let case = record(|t| {
            let x = || t.among(&[lines, len], &[1.0]);
            t.check(B::float_cumsum(x(), 1));
            t.keep(B::float_argtopk(x(), 1, lines, IntDType::I32));
            t.check(B::float_scatter(1, x(), t.indices(&[lines, len], len), x(), Add));
        });
        Ok(Compiled::new(case, Options { dynamic_sizes: true, ..Options::default() })?.plan.sources)
    };
    assert_eq!(sources(3, 5000)?, sources(10, 12_345)?);
    Ok(())
}

/// Burn's autodiff adds each window's gradient with a slice and an assignment of its own.
fn the_gradient_of_many_windows_takes_few_kernels() -> Result<()> {
    for (len, size, step) in [(4000, 64, 16), (4000, 16, 16), (300, 5, 1)] {
        let case = record(|t| t.check(B::float_unfold(t.floats(&[2, len]), 1, size, step)));
        let plan = Compiled::new(case, Options::default())?.plan;
        assert!(plan.steps.len() <= 3, "{plan}");
    }
    Ok(())
}

/// Burn's fusion records a product of integers as one of floats. This one also has 2^32 terms, which
/// no single kernel can count.
fn no_product_of_integers_goes_to_cublas() -> Result<()> {
    let Case { mut operations, inputs } = record(|t| {
        let [left, right] = [[2048, 1024], [1024, 2048]]
            .map(|shape| B::int_expand(t.indices(&[shape[0], 1], 9), shape.into()));
        t.keep(B::int_matmul(left, right));
    });
    for operation in &mut operations {
        if let OperationIr::Int(IntOperationIr::Matmul(op)) = operation {
            *operation = OperationIr::Float(DType::I32, FloatOperationIr::Matmul(op.clone()));
        }
    }
    let plan = Compiled::new(Case { operations, inputs }, Options::default())?.plan;
    assert!(plan.steps.iter().all(|step| matches!(step, Step::Launch(_))), "{plan}");
    Ok(())
}
