//! Puts a recurrent layer's whole loop in Burn's queue as one operation, which only the compiler can run.

use burn::backend::Cube;
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_cubecl::CubeBackend;
use burn_fusion::FusionTensor;
use burn_ir::{CustomOpIr, OperationIr, TensorIr};
use nilas_compile::{Origin, Recurrence, Trace};

use super::executor::{Execution, Operand};
use super::program::{Program, Settings};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::cuda::bridge::{Handles, enqueue_described, new_id, primitives, reshaped};

/// Queues the forward or the backward operation, whose outputs have these `shapes`.
pub(crate) fn queue_recurrence<const N: usize>(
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
    let results = execution.start(&mut |_, _| unreachable!("it has no fallback"))?;
    execution.finish()?;
    for ((id, result), (shape, _)) in outputs.iter().zip(results).zip(graph.output_kinds()) {
        handles.register_float_tensor::<CubeBackend>(id, reshaped(result, &shape.to_vec().into()));
    }
    Ok(())
}
