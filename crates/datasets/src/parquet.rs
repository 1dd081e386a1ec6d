use std::fs::File;
use std::path::Path;

use nilas_core::internal::guarded;
use nilas_core::{Error, Result};
use nilas_data::{Records, ShardFiles, Shards};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::serialized_reader::ReadOptionsBuilder;
use parquet::record::Field;
use parquet::record::reader::RowIter;

/// Parquet files, whose records are their rows.
#[derive(Clone, Debug)]
pub struct Parquet(ShardFiles);

impl Parquet {
    /// The files at `paths`. A folder stands for its `.parquet` files.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let rows = |path: &Path| Ok(group_sizes(path)?.iter().sum());
        ShardFiles::find(paths, &["parquet"])?.measured_by(rows).map(Self)
    }
}

/// Runs `read`. The Parquet reader panics on some damaged files.
fn reading<T>(path: &Path, read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    guarded(|| read().map_err(Error::invalid)).map_err(|cause| Error::reading(path, cause))
}

/// The rows in each row group.
fn group_sizes(path: &Path) -> Result<Vec<u64>> {
    reading(path, || {
        let reader = SerializedFileReader::new(File::open(path)?)?;
        reader
            .metadata()
            .row_groups()
            .iter()
            .map(|group| Ok(group.num_rows().try_into()?))
            .collect()
    })
}

impl Shards for Parquet {
    type Record = Row;

    fn files(&self) -> &ShardFiles {
        &self.0
    }

    fn open(&self, file: &Path, offset: u64) -> Result<Records<Row>> {
        let (mut first_group, mut next) = (0, 0);
        for size in group_sizes(file)? {
            if next + size > offset {
                break;
            }
            (first_group, next) = (first_group + 1, next + size);
        }
        let is_wanted = Box::new(move |_: &_, group: usize| group >= first_group);
        let options = ReadOptionsBuilder::new().with_predicate(is_wanted).build();
        let reader =
            reading(file, || SerializedFileReader::new_with_options(File::open(file)?, options))?;
        let mut rows = RowIter::from_file_into(Box::new(reader));
        let file = file.to_owned();
        let mut next_row = move || {
            while let Some(row) = reading(&file, || rows.next().transpose())? {
                next += 1;
                if next > offset {
                    return Ok(Some((next - 1, Row(row))));
                }
            }
            Ok(None)
        };
        Ok(Box::new(std::iter::from_fn(move || next_row().transpose())))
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
