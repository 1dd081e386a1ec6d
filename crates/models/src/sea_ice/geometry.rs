//! Where a grid's cells lie.

use nilas_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::projection::{Polar, Projection};

/// The radius of the sphere that has the Earth's area, in km.
const EARTH_RADIUS: f64 = 6371.007;

/// Whether a grid's rows, and its columns, are to be reversed.
pub type Turn = [bool; 2];

/// The cells' centres: in metres on a polar projection, and in degrees of latitude and longitude.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Geometry {
    pub projection: Option<Projection>,
    /// Empty where a file doesn't say.
    pub rows: Vec<f64>,
    pub columns: Vec<f64>,
}

impl Geometry {
    /// NSIDC's polar stereographic grid of this size, at 25, 12.5 or 6.25 km.
    pub fn nsidc([rows, columns]: [usize; 2]) -> Option<Self> {
        let grids =
            [([448, 304], 3411, [5_850e3, -3_850e3]), ([332, 316], 3412, [4_350e3, -3_950e3])];
        grids.into_iter().find_map(|(size, code, [top, left])| {
            let finer = [1, 2, 4]
                .into_iter()
                .find(|finer| size.map(|side| side * finer) == [rows, columns])?;
            let pitch = 25e3 / finer as f64;
            Some(Self::regular(
                Projection::of_epsg(code),
                [rows, columns],
                [top, left],
                [-pitch, pitch],
            ))
        })
    }

    /// For the `grid` setting.
    pub fn named(name: &str, grid @ [rows, columns]: [usize; 2]) -> Result<Self> {
        let known = Self::nsidc(grid).filter(|_| name.eq_ignore_ascii_case("nsidc"));
        known.ok_or_else(|| {
            Error::invalid(format!(
                "the grid can be nsidc, for 448 × 304 or 332 × 316 cells or their halves or quarters; \
                 it is {name}, and the data has {rows} × {columns}"
            ))
        })
    }

    /// From the outer corner of the first cell, and the distances to the next row and column.
    pub fn regular(
        projection: Option<Projection>,
        grid: [usize; 2],
        corner: [f64; 2],
        pitch: [f64; 2],
    ) -> Self {
        let [rows, columns] = [0, 1].map(|axis| {
            (0..grid[axis]).map(|index| corner[axis] + (index as f64 + 0.5) * pitch[axis]).collect()
        });
        Self { projection, rows, columns }
    }

    pub fn is_known(&self) -> bool {
        !self.rows.is_empty()
    }

    /// Its projection, if that is polar and every cell's place on it is known.
    pub fn polar(&self) -> Option<Polar> {
        match self.projection {
            Some(Projection::Polar(polar)) if self.is_known() && !self.columns.is_empty() => {
                Some(polar)
            }
            _ => None,
        }
    }

    /// What makes it a map's way up, with y falling down the rows and x rising along them.
    pub fn turn_upright(&self) -> Turn {
        [self.rows.first() < self.rows.last(), self.columns.first() > self.columns.last()]
    }

    pub fn turned(mut self, turn: Turn) -> Self {
        for (places, is_reversed) in [&mut self.rows, &mut self.columns].into_iter().zip(turn) {
            if is_reversed {
                places.reverse();
            }
        }
        self
    }

    /// Of blocks of its cells.
    pub fn coarsened(&self, block: [usize; 2]) -> Self {
        let centres = |places: &[f64], len: usize| {
            places.chunks(len).map(|part| part.iter().sum::<f64>() / part.len() as f64).collect()
        };
        let (rows, columns) = (centres(&self.rows, block[0]), centres(&self.columns, block[1]));
        Self { projection: self.projection, rows, columns }
    }

    /// Each cell's latitude and longitude, row by row.
    pub fn polar_places(&self) -> Option<Vec<[f64; 2]>> {
        let polar = self.polar()?;
        let row = |y: f64| self.columns.iter().map(move |&x| polar.latitude_and_longitude(x, y));
        Some(self.rows.iter().copied().flat_map(row).collect())
    }

    /// Each cell's area on the Earth in km², row by row, if the projection is known.
    pub fn cell_areas(&self) -> Option<Vec<f32>> {
        let projection = self.projection?;
        let (heights, widths) = (spacings(&self.rows)?, spacings(&self.columns)?);
        let mut areas = Vec::with_capacity(heights.len() * widths.len());
        for (&y, height) in self.rows.iter().zip(heights) {
            for (&x, width) in self.columns.iter().zip(&widths) {
                let area = match projection {
                    Projection::Polar(polar) => height * width / polar.area_scale(x, y) / 1e6,
                    Projection::LatitudeLongitude => {
                        let [north, south] = [y + height / 2.0, y - height / 2.0]
                            .map(|latitude| latitude.clamp(-90.0, 90.0).to_radians().sin());
                        EARTH_RADIUS.powi(2) * width.to_radians() * (north - south)
                    }
                };
                areas.push(area as f32);
            }
        }
        Some(areas)
    }

    /// How it differs from another of its size, in what both of them say.
    pub fn difference(&self, other: &Self) -> Option<String> {
        if let Some((own, other)) = self.projection.zip(other.projection)
            && !own.is_like(other)
        {
            return Some(format!("one is on {own}, and the other on {other}"));
        }
        let axes = [("rows", &self.rows, &other.rows), ("columns", &self.columns, &other.columns)];
        axes.into_iter().find_map(|(name, own, others)| {
            let (&[first, .., last], &[other_first, .., other_last]) = (&own[..], &others[..]) else {
                return None;
            };
            // Without a projection, the units may differ.
            let is_comparable = self.projection.is_some() && other.projection.is_some();
            let quarter_cell = (last - first).abs() / (4 * own.len()) as f64;
            let is_shifted = (first - other_first).abs().max((last - other_last).abs()) > quarter_cell;
            if (first < last) != (other_first < other_last) {
                Some(format!("their {name} run in opposite directions"))
            } else {
                (is_comparable && is_shifted).then(|| {
                    format!("one's {name} run from {first} to {last}, and the other's from {other_first} to {other_last}")
                })
            }
        })
    }
}

/// The extent of each cell along an axis, from the centres of its neighbours.
fn spacings(centres: &[f64]) -> Option<Vec<f64>> {
    if centres.len() < 2 {
        return None;
    }
    let spacing = |place: usize| {
        let (before, after) = (place.saturating_sub(1), (place + 1).min(centres.len() - 1));
        (centres[after] - centres[before]).abs() / (after - before) as f64
    };
    Some((0..centres.len()).map(spacing).collect())
}

/// Reverses the rows or the columns of a grid that is `width` wide.
pub fn turn_cells(cells: &mut [f32], width: usize, [rows, columns]: Turn) {
    if rows {
        cells.reverse();
    }
    if rows != columns {
        cells.chunks_mut(width).for_each(<[f32]>::reverse);
    }
}
