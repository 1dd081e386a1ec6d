//! What hooks can do with gradients.

use burn::tensor::Tensor;
use nilas_kernels::AnyTensor;

use super::context::Context;
use crate::report::metrics::Scope;
use crate::{Result, ensure};

impl Context {
    /// The path and the gradient of each parameter that has one, without the loss scale and before
    /// any clipping.
    ///
    /// Call it in `on_before_optimizer_step`, where a gradient is the mean over accumulation and
    /// ranks. With manual optimization, call it between [`backward`](Self::backward) and
    /// [`step`](Self::step): ranks sum in `step`, so there it is this rank's own.
    pub fn gradients(&self) -> Result<Vec<(String, AnyTensor)>> {
        self.check_has_gradients()?;
        self.stepper.mean_gradients()
    }

    /// The Euclidean norm of each of the [`gradients`](Self::gradients), on the device.
    /// Under `shard_parameters` it is that of the whole gradient, and all ranks must ask for it.
    pub fn gradient_norms(&self) -> Result<Vec<(String, Tensor<1>)>> {
        let square =
            |(path, gradient): (String, AnyTensor)| (path, gradient.flatten().square().sum());
        let mut squares: Vec<_> = self.gradients()?.into_iter().map(square).collect();
        if let Some(sharding) = &self.stepper.sharding
            && squares.iter().any(|(path, _)| sharding.has(path))
        {
            // This checks that the hook is one that all ranks reach.
            self.ranks()?;
            sharding.sum_over_shards(&mut squares)?;
        }
        Ok(squares.into_iter().map(|(path, square)| (path, square.sqrt())).collect())
    }

    /// Replaces each of the [`gradients`](Self::gradients) by what `edit` makes of it and its
    /// path. In `on_before_optimizer_step`, all ranks must edit alike.
    ///
    /// ```
    /// # fn hook(context: &mut nilas_core::Context) -> nilas_core::Result<()> {
    /// context.edit_gradients(|path, gradient| {
    ///     let factor = if path.starts_with("backbone.") { 0.1 } else { 1.0 };
    ///     Ok(gradient.map_flat(|values| values * factor))
    /// })
    /// # }
    /// ```
    pub fn edit_gradients(
        &mut self,
        edit: impl FnMut(&str, AnyTensor) -> Result<AnyTensor>,
    ) -> Result<()> {
        self.check_has_gradients()?;
        self.stepper.edit_gradients(edit)
    }

    fn check_has_gradients(&self) -> Result<()> {
        if self.stepper.is_manual() {
            ensure!(
                self.metrics.scope == Scope::TrainBatch && self.position.loss.is_none(),
                "with manual optimization, gradients are there in training_step, between backward \
                 and step"
            );
        } else {
            let place = self.position.operation.0;
            ensure!(
                place == "on_before_optimizer_step",
                "gradients are there in on_before_optimizer_step, not in {place}"
            );
        }
        Ok(())
    }
}
