//! Shows Burn's autodiff a recurrent layer's whole loop as one operation.

use burn::tensor::{DType, Shape, Tensor};
use nilas_compile::{Cell, Recurrence};

use crate::autodiff::with_backward;
use crate::base::any_tensor::AnyTensor;
use crate::base::autocast::Autocast;
use crate::base::error::Result;
use crate::cuda::{Session, index_of, queue_recurrence};
use crate::route::Route;

/// Runs a recurrent layer over a sequence, and gives its outputs and its last cell.
///
/// The `inputs` are those of a forward [`Recurrence`]. It returns `None` outside a compiled step, and
/// for tensors that are empty, too large for the kernel, or not `f32`.
pub fn recur(
    cell: Cell,
    is_reversed: bool,
    inputs: [AnyTensor; 5],
) -> Option<Result<Vec<AnyTensor>>> {
    let device = inputs[0].device();
    let gpu = index_of(&device).filter(|_| Session::is_open(&device))?;
    let dtype = DType::from(Autocast::current().products);
    // The kernel counts in 32 bits, and a GRU's saved sums are a third larger than its input.
    let suits = |input: &AnyTensor| {
        input.dtype() == DType::F32 && (1..i32::MAX as usize / 4 * 3).contains(&input.len())
    };
    if Route::of(&device) != Route::Cuda || dtype == DType::F64 || !inputs.iter().all(suits) {
        return None;
    }
    Some(run(gpu, Recurrence { cell, is_reversed, dtype, is_gradient: false }, inputs))
}

fn run(gpu: usize, settings: Recurrence, inputs: [AnyTensor; 5]) -> Result<Vec<AnyTensor>> {
    let values = inputs.clone().map(AnyTensor::without_autodiff);
    let input_shapes = values.each_ref().map(AnyTensor::shape);
    let [batch, length, width] = [input_shapes[0][0], input_shapes[0][1], input_shapes[1][0]];
    let sequence = |count: usize| Shape::new([batch, length, count * width]);
    let shapes =
        [sequence(1), [batch, width].into(), sequence(1), sequence(settings.cell.saved_sums())];
    let [outputs, last_cell, cells, sums] =
        queue_recurrence(gpu, settings, values.to_vec(), shapes.clone())?;

    let [_, weight, _, hidden, cell] = values;
    let mut operands = vec![weight, hidden, cell, outputs.clone(), cells, sums];
    with_backward(inputs.into(), vec![outputs, last_cell], move |gradients| {
        let device = operands[0].device();
        for (gradient, shape) in gradients.into_iter().zip(shapes) {
            let zeros = || Tensor::<1>::zeros([shape.num_elements()], (&device, DType::F32));
            let gradient = gradient.unwrap_or_else(|| AnyTensor::from(zeros()));
            operands.push(gradient.reshape(shape));
        }
        let backward = Recurrence { is_gradient: true, ..settings };
        Ok(queue_recurrence(gpu, backward, operands, input_shapes)?.map(Some).into())
    })
}
