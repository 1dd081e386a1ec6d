//! The sea-ice dataset.

mod garbled;
mod layouts;
mod missing;
mod stores;
mod untidy;

use nilas_core::Seed;
use nilas_data::Dataset;
use nilas_models::{DataOptions, Series, npy};
use nilas_tests::{Need, Result, Suite, assert_fails};

pub fn register(suite: &mut Suite) {
    garbled::register(suite);
    layouts::register(suite);
    missing::register(suite);
    stores::register(suite);
    untidy::register(suite);
    suite.test(clips_follow_dates_and_never_span_a_gap);
    suite.test(blocks_are_averaged_over_their_valid_cells);
    suite.test(damaged_or_doubled_files_are_named);
    suite.test_with(&[Need::Data], the_real_2016_has_the_mean_that_numpy_finds);
}

fn options(settings: serde_json::Value) -> DataOptions {
    serde_json::from_value(settings).unwrap()
}

/// One of the small sample files.
fn input(name: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("data/sea_ice").join(name)
}

/// The number of the first channel's valid cells on all days, and their mean to five places.
fn valid_count_and_mean(series: &Series) -> Result<(usize, String)> {
    let mut valid = Vec::new();
    for day in 0..series.dates().len() {
        valid.extend(
            series.stored(day, 0)?.into_iter().filter(|cell| !cell.is_nan()).map(f64::from),
        );
    }
    Ok((valid.len(), format!("{:.5}", valid.iter().sum::<f64>() / valid.len() as f64)))
}

/// A channel's first cell on each day.
fn firsts(series: &Series, channel: usize) -> Result<Vec<f32>> {
    (0..series.dates().len()).map(|day| Ok(series.day(day)?.values[[channel, 0, 0]])).collect()
}

fn write_array(path: &str, shape: &[usize], values: impl Fn(usize) -> f32) -> Result<()> {
    let values: Vec<_> = (0..shape.iter().product()).map(values).collect();
    Ok(npy::write(path.as_ref(), shape, |file| file.put(0, &values))?)
}

fn write_day(path: &str, [rows, columns]: [usize; 2], cells: impl Fn(usize) -> u8) -> Result<()> {
    let mut bytes = format!("00255\0{columns:5}\0{rows:5}\0").into_bytes();
    bytes.resize(300, b' ');
    bytes.extend((0..rows * columns).map(cells));
    Ok(nilas_core::files::write(path.as_ref(), &bytes)?)
}

fn clips_follow_dates_and_never_span_a_gap() -> Result<()> {
    for day in [1, 2, 3, 4, 6, 7, 8, 10] {
        // The folders sort against the dates.
        write_day(&format!("ice/{}/nt_201503{day:02}_f17_nrt_n.bin", 20 - day), [2, 2], |_| {
            day * 25
        })?;
    }
    std::fs::write("ice/README.txt", "stray")?;
    std::fs::write("ice/._nt_20150305_f17_nrt_n.bin", "a Mac's leftovers")?;
    let series = Series::open("ice")?;
    let clips = series.clips(3, 1)?;
    let days = |index| {
        clips
            .get(index, &mut Seed(0).rng())
            .unwrap()
            .iter()
            .step_by(4)
            .map(|x| (x * 10.0).round())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        (0..clips.len()).map(days).collect::<Vec<_>>(),
        [[1., 2., 3.], [2., 3., 4.], [6., 7., 8.]]
    );
    assert_fails(series.clips(5, 1), &["5 days in a row", "at most 4"]);
    Ok(())
}

fn blocks_are_averaged_over_their_valid_cells() -> Result<()> {
    write_day("ice/nt_20150101_n.bin", [2, 4], |cell| {
        [250, 125, 254, 253, 251, 125, 255, 250][cell]
    })?;
    let series = Series::open("ice")?;
    let day = series.resize([1, 2])?.day(0)?;
    assert_eq!(day.values.as_slice(), Some(&[2.0 / 3.0, 0.0][..]));
    let old = Series::open_for_first_release(&["ice".into()], &DataOptions::default())?;
    let old = old.resize([1, 2])?.day(0)?;
    assert_eq!(old.values.as_slice(), Some(&[0.5, 0.25][..]));
    assert_eq!(day.valid.as_slice(), Some(&[true, false][..]));
    assert_fails(series.resize([2, 3]), &["2 × 3", "whole fraction", "2 rows × 4 columns"]);
    Ok(())
}

fn damaged_or_doubled_files_are_named() -> Result<()> {
    write_day("ice/nt_20150101_n.bin", [4, 4], |_| 0)?;
    write_day("ice/nt_20150102_n.bin", [4, 5], |_| 0)?;
    assert_fails(Series::open("ice"), &["grids differ", "20150101", "20150102"]);
    std::fs::File::options().write(true).open("ice/nt_20150102_n.bin")?.set_len(310)?;
    assert_fails(Series::open("ice"), &["nt_20150102_n.bin", "truncated"]);
    std::fs::remove_file("ice/nt_20150102_n.bin")?;
    std::fs::copy("ice/nt_20150101_n.bin", "ice/copy_20150101.bin")?;
    assert_fails(Series::open("ice"), &["two files", "copy_20150101.bin", "nt_20150101_n.bin"]);
    Ok(())
}

fn the_real_2016_has_the_mean_that_numpy_finds() -> Result<()> {
    let series = Series::open(Need::Data.path().join("nsidc0081_daily_north"))?;
    assert_eq!((series.dates().len(), series.size()), (731, [448, 304]));
    let clips = series.between("2016-01-01".parse::<nilas_models::Date>()?..).clips(5, 5)?;
    let mean =
        |index| clips.get(index, &mut Seed(0).rng()).unwrap().mapv(f64::from).mean().unwrap();
    assert_eq!(clips.len(), 73);
    // `all_zero_l1` of peers/train_reference.py.
    assert!(((0..73).map(mean).sum::<f64>() / 73.0 - 0.0975).abs() < 1e-4);
    Ok(())
}
