//! NSIDC's flat binaries.
//!
//! NASA Team's has 300 bytes of text and then a byte for each cell. Bootstrap's has no header and two
//! bytes for each cell, so only its length tells its grid.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nilas_core::{Error, Result, ensure};

use super::{Header, Quantity, check_grid, fraction};
use crate::sea_ice::geometry::Geometry;

const HEADER: usize = 300;
/// North and south, at 25 km and at 12.5 km.
const GRIDS: [[usize; 2]; 4] = [[448, 304], [332, 316], [896, 608], [664, 632]];

pub struct Binary {
    file: File,
    is_nasa_team: bool,
}

impl Binary {
    pub fn open(path: &Path) -> Result<(Header, Self)> {
        let file = File::open(path)?;
        let mut text = [0; 18];
        let len = file.metadata()?.len();
        ensure!(len >= HEADER as u64, "it is truncated: it has only {len} bytes");
        file.read_exact_at(&mut text, 0)?;
        let field =
            |start: usize| str::from_utf8(&text[start..start + 5]).ok()?.trim().parse().ok();
        let grid = match field(12).zip(field(6)) {
            Some((rows, columns)) => {
                check_grid([rows, columns])?;
                let whole = (HEADER + rows * columns) as u64;
                let fault = if len < whole { "truncated" } else { "too long" };
                ensure!(len == whole, "it is {fault}: it has {len} bytes, and its grid of {rows} × {columns} takes {whole}");
                [rows, columns]
            }
            None => GRIDS.into_iter().find(|[rows, columns]| len == (2 * rows * columns) as u64).ok_or_else(|| {
                Error::invalid(format!("it is truncated, or no sea-ice binary: it has no NASA Team header, and no Bootstrap grid takes {len} bytes"))
            })?,
        };
        let is_nasa_team = field(12).zip(field(6)).is_some();
        let geometry = Geometry::nsidc(grid).unwrap_or_default();
        let header = Header { geometry, ..Header::plain(grid, Quantity::Concentration(Some(1.0))) };
        Ok((header, Self { file, is_nasa_team }))
    }

    pub fn read(&self, cells: &mut [f32]) -> Result<()> {
        let (size, start) = if self.is_nasa_team { (1, HEADER) } else { (2, 0) };
        let mut bytes = vec![0; size * cells.len()];
        self.file.read_exact_at(&mut bytes, start as u64)?;
        match self.is_nasa_team {
            true => cells
                .iter_mut()
                .zip(bytes)
                .for_each(|(cell, byte)| *cell = fraction(byte.into(), 250, Some(251))),
            false => cells.iter_mut().zip(bytes.as_chunks().0).for_each(|(cell, pair)| {
                *cell = fraction(i16::from_le_bytes(*pair).into(), 1000, None)
            }),
        }
        Ok(())
    }
}
