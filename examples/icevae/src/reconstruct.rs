//! `icevae reconstruct`.

use std::path::PathBuf;

use burn::tensor::{DType, Tensor};
use clap::Args;
use nilas_models::IceVae;
use nilas_trainer::Accelerator;
use nilas_trainer::core::{AnyTensor, Result};

use crate::npy;

#[derive(Args)]
pub struct Flags {
    /// A model folder, saved by Nilas or by diffusers.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// float32 [batch, channels, days, rows, columns], scaled as the model sees it.
    #[arg(long, value_name = "CLIP.npy")]
    input: PathBuf,
    /// Receives the reconstruction, with z = mu and no clamping.
    #[arg(long, value_name = "OUT.npy")]
    output: PathBuf,
    /// auto, cpu or cuda.
    #[arg(long, default_value = "auto")]
    accelerator: Accelerator,
}

pub fn reconstruct(flags: &Flags) -> Result<()> {
    let (clip, device) = (npy::read(&flags.input)?, flags.accelerator.device()?);
    let model = IceVae::load(&flags.model, &device)?;
    let recon = model.reconstruct(Tensor::from_data(clip, (&device, DType::F32)))?;
    npy::write(&flags.output, recon.dims(), &AnyTensor::from(recon).into_vec()?)
}
