"""Stores the same days in each layout, with the libraries that scientists use."""

import datetime
import warnings
from pathlib import Path

import netCDF4
import numpy as np
import rasterio

warnings.simplefilter("ignore")
DAYS = [datetime.date(2015, 12, 28) + datetime.timedelta(n) for n in range(9) if n != 6]
UNBROKEN = 6
rng = np.random.default_rng(0)


def made(path: str) -> Path:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def netcdf(path, days, fields, kind="NETCDF4", units="days since 1601-01-01", axes=("time", "y", "x")):
    """Each field is its values, stored as they are, and its attributes."""
    with netCDF4.Dataset(made(path), "w", format=kind) as file:
        shape = dict(zip(("time", "y", "x"), next(iter(fields.values()))[0].shape, strict=True))
        for axis, size in shape.items():
            file.createDimension(axis, None if axis == axes[0] == "time" else size)
        time = file.createVariable("time", "f8", ("time",))
        time.units, time.calendar = units, "standard"
        noons = [datetime.datetime(day.year, day.month, day.day, 12) for day in days]
        time[:] = netCDF4.date2num(noons, units) if "since" in units else [float(f"{day:%Y%m%d}.5") for day in days]
        file.createVariable("latitude", "f4", ("y", "x"))[:] = 80
        for name, (values, attributes) in fields.items():
            attributes = dict(attributes)
            fill = attributes.pop("_FillValue", None)
            variable = file.createVariable(name, values.dtype, axes, zlib=kind == "NETCDF4", fill_value=fill)
            variable.set_auto_maskandscale(False)
            variable.setncatts(attributes)
            variable[:] = values.transpose([("time", "y", "x").index(axis) for axis in axes])


def one_variable(grid: tuple[int, int], root: str) -> None:
    steps = rng.integers(0, 251, (len(DAYS), *grid))
    land = rng.random(steps.shape) < 0.2
    fraction = np.where(land, np.nan, steps / 250)
    thousandths = np.where(land, 2540, 4 * steps)
    ice = {"standard_name": "sea_ice_area_fraction"}
    packed = (np.where(land, 254, steps).astype("u1"), ice | {"scale_factor": 0.004, "valid_range": np.uint8([0, 250])})
    signed = (packed[0].view("i1"), packed[1] | {"_Unsigned": "true", "valid_range": np.uint8([0, 250]).view("i1")})
    offset = {"units": "%", "scale_factor": np.float32(0.4), "add_offset": np.float32(50), "_FillValue": -999}
    for index, day in enumerate(DAYS):
        header = f"00255\0{grid[1]:5}\0{grid[0]:5}\0".encode().ljust(300)
        made(f"{root}/nasa/{day:%Y}/nt_{day:%Y%m%d}_f17_v1.1_n.bin").write_bytes(header + packed[0][index].tobytes())
        np.where(land, 1200, 4 * steps)[index].astype("<i2").tofile(made(f"{root}/bootstrap/bt_{day:%Y%m%d}_f17.bin"))
        for folder, more in [("geotiff", {}), ("tiled", {"compress": "lzw", "tiled": True, "bigtiff": "yes"})]:
            path = made(f"{root}/{folder}/{day:%m_%b}/N_{day:%Y%m%d}_concentration_v3.0.tif")
            with rasterio.open(path, "w", "GTiff", grid[1], grid[0], 1, dtype="uint16", **more) as file:
                file.write_colormap(1, {value: (0, value % 256, 255) for value in range(2551)})
                file.write(thousandths[index].astype("u2"), 1)
            path.with_name(path.name.replace("concentration", "extent")).write_bytes(b"II")
        np.save(made(f"{root}/npy/{day:%Y/%m}/sea_ice_conc_{day:%Y%m%d}.npy"), fraction[index].astype("f4"))
        np.save(made(f"{root}/percent/{day}.npy"), np.asfortranarray(thousandths[index] / 10).astype(">f8"))
        np.save(made(f"{root}/flagged/{day:%Y/%m/%d}.npy"), (thousandths[index : index + 1] / 1000).astype("f4"))
        today = slice(index, index + 1)
        netcdf(f"{root}/netcdf4/ice_{day:%Y%m%d}.nc", [day], {f"F{index}_ICECON": (packed[0][today], packed[1])})
        netcdf(f"{root}/netcdf3/{index}.nc", [day], {"sic": (signed[0][today], signed[1])}, "NETCDF3_CLASSIC")
    made(f"{root}/list.txt").write_text("\n".join(str(path.relative_to(root)) for path in Path(root).glob("npy/*/*/*")))
    shifted = (np.where(land, -999, steps - 125).astype("i2"), offset)
    netcdf(f"{root}/many.nc", DAYS, {"ice_conc": shifted}, units="hours since 1900-01-01 00:00:0.0 UTC")
    percent = (np.where(land, 1e20, steps * 0.4).astype("f4"), ice | {"missing_value": 1e20, "units": "1"})
    backwards = {"siconc": (percent[0][::-1], percent[1])}
    netcdf(f"{root}/turned.nc", DAYS[::-1], backwards, "NETCDF3_64BIT_OFFSET", axes=("x", "y", "time"))
    netcdf(f"{root}/cdo.nc", DAYS, {"sic": packed}, units="day as %Y%m%d.%f")
    misnamed = (packed[0], packed[1] | {"units": "%"})
    netcdf(f"{root}/oisst.nc", DAYS, {"ice": misnamed}, units="milliseconds since 1978-01-01")
    netcdf(f"{root}/doubtful.nc", DAYS, {"a_ice": (fraction, ice | {"units": "%"})})
    for year, part in [(2015, slice(4)), (2016, slice(4, None))]:
        fields = {"cdr": (packed[0][part], packed[1])}
        netcdf(f"{root}/yearly/ice_{year}.nc", DAYS[part], fields, units="seconds since 1970-01-01T00:00:00Z")
    for part in [slice(UNBROKEN), slice(UNBROKEN, None)]:
        np.save(made(f"{root}/stacks/ice_{DAYS[part][0]:%Y%m%d}.npy"), np.asfortranarray(fraction[part]))
    np.save(f"{root}/expected.npy", fraction.astype("f4"))


def three_variables(root: str) -> None:
    names = ["sic", "u10", "t2m"]
    fields = (rng.random((UNBROKEN, 3, 6, 5)) * [[[[1]], [[20]], [[60]]]] + [[[[0]], [[-10]], [[230]]]]).astype("f4")
    for index, day in enumerate(DAYS[:UNBROKEN]):
        np.save(made(f"{root}/daily/{day:%Y%m%d}.npy"), fields[index])
        for channel, name in enumerate(names):
            np.save(made(f"{root}/folders/{name}/{day:%Y/%m}/{name}_{day:%Y%m%d}.npy"), fields[index, channel])
    for name in names:
        paths = Path(root).absolute().glob(f"folders/{name}/*/*/*")
        made(f"{root}/lists/{name}.txt").write_text("".join(f"{path}\n" for path in paths))
    units = [{"units": unit} for unit in ["1", "m s-1", "K"]]
    netcdf(f"{root}/all.nc", DAYS[:UNBROKEN], {name: (fields[:, at], units[at]) for at, name in enumerate(names)})
    np.save(f"{root}/all_20151228.npy", fields)
    for name, values in [("min", [0, -10, 230]), ("max", [1, 10, 290])]:
        np.save(made(f"{root}/ranges/{name}_values.npy"), np.array(values, "f8"))
    np.save(f"{root}/expected.npy", (fields - np.float32([[[[0]], [[-10]], [[230]]]])) / [[[[1]], [[20]], [[60]]]])


one_variable((448, 304), "north")
one_variable((332, 316), "south")
three_variables("three")
