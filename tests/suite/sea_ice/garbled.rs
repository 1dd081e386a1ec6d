//! Whatever a file holds, reading it gives a result or an error.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use nilas_models::{Date, Series};
use nilas_tests::{Need, Result, Suite};
use proptest::prelude::*;
use proptest::sample::Index;

use super::{write_array, write_day};
use crate::support::properties;

pub fn register(suite: &mut Suite) {
    suite.test(garbled_binaries_arrays_tiffs_and_lists_cause_no_panic);
    suite.test_with(&[Need::Data], garbled_netcdf_causes_no_panic);
    suite.test(no_text_panics_as_a_date_and_each_date_reads_back);
}

/// Changes a few of the first `reach` bytes of each file, and may cut it short.
fn garble(files: &[(&str, Vec<u8>)], reach: usize, cases: u32) -> Result<()> {
    // A panic that a reader catches counts too.
    static PANICS: AtomicU32 = AtomicU32::new(0);
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Relaxed);
        usual(panic);
    }));
    let byte = prop_oneof![any::<u8>(), prop::sample::select(&b"0199 ,()'\n\0\xff"[..])];
    let changes = (
        prop::collection::vec((any::<Index>(), byte), 1..6),
        prop::option::weighted(0.2, any::<Index>()),
    );
    for (name, whole) in files {
        let outcomes = [AtomicU32::new(0), AtomicU32::new(0)];
        let outcome = properties(cases).run(&changes, |(edits, cut)| {
            let mut bytes = whole.clone();
            edits
                .iter()
                .for_each(|(place, byte)| bytes[place.index(whole.len().min(reach))] = *byte);
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(whole.len())));
            std::fs::write(name, bytes).unwrap();
            let is_read =
                Series::open(name).and_then(|series| series.day(series.dates().len() - 1)).is_ok();
            outcomes[usize::from(is_read)].fetch_add(1, Relaxed);
            prop_assert_eq!(PANICS.swap(0, Relaxed), 0);
            Ok(())
        });
        outcome.map_err(|failure| anyhow::anyhow!("{name}: {failure}"))?;
        assert!(outcomes.iter().all(|count| count.load(Relaxed) > 0), "{name}: {outcomes:?}");
    }
    Ok(())
}

fn garbled_binaries_arrays_tiffs_and_lists_cause_no_panic() -> Result<()> {
    write_day("nt_20150101.bin", [3, 4], |cell| cell as u8)?;
    write_array("a_20150102.npy", &[2, 3, 4], |_| 0.5)?;
    let array = std::fs::read("a_20150102.npy")?;
    let mut tiff = std::io::Cursor::new(Vec::new());
    let by_columns = [
        &array[..10],
        String::from_utf8_lossy(&array[10..128]).replace("False", "True ").as_bytes(),
        &array[128..],
    ]
    .concat();
    tiff::encoder::TiffEncoder::new(&mut tiff)?
        .write_image::<tiff::encoder::colortype::Gray16>(4, 3, &[500; 12])?;
    let mut floats = std::io::Cursor::new(Vec::new());
    tiff::encoder::TiffEncoder::new(&mut floats)?
        .write_image::<tiff::encoder::colortype::Gray32Float>(4, 3, &[0.5; 12])?;
    let files = [
        ("day.bin", std::fs::read("nt_20150101.bin")?),
        ("day.npy", array),
        ("turned.npy", by_columns),
        ("N_concentration_v4.0.tif", tiff.into_inner()),
        ("floats.tif", floats.into_inner()),
        ("list.txt", format!("#{:40}\r\n\"nt_20150101.bin\"\n./a_20150102.npy\n", "").into()),
    ];
    garble(&files, 256, 2000)
}

fn garbled_netcdf_causes_no_panic() -> Result<()> {
    let read = |name| std::fs::read(Need::Data.path().join("formats").join(name));
    let files = [
        ("3.nc", read("erddap_cdr_v4_monthly_nh_202212_subset.nc")?),
        ("4.nc", read("NSIDC0079_SEAICE_PS_N25km_20081219_v4.0.nc")?),
    ];
    garble(&files, 30_000, 300)
}

fn no_text_panics_as_a_date_and_each_date_reads_back() -> Result<()> {
    let text = "([0-9]{1,14}|[-/_.:T é]|jan|March|\\PC){0,8}";
    let outcome = properties(20_000).run(&(text, 0..3_000_000i64), |(text, days)| {
        let date =
            text.parse().unwrap_or(Date::new(1, 1, 1).and_then(|first| first.plus(days)).unwrap());
        prop_assert_eq!(date.to_string().parse::<Date>().ok(), Some(date));
        Ok(())
    });
    outcome.map_err(|failure| anyhow::anyhow!("{failure}"))
}
