//! Forecasts sea ice by diffusion over the latents of a frozen IceVAE, and judges that beside persistence.
//!
//! ```sh
//! icevae train --task nsidc --data DATA --out vae
//! latent-diffusion --model vae/model --data DATA --out forecaster
//! ```

mod denoiser;
mod forecaster;
mod windows;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use burn::prelude::*;
use burn::tensor::DType;
use clap::Parser;
use forecaster::{Forecaster, Settings};
use nilas_models::{DataCard, DataOptions, Date, IceVae, Series, npy};
use nilas_trainer::core::{AnyTensor, WeightAveraging, ensure};
use nilas_trainer::data::into_data;
use nilas_trainer::prelude::*;
use windows::{Windows, season};

/// Trains a diffusion model that forecasts sea ice in the latent space of a trained IceVAE.
#[derive(Parser)]
#[command(rename_all = "snake_case")]
struct Flags {
    /// The model folder that `icevae train` wrote.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// Any data that `icevae train` takes. Without it, the data is generated.
    #[arg(long, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// The last day to train on; by default, the autoencoder's. The later days are judged.
    #[arg(long, value_name = "DATE")]
    end_time: Option<Date>,
    /// The folder for logs, checkpoints and forecast.npy.
    #[arg(long, default_value = "runs/latent-diffusion", value_name = "DIR")]
    out: PathBuf,
    /// The windows in each rank's batch.
    #[arg(long, default_value_t = 4)]
    batch_size: usize,
    /// Each rank's loader threads.
    #[arg(long, default_value_t = 2)]
    num_workers: usize,
    /// Any setting of the trainer, as TOML, such as `devices=4` or `max_epochs=10`.
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    options: DataOptions,
}

fn main() -> ExitCode {
    nilas_trainer::print_diagnostics();
    let Err(error) = run(&Flags::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::from(error.exit_status())
}

fn run(flags: &Flags) -> Result<()> {
    let each = IceVae::load(&flags.model, &Device::flex())?.config().compression()[0];
    let [known, ahead] = [flags.settings.input_length, flags.settings.pred_length].map(usize::from);
    ensure!(
        known > 0 && ahead > 0 && (known - 1).is_multiple_of(each) && ahead.is_multiple_of(each),
        "this model has {each} days to a latent frame, so input_length must be 1 + n·{each} and pred_length a multiple of {each}"
    );
    let card = DataCard::load(&flags.model)?.ok_or_else(|| {
        Error::invalid("the model's folder has no data.json; icevae train writes one")
    })?;
    let series = card.open(&flags.data, &flags.options)?;
    let end = flags.end_time.unwrap_or(card.trained_on()[1]);
    let training = series.between(..=end).clips(known + ahead, 1)?.with_masks(true);
    // Each day is forecast once.
    let judged = series.only(|date| date > end).clips(known + ahead, ahead);
    let judged = judged
        .map_err(|error| error.context(format!("the days after {end} (see --end_time)")))?
        .with_masks(true);

    let builder = Trainer::builder()
        .max_epochs(40)
        .gradient_clip_val(1.0)
        .log_every_n_steps(10)
        .log_dir(LogDir::exactly(&flags.out));
    let builder = builder.callback(WeightAveraging::ema(0.99));
    let mut trainer =
        flags.set.iter().try_fold(builder, |builder, line| builder.toml(line))?.build()?;

    // From here on, the program runs once for each rank.
    let device = trainer.device().clone();
    let autoencoder = IceVae::load(&flags.model, &device.clone().without_autodiff())?;
    let mut task = Forecaster::new(autoencoder, flags.settings.clone(), &training, &device)?;
    let loader = |clips| {
        DataLoader::new(Windows(clips))
            .batch_size(flags.batch_size)
            .num_workers(flags.num_workers)
            .pin_memory(true)
    };
    let mut judged = loader(judged);
    let report = trainer.fit(&mut task, &mut loader(training).shuffle(true), &mut judged)?;
    let errors = trainer.test(&mut task, &mut judged)?;

    if trainer.rank() == 0 {
        println!(
            "epochs={} val_loss={:.4}",
            report.progress.epoch,
            report.metrics.get("val_loss").unwrap_or(&f64::NAN)
        );
        for name in ["forecast", "persistence"] {
            let [mae, mse] = ["mae", "mse"]
                .map(|measure| errors.get(&format!("{name}_{measure}")).unwrap_or(&f64::NAN));
            println!("{name}_mae={mae:.5} {name}_rmse={:.5}", mse.sqrt());
        }
        write_forecast(&task.valid(), &series, known, &flags.out.join("forecast.npy"))?;
    }
    Ok(())
}

/// From the data's last `known` days in a row: `[days, channels, rows, columns]`, in the variables' own
/// units, with NaN on land.
fn write_forecast(task: &Forecaster, series: &Series, known: usize, path: &Path) -> Result<()> {
    let first = series
        .unbroken_runs()
        .filter(|run| run.len() >= known)
        .last()
        .map_or(0, |run| run.end - known);
    let past = series.window(first, known, false)?.insert_axis(ndarray::Axis(0));
    let device = task.devices().remove(0);
    let season = Tensor::from_data([season(series.dates()[first])], (&device, DType::F32));
    let forecast = task
        .forecast(Tensor::from_data(into_data(past), (&device, DType::F32)), season, Seed(0))?
        .swap_dims(1, 2);
    let dims = forecast.dims();
    let mut values = AnyTensor::from(forecast).into_vec()?;
    let valid = series.day(first + known - 1)?.valid;
    for (place, (value, valid)) in values.iter_mut().zip(valid.iter().cycle()).enumerate() {
        *value = if *valid {
            series.variables()[place / (dims[3] * dims[4]) % dims[2]].unscale(*value)
        } else {
            f32::NAN
        };
    }
    npy::write(path, &dims[1..], |file| file.put(0, &values))?;
    println!(
        "The forecast of the {} days after {} is {}.",
        dims[1],
        series.dates()[first + known - 1],
        path.display()
    );
    Ok(())
}
