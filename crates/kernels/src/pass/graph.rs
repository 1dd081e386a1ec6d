//! What a pass has recorded.

use burn::tensor::FloatDType;

use super::geometry::{ConvShape, Dims};
use super::upsampled::UpsampledConv;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// The pass's tensor of this index, in this type.
    Leaf(usize, FloatDType),
    /// To the type that the pass computes in.
    Cast,
    Reshape,
    Permute([usize; 5]),
    Narrow {
        axis: usize,
        start: usize,
    },
    Concat {
        axis: usize,
    },
    Add,
    Upsample,
    /// Takes the input and the weight, then the bias and the residual where it has them.
    Conv {
        shape: ConvShape,
        bias: bool,
        residual: bool,
    },
    /// Takes the input of the upsampling and the weight, then the bias if there is one.
    UpsampledConv(UpsampledConv),
    /// Takes the input and gamma.
    Norm {
        silu: bool,
    },
    Attention,
    Dropout(Dropout),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<usize>,
    pub dims: Dims,
}

/// Nodes in the order of recording, so each follows its inputs.
#[derive(Default)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
}

/// The nodes that some outputs depend on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Program {
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
    pub dtype: FloatDType,
    /// Whether what is cheap to compute again isn't kept for the backward pass.
    pub recompute: bool,
}

impl Graph {
    pub fn push(&mut self, op: Op, inputs: Vec<usize>, dims: Dims) -> usize {
        self.nodes.push(Node { op, inputs, dims });
        self.nodes.len() - 1
    }

    pub fn program(&self, outputs: Vec<usize>, dtype: FloatDType, recompute: bool) -> Program {
        let mut needed = vec![false; self.nodes.len()];
        outputs.iter().for_each(|&id| needed[id] = true);
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if needed[id] {
                node.inputs.iter().for_each(|&input| needed[input] = true);
            }
        }
        let (mut nodes, mut new_id) = (Vec::new(), vec![0; self.nodes.len()]);
        for (id, node) in self.nodes.iter().enumerate().filter(|(id, _)| needed[*id]) {
            new_id[id] = nodes.len();
            let inputs = node.inputs.iter().map(|&input| new_id[input]).collect();
            nodes.push(Node { inputs, ..*node });
        }
        let outputs = outputs.into_iter().map(|id| new_id[id]).collect();
        Program { nodes, outputs, dtype, recompute }
    }
}

/// A mask that is a function of the seed and the element's index, so that it needn't be stored
/// and is the same on every device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dropout {
    pub seed: u64,
    /// Elements whose hash is below this are dropped.
    pub threshold: u32,
}

impl Dropout {
    pub fn new(probability: f64, seed: u64) -> Self {
        Self { seed, threshold: (probability * 2f64.powi(32)) as u32 }
    }

    /// Of the elements that are kept.
    pub fn gain(&self) -> f32 {
        (1.0 - f64::from(self.threshold) / 2f64.powi(32)).recip() as f32
    }

    /// SplitMix64, as in `elementwise.cu`.
    pub fn factor(&self, index: usize) -> f32 {
        let mut hash =
            self.seed.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        if ((hash >> 32) as u32) < self.threshold { 0.0 } else { self.gain() }
    }
}
