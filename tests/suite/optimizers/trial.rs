//! The trial of a user's `UpdateRule` before the run.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use burn::tensor::{Distribution, Tensor};
use nilas_core::{Optimization, Sgd, UpdateContext, UpdateRule, ensure};
use nilas_tests::{Place, Result, Suite, assert_fails, program, run};

use super::bowl::{Bowl, assert_moved_alike, counting, train};
use crate::support::quiet;

pub fn register(suite: &mut Suite) {
    suite.test(a_state_that_is_read_but_never_set_is_an_error);
    suite.test(state_on_the_host_is_an_error);
    suite.test(random_numbers_are_not_taken_for_state_on_the_host);
    suite.test(a_rule_needs_to_work_only_for_the_models_shapes);
    suite.test(a_rule_may_keep_state_for_large_parameters_only);
    suite.test(a_panic_in_a_rule_is_returned_and_not_printed);
    suite.program(train_with_an_unfinished_rule);
}

/// Gradient descent in the `direction` that it computes from the gradient.
struct Rule<F> {
    direction: F,
    is_elementwise: bool,
}

fn descent(
    direction: impl Fn(Tensor<3>, &UpdateContext) -> Tensor<3> + Send + Sync + 'static,
) -> Rule<impl Fn(Tensor<3>, &UpdateContext) -> Tensor<3> + Send + Sync + 'static> {
    Rule { direction, is_elementwise: false }
}

impl<F: Fn(Tensor<3>, &UpdateContext) -> Tensor<3> + Send + Sync + 'static> UpdateRule for Rule<F> {
    fn lr(&self) -> f64 {
        0.05
    }

    fn is_elementwise(&self) -> bool {
        self.is_elementwise
    }

    fn update(&self, weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        weight - (self.direction)(gradient, context) * context.scalar(|now| now.lr)
    }
}

type Make = fn() -> Optimization;

fn fit(optimization: Make) -> Result<Vec<Vec<f32>>> {
    train(quiet(Place::Cpu, 1), |device| Bowl::new(optimization, device), counting(4))
}

fn sgd() -> Optimization {
    Optimization::new(Sgd::new(0.05))
}

fn assert_train_alike(found: Make, expected: Make) -> Result<()> {
    let start = Bowl::new(sgd, &burn::tensor::Device::flex());
    assert_moved_alike("the rule", &start, [&fit(found)?, &fit(expected)?], 1e-5);
    Ok(())
}

fn a_state_that_is_read_but_never_set_is_an_error() -> Result<()> {
    fn misspelt(gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        let velocity = context.state("velocity") * 0.9 + gradient;
        context.set_state("velocty", velocity.clone());
        velocity
    }
    fn forgets_vectors(gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        let velocity = context.state("velocity") * 0.9 + gradient;
        if context.shape().len() > 1 {
            context.set_state("velocity", velocity.clone());
        }
        velocity
    }
    let cases: [Make; 3] = [
        || Optimization::new(descent(misspelt)),
        || Optimization::new(Rule { direction: misspelt, is_elementwise: true }),
        || Optimization::new(descent(forgets_vectors)),
    ];
    for optimization in cases {
        assert_fails(fit(optimization), &["in Rule", "\"velocity\"", "never calls set_state"]);
    }
    Ok(())
}

fn state_on_the_host_is_an_error() -> Result<()> {
    fn counted(factor: fn(u32) -> f32) -> Optimization {
        let count = AtomicU32::new(1);
        Optimization::new(descent(move |x, _| x * factor(count.fetch_add(1, Ordering::Relaxed))))
    }
    fn with_own_momentum() -> Optimization {
        let last = Mutex::new(None::<Tensor<3>>);
        let direction = move |gradient: Tensor<3>, _: &UpdateContext| {
            let mut last = last.lock().unwrap();
            let velocity = last.take().map_or(gradient.clone(), |last| last * 0.9 + gradient);
            last.insert(velocity).clone()
        };
        Optimization::new(Rule { direction, is_elementwise: true })
    }
    let cases: [Make; 5] = [
        || counted(|count| count as f32 / 1e4),
        || counted(|count| (count as f32 / 5.0).min(1.0)),
        || counted(|count| if count % 5 == 0 { 0.5 } else { 1.0 }),
        || counted(|count| if count % 6 == 0 { 0.5 } else { 1.0 }),
        with_own_momentum,
    ];
    for optimization in cases {
        assert_fails(fit(optimization), &["in Rule", "state on the host", "now.step"]);
    }
    Ok(())
}

fn random_numbers_are_not_taken_for_state_on_the_host() -> Result<()> {
    fn noisy_from<const STEP: u64>() -> Optimization {
        Optimization::new(descent(|x, context| {
            let is_on = context.scalar(|now| f64::from(now.step >= STEP));
            (x.random_like(Distribution::Uniform(-2e-6, 2e-6)) * is_on + 1.0) * x
        }))
    }
    assert_train_alike(noisy_from::<1>, sgd)?;
    // Under a warm-up, the first update has no noise.
    assert_train_alike(noisy_from::<2>, sgd)
}

fn a_rule_needs_to_work_only_for_the_models_shapes() -> Result<()> {
    /// It says which shapes it takes, and would mix the stack's parameters for any other.
    struct Picky;
    impl UpdateRule for Picky {
        fn lr(&self) -> f64 {
            0.05
        }

        fn check_shape(&self, shape: &[usize]) -> nilas_core::Result<()> {
            ensure!(shape == [8, 16], "it takes no {shape:?}");
            Ok(())
        }

        fn update(
            &self,
            weight: Tensor<3>,
            gradient: Tensor<3>,
            context: &UpdateContext,
        ) -> Tensor<3> {
            let gradient = if context.shape() == [8, 16] { gradient } else { gradient.flip([0]) };
            weight - gradient * context.scalar(|now| now.lr)
        }
    }
    fn in_blocks(gradient: Tensor<3>, _: &UpdateContext) -> Tensor<3> {
        let [count, rows, columns] = gradient.dims();
        gradient.reshape([count, rows * columns / 64, 64]).reshape([count, rows, columns])
    }
    assert_train_alike(|| sgd().group_by(|_, shape| shape == [8, 16], descent(in_blocks)), sgd)?;
    assert_train_alike(|| sgd().group_by(|_, shape| shape == [8, 16], Picky), sgd)
}

fn a_rule_may_keep_state_for_large_parameters_only() -> Result<()> {
    fn direction(gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        if context.shape()[0] < 32 {
            return gradient;
        }
        let velocity = context.state("velocity") * 0.5 + gradient;
        context.set_state("velocity", velocity.clone());
        velocity
    }
    assert_train_alike(
        || Optimization::new(descent(direction)),
        || sgd().group_by(|_, shape| shape[0] >= 32, Sgd::new(0.05).momentum(0.5)),
    )
}

fn train_with_an_unfinished_rule() -> Result<()> {
    let outcome = fit(|| Optimization::new(descent(|_, _| panic!("unfinished"))));
    assert_fails(outcome, &["in Rule", "panicked: unfinished", "trial.rs"]);
    Ok(())
}

fn a_panic_in_a_rule_is_returned_and_not_printed() -> Result<()> {
    assert_eq!(run(&mut program(train_with_an_unfinished_rule))?.succeeded().stderr, "");
    Ok(())
}
