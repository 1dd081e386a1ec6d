use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use html_escape::encode_double_quoted_attribute as escape;
use serde::{Deserialize, Serialize};

use super::curve::Curve;
use super::{Image, LogDir, LogStart, Logger, chart};
use crate::base::json::{as_plain_text, flatten};
use crate::base::notice::warn;
use crate::{Metrics, Result, files};

const REFRESH: Duration = Duration::from_secs(10);
/// Each checkpoint holds the curves, so their number is bounded.
const MAX_CURVES: usize = 200;
const DATA_START: &str = r#"<script type="application/json" id="nilas-report-1">"#;
const DATA_END: &str = "</script>";

/// Writes `report.html`: one file, with no scripts to run, that shows each metric's curve, the
/// latest of each picture and the hyperparameters. It is rewritten as the run goes, at most every
/// ten seconds, and a browser that shows it reloads.
///
/// Beyond 500 points, a curve shows the means of neighbours. Only the first 200 metrics get one.
#[derive(Clone, Debug)]
pub struct HtmlReport {
    location: LogDir,
    folder: PathBuf,
    settings: Vec<(String, String)>,
    record: Record,
    written: Option<Instant>,
    has_warned: bool,
}

/// What the page shows. The page carries it too, so that a later run in its folder can go on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Record {
    /// The latest epoch and step.
    position: (u64, u64),
    curves: BTreeMap<String, Curve>,
    /// Each with its step, as PNG in base64.
    pictures: BTreeMap<String, (u64, String)>,
}

impl HtmlReport {
    /// Writes in this folder.
    pub fn new(location: impl Into<LogDir>) -> Self {
        Self {
            location: location.into(),
            folder: PathBuf::new(),
            settings: Vec::new(),
            record: Record::default(),
            written: None,
            has_warned: false,
        }
    }

    fn path(&self) -> PathBuf {
        self.folder.join("report.html")
    }

    fn refresh(&mut self) -> Result<()> {
        if self.written.is_some_and(|written| written.elapsed() < REFRESH) {
            return Ok(());
        }
        self.written = Some(Instant::now());
        self.write(true)
    }

    fn write(&self, running: bool) -> Result<()> {
        let folder = self.folder.to_string_lossy();
        let title = escape(&folder);
        let (epoch, step) = self.record.position;
        let (reload, state) = match running {
            true => (
                format!(r#"<meta http-equiv="refresh" content="{}">"#, REFRESH.as_secs()),
                "Running",
            ),
            false => (String::new(), "Ended"),
        };
        let mut page = format!(
            "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">{reload}\
             <meta name=\"viewport\" content=\"width=device-width\"><title>{title}</title>\n\
             <style>{}</style>\n<h1>{title}</h1><p>{state} at epoch {epoch}, step {step}.</p>\n<main>",
            include_str!("report.css")
        );
        for (name, curve) in &self.record.curves {
            let gaps = match curve.non_finite {
                0 => String::new(),
                count => format!(" <em>{count} not finite</em>"),
            };
            let name = escape(name);
            let latest = escape(&curve.latest);
            let svg = chart::svg(curve)?;
            page += &format!(
                "<figure><figcaption><b>{name}</b>{gaps}<span>{latest}</span></figcaption>{svg}</figure>\n"
            );
        }
        page += "</main>";
        if self.record.curves.len() >= MAX_CURVES {
            page += &format!("<p>Only the first {MAX_CURVES} metrics are drawn.</p>");
        }
        for (name, (step, png)) in &self.record.pictures {
            let name = escape(name);
            let png = escape(png);
            page += &format!(
                "<figure class=\"picture\"><figcaption><b>{name}</b><span>step {step}</span></figcaption>\
                 <img alt=\"{name}\" src=\"data:image/png;base64,{png}\"></figure>\n"
            );
        }
        if !self.settings.is_empty() {
            let row = |(name, value): &(String, String)| {
                format!("<div><dt>{}</dt><dd>{}</dd></div>", escape(name), escape(value))
            };
            page += &format!(
                "<h2>Hyperparameters</h2><dl>{}</dl>\n",
                self.settings.iter().map(row).collect::<String>()
            );
        }
        let data = serde_json::to_string(&self.record)?.replace('<', "\\u003c");
        files::write(
            &self.path(),
            format!("{page}{DATA_START}{data}{DATA_END}</html>\n").as_bytes(),
        )
    }
}

impl Logger for HtmlReport {
    fn location(&self) -> Option<&LogDir> {
        Some(&self.location)
    }

    fn open(&mut self, start: &LogStart) -> Result<()> {
        let row = |(name, value)| (name, as_plain_text(value));
        self.settings = flatten(start.hyperparameters).into_iter().map(row).collect();
        self.folder = start.folder.to_owned();
        self.written = None;
        let page = std::fs::read_to_string(self.path()).unwrap_or_default();
        let data = page.rsplit_once(DATA_START).and_then(|(_, rest)| rest.split_once(DATA_END));
        self.record =
            data.and_then(|(data, _)| serde_json::from_str(data).ok()).unwrap_or_default();
        Ok(())
    }

    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()> {
        self.record.position = (epoch, step);
        for (name, value) in metrics {
            let curves = &mut self.record.curves;
            if curves.len() < MAX_CURVES || curves.contains_key(name) {
                curves.entry(name.clone()).or_default().add(step, *value);
            } else if !std::mem::replace(&mut self.has_warned, true) {
                warn(format!(
                    "report.html draws only the first {MAX_CURVES} metrics, and not {name:?}"
                ));
            }
        }
        self.refresh()
    }

    fn log_image(&mut self, step: u64, name: &str, image: &Image) -> Result<()> {
        self.record.pictures.insert(name.to_owned(), (step, BASE64_STANDARD.encode(image.png())));
        self.refresh()
    }

    fn name(&self) -> &'static str {
        "report"
    }

    fn mark(&mut self) -> Result<serde_json::Value> {
        Ok(serde_json::to_value((self.record.position, &self.record.curves))?)
    }

    fn rewind(&mut self, mark: serde_json::Value) -> Result<()> {
        (self.record.position, self.record.curves) = serde_json::from_value(mark)?;
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        self.write(false)
    }
}
