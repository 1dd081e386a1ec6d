//! Marks the two passes of a recomputed block in Burn's queue, for the importer and for [`Draws`].
//!
//! [`Draws`]: super::draws::Draws

use burn::tensor::Device;
use burn_cubecl::CubeBackend;
use burn_fusion::custom::{CustomOpIr, HandleContainer, Operation, OperationIr, StreamId};
use burn_fusion::{ExecutionError, FusionHandle, FusionTensor, NoOp, get_client};
use nilas_compile::marker;

use super::draws::{Log, Pass};
use super::state::open_step;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::cuda::bridge::{self, Fusion, cube_device, index_of};

/// One call of `recompute` in a compiled step.
pub struct Recomputation {
    gpu: usize,
    log: Log,
}

impl Recomputation {
    /// `None` unless this thread has a step open on `device`.
    pub fn new(device: &Device) -> Option<Self> {
        let gpu = index_of(device).filter(|&gpu| open_step(gpu).is_some())?;
        Some(Self { gpu, log: Log::default() })
    }

    /// Runs the block for the forward pass.
    pub fn first_pass<R>(&self, forward: impl FnOnce() -> R) -> R {
        self.pass(marker::FIRST_PASS, Pass::First(self.log.clone()), forward)
    }

    /// Runs the block again, with the same random draws. [`backward`](Self::backward) must follow.
    pub fn second_pass<R>(&self, forward: impl FnOnce() -> R) -> R {
        self.pass(marker::SECOND_PASS, Pass::Second(self.log.clone(), 0), forward)
    }

    /// Runs the backward pass that starts from these `outputs` of the second pass.
    pub fn backward<R>(&self, outputs: &[AnyTensor], backward: impl FnOnce() -> R) -> Result<R> {
        let outputs = outputs.iter().map(|output| output.clone().without_autodiff());
        let outputs = bridge::primitives(outputs.collect())?;
        self.mark(marker::BACKWARD, outputs, NoOp::<CubeBackend>::new());
        let result = backward();
        self.mark(marker::BACKWARD_END, Vec::new(), NoOp::<CubeBackend>::new());
        Ok(result)
    }

    fn pass<R>(&self, name: &'static str, pass: Pass, forward: impl FnOnce() -> R) -> R {
        self.mark(name, Vec::new(), Boundary { gpu: self.gpu, begins: Some(pass) });
        let result = forward();
        self.mark(marker::PASS_END, Vec::new(), Boundary { gpu: self.gpu, begins: None });
        result
    }

    fn mark(
        &self,
        name: &'static str,
        inputs: Vec<FusionTensor<Fusion>>,
        operation: impl Operation<Fusion> + 'static,
    ) {
        let inputs: Vec<_> = inputs.into_iter().map(FusionTensor::into_ir).collect();
        let description = OperationIr::Custom(CustomOpIr::new(name, &inputs, &[]));
        let client = get_client::<CubeBackend>(&cube_device(self.gpu));
        client.register(StreamId::current(), description, operation);
    }
}

/// Begins a pass, or else ends the innermost one.
#[derive(Debug)]
struct Boundary {
    gpu: usize,
    begins: Option<Pass>,
}

impl Operation<Fusion> for Boundary {
    fn execute(
        &self,
        _: &mut HandleContainer<FusionHandle<Fusion>>,
    ) -> std::result::Result<(), ExecutionError> {
        if let Some(step) = &mut *open_step(self.gpu) {
            match &self.begins {
                Some(pass) => step.draws.passes.push(pass.clone()),
                None => drop(step.draws.passes.pop()),
            }
        }
        Ok(())
    }
}
