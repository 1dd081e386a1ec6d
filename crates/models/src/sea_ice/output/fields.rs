//! A field for each variable and date.

use std::path::Path;

use nilas_core::{Result, ensure};

use super::PutField;
use super::layout::{FILL, Layout, failed};
use crate::{Date, Series};

impl Series {
    /// Writes a NetCDF file with this series's coordinates, land and variables, and the fields that
    /// `fill` puts for `dates`. The file is whole or absent.
    ///
    /// The fields are scaled as the model sees them. They are stored in the variables' units, with
    /// concentration as a fraction from 0 to 1. Cells that the series flags on that date are left
    /// out, and on any other date land is.
    #[doc(hidden)]
    pub fn write_netcdf(
        &self,
        path: &Path,
        title: &str,
        dates: &[Date],
        fill: impl FnOnce(PutField) -> Result<()>,
    ) -> Result<()> {
        let mut layout = Layout::new(self, title, 1)?;
        let (names, land) = (self.netcdf_names(), self.land()?);
        layout.set.set_unlimited_dim("time", dates.len()).map_err(failed)?;
        layout.add_times(dates)?;
        layout.add_land(&land)?;
        for (channel, name) in names.iter().enumerate() {
            layout.add_field(name, &["time"], &[("long_name", &self.long_name(channel))])?;
            layout.describe(name, &self.netcdf_kind(channel))?;
        }
        let ocean = Vec::from_iter(land.iter().map(|is_land| !is_land));
        layout.write(path, |file| {
            fill(&mut |index, channel, values| {
                ensure!(
                    index < dates.len() && channel < names.len() && values.len() == ocean.len(),
                    "the file has {} dates, {} channels and {} cells, and was given {} cells for date {index} and channel {channel}",
                    dates.len(),
                    names.len(),
                    ocean.len(),
                    values.len()
                );
                let is_known = self.days.listed.binary_search(&dates[index]).is_ok() && self.has_day(dates[index]);
                let plane = is_known.then(|| self.plane(dates[index], channel)).transpose()?;
                let valid = plane.as_ref().map_or(&ocean, |plane| &plane.valid);
                let variable = &self.variables[channel];
                let [least, most] =
                    if variable.full_cover.is_some() { [0.0, 1.0] } else { [f32::MIN, f32::MAX] };
                let stored = values.iter().zip(valid).map(|(value, is_valid)| {
                    if *is_valid { variable.unscale(*value).clamp(least, most) } else { FILL }
                });
                file.write_record_f32(&names[channel], index, &Vec::from_iter(stored)).map_err(failed)
            })
        })
    }

    fn long_name(&self, channel: usize) -> String {
        let name = &self.variables[channel].name;
        let turned = self
            .sources
            .get(channel)
            .and_then(|source| Some(source.regrid.as_ref()?.vector.as_ref()?.0));
        turned.map_or(name.clone(), |part| {
            format!("{name}, turned to lie along {}", ["x", "y"][part])
        })
    }
}
