//! Times the trainer against a hand-written loop, on a model so small that the loop is what shows.
//! Prints one line of JSON.

use std::time::Instant;

use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use nilas_core::FixedBatches;
use nilas_trainer::prelude::*;

const STEPS: usize = 5000;
const ROUNDS: usize = 9;

#[derive(Module, Debug)]
struct Small {
    layers: [Linear; 2],
}

impl Small {
    fn loss(&self, x: Tensor<2>) -> Tensor<1> {
        (self.layers[1].forward(self.layers[0].forward(x.clone()).tanh()) - x).square().mean()
    }
}

impl Task for Small {
    type Batch = Tensor<2>;

    fn training_step(&mut self, x: Tensor<2>, context: &mut Context) -> Result<Tensor<1>> {
        let loss = self.loss(x);
        context.log("loss", &loss);
        Ok(loss)
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(Optimizer::burn(SgdConfig::new().build(), 0.01)))
    }
}

fn microseconds_a_step(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64() * 1e6 / STEPS as f64)
}

fn main() -> Result<()> {
    let mut trainer =
        Trainer::builder().accelerator(Accelerator::Cpu).max_epochs(1).barebones(true).build()?;
    let device = trainer.device().clone();
    let (x, mut times) = (Seed(0).rng().normal_tensor([8, 8], &device), [Vec::new(), Vec::new()]);
    let new =
        || Small { layers: [8, 8].map(|width| LinearConfig::new(width, width).init(&device)) };
    let mut batches = FixedBatches::new(vec![(x.clone(), 8); STEPS]);
    for _ in 0..ROUNDS {
        times[0].push(microseconds_a_step(|| trainer.fit(&mut new(), &mut batches, ()).map(drop))?);
        times[1].push(microseconds_a_step(|| {
            let (mut model, mut optimizer) = (new(), SgdConfig::new().init());
            for _ in 0..STEPS {
                let loss = model.loss(x.clone());
                let gradients = GradientsParams::from_grads(loss.backward(), &model);
                model = optimizer.step(0.01, model, gradients);
                std::hint::black_box(loss.into_scalar::<f32>());
            }
            Ok(())
        })?);
    }
    let [trainer, by_hand] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    });
    println!(r#"{{"trainer_us": {trainer:.1}, "by_hand_us": {by_hand:.1}}}"#);
    Ok(())
}
