//! One sample as its source holds it: a value for each named column.

use ndarray::{Array1, Array3, ArrayD, arr0};
use nilas_datasets::{Row, TarSample};
use nilas_trainer::prelude::{Error, Result};
use serde_json::Value;

#[derive(Clone, Debug)]
pub enum Field {
    Floats(ArrayD<f32>),
    Ints(ArrayD<i64>),
    Text(String),
    /// A picture's file.
    Bytes(Vec<u8>),
}

pub trait Record {
    fn columns(&self) -> Vec<String>;

    /// `column` is one of its columns.
    fn field(&self, column: &str) -> Result<Field>;

    /// Where it is, if the loader's own messages don't tell that.
    fn place(&self) -> Option<String> {
        None
    }
}

impl Field {
    /// A string is text. Numbers and Booleans, and lists of them that are nested evenly, are arrays.
    pub fn from_json(value: &Value) -> Result<Self> {
        if let Value::String(text) = value {
            return Ok(Self::Text(text.clone()));
        }
        let unusable = || {
            let start: String = value.to_string().chars().take(60).collect();
            Error::invalid(format!("{start} is neither text, a number nor an array of numbers"))
        };
        let (mut shape, mut level) = (Vec::new(), vec![value]);
        while let Some(len) = level.first().and_then(|first| first.as_array()).map(Vec::len) {
            let lists = level.iter().map(|item| item.as_array().filter(|list| list.len() == len));
            level = lists
                .collect::<Option<Vec<_>>>()
                .ok_or_else(unusable)?
                .into_iter()
                .flatten()
                .collect();
            shape.push(len);
        }
        let integer = |item: &&Value| item.as_i64().or(item.as_bool().map(i64::from));
        if let Some(integers) = level.iter().map(integer).collect() {
            return ArrayD::from_shape_vec(shape, integers).map(Self::Ints).map_err(Error::failed);
        }
        let floats = level.iter().map(|item| Some(item.as_f64()? as f32)).collect::<Option<_>>();
        ArrayD::from_shape_vec(shape, floats.ok_or_else(unusable)?)
            .map(Self::Floats)
            .map_err(Error::failed)
    }
}

/// An image folder's picture and class.
impl Record for (Array3<f32>, i64) {
    fn columns(&self) -> Vec<String> {
        vec!["image".into(), "label".into()]
    }

    fn field(&self, column: &str) -> Result<Field> {
        Ok(match column {
            "image" => Field::Floats(self.0.clone().into_dyn()),
            _ => Field::Ints(arr0(self.1).into_dyn()),
        })
    }
}

impl Record for Row {
    fn columns(&self) -> Vec<String> {
        Row::columns(self)
    }

    fn field(&self, column: &str) -> Result<Field> {
        let floats =
            |values: Vec<f64>| Array1::from_iter(values.into_iter().map(|value| value as f32));
        (self.integer(column).map(|value| Field::Ints(arr0(value).into_dyn())))
            .or_else(|_| self.text(column).map(|text| Field::Text(text.into())))
            .or_else(|_| self.bytes(column).map(|bytes| Field::Bytes(bytes.into())))
            .or_else(|_| {
                self.integers(column).map(|values| Field::Ints(Array1::from(values).into_dyn()))
            })
            .or_else(|_| self.floats(column).map(|values| Field::Floats(floats(values).into_dyn())))
            .or_else(|_| {
                self.float(column).map(|value| Field::Floats(arr0(value as f32).into_dyn()))
            })
    }
}

/// Each file's extension is a column.
impl Record for TarSample {
    fn columns(&self) -> Vec<String> {
        self.extensions().map(String::from).collect()
    }

    fn field(&self, column: &str) -> Result<Field> {
        match column.rsplit('.').next().unwrap_or(column) {
            "npy" => super::arrays::decode_npy(self.bytes(column)?),
            "json" => Field::from_json(&serde_json::from_slice(self.bytes(column)?)?),
            "cls" | "txt" | "text" => Ok(Field::Text(self.text(column)?.trim_end().into())),
            _ => Ok(Field::Bytes(self.bytes(column)?.into())),
        }
    }
}
