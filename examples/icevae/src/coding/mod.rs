//! `icevae encode`, `decode` and `reconstruct`: a chunk of days at a time, in bounded memory.

mod input;

use std::ops::Range;
use std::path::PathBuf;

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use clap::Args;
use input::Input;
use ndarray::{Array4, Axis};
use nilas_models::{Carry, Date, IceVae, Latents, PutField, Series, npy};
use nilas_trainer::Accelerator;
use nilas_trainer::core::{AnyTensor, Error, Result, ensure};
use nilas_trainer::data::into_data;

use crate::data::{DateRange, open_for_model};
use crate::output::{check_ending, is_netcdf};
use crate::settings::Size;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Flags {
    /// A model folder, saved by Nilas or by diffusers.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// A .npy file of [batch, channels, days, rows, columns], scaled as the model sees it. To encode or
    /// reconstruct, it may also be any data that train takes, and to decode, a .nc file that encode wrote.
    #[arg(long, required = true, value_name = "PATH")]
    input: Vec<PathBuf>,
    /// A .npy file gets float32 with those five axes; a latent is the mean, and nothing is clamped.
    /// A .nc file also gets dates, coordinates and units.
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// To decode to a .nc file: data with the grid, the land and the variables to write. Latents in a .npy
    /// file also need their first date, as --start_time.
    #[arg(long, value_name = "PATH")]
    like: Vec<PathBuf>,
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

/// Where and when decoded fields lie.
struct Like {
    series: Series,
    first: Date,
    /// Without the padding, if the latents tell.
    days: Option<usize>,
}

impl Like {
    fn open(flags: &Flags, input: &Input, each: usize) -> Result<Self> {
        ensure!(
            !flags.like.is_empty(),
            "{} needs a grid and land; name the data that has them with --like",
            flags.output.display()
        );
        let series = open_for_model(&flags.model, &flags.like, &flags.options, flags.size)?.0;
        let Input::Latents(latents, path) = input else {
            let first = flags.dates.start_time.ok_or_else(|| {
                Error::invalid(
                    "latents in a .npy file have no dates; give the first as --start_time",
                )
            })?;
            return Ok(Self { series, first, days: None });
        };
        let dates = latents.dates();
        let (first, last) = (dates[0], dates.len() - 1);
        let offset = |frame: usize| series.step().between(first, dates[frame]);
        let frames = offset(last).try_into().map(|days: usize| days.div_ceil(each));
        ensure!(
            frames == Ok(last) && (0..last).all(|frame| offset(frame) == (frame * each) as i64),
            "the frames of {} aren't {each} {}s apart, as this model's are",
            path.display(),
            series.step().unit()
        );
        Ok(Self { days: Some(1 + offset(last) as usize), series, first })
    }

    fn dates(&self, count: usize) -> Result<Vec<Date>> {
        let date = |day| self.series.step().after(self.first, day);
        let dates: Option<_> = (0..count as i64).map(date).collect();
        dates.ok_or_else(|| Error::invalid("the dates go beyond the year 9999"))
    }
}

/// The axes of the result.
fn plan(
    flags: &Flags,
    direction: Direction,
    model: &IceVae,
    like: Option<&Like>,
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
            let days = flags.days.or(like.and_then(|like| like.days)).unwrap_or(whole[0]);
            let size = like.map(|like| like.series.size()).or(flags.size.map(|size| size.0));
            let [rows, columns] = size.unwrap_or([whole[1], whole[2]]);
            ensure!(
                like.is_none()
                    || [rows, columns].map(|len| len.next_multiple_of(side)) == whole[1..],
                "the latent stands for {} × {} cells, and the data of --like has {rows} × {columns}",
                whole[1],
                whole[2]
            );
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
    check_ending(&flags.output)?;
    let device = flags.accelerator.device()?;
    let model = IceVae::load(&flags.model, &device)?;
    let (input, dims) = Input::open(flags, direction, model.config())?;
    let is_decoded_to_netcdf = direction == Direction::Decode && is_netcdf(&flags.output);
    ensure!(is_decoded_to_netcdf || flags.like.is_empty(), "--like is for decoding to a .nc file");
    let each = model.config().compression()[0];
    let like = is_decoded_to_netcdf.then(|| Like::open(flags, &input, each)).transpose()?;
    let shape @ [batch, channels, frames, rows, columns] =
        plan(flags, direction, &model, like.as_ref(), dims)?;
    let step = flags.chunk as usize * if direction == Direction::Decode { 1 } else { each };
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
    let path = &flags.output;
    let fill =
        |put: PutField| compute(&mut |[_, channel, frame], cells| put(frame, channel, cells));
    match (is_netcdf(path), &input, &like) {
        (false, ..) => npy::write(path, &shape, |output| {
            compute(&mut |[clip, channel, frame], values| {
                output.put(((clip * channels + channel) * frames + frame) * rows * columns, values)
            })
        })?,
        (true, _, Some(like)) => {
            ensure!(batch == 1, "{} takes one clip, and the latents have {batch}", path.display());
            like.series.write_netcdf(
                path,
                "Fields decoded by IceVAE",
                &like.dates(frames)?,
                fill,
            )?;
        }
        (true, Input::Data(series), _) if direction == Direction::Encode => {
            Latents::write(path, series, model.config(), fill)?;
        }
        (true, Input::Data(series), _) => {
            series.write_netcdf(path, "Fields reconstructed by IceVAE", series.dates(), fill)?;
        }
        (true, ..) => {
            return Err(Error::invalid(format!(
                "{} must end in .npy, since an array of five axes has no dates and no grid",
                path.display()
            )));
        }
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
