//! Collectives over a whole module.

use std::collections::HashMap;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Tensor, TensorData};
use nilas_kernels::AnyTensor;

use super::collectives::Ranks;
use crate::api::collective::Transfer;
use crate::api::weights::Replacements;
use crate::{Result, Weights, ensure};

impl Ranks {
    /// Gives `module` the `root` rank's parameters and buffers. A hand-written loop starts with this.
    pub fn broadcast_module(&self, module: &mut impl Module, root: usize) -> Result<()> {
        self.check_root(root)?;
        let weights = Weights::of(module);
        self.check_same_shapes(&format!("broadcast_module from rank {root}"), &weights)?;
        self.broadcast_weights(weights, module, root)
    }

    /// The mean of the ranks' gradients for `module`, in one transfer. A rank that has none for a
    /// parameter adds zero, and a parameter that no rank used stays without.
    pub fn average_gradients(
        &self,
        module: &impl Module,
        gradients: GradientsParams,
    ) -> Result<GradientsParams> {
        let weights = Weights::listed(module).trainable();
        self.check_same_shapes("average_gradients", &weights)?;
        let Some(device) = self.device_to_send(&weights) else { return Ok(gradients) };
        let mut own = Unpack(gradients, HashMap::new());
        module.visit(&mut own);
        let parts: Vec<_> = weights.ids().map(|id| own.1.remove(&id)).collect();
        let used =
            self.gather("the gradients in use", Vec::from_iter(parts.iter().map(Option::is_some)))?;

        let layout = weights.layout();
        let flat = layout.accumulate(None, parts, 1.0 / self.world_size() as f64, &device)?;
        let flat = self.0.start("gradients", vec![Transfer::sum(flat)])?()?.remove(0);
        let mut means = Pack(GradientsParams::new(), HashMap::new());
        let all = weights.ids().zip(weights.tensors()).zip(layout.split(flat)?);
        for (index, ((id, weight), mean)) in all.enumerate() {
            if used.iter().any(|used| used[index]) {
                means.1.insert(id, mean.cast(weight.dtype().into()));
            }
        }
        module.visit(&mut means);
        Ok(means.0)
    }

    /// Gives `module` the values that these weights of it have on `root`.
    pub(crate) fn broadcast_weights(
        &self,
        weights: Weights,
        module: &mut impl Module,
        root: usize,
    ) -> Result<()> {
        self.broadcast_discrete(&weights, module, root)?;
        let Some(device) = self.device_to_send(&weights) else { return Ok(()) };
        let layout = weights.layout();
        let parts = weights.tensors().into_iter().map(Some).collect();
        let flat = layout.accumulate(None, parts, 1.0, &device)?;
        let flat = self.0.start("weights", vec![Transfer::broadcast(flat, root)])?()?.remove(0);
        weights.replace(module, layout.split(flat)?)
    }

    /// Integers travel through the host, since transfers carry floats, which can't hold them all.
    fn broadcast_discrete(
        &self,
        weights: &Weights,
        module: &mut impl Module,
        root: usize,
    ) -> Result<()> {
        if self.world_size() == 1 || weights.discrete().len() == 0 {
            return Ok(());
        }
        let mut own = Vec::new();
        for (_, tensor) in weights.discrete().filter(|_| self.rank() == root) {
            own.push(tensor.to_data()?.iter::<i64>().collect::<Vec<_>>());
        }
        let sent = self.gather("integer weights", own)?.swap_remove(root);
        let mut received = Vec::new();
        for ((path, tensor), values) in weights.discrete().zip(sent) {
            let shape = tensor.shape().clone();
            ensure!(
                values.len() == shape.num_elements(),
                "{path} has another shape on rank {root}"
            );
            received.push(tensor.like(&TensorData::new(values, shape))?);
        }
        Replacements::default().and_discrete(weights.discrete_ids().zip(received)).apply(module);
        Ok(())
    }

    /// `None` if there is nothing to send, or nobody to send it to.
    fn device_to_send(&self, weights: &Weights) -> Option<burn::tensor::Device> {
        weights.iter().next().filter(|_| self.world_size() > 1).map(|(_, weight)| weight.device())
    }

    fn check_same_shapes(&self, call: &str, weights: &Weights) -> Result<()> {
        let fact = |(path, weight): (&str, &AnyTensor)| {
            format!("{call} with {path} of {:?} of {:?}", weight.shape().as_slice(), weight.dtype())
        };
        let discrete = weights.discrete().map(|(path, _)| format!("{call} with {path}"));
        self.check_agree(weights.iter().map(fact).chain(discrete).collect())
    }
}

/// Takes gradients out of Burn's container. Only a visit knows how many axes each has.
struct Unpack(GradientsParams, HashMap<ParamId, AnyTensor>);

impl ModuleVisitor for Unpack {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.1.extend(self.0.remove::<D>(param.id).map(|gradient| (param.id, gradient.into())));
    }
}

/// Puts them back.
struct Pack(GradientsParams, HashMap<ParamId, AnyTensor>);

impl ModuleVisitor for Pack {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(Ok(gradient)) = self.1.remove(&param.id).map(AnyTensor::into_tensor::<D>) {
            self.0.register(param.id, gradient);
        }
    }
}
