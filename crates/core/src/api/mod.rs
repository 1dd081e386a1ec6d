//! What a run is made of, apart from the task: data, precision, ranks and weights.

pub(crate) mod batch_hash;
pub(crate) mod batch_tensors;
pub(crate) mod batches;
pub(crate) mod bookmark;
pub(crate) mod collective;
pub(crate) mod compile_mode;
pub(crate) mod precision;
pub(crate) mod progress;
pub(crate) mod ranks;
pub(crate) mod stateful;
pub(crate) mod tensors;
pub(crate) mod weights;
