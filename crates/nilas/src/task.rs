//! The steps of an imported model.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Tensor;
use nilas_pytorch::{Program, Value};
use nilas_trainer::prelude::*;

use crate::objective::Outcome;
use crate::optimization::optimization;
use crate::predictions::Prediction;
use crate::settings::Settings;

#[derive(Module, Debug)]
pub struct Imported {
    pub model: Program,
    #[module(skip)]
    pub settings: Arc<Settings>,
}

impl Imported {
    /// A batch has the model's inputs, and then the target if a stock loss or a metric needs one.
    fn forward(&self, mut batch: Vec<Value>) -> Result<Outcome<'_>> {
        let mut rest = batch.split_off(self.model.inputs().len()).into_iter();
        let (target, mixed) = (rest.next(), rest.next().zip(rest.next()));
        Ok(Outcome { settings: &self.settings, outputs: self.model.forward(batch)?, target, mixed })
    }

    /// Logs the loss and the model's other scalars, and returns the loss.
    fn log(outcome: &Outcome, prefix: &str, context: &mut Context) -> Result<Tensor<1>> {
        let loss = outcome.loss()?;
        context.log(&format!("{prefix}loss"), &loss).prog_bar(true);
        for scalar in outcome.scalars() {
            let (name, value) = scalar?;
            context.log(&format!("{prefix}{name}"), value);
        }
        Ok(loss)
    }

    fn evaluate(&self, batch: Vec<Value>, prefix: &str, context: &mut Context) -> Result<()> {
        let outcome = self.forward(batch)?;
        Self::log(&outcome, prefix, context)?;
        for &metric in &self.settings.metrics {
            context
                .log(&format!("{prefix}{}", metric.name()), outcome.metric(metric)?)
                .prog_bar(true);
        }
        Ok(())
    }
}

impl Task for Imported {
    type Batch = Vec<Value>;

    fn training_step(&mut self, batch: Vec<Value>, context: &mut Context) -> Result<Tensor<1>> {
        Self::log(&self.forward(batch)?, "", context)
    }

    fn validation_step(&mut self, batch: Vec<Value>, context: &mut Context) -> Result<()> {
        self.evaluate(batch, "val_", context)
    }

    fn test_step(&mut self, batch: Vec<Value>, context: &mut Context) -> Result<()> {
        self.evaluate(batch, "test_", context)
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        optimization(&self.settings)
    }
}

impl Predict for Imported {
    type Prediction = Prediction;

    fn predict_step(&mut self, batch: Vec<Value>, context: &mut Context) -> Result<Prediction> {
        Prediction::of(self.forward(batch)?.outputs, context.batch_size())
    }
}
