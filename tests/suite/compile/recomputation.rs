//! `recompute` inside a compiled step: recorded traces on the emulator, and whole steps on a GPU.

use std::collections::HashSet;
use std::path::PathBuf;

use burn::nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::nn::{Dropout, DropoutConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::{gelu, softmax};
use burn::tensor::{DType, Distribution, FloatDType};
use burn_ir::{GraphIr, OperationIr, TensorId};
use ndarray::Array2;
use nilas_compile::plan::Step;
use nilas_compile::{Origin, marker};
use nilas_core::{
    AdamW, AnyTensor, Compile, Context, Optimization, Rng, Seed, Task, Weights, compile, gpu,
    recompute,
};
use nilas_data::{DataLoader, from_fn};
use nilas_precision::{PrecisionMode, autocast};
use nilas_tests::{Need, Place, Result, Suite, assert_fails};

use super::case::{Case, Values, data_of, numbers};
use super::emulator::Compiled;
use super::host_kernels::HostKernels;
use super::layers::{errors, without_tf32};
use super::traces::OPTIONS;
use crate::support::{all_weights, assert_close, quiet, values};

pub fn register(suite: &mut Suite) {
    suite.test(a_recomputed_plan_gives_the_plain_plans_gradients);
    suite.test(recomputed_gradients_are_right_wherever_the_graph_breaks);
    suite.test(a_recomputed_plan_has_a_smaller_arena);
    suite.test(a_second_pass_fuses_attention_and_skips_its_last_product);
    suite.test_with(&[Need::Gpu], recompute_gives_the_plain_steps_gradients_in_one_graph);
    suite.test_with(&[Need::Gpu], recompute_gives_the_plain_steps_gradients_across_graph_breaks);
    suite.test_with(&[Need::Gpu], a_second_pass_repeats_the_draws_that_burn_makes);
    suite.test_with(&[Need::Gpu], a_block_that_starts_autocast_repeats_its_draws);
    suite.test_with(&[Need::Gpu], a_second_pass_with_more_draws_is_an_error);
    suite.test_with(&[Need::Gpu], a_step_with_recompute_is_replayed_with_new_draws);
    #[cfg(feature = "cuda")]
    suite.program(record);
}

const BLOCKS: usize = 3;
const WIDTH: usize = 32;
const INPUT: [usize; 3] = [2, 40, WIDTH];

/// What a step recomputes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Recomputed {
    Nothing,
    Blocks,
    /// Each block, and within that its attention, whose last product is then its output.
    Nested,
}

#[derive(Module, Debug)]
struct Block {
    norm: LayerNorm,
    attention: MultiHeadAttention,
    up: Linear,
    dropout: Dropout,
    down: Linear,
    /// Whether it reads a value halfway, which breaks the graph.
    reads_value: bool,
}

impl Block {
    fn forward(&self, x: Tensor<3>, recomputed: Recomputed) -> Tensor<3> {
        let normed = self.norm.forward(x.clone());
        let x = x + self.attention.forward(MhaInput::self_attn(normed)).context;
        if self.reads_value {
            x.clone().sum().into_scalar::<f32>();
        }
        let attend = |dropout: &Dropout, x: Tensor<3>| {
            let scores = x.clone().matmul(x.clone().tanh().transpose()) * 0.125;
            dropout.forward(softmax(scores, 2)).matmul(x.sin())
        };
        let mixed = match recomputed {
            Recomputed::Nested => recompute(&self.dropout, x.clone(), attend).unwrap(),
            _ => attend(&self.dropout, x.clone()),
        };
        x + self.down.forward(self.dropout.forward(gelu(self.up.forward(mixed))))
    }
}

#[derive(Module, Debug)]
struct Stack {
    blocks: Vec<Block>,
    #[module(skip)]
    recomputed: Recomputed,
}

impl Stack {
    /// It has the same weights each time.
    fn new(recomputed: Recomputed, device: &Device) -> Self {
        let cpu = Device::flex().autodiff();
        cpu.seed(0);
        let block = |_| Block {
            norm: LayerNormConfig::new(WIDTH).init(&cpu),
            attention: MultiHeadAttentionConfig::new(WIDTH, 2).with_dropout(0.2).init(&cpu),
            up: LinearConfig::new(WIDTH, 4 * WIDTH).init(&cpu),
            dropout: DropoutConfig::new(0.3).init(),
            down: LinearConfig::new(4 * WIDTH, WIDTH).init(&cpu),
            reads_value: false,
        };
        let stack = Self { blocks: (0..BLOCKS).map(block).collect(), recomputed };
        Weights::of(&stack);
        stack.fork(device)
    }

    fn loss(&self, mut x: Tensor<3>) -> Tensor<1> {
        let recomputed = self.recomputed;
        for block in &self.blocks {
            let forward = move |block: &Block, x| block.forward(x, recomputed);
            x = match recomputed {
                Recomputed::Nothing => forward(block, x),
                _ => recompute(block, x, forward).unwrap(),
            };
        }
        x.square().mean()
    }

    /// The weights' gradients. They are negated, so that a trace makes them in this order.
    fn gradients(&self, loss: Tensor<1>) -> Result<Vec<AnyTensor>> {
        let mut gradients = nilas_kernels::backward(&loss)?;
        let weights = Weights::of(self);
        let gradients = weights.iter().map(|(_, weight)| weight.take_gradient(&mut gradients));
        Ok(gradients.map(|own| own.expect("all are used").map_flat(Tensor::neg)).collect())
    }
}

fn input(device: &Device) -> Tensor<3> {
    Seed(1).rng().normal_tensor(INPUT, device)
}

fn file(recomputed: Recomputed) -> String {
    format!("recompute-{recomputed:?}.msgpack").to_lowercase()
}

/// The trace of a step in `bf16-mixed`. A tensor has the same id, and so the same values, in each trace.
fn load(recomputed: Recomputed) -> Result<Case> {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("traces").join(file(recomputed));
    let operations: Vec<OperationIr> = rmp_serde::from_slice(&std::fs::read(path)?)?;
    let mut wanted: HashSet<_> = GraphIr::classify(&operations).inputs.into_iter().collect();
    let mut inputs = Values::new();
    for tensor in operations.iter().flat_map(OperationIr::inputs) {
        if wanted.remove(&tensor.id) {
            let mut rng = Seed(tensor.id.value()).rng();
            let size = if tensor.shape.len() == 2 { 0.125 } else { 0.5 };
            let draws = (0..tensor.shape.num_elements()).map(|_| size * f64::from(rng.normal()));
            inputs.insert(tensor.id, data_of(draws.collect(), &tensor.shape, tensor.dtype));
        }
    }
    Ok(Case { operations, inputs })
}

fn custom_name(operation: &OperationIr) -> Option<&str> {
    match operation {
        OperationIr::Custom(custom) => Some(&custom.id),
        _ => None,
    }
}

/// Removes autocast's markers.
fn in_f32(mut case: Case) -> Case {
    case.operations.retain(|op| custom_name(op).is_none_or(|id| id.starts_with(marker::PREFIX)));
    case
}

/// Numbers a step's random keys as the executor does.
#[derive(Default)]
struct Keys {
    drawn: u64,
    /// The count at the start of each first pass that has had no second one yet.
    waiting: Vec<u64>,
    /// The passes that are under way. A second pass has the count to return to.
    passes: Vec<Option<u64>>,
}

impl Keys {
    /// A first pass's keys are consecutive, and second passes come in the opposite order.
    fn follow(&mut self, name: &str) {
        match name {
            marker::FIRST_PASS => {
                // Inside another first pass, nothing needs a gradient.
                if !self.passes.contains(&None) {
                    self.waiting.push(self.drawn);
                }
                self.passes.push(None);
            }
            marker::SECOND_PASS => {
                self.passes.push(Some(self.drawn));
                self.drawn = self.waiting.pop().expect("a first pass came before");
            }
            marker::PASS_END => self.drawn = self.passes.pop().flatten().unwrap_or(self.drawn),
            _ => {}
        }
    }

    /// Makes each key of the graph a tensor whose values follow from its number.
    fn supply(&mut self, compiled: &mut Compiled) {
        for origin in &mut compiled.trace.inputs {
            match *origin {
                Origin::Operation(place) => {
                    self.follow(custom_name(&compiled.case.operations[place]).unwrap_or_default())
                }
                Origin::Key => {
                    self.drawn += 1;
                    let id = TensorId::new(u64::MAX - self.drawn);
                    let mut rng = Seed(self.drawn).rng();
                    let key = vec![rng.below(1 << 31) as f64, rng.below(1 << 31) as f64];
                    compiled.case.inputs.insert(id, data_of(key, &[2], DType::I32));
                    *origin = Origin::Tensor(id);
                }
                Origin::Tensor(_) => {}
            }
        }
    }
}

/// The gradients of a step whose graph breaks before each operation in `breaks`.
fn emulate(case: &Case, breaks: &[usize]) -> Result<Vec<Vec<f64>>> {
    let ends = [&[0], breaks, &[case.operations.len()]].concat();
    let mut graphs = Vec::new();
    let mut keys = Keys::default();
    for part in ends.windows(2) {
        let operations = case.operations[part[0]..part[1]].to_vec();
        let mut compiled = Compiled::new(Case { operations, inputs: Values::new() }, OPTIONS)?;
        keys.supply(&mut compiled);
        graphs.push(compiled);
    }
    let kernels = HostKernels::of(graphs.iter().map(|graph| &graph.plan))?;
    let mut values = case.inputs.clone();
    for graph in &mut graphs {
        graph.case.inputs.extend(values);
        values = graph.emulate(&kernels)?;
    }
    Ok(case.outputs().iter().map(|output| numbers(&values[&output.id])).collect())
}

fn assert_near(what: &str, found: &[Vec<f64>], expected: &[Vec<f64>], limit: f64) {
    assert_eq!(found.len(), expected.len());
    let errors = errors(found, expected);
    println!("{what}: {:.2e}", errors.iter().copied().fold(0.0, f64::max));
    assert!(errors.iter().all(|&error| error <= limit), "{what}: {errors:.5?}");
}

/// Other dropout masks would give errors above 0.3.
const HALF_LIMIT: f64 = 8.0 / 256.0;

fn a_recomputed_plan_gives_the_plain_plans_gradients() -> Result<()> {
    let expected = emulate(&in_f32(load(Recomputed::Nothing)?), &[])?;
    assert_near("f32", &emulate(&in_f32(load(Recomputed::Blocks)?), &[])?, &expected, 1e-5);
    assert_near("nested bf16", &emulate(&load(Recomputed::Nested)?, &[])?, &expected, HALF_LIMIT);
    Ok(())
}

fn recomputed_gradients_are_right_wherever_the_graph_breaks() -> Result<()> {
    let case = in_f32(load(Recomputed::Nested)?);
    let after = |name: &str, skipped: usize| {
        let mut places = (0..case.operations.len())
            .filter(|&place| custom_name(&case.operations[place]) == Some(name));
        places.nth(skipped).expect("the trace has that many")
    };
    // The breaks lie in a first pass, between the passes, in a second pass, in a nested one, and in a
    // backward pass. None cuts GELU's gradient, which would then keep Burn's approximation.
    let breaks = [
        after(marker::FIRST_PASS, 2) + 30,
        after(marker::SECOND_PASS, 0),
        after(marker::SECOND_PASS, 0) + 30,
        after(marker::SECOND_PASS, 3) + 8,
        after(marker::BACKWARD, 5) + 20,
    ];
    let expected = emulate(&in_f32(load(Recomputed::Nothing)?), &[])?;
    assert_near("five breaks", &emulate(&case, &breaks)?, &expected, 1e-5);
    Ok(())
}

fn a_recomputed_plan_has_a_smaller_arena() -> Result<()> {
    for (precision, convert) in [("bf16", (|case| case) as fn(Case) -> Case), ("f32", in_f32)] {
        let arena = |recomputed| -> Result<usize> {
            Ok(Compiled::new(convert(load(recomputed)?), OPTIONS)?.plan.arena_bytes)
        };
        let [plain, recomputed] = [arena(Recomputed::Nothing)?, arena(Recomputed::Blocks)?];
        println!("{precision}: {plain} bytes, and {recomputed} with recomputation");
        // One block's activations are left of three, beside the gradients in flight.
        assert!(recomputed * 10 < plain * 7, "{precision}: {recomputed} bytes against {plain}");
    }
    Ok(())
}

fn a_second_pass_fuses_attention_and_skips_its_last_product() -> Result<()> {
    let count = |recomputed| -> Result<[usize; 3]> {
        let compiled = Compiled::new(load(recomputed)?, OPTIONS)?;
        assert!(compiled.trace.fallbacks.is_empty());
        let steps = &compiled.plan.steps;
        let named = |name| steps.iter().filter(|step| step.label().starts_with(name)).count();
        let products = steps.iter().filter(|step| matches!(step, Step::Matmul(_))).count();
        Ok([named("attention "), named("attention's gradient for queries"), products])
    };
    let [attentions, gradients, products] = count(Recomputed::Nothing)?;
    assert_eq!([attentions, gradients], [2 * BLOCKS; 2]);
    // A block has six linear layers.
    assert_eq!(count(Recomputed::Blocks)?, [4 * BLOCKS, gradients, products + 5 * BLOCKS]);
    assert_eq!(count(Recomputed::Nested)?, [5 * BLOCKS, gradients, products + 5 * BLOCKS]);
    Ok(())
}

fn on_host(gradients: Vec<AnyTensor>) -> Result<Vec<Vec<f64>>> {
    gradients.into_iter().map(|tensor| Ok(tensor.into_data()?.iter().collect())).collect()
}

fn compiled_gradients(stack: &Stack, dtype: FloatDType, device: &Device) -> Result<Vec<Vec<f64>>> {
    let x = input(device);
    device.seed(7);
    on_host(compile::step(device, || stack.gradients(autocast(dtype, || stack.loss(x))))??)
}

fn recompute_gives_the_plain_steps_gradients_in_one_graph() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    without_tf32();
    let at =
        |recomputed, dtype| compiled_gradients(&Stack::new(recomputed, &device), dtype, &device);
    let expected = at(Recomputed::Nothing, FloatDType::F32)?;
    let mut found = Vec::new();
    for recomputed in [Recomputed::Blocks, Recomputed::Nested] {
        found.push(("f32", at(recomputed, FloatDType::F32)?, 1e-4));
        found.push(("bf16", at(recomputed, FloatDType::BF16)?, HALF_LIMIT));
    }
    let report = compile::report(&device);
    assert!(report.breaks.is_empty() && report.fallbacks.is_empty(), "{report}");
    found.iter().for_each(|(what, found, limit)| assert_near(what, found, &expected, *limit));
    Ok(())
}

fn recompute_gives_the_plain_steps_gradients_across_graph_breaks() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    without_tf32();
    let plain = Stack::new(Recomputed::Nothing, &device);
    let expected = compiled_gradients(&plain, FloatDType::F32, &device)?;
    let mut stack = Stack::new(Recomputed::Nested, &device);

    // The backward pass isn't even in the step.
    let x = input(&device);
    device.seed(7);
    let loss = compile::step(&device, || stack.loss(x))?;
    let between = on_host(stack.gradients(loss)?)?;

    stack.blocks.iter_mut().for_each(|block| block.reads_value = true);
    let inside = compiled_gradients(&stack, FloatDType::F32, &device)?;
    let inside_in_half = compiled_gradients(&stack, FloatDType::BF16, &device)?;
    assert_near("between the passes", &between, &expected, 1e-4);
    assert_near("inside the blocks", &inside, &expected, 1e-4);
    assert_near("inside the blocks in bf16", &inside_in_half, &expected, HALF_LIMIT);
    Ok(())
}

/// The compiler draws the random integers, but leaves a draw in `f64` to Burn.
fn a_second_pass_repeats_the_draws_that_burn_makes() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let dropout = DropoutConfig::new(0.5).init();
    let x = Tensor::<1>::ones([256], &device).require_grad();
    let noisy = |dropout: &Dropout, x: Tensor<1>| {
        let factors = Tensor::<1, Int>::random([256], Distribution::Uniform(1.0, 9.0), &x.device());
        let in_f64 = Tensor::<1>::random([256], Distribution::Default, (&x.device(), DType::F64));
        dropout.forward(x * factors.float()).mask_fill(in_f64.lower_scalar(0.1), 0.0)
    };
    let (output, gradients) = compile::step(&device, || {
        let output = recompute(&dropout, x.clone(), noisy).unwrap();
        (output.clone(), output.sum().backward())
    })?;
    let output = values(output);
    assert!(output.contains(&0.0) && output.contains(&4.0) && output.contains(&14.0));
    assert_eq!(values(x.grad(&gradients).expect("it has a gradient")), output);
    Ok(())
}

/// No step is open, so the compiler starts between the block's two dropouts.
fn a_block_that_starts_autocast_repeats_its_draws() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let dropout = DropoutConfig::new(0.5).init();
    let x = Tensor::<1>::ones([256], &device).require_grad();
    let forward = |dropout: &Dropout, x: Tensor<1>| {
        let x = dropout.forward(x);
        autocast(FloatDType::BF16, || dropout.forward(x))
    };
    let output = recompute(&dropout, recompute(&dropout, x.clone(), forward)?, forward)?;
    let gradient = values(x.grad(&output.clone().sum().backward()).expect("it has a gradient"));
    assert_eq!(gradient, values(output));
    assert!(gradient.contains(&0.0) && gradient.contains(&16.0));
    Ok(())
}

fn a_second_pass_with_more_draws_is_an_error() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let dropout = DropoutConfig::new(0.5).init();
    let x = Tensor::<1>::ones([256], &device).require_grad();
    let fickle = |dropout: &Dropout, x: Tensor<1>| match x.is_tracked() {
        true => dropout.forward(x),
        false => x.neg(),
    };
    let step = || recompute(&dropout, x.clone(), fickle).unwrap().sum().backward();
    assert_fails(compile::step(&device, step).map(drop), &["random numbers", "recomputed"]);
    Ok(())
}

impl Task for Stack {
    type Batch = Tensor<3>;

    fn training_step(&mut self, x: Tensor<3>, _: &mut Context) -> nilas_core::Result<Tensor<1>> {
        Ok(self.loss(x))
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        // With so large an epsilon, a gradient that is only rounding noise moves nothing.
        Ok(Optimization::new(AdamW::new(1e-2).eps(1e-2)))
    }
}

fn a_step_with_recompute_is_replayed_with_new_draws() -> Result<()> {
    let fit = |recomputed, mode| -> Result<(Vec<f32>, u64)> {
        let builder = quiet(Place::Gpu, 1).compile(mode).precision(PrecisionMode::F32);
        let mut trainer = builder.tf32(false).max_epochs(1).build()?;
        let mut stack = Stack::new(recomputed, trainer.device());
        let sample =
            |_, rng: &mut Rng| Ok(Array2::from_shape_simple_fn((INPUT[1], WIDTH), || rng.normal()));
        let mut loader = DataLoader::new(from_fn(30 * INPUT[0], sample)).batch_size(INPUT[0]);
        compile::start_report(trainer.device(), false);
        trainer.fit(&mut stack, &mut loader, ())?;
        Ok((all_weights(&stack), compile::report(trainer.device()).replays))
    };
    let (found, replays) = fit(Recomputed::Nested, Compile::Replay)?;
    assert!(replays > 15, "{replays} replays");
    assert_close("the weights", &found, &fit(Recomputed::Nothing, Compile::Auto)?.0, 1e-3);
    Ok(())
}

/// Writes the traces to the working folder. It needs a GPU, and is run with
/// `NILAS_TEST_BODY=compile::recomputation::record` after a change of the model, the markers or Burn.
#[cfg(feature = "cuda")]
fn record() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let mut stack = Stack::new(Recomputed::Nothing, &device);
    let x = input(&device);
    for recomputed in [Recomputed::Nothing, Recomputed::Blocks, Recomputed::Nested] {
        stack.recomputed = recomputed;
        let step = || stack.gradients(autocast(FloatDType::BF16, || stack.loss(x.clone())));
        let operations = super::recorder::record_step(|| compile::step(&device, step)?)?;
        std::fs::write(file(recomputed), rmp_serde::to_vec(&operations)?)?;
    }
    Ok(())
}
