//! Joins two values along an axis.

use burn::tensor::Tensor;

use super::Value;
use super::operation::{Backward, Forward, Operation, Properties, Twin};
use crate::base::error::{Result, ensure};
use crate::base::geometry::{Dims, View, volume};
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Concat {
    axis: usize,
    /// The length of the first input along that axis.
    first_len: usize,
}

impl Value<'_> {
    /// This value followed by `other` along `axis`.
    pub fn concat(self, other: Self, axis: usize) -> Self {
        self.record(|mut dims| {
            let more = other.dims();
            ensure!(
                axis < 5 && (0..5).all(|a| a == axis || dims[a] == more[a]),
                "can't join {dims:?} and {more:?} along axis {axis}"
            );
            let concat = Concat { axis, first_len: dims[axis] };
            dims[axis] += more[axis];
            Ok((concat, vec![other.id_in(self.pass())?], dims))
        })
    }
}

impl Concat {
    /// Where the two inputs lie in a result of these dimensions.
    fn parts(&self, dims: Dims) -> [View; 2] {
        let Self { axis, first_len } = *self;
        let whole = View::dense(dims);
        [whole.narrow(axis, 0, first_len), whole.narrow(axis, first_len, dims[axis] - first_len)]
    }
}

impl Operation for Concat {
    fn properties(&self) -> Properties {
        Properties::LINEAR
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        Tensor::cat(twin.inputs.clone(), self.axis)
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        let [first, second] = self.parts(forward.dims);
        let parts = [(&forward.inputs[0], first), (&forward.inputs[1], second)];
        forward.engine.scatter(&parts, volume(&forward.dims))
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        for (position, part) in self.parts(backward.dims).into_iter().enumerate().rev() {
            if backward.needs(position) {
                let dx = backward.engine.gather(backward.dy, part)?;
                backward.add(position, dx)?;
            }
        }
        Ok(())
    }
}
