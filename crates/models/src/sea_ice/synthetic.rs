//! Generated sea ice: a polar cap that follows the seasons, with a drifting edge, between coasts.

use std::f32::consts::TAU;

use ndarray::Array2;
use nilas_core::Seed;

use super::Date;

pub(super) const NAME: &str = "synthetic concentration";
pub(super) const GRID: [usize; 2] = [448, 304];
const FIRST_DAY: Date = Date(jiff::civil::date(2015, 1, 1));
const DAYS: i64 = 731;
/// The ice is at its widest in early March.
const PEAK_DAY: f32 = 65.0;

pub(super) fn dates() -> impl Iterator<Item = Date> {
    (0..DAYS).filter_map(|day| FIRST_DAY.plus(day))
}

/// Concentration as a fraction, and NaN on land. The picture is the same at any size.
pub(super) fn generate(date: Date, size: [usize; 2]) -> Array2<f32> {
    let day = date.days_since(FIRST_DAY) as f32;
    let [coast, drift, leads] = [("coast", 9.0, 0.0), ("drift", 12.0, day), ("leads", 25.0, day)]
        .map(|(name, sharpness, day)| waves(name, sharpness, day, size));
    let edge = 0.43 + 0.15 * (TAU * (day - PEAK_DAY) / 365.25).cos();
    Array2::from_shape_fn(size, |cell @ (row, column)| {
        let [y, x] = position([row, column], size);
        let from_pole = (x * x + y * y).sqrt();
        // The continents close in from the sides, and leave two oceans open.
        if coast[cell] * 0.2 + from_pole.min(0.6) + 0.5 * x.abs() > 0.72 {
            return f32::NAN;
        }
        let cover = ((edge + 0.07 * drift[cell] - from_pole) / 0.1).clamp(0.0, 1.0);
        cover * cover * (3.0 - 2.0 * cover) * (0.92 + 0.05 * leads[cell]).min(1.0)
    })
}

/// A cell's centre, with the pole at 0 and the top and bottom edges at ±1.
fn position(cell: [usize; 2], size: [usize; 2]) -> [f32; 2] {
    [0, 1].map(|axis| {
        let half_extent = GRID[axis] as f32 / GRID[0] as f32;
        ((2 * cell[axis] + 1) as f32 / size[axis] as f32 - 1.0) * half_extent
    })
}

/// A smooth field of about unit spread: a sum of travelling waves up to the wave number `sharpness`.
fn waves(name: &str, sharpness: f32, day: f32, size: [usize; 2]) -> Array2<f32> {
    const WAVES: usize = 8;
    let mut rng = Seed(0).derive(name, 0).rng();
    let mut field = Array2::zeros(size);
    for _ in 0..WAVES {
        let [down, across, speed, phase] =
            [sharpness, sharpness, 0.15, TAU].map(|most| most * (2.0 * rng.uniform() - 1.0));
        // sin(a + b) from the sines and cosines of rows and columns, and not of every cell.
        let columns = (0..size[1]).map(|column| across * position([0, column], size)[1]);
        let columns: Vec<_> = columns.map(f32::sin_cos).collect();
        for (row, mut cells) in field.outer_iter_mut().enumerate() {
            let (sin, cos) = (down * position([row, 0], size)[0] + speed * day + phase).sin_cos();
            for (cell, (column_sin, column_cos)) in cells.iter_mut().zip(&columns) {
                *cell += 0.5 * (sin * column_cos + cos * column_sin);
            }
        }
    }
    field
}
