//! Tries an optimizer's tensor code before the run, to find its state and its mistakes.

use std::collections::BTreeSet;

use burn::tensor::{DType, Device, Distribution, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{UpdateFunction, stack_dims};

use crate::base::panic::{guarded_quietly, try_quietly};
use crate::{Result, StepValues, UpdateRule, ensure};

/// The gradient's size in each update. One update would hide many mistakes, since the first running
/// means are in proportion to the gradient everywhere.
const GRADIENT_SIZES: [f32; 6] = [1.0, 4.0, 0.3, 0.1, 8.0, 0.5];
/// How often one update is repeated. A counter on the host may act only every few updates.
const REPEATS: usize = 32;
/// A parameter with more values is shrunk for its trial, which would otherwise delay the run.
const MOST_VALUES: usize = 1 << 16;

/// Finds the names of the state that `function`, the code of `rule`, keeps for parameters of these
/// `shapes`. It is an error if the code remembers anything outside that state, mixes values that the
/// trainer may or may not give it together, or ignores a learning rate that `is_scheduled`.
pub(crate) fn try_out(
    rule: &dyn UpdateRule,
    function: &mut UpdateFunction,
    shapes: BTreeSet<&[usize]>,
    is_scheduled: bool,
) -> Result<()> {
    let mut shapes: Vec<_> = shapes.into_iter().filter(|shape| !shape.contains(&0)).collect();
    shapes.sort_by_key(|shape| (shape.len(), shape.iter().product::<usize>()));
    if function.is_elementwise && !shapes.is_empty() {
        // Such code gets runs of values of any length, and never a parameter's shape.
        check_behaviour(function, &[3], is_scheduled)?;
        return add_state_names(function, &[3]);
    }
    for alike in shapes.chunk_by(|a, b| a.len() == b.len()) {
        let tiny = (0..alike[0].len()).map(|axis| if axis < 2 { 3 + axis } else { 1 }).collect();
        let shape = stand_in_if_it_works(rule, function, tiny, alike[0]);
        check_behaviour(function, &shape, is_scheduled)?;
    }
    // Which state the code keeps may depend on a parameter's size.
    for real in shapes {
        let shape = stand_in_if_it_works(rule, function, shrunk(real), real);
        add_state_names(function, &shape)?;
    }
    Ok(())
}

/// Returns the cheaper `stand_in`, unless the code needs a shape that the model really has.
fn stand_in_if_it_works(
    rule: &dyn UpdateRule,
    function: &UpdateFunction,
    stand_in: Vec<usize>,
    real: &[usize],
) -> Vec<usize> {
    let works = || rule.check_shape(&stand_in).is_ok() && first_update(function, &stand_in).is_ok();
    if stand_in != real && try_quietly(works) == Some(true) { stand_in } else { real.to_vec() }
}

/// Halves the longest axis until the shape is small enough.
fn shrunk(shape: &[usize]) -> Vec<usize> {
    let mut shape = shape.to_vec();
    while shape.iter().product::<usize>() > MOST_VALUES
        && let Some(longest) = shape.iter_mut().max()
    {
        *longest /= 2;
    }
    shape
}

fn add_state_names(function: &mut UpdateFunction, shape: &[usize]) -> Result<()> {
    let (_, names) = first_update(function, shape)?;
    for name in names {
        ensure!(
            !name.is_empty() && name != "step" && !name.contains('.'),
            "its state can't be named {name:?}, since checkpoints couldn't tell it apart"
        );
        if !function.state_names.contains(&name) {
            function.state_names.push(name);
        }
    }
    Ok(())
}

fn check_behaviour(
    function: &mut UpdateFunction,
    shape: &[usize],
    is_scheduled: bool,
) -> Result<()> {
    let changes = |count, shape: &[usize], lr| {
        run_updates(function, count, shape, lr, &GRADIENT_SIZES).map(|(changes, _)| changes)
    };
    // Noise may begin only after the first update, as it does under a warm-up.
    let bits = || changes(1, shape, 1.0).map(|all| bits_of(&all));
    if !is_repeatable(function, shape)? || bits()? != bits()? {
        ensure!(
            draws_random_numbers(|| changes(1, shape, 1.0))?,
            "its update gives another result each time for the same input, so it keeps a counter or \
             other state on the host, which a GPU and a checkpoint wouldn't follow; take the step \
             from context.scalar(|now| now.step as f64), and keep tensors with context.set_state"
        );
        // Threads that work on chunks would take the random numbers in any order.
        function.is_elementwise = false;
        return Ok(());
    }
    let both = changes(2, shape, 1.0)?;
    let start_agrees = |part: Vec<Vec<f32>>| {
        part.iter().zip(&both).all(|(part, both)| {
            let largest = part.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
            !part.iter().zip(both).any(|(a, b)| (a - b).abs() > 1e-3 * largest + 1e-5)
        })
    };
    if function.is_elementwise {
        ensure!(
            start_agrees(changes(1, &[1], 1.0)?),
            "is_elementwise returns true, but a value's update depends on other values"
        );
    } else {
        ensure!(
            start_agrees(changes(1, shape, 1.0)?),
            "its update mixes the parameters that are stacked along axis 0; take norms and means \
             over the axes 1 and 2 only"
        );
    }
    let moves = both[0].iter().any(|&change| change != 0.0);
    ensure!(
        !(is_scheduled && moves) || changes(2, shape, 0.5)? != both,
        "its update ignores the schedule's learning rate; take that from context.scalar(|now| now.lr)"
    );
    Ok(())
}

fn bits_of(changes: &[Vec<f32>]) -> Vec<u32> {
    changes.concat().into_iter().map(f32::to_bits).collect()
}

/// Whether the first update gives the same bits each time that it is made.
fn is_repeatable(function: &UpdateFunction, shape: &[usize]) -> Result<bool> {
    let bits = || first_update(function, shape).map(|(changes, _)| bits_of(&changes));
    let first = bits()?;
    for _ in 0..REPEATS {
        if bits()? != first {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether `work` advances the CPU's random generator.
fn draws_random_numbers<R>(work: impl FnOnce() -> Result<R>) -> Result<bool> {
    let device = Device::flex();
    let draw = || Tensor::<1>::random([1], Distribution::Default, &device).into_scalar::<f32>();
    // The seed is itself a draw, so that later draws still follow from the run's seed.
    let seed = draw().to_bits().into();
    device.seed(seed);
    let undisturbed = draw();
    device.seed(seed);
    work()?;
    Ok(draw() != undisturbed)
}

/// How far the weight and each state have moved, and the states' names.
type Changes = (Vec<Vec<f32>>, Vec<&'static str>);

fn first_update(function: &UpdateFunction, shape: &[usize]) -> Result<Changes> {
    run_updates(function, 1, shape, 1.0, &GRADIENT_SIZES[..1])
}

/// Updates a stack of `count` parameters once for each of the `gradient_sizes`. A smaller stack has
/// the first values of a larger one.
fn run_updates(
    function: &UpdateFunction,
    count: usize,
    shape: &[usize],
    lr: f64,
    gradient_sizes: &[f32],
) -> Result<Changes> {
    let dims = stack_dims(count, shape);
    let tensor = |value: &dyn Fn(f32) -> f32| {
        let values = (0..dims.iter().product()).map(|place: usize| value(place as f32)).collect();
        Tensor::<3>::from_data(TensorData::new(values, dims), (&Device::flex(), DType::F32))
    };
    let start = tensor(&|x| (1.0 + x).cos());
    let (mut function, mut weight, mut state) = (function.clone(), start.clone(), Vec::new());
    let mut values = StepValues::default();
    (values.lr, values.momentum, values.weight_decay) = (lr, 0.5, 0.1);
    for size in gradient_sizes {
        values.step += 1;
        let phase = 2.0 * values.step as f32;
        let gradient = tensor(&|x| (phase * (1.0 + x) + x * x).sin() * (1.0 + x) * size);
        let named;
        (weight, named) =
            guarded_quietly(|| Ok(function.run(shape, [weight, gradient], state, values)?))?;
        (function.state_names, state) = named.into_iter().unzip();
    }
    let read = |tensor: Tensor<3>| Ok(AnyTensor::from(tensor).into_vec()?);
    let changes = [weight - start].into_iter().chain(state).map(read).collect::<Result<_>>()?;
    Ok((changes, function.state_names))
}
