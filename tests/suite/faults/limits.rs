//! Jobs of unusual size, and input past a limit.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use nilas_core::*;
use nilas_data::{DataLoader, from_fn};
use nilas_models::IceVaeConfig;
use nilas_tests::{Place, Result, Suite, assert_fails};

use super::experiment::attempt;
use super::walker::{Walker, numbers, saving, scalar, sgd};
use crate::logs::file_names;
use crate::support::{quiet, values};
use crate::toy::script;

pub fn register(suite: &mut Suite) {
    suite.test(many_metric_names_are_saved_and_too_many_refused);
    suite.test(kept_checkpoints_take_bytes_in_proportion);
    suite.test(a_new_name_at_each_step_writes_bytes_in_proportion);
    suite.test(a_step_clones_no_skipped_field);
    suite.test(a_url_is_never_taken_for_a_path);
    suite.test(a_billion_samples_are_shuffled_without_a_table);
    suite.test(a_model_beyond_the_memory_is_an_error_that_names_the_setting);
}

fn many_metric_names_are_saved_and_too_many_refused() -> Result<()> {
    let fit = |names: usize| {
        let logging = script(move |hook, context, _: &mut Walker| {
            for number in (0..names).filter(|_| hook == "on_train_batch_end") {
                context.log(&format!("layers/{number}/gradient_norm"), 1.0);
            }
        });
        let mut trainer = saving(&names.to_string()).max_epochs(1).callback(logging).build()?;
        trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(2), ())
    };
    fit(7000)?;
    let again = fit(7000)?;
    assert!(again.resumed_from.is_some() && again.metrics.len() > 7000);
    assert_fails(fit(20_000), &["step 0", "10000 different metrics"]);
    Ok(())
}

fn kept_checkpoints_take_bytes_in_proportion() -> Result<()> {
    let bytes = |steps: usize| -> Result<u64> {
        let all = ModelCheckpoint::new().every_n_train_steps(1).save_top_k(None);
        let mut trainer = saving(&steps.to_string()).max_epochs(1).callback(all).build()?;
        trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(steps), ())?;
        let files: Vec<_> =
            std::fs::read_dir(format!("{steps}/checkpoints"))?.collect::<std::io::Result<_>>()?;
        assert_eq!(files.len(), steps + 1);
        Ok(files.iter().map(|file| file.metadata().unwrap().len()).sum())
    };
    assert!(bytes(300)? < 11 * bytes(30)?);
    let too_many = ModelCheckpoint::new().monitor("first").save_top_k(3000);
    let mut trainer = saving("many").max_epochs(1).callback(too_many).build()?;
    assert_fails(
        trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(1), ()),
        &["save_top_k"],
    );
    Ok(())
}

/// All that this process has written so far.
fn bytes_written() -> Result<u64> {
    let counts = std::fs::read_to_string("/proc/self/io")?;
    Ok(counts.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse()?)
}

fn a_new_name_at_each_step_writes_bytes_in_proportion() -> Result<()> {
    let logging = script(|hook, context, _: &mut Walker| {
        if hook == "on_train_batch_end" {
            context.log(&format!("at_{}", context.progress().global_step), 1.0);
        }
    });
    let builder = quiet(Place::Cpu, 1).max_epochs(1).log_every_n_steps(1).callback(logging);
    let mut trainer = builder.logger(CsvLogger::new(LogDir::exactly("run"))).build()?;
    let before = bytes_written()?;
    trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(1000), ())?;
    let rows = std::fs::read_to_string("run/metrics.csv")?;
    assert_eq!(rows.lines().count(), 1001);
    assert!(bytes_written()? - before < 4 * rows.len() as u64);
    Ok(())
}

static CLONES: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
struct Vocabulary;

impl Clone for Vocabulary {
    fn clone(&self) -> Self {
        CLONES.fetch_add(1, Ordering::Relaxed);
        Self
    }
}

#[derive(Module, Debug)]
struct Reader {
    weight: Param<Tensor<1>>,
    #[module(skip)]
    vocabulary: Vocabulary,
}

impl Task for Reader {
    type Batch = Tensor<1>;

    fn training_step(&mut self, _: Tensor<1>, _: &mut Context) -> nilas_core::Result<Tensor<1>> {
        Ok(self.weight.val() * 1.0)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(sgd(1.0))
    }
}

fn a_step_clones_no_skipped_field() -> Result<()> {
    let clones = |steps| -> Result<usize> {
        let mut trainer =
            quiet(Place::Cpu, 1).max_epochs(1).callback(WeightAveraging::ema(0.9)).build()?;
        let mut task = Reader { weight: scalar(0.0, trainer.device()), vocabulary: Vocabulary };
        trainer.fit(&mut task, &mut numbers(steps), ())?;
        Ok(CLONES.swap(0, Ordering::Relaxed))
    };
    assert_eq!(clones(100)?, clones(10)?);
    Ok(())
}

fn a_url_is_never_taken_for_a_path() -> Result<()> {
    for (folder, setting) in [
        ("", ".default_root_dir='s3://bucket/runs'"),
        ("", ".checkpoint_dir='gs://bucket/runs'"),
        ("", ".resume='https://example.invalid/a.ckpt'"),
        ("s3://bucket/runs", ""),
        ("s3://bucket/*", ""),
    ] {
        attempt(folder, setting)?.failed(2, &["://", "URL"]);
        assert!(!file_names(".")?.iter().any(|name| name.ends_with(':')), "{folder}{setting}");
    }
    Ok(())
}

fn a_billion_samples_are_shuffled_without_a_table() -> Result<()> {
    // A table of this many indices would take 8 GB.
    let limit = rustix::process::Rlimit { current: Some(4 << 30), maximum: Some(4 << 30) };
    rustix::process::setrlimit(rustix::process::Resource::Data, limit)?;
    let samples = from_fn(1_000_000_000, |index, _| Ok(index as f32 / 1e9));
    let mut loader = DataLoader::new(samples).batch_size(10_000).shuffle(true);
    let first = values(loader.iter(0, &Device::flex())?.next().unwrap()?);
    let mean = first.iter().sum::<f32>() / 1e4;
    assert!((mean - 0.5).abs() < 0.02 && !first.is_sorted(), "{mean}");
    Ok(())
}

fn a_model_beyond_the_memory_is_an_error_that_names_the_setting() -> Result<()> {
    let limit = rustix::process::Rlimit { current: Some(4 << 30), maximum: Some(4 << 30) };
    rustix::process::setrlimit(rustix::process::Resource::Data, limit)?;
    let mut config = IceVaeConfig::default();
    config.dim = 2048;
    config.dim_mult = vec![1, 2, 2, 2];
    assert_fails(config.init(Seed(0), &Device::flex()), &["dim", "2048", "memory"]);
    Ok(())
}
