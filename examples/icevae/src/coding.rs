//! `icevae encode`, `decode` and `reconstruct`: a chunk of days at a time, in bounded memory.

use std::ops::Range;
use std::path::PathBuf;

use burn::module::Module;
use burn::tensor::{DType, Tensor, TensorData};
use clap::Args;
use ndarray::{Array4, Axis};
use nilas_models::{Carry, IceVae, Series, npy};
use nilas_trainer::Accelerator;
use nilas_trainer::core::{AnyTensor, Error, Result, ensure};
use nilas_trainer::data::into_data;

use crate::data::{DateRange, open_for_model};
use crate::settings::Size;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Flags {
    /// A model folder, saved by Nilas or by diffusers.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// A .npy file of [batch, channels, days, rows, columns], scaled as the model sees it. To encode or
    /// reconstruct, it may also be any data that train takes.
    #[arg(long, required = true, value_name = "PATH")]
    input: Vec<PathBuf>,
    /// A .npy file gets float32 with those five axes; a latent is the mean, and nothing is clamped.
    /// A .nc file gets reconstructed data, with its dates, coordinates and units.
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// The latent frames that are computed at once. It changes the memory, and not the result.
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    chunk: u32,
    /// When decoding, the days to keep of a clip that was padded.
    #[arg(long, value_name = "N")]
    days: Option<usize>,
    /// When decoding, the rows and columns to keep. For data, the size to average it down to.
    #[arg(long, value_name = "448*304")]
    size: Option<Size>,
    /// auto, cpu or cuda.
    #[arg(long, default_value = "auto")]
    accelerator: Accelerator,
    #[command(flatten)]
    dates: DateRange,
    #[command(flatten)]
    options: nilas_models::DataOptions,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Encode,
    Decode,
    Both,
}

enum Input {
    Array(npy::Reader, PathBuf),
    Data(Series),
}

impl Input {
    fn open(flags: &Flags, direction: Direction) -> Result<(Self, [usize; 5])> {
        let path = &flags.input[0];
        let array = npy::Reader::open(path);
        let dims = array.as_ref().ok().and_then(|file| file.shape().try_into().ok());
        if let Some(dims) = dims.filter(|_| flags.input.len() == 1) {
            return Ok((Self::Array(array?, path.clone()), dims));
        }
        // A lone array of other axes is data only if it has a date, and is likelier a mistake.
        let is_lone_array = flags.input.len() == 1
            && path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npy"));
        if direction == Direction::Decode || (is_lone_array && flags.options.first_date.is_none()) {
            let hint = if direction == Direction::Decode {
                ""
            } else {
                "; to read it as data, give --first_date"
            };
            return Err(Error::reading(
                path,
                format!(
                    "its shape is {:?}, not [batch, channels, days, rows, columns]{hint}",
                    array?.shape()
                ),
            ));
        }
        let series = flags
            .dates
            .select(&open_for_model(&flags.model, &flags.input, &flags.options, flags.size)?.0)?;
        if let Some((days, _)) = series.gaps().first() {
            return Err(Error::invalid(format!(
                "the data lacks {} to {}; fill the gap with --interpolate, or choose --start_time and --end_time",
                days.start(),
                days.end()
            )));
        }
        let dims = [1, series.channels(), series.dates().len(), series.size()[0], series.size()[1]];
        Ok((Self::Data(series), dims))
    }

    /// Some days of one clip.
    fn read(
        &self,
        clip: usize,
        days: Range<usize>,
        [_, channels, all, rows, columns]: [usize; 5],
    ) -> Result<TensorData> {
        let (file, path) = match self {
            Self::Data(series) => {
                return Ok(into_data(
                    series.window(days.start, days.len(), false)?.insert_axis(Axis(0)),
                ));
            }
            Self::Array(file, path) => (file, path),
        };
        let mut values = vec![0.0; channels * days.len() * rows * columns];
        for (place, cells) in values.chunks_mut(rows * columns).enumerate() {
            file.read(
                (clip * channels + place / days.len()) * all + days.start + place % days.len(),
                2,
                cells,
            )?;
        }
        match values.iter().all(|value| value.is_finite()) {
            true => Ok(TensorData::new(values, [1, channels, days.len(), rows, columns])),
            false => Err(Error::reading(path, "it holds NaN or infinity; set flagged cells to 0")),
        }
    }
}

/// The axes of the result.
fn plan(
    flags: &Flags,
    direction: Direction,
    model: &IceVae,
    dims @ [batch, channels, days, rows, columns]: [usize; 5],
) -> Result<[usize; 5]> {
    let config = model.config();
    let [each, side, _] = model.config().compression();
    let (kind, needed) = if direction == Direction::Decode {
        ("latent", config.z_dim)
    } else {
        ("clip", config.in_channels)
    };
    ensure!(
        channels == needed,
        "this model takes a {kind} of the shape [batch, {needed}, days, rows, columns], not {dims:?}"
    );
    ensure!(direction == Direction::Decode || flags.days.is_none(), "--days is for decode");
    Ok(match direction {
        Direction::Both => [batch, config.out_channels, days, rows, columns],
        Direction::Encode => [
            batch,
            config.z_dim,
            1 + (days - 1).div_ceil(each),
            rows.div_ceil(side),
            columns.div_ceil(side),
        ],
        Direction::Decode => {
            let whole = [1 + (days - 1) * each, rows * side, columns * side];
            let days = flags.days.unwrap_or(whole[0]);
            let [rows, columns] = flags.size.map_or([whole[1], whole[2]], |size| size.0);
            let fits = [days, rows, columns]
                .iter()
                .zip(whole)
                .all(|(kept, most)| (1..=most).contains(kept));
            ensure!(
                fits,
                "the latent stands for {} days of {} × {}, and {days} of {rows} × {columns} were asked for",
                whole[0],
                whole[1],
                whole[2]
            );
            [batch, config.out_channels, days, rows, columns]
        }
    })
}

/// Takes the grid of a clip, a channel and a frame.
type Put<'a> = &'a mut dyn FnMut([usize; 3], &[f32]) -> Result<()>;

pub fn run(flags: &Flags, direction: Direction) -> Result<()> {
    let (input, dims) = Input::open(flags, direction)?;
    let device = flags.accelerator.device()?;
    let model = IceVae::load(&flags.model, &device)?;
    let shape @ [batch, channels, frames, rows, columns] = plan(flags, direction, &model, dims)?;
    let step = flags.chunk as usize
        * if direction == Direction::Decode { 1 } else { model.config().compression()[0] };
    let compute = |put: Put| {
        for clip in 0..batch {
            let [mut encoded, mut decoded] = <[Carry; 2]>::default();
            let mut read = 0;
            let mut written = 0;
            while written < frames {
                // The first day has a frame of its own.
                let end = (read.max(1) + step).min(dims[2]);
                let mut x =
                    Tensor::from_data(input.read(clip, read..end, dims)?, (&device, DType::F32));
                if direction != Direction::Decode {
                    x = model.encode_next(x, &mut encoded)?.mu;
                }
                if direction != Direction::Encode {
                    x = model.decode_next(x, &mut decoded)?;
                }
                let count = x.dims()[2].min(frames - written);
                let values =
                    AnyTensor::from(x.narrow(2, 0, count).narrow(3, 0, rows).narrow(4, 0, columns))
                        .into_vec()?;
                for (place, values) in values.chunks(rows * columns).enumerate() {
                    put([clip, place / count, written + place % count], values)?;
                }
                read = end;
                written += count;
            }
        }
        Ok(())
    };
    let ending = flags.output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match (ending.as_str(), &input, direction) {
        ("nc" | "nc4" | "cdf" | "netcdf", Input::Data(series), Direction::Both) => {
            series.write_netcdf(&flags.output, "Fields reconstructed by IceVAE", |output| {
                compute(&mut |[_, channel, frame], values| output.put(frame, channel, values))
            })?;
        }
        ("nc" | "nc4" | "cdf" | "netcdf" | "tif" | "tiff" | "zarr" | "h5" | "grib" | "npz", ..) => {
            return Err(Error::invalid(format!(
                "{} must end in .npy, or in .nc for data that is reconstructed, which has dates and a grid",
                flags.output.display()
            )));
        }
        _ => npy::write(&flags.output, &shape, |output| {
            compute(&mut |[clip, channel, frame], values| {
                output.put(((clip * channels + channel) * frames + frame) * rows * columns, values)
            })
        })?,
    }
    if direction == Direction::Encode {
        tracing::info!(
            "wrote {shape:?}; decode it with --days {} --size {}x{}",
            dims[2],
            dims[3],
            dims[4]
        );
    }
    Ok(())
}

/// Consecutive days of a series as one clip, reconstructed: `[channels, days, rows, columns]`.
pub fn reconstruct_days(
    model: &IceVae,
    series: &Series,
    days: Range<usize>,
) -> Result<Array4<f32>> {
    let clip = series.window(days.start, days.len(), false)?;
    let device = model.devices().remove(0);
    let dims = clip.raw_dim();
    let recon = model.reconstruct(Tensor::from_data(
        into_data(clip.insert_axis(Axis(0))),
        (&device, DType::F32),
    ))?;
    Array4::from_shape_vec(dims, AnyTensor::from(recon).into_vec()?).map_err(Error::failed)
}
