//! One file, of any format, as a stack of grids. A flagged cell is read as NaN.

mod binary;
mod geotiff;
mod geotiff_tags;
mod netcdf;
mod netcdf_axes;
mod netcdf_grid;
mod netcdf_time;
mod netcdf_variable;
mod piomas;
mod store;
mod zarr;
mod zarr_codec;

use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use nilas_core::{Error, Result, ensure};

use super::geometry::{Geometry, Turn, turn_cells};
use super::{DataOptions, Date, Step};
use crate::npy;

/// The most rows, and the most columns, that a grid may have.
pub const MAX_SIDE: usize = 8192;
/// The most grids in one file.
const MAX_PLANES: usize = 1 << 20;

/// The NaN that stands for the pole hole, which a satellite doesn't see and which counts as ice.
pub const POLE_HOLE: f32 = f32::from_bits(0x7fc0_00fb);
/// The NaN that stands for a fill value of 0. In ice concentration, that may be open water.
pub const ZERO_FILL: f32 = f32::from_bits(0x7fc0_0001);

pub fn check_grid(grid @ [rows, columns]: [usize; 2]) -> Result<()> {
    ensure!(
        grid.iter().all(|side| (1..=MAX_SIDE).contains(side)),
        "a grid's sides must be from 1 to {MAX_SIDE} cells, not {rows} × {columns}"
    );
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Binary,
    GeoTiff,
    /// With HDF5 and Zarr, which share its model of named axes and attributes.
    NetCdf,
    Npy,
    Piomas,
    /// One that isn't read, with what to do about it.
    Foreign(&'static str),
}

const GRIB: Format = Format::Foreign("it is GRIB; convert it with `cdo -f nc copy IN OUT.nc`");
const HDF4: Format = Format::Foreign("it is HDF4; convert it with `h4toh5 IN OUT.h5`");

impl Format {
    pub fn by_name(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "bin" => Self::Binary,
            "tif" | "tiff" => Self::GeoTiff,
            "nc" | "nc3" | "nc4" | "cdf" | "netcdf" | "h5" | "he5" | "hdf5" => Self::NetCdf,
            "npy" => Self::Npy,
            _ if piomas::year(path).is_some() => Self::Piomas,
            _ => return None,
        })
    }

    /// By its name, or else by its first bytes.
    pub fn of(path: &Path) -> Option<Self> {
        if zarr::is_store(path) {
            return Some(Self::NetCdf);
        }
        Self::by_name(path).or_else(|| {
            let mut first = [0; 6];
            File::open(path).ok()?.read_exact(&mut first).ok()?;
            Some(match &first[..] {
                npy::MAGIC => Self::Npy,
                [b'C', b'D', b'F', 1 | 2 | 5, ..] | [0x89, b'H', b'D', b'F', ..] => Self::NetCdf,
                [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => Self::GeoTiff,
                b"00255\0" => Self::Binary,
                [b'G', b'R', b'I', b'B', ..] => GRIB,
                [0x0e, 0x03, 0x13, 0x01, ..] => HDF4,
                _ => return None,
            })
        })
    }
}

/// What a file says of its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantity {
    /// Concentration, with the value of full cover if that is known.
    Concentration(Option<f32>),
    Other,
    Unknown,
    /// Whole numbers with no scale, which may be in hundredths, in thousandths or of anything else.
    Unscaled,
}

#[derive(Clone, Debug)]
pub struct Header {
    pub grid: [usize; 2],
    /// The lengths of the axes before the grid's.
    pub stack: Vec<usize>,
    /// One for each entry of the first of those.
    pub dates: Option<Vec<Date>>,
    pub name: Option<String>,
    pub quantity: Quantity,
    /// What its dates count in, as far as the file alone tells.
    pub step: Step,
    pub units: String,
    pub standard_name: String,
    /// As it is read, after the `turn`.
    pub geometry: Geometry,
    pub turn: Turn,
    /// What the user should know of how it is read, as a sentence that follows the file's name.
    pub notice: Option<&'static str>,
}

/// What the user has said of how to read a file.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Picks one of a NetCDF file's, by its name or its standard name.
    pub variable: Option<String>,
    pub options: DataOptions,
    /// Whether the cells are for a model of the first release, which read some files differently.
    pub is_first_release: bool,
}

impl Header {
    fn plain(grid: [usize; 2], quantity: Quantity) -> Self {
        Self {
            grid,
            stack: Vec::new(),
            dates: None,
            name: None,
            quantity,
            step: Step::Day,
            units: String::new(),
            standard_name: String::new(),
            geometry: Geometry::default(),
            turn: Turn::default(),
            notice: None,
        }
    }

    pub fn planes(&self) -> usize {
        self.stack.iter().product()
    }
}

pub struct Reader {
    pub header: Header,
    path: PathBuf,
    body: Body,
}

enum Body {
    Binary(binary::Binary),
    GeoTiff(geotiff::GeoTiff),
    Piomas(piomas::Piomas),
    NetCdf(Box<netcdf::NetCdf>),
    Npy(npy::Reader),
}

/// Names the file in an error. A damaged one can make another crate's decoder panic.
fn guarded<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::invalid("it is damaged")));
    outcome.map_err(|cause| Error::reading(path, cause))
}

impl Reader {
    /// Reads the header alone.
    pub fn open(path: &Path, request: &Request) -> Result<Self> {
        guarded(path, || {
            ensure!(path.metadata()?.is_file() || zarr::is_store(path), "it isn't a file");
            let (mut header, body) =
                match Format::of(path).unwrap_or(Format::Binary) {
                    Format::Binary => binary::Binary::open(path)
                        .map(|(header, body)| (header, Body::Binary(body)))?,
                    Format::GeoTiff => geotiff::GeoTiff::open(path, request)
                        .map(|(header, body)| (header, Body::GeoTiff(body)))?,
                    Format::NetCdf => netcdf::NetCdf::open(path, request)
                        .map(|(header, body)| (header, Body::NetCdf(body.into())))?,
                    Format::Npy => open_npy(path)?,
                    Format::Piomas => piomas::Piomas::open(path)
                        .map(|(header, body)| (header, Body::Piomas(body)))?,
                    Format::Foreign(advice) => return Err(Error::invalid(advice)),
                };
            let turn = header.geometry.turn_upright();
            if turn.contains(&true) && !request.is_first_release {
                (header.geometry, header.turn) = (header.geometry.turned(turn), turn);
            }
            check_grid(header.grid)?;
            ensure!(
                header.planes() <= MAX_PLANES,
                "it has {} grids, above the limit of {MAX_PLANES}",
                header.planes()
            );
            Ok(Self { header, path: path.to_owned(), body })
        })
    }

    /// Whether reading it is no more work than copying.
    pub fn is_plain_f32(&self) -> bool {
        matches!(&self.body, Body::Npy(file) if file.is_native())
    }

    /// `cells` has the grid's length.
    pub fn read(&self, plane: usize, cells: &mut [f32]) -> Result<()> {
        guarded(&self.path, || match &self.body {
            Body::Binary(file) => file.read(cells),
            Body::GeoTiff(file) => file.read(&self.path, cells),
            Body::Piomas(file) => file.read(plane, cells),
            Body::NetCdf(file) => file.read(plane, cells),
            Body::Npy(file) => file.read_block(plane, 2, cells),
        })?;
        turn_cells(cells, self.header.grid[1], self.header.turn);
        Ok(())
    }
}

fn open_npy(path: &Path) -> Result<(Header, Body)> {
    let file = npy::Reader::from_file(File::open(path), path)?;
    let (stack, grid) = file.shape().split_last_chunk().filter(|(stack, _)| stack.len() <= 2).ok_or_else(|| {
        Error::invalid(format!("its shape is {:?}, not [rows, columns], [days, rows, columns] or [days, channels, rows, columns]", file.shape()))
    })?;
    Ok((
        Header { stack: stack.to_vec(), ..Header::plain(*grid, Quantity::Unknown) },
        Body::Npy(file),
    ))
}

/// NSIDC's concentration, in whole steps up to `full`. Anything else is a flag.
fn fraction(stored: i32, full: i32, pole_hole: Option<i32>) -> f32 {
    match stored {
        _ if (0..=full).contains(&stored) => stored as f32 / full as f32,
        _ if Some(stored) == pole_hole => POLE_HOLE,
        _ => f32::NAN,
    }
}
