//! The hashes by which a run knows its data again.

use burn_dataset::InMemDataset;
use nilas_core::{FixedBatches, PerRank};
use nilas_data::{BatchSource, DataLoader, TextLines, from_burn};
use nilas_tests::{Result, Suite};

use super::corpus::{Stream, loader};

pub fn register(suite: &mut Suite) {
    suite.test(a_streams_contents_survive_a_copy_and_show_one_changed_byte);
    suite.test(data_in_memory_has_contents_beyond_its_first_batch);
}

fn a_streams_contents_survive_a_copy_and_show_one_changed_byte() -> Result<()> {
    let contents = |path: &str| -> Result<Option<u64>> {
        let stream: Box<Stream> = Box::new(loader(TextLines::open([path])?, false));
        Ok(PerRank(stream).contents()?)
    };
    let mut text = "1\n".repeat(400).into_bytes();
    std::fs::write("labels.txt", &text)?;
    std::fs::copy("labels.txt", "copy.txt")?;
    let original = contents("labels.txt")?;
    assert!(original.is_some() && contents("copy.txt")? == original);

    // The file keeps its size, and even the time at which it was modified.
    let modified = std::fs::metadata("labels.txt")?.modified()?;
    text[500] = b'2';
    std::fs::write("labels.txt", &text)?;
    std::fs::File::options().write(true).open("labels.txt")?.set_modified(modified)?;
    assert_ne!(contents("labels.txt")?, original);
    Ok(())
}

fn data_in_memory_has_contents_beyond_its_first_batch() -> Result<()> {
    let contents = |label: i64| -> Result<[Option<u64>; 3]> {
        let labels: Vec<_> = (0..400).map(|index| if index < 8 { 0 } else { label }).collect();
        let of_burn = from_burn(InMemDataset::new(labels.clone()), |label: i64, _| Ok(label));
        Ok([
            FixedBatches::new(labels.iter().map(|&label| (label, 1))).contents()?,
            DataLoader::new(of_burn).contents()?,
            DataLoader::new(labels).contents()?,
        ])
    };
    assert_eq!(contents(1)?, contents(1)?);
    assert!(contents(1)?.into_iter().zip(contents(2)?).all(|(first, second)| first != second));
    Ok(())
}
