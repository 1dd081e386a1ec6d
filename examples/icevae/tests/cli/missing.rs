//! Missing days and cells through every command, and scores that are fair.

use std::fs;
use std::path::Path;

use nilas_models::{Series, npy};
use nilas_tests::{Need, Outcome, Result, Suite, python, run};
use serde_json::{Value, json};

use crate::runs::write_npy;
use crate::{icevae, inspected, train_briefly};

pub fn register(suite: &mut Suite) {
    suite.test(every_command_takes_a_blank_day_for_a_missing_one);
    suite.test(inspect_refuses_what_train_refuses);
    suite.test(a_forecaster_remembers_its_own_grid_and_land_mask);
    suite.test(verify_scores_every_method_on_the_same_starts);
    suite.test(the_climatology_of_a_day_never_has_its_own_year);
    suite.test(a_model_of_card_version_2_keeps_its_reading);
    suite.test(a_run_that_read_as_the_first_release_did_resumes);
    suite.test_with(&[Need::Python], relatives_in_other_formats_give_the_same_values);
    suite.test_with(&[Need::Data], extents_use_the_areas_of_the_projection);
}

const SMALL: &str = "--accelerator cpu --width 4 --blocks 1 --denoiser_width 4 --num_workers 0 \
                     --input_length 3 --pred_length 2 --max_steps 2";
const FEW: &str = "--accelerator cpu --members 2 --sampling_steps 1 --forecaster run/forecaster";

fn succeeds(arguments: &str) -> Result<Outcome> {
    Ok(run(&mut icevae(arguments))?.succeeded())
}

fn json_in(path: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn values_in(path: &str) -> Result<Vec<f32>> {
    let file = npy::Reader::open(Path::new(path))?;
    let mut values = vec![0.0; file.shape().iter().product()];
    file.read(0, file.shape().len(), &mut values)?;
    Ok(values)
}

/// Makes a file or a folder of the repository's `tests` available under its own name.
fn link(path: &str) -> Result<()> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests").join(path);
    Ok(std::os::unix::fs::symlink(&source, source.file_name().unwrap())?)
}

fn every_command_takes_a_blank_day_for_a_missing_one() -> Result<()> {
    link("data/sea_ice/blank_days.nc")?;
    let found = inspected("blank_days.nc")?;
    assert_eq!([&found["days"], &found["missing_days"]], [30, 10]);
    let trained = train_briefly("--data blank_days.nc --set coarsen=1 --out vae")?;
    assert!(trained.stderr.contains("19 training clips"), "{trained}");
    assert!(trained.stderr.contains("10 training days are missing"), "{trained}");

    let model = "--accelerator cpu --model vae/model";
    let encode = format!("encode {model} --input blank_days.nc --output z.npy");
    run(&mut icevae(&encode))?.failed(2, &["lacks 2015-01-21 to 2015-01-30"]);
    let encoded = succeeds(&format!("{encode} --start_time 2015-01-25"))?;
    assert!(encoded.stderr.contains("blank from 2015-01-25 to 2015-01-30"), "{encoded}");
    succeeds(&format!("evaluate {model} --data blank_days.nc --start_time 2015-01-01"))?;
    assert_eq!(json_in("vae/evaluation/evaluation.json")?["overall"]["days"], 30);

    succeeds(&format!(
        "train-forecaster {SMALL} --model vae/model --data blank_days.nc --out run"
    ))?;
    let forecast = format!("forecast {FEW} --output out.npy --data");
    for (arguments, words) in [
        ("2015-01-30", "lacks 2015-01-30"),
        ("2015-02-01", "absent or blank"),
        ("2015-01-30 --interpolate 10", "interpolated from a later day"),
    ] {
        let command = format!("{forecast} blank_days.nc --start_date {arguments}");
        run(&mut icevae(&command))?.failed(2, &[words]);
    }
    assert!(!fs::exists("out.npy")?);
    succeeds(&format!("{forecast} blank_days.nc --start_date 2015-01-20"))?;
    let expected = fs::read("out.npy")?;
    assert_eq!(values_in("out.npy")?.iter().filter(|cell| cell.is_finite()).count(), 2 * 2 * 176);

    // A record that ends in an outage is forecast from its last real day.
    let series = Series::open("blank_days.nc")?;
    let mut values = Vec::new();
    for day in 0..20 {
        values.extend(series.stored(day, 0)?);
    }
    values.resize(22 * 192, f32::NAN);
    write_npy("sic_20150101.npy", &[22, 16, 12], &values)?;
    let latest = succeeds(&format!("{forecast} sic_20150101.npy"))?;
    assert!(latest.stderr.contains("blank after 2015-01-20"), "{latest}");
    assert!(expected == fs::read("out.npy")?);

    let verify = format!("verify {FEW} --data blank_days.nc --start_time 2015-01-19");
    for (more, forecasts) in [("", 2 + 7), ("--interpolate 10", 2 + 9)] {
        succeeds(&format!("{verify} {more}"))?;
        let found = json_in("run/verification/verification.json")?;
        assert_eq!(found["leads"][0]["forecasts"], forecasts, "{more}");
    }
    Ok(())
}

fn a_forecaster_remembers_its_own_grid_and_land_mask() -> Result<()> {
    const CELLS: usize = 448 * 304;
    let values = Vec::from_iter((0..6 * CELLS).map(|cell| (cell % 3) as f32 / 2.0));
    write_npy("sic_20150101.npy", &[6, 448, 304], &values)?;
    let land = Vec::from_iter((0..CELLS).map(|cell| f32::from(cell < CELLS / 2)));
    write_npy("land.npy", &[448, 304], &land)?;
    let data = "--data sic_20150101.npy";
    train_briefly(&format!("{data} --set coarsen=16 --limit_val_batches 0 --out vae"))?;
    let settings = "--grid nsidc --land_mask land.npy";
    succeeds(&format!("train-forecaster {SMALL} --model vae/model {data} {settings} --out run"))?;

    succeeds(&format!("forecast {FEW} {data} --output out.npy"))?;
    let valid = values_in("out.npy")?.into_iter().filter(|cell| cell.is_finite());
    assert_eq!(valid.count(), 2 * 2 * 14 * 19);
    succeeds(&format!("forecast {FEW} {data} --output remembered.nc"))?;
    succeeds(&format!("forecast {FEW} {data} {settings} --output given.nc"))?;
    assert!(fs::read("remembered.nc")? == fs::read("given.nc")?);
    Ok(())
}

fn inspect_refuses_what_train_refuses() -> Result<()> {
    let values = Vec::from_iter((0..8 * 64).map(|cell| (cell % 64 * 7) as f32));
    write_npy("ice_20150101.npy", &[8, 8, 8], &values)?;
    for command in ["inspect", "train --task tiny --accelerator cpu --data"] {
        run(&mut icevae(&format!("{command} ice_20150101.npy")))?
            .failed(2, &["--full_cover", "--concentration none"]);
    }
    // The name of another quantity settles it, for both.
    fs::rename("ice_20150101.npy", "t2m_20150101.npy")?;
    assert_eq!(inspected("t2m_20150101.npy")?["variables"][0]["full_cover"], Value::Null);
    train_briefly("--data t2m_20150101.npy --set coarsen=1").map(drop)
}

fn verify_scores_every_method_on_the_same_starts() -> Result<()> {
    train_briefly("--size 14x10 --set end_time=2015-02-28 --out vae")?;
    succeeds(&format!("train-forecaster {SMALL} --model vae/model --out run"))?;
    // The first start, 2015-12-29, has no day within two of it a year earlier.
    let verified =
        succeeds(&format!("verify {FEW} --start_time 2015-12-31 --end_time 2016-01-06"))?;
    assert!(verified.stderr.contains("1 start dates are left out for every method"), "{verified}");
    assert!(!verified.stderr.contains("training period"), "{verified}");
    let found = json_in("run/verification/verification.json")?;
    assert_eq!([0, 1].map(|lead| found["leads"][lead]["forecasts"].clone()), [7, 6]);
    for method in ["forecast", "persistence", "damped_anomaly_persistence", "climatology"] {
        assert!(found["leads"][1]["overall"][method]["rmse"].as_f64() > Some(0.0), "{method}");
    }
    let seen = succeeds(&format!("verify {FEW} --start_time 2015-02-01 --end_time 2015-02-03"))?;
    assert!(seen.stderr.contains("3 of these days lie in the forecaster's training"), "{seen}");
    Ok(())
}

/// Every cell has 0.25 in 2015 and 0.75 in 2016, so an honest climatology is always off by 0.5.
fn the_climatology_of_a_day_never_has_its_own_year() -> Result<()> {
    for (year, cover) in [(2015, 0.25), (2016, 0.75)] {
        fs::create_dir_all("data")?;
        write_npy(&format!("data/sic_{year}0101.npy"), &[20, 4, 4], &[cover; 20 * 16])?;
    }
    train_briefly("--data data --set coarsen=1 --set end_time=2015-01-12 --out run")?;
    let evaluate = "evaluate --accelerator cpu --model run/model --data data";
    let judged = succeeds(evaluate)?;
    assert!(!judged.stderr.contains("WARN"), "{judged}");
    let found = json_in("run/evaluation/evaluation.json")?;
    assert_eq!([&found["overall"]["days"], &found["days_with_climatology"]["days"]], [30, 30]);
    assert_eq!(found["overall"]["climatology_rmse"], 0.5);
    assert_eq!(found["format_version"], 2);

    let alone = succeeds(&format!("{evaluate}/sic_20150101.npy --start_time 2015-01-01"))?;
    for words in ["10 of these days lie in the model's training", "20 of these days have no clim"] {
        assert!(alone.stderr.contains(words) && !alone.stdout.contains("climatology"), "{alone}");
    }
    assert_eq!(
        json_in("run/evaluation/evaluation.json")?["overall"]["climatology_rmse"],
        Value::Null
    );
    Ok(())
}

/// One model saw coasts as the first release averaged them, and the other took open water for land.
fn a_model_of_card_version_2_keeps_its_reading() -> Result<()> {
    for (model, data) in [("coasts", "blank_days.nc"), ("water", "water_is_fill.nc")] {
        link(&format!("formats/icevae-2/{model}"))?;
        link(&format!("data/sea_ice/{data}"))?;
        succeeds(&format!(
            "reconstruct --accelerator cpu --model {model}/model --input {data} --end_time 2015-01-05 --output out.npy"
        ))?;
        let (found, expected) =
            (values_in("out.npy")?, values_in(&format!("{model}/five_days.npy"))?);
        assert_eq!(found.len(), expected.len());
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{model}");
    }
    Ok(())
}

fn a_run_that_read_as_the_first_release_did_resumes() -> Result<()> {
    link("formats/icevae-2/coasts")?;
    link("data/sea_ice/blank_days.nc")?;
    for file in ["run.json", "metrics.csv", "checkpoints/resume/000002.ckpt"] {
        let stored = fs::read(format!("coasts/{file}"))?;
        nilas_trainer::core::files::write(&Path::new("run").join(file), &stored)?;
    }
    let train = "train --task tiny --accelerator cpu --limit_val_batches 0 --max_steps 3 \
                 --data blank_days.nc --set end_time=2015-01-20 --set coarsen=2 --set dim=2 \
                 --set z_dim=2 --set dim_mult=[1,1] --set temporal_downsample=[false]";
    let resumed = succeeds(&format!("{train} --out run"))?;
    assert!(resumed.stderr.contains("Resuming at step 2"), "{resumed}");
    succeeds(&format!("{train} --out new"))?;
    for (out, is_old) in [("run", true), ("new", false)] {
        assert_eq!(json_in(&format!("{out}/model/data.json"))?["old_reading"], is_old);
    }
    Ok(())
}

fn relatives_in_other_formats_give_the_same_values() -> Result<()> {
    link("data/sea_ice/text_dates.nc")?;
    let script = "
import netCDF4, numpy as np, os, rasterio, warnings, xarray as xr
warnings.simplefilter('ignore')
text = xr.open_dataset('text_dates.nc').load().drop_encoding()
dated = text.assign_coords(time=xr.date_range('2015-01-01', periods=40))
text.to_netcdf('letters.nc', format='NETCDF3_CLASSIC')
text.assign_coords(time=dated.time.dt.strftime('%d/%m/%Y').values).to_netcdf('slashes.nc')
for version in 2, 3:
    text.assign_coords(time=text.time.astype('U10')).to_zarr(f'fixed{version}.zarr', zarr_format=version)
    text.assign_coords(time=text.time.astype(object)).to_zarr(f'text{version}.zarr', zarr_format=version)
with netCDF4.Dataset('zero_fill_20150101.nc', 'w') as file:
    for axis, size in dated.sizes.items():
        file.createDimension(axis, size)
    ice = file.createVariable('sic', 'u1', dated.siconc.dims, fill_value=0)
    ice.set_auto_mask(False)
    ice[:] = (100 * dated.siconc).round().fillna(254).values
for name, filled in ('blank_bounds.nc', 0), ('some_bounds.nc', 3):
    dated.assign_coords(time=dated.time + np.timedelta64(filled // 3, 'D')).to_netcdf(name, encoding={'time': {'units': 'days since 2015-01-01'}})
    with netCDF4.Dataset(name, 'a') as file:
        file.createDimension('two', 2)
        file['time'].bounds = 'time_bounds'
        bounds = file.createVariable('time_bounds', 'f8', ('time', 'two'))
        for day in range(filled):
            bounds[day] = day, day + 1
os.mkdir('floats')
for date, day in zip(dated.time.dt.strftime('%Y%m%d').values, dated.siconc):
    with rasterio.open(f'floats/N_{date}_concentration_v3.0.tif', 'w', 'GTiff', 12, 16, 1, dtype='float32') as file:
        file.write((1000 * day).round().fillna(2540).values, 1)";
    python(script, &[])?;
    for data in [
        "letters.nc",
        "slashes.nc --date_pattern %d/%m/%Y",
        "fixed2.zarr",
        "fixed3.zarr",
        "text2.zarr",
        "text3.zarr",
        "zero_fill_20150101.nc",
        "blank_bounds.nc",
        "some_bounds.nc",
        "floats",
    ] {
        let outcome = succeeds(&format!("inspect --json {data}"))?;
        let found: Value = serde_json::from_str(&outcome.stdout)?;
        let full_cover = found["variables"][0]["full_cover"].as_f64().unwrap();
        let mean = format!("{:.5}", found["valid_mean"].as_f64().unwrap() / full_cover);
        assert_eq!(
            json!([found["first_date"], found["days"], found["valid_count"], mean]),
            json!(["2015-01-01", 40, 7040, "0.19807"]),
            "{data}"
        );
        assert_eq!(outcome.stderr.contains("time bounds"), data == "blank_bounds.nc", "{outcome}");
    }
    run(&mut icevae("inspect slashes.nc"))?.failed(2, &["01/01/2015", "--date_pattern"]);
    train_briefly("--data floats --set coarsen=1").map(drop)
}

fn extents_use_the_areas_of_the_projection() -> Result<()> {
    let found = inspected("REAL --file_pattern 20160910")?;
    let millions = |key: &str| format!("{:.3}", found[key][0].as_f64().unwrap() / 1e6);
    assert_eq!([millions("valid_extent_km2"), millions("extent_km2")], ["4.326", "4.355"]);
    Ok(())
}
