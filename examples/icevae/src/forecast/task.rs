//! How the two networks are trained: side by side, each on a loss of its own.

use std::sync::Arc;

use burn::prelude::*;
use ndarray::{Array3, Array4, Zip, s};
use nilas_trainer::prelude::*;
use serde_json::Value;

use super::design::Scales;
use super::diffusion::KNOWN_LATENTS;
use super::model::Networks;
use super::windows::Windows;

/// A record with the latent of each of its dates from the `first_latent`-th on.
pub struct Encoded {
    pub windows: Windows,
    pub latents: Array4<f32>,
    pub first_latent: usize,
}

impl Encoded {
    /// The last known latents, and how the later ones differ from the last.
    fn latents(&self, start: usize) -> (Array4<f32>, Array4<f32>) {
        let design = &self.windows.design;
        let next = start + 1 - self.first_latent;
        let dates = |first: usize, end: usize| self.latents.slice(s![first..end, .., .., ..]);
        let known = dates(next - KNOWN_LATENTS.min(design.input_length), next);
        (known.to_owned(), &dates(next, next + design.pred_length) - &dates(next - 1, next))
    }

    /// Measured on some of these starts.
    pub fn scales(&self, starts: &[usize]) -> Result<Scales> {
        const SAMPLED: usize = 32;
        let mut sums = [(0.0, 0.0); 3];
        for &start in starts.iter().step_by(starts.len().div_ceil(SAMPLED)) {
            let error = self.windows.truth(start)? - self.windows.at(start)?.baseline;
            let (known, change) = self.latents(start);
            for ((sum, count), values) in
                sums.iter_mut().zip([error.into_dyn(), known.into_dyn(), change.into_dyn()])
            {
                for value in values.iter().filter(|value| !value.is_nan()) {
                    *sum += f64::from(*value).powi(2);
                    *count += 1.0;
                }
            }
        }
        // A record that never changes has no scale, and any will do.
        let [error, latent, change] =
            sums.map(|(sum, count): (f64, f64)| ((sum / count).sqrt() as f32).max(1e-6));
        Ok(Scales { error, latent, change })
    }
}

pub struct Samples {
    pub encoded: Arc<Encoded>,
    pub starts: Vec<usize>,
    pub scales: Scales,
    /// Of the record's fields.
    pub checksum: Option<u64>,
}

impl Dataset for Samples {
    /// The planes and the season; the baseline's error and its mask; the known latents and their change.
    type Sample = ((Array3<f32>, f32), (Array3<f32>, Array3<f32>), (Array4<f32>, Array4<f32>));

    fn len(&self) -> usize {
        self.starts.len()
    }

    fn identity(&self) -> String {
        let dates = self.encoded.windows.record.series.dates();
        let [first, last] = [0, self.len() - 1].map(|place| dates[self.starts[place]]);
        format!("forecasts from {first} to {last}")
    }

    fn checksum(&self) -> Result<Option<u64>> {
        Ok(self.checksum)
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Self::Sample> {
        let (start, unit) = (self.starts[index], self.scales.unit());
        let window = self.encoded.windows.at(start)?;
        let mut error = (self.encoded.windows.truth(start)? - &window.baseline) / unit;
        let mut mask = Array3::ones(error.raw_dim());
        Zip::from(&mut error).and(&mut mask).and_broadcast(&window.last).for_each(
            |error, mask, last| {
                if error.is_nan() || last.is_nan() {
                    (*error, *mask) = (0.0, 0.0);
                }
            },
        );
        let (known, change) = self.encoded.latents(start);
        Ok((
            (window.planes(unit)?, window.season),
            (error, mask),
            (known / self.scales.latent, change / self.scales.change),
        ))
    }
}

#[derive(Module, Debug)]
pub struct ForecastTask {
    pub networks: Networks,
    #[module(skip)]
    pub learning_rate: f64,
    /// The square of the regression's unit, in the variable's own.
    #[module(skip)]
    pub squared_unit: f32,
    #[module(skip)]
    pub hyperparameters: Value,
}

impl ForecastTask {
    /// The mean squared errors of the regression and of its baseline, and the denoiser's loss.
    fn losses(&self, batch: <Self as Task>::Batch, seed: Seed) -> [Tensor<1>; 3] {
        let ((planes, season), (error, mask), (known, change)) = batch;
        let mean_square = |error: Tensor<4>| {
            (error.square() * mask.clone()).sum() / mask.clone().sum().clamp_min(1.0)
        };
        [
            mean_square(self.networks.correction(planes, season.clone()) - error.clone()),
            mean_square(error),
            self.networks.denoiser.loss(known.flatten(1, 2), change.flatten(1, 2), season, seed),
        ]
    }
}

impl Task for ForecastTask {
    type Batch = ((Tensor<4>, Tensor<1>), (Tensor<4>, Tensor<4>), (Tensor<5>, Tensor<5>));

    fn training_step(&mut self, batch: Self::Batch, context: &mut Context) -> Result<Tensor<1>> {
        let [regression, _, diffusion] = self.losses(batch, context.seed());
        context.log("mse", regression.clone() * self.squared_unit).prog_bar(true);
        context.log("diffusion_loss", &diffusion).prog_bar(true);
        Ok(regression + diffusion)
    }

    fn validation_step(&mut self, batch: Self::Batch, context: &mut Context) -> Result<()> {
        // The same noise each time, so that the losses can be compared.
        let number = context.batch_idx() * context.world_size() + context.rank();
        let [regression, baseline, diffusion] = self.losses(batch, Seed(number as u64));
        context.log("val_mse", regression * self.squared_unit).prog_bar(true);
        context.log("val_baseline_mse", baseline * self.squared_unit);
        context.log("val_diffusion_loss", diffusion);
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        let rate = self.learning_rate;
        Ok(Optimization::new(AdamW::new(rate)).schedule(OneCycle::new(rate)))
    }

    fn hyperparameters(&self) -> Value {
        self.hyperparameters.clone()
    }
}
