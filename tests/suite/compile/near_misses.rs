//! Draws the compiler's patterns and near misses of them, with extreme magnitudes too, and compares
//! them with Burn.

use anyhow::{Context, ensure};
use burn::tensor::DType::{self, BF16, F16, F32, F64};
use burn_ir::{FloatOperationIr, OperationIr, TensorId};
use nilas_core::Seed;
use nilas_tests::{Place, Result, Suite};

use super::case::{Case, Values, numbers};
use super::emulator::Compiled;
use super::patterns::{ATTENTION, PATTERNS, Pattern};
use super::properties::{run_compiled, seeds};
use super::script::{CHANGES, Change, Script};
use super::traces::{OPTIONS, with_floats};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(patterns_give_burns_results_at_extreme_magnitudes);
    suite.on_each_device(random_near_misses_give_burns_results);
    suite.test(every_near_miss_that_is_still_rewritten_gives_burns_results);
}

pub struct Trial {
    name: String,
    case: Case,
    slack: f64,
    /// Whether it is attention in which one weight of a row can be nearly 1. A fused gradient then
    /// cancels terms as large as its factors, one of which comes from the rounded output.
    may_saturate: bool,
}

fn dtypes(pattern: &Pattern) -> &'static [DType] {
    match pattern {
        Pattern { needs_half: true, .. } => &[BF16, F16],
        Pattern { needs_range: true, .. } => &[F32, BF16],
        _ => &[F32, BF16, F16],
    }
}

/// Besides 1, values that are subnormal, whose squares underflow or overflow, and that saturate a
/// softmax. Powers of two leave the inputs exact.
fn magnitudes(dtype: DType) -> [f64; 5] {
    let exponents = if dtype == F16 { [0, -20, -10, 7, 14] } else { [0, -130, -80, 6, 66] };
    exponents.map(|exponent| 2f64.powi(exponent))
}

fn operation_count(pattern: &Pattern, dtype: DType) -> usize {
    let script = Script::new(dtype, 1.0, None);
    (pattern.write)(&script);
    script.operation_count()
}

/// Whether its kernels or the `Debug` form of its steps have this text, if there is any.
pub fn has_marker(case: &Case, marker: Option<&str>) -> bool {
    let Some(marker) = marker else { return true };
    let plan = Compiled::new(case.clone(), OPTIONS).expect("it is small").plan;
    plan.sources.iter().any(|source| source.contains(marker))
        || format!("{:?}", plan.steps).contains(marker)
}

fn patterns_give_burns_results_at_extreme_magnitudes(place: Place) -> Result<()> {
    let mut trials = Vec::new();
    for pattern in &PATTERNS {
        for &dtype in dtypes(pattern) {
            let own = magnitudes(dtype).map(|magnitude| Trial::of(pattern, dtype, magnitude, None));
            assert!(has_marker(&own[0].case, pattern.marker), "{} isn't rewritten", own[0].name);
            trials.extend(own);
        }
    }
    Trial::check_all(place, trials)
}

fn random_near_misses_give_burns_results(place: Place) -> Result<()> {
    let draw = |seed: u64| {
        let mut rng = Seed(seed).rng();
        let pattern = &PATTERNS[seed as usize % PATTERNS.len()];
        let change = CHANGES[seed as usize / PATTERNS.len() % CHANGES.len()];
        let dtype = dtypes(pattern)[rng.below(dtypes(pattern).len())];
        let magnitude = magnitudes(dtype)[rng.below(8).saturating_sub(3)];
        let place = rng.below(operation_count(pattern, dtype));
        Trial::of(pattern, dtype, magnitude, Some((change, place)))
    };
    // Each change of each pattern comes once.
    let count = (PATTERNS.len() * CHANGES.len()) as u64;
    Trial::check_all(place, seeds(0..count)?.map(draw).collect())
}

/// Each change of each operation. Those that plainly stop a rewrite are left to the random draws.
fn every_near_miss_that_is_still_rewritten_gives_burns_results() -> Result<()> {
    let mut trials = Vec::new();
    for pattern in &PATTERNS {
        let dtype = dtypes(pattern)[0];
        for place in 0..operation_count(pattern, dtype) {
            let all = CHANGES.map(|change| Trial::of(pattern, dtype, 1.0, Some((change, place))));
            trials.extend(all.into_iter().filter(|trial| has_marker(&trial.case, pattern.marker)));
        }
    }
    Trial::check_all(Place::Cpu, trials)
}

impl Trial {
    pub fn new(name: &str, case: Case) -> Self {
        Self { name: name.into(), case, slack: 0.0, may_saturate: false }
    }

    fn of(
        pattern: &Pattern,
        dtype: DType,
        magnitude: f64,
        change: Option<(Change, usize)>,
    ) -> Self {
        let script = Script::new(dtype, magnitude, change);
        (pattern.write)(&script);
        let name =
            format!("{} in {dtype:?} at {magnitude:.0e}, changed by {change:?}", pattern.name);
        Self {
            name,
            case: script.finish(),
            slack: pattern.slack,
            may_saturate: pattern.marker == ATTENTION && magnitude > 1.0,
        }
    }

    pub fn check_all(place: Place, trials: Vec<Self>) -> Result<()> {
        let cases: Vec<_> = trials.iter().map(|trial| trial.case.clone()).collect();
        let mut failures = Vec::new();
        let mut worst = 0.0f64;
        for (trial, found) in trials.iter().zip(run_compiled(place, &cases, OPTIONS)?) {
            match trial.check(&found).context(trial.name.clone()) {
                Ok(share) => worst = worst.max(share),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        println!("{} graphs, whose worst error is {worst:.2} of its limit", trials.len());
        ensure!(failures.is_empty(), "{failures:#?}");
        Ok(())
    }

    /// Wherever Burn's result is finite, the `found` one must be. It may be a few times as far from
    /// Burn's result in `f64` as Burn's own is. Returns the largest share of that limit which is used.
    fn check(&self, found: &Values) -> Result<f64> {
        let case = self.with_draws(found);
        let burns = case.on_flex()?;
        let exact = in_f64(case.clone()).on_flex()?;
        let inputs = case.inputs.values().filter_map(|data| data.dtype().finfo());
        let rounding = inputs.clone().map(|limits| limits.epsilon).fold(4e-6, f64::max);
        // Libraries may flush subnormal `f32` results to 0.
        let floor = inputs.map(|limits| limits.min_positive * limits.epsilon).fold(1e-36, f64::max);
        let mut worst = 0.0f64;
        for tensor in case.outputs() {
            let cancelled =
                if self.may_saturate { largest_factor(&case, tensor.id, &exact) } else { 0.0 };
            let [found, burns, exact] =
                [found, &burns, &exact].map(|all| numbers(&all[&tensor.id]));
            ensure!(found.len() == burns.len(), "{} has another length", tensor.id);
            let places: Vec<_> = (0..burns.len()).filter(|&at| burns[at].is_finite()).collect();
            let largest = |value: &dyn Fn(usize) -> f64| {
                places.iter().map(|&at| value(at).abs()).fold(0.0, f64::max)
            };
            let limit = 4.0 * (largest(&|at| burns[at] - exact[at]) + floor)
                + 2.0 * rounding * (largest(&|at| exact[at]) + 2.0 * cancelled)
                + self.slack;
            for &at in &places {
                let expected = if exact[at].is_finite() { exact[at] } else { burns[at] };
                let error = (found[at] - expected).abs();
                ensure!(
                    found[at].is_finite() && error <= limit,
                    "{} has {:e} at {at}, and Burn {:e}, or {expected:e} in f64; the limit is {limit:e}",
                    tensor.id,
                    found[at],
                    burns[at]
                );
                worst = worst.max(error / limit);
            }
        }
        Ok(worst)
    }

    /// The case with the random numbers that the kernels drew as inputs.
    fn with_draws(&self, found: &Values) -> Case {
        let mut case = self.case.clone();
        case.operations.retain(|operation| {
            let OperationIr::Float(_, FloatOperationIr::Random(draws)) = operation else {
                return true;
            };
            case.inputs.insert(draws.out.id, found[&draws.out.id].clone());
            false
        });
        case
    }
}

/// The largest magnitude in the operands of the operation that makes `result`.
fn largest_factor(case: &Case, result: TensorId, values: &Values) -> f64 {
    let makers = case.operations.iter().filter(|op| op.outputs().any(|tensor| tensor.id == result));
    let operands = makers.flat_map(OperationIr::inputs);
    operands.flat_map(|tensor| numbers(&values[&tensor.id])).map(f64::abs).fold(0.0, f64::max)
}

fn in_f64(case: Case) -> Case {
    let mut case =
        [F32, BF16, F16].into_iter().fold(case, |case, from| with_floats(case, from, F64));
    for data in case.inputs.values_mut().filter(|data| data.dtype().is_float()) {
        *data = data.clone().convert_dtype(F64);
    }
    case
}
