//! Text files and folders, as people save them.

use std::io::Write;

use burn::tensor::Device;
use nilas_data::{ShardLoader, TextLines};
use nilas_tests::{Result, Suite, assert_fails, program, run};

use super::corpus::{all_values, loader, read, share, sorted};

pub fn register(suite: &mut Suite) {
    suite.test(text_as_people_save_it_gives_the_clean_lines_or_an_error);
    suite.program(count_the_folders_lines);
    suite.test(a_folder_is_read_with_its_subfolders_and_names_what_it_leaves_out);
    suite.test(a_subfolder_that_is_reached_twice_is_read_once);
    suite.test(compressed_text_is_read_from_the_middle_or_refused_if_cut_short);
}

pub fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).expect("memory")
}

fn zstandard(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 1).expect("memory")
}

fn lines_at(path: &str) -> nilas_core::Result<Vec<String>> {
    let mut loader = ShardLoader::new(TextLines::open([path])?, |line, _| Ok(line));
    let batches: nilas_core::Result<Vec<_>> = loader.iter(0, &Device::flex())?.collect();
    Ok(batches?.concat())
}

fn text_as_people_save_it_gives_the_clean_lines_or_an_error() -> Result<()> {
    let lines = |bytes: &[u8]| {
        std::fs::write("lines.txt", bytes)?;
        lines_at("lines.txt")
    };
    for end in ["\n", "\r\n", "\r", "\r\r\n"] {
        let text = format!("\u{feff}één{end}{end} two {end} {end}three");
        assert_eq!(lines(text.as_bytes())?, ["één", " two ", "three"]);
    }
    let long = "a".repeat(100_000);
    assert_eq!(lines(format!("{long}\r{long}\r").as_bytes())?, [long.as_str(); 2]);
    assert_fails(lines(b"one\ncaf\xe9\n"), &["lines.txt", "byte 4", "UTF-8"]);
    assert_fails(lines(b"one\ntwo\0\n"), &["lines.txt", "byte 4", "NUL"]);
    assert_fails(lines(b"o\0n\0e\0\n\0"), &["lines.txt", "UTF-8", "UTF-16"]);
    assert_fails(lines(&vec![b'a'; (64 << 20) + 1]), &["lines.txt", "64 MiB"]);
    assert_fails(TextLines::open(["absent.txt"]), &["absent.txt"]);
    std::fs::write("lines.txt", "1\ntwo\n")?;
    let mut numbers = loader(TextLines::open(["lines.txt"])?, true);
    assert_fails(read(&mut numbers, &share(0)), &["lines.txt, byte 2", "invalid digit"]);
    Ok(())
}

fn count_the_folders_lines() -> Result<()> {
    println!("{}", lines_at("corpus")?.len());
    Ok(())
}

fn a_folder_is_read_with_its_subfolders_and_names_what_it_leaves_out() -> Result<()> {
    let hundred = "{\"text\": \"ice\"}\n".repeat(100);
    std::fs::create_dir_all("corpus/2024")?;
    std::fs::write("corpus/README.txt", "one\ntwo\nthree\n")?;
    std::fs::write("corpus/2024/a.txt", &hundred)?;
    std::fs::write("corpus/b.json", &hundred)?;
    std::fs::write("corpus/c.jsonl.gz", gzip(&hundred))?;
    std::fs::write("corpus/._c.jsonl", "macOS")?;
    let outcome = run(&mut program(count_the_folders_lines))?.succeeded();
    assert_eq!((outcome.stdout.trim(), outcome.stderr.as_str()), ("303", ""));

    std::fs::write("corpus/2024/a.txt.gz", gzip(&hundred))?;
    std::fs::write("corpus/dataset_info.json", "{\n  \"rows\": 300\n}\n")?;
    std::fs::write("corpus/d.csv", &hundred)?;
    let outcome = run(&mut program(count_the_folders_lines))?.succeeded();
    assert_eq!(outcome.stdout.trim(), "303");
    for name in ["leaves out 3", "a.txt.gz", "dataset_info.json", "d.csv"] {
        assert!(outcome.stderr.contains(name), "{outcome}");
    }

    // An archive with other text than the file of its name is data of its own.
    std::fs::write("corpus/2024/a.txt.gz", gzip("other\ntext\n"))?;
    assert_eq!(run(&mut program(count_the_folders_lines))?.succeeded().stdout.trim(), "305");

    std::fs::write("corpus/e.jsonl.xz", "")?;
    assert_fails(lines_at("corpus"), &["e.jsonl.xz", "unpack"]);
    Ok(())
}

fn a_subfolder_that_is_reached_twice_is_read_once() -> Result<()> {
    std::fs::create_dir_all("corpus/2024/01")?;
    for (path, line) in [("a.txt", "0"), ("2024/b.txt", "1"), ("2024/01/c.txt", "2")] {
        std::fs::write(format!("corpus/{path}"), line)?;
    }
    let values = |paths: &[&str]| -> Result<_> {
        Ok(sorted(&read(&mut loader(TextLines::open(paths)?, false), &share(0))?))
    };
    assert_eq!(values(&["corpus", "corpus/2024", "./corpus/2024/01/"])?, [0, 1, 2]);
    assert_eq!(values(&["corpus", "corpus/2024/01/c.txt"])?, [0, 1, 2]);
    std::os::unix::fs::symlink("2024", "corpus/latest")?;
    assert_eq!(values(&["corpus"])?, [0, 1, 2]);
    // A path that is given twice is meant to count twice.
    assert_eq!(values(&["corpus/2024", "corpus/2024"])?, [1, 1, 2, 2]);
    Ok(())
}

fn compressed_text_is_read_from_the_middle_or_refused_if_cut_short() -> Result<()> {
    let text = |first: usize| -> String {
        (first..first + 1500).map(|number| format!("{number} {}\n", "x".repeat(50))).collect()
    };
    let formats = [("a.txt.gz", gzip as fn(&str) -> Vec<u8>), ("a.jsonl.zst", zstandard)];
    for (name, compress) in formats {
        // Parallel compressors, and `cat`, join several streams in one file.
        let whole = [compress(&text(0)), compress(&text(1500))].concat();
        for (bytes, lines) in [(&whole, 3000), (&compress(&text(0)), 1500)] {
            std::fs::write(name, bytes)?;
            let mut stream = loader(TextLines::open([name])?, false).batch_size(32).shuffle(1200);
            assert_eq!(sorted(&read(&mut stream, &share(0))?), all_values(lines, false));
        }
        for bytes in [&whole[..whole.len() - 5], &whole[..whole.len() / 4], b"plain text\n"] {
            std::fs::write(name, bytes)?;
            assert_fails(lines_at(name), &[name]);
        }
    }
    Ok(())
}
