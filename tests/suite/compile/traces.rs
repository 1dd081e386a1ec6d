//! The traces of the test models' training steps, which `tests/traces` holds, on the emulator. Their
//! tensors are `f32`, and their forward passes are in a `bf16` scope.

use std::collections::HashSet;
use std::path::PathBuf;

use burn::tensor::DType;
use burn_ir::{FloatOperationIr, GraphIr, IrVisitorMut, OperationIr, TensorIr};
use nilas_compile::Options;
use nilas_compile::plan::{Argument, Step};
use nilas_core::Seed;
use nilas_tests::{Result, Suite};

use super::case::{Case, Values, data_of, numbers, readable};
use super::emulator::Compiled;
use super::host_kernels::HostKernels;
use super::layers::errors;
use super::models::{Model, WORDS, for_each_model};

pub fn register(suite: &mut Suite) {
    suite.test(each_models_plan_gives_burns_gradients);
    suite.test(no_models_plan_has_more_steps_than_it_had);
    suite.test(gradients_are_written_during_the_backward_pass);
    suite.test(attention_gives_the_same_in_sections);
    suite.test(attention_with_another_gradient_is_not_fused);
    #[cfg(feature = "cuda")]
    suite.program(record);
}

pub const OPTIONS: Options = Options {
    deterministic: false,
    dynamic_sizes: false,
    attention_shared_bytes: Some(99 << 10),
    tf32: false,
    least_fp8_len: None,
    fuses_addends: true,
};

fn file<M: Model>() -> String {
    format!("{}.msgpack", M::NAME)
}

/// Loads a trace, and draws inputs for it that `bf16` holds exactly.
pub fn load<M: Model>() -> Result<Case> {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("traces").join(file::<M>());
    let operations: Vec<OperationIr> = rmp_serde::from_slice(&std::fs::read(path)?)?;
    let mut wanted: HashSet<_> = GraphIr::classify(&operations).inputs.into_iter().collect();
    let mut rng = Seed(0).rng();
    let mut inputs = Values::new();
    for tensor in
        operations.iter().flat_map(OperationIr::inputs).filter(|tensor| wanted.remove(&tensor.id))
    {
        let size = if tensor.shape.len() == 2 { 0.125 } else { 0.5 };
        let draw = |_| match tensor.dtype.is_float() {
            true => (rng.below(255) as f64 / 64.0 - 127.0 / 64.0) * size,
            false => rng.below(WORDS) as f64,
        };
        inputs.insert(
            tensor.id,
            data_of(
                (0..tensor.shape.num_elements()).map(draw).collect(),
                &tensor.shape,
                tensor.dtype,
            ),
        );
    }
    Ok(Case { operations, inputs })
}

/// With each tensor of the type `from` in the type `to`.
pub fn with_floats(mut case: Case, from: DType, to: DType) -> Case {
    struct Retype(DType, DType);
    impl IrVisitorMut for Retype {
        fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
            if tensor.dtype == self.0 {
                tensor.dtype = self.1;
            }
        }
    }
    case.operations.iter_mut().for_each(|operation| operation.visit_mut(&mut Retype(from, to)));
    case
}

/// Has GELU's gradient take the exact slope, as the compiler's does, in place of Burn's approximation.
fn with_exact_gelu(mut operations: Vec<OperationIr>) -> Vec<OperationIr> {
    use std::f64::consts::{FRAC_1_SQRT_2, TAU};

    use burn_ir::NumericOperationIr::{Add, AddScalar, Mul, MulScalar};
    use burn_ir::{BinaryOpIr, ScalarIr, ScalarOpIr, TensorId, UnaryOpIr};

    let cubed = |operation: &OperationIr| match operation {
        OperationIr::Float(_, FloatOperationIr::PowfScalar(power))
            if power.rhs.elem::<f64>() == 3.0 =>
        {
            Some(readable(&power.lhs))
        }
        _ => None,
    };
    let starts: Vec<_> = operations
        .iter()
        .enumerate()
        .filter_map(|(place, operation)| Some((place, cubed(operation)?)))
        .collect();
    let mut ids = (1 << 40..).map(TensorId::new);
    let mut id = || ids.next().expect("there is no last");
    for (start, x) in starts.into_iter().rev() {
        let mut exact = Vec::new();
        let mut push = |operation: OperationIr| {
            readable(exact.push_mut(operation).outputs().next().expect("it has a result"))
        };
        let numeric = |operation| OperationIr::NumericFloat(DType::F32, operation);
        let float = |operation| OperationIr::Float(DType::F32, operation);
        macro_rules! with {
            ($function:ident, $x:expr, $scalar:literal) => {
                with!($function, $x, ($scalar))
            };
            ($function:ident, $x:expr, ($scalar:expr)) => {
                push(numeric($function(ScalarOpIr::create($x, ScalarIr::Float($scalar), &mut id))))
            };
        }
        let z = with!(MulScalar, x.clone(), (FRAC_1_SQRT_2));
        let erf = push(float(FloatOperationIr::Erf(UnaryOpIr::create(z, &mut id))));
        let twice = with!(AddScalar, erf, 1.0);
        let below = with!(MulScalar, twice, 0.5);
        let square = push(numeric(Mul(BinaryOpIr::create(x.clone(), x.clone(), &mut id))));
        let exponent = with!(MulScalar, square, -0.5);
        let bell = push(float(FloatOperationIr::Exp(UnaryOpIr::create(exponent, &mut id))));
        let density = with!(MulScalar, bell, (TAU.sqrt().recip()));
        let growth = push(numeric(Mul(BinaryOpIr::create(x, density, &mut id))));
        let slope = push(numeric(Add(BinaryOpIr::create(below, growth, &mut id))));
        // The approximation has two products of tensors, and the third applies it.
        let mut products = operations[start..].iter_mut().filter_map(|operation| match operation {
            OperationIr::NumericFloat(_, Mul(product)) => Some(product),
            _ => None,
        });
        products.nth(2).expect("a slope is applied").lhs = slope;
        operations.splice(start..start, exact);
    }
    operations
}

fn attentions(compiled: &Compiled) -> usize {
    let is_attention = |step: &&Step| step.label().starts_with("attention's gradient for queries");
    compiled.plan.steps.iter().filter(is_attention).count()
}

fn each_models_plan_gives_burns_gradients() -> Result<()> {
    fn check<M: Model>() -> Result<()> {
        let half = Compiled::new(load::<M>()?, OPTIONS)?;
        let full = Compiled::new(half.case.clone().with_half_type(DType::F32), OPTIONS)?;
        assert_eq!(attentions(&half), M::ATTENTIONS, "{}", M::NAME);
        assert!(half.trace.fallbacks.is_empty(), "{}", M::NAME);

        // Burn is given the draws that the kernels make.
        let is_random = |operation: &OperationIr| {
            matches!(operation, OperationIr::Float(_, FloatOperationIr::Random(_)))
        };
        let (draws, operations) = full.case.operations.iter().cloned().partition(is_random);
        let draws =
            Compiled::new(Case { operations: draws, inputs: full.case.inputs.clone() }, OPTIONS)?;
        let kernels = HostKernels::of([&half.plan, &full.plan, &draws.plan])?;
        let reference =
            Case { operations: with_exact_gelu(operations), inputs: draws.emulate(&kernels)? };
        let outputs = |values: Values| {
            half.trace.outputs.iter().map(|id| numbers(&values[id])).collect::<Vec<_>>()
        };
        let expected = outputs(reference.on_flex()?);
        for (compiled, limit) in [(&full, 1e-4), (&half, 16.0 / 256.0)] {
            let errors = errors(&outputs(compiled.emulate(&kernels)?), &expected);
            println!("{}: {:.2e}", M::NAME, errors.iter().copied().fold(0.0, f64::max));
            assert!(errors.iter().all(|&error| error <= limit), "{}: {errors:.5?}", M::NAME);
        }
        Ok(())
    }
    for_each_model!(check())
}

/// A pattern that stops matching costs only speed, which no other test would notice.
fn no_models_plan_has_more_steps_than_it_had() -> Result<()> {
    fn count<M: Model>(counts: &mut Vec<usize>) -> Result<()> {
        counts.push(Compiled::new(load::<M>()?, OPTIONS)?.plan.steps.len());
        Ok(())
    }
    let mut counts = Vec::new();
    for_each_model!(count(&mut counts))?;
    let limits = [42, 38, 51, 51, 42, 42, 23, 40];
    assert!(counts.iter().zip(limits).all(|(&count, limit)| count <= limit), "{counts:?}");
    Ok(())
}

/// Only then can they travel between ranks meanwhile.
fn gradients_are_written_during_the_backward_pass() -> Result<()> {
    fn check<M: Model>() -> Result<()> {
        let plan = Compiled::new(load::<M>()?, OPTIONS)?.plan;
        let is_call = |step: &Step| matches!(step, Step::Matmul(_) | Step::Convolve(_));
        let last_call = plan.steps.iter().rposition(is_call).expect("a model has a product");
        let [mut early, mut late] = [0, 0];
        for (&output, &ready_after) in plan.outputs.iter().zip(&plan.ready_after) {
            let values = if ready_after <= last_call { &mut early } else { &mut late };
            *values += plan.buffers[output].len;
        }
        assert!(early > late, "{}: {early} values before the last call, {late} after", M::NAME);
        Ok(())
    }
    for_each_model!(check())
}

/// Only heads too long for a test would be cut into sections by themselves.
fn attention_gives_the_same_in_sections() -> Result<()> {
    let mut compiled = Compiled::new(load::<super::models::Gpt>()?, OPTIONS)?;
    let kernels = HostKernels::of([&compiled.plan])?;
    let expected = compiled.emulate(&kernels)?;
    let mut changed = 0;
    for step in &mut compiled.plan.steps {
        if let Step::Launch(launch) = step
            && launch.label.starts_with("attention")
            && let [.., Argument::Int(section @ 4), Argument::Float(_), _, _, _, _] =
                &mut launch.arguments[..]
        {
            *section = 3;
            changed += 1;
        }
    }
    assert_eq!(changed, 3 * attentions(&compiled));
    let found = compiled.emulate(&kernels)?;
    for id in &compiled.trace.outputs {
        assert_eq!(numbers(&found[id]), numbers(&expected[id]));
    }
    Ok(())
}

/// As when a program detaches, scales or clips something between attention's products.
fn attention_with_another_gradient_is_not_fused() -> Result<()> {
    use burn_ir::NumericOperationIr::{Add, Sub};
    let case = load::<super::models::Gpt>()?;
    let mut changed = 0;
    for (place, operation) in case.operations.iter().enumerate() {
        let OperationIr::NumericFloat(dtype, Add(sum)) = operation else { continue };
        // The first sum of scores' gradients has the softmax's own term.
        if sum.out.shape[..] == [2, 2, 150, 150] && changed == 0 {
            let mut case = case.clone();
            case.operations[place] = OperationIr::NumericFloat(*dtype, Sub(sum.clone()));
            assert_eq!(attentions(&Compiled::new(case, OPTIONS)?), 0);
            changed += 1;
        }
    }
    assert_eq!(changed, 1);
    Ok(())
}

/// Writes the traces to the working folder. It needs a GPU, and is run with
/// `NILAS_TEST_BODY=compile::traces::record` after a change of the models or of Burn.
#[cfg(feature = "cuda")]
fn record() -> Result<()> {
    fn write<M: Model>(device: &burn::tensor::Device) -> Result<()> {
        let model = M::new(device);
        let mode = nilas_precision::PrecisionMode::Bf16Mixed;
        let step = || super::layers::gradients(&model, mode, device, |model| model.loss(device));
        let mut operations = super::recorder::record_step(step)?;
        operations.retain(|operation| match operation {
            OperationIr::Custom(custom) => custom.id.starts_with("nilas_autocast"),
            _ => !matches!(operation, OperationIr::Init(_)),
        });
        Ok(std::fs::write(file::<M>(), rmp_serde::to_vec(&operations)?)?)
    }
    for_each_model!(write(&nilas_core::gpu::open(0)?.autodiff()))
}
