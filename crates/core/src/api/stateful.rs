use std::collections::HashMap;

use burn::tensor::TensorData;
use nilas_kernels::AnyTensor;
use serde_json::Value;

use crate::Result;

/// A part of a run whose state checkpoints keep.
#[allow(unused_variables)]
pub trait Stateful {
    /// The state, as JSON. That has no infinity or NaN, so keep such a number as its bits or as
    /// `None`. A state with a null is given to [`restore`](Self::restore) once, to see that it comes back.
    fn state(&self) -> Result<Value> {
        Ok(Value::Null)
    }

    /// Takes back what [`state`](Self::state) gave.
    fn restore(&mut self, state: Value) -> Result<()> {
        Ok(())
    }

    /// The float tensors of the state, by name.
    fn tensors(&self) -> Result<Vec<(String, AnyTensor)>> {
        Ok(Vec::new())
    }

    /// Whether those tensors are the weights that validation sees, as an average's are. A checkpoint
    /// of weights only then keeps them too.
    fn holds_weights(&self) -> bool {
        false
    }

    /// Takes back what [`tensors`](Self::tensors) gave, after [`restore`](Self::restore).
    fn restore_tensors(&mut self, tensors: HashMap<String, TensorData>) -> Result<()> {
        Ok(())
    }
}
