//! Nilas's side of `peers/bench_images.py`: `loaders images|tars|raw|resume PATH WORKERS`. It prints
//! samples a second, or for `resume` the seconds to the first batch after ten million samples.

use std::time::Instant;

use burn::tensor::Device;
use nilas_datasets::{ImageFolder, Transform, WebDataset};
use nilas_tests::Result;
use nilas_trainer::core::{BatchSource, Error, Seed, Share};
use nilas_trainer::data::{DataLoader, ShardLoader, TextLines};

const BATCH_SIZE: usize = 32;

fn share(epoch: u64) -> Share {
    Share::new(Seed(0), epoch, &Device::flex())
}

/// The median of three epochs, after one to warm up.
fn samples_a_second(mut source: impl BatchSource) -> Result<f64> {
    let mut rates = Vec::new();
    for epoch in 0..4 {
        let start = Instant::now();
        let sizes = source.batches(&share(epoch))?.map(|batch| batch.map(|batch| batch.samples));
        rates.push(sizes.sum::<Result<usize, Error>>()? as f64 / start.elapsed().as_secs_f64());
    }
    rates[1..].sort_by(f64::total_cmp);
    Ok(rates[2])
}

fn seconds_to_resume(path: &str, workers: usize) -> Result<f64> {
    let open = || {
        let loader = ShardLoader::new(TextLines::open([path])?, |line, _| Ok(line));
        Result::<_>::Ok(loader.batch_size(BATCH_SIZE).shuffle(10_000).num_workers(workers))
    };
    let mut resumed = share(0);
    resumed.first = 10_000_000 / BATCH_SIZE;
    let mut loader = open()?;
    let next_eight = loader.batches(&share(0))?.skip(resumed.first).take(8);
    let expected = next_eight.map(|batch| Ok(batch?.data)).collect::<Result<Vec<_>>>()?;

    let start = Instant::now();
    let found = open()?
        .batches(&resumed)?
        .take(8)
        .map(|batch| Ok(batch?.data))
        .collect::<Result<Vec<_>>>()?;
    let seconds = start.elapsed().as_secs_f64();
    assert!(found.len() == 8 && found == expected, "the resumed stream differs");
    Ok(seconds)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let usage = || Error::invalid("usage: loaders images|tars|raw|resume PATH WORKERS");
    let [kind, path, workers] = &arguments[..] else { return Err(usage().into()) };
    let workers = workers.parse()?;
    let transform = Transform::random_resized_crop(224).flip(true).imagenet();
    let figure = match kind.as_str() {
        "images" => {
            let loader = DataLoader::new(ImageFolder::open(path, transform)?).shuffle(true);
            samples_a_second(loader.batch_size(BATCH_SIZE).num_workers(workers))?
        }
        "tars" => {
            let loader = ShardLoader::new(WebDataset::open([path])?, move |sample, rng| {
                Ok((transform.apply(sample.bytes("jpg")?, rng)?, sample.integer("cls")?))
            });
            samples_a_second(loader.shuffle(500).batch_size(BATCH_SIZE).num_workers(workers))?
        }
        "raw" => {
            let loader = ShardLoader::new(WebDataset::open([path])?, |sample, _| {
                Ok((sample.bytes("jpg")?.len() as i64, sample.integer("cls")?))
            });
            samples_a_second(loader.shuffle(500).batch_size(BATCH_SIZE).num_workers(workers))?
        }
        "resume" => seconds_to_resume(path, workers)?,
        _ => return Err(usage().into()),
    };
    println!("{figure}");
    Ok(())
}
