//! `.npy` and safetensors arrays whose first axis is the samples. They are read one sample at a time.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::{bf16, f16};
use ndarray::ArrayD;
use nilas_trainer::core::ensure;
use nilas_trainer::core::files::read_header;
use nilas_trainer::prelude::{Error, Result, Rng};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use safetensors::Dtype;
use xxhash_rust::xxh3::Xxh3;

use super::Table;
use super::record::{Field, Record};

/// A fingerprint reads evenly spaced samples, of about so many bytes in all.
const FINGERPRINT_BYTES: usize = 256 << 20;

pub struct Arrays(Vec<Column>);

struct Column {
    name: String,
    path: PathBuf,
    file: Arc<File>,
    start: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Arrays {
    /// A `.npy` file is a column by its own name, and a safetensors file has a column for each tensor.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut columns: Vec<Column> = Vec::new();
        for path in paths {
            let own = if super::extension(path) == "npy" {
                npy_column(path)
            } else {
                safetensors_columns(path)
            };
            for column in own? {
                column.check(&columns).map_err(|cause| Error::reading(path, cause))?;
                columns.push(column);
            }
        }
        ensure!(!columns.is_empty(), "{paths:?} hold no array");
        Ok(Self(columns))
    }
}

fn npy_column(path: &Path) -> Result<Vec<Column>> {
    let mut file = File::open(path).map_err(|cause| Error::read_failed(path, cause))?;
    let (dtype, shape) = npy_header(&mut file).map_err(|cause| Error::reading(path, cause))?;
    let (name, start) =
        (path.file_stem().unwrap_or_default().to_string_lossy().into(), file.stream_position()?);
    Ok(vec![Column { name, path: path.into(), file: Arc::new(file), start, dtype, shape }])
}

fn safetensors_columns(path: &Path) -> Result<Vec<Column>> {
    let (header, file, start) = read_header::<safetensors::tensor::Metadata>(path)?;
    let file = Arc::new(file);
    let column = |name: String| {
        let info = header.info(&name)?;
        let start = start + info.data_offsets.0 as u64;
        Some(Column {
            name,
            path: path.into(),
            file: file.clone(),
            start,
            dtype: info.dtype,
            shape: info.shape.clone(),
        })
    };
    Ok(header.offset_keys().into_iter().filter_map(column).collect())
}

fn npy_header(reader: impl Read) -> Result<(Dtype, Vec<usize>)> {
    let header = NpyHeader::from_reader(reader)
        .map_err(|cause| Error::invalid(format!("it is no .npy file ({cause})")))?;
    let shape: Vec<_> = header.shape().iter().map(|&len| len as usize).collect();
    ensure!(
        header.order() == Order::C || shape.len() < 2,
        "its array is in Fortran order. Save np.ascontiguousarray of it"
    );
    let plain = match header.dtype() {
        DType::Plain(plain) if plain.endianness() != Endianness::Big => {
            Some((plain.type_char(), plain.size_field()))
        }
        _ => None,
    };
    let dtype = match plain {
        Some((TypeChar::Bool | TypeChar::Uint, 1)) => Dtype::U8,
        Some((TypeChar::Uint, 2)) => Dtype::U16,
        Some((TypeChar::Uint, 4)) => Dtype::U32,
        Some((TypeChar::Int, 1)) => Dtype::I8,
        Some((TypeChar::Int, 2)) => Dtype::I16,
        Some((TypeChar::Int, 4)) => Dtype::I32,
        Some((TypeChar::Int, 8)) => Dtype::I64,
        Some((TypeChar::Float, 2)) => Dtype::F16,
        Some((TypeChar::Float, 4)) => Dtype::F32,
        Some((TypeChar::Float, 8)) => Dtype::F64,
        _ => {
            return Err(Error::invalid(format!(
                "its type is {}. Save it as float32 or int64",
                header.dtype().descr()
            )));
        }
    };
    Ok((dtype, shape))
}

pub fn decode_npy(mut bytes: &[u8]) -> Result<Field> {
    let (dtype, shape) = npy_header(&mut bytes)?;
    decode(dtype, &shape, bytes)
}

fn decode(dtype: Dtype, shape: &[usize], bytes: &[u8]) -> Result<Field> {
    fn array<const N: usize, T>(
        shape: &[usize],
        bytes: &[u8],
        decode: impl Fn([u8; N]) -> T,
    ) -> Result<ArrayD<T>> {
        let values = bytes.as_chunks().0.iter().map(|&element| decode(element)).collect();
        ArrayD::from_shape_vec(shape, values)
            .map_err(|_| Error::invalid("it isn't as long as its header says"))
    }
    match dtype {
        Dtype::BOOL | Dtype::U8 => array(shape, bytes, |[byte]| byte.into()).map(Field::Ints),
        Dtype::U16 => array(shape, bytes, |own| u16::from_le_bytes(own).into()).map(Field::Ints),
        Dtype::U32 => array(shape, bytes, |own| u32::from_le_bytes(own).into()).map(Field::Ints),
        Dtype::I8 => array(shape, bytes, |own| i8::from_le_bytes(own).into()).map(Field::Ints),
        Dtype::I16 => array(shape, bytes, |own| i16::from_le_bytes(own).into()).map(Field::Ints),
        Dtype::I32 => array(shape, bytes, |own| i32::from_le_bytes(own).into()).map(Field::Ints),
        Dtype::I64 => array(shape, bytes, i64::from_le_bytes).map(Field::Ints),
        Dtype::F16 => {
            array(shape, bytes, |own| f16::from_le_bytes(own).to_f32()).map(Field::Floats)
        }
        Dtype::BF16 => {
            array(shape, bytes, |own| bf16::from_le_bytes(own).to_f32()).map(Field::Floats)
        }
        Dtype::F32 => array(shape, bytes, f32::from_le_bytes).map(Field::Floats),
        Dtype::F64 => array(shape, bytes, |own| f64::from_le_bytes(own) as f32).map(Field::Floats),
        _ => Err(Error::invalid(format!("its type is {dtype}. Save it as float32 or int64"))),
    }
}

impl Column {
    fn check(&self, earlier: &[Self]) -> Result<()> {
        let Self { name, shape, .. } = self;
        ensure!(
            !shape.is_empty() && !shape.contains(&0),
            "{name} has the shape {shape:?}, and so no samples"
        );
        let bytes = shape
            .iter()
            .fold(self.dtype.bitsize() as u64, |bits, &len| bits.saturating_mul(len as u64))
            / 8;
        ensure!(
            self.start.saturating_add(bytes) <= self.file.metadata()?.len(),
            "it isn't as long as its header says"
        );
        for other in earlier {
            let path = other.path.display();
            ensure!(other.name != *name, "{path} has a column {name} too");
            ensure!(
                other.shape[0] == shape[0],
                "{name} has {} samples, and {} in {path} has {}",
                shape[0],
                other.name,
                other.shape[0]
            );
        }
        Ok(())
    }

    fn sample_bytes(&self) -> usize {
        self.shape[1..].iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    fn read(&self, index: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.sample_bytes()];
        let start = self.start + (index * bytes.len()) as u64;
        self.file
            .read_exact_at(&mut bytes, start)
            .map_err(|cause| Error::read_failed(&self.path, cause))?;
        Ok(bytes)
    }
}

impl Table for Arrays {
    fn len(&self) -> usize {
        self.0[0].shape[0]
    }

    fn fingerprint(&self) -> Result<Option<u64>> {
        let mut hash = Xxh3::new();
        for column in &self.0 {
            hash.update(column.name.as_bytes());
            // A read costs as much as a page does, however small the sample is.
            let count = (FINGERPRINT_BYTES / self.0.len() / column.sample_bytes().max(4096)).max(1);
            for index in (0..self.len()).step_by(self.len().div_ceil(count)) {
                hash.update(&column.read(index)?);
            }
        }
        Ok(Some(hash.digest()))
    }

    fn record(&self, index: usize, _: &mut Rng) -> Result<Box<dyn Record + '_>> {
        Ok(Box::new(Sample(self, index)))
    }
}

struct Sample<'a>(&'a Arrays, usize);

impl Record for Sample<'_> {
    fn columns(&self) -> Vec<String> {
        self.0.0.iter().map(|column| column.name.clone()).collect()
    }

    fn field(&self, name: &str) -> Result<Field> {
        let column = self.0.0.iter().find(|column| column.name == name);
        let column = column.ok_or_else(|| Error::invalid(format!("there is no column {name}")))?;
        decode(column.dtype, &column.shape[1..], &column.read(self.1)?)
    }
}
