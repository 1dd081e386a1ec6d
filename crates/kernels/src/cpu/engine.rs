use std::sync::Arc;

use burn::tensor::{Device, FloatDType, Shape, TensorData};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;

use super::parallel::{TASK, add_to};
use super::{conv, copy, matmul, rows};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::geometry::{ConvShape, Dims, Matrices, View};
use crate::engine::{DropoutMask, Engine, NormForm, Taps};

pub(crate) struct Cpu;

#[derive(Clone)]
pub(crate) struct Buffer {
    values: Arc<Vec<f32>>,
    dtype: FloatDType,
}

impl Buffer {
    pub fn of(tensor: AnyTensor) -> Result<Self> {
        let dtype = tensor.dtype().into();
        Ok(Self::exact(tensor.into_vec()?, dtype))
    }

    pub fn into_tensor(self, shape: Shape, device: &Device) -> Result<AnyTensor> {
        let data = TensorData::new(Arc::unwrap_or_clone(self.values), shape);
        AnyTensor::from_data(data.convert_dtype(self.dtype.into()), device)
    }

    /// For values that `dtype` can already hold.
    fn exact(values: Vec<f32>, dtype: FloatDType) -> Self {
        Self { values: Arc::new(values), dtype }
    }

    fn rounded(mut values: Vec<f32>, dtype: FloatDType) -> Self {
        match dtype {
            FloatDType::F16 => values.par_chunks_mut(TASK).for_each(|chunk| {
                let halves = &mut [f16::ZERO; TASK][..chunk.len()];
                halves.convert_from_f32_slice(chunk);
                halves.convert_to_f32_slice(chunk);
            }),
            FloatDType::BF16 => values.par_chunks_mut(TASK).for_each(|chunk| {
                chunk.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
            }),
            _ => {}
        }
        Self::exact(values, dtype)
    }
}

impl std::ops::Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values
    }
}

impl Engine for Cpu {
    type Buffer = Buffer;

    fn cast(&mut self, x: &Buffer, dtype: FloatDType) -> Result<Buffer> {
        Ok(if dtype == x.dtype || dtype == FloatDType::F32 {
            Buffer { dtype, ..x.clone() }
        } else {
            Buffer::rounded(x.to_vec(), dtype)
        })
    }

    fn gather(&mut self, x: &Buffer, view: View) -> Result<Buffer> {
        let mut dense = vec![0.0; view.len()];
        copy::copy(x, view, &mut dense, View::dense(view.dims));
        Ok(Buffer::exact(dense, x.dtype))
    }

    fn scatter(&mut self, parts: &[(&Buffer, View)], len: usize) -> Result<Buffer> {
        let mut whole = vec![0.0; len];
        for (part, view) in parts {
            copy::copy(part, View::dense(view.dims), &mut whole, *view);
        }
        Ok(Buffer::exact(whole, parts[0].0.dtype))
    }

    fn add(&mut self, x: &Buffer, y: &Buffer) -> Result<Buffer> {
        Ok(Buffer::rounded(x.iter().zip(y.iter()).map(|(x, y)| x + y).collect(), x.dtype))
    }

    fn sum_quads(&mut self, x: &Buffer, dims: Dims) -> Result<Buffer> {
        Ok(Buffer::rounded(copy::sum_quads(x, dims), x.dtype))
    }

    fn dropout(&mut self, x: &Buffer, mask: DropoutMask) -> Result<Buffer> {
        let kept = x.iter().enumerate().map(|(index, value)| value * mask.factor(index));
        Ok(Buffer::rounded(kept.collect(), x.dtype))
    }

    fn filter(&mut self, weight: &Buffer, _: &ConvShape, dtype: FloatDType) -> Result<Buffer> {
        self.cast(weight, dtype)
    }

    fn conv(
        &mut self,
        x: &Buffer,
        filter: &Buffer,
        bias: Option<&Buffer>,
        residual: Option<&Buffer>,
        shape: &ConvShape,
    ) -> Result<Buffer> {
        let bias = bias.map(|bias| &bias[..]);
        let residual = residual.map(|residual| &residual[..]);
        Ok(Buffer::rounded(conv::forward(x, filter, bias, residual, shape), x.dtype))
    }

    fn conv_input_gradient(
        &mut self,
        dy: &Buffer,
        filter: &Buffer,
        bias: Option<&Buffer>,
        shape: &ConvShape,
    ) -> Result<Buffer> {
        let mut dx = conv::input_gradient(dy, filter, shape);
        if let Some(bias) = bias {
            dx.chunks_mut(shape.inputs()).for_each(|pixel| add_to(pixel, bias));
        }
        Ok(Buffer::rounded(dx, dy.dtype))
    }

    fn conv_weight_gradient(
        &mut self,
        dy: &Buffer,
        x: &Buffer,
        shape: &ConvShape,
    ) -> Result<Buffer> {
        // cuDNN gives this gradient in the half type, where it can overflow. So must we.
        let gradient = Buffer::rounded(conv::weight_gradient(dy, x, shape), dy.dtype);
        self.cast(&gradient, FloatDType::F32)
    }

    fn map_taps(&mut self, x: &Buffer, way: Taps, outputs: usize) -> Result<Buffer> {
        Ok(Buffer::exact(conv::map_taps(x, way, outputs), FloatDType::F32))
    }

    fn channel_sums(&mut self, x: &Buffer, channels: usize) -> Result<Buffer> {
        Ok(Buffer::exact(rows::channel_sums(x, channels), FloatDType::F32))
    }

    fn norm(&mut self, x: &Buffer, gamma: &Buffer, form: NormForm) -> Result<Buffer> {
        Ok(Buffer::rounded(rows::norm(x, gamma, form), x.dtype))
    }

    fn norm_gradients(
        &mut self,
        dy: &Buffer,
        x: &Buffer,
        gamma: &Buffer,
        earlier: Option<&Buffer>,
        form: NormForm,
    ) -> Result<(Buffer, Buffer, Option<Buffer>)> {
        let (mut dx, d_gamma) = rows::norm_gradients(dy, x, gamma, form);
        if let Some(earlier) = earlier {
            let tasks = dx.par_chunks_mut(TASK).zip(earlier.par_chunks(TASK));
            tasks.for_each(|(dx, earlier)| add_to(dx, earlier));
        }
        Ok((Buffer::rounded(dx, dy.dtype), Buffer::exact(d_gamma, FloatDType::F32), None))
    }

    fn matmul(
        &mut self,
        a: (&Buffer, Matrices),
        b: (&Buffer, Matrices),
        scale: f32,
        dtype: FloatDType,
    ) -> Result<Buffer> {
        Ok(Buffer::rounded(matmul::matmul((a.0, a.1), (b.0, b.1), scale), dtype))
    }

    fn softmax(&mut self, scores: &Buffer, width: usize, dtype: FloatDType) -> Result<Buffer> {
        Ok(Buffer::rounded(rows::softmax(scores, width), dtype))
    }

    fn softmax_gradient(&mut self, y: &Buffer, dy: &Buffer, width: usize) -> Result<Buffer> {
        Ok(Buffer::rounded(rows::softmax_gradient(y, dy, width), y.dtype))
    }
}
