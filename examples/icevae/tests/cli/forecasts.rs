//! Forecasts and their verification, held to NumPy, xarray and a CF checker.

use std::fs;
use std::path::Path;

use nilas_models::npy;
use nilas_tests::{Need, Outcome, Place, Result, Suite, python, run};
use serde_json::Value;

use crate::netcdf::{CHECKER, ICE};
use crate::{column, icevae, train_briefly};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(a_forecaster_beats_persistence);
    suite.test_with(&[Need::Python], every_score_agrees_with_numpy);
    suite.test_with(&[Need::Python], a_forecast_uses_nothing_after_its_start);
    suite.test_with(&[Need::Python], other_variables_are_forecast_in_their_units);
    suite.test(two_ranks_train_a_forecaster_and_find_it_again);
    suite.test(what_cannot_be_forecast_is_named);
    suite.test(a_forecaster_of_version_1_gives_what_it_gave);
}

const SMALL: &str = "--width 8 --blocks 1 --denoiser_width 8 --num_workers 0";
const FEW: &str = "--accelerator cpu --members 5 --sampling_steps 2";

/// Five years of months, with a season, a trend, noise, and a cell that is missing once.
const MONTHS: &str = "
months = xr.date_range('2011-01-01', periods=60, freq='MS')
data, latitude, longitude = ice('months.nc', 3411, months)
steps = np.arange(60)[:, None, None]
noise = np.random.default_rng(0).normal(size=(60, 32, 24))
data.conc.values[:] = np.clip((latitude - 68) * 6 + 30 * np.cos(steps * np.pi / 6) - steps / 3 + 8 * noise, 0, 100)
data.conc.values[:, :, :2] = data.conc.values[57, 10, 10] = np.nan
data.to_netcdf('months.nc'); data.isel(time=slice(55)).to_netcdf('earlier.nc')
";

fn succeeds(arguments: &str) -> Result<Outcome> {
    Ok(run(&mut icevae(arguments))?.succeeded())
}

fn train_on_months() -> Result<()> {
    python(&format!("{ICE}{MONTHS}"), &[])?;
    train_briefly("--data months.nc --set coarsen=1 --set end_time=2014-12-01 --out vae")?;
    let train = "train-forecaster --accelerator cpu --model vae/model --data months.nc --out run";
    succeeds(&format!("{train} {SMALL} --input_length 3 --pred_length 2 --max_steps 10")).map(drop)
}

fn a_forecaster_beats_persistence(place: Place) -> Result<()> {
    let on = if place == Place::Cpu { "--accelerator cpu" } else { "--accelerator cuda" };
    train_briefly("--size 28x20 --set end_time=2015-12-31 --out vae")?;
    let trained = succeeds(&format!(
        "train-forecaster {on} --model vae/model --out run {SMALL} --max_steps 300 --learning_rate 1e-2 --held_out 2015-06-01..2015-06-10"
    ))?;
    assert!(trained.stdout.contains("and that of persistence"), "{trained}");
    let losses = column("run", "diffusion_loss")?;
    assert!(losses.iter().all(|loss| loss.is_finite()) && !losses.is_empty());
    succeeds(&format!(
        "verify {on} --forecaster run/forecaster --members 4 --sampling_steps 4 --every 20 --start_time 2016-01-01"
    ))?;
    let found: Value = serde_json::from_slice(&fs::read("run/verification/verification.json")?)?;
    for lead in 0..4 {
        let rmse = |method: &str| found["leads"][lead]["overall"][method]["rmse"].as_f64().unwrap();
        assert!(rmse("forecast") < 0.9 * rmse("persistence"), "{}", found["leads"][lead]);
        assert!(found["leads"][lead]["overall"]["forecast"]["spread"].as_f64() > Some(0.0));
    }
    Ok(())
}

fn every_score_agrees_with_numpy() -> Result<()> {
    train_on_months()?;
    python(
        "import numpy as np; np.save('regions.npy', np.arange(32 * 24).reshape(32, 24) // 300); np.save('areas.npy', 100.0 + np.arange(32 * 24).reshape(32, 24))",
        &[],
    )?;
    let given = format!("{FEW} --forecaster run/forecaster --data months.nc");
    succeeds(&format!(
        "verify {given} --start_time 2015-09-01 --regions regions.npy --cell_areas areas.npy"
    ))?;
    succeeds(&format!("verify {given} --every 6 --out sectors"))?;
    for month in 7..=11 {
        succeeds(&format!(
            "forecast {given} --start_date 2015-{month:02}-15 --output from{month}.nc"
        ))?;
    }
    succeeds(&format!("forecast {given} --start_date 2015-07-01 --output from7.npy"))?;
    let check = "
import json, warnings
warnings.simplefilter('ignore')
conc, areas, regions = data.conc.values / 100, np.load('areas.npy'), np.load('regions.npy')
files = {start: xr.open_dataset(f'from{start - 47}.nc') for start in range(54, 59)}
out = files[54]
check_cf('from7.nc')
assert list(out.time.values) == list(months[55:57]) and out.forecast_reference_time == months[54]
assert abs(out.latitude - latitude).max() < 1e-7 and (out.land == np.isnan(conc[0])).all()
assert out.conc.dims == ('member', 'time', 'y', 'x') and out.conc.min() >= 0 and out.conc.max() <= 1
assert np.array_equal(out.conc, np.load('from7.npy'), equal_nan=True) and out.conc_spread.max() > 0
edge = 0.15 - 1e-6
for name, expected in dict(conc_mean=out.conc.mean('member'), conc_spread=out.conc.std('member', ddof=1),
        probability_of_ice=(out.conc >= edge).mean('member').where(out.land == 0)).items():
    assert np.allclose(out[name], expected, atol=1e-6, equal_nan=True), name

usual = lambda month: np.nanmean(conc[month % 12:month:12], 0)
found = json.load(open('run/verification/verification.json'))
assert (found['first_date'], found['last_date'], found['format_version']) == ('2015-09-01', '2015-12-01', 1)
for lead, scored in enumerate(found['leads'], 1):
    starts = np.arange(56, 60) - lead
    truth, last = conc[starts + lead], conc[starts]
    before, later = (np.array([usual(month) for month in each]) for each in (starts, starts + lead))
    valid = ~np.isnan(truth + last)
    share = ((last - before) * (truth - later))[valid].sum() / ((last - before) ** 2)[valid].sum()
    methods = dict(forecast=np.stack([files[start].conc[:, lead - 1] for start in starts], 1), persistence=last[None],
        climatology=later[None], damped_anomaly_persistence=(later + share * (last - before)).clip(0, 1)[None])
    assert scored['forecasts'] == 4 and list(scored['regions']) == ['Region 1', 'Region 2']
    for part, cells in (scored['overall'], valid), (scored['regions']['Region 1'], valid & (regions == 1)):
        for method, members in methods.items():
            count, mean = len(members), members.mean(0)
            crps = abs(members - truth).mean(0) - abs(members[:, None] - members).mean((0, 1)) / 2
            variance = members.var(0, ddof=1) * (1 + 1 / count) if count > 1 else 0 * mean
            expected = dict(rmse=((mean - truth)[cells] ** 2).mean() ** 0.5, mae=abs(mean - truth)[cells].mean(),
                bias=(mean - truth)[cells].mean(), crps=crps[cells].mean(), spread=variance[cells].mean() ** 0.5,
                brier=(((members >= edge).mean(0) - (truth >= edge))[cells] ** 2).mean(),
                iiee=(((mean >= edge) != (truth >= edge)) * areas)[cells].sum() / 4)
            for key, value in expected.items():
                assert np.isclose(part[method][key], value, 1e-4, 1e-7), (lead, method, key, part[method][key], value)

sectors = json.load(open('sectors/verification.json'))['leads'][0]
assert len(sectors['regions']) == 7 and 'Central Arctic' in sectors['regions']
assert np.isclose(sum(part['forecast']['iiee'] for part in sectors['regions'].values()), sectors['overall']['forecast']['iiee'])";
    python(&format!("{ICE}{CHECKER}{MONTHS}{check}"), &[])?;
    let page = fs::read_to_string("run/verification/report.html")?;
    assert_eq!([page.matches("<svg").count(), page.matches("<img").count()], [6, 3]);
    Ok(())
}

fn a_forecast_uses_nothing_after_its_start() -> Result<()> {
    train_on_months()?;
    let forecast = |arguments: &str| -> Result<_> {
        succeeds(&format!(
            "forecast {FEW} --forecaster run/forecaster --output out.npy {arguments}"
        ))?;
        Ok(fs::read("out.npy")?)
    };
    let whole = forecast("--data months.nc --start_date 2015-07-01")?;
    assert!(whole == forecast("--data earlier.nc")?);
    assert!(whole != forecast("--data earlier.nc --seed 1")?);
    let early = format!(
        "forecast {FEW} --forecaster run/forecaster --output out.npy --data months.nc --start_date 2011-06-01"
    );
    run(&mut icevae(&early))?.failed(2, &["climatology of 2011-04-01"]);
    Ok(())
}

fn other_variables_are_forecast_in_their_units() -> Result<()> {
    let record = "
data, *_ = ice('unused.nc', 3411, xr.date_range('2015-01-01', periods=30))
data['sst'] = data.conc.dims, 270 + data.conc.values / 10, dict(units='K', grid_mapping='crs')
data['wind'] = data.conc.dims, data.conc.values / 20, dict(units='m s-1', grid_mapping='crs')
data[['sst', 'wind', 'crs']].to_netcdf('sea.nc')";
    python(&format!("{ICE}{record}"), &[])?;
    train_briefly(
        "--data sea.nc --variable sst,wind --set coarsen=1 --set end_time=2015-01-20 --out vae",
    )?;
    succeeds(&format!(
        "train-forecaster --accelerator cpu --model vae/model --data sea.nc --out run {SMALL} --max_steps 3"
    ))?;
    succeeds(&format!("forecast {FEW} --forecaster run/forecaster --data sea.nc --output out.nc"))?;
    succeeds(&format!("verify {FEW} --forecaster run/forecaster --data sea.nc --every 5"))?;
    let check = "
import json, xarray as xr
out, last = xr.open_dataset('out.nc'), xr.open_dataset('sea.nc').sst[-1]
assert out.sst.units == out.sst_spread.units == 'K' and 'probability_of_ice' not in out
assert abs(out.sst_mean.values - last.values)[:, :, 2:].max() < 0.5
check_cf('out.nc')
found = json.load(open('run/verification/verification.json'))
assert list(found['leads'][0]['overall']) == ['forecast', 'persistence'] and 'brier' not in found['leads'][0]['overall']['forecast']
assert any('are left out, since the data has no year before' in note for note in found['notes'])";
    python(&format!("{CHECKER}{check}"), &[])?;
    Ok(())
}

const TRAIN: &str = "train-forecaster --accelerator cpu --model vae/model --max_steps 4";

fn two_ranks_train_a_forecaster_and_find_it_again() -> Result<()> {
    train_briefly("--size 28x20 --set end_time=2015-02-28 --out vae")?;
    let train =
        format!("{TRAIN} {SMALL} --out run --set devices=2 --held_out 2015-02-11..2015-02-19");
    succeeds(&train)?;
    let weights = fs::read("run/forecaster/weights.safetensors")?;
    fs::remove_dir_all("run/forecaster")?;
    let again = succeeds(&train)?;
    assert!(again.stderr.contains("finished"), "{again}");
    assert!(weights == fs::read("run/forecaster/weights.safetensors")?);
    // Another autoencoder makes another run.
    train_briefly("--size 28x20 --set end_time=2015-02-28 --seed 1 --out other")?;
    let other = run(&mut icevae(&format!("{train} --model other/model")))?;
    assert!(other.stderr.contains("autoencoder"), "{other}");
    Ok(())
}

fn what_cannot_be_forecast_is_named() -> Result<()> {
    train_briefly("--size 28x20 --set end_time=2015-02-28 --out vae")?;
    succeeds(&format!("{TRAIN} {SMALL} --out run"))?;
    let forecast = format!("forecast {FEW} --forecaster run/forecaster --output out.npy");
    let verify = format!("verify {FEW} --forecaster run/forecaster");
    let cases: [(String, &[&str]); 12] = [
        (format!("{TRAIN} --pred_length 0"), &["pred_length", "1 to 64"]),
        (format!("{TRAIN} --learning_rate nan"), &["learning_rate"]),
        (format!("{TRAIN} --end_time 2015-01-08"), &["13 days in a row"]),
        (format!("{TRAIN} --end_time 2014-01-01"), &["13 days in a row"]),
        (format!("{TRAIN} --climatology_years 5"), &["earlier year"]),
        (format!("{TRAIN} --held_out 2015-02-01"), &["2015-02-01..2015-02-28"]),
        (format!("{TRAIN} --held_out 2015-02-01..2015-02-02"), &["no forecast of 4 days"]),
        (format!("{forecast} --start_date 2017-01-01"), &["lacks 2017-01-01", "2016-12-31"]),
        (format!("{forecast} --start_date 2015-01-03"), &["9 days up to it"]),
        (
            format!("forecast {FEW} --forecaster vae/model --output out.nc"),
            &["forecaster.json", "train-forecaster"],
        ),
        (format!("{verify} --end_time 2015-01-03"), &["no forecast reaches"]),
        (format!("{verify} --regions nowhere.nc"), &["nowhere.nc"]),
    ];
    for (arguments, words) in cases {
        run(&mut icevae(&arguments))?.failed(2, words);
    }
    let card = fs::read_to_string("run/forecaster/forecaster.json")?;
    for (old, new, words) in [
        ("\"format_version\": 1", "\"format_version\": 2", "version 2"),
        ("\"channel\": 0", "\"channel\": 3", "channel 3"),
        ("\"width\": 8", "\"width\": 9", "weights.safetensors"),
    ] {
        fs::write("run/forecaster/forecaster.json", card.replace(old, new))?;
        run(&mut icevae(&forecast))?.failed(2, &[words]);
    }
    assert!(!fs::exists("out.npy")?);
    Ok(())
}

fn a_forecaster_of_version_1_gives_what_it_gave() -> Result<()> {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/formats/1/forecaster");
    let mut forecast = icevae(&format!("forecast {FEW} --output out.npy"));
    run(forecast.arg("--forecaster").arg(&stored))?.succeeded();
    let read = |path: &Path| -> Result<_> {
        let mut values = vec![0.0; 5 * 2 * 8 * 8];
        npy::Reader::open(path)?.read(0, 4, &mut values)?;
        Ok(values)
    };
    for (found, expected) in
        read("out.npy".as_ref())?.iter().zip(read(&stored.join("forecast.npy"))?)
    {
        assert!(
            (found - expected).abs() < 1e-4 || (found.is_nan() && expected.is_nan()),
            "{found} for {expected}"
        );
    }
    Ok(())
}
