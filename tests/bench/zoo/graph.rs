//! Message passing on a mesh, as in GraphCast. A batch holds the senders and receivers of the edges.

use burn::module::Param;
use burn::nn::{Initializer, LayerNorm, LayerNormConfig, Linear};
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::activation::silu;
use nilas_trainer::prelude::*;

use super::layers::linear;
use super::task::{Tokens, task};

#[derive(Module, Debug)]
struct Mlp {
    layers: [Linear; 2],
    norm: LayerNorm,
}

impl Mlp {
    fn forward(&self, parts: Vec<Tensor<2>>) -> Tensor<2> {
        let hidden = silu(self.layers[0].forward(Tensor::cat(parts, 1)));
        self.norm.forward(self.layers[1].forward(hidden))
    }
}

#[derive(Module, Debug)]
pub struct GraphNetwork {
    nodes: Param<Tensor<2>>,
    /// Each layer updates the edges, and then the nodes.
    layers: Vec<[Mlp; 2]>,
}

impl GraphNetwork {
    pub fn new([nodes, width, depth]: [usize; 3], device: &Device) -> Self {
        let mlp = |parts: usize| Mlp {
            layers: [linear(parts * width, width, device), linear(width, width, device)],
            norm: LayerNormConfig::new(width).init(device),
        };
        Self {
            nodes: Initializer::Normal { mean: 0.0, std: 0.02 }.init([nodes, width], device),
            layers: (0..depth).map(|_| [mlp(3), mlp(2)]).collect(),
        }
    }

    fn loss(&self, (senders, receivers): Tokens) -> Tensor<1> {
        let [senders, receivers] = [senders, receivers].map(|ends| ends.flatten::<1>(0, 1));
        let ends = |x: &Tensor<2>| [&senders, &receivers].map(|at| x.clone().select(0, at.clone()));
        let mut x = self.nodes.val();
        let [from, to] = ends(&x);
        let mut edges = from - to;
        for [edge_mlp, node_mlp] in &self.layers {
            let [from, to] = ends(&x);
            edges = edges.clone() + edge_mlp.forward(vec![edges, from, to]);
            let received = x.zeros_like().select_assign(
                0,
                receivers.clone(),
                edges.clone(),
                IndexingUpdateOp::Add,
            );
            x = x.clone() + node_mlp.forward(vec![x, received]);
        }
        x.square().mean()
    }
}
task!(GraphNetwork, Tokens);
