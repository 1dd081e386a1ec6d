//! A small regression that the loop's tests train, and hooks as closures.

use std::rc::Rc;

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor, activation::tanh};
use ndarray::Array1;
use nilas_core::{
    AdamW, Callback, Context, OneCycle, Optimization, Predict, Result, Rng, Seed, Task,
};
use nilas_data::{DataLoader, Dataset};
use nilas_precision::cast;
use nilas_precision::internal::round_factor;

use crate::support::values;

pub const INPUTS: usize = 4;
pub const RATE: f64 = 0.02;

/// Inputs, targets, and each sample's index.
pub type Batch = (Tensor<2>, Tensor<1>, Tensor<1>);

/// Points with a fresh jitter each epoch.
pub struct Points(pub usize);

impl Dataset for Points {
    type Sample = (Array1<f32>, f32, f32);

    fn len(&self) -> usize {
        self.0
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<Self::Sample> {
        let mut fixed = Seed(7).derive("point", index as u64).rng();
        let point = Array1::from_shape_simple_fn(INPUTS, || fixed.normal() + 0.01 * rng.normal());
        let target = (point[0] - 0.5 * point[1]).tanh();
        Ok((point, target, index as f32))
    }
}

pub fn loader(len: usize, batch_size: usize) -> DataLoader<Points> {
    DataLoader::new(Points(len)).batch_size(batch_size)
}

#[derive(Module, Debug)]
pub struct Toy {
    pub hidden: Param<Tensor<2>>,
    pub out: Param<Tensor<2>>,
    /// Of the noise that a step draws from its seed.
    pub noise: f32,
    /// Multiplies the loss.
    pub gain: f32,
    #[module(skip)]
    pub schedule: Option<OneCycle>,
    #[module(skip)]
    pub optimization: Option<fn() -> Optimization>,
    #[module(skip)]
    pub last_indices: Vec<f32>,
}

impl Toy {
    pub fn new(device: &Device) -> Self {
        let mut rng = Seed(3).rng();
        let mut matrix =
            |dims| Param::from_tensor((rng.normal_tensor(dims, device) * 0.5).detach());
        let hidden = matrix([INPUTS, 8]);
        let out = matrix([8, 1]);
        Self {
            hidden,
            out,
            noise: 0.0,
            gain: 1.0,
            schedule: None,
            optimization: None,
            last_indices: Vec::new(),
        }
    }

    pub fn optimized_by(self, optimization: fn() -> Optimization) -> Self {
        Self { optimization: Some(optimization), ..self }
    }

    pub fn loss(&self, inputs: Tensor<2>, targets: Tensor<1>) -> Tensor<1> {
        // An uncompiled step rounds these as it does a `Linear`'s weight, so that they can overflow.
        let hidden = tanh(inputs.matmul(round_factor(self.hidden.val())));
        let guesses = hidden.matmul(round_factor(self.out.val()));
        (guesses.flatten(0, 1) - targets).square().mean() * self.gain
    }
}

impl Task for Toy {
    type Batch = Batch;

    fn training_step(
        &mut self,
        (inputs, targets, indices): Batch,
        context: &mut Context,
    ) -> Result<Tensor<1>> {
        self.last_indices = values(indices);
        let noise = cast(context.seed().rng().normal_tensor(inputs.dims(), context.device()));
        let loss = self.loss(inputs + noise * self.noise, targets);
        context.log("loss", &loss);
        Ok(loss)
    }

    fn validation_step(
        &mut self,
        (inputs, targets, indices): Batch,
        context: &mut Context,
    ) -> Result<()> {
        context.log("val_loss", self.loss(inputs, targets));
        context.log("val_count", indices.dims()[0]).reduce_fx(nilas_core::Reduction::Sum);
        context.log("val_index", indices.mean());
        Ok(())
    }

    fn test_step(&mut self, batch: Batch, context: &mut Context) -> Result<()> {
        self.validation_step(batch, context)
    }

    fn hyperparameters(&self) -> serde_json::Value {
        serde_json::json!({ "noise": self.noise })
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        let chosen =
            self.optimization.map_or_else(|| Optimization::new(AdamW::new(RATE)), |make| make());
        Ok(self.schedule.into_iter().fold(chosen, Optimization::schedule))
    }
}

impl Predict for Toy {
    type Prediction = Vec<f32>;

    fn predict_step(&mut self, (.., indices): Batch, _: &mut Context) -> Result<Vec<f32>> {
        Ok(values(indices))
    }
}

/// Calls a closure at every hook, with the hook's name.
pub struct Script<F>(pub F);

/// [`Script`], with the closure's types known.
pub fn script<T, F: FnMut(&'static str, &mut Context, &mut T)>(closure: F) -> Script<F> {
    Script(closure)
}

macro_rules! forward_hooks {
    ($($hook:ident)*) => {
        impl<T, F: FnMut(&'static str, &mut Context, &mut T)> Callback<T> for Script<F> {$(
            fn $hook(&mut self, context: &mut Context, task: &mut T) -> Result<()> {
                self.0(stringify!($hook), context, task);
                Ok(())
            }
        )*}
    };
}

forward_hooks! {
    on_fit_start on_sanity_check_start on_sanity_check_end on_train_start on_train_epoch_start
    on_train_batch_start on_before_backward on_after_backward on_before_optimizer_step
    on_train_batch_end on_step_end on_validation_start on_validation_epoch_start
    on_validation_batch_start on_validation_batch_end on_validation_epoch_end on_validation_end
    on_train_epoch_end on_train_end on_fit_end on_exception setup teardown on_update_applied
    on_test_start on_test_epoch_start on_test_batch_start on_test_batch_end on_test_epoch_end
    on_test_end on_predict_start on_predict_epoch_start on_predict_batch_start on_predict_batch_end
    on_predict_epoch_end on_predict_end
}

/// What a callback has seen, for the test to read afterwards.
pub type Notes<V> = Rc<std::cell::RefCell<Vec<V>>>;

/// A callback that notes whatever `observe` returns at one hook.
pub fn watch<T, V: 'static>(
    hook: &'static str,
    mut observe: impl FnMut(&mut Context, &mut T) -> V + 'static,
) -> (impl Callback<T> + 'static, Notes<V>)
where
    T: 'static,
{
    let notes = Notes::default();
    let shared = Rc::clone(&notes);
    let callback = script(move |name, context, task| {
        if name == hook {
            shared.borrow_mut().push(observe(context, task));
        }
    });
    (callback, notes)
}
