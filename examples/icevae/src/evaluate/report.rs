//! An evaluation's files: `report.html`, `evaluation.json` and `daily.csv`.

use std::path::Path;

use html_escape::encode_double_quoted_attribute as escape;
use nilas_models::Date;
use nilas_trainer::core::{Error, Result, files};
use plotters::prelude::*;
use serde_json::{Value, json};

use super::{Evaluation, Scores};
use crate::figure::{self, Row, Scale, short};
use crate::html::{self, cells, picture};

const FORMAT_VERSION: u64 = 2;
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const SOURCES: [(&str, RGBColor); 3] =
    [("model", RGBColor(22, 104, 184)), ("climatology", RGBColor(214, 122, 30)), ("truth", BLACK)];

type Measure = fn(&[Scores; 2]) -> f64;

/// Each with its key. Those from the fifth on are areas, which only concentration has.
const MEASURES: [(&str, Measure); 9] = [
    ("mae", |both| both[0].errors.mae()),
    ("climatology_mae", |both| both[1].errors.mae()),
    ("rmse", |both| both[0].errors.rmse()),
    ("climatology_rmse", |both| both[1].errors.rmse()),
    ("iiee", |both| both[0].iiee),
    ("climatology_iiee", |both| both[1].iiee),
    ("extent", |both| both[0].extent),
    ("climatology_extent", |both| both[1].extent),
    ("true_extent", |both| both[0].true_extent),
];

pub(super) fn write(evaluation: &Evaluation, out: &Path) -> Result<()> {
    let measures = evaluation.measures();
    let dates = evaluation.series.dates();
    let mut csv =
        format!("date,{}\n", Vec::from_iter(measures.iter().map(|(key, _)| *key)).join(","));
    for (date, day) in dates.iter().zip(&evaluation.daily) {
        let cell = |value: f64| if value.is_nan() { String::new() } else { value.to_string() };
        let cells = Vec::from_iter(measures.iter().map(|(_, measure)| cell(measure(day))));
        csv += &format!("{date},{}\n", cells.join(","));
    }
    files::write(&out.join("daily.csv"), csv.as_bytes())?;

    let keyed = |days: usize, scores: &[Scores; 2]| {
        Value::from_iter(
            measures
                .iter()
                .map(|(key, measure)| (*key, json!(measure(scores))))
                .chain([("days", json!(days))]),
        )
    };
    let variables = evaluation.series.variables().iter().zip(&evaluation.of_variables);
    let compared = evaluation.days_with_climatology();
    let summary = json!({
        "format_version": FORMAT_VERSION,
        "first_date": dates[0],
        "last_date": dates[dates.len() - 1],
        "variable": evaluation.series.variables()[evaluation.channel].name,
        "area_units": if evaluation.has_areas { "km2" } else { "cells" },
        "overall": keyed(dates.len(), &Scores::total(&evaluation.daily)),
        "days_with_climatology": keyed(compared.len(), &Scores::total(&compared)),
        "months": Value::from_iter(evaluation.months().map(|(month, days, scores)| (month, keyed(days, &scores)))),
        "variables": Value::from_iter(variables.map(|(variable, errors)| json!({ "name": variable.name, "mae": errors.mae(), "rmse": errors.rmse() }))),
        "notes": evaluation.notes,
    });
    files::write(&out.join("evaluation.json"), format!("{summary:#}\n").as_bytes())?;
    files::write(&out.join("report.html"), evaluation.page()?.as_bytes())
}

impl Evaluation {
    fn measures(&self) -> &'static [(&'static str, Measure)] {
        &MEASURES[..if self.series.concentration().is_some() { 9 } else { 4 }]
    }

    /// Those that have days, each over all years.
    fn months(&self) -> impl Iterator<Item = (&'static str, usize, [Scores; 2])> {
        (1..).zip(MONTHS).filter_map(|(number, name)| {
            let days = self
                .series
                .dates()
                .iter()
                .zip(&self.daily)
                .filter(|(date, _)| date.month() == number);
            let days: Vec<_> = days.map(|(_, day)| *day).collect();
            (!days.is_empty()).then(|| (name, days.len(), Scores::total(&days)))
        })
    }

    /// The units that the measure at this place is shown in, and how many of its own make one.
    fn units(&self, measure: usize) -> (&'static str, f64) {
        match (measure, self.series.concentration(), self.has_areas) {
            (..4, None, _) => ("the file's units", 1.0),
            (..4, ..) => ("fraction", 1.0),
            (_, _, true) => ("million km²", 1e6),
            _ => ("cells", 1.0),
        }
    }

    fn page(&self) -> Result<String> {
        let dates = self.series.dates();
        let variable = &self.series.variables()[self.channel];
        let measures = self.measures();
        let [rows, columns] = self.series.size();
        let about = format!(
            "{} days of {rows} × {columns} cells, from {} to {}.",
            dates.len(),
            dates[0],
            dates[dates.len() - 1]
        );
        let mut page = html::start(&format!("IceVAE on {}", variable.name), &about, &self.notes);
        page += "<h2>By month</h2><table>";
        let groups = [("MAE", 0..2), ("RMSE", 2..4), ("Ice-edge error", 4..6), ("Extent", 6..9)];
        let groups = || groups.iter().filter(|(_, places)| places.end <= measures.len());
        page += "<thead><tr><th></th><th></th>";
        page.extend(groups().map(|(title, places)| {
            format!("<th colspan=\"{}\">{title}, {}</th>", places.len(), self.units(places.start).0)
        }));
        let sources = groups().flat_map(|(_, places)| {
            SOURCES.iter().take(places.len()).map(|(source, _)| source.to_string())
        });
        page += &format!(
            "</tr>{}</thead>",
            cells("th", ["Month".into(), "Days".into()].into_iter().chain(sources))
        );
        let row = |(title, days, scores): (&str, usize, [Scores; 2])| {
            let figure = |(place, (_, measure)): (usize, &(_, Measure))| match self.units(place) {
                _ if measure(&scores).is_nan() => "–".into(),
                ("fraction", _) => format!("{:.4}", measure(&scores)),
                (_, 1.0) => short(measure(&scores)),
                (_, unit) => format!("{:.3}", measure(&scores) / unit),
            };
            cells(
                "td",
                [title.to_owned(), days.to_string()]
                    .into_iter()
                    .chain(measures.iter().enumerate().map(figure)),
            )
        };
        page.extend(self.months().map(row));
        page += &format!(
            "<tfoot>{}</tfoot></table>\n<h2>By day</h2>",
            row(("All", dates.len(), Scores::total(&self.daily)))
        );
        page += &html::legend(SOURCES);
        for (title, places) in groups().filter(|(title, _)| *title != "RMSE") {
            page += &self.chart(title, places.clone()).map_err(Error::failed)?;
        }
        page += &format!("\n<h2>Maps</h2>{}", self.maps()?);
        if self.series.channels() > 1 {
            page += &format!(
                "\n<h2>All variables, in their own units</h2><table>{}",
                cells("th", ["Variable", "MAE", "RMSE"].map(String::from))
            );
            let variables = self.series.variables().iter().zip(&self.of_variables);
            page.extend(variables.map(|(variable, errors)| {
                cells(
                    "td",
                    [
                        escape(&variable.name).into_owned(),
                        short(errors.mae()),
                        short(errors.rmse()),
                    ],
                )
            }));
            page += "</table>";
        }
        Ok(page + "</html>\n")
    }

    fn maps(&self) -> Result<String> {
        let variable = &self.series.variables()[self.channel];
        let dates = self.series.dates();
        let days: Vec<_> = self
            .notable
            .iter()
            .flatten()
            .map(|(_, row)| Row { caption: row.caption.clone(), maps: row.maps.clone() })
            .collect();
        let means = self.of_cells.mapv(|(sum, days)| sum / days as f32);
        let [.., error] = Scale::comparison(variable);
        let most = means.iter().fold(f32::MIN_POSITIVE, |most, mean| most.max(*mean));
        let scale = Scale {
            title: "Mean absolute error".into(),
            gradient: colorous::ORANGE_RED,
            ends: [0.0, most],
            ..error
        };
        let overall = Row {
            caption: format!("{} to {}", dates[0], dates[dates.len() - 1]),
            maps: vec![means],
        };
        Ok(picture(
            "Truth, reconstruction and error",
            &figure::draw(&Scale::comparison(variable), &days)?,
        ) + &picture("Each cell's mean error", &figure::draw(&[scale], &[overall])?))
    }

    /// The measures at these places, day by day, as SVG. A line breaks at a gap.
    fn chart(
        &self,
        title: &str,
        places: std::ops::Range<usize>,
    ) -> std::result::Result<String, Box<dyn std::error::Error>> {
        let dates = self.series.dates();
        let (units, unit) = self.units(places.start);
        let mut svg = String::new();
        let point = |measure: Measure, index: usize| {
            (dates[index].days_since(dates[0]), measure(&self.daily[index]) / unit)
        };
        let values =
            MEASURES[places.clone()].iter().flat_map(|(_, measure)| self.daily.iter().map(measure));
        let last = dates[dates.len() - 1].days_since(dates[0]).max(1);
        let most = values.fold(1e-9, f64::max) / unit;
        {
            let area = SVGBackend::with_string(&mut svg, (1000, 260)).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(10)
                .margin_right(40)
                .x_label_area_size(28)
                .y_label_area_size(70)
                .build_cartesian_2d(0..last, 0.0..1.1 * most)?;
            let date =
                |days: &i64| dates[0].plus(*days).as_ref().map(Date::to_string).unwrap_or_default();
            let mut mesh = chart.configure_mesh();
            // Asked for no light lines on an axis of whole numbers, plotters overflows.
            mesh.x_labels(8)
                .y_labels(6)
                .max_light_lines(1)
                .light_line_style(TRANSPARENT)
                .bold_line_style(RGBColor(223, 227, 232))
                .label_style(("sans-serif", 15));
            mesh.x_label_formatter(&date)
                .y_label_formatter(&|value| short(*value))
                .y_desc(format!("{title}, {units}"))
                .draw()?;
            for ((_, measure), (_, colour)) in MEASURES[places].iter().zip(SOURCES) {
                for run in self.series.unbroken_runs() {
                    let points = run
                        .clone()
                        .map(|index| point(*measure, index))
                        .filter(|(_, value)| value.is_finite());
                    chart.draw_series(
                        LineSeries::new(points, colour).point_size(u32::from(run.len() == 1)),
                    )?;
                }
            }
        }
        Ok(svg)
    }
}
