//! Turns the bytes of one of PyTorch's storages into a dense tensor.

use burn::tensor::{Element, TensorData};
use half::{bf16, f16};
use ndarray::{ArrayView, IxDyn, ShapeBuilder};
use nilas_core::{Error, Result, ensure};

use super::schema::{ScalarType, Size, TensorMeta};
use crate::value::Kind;

const MOST_AXES: usize = 16;

pub struct Layout {
    dtype: ScalarType,
    kind: Kind,
    sizes: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

impl Layout {
    pub fn of(meta: &TensorMeta, transposes: bool) -> Result<Self> {
        let fixed = |sizes: &[Size]| sizes.iter().map(Size::fixed).collect::<Option<Vec<_>>>();
        let (Some(mut sizes), Some(mut strides), Some(offset)) =
            (fixed(&meta.sizes), fixed(&meta.strides), meta.storage_offset.fixed())
        else {
            return Err(Error::invalid("its shape is damaged"));
        };
        ensure!(sizes.len() == strides.len() && sizes.len() <= MOST_AXES, "its shape is damaged");
        if transposes {
            sizes.reverse();
            strides.reverse();
        }
        let kind = meta.dtype.kind().ok_or_else(|| {
            Error::invalid(
                "it holds complex numbers, 8-bit floats or another type that Nilas lacks",
            )
        })?;
        Ok(Self { dtype: meta.dtype, kind, sizes, strides, offset })
    }

    /// An axis of length 0 counts as 1, so that the others can't be of any length.
    pub fn bytes_when_loaded(&self) -> u64 {
        let each = match self.kind {
            Kind::Bool => 1,
            Kind::Int => 8,
            Kind::Float => 4,
        };
        self.sizes.iter().fold(each, |bytes: u64, &len| bytes.saturating_mul(len.max(1) as u64))
    }

    pub fn decode(&self, bytes: &[u8]) -> Result<TensorData> {
        match self.dtype {
            ScalarType::BOOL => self.gather(bytes, |[byte]| byte != 0),
            ScalarType::U8 => self.gather(bytes, |[byte]| i64::from(byte)),
            ScalarType::I8 => self.gather(bytes, |own| i64::from(i8::from_le_bytes(own))),
            ScalarType::I16 => self.gather(bytes, |own| i64::from(i16::from_le_bytes(own))),
            ScalarType::I32 => self.gather(bytes, |own| i64::from(i32::from_le_bytes(own))),
            ScalarType::I64 => self.gather(bytes, i64::from_le_bytes),
            ScalarType::F16 => self.gather(bytes, |own| f16::from_le_bytes(own).to_f32()),
            ScalarType::BF16 => self.gather(bytes, |own| bf16::from_le_bytes(own).to_f32()),
            ScalarType::F64 => self.gather(bytes, |own| f64::from_le_bytes(own) as f32),
            _ => self.gather(bytes, f32::from_le_bytes),
        }
    }

    fn gather<const N: usize, E: Element>(
        &self,
        bytes: &[u8],
        decode: impl Fn([u8; N]) -> E,
    ) -> Result<TensorData> {
        if self.sizes.contains(&0) {
            return Ok(TensorData::new(Vec::<E>::new(), self.sizes.clone()));
        }
        let elements = bytes.as_chunks::<N>().0.get(self.offset..).unwrap_or_default();
        let view =
            ArrayView::from_shape(IxDyn(&self.sizes).strides(IxDyn(&self.strides)), elements)
                .map_err(|_| Error::invalid("the archive has fewer values than its shape needs"))?;
        let mut values = Vec::with_capacity(view.len());
        view.iter().for_each(|&element| values.push(decode(element)));
        Ok(TensorData::new(values, self.sizes.clone()))
    }
}
