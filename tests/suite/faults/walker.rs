//! A task whose results can be worked out by hand.

use burn::module::{Module, Param, ParamId};
use burn::optim::SgdConfig;
use burn::tensor::{Bool, Device, Int, Tensor};
use nilas_core::{Callback, Context, CsvLogger, LogDir, Optimization, Optimizer, Result, Task};
use nilas_data::{DataLoader, Dataset, from_fn};
use nilas_tests::Place;
use nilas_trainer::TrainerBuilder;

use crate::support::{quiet, values};
use crate::toy::script;

/// Each step takes 1 from `first`, and from `second` unless that is frozen.
#[derive(Module, Debug)]
pub struct Walker {
    pub first: Param<Tensor<1>>,
    pub second: Param<Tensor<1>>,
    pub count: Param<Tensor<1, Int>>,
    pub is_odd: Param<Tensor<1, Bool>>,
    /// The samples of the steps so far.
    #[module(skip)]
    pub seen: Vec<f32>,
    #[module(skip)]
    pub optimization: fn() -> Optimization,
    #[module(skip)]
    pub hyperparameters: serde_json::Value,
}

pub fn sgd(lr: f64) -> Optimization {
    Optimization::new(Optimizer::burn(SgdConfig::new().build(), lr))
}

pub fn scalar(value: f32, device: &Device) -> Param<Tensor<1>> {
    Param::from_tensor(Tensor::from_floats([value], device))
}

impl Walker {
    pub fn new(device: &Device) -> Self {
        Self {
            first: scalar(0.0, device),
            second: scalar(0.0, device),
            count: Param::initialized(ParamId::new(), Tensor::zeros([1], device)),
            is_odd: Param::initialized(ParamId::new(), Tensor::from_bool([false], device)),
            seen: Vec::new(),
            optimization: || sgd(1.0),
            hyperparameters: serde_json::json!({}),
        }
    }

    pub fn weights(&self) -> [f32; 2] {
        [&self.first, &self.second].map(|weight| values(weight.val())[0])
    }
}

impl Task for Walker {
    type Batch = Tensor<1>;

    fn training_step(&mut self, batch: Tensor<1>, context: &mut Context) -> Result<Tensor<1>> {
        self.seen.extend(values(batch));
        self.count = self.count.clone().map(|count| count + 1);
        self.is_odd = self.is_odd.clone().map(Tensor::bool_not);
        context.log("first", self.first.val());
        Ok(self.first.val() + self.second.val())
    }

    /// It is least after four steps.
    fn validation_step(&mut self, _: Tensor<1>, context: &mut Context) -> Result<()> {
        context.log("distance", (self.first.val() + 4.0).abs());
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok((self.optimization)())
    }

    fn hyperparameters(&self) -> serde_json::Value {
        self.hyperparameters.clone()
    }
}

/// One number to a batch, from 0.
pub fn numbers(len: usize) -> DataLoader<impl Dataset<Sample = f32>> {
    DataLoader::new(from_fn(len, |index, _| Ok(index as f32)))
}

/// A trainer that saves at each step, in `folder`.
pub fn saving<T: Task>(folder: &str) -> TrainerBuilder<T> {
    let builder =
        quiet(Place::Cpu, 1).enable_checkpointing(true).resume_interval(std::time::Duration::ZERO);
    builder.logger(CsvLogger::new(LogDir::exactly(folder)))
}

/// Panics before the step of this number, if there is one.
pub fn crash_at<T>(step: Option<u64>) -> impl Callback<T> {
    script(move |hook, context: &mut Context, _: &mut T| {
        let is_due = hook == "on_train_batch_start" && Some(context.progress().global_step) == step;
        assert!(!is_due, "a crash");
    })
}
