//! The parts that the reports share.

use base64::prelude::{BASE64_STANDARD, Engine};
use html_escape::encode_double_quoted_attribute as escape;
use nilas_trainer::core::Image;
use plotters::style::RGBColor;

const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;max-width:1000px;margin:24px auto;padding:0 20px;color:#1c2229;background:#fff}\
    table{border-collapse:collapse;font-variant-numeric:tabular-nums}td,th{padding:3px 12px;text-align:right;border-bottom:1px solid #dfe3e8}\
    tr>:first-child{text-align:left}tfoot{font-weight:600}svg,img{max-width:100%;height:auto;vertical-align:top}li{color:#4a535e}";

/// A page up to its first section. All three are plain text.
pub fn start(title: &str, about: &str, notes: &[String]) -> String {
    let title = escape(title);
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\
         <title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1><p>{}</p><ul>{}</ul>\n",
        escape(about),
        String::from_iter(notes.iter().map(|note| format!("<li>{}</li>", escape(note))))
    )
}

/// It stands above the charts, since inside one it would hide part of a curve.
pub fn legend<'a>(lines: impl IntoIterator<Item = (&'a str, RGBColor)>) -> String {
    let entry = |(name, RGBColor(red, green, blue))| {
        format!("<b style=\"color: rgb({red} {green} {blue})\">━━</b> {name} &emsp;")
    };
    lines.into_iter().map(entry).collect()
}

/// A table's row.
pub fn cells(tag: &str, texts: impl IntoIterator<Item = String>) -> String {
    format!(
        "<tr>{}</tr>",
        String::from_iter(texts.into_iter().map(|text| format!("<{tag}>{text}</{tag}>")))
    )
}

pub fn picture(alt: &str, image: &Image) -> String {
    format!(
        "<img alt=\"{alt}\" src=\"data:image/png;base64,{}\">",
        BASE64_STANDARD.encode(image.png())
    )
}
