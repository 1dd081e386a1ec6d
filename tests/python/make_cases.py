"""Tiny synthetic files, each shaped like a kind that sea-ice people bring. usage: make_cases.py OUT
Writes OUT/expected.json with the right values (concentration as a fraction, over valid cells)."""

import datetime as dt
import json
import os
import sys
import warnings

import h5py
import netCDF4 as nc
import numpy as np
import rasterio
import xarray as xr

warnings.simplefilter("ignore")
out = sys.argv[1] if len(sys.argv) > 1 else "cases"
os.makedirs(out, exist_ok=True)
os.chdir(out)
R, C, right = 16, 12, {}


def ice(days=1, seed=0):
    """Whole percents: a cap of ice that is off centre, with a column of land."""
    y, x = np.mgrid[:R, :C]
    a = np.stack(
        [np.clip(130 - 14 * np.hypot(y - 5 - 0.1 * d, x - 6), 0, 100).round() for d in range(seed, seed + days)]
    )
    a[:, :, 0] = np.nan
    return a / 100


def note(name, a, **more):
    right[name] = dict(valid_count=int(np.isfinite(a).sum()), valid_mean=round(float(np.nanmean(a)), 6), **more)


def tif(name, a, scale=None, **more):
    with rasterio.open(name, "w", "GTiff", C, R, 1, dtype=a.dtype, **more) as f:
        f.write(a, 1)
        if scale:
            f.scales = [scale]


def cdf(
    name,
    a,
    var="siconc",
    t=None,
    since="days since 2015-01-01",
    cal=None,
    bounds=None,
    dims=("y", "x"),
    tname="time",
    y=None,
    group=None,
    **attrs,
):
    with nc.Dataset(name, "w") as f:
        f.createDimension(tname, len(a))
        for d, n in zip(dims, a.shape[1:], strict=True):
            f.createDimension(d, n)
        v = f.createVariable(tname, "f8", (tname,))
        v[:] = np.arange(len(a)) if t is None else t
        v.units = since
        if cal:
            v.calendar = cal
        if bounds is not None:
            f.createDimension("d2", 2)
            v.bounds = "time_bounds"
            f.createVariable("time_bounds", "f8", (tname, "d2"))[:] = bounds
        if y is not None:
            f.createVariable(dims[0], "f8", (dims[0],))[:] = y
        v = (f.createGroup(group) if group else f).createVariable(var, "f4", (tname, *dims), fill_value=1e30, zlib=True)
        v.setncatts(attrs)
        v[:] = np.ma.masked_invalid(a)


SIC = dict(standard_name="sea_ice_area_fraction", units="1")
a = ice()[0]


def pct(land):
    return np.where(np.isnan(a), land, a * 100).round()


# GeoTIFFs
tif("percent_int16_20220913.tif", pct(-999).astype("i2"), nodata=-999)
note("percent_int16_20220913.tif", a)
tif("percent_scaled_int16_20220913.tif", pct(-999).astype("i2"), 0.01, nodata=-999)
note("percent_scaled_int16_20220913.tif", a)
sst = np.linspace(-180, 3000, R * C).reshape(R, C).round()
tif("sst_int16_20220913.tif", sst.astype("i2"), 0.01, nodata=-999)
note("sst_int16_20220913.tif", sst / 100, note="degrees C, no concentration")
tif("percent_uint8_20130101.tif", pct(120).astype("u1"))
note("percent_uint8_20130101.tif", a)
tif("fraction_float32_20130101.tif", a.astype("f4"), nodata=np.nan, compress="lzw")
note("fraction_float32_20130101.tif", a)
# CICE stamps a daily mean with the END of its day
b = ice(31)
ends = np.arange(1, 32)
cdf("cice_iceh_d.2015-01.nc", b, "aice", ends, bounds=np.c_[ends - 1, ends], long_name="ice area  (aggregate)")
note("cice_iceh_d.2015-01.nc", b, first_date="2015-01-01", last_date="2015-01-31")
os.makedirs("cice_daily", exist_ok=True)
for d in range(6):
    cdf(f"cice_daily/iceh.2015-01-0{d + 1}.nc", b[d : d + 1], "aice", [d + 1], bounds=[[d, d + 1]])
note("cice_daily", b[:6], first_date="2015-01-01", last_date="2015-01-06")
# Calendars and steps
b = ice(12)
cdf("noleap_2016.nc", b, t=np.arange(53, 65) + 0.5, since="days since 2016-01-01", cal="noleap", **SIC)
note("noleap_2016.nc", b, days=12, missing_days=0)
cdf("360_day.nc", b, t=np.arange(53, 65) + 0.5, cal="360_day", **SIC)
note("360_day.nc", b, days=12, missing_days=0)
b = ice(24)
mid = [(dt.date(2000 + m // 12, m % 12 + 1, 15) - dt.date(2000, 1, 1)).days for m in range(24)]
cdf("monthly.nc", b, t=mid, since="days since 2000-01-01", **SIC)
note("monthly.nc", b, note="24 consecutive months; trainable")
cdf("monthly_undated.nc", b, "fice", t=np.array(mid) - 14, since="days", long_name="ice concentration")
note("monthly_undated.nc", b, note="months, not days")
b = ice(8)
cdf(
    "era5_6_hourly.nc",
    b,
    t=1420070400 + 21600 * np.arange(8),
    since="seconds since 1970-01-01",
    tname="valid_time",
    **SIC,
)
note("era5_6_hourly.nc", b, days=2)
# A third axis that is no time
b = ice(5) / 5
with nc.Dataset("cice_categories_20150101.nc", "w") as f:
    for d, n in dict(time=1, nc=5, nj=R, ni=C).items():
        f.createDimension(d, n)
    v = f.createVariable("time", "f8", ("time",))
    v.units = "days since 2015-01-01"
    v[:] = 0.5
    f.createVariable("aicen", "f4", ("time", "nc", "nj", "ni"), fill_value=1e30)[:] = np.ma.masked_invalid(b[None])
note("cice_categories_20150101.nc", b.sum(0), days=1)
b = ice(10)
xr.Dataset(
    {"siconc": (("number", "latitude", "longitude"), b.astype("f4"), SIC)},
    {"number": np.arange(10), "valid_time": np.datetime64("2015-01-01", "ns")},
).to_netcdf("members_20150101.nc")
note("members_20150101.nc", b, days=1, note="ten members of one day")
# An unstructured mesh (FESOM, MPAS, ICON): time by node
b = ice(10).reshape(10, -1)
cdf("mesh_2015.nc", b, dims=("nod2",), **SIC)
note("mesh_2015.nc", b, days=10, note="no grid: refuse")
# ERA5 from the old CDS: expver splits final from preliminary days
b = ice(6)
e = np.full((6, 2, R, C), np.nan)
e[:4, 0], e[4:, 1] = b[:4], b[4:]
cdf("era5_expver.nc", e, dims=("expver", "latitude", "longitude"), **SIC)
note("era5_expver.nc", b, days=6)
# Groups, HDF-EOS5, Zarr, PIOMAS
b = ice()
cdf("grouped_20240101.nc", b, group="cdr_supplementary", t=[3287], **SIC)
note("grouped_20240101.nc", b)
with h5py.File("AMSR_U2_L3_SeaIce25km_B04_20240101.he5", "w") as f:
    f["HDFEOS/GRIDS/NpPolarGrid25km/Data Fields/SI_25km_NH_ICECON_DAY"] = pct(120).astype("i4")
note("AMSR_U2_L3_SeaIce25km_B04_20240101.he5", a)
b = ice(6)
ds = xr.Dataset({"siconc": (("time", "y", "x"), b.astype("f4"), SIC)}, {"time": xr.date_range("2015-01-01", periods=6)})
for v in 2, 3:
    ds.to_zarr(f"v{v}.zarr", mode="w", zarr_format=v)
    note(f"v{v}.zarr", b, days=6)
h = np.zeros((1, 120, 360), "<f4")
h[:, :40] = 2
h.tofile("heff.H1993")
note("heff.H1993", h, note="metres; 120 x 360")
# Rows that run the other way, and cell areas in m2
b = ice(40)
y = 25e3 * np.arange(R)[::-1]
cdf("north_up.nc", b, y=y, **SIC)
cdf("south_up.nc", b[:, ::-1], y=y[::-1], **SIC)
note("south_up.nc", b, note="the same field as north_up.nc")
with nc.Dataset("cell_area_m2.nc", "w") as f:
    f.createDimension("y", R)
    f.createDimension("x", C)
    v = f.createVariable("cell_area", "f8", ("y", "x"))
    v.units = "m2"
    v.standard_name = "cell_area"
    v[:] = 625e6
e = (b >= 0.15).sum((1, 2)) * 625
right["cell_area_m2.nc"] = dict(extent_km2_of_north_up=[int(e.min()), int(e.max())])
json.dump(right, open("expected.json", "w"), indent=1)
