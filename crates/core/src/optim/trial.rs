//! Tries an optimizer's tensor code on a few values before the run, to find its state and its mistakes.

use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{UpdateFunction, stack_dims};

use crate::base::panic::guarded;
use crate::{Result, StepValues, ensure};

/// Adds the state that `function` keeps for parameters with this many `axes` to its names. It is an
/// error if the code mixes values that the trainer may or may not give it together.
pub(crate) fn try_out(function: &mut UpdateFunction, axes: usize) -> Result<()> {
    let shape: Vec<_> = (0..axes).map(|axis| if axis < 2 { 3 + axis } else { 1 }).collect();
    let dims = stack_dims(2, &shape);
    let len = dims.iter().product();
    let tensor = |value: fn(f32) -> f32| {
        let values = (0..len).map(|place| value(place as f32)).collect();
        Tensor::<3>::from_data(TensorData::new(values, dims), (&Device::flex(), DType::F32))
    };
    let tensors = [tensor(|x| (1.0 + x).cos()), tensor(|x| (2.0 + x * x).sin() * (1.0 + x))];

    let (both, names) = results(function, &shape, tensors.clone())?;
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
        let mut pairs = part.iter().zip(&both).flat_map(|(part, both)| part.iter().zip(both));
        !pairs.any(|(a, b)| (a - b).abs() > 1e-3 * (a.abs() + b.abs()) + 1e-5)
    };
    if !start_agrees(results(function, &shape, tensors.clone())?.0) {
        // It draws random numbers, which threads that work on chunks would take in any order.
        function.is_elementwise = false;
        return Ok(());
    }
    let first = tensors.map(|tensor| tensor.narrow(0, 0, 1));
    if function.is_elementwise {
        let first = first.map(|tensor| tensor.narrow(1, 0, 1).narrow(2, 0, 1));
        ensure!(
            start_agrees(results(function, &[1], first)?.0),
            "is_elementwise returns true, but a value's update depends on other values"
        );
    } else {
        ensure!(
            start_agrees(results(function, &shape, first)?.0),
            "its update mixes the parameters that are stacked along axis 0; take norms and means \
             over the axes 1 and 2 only"
        );
    }
    Ok(())
}

/// Returns the values of the weight and of each state after a first update, and the states' names.
fn results(
    function: &UpdateFunction,
    shape: &[usize],
    tensors: [Tensor<3>; 2],
) -> Result<(Vec<Vec<f32>>, Vec<&'static str>)> {
    let mut values = StepValues::default();
    (values.lr, values.momentum, values.weight_decay, values.step) = (1.0, 0.5, 0.1, 1);
    let (weight, state) = guarded(|| Ok(function.run(shape, tensors, Vec::new(), values)?))?;
    let (names, state): (Vec<_>, Vec<_>) = state.into_iter().unzip();
    let read = |tensor: Tensor<3>| Ok(AnyTensor::from(tensor).into_vec()?);
    Ok(([weight].into_iter().chain(state).map(read).collect::<Result<_>>()?, names))
}
