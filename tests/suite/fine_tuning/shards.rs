use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::module::Param;
use burn::prelude::*;
use ndarray::{Array1, arr1};
use nilas_core::internal::Bookmark;
use nilas_core::{AdamW, BatchSource, Context, Error, Optimization, Seed, Share, Task};
use nilas_data::{DataLoader, PaddedWith, Records, ShardFiles, ShardLoader, Shards, TextLines};
use nilas_tests::{Place, Result, Suite, assert_fails, program, run};
use proptest::prelude::any;

use crate::support::{device, properties, quiet, values, variable};

/// Files of these lengths, whose lines count up from 0.
fn write_numbers(lengths: &[usize]) -> Result<TextLines> {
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

fn number(line: &str) -> nilas_core::Result<u32> {
    line.parse().map_err(Error::invalid)
}

/// A line's number is its document's token, from none to four times.
fn loader<F: Shards<Record = String>>(lines: F, packs: bool) -> ShardLoader<F, Array1<i64>> {
    match packs {
        true => {
            ShardLoader::packed(lines, 3, |line| number(&line).map(|n| vec![n; n as usize % 5]))
        }
        false => ShardLoader::new(lines, |line, rng| {
            Ok(arr1(&[number(&line)?.into(), rng.below(1000) as i64]))
        }),
    }
}

type Seen = Vec<(usize, Vec<f32>, Option<Bookmark>)>;

/// What `ranks` read from batch `start` on, by number.
fn read(
    source: &mut dyn BatchSource<Batch = Tensor<2, Int>>,
    ranks: usize,
    start: usize,
    bookmarks: &[Bookmark],
) -> Result<Seen> {
    let mut seen = Seen::new();
    for first in start..start + ranks {
        let mut share = Share::new(Seed(1), 0, &Device::flex()).of_rank(first, ranks);
        share.bookmarks = bookmarks.to_vec();
        for (number, batch) in share.numbers(usize::MAX).zip(source.batches(&share)?) {
            let batch = batch?;
            seen.extend(batch.data.map(|data| (number, values(data.float()), batch.bookmark)));
        }
    }
    seen.sort_by_key(|(number, ..)| *number);
    Ok(seen)
}

fn batches_depend_on_neither_ranks_nor_workers_nor_resumes() -> Result<()> {
    let files = proptest::collection::vec(0..60_usize, 1..5);
    let cases =
        (files, 1..5_usize, 0..40_usize, 1..7_usize, 1..5_usize, any::<bool>(), 0..30_usize);
    let check = |(lengths, batch_size, shuffle, parts, ranks, packs, start): (
        Vec<usize>,
        _,
        _,
        _,
        _,
        _,
        usize,
    )|
     -> Result<()> {
        let loader = loader(write_numbers(&lengths)?, packs);
        let mut loader = loader.batch_size(batch_size).shuffle(shuffle).parts(parts);
        let whole = read(&mut loader, 1, 0, &[])?;
        let mut tokens: Vec<_> =
            whole.iter().flat_map(|(_, data, _)| data).map(|&token| token as usize).collect();
        let count = lengths.iter().sum::<usize>();
        if packs {
            let all: usize = (0..count).map(|number| number % 5).sum();
            assert!(tokens.len() <= all && all - tokens.len() < 3 * parts);
            assert!(
                (0..count).all(|n| tokens.iter().filter(|&&token| token == n).count() <= n % 5)
            );
        } else {
            tokens = tokens.into_iter().step_by(2).collect();
            tokens.sort_unstable();
            assert_eq!(tokens, Vec::from_iter(0..count));
        }
        let (before, after): (Seen, Seen) =
            whole.into_iter().partition(|(number, ..)| *number < start);
        let latest_first: Vec<_> =
            before.into_iter().rev().filter_map(|(.., bookmark)| bookmark).collect();
        let mut loader = loader.num_workers(3);
        assert_eq!(read(&mut loader, ranks, start, &latest_first)?, after);
        assert_eq!(read(&mut loader, ranks, start, &[])?, after);
        Ok(())
    };
    Ok(properties(60).run(&cases, |case| {
        check(case).expect("no error");
        Ok(())
    })?)
}

/// Counts the records that are read.
struct Counted(TextLines, Arc<AtomicUsize>);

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

/// Writes each batch to a file that is named for its place in the run.
#[derive(Module, Debug)]
struct Recorder {
    weight: Param<Tensor<1>>,
    fails_at: u64,
}

impl Task for Recorder {
    type Batch = Tensor<2, Int>;

    fn training_step(
        &mut self,
        batch: Self::Batch,
        context: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        nilas_core::ensure!(context.progress().global_step != self.fails_at, "as planned");
        let numbers = values(batch.narrow(1, 0, 1).float());
        std::fs::write(format!("seen/{}", numbers[0]), format!("{numbers:?}"))?;
        Ok(self.weight.val().sum())
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.1)))
    }
}

fn fit_on_the_stream() -> Result<()> {
    let ranks: usize = variable("RANKS", 1);
    let builder =
        quiet(Place::Cpu, ranks).enable_checkpointing(true).accumulate_grad_batches(2 / ranks);
    let mut trainer = builder.max_epochs(1).build()?;
    let reads = Arc::new(AtomicUsize::new(0));
    let lines = Counted(TextLines::open(["shards"])?, Arc::clone(&reads));
    let weight = Param::from_tensor(Tensor::ones([1], trainer.device()));
    let mut task = Recorder { weight, fails_at: variable("FAILS_AT", u64::MAX) };
    trainer.fit(&mut task, &mut loader(lines, false).batch_size(50).shuffle(80), ())?;
    println!("{}", reads.load(Relaxed));
    Ok(())
}

fn a_resume_seeks_even_on_another_number_of_ranks() -> Result<()> {
    write_numbers(&[3000, 100, 1900])?;
    std::fs::create_dir("seen")?;
    let fit = |ranks, fails_at| {
        run(program(fit_on_the_stream).env("RANKS", ranks).env("FAILS_AT", fails_at))
    };
    fit("2", "40")?.failed(1, &["as planned"]);
    let reads: usize = fit("1", "1000")?.succeeded().stdout.trim().parse()?;
    assert!((1000..1500).contains(&reads), "it read {reads} records for the last 1,000");
    let mut seen = Vec::new();
    for file in std::fs::read_dir("seen")? {
        let numbers: Vec<f32> = serde_json::from_slice(&std::fs::read(file?.path())?)?;
        seen.extend(numbers.into_iter().map(|number| number as usize));
    }
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..5000));
    Ok(())
}

fn text_as_people_save_it_gives_the_clean_lines_or_an_error() -> Result<()> {
    let lines = |bytes: &[u8]| -> nilas_core::Result<Vec<String>> {
        std::fs::write("lines.txt", bytes)?;
        let mut loader =
            ShardLoader::new(TextLines::open(["lines.txt"])?, |line, _| Ok(line)).parts(1);
        let batches: nilas_core::Result<Vec<_>> = loader.iter(0, &Device::flex())?.collect();
        Ok(batches?.concat())
    };
    assert_eq!(lines("\u{feff}één\r\n\r\n two \r\nthree".as_bytes())?, ["één", " two ", "three"]);
    assert_fails(lines(b"one\ncaf\xe9\n"), &["lines.txt", "byte 4", "UTF-8"]);
    assert_fails(lines(b"o\0n\0e\0\n\0"), &["lines.txt", "UTF-8"]);
    assert_fails(lines(&vec![b'a'; (64 << 20) + 1]), &["lines.txt", "64 MiB"]);
    assert_fails(TextLines::open(["absent.txt"]), &["absent.txt"]);
    std::fs::write("lines.txt", "1\ntwo\n")?;
    let mut numbers = loader(TextLines::open(["lines.txt"])?, true);
    assert_fails(read(&mut numbers, 1, 0, &[]), &["lines.txt, byte 2", "invalid digit"]);
    Ok(())
}

fn booleans_and_u32s_arrive_and_padding_is_chosen(place: Place) -> Result<()> {
    let samples = vec![
        (PaddedWith(arr1(&[7_i64, 8]), -100), [true, false], 3_u32),
        (PaddedWith(arr1(&[9]), -100), [false, true], 70_000),
    ];
    let mut loader = DataLoader::new(samples).batch_size(2);
    let ((tokens, lengths), flags, counts) =
        loader.iter(0, &device(place)?)?.next().expect("a batch")?;
    assert_eq!(values(tokens.float()), [7.0, 8.0, 9.0, -100.0]);
    assert_eq!(values(lengths.float()), [2.0, 1.0]);
    assert_eq!(values(flags.float()), [1.0, 0.0, 0.0, 1.0]);
    assert_eq!(values(counts.float()), [3.0, 70_000.0]);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test(batches_depend_on_neither_ranks_nor_workers_nor_resumes);
    suite.program(fit_on_the_stream);
    suite.test(a_resume_seeks_even_on_another_number_of_ranks);
    suite.test(text_as_people_save_it_gives_the_clean_lines_or_an_error);
    suite.on_each_device(booleans_and_u32s_arrive_and_padding_is_chosen);
}
