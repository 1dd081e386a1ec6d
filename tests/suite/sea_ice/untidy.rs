//! Files as people save and type them, and data with holes.

use std::path::PathBuf;

use nilas_models::{DataCard, Date, Series, npy};
use nilas_tests::{Result, Suite, assert_fails, program, run};
use serde_json::json;

use super::{firsts, options, write_array, write_day};
use crate::support::variable;

pub fn register(suite: &mut Suite) {
    suite.test(path_lists_from_any_editor_read_alike);
    suite.test(any_spelling_of_a_date_and_any_stray_reads_alike);
    suite.test(dates_that_could_be_misread_take_a_pattern);
    suite.test(channels_are_matched_by_date_and_gaps_can_be_filled);
    suite.test(ranges_come_from_files_or_from_the_training_days_alone);
    suite.test(a_flag_doesnt_turn_a_fraction_into_percent);
    suite.test(doubt_is_an_error_that_names_its_setting);
    suite.test(a_card_shows_other_data_as_the_model_saw_its_own);
    suite.test(seven_thousand_days_take_the_memory_of_seven_hundred);
    suite.program(read_every_clip);
}

fn path_lists_from_any_editor_read_alike() -> Result<()> {
    for day in 1..=3 {
        write_array(&format!("data/Glace é/2015/sic_2015010{day}.npy"), &[2, 2], |_| {
            day as f32 / 4.0
        })?;
    }
    let lines = [3, 1, 2].map(|day| format!("Glace é/2015/sic_2015010{day}.npy"));
    let each = |change: &dyn Fn(&String) -> String| lines.each_ref().map(change).join("\n");
    let plain = lines.join("\n");
    let here = std::env::current_dir()?;
    let wide =
        |text: String, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let texts: [Vec<u8>; 12] = [
        format!("\u{feff}{}\r\n", lines.join("\r\n")).into(),
        lines.join("\r").into(),
        wide(format!("\u{feff}{}\r\n", lines.join("\r\n")), u16::to_le_bytes),
        wide(format!("\u{feff}{plain}"), u16::to_be_bytes),
        format!("# the days\n\n{}\n\n \n", each(&|line| format!(" \t{line}\u{a0} "))).into(),
        each(&|line| format!("\"{line}\"")).into(),
        each(&|line| format!(".\\{}", line.replace('/', "\\"))).into(),
        each(&|line| line.replace("Glace", "GLACE").replace("npy", "NPY")).into(),
        each(&|line| format!("data/{line}")).into(),
        each(&|line| format!("{}/data/{line}", here.display())).into(),
        format!("{plain}\n../data/{}", lines[0]).into(),
        format!("path\n{plain}").into(),
    ];
    for (number, text) in texts.iter().enumerate() {
        std::fs::write("data/list.TXT", text)?;
        assert_eq!(firsts(&Series::open("data/list.TXT")?, 0)?, [0.25, 0.5, 0.75], "list {number}");
    }
    // Latin-1, and UTF-16 with no byte-order mark, could only be guessed.
    let latin: Vec<u8> =
        format!("# the days\n{plain}").chars().map(|letter| letter as u8).collect();
    for (text, line) in [(latin, "line 2"), (wide(plain.clone(), u16::to_le_bytes), "line 1")] {
        std::fs::write("data/list.TXT", text)?;
        assert_fails(Series::open("data/list.TXT"), &["data/list.TXT", line, "UTF-8"]);
    }
    std::fs::write("data/list", format!("{plain}\nabsent_20150104.npy"))?;
    assert_fails(Series::open("data/list"), &["line 4", "absent_20150104.npy", "doesn't exist"]);
    Ok(())
}

fn any_spelling_of_a_date_and_any_stray_reads_alike() -> Result<()> {
    let names = "z/sic_20150301.npy v2_2015-03-02.NPY ice.2015.03.03.npy 2015_3_4.npy ice_ease2-250_v3p0_201503051200.npy \
                 2015/03/06.npy 2015/03/07/sic.npy n2015067.npy 09Mar2015.npy f08_2015-MARCH-10_v01.npy 2015/03_Mar/11.npy \
                 ORCA025_y2015m03d12.npy year=2015/month=03/day=13/sic.npy";
    for (day, name) in names.split_whitespace().enumerate() {
        write_array(&format!("ice/{name}"), &[2, 2], |_| day as f32 / 16.0)?;
    }
    for stray in "README.txt Thumbs.db .DS_Store ._sic_20150301.npy z/sic_20150301.npy.md5 z/sic_20150312.png mask.npy grid.nc \
                  nt_201503_f08_v01_n.bin bt_2015_f08_v02.bin .ipynb_checkpoints/sic_20150301.npy @eaDir/sic_20150301.npy".split_whitespace()
    {
        nilas_core::files::write(format!("ice/{stray}").as_ref(), b"stray")?;
    }
    for (link, target) in [("ice/gone", "nowhere"), ("ice/loop", "."), ("ice/latest", "z")] {
        std::os::unix::fs::symlink(target, link)?;
    }
    let series = Series::open("ice/")?;
    assert_eq!(firsts(&series, 0)?, Vec::from_iter((0..13).map(|day| day as f32 / 16.0)));
    assert_eq!((series.dates()[0], series.gaps().len()), (Date::new(2015, 3, 1).unwrap(), 0));
    Ok(())
}

fn dates_that_could_be_misread_take_a_pattern() -> Result<()> {
    let days = ["2015-01-31", "2015-02-01"].map(|date| date.parse::<Date>().unwrap());
    for (folder, (pattern, names)) in [
        ("%d%m%Y", ["sic_31012015.npy", "sic_01022015.npy"]),
        ("%d.%m.%Y", ["31.01.2015.npy", "1.2.2015.npy"]),
        ("%m-%d-%Y", ["é-01-31-2015.npy", "é-02-01-2015.npy"]),
        ("%y%m%d", ["sic_150131_v101.npy", "sic_150201_v101.npy"]),
        ("%Y/%j", ["2015/031.npy", "2015/032/sic.npy"]),
    ]
    .into_iter()
    .enumerate()
    {
        for (name, cover) in names.into_iter().zip([0.25, 0.5]) {
            write_array(&format!("{folder}/{name}"), &[1, 1], |_| cover)?;
        }
        let list = format!("{folder}/list.txt");
        std::fs::write(&list, names.join("\n").replace('/', "\\"))?;
        for path in [folder.to_string(), list].map(PathBuf::from) {
            assert_fails(Series::open(&path), &[".npy", "--date_pattern"]);
            let series = Series::open_with(&[path], &options(json!({ "date_pattern": pattern })))?;
            assert_eq!((series.dates(), firsts(&series, 0)?), (&days[..], vec![0.25, 0.5]));
        }
    }
    for pattern in ["", "ddmmyyyy", "%Y", "%", "%Q", "%999d"] {
        let open = Series::open_with(&["0".into()], &options(json!({ "date_pattern": pattern })));
        assert_fails(open, &["date_pattern", "no whole date"]);
    }
    Ok(())
}

fn channels_are_matched_by_date_and_gaps_can_be_filled() -> Result<()> {
    for day in 1..=9 {
        write_array(&format!("wind/{}.npy", 19800100 + day), &[1, 1], |_| day as f32)?;
        if [3, 5, 9].contains(&day) {
            write_day(&format!("ice/nt_{}.bin", 19800100 + day), [1, 1], |_| 25 * day as u8)?;
        }
    }
    let open = |more| Series::open_with(&["wind", "ice"].map(PathBuf::from), &options(more));
    let sparse = open(json!({}))?;
    assert_eq!(
        (firsts(&sparse, 0)?, firsts(&sparse, 1)?),
        (vec![3.0, 5.0, 9.0], vec![0.3, 0.5, 0.9])
    );
    let gaps = Vec::from_iter(
        sparse
            .gaps()
            .iter()
            .map(|(days, names)| format!("{} {} {names:?}", days.start(), days.end())),
    );
    assert_eq!(gaps, [r#"1980-01-04 1980-01-04 ["ice"]"#, r#"1980-01-06 1980-01-08 ["ice"]"#]);
    assert_fails(sparse.clips(2, 1), &["at most 1", "interpolate"]);
    let filled = open(json!({ "interpolate": 1 }))?;
    assert_eq!(
        (firsts(&filled, 0)?, firsts(&filled, 1)?),
        (vec![3.0, 4.0, 5.0, 9.0], vec![0.3, 0.4, 0.5, 0.9])
    );
    assert_eq!(
        (filled.clips(3, 1)?.starts(), open(json!({ "interpolate": 3 }))?.dates().len()),
        (&[0][..], 7)
    );
    Ok(())
}

fn write_ice_and_air(root: &str, full_cover: f32) -> Result<()> {
    write_array(&format!("{root}/sic_20150101.npy"), &[4, 2, 2], |cell| {
        full_cover * if cell % 4 == 3 { 2.54 } else { 0.5 }
    })?;
    write_array(&format!("{root}/air_20150101.npy"), &[4, 2, 2], |cell| {
        250.0 + 10.0 * (cell / 4) as f32
    })
}

fn both(root: &str) -> [PathBuf; 2] {
    ["sic", "air"].map(|name| format!("{root}/{name}_20150101.npy").into())
}

fn ranges_come_from_files_or_from_the_training_days_alone() -> Result<()> {
    write_ice_and_air("data", 100.0)?;
    let open = || Series::open_with(&both("data"), &Default::default());
    let series = open()?.scaled_by(&open()?.between(..="20150103".parse::<Date>()?))?;
    assert_eq!(
        (firsts(&series, 0)?, firsts(&series, 1)?),
        (vec![0.5; 4], vec![0.0, 0.5, 1.0, 1.5])
    );
    assert_eq!(series.day(0)?.valid.as_slice().unwrap()[..4], [true, true, true, false]);

    write_array("data/min_values.npy", &[2], |channel| [0.0, 200.0][channel])?;
    assert_fails(open(), &["min_values and max_values"]);
    write_array("data/Max_Values.npy", &[2, 1, 1], |channel| [200.0, 400.0][channel])?;
    let series = open()?.scaled_by(&open()?)?;
    assert_eq!(
        (firsts(&series, 0)?, firsts(&series, 1)?),
        (vec![0.25; 4], vec![0.25, 0.3, 0.35, 0.4])
    );
    assert_eq!([0, 1].map(|channel| series.variables()[channel].unscale(0.25)), [0.5, 250.0]);
    assert_fails(Series::open(&both("data")[0]), &["2 values for 1 channels", "--min_values"]);
    Ok(())
}

fn a_flag_doesnt_turn_a_fraction_into_percent() -> Result<()> {
    let fractions = [-9.0, 2.54, 9.0, 99.0, 254.0].map(|flag| (1.0, flag));
    for (full_cover, flag) in fractions.into_iter().chain([(100.0, -9.0), (100.0, 120.0)]) {
        // The cubes put many values below 1 in percent too.
        let cover = |cell: usize| (cell as f32 / 63.0).powi(3) * full_cover;
        write_array("sic.npy", &[1, 8, 8], |cell| if cell == 0 { flag } else { cover(cell) })?;
        let day = Series::open("sic.npy")?.day(0)?;
        assert_eq!((day.valid[[0, 0, 0]], day.values[[0, 7, 7]]), (false, 1.0), "flag {flag}");
    }
    Ok(())
}

fn doubt_is_an_error_that_names_its_setting() -> Result<()> {
    let open = |path: &str, more| Series::open_with(&[path.into()], &options(more));
    write_day("poles/nt_20150101_f17_n.bin", [4, 4], |_| 0)?;
    write_day("poles/nt_20150101_f17_s.bin", [4, 4], |_| 250)?;
    assert_fails(Series::open("poles"), &["two files", "f17_n.bin", "f17_s.bin", "--file_pattern"]);
    assert_eq!(firsts(&open("poles", json!({ "file_pattern": "F*_S." }))?, 0)?, [1.0]);
    assert_fails(
        open("poles", json!({ "file_pattern": "_s.", "variables": ["sic"] })),
        &["no folder, list or NetCDF variable named sic"],
    );

    write_array("raw.npy", &[3, 10, 10], |cell| (250 - cell % 100) as f32)?;
    assert_fails(Series::open("raw.npy"), &["neither a fraction nor in percent", "--full_cover"]);
    let undated = open("raw.npy", json!({ "full_cover": 250 }))?;
    assert_eq!((firsts(&undated, 0)?, undated.has_real_dates()), (vec![1.0; 3], false));
    write_array("land.npy", &[10, 10], |cell| f32::from(cell == 0))?;
    let dated = open(
        "raw.npy",
        json!({ "concentration": "none", "first_date": 19790228, "land_mask": "land.npy" }),
    )?;
    assert_eq!((dated.dates()[2], dated.concentration()), ("1979-03-02".parse()?, None));
    assert_eq!(dated.day(0)?.values.as_slice().unwrap()[..2], [0.0, 249.0]);

    npy::write("vast.npy".as_ref(), &[9000, 9000], |_| Ok(()))?;
    assert_fails(Series::open("vast.npy"), &["8192", "9000 × 9000"]);
    std::fs::write("vast.bin", format!("00255\099999\099999\0{:300}", ""))?;
    assert_fails(Series::open("vast.bin"), &["8192", "99999 × 99999"]);
    Ok(())
}

fn a_card_shows_other_data_as_the_model_saw_its_own() -> Result<()> {
    write_ice_and_air("percent", 100.0)?;
    write_ice_and_air("fraction", 1.0)?;
    let series = Series::open_with(&both("percent"), &Default::default())?.coarsen(2)?;
    let series = series.scaled_by(&series.between(..="20150102".parse::<Date>()?))?;
    DataCard::new(&series.clips(3, 1)?, &Default::default()).save("model".as_ref())?;
    // The committed card is one that every later release must read.
    nilas_core::files::write(
        "first/data.json".as_ref(),
        include_bytes!("../../formats/1/data.json"),
    )?;
    // Its model saw coasts as they were averaged then.
    let old = Series::open_for_first_release(&both("percent"), &Default::default())?;
    let old = old.coarsen(2)?.scaled_by(&old.between(..="20150102".parse::<Date>()?))?;
    for (model, series) in [("model", &series), ("first", &old)] {
        let card = DataCard::load(model.as_ref())?.unwrap();
        let other = card.open(&both("fraction"), &Default::default())?;
        assert_eq!((other.window(0, 4, true)?, card.days()), (series.window(0, 4, true)?, 3));
        let [ice, air] = both("fraction");
        assert_fails(
            card.open(&[air, ice], &Default::default()),
            &["trained on sic_20150101, air_20150101"],
        );
    }
    std::fs::write("model/data.json", r#"{"format_version": 4}"#)?;
    assert_fails(DataCard::load("model".as_ref()), &["data.json", "version 4"]);
    Ok(())
}

/// Prints the peak of resident memory, in KiB.
fn read_every_clip() -> Result<()> {
    let series = Series::open(variable("FOLDER", String::new()))?;
    for first in (0..series.dates().len() - 5).step_by(5) {
        series.window(first, 5, false)?;
    }
    let status = std::fs::read_to_string("/proc/self/status")?;
    print!(
        "{}",
        status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next()).unwrap()
    );
    Ok(())
}

fn seven_thousand_days_take_the_memory_of_seven_hundred() -> Result<()> {
    write_day("day.bin", [448, 304], |cell| cell as u8)?;
    let peak = |days: i64| -> Result<f64> {
        std::fs::create_dir(days.to_string())?;
        for date in (0..days).filter_map(|day| Date::new(1990, 1, 1)?.plus(day)) {
            std::fs::hard_link("day.bin", format!("{days}/nt_{date}.bin"))?;
        }
        Ok(run(program(read_every_clip).env("FOLDER", days.to_string()))?
            .succeeded()
            .stdout
            .parse()?)
    };
    let few = peak(700)?;
    let many = peak(7000)?;
    println!("{few} KiB for 700 days, and {many} for 7,000");
    assert!(many < 1.05 * few, "{few} KiB for 700 days, and {many} for 7,000");
    Ok(())
}
