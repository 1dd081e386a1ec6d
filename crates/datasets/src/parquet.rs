use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use nilas_core::{Error, Result};
use nilas_data::{Records, ShardFiles, Shards};
use parquet::record::Field;

use crate::parquet_file::ParquetFile;

/// How many files' footers are kept, so that they needn't be parsed for each row group.
const KEPT_FOOTERS: usize = 128;

/// Parquet files, whose records are their rows.
#[derive(Clone, Debug)]
pub struct Parquet {
    files: ShardFiles,
    /// The files that were opened last, with the latest one first.
    opened: Arc<Mutex<VecDeque<Arc<ParquetFile>>>>,
}

impl Parquet {
    /// The files at `paths`. A folder stands for the `.parquet` files in it and its subfolders.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let rows = |path: &Path| Ok(ParquetFile::open(path)?.rows());
        let files = ShardFiles::find(paths, &["parquet"])?.measured_by(rows)?;
        Ok(Self { files, opened: Arc::default() })
    }

    fn file(&self, path: &Path) -> Result<Arc<ParquetFile>> {
        let opened = || self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        let known = opened().iter().find(|file| file.path() == path).cloned();
        if let Some(file) = known.filter(|file| file.is_unchanged()) {
            return Ok(file);
        }
        let file = Arc::new(ParquetFile::open(path)?);
        let mut opened = opened();
        opened.push_front(Arc::clone(&file));
        opened.truncate(KEPT_FOOTERS);
        Ok(file)
    }
}

impl Shards for Parquet {
    type Record = Row;

    fn files(&self) -> &ShardFiles {
        &self.files
    }

    fn open(&self, file: &Path, offset: u64) -> Result<Records<Row>> {
        let rows = (offset..).zip(self.file(file)?.rows_from(offset));
        Ok(Box::new(rows.map(|(number, row)| Ok((number, Row(row?))))))
    }

    fn seek_points(&self, file: &Path) -> Result<Option<Vec<u64>>> {
        Ok(Some(self.file(file)?.group_starts().to_vec()))
    }

    fn describe(&self, file: &Path, offset: u64) -> String {
        format!("{}, row {offset}", file.display())
    }
}

/// A row of a [`Parquet`] file. A column within a struct is named with dots, as `image.bytes` is in
/// Hugging Face's datasets. A null, or a value of another type, is an error.
#[derive(Clone, Debug)]
pub struct Row(parquet::record::Row);

impl Row {
    /// The names of its columns.
    pub fn columns(&self) -> Vec<String> {
        columns(&self.0)
    }

    /// Whether the column has no value in this row.
    pub fn is_null(&self, column: &str) -> Result<bool> {
        self.get(column, "anything", |field| Some(matches!(field, Field::Null)))
    }

    /// A string.
    pub fn text(&self, column: &str) -> Result<&str> {
        self.get(column, "text", |field| match field {
            Field::Str(text) => Some(text.as_str()),
            _ => None,
        })
    }

    /// Binary data, such as a picture's file.
    pub fn bytes(&self, column: &str) -> Result<&[u8]> {
        self.get(column, "bytes", |field| match field {
            Field::Bytes(bytes) => Some(bytes.data()),
            _ => None,
        })
    }

    /// An integer of any width, or a Boolean as 0 or 1.
    pub fn integer(&self, column: &str) -> Result<i64> {
        self.get(column, "an integer", integer)
    }

    /// A number of any type.
    pub fn float(&self, column: &str) -> Result<f64> {
        self.get(column, "a number", float)
    }

    /// A list of integers, such as tokens.
    pub fn integers(&self, column: &str) -> Result<Vec<i64>> {
        self.get(column, "a list of integers", |field| list(field, integer))
    }

    /// A list of numbers.
    pub fn floats(&self, column: &str) -> Result<Vec<f64>> {
        self.get(column, "a list of numbers", |field| list(field, float))
    }

    fn get<'a, T>(
        &'a self,
        column: &str,
        kind: &str,
        convert: impl Fn(&'a Field) -> Option<T>,
    ) -> Result<T> {
        let field = find(&self.0, column).ok_or_else(|| {
            let names: Vec<_> = self.0.get_column_iter().map(|(name, _)| name).collect();
            Error::invalid(format!("there is no column {column:?}; there are {names:?}"))
        })?;
        convert(field).ok_or_else(|| {
            let value: String = field.to_string().chars().take(60).collect();
            Error::invalid(format!("the column {column:?} has {value}, not {kind}"))
        })
    }
}

fn columns(row: &parquet::record::Row) -> Vec<String> {
    let within = |(name, field): (&String, &Field)| match field {
        Field::Group(inner) => columns(inner).iter().map(|own| format!("{name}.{own}")).collect(),
        _ => vec![name.clone()],
    };
    row.get_column_iter().flat_map(within).collect()
}

fn find<'a>(row: &'a parquet::record::Row, column: &str) -> Option<&'a Field> {
    row.get_column_iter().find_map(|(name, field)| {
        match (column.strip_prefix(name.as_str())?, field) {
            ("", _) => Some(field),
            (rest, Field::Group(inner)) => find(inner, rest.strip_prefix('.')?),
            (rest, Field::Null) => rest.starts_with('.').then_some(field),
            _ => None,
        }
    })
}

fn integer(field: &Field) -> Option<i64> {
    Some(match *field {
        Field::Bool(value) => value.into(),
        Field::Byte(value) => value.into(),
        Field::Short(value) => value.into(),
        Field::Int(value) => value.into(),
        Field::Long(value) => value,
        Field::UByte(value) => value.into(),
        Field::UShort(value) => value.into(),
        Field::UInt(value) => value.into(),
        Field::ULong(value) => value.try_into().ok()?,
        _ => return None,
    })
}

fn float(field: &Field) -> Option<f64> {
    match *field {
        Field::Float16(value) => Some(value.into()),
        Field::Float(value) => Some(value.into()),
        Field::Double(value) => Some(value),
        _ => integer(field).map(|value| value as f64),
    }
}

fn list<T>(field: &Field, element: fn(&Field) -> Option<T>) -> Option<Vec<T>> {
    let Field::ListInternal(list) = field else { return None };
    list.elements().iter().map(element).collect()
}
