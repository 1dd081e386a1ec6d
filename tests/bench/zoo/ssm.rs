//! A state-space language model like Mamba-2. Its scan works in chunks, as products of decay matrices.

use burn::module::Param;
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::{Embedding, Initializer, Linear, PaddingConfig1d, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::activation::{silu, softplus};
use nilas_trainer::prelude::*;

use super::layers::{linear, table};
use super::task::{Tokens, task};

const HEAD: usize = 64;
const STATE: usize = 64;
const CHUNK: usize = 64;
const TAPS: usize = 4;

#[derive(Module, Debug)]
struct Block {
    norms: [RmsNorm; 2],
    input: Linear,
    conv: Conv1d,
    log_rates: Param<Tensor<1>>,
    output: Linear,
}

/// `exp(to[i] − from[j])` along the last axis, where `j` is at most `i` plus the `diagonal`, and else 0.
fn decays<const D: usize, const E: usize>([to, from]: [Tensor<D>; 2], diagonal: i64) -> Tensor<E> {
    let len = to.dims()[D - 1];
    let is_later = Tensor::<2, Bool>::tril_mask([len, len], diagonal, &to.device());
    let gaps = to.unsqueeze_dim::<E>(D) - from.unsqueeze_dim::<E>(D - 1);
    let is_later = is_later.unsqueeze::<E>().expand(gaps.dims());
    gaps.mask_fill(is_later, f32::NEG_INFINITY).exp()
}

/// `x` is `[batch, heads, chunks, CHUNK, HEAD]`, and all heads share `writes` and `reads`.
fn scan(x: Tensor<5>, log_decays: Tensor<4>, [writes, reads]: [Tensor<5>; 2]) -> Tensor<5> {
    let sums = log_decays.cumsum(3);
    let mixing =
        reads.clone().matmul(writes.clone().transpose()) * decays([sums.clone(), sums.clone()], 0);
    let within = mixing.matmul(x.clone());

    let totals = sums.clone().narrow(3, CHUNK - 1, 1);
    let to_end = (totals.clone() - sums.clone()).exp().unsqueeze_dim::<5>(4);
    let states = writes.transpose().matmul(x * to_end);
    let totals = totals.squeeze_dim::<3>(3);
    let ends = totals.clone().cumsum(2);
    let carried = decays::<3, 4>([ends.clone() - totals, ends], -1);
    let earlier = carried.matmul(states.clone().flatten::<4>(3, 4)).reshape(states.dims());
    within + reads.matmul(earlier) * sums.exp().unsqueeze_dim(4)
}

impl Block {
    fn new(width: usize, device: &Device) -> Self {
        let (inner, heads) = (2 * width, 2 * width / HEAD);
        let mixed = inner + 2 * STATE;
        let conv = Conv1dConfig::new(mixed, mixed, TAPS)
            .with_groups(mixed)
            .with_padding(PaddingConfig1d::Explicit(TAPS - 1, TAPS - 1));
        Self {
            norms: [width, inner].map(|len| RmsNormConfig::new(len).init(device)),
            input: linear(width, inner + mixed + heads, device),
            conv: conv.init(device),
            log_rates: Initializer::Zeros.init([heads], device),
            output: linear(inner, width, device),
        }
    }

    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let [batch, length, width] = x.dims();
        let (inner, heads, chunks) = (2 * width, 2 * width / HEAD, length / CHUNK);
        let all = self.input.forward(self.norms[0].forward(x));
        let gate = all.clone().narrow(2, 0, inner);
        let mixed = all.clone().narrow(2, inner, inner + 2 * STATE).transpose();
        let mixed = silu(self.conv.forward(mixed).narrow(2, 0, length)).transpose();
        let steps = softplus(all.narrow(2, 2 * inner + 2 * STATE, heads), 1.0);
        let steps = steps.transpose().reshape([batch, heads, chunks, CHUNK]);
        let shared = [0, STATE].map(|start| {
            mixed.clone().narrow(2, inner + start, STATE).reshape([batch, 1, chunks, CHUNK, STATE])
        });
        let x = mixed.narrow(2, 0, inner).reshape([batch, chunks, CHUNK, heads, HEAD]);
        let x = x.permute([0, 3, 1, 2, 4]) * steps.clone().unsqueeze_dim(4);
        let log_decays = -self.log_rates.val().exp().reshape([1, heads, 1, 1]) * steps;
        let y = scan(x, log_decays, shared).permute([0, 2, 3, 1, 4]).reshape(gate.dims());
        self.output.forward(self.norms[1].forward(y * silu(gate)))
    }
}

#[derive(Module, Debug)]
pub struct StateSpaceModel {
    words: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
}

impl StateSpaceModel {
    pub fn new([vocabulary, width, depth]: [usize; 3], device: &Device) -> Self {
        Self {
            words: table(vocabulary, width, device),
            blocks: (0..depth).map(|_| Block::new(width, device)).collect(),
            norm: RmsNormConfig::new(width).init(device),
        }
    }

    fn loss(&self, (tokens, targets): Tokens) -> Tensor<1> {
        let mut x = self.words.forward(tokens);
        for block in &self.blocks {
            x = x.clone() + block.forward(x);
        }
        let x = self.norm.forward(x).flatten::<2>(0, 1);
        loss::cross_entropy(x.matmul(self.words.weight.val().transpose()), targets.flatten(0, 1))
    }
}
task!(StateSpaceModel, Tokens);
