//! The shapes of a GPU's convolutions.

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

/// A convolution's stride and zero padding along frames, rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvGeometry {
    /// The step between outputs.
    pub stride: [usize; 3],
    /// The zeros before and after the input.
    pub padding: [(usize, usize); 3],
}

impl ConvGeometry {
    /// Any stride and padding.
    pub fn new(stride: [usize; 3], padding: [(usize, usize); 3]) -> Self {
        Self { stride, padding }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvShape {
    pub input: Dims,
    pub output: Dims,
    pub kernel: [usize; 3],
    pub geometry: ConvGeometry,
}

impl ConvShape {
    /// `weight` is PyTorch's: outputs, inputs, frames, rows, columns.
    #[cfg(test)]
    pub fn new(input: Dims, weight: Dims, geometry: ConvGeometry) -> Result<Self> {
        let [outputs, inputs, kernel @ ..] = weight;
        ensure!(inputs == input[4], "a convolution of {inputs} channels was given {}", input[4]);
        let mut output = [input[0], 0, 0, 0, outputs];
        for axis in 0..3 {
            let (before, after) = geometry.padding[axis];
            let stride = geometry.stride[axis];
            ensure!(
                stride > 0 && before.max(after) < kernel[axis],
                "a convolution needs strides above 0 and padding below the kernel's size \
                 {kernel:?}, not {geometry:?}"
            );
            let padded = before + input[axis + 1] + after;
            ensure!(
                padded >= kernel[axis],
                "a kernel of {kernel:?} doesn't fit an input of {:?}",
                &input[1..4]
            );
            output[axis + 1] = (padded - kernel[axis]) / stride + 1;
        }
        Ok(Self { input, output, kernel, geometry })
    }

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
