//! The shapes of a GPU's convolutions.

use nilas_compile::Convolution;

use crate::base::error::{Result, ensure};

/// Batch, frames, rows, columns and channels.
pub(crate) type Dims = [usize; 5];

pub(crate) fn volume(dims: &[usize]) -> usize {
    dims.iter().product()
}

pub(crate) fn dense_strides(dims: Dims) -> Dims {
    std::array::from_fn(|axis| volume(&dims[axis + 1..]))
}

/// Our kernels and cuDNN's fast ones count elements in 32 bits.
pub(crate) fn check_len(len: usize) -> Result<()> {
    ensure!(
        len <= i32::MAX as usize,
        "a tensor of {len} elements is above the GPU path's limit of 2^31; use a smaller batch \
         with more accumulation, or smaller samples"
    );
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvShape {
    pub input: Dims,
    pub output: Dims,
    pub kernel: [usize; 3],
    pub settings: Convolution,
}

impl ConvShape {
    pub fn inputs(&self) -> usize {
        self.input[4]
    }

    pub fn outputs(&self) -> usize {
        self.output[4]
    }

    pub fn taps(&self) -> usize {
        volume(&self.kernel)
    }
}
