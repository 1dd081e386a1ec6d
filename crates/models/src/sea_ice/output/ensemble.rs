//! A forecast's members, and what follows from them.

use std::path::Path;

use ndarray::{Array3, Array4, ArrayView1, ArrayView4, Axis};
use nilas_core::{Error, Result, ensure};

use super::layout::{FILL, Layout, failed};
use crate::{Date, Series};

/// Equally likely futures of one variable, in its own units. NaN is a cell without a forecast.
#[derive(Clone, Debug)]
pub struct Ensemble {
    start: Date,
    members: Array4<f32>,
}

impl Ensemble {
    /// The concentration from which a cell counts as ice: 15%, less a hair so that a stored 150 in
    /// 1,000 counts.
    pub const ICE_EDGE: f32 = 0.15 - 1e-6;

    /// `start` is the last known date, and `members` are `[leads, rows, columns, members]`.
    pub fn new(start: Date, members: Array4<f32>) -> Result<Self> {
        let dims = members.shape();
        ensure!(
            !dims.contains(&0) && dims[3] > 1,
            "an ensemble needs a lead, a cell and two members, and this has the shape {dims:?}"
        );
        Ok(Self { start, members })
    }

    /// `[leads, rows, columns, members]`.
    pub fn members(&self) -> ArrayView4<'_, f32> {
        self.members.view()
    }

    fn over_members(&self, measure: impl Fn(ArrayView1<f32>) -> f32) -> Array3<f32> {
        self.members
            .map_axis(Axis(3), |cell| if cell[0].is_nan() { f32::NAN } else { measure(cell) })
    }

    /// The members' mean.
    pub fn mean(&self) -> Array3<f32> {
        self.over_members(|cell| cell.sum() / cell.len() as f32)
    }

    /// Their standard deviation, as that of a sample.
    pub fn spread(&self) -> Array3<f32> {
        self.over_members(|cell| cell.std(1.0))
    }

    /// The share of them that have ice, for an ensemble of concentration.
    pub fn probability_of_ice(&self) -> Array3<f32> {
        self.over_members(|cell| {
            cell.iter().filter(|value| **value >= Self::ICE_EDGE).count() as f32 / cell.len() as f32
        })
    }

    /// Writes NetCDF, for a forecast of this channel of a series. The file is whole or absent.
    pub fn write_netcdf(&self, path: &Path, series: &Series, channel: usize) -> Result<()> {
        let (leads, rows, columns, count) = self.members.dim();
        ensure!(
            channel < series.channels() && series.size() == [rows, columns],
            "the series has no channel {channel} of {rows} × {columns} cells"
        );
        let dates: Option<Vec<_>> =
            (1..=leads as i64).map(|lead| series.step().after(self.start, lead)).collect();
        let dates = dates.ok_or_else(|| Error::invalid("the forecast ends after the year 9999"))?;
        let mut layout = Layout::new(series, "Ensemble forecast on the latents of IceVAE", 1)?;
        layout.add_land(&series.land()?)?;
        for (name, len) in [("time", leads), ("member", count)] {
            layout.set.add_fixed_dim(name, len).map_err(failed)?;
        }
        layout.add_times(&dates)?;
        layout.add_dates("forecast_reference_time", &[], &[self.start])?;
        let periods = dates.iter().map(|date| layout.days(*date) - layout.days(self.start));
        let texts = [("standard_name", "forecast_period"), ("units", "days")];
        layout.add("forecast_period", &["time"], periods.collect(), &texts)?;
        let texts = [("standard_name", "realization"), ("units", "1")];
        layout.add(
            "member",
            &["member"],
            (0..count).map(|number| number as f64).collect(),
            &texts,
        )?;
        layout.coordinates.extend(["forecast_reference_time", "forecast_period"]);

        let (name, kind) =
            (series.netcdf_names().swap_remove(channel), series.netcdf_kind(channel));
        let units: Vec<_> = kind.iter().copied().filter(|(key, _)| *key == "units").collect();
        let mut summaries = vec![
            (format!("{name}_mean"), "Mean of the members", &kind, self.mean()),
            (format!("{name}_spread"), "Standard deviation of the members", &units, self.spread()),
        ];
        if series.concentration() == Some(channel) {
            let long_name = "Share of the members with at least 15% ice";
            summaries.push((
                "probability_of_ice".into(),
                long_name,
                &units,
                self.probability_of_ice(),
            ));
        }
        layout.add_field(
            &name,
            &["member", "time"],
            &[("long_name", "Members of the ensemble")],
        )?;
        layout.describe(&name, &kind)?;
        for (name, long_name, texts, _) in &summaries {
            layout.add_field(name, &["time"], &[("long_name", long_name)])?;
            layout.describe(name, texts)?;
        }
        let filled = |cell: &f32| if cell.is_nan() { FILL } else { *cell };
        layout.write(path, |file| {
            let members = self.members().permuted_axes([3, 0, 1, 2]);
            file.write_var_f32(&name, &Vec::from_iter(members.iter().map(filled)))
                .map_err(failed)?;
            summaries.iter().try_for_each(|(name, .., cells)| {
                file.write_var_f32(name, &Vec::from_iter(cells.iter().map(filled))).map_err(failed)
            })
        })
    }
}
