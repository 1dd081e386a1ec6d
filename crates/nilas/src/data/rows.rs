//! CSV and JSON Lines files, which are held in memory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use nilas_trainer::core::ensure;
use nilas_trainer::core::files::read_text;
use nilas_trainer::prelude::{Error, Result, Rng};
use serde_json::{Map, Value};

use super::Table;
use super::record::{Field, Record};

pub struct Rows {
    path: PathBuf,
    /// Each has its line's number. A cell of a CSV file is a string.
    rows: Vec<(u64, Map<String, Value>)>,
    hash: u64,
}

impl Rows {
    pub fn open(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let rows = match &super::extension(path)[..] {
            "jsonl" => json_lines(&text),
            "tsv" => delimited(&text, b'\t'),
            _ => delimited(&text, b','),
        };
        let rows = rows.map_err(|cause| Error::reading(path, cause))?;
        Ok(Self { path: path.into(), rows, hash: xxhash_rust::xxh3::xxh3_64(text.as_bytes()) })
    }

    /// The sorted names in the first of these columns that it has, unless that holds any number.
    pub fn class_names(&self, candidates: &[String]) -> Vec<String> {
        let has =
            |column: &&String| self.rows.first().is_some_and(|(_, row)| row.contains_key(*column));
        let Some(column) = candidates.iter().find(has) else { return Vec::new() };
        let cells = self.rows.iter().filter_map(|(_, row)| row.get(column));
        let names: Option<BTreeSet<_>> = cells.map(|cell| cell.as_str().map(str::trim)).collect();
        let has_no_numbers = |names: &BTreeSet<&str>| {
            names.iter().all(|name| serde_json::from_str::<Value>(name).is_err())
        };
        let names = names.filter(has_no_numbers).into_iter().flatten();
        names.filter(|name| !name.is_empty()).map(String::from).collect()
    }
}

fn json_lines(text: &str) -> Result<Vec<(u64, Map<String, Value>)>> {
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let parse = |(number, line)| match serde_json::from_str::<Map<_, _>>(line) {
        Ok(row) => Ok((number, row)),
        Err(cause) => Err(Error::invalid(format!(
            "line {number} isn't a JSON object, from column {} on. JSON has no NaN",
            cause.column()
        ))),
    };
    lines.map(parse).collect()
}

fn delimited(text: &str, delimiter: u8) -> Result<Vec<(u64, Map<String, Value>)>> {
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .trim(csv::Trim::Headers)
        .from_reader(text.as_bytes());
    let names = reader.headers().map_err(Error::invalid)?.clone();
    let is_repeated =
        |name: &&str| !name.is_empty() && names.iter().filter(|own| own == name).count() > 1;
    if let Some(name) = names.iter().find(is_repeated) {
        return Err(Error::invalid(format!("it has two columns named {name:?}")));
    }
    ensure!(
        names.len() != 1 || !names[0].contains([';', '\t', ',']),
        "its header is the one column {:?}. Separate columns with commas in a .csv file, and with tabs in a .tsv file",
        &names[0]
    );
    let (mut rows, mut record) = (Vec::new(), csv::StringRecord::new());
    while reader.read_record(&mut record).map_err(Error::invalid)? {
        let (line, start) = record.position().map_or((0, 0), |place| (place.line(), place.byte()));
        // A quote that is left open takes the following rows into its cell.
        let quotes = text[start as usize..reader.position().byte() as usize].matches('"').count();
        let has_rows = |cell: &str| {
            cell.split_once('\n').is_some_and(|(_, rest)| {
                quotes % 2 == 1 || (delimiter == b'\t' && rest.contains('\t'))
            })
        };
        ensure!(!record.iter().any(has_rows), "line {line} opens a quote that it doesn't close");
        // Spreadsheets save empty rows as lines of delimiters. With one column, such a row is an empty text.
        if names.len() == 1 || record.iter().any(|cell| !cell.trim().is_empty()) {
            let cells =
                names.iter().zip(&record).map(|(name, cell)| (name.to_owned(), cell.into()));
            rows.push((line, cells.collect()));
        }
    }
    Ok(rows)
}

impl Table for Rows {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn fingerprint(&self) -> Result<Option<u64>> {
        Ok(Some(self.hash))
    }

    fn record(&self, index: usize, _: &mut Rng) -> Result<Box<dyn Record + '_>> {
        Ok(Box::new(Line(self, index)))
    }
}

struct Line<'a>(&'a Rows, usize);

impl Record for Line<'_> {
    fn columns(&self) -> Vec<String> {
        self.0.rows[self.1].1.keys().cloned().collect()
    }

    fn field(&self, column: &str) -> Result<Field> {
        Field::from_json(self.0.rows[self.1].1.get(column).unwrap_or(&Value::Null))
    }

    fn place(&self) -> Option<String> {
        Some(format!("{}, line {}", self.0.path.display(), self.0.rows[self.1].0))
    }
}
