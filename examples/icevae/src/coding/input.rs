//! What is encoded or decoded: an array, a file of latents, or data.

use std::ops::Range;
use std::path::PathBuf;

use burn::tensor::TensorData;
use ndarray::Axis;
use nilas_models::{IceVaeConfig, Latents, Series, npy};
use nilas_trainer::core::{Error, Result};
use nilas_trainer::data::into_data;

use super::{Direction, Flags};
use crate::data::open_for_model;
use crate::output::is_netcdf;

pub enum Input {
    Array(npy::Reader, PathBuf),
    Latents(Latents, PathBuf),
    Data(Series),
}

impl Input {
    pub fn open(
        flags: &Flags,
        direction: Direction,
        model: &IceVaeConfig,
    ) -> Result<(Self, [usize; 5])> {
        let path = &flags.input[0];
        if direction == Direction::Decode && flags.input.len() == 1 && is_netcdf(path) {
            let latents = Latents::open(path, model)?;
            let [channels, frames, rows, columns] = latents.dims();
            return Ok((
                Self::Latents(latents, path.clone()),
                [1, channels, frames, rows, columns],
            ));
        }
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
        let dates = series.dates();
        for (days, _) in series.gaps() {
            let (first, last) = days.into_inner();
            if dates[0] < first && last < dates[dates.len() - 1] {
                return Err(Error::invalid(format!(
                    "the data lacks {first} to {last}; fill the gap with --interpolate, or choose --start_time and --end_time"
                )));
            }
            tracing::warn!(
                "the data is blank from {first} to {last}, so the output leaves that out"
            );
        }
        let dims = [1, series.channels(), series.dates().len(), series.size()[0], series.size()[1]];
        Ok((Self::Data(series), dims))
    }

    /// Some days of one clip.
    pub fn read(
        &self,
        clip: usize,
        days: Range<usize>,
        [_, channels, all, rows, columns]: [usize; 5],
    ) -> Result<TensorData> {
        let path = match self {
            Self::Data(series) => {
                return Ok(into_data(
                    series.window(days.start, days.len(), false)?.insert_axis(Axis(0)),
                ));
            }
            Self::Array(_, path) | Self::Latents(_, path) => path,
        };
        let mut values = vec![0.0; channels * days.len() * rows * columns];
        for (place, cells) in values.chunks_mut(rows * columns).enumerate() {
            let (channel, day) = (place / days.len(), days.start + place % days.len());
            if let Self::Array(file, _) = self {
                file.read((clip * channels + channel) * all + day, 2, cells)?;
            } else if let Self::Latents(file, _) = self {
                file.read(day, channel, cells)?;
            }
        }
        match values.iter().all(|value| value.is_finite()) {
            true => Ok(TensorData::new(values, [1, channels, days.len(), rows, columns])),
            false => Err(Error::reading(path, "it holds NaN or infinity; set flagged cells to 0")),
        }
    }
}
