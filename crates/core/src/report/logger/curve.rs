//! A metric's curve, kept within a bounded size.

use serde::{Deserialize, Serialize};

/// More than the plot is wide. Each checkpoint holds them all.
const MAX_POINTS: usize = 500;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Curve {
    /// A step, the mean of the values from it to the next, and how many those are.
    #[serde(with = "packed")]
    points: Vec<(u64, f64, u64)>,
    /// The latest value, as text, since it may not be finite.
    pub latest: String,
    pub non_finite: u64,
}

/// At most four digits, which is all that a glance takes in.
pub(super) fn short(value: f64) -> String {
    let rounded: f64 = format!("{value:.3e}").parse().unwrap_or(value);
    match rounded == 0.0 || (1e-3..1e6).contains(&rounded.abs()) {
        true => format!("{rounded}"),
        false => format!("{rounded:e}"),
    }
}

impl Curve {
    pub fn add(&mut self, step: u64, value: f64) {
        self.latest = short(value);
        if !value.is_finite() {
            self.non_finite += 1;
            return;
        }
        self.points.push((step, value, 1));
        if self.points.len() > MAX_POINTS {
            let width = (step.abs_diff(self.points[0].0) / (MAX_POINTS as u64 / 2)).max(1);
            let merge = |near: &[(u64, f64, u64)]| {
                let count = near.iter().map(|point| point.2).fold(0, u64::saturating_add);
                let share = |point: &(u64, f64, u64)| point.1 * (point.2 as f64 / count as f64);
                (near[0].0, near.iter().map(share).sum(), count)
            };
            self.points =
                self.points.chunk_by(|a, b| a.0 / width == b.0 / width).map(merge).collect();
        }
    }

    /// Each step with its value.
    pub fn points(&self) -> impl Iterator<Item = (f64, f64)> {
        self.points.iter().map(|&(step, value, _)| (step as f64, value))
    }
}

/// Points as Base64 of little-endian words. As JSON numbers, a full curve would delay a resume.
mod packed {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::de::{Deserialize, Deserializer, Error};

    type Point = (u64, f64, u64);

    pub fn serialize<S: serde::Serializer>(points: &[Point], to: S) -> Result<S::Ok, S::Error> {
        let words = points.iter().flat_map(|&(step, mean, count)| [step, mean.to_bits(), count]);
        let bytes: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
        to.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Point>, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(from)?).map_err(Error::custom)?;
        let point = |words: &[[u8; 8]; 3]| {
            let [step, mean, count] = words.map(u64::from_le_bytes);
            (step, f64::from_bits(mean), count)
        };
        let points: Vec<_> = bytes.as_chunks().0.as_chunks().0.iter().map(point).collect();
        if bytes.len() != 24 * points.len() || points.iter().any(|point| !point.1.is_finite()) {
            return Err(Error::custom("a curve is damaged"));
        }
        Ok(points)
    }
}
