//! Runs that resume in the middle of a stream's epoch.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use nilas_data::{BatchSource, TextLines};
use nilas_tests::{Result, Suite, program, run};

use super::corpus::{
    all_values, fit_on_the_stream, integers, loader, read, seen_in_epoch, share, sorted,
    write_numbers,
};

pub fn register(suite: &mut Suite) {
    suite.program(fit_on_the_stream);
    suite.test(a_resume_seeks_even_on_another_number_of_ranks);
    suite.test(a_run_on_other_labels_of_the_same_size_is_another_run);
    suite.test(a_position_before_a_bad_line_holds_once_that_is_corrected);
    suite.test(a_checkpoint_given_by_path_continues_on_corrected_data);
    suite.test(an_epoch_stored_with_bookmarks_sees_each_remaining_record_once);
    suite.test(an_epoch_stored_with_bookmarks_continues_on_corrected_data);
}

fn fit(ranks: usize) -> Command {
    let mut command = program(fit_on_the_stream);
    command.env("RANKS", ranks.to_string()).env("NILAS_CACHE", "cache");
    command
}

fn a_resume_seeks_even_on_another_number_of_ranks() -> Result<()> {
    write_numbers(&[3000, 100, 1900])?;
    run(fit(2).env("BATCH_SIZE", "50").env("FAILS_AFTER", "40"))?.failed(1, &["as planned"]);
    let reads: usize = run(fit(1).env("BATCH_SIZE", "50"))?.succeeded().stdout.trim().parse()?;
    assert!((1000..1500).contains(&reads), "it read {reads} records for the last 1,000");
    assert_eq!(seen_in_epoch(0)?, all_values(5000, false));
    Ok(())
}

fn a_run_on_other_labels_of_the_same_size_is_another_run() -> Result<()> {
    write_numbers(&[400])?;
    run(fit(1).env("SHUFFLE", "0").env("FAILS_AFTER", "5"))?.failed(1, &["as planned"]);
    let text = std::fs::read_to_string("shards/0.txt")?;
    std::fs::write("shards/0.txt", text.replace("399", "398"))?;
    run(fit(1).env("SHUFFLE", "0"))?.failed(1, &["other contents"]);
    Ok(())
}

/// Writes 3,000 numbered lines, of which one has a word in this spelling.
fn write_with_word(word: &[u8]) -> Result<TextLines> {
    let line = |number| {
        let word = if number == 2704 { word } else { b"" };
        [format!("{number} ").as_bytes(), word, b"\n"].concat()
    };
    std::fs::create_dir_all("shards")?;
    std::fs::write("shards/0.txt", (0..3000).flat_map(line).collect::<Vec<_>>())?;
    Ok(TextLines::open(["shards"])?)
}

fn a_position_before_a_bad_line_holds_once_that_is_corrected() -> Result<()> {
    for (shuffle, packs) in [(0, false), (0, true), (200, false), (200, true)] {
        let open = |word| -> Result<_> {
            Ok(loader(write_with_word(word)?, packs).batch_size(10).shuffle(shuffle))
        };
        let mut batches = Vec::new();
        for batch in open(b"caf\xe9")?.batches(&share(0))?.map_while(Result::ok) {
            batches.extend(batch.data.map(integers));
        }
        let all = all_values(3000, packs);
        assert!((1..all.len()).contains(&batches.concat().len()));
        let rest = share(0).of_rank(batches.len(), 1);
        batches.extend(read(&mut open("café".as_bytes())?, &rest)?);
        if packs && shuffle > 0 {
            // The line's four tokens move the cuts between the parts and their current blocks.
            let seen = BTreeSet::from_iter(batches.concat());
            assert!(seen.len() > all.len() * 96 / 100, "{} of {}", seen.len(), all.len());
        } else {
            assert_eq!(sorted(&batches), all);
        }
    }
    Ok(())
}

fn a_checkpoint_given_by_path_continues_on_corrected_data() -> Result<()> {
    write_with_word(b"caf\xe9")?;
    run(&mut fit(2))?.failed(1, &["shards/0.txt", "UTF-8", "saved at step"]);
    write_with_word("café".as_bytes())?;
    let files = std::fs::read_dir("checkpoints/resume")?.flatten().map(|file| file.path());
    let checkpoint = files.filter(|path| path.extension().is_some()).max().expect("a checkpoint");
    run(fit(1).env("CHECKPOINT", checkpoint))?.succeeded();
    assert_eq!(seen_in_epoch(0)?, all_values(3000, false));
    Ok(())
}

/// Sets up a run that was stored mid-epoch by a release whose streams had bookmarks. Some of its
/// parts had run out by then. These files are never to be made again.
fn copy_stored_run(kind: &str) -> Result<()> {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("formats/stream-bookmarks");
    for folder in ["shards", "seen", "checkpoints"] {
        let _ = std::fs::remove_dir_all(folder);
        std::fs::create_dir(folder)?;
    }
    std::fs::create_dir("checkpoints/resume")?;
    for name in ["shards/0.txt", "shards/1.txt", "shards/2.txt"] {
        std::fs::copy(stored.join(name), name)?;
    }
    for (name, place) in [
        ("run.json", "run.json"),
        ("mid-epoch.ckpt", "checkpoints/resume/000001.ckpt"),
        ("seen.jsonl", "seen/0-stored"),
    ] {
        std::fs::copy(stored.join(kind).join(name), place)?;
    }
    Ok(())
}

fn an_epoch_stored_with_bookmarks_sees_each_remaining_record_once() -> Result<()> {
    for (kind, packs, step) in [("lines", false, 14), ("packed", true, 9)] {
        copy_stored_run(kind)?;
        let resume = |ranks, fails_after: u32| {
            let mut command = fit(ranks);
            command.env("PACKS", packs.to_string()).env("EPOCHS", "2");
            run(command.env("FAILS_AFTER", fails_after.to_string()))
        };
        let first = resume(2, step + 3)?.failed(1, &["as planned"]);
        assert!(first.stderr.contains(&format!("Resuming at step {step} ")), "{first}");
        resume(1, 1000)?.succeeded();

        // That release had dropped up to two tokens at the end of each part that ran out.
        let all = all_values(600, packs);
        let seen = seen_in_epoch(0)?;
        assert!(seen.is_sorted_by(|a, b| a < b), "{seen:?}");
        assert!(seen.len() >= all.len() - if packs { 2 * 8 } else { 0 }, "{}", seen.len());
        assert_eq!(seen_in_epoch(1)?, all);
    }
    Ok(())
}

fn an_epoch_stored_with_bookmarks_continues_on_corrected_data() -> Result<()> {
    copy_stored_run("lines")?;
    let text = std::fs::read_to_string("shards/0.txt")?;
    std::fs::write("shards/0.txt", text.replacen('x', "é", 1))?;
    run(fit(1).env("CHECKPOINT", "checkpoints/resume/000001.ckpt"))?.succeeded();
    assert_eq!(seen_in_epoch(0)?, all_values(600, false));
    Ok(())
}
