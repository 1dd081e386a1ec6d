//! The loader alone.

mod contents;
mod contract;
mod corpus;
mod resuming;
mod streams;
mod text;

use std::sync::Arc;
use std::time::Duration;

use burn::tensor::{Device, Tensor};
use ndarray::Array1;
use nilas_data::{
    BatchSource, DataLoader, Dataset, LengthBuckets, Padded, Rng, Seed, Share, StreamLoader,
    WeightedSampler, from_fn,
};
use nilas_tests::{Place, Result, Suite, assert_fails};

use crate::support::{device, values};
use crate::workers::Usage;

pub fn register(suite: &mut Suite) {
    contents::register(suite);
    contract::register(suite);
    resuming::register(suite);
    streams::register(suite);
    text::register(suite);
    suite.test(the_prelude_leaves_a_vecs_own_methods_alone);
    suite.test(a_stream_of_any_iterator_can_skip_its_errors);
    suite.on_each_device(batches_are_the_same_for_any_workers_and_new_each_epoch);
    suite.test(a_sample_that_never_returns_is_named_within_the_timeout);
    suite.test(sixteen_workers_share_ten_million_strings);
    suite.on_each_device(thousands_of_abandoned_epochs_leak_nothing);
    suite.test(samplers_weigh_bucket_and_drop);
    suite.test(a_stream_is_shuffled_and_divided_among_ranks);
    suite.on_each_device(sequences_are_padded_and_integers_uploaded);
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

fn share() -> Share {
    Share::new(Seed(1), 0, &Device::flex())
}

/// Each batch's values.
fn read(source: &mut impl BatchSource<Batch = Tensor<1>>, share: &Share) -> Result<Vec<Vec<f32>>> {
    source.batches(share)?.map(|batch| Ok(values(batch?.data.unwrap()))).collect()
}

fn counting(len: usize) -> DataLoader<Vec<f32>> {
    DataLoader::new((0..len).map(|index| index as f32).collect())
}

fn a_sample_that_never_returns_is_named_within_the_timeout() -> Result<()> {
    let sample = |index| {
        if index == 5 {
            std::thread::sleep(Duration::MAX);
        }
        Ok(index as f32)
    };
    let timeout = Duration::from_millis(500);
    for workers in [0, 3] {
        let mut loader = DataLoader::new(from_fn(9, move |index, _| sample(index)))
            .batch_size(2)
            .num_workers(workers)
            .timeout(timeout);
        assert_fails(read(&mut loader, &share()), &["sample 5 hasn't loaded after 500ms"]);
    }
    let mut stream =
        StreamLoader::new(move |_| Ok((0..9).map(sample))).batch_size(2).timeout(timeout);
    assert_fails(read(&mut stream, &share()), &["sample 5 of the stream hasn't loaded"]);
    Ok(())
}

fn sixteen_workers_share_ten_million_strings() -> Result<()> {
    let strings = Arc::new((0..10_000_000).map(|index| format!("{index:08}")).collect::<Vec<_>>());
    let peak = |workers| -> Result<u64> {
        let mut loader = DataLoader::new(Arc::clone(&strings))
            .batch_size(1000)
            .shuffle(true)
            .num_workers(workers);
        let mut most = 0;
        for (number, batch) in loader.batches(&share())?.enumerate() {
            assert_eq!(batch?.samples, 1000);
            if number % 500 == 0 {
                most = most.max(Usage::now(&Device::flex()).resident_kib);
            }
        }
        Ok(most)
    };
    // The strings take over 500 MB; 32 batches take 2.
    let one = peak(1)?;
    let sixteen = peak(16)?;
    assert!(one > 500_000 && sixteen < one + 16 * 1024, "{one} KiB, then {sixteen}");
    Ok(())
}

fn thousands_of_abandoned_epochs_leak_nothing(place: Place) -> Result<()> {
    let device = device(place)?;
    let row = || Ok(Array1::<f32>::ones(10_000));
    let mut loader = DataLoader::new(from_fn(99, move |_, _| row()))
        .batch_size(4)
        .num_workers(3)
        .pin_memory(true);
    let mut stream =
        StreamLoader::new(move |_| Ok(std::iter::repeat_with(row))).batch_size(4).pin_memory(true);
    let mut usages = Vec::new();
    for epoch in 0..3000 {
        let share = Share::new(Seed(0), epoch, &device);
        let taken = epoch as usize % 3;
        assert_eq!(loader.batches(&share)?.take(taken).flatten().count(), taken);
        assert_eq!(stream.batches(&share)?.take(taken).flatten().count(), taken);
        usages.extend((epoch % 1000 == 999).then(|| Usage::now(&device)));
    }
    assert!(usages[2].is_about(&usages[0]), "{usages:?}");
    Ok(())
}

fn samplers_weigh_bucket_and_drop() -> Result<()> {
    assert_eq!(
        read(&mut counting(5).batch_size(2).drop_last(true), &share())?,
        [[0.0, 1.0], [2.0, 3.0]]
    );

    let weighted = |draws| WeightedSampler::new([1.0, 0.0, 3.0, 1e-9], draws);
    let drawn = read(&mut counting(4).batch_size(999).sampler(weighted(4000)), &share())?.concat();
    let counts = [0.0, 1.0, 2.0].map(|index| drawn.iter().filter(|found| **found == index).count());
    assert!(
        counts[0].abs_diff(1000) < 100 && counts[1] == 0 && counts[0] + counts[2] == 4000,
        "{counts:?}"
    );
    let once = read(&mut counting(4).sampler(weighted(3).replacement(false)), &share())?.concat();
    assert_eq!((once[0] + once[1], once[2]), (2.0, 3.0));
    assert_fails(
        read(&mut counting(4).sampler(weighted(4).replacement(false)), &share()),
        &["there are 3"],
    );
    assert_fails(
        read(&mut counting(5).sampler(weighted(4)), &share()),
        &["4 weights for 5 samples"],
    );

    let batches =
        read(&mut counting(1003).batch_size(10).sampler(LengthBuckets::new(0..1003)), &share())?;
    assert!(batches[..100].iter().all(|batch| batch[9] - batch[0] < 60.0) && !batches.is_sorted());
    let mut all = batches.concat();
    all.sort_by(f32::total_cmp);
    assert!(all.into_iter().eq((0..1003).map(|index| index as f32)));
    Ok(())
}

fn a_stream_is_shuffled_and_divided_among_ranks() -> Result<()> {
    let mut stream = StreamLoader::new(|_| Ok((0..23).map(|index| Ok(index as f32))))
        .batch_size(3)
        .shuffle_buffer(9);
    let whole = read(&mut stream, &share())?;
    assert!(!whole.concat().is_sorted() && whole.concat().iter().sum::<f32>() == 253.0);
    for rank in 0..3 {
        assert!(
            read(&mut stream, &share().of_rank(rank, 3))?
                .iter()
                .eq(whole.iter().skip(rank).step_by(3))
        );
    }
    assert_eq!(read(&mut stream.drop_last(true), &share())?, whole[..7]);
    let mut flawed = StreamLoader::new(|_| Ok((0..9).map(|index| Ok((12 / (4 - index)) as f32))));
    assert_fails(read(&mut flawed, &share()), &["sample 4 of the stream", "divide by zero"]);
    Ok(())
}

fn a_stream_of_any_iterator_can_skip_its_errors() -> Result<()> {
    let sample = |index| match index % 4 {
        3 => Err(nilas_data::Error::invalid("a bad line")),
        _ => Ok(index as f32),
    };
    let stream = |most| {
        StreamLoader::new(move |_| Ok((0..9).map(sample))).batch_size(3).skip_failed_samples(most)
    };
    assert_eq!(read(&mut stream(2), &share())?, [&[0.0, 1.0, 2.0][..], &[4.0, 5.0, 6.0], &[8.0]]);
    assert_eq!(stream(2).batches(&share())?.flatten().map(|batch| batch.skipped).sum::<usize>(), 2);
    assert_fails(read(&mut stream(1), &share()), &["sample 7 of", "after 1 skipped", "a bad line"]);
    assert_fails(read(&mut stream(0), &share()), &["sample 3 of the stream", "a bad line"]);
    Ok(())
}

fn the_prelude_leaves_a_vecs_own_methods_alone() -> Result<()> {
    use nilas_trainer::prelude::*;

    let numbers = Vec::from([1.0_f32, 2.0]);
    let shared = Arc::new(numbers.clone());
    let borrowed = &numbers;
    assert_eq!([numbers.get(1), borrowed.get(1), shared.get(1)], [Some(&2.0); 3]);
    assert_eq!(numbers[..].get(1..), Some(&[2.0][..]));
    assert_eq!(Vec::from([String::from("ice")]).get(1), None);
    assert_eq!(DataLoader::new(shared).batch_count(), Some(2));
    assert_eq!(DataLoader::new(numbers).dataset().get(2), None);
    Ok(())
}

fn sequences_are_padded_and_integers_uploaded(place: Place) -> Result<()> {
    let share = Share::new(Seed(0), 0, &device(place)?);
    let samples = [&[7i64, 8, 9][..], &[], &[5]]
        .map(|tokens| (Padded(ndarray::arr1(tokens)), tokens.len().to_string()));
    let mut loader = DataLoader::new(samples.to_vec()).batch_size(3).pin_memory(true);
    let ((tokens, lengths), names) = loader.batches(&share)?.next().unwrap()?.data.unwrap();
    assert_eq!(values((tokens + 1).float()), [8.0, 9.0, 10.0, 1.0, 1.0, 1.0, 6.0, 1.0, 1.0]);
    assert_eq!((values(lengths.float()), names.concat()), (vec![3.0, 0.0, 1.0], "301".to_owned()));
    let mut ragged = DataLoader::new(vec![Array1::<f32>::ones(2), Array1::ones(3)]).batch_size(2);
    assert_fails(ragged.batches(&share)?.next().unwrap(), &["[0, 1]", "[2] and [3]", "Padded"]);
    Ok(())
}
