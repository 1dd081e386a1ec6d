//! The same days in every format and layout, and NSIDC's own files.

use std::path::{Path, PathBuf};

use nilas_core::{BatchSource, Seed, Share};
use nilas_data::DataLoader;
use nilas_models::{DataOptions, Series, npy};
use nilas_tests::{Need, Result, Suite, assert_fails, python};
use serde_json::{Value, json};

use super::options;
use crate::support::values;

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Python], each_layout_gives_the_same_batches);
    suite.test_with(&[Need::Data], nsidcs_samples_read_as_numpy_and_netcdf4_read_them);
}

/// All clips of two days, with their masks, as a loader gives them.
fn batches(series: &Series) -> Result<Vec<f32>> {
    let mut loader =
        DataLoader::new(series.clips(2, 1)?.with_masks(true)).batch_size(2).num_workers(2);
    let batches = loader.batches(&Share::new(Seed(0), 0, &burn::tensor::Device::flex()))?;
    batches
        .map(|batch| Ok(values(batch?.data.unwrap())))
        .collect::<Result<Vec<_>>>()
        .map(|all| all.concat())
}

/// The same from an array of days, for the clips that start on these.
fn expected(path: &str, starts: &[usize], channels: usize) -> Result<Vec<f32>> {
    let file = npy::Reader::open(Path::new(path))?;
    let mut plane = vec![0.0; file.shape().iter().rev().take(2).product()];
    let mut all = Vec::new();
    for (start, is_mask) in starts.iter().flat_map(|start| [(start, false), (start, true)]) {
        for place in 0..2 * channels {
            file.read((start + place % 2) * channels + place / 2, 2, &mut plane)?;
            all.extend(plane.iter().map(|cell| {
                if cell.is_nan() {
                    0.0
                } else if is_mask {
                    1.0
                } else {
                    *cell
                }
            }));
        }
    }
    Ok(all)
}

#[track_caller]
fn assert_same(layout: &str, found: &[f32], expected: &[f32]) {
    let is_same = found.len() == expected.len()
        && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 3e-7);
    assert!(is_same, "{layout}: {:?} against {:?}", &found[..8], &expected[..8]);
}

fn each_layout_gives_the_same_batches() -> Result<()> {
    python(include_str!("../../python/write_layouts.py"), &[])?;
    for hemisphere in ["north", "south"] {
        let expected = expected(&format!("{hemisphere}/expected.npy"), &[0, 1, 2, 3, 4, 6], 1)?;
        for layout in "nasa bootstrap geotiff tiled npy percent flagged list.txt netcdf4 netcdf3 many.nc turned.nc cdo.nc oisst.nc yearly stacks".split(' ') {
            let series = Series::open(format!("{hemisphere}/{layout}"))?;
            assert_eq!((series.dates()[0], series.dates()[7]), ("20151228".parse()?, "20160105".parse()?), "{layout}");
            assert_same(layout, &batches(&series)?, &expected);
        }
        let doubtful = [PathBuf::from(format!("{hemisphere}/doubtful.nc"))];
        assert_fails(Series::open(&doubtful[0]), &["in percent", "end at 1;", "--full_cover"]);
        let settled = Series::open_with(&doubtful, &options(json!({ "full_cover": 1 })))?;
        assert_same("doubtful.nc", &batches(&settled)?, &expected);
    }

    let expected = expected("three/expected.npy", &[0, 1, 2, 3, 4], 3)?;
    let names = ["SIC", "u10", "t2m"];
    for (paths, variables) in [
        ("folders", &names[..]),
        ("lists", &names),
        ("all.nc", &names),
        ("folders/sic lists/u10.txt all.nc", &["", "", "t*"]),
        ("daily", &[]),
        ("all_20151228.npy", &[]),
    ] {
        let options = options(
            json!({ "variables": variables, "min_values": "three/ranges/min_values.npy", "max_values": "three/ranges/max_values.npy" }),
        );
        let listed: Vec<PathBuf> =
            paths.split(' ').map(|path| Path::new("three").join(path)).collect();
        let series = Series::open_with(&listed, &options)?;
        assert_eq!(series.concentration(), (!variables.is_empty()).then_some(0), "{paths}");
        assert_same(paths, &batches(&series)?, &expected);
    }
    assert_fails(
        Series::open("three/all.nc"),
        &["several candidate", "sic, u10, t2m", "--variable"],
    );
    assert_fails(Series::open("three/folders"), &["two files", "--variable sic,t2m,u10"]);
    assert_fails(Series::open("three/lists"), &["--variable sic,t2m,u10"]);
    assert_fails(
        Series::open_with(&["north/nasa".into(), "south/many.nc".into()], &DataOptions::default()),
        &["grids differ", "448 × 304", "many.nc has 332 × 316"],
    );
    std::fs::rename("north/netcdf4/ice_20160105.nc", "north/netcdf4/ice_20160106.nc")?;
    assert_fails(Series::open("north/netcdf4"), &["name says 2016-01-06", "time 2016-01-05"]);
    Ok(())
}

fn nsidcs_samples_read_as_numpy_and_netcdf4_read_them() -> Result<()> {
    let folder = Need::Data.path().join("formats");
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(folder.join("expected.json"))?)?;
    assert_eq!(cases.len(), 10);
    for case in cases {
        let variables = Vec::from_iter(case["variable"].as_str());
        let series = Series::open_with(
            &[folder.join(case["file"].as_str().unwrap())],
            &options(json!({ "variables": variables })),
        )?;
        let cells = series.stored(0, 0)?;
        let valid: Vec<_> =
            cells.iter().filter(|cell| !cell.is_nan()).map(|&cell| f64::from(cell)).collect();
        assert_eq!(
            (json!(cells.shape()), json!(valid.len())),
            (case["shape"].clone(), case["valid_count"].clone()),
            "{case}"
        );
        let [row, column, value] =
            ["row", "col", "value"].map(|key| case["probe"][key].as_f64().unwrap());
        assert!(
            (valid.iter().sum::<f64>() / valid.len() as f64 - case["valid_mean"].as_f64().unwrap())
                .abs()
                < 1e-7,
            "{case}"
        );
        assert!(
            (f64::from(series.day(0)?.values[[0, row as usize, column as usize]]) - value).abs()
                < 1e-7,
            "{case}"
        );
    }
    let record = folder.join("seaice_conc_daily_nh_20211231_f17_v04r00.nc");
    assert_fails(
        Series::open(record),
        &["cdr_seaice_conc, nsidc_bt_seaice_conc, nsidc_nt_seaice_conc;"],
    );
    assert_eq!(
        Series::open(folder.join("erddap_cdr_v4_monthly_nh_202212_subset.nc"))?.dates(),
        ["2022-12-01".parse()?]
    );
    Ok(())
}
