//! A small run that a test can hold at any step.

use std::path::Path;

use burn::module::Param;
use burn::prelude::*;
use nilas_tests::wait_until;
use nilas_trainer::TrainerBuilder;
use nilas_trainer::core::{FixedBatches, Histogram};
use nilas_trainer::prelude::*;
use serde_json::{Value, json};

use crate::server::PATIENCE;

pub const STEPS_AN_EPOCH: u64 = 4;

#[derive(Module, Debug)]
pub struct Descent {
    pub weight: Param<Tensor<1>>,
    /// Makes the checkpoints large. It is a matrix, so that it can be sharded.
    pub ballast: Param<Tensor<2>>,
}

impl Descent {
    pub fn new(ballast: usize, device: &Device) -> Self {
        let ballast = Seed(1).rng().normal_tensor([ballast, 1], device);
        Self {
            weight: Param::from_tensor(Tensor::ones([1], device)),
            ballast: Param::from_tensor(ballast).freeze(),
        }
    }
}

impl Task for Descent {
    type Batch = f32;

    fn training_step(&mut self, target: f32, context: &mut Context) -> Result<Tensor<1>> {
        let step = context.progress().global_step;
        if Path::new(&format!("hold-{step}")).exists() {
            std::fs::write(format!("held-{step}"), "")?;
            assert!(wait_until(PATIENCE, || !Path::new(&format!("hold-{step}")).exists()));
        }
        let loss = (self.weight.val() - target).square();
        context.log("loss", &loss);
        if step == 9 {
            (0..1200).for_each(|index| _ = context.log(&format!("wide/{index}"), f64::from(index)));
            context.log("top@5", f64::NAN);
            context.log_image("picture", Image::grey(2, &[0.0, 0.5, 0.5, 1.0])?);
            context.log_text("answer", "*één*\n<b>");
            context.log_histogram("spread", Histogram::of(&[1.0, 1.0, 3.0])?);
        }
        Ok(loss)
    }

    fn validation_step(&mut self, target: f32, context: &mut Context) -> Result<()> {
        context.log("val_loss", (self.weight.val() - target).square());
        Ok(())
    }

    fn hyperparameters(&self) -> Value {
        json!({ "name": "o'clock, \"quoted\"", "many": Value::from_iter((0..130).map(|index| (format!("p{index}"), index))) })
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.1)))
    }
}

pub fn batches() -> FixedBatches<f32> {
    FixedBatches::new((0..STEPS_AN_EPOCH).map(|target| (target as f32, 1)))
}

pub fn builder() -> TrainerBuilder<Descent> {
    let builder = Trainer::builder().accelerator(Accelerator::Cpu).log_every_n_steps(1);
    builder.enable_progress_bar(false).enable_model_summary(false)
}

/// Has a run in this folder wait when it comes to `step`.
pub struct Hold(u64);

impl Hold {
    pub fn at(step: u64) -> std::io::Result<Self> {
        std::fs::write(format!("hold-{step}"), "").map(|()| Self(step))
    }

    #[track_caller]
    pub fn wait_for_the_run(&self) {
        let held = format!("held-{}", self.0);
        assert!(wait_until(PATIENCE, || Path::new(&held).exists()), "the run didn't reach {held}");
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(format!("hold-{}", self.0));
    }
}
