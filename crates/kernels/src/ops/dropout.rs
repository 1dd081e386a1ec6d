//! Dropout, by a mask that is computed again for the backward pass.

use burn::tensor::Tensor;

use super::Value;
use super::operation::{Backward, Forward, Operation, Properties, Twin};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Result, ensure};
use crate::base::geometry::volume;
use crate::engine::{DropoutMask, Engine};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dropout(pub(super) DropoutMask);

impl Value<'_> {
    /// Zeroes each element with `probability`, and scales the others to keep the mean. The `seed`
    /// alone decides which.
    pub fn dropout(self, probability: f64, seed: u64) -> Self {
        if probability == 0.0 {
            return self;
        }
        self.record(|dims| {
            ensure!(
                (0.0..1.0).contains(&probability),
                "dropout must be at least 0 and below 1, not {probability}"
            );
            Ok((Dropout(DropoutMask::new(probability, seed)), vec![], dims))
        })
    }
}

impl Operation for Dropout {
    fn properties(&self) -> Properties {
        Properties { is_cheap: true, ..Properties::LINEAR }
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        let factors = (0..volume(&twin.dims)).map(|index| self.0.factor(index)).collect();
        let mask = AnyTensor::from_vec(factors, twin.dims.into(), &twin.input(0).device());
        twin.round(twin.input(0) * mask.cast(twin.wide).with_dims(twin.dims))
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        forward.engine.dropout(&forward.inputs[0], self.0)
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        let dx = backward.engine.dropout(backward.dy, self.0)?;
        backward.add(0, dx)
    }
}
