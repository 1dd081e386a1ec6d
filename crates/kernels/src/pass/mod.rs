//! Records a stretch of a model, then runs it as one Burn operation.

mod attention;
mod autodiff;
mod early;
pub(crate) mod engine;
mod execute;
pub(crate) mod geometry;
pub(crate) mod graph;
mod plain;
pub(crate) mod tape;
pub(crate) mod upsampled;
mod value;

use std::cell::RefCell;

use burn::tensor::{FloatDType, Tensor};

pub use autodiff::{backward, with_backward};
pub use early::{GradientSink, backward_into};
pub use geometry::ConvGeometry;
use graph::{Graph, Op};
pub use value::Value;

use crate::AnyTensor;
use crate::error::{Error, Result, ensure};
use crate::layout::check_device;
use crate::route::Route;

/// A stretch of a model, recorded by the methods of [`Value`] and computed by [`Pass::run`].
///
/// Between its inputs and its outputs a pass owns all memory and, on a GPU, the stream. So the
/// longer it is, the less Burn and the tuned code wait for each other. Burn's autodiff sees one
/// operation.
///
/// Values are stored in the pass's float type, and sums are formed in `f32`. Weights stay `f32`,
/// and so do their gradients.
pub struct Pass {
    dtype: FloatDType,
    recompute: bool,
    recording: RefCell<Recording>,
}

#[derive(Default)]
struct Recording {
    graph: Graph,
    leaves: Vec<AnyTensor>,
    first_error: Option<Error>,
}

impl Pass {
    /// An empty pass that computes in `dtype`.
    pub fn new(dtype: FloatDType) -> Self {
        Self { dtype, recompute: false, recording: RefCell::default() }
    }

    /// Whether the results of norms, dropout and upsampling are computed again in the backward pass
    /// instead of being kept. That about halves a residual network's activations, for a few percent
    /// more time. No result changes.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// Brings a tensor into the pass.
    pub fn input(&self, tensor: Tensor<5>) -> Value<'_> {
        let dims = tensor.dims();
        let leaf = if tensor.dtype() == self.dtype.into() {
            self.leaf(tensor.into(), dims)
        } else {
            self.parameter(tensor.into(), dims)
        };
        Value::new(self, self.push(Op::Cast, vec![leaf], dims))
    }

    /// Computes the `outputs`, in the pass's float type.
    ///
    /// A mistake made while recording, such as shapes that don't fit, is reported here.
    pub fn run<const N: usize>(&self, outputs: [Value<'_>; N]) -> Result<[Tensor<5>; N]> {
        Ok(self.run_all(&outputs)?.try_into().expect("a program gives one tensor for each output"))
    }

    /// As [`run`](Self::run), for any number of outputs.
    pub fn run_all(&self, outputs: &[Value<'_>]) -> Result<Vec<Tensor<5>>> {
        let recording = self.recording.borrow();
        if let Some(error) = &recording.first_error {
            return Err(error.clone());
        }
        let ids = outputs.iter().map(|output| output.id_in(self)).collect::<Result<Vec<_>>>()?;
        let program = recording.graph.program(ids, self.dtype, self.recompute);
        let leaves = recording.leaves.clone();
        let tensors = match leaves.first().map(AnyTensor::device) {
            None => Vec::new(),
            Some(device) => {
                for leaf in &leaves {
                    check_device(&leaf.device(), &device)?;
                    ensure!(leaf.len() > 0, "a pass can't take an empty tensor");
                }
                let tuned =
                    matches!(self.dtype, FloatDType::F32 | FloatDType::F16 | FloatDType::BF16);
                match if tuned { Route::of(&device) } else { Route::Plain } {
                    Route::Cpu => execute::run::<crate::cpu::Cpu>(program, leaves)?,
                    #[cfg(feature = "cuda")]
                    Route::Cuda => execute::run::<crate::cuda::Stretch>(program, leaves)?,
                    Route::Plain => plain::run(&program, &leaves),
                }
            }
        };
        Ok(tensors
            .into_iter()
            .zip(outputs)
            .map(|(tensor, output)| tensor.with_dims(output.dims()))
            .collect())
    }

    fn parameter(&self, tensor: AnyTensor, dims: [usize; 5]) -> usize {
        let wide = if self.dtype == FloatDType::F64 { self.dtype } else { FloatDType::F32 };
        self.leaf(tensor.cast(wide), dims)
    }

    fn leaf(&self, tensor: AnyTensor, dims: [usize; 5]) -> usize {
        let mut recording = self.recording.borrow_mut();
        let op = Op::Leaf(recording.leaves.len(), tensor.dtype().into());
        recording.leaves.push(tensor);
        recording.graph.push(op, Vec::new(), dims)
    }

    fn push(&self, op: Op, inputs: Vec<usize>, dims: [usize; 5]) -> usize {
        self.recording.borrow_mut().graph.push(op, inputs, dims)
    }
}
