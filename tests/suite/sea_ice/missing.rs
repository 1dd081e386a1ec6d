//! What counts as a missing day or cell, and what a model's card remembers of that.

use std::path::{Path, PathBuf};

use nilas_data::Dataset;
use nilas_models::{DataCard, Date, Series};
use nilas_tests::{Need, Result, Suite, assert_fails};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{firsts, input, options, valid_count_and_mean, write_array, write_day};
use crate::support::properties;

pub fn register(suite: &mut Suite) {
    suite.test(wholly_flagged_days_are_missing);
    suite.test(blank_days_and_outages_read_as_absent_files_do);
    suite.test(min_coverage_decides_how_much_of_a_day_may_be_missing);
    suite.test(a_variable_that_follows_the_ice_keeps_its_summer);
    suite.test(blank_days_dont_hide_that_concentration_is_in_percent);
    suite.test(open_water_stored_as_fill_is_restored);
    suite.test(water_stored_as_fill_is_noticed_in_short_and_in_uneven_records);
    suite.test(a_mask_of_the_ocean_can_be_inverted);
    suite.test(a_card_remembers_the_projection_and_the_land_mask);
    suite.test(the_checksum_follows_the_values_and_survives_a_copy);
    suite.test_with(&[Need::Data], the_projection_gives_nsidcs_cell_areas);
}

fn open(path: impl Into<PathBuf>, settings: Value) -> nilas_core::Result<Series> {
    Series::open_with(&[path.into()], &options(settings))
}

fn gaps(series: &Series) -> Vec<String> {
    let gaps = series.gaps().into_iter();
    gaps.map(|(days, names)| format!("{} {} {}", days.start(), days.end(), names.join(",")))
        .collect()
}

fn wholly_flagged_days_are_missing() -> Result<()> {
    let series = Series::open(input("blank_days.nc"))?;
    assert_eq!((series.dates().len(), series.missing_steps()), (30, 10));
    assert_eq!(gaps(&series), ["2015-01-21 2015-01-30 siconc"]);
    assert_eq!(series.clips(10, 1)?.len(), 11 + 1);
    assert_eq!(open(input("blank_days.nc"), json!({ "interpolate": 9 }))?.dates().len(), 30);
    let filled = open(input("blank_days.nc"), json!({ "interpolate": 10 }))?;
    assert_eq!(valid_count_and_mean(&filled)?.0, 40 * 176);
    assert_eq!([19, 20].map(|day| filled.is_interpolated(filled.dates()[day])), [false, true]);

    let ends = series.between("2015-01-29".parse::<Date>()?..);
    assert_eq!(gaps(&ends), ["2015-01-29 2015-01-30 siconc"]);
    assert_eq!(ends.span(), Some(["2015-01-31".parse()?, "2015-02-09".parse()?]));
    write_day("nt_20150101_n.bin", [4, 4], |_| 255)?;
    assert_fails(Series::open("nt_20150101_n.bin"), &["nt_20150101_n.bin", "no day with data"]);
    Ok(())
}

/// Ice in NSIDC's bytes and air in floats. Each has days that are whole, absent, blank or mostly blank.
fn blank_days_and_outages_read_as_absent_files_do() -> Result<()> {
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum State {
        Whole,
        Absent,
        Blank,
        Outage,
    }
    use State::{Absent, Blank, Outage, Whole};
    let write =
        |folder: &str, day: usize, [ice, air]: [State; 2]| -> Result<()> {
            let is_lost = |state, cell: usize| state == Blank || (state == Outage && cell >= 12);
            if ice != Absent {
                write_day(&format!("{folder}/ice/nt_{}.bin", 20150101 + day), [4, 5], |cell| {
                    match cell {
                        0 => 254,
                        _ if is_lost(ice, cell) => 255,
                        _ => (cell % 4 * (day + 9)) as u8,
                    }
                })?;
            }
            if air != Absent {
                write_array(&format!("{folder}/air/{}.npy", 20150101 + day), &[4, 5], |cell| {
                    if is_lost(air, cell) { f32::NAN } else { (250 + cell + day * day) as f32 }
                })?;
            }
            Ok(())
        };
    let state = || prop::sample::select(&[Whole, Whole, Whole, Absent, Blank][..]);
    let case = (prop::collection::vec([state(), state()], 11), [0..11_usize, 0..11], 0..3_u32);
    let outcome = properties(40).run(&case, |(mut days, outages, interpolate)| {
        (days[outages[0]][0], days[outages[1]][1]) = (Outage, Outage);
        // Two whole days make the outage the exception.
        days.splice(5..5, [[Whole; 2]; 2]);
        let root = tempfile::tempdir().unwrap();
        let [flagged, removed] = [false, true].map(|removes| {
            let folder = format!("{}/{removes}", root.path().display());
            for (day, states) in days.iter().enumerate() {
                let states =
                    states.map(|state| if removes && state != Whole { Absent } else { state });
                write(&folder, day, states).unwrap();
            }
            let settings = json!({ "variables": ["ice", "air"], "interpolate": interpolate });
            let series = open(folder, settings).unwrap();
            (series.dates().to_vec(), series.window(0, series.dates().len(), true).unwrap())
        });
        prop_assert_eq!(flagged, removed);
        Ok(())
    });
    outcome.map_err(|failure| anyhow::anyhow!("{failure}"))
}

fn min_coverage_decides_how_much_of_a_day_may_be_missing() -> Result<()> {
    // The last day has a large pole hole, which is no outage.
    for (day, (flag, lost)) in
        [(255, 0), (255, 15), (255, 0), (255, 30), (255, 0), (251, 30)].into_iter().enumerate()
    {
        write_day(&format!("ice/nt_{}.bin", 20150101 + day), [10, 10], |cell| {
            if cell < lost { flag } else { 100 * (cell % 2) as u8 }
        })?;
    }
    assert_eq!(gaps(&Series::open("ice")?), ["2015-01-04 2015-01-04 ice"]);
    assert_eq!(open("ice", json!({ "min_coverage": 0.9 }))?.missing_steps(), 2);
    assert_eq!(open("ice", json!({ "min_coverage": 0 }))?.missing_steps(), 0);
    assert_fails(open("ice", json!({ "min_coverage": 80 })), &["min_coverage", "0 to 1"]);
    Ok(())
}

fn a_variable_that_follows_the_ice_keeps_its_summer() -> Result<()> {
    write_array("drift_20150101.npy", &[12, 10, 10], |cell| {
        if cell % 100 < 8 * (cell / 100) { 0.1 } else { f32::NAN }
    })?;
    let series = open("drift_20150101.npy", json!({ "concentration": "none" }))?;
    assert_eq!(gaps(&series), ["2015-01-01 2015-01-01 drift_20150101"]);
    Ok(())
}

fn blank_days_dont_hide_that_concentration_is_in_percent() -> Result<()> {
    write_array("sic_20150101.npy", &[40, 2, 2], |cell| if cell < 12 { 50.0 } else { 255.0 })?;
    assert_eq!(firsts(&Series::open("sic_20150101.npy")?, 0)?, [0.5; 3]);
    Ok(())
}

fn open_water_stored_as_fill_is_restored() -> Result<()> {
    let oisst = |fill_means: Value| {
        open(input("water_is_fill.nc"), json!({ "variables": ["ice"], "fill_means": fill_means }))
    };
    assert_eq!(valid_count_and_mean(&oisst(Value::Null)?)?, (7040, "0.19807".into()));
    let as_stored = oisst("missing".into())?;
    assert_eq!(valid_count_and_mean(&as_stored)?, (3788, "0.36811".into()));

    // The same without a temperature beside it, and with one blank day more.
    let days: Vec<_> = (0..40).map(|day| as_stored.stored(day, 0)).collect::<Result<_, _>>()?;
    write_array("sic_20150101.npy", &[41, 16, 12], |cell| {
        days.as_slice().get(cell / 192).map_or(f32::NAN, |day| day[[cell % 192 / 12, cell % 12]])
    })?;
    write_array("land.npy", &[16, 12], |cell| f32::from(cell % 12 == 0))?;
    assert_fails(
        Series::open("sic_20150101.npy"),
        &["no open water", "--land_mask", "--fill_means"],
    );
    let masked = open("sic_20150101.npy", json!({ "land_mask": "land.npy" }))?;
    assert_eq!(valid_count_and_mean(&masked)?, (7040, "0.19807".into()));
    assert_eq!(masked.missing_steps(), 1);
    let landless = open("sic_20150101.npy", json!({ "fill_means": "water" }))?;
    assert_eq!(valid_count_and_mean(&landless)?.0, 40 * 192);
    Ok(())
}

fn water_stored_as_fill_is_noticed_in_short_and_in_uneven_records() -> Result<()> {
    let settings = json!({ "variables": ["ice"], "fill_means": "missing" });
    let as_stored = open(input("water_is_fill.nc"), settings)?;
    let days: Vec<_> = (0..40).map(|day| as_stored.stored(day, 0)).collect::<Result<_, _>>()?;
    // `is_zero` picks, by day and by place, the cells of open water that are stored as 0.
    let write = |count: usize, is_zero: &dyn Fn(usize, usize) -> bool| {
        write_array("sic_20150101.npy", &[count, 16, 12], |cell| {
            let (day, place) = (cell / 192, cell % 192);
            let value = days[day][[place / 12, place % 12]];
            if value.is_nan() && place % 12 > 0 && is_zero(day, place) { 0.0 } else { value }
        })
    };
    write_array("land.npy", &[16, 12], |cell| f32::from(cell % 12 == 0))?;
    let masked = || open("sic_20150101.npy", json!({ "land_mask": "land.npy" }));
    let whole = (7040, "0.19807".to_owned());

    // One version of a product has zeros, and the next has fill.
    for change in [3, 20] {
        write(40, &|day, _| day < change)?;
        assert_eq!(valid_count_and_mean(&Series::open("sic_20150101.npy")?)?, whole);
        assert_eq!(valid_count_and_mean(&masked()?)?, whole);
    }
    // A few cells are rounded to 0.
    write(40, &|_, place| place >= 189)?;
    assert_fails(Series::open("sic_20150101.npy"), &["--land_mask"]);
    assert_eq!(valid_count_and_mean(&masked()?)?, whole);
    // The ice has no time to move.
    for count in [1, 2] {
        write(count, &|_, _| false)?;
        assert_fails(Series::open("sic_20150101.npy"), &["--land_mask"]);
        assert_eq!(valid_count_and_mean(&masked()?)?.0, count * 176);
    }
    // Outages in a record of zeros stay missing days.
    write(40, &|day, place| day % 4 > 0 || place < 144)?;
    assert_eq!(open("sic_20150101.npy", json!({ "min_coverage": 0.9 }))?.missing_steps(), 10);
    Ok(())
}

fn a_mask_of_the_ocean_can_be_inverted() -> Result<()> {
    // Its land isn't flagged, and its first day is blank.
    write_array("sic_20150101.npy", &[3, 4, 4], |cell| match cell {
        ..16 => f32::NAN,
        _ => (cell % 4) as f32 / 4.0,
    })?;
    write_array("ocean.npy", &[4, 4], |cell| f32::from(cell % 4 > 0))?;
    let masked = |is_inverted| {
        open(
            "sic_20150101.npy",
            json!({ "land_mask": "ocean.npy", "invert_land_mask": is_inverted }),
        )
    };
    assert_fails(masked(false), &["ocean.npy", "--invert_land_mask"]);
    assert_eq!(valid_count_and_mean(&masked(true)?)?, (24, "0.50000".into()));
    Ok(())
}

fn a_card_remembers_the_projection_and_the_land_mask() -> Result<()> {
    let is_land = |cell: usize| cell < 200 * 304;
    write_array("sic_20150101.npy", &[448, 304], |cell| (cell % 3) as f32 / 2.0)?;
    write_array("land.npy", &[448, 304], |cell| f32::from(is_land(cell)))?;
    let settings = json!({ "grid": "nsidc", "land_mask": "land.npy" });
    let trained = open("sic_20150101.npy", settings.clone())?.coarsen(8)?;
    DataCard::new(&trained.clips(1, 1)?, &options(settings)).save(Path::new("model"))?;
    std::fs::remove_file("land.npy")?;

    let card = DataCard::load(Path::new("model"))?.unwrap();
    let reopen = |settings| card.open(&["sic_20150101.npy".into()], &options(settings));
    let later = reopen(json!({}))?;
    assert!(later.places().is_some() && later.places() == trained.places());
    assert_eq!(later.window(0, 1, true)?, trained.window(0, 1, true)?);
    assert_eq!(valid_count_and_mean(&later)?.0, 248 * 304);
    let other = reopen(json!({ "other_data": true }))?;
    assert_eq!((other.places(), valid_count_and_mean(&other)?.0), (None, 448 * 304));
    Ok(())
}

fn the_checksum_follows_the_values_and_survives_a_copy() -> Result<()> {
    let checksum = |folder: &str, changed: u8| -> Result<_> {
        for day in 0..9 {
            write_day(&format!("{folder}/nt_{}.bin", 20150101 + day), [4, 4], |cell| {
                if (day, cell) == (4, 7) { changed } else { cell as u8 }
            })?;
        }
        Ok(Series::open(folder)?.clips(3, 1)?.checksum()?.unwrap())
    };
    assert_eq!(checksum("first", 7)?, checksum("elsewhere/copy", 7)?);
    assert_ne!(checksum("first", 7)?, checksum("first", 8)?);
    Ok(())
}

fn the_projection_gives_nsidcs_cell_areas() -> Result<()> {
    let series = Series::open(Need::Data.path().join("formats/nt_20010106_f13_v1.1_n.bin"))?;
    let published = series.cell_areas(Some(&Need::Data.path().join("psn25area_v3.dat")))?.unwrap();
    let ratios = series.cell_areas(None)?.unwrap() / published;
    let worst = ratios.iter().fold(0.0, |worst: f32, ratio| worst.max((ratio - 1.0).abs()));
    assert!(worst < 1e-4, "{worst}");
    Ok(())
}
