//! From a grid of latitudes and longitudes to a polar one, bilinearly.

use nilas_core::{Error, Result, ensure};

use super::geometry::Geometry;
use super::projection::Polar;

/// The names that ERA5, CMIP, NCEP and MERRA give to a vector's eastward and northward parts.
const VECTORS: [[&str; 2]; 12] = [
    ["u10", "v10"],
    ["u100", "v100"],
    ["u10n", "v10n"],
    ["u", "v"],
    ["uas", "vas"],
    ["ua", "va"],
    ["uo", "vo"],
    ["tauu", "tauv"],
    ["ewss", "nsss"],
    ["uwnd", "vwnd"],
    ["U10M", "V10M"],
    ["usi", "vsi"],
];

/// If a variable is part of a vector: 0 for the eastward one or 1 for the northward, and the name or
/// the standard name of the other.
pub fn vector_part(name: &str, standard_name: &str) -> Option<(usize, String)> {
    let words = ["eastward", "northward"];
    let by_name = VECTORS.iter().find_map(|pair| {
        pair.iter().position(|part| *part == name).map(|part| (part, pair[1 - part].to_owned()))
    });
    by_name.or_else(|| {
        let part = words.iter().position(|word| standard_name.contains(word))?;
        Some((part, standard_name.replace(words[part], words[1 - part])))
    })
}

/// Two neighbouring rows or columns of the source, and the second one's weight.
type Between = ([usize; 2], f32);

pub struct Regrid {
    /// For each cell of the target that the source covers.
    places: Vec<Option<[Between; 2]>>,
    longitudes: Vec<f64>,
    polar: Polar,
}

impl Regrid {
    pub fn new(source: &Geometry, target: &Geometry) -> Result<Self> {
        let known = target.polar().zip(target.polar_places());
        let (polar, places) =
            known.ok_or_else(|| Error::invalid("the ice grid has no projection"))?;
        ensure!(
            source.rows.len() > 1 && source.columns.len() > 1,
            "it has too few cells to regrid"
        );
        let west = source.columns.iter().copied().fold(f64::INFINITY, f64::min);
        let mut ring = source.columns.clone();
        let (count, span) = (ring.len(), ring[ring.len() - 1] - ring[0]);
        // A grid that goes round the Earth has its first column after its last.
        if 360.0 - span.abs() < 1.5 * span.abs() / (count - 1) as f64 && span.abs() < 360.0 {
            ring.push(ring[0] + 360_f64.copysign(span));
        }
        let west = west.min(ring[ring.len() - 1]);
        let locate = |[latitude, longitude]: [f64; 2]| {
            let (columns, weight) = between(&ring, west + (longitude - west).rem_euclid(360.0))?;
            Some([between(&source.rows, latitude)?, (columns.map(|column| column % count), weight)])
        };
        let places: Vec<_> = places.into_iter().map(locate).collect();
        ensure!(places.iter().any(Option::is_some), "it covers no cell of the ice grid");
        Ok(Self { places, longitudes: source.columns.clone(), polar })
    }

    /// Makes `own`, which is one `part` of a vector on the source, the part along the target's x or y.
    /// East and north change fast near the pole, so this comes before the interpolation.
    pub fn turn_vector(&self, part: usize, own: &mut [f32], other: &[f32]) {
        let directions =
            self.longitudes.iter().map(|&longitude| self.polar.east_and_north(longitude));
        let weights: Vec<_> =
            directions.map(|both| [part, 1 - part].map(|of| both[of][part] as f32)).collect();
        for ((own, other), weights) in own.iter_mut().zip(other).zip(weights.iter().cycle()) {
            *own = weights[0] * *own + weights[1] * other;
        }
    }

    /// A cell is flagged if the source doesn't cover it, or flagged cells have over half its weight.
    pub fn apply(&self, source: &[f32], target: &mut [f32]) {
        for (cell, place) in target.iter_mut().zip(&self.places) {
            let (mut sum, mut total) = (0.0, 0.0);
            if let Some([(rows, down), (columns, across)]) = *place {
                for (row, of_row) in rows.into_iter().zip([1.0 - down, down]) {
                    for (column, of_column) in columns.into_iter().zip([1.0 - across, across]) {
                        let value = source[row * self.longitudes.len() + column];
                        if !value.is_nan() {
                            sum += value * of_row * of_column;
                            total += of_row * of_column;
                        }
                    }
                }
            }
            *cell = if total >= 0.5 { sum / total } else { f32::NAN };
        }
    }
}

/// `places` rise or fall throughout.
fn between(places: &[f64], wanted: f64) -> Option<Between> {
    let rises = places[0] < places[1];
    let next =
        places.partition_point(|&place| (place < wanted) == rises).clamp(1, places.len() - 1);
    let weight = (wanted - places[next - 1]) / (places[next] - places[next - 1]);
    (0.0..=1.0).contains(&weight).then_some(([next - 1, next], weight as f32))
}
