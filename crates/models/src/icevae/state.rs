//! What a forward pass hands from layer to layer: dropout's seed, and the frames of the chunk before.

use burn::module::Module;
use burn::nn::conv::Conv3d;
use burn::tensor::Tensor;
use nilas_core::{Result, ensure, recompute};

use super::dropout::Dropout;
use super::layers::{causal_conv, conv_after_zeros};

/// The last frames that each causal layer has seen, which carry a series on from chunk to chunk.
///
/// Start with the default. One serves one series, for encoding or for decoding.
#[derive(Clone, Debug, Default)]
pub struct Carry {
    /// One entry for each causal layer, in their order. The list is empty before the first chunk.
    frames: Vec<Option<Tensor<5>>>,
    /// The number of chunks so far.
    chunks: usize,
    /// Whether the first chunk was a clip or a latent, and its shape.
    first: Option<(&'static str, [usize; 5])>,
    /// Whether a chunk was padded in time, which only the last may be.
    pub(super) has_ended: bool,
}

impl Carry {
    pub(super) fn is_fresh(&self) -> bool {
        self.chunks == 0
    }

    /// Fails unless a chunk is of the first one's `kind`, and differs from it only in its frames.
    pub(super) fn check_chunk(&mut self, kind: &'static str, dims: [usize; 5]) -> Result<()> {
        let (first_kind, first) = *self.first.get_or_insert((kind, dims));
        ensure!(
            kind == first_kind && dims[..2] == first[..2] && dims[3..] == first[3..],
            "this Carry began with a {first_kind} of the shape {first:?}, so it can't continue with \
             a {kind} of the shape {dims:?}; use a new one for each series, and another for decoding"
        );
        Ok(())
    }
}

/// The state of one forward pass through the encoder or the decoder.
pub(super) struct State<'a> {
    dropout: Dropout,
    recomputes: bool,
    /// This is `None` unless the input is a chunk of a longer series.
    carry: Option<&'a mut Carry>,
    /// The frames that each causal layer so far keeps for the next chunk.
    kept: Vec<Option<Tensor<5>>>,
}

impl<'a> State<'a> {
    pub fn new(dropout: Dropout, recomputes: bool, carry: Option<&'a mut Carry>) -> Self {
        Self { dropout, recomputes, carry, kept: Vec::new() }
    }

    /// The dropout of the next layer, which has a mask of its own.
    pub fn next_dropout(&mut self) -> Dropout {
        self.dropout.seed = self.dropout.seed.derive("dropout", 0);
        self.dropout
    }

    /// Whether the first frame is that of the whole series, which is never merged with others.
    pub fn is_at_start(&self) -> bool {
        self.carry.as_ref().is_none_or(|carry| carry.is_fresh())
    }

    /// Calls `forward`, under [`recompute`] if the model is set to save memory.
    pub fn maybe_recompute<M: Module + 'static>(
        &self,
        layers: &M,
        x: Tensor<5>,
        forward: impl Fn(&M, Tensor<5>) -> Tensor<5> + Send + 'static,
    ) -> Result<Tensor<5>> {
        if self.recomputes { recompute(layers, x, forward) } else { Ok(forward(layers, x)) }
    }

    /// Applies `activate`, which takes each frame alone, and then the causal convolution `conv`.
    ///
    /// The two are recomputed together. The backward pass needs the convolution's input but not its
    /// output, so a compiled step repeats only `activate`.
    pub fn activate_and_conv<M: Module + 'static>(
        &mut self,
        (layer, conv): (&M, &Conv3d),
        x: Tensor<5>,
        activate: impl Fn(&M, Tensor<5>) -> Tensor<5> + Send + 'static,
    ) -> Result<Tensor<5>> {
        if self.carry.is_some() {
            return Ok(self.causal_conv(conv, activate(layer, x)));
        }
        self.maybe_recompute(&(layer.clone(), conv.clone()), x, move |(layer, conv), x| {
            causal_conv(conv, activate(layer, x))
        })
    }

    /// A causal convolution that also sees the last frames of the chunk before.
    pub fn causal_conv(&mut self, conv: &Conv3d, x: Tensor<5>) -> Tensor<5> {
        let history = conv.kernel_size[0] - 1;
        let frames = x.dims()[2];
        let x = self.prepend_past(x, history);
        let past_frames = x.dims()[2] - frames;
        conv_after_zeros(conv, x, history - past_frames)
    }

    /// Puts up to `history` frames of earlier chunks before `x`, and keeps as many for the next chunk.
    /// Each causal layer calls either this or [`skip_layer`](Self::skip_layer).
    pub fn prepend_past(&mut self, mut x: Tensor<5>, history: usize) -> Tensor<5> {
        let Some(carry) = &self.carry else { return x };
        if let Some(Some(past)) = carry.frames.get(self.kept.len()) {
            x = Tensor::cat(vec![past.clone(), x], 2);
        }
        let frames = x.dims()[2];
        let count = history.min(frames);
        // The product is a copy. A view would keep the whole chunk in memory.
        self.kept.push(Some(x.clone().detach().narrow(2, frames - count, count) * 1.0));
        x
    }

    /// Passes over a causal layer that has had no frame yet.
    pub fn skip_layer(&mut self) {
        self.kept.push(None);
    }

    /// Updates the carry for the next chunk.
    pub fn finish(self) {
        if let Some(carry) = self.carry {
            carry.frames = self.kept;
            carry.chunks += 1;
        }
    }
}
