//! What a `ShardLoader` promises for any corpus, on any number of ranks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ndarray::arr1;
use nilas_data::{BatchSource, Rng, Seed, ShardLoader, Shards, TextLines};
use nilas_tests::{Result, Suite};
use proptest::prelude::any;

use super::corpus::{
    Counted, SlowToSeek, Stream, all_values, loader, number, read, share, sorted, write_numbers,
};
use super::text::gzip;
use crate::support::properties;

pub fn register(suite: &mut Suite) {
    suite.test(any_corpus_is_seen_once_in_full_batches_on_any_ranks_and_after_any_resume);
    suite.test(any_sorted_corpus_gives_mixed_batches_and_prefixes);
    suite.test(a_buffer_that_holds_the_corpus_gives_batches_of_nearly_all_classes);
    suite.test(the_blocks_of_long_documents_are_mixed);
    suite.test(a_rank_reads_little_more_than_its_share);
    suite.test(a_records_random_numbers_depend_on_the_epoch_and_not_on_the_rank);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Plain,
    Compressed,
    UsersOwn,
    SlowToSeek,
}

#[derive(Debug)]
struct Case {
    /// The lines of each file. They are numbered in order, so the corpus is sorted.
    files: Vec<usize>,
    /// Whether the first lines are much longer than the others.
    is_uneven: bool,
    format: Format,
    packs: bool,
    batch_size: usize,
    shuffle: usize,
    parts: usize,
    drop_last: bool,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.below(choices.len())]
}

impl Case {
    fn draw(rng: &mut Rng) -> Self {
        let longest = pick(rng, &[3, 40, 400]);
        let formats = [Format::Plain, Format::Compressed, Format::UsersOwn, Format::SlowToSeek];
        Self {
            files: (0..=rng.below(4)).map(|_| rng.below(longest)).collect(),
            is_uneven: pick(rng, &[false, true]),
            format: pick(rng, &formats),
            packs: pick(rng, &[false, true]),
            batch_size: pick(rng, &[1, 2, 5, 16]),
            shuffle: pick(rng, &[0, 1, 7, 30, 150, 300, 1_000_000]),
            parts: pick(rng, &[1, 2, 3, 8, 8, 100]),
            drop_last: pick(rng, &[false, true]),
        }
    }

    fn lines(&self) -> usize {
        self.files.iter().sum()
    }

    fn write(&self) -> Result<()> {
        let _ = std::fs::remove_dir_all("shards");
        std::fs::create_dir("shards")?;
        let line = |number| {
            let padding = if self.is_uneven && number < self.lines() / 5 { 200 } else { 0 };
            format!("{number} {}\n", "x".repeat(padding))
        };
        let mut numbers = 0..;
        for (index, &lines) in self.files.iter().enumerate() {
            let text: String = numbers.by_ref().take(lines).map(line).collect();
            match self.format {
                Format::Compressed => std::fs::write(format!("shards/{index}.txt.gz"), gzip(&text)),
                _ => std::fs::write(format!("shards/{index}.txt"), text),
            }?;
        }
        Ok(())
    }

    fn open(&self, workers: usize) -> Result<Box<Stream>> {
        let lines = TextLines::open(["shards"])?;
        Ok(match self.format {
            Format::Plain | Format::Compressed => self.stream(lines, workers),
            Format::UsersOwn => self.stream(Counted(lines, Arc::default()), workers),
            Format::SlowToSeek => {
                let block_bytes = if self.is_uneven { 1 << 20 } else { 300 };
                self.stream(SlowToSeek(Counted(lines, Arc::default()), block_bytes), workers)
            }
        })
    }

    fn stream(&self, shards: impl Shards<Record = String>, workers: usize) -> Box<Stream> {
        let stream = loader(shards, self.packs).batch_size(self.batch_size).shuffle(self.shuffle);
        Box::new(stream.parts(self.parts).drop_last(self.drop_last).num_workers(workers))
    }

    fn values_in_sample(&self) -> usize {
        if self.packs { 3 } else { 1 }
    }
}

/// Runs `check` with the generators of `cases` seeds.
fn for_seeds(cases: u32, check: fn(&mut Rng) -> Result<()>) -> Result<()> {
    Ok(properties(cases).run(&any::<u64>(), |seed| {
        check(&mut Seed(seed).rng()).expect("no error");
        Ok(())
    })?)
}

fn any_corpus_is_seen_once_in_full_batches_on_any_ranks_and_after_any_resume() -> Result<()> {
    for_seeds(120, |rng| {
        let case = Case::draw(rng);
        case.write()?;
        let mut stream = case.open(1)?;
        let whole = read(&mut *stream, &share(0))?;
        assert_eq!(stream.batch_count(), Some(whole.len()), "{case:?}");

        // Only one remainder is dropped, and only the last batch is short.
        let all = all_values(case.lines(), case.packs);
        let in_batch = case.batch_size * case.values_in_sample();
        let dropped = all.len() % if case.drop_last { in_batch } else { case.values_in_sample() };
        let seen = BTreeSet::from_iter(whole.concat());
        assert_eq!([seen.len(), whole.concat().len()], [all.len() - dropped; 2], "{case:?}");
        assert!(seen.is_subset(&all.iter().copied().collect()), "{case:?}");
        assert!(whole.iter().rev().skip(1).all(|batch| batch.len() == in_batch), "{case:?}");

        let has_long_records = case.packs && case.batch_size <= 2;
        if case.shuffle == 0 && case.format != Format::SlowToSeek && !has_long_records {
            assert_eq!(whole.concat(), all[..seen.len()], "{case:?}");
        } else if case.shuffle > 0 && case.lines() > 100 {
            assert_ne!(read(&mut *stream, &share(1))?, whole, "{case:?}");
        }

        // A new loader takes over at some batch, on other ranks and workers.
        let mut resumed = case.open(3)?;
        for start in [0, rng.below(whole.len() + 1)] {
            let ranks = pick(rng, &[2, 3, 4, 7]);
            for first in start..start + ranks {
                let own = read(&mut *resumed, &share(0).of_rank(first, ranks))?;
                let expected = whole.iter().skip(first).step_by(ranks);
                assert!(own.iter().eq(expected), "from {first} on {ranks} ranks: {case:?}");
            }
        }

        // An evaluation also gets a packed remainder of more than one token.
        let mut evaluation = share(0);
        evaluation.is_evaluation = true;
        let of_ranks = [0, 1].map(|rank| read(&mut *stream, &evaluation.clone().of_rank(rank, 2)));
        let batches = of_ranks.into_iter().collect::<nilas_core::Result<Vec<_>>>()?.concat();
        assert_eq!(stream.count_batches(&evaluation)?, Some(batches.len()), "{case:?}");
        if !case.drop_last && dropped != 1 {
            assert_eq!(sorted(&batches), all, "{case:?}");
        }
        Ok(())
    })
}

/// How many of eight equal classes a batch has on average, if `values` are sorted into them.
fn mean_classes(batches: &[Vec<u32>], values: usize) -> f64 {
    let class = |value: &u32| *value as usize * 8 / values;
    let classes = |batch: &Vec<u32>| BTreeSet::from_iter(batch.iter().map(class)).len();
    batches.iter().map(classes).sum::<usize>() as f64 / batches.len() as f64
}

fn any_sorted_corpus_gives_mixed_batches_and_prefixes() -> Result<()> {
    for_seeds(16, |rng| {
        let files = (0..=rng.below(3)).map(|_| 3000 + rng.below(2000)).collect();
        let shuffle = pick(rng, &[64, 500, 2500]);
        let case = Case { files, shuffle, batch_size: 32, parts: 8, ..Case::draw(rng) };
        case.write()?;
        let batches = read(&mut *case.open(1)?, &share(0))?;
        let values = case.lines() * if case.packs { 5 } else { 1 };
        // A uniform sample has 7.9, and one from the 16 readers of a slow format at least 7.1.
        let least = if case.format == Format::SlowToSeek { 6.7 } else { 7.4 };
        let mean = mean_classes(&batches, values);
        assert!(mean > least, "a batch has {mean} classes: {case:?}");
        let prefix = batches[..batches.len() / 4].concat();
        for class in 0..8 {
            let count =
                prefix.iter().filter(|&&value| value as usize * 8 / values == class).count();
            let ratio = 8.0 * count as f64 / prefix.len() as f64;
            assert!((0.5..1.5).contains(&ratio), "class {class} has {ratio} of its due: {case:?}");
        }
        Ok(())
    })
}

fn a_buffer_that_holds_the_corpus_gives_batches_of_nearly_all_classes() -> Result<()> {
    let mut stream = loader(write_numbers(&[1600])?, false).batch_size(32).shuffle(1_000_000);
    let mean = mean_classes(&read(&mut stream, &share(0))?, 1600);
    assert!(mean > 7.7, "{mean}");
    Ok(())
}

fn the_blocks_of_long_documents_are_mixed() -> Result<()> {
    for shuffle in [200, 1000] {
        let tokenize = |line: String| Ok(vec![number(&line)?; 300]);
        let stream = ShardLoader::packed(write_numbers(&[400])?, 8, tokenize);
        let mean =
            mean_classes(&read(&mut stream.batch_size(32).shuffle(shuffle), &share(0))?, 400);
        assert!(mean > 7.0, "{mean}");
    }
    Ok(())
}

fn a_rank_reads_little_more_than_its_share() -> Result<()> {
    const LINES: usize = 24_000;
    let lines = write_numbers(&[LINES - 100, 100])?;
    let reads = Arc::new(AtomicUsize::new(0));
    let counted = || Counted(lines.clone(), Arc::clone(&reads));
    let check = |stream: &mut Stream, ranks: &[usize]| -> Result<()> {
        assert!(stream.batch_count().is_some());
        for &ranks in ranks {
            reads.store(0, Relaxed);
            read(stream, &share(0).of_rank(1, ranks))?;
            let ratio = (reads.load(Relaxed) * ranks) as f64 / LINES as f64;
            assert!((0.9..1.5).contains(&ratio), "one of {ranks} ranks read {ratio} of its share");
        }
        Ok(())
    };
    let packed = || ShardLoader::packed(counted(), 64, |line| Ok(vec![number(&line)?; 4]));
    for shuffle in [0, 1200] {
        check(&mut loader(counted(), false).batch_size(16).shuffle(shuffle), &[2, 3, 16])?;
        check(&mut packed().batch_size(4).shuffle(shuffle), &[2, 3, 16])?;
        let long = ShardLoader::packed(counted(), 4, |line| Ok(vec![number(&line)?; 16]));
        check(&mut long.batch_size(4).shuffle(shuffle), &[4, 8])?;
        let slow = loader(SlowToSeek(counted(), 10_000), false);
        check(&mut slow.batch_size(16).shuffle(shuffle), &[2, 8])?;
    }
    Ok(())
}

fn a_records_random_numbers_depend_on_the_epoch_and_not_on_the_rank() -> Result<()> {
    let decode = |_, rng: &mut Rng| Ok(arr1(&[rng.below(1 << 30) as i64]));
    let mut stream = ShardLoader::new(write_numbers(&[20, 20])?, decode).batch_size(4);
    let whole = read(&mut stream, &share(0))?;
    assert!(read(&mut stream, &share(0).of_rank(1, 3))?.iter().eq(whole.iter().skip(1).step_by(3)));
    let both = [whole, read(&mut stream, &share(1))?].concat().concat();
    assert_eq!(BTreeSet::from_iter(both).len(), 80);
    Ok(())
}
