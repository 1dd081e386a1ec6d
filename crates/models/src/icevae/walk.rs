//! What one pass takes from layer to layer: dropout's seed, and the frames of the chunk before.

use burn::tensor::Tensor;
use nilas_core::{Result, Seed};
use nilas_kernels::{Pass, Value};

/// The last frames that each causal layer has seen, which carry a series on from chunk to chunk.
///
/// Start with the default. One serves one series, for encoding or for decoding.
#[derive(Clone, Debug, Default)]
pub struct Carry {
    /// In the order of the layers. Empty before the first chunk.
    frames: Vec<Option<Tensor<5>>>,
    /// The chunks so far.
    chunks: usize,
    /// Whether one was padded in time, which only the last may be.
    pub(super) has_ended: bool,
}

impl Carry {
    pub(super) fn is_fresh(&self) -> bool {
        self.chunks == 0
    }
}

pub(super) struct Walk<'p, 'c> {
    dropout: f64,
    seed: Seed,
    carry: Option<&'c mut Carry>,
    /// What each causal layer so far keeps for the next chunk.
    kept: Vec<Option<Value<'p>>>,
}

impl<'p, 'c> Walk<'p, 'c> {
    pub fn training(dropout: f64, seed: Seed) -> Self {
        Self { dropout, seed, carry: None, kept: Vec::new() }
    }

    pub fn inference(carry: Option<&'c mut Carry>) -> Self {
        Self { carry, ..Self::training(0.0, Seed(0)) }
    }

    /// Each call has a mask of its own.
    pub fn dropout(&mut self, x: Value<'p>) -> Value<'p> {
        self.seed = self.seed.derive("dropout", 0);
        x.dropout(self.dropout, self.seed.0)
    }

    /// Whether the first frame is that of the whole series, which has a place of its own.
    pub fn is_at_start(&self) -> bool {
        self.carry.as_ref().is_none_or(|carry| carry.is_fresh())
    }

    /// `x` after up to `frames` earlier ones. Each causal layer calls this or [`skip`](Self::skip).
    pub fn with_past(&mut self, x: Value<'p>, frames: usize) -> Value<'p> {
        let Some(carry) = &self.carry else { return x };
        let past = carry.frames.get(self.kept.len()).cloned().flatten();
        let all = past.map_or(x, |past| x.pass().input(past).concat(x, 1));
        let count = frames.min(all.dims()[1]);
        self.kept.push(Some(all.narrow(1, all.dims()[1] - count, count)));
        all
    }

    /// For a layer that has had no frame yet.
    pub fn skip(&mut self) {
        self.kept.extend(self.carry.is_some().then_some(None));
    }

    /// Computes the `outputs`, and the carry for the next chunk.
    pub fn run<const N: usize>(
        self,
        pass: &'p Pass,
        outputs: [Value<'p>; N],
    ) -> Result<[Tensor<5>; N]> {
        let Some(carry) = self.carry else { return Ok(pass.run(outputs)?) };
        let wanted: Vec<_> =
            outputs.into_iter().chain(self.kept.iter().flatten().copied()).collect();
        let mut tensors = pass.run_all(&wanted)?.into_iter();
        let outputs =
            outputs.map(|_| tensors.next().expect("a pass gives one tensor for each output"));
        carry.frames = self
            .kept
            .iter()
            .map(|kept| kept.and_then(|_| tensors.next()).map(Tensor::detach))
            .collect();
        carry.chunks += 1;
        Ok(outputs)
    }
}
