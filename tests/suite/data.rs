//! The loader alone.

use std::time::Duration;

use burn::tensor::Device;
use nilas_data::{BatchSource, DataLoader, Dataset, Rng, Seed, Share};
use nilas_tests::{Place, Result, Suite};

use crate::support::{device, values};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(batches_are_the_same_for_any_workers_and_new_each_epoch);
}

/// An index with an augmentation. Samples take uneven times, so workers finish out of order.
struct Uneven;

impl Dataset for Uneven {
    type Sample = (f32, f32);

    fn len(&self) -> usize {
        37
    }

    fn get(&self, index: usize, rng: &mut Rng) -> nilas_data::Result<(f32, f32)> {
        std::thread::sleep(Duration::from_micros((index as u64 * 7919) % 1500));
        Ok((index as f32, rng.uniform()))
    }
}

fn epoch(workers: usize, seed: u64, epoch: u64, device: &Device) -> Result<Vec<(f32, f32)>> {
    let mut loader = DataLoader::new(Uneven)
        .batch_size(3)
        .shuffle(true)
        .num_workers(workers)
        .pin_memory(workers > 1);
    let mut samples = Vec::new();
    for batch in loader.batches(&Share::new(Seed(seed), epoch, device))? {
        let (indices, draws) = batch?.data.unwrap();
        samples.extend(values(indices).into_iter().zip(values(draws)));
    }
    Ok(samples)
}

fn batches_are_the_same_for_any_workers_and_new_each_epoch(place: Place) -> Result<()> {
    let device = device(place)?;
    let first = epoch(0, 1, 0, &device)?;
    for workers in [1, 3, 8] {
        assert_eq!(epoch(workers, 1, 0, &device)?, first);
    }
    let mut indices: Vec<_> = first.iter().map(|sample| sample.0 as usize).collect();
    indices.sort();
    assert!(indices.into_iter().eq(0..37));
    // Adding the epoch to the seed would make the second of these the first.
    for other in [epoch(3, 1, 1, &device)?, epoch(3, 0, 1, &device)?] {
        assert!(!other.iter().map(|sample| sample.0).eq(first.iter().map(|sample| sample.0)));
        assert!(other.iter().all(|sample| !first.contains(sample)));
    }
    Ok(())
}
