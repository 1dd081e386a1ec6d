//! The loss scaler in a hand-written loop.

use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::{Gradients, Tensor};
use nilas_core::{AnyTensor, NonFinite, Result};

use crate::{LossScaler, widen};

impl LossScaler {
    /// The backward pass of a hand-written loop: scales `loss`, unscales the model's gradients,
    /// checks them and [records](Self::record) how it went. `None` means that the update is to be
    /// skipped. It waits for the device.
    pub fn backward(
        &mut self,
        model: &impl Module,
        loss: Tensor<1>,
    ) -> Result<Option<GradientsParams>> {
        let loss = widen(loss);
        let scale = self.scale();
        let scaled = nilas_kernels::backward(&(loss.clone() * scale))?;
        let mut unscaler = Unscaler {
            scaled,
            scale,
            path: Vec::new(),
            found: Vec::new(),
            result: GradientsParams::new(),
        };
        model.visit(&mut unscaler);
        let norms = nilas_kernels::device::squared_norms(
            unscaler.found.iter().map(|(_, gradient)| gradient),
        )?;
        let fault = match norms.iter().position(|norm| !norm.is_finite()) {
            None => None,
            Some(_) if !AnyTensor::from(loss).into_vec()?.iter().all(|loss| loss.is_finite()) => {
                Some(NonFinite::Loss(0))
            }
            Some(index) => Some(NonFinite::Gradient(unscaler.found.swap_remove(index).0)),
        };
        self.record(fault.as_ref())?;
        Ok(fault.is_none().then_some(unscaler.result))
    }
}

struct Unscaler {
    scaled: Gradients,
    scale: f32,
    path: Vec<String>,
    found: Vec<(String, AnyTensor)>,
    result: GradientsParams,
}

impl ModuleVisitor for Unscaler {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(gradient) =
            param.is_require_grad().then(|| param.grad_remove(&mut self.scaled)).flatten()
        {
            let gradient = gradient / self.scale;
            self.found.push((self.path.join("."), gradient.clone().into()));
            self.result.register(param.id, gradient);
        }
    }
}
