//! Puts a recurrent layer's whole loop in Burn's queue as one operation, which only the compiler can run.

use burn::backend::Cube;
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_cubecl::CubeBackend;
use burn_fusion::FusionTensor;
use burn_ir::{CustomOpIr, OperationIr, TensorIr};
use nilas_compile::{Cell, Origin, Recurrence, Trace};

use super::executor::{Execution, Operand, start};
use super::program::{Program, Settings};
use super::state::open_step;
use crate::autodiff::with_backward;
use crate::base::any_tensor::AnyTensor;
use crate::base::autocast::Autocast;
use crate::base::error::Result;
use crate::cuda::bridge::{Handles, enqueue_described, index_of, new_id, primitives, reshaped};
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
    let gpu = index_of(&device).filter(|&gpu| open_step(gpu).is_some())?;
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
    let [outputs, last_cell, cells, sums] = queue(gpu, settings, values.to_vec(), shapes.clone())?;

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
        Ok(queue(gpu, backward, operands, input_shapes)?.map(Some).into())
    })
}

fn queue<const N: usize>(
    gpu: usize,
    settings: Recurrence,
    inputs: Vec<AnyTensor>,
    shapes: [Shape; N],
) -> Result<[AnyTensor; N]> {
    let description = CustomOpIr {
        id: settings.name(),
        inputs: primitives(inputs)?.into_iter().map(FusionTensor::into_ir).collect(),
        outputs: shapes.map(|shape| TensorIr::uninit(new_id(gpu), shape, DType::F32)).into(),
        scalars: Vec::new(),
    };
    let operation = OperationIr::Custom(description.clone());
    let work = move |handles: &mut Handles| {
        if let Err(error) = run_alone(gpu, &operation, handles) {
            // Only so can Burn be told that the results aren't there. It skips the panic hook.
            std::panic::resume_unwind(Box::new(error.to_string()));
        }
    };
    let mut results = enqueue_described(gpu, description, work).into_iter();
    Ok(std::array::from_fn(|_| {
        AnyTensor(Tensor::from_primitive::<Cube>(results.next().expect("each output has a tensor")))
    }))
}

/// Burn runs the operation by itself if the backward pass comes after the step's end, or if the step
/// can't be compiled. It then gets a plan of its own.
fn run_alone(gpu: usize, operation: &OperationIr, handles: &mut Handles) -> Result<()> {
    let Trace { graph, inputs, outputs, .. } = Trace::new(std::slice::from_ref(operation));
    let device = Device::cuda(gpu);
    let program = Program::of(Settings::current(gpu, true)?, &device, &graph)?;
    let given: Vec<_> = (operation.inputs())
        .map(|input| (Origin::Tensor(input.id), handles.get_float_tensor::<CubeBackend>(input)))
        .collect();
    let find = |origin: &Origin| Some(given.iter().find(|own| own.0 == *origin)?.1.clone());
    let inputs = inputs.iter().filter_map(find).map(Operand::Tensor).collect();
    let mut execution = Execution::new(&program, &device, inputs, &[])?;
    let results = start(&mut execution, &mut |_, _| unreachable!("it has no fallback"))?;
    execution.finish()?;
    for ((id, result), (shape, _)) in outputs.iter().zip(results).zip(graph.output_kinds()) {
        handles.register_float_tensor::<CubeBackend>(id, reshaped(result, &shape.to_vec().into()));
    }
    Ok(())
}
