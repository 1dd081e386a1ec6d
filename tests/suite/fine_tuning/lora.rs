use burn::module::Lora;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use nilas_core::{AdamW, Context, Optimization, Seed, Task, Weights};
use nilas_precision::{PrecisionMode, loss, widen};
use nilas_tests::{Place, Result, Suite};

use crate::support::{assert_close, quiet, values};
use crate::toy::{Batch, INPUTS, loader};

#[derive(Module, Debug)]
struct Adapted {
    layers: [Linear; 2],
}

impl Task for Adapted {
    type Batch = Batch;

    fn training_step(
        &mut self,
        (inputs, targets, _): Batch,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        let guesses = self.layers[1].forward(self.layers[0].forward(inputs).tanh());
        Ok(loss::mse(guesses.flatten::<1>(0, 1), targets))
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.01)))
    }
}

/// What training has added to the first layer's weight, with its adapter merged.
fn trained(place: Place, mode: PrecisionMode) -> Result<Vec<f32>> {
    let builder = quiet(place, 1).precision(mode).max_steps(12);
    let mut trainer = match mode {
        PrecisionMode::F16Mixed => {
            builder.loss_scaler(nilas_precision::LossScaler::default().init_scale(256.0)).build()?
        }
        _ => builder.build()?,
    };
    let device = trainer.device().clone();
    let layers = [[INPUTS, 8], [8, 1]].map(|[from, to]| LinearConfig::new(from, to).init(&device));
    let mut task = Adapted { layers }.apply_lora(Lora::new(2, 3.0));
    let mut rng = Seed(1).rng();
    let weights = Weights::of(&task);
    let seeded = weights.iter().map(|(_, weight)| {
        weight.clone().map_flat(|old| rng.normal_tensor(old.dims(), &device) * 0.3)
    });
    Weights::of(&task).replace(&mut task, seeded.collect())?;
    let [base, merged] = [task.layers[0].weight.base(), task.layers[0].weight.val()].map(values);

    trainer.fit(&mut task, &mut loader(16, 16), ())?;
    let weight = &task.layers[0].weight;
    assert_eq!(
        weight.reparameterization::<burn::module::LoraAdapter>().map(|lora| lora.scale),
        Some(1.5)
    );
    let rounding = if mode == PrecisionMode::Bf16True { 4e-3 } else { 0.0 };
    assert_close("the frozen base", &values(widen(weight.base())), &base, rounding);
    Ok(values(widen(weight.val()))
        .iter()
        .zip(merged)
        .map(|(after, before)| after - before)
        .collect())
}

fn trains_alike_in_every_precision(place: Place) -> Result<()> {
    use PrecisionMode::*;
    let expected = trained(place, F32)?;
    assert!(expected.iter().any(|change| change.abs() > 0.05));
    // Twelve steps of Adam turn a rounding of the gradient into several of the change.
    for (mode, tolerance) in [(F16Mixed, 0.02), (Bf16Mixed, 0.08), (Bf16True, 0.2)] {
        assert_close(&mode.to_string(), &trained(place, mode)?, &expected, tolerance);
    }
    if place == Place::Cpu {
        assert_close("64-true", &trained(place, F64)?, &expected, 1e-4);
    }
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.on_each_device(trains_alike_in_every_precision);
}
