//! Draws a curve as SVG.

use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::curve::{Curve, short};
use crate::{Error, Result};

/// A grey and a blue that show on a light page and on a dark one.
const INK: RGBColor = RGBColor(120, 130, 140);
const LINE: RGBColor = RGBColor(47, 127, 209);

/// The range of `values`, with some room on each side.
fn padded(values: impl Iterator<Item = f64>) -> std::ops::Range<f64> {
    // Beyond this a range's width overflows.
    let values = values.map(|value| value.clamp(-1e300, 1e300));
    let (low, high) =
        values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
    if low > high || low.abs().max(high.abs()) < 1e-300 {
        return -1.0..1.0;
    }
    let spread = 0.02 * (high - low);
    let margin = if spread > 1e-9 * high.abs() { spread } else { 0.05 * high.abs() };
    low - margin..high + margin
}

pub(super) fn svg(curve: &Curve) -> Result<String> {
    let points: Vec<_> = curve.points().collect();
    let values = || points.iter().map(|point| point.1);
    let low = values().fold(f64::MAX, f64::min);
    let high = values().fold(f64::MIN, f64::max);
    if low > 1e-100 && high < 1e100 && high > 30.0 * low {
        draw(&points, (low * 0.8..high * 1.25).log_scale(), 0.0)
    } else {
        let range = padded(values());
        // plotters finds its ticks by adding steps, and so misses zero by a rounding error.
        let zero_below = 1e-9 * (range.end - range.start);
        draw(&points, range, zero_below)
    }
}

fn draw<Y>(points: &[(f64, f64)], values: Y, zero_below: f64) -> Result<String>
where
    Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (420, 220)).into_drawing_area();
        let steps = padded(points.iter().map(|point| point.0));
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .x_label_area_size(32)
            .y_label_area_size(52)
            .build_cartesian_2d(steps, values)
            .map_err(Error::failed)?;
        let whole = |step: &f64| match (step - step.round()).abs() < 1e-6 && *step >= 0.0 {
            true => short(*step),
            false => String::new(),
        };
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(INK.mix(0.25))
            .axis_style(INK.mix(0.5))
            .label_style(("sans-serif", 14, &INK))
            .x_desc("step")
            .x_labels(6)
            .y_labels(6)
            .x_label_formatter(&whole)
            .y_label_formatter(&|&value| short(if value.abs() < zero_below { 0.0 } else { value }))
            .draw()
            .map_err(Error::failed)?;
        let line = LineSeries::new(points.iter().copied(), LINE.filled().stroke_width(2));
        let line = line.point_size(if points.len() <= 40 { 2 } else { 0 });
        chart.draw_series(line).map_err(Error::failed)?;
        area.present().map_err(Error::failed)?;
    }
    // Inside HTML the namespace is implied, and the page then names no address at all.
    Ok(svg.replacen(r#" xmlns="http://www.w3.org/2000/svg""#, "", 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(values: [f64; 2]) -> Vec<f64> {
        let mut curve = Curve::default();
        (1..).zip(values).for_each(|(step, value)| curve.add(step, value));
        svg(&curve).unwrap().lines().filter_map(|line| line.parse().ok()).collect()
    }

    #[test]
    fn the_tick_at_zero_reads_zero_and_small_values_keep_their_ticks() {
        for thousandths in 1..100 {
            let labels = labels([-0.001 * f64::from(thousandths), 0.017]);
            assert!(labels.contains(&0.0), "{labels:?}");
        }
        for values in [[-2e-12, 3e-12], [1e-14, 1.0]] {
            let labels = labels(values);
            assert!(labels.iter().any(|&label| label > 0.0 && label < 1e-10), "{labels:?}");
        }
    }
}
