//! Corpora of numbered lines, and a task that records the batches which it is given.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::module::Param;
use burn::prelude::*;
use ndarray::{Array1, arr1};
use nilas_core::{AdamW, BatchSource, Context, Error, Optimization, Resume, Seed, Share, Task};
use nilas_data::{Records, ShardFiles, ShardLoader, Shards, TextLines};
use nilas_tests::{Place, Result};

use crate::support::{quiet, variable};

/// Writes files of these lengths into the folder `shards`. Their lines count up from 0.
pub fn write_numbers(lengths: &[usize]) -> Result<TextLines> {
    let _ = std::fs::remove_dir_all("shards");
    std::fs::create_dir("shards")?;
    let mut numbers = 0..;
    for (index, &length) in lengths.iter().enumerate() {
        let lines: String =
            numbers.by_ref().take(length).map(|number| format!("{number}\n")).collect();
        std::fs::write(format!("shards/{index}.txt"), lines)?;
    }
    Ok(TextLines::open(["shards"])?)
}

/// The number that starts a line.
pub fn number(line: &str) -> nilas_core::Result<u32> {
    line.split(' ').next().unwrap_or_default().parse().map_err(Error::invalid)
}

/// A line has from none to four tokens, and no two tokens of a corpus are equal.
pub fn tokens(number: u32) -> Vec<u32> {
    (0..number % 5).map(|place| 5 * number + place).collect()
}

/// A sample is a line's number, or a block of three of its `tokens`.
pub fn loader<F: Shards<Record = String>>(lines: F, packs: bool) -> ShardLoader<F, Array1<i64>> {
    match packs {
        true => ShardLoader::packed(lines, 3, |line| number(&line).map(tokens)),
        false => ShardLoader::new(lines, |line, _| Ok(arr1(&[number(&line)?.into()]))),
    }
}

/// All the values that the `loader` of so many lines has, in order.
pub fn all_values(lines: usize, packs: bool) -> Vec<u32> {
    let numbers = 0..lines as u32;
    if packs { numbers.flat_map(tokens).collect() } else { numbers.collect() }
}

pub fn integers(batch: Tensor<2, Int>) -> Vec<u32> {
    batch.into_data().iter::<i64>().map(|value| value as u32).collect()
}

/// A format as a user would write it, which counts the records that are read.
pub struct Counted(pub TextLines, pub Arc<AtomicUsize>);

impl Shards for Counted {
    type Record = String;

    fn files(&self) -> &ShardFiles {
        self.0.files()
    }

    fn align(&self, file: &Path, offset: u64) -> nilas_core::Result<u64> {
        self.0.align(file, offset)
    }

    fn open(&self, file: &Path, offset: u64) -> nilas_core::Result<Records<String>> {
        let count = Arc::clone(&self.1);
        Ok(Box::new(self.0.open(file, offset)?.inspect(move |_| _ = count.fetch_add(1, Relaxed))))
    }
}

/// The same, as a format that can start quickly only at every so many bytes.
pub struct SlowToSeek(pub Counted, pub usize);

impl Shards for SlowToSeek {
    type Record = String;

    fn files(&self) -> &ShardFiles {
        self.0.files()
    }

    fn open(&self, file: &Path, offset: u64) -> nilas_core::Result<Records<String>> {
        self.0.open(file, offset)
    }

    fn seek_points(&self, file: &Path) -> nilas_core::Result<Option<Vec<u64>>> {
        Ok(Some((0..file.metadata()?.len()).step_by(self.1).collect()))
    }
}

pub type Stream = dyn BatchSource<Batch = Tensor<2, Int>>;

pub fn share(epoch: u64) -> Share {
    Share::new(Seed(1), epoch, &Device::flex())
}

/// The values of each batch of a share. Every batch must have some.
pub fn read(stream: &mut Stream, share: &Share) -> nilas_core::Result<Vec<Vec<u32>>> {
    stream.batches(share)?.map(|batch| Ok(integers(batch?.data.expect("data")))).collect()
}

pub fn sorted(batches: &[Vec<u32>]) -> Vec<u32> {
    let mut values = batches.concat();
    values.sort_unstable();
    values
}

/// Writes each training batch into the folder `seen`.
#[derive(Module, Debug)]
struct Recorder {
    weight: Param<Tensor<1>>,
    #[module(skip)]
    latest: Vec<u32>,
}

impl Task for Recorder {
    type Batch = Tensor<2, Int>;

    fn training_step(
        &mut self,
        batch: Self::Batch,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        self.latest = integers(batch);
        Ok(self.weight.val().sum())
    }

    fn on_train_batch_end(&mut self, context: &mut Context) -> nilas_core::Result<()> {
        let name = format!("seen/{}-{}", context.progress().epoch, self.latest[0]);
        let earlier = std::fs::read_to_string(&name).unwrap_or_default();
        Ok(std::fs::write(name, format!("{earlier}{:?}\n", self.latest))?)
    }

    fn on_step_end(&mut self, context: &mut Context) -> nilas_core::Result<()> {
        let fails_after = variable("FAILS_AFTER", u64::MAX);
        nilas_core::ensure!(context.progress().global_step != fails_after, "as planned");
        Ok(())
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.1)))
    }
}

/// The values that a `Recorder` has been given in an epoch, sorted.
pub fn seen_in_epoch(epoch: u64) -> Result<Vec<u32>> {
    let mut seen = Vec::new();
    for file in std::fs::read_dir("seen")? {
        let file = file?;
        if file.file_name().to_string_lossy().starts_with(&format!("{epoch}-")) {
            for line in std::fs::read_to_string(file.path())?.lines() {
                seen.extend(serde_json::from_str::<Vec<u32>>(line)?);
            }
        }
    }
    seen.sort_unstable();
    Ok(seen)
}

/// Trains on the folder `shards` with two batches in each step, and prints the records that it read.
pub fn fit_on_the_stream() -> Result<()> {
    let ranks: usize = variable("RANKS", 1);
    let mut builder = quiet(Place::Cpu, ranks)
        .enable_checkpointing(true)
        .accumulate_grad_batches(2 / ranks)
        .max_epochs(variable("EPOCHS", 1));
    if let Ok(path) = std::env::var("CHECKPOINT") {
        builder = builder.resume(Resume::From(path.into()));
    }
    let mut trainer = builder.build()?;
    let reads = Arc::new(AtomicUsize::new(0));
    let lines = Counted(TextLines::open(["shards"])?, Arc::clone(&reads));
    let mut stream = loader(lines, variable("PACKS", false))
        .batch_size(variable("BATCH_SIZE", 10))
        .shuffle(variable("SHUFFLE", 200));
    std::fs::create_dir_all("seen")?;
    let weight = Param::from_tensor(Tensor::ones([1], trainer.device()));
    let mut task = Recorder { weight, latest: Vec::new() };
    trainer.fit(&mut task, &mut stream, ())?;
    println!("{}", reads.load(Relaxed));
    Ok(())
}
