//! The callbacks that watch a run, and the finders.

use std::time::Duration;

use nilas_core::{
    Checkpoint, DeviceStatsMonitor, Interval, LearningRateMonitor, LrSweep, ModelCheckpoint,
    NonFiniteGuard, Profiler, Seed, ThroughputMonitor, Timer, WeightAveraging,
};
use nilas_data::{DataLoader, Dataset, from_fn};
use nilas_tests::{Need, Place, Result, Suite, assert_fails};

use crate::logs::file_names;
use crate::precision::overflowing;
use crate::support::{all_weights, assert_close, quiet};
use crate::toy::{Points, RATE, Toy, loader, script, watch};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(the_average_skips_skipped_updates_and_is_what_validation_sees);
    suite.on_each_device(monitors_log_rates_throughput_and_memory);
    suite.test(the_timer_stops_after_a_step_or_an_epoch);
    suite.test(the_guard_names_the_batch_whose_loss_isnt_finite);
    suite.test(the_profiler_blames_a_slow_loader_and_only_that);
    suite.test(checkpoints_follow_their_options);
    suite.test(the_finders_leave_the_task_as_it_was);
    suite.test_with(&[Need::WholeGpu], the_batch_size_finder_stops_below_a_full_gpu);
}

fn the_average_skips_skipped_updates_and_is_what_validation_sees(place: Place) -> Result<()> {
    let (stepper, steps) = watch("on_step_end", |_, task| all_weights(task));
    let (validator, validated) = watch("on_validation_batch_start", |_, task| all_weights(task));
    let builder = overflowing(place, 1, &[2])
        .max_epochs(2)
        .num_sanity_val_steps(0)
        .enable_checkpointing(true);
    let mut trainer = builder
        .callback(WeightAveraging::ema(0.75))
        .callback(stepper)
        .callback(validator)
        .build()?;
    let mut task = Toy::new(trainer.device());
    let path =
        trainer.fit(&mut task, &mut loader(8, 2), &mut loader(2, 2))?.best_model_path.unwrap();

    let mut steps = steps.take();
    assert_eq!(steps.remove(2), steps[1]);
    let average = |count: usize| {
        let mix = |old: Vec<f32>, new: Vec<f32>| {
            old.iter().zip(new).map(|(a, b)| 0.75 * a + 0.25 * b).collect()
        };
        steps[..count].iter().cloned().reduce(mix).unwrap()
    };
    assert_close("the first validation's", &validated.borrow()[0], &average(3), 1e-6);
    assert_close("the final weights", &all_weights(&task), &average(7), 1e-6);
    let checkpoint = Checkpoint::read(path)?;
    let mut loaded = Toy::new(trainer.device());
    checkpoint.load_unaveraged_weights(&mut loaded)?;
    assert_eq!(all_weights(&loaded), steps[6]);
    checkpoint.load_averaged_weights(&mut loaded)?;
    assert_eq!(all_weights(&loaded), all_weights(&task));

    // Training went on from the weights, not from the average.
    let mut trainer = overflowing(place, 1, &[2]).max_epochs(2).build()?;
    let mut plain = Toy::new(trainer.device());
    trainer.fit(&mut plain, &mut loader(8, 2), ())?;
    assert_close("the weights", &all_weights(&plain), &steps[6], 1e-3);
    Ok(())
}

fn monitors_log_rates_throughput_and_memory(place: Place) -> Result<()> {
    let builder =
        quiet(place, 1).max_epochs(2).callback(LearningRateMonitor::new().log_momentum(true));
    let mut trainer =
        builder.callback(ThroughputMonitor::new()).callback(DeviceStatsMonitor::new()).build()?;
    let metrics = trainer.fit(&mut Toy::new(trainer.device()), &mut loader(12, 3), ())?.metrics;
    assert_eq!((metrics["lr"], metrics["lr-momentum"]), (RATE, 0.9));
    assert!((metrics["samples_per_sec"] / metrics["steps_per_sec"] - 3.0).abs() < 1e-9);
    assert!(metrics["memory/host"] > 0.001);
    assert_eq!(
        metrics.get("memory/device_peak").is_some_and(|peak| *peak > 0.0),
        place == Place::Gpu
    );
    Ok(())
}

fn the_timer_stops_after_a_step_or_an_epoch() -> Result<()> {
    for (interval, steps) in [(Interval::Step, 1), (Interval::Epoch, 5)] {
        let mut trainer = quiet(Place::Cpu, 1)
            .max_epochs(9)
            .callback(Timer::new(Duration::ZERO).interval(interval))
            .build()?;
        let report = trainer.fit(&mut Toy::new(trainer.device()), &mut loader(10, 2), ())?;
        assert!(
            report.progress.global_step == steps && report.metrics["elapsed_s"] > 0.0,
            "{report:?}"
        );
    }
    Ok(())
}

fn the_guard_names_the_batch_whose_loss_isnt_finite() -> Result<()> {
    let fit = |guard: NonFiniteGuard| {
        let spoiler = script(|_, context, task: &mut Toy| {
            task.gain = if context.progress().global_step == 3 { f32::NAN } else { 1.0 };
        });
        let mut trainer = overflowing(Place::Cpu, 1, &[])
            .max_epochs(2)
            .callback(spoiler)
            .callback(guard)
            .build()?;
        trainer.fit(&mut Toy::new(trainer.device()), &mut loader(10, 2), ())
    };
    assert_fails(fit(NonFiniteGuard::new()), &["step 4", "the loss is NaN in batch 3 of epoch 0"]);
    assert_fails(fit(NonFiniteGuard::new().immediate(true)), &["step 3", "NaN in batch 3"]);
    assert_eq!(fit(NonFiniteGuard::new().patience(1))?.progress.skipped_updates, 1);
    Ok(())
}

fn the_profiler_blames_a_slow_loader_and_only_that() -> Result<()> {
    let nap = |on: bool| std::thread::sleep(Duration::from_millis(60) * on.into());
    for slow_part in ["loader", "backward"] {
        let profiler = Profiler::new();
        let slow_loader = slow_part == "loader";
        let sleeper =
            script(move |hook, _, _: &mut Toy| nap(!slow_loader && hook == "on_before_backward"));
        let mut trainer = quiet(Place::Cpu, 1)
            .max_epochs(1)
            .callback(profiler.clone())
            .callback(sleeper)
            .build()?;
        let data = from_fn(6, move |index, rng| {
            nap(slow_loader);
            Points(6).get(index, rng)
        });
        trainer.fit(&mut Toy::new(trainer.device()), &mut DataLoader::new(data), ())?;
        let profile = profiler.profile();
        assert_eq!(profile.parts().max_by_key(|part| part.1).unwrap().0, slow_part, "{profile}");
        assert_eq!(profile.to_string().contains("The loader is the bottleneck"), slow_loader);
    }
    Ok(())
}

fn checkpoints_follow_their_options() -> Result<()> {
    let fit = |folder: &str, callback: ModelCheckpoint, settings: &str| -> Result<String> {
        let builder = quiet(Place::Cpu, 1).max_epochs(2).callback(callback.dirpath(folder));
        let mut trainer = builder.toml(settings)?.build()?;
        trainer.fit(&mut Toy::new(trainer.device()), &mut loader(8, 2), &mut loader(2, 2))?;
        Ok(file_names(folder)?.join(" ").replace(".ckpt", ""))
    };
    let all = || {
        ModelCheckpoint::new().save_top_k(None).filename("{step}").auto_insert_metric_name(false)
    };
    assert_eq!(fit("steps", all().every_n_train_steps(3), "")?, "3 6");
    assert_eq!(fit("steps", all().every_n_train_steps(6), "")?, "3 6-v1 6");
    assert_eq!(
        fit("steps", all().every_n_train_steps(3).enable_version_counter(false), "")?,
        "3 6-v1 6"
    );
    assert_eq!(fit("epochs", all().every_n_epochs(2), "")?, "8");
    assert_eq!(fit("time", all().train_time_interval(Duration::ZERO), "max_steps = 3")?, "1 2 3");
    assert_eq!(fit("validations", all(), "val_check_interval = 3")?, "3 7");
    assert_eq!(fit("ends", all().save_on_train_epoch_end(true), "val_check_interval = 3")?, "4 8");
    assert_eq!(fit("fixed", ModelCheckpoint::new().filename("best"), "")?, "best");
    assert_eq!(
        fit(
            "none",
            ModelCheckpoint::new().save_top_k(0).save_last(true).save_weights_only(true),
            ""
        )?,
        "last"
    );
    assert_eq!(nilas_core::files::read_tensors("none/last.ckpt".as_ref())?.tensors.len(), 2);
    assert_fails(
        fit("both", all().every_n_epochs(1).every_n_train_steps(1), ""),
        &["takes one of"],
    );

    let saver = ModelCheckpoint::new().dirpath("failed").save_on_exception(true);
    let mut trainer = quiet(Place::Cpu, 1).max_epochs(1).callback(saver).build()?;
    let flawed = from_fn(9, |index, rng| {
        if index < 3 { Points(9).get(index, rng) } else { Err(nilas_core::Error::failed("no")) }
    });
    assert_fails(
        trainer.fit(&mut Toy::new(trainer.device()), &mut DataLoader::new(flawed), ()),
        &["sample 3"],
    );
    assert_eq!(Checkpoint::read("failed/exception.ckpt")?.progress().applied_updates, 3);
    Ok(())
}

fn the_finders_leave_the_task_as_it_was() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 2).build()?;
    let mut task = Toy::new(trainer.device());
    let before = all_weights(&task);
    let curve = trainer.lr_find(
        &mut task,
        &mut loader(512, 256),
        LrSweep::default().min_lr(1e-5).max_lr(1e3),
    )?;
    let suggestion = curve.suggestion().unwrap();
    assert!(
        (3e-3..1.0).contains(&suggestion) && curve.points.len() < 100,
        "{suggestion} of {curve:?}"
    );
    assert_eq!(trainer.scale_batch_size(&mut task, 100, |size| Ok(loader(999, size)))?, 100);
    assert_eq!(trainer.scale_batch_size(&mut task, 100, |size| Ok(loader(20, size)))?, 32);
    assert_eq!(all_weights(&task), before);
    Ok(())
}

fn the_batch_size_finder_stops_below_a_full_gpu() -> Result<()> {
    use burn::module::{Module, Param};
    use burn::tensor::Tensor;
    use nilas_core::{AdamW, Context, FixedBatches, Optimization, Task};

    /// Keeps 1 GiB in each of 12 layers for each sample.
    #[derive(Module, Debug)]
    struct Hog {
        weight: Param<Tensor<2>>,
    }
    impl Task for Hog {
        type Batch = usize;
        fn training_step(
            &mut self,
            samples: usize,
            context: &mut Context,
        ) -> nilas_core::Result<Tensor<1>> {
            let row = Seed(0).rng().normal_tensor([1, 64], context.device());
            let large = row.expand([1 << 22, 64]);
            Ok((0..12 * samples).fold(large, |x, _| x.matmul(self.weight.val())).mean())
        }
        fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
            Ok(Optimization::new(AdamW::new(0.0)))
        }
    }
    let mut trainer = quiet(Place::Gpu, 1).max_steps(1).build()?;
    let mean = Tensor::full([64, 64], 1.0 / 64.0, trainer.device());
    let mut task = Hog { weight: Param::from_tensor(mean) };
    let data = |size| FixedBatches::new([(size, size); 3]);
    let size = trainer.scale_batch_size(&mut task, 64, |size| Ok(data(size)))?;
    assert!((1..64).contains(&size), "{size}");
    assert_fails(
        trainer.fit(&mut task, &mut data(2 * size + 2), ()),
        &["out of memory", "smaller batch"],
    );
    trainer.fit(&mut task, &mut data(1), ())?;
    Ok(())
}
