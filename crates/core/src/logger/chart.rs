//! A metric's curve, kept within a bounded size and drawn as SVG.

use serde::{Deserialize, Serialize};

/// More than the plot is wide. Each checkpoint holds them all.
const MAX_POINTS: usize = 500;
/// The plot's left, top, right and bottom, in a picture of 420 × 220.
const FRAME: [f64; 4] = [58.0, 10.0, 404.0, 184.0];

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

    pub fn svg(&self) -> String {
        let range = |values: &mut dyn Iterator<Item = f64>| {
            values
                .fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)))
        };
        let steps = range(&mut self.points.iter().map(|point| point.0 as f64));
        let values = range(&mut self.points.iter().map(|point| point.1));
        let [left, top, right, bottom] = FRAME;
        let across = Axis::new(steps, false, (left, right));
        let up = Axis::new(values, values.0 > 0.0 && values.1 > 30.0 * values.0, (bottom, top));

        let mut svg = String::from(r#"<svg viewBox="0 0 420 220" role="img">"#);
        for value in up.ticks().into_iter().filter(|_| !self.points.is_empty()) {
            let (y, x, label) = (up.place(value), left - 6.0, short(value));
            svg += &format!(r#"<path class="grid" d="M{left} {y:.1}H{right}"/>"#);
            svg += &format!(r#"<text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#);
        }
        for step in across.ticks().into_iter().filter(|step| step.fract() == 0.0 && *step >= 0.0) {
            let (x, label) = (across.place(step), short(step));
            svg += &format!(r#"<text x="{x:.1}" y="200" text-anchor="middle">{label}</text>"#);
        }
        svg += r#"<text x="231" y="216" text-anchor="middle">step</text>"#;
        let places =
            || self.points.iter().map(|point| (across.place(point.0 as f64), up.place(point.1)));
        let line: Vec<_> = places().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        svg += &format!(r#"<polyline points="{}"/>"#, line.join(" "));
        for (x, y) in places().filter(|_| self.points.len() <= 40) {
            svg += &format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.5"/>"#);
        }
        svg + "</svg>"
    }
}

struct Axis {
    /// Of the values, or of their logarithms.
    range: (f64, f64),
    logarithmic: bool,
    pixels: (f64, f64),
}

impl Axis {
    fn new((low, high): (f64, f64), logarithmic: bool, pixels: (f64, f64)) -> Self {
        let (low, high) = match (low <= high, logarithmic) {
            (false, _) => (0.0, 0.0),
            (true, true) => (low.log10(), high.log10()),
            (true, false) => (low, high),
        };
        let spread = high * 0.02 - low * 0.02;
        let margin =
            if spread > 1e-9 * high.abs() { spread } else { (0.05 * high.abs()).max(1e-30) };
        let margin = if (low, high) == (0.0, 0.0) { 1.0 } else { margin };
        Self { range: (low - margin, high + margin), logarithmic, pixels }
    }

    fn place(&self, value: f64) -> f64 {
        let value = if self.logarithmic { value.log10() } else { value };
        let part = (value - self.range.0) / (self.range.1 - self.range.0);
        self.pixels.0 + part * (self.pixels.1 - self.pixels.0)
    }

    /// A few round values.
    fn ticks(&self) -> Vec<f64> {
        let least = (self.range.1 - self.range.0) / 6.0;
        let unit = 10f64.powf(least.log10().floor());
        let gap = [1.0, 2.0, 5.0]
            .map(|n| n * unit)
            .into_iter()
            .find(|gap| *gap >= least)
            .unwrap_or(10.0 * unit);
        let gap = if self.logarithmic { gap.ceil() } else { gap };
        let ticks =
            (0..8).map(|index| ((self.range.0 / gap).ceil() + f64::from(index)) * gap + 0.0);
        let inside = ticks.filter(|tick| *tick <= self.range.1);
        inside.map(|tick| if self.logarithmic { 10f64.powf(tick) } else { tick }).collect()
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
