//! Tries an optimizer's tensor code on a few values before the run, to find its state and its mistakes.

use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{UpdateFunction, stack_dims};

use crate::base::panic::guarded;
use crate::{Result, StepValues, ensure};

/// The gradient's size in each update. One update would hide many mistakes, since the first running
/// means are in proportion to the gradient everywhere.
const GRADIENT_SIZES: [f32; 6] = [1.0, 4.0, 0.3, 0.1, 8.0, 0.5];

/// Adds the state that `function` keeps for parameters with this many `axes` to its names. It is an
/// error if the code mixes values that the trainer may or may not give it together, or if it ignores
/// a learning rate that `is_scheduled`.
pub(crate) fn try_out(
    function: &mut UpdateFunction,
    axes: usize,
    is_scheduled: bool,
) -> Result<()> {
    let shape: Vec<_> = (0..axes).map(|axis| if axis < 2 { 3 + axis } else { 1 }).collect();
    let (both, names) = changes(function, 2, &shape, 1.0)?;
    for name in names {
        if !function.state_names.contains(&name) {
            ensure!(
                !name.is_empty() && name != "step" && !name.contains('.'),
                "its state can't be named {name:?}, since checkpoints couldn't tell it apart"
            );
            function.state_names.push(name);
        }
    }
    let start_agrees = |part: Vec<Vec<f32>>| {
        part.iter().zip(&both).all(|(part, both)| {
            let largest = part.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
            !part.iter().zip(both).any(|(a, b)| (a - b).abs() > 1e-3 * largest + 1e-5)
        })
    };
    if !start_agrees(changes(function, 2, &shape, 1.0)?.0) {
        // It draws random numbers, which threads that work on chunks would take in any order.
        function.is_elementwise = false;
        return Ok(());
    }
    if function.is_elementwise {
        ensure!(
            start_agrees(changes(function, 1, &[1], 1.0)?.0),
            "is_elementwise returns true, but a value's update depends on other values"
        );
    } else {
        ensure!(
            start_agrees(changes(function, 1, &shape, 1.0)?.0),
            "its update mixes the parameters that are stacked along axis 0; take norms and means \
             over the axes 1 and 2 only"
        );
    }
    let moves = both[0].iter().any(|&change| change != 0.0);
    ensure!(
        !(is_scheduled && moves) || changes(function, 2, &shape, 0.5)?.0 != both,
        "its update ignores the schedule's learning rate; take that from context.scalar(|now| now.lr)"
    );
    Ok(())
}

/// Updates a stack of `count` parameters a few times. Returns how far the weight and each state have
/// moved, and the states' names. A smaller stack has the first values of a larger one.
fn changes(
    function: &UpdateFunction,
    count: usize,
    shape: &[usize],
    lr: f64,
) -> Result<(Vec<Vec<f32>>, Vec<&'static str>)> {
    let dims = stack_dims(count, shape);
    let tensor = |value: &dyn Fn(f32) -> f32| {
        let values = (0..dims.iter().product()).map(|place: usize| value(place as f32)).collect();
        Tensor::<3>::from_data(TensorData::new(values, dims), (&Device::flex(), DType::F32))
    };
    let start = tensor(&|x| (1.0 + x).cos());
    let (mut function, mut weight, mut state) = (function.clone(), start.clone(), Vec::new());
    let mut values = StepValues::default();
    (values.lr, values.momentum, values.weight_decay) = (lr, 0.5, 0.1);
    for size in GRADIENT_SIZES {
        values.step += 1;
        let phase = 2.0 * values.step as f32;
        let gradient = tensor(&|x| (phase * (1.0 + x) + x * x).sin() * (1.0 + x) * size);
        let named;
        (weight, named) =
            guarded(|| Ok(function.run(shape, [weight, gradient], state, values)?))?;
        (function.state_names, state) = named.into_iter().unzip();
    }
    let read = |tensor: Tensor<3>| Ok(AnyTensor::from(tensor).into_vec()?);
    let changes = [weight - start].into_iter().chain(state).map(read).collect::<Result<_>>()?;
    Ok((changes, function.state_names))
}
