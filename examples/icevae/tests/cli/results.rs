//! `inspect`, `evaluate`, `encode` and `decode`.

use std::path::Path;

use burn::tensor::{Device, Tensor, TensorData};
use nilas_models::{Date, IceVae, Series, npy};
use nilas_tests::{Need, Result, Suite, run};
use serde_json::{Value, json};

use crate::runs::write_npy;
use crate::{column, icevae, weights};

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Data], inspect_gives_the_published_figures);
    suite.test(several_variables_go_from_a_task_file_to_a_report);
    suite.test(task_files_from_any_editor_train_alike);
    suite.test(encode_and_decode_in_chunks_give_the_whole_clips_result);
    suite.test(a_masked_loss_ignores_land);
    suite.test_with(&[Need::Gpu], a_masked_run_is_evaluated_on_a_gpu);
}

fn json_of(arguments: &str) -> Result<Value> {
    Ok(serde_json::from_str(&run(&mut icevae(arguments))?.succeeded().stdout)?)
}

#[track_caller]
fn assert_near(found: &Value, expected: f64, tolerance: f64) {
    assert!((found.as_f64().unwrap() - expected).abs() <= tolerance, "{found} against {expected}");
}

fn inspect_gives_the_published_figures() -> Result<()> {
    std::os::unix::fs::symlink(Need::Data.path(), "data")?;
    for case in serde_json::from_slice::<Vec<Value>>(&std::fs::read("data/formats/expected.json")?)?
    {
        let variable =
            case["variable"].as_str().map(|name| format!("--variable {name}")).unwrap_or_default();
        let found = json_of(&format!(
            "inspect data/formats/{} {variable} --json",
            case["file"].as_str().unwrap()
        ))?;
        assert_eq!(
            [&found["shape"], &found["valid_count"]],
            [&case["shape"], &case["valid_count"]]
        );
        assert_near(&found["valid_mean"], case["valid_mean"].as_f64().unwrap(), 1e-7);
    }
    for (day, millions) in [(20150301, 14.7888), (20160910, 4.3262)] {
        let found = json_of(&format!(
            "inspect REAL --file-pattern {day} --cell_areas data/psn25area_v3.dat --json"
        ))?;
        assert_near(&found["valid_extent_km2"][0], 1e6 * millions, 50.0);
    }
    let shown = run(&mut icevae("inspect REAL"))?.succeeded().stdout;
    assert!(
        shown.starts_with(
            "731 days of 448 rows × 304 columns, from 2015-01-01 to 2016-12-31\nNo day"
        ),
        "{shown}"
    );
    assert!(std::fs::read("inspect.png")?.starts_with(b"\x89PNG"));
    Ok(())
}

/// Ice with flagged land, and air temperature, for 2015 and January 2016. Air lacks 2016-01-10.
fn write_data() -> Result<()> {
    let series = Series::synthetic().resize([16, 12])?;
    for (index, date) in series.dates().iter().enumerate().take(396) {
        let ice = series.stored(index, 0)?;
        let air = ice.mapv(|cell| 280.0 - 30.0 * cell.max(0.0));
        for (name, cells) in [("sic", ice), ("air", air)]
            .into_iter()
            .filter(|(name, _)| (*name, index) != ("air", 374))
        {
            npy::write(Path::new(&format!("data/{name}/{date}.npy")), &[16, 12], |file| {
                file.put(0, cells.as_slice().unwrap())
            })?;
        }
    }
    Ok(())
}

const TASK: &str = "base = \"tiny\"\ncoarsen = 1\nmax_steps = 3\naccelerator = \"cpu\"\ndata = [\"../data/sic\", \"../data/air\"]\n\
                    end_time = 2015-12-31\nval_start_time = 2016-01-01\n";

fn train_by(task: &[u8], out: &str) -> Result<String> {
    nilas_trainer::core::files::write("tasks/mine.toml".as_ref(), task)?;
    Ok(run(&mut icevae(&format!("train --task tasks/mine.toml --out {out}")))?.succeeded().stderr)
}

fn several_variables_go_from_a_task_file_to_a_report() -> Result<()> {
    write_data()?;
    let found = json_of("inspect data --variable sic,air --json")?;
    assert_eq!(
        found["gaps"],
        json!([{ "first": "2016-01-10", "last": "2016-01-10", "variables": ["air"] }])
    );
    assert_eq!((&found["days"], &found["variables"][1]["max"]), (&json!(395), &json!(280.0)));
    assert!(
        train_by(TASK.as_bytes(), "run")?
            .contains("1 validation days are missing, from 2016-01-10")
    );

    write_npy("areas.npy", &[16, 12], &Vec::from_iter((1..=192).map(|area| area as f32)))?;
    let data = "--model run/model --accelerator cpu --variable sic,air";
    run(&mut icevae(&format!("evaluate {data} --data data --cell_areas areas.npy")))?.succeeded();
    let report: Value = serde_json::from_slice(&std::fs::read("run/evaluation/evaluation.json")?)?;
    assert_eq!(
        (&report["first_date"], &report["overall"]["days"]),
        (&json!("2016-01-01"), &json!(30))
    );
    assert_eq!(report["months"]["January"], report["overall"]);
    assert!(std::fs::read_to_string("run/evaluation/report.html")?.matches("<svg").count() == 3);

    // The first day, by other means: the model's output through `reconstruct`, and 2015's first pentad.
    run(&mut icevae(&format!("reconstruct {data} --input data --start_time 20160101 --end_time 20160105 --output five.npy")))?.succeeded();
    let ice = Series::open("data/sic")?;
    let mut recon = [0.0; 192];
    npy::Reader::open("five.npy".as_ref())?.read(0, 2, &mut recon)?;
    let pentad =
        (0..5).map(|day| ice.stored(day, 0).unwrap() / 5.0).reduce(|sum, day| sum + day).unwrap();
    let truth = ice.between(Date::new(2016, 1, 1).unwrap()..).stored(0, 0)?;
    let mut rows = csv::Reader::from_path("run/evaluation/daily.csv")?;
    let names = rows.headers()?.clone();
    let row = rows.records().next().unwrap()?;
    let daily = Value::from_iter(
        names.iter().zip(&row).skip(1).map(|(name, cell)| (name, cell.parse::<f64>().unwrap())),
    );
    for (prefix, guess) in [("", &recon[..]), ("climatology_", pentad.as_slice().unwrap())] {
        let ocean = || (1..).zip(truth.iter().zip(guess)).filter(|(_, (truth, _))| !truth.is_nan());
        let mean = |power| {
            ocean()
                .map(|(_, (truth, guess))| f64::from(truth - guess).abs().powi(power))
                .sum::<f64>()
                / ocean().count() as f64
        };
        let area = |holds: fn(bool, bool) -> bool| {
            ocean()
                .filter(|(_, (truth, guess))| holds(**truth >= 0.15, **guess >= 0.15))
                .map(|(area, _)| f64::from(area))
                .sum()
        };
        for (key, expected) in [
            ("mae", mean(1)),
            ("rmse", mean(2).sqrt()),
            ("extent", area(|_, guess| guess)),
            ("iiee", area(|truth, guess| truth != guess)),
        ] {
            assert_near(&daily[format!("{prefix}{key}")], expected, 1e-6);
        }
        assert_near(&daily["true_extent"], area(|truth, _| truth), 0.0);
    }

    run(&mut icevae(&format!("encode {data} --input data --output z.npy")))?
        .failed(2, &["lacks 2016-01-10", "--interpolate"]);
    run(&mut icevae(&format!("encode {data} --input data --output z.npy --interpolate 1")))?
        .succeeded();
    assert_eq!(npy::Reader::open("z.npy".as_ref())?.shape(), [1, 8, 199, 4, 3]);
    run(&mut icevae("evaluate --model run/model --data data/sic"))?
        .failed(2, &["trained on sic, air", "has sic"]);
    Ok(())
}

fn task_files_from_any_editor_train_alike() -> Result<()> {
    write_data()?;
    train_by(TASK.as_bytes(), "clean")?;
    let curled =
        TASK.replace(" \"", " “").replace("[\"", "[“").replace('"', "”").replace(" =", "\u{a0}=");
    let retyped = "Val-Start-Time = \"1 Jan 2016\"\rEND_TIME = '2015/12/31'\rdata = '..\\data'\rvariables = 'SIC, air'\rmax_steps = 3\r\
                   coarsen = 1\raccelerator = 'cpu'\rBase = 'tiny'";
    let wide: Vec<u8> = format!("\u{feff}{}", TASK.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    std::fs::write("latin.toml", [b"\n# caf\xe9\n", TASK.as_bytes()].concat())?;
    run(&mut icevae("train --task latin.toml"))?.failed(2, &["latin.toml", "line 2", "UTF-8"]);
    for (number, task) in [curled.into(), retyped.into(), wide].iter().enumerate() {
        train_by(task, &number.to_string())?;
        assert!(weights(&number.to_string())? == weights("clean")?, "task file {number}");
    }
    Ok(())
}

fn encode_and_decode_in_chunks_give_the_whole_clips_result() -> Result<()> {
    run(&mut icevae(
        "train --task tiny --accelerator cpu --max_steps 1 --limit_val_batches 0 --out run",
    ))?
    .succeeded();
    let dims = [2, 1, 24, 7, 9];
    let device = Device::flex();
    let values: Vec<_> =
        (0..dims.iter().product()).map(|index: usize| (index as f32 * 0.37).sin()).collect();
    write_npy("clip.npy", &dims.map(|len| len as u64), &values)?;
    let model = IceVae::load("run/model", &device)?;
    let clip = Tensor::from_data(TensorData::new(values, dims), &device);
    let assert_holds = |path: &str, expected: Tensor<5>| -> Result<()> {
        let file = nilas_tests::npyz::NpyFile::new(std::fs::File::open(path)?)?;
        assert_eq!(file.shape(), expected.dims().map(|len| len as u64));
        assert!(
            file.into_vec::<f32>()?
                .into_iter()
                .zip(expected.into_data().iter::<f32>())
                .all(|(a, b)| (a - b).abs() < 1e-5),
            "{path}"
        );
        Ok(())
    };
    for chunk in [1, 3, 99] {
        let command = |words: &str| {
            run(&mut icevae(&format!(
                "{words} --model run/model --accelerator cpu --chunk {chunk}"
            )))
        };
        assert!(
            command("encode --input clip.npy --output z.npy")?
                .succeeded()
                .stderr
                .contains("--days 24 --size 7x9")
        );
        assert_holds("z.npy", model.encode(clip.clone())?.mu)?;
        command("decode --input z.npy --output padded.npy")?.succeeded();
        assert_holds("padded.npy", model.decode(model.encode(clip.clone())?.mu)?)?;
        for words in ["decode --input z.npy --days 24 --size 7x9", "reconstruct --input clip.npy"] {
            command(&format!("{words} --output back.npy"))?.succeeded();
            assert_holds("back.npy", model.reconstruct(clip.clone())?)?;
        }
        command("decode --input z.npy --days 26 --output none.npy")?
            .failed(2, &["stands for 25 days"]);
    }
    Ok(())
}

/// The mean error over the ocean, by the validation of a masked run and by `evaluate`.
fn assert_masked_errors_agree(accelerator: &str) -> Result<()> {
    let days = "--set val_start_time=2016-12-01 --set val_end_time=2016-12-30 --precision 32";
    run(&mut icevae(&format!("train --task tiny --accelerator {accelerator} --devices 1 --max_steps 20 --set ocean_mask=true {days} --out run")))?.succeeded();
    run(&mut icevae(&format!("evaluate --model run/model --accelerator {accelerator} --start_time 2016-12-01 --end_time 2016-12-30 --out judged")))?.succeeded();
    let report: Value = serde_json::from_slice(&std::fs::read("judged/evaluation.json")?)?;
    assert_near(&report["overall"]["mae"], *column("run", "val_l1_loss")?.last().unwrap(), 1e-4);
    Ok(())
}

fn a_masked_loss_ignores_land() -> Result<()> {
    assert_masked_errors_agree("cpu")
}

fn a_masked_run_is_evaluated_on_a_gpu() -> Result<()> {
    assert_masked_errors_agree("cuda")
}
