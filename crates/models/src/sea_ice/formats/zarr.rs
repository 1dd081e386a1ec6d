//! Zarr stores of versions 2 and 3 in a folder, as xarray writes them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use ndarray::{Dimension, IxDyn, indices};
use netcdf_reader::{NcAttrValue, NcAttribute, NcDimension, NcType, NcVariable};
use nilas_core::{Error, Result, ensure, files};
use serde_json::Value;

use super::MAX_SIDE;
use super::blosc::{decompress, unsupported};
use super::store::Selection;

const MAX_CHUNK_BYTES: usize = 1 << 30;

pub fn is_store(path: &Path) -> bool {
    [".zgroup", "zarr.json"].iter().any(|name| path.join(name).is_file())
}

/// An array whose layout isn't read is an error only if its values are wanted.
pub struct Zarr(BTreeMap<String, Result<Array>>);

/// `None` if it has no file.
type Chunk = Option<Vec<u8>>;

struct Array {
    folder: PathBuf,
    shape: Vec<usize>,
    chunk: Vec<usize>,
    /// NumPy's letter for the kind of number, and its bytes.
    dtype: (char, usize),
    is_big_endian: bool,
    codec: String,
    /// Of a chunk that has no file.
    fill: f64,
    key_prefix: String,
    separator: String,
    /// The chunks of the latest read, since the next day is usually in the same.
    latest: Mutex<BTreeMap<Vec<usize>, Chunk>>,
}

fn read_json(path: &Path) -> Result<Value> {
    if !path.is_file() {
        return Ok(Value::Null);
    }
    // Python writes these bare, which JSON doesn't allow.
    let text = files::read_text(path)?.replace(": NaN", ": \"NaN\"");
    serde_json::from_str(&text).map_err(|cause| Error::reading(path, cause))
}

impl Zarr {
    pub fn open(root: &Path) -> Result<(Vec<NcVariable>, Self)> {
        let mut folders =
            root.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        folders.sort();
        let (mut variables, mut arrays) = (Vec::new(), BTreeMap::new());
        for folder in folders {
            let (metadata, attributes) = match read_json(&folder.join("zarr.json"))? {
                Value::Null => {
                    (read_json(&folder.join(".zarray"))?, read_json(&folder.join(".zattrs"))?)
                }
                metadata => (metadata.clone(), metadata["attributes"].clone()),
            };
            if metadata["shape"].is_array() {
                let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
                variables.push(variable(&name, &metadata, &attributes)?);
                arrays.insert(name, Array::new(folder, &metadata));
            }
        }
        Ok((variables, Self(arrays)))
    }

    pub fn read(&self, name: &str, selection: &Selection) -> Result<Vec<f64>> {
        let array = self
            .0
            .get(name)
            .ok_or_else(|| Error::invalid("it is absent"))
            .and_then(|array| array.as_ref().map_err(Clone::clone));
        array.and_then(|array| array.read(selection)).map_err(|error| error.context(name))
    }
}

fn dtype(metadata: &Value) -> Option<(char, usize)> {
    match metadata["data_type"].as_str() {
        Some(name) => Some((
            name.chars().next()?,
            name.trim_start_matches(char::is_alphabetic).parse::<usize>().ok()? / 8,
        )),
        None => metadata["dtype"]
            .as_str()
            .and_then(|name| Some((name.chars().nth(1)?, name.get(2..)?.parse().ok()?))),
    }
    .filter(|dtype| matches!(dtype, ('i' | 'u', 1 | 2 | 4 | 8) | ('f', 4 | 8)))
}

fn variable(name: &str, metadata: &Value, attributes: &Value) -> Result<NcVariable> {
    let shape: Vec<u64> = serde_json::from_value(metadata["shape"].clone())?;
    let names = metadata.get("dimension_names").unwrap_or(&attributes["_ARRAY_DIMENSIONS"]);
    let dimensions = shape.iter().enumerate().map(|(axis, &size)| {
        let name = names[axis].as_str().map_or_else(|| format!("dim_{axis}"), str::to_owned);
        NcDimension { name, size, is_unlimited: false }
    });
    let mut attributes = attributes.as_object().cloned().unwrap_or_default();
    // Version 2 has it here alone. In version 3, xarray writes a float's as Base64, and here too.
    let is_encoded = attributes.get("_FillValue").is_some_and(Value::is_string);
    if is_encoded || metadata["zarr_format"] == 2 {
        attributes.insert("_FillValue".into(), metadata["fill_value"].clone());
    }
    let attributes = attributes.into_iter().filter_map(|(name, value)| {
        let numbers = value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
        let value = match value {
            Value::String(text) => NcAttrValue::Chars(text),
            _ if numbers.iter().all(Value::is_i64) => {
                NcAttrValue::Int64s(numbers.iter().filter_map(Value::as_i64).collect())
            }
            _ => NcAttrValue::Doubles(numbers.iter().map(Value::as_f64).collect::<Option<_>>()?),
        };
        Some(NcAttribute { name, value })
    });
    Ok(NcVariable {
        name: name.to_owned(),
        dimensions: dimensions.collect(),
        // Integers have no default fill value here, as they have none in the widest type.
        dtype: match dtype(metadata) {
            Some(('f', 4)) => NcType::Float,
            Some(('f', _)) => NcType::Double,
            Some(_) => NcType::Int64,
            None => NcType::String,
        },
        attributes: attributes.collect(),
        data_offset: 0,
        _data_size: 0,
        is_record_var: false,
        record_size: 0,
    })
}

impl Array {
    fn new(folder: PathBuf, metadata: &Value) -> Result<Self> {
        let text = |value: &Value, default: &str| value.as_str().unwrap_or(default).to_owned();
        let (chunk, codec, is_big_endian, key_prefix, separator);
        if let Some(codecs) = metadata["codecs"].as_array() {
            let names: Vec<_> = codecs.iter().map(|codec| text(&codec["name"], "")).collect();
            codec = match &names[..] {
                [bytes, rest @ ..] if bytes == "bytes" && rest.len() <= 1 => rest.concat(),
                _ => return Err(unsupported(&names.join(" and "))),
            };
            chunk = &metadata["chunk_grid"]["configuration"]["chunk_shape"];
            is_big_endian = codecs[0]["configuration"]["endian"] == "big";
            let keys = &metadata["chunk_key_encoding"];
            separator = text(
                &keys["configuration"]["separator"],
                if keys["name"] == "v2" { "." } else { "/" },
            );
            key_prefix = if keys["name"] == "v2" { "" } else { "c" };
        } else {
            if metadata["order"] == "F"
                || metadata["filters"].as_array().is_some_and(|all| !all.is_empty())
            {
                return Err(unsupported("filters or Fortran's order"));
            }
            (chunk, codec) = (&metadata["chunks"], text(&metadata["compressor"]["id"], ""));
            is_big_endian = text(&metadata["dtype"], "").starts_with('>');
            (key_prefix, separator) = ("", text(&metadata["dimension_separator"], "."));
        }
        let [shape, chunk] = [&metadata["shape"], chunk]
            .map(|sizes| serde_json::from_value::<Vec<usize>>(sizes.clone()));
        let (shape, chunk) = (shape?, chunk?);
        let dtype = dtype(metadata).ok_or_else(|| unsupported("a type that is no usual number"))?;
        let bytes = chunk.iter().fold(dtype.1, |bytes, &side| bytes.saturating_mul(side));
        ensure!(
            chunk.len() == shape.len() && (1..=MAX_CHUNK_BYTES).contains(&bytes),
            "its chunks of {chunk:?} don't fit it, or are above the limit of 1 GiB"
        );
        ensure!(
            [".", "/"].contains(&separator.as_str()),
            "its chunks' names are separated by {separator:?}"
        );
        let fill = metadata["fill_value"].as_f64().unwrap_or(f64::NAN);
        let (key_prefix, latest) = (key_prefix.into(), Mutex::default());
        Ok(Self {
            folder,
            shape,
            chunk,
            dtype,
            is_big_endian,
            codec,
            fill,
            key_prefix,
            separator,
            latest,
        })
    }

    fn read(&self, selection: &Selection) -> Result<Vec<f64>> {
        let starts: Vec<_> = selection.iter().map(|entry| entry.unwrap_or(0) as usize).collect();
        let lens: Vec<_> = selection
            .iter()
            .zip(&self.shape)
            .map(|(entry, &len)| entry.map_or(len, |_| 1))
            .collect();
        let count = lens.iter().fold(1, |count: usize, &len| count.saturating_mul(len));
        ensure!(count <= MAX_SIDE * MAX_SIDE, "it has {count} values, which is above the limit");
        let mut earlier =
            std::mem::take(&mut *self.latest.lock().unwrap_or_else(PoisonError::into_inner));
        let mut chunks = BTreeMap::new();
        let (mut values, mut key) = (Vec::with_capacity(count), vec![0; lens.len()]);
        for place in indices(IxDyn(&lens)) {
            let mut within = 0;
            for (axis, place) in place.slice().iter().enumerate() {
                let (place, side) = (starts[axis] + place, self.chunk[axis]);
                (key[axis], within) = (place / side, within * side + place % side);
            }
            if !chunks.contains_key(&key) {
                let chunk = earlier.remove(&key).map_or_else(|| self.read_chunk(&key), Ok)?;
                chunks.insert(key.clone(), chunk);
            }
            values
                .push(chunks[&key].as_ref().map_or(self.fill, |bytes| self.number(bytes, within)));
        }
        *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = chunks;
        Ok(values)
    }

    fn read_chunk(&self, key: &[usize]) -> Result<Chunk> {
        let parts = [self.key_prefix.clone()].into_iter().filter(|prefix| !prefix.is_empty());
        let name =
            Vec::from_iter(parts.chain(key.iter().map(usize::to_string))).join(&self.separator);
        let path = self.folder.join(if name.is_empty() { "0" } else { &name });
        let bytes = match std::fs::read(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        let len = self.chunk.iter().product::<usize>() * self.dtype.1;
        decompress(&self.codec, &bytes, len)
            .map(Some)
            .map_err(|error| error.context(format!("the chunk {name}")))
    }

    fn number(&self, bytes: &[u8], index: usize) -> f64 {
        let (kind, size) = self.dtype;
        let own = bytes[index * size..][..size].iter();
        let append = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        let bits = if self.is_big_endian { own.fold(0, append) } else { own.rev().fold(0, append) };
        let unused = 64 - 8 * size;
        match (kind, size) {
            ('f', 4) => f32::from_bits(bits as u32).into(),
            ('f', _) => f64::from_bits(bits),
            ('i', _) => ((bits << unused) as i64 >> unused) as f64,
            _ => bits as f64,
        }
    }
}
