//! One file, of any format, as a stack of grids. A flagged cell is read as NaN.

mod binary;
mod geotiff;
mod netcdf;
mod netcdf_time;
mod netcdf_variable;

use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use nilas_core::{Error, Result, ensure};

use super::date::Date;
use crate::npy;

/// The most rows, and the most columns, that a grid may have.
pub const MAX_SIDE: usize = 8192;
/// The most grids in one file.
const MAX_PLANES: usize = 1 << 20;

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
    NetCdf,
    Npy,
}

impl Format {
    pub fn by_name(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "bin" => Self::Binary,
            "tif" | "tiff" => Self::GeoTiff,
            "nc" | "nc3" | "nc4" | "cdf" | "netcdf" => Self::NetCdf,
            "npy" => Self::Npy,
            _ => return None,
        })
    }

    /// By its name, or else by its first bytes.
    pub fn of(path: &Path) -> Option<Self> {
        Self::by_name(path).or_else(|| {
            let mut first = [0; 6];
            File::open(path).ok()?.read_exact(&mut first).ok()?;
            Some(match &first[..] {
                npy::MAGIC => Self::Npy,
                [b'C', b'D', b'F', 1 | 2 | 5, ..] | [0x89, b'H', b'D', b'F', ..] => Self::NetCdf,
                [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => Self::GeoTiff,
                b"00255\0" => Self::Binary,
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
    /// Whether the rows' coordinate grows, where the file has one.
    pub rows_ascend: Option<bool>,
}

impl Header {
    fn plain(grid: [usize; 2], quantity: Quantity) -> Self {
        Self { grid, stack: Vec::new(), dates: None, name: None, quantity, rows_ascend: None }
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
    GeoTiff,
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
    /// Reads the header alone. `variable` picks one of a NetCDF file's.
    pub fn open(path: &Path, variable: Option<&str>) -> Result<Self> {
        guarded(path, || {
            ensure!(path.metadata()?.is_file(), "it isn't a file");
            let (header, body) = match Format::of(path).unwrap_or(Format::Binary) {
                Format::Binary => {
                    binary::Binary::open(path).map(|(header, body)| (header, Body::Binary(body)))?
                }
                Format::GeoTiff => (geotiff::header(path)?, Body::GeoTiff),
                Format::NetCdf => netcdf::NetCdf::open(path, variable)
                    .map(|(header, body)| (header, Body::NetCdf(body.into())))?,
                Format::Npy => open_npy(path)?,
            };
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
            Body::GeoTiff => geotiff::read(&self.path, cells),
            Body::NetCdf(file) => file.read(plane, cells),
            Body::Npy(file) => file.read_block(plane, 2, cells),
        })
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

/// Concentration that is stored in whole steps up to `full`. Anything else is a flag.
fn fraction(stored: i32, full: i32) -> f32 {
    if (0..=full).contains(&stored) { stored as f32 / full as f32 } else { f32::NAN }
}
