use burn::tensor::{FloatDType, Tensor};

use super::Pass;
use super::geometry::{ConvGeometry, ConvShape, Dims, volume};
use super::graph::{Dropout, Node, Op};
use super::upsampled::UpsampledConv;
use crate::error::{Result, ensure};

/// A tensor inside a [`Pass`], not yet computed.
///
/// The layers take its axes as `[batch, frames, rows, columns, channels]`.
#[derive(Clone, Copy)]
pub struct Value<'p> {
    pass: &'p Pass,
    id: usize,
}

impl<'p> Value<'p> {
    /// The length of each axis.
    pub fn dims(self) -> [usize; 5] {
        self.pass.recording.borrow().graph.nodes[self.id].dims
    }

    /// The pass that it belongs to.
    pub fn pass(self) -> &'p Pass {
        self.pass
    }

    /// The same elements in the same order, under other axes.
    pub fn reshape(self, dims: [usize; 5]) -> Self {
        self.record(|from| {
            let count = dims.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
            ensure!(count == Some(volume(&from)), "can't reshape {from:?} to {dims:?}");
            Ok((Op::Reshape, vec![], dims))
        })
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this value.
    pub fn permute(self, axes: [usize; 5]) -> Self {
        self.record(|dims| {
            ensure!((0..5).all(|axis| axes.contains(&axis)), "{axes:?} is no permutation");
            Ok((Op::Permute(axes), vec![], axes.map(|axis| dims[axis])))
        })
    }

    /// `len` entries along `axis`, from `start`.
    pub fn narrow(self, axis: usize, start: usize, len: usize) -> Self {
        self.record(|mut dims| {
            ensure!(
                axis < 5 && len > 0 && start.saturating_add(len) <= dims[axis],
                "{dims:?} has no {len} entries from {start} along axis {axis}"
            );
            dims[axis] = len;
            Ok((Op::Narrow { axis, start }, vec![], dims))
        })
    }

    /// This value followed by `other` along `axis`.
    pub fn concat(self, other: Self, axis: usize) -> Self {
        self.record(|mut dims| {
            let more = other.dims();
            ensure!(
                axis < 5 && (0..5).all(|a| a == axis || dims[a] == more[a]),
                "can't join {dims:?} and {more:?} along axis {axis}"
            );
            dims[axis] += more[axis];
            Ok((Op::Concat { axis }, vec![other.id_in(self.pass)?], dims))
        })
    }

    /// Doubles rows and columns by repeating each pixel.
    pub fn upsample(self) -> Self {
        self.record(|[batch, frames, rows, columns, channels]| {
            Ok((Op::Upsample, vec![], [batch, frames, 2 * rows, 2 * columns, channels]))
        })
    }

    /// A convolution. The weight has PyTorch's axes: `[outputs, inputs, frames, rows, columns]`,
    /// or `[outputs, inputs, rows, columns]` to take each frame alone.
    pub fn conv<const D: usize>(
        self,
        weight: Tensor<D>,
        bias: Option<Tensor<1>>,
        geometry: ConvGeometry,
    ) -> Self {
        let conv = self.record(|dims| {
            let weight_dims = match weight.dims()[..] {
                [outputs, inputs, rows, columns] => [outputs, inputs, 1, rows, columns],
                ref other => {
                    ensure!(D == 5, "a convolution's weight has 4 or 5 axes, not {D}");
                    std::array::from_fn(|axis| other[axis])
                }
            };
            let shape = ConvShape::new(dims, weight_dims, geometry)?;
            let mut inputs = vec![self.pass.parameter(weight.into(), weight_dims)];
            if let Some(bias) = bias {
                inputs.push(self.per_channel("bias", bias, shape.outputs())?);
            }
            let op = Op::Conv { shape, bias: inputs.len() == 2, residual: false };
            Ok((op, inputs, shape.output))
        });
        // It rounds sums of taps, so full precision keeps to the definition.
        let is_half = matches!(self.pass.dtype, FloatDType::F16 | FloatDType::BF16);
        is_half.then(|| conv.on_small_grid()).flatten().unwrap_or(conv)
    }

    /// `x / max(|x|, 1e-12) · √channels · gamma` over each pixel's channels.
    pub fn norm<const D: usize>(self, gamma: Tensor<D>) -> Self {
        self.normalize(gamma, false)
    }

    /// [`norm`](Self::norm), then SiLU, in one pass over the memory.
    pub fn norm_silu<const D: usize>(self, gamma: Tensor<D>) -> Self {
        self.normalize(gamma, true)
    }

    /// One head of attention over the pixels of each frame. The channels hold queries, keys and
    /// values, a third each. Memory grows with the square of a frame's pixels.
    pub fn attention(self) -> Self {
        self.record(|mut dims| {
            ensure!(dims[4] % 3 == 0, "{} channels don't split into three", dims[4]);
            dims[4] /= 3;
            Ok((Op::Attention, vec![], dims))
        })
    }

    /// Zeroes each element with `probability`, and scales the others to keep the mean. The `seed`
    /// alone decides which.
    pub fn dropout(self, probability: f64, seed: u64) -> Self {
        if probability == 0.0 {
            return self;
        }
        self.record(|dims| {
            ensure!(
                (0.0..1.0).contains(&probability),
                "dropout must be at least 0 and below 1, not {probability}"
            );
            Ok((Op::Dropout(Dropout::new(probability, seed)), vec![], dims))
        })
    }

    pub(super) fn new(pass: &'p Pass, id: usize) -> Self {
        Self { pass, id }
    }

    pub(super) fn id_in(self, pass: &Pass) -> Result<usize> {
        ensure!(std::ptr::eq(self.pass, pass), "a value was used outside its own pass");
        Ok(self.id)
    }

    /// This convolution joined with the upsampling before it, if they are such a pair.
    fn on_small_grid(self) -> Option<Self> {
        let graph = &mut self.pass.recording.borrow_mut().graph;
        let Node { op: Op::Conv { shape, residual: false, .. }, mut inputs, dims } =
            graph.nodes[self.id].clone()
        else {
            return None;
        };
        let large = Some(&graph.nodes[inputs[0]]).filter(|node| node.op == Op::Upsample)?;
        inputs[0] = large.inputs[0];
        let conv = UpsampledConv::new(graph.nodes[inputs[0]].dims, &shape)?;
        Some(Self::new(self.pass, graph.push(Op::UpsampledConv(conv), inputs, dims)))
    }

    fn normalize<const D: usize>(self, gamma: Tensor<D>, silu: bool) -> Self {
        self.record(|dims| {
            Ok((Op::Norm { silu }, vec![self.per_channel("gamma", gamma, dims[4])?], dims))
        })
    }

    fn per_channel<const D: usize>(
        self,
        name: &str,
        tensor: Tensor<D>,
        channels: usize,
    ) -> Result<usize> {
        let count = volume(&tensor.dims());
        ensure!(count == channels, "{name} has {count} values for {channels} channels");
        Ok(self.pass.parameter(tensor.into(), [1, 1, 1, 1, channels]))
    }

    /// Adds a node whose first input is this value. After a mistake, recording goes on with this
    /// value in its place, so that model code needs no `?`.
    fn record(self, node: impl FnOnce(Dims) -> Result<(Op, Vec<usize>, Dims)>) -> Self {
        match node(self.dims()) {
            Ok((op, mut inputs, dims)) => {
                inputs.insert(0, self.id);
                Self::new(self.pass, self.pass.push(op, inputs, dims))
            }
            Err(error) => {
                self.pass.recording.borrow_mut().first_error.get_or_insert(error);
                self
            }
        }
    }
}

impl std::ops::Add for Value<'_> {
    type Output = Self;

    /// Adds two values of one shape. A convolution on the left takes the sum into its own last step.
    fn add(self, other: Self) -> Self {
        let left = self.pass.recording.borrow().graph.nodes[self.id].clone();
        let operand = |dims: Dims| {
            ensure!(dims == other.dims(), "can't add {dims:?} and {:?}", other.dims());
            other.id_in(self.pass)
        };
        match (left.op, operand(left.dims)) {
            (Op::Conv { shape, bias, residual: false }, Ok(residual)) => {
                let inputs = left.inputs.into_iter().chain([residual]).collect();
                let op = Op::Conv { shape, bias, residual: true };
                Self::new(self.pass, self.pass.push(op, inputs, left.dims))
            }
            (_, operand) => self.record(|dims| Ok((Op::Add, vec![operand?], dims))),
        }
    }
}
