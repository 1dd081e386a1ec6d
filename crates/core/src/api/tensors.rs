use burn::tensor::Tensor;
use nilas_kernels::{AnyTensor, Error, Result};

/// Float tensors of any ranks: a tensor, or an `Option`, a `Vec` or a tuple of up to six of these.
pub trait Tensors: Clone + Send + 'static {
    /// The tensors, in order.
    #[doc(hidden)]
    fn list(&self) -> Vec<AnyTensor>;

    /// The same structure, filled from `tensors`.
    #[doc(hidden)]
    fn fill(&self, tensors: &mut dyn Iterator<Item = AnyTensor>) -> Result<Self>;

    /// [`fill`](Self::fill), from a whole list.
    #[doc(hidden)]
    fn with(&self, tensors: impl IntoIterator<Item = AnyTensor>) -> Result<Self> {
        self.fill(&mut tensors.into_iter())
    }
}

impl<const D: usize> Tensors for Tensor<D> {
    fn list(&self) -> Vec<AnyTensor> {
        vec![self.clone().into()]
    }

    fn fill(&self, tensors: &mut dyn Iterator<Item = AnyTensor>) -> Result<Self> {
        tensors
            .next()
            .ok_or_else(|| Error::Invalid("too few tensors for a list".into()))?
            .into_tensor()
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn list(&self) -> Vec<AnyTensor> {
        self.iter().flat_map(T::list).collect()
    }

    fn fill(&self, tensors: &mut dyn Iterator<Item = AnyTensor>) -> Result<Self> {
        self.as_ref().map(|part| part.fill(tensors)).transpose()
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    fn list(&self) -> Vec<AnyTensor> {
        self.iter().flat_map(T::list).collect()
    }

    fn fill(&self, tensors: &mut dyn Iterator<Item = AnyTensor>) -> Result<Self> {
        self.iter().map(|part| part.fill(tensors)).collect()
    }
}

macro_rules! tuples {
    ($(($($part:ident $index:tt),+))+) => {$(
        impl<$($part: Tensors),+> Tensors for ($($part,)+) {
            fn list(&self) -> Vec<AnyTensor> {
                [$(self.$index.list()),+].concat()
            }

            fn fill(&self, tensors: &mut dyn Iterator<Item = AnyTensor>) -> Result<Self> {
                Ok(($(self.$index.fill(tensors)?,)+))
            }
        }
    )+};
}

tuples! {
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
