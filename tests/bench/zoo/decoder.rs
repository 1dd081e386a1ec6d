//! A decoder with tied embeddings, grouped queries, and rotary embeddings that are written by hand.
//! The workloads `long` and `lora` are dense, and `moe` is a mixture of experts.

use burn::module::{Lora, ParamGroup};
use burn::nn::{Embedding, Linear, LinearConfig, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::activation::{silu, softmax};
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use nilas_trainer::prelude::*;

use super::layers::table;
use super::task::{Tokens, task};

#[derive(Clone, Copy)]
pub struct DecoderSizes {
    vocabulary: usize,
    width: usize,
    inner: usize,
    depth: usize,
    head_width: usize,
    key_heads: usize,
    experts: usize,
}

impl DecoderSizes {
    pub fn dense(
        [vocabulary, width, inner, depth]: [usize; 4],
        [head_width, key_heads]: [usize; 2],
    ) -> Self {
        Self { vocabulary, width, inner, depth, head_width, key_heads, experts: 1 }
    }

    pub fn with_experts(self, experts: usize) -> Self {
        Self { experts, ..self }
    }
}

#[derive(Module, Debug)]
struct GatedMlp {
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl GatedMlp {
    fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        self.down.forward(silu(self.gate.forward(x.clone())) * self.up.forward(x))
    }
}

#[derive(Module, Debug)]
struct Block {
    norms: [RmsNorm; 2],
    qkv: [Linear; 3],
    out: Linear,
    router: Option<Linear>,
    experts: Vec<GatedMlp>,
}

impl Block {
    /// `cos` and `sin` have a row for each position, and a column for each pair of a head's channels.
    fn attend(&self, x: Tensor<3>, cos: &Tensor<4>, sin: &Tensor<4>) -> Tensor<3> {
        let half = cos.dims()[3];
        let [q, k, v] = self.qkv.each_ref().map(|layer| {
            let y = layer.forward(x.clone());
            let [batch, length, width] = y.dims();
            y.reshape([batch, length, width / (2 * half), 2 * half]).swap_dims(1, 2)
        });
        let rotate = |x: Tensor<4>| {
            let (a, b) = (x.clone().narrow(3, 0, half), x.narrow(3, half, half));
            let first = a.clone() * cos.clone() - b.clone() * sin.clone();
            Tensor::cat(vec![first, a * sin.clone() + b * cos.clone()], 3)
        };
        let times = q.dims()[1] / k.dims()[1];
        let share = |x: Tensor<4>| x.unsqueeze_dim::<5>(2).repeat_dim(2, times).flatten::<4>(1, 2);
        let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let mixed = attention(rotate(q), share(rotate(k)), share(v), None, None, causal);
        self.out.forward(mixed.swap_dims(1, 2).flatten::<3>(2, 3))
    }

    /// With a router, each token goes to its two most likely experts.
    fn feed_forward(&self, x: Tensor<3>) -> Tensor<3> {
        let Some(router) = &self.router else { return self.experts[0].forward(x) };
        let (shape, x) = (x.dims(), x.flatten::<2>(0, 1));
        let probabilities = softmax(router.forward(x.clone()), 1);
        let chosen = probabilities.clone().detach().argtopk(2, 1);
        let weights = probabilities.gather(1, chosen.clone()).flatten::<1>(0, 1);
        let mut sum = x.zeros_like();
        for (number, expert) in self.experts.iter().enumerate() {
            let is_chosen = chosen.clone().flatten::<1>(0, 1).equal_elem(number as i64);
            let places = is_chosen.argwhere().flatten::<1>(0, 1);
            if places.dims()[0] > 0 {
                let rows = places.clone() / 2;
                let output = expert.forward(x.clone().select(0, rows.clone()))
                    * weights.clone().select(0, places).unsqueeze_dim(1);
                sum = sum.select_assign(0, rows, output, IndexingUpdateOp::Add);
            }
        }
        sum.reshape(shape)
    }
}

#[derive(Module, Debug)]
pub struct Decoder {
    words: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head_width: usize,
}

impl Decoder {
    pub fn new(sizes: DecoderSizes, device: &Device) -> Self {
        let DecoderSizes { vocabulary, width, inner, depth, head_width, key_heads, experts } =
            sizes;
        let norm = || RmsNormConfig::new(width).init(device);
        let linear = |from, to| LinearConfig::new(from, to).with_bias(false).init(device);
        let expert = |_| GatedMlp {
            gate: linear(width, inner),
            up: linear(width, inner),
            down: linear(inner, width),
        };
        let key_width = key_heads * head_width;
        let block = |_| Block {
            norms: [norm(), norm()],
            qkv: [width, key_width, key_width].map(|to| linear(width, to)),
            out: linear(width, width),
            router: (experts > 1).then(|| linear(width, experts)),
            experts: (0..experts).map(expert).collect(),
        };
        let words = table(vocabulary, width, device);
        Self { words, blocks: (0..depth).map(block).collect(), norm: norm(), head_width }
    }

    pub fn with_lora(self) -> Self {
        self.apply_lora(Lora::new(16, 32.0).set_param_group(ParamGroup::from_predicate("blocks")))
    }

    pub fn loss(&self, (tokens, targets): Tokens) -> Tensor<1> {
        let mut x = self.words.forward(tokens);
        let (length, half, device) = (x.dims()[1], self.head_width / 2, x.device());
        let count = |end: usize| Tensor::<1, Int>::arange(0..end as i64, &device).float();
        let phases = count(length).unsqueeze_dim::<2>(1)
            * (count(half) * (-9.21 / half as f32)).exp().unsqueeze();
        let [cos, sin] = [phases.clone().cos(), phases.sin()].map(Tensor::unsqueeze::<4>);
        for block in &self.blocks {
            x = x.clone() + block.attend(block.norms[0].forward(x), &cos, &sin);
            x = x.clone() + block.feed_forward(block.norms[1].forward(x));
        }
        let x = self.norm.forward(x).flatten::<2>(0, 1);
        loss::cross_entropy(x.matmul(self.words.weight.val().transpose()), targets.flatten(0, 1))
    }
}
task!(Decoder, Tokens);
