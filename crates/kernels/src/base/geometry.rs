//! Shapes and strides.

#[cfg(feature = "internal-lowering")]
use burn::tensor::FloatDType;

use crate::base::error::{Result, ensure};

/// Batch, frames, rows, columns and channels, unless a permutation has made them something else.
pub(crate) type Dims = [usize; 5];

pub(crate) fn volume(dims: &[usize]) -> usize {
    dims.iter().product()
}

/// Our kernels and cuDNN's fast ones count elements in 32 bits.
#[cfg(feature = "internal-lowering")]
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
#[non_exhaustive]
pub struct ConvGeometry {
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

    /// Keeps the size, and lets a frame see only itself and earlier ones.
    pub fn causal([frames, rows, columns]: [usize; 3]) -> Self {
        let centred = |size: usize| (size / 2, size.saturating_sub(1) / 2);
        Self::new([1; 3], [(frames.saturating_sub(1), 0), centred(rows), centred(columns)])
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

    /// Whether our own kernels for Hopper GPUs cover it.
    #[cfg(feature = "internal-lowering")]
    pub fn suits_hopper(&self, dtype: FloatDType) -> bool {
        matches!(dtype, FloatDType::F16 | FloatDType::BF16)
            && self.inputs().is_multiple_of(8)
            && self.outputs().is_multiple_of(8)
            && self.kernel[1..] == [3, 3]
            && self.geometry.stride == [1; 3]
            && self.geometry.padding[1..] == [(1, 1); 2]
    }

    pub fn taps(&self) -> usize {
        volume(&self.kernel)
    }
}

/// A strided window on a dense buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View {
    pub dims: Dims,
    pub strides: Dims,
    pub offset: usize,
}

impl View {
    pub fn dense(dims: Dims) -> Self {
        let strides = std::array::from_fn(|axis| volume(&dims[axis + 1..]));
        Self { dims, strides, offset: 0 }
    }

    pub fn permute(self, axes: [usize; 5]) -> Self {
        let dims = axes.map(|a| self.dims[a]);
        let strides = axes.map(|a| self.strides[a]);
        Self { dims, strides, ..self }
    }

    pub fn narrow(mut self, axis: usize, start: usize, len: usize) -> Self {
        self.offset += start * self.strides[axis];
        self.dims[axis] = len;
        self
    }

    /// Reads each pixel of a dense buffer twice along rows and twice along columns.
    pub fn doubled([batch, frames, rows, columns, channels]: Dims) -> Self {
        Self {
            dims: [batch * frames * rows, 2, columns, 2, channels],
            strides: [columns * channels, 0, channels, 0, 1],
            offset: 0,
        }
    }

    pub fn len(&self) -> usize {
        volume(&self.dims)
    }
}

/// A batch of matrices inside a buffer. Each is stored row by row, `pitch` elements apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrices {
    pub count: usize,
    pub rows: usize,
    pub columns: usize,
    pub pitch: usize,
    pub offset: usize,
    pub transposed: bool,
}

impl Matrices {
    pub fn dense(count: usize, rows: usize, columns: usize) -> Self {
        Self { count, rows, columns, pitch: columns, offset: 0, transposed: false }
    }

    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Rows and columns as a product sees them.
    pub fn dims(&self) -> (usize, usize) {
        if self.transposed { (self.columns, self.rows) } else { (self.rows, self.columns) }
    }

    pub fn stride(&self) -> usize {
        self.rows * self.pitch
    }
}
