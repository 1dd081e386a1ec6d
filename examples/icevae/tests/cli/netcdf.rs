//! Joined records and NetCDF outputs, held to xarray, PROJ, SciPy and a CF checker.

use nilas_models::{DataOptions, Series, npy};
use nilas_tests::{Need, Result, Suite, python, run};

use crate::{icevae, inspected, train_briefly};

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Python], regridding_agrees_with_proj_and_scipy);
    suite.test_with(&[Need::Python], xarray_and_a_cf_checker_accept_each_output);
    suite.test_with(&[Need::Python], several_folders_make_one_record);
}

/// `ice` writes a record on a coarse polar grid, and returns it with its cells' places.
pub const ICE: &str = "
import numpy as np, pyproj, xarray as xr
def ice(name, epsg, times):
    crs, x, y = pyproj.CRS(epsg), 2e5 * np.arange(-11.5, 12), 2e5 * np.arange(15.5, -16, -1)
    longitude, latitude = pyproj.Proj(crs)(*np.meshgrid(x, y), inverse=True)
    values = np.clip((abs(latitude) - 65) * 6 + np.arange(len(times))[:, None, None], 0, 100)
    values[:, :, :2] = np.nan
    mapping = crs.to_cf()
    about = dict(standard_name='sea_ice_area_fraction', units='%', grid_mapping='crs')
    data = xr.Dataset({'conc': (('time', 'y', 'x'), values, about), 'crs': ((), 0, mapping)},
                      {'time': times, 'x': ('x', x / 1e3, {'units': 'km'}), 'y': ('y', y / 1e3, {'units': 'km'})})
    data.to_netcdf(name)
    return data, latitude, longitude
days = xr.date_range('2015-01-01', periods=8)
";

/// `check_cf` runs the checker on a file.
pub const CHECKER: &str = "
from compliance_checker.runner import CheckSuite, ComplianceChecker
CheckSuite.load_all_available_checkers()
def check_cf(name):
    passed, crashed = ComplianceChecker.run_checker(name, ['cf:1.8'], 0, 'lenient', output_filename='report.txt')
    assert passed and not crashed, open('report.txt').read()
";

/// Six-hourly, from pole to pole and from 0° east, as ERA5 is.
const ERA5: &str = "
lat, lon = np.arange(90, -90.1, -0.5), np.arange(0, 360, 0.5)
phi, lam = np.radians(np.meshgrid(lat, lon, indexing='ij'))
hours = np.arange(32)[:, None, None]
fields = {'t2m': 250 + 30 * np.cos(phi) * np.sin(lam) + hours, 'u10': 5 * np.sin(lam) + 9 * np.cos(phi) + 0 * hours, 'v10': 5 * np.cos(lam) * np.sin(phi) + 0 * hours}
era5 = xr.Dataset({name: (('valid_time', 'latitude', 'longitude'), values.astype('f4'), {'units': 'K' if name == 't2m' else 'm s**-1'}) for name, values in fields.items()},
    {'valid_time': xr.date_range('2015-01-01', periods=32, freq='6h'), 'latitude': ('latitude', lat, {'units': 'degrees_north'}), 'longitude': ('longitude', lon, {'units': 'degrees_east'})})
era5.to_netcdf('era5.nc'); era5[['u10']].to_netcdf('half.nc')
";

fn regridding_agrees_with_proj_and_scipy() -> Result<()> {
    // A vector's direction on the map is found by projecting a short step east, and one north.
    let expected = "
from scipy.interpolate import RegularGridInterpolator
day = era5.resample(valid_time='1D').mean().isel(valid_time=1)
day = xr.concat([day, day.isel(longitude=[0]).assign_coords(longitude=[360.0])], 'longitude')
for epsg in 3411, 3976, 6931:
    _, latitude, longitude = ice(f'{epsg}.nc', epsg, days)
    t, u, v = (RegularGridInterpolator((lat, day.longitude.values), day[name].values)((latitude, longitude % 360)) for name in fields)
    project = lambda east, north: np.array(pyproj.Proj(epsg)(longitude + east, latitude + north))
    east, north = (step / np.hypot(*step) for step in (project(1e-4, 0) - project(-1e-4, 0), project(0, 1e-4) - project(0, -1e-4)))
    np.save(f'{epsg}.npy', np.array([t, *(u * east + v * north)], 'f4'))";
    python(&format!("{ICE}{ERA5}{expected}"), &[])?;
    let mut options = DataOptions::default();
    options.variables = ["conc", "t2m", "u10", "v10"].map(String::from).into();
    for epsg in [3411, 3976, 6931] {
        let paths = [&format!("{epsg}.nc"), "era5.nc", "era5.nc", "era5.nc"].map(Into::into);
        let series = Series::open_with(&paths, &options)?;
        let mut expected = vec![0.0; 32 * 24];
        for channel in 1..4 {
            npy::Reader::open(format!("{epsg}.npy").as_ref())?.read(
                channel - 1,
                2,
                &mut expected,
            )?;
            let found = series.stored(1, channel)?;
            let error =
                found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
            assert!(error < Some(1e-3), "channel {channel} on {epsg} is off by {error:?}");
        }
    }
    run(&mut icevae("inspect 3411.nc half.nc"))?.failed(2, &["half.nc", "needs v10"]);
    Ok(())
}

fn xarray_and_a_cf_checker_accept_each_output() -> Result<()> {
    let records = "
records = {
    'daily': (3411, days),
    'monthly': (3976, xr.date_range('2015-01-01', periods=8, freq='MS')),
    'noleap': (6931, xr.date_range('2016-02-25', periods=8, calendar='noleap')),
    'thirty': (3413, xr.date_range('2016-02-25', periods=8, calendar='360_day')),
}
made = {name: ice(name + '.nc', *record) for name, record in records.items()}
";
    python(&format!("{ICE}{ERA5}{records}"), &[])?;
    for name in ["daily", "monthly", "noleap", "thirty"] {
        let (data, variables) = match name {
            "daily" => (vec!["daily.nc".into(), "era5.nc".to_owned()], "--variable conc,u10"),
            _ => (vec![format!("{name}.nc")], ""),
        };
        let given_as = |flag: &str| {
            Vec::from_iter(data.iter().map(|path| format!("--{flag} {path}"))).join(" ")
        };
        train_briefly(&format!("{} {variables} --set coarsen=1 --out {name}", given_as("data")))?;
        let coding = |arguments: String| -> Result<_> {
            Ok(run(&mut icevae(&format!("{arguments} --accelerator cpu --model {name}/model")))?
                .succeeded())
        };
        for ending in ["nc", "npy"] {
            coding(format!("reconstruct {} --output out_{name}.{ending}", given_as("input")))?;
            coding(format!("encode {} --output z_{name}.{ending}", given_as("input")))?;
        }
        coding(format!(
            "decode --input z_{name}.nc {} --output decoded_{name}.nc",
            given_as("like")
        ))?;
    }
    let check = "
for name, (data, latitude, longitude) in made.items():
    out = xr.open_dataset(f'out_{name}.nc')
    assert list(out.time.values) == list(data.time.values), (name, out.time)
    assert np.allclose(out.x, 1e3 * data.x) and np.allclose(out.y, 1e3 * data.y)
    assert abs(out.latitude - latitude).max() < 1e-7 and abs(out.longitude - longitude).max() < 1e-7, name
    again = pyproj.Proj(pyproj.CRS.from_cf(out.crs.attrs))(out.longitude.values, out.latitude.values)
    assert abs(again[0] - out.x.values).max() < 0.01 and abs(again[1] - out.y.values[:, None]).max() < 0.01
    assert (out.land == data.conc[0].isnull().values).all()
    expected = np.where(data.conc.isnull(), np.nan, np.load(f'out_{name}.npy')[0, 0].clip(0, 1))
    assert np.allclose(out.conc, expected, atol=1e-6, equal_nan=True), name
    check_cf(f'out_{name}.nc')
    latents, decoded = xr.open_dataset(f'z_{name}.nc'), xr.open_dataset(f'decoded_{name}.nc')
    assert list(latents.time.values) == list(data.time.values[[0, 2, 4, 6, 7]]), (name, latents.time)
    assert np.allclose(latents.x, out.x.coarsen(x=4).mean()) and latents.latitude.shape == (8, 6)
    assert np.array_equal([latents[f'latent_{channel}'] for channel in range(8)], np.load(f'z_{name}.npy')[0])
    xr.testing.assert_allclose(decoded, out, atol=1e-5)
    check_cf(f'z_{name}.nc')
assert xr.open_dataset('out_daily.nc').u10.units == 'm s**-1'";
    python(&format!("{ICE}{CHECKER}{records}{check}"), &[])?;
    assert_eq!(inspected("out_thirty.nc")?["missing_days"], 0);
    let decode = |arguments: &str| {
        run(&mut icevae(&format!(
            "decode --accelerator cpu --model monthly/model --output later.nc {arguments}"
        )))
    };
    decode("--input z_monthly.nc")?.failed(2, &["later.nc", "--like"]);
    decode("--input monthly.nc --like monthly.nc")?.failed(2, &["monthly.nc", "latent_0"]);
    decode("--input z_monthly.npy --like monthly.nc")?.failed(2, &["--start_time"]);
    decode("--input z_daily.nc --like monthly.nc")?.failed(2, &["z_daily.nc", "2 months apart"]);
    // The data needn't have the dates.
    decode("--input z_monthly.npy --like monthly.nc --start_time 2031-11-01 --days 8")?.succeeded();
    assert_eq!(inspected("later.nc")?["last_date"], "2032-06-01");
    Ok(())
}

fn several_folders_make_one_record() -> Result<()> {
    let script = "
import os
for index, folder in enumerate(['early', 'late', 'south']):
    os.mkdir(folder)
    ice(f'{folder}/all.nc', 3976 if folder == 'south' else 3411, days + np.timedelta64(8 * index, 'D'))";
    python(&format!("{ICE}{script}"), &[])?;
    std::fs::write("both.txt", "late\nearly\n")?;
    for data in ["late early --concatenate", "both.txt"] {
        let found = inspected(data)?;
        assert_eq!([&found["days"], &found["missing_days"]], [16, 0]);
    }
    run(&mut icevae("inspect late south --concatenate"))?
        .failed(2, &["north polar", "south polar"]);
    Ok(())
}
