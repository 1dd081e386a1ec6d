//! An autoencoder's latents, with a variable for each of their channels.

use std::path::Path;

use nilas_core::{Error, Result, ensure};

use super::PutField;
use super::layout::{Layout, failed};
use crate::sea_ice::formats::{Header, Reader, Request};
use crate::{Date, IceVaeConfig, Series};

fn name(channel: usize) -> String {
    format!("latent_{channel}")
}

/// A NetCDF file of latents. Each frame has the date of the last day that it stands for.
pub struct Latents {
    channels: Vec<Reader>,
    dates: Vec<Date>,
}

impl Latents {
    /// Writes the latents of a series without gaps, which `fill` puts frame by frame. The file is whole
    /// or absent.
    pub fn write(
        path: &Path,
        series: &Series,
        model: &IceVaeConfig,
        fill: impl FnOnce(PutField) -> Result<()>,
    ) -> Result<()> {
        let [each, side, _] = model.compression();
        let Some((first, later)) = series.dates().split_first() else {
            return Err(Error::invalid("there are no days to write the latents of"));
        };
        let ends = later.chunks(each).filter_map(<[Date]>::last);
        let dates: Vec<_> = std::iter::once(first).chain(ends).copied().collect();
        let mut layout = Layout::new(series, "Latents of IceVAE", side)?;
        layout.set.set_unlimited_dim("time", dates.len()).map_err(failed)?;
        layout.add_dates("time", &["time"], &dates)?;
        layout.describe("time", &[("axis", "T"), ("long_name", "The last date of the frame")])?;
        for channel in 0..model.z_dim {
            let long_name = format!("Mean of the latent's channel {channel}");
            layout.add_field(
                &name(channel),
                &["time"],
                &[("long_name", &long_name), ("units", "1")],
            )?;
        }
        layout.write(path, |file| {
            fill(&mut |frame, channel, values| {
                file.write_record_f32(&name(channel), frame, values).map_err(failed)
            })
        })
    }

    /// Opens what [`write`](Self::write) wrote for a model of this shape.
    pub fn open(path: &Path, model: &IceVaeConfig) -> Result<Self> {
        let open = |channel| {
            Reader::open(path, &Request { variable: Some(name(channel)), ..Request::default() })
        };
        let wrong = format!("the model takes {} variables, from {} on", model.z_dim, name(0));
        let channels: Result<Vec<_>> = (0..model.z_dim).map(open).collect();
        let channels = channels.map_err(|error| error.context(&wrong))?;
        ensure!(open(model.z_dim).is_err(), "{wrong}, and {} has more", path.display());
        let Some(Header { dates: Some(dates), grid, .. }) =
            channels.first().map(|file| &file.header)
        else {
            return Err(Error::reading(path, "its latents have no dates"));
        };
        ensure!(
            !dates.is_empty()
                && channels
                    .iter()
                    .all(|file| file.header.grid == *grid && file.header.stack == [dates.len()]),
            "the latents of {} don't all have one grid for each date",
            path.display()
        );
        Ok(Self { dates: dates.clone(), channels })
    }

    /// The frames' dates; at least one.
    pub fn dates(&self) -> &[Date] {
        &self.dates
    }

    /// `[channels, frames, rows, columns]`.
    pub fn dims(&self) -> [usize; 4] {
        let [rows, columns] = self.channels[0].header.grid;
        [self.channels.len(), self.dates.len(), rows, columns]
    }

    /// Reads one grid.
    pub fn read(&self, frame: usize, channel: usize, cells: &mut [f32]) -> Result<()> {
        let dims @ [channels, frames, rows, columns] = self.dims();
        ensure!(
            channel < channels && frame < frames && cells.len() == rows * columns,
            "latents of the shape {dims:?} have no {} cells in frame {frame} of channel {channel}",
            cells.len()
        );
        self.channels[channel].read(frame, cells)
    }
}

impl std::fmt::Debug for Latents {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Latents").field("dims", &self.dims()).finish_non_exhaustive()
    }
}
