//! Sums and extremes along axes. Each keeps the reduced axes, with a length of 1.

use burn::backend::ops::{ActivationOps, FloatTensorOps, IntTensorOps};
use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::IntDType;

use super::{Kind, Value};

type AlongAxis = fn(DispatchTensor, usize) -> DispatchTensor;

impl Value {
    /// Applies the function for floats, or the one for integers, along each axis in turn.
    pub(crate) fn along(self, axes: &[usize], of_floats: AlongAxis, of_ints: AlongAxis) -> Self {
        let function = if self.kind == Kind::Float { of_floats } else { of_ints };
        let mut result = self.numeric();
        if result.rank() > 0 {
            for &axis in axes {
                result = Self::new(function(result.raw(), axis));
            }
        }
        result
    }

    pub(crate) fn sum(self, axes: &[usize]) -> Self {
        match axes {
            [_, _, ..] if self.kind == Kind::Float => {
                Self::new(Dispatch::float_sum_dims(self.raw(), axes))
            }
            _ => self.along(axes, Dispatch::float_sum_dim, Dispatch::int_sum_dim),
        }
    }

    pub(crate) fn mean(self, axes: &[usize]) -> Self {
        match axes {
            [_] => self.float().along(axes, Dispatch::float_mean_dim, Dispatch::int_mean_dim),
            _ => {
                let count = self.count(axes);
                self.float().sum(axes) / count as f64
            }
        }
    }

    /// The sum of all elements, with no axes.
    pub(crate) fn total(self) -> Self {
        self.flatten().sum(&[0]).reshape(&[])
    }

    pub(crate) fn max(self, axes: &[usize]) -> Self {
        self.along(axes, Dispatch::float_max_dim, Dispatch::int_max_dim)
    }

    pub(crate) fn min(self, axes: &[usize]) -> Self {
        self.along(axes, Dispatch::float_min_dim, Dispatch::int_min_dim)
    }

    pub(crate) fn argmax(self, axis: usize) -> Self {
        let of_floats = |own, axis| Dispatch::float_argmax(own, axis, IntDType::I64);
        self.detach().along(&[axis], of_floats, Dispatch::int_argmax)
    }

    pub(crate) fn argmin(self, axis: usize) -> Self {
        let of_floats = |own, axis| Dispatch::float_argmin(own, axis, IntDType::I64);
        self.detach().along(&[axis], of_floats, Dispatch::int_argmin)
    }

    pub(crate) fn cumsum(self, axis: usize) -> Self {
        if self.is_empty() {
            return self.numeric();
        }
        self.along(&[axis], Dispatch::float_cumsum, Dispatch::int_cumsum)
    }

    pub(crate) fn any(self, axes: &[usize]) -> Self {
        self.cast(Kind::Bool).max(axes).cast(Kind::Bool)
    }

    pub(crate) fn softmax(self, axis: usize) -> Self {
        self.float().map(|own| Dispatch::softmax(own, axis))
    }

    pub(crate) fn log_softmax(self, axis: usize) -> Self {
        self.float().map(|own| Dispatch::log_softmax(own, axis))
    }

    /// The Euclidean norm. Its gradient at zero is zero, as in PyTorch.
    pub(crate) fn norm(self, axes: &[usize]) -> Self {
        self.float().square().sum(axes).root(2.0)
    }

    /// A root whose gradient at zero is zero, where the formula gives an infinity.
    pub(crate) fn root(self, degree: f64) -> Self {
        let is_zero = self.equal(0);
        self.replace(is_zero.clone(), 1.0).power(degree.recip()).replace(is_zero, 0.0)
    }

    /// How many elements a reduction along these axes combines.
    pub(crate) fn count(&self, axes: &[usize]) -> usize {
        axes.iter().filter_map(|&axis| self.shape.get(axis)).product()
    }
}
