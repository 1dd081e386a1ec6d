//! `.npy` files of five axes.

use std::path::Path;

use burn::tensor::TensorData;
use ndarray::{Array5, ShapeBuilder};
use nilas_trainer::core::{Error, Result, ensure, files};
use npyz::{NpyFile, Order, WriteOptions, WriterBuilder};

pub fn read(path: &Path) -> Result<TensorData> {
    let attempt = || {
        let bytes = std::fs::read(path)?;
        let file = NpyFile::new(&bytes[..])?;
        let shape: Vec<_> = file.shape().iter().map(|&len| len as usize).collect();
        let dims: [usize; 5] = shape.clone().try_into().map_err(|_| {
            Error::invalid(format!(
                "its shape is {shape:?}, not [batch, channels, days, rows, columns]"
            ))
        })?;
        let count = dims.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
        let truncated = || Error::invalid(format!("it is truncated: its shape is {dims:?}"));
        count.filter(|&count| count <= bytes.len()).ok_or_else(truncated)?;
        ensure!(count != Some(0), "it is empty: its shape is {dims:?}");
        let (by_columns, kind) = (file.order() == Order::Fortran, file.dtype().descr());
        let values = match file.try_data::<f32>().map_err(NpyFile::try_data::<f64>) {
            Ok(singles) => singles.collect::<std::io::Result<Vec<_>>>(),
            Err(Ok(doubles)) => doubles.map(|value| Ok(value? as f32)).collect(),
            Err(Err(_)) => return Err(Error::invalid(format!("it holds {kind}, not float32"))),
        };
        let values = values.map_err(|_| truncated())?;
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "it holds NaN or infinity; set flagged cells to 0"
        );
        let array =
            Array5::from_shape_vec(dims.set_f(by_columns), values).map_err(Error::invalid)?;
        Ok(TensorData::new(array.iter().copied().collect::<Vec<_>>(), dims))
    };
    attempt().map_err(|cause| Error::reading(path, cause))
}

pub fn write(path: &Path, dims: [usize; 5], values: &[f32]) -> Result<()> {
    let (mut bytes, shape) = (Vec::new(), dims.map(|len| len as u64));
    let mut writer =
        WriteOptions::new().default_dtype().shape(&shape).writer(&mut bytes).begin_nd()?;
    writer.extend(values.iter().copied())?;
    writer.finish()?;
    files::write(path, &bytes)
}
