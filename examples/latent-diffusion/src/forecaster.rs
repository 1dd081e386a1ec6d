//! The task: diffusion over how a frozen autoencoder's latent will differ from that of persistence.
//!
//! The encoder is causal, so a clip's first latent frames depend on its past days alone. At the noise
//! level `a`, a change `x` and noise `e` mix to `x·cos a + e·sin a`, and the network predicts the
//! velocity `e·cos a − x·sin a`.

use std::f32::consts::FRAC_PI_2;

use burn::prelude::*;
use burn::tensor::{DType, TensorData};
use nilas_models::{Clips, IceVae, Variable};
use nilas_trainer::prelude::*;
use serde::Serialize;

use crate::denoiser::Denoiser;

#[derive(Clone, Debug, Serialize, clap::Args)]
#[command(rename_all = "snake_case")]
pub struct Settings {
    /// The days that a forecast starts from.
    #[arg(long, default_value_t = 5)]
    pub input_length: u16,
    /// The days that it reaches ahead.
    #[arg(long, default_value_t = 4)]
    pub pred_length: u16,
    /// The denoiser's channels.
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=2048))]
    pub width: u16,
    /// The peak of the one-cycle schedule.
    #[arg(long, default_value_t = 2e-3)]
    pub learning_rate: f64,
    /// The steps from noise to a sample.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    #[serde(skip)]
    pub sampling_steps: u16,
    /// The samples whose mean is the forecast.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    #[serde(skip)]
    pub members: u16,
}

#[derive(Module, Debug)]
pub struct Forecaster {
    denoiser: Denoiser,
    /// No part of the module, so it is neither trained, averaged nor saved.
    #[module(skip)]
    autoencoder: IceVae,
    #[module(skip)]
    settings: Settings,
    /// The root mean squares of a latent, and of its change.
    #[module(skip)]
    spreads: [f32; 2],
    /// The channel that is judged, and what it holds.
    #[module(skip)]
    judged: (usize, Variable),
}

/// Frames join the channels.
fn as_planes(latent: Tensor<5>) -> Tensor<4> {
    latent.flatten(1, 2)
}

impl Forecaster {
    pub fn new(
        autoencoder: IceVae,
        settings: Settings,
        training: &Clips,
        device: &Device,
    ) -> Result<Self> {
        const SAMPLED_CLIPS: usize = 8;
        let each = autoencoder.config().compression()[0];
        let z_dim = autoencoder.config().z_dim;
        let frames = [
            1 + usize::from(settings.input_length - 1) / each,
            usize::from(settings.pred_length) / each,
        ];
        let channel = training.series().concentration().unwrap_or(0);
        let denoiser =
            Denoiser::new(z_dim * frames[0], z_dim * frames[1], settings.width.into(), device);
        let judged = (channel, training.series().variables()[channel].clone());
        let mut task = Self { denoiser, autoencoder, settings, spreads: [1.0; 2], judged };
        let mut squares = [0.0; 2];
        for index in (0..SAMPLED_CLIPS).map(|number| number * training.len() / SAMPLED_CLIPS) {
            let (past, change) = task.latents(task.split(training.tensor(index, device)?).0)?;
            for (sum, latent) in squares.iter_mut().zip([past, change]) {
                *sum += latent.square().mean().into_scalar::<f32>();
            }
        }
        task.spreads = squares.map(|sum| (sum / SAMPLED_CLIPS as f32).sqrt().max(1e-6));
        Ok(task)
    }

    /// The values, and their masks.
    fn split(&self, clip: Tensor<5>) -> (Tensor<5>, Tensor<5>) {
        let clip = clip.without_autodiff();
        let channels = self.autoencoder.config().in_channels;
        (clip.clone().narrow(1, 0, channels), clip.narrow(1, channels, channels))
    }

    fn future_frames(&self) -> usize {
        usize::from(self.settings.pred_length) / self.autoencoder.config().compression()[0]
    }

    /// The latent of a clip in which the last of the known days stays as it is.
    fn persistence(&self, clip: Tensor<5>) -> Result<Tensor<5>> {
        let known = usize::from(self.settings.input_length);
        let still =
            clip.clone().narrow(2, known - 1, 1).repeat_dim(2, self.settings.pred_length.into());
        Ok(self.autoencoder.encode(Tensor::cat(vec![clip.narrow(2, 0, known), still], 2))?.mu)
    }

    /// The past's frames, and the future's.
    fn divide(&self, latent: Tensor<5>) -> (Tensor<5>, Tensor<5>) {
        let past = latent.dims()[2] - self.future_frames();
        (latent.clone().narrow(2, 0, past), latent.narrow(2, past, self.future_frames()))
    }

    /// The past's latent, and how the future's differs from that of persistence.
    fn latents(&self, clip: Tensor<5>) -> Result<(Tensor<5>, Tensor<5>)> {
        let (past, still) = self.divide(self.persistence(clip.clone())?);
        Ok((past, self.divide(self.autoencoder.encode(clip)?.mu).1 - still))
    }

    fn loss(&self, batch: <Self as Task>::Batch, seed: Seed, device: &Device) -> Result<Tensor<1>> {
        let (clip, season) = batch;
        let mut rng = seed.rng();
        let (past, change) = self.latents(self.split(clip).0)?;
        let tracked = |latent: Tensor<5>, spread: f32| {
            let planes = as_planes(latent / spread);
            if device.is_autodiff() { planes.autodiff() } else { planes }
        };
        let past = tracked(past, self.spreads[0]);
        let change = tracked(change, self.spreads[1]);
        let [batch, ..] = change.dims();
        let noise = rng.normal_tensor(change.dims(), device);
        let angles =
            TensorData::new((0..batch).map(|_| FRAC_PI_2 * rng.uniform()).collect(), [batch]);
        let angle = Tensor::<1>::from_data(angles, (device, DType::F32));
        let cos = angle.clone().cos().reshape([batch, 1, 1, 1]);
        let sin = angle.clone().sin().reshape([batch, 1, 1, 1]);
        let noisy = change.clone() * cos.clone() + noise.clone() * sin.clone();
        Ok(loss::mse(self.denoiser.forward(noisy, past, angle, season), noise * cos - change * sin))
    }

    /// One change, by DDIM.
    fn sample(&self, past: &Tensor<5>, season: &Tensor<1>, seed: Seed) -> Tensor<5> {
        let [batch, channels, _, rows, columns] = past.dims();
        let frames = self.future_frames();
        let past = as_planes(past.clone() / self.spreads[0]);
        let steps = self.settings.sampling_steps;
        let noise =
            seed.rng().normal_tensor([batch, channels * frames, rows, columns], &past.device());
        let stride = FRAC_PI_2 / f32::from(steps);
        let change = (1..=steps).rev().fold(noise, |x, step| {
            let angle = season.zeros_like() + stride * f32::from(step);
            x.clone() * stride.cos()
                - self.denoiser.forward(x, past.clone(), angle, season.clone()) * stride.sin()
        });
        change.reshape([batch, channels, frames, rows, columns]) * self.spreads[1]
    }

    /// The days after `past`, scaled as it is. The decoded change is added to the last observed day,
    /// which keeps the autoencoder's own error out of it.
    pub fn forecast(&self, past: Tensor<5>, season: Tensor<1>, seed: Seed) -> Result<Tensor<5>> {
        let [_, _, days, rows, columns] = past.dims();
        let members = self.settings.members;
        let (latent, still) = self.divide(self.persistence(past.clone())?);
        let decode = |future: Tensor<5>| -> Result<_> {
            let clip = self.autoencoder.decode(Tensor::cat(vec![latent.clone(), future], 2))?;
            Ok(clip.slice(s![.., .., days.., ..rows, ..columns]))
        };
        let mut forecast = past.narrow(2, days - 1, 1) - decode(still.clone())?;
        for member in 0..members {
            let change = self.sample(&latent, &season, seed.derive("member", member.into()));
            forecast = forecast + decode(still.clone() + change)? / f32::from(members);
        }
        let (channel, variable) = &self.judged;
        Ok(match variable.full_cover {
            None => forecast,
            Some(_) => {
                let [none, all] = [0.0, 1.0].map(|cover| {
                    (cover - variable.unscale(0.0))
                        / (variable.unscale(1.0) - variable.unscale(0.0))
                });
                let ice = forecast.clone().narrow(1, *channel, 1).clamp(none, all);
                forecast.slice_assign(s![.., *channel..channel + 1], ice)
            }
        })
    }
}

impl Task for Forecaster {
    type Batch = (Tensor<5>, Tensor<1>);

    fn training_step(&mut self, batch: Self::Batch, context: &mut Context) -> Result<Tensor<1>> {
        let loss = self.loss(batch, context.seed(), context.device())?;
        context.log("loss", &loss).prog_bar(true);
        Ok(loss)
    }

    fn validation_step(&mut self, batch: Self::Batch, context: &mut Context) -> Result<()> {
        // The same noise in each epoch, so that their losses can be compared.
        let number = context.batch_idx() * context.world_size() + context.rank();
        let loss = self.loss(batch, Seed(number as u64), context.device())?;
        context.log("val_loss", loss).prog_bar(true);
        Ok(())
    }

    /// Errors over the cells that are valid on both the last known day and the forecast one.
    fn test_step(&mut self, (clip, season): Self::Batch, context: &mut Context) -> Result<()> {
        let (values, mask) = self.split(clip);
        let known = usize::from(self.settings.input_length);
        let (channel, variable) = &self.judged;
        let ahead = usize::from(self.settings.pred_length);
        let days = |all: &Tensor<5>, first, count| {
            all.clone().narrow(1, *channel, 1).narrow(2, first, count)
        };
        let truth = days(&values, known, ahead);
        let mask = days(&mask, known, ahead) * days(&mask, known - 1, 1);
        let forecast = self.forecast(values.clone().narrow(2, 0, known), season, context.seed())?;
        for (name, guess) in
            [("forecast", days(&forecast, 0, ahead)), ("persistence", days(&values, known - 1, 1))]
        {
            let error = (guess - truth.clone())
                * mask.clone()
                * (variable.unscale(1.0) - variable.unscale(0.0));
            let cells = mask.clone().sum().clamp_min(1.0);
            context.log(&format!("{name}_mae"), error.clone().abs().sum() / cells.clone());
            context.log(&format!("{name}_mse"), error.square().sum() / cells);
        }
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        let rate = self.settings.learning_rate;
        Ok(Optimization::new(AdamW::new(rate)).schedule(OneCycle::new(rate)))
    }

    fn hyperparameters(&self) -> serde_json::Value {
        serde_json::to_value(&self.settings).unwrap_or_default()
    }
}
