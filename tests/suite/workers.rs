//! Loader workers under a trainer: long runs, and samples that fail.

use std::collections::VecDeque;

use burn::tensor::Device;
use nilas_core::{Error, Rng, gpu};
use nilas_data::{DataLoader, Dataset};
use nilas_precision::PrecisionMode;
use nilas_tests::{Place, Result, Suite, assert_fails, program, run};

use crate::support::quiet;
use crate::toy::{Points, Toy, loader, script, watch};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(a_hundred_epochs_stay_flat_while_another_thread_drops_tensors);
    suite.test(a_failing_sample_is_one_error_that_names_rank_sample_and_cause);
    suite.program(train_on_a_bad_sample);
    suite.test(failing_samples_can_be_skipped_and_are_counted);
}

#[derive(Debug)]
pub struct Usage {
    pub resident_kib: u64,
    pub threads: u64,
    pub open_files: usize,
    pub device_bytes: u64,
}

impl Usage {
    pub fn is_about(&self, early: &Self) -> bool {
        self.resident_kib < early.resident_kib + 32 * 1024
            && self.device_bytes <= early.device_bytes + (32 << 20)
            && self.threads <= early.threads
            && self.open_files <= early.open_files
    }

    pub fn now(device: &Device) -> Self {
        let status = std::fs::read_to_string("/proc/self/status").expect("a Linux machine");
        let field = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            line.and_then(|line| line.split_whitespace().next()?.parse().ok()).expect(name)
        };
        Self {
            resident_kib: field("VmRSS:"),
            threads: field("Threads:"),
            open_files: std::fs::read_dir("/proc/self/fd").expect("a Linux machine").count(),
            device_bytes: gpu::memory(device)
                .expect("a live device")
                .map_or(0, |memory| memory.reserved),
        }
    }
}

fn a_hundred_epochs_stay_flat_while_another_thread_drops_tensors(place: Place) -> Result<()> {
    let (sender, tensors) = std::sync::mpsc::sync_channel(8);
    std::thread::spawn(move || {
        let mut kept = VecDeque::new();
        for tensor in tensors {
            kept.push_front(tensor);
            kept.truncate(5);
        }
    });
    for precision in [PrecisionMode::F32, PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed] {
        for (workers, pinned) in
            [0, 1, 8].into_iter().flat_map(|workers| [(workers, false), (workers, true)])
        {
            let sender = sender.clone();
            let hoarder = script(move |hook, context, _: &mut Toy| {
                if hook == "on_train_batch_end" {
                    // A megabyte, so that a leak of these would show.
                    sender.send(context.loss().unwrap().clone().expand([1 << 18]) + 1.0).unwrap();
                }
            });
            let (watcher, usages) = watch("on_train_epoch_end", |context, _| {
                (context.progress().epoch % 33 == 0).then(|| Usage::now(context.device()))
            });
            let mut trainer = quiet(place, 2)
                .precision(precision)
                .max_epochs(100)
                .callback(hoarder)
                .callback(watcher)
                .build()?;
            let data = |len| loader(len, 4).num_workers(workers).pin_memory(pinned);
            let mut task = Toy::new(trainer.device());
            let report = trainer.fit(&mut task, &mut data(16).shuffle(true), &mut data(6))?;
            assert!(report.progress.epoch == 100 && report.metrics["loss"] < 0.02, "{report:?}");

            let usages: Vec<_> = usages.take().into_iter().flatten().collect();
            assert!(
                usages[3].is_about(&usages[1]),
                "{precision} with {workers} workers, pinned {pinned}: {usages:?}"
            );
        }
    }
    Ok(())
}

/// Sample 6 fails, and sample 13 panics.
struct Flawed(usize);

impl Dataset for Flawed {
    type Sample = <Points as Dataset>::Sample;

    fn len(&self) -> usize {
        self.0
    }

    fn get(&self, index: usize, rng: &mut Rng) -> nilas_core::Result<Self::Sample> {
        match index {
            6 => Err(Error::failed("the disk is on fire")),
            13 => panic!("the parser tripped"),
            _ => Points(self.0).get(index, rng),
        }
    }
}

fn train_on_a_bad_sample() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 3).max_epochs(2).build()?;
    let mut data = DataLoader::new(Flawed(12)).batch_size(4).num_workers(2);
    Ok(trainer.fit(&mut Toy::new(trainer.device()), &mut data, ()).map(drop)?)
}

fn a_failing_sample_is_one_error_that_names_rank_sample_and_cause() -> Result<()> {
    run(&mut program(train_on_a_bad_sample))?
        .failed(1, &["rank 1", "step 0", "sample 6", "the disk is on fire"]);
    Ok(())
}

fn failing_samples_can_be_skipped_and_are_counted() -> Result<()> {
    for workers in [0, 2] {
        let mut trainer = quiet(Place::Cpu, 1).max_epochs(3).build()?;
        let data = |most| {
            DataLoader::new(Flawed(16)).batch_size(4).num_workers(workers).skip_failed_samples(most)
        };
        let mut task = Toy::new(trainer.device());
        let mut lenient = data(2);
        assert_eq!(trainer.fit(&mut task, &mut lenient, ())?.progress.skipped_samples, 6);
        assert!(lenient.skipped_samples().eq([6, 13]));
        let words = ["after 1 skipped", "sample 13", "panicked: the parser tripped"];
        assert_fails(trainer.fit(&mut task, &mut data(1), ()), &words);
    }
    Ok(())
}
