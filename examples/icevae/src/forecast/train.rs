//! `icevae train-forecaster`: the training program.

use std::path::PathBuf;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;
use clap::Args;
use nilas_models::{DataOptions, Date, IceVae, Step};
use nilas_trainer::core::{Weights, ensure};
use nilas_trainer::prelude::*;
use serde_json::json;

use super::Record;
use super::design::{Card, Design};
use super::model::{self, Networks, encode, open_autoencoder};
use super::task::{Encoded, ForecastTask, Samples};
use super::windows::Windows;
use crate::figure::short;
use crate::print;
use crate::train::usual_precision;

#[derive(Args)]
#[command(rename_all = "snake_case", args_override_self = true)]
pub struct Flags {
    /// The model folder that `icevae train` wrote.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// Any data that train takes. Its concentration is forecast, or else its first variable.
    #[arg(long, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// The folder for the results; by default, `runs/forecaster/version_N`.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The first date to train on.
    #[arg(long, value_name = "DATE")]
    start_time: Option<Date>,
    /// The last date to train on; by default, the model's.
    #[arg(long, value_name = "DATE")]
    end_time: Option<Date>,
    /// Dates to validate on, and not to train on. It may be repeated.
    #[arg(long, value_name = "FIRST..LAST", value_delimiter = ',', value_parser = span)]
    held_out: Vec<[Date; 2]>,
    /// The dates that a forecast starts from; by default, 9 days or 12 months.
    #[arg(long, value_name = "N")]
    input_length: Option<usize>,
    /// The dates that it reaches ahead; by default, 4 days or 3 months.
    #[arg(long, value_name = "N")]
    pred_length: Option<usize>,
    /// The earlier years whose mean it corrects. With 0 it corrects the last known field. By default, 0
    /// for days and 10 for months.
    #[arg(long, value_name = "N")]
    climatology_years: Option<usize>,
    /// The regression's channels.
    #[arg(long, default_value_t = 32, value_name = "N")]
    width: usize,
    /// Its residual blocks.
    #[arg(long, default_value_t = 4, value_name = "N")]
    blocks: usize,
    /// The denoiser's channels.
    #[arg(long, default_value_t = 128, value_name = "N")]
    denoiser_width: usize,
    /// The peak of the one-cycle schedule.
    #[arg(long, default_value_t = 2e-3, value_name = "RATE")]
    learning_rate: f64,
    /// The updates to make.
    #[arg(long, default_value_t = 2000, value_name = "N")]
    max_steps: u64,
    /// The windows in each rank's batch.
    #[arg(long, default_value_t = 2, value_name = "N")]
    batch_size: usize,
    /// Each rank's loader threads.
    #[arg(long, default_value_t = 4, value_name = "N")]
    num_workers: usize,
    /// The root of all randomness.
    #[arg(long, default_value_t = 42, value_name = "N")]
    seed: u64,
    /// auto, cpu or cuda.
    #[arg(long, default_value = "auto")]
    accelerator: Accelerator,
    /// Any setting of the trainer, such as devices=4 or precision=bf16-mixed.
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    options: DataOptions,
}

fn span(text: &str) -> Result<[Date; 2]> {
    let (first, last) = text.split_once("..").ok_or_else(|| {
        Error::invalid("write the first and the last date, as in 2015-02-01..2015-02-28")
    })?;
    let [first, last]: [Date; 2] = [first.trim().parse()?, last.trim().parse()?];
    ensure!(first <= last, "{last} is before {first}");
    Ok([first, last])
}

impl Flags {
    fn design(&self, step: Step) -> Result<Design> {
        let [known, ahead, years] = if step == Step::Month { [12, 3, 10] } else { [9, 4, 0] };
        let design = Design {
            input_length: self.input_length.unwrap_or(known),
            pred_length: self.pred_length.unwrap_or(ahead),
            climatology_years: self.climatology_years.unwrap_or(years),
            width: self.width,
            blocks: self.blocks,
            denoiser_width: self.denoiser_width,
        };
        let rate = self.learning_rate;
        ensure!(rate > 0.0 && rate.is_finite(), "learning_rate must be above 0, not {rate}");
        ensure!(self.batch_size > 0, "batch_size must be at least 1");
        design.check(step).map(|()| design)
    }

    /// The starts of training, none of whose dates is held out, and those of validation, all of whose
    /// forecast dates are.
    fn starts(&self, windows: &Windows) -> Result<[Vec<usize>; 2]> {
        let Design { input_length, pred_length, climatology_years, .. } = windows.design;
        let (record, dates) = (&windows.record, windows.record.series.dates());
        let is_held_out =
            |date: &Date| self.held_out.iter().any(|[first, last]| (first..=last).contains(&date));
        let is_trained_on = |date: &Date| Some(*date) >= self.start_time && !is_held_out(date);
        let whole: Vec<_> = (0..dates.len())
            .filter(|start| {
                record.is_unbroken(start + pred_length, pred_length + 1)
                    && windows.check(*start).is_ok()
            })
            .collect();
        let chosen = |before: usize, accepts: &dyn Fn(&Date) -> bool| -> Vec<usize> {
            let window = |start: usize| &dates[start + 1 - before..=start + pred_length];
            whole.iter().copied().filter(|start| window(*start).iter().all(accepts)).collect()
        };
        let [training, validation] =
            [chosen(input_length, &is_trained_on), chosen(0, &is_held_out)];
        let unit = record.series.step().unit();
        ensure!(
            !training.is_empty(),
            "training takes {} {unit}s in a row{}, and there are none between start_time and end_time that aren't held out",
            input_length + pred_length,
            if climatology_years > 0 { ", with an earlier year for their climatology" } else { "" }
        );
        ensure!(
            self.held_out.is_empty() || !validation.is_empty(),
            "no forecast of {pred_length} {unit}s fits in the dates that are held out, up to end_time"
        );
        Ok([training, validation])
    }
}

pub fn train(flags: &Flags) -> Result<()> {
    // All input is checked before the ranks start, so that a mistake gives one error.
    let (on_cpu, series, data_card) =
        open_autoencoder(&flags.model, &flags.data, &flags.options, &Device::flex())?;
    let data_card = data_card.with_settings_of(&series, &flags.options)?;
    let design = flags.design(series.step())?;
    let series = series.between(..=flags.end_time.unwrap_or(data_card.trained_on()[1]));
    let channel = series.concentration().unwrap_or(0);
    let windows = Windows::new(Record { series: series.clone(), channel }, design.clone());
    let [training, validation] = flags.starts(&windows)?;
    let (dates, variable) = (series.dates(), &series.variables()[channel]);
    let span_of = |starts: &[usize]| {
        [starts[0] + 1 - design.input_length, starts[starts.len() - 1] + design.pred_length]
    };
    let trained_on = span_of(&training).map(|index| dates[index]);

    seed_everything(flags.seed);
    let builder = Trainer::builder()
        .accelerator(flags.accelerator)
        .max_steps(flags.max_steps)
        .gradient_clip_val(1.0)
        .num_sanity_val_steps(0)
        .log_dir(
            flags.out.as_ref().map_or(LogDir::new("runs").name("forecaster"), LogDir::exactly),
        );
    let usual = usual_precision(builder.uses_gpus()?);
    let mut trainer =
        builder.precision(usual).layers(|layers| layers.add_assignments(&flags.set))?.build()?;

    // From here on, the program runs once for each rank.
    let device = trainer.device().clone();
    let autoencoder = IceVae::load(&flags.model, &device.clone().without_autodiff())?;
    let mut all = [&training[..], &validation[..]].concat();
    all.sort_unstable();
    let [first, last] = span_of(&all);
    if trainer.rank() == 0 {
        let [count, held_out] = [training.len(), validation.len()];
        let [from, to] = trained_on;
        tracing::info!(
            "{count} training windows of {}, {from} to {to}, and {held_out} for validation",
            variable.name
        );
    }
    let latents = encode(&autoencoder, &series, first..last + 1)?;
    let encoded = Arc::new(Encoded { windows, latents, first_latent: first });
    let scales = encoded.scales(&training)?;
    let checksum = series.clips(1, 1)?.checksum()?;
    let loader = |starts| {
        DataLoader::new(Samples { encoded: Arc::clone(&encoded), starts, scales, checksum })
            .batch_size(flags.batch_size)
            .num_workers(flags.num_workers)
            .pin_memory(true)
    };
    let mut task = ForecastTask {
        networks: Networks::new(&design, &autoencoder, &device),
        learning_rate: flags.learning_rate,
        squared_unit: (variable.unscale(scales.unit()) - variable.unscale(0.0)).powi(2),
        hyperparameters: json!({
            "design": design,
            "autoencoder": format!("{:016x}", Weights::of(&on_cpu).checksum()?),
            "held_out": flags.held_out,
            "learning_rate": flags.learning_rate,
            "batch_size": flags.batch_size,
            "seed": flags.seed,
        }),
    };
    let validation = (!validation.is_empty()).then(|| loader(validation));
    let report = trainer.fit(&mut task, &mut loader(training).shuffle(true), validation)?;

    if trainer.rank() == 0 {
        let baseline = if design.climatology_years > 0 { "climatology" } else { "persistence" };
        let folder = report.log_dir.join("forecaster");
        let card = Card::new(design, scales, channel, trained_on, flags.held_out.clone());
        model::save(&folder, &card, &task.networks.valid(), &on_cpu, &data_card)?;
        print(format!("Trained for {} steps.", report.progress.global_step));
        let rmse = |name| report.metrics.get(name).map(|mse: &f64| short(mse.sqrt()));
        if let Some((own, other)) = rmse("val_mse").zip(rmse("val_baseline_mse")) {
            print(format!("The validation RMSE is {own}, and that of {baseline} {other}."));
        }
        print(format!("The forecaster is {}.", folder.display()));
    }
    Ok(())
}
