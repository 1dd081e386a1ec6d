//! `icevae train`: the training program.

use std::time::Duration;

use nilas_models::{DataCard, IceVaeTask};
use nilas_trainer::prelude::*;

use crate::data::Data;
use crate::settings::Settings;
use crate::{maps, print};

pub fn train(settings: &Settings) -> Result<()> {
    // All input is checked before the ranks start, so that a mistake gives one error.
    let data = Data::open(settings)?;
    let series = data.train.series();
    let config = settings.model(series.channels())?;
    let training = settings.training_for(series.channels(), series.size());
    let run = &settings.run;

    let log_dir =
        run.out.as_ref().map_or(LogDir::new("runs").name(&settings.name), LogDir::exactly);
    let checkpoints = match run.checkpoint_every_n_steps {
        Some(steps) => ModelCheckpoint::new().every_n_train_steps(steps),
        None if data.validation.is_some() => ModelCheckpoint::new().monitor("val_l1_loss"),
        None => ModelCheckpoint::new(),
    };

    let seed = seed_everything(run.seed);
    let mut builder = Trainer::builder()
        .accelerator(run.accelerator)
        .devices(run.devices)
        .gpus(run.gpus.clone())
        .num_nodes(run.num_nodes)
        .engine(run.engine)
        .bf16_gradients(run.bf16_gradients)
        .shard_optimizer(run.shard_optimizer)
        .shard_parameters(run.shard_parameters)
        .max_epochs(run.max_epochs)
        .max_steps(run.max_steps)
        .accumulate_grad_batches(run.accumulate_grad_batches)
        .gradient_clip_val(run.gradient_clip_val)
        .limit_train_batches(run.limit_train_batches)
        .limit_val_batches(run.limit_val_batches)
        .num_sanity_val_steps(run.num_sanity_val_steps)
        .log_every_n_steps(run.log_every_n_steps)
        .log_dir(log_dir)
        .checkpoint_dir(run.ckpt_dir.clone())
        .resume(run.resume.clone())
        .resume_interval(Duration::from_secs(run.checkpoint_every_n_minutes.saturating_mul(60)))
        .max_restarts(run.max_restarts)
        .timeout(Duration::from_secs(run.timeout))
        .callback(maps::Maps(data.validation.as_ref().unwrap_or(&data.train).clone()))
        .callback(checkpoints.save_last(true));
    if run.patience > 0 && data.validation.is_some() {
        builder = builder.callback(EarlyStopping::new("val_l1_loss").patience(run.patience));
    }
    let usual = usual_precision(builder.uses_gpus()?);
    let mut trainer = builder.precision(run.precision.unwrap_or(usual)).build()?;

    // From here on, the program runs once for each rank.
    if trainer.rank() == 0 {
        data.describe();
    }
    let model = config.init(seed, trainer.device())?.recompute(run.recompute);
    let mut task = IceVaeTask::new(model, training)?
        .with_squared_error_steps(run.squared_error_steps)
        .with_hyperparameters(settings.hyperparameters());
    let loader = |clips: &nilas_models::Clips| {
        DataLoader::new(clips.clone())
            .batch_size(run.batch_size)
            .num_workers(run.num_workers)
            .pin_memory(run.pin_memory)
    };
    let validation = data.validation.as_ref().map(loader);
    let report = trainer.fit(&mut task, &mut loader(&data.train).shuffle(true), validation)?;

    trainer.with_whole_model(&task, |task| {
        let folder = report.log_dir.join("model");
        DataCard::new(&data.train, &settings.options).save(&folder)?;
        task.model.save(folder)
    })?;
    if trainer.rank() == 0 {
        summarize(&report, trainer.world_size());
    }
    Ok(())
}

pub fn usual_precision(on_gpu: bool) -> PrecisionMode {
    if on_gpu { PrecisionMode::F16Mixed } else { PrecisionMode::F32 }
}

fn summarize(report: &FitReport, ranks: usize) {
    let progress = report.progress;
    if let Some(reason) = &report.stop_reason {
        print(format!("Stopped early: {reason}."));
    }
    print(format!(
        "Trained for {} epochs and {} steps, of which {} were skipped for overflow.",
        progress.epoch, progress.global_step, progress.skipped_updates
    ));
    if let Some(error) = report.metrics.get("val_l1_loss") {
        print(format!("The validation error is {error:.5}."));
    }
    if let Some(checksum) = report.agreed_checksum {
        print(format!("All {ranks} ranks hold identical weights (checksum {checksum:016x})."));
    }
    print(format!("The results are in {}.", report.log_dir.display()));
}
