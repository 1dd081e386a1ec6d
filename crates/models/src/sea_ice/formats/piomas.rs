//! PIOMAS's flat binaries of one year, such as `heff.H1993`: little-endian floats with no header.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nilas_core::{Error, Result, ensure};

use super::{Header, Quantity};
use crate::sea_ice::{Date, Step};

const GRID: [usize; 2] = [120, 360];
const GRID_BYTES: u64 = 4 * (GRID[0] * GRID[1]) as u64;
/// Newer files have it on land. Older ones have 0 there.
const LAND: f32 = 9999.9;

/// Each file's name, with its step and its units. The others have vectors or levels.
const FIELDS: [(&str, Step, &str); 5] = [
    ("heff", Step::Month, "m"),
    ("snow", Step::Month, "m"),
    ("area", Step::Month, "1"),
    ("hiday", Step::NoLeapDay, "m"),
    ("aiday", Step::NoLeapDay, "1"),
];

pub fn year(path: &Path) -> Option<i32> {
    path.extension()?.to_str()?.strip_prefix('H').filter(|year| year.len() == 4)?.parse().ok()
}

pub struct Piomas(File);

impl Piomas {
    pub fn open(path: &Path) -> Result<(Header, Self)> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let (name, step, units) =
            FIELDS.into_iter().find(|(known, ..)| *known == name).ok_or_else(|| {
                Error::invalid(
                    "of PIOMAS's files, heff, snow, area, hiday and aiday are read, by those names",
                )
            })?;
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        let (count, most) = (len / GRID_BYTES, if step == Step::Month { 12 } else { 365 });
        ensure!(
            len.is_multiple_of(GRID_BYTES) && (1..=most).contains(&count),
            "it has {len} bytes, and PIOMAS's {name} has up to {most} grids of {GRID_BYTES}"
        );
        let first = year(path).and_then(|year| Date::new(year, 1, 1));
        let dates = (0..count).map(|index| step.after(first?, index as i64)).collect();
        let quantity =
            if units == "1" { Quantity::Concentration(Some(1.0)) } else { Quantity::Other };
        let (stack, name, units) = (vec![count as usize], Some(name.into()), units.into());
        Ok((
            Header { stack, dates, name, step, units, ..Header::plain(GRID, quantity) },
            Self(file),
        ))
    }

    pub fn read(&self, plane: usize, cells: &mut [f32]) -> Result<()> {
        let mut bytes = vec![0; GRID_BYTES as usize];
        self.0.read_exact_at(&mut bytes, plane as u64 * GRID_BYTES)?;
        for (cell, word) in cells.iter_mut().zip(bytes.as_chunks().0) {
            *cell =
                Some(f32::from_le_bytes(*word)).filter(|value| *value != LAND).unwrap_or(f32::NAN);
        }
        Ok(())
    }
}
