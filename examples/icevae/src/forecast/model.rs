//! The two networks, and the folder that holds them with their autoencoder.

use std::ops::Range;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use burn::tensor::{DType, FloatDType};
use ndarray::Array4;
use nilas_models::{DataCard, DataOptions, IceVae, Series};
use nilas_trainer::Accelerator;
use nilas_trainer::core::{AnyTensor, Error, Result, Weights, ensure, files};
use nilas_trainer::data::into_data;

use super::Record;
use super::design::{Card, Design, Scales};
use super::diffusion::Denoiser;
use super::network::{Network, Shape};
use super::windows::{Windows, count_planes};
use crate::data::{check_channels, open_for_model};

const WEIGHTS: &str = "weights.safetensors";
const AUTOENCODER: &str = "autoencoder";
/// The fields that the autoencoder takes, or gives, at once.
pub const FIELDS_AT_ONCE: usize = 8;

#[derive(Module, Debug)]
pub struct Networks {
    regression: Network,
    pub denoiser: Denoiser,
}

impl Scales {
    /// What the regression counts differences in.
    pub fn unit(self) -> f32 {
        2.0 * self.error
    }
}

impl Networks {
    pub fn new(design: &Design, autoencoder: &IceVae, device: &Device) -> Self {
        let regression = Shape {
            inputs: count_planes(design, autoencoder.config().in_channels),
            outputs: 2 * design.pred_length,
            phases: 1,
            width: design.width,
            blocks: design.blocks,
        };
        let denoiser = Denoiser::new(design, autoencoder.config().z_dim, device);
        Self { regression: regression.init(device), denoiser }
    }

    /// What to add to the baseline at each lead, in the planes' unit.
    pub fn correction(&self, planes: Tensor<4>, season: Tensor<1>) -> Tensor<4> {
        let output = self.regression.forward(planes.clone(), season.unsqueeze_dim(1));
        let leads = output.dims()[1] / 2;
        // Much of it is a share of the latest departure, and the share is easier to learn than the product.
        output.clone().narrow(1, 0, leads) + output.narrow(1, leads, leads) * planes.narrow(1, 0, 1)
    }
}

/// The means of these dates' latents, `[dates, channels, rows, columns]`. Each date is encoded alone, as a
/// clip's first is, so its latent serves every window that has it.
pub fn encode(autoencoder: &IceVae, series: &Series, dates: Range<usize>) -> Result<Array4<f32>> {
    let device = autoencoder.devices().remove(0);
    let config = autoencoder.config();
    let [rows, columns] = series.size().map(|len| len.div_ceil(config.compression()[1]));
    let mut values = Vec::new();
    for first in dates.clone().step_by(FIELDS_AT_ONCE) {
        let fields = series.window(first, FIELDS_AT_ONCE.min(dates.end - first), false)?;
        let fields = Tensor::<4>::from_data(into_data(fields), (&device, DType::F32));
        let latents = autoencoder.encode(fields.swap_dims(0, 1).unsqueeze_dim(2))?.mu;
        values.extend(AnyTensor::from(latents).into_vec()?);
    }
    ensure!(values.iter().all(|value| value.is_finite()), "the autoencoder gives NaN or infinity");
    Array4::from_shape_vec([dates.len(), config.z_dim, rows, columns], values)
        .map_err(Error::failed)
}

/// A trained forecaster, with the data that it is to start from.
pub struct Forecaster {
    pub card: Card,
    pub data_card: DataCard,
    pub windows: Windows,
    pub(super) networks: Networks,
    pub(super) autoencoder: IceVae,
    pub(super) device: Device,
    /// Decoding the members is most of the work.
    pub(super) decoder_dtype: FloatDType,
}

/// The model in a folder that `icevae train` wrote, and data as it was shown them.
pub fn open_autoencoder(
    folder: &Path,
    data: &[PathBuf],
    options: &DataOptions,
    device: &Device,
) -> Result<(IceVae, Series, DataCard)> {
    let autoencoder = IceVae::load(folder, device)?;
    let (series, card) = open_for_model(folder, data, options, None)?;
    let card = card.ok_or_else(|| {
        Error::invalid(format!("{} has no data.json; icevae train writes one", folder.display()))
    })?;
    check_channels(&autoencoder, &series)?;
    ensure!(
        series.has_real_dates(),
        "a forecast needs the season, and the data has no dates; give its --first_date"
    );
    Ok((autoencoder, series, card))
}

pub fn save(
    folder: &Path,
    card: &Card,
    networks: &Networks,
    autoencoder: &IceVae,
    data_card: &DataCard,
) -> Result<()> {
    data_card.save(&folder.join(AUTOENCODER))?;
    autoencoder.save(folder.join(AUTOENCODER))?;
    files::write_tensors(&folder.join(WEIGHTS), &Weights::of(networks).to_data()?, &[])?;
    card.save(folder)
}

impl Forecaster {
    pub fn open(
        folder: &Path,
        data: &[PathBuf],
        options: &DataOptions,
        accelerator: Accelerator,
    ) -> Result<Self> {
        let card = Card::load(folder)?;
        let device = accelerator.device()?;
        let (autoencoder, series, data_card) =
            open_autoencoder(&folder.join(AUTOENCODER), data, options, &device)?;
        card.design.check(series.step())?;
        ensure!(
            card.channel < series.channels(),
            "it forecasts channel {}, and the data has {}",
            card.channel,
            series.channels()
        );
        let mut networks = Networks::new(&card.design, &autoencoder, &device);
        let path = folder.join(WEIGHTS);
        Weights::load(&mut networks, files::read_tensors(&path)?.tensors)
            .map_err(|cause| Error::reading(&path, cause))?;
        let windows = Windows::new(Record { series, channel: card.channel }, card.design.clone());
        let decoder_dtype =
            if device == Device::flex() { FloatDType::F32 } else { FloatDType::F16 };
        Ok(Self { card, data_card, windows, networks, autoencoder, device, decoder_dtype })
    }
}
