//! The invariant that the host doesn't wait for the device: it must get on while the GPU is held.

mod gate;

use std::rc::Rc;
use std::time::Duration;

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::optim::AdamConfig;
use burn::tensor::Tensor;
use gate::Gate;
use nilas_core::{Callback, Context, Lion, Muon, Optimization, Optimizer, Seed, Task};
use nilas_data::DataLoader;
use nilas_models::{IceVaeConfig, IceVaeTask, Series, Training};
use nilas_precision::{LossScaler, PrecisionMode};
use nilas_tests::{Need, Place, Result, Suite};

use crate::support::{quiet, values};
use crate::toy::{Batch, INPUTS, Notes, loader};

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], a_step_is_queued_while_the_gpu_stands_still);
    suite.test_with(&[Need::Gpu], a_step_with_mixed_optimizers_is_queued_too);
    suite.test_with(&[Need::Gpu], a_hook_that_reads_the_loss_does_wait);
}

/// By then the kernels are compiled and chosen, and the passes captured.
const WARM: u64 = 6;

/// Not a `Script`, whose `on_update_applied` would have each step wait.
struct Keeper {
    gate: Option<Gate>,
    notes: Notes<bool>,
    reads_loss: bool,
    patience: Duration,
}

impl<T> Callback<T> for Keeper {
    fn on_before_backward(&mut self, context: &mut Context, _: &mut T) -> nilas_core::Result<()> {
        self.notes.borrow_mut().extend(self.gate.take().map(Gate::open));
        if (WARM..WARM + 2).contains(&context.progress().global_step) {
            self.gate = Some(Gate::close(self.patience).unwrap());
        }
        Ok(())
    }

    fn on_train_batch_end(&mut self, context: &mut Context, _: &mut T) -> nilas_core::Result<()> {
        if self.reads_loss {
            values(context.loss().unwrap().clone());
        }
        Ok(())
    }
}

/// Holds the GPU from before one backward pass to before the next: through an update if one is due,
/// an upload and a forward pass. Returns, for each of four batches, whether the host got that far.
fn batches_that_ran_ahead(reads_loss: bool, patience: Duration) -> Result<Vec<bool>> {
    let notes = Notes::default();
    let keeper = Keeper { gate: None, notes: Rc::clone(&notes), reads_loss, patience };

    let mut trainer = quiet(Place::Gpu, 1)
        .precision(PrecisionMode::F16Mixed)
        .loss_scaler(LossScaler::new().init_scale(256.0))
        .accumulate_grad_batches(2)
        .gradient_clip_val(1.0)
        .max_steps(WARM + 4)
        .callback(keeper)
        .build()?;
    let mut config = IceVaeConfig::default();
    config.dim = 8;
    config.z_dim = 2;
    config.num_res_blocks = 1;
    let mut task = IceVaeTask::new(config.init(Seed(1), trainer.device())?, Training::default())?;
    let clips = Series::synthetic().resize([32, 24])?.clips(5, 1)?;
    trainer.fit(&mut task, &mut DataLoader::new(clips).num_workers(2).pin_memory(true), ())?;
    Ok(notes.take())
}

fn a_step_is_queued_while_the_gpu_stands_still() -> Result<()> {
    assert_eq!(batches_that_ran_ahead(false, Duration::from_secs(10))?, [true; 4]);
    Ok(())
}

/// Which shows that the gate does hold the GPU.
fn a_hook_that_reads_the_loss_does_wait() -> Result<()> {
    assert_eq!(batches_that_ran_ahead(true, Duration::from_secs(1))?, [false; 4]);
    Ok(())
}

#[derive(Module, Debug)]
struct TwoLayers {
    hidden: Linear,
    out: Linear,
}

impl Task for TwoLayers {
    type Batch = Batch;

    fn training_step(
        &mut self,
        (inputs, ..): Batch,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        Ok(self.out.forward(self.hidden.forward(inputs).tanh()).square().mean())
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(Lion::new(1e-3))
            .group(|path| path == "hidden.weight", Muon::new(1e-3))
            .group(|path| path == "out.weight", Optimizer::burn(AdamConfig::new().build(), 1e-3)))
    }
}

/// One of the groups has one of Burn's optimizers.
fn a_step_with_mixed_optimizers_is_queued_too() -> Result<()> {
    let notes = Notes::default();
    let patience = Duration::from_secs(10);
    let keeper = Keeper { gate: None, notes: Rc::clone(&notes), reads_loss: false, patience };
    let builder = quiet(Place::Gpu, 1).precision(PrecisionMode::F16Mixed).gradient_clip_val(1.0);
    let mut trainer = builder.max_steps(WARM + 4).callback(keeper).build()?;
    let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(trainer.device());
    let mut task = TwoLayers { hidden: linear(INPUTS, 32), out: linear(32, 1) };
    trainer.fit(&mut task, &mut loader(256, 8).num_workers(2).pin_memory(true), ())?;
    assert_eq!(notes.take(), [true; 2]);
    Ok(())
}
