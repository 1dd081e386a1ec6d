//! Zarr stores of versions 2 and 3 in a folder. `zarrs` reads the arrays, and this file presents
//! them as NetCDF variables, by xarray's conventions.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use netcdf_reader::{NcAttrValue, NcAttribute, NcDimension, NcType, NcVariable};
use nilas_core::{Error, Result, ensure, files};
use regex::{Captures, Regex};
use serde_json::{Map, Value};
use zarrs::array::chunk_cache::{ChunkCache, ChunkCacheDecodedLruSizeLimit};
use zarrs::array::{ArraySubset, CodecOptions, DataType, ElementOwned, data_type};
use zarrs::filesystem::FilesystemStore;
use zarrs::plugin::ExtensionName;
use zarrs::storage::ReadableStorageTraits;

use super::MAX_SIDE;
use super::zarr_codec::{MAX_CHUNK_BYTES, limit_decompression};

/// The most chunks that one grid may be split into.
const MAX_CHUNKS_PER_READ: u64 = 1 << 20;
const MAX_CACHED_BYTES: u64 = 4 << 30;
/// What a string of variable length is assumed to take, for the limits.
const STRING_BYTES: usize = 64;

pub fn is_store(path: &Path) -> bool {
    [".zgroup", "zarr.json"].iter().any(|name| path.join(name).is_file())
}

/// An array that can't be opened is an error only if its values are wanted.
pub struct Zarr(BTreeMap<String, Result<Array>>);

struct Array {
    array: Arc<zarrs::array::Array<dyn ReadableStorageTraits>>,
    chunk_bytes: u64,
    /// The next day is usually in the same chunks as this one, so they are kept.
    cache: OnceLock<ChunkCacheDecodedLruSizeLimit>,
}

/// Reads metadata, or gives null if there is no such file. `zarrs` can't do this itself, because
/// Python writes NaN and Infinity without quotes, which JSON doesn't allow.
fn read_json(path: &Path) -> Result<Value> {
    static STRING_OR_NON_FINITE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|(NaN|-?Infinity)"#).expect("the pattern is valid")
    });
    if !path.is_file() {
        return Ok(Value::Null);
    }
    let text = files::read_text(path)?;
    let text = STRING_OR_NON_FINITE.replace_all(&text, |found: &Captures| match found.get(1) {
        Some(number) => format!("\"{}\"", number.as_str()),
        None => found[0].to_owned(),
    });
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
                let array = Array::open(&folder, metadata.clone());
                let data_type = array.as_ref().ok().map(|array| array.array.data_type());
                variables.push(variable(&name, &metadata, &attributes, data_type)?);
                arrays.insert(name, array);
            }
        }
        Ok((variables, Self(arrays)))
    }

    fn array(&self, name: &str) -> Result<&Array> {
        let array = self.0.get(name).ok_or_else(|| Error::invalid("it is absent"))?;
        array.as_ref().map_err(Clone::clone)
    }

    /// `selection` has one entry of each axis, or `None` for all of them.
    pub fn read(&self, name: &str, selection: &[Option<u64>]) -> Result<Vec<f64>> {
        let values = self.array(name).and_then(|array| array.read_numbers(selection));
        values.map_err(|error| error.context(name))
    }

    pub fn read_strings(&self, name: &str) -> Result<Vec<String>> {
        self.array(name).and_then(Array::read_strings).map_err(|error| error.context(name))
    }
}

/// Version 2 has a single fill value, which both marks missing cells and fills absent chunks.
/// In version 3, `fill_value` only fills absent chunks, and the attribute marks missing cells.
fn missing_value(metadata: &Value, attributes: &Map<String, Value>) -> Option<Value> {
    if metadata["zarr_format"] == 2 && !metadata["fill_value"].is_null() {
        return Some(metadata["fill_value"].clone());
    }
    let written = attributes.get("_FillValue")?;
    // xarray writes a float's eight bytes in Base64.
    let bytes = written.as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
    match bytes.and_then(|bytes| <[u8; 8]>::try_from(bytes).ok()) {
        Some(bytes) => Some(f64::from_le_bytes(bytes).into()),
        None => Some(written.clone()),
    }
}

fn attribute(name: String, value: Value) -> Option<NcAttribute> {
    let items = match value {
        Value::String(text) => return Some(NcAttribute { name, value: NcAttrValue::Chars(text) }),
        Value::Array(items) => items,
        single => vec![single],
    };
    let float = |item: &Value| item.as_f64().or_else(|| item.as_str()?.parse().ok());
    let value = match items.iter().map(Value::as_i64).collect() {
        Some(integers) => NcAttrValue::Int64s(integers),
        None => NcAttrValue::Doubles(items.iter().map(float).collect::<Option<_>>()?),
    };
    Some(NcAttribute { name, value })
}

/// NetCDF gives most integer types a default fill value, and Zarr doesn't, so integers are presented
/// as the widest type, which has none. Only `_Unsigned` needs to know the true width.
fn netcdf_type(stored: Option<&DataType>, is_unsigned: bool) -> NcType {
    // An array that can't be opened stays a candidate, so that choosing it reports the cause.
    let Some(stored) = stored else { return NcType::Double };
    match stored {
        _ if *stored == data_type::float32() => NcType::Float,
        _ if *stored == data_type::float64() || *stored == data_type::float16() => NcType::Double,
        _ if *stored == data_type::int8() && is_unsigned => NcType::Byte,
        _ if *stored == data_type::int16() && is_unsigned => NcType::Short,
        _ if *stored == data_type::string()
            || stored.is::<data_type::FixedLengthUTF32DataType>() =>
        {
            NcType::String
        }
        _ => NcType::Int64,
    }
}

fn variable(
    name: &str,
    metadata: &Value,
    attributes: &Value,
    data_type: Option<&DataType>,
) -> Result<NcVariable> {
    let shape: Vec<u64> = serde_json::from_value(metadata["shape"].clone())?;
    let names = metadata.get("dimension_names").unwrap_or(&attributes["_ARRAY_DIMENSIONS"]);
    let dimensions = shape.iter().enumerate().map(|(axis, &size)| {
        let name = names[axis].as_str().map_or_else(|| format!("dim_{axis}"), str::to_owned);
        NcDimension { name, size, is_unlimited: false }
    });
    let mut attributes = attributes.as_object().cloned().unwrap_or_default();
    if let Some(value) = missing_value(metadata, &attributes) {
        attributes.insert("_FillValue".into(), value);
    }
    Ok(NcVariable {
        name: name.to_owned(),
        dimensions: dimensions.collect(),
        dtype: netcdf_type(data_type, attributes.contains_key("_Unsigned")),
        attributes: attributes
            .into_iter()
            .filter_map(|(key, value)| attribute(key, value))
            .collect(),
        data_offset: 0,
        _data_size: 0,
        is_record_var: false,
        record_size: 0,
    })
}

fn unsupported(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "its layout can't be read ({cause}); convert it with xarray's open_zarr(…).to_netcdf(…)"
    ))
}

impl Array {
    fn open(folder: &Path, mut metadata: Value) -> Result<Self> {
        limit_decompression(&mut metadata);
        // xarray gives strings of a fixed length no fill value, and `zarrs` needs one.
        if metadata["dtype"].as_str().is_some_and(|dtype| dtype.contains('U')) {
            metadata["fill_value"] = "".into();
        }
        let metadata = serde_json::from_value(metadata).map_err(unsupported)?;
        let store: Arc<dyn ReadableStorageTraits> =
            Arc::new(FilesystemStore::new(folder).map_err(Error::invalid)?);
        let array =
            zarrs::array::Array::new_with_metadata(store, "/", metadata).map_err(unsupported)?;
        // The limit is checked on the first chunk, so all must be alike.
        ensure!(
            array.chunk_grid().name_v3().is_some_and(|name| name == "regular"),
            "{}",
            unsupported("its chunks differ in size")
        );
        let chunk = array.chunk_shape(&vec![0; array.dimensionality()]).map_err(unsupported)?;
        let item_bytes = array.data_type().fixed_size().unwrap_or(STRING_BYTES) as u64;
        let chunk_bytes =
            chunk.iter().fold(item_bytes, |bytes, side| bytes.saturating_mul(side.get()));
        ensure!(
            chunk_bytes <= MAX_CHUNK_BYTES,
            "its chunks of {chunk:?} are above the limit of 1 GiB"
        );
        Ok(Self { array: Arc::new(array), chunk_bytes, cache: OnceLock::new() })
    }

    fn read_numbers(&self, selection: &[Option<u64>]) -> Result<Vec<f64>> {
        macro_rules! read_if_stored_as {
            ($($name:ident: $widen:expr),*) => {$(
                if *self.array.data_type() == data_type::$name() {
                    return Ok(self.read(selection)?.into_iter().map($widen).collect());
                }
            )*};
        }
        read_if_stored_as!(
            float16: half::f16::to_f64,
            float32: |value: f32| f64::from(value),
            float64: |value: f64| value,
            bool: |value: bool| f64::from(value),
            int8: |value: i8| f64::from(value),
            int16: |value: i16| f64::from(value),
            int32: |value: i32| f64::from(value),
            int64: |value: i64| value as f64,
            uint8: |value: u8| f64::from(value),
            uint16: |value: u16| f64::from(value),
            uint32: |value: u32| f64::from(value),
            uint64: |value: u64| value as f64
        );
        Err(unsupported(format!("its values are {}", self.array.data_type())))
    }

    fn read_strings(&self) -> Result<Vec<String>> {
        let all = vec![None; self.array.dimensionality()];
        if self.array.data_type().fixed_size().is_none() {
            return self.read(&all);
        }
        Ok(self.read::<Vec<char>>(&all)?.into_iter().map(String::from_iter).collect())
    }

    fn read<T: ElementOwned>(&self, selection: &[Option<u64>]) -> Result<Vec<T>> {
        let ranges = selection.iter().zip(self.array.shape());
        let ranges: Vec<_> =
            ranges.map(|(entry, &len)| entry.map_or(0..len, |entry| entry..entry + 1)).collect();
        let count = ranges
            .iter()
            .fold(1, |count: u64, range| count.saturating_mul(range.end - range.start));
        let item_bytes = self.array.data_type().fixed_size().unwrap_or(STRING_BYTES).max(8);
        ensure!(
            count.saturating_mul(item_bytes as u64) <= (8 * MAX_SIDE * MAX_SIDE) as u64,
            "it has {count} values, which is above the limit"
        );
        let subset = ArraySubset::new_with_ranges(&ranges);
        let chunks = self.array.chunks_in_array_subset(&subset).map_err(unsupported)?;
        let chunks = chunks.ok_or_else(|| unsupported("its chunks don't cover it"))?;
        ensure!(
            chunks.num_elements() <= MAX_CHUNKS_PER_READ,
            "one grid of it lies in {} chunks, above the limit of {MAX_CHUNKS_PER_READ}",
            chunks.num_elements()
        );
        let cache = self.cache.get_or_init(|| {
            // A clip may reach from one run of days into the next.
            let bytes = (2 * chunks.num_elements() * self.chunk_bytes).min(MAX_CACHED_BYTES);
            ChunkCacheDecodedLruSizeLimit::new(Arc::clone(&self.array), bytes)
        });
        // The callers are threads already. A pool's thread that waits for a chunk could also deadlock.
        let options =
            CodecOptions::default().with_concurrent_target(1).with_chunk_concurrent_minimum(1);
        cache.retrieve_array_subset(&subset, &options).map_err(|cause| {
            // The error doesn't say which chunk it came from.
            let mut indices = chunks.indices().into_iter();
            match indices.find(|chunk| cache.retrieve_chunk_bytes(chunk, &options).is_err()) {
                Some(chunk) => Error::invalid(format!(
                    "the chunk {} is damaged ({cause})",
                    self.array.chunk_key(&chunk).as_str()
                )),
                None => Error::invalid(format!("it is damaged ({cause})")),
            }
        })
    }
}
