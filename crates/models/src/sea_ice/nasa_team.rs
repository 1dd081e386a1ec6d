//! NASA Team binaries: 300 bytes of text, then one byte for each cell.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ndarray::Array2;
use nilas_core::{Error, Result, ensure};

use super::check_grid;

const HEADER: usize = 300;
/// Stands for full cover. Higher values flag the pole hole, coast, land and missing cells.
const FULL: u8 = 250;

pub(super) fn file_len([rows, columns]: [usize; 2]) -> u64 {
    (HEADER + rows * columns) as u64
}

/// The rows and columns of a file that is whole.
pub(super) fn read_grid(path: &Path) -> Result<[usize; 2]> {
    open(path).map(|(_, grid)| grid).map_err(|cause| Error::reading(path, cause))
}

/// Concentration as a fraction, and NaN where a cell is flagged.
pub(super) fn read(path: &Path) -> Result<Array2<f32>> {
    let attempt = || {
        let (mut file, grid) = open(path)?;
        let mut cells = vec![0; grid[0] * grid[1]];
        file.read_exact(&mut cells)?;
        let fraction =
            |cell| if cell > FULL { f32::NAN } else { f32::from(cell) / f32::from(FULL) };
        Array2::from_shape_vec(grid, cells.into_iter().map(fraction).collect())
            .map_err(Error::failed)
    };
    attempt().map_err(|cause| Error::reading(path, cause))
}

fn open(path: &Path) -> Result<(File, [usize; 2])> {
    let mut file = File::open(path)?;
    let (len, mut header) = (file.metadata()?.len(), [0; HEADER]);
    ensure!(len >= HEADER as u64, "it is truncated: {len} bytes can't hold a NASA Team header");
    file.read_exact(&mut header)?;
    let field = |start: usize| str::from_utf8(&header[start..start + 5]).ok()?.trim().parse().ok();
    let (Some(rows), Some(columns)) = (field(12), field(6)) else {
        return Err(Error::invalid("it is no NASA Team binary: its header gives no grid"));
    };
    check_grid([rows, columns])?;
    let whole = file_len([rows, columns]);
    ensure!(
        len == whole,
        "it is {}: it has {len} bytes, and its grid of {rows} × {columns} takes {whole}",
        if len < whole { "truncated" } else { "too long" }
    );
    Ok((file, [rows, columns]))
}
