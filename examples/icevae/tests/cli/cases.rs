//! The kinds of files that sea-ice scientists bring.

use nilas_models::{DataOptions, Series};
use nilas_tests::{Need, Result, Suite, python, run};
use serde_json::{Map, Value};

use crate::{icevae, inspected, train_briefly};

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Python], each_kind_gives_its_values_or_names_the_setting);
    suite.test_with(&[Need::Python], a_model_refuses_other_data_unless_told);
    suite.test_with(&[Need::Python], zarr_is_read_in_its_usual_encodings);
    suite.test_with(&[Need::Data], the_real_records_have_nsidcs_extents_and_keep_their_coasts);
    suite.test_with(&[Need::Data], an_evaluation_counts_the_pole_hole_as_ice);
    suite.test(a_task_file_may_be_typed_loosely_but_not_left_empty);
}

fn make_cases() -> Result<Map<String, Value>> {
    python(include_str!("../../../../tests/python/make_cases.py"), &["."])?;
    Ok(serde_json::from_slice(&std::fs::read("expected.json")?)?)
}

#[track_caller]
fn assert_refused(command: &str, words: &[&str]) -> Result<()> {
    run(&mut icevae(command))?.failed(2, words);
    Ok(())
}

fn each_kind_gives_its_values_or_names_the_setting() -> Result<()> {
    let mut cases = make_cases()?;
    let extents = cases.remove("cell_area_m2.nc").expect("a case");
    let found = inspected("north_up.nc --cell_areas cell_area_m2.nc")?["extent_km2"].clone();
    assert_eq!(
        [0, 1].map(|end| found[end].as_f64()),
        [0, 1].map(|end| extents["extent_km2_of_north_up"][end].as_f64())
    );
    cases.remove("mesh_2015.nc");
    assert_refused("inspect mesh_2015.nc", &["nod2", "cdo"])?;
    // A mean of four times, or of ten members, has that much fewer cells.
    cases["era5_6_hourly.nc"]["valid_count"] = 352.into();
    cases["members_20150101.nc"]["valid_count"] = 176.into();

    for (name, expected) in cases {
        let (refusal, setting) = match name.as_str() {
            "percent_int16_20220913.tif" => ("--full_cover", "--full_cover 100"),
            "members_20150101.nc" => ("--axis number=mean", "--axis number=mean"),
            "monthly_undated.nc" => ("time=months", "--axis time=months"),
            _ => ("", ""),
        };
        if !refusal.is_empty() {
            assert_refused(&format!("inspect {name}"), &[&name, refusal])?;
        }
        let found = inspected(&format!("{name} {setting}"))?;
        for key in ["valid_count", "days", "missing_days", "first_date", "last_date"] {
            assert!(
                expected[key].is_null() || found[key] == expected[key],
                "{key} of {name}: {found}"
            );
        }
        let full_cover = found["variables"][0]["full_cover"].as_f64().unwrap_or(1.0);
        let error = found["valid_mean"]
            .as_f64()
            .zip(expected["valid_mean"].as_f64())
            .map(|(a, b)| a / full_cover - b);
        assert!(error.is_some_and(|error| error.abs() < 1e-5), "the mean of {name}: {found}");
        let is_monthly = name.starts_with("monthly");
        assert!(!is_monthly || (found["step"] == "month" && found["missing_days"] == 0), "{found}");
    }

    let both =
        Series::open_with(&["south_up.nc".into(), "north_up.nc".into()], &DataOptions::default())?;
    assert_eq!(
        format!("{:?}", both.stored(3, 0)?.as_slice()),
        format!("{:?}", both.stored(3, 1)?.as_slice())
    );
    assert_eq!(inspected("members_20150101.nc --axis number=9")?["days"], 1);
    assert_refused("inspect members_20150101.nc --axis number=10", &["number", "10 entries"])?;
    for (name, start, words) in [
        ("a.grib", &b"GRIB\0\0"[..], ["GRIB", "cdo"]),
        ("a.hdf", b"\x0e\x03\x13\x01\0\0", ["HDF4", "h4toh5"]),
    ] {
        std::fs::write(name, start)?;
        assert_refused(&format!("inspect {name}"), &words)?;
    }
    for name in ["monthly.nc", "noleap_2016.nc", "360_day.nc"] {
        let stderr = train_briefly(&format!("--data {name} --set coarsen=1"))?.stderr;
        assert!(!stderr.contains("missing"), "{stderr}");
    }
    Ok(())
}

fn a_model_refuses_other_data_unless_told() -> Result<()> {
    make_cases()?;
    let script = "
import numpy as np, xarray as xr
ice = xr.open_dataset('north_up.nc').load()
ice.siconc[:, :7] = np.nan
def save(name, data, longitude=-45.0):
    data = data.assign_coords(x=('x', 25e3 * np.arange(12), {'units': 'm'}), crs=((), 0, dict(
        grid_mapping_name='polar_stereographic', latitude_of_projection_origin=90.0, standard_parallel=70.0,
        straight_vertical_longitude_from_pole=longitude)))
    data.y.attrs['units'], data.siconc.attrs['grid_mapping'] = 'm', 'crs'
    data.to_netcdf(name)
save('trained.nc', ice); save('turned.nc', ice.isel(y=slice(None, None, -1))); save('other_projection.nc', ice, 0.0)
save('shifted.nc', ice.assign_coords(y=ice.y + 1e5))
np.save('reversed_20150101.npy', ice.siconc.values[:, ::-1])
np.save('ocean.npy', np.isfinite(ice.siconc.values[0]).astype('f4'))
ice.siconc.attrs = {'standard_name': 'sea_ice_thickness', 'units': 'm'}
save('thickness.nc', ice)
ice.siconc.attrs = {}
save('unitless.nc', ice)";
    python(script, &[])?;
    train_briefly("--data trained.nc --set coarsen=1 --out run")?;
    let evaluate =
        |data: &str| format!("evaluate --accelerator cpu --model run/model --data {data}");
    let scores =
        |data: &str| run(&mut icevae(&evaluate(data))).map(|outcome| outcome.succeeded().stdout);
    assert_eq!(scores("turned.nc")?, scores("trained.nc")?);
    for (data, words) in [
        ("other_projection.nc", "along 0°"),
        ("shifted.nc", "rows run from"),
        ("reversed_20150101.npy", "land lies elsewhere"),
        ("thickness.nc", "is in m"),
        ("monthly.nc", "a month"),
        ("heff.H1993", "120 × 360"),
    ] {
        assert_refused(&evaluate(data), &[words, "--other_data"])?;
    }
    scores("shifted.nc --other_data")?;
    train_briefly("--data unitless.nc --concentration none --set coarsen=1 --out unitless")?;
    let ice = "evaluate --accelerator cpu --model unitless/model --data trained.nc";
    assert_refused(ice, &["is ice concentration", "--other_data"])?;
    assert_refused("inspect trained.nc --land_mask ocean.npy", &["ocean.npy", "0 on the ocean"])
}

fn zarr_is_read_in_its_usual_encodings() -> Result<()> {
    let script = "
import numcodecs, numpy as np, xarray as xr, zarr
values = np.random.default_rng(0).integers(0, 9, (7, 90, 70)) / 8
values[:, 0], values[5:] = np.nan, np.nan
data = xr.Dataset({'siconc': (('time', 'y', 'x'), values)}, {'time': xr.date_range('2015-01-01', periods=7)})
packed = dict(dtype='>i2', scale_factor=0.125, _FillValue=-1)
for name, version, encoding in [
    ('lz4', 2, dict(compressors=numcodecs.Blosc('lz4', shuffle=1, blocksize=4096))),
    ('bits', 2, dict(compressors=numcodecs.Blosc('zstd', shuffle=2), **packed)),
    ('zlib', 2, dict(compressors=numcodecs.Zlib(), dtype='f4')),
    ('blosclz', 2, dict(compressors=numcodecs.Blosc('blosclz'), filters=[numcodecs.Shuffle(8)])),
    ('plain', 3, dict(compressors=None, _FillValue=-9.0)),
    ('gzip', 3, dict(compressors=zarr.codecs.GzipCodec(), **packed)),
    ('sharded', 3, dict(shards=(5, 64, 96))),
]:
    data.to_zarr(name + '.zarr', zarr_format=version, encoding={'siconc': dict(chunks=(5, 64, 48), **encoding)})
np.save('same_20150101.npy', values)";
    python(script, &[])?;
    let all_cells = |path: &str| -> Result<String> {
        let series = Series::open(path)?;
        // The last two days are blank, and their chunks are absent.
        assert_eq!((series.dates().len(), series.missing_steps()), (5, 2), "{path}");
        (0..5).map(|day| Ok(format!("{:?}", series.stored(day, 0)?.as_slice()))).collect()
    };
    for name in ["lz4", "bits", "zlib", "blosclz", "plain", "gzip", "sharded"] {
        assert!(
            all_cells(&format!("{name}.zarr"))? == all_cells("same_20150101.npy")?,
            "{name} differs"
        );
    }
    let chunk = std::fs::read("lz4.zarr/siconc/0.0.0")?;
    std::fs::write("lz4.zarr/siconc/0.0.0", &chunk[..chunk.len() / 2])?;
    assert_refused("inspect lz4.zarr", &["lz4.zarr", "chunk 0.0.0", "damaged"])
}

fn the_real_records_have_nsidcs_extents_and_keep_their_coasts() -> Result<()> {
    let data = Need::Data.path();
    let areas = data.join("psn25area_v3.dat");
    let january = inspected(&format!(
        "{} --cell_areas {}",
        data.join("formats/nt_197901_n07_v1.1_n.bin").display(),
        areas.display()
    ))?;
    let millions = |key: &str| format!("{:.3}", january[key][0].as_f64().unwrap_or_default() / 1e6);
    assert_eq!([millions("extent_km2"), millions("valid_extent_km2")], ["15.847", "14.655"]);
    let months = Series::open(data.join("nsidc0051_monthly_north"))?;
    assert_eq!(
        (months.dates().len(), months.missing_steps(), months.dates()[0]),
        (458, 0, "1978-11-01".parse()?)
    );

    let days = Series::open(data.join("nsidc0081_daily_north"))?;
    let (march, september) = (
        days.between("2016-03-01".parse::<nilas_models::Date>()?..),
        days.between("2016-09-10".parse::<nilas_models::Date>()?..),
    );
    let (stored, coarse) = (march.stored(0, 0)?, march.coarsen(8)?.day(0)?);
    for (block, (value, is_valid)) in
        stored.exact_chunks([8, 8]).into_iter().zip(coarse.values.iter().zip(&coarse.valid))
    {
        let valid: Vec<_> = block.iter().filter(|cell| !cell.is_nan()).collect();
        assert!(
            !is_valid
                || (valid.iter().copied().sum::<f32>() / valid.len() as f32 - value).abs() < 1e-6
        );
    }
    let coarse = september.coarsen(8)?;
    let areas = coarse.cell_areas(Some(&areas))?.expect("areas");
    let extent: f32 = coarse
        .day(0)?
        .values
        .iter()
        .zip(&areas)
        .filter(|(ice, _)| **ice >= 0.15)
        .map(|(_, area)| area)
        .sum();
    // NumPy's figure for the same blocks. With land averaged in, it is 4.143.
    assert!((extent - 4.175e6).abs() < 500.0, "{extent}");
    Ok(())
}

fn a_task_file_may_be_typed_loosely_but_not_left_empty() -> Result<()> {
    let text = "base = 'tiny'\naccelerator = 'CPU'\nmax_steps = '1'\nlearning_rate = '1e-3'\ndim_mult = ['1', '2', '2']\nlimit_val_batches = 0";
    std::fs::write("loose.toml", text)?;
    assert!(run(&mut icevae("train --task loose.toml"))?.succeeded().stdout.contains("1 steps"));
    std::fs::write("empty.toml", "# nothing yet\n")?;
    assert_refused("train --task empty.toml", &["empty.toml", "no setting"])
}

fn an_evaluation_counts_the_pole_hole_as_ice() -> Result<()> {
    let data = Need::Data.path();
    let (months, areas) = (data.join("nsidc0051_monthly_north"), data.join("psn25area_v3.dat"));
    train_briefly(&format!("--data {} --set end_time=1979-12-01 --out run", months.display()))?;
    let january = "--size 448x304 --start_time 1979-01-01 --end_time 1979-01-01";
    let mut evaluate = icevae(&format!("evaluate --accelerator cpu --model run/model {january}"));
    run(evaluate.arg("--data").arg(months).arg("--cell_areas").arg(areas))?.succeeded();
    let found: Value = serde_json::from_slice(&std::fs::read("run/evaluation/evaluation.json")?)?;
    let extent = found["overall"]["true_extent"].as_f64().unwrap_or(f64::NAN);
    assert!((extent - 15.847e6).abs() < 500.0, "{extent}");
    Ok(())
}
