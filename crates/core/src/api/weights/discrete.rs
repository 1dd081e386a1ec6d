use burn::tensor::{Bool, DType, Device, Int, Shape, Tensor, TensorData};

use crate::{Error, Result};

/// An integer or Boolean tensor of any rank.
#[derive(Clone, Debug)]
pub(crate) struct Discrete {
    shape: Shape,
    values: Values,
}

#[derive(Clone, Debug)]
enum Values {
    Int(Tensor<1, Int>),
    Bool(Tensor<1, Bool>),
}

impl<const D: usize> From<Tensor<D, Int>> for Discrete {
    fn from(tensor: Tensor<D, Int>) -> Self {
        let shape = tensor.shape();
        Self { values: Values::Int(tensor.reshape([shape.num_elements()])), shape }
    }
}

impl<const D: usize> From<Tensor<D, Bool>> for Discrete {
    fn from(tensor: Tensor<D, Bool>) -> Self {
        let shape = tensor.shape();
        Self { values: Values::Bool(tensor.reshape([shape.num_elements()])), shape }
    }
}

impl Discrete {
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The values on the host, as `i64` or `bool` whatever the device holds. It waits for the device.
    pub fn to_data(&self) -> Result<TensorData> {
        Ok(match &self.values {
            Values::Int(values) => {
                let data = values.clone().try_into_data().map_err(Error::failed)?;
                TensorData::new(data.iter::<i64>().collect(), self.shape.clone())
            }
            Values::Bool(values) => {
                let data = values.clone().try_into_data().map_err(Error::failed)?;
                TensorData::new(data.iter::<bool>().collect(), self.shape.clone())
            }
        })
    }

    /// A tensor of this one's type and device that holds `data`.
    pub fn like(&self, data: &TensorData) -> Result<Self> {
        let shape = data.shape().clone();
        let len = [shape.num_elements()];
        let values = match &self.values {
            Values::Int(own) if !data.dtype().is_float() => {
                let values = TensorData::new(data.iter::<i64>().collect(), len);
                Values::Int(integers(values, &own.device(), own.dtype())?)
            }
            Values::Bool(own) if !data.dtype().is_float() => {
                let values = TensorData::new(data.iter::<bool>().collect(), len);
                Values::Bool(Tensor::from_data(values, &own.device()))
            }
            _ => {
                return Err(Error::invalid(
                    "it holds no floats in the model, and does where it is stored",
                ));
            }
        };
        Ok(Self { shape, values })
    }

    pub fn into_int<const D: usize>(self) -> Option<Tensor<D, Int>> {
        let Values::Int(values) = self.values else { return None };
        (self.shape.num_dims() == D).then(|| values.reshape(self.shape.dims::<D>()))
    }

    pub fn into_bool<const D: usize>(self) -> Option<Tensor<D, Bool>> {
        let Values::Bool(values) = self.values else { return None };
        (self.shape.num_dims() == D).then(|| values.reshape(self.shape.dims::<D>()))
    }
}

fn integers(values: TensorData, device: &Device, dtype: DType) -> Result<Tensor<1, Int>> {
    let bits = 8 * dtype.size() as u32;
    let range = if dtype.is_uint() { 0..1i128 << bits } else { -1 << (bits - 1)..1 << (bits - 1) };
    if let Some(value) = values.iter::<i64>().find(|value| !range.contains(&i128::from(*value))) {
        return Err(Error::invalid(format!(
            "its stored value {value} doesn't fit {}",
            dtype.name()
        )));
    }
    Ok(Tensor::from_data(values.convert_dtype(dtype), (device, dtype)))
}
