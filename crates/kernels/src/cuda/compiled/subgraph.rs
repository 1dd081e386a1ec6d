//! Runs a pass's graphs: as operations in Burn's queue while a step is open, which its plan then takes
//! in, and otherwise at once.

use std::sync::Arc;

use burn::backend::Cube;
use burn::tensor::{Device, FloatDType, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr,
};
use burn_fusion::{ExecutionError, FusionHandle, FusionTensor, get_client};
use burn_ir::ScalarIr;
use nilas_compile::Graph;

use super::executor::{no_fallback, start};
use super::program::{Program, Settings};
use super::state::open_step;
use super::subgraph_names::name;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Error, Result};
use crate::cuda::bridge::{self, Fusion, cube_device, index_of, reshaped};
use crate::cuda::gpu::Gpu;
use crate::lowering::{Subgraph, Target};

pub(crate) fn target(device: &Device, dtype: FloatDType) -> Result<Target> {
    let gpu = &Gpu::of(device)?.description;
    gpu.require(dtype)?;
    Ok(Target { run, fuses_addends: gpu.capability == (9, 0) })
}

fn run(subgraph: &Subgraph, inputs: Vec<AnyTensor>, scalars: &[i64]) -> Result<Vec<AnyTensor>> {
    let device = inputs[0].device();
    let gpu = index_of(&device).expect("the target is a GPU's");
    let inputs = bridge::primitives(inputs)?;
    let call = Call {
        gpu,
        device,
        graph: subgraph.graph.clone(),
        scalars: scalars.iter().copied().map(ScalarIr::Int).collect(),
    };
    let is_in_step = open_step(gpu).is_some();
    let outputs = match is_in_step {
        true => queue(subgraph, call, inputs),
        false => bridge::publish(call.run(bridge::resolve(inputs)?)?),
    };
    Ok(outputs
        .into_iter()
        .map(|output| AnyTensor(Tensor::from_primitive::<Cube>(output)))
        .collect())
}

fn queue(
    subgraph: &Subgraph,
    call: Call,
    inputs: Vec<FusionTensor<Fusion>>,
) -> Vec<FusionTensor<Fusion>> {
    let client = get_client::<CubeBackend>(&cube_device(call.gpu));
    let output = |(shape, dtype): (&[usize], _)| {
        TensorIr::uninit(client.create_empty_handle(), shape.into(), dtype)
    };
    let mut description = CustomOpIr {
        id: String::new(),
        inputs: inputs.into_iter().map(FusionTensor::into_ir).collect(),
        outputs: call.graph.output_kinds().map(output).collect(),
        scalars: call.scalars.clone(),
    };
    name(&mut description, subgraph);
    client.register(
        StreamId::current(),
        OperationIr::Custom(description.clone()),
        Queued { call, description },
    )
}

#[derive(Debug)]
struct Call {
    gpu: usize,
    device: Device,
    graph: Arc<Graph>,
    scalars: Vec<ScalarIr>,
}

impl Call {
    fn run(&self, inputs: Vec<CubeTensor>) -> Result<Vec<CubeTensor>> {
        let program = Program::of(Settings::current(self.gpu, false)?, &self.device, &self.graph)?;
        let inputs = inputs.into_iter().map(Some).collect();
        let (outputs, execution) =
            start(&program, &self.device, inputs, &self.scalars, &mut no_fallback)?;
        execution.finish()?;
        let shapes = self.graph.output_kinds().map(|(shape, _)| shape.into());
        Ok(outputs
            .into_iter()
            .zip(shapes)
            .map(|(output, shape)| reshaped(output, &shape))
            .collect())
    }
}

/// Burn runs it only if the step's own graph has no plan.
#[derive(Debug)]
struct Queued {
    call: Call,
    description: CustomOpIr,
}

impl Operation<Fusion> for Queued {
    fn execute(
        &self,
        handles: &mut HandleContainer<FusionHandle<Fusion>>,
    ) -> std::result::Result<(), ExecutionError> {
        let inputs = self
            .description
            .inputs
            .iter()
            .map(|input| handles.get_float_tensor::<CubeBackend>(input));
        let outputs = self.call.run(inputs.collect()).map_err(|error: Error| {
            if let Some(step) = &mut *open_step(self.call.gpu) {
                step.failure.get_or_insert(error.clone());
            }
            ExecutionError::with_context(error.to_string())
        })?;
        for (output, tensor) in self.description.outputs.iter().zip(outputs) {
            handles.register_float_tensor::<CubeBackend>(&output.id, tensor);
        }
        Ok(())
    }
}
