//! A `ShardLoader` under the trainer, and with data that is bad or changes.

use std::process::Command;
use std::sync::Arc;

use burn::module::Param;
use burn::prelude::*;
use nilas_core::{AdamW, BatchSource, Context, Cosine, Optimization, Task};
use nilas_data::{Records, ShardFiles, ShardLoader, Shards, StreamLoader, TextLines};
use nilas_tests::{Place, Result, Suite, assert_fails, program, run, under};

use super::corpus::{Counted, all_values, loader, number, read, share, sorted, write_numbers};
use crate::support::{quiet, variable};

pub fn register(suite: &mut Suite) {
    suite.test(every_step_on_uneven_records_updates_and_the_rate_decays);
    suite.test(an_epochs_length_is_known_to_schedules);
    suite.test(only_one_remainder_is_dropped);
    suite.test(a_packed_validation_scores_every_token);
    suite.test(a_packed_validation_weighs_each_token_alike);
    suite.program(evaluate_nothing);
    suite.test(an_evaluation_with_no_samples_is_an_error);
    suite.test(a_file_that_changes_during_an_epoch_is_named);
    suite.test(bad_records_are_named_or_skipped);
    suite.test(cached_counts_of_other_settings_are_never_trusted);
    suite.test(records_that_an_earlier_filter_left_out_are_counted);
    suite.test(a_tokenizer_that_differs_on_few_records_is_counted_anew);
    suite.test(loaders_with_other_filters_may_count_one_file_at_once);
    suite.test(a_format_may_give_several_records_one_offset);
    suite.program(read_with_the_most_parts);
    suite.test(the_most_parts_need_few_descriptors_and_no_cache);
}

/// Counts the tokens that it validates on.
#[derive(Module, Debug)]
struct Probe {
    weight: Param<Tensor<1>>,
    #[module(skip)]
    rates: Vec<f64>,
    tokens: usize,
}

fn probe(device: &Device) -> Probe {
    Probe { weight: Param::from_tensor(Tensor::ones([1], device)), rates: Vec::new(), tokens: 0 }
}

impl Task for Probe {
    type Batch = Tensor<2, Int>;

    fn training_step(&mut self, _: Self::Batch, _: &mut Context) -> nilas_core::Result<Tensor<1>> {
        Ok(self.weight.val().sum())
    }

    fn on_step_end(&mut self, context: &mut Context) -> nilas_core::Result<()> {
        self.rates.extend(context.rates().map(|rates| rates.lr));
        Ok(())
    }

    fn validation_step(
        &mut self,
        batch: Self::Batch,
        context: &mut Context,
    ) -> nilas_core::Result<()> {
        self.tokens += batch.shape().num_elements();
        context.log("mean", batch.float().mean());
        Ok(())
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.1)).schedule(Cosine::new()))
    }
}

fn every_step_on_uneven_records_updates_and_the_rate_decays() -> Result<()> {
    let line = |number| format!("{number} {}\n", "x".repeat(if number < 20 { 2000 } else { 0 }));
    std::fs::write("uneven.txt", (0..600).map(line).collect::<String>())?;
    let mut stream = loader(TextLines::open(["uneven.txt"])?, false).batch_size(4).shuffle(100);
    let mut trainer = quiet(Place::Cpu, 1).max_steps(500).build()?;
    let mut task = probe(trainer.device());
    let progress = trainer.fit(&mut task, &mut stream, ())?.progress;
    assert_eq!((progress.applied_updates, progress.samples), (500, 2000));
    assert!(task.rates[0] > 0.09 && task.rates[499] < 1e-4, "{:?}", task.rates);
    Ok(())
}

fn an_epochs_length_is_known_to_schedules() -> Result<()> {
    let mut stream = loader(write_numbers(&[100, 50])?, true).batch_size(5).shuffle(40);
    let mut trainer = quiet(Place::Cpu, 1).max_epochs(2).build()?;
    let mut task = probe(trainer.device());
    assert_eq!(trainer.fit(&mut task, &mut stream, ())?.progress.global_step, 40);
    assert!(task.rates[0] > 0.09 && task.rates[39] < 1e-3, "{:?}", task.rates);
    Ok(())
}

fn ten_tokens(line: String) -> nilas_core::Result<Vec<u32>> {
    Ok(vec![number(&line)?; 10])
}

fn only_one_remainder_is_dropped() -> Result<()> {
    for shuffle in [0, 300] {
        for (lines, batches) in [(2000, 15), (1000, 7)] {
            let stream = loader(write_numbers(&[lines])?, false).batch_size(128).shuffle(shuffle);
            assert_eq!(read(&mut stream.drop_last(true), &share(0))?.len(), batches);
        }
        let mut packed =
            ShardLoader::packed(write_numbers(&[100])?, 129, ten_tokens).shuffle(shuffle);
        assert_eq!(read(&mut packed, &share(0))?.len(), 7);
    }
    Ok(())
}

fn a_packed_validation_scores_every_token() -> Result<()> {
    let lines = write_numbers(&[800])?;
    let stream = |length| ShardLoader::packed(lines.clone(), length, ten_tokens).batch_size(2);
    let mut trainer = quiet(Place::Cpu, 1).max_steps(1).num_sanity_val_steps(0).build()?;
    for (mut data, tokens) in
        [(stream(1025), 8000), (stream(9000), 8000), (stream(1025).drop_last(true), 6 * 1025)]
    {
        let mut task = probe(trainer.device());
        trainer.validate(&mut task, &mut data)?;
        assert_eq!(task.tokens, tokens);
        trainer.fit(&mut task, &mut stream(8), &mut data)?;
        assert_eq!(task.tokens, 2 * tokens);
    }
    Ok(())
}

fn a_packed_validation_weighs_each_token_alike() -> Result<()> {
    // The last block has 5 of the 1,030 tokens, and the mean of all is 51.
    let mut stream = ShardLoader::packed(write_numbers(&[103])?, 205, ten_tokens).batch_size(2);
    let mut trainer = quiet(Place::Cpu, 1).build()?;
    let metrics = trainer.validate(&mut probe(trainer.device()), &mut stream)?;
    assert!((metrics["mean"] - 51.0).abs() < 1e-4, "{metrics:?}");
    Ok(())
}

fn evaluate_nothing() -> Result<()> {
    let stream = || Result::<_>::Ok(loader(TextLines::open(["shards"])?, false));
    let mut trainer = quiet(Place::Cpu, 2).max_steps(1).build()?;
    let mut task = probe(trainer.device());
    let mut too_short = stream()?.batch_size(100).drop_last(true);
    let mut empty = StreamLoader::new(|_| Ok(std::iter::empty::<nilas_core::Result<[i64; 1]>>()));
    match variable("CASE", 0) {
        0 => drop(trainer.validate(&mut task, &mut too_short)?),
        1 => drop(trainer.validate(&mut task, &mut empty)?),
        2 => drop(trainer.fit(&mut task, &mut stream()?, &mut too_short)?),
        3 => drop(trainer.fit(&mut task, &mut stream()?, &mut empty)?),
        _ => drop(trainer.validate(&mut task, ())?),
    }
    Ok(())
}

fn an_evaluation_with_no_samples_is_an_error() -> Result<()> {
    write_numbers(&[10])?;
    for case in ["0", "1", "2", "3"] {
        run(program(evaluate_nothing).env("CASE", case))?.failed(1, &["no samples to evaluate"]);
    }
    run(program(evaluate_nothing).env("CASE", "4"))?.failed(1, &["no data for the validation"]);
    Ok(())
}

fn a_file_that_changes_during_an_epoch_is_named() -> Result<()> {
    type Change = fn(&str) -> String;
    let changes: [(Change, bool); 4] = [
        (|text| text[..text.len() / 4].to_owned(), true),
        (|text| text.replace('7', "8"), true),
        (|text| format!("1\n{text}"), true),
        (|text| text.to_owned(), false),
    ];
    for (change, is_other_data) in changes {
        for (shuffle, packs) in [(0, false), (100, false), (100, true), (10_000, false)] {
            let lines = write_numbers(&[480, 480])?;
            let mut stream = loader(lines, packs).batch_size(8).shuffle(shuffle);
            let mut batches = stream.batches(&share(0))?;
            assert_eq!(batches.by_ref().take(5).flatten().count(), 5);
            std::fs::write("new.txt", change(&std::fs::read_to_string("shards/1.txt")?))?;
            std::fs::rename("new.txt", "shards/1.txt")?;
            let rest = batches.collect::<nilas_core::Result<Vec<_>>>();
            match is_other_data {
                true => assert_fails(rest, &["shards/1.txt", "has changed"]),
                false => assert_eq!(rest?.len(), if packs { 75 } else { 115 }),
            }
        }
    }
    let mut not_yet_read = loader(write_numbers(&[480])?, false);
    std::fs::write("shards/0.txt", "1\n")?;
    assert_fails(read(&mut not_yet_read, &share(0)), &["shards/0.txt", "has changed"]);
    Ok(())
}

fn bad_records_are_named_or_skipped() -> Result<()> {
    let line = |number| match number {
        100 => b"caf\xe9\n".to_vec(),
        200 => b"two hundred\n".to_vec(),
        _ => format!("{number}\n").into_bytes(),
    };
    std::fs::write("lines.txt", (0..300).flat_map(line).collect::<Vec<_>>())?;
    for (shuffle, packs) in [(0, false), (0, true), (50, false), (50, true)] {
        let lines = Counted(TextLines::open(["lines.txt"])?, Arc::default());
        let mut stream = loader(lines, packs).batch_size(4).shuffle(shuffle);
        assert_fails(read(&mut stream, &share(0)), &["lines.txt", "byte"]);
        let mut stream = stream.skip_failed_samples(1);
        assert_fails(read(&mut stream, &share(0)), &["after 1 skipped", "lines.txt"]);
        let mut stream = stream.skip_failed_samples(2);
        let mut good = all_values(300, packs);
        good.retain(|&value| packs || (value != 100 && value != 200));
        for epoch in 0..2 {
            assert_eq!(sorted(&read(&mut stream, &share(epoch))?), good);
        }
        let skipped = stream.batches(&share(0))?.flatten().map(|batch| batch.skipped);
        assert_eq!(skipped.sum::<usize>(), 2);
    }
    Ok(())
}

/// The lines whose numbers a function accepts.
struct Filtered(TextLines, fn(u32) -> bool);

impl Shards for Filtered {
    type Record = String;

    fn files(&self) -> &ShardFiles {
        self.0.files()
    }

    fn open(&self, file: &std::path::Path, offset: u64) -> nilas_core::Result<Records<String>> {
        let accepts = self.1;
        let lines = self.0.open(file, offset)?;
        let is_kept = move |line: &str| number(line).is_ok_and(accepts);
        Ok(Box::new(lines.filter(move |line| line.as_ref().is_ok_and(|(_, line)| is_kept(line)))))
    }
}

fn cached_counts_of_other_settings_are_never_trusted() -> Result<()> {
    let lines = write_numbers(&[1000])?;
    let values = |accepts| {
        let mut stream = loader(Filtered(lines.clone(), accepts), false).shuffle(50);
        read(&mut stream, &share(0)).map(|batches| batches.len())
    };
    assert_eq!(values(|number| number < 100 || number % 2 == 0)?, 550);
    assert_eq!(values(|_| true)?, 1000);

    // Each line has one token, but for those in `longer`, which have two.
    let tokens = |longer: std::ops::Range<u32>| {
        let tokenize =
            move |line: String| Ok(vec![0; 1 + usize::from(longer.contains(&number(&line)?))]);
        let mut stream = ShardLoader::packed(lines.clone(), 1, tokenize).batch_size(50);
        read(&mut stream, &share(0)).map(|batches| batches.concat().len())
    };
    assert_eq!([tokens(0..0)?, tokens(0..10)?, tokens(500..1000)?], [1000, 1010, 1500]);
    // No spot check finds this difference. It is an error once, and the next start counts anew.
    assert_fails(tokens(501..1000), &["shards/0.txt", "differ from those that were counted"]);
    assert_eq!(tokens(501..1000)?, 1499);
    Ok(())
}

fn records_that_an_earlier_filter_left_out_are_counted() -> Result<()> {
    let filters: [fn(u32) -> bool; 3] = [
        |number| number >= 10,
        |number| !(300..340).contains(&number),
        |number| !(500..510).contains(&number),
    ];
    for filter in filters {
        let lines = write_numbers(&[500, 10, 490])?;
        let stream = |accepts| loader(Filtered(lines.clone(), accepts), false).shuffle(50);
        read(&mut stream(filter), &share(0))?;
        assert_eq!(sorted(&read(&mut stream(|_| true), &share(0))?), all_values(1000, false));
    }
    Ok(())
}

fn a_tokenizer_that_differs_on_few_records_is_counted_anew() -> Result<()> {
    let lines = write_numbers(&[1000])?;
    // Line 700 has nine tokens, up to the `limit`. The tokenizer fails on the `bad` line.
    let tokens = |held_out: std::ops::Range<u32>, limit: usize, bad: u32| {
        let tokenize = move |line: String| match number(&line)? {
            number if number == bad => Err(nilas_core::Error::invalid("a bad line")),
            number if held_out.contains(&number) => Ok(Vec::new()),
            number => Ok(vec![0; if number == 700 { limit.min(9) } else { 1 }]),
        };
        let stream = ShardLoader::packed(lines.clone(), 1, tokenize).batch_size(50);
        read(&mut stream.skip_failed_samples(1), &share(0)).map(|batches| batches.concat().len())
    };
    assert_eq!(tokens(20..30, 9, 1000)?, 998);
    assert_eq!(tokens(30..50, 9, 1000)?, 988);
    assert_eq!(tokens(30..50, 4, 100)?, 982);
    assert_eq!(tokens(30..50, 4, 1000)?, 983);
    Ok(())
}

fn loaders_with_other_filters_may_count_one_file_at_once() -> Result<()> {
    let lines = write_numbers(&[600])?;
    let count_often = |accepts: fn(u32) -> bool, expected| {
        for _ in 0..100 {
            let stream = loader(Filtered(lines.clone(), accepts), false);
            assert_eq!(stream.batch_count(), Some(expected));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| count_often(|number| number % 3 == 0, 200));
        count_often(|number| number % 3 != 0, 400);
    });
    Ok(())
}

/// Each line is two records.
struct Twice(TextLines);

impl Shards for Twice {
    type Record = String;

    fn files(&self) -> &ShardFiles {
        self.0.files()
    }

    fn open(&self, file: &std::path::Path, offset: u64) -> nilas_core::Result<Records<String>> {
        let both = |(offset, line): (u64, String)| {
            [0, 1].map(|half| Ok((offset, (2 * number(&line)? + half).to_string())))
        };
        Ok(Box::new(self.0.open(file, offset)?.flatten().flat_map(both)))
    }
}

fn a_format_may_give_several_records_one_offset() -> Result<()> {
    let mut stream = loader(Twice(write_numbers(&[100, 50])?), false).batch_size(7).shuffle(40);
    assert_eq!(sorted(&read(&mut stream, &share(0))?), all_values(300, false));
    Ok(())
}

fn read_with_the_most_parts() -> Result<()> {
    for shuffle in [0, 2048] {
        let lines = Counted(TextLines::open(["shards"])?, Arc::default());
        let mut stream = loader(lines, false).batch_size(2).shuffle(shuffle).parts(1024);
        assert_eq!(sorted(&read(&mut stream, &share(0))?), all_values(5000, false));
    }
    Ok(())
}

fn the_most_parts_need_few_descriptors_and_no_cache() -> Result<()> {
    write_numbers(&[4900, 100])?;
    let text = std::fs::read_to_string("shards/1.txt")?;
    std::fs::write("shards/1.txt.gz", super::text::gzip(&text))?;
    std::fs::rename("shards/1.txt", "no-folder")?;
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 64 && exec \"$0\""]).env("NILAS_CACHE", "no-folder");
    run(&mut under(limited, &program(read_with_the_most_parts)))?.succeeded();
    Ok(())
}
