//! From a start date to an ensemble.

use burn::prelude::*;
use burn::tensor::DType;
use ndarray::{Array3, Array4, Axis, s};
use nilas_models::Ensemble;
use nilas_trainer::core::{AnyTensor, Error, Result, Seed, ensure};
use nilas_trainer::data::into_data;
use nilas_trainer::precision::autocast;
use rayon::prelude::*;

use super::Forecaster;
use super::diffusion::KNOWN_LATENTS;
use super::model::{FIELDS_AT_ONCE, encode};
use super::windows::Window;

/// The members that are sampled at once.
const MEMBERS_AT_ONCE: usize = 16;
const MAX_VALUES: usize = 1 << 29;

#[derive(clap::Args)]
#[command(rename_all = "snake_case")]
pub struct EnsembleFlags {
    /// The ensemble's size.
    #[arg(long, default_value_t = 16, value_name = "N", value_parser = clap::value_parser!(u16).range(2..=1024))]
    pub members: u16,
    /// The steps from noise to a member.
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    sampling_steps: u16,
    /// With the start date, it decides the members' noise.
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
}

/// Shifts a cell's members until their mean is `mean`, and for concentration keeps them from 0 to 1.
fn centre(members: &mut [f32], mean: f32, is_concentration: bool) {
    const HALVINGS: usize = 26;
    let count = members.len() as f32;
    if mean.is_nan() || (is_concentration && !(mean > 0.0 && mean < 1.0)) {
        return members.fill(mean.clamp(0.0, 1.0));
    }
    let shift = mean - members.iter().sum::<f32>() / count;
    members.iter_mut().for_each(|member| *member += shift);
    if !is_concentration || members.iter().all(|member| (0.0..=1.0).contains(member)) {
        return;
    }
    // Clamping moves the mean, so the shift that undoes that is found by bisection.
    let reach = members.iter().fold(0.0, |reach: f32, member| reach.max((member - mean).abs()));
    let [mut low, mut high] = [-reach, reach];
    for _ in 0..HALVINGS {
        let middle = (low + high) / 2.0;
        let sum: f32 = members.iter().map(|member| (member + middle).clamp(0.0, 1.0)).sum();
        *(if sum < mean * count { &mut low } else { &mut high }) = middle;
    }
    members.iter_mut().for_each(|member| *member = (*member + high).clamp(0.0, 1.0));
}

impl Forecaster {
    /// The forecast from the `start`-th date of its record.
    pub fn ensemble(&self, start: usize, flags: &EnsembleFlags) -> Result<Ensemble> {
        let record = &self.windows.record;
        let (date, variable) = (record.series.dates()[start], record.variable());
        let window = self.windows.at(start)?;
        ensure!(
            window.last.iter().any(|cell| !cell.is_nan()),
            "{} has no valid cell up to {date} on the model's grid",
            variable.name
        );
        let count = usize::from(flags.members);
        ensure!(
            window.baseline.len() * count <= MAX_VALUES,
            "{count} members of the shape {:?} are above the limit of 2^29 values",
            window.baseline.shape()
        );
        let season = Tensor::<1>::from_data([window.season], (&self.device, DType::F32));
        let mean = self.mean(&window, season.clone())?;
        let mut members = self.decoded(start, season, flags)?;
        ensure!(
            mean.iter().chain(&members).all(|value| value.is_finite()),
            "the forecaster gives NaN or infinity from {date}"
        );
        let known = window.last.iter().cycle();
        let means = mean
            .iter()
            .zip(known)
            .map(|(mean, last)| if last.is_nan() { f32::NAN } else { variable.unscale(*mean) });
        members.par_chunks_mut(count).zip(Vec::from_iter(means)).for_each(|(cell, mean)| {
            cell.iter_mut().for_each(|member| *member = variable.unscale(*member));
            centre(cell, mean, variable.full_cover.is_some());
        });
        let (leads, rows, columns) = mean.dim();
        Ensemble::new(
            date,
            Array4::from_shape_vec([leads, rows, columns, count], members)
                .map_err(Error::failed)?,
        )
    }

    fn mean(&self, window: &Window, season: Tensor<1>) -> Result<Array3<f32>> {
        let unit = self.card.scales.unit();
        let planes = into_data(window.planes(unit)?.insert_axis(Axis(0)));
        let correction =
            self.networks.correction(Tensor::from_data(planes, (&self.device, DType::F32)), season);
        let correction = AnyTensor::from(correction * unit).into_vec()?;
        Ok(Array3::from_shape_vec(window.baseline.raw_dim(), correction).map_err(Error::failed)?
            + &window.baseline)
    }

    /// The sampled latents' fields, as the values of `[leads, rows, columns, members]`.
    fn decoded(&self, start: usize, season: Tensor<1>, flags: &EnsembleFlags) -> Result<Vec<f32>> {
        let (design, scales, series) =
            (&self.card.design, self.card.scales, &self.windows.record.series);
        let [rows, columns] = series.size();
        let first = start + 1 - KNOWN_LATENTS.min(design.input_length);
        let latents = encode(&self.autoencoder, series, first..start + 1)?;
        let on_device =
            |latents| Tensor::<4>::from_data(into_data(latents), (&self.device, DType::F32));
        let last = on_device(latents.slice(s![-1.., .., .., ..]).to_owned());
        let [_, z_dim, height, width] = last.dims();
        let known = on_device(latents / scales.latent).flatten::<3>(0, 1).unsqueeze_dim(0);
        let seed = Seed(flags.seed).derive(&series.dates()[start].to_string(), 0);
        let seeds: Vec<_> =
            (0..flags.members).map(|member| seed.derive("member", member.into())).collect();
        let mut fields = Vec::new();
        for seeds in seeds.chunks(MEMBERS_AT_ONCE) {
            let change = self.networks.denoiser.sample(
                known.clone(),
                season.clone(),
                seeds,
                flags.sampling_steps,
            );
            let count = seeds.len() * design.pred_length;
            let latents =
                change.reshape([count, z_dim, height, width]) * scales.change + last.clone();
            for latents in latents.split(FIELDS_AT_ONCE, 0) {
                let decoded = autocast(self.decoder_dtype, || {
                    self.autoencoder.decode(latents.unsqueeze_dim(2))
                })?;
                fields.push(
                    decoded
                        .narrow(1, self.card.channel, 1)
                        .narrow(3, 0, rows)
                        .narrow(4, 0, columns),
                );
            }
        }
        let fields =
            Tensor::cat(fields, 0).reshape([seeds.len(), design.pred_length, rows, columns]);
        Ok(AnyTensor::from(fields.permute([1, 2, 3, 0])).into_vec()?)
    }
}
