//! The trainer's stages and settings.

use std::time::Duration;

use nilas_core::{Checkpoint, EarlyStopping, ModelCheckpoint, Optimization, Plateau, Stage};
use nilas_data::StreamLoader;
use nilas_tests::{Place, Result, Suite, assert_fails, program, run};
use nilas_trainer::prelude::{AdamW, Dataset, Seed};
use nilas_trainer::{DataModule, Loader, TrainerBuilder};

use crate::logs::file_names;
use crate::support::{all_weights, quiet};
use crate::toy::{Batch, Points, RATE, Toy, loader, script, watch};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(predictions_come_in_dataset_order_over_all_ranks);
    suite.test(several_loaders_are_told_apart_in_validation_and_test);
    suite.test(validation_keeps_its_interval);
    suite.test(minimums_delay_a_stop_and_time_requests_one);
    suite.test(overfitting_repeats_the_same_batches);
    suite.test(a_development_run_writes_nothing);
    suite.test(a_data_module_is_prepared_once_and_reloaded);
    suite.test(ranks_with_streams_of_5_3_and_0_batches_use_each_sample_once);
    suite.test(a_checkpoint_remakes_its_task);
    suite.test(mistakes_fail_early_and_list_the_choices);
    suite.test(the_environment_gives_settings);
    suite.program(print_steps_by_the_environment);
}

fn predictions_come_in_dataset_order_over_all_ranks(place: Place) -> Result<()> {
    let mut trainer = quiet(place, 3).build()?;
    let mut data = loader(23, 3).shuffle(true).drop_last(true).num_workers(2);
    let predictions = trainer.predict(&mut Toy::new(trainer.device()), &mut data)?;
    assert!(predictions.concat().into_iter().eq((0..23).map(|index| index as f32)));
    Ok(())
}

fn several_loaders_are_told_apart_in_validation_and_test() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 2).max_epochs(1).limit_test_batches(1).build()?;
    let mut task = Toy::new(trainer.device());
    let fitted = trainer.fit(&mut task, &mut loader(8, 2), [loader(5, 2), loader(9, 2)])?.metrics;
    let counts = ["val_count/dataloader_idx_0", "val_count/dataloader_idx_1"];
    assert_eq!(counts.map(|name| fitted[name]), [5.0, 9.0]);
    let before = all_weights(&task);
    assert_eq!(trainer.validate(&mut task, &mut loader(7, 2))?["val_count"], 7.0);
    let tested = trainer.test(&mut task, [loader(3, 2), loader(9, 2)])?;
    assert_eq!(counts.map(|name| tested[name]), [3.0, 4.0]);
    assert_eq!(all_weights(&task), before);
    Ok(())
}

fn validation_keeps_its_interval() -> Result<()> {
    for (settings, expected) in [
        ("", &[5, 10, 15][..]),
        ("check_val_every_n_epoch = 2", &[10]),
        ("val_check_interval = 2", &[2, 4, 7, 9, 12, 14]),
        ("val_check_interval = 0.7", &[3, 8, 13]),
        ("val_check_interval = 4\ncheck_val_every_n_epoch = 'none'", &[4, 8, 12]),
        ("val_check_interval = 3\naccumulate_grad_batches = 2", &[2, 5, 8]),
        ("val_check_interval = '00:00:00:00'\nmax_steps = 3", &[1, 2, 3]),
        ("max_steps = 7", &[5, 7]),
        ("limit_val_batches = 0", &[]),
    ] {
        let (watcher, steps) =
            watch("on_validation_end", |context, _| context.progress().global_step);
        let builder = quiet(Place::Cpu, 2).max_epochs(3).num_sanity_val_steps(0).callback(watcher);
        let mut trainer = builder.toml(settings)?.build()?;
        trainer.fit(&mut Toy::new(trainer.device()), &mut loader(18, 2), &mut loader(2, 2))?;
        assert_eq!(*steps.borrow(), expected, "{settings}");
    }
    Ok(())
}

fn minimums_delay_a_stop_and_time_requests_one() -> Result<()> {
    for (settings, steps) in [
        ("", 1),
        ("min_steps = 7", 7),
        ("min_epochs = 2", 10),
        ("min_epochs = 9\nmax_steps = 12", 12),
        ("min_epochs = 9", 20),
    ] {
        let quitter = script(|hook, context, _: &mut Toy| {
            if hook == "on_step_end" {
                context.request_stop("at once");
            }
        });
        let mut trainer =
            quiet(Place::Cpu, 1).max_epochs(4).callback(quitter).toml(settings)?.build()?;
        let report = trainer.fit(&mut Toy::new(trainer.device()), &mut loader(10, 2), ())?;
        assert_eq!(report.progress.global_step, steps, "{settings}");
    }
    let mut trainer = quiet(Place::Cpu, 2).max_time(Duration::from_millis(50)).build()?;
    let report = trainer.fit(&mut Toy::new(trainer.device()), &mut loader(10, 2), ())?;
    assert!(report.stop_reason.unwrap().contains("max_time"));
    Ok(())
}

fn overfitting_repeats_the_same_batches() -> Result<()> {
    let (watcher, seen) =
        watch("on_train_batch_end", |_, task: &mut Toy| task.last_indices.clone());
    let mut trainer =
        quiet(Place::Cpu, 1).max_epochs(3).overfit_batches(2).callback(watcher).build()?;
    let report = trainer.fit(
        &mut Toy::new(trainer.device()),
        &mut loader(20, 2).shuffle(true),
        &mut loader(20, 2),
    )?;
    assert_eq!(
        (seen.take().concat(), report.metrics["val_count"]),
        ([0.0, 1.0, 2.0, 3.0].repeat(3), 4.0)
    );
    Ok(())
}

fn a_development_run_writes_nothing() -> Result<()> {
    let builder = || nilas_trainer::Trainer::builder().devices(1).max_epochs(2);
    let mut trainer = builder().fast_dev_run(2).callback(EarlyStopping::new("absent")).build()?;
    let report =
        trainer.fit(&mut Toy::new(trainer.device()), &mut loader(20, 2), &mut loader(20, 2))?;
    assert_eq!((report.progress.global_step, report.metrics["val_count"]), (2, 4.0));
    let mut trainer = builder().barebones(true).build()?;
    trainer.fit(&mut Toy::new(trainer.device()), &mut loader(4, 2), ())?;
    assert!(file_names(".")?.is_empty());
    assert_fails(
        builder().barebones(true).enable_progress_bar(true).build(),
        &["barebones", "progress_bar"],
    );
    Ok(())
}

/// Each training loader is longer than the last.
#[derive(Default)]
struct Growing {
    len: usize,
    events: Vec<String>,
}

impl DataModule for Growing {
    type Batch = Batch;

    fn prepare_data(&mut self) -> nilas_core::Result<()> {
        std::thread::sleep(Duration::from_millis(100));
        // A second call would fail.
        Ok(std::fs::create_dir("prepared")?)
    }

    fn setup(&mut self, stage: Stage) -> nilas_core::Result<()> {
        self.events.push(format!("setup {stage:?} {}", std::fs::exists("prepared")?));
        Ok(())
    }

    fn train_dataloader(&mut self) -> nilas_core::Result<Loader<Batch>> {
        self.len += 4;
        Ok(Box::new(loader(self.len, 1)))
    }

    fn val_dataloaders(&mut self) -> nilas_core::Result<Vec<Loader<Batch>>> {
        Ok(vec![Box::new(loader(self.len + 1, 1))])
    }

    fn teardown(&mut self, stage: Stage) -> nilas_core::Result<()> {
        self.events.push(format!("teardown {stage:?}"));
        Ok(())
    }
}

fn a_data_module_is_prepared_once_and_reloaded() -> Result<()> {
    let mut trainer =
        quiet(Place::Cpu, 2).max_epochs(5).reload_dataloaders_every_n_epochs(2).build()?;
    let mut data = Growing::default();
    let report = trainer.fit_with(&mut Toy::new(trainer.device()), &mut data)?;
    assert_eq!((report.progress.samples, report.metrics["val_count"]), (4 + 4 + 8 + 8 + 12, 13.0));
    assert_eq!(data.events, ["setup Fit true", "teardown Fit"]);
    Ok(())
}

fn ranks_with_streams_of_5_3_and_0_batches_use_each_sample_once() -> Result<()> {
    let stream = |indices: Vec<usize>| {
        StreamLoader::new(move |_| {
            Ok(indices.clone().into_iter().map(|index| Points(0).get(index, &mut Seed(0).rng())))
        })
    };
    let mut trainer = quiet(Place::Cpu, 3).max_epochs(2).use_distributed_sampler(false).build()?;
    let own = [vec![0, 2, 4, 6, 7], vec![1, 3, 5], vec![]][trainer.rank()].clone();
    let mut together = Toy::new(trainer.device());
    let mut alone = Toy::new(trainer.device());
    let report = trainer.fit(&mut together, &mut stream(own.clone()), &mut stream(own))?;
    assert_eq!(
        (report.progress.global_step, report.progress.samples, report.metrics["val_count"]),
        (10, 16, 8.0)
    );

    let share = nilas_core::Share::new(Seed(0), 0, trainer.device());
    let joined = [vec![0, 1], vec![2, 3], vec![4, 5], vec![6], vec![7]].map(|indices| {
        let mut source = stream(indices).batch_size(2);
        let batch =
            nilas_core::BatchSource::batches(&mut source, &share).unwrap().next().unwrap().unwrap();
        (batch.data.unwrap(), batch.samples)
    });
    let mut runner = nilas_core::Runner::new(trainer.device());
    runner.options.max_epochs = Some(2);
    runner.fit(&mut alone, &mut nilas_core::FixedBatches::new(joined), ())?;
    crate::support::assert_close(
        "the weights",
        &all_weights(&together),
        &all_weights(&alone),
        1e-5,
    );
    Ok(())
}

fn a_checkpoint_remakes_its_task() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 1).max_epochs(2).enable_checkpointing(true).build()?;
    let mut task = Toy { noise: 0.25, ..Toy::new(trainer.device()) };
    let path = trainer.fit(&mut task, &mut loader(4, 2), ())?.best_model_path.unwrap();
    let remade =
        Checkpoint::read(path)?.load(|settings: std::collections::HashMap<String, f32>| {
            Ok(Toy { noise: settings["noise"], ..Toy::new(trainer.device()) })
        })?;
    assert_eq!((remade.noise, all_weights(&remade)), (0.25, all_weights(&task)));
    Ok(())
}

fn mistakes_fail_early_and_list_the_choices() -> Result<()> {
    let fails_after = |builder: TrainerBuilder<Toy>, task: fn(Toy) -> Toy, words: &[&str]| {
        let (watcher, steps) = watch("on_train_batch_start", |_, _| ());
        let mut trainer = builder.max_epochs(3).callback(watcher).build().unwrap();
        let mut task = task(Toy::new(trainer.device()));
        assert_fails(trainer.fit(&mut task, &mut loader(40, 2), &mut loader(8, 2)), words);
        steps.take().len()
    };
    let builder = || quiet(Place::Cpu, 1);
    let choices = ["\"val_los\"", "\"loss\"", "\"val_loss\""];
    assert_eq!(
        fails_after(builder().callback(EarlyStopping::new("val_los")), |task| task, &choices),
        1
    );
    assert_eq!(
        fails_after(
            builder().callback(ModelCheckpoint::new().monitor("val_los")),
            |task| task,
            &choices
        ),
        1
    );
    let on_plateau = |task: Toy| {
        task.optimized_by(|| Optimization::new(AdamW::new(RATE)).schedule(Plateau::new("val_los")))
    };
    assert_eq!(fails_after(builder(), on_plateau, &choices), 1);
    let words = ["limit_val_batches is 0.1 of 4", "at least 0.25", "from 1 to 4"];
    assert_eq!(fails_after(builder().limit_val_batches(0.1), |task| task, &words), 0);
    assert_eq!(fails_after(builder().val_check_interval(21), |task| task, &["has 20 batches"]), 0);

    for (text, words) in [
        ("max_epoch = 3", &["no setting max_epoch;", "max_epochs", "fast_dev_run"][..]),
        ("max_epochs = 'many'", &["max_epochs", "whole number"]),
        ("precision = '16-true'", &["bf16-true", "64-true"]),
        ("max_time = '1:2'", &["max_time", "DD:HH:MM:SS"]),
        ("max_time = -3.5", &["max_time"]),
        ("gradient_clip_algorithm = 'nrm'", &["gradient_clip_algorithm", "`norm` or `value`"]),
        ("max_epochs 3", &["line 1"]),
    ] {
        assert_fails(builder().toml(text), words);
    }
    assert_fails(
        builder().toml("limit_test_batches = 1.5")?.build(),
        &["limit_test_batches", "0 to 1"],
    );
    assert_fails(builder().config_file("absent.toml"), &["absent.toml"]);
    std::fs::write(
        "windows.toml",
        "\u{feff}# A note\r\nprecision = 16\r\nmax_time = \"00:01:00:00\"\r\n",
    )?;
    builder().config_file("windows.toml")?.build()?;
    Ok(())
}

fn print_steps_by_the_environment() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 1).environment()?.build()?;
    print!(
        "{}",
        trainer.fit(&mut Toy::new(trainer.device()), &mut loader(4, 2), ())?.progress.global_step
    );
    Ok(())
}

fn the_environment_gives_settings() -> Result<()> {
    let variables = [
        ("PL_TRAINER_MAX_STEPS", "7"),
        ("PL_TRAINER_BAREBONES", "True"),
        ("PL_TRAINER_PRECISION", "bf16-mixed"),
    ];
    assert_eq!(
        run(program(print_steps_by_the_environment).envs(variables))?.succeeded().stdout,
        "7"
    );
    run(program(print_steps_by_the_environment).env("PL_TRAINER_STEPS", "7"))?
        .failed(1, &["PL_TRAINER_STEPS", "max_steps"]);
    Ok(())
}
