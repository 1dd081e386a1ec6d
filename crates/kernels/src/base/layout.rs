use std::ops::Range;

use burn::tensor::{DType, Device, Shape, Tensor};

use super::any_tensor::{AnyTensor, check_device};
use crate::base::error::{Result, ensure};

/// Parts start on 512-byte boundaries, as Burn's own device allocations do.
pub(crate) const ALIGNMENT: usize = 128;

/// Where each of a list of tensors lies in one flat tensor, which is `f32` by default.
///
/// Gradients and optimizer state are kept flat, so that a collective or an update is one operation.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use nilas_kernels::device::Layout;
///
/// let device = Device::flex();
/// let layout = Layout::new([[2, 3].into(), [4].into()]);
/// let parts = vec![Some(Tensor::<2>::ones([2, 3], &device).into()), None];
/// let flat = layout.accumulate(None, parts, 0.5, &device)?;
/// assert_eq!(layout.split(flat)?.remove(0).into_vec()?, [0.5; 6]);
/// # Ok::<(), nilas_kernels::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) shapes: Vec<Shape>,
    pub(crate) ranges: Vec<Range<usize>>,
    pub(crate) len: usize,
    pub(crate) dtype: DType,
}

impl Layout {
    /// Lays the shapes out in order.
    pub fn new(shapes: impl IntoIterator<Item = Shape>) -> Self {
        let shapes: Vec<_> = shapes.into_iter().collect();
        let mut ranges = Vec::new();
        let mut len = 0;
        for shape in &shapes {
            ranges.push(len..len + shape.num_elements());
            len += shape.num_elements().next_multiple_of(ALIGNMENT);
        }
        let len = len.max(ALIGNMENT);
        Self { shapes, ranges, len, dtype: DType::F32 }
    }

    /// The same layout for a flat tensor of `f64`, which takes no tuned code.
    pub fn in_f64(self) -> Self {
        Self { dtype: DType::F64, ..self }
    }

    /// The shape of each tensor.
    pub fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    /// The flat tensor's type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The layout of the tensors at these indices.
    pub fn part(&self, indices: impl IntoIterator<Item = usize>) -> Self {
        let shapes = indices.into_iter().map(|index| self.shapes[index].clone());
        Self { dtype: self.dtype, ..Self::new(shapes) }
    }

    /// The number of values in each tensor.
    pub fn sizes(&self) -> impl ExactSizeIterator<Item = usize> + DoubleEndedIterator {
        self.ranges.iter().map(Range::len)
    }

    /// A flat tensor of zeros.
    pub fn zeros(&self, device: &Device) -> Tensor<1> {
        Tensor::zeros([self.len], (&device.clone().without_autodiff(), self.dtype))
    }

    pub(crate) fn check_flat(&self, flat: &Tensor<1>, device: &Device) -> Result<()> {
        ensure!(
            flat.dims() == [self.len] && flat.dtype() == self.dtype && !flat.is_autodiff(),
            "expected a flat tensor of {} values of {:?} without autodiff, not {:?} of {:?}",
            self.len,
            self.dtype,
            flat.dims(),
            flat.dtype()
        );
        check_device(&flat.device(), device)
    }

    pub(crate) fn check_parts<'a>(
        &self,
        parts: impl ExactSizeIterator<Item = Option<&'a AnyTensor>>,
        device: &Device,
    ) -> Result<()> {
        let given = parts.len();
        let expected = self.shapes.len();
        ensure!(given == expected, "expected {expected} tensors, not {given}");
        for (index, (part, shape)) in parts.zip(&self.shapes).enumerate() {
            let Some(part) = part else { continue };
            ensure!(
                part.shape() == *shape,
                "tensor {index} has the shape {:?}, not {:?}",
                part.shape().as_slice(),
                shape.as_slice()
            );
            check_device(&part.device(), device)?;
        }
        Ok(())
    }
}
