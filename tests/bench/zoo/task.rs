//! What the models are trained on, and how.

use burn::prelude::*;
use nilas_trainer::core::gpu;

/// Makes a `Task` of a module with `fn loss(&self, batch) -> Tensor<1>`.
macro_rules! task {
    ($model:ty, $batch:ty) => {
        impl Task for $model {
            type Batch = $batch;

            fn training_step(&mut self, batch: $batch, context: &mut Context) -> Result<Tensor<1>> {
                let loss = self.loss(batch);
                context.log("loss", &loss);
                Ok(loss)
            }

            fn configure_optimizers(&self) -> Result<Optimization> {
                Ok(Optimization::new(AdamW::new(1e-4)))
            }
        }
    };
}
pub(crate) use task;

pub type Pictures = (Tensor<4>, Tensor<1, Int>);
pub type Tokens = (Tensor<2, Int>, Tensor<2, Int>);

pub fn on_gpu() -> bool {
    gpu::count().is_ok_and(|count| count > 0)
}
