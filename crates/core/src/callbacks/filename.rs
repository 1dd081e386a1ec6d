//! Lightning's templates for checkpoint names, such as `{epoch:02d}-{val_loss:.2f}`.

use crate::{Error, Result};

/// Fills in the template. The result is one file name, whatever the metrics are called.
pub(super) fn render(
    template: &str,
    with_names: bool,
    value_of: impl Fn(&str) -> f64,
) -> Result<String> {
    let invalid =
        |problem: &str| Error::invalid(format!("the checkpoint filename {template:?} {problem}"));
    let mut name = String::new();
    let mut rest = template;
    while let Some((text, after)) = rest.split_once('{') {
        let (field, after) = after.split_once('}').ok_or_else(|| invalid("has a { without a }"))?;
        let (key, format) = field.rsplit_once(':').unwrap_or((field, ""));
        let value = number(value_of(key), format)
            .ok_or_else(|| invalid("has a format other than those like 02d and .2f"))?;
        name += &if with_names { format!("{text}{key}={value}") } else { format!("{text}{value}") };
        rest = after;
    }
    name += rest;
    if name.is_empty() {
        return Err(invalid("is empty"));
    }
    Ok(name.replace(|letter: char| letter.is_control() || "/\\".contains(letter), "_"))
}

fn number(value: f64, format: &str) -> Option<String> {
    let digits = |text: &str| {
        if text.is_empty() { Some(0) } else { text.parse::<u8>().ok().map(usize::from) }
    };
    if format.is_empty() {
        return Some(value.to_string());
    }
    let (width, places) = match format.strip_suffix('d') {
        Some(width) => (width, ""),
        None => format.strip_suffix('f')?.split_once('.')?,
    };
    let width = digits(width)?;
    let places = digits(places)?;
    Some(format!("{value:0width$.places$}"))
}
