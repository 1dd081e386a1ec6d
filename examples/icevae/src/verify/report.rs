//! A verification's files: `report.html` and `verification.json`.

use std::path::Path;

use ndarray::{Array2, Array3, Axis};
use nilas_trainer::core::{Error, Result, files};
use plotters::prelude::*;
use serde_json::{Value, json};

use super::{Example, Scores, Verification};
use crate::figure::{self, Row, Scale, short};
use crate::html::{self, cells, picture};

const FORMAT_VERSION: u64 = 1;
/// Of the methods, and then of the spread.
const COLOURS: [RGBColor; 5] = [
    RGBColor(22, 104, 184),
    BLACK,
    RGBColor(34, 139, 84),
    RGBColor(214, 122, 30),
    RGBColor(170, 80, 190),
];

type Measure = fn(&Scores) -> Option<f64>;
type Line = (Vec<(usize, f64)>, RGBColor);

const MEASURES: [(&str, Measure); 5] = [
    ("RMSE", |scores| Some(scores.rmse)),
    ("CRPS", |scores| Some(scores.crps)),
    ("Bias", |scores| Some(scores.bias)),
    ("Brier score", |scores| scores.brier),
    ("Ice-edge error", |scores| scores.iiee),
];

pub(super) fn write(verification: &Verification, out: &Path) -> Result<()> {
    let by_method = |lead, region| {
        let methods = verification.methods.iter().enumerate();
        Value::from_iter(
            methods
                .map(|(method, (key, _))| (*key, json!(verification.scores(lead, region, method)))),
        )
    };
    let lead = |lead: usize| {
        let regions = verification.regions.names.iter().enumerate();
        json!({
            "lead": lead + 1,
            "forecasts": verification.counts[lead],
            "overall": by_method(lead, None),
            "regions": Value::from_iter(regions.map(|(region, name)| (name, by_method(lead, Some(region))))),
        })
    };
    let summary = json!({
        "format_version": FORMAT_VERSION,
        "first_date": verification.span[0],
        "last_date": verification.span[1],
        "variable": verification.record.variable().name,
        "step": verification.record.series.step().unit(),
        "members": verification.members,
        "area_units": if verification.has_areas { "km2" } else { "cells" },
        "leads": Value::from_iter(verification.leads().map(lead)),
        "notes": verification.notes,
    });
    files::write(&out.join("verification.json"), format!("{summary:#}\n").as_bytes())?;
    files::write(&out.join("report.html"), verification.page()?.as_bytes())
}

fn figure(value: f64) -> String {
    match value.abs() {
        ..0.1 => format!("{value:.5}"),
        size if size.is_finite() => short(value),
        _ => "–".into(),
    }
}

/// The end of a colour scale. A few cells, such as those of lakes, would otherwise leave the rest pale.
fn largest(cells: &Array2<f32>) -> f32 {
    let mut sizes: Vec<_> =
        cells.iter().map(|cell| cell.abs()).filter(|size| *size > 0.0).collect();
    sizes.sort_unstable_by(f32::total_cmp);
    sizes.get(sizes.len() * 99 / 100).copied().unwrap_or(f32::MIN_POSITIVE)
}

impl Verification<'_> {
    fn page(&self) -> Result<String> {
        let [rows, columns] = self.record.series.size();
        let about = format!(
            "Ensembles of {} members on {rows} × {columns} cells, scored from {} to {}.",
            self.members, self.span[0], self.span[1]
        );
        let mut page = html::start(
            &format!("Forecasts of {}", self.record.variable().name),
            &about,
            &self.notes,
        );
        page += "<h2>By lead</h2><p>";
        let names = self.methods.iter().map(|(_, name)| *name).zip(COLOURS);
        page += &html::legend(names.chain([("Spread of the forecast", COLOURS[4])]));
        page += "</p>";
        let line = |method: usize, measure: &dyn Fn(&Scores) -> Option<f64>| -> Option<Vec<_>> {
            self.leads()
                .map(|lead| Some((lead + 1, measure(&self.scores(lead, None, method))?)))
                .collect()
        };
        let mut table = cells(
            "th",
            [self.axis()].into_iter().chain(self.leads().map(|lead| (lead + 1).to_string())),
        );
        let row = |title: &str, points: &[(usize, f64)]| {
            cells(
                "td",
                [title.to_owned()]
                    .into_iter()
                    .chain(points.iter().map(|(_, value)| figure(*value))),
            )
        };
        table += &row(
            "Forecasts scored",
            &Vec::from_iter(self.leads().map(|lead| (lead, self.counts[lead] as f64))),
        );
        for (title, measure) in MEASURES {
            let (title, unit) = match (title, self.has_areas) {
                ("Ice-edge error", true) => ("Ice-edge error, million km²", 1e6),
                ("Ice-edge error", false) => ("Ice-edge error, cells", 1.0),
                _ => (title, 1.0),
            };
            let of_method = |method| {
                Some((line(method, &|scores| Some(measure(scores)? / unit))?, COLOURS[method]))
            };
            let Some(lines) = (0..self.methods.len()).map(of_method).collect::<Option<Vec<_>>>()
            else {
                continue;
            };
            page += &self.chart(title, &lines).map_err(Error::failed)?;
            table += &cells("th", [title.to_owned()]);
            table.extend(
                self.methods.iter().zip(&lines).map(|((_, name), (points, _))| row(name, points)),
            );
        }
        let [error, spread, ratio] = [
            line(0, &|scores| Some(scores.rmse)),
            line(0, &|scores| Some(scores.spread)),
            line(0, &|scores| Some(scores.spread / scores.rmse)),
        ]
        .map(Option::unwrap_or_default);
        table += &(cells("th", ["Spread against error".to_owned()])
            + &row("Spread", &spread)
            + &row("Spread / RMSE", &ratio));
        page += &self
            .chart("RMSE and spread", &[(error, COLOURS[0]), (spread, COLOURS[4])])
            .map_err(Error::failed)?;
        page += &format!("<table>{table}</table>\n");
        if !self.regions.names.is_empty() {
            page += "<h2>By region</h2><p>Each figure is the forecast's, with the best of the other methods' in brackets.</p>";
            page.extend(
                MEASURES.into_iter().filter_map(|(title, measure)| self.by_region(title, measure)),
            );
        }
        Ok(format!("{page}\n<h2>Maps</h2>{}</html>\n", self.maps()?))
    }

    fn axis(&self) -> String {
        format!("Lead, {}s", self.record.series.step().unit())
    }

    fn by_region(&self, title: &str, measure: Measure) -> Option<String> {
        let units = match (title, self.has_areas) {
            ("Ice-edge error", true) => ", km²",
            ("Ice-edge error", false) => ", cells",
            _ => "",
        };
        let unit = self.record.series.step().unit();
        let heads = self.leads().map(|lead| format!("{unit} {}", lead + 1));
        let mut table = cells("th", [format!("{title}{units}")].into_iter().chain(heads));
        for (region, name) in self.regions.names.iter().enumerate() {
            let entry = |lead| {
                let value = |method| measure(&self.scores(lead, Some(region), method));
                let best = (1..self.methods.len())
                    .filter_map(value)
                    .min_by(|a, b| a.abs().total_cmp(&b.abs()))?;
                Some(format!("{} ({})", figure(value(0)?), figure(best)))
            };
            let entries: Vec<_> = self.leads().map(entry).collect::<Option<_>>()?;
            table += &cells("td", [name.clone()].into_iter().chain(entries));
        }
        Some(format!("<table>{table}</table><br>"))
    }

    fn maps(&self) -> Result<String> {
        let variable = self.record.variable();
        let [truth, _, error] = Scale::comparison(variable);
        let sizes = |title: &str, most: f32| Scale {
            title: title.into(),
            gradient: colorous::ORANGE_RED,
            ends: [0.0, most],
            ..error
        };
        let [own, persisted] =
            [0, 1].map(|method| self.of_cells.map(|sums| sums[method].rmse() as f32));
        let difference = &own - &persisted;
        let (most, widest) = (largest(&own).max(largest(&persisted)), largest(&difference));
        let scales = [
            sizes("RMSE of the forecast", most),
            sizes("RMSE of persistence", most),
            Scale { title: "The first less the second".into(), ends: [widest, -widest], ..error },
        ];
        let caption = format!("{} to {}, over all leads", self.span[0], self.span[1]);
        let row = Row { caption, maps: vec![own, persisted, difference] };
        let mut maps = picture("Each cell's error", &figure::draw(&scales, &[row])?);
        let Some(Example { caption, truth: observed, ensemble, lead }) = &self.example else {
            return Ok(maps);
        };
        let at_lead = |fields: Array3<f32>| fields.index_axis_move(Axis(0), *lead);
        let titled = |title: &str| Scale { title: title.into(), ..truth };
        let (mean, spread) = (at_lead(ensemble.mean()), at_lead(ensemble.spread()));
        let scales =
            [titled("Truth"), titled("Mean"), Scale { title: "Mean less truth".into(), ..error }];
        let row = Row::comparison(caption.clone(), observed.clone(), mean);
        maps += &picture("A forecast's mean beside the truth", &figure::draw(&scales, &[row])?);
        let mut scales = vec![titled("First member"), sizes("Spread", largest(&spread))];
        let mut fields =
            vec![at_lead(ensemble.members().index_axis(Axis(3), 0).to_owned()), spread];
        if variable.full_cover.is_some() {
            scales.push(Scale { units: "share of the members", ..titled("Probability of ice") });
            fields.push(at_lead(ensemble.probability_of_ice()));
        }
        let row = Row { caption: caption.clone(), maps: fields };
        Ok(maps + &picture("That forecast's ensemble", &figure::draw(&scales, &[row])?))
    }

    /// As SVG.
    fn chart(
        &self,
        title: &str,
        lines: &[Line],
    ) -> std::result::Result<String, Box<dyn std::error::Error>> {
        let values = || {
            lines
                .iter()
                .flat_map(|(points, _)| points)
                .map(|(_, value)| *value)
                .filter(|value| value.is_finite())
        };
        let [least, most] = [values().fold(0.0, f64::min), values().fold(1e-9, f64::max)];
        let margin = (most - least) / 10.0;
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (490, 280)).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(12)
                .x_label_area_size(44)
                .y_label_area_size(84)
                .build_cartesian_2d(
                    1..self.counts.len().max(2),
                    (if least < 0.0 { least - margin } else { 0.0 })..most + margin,
                )?;
            let mut mesh = chart.configure_mesh();
            // Asked for no light lines on an axis of whole numbers, plotters overflows.
            mesh.x_labels(12)
                .y_labels(6)
                .max_light_lines(1)
                .light_line_style(TRANSPARENT)
                .bold_line_style(RGBColor(223, 227, 232))
                .label_style(("sans-serif", 15));
            // plotters finds its ticks by adding steps, and so misses zero by a rounding error.
            let label = |&value: &f64| short(if value.abs() < 1e-9 * margin { 0.0 } else { value });
            mesh.y_label_formatter(&label).x_desc(self.axis()).y_desc(title).draw()?;
            for (points, colour) in lines {
                let points = points.iter().copied().filter(|(_, value)| value.is_finite());
                chart.draw_series(
                    LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3),
                )?;
            }
        }
        Ok(svg)
    }
}
