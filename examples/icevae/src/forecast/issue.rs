//! `icevae forecast`: one ensemble, from a date.

use std::path::PathBuf;

use clap::Args;
use nilas_models::{DataOptions, Date, npy};
use nilas_trainer::Accelerator;
use nilas_trainer::core::{Error, Result};

use super::{EnsembleFlags, Forecaster};
use crate::output::{check_ending, is_netcdf};
use crate::print;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Flags {
    /// The folder that `icevae train-forecaster` wrote.
    #[arg(long, value_name = "DIR")]
    forecaster: PathBuf,
    /// Any data that train takes. The forecast uses nothing after its start.
    #[arg(long, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// The last known day or month; by default, the data's last that isn't blank.
    #[arg(long, value_name = "DATE")]
    start_date: Option<Date>,
    /// A .nc file gets the members with their mean, their spread and the probability of ice. A .npy file
    /// gets [members, leads, rows, columns] in the variable's units, with NaN on land.
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// auto, cpu or cuda.
    #[arg(long, default_value = "auto")]
    accelerator: Accelerator,
    #[command(flatten)]
    ensemble: EnsembleFlags,
    #[command(flatten)]
    options: DataOptions,
}

pub fn forecast(flags: &Flags) -> Result<()> {
    check_ending(&flags.output)?;
    let mut forecaster =
        Forecaster::open(&flags.forecaster, &flags.data, &flags.options, flags.accelerator)?;
    let series = forecaster.windows.record.series.clone();
    let [first, last] = series.span().ok_or_else(|| Error::invalid("the data has no days"))?;
    // Any day of a month stands for it.
    let date = flags.start_date.and_then(|date| series.step().after(date, 0)).unwrap_or(last);
    if flags.start_date.is_none() && series.only(|date| date > last).missing_steps() > 0 {
        tracing::warn!("the data is blank after {last}, so the forecast starts from that date");
    }
    forecaster.windows = forecaster.windows.only_for(date);
    let record = &forecaster.windows.record;
    let start = record.index(date).ok_or_else(|| {
        Error::invalid(format!(
            "the data lacks {date}, or is blank then; it runs from {first} to {last}"
        ))
    })?;
    let ensemble = forecaster.ensemble(start, &flags.ensemble)?;
    let members = ensemble.members().permuted_axes([3, 0, 1, 2]);
    if is_netcdf(&flags.output) {
        ensemble.write_netcdf(&flags.output, &series.between(..=date), record.channel)?;
    } else {
        npy::write(&flags.output, members.shape(), |file| {
            file.put(0, &Vec::from_iter(members.iter().copied()))
        })?;
    }
    let (count, leads, ..) = members.dim();
    print(format!(
        "{count} members of {}, from {} to {}, are in {}.",
        record.variable().name,
        record.after(date, 1)?,
        record.after(date, leads)?,
        flags.output.display()
    ));
    Ok(())
}
