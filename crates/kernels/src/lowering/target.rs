use super::graphs::Subgraph;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;

type Run = fn(&Subgraph, Vec<AnyTensor>, &[i64]) -> Result<Vec<AnyTensor>>;

/// What runs the graphs: a GPU, or a test in its place.
#[derive(Clone, Copy)]
pub struct Target {
    /// Gives a graph's outputs for these inputs and scalars.
    pub run: Run,
    /// Whether it has convolutions that add a bias and a residual as they store.
    pub fuses_addends: bool,
}
