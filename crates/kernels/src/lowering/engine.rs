//! An engine that adds nodes to a graph, in place of computing.

use burn::tensor::{DType, FloatDType};
use nilas_compile::graph::{
    Binary, Builder, Convolution, Direction, Id, Op, Reduction, Stride, Unary,
};

use crate::base::error::Result;
use crate::base::geometry::{ConvShape, Dims, Matrices, View, check_len, volume};
use crate::engine::{DropoutMask, Engine, NormForm, NormGradients, Taps};

pub(super) const F32: DType = DType::F32;

/// A dropout's seed must be its number among the pass's, whose halves the graph takes as scalars.
pub(super) struct Lowering {
    pub builder: Builder,
    /// Whether the device has convolutions that add a bias and a residual as they store.
    pub fuses_addends: bool,
}

/// A node of any shape. Its type is here, since widening a float leaves no node.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Buffer {
    pub id: Id,
    pub dtype: DType,
}

impl Lowering {
    pub fn len(&self, x: &Buffer) -> usize {
        volume(&self.builder.shape(x.id))
    }

    pub fn shaped(&mut self, x: &Buffer, shape: &[usize]) -> Id {
        self.builder.reshape(x.id, shape)
    }

    pub fn rows(&mut self, x: &Buffer, width: usize) -> Id {
        self.shaped(x, &[self.len(x) / width, width])
    }

    pub fn rounded(&mut self, id: Id, dtype: DType) -> Buffer {
        Buffer { id: self.builder.cast(id, dtype), dtype }
    }

    pub fn sum(&mut self, a: Id, b: Id) -> Id {
        self.builder.binary(Binary::Add, a, b, F32)
    }

    pub fn difference(&mut self, a: Id, b: Id) -> Id {
        self.builder.binary(Binary::Sub, a, b, F32)
    }

    pub fn product(&mut self, a: Id, b: Id) -> Id {
        self.builder.binary(Binary::Mul, a, b, F32)
    }

    /// The sum of the products along each row.
    pub fn dot(&mut self, a: Id, b: Id) -> Id {
        let products = self.product(a, b);
        self.builder.reduce(Reduction::Sum, products, &[1])
    }

    /// `operands` are the two that `direction` doesn't compute.
    fn convolve(
        &mut self,
        direction: Direction,
        operands: [&Buffer; 2],
        addends: &[Id],
        shape: &ConvShape,
    ) -> Buffer {
        let [frames, rows, columns] = shape.kernel;
        let mut shapes = vec![
            shape.input,
            [shape.outputs(), frames, rows, columns, shape.inputs()],
            shape.output,
        ];
        let own = shapes.remove(direction.place());
        let inputs = [0, 1].map(|side| self.shaped(operands[side], &shapes[side]));
        let settings = Convolution {
            stride: shape.geometry.stride,
            padding: shape.geometry.padding,
            dilation: [1; 3],
            groups: 1,
        };
        let dtype = operands[0].dtype;
        let id = self.builder.add(
            Op::Convolve(direction, settings),
            &[&inputs, addends].concat(),
            &own,
            dtype,
        );
        Buffer { id, dtype }
    }

    /// Adds a bias of one axis, or a tensor like `y`, for each of the `addends`.
    fn add_all(&mut self, y: Buffer, addends: &[Id]) -> Buffer {
        let add = |sum: Id, &addend: &Id| {
            let addend = self.builder.unsqueeze(addend, 5);
            self.builder.binary(Binary::Add, sum, addend, y.dtype)
        };
        let sum = addends.iter().fold(y.id, add);
        self.rounded(sum, y.dtype)
    }

    /// Along the axis, `a b c` become `c, b + c, a + b, a`, or the gradient goes the other way.
    fn map_axis(&mut self, taps: Id, axis: usize, way: Taps) -> Id {
        let mut shape = self.builder.shape(taps);
        shape[axis] = 3;
        let [first, second] = [0, 1].map(|shift| {
            let mut strides = [Stride::WHOLE; 4];
            let mut padding = [(0, 0); 4];
            match way {
                Taps::Spread => {
                    (strides[axis], padding[axis]) = (Stride::new(2, -1), (shift, 1 - shift))
                }
                Taps::Collect => strides[axis] = Stride::new(2 + shift, -1),
            }
            let reversed = self.builder.window(taps, &strides, &shape);
            self.builder.pad(reversed, &padding, 0.0)
        });
        self.sum(first, second)
    }
}

impl Engine for Lowering {
    type Buffer = Buffer;

    fn again(&mut self, x: &Buffer) -> Buffer {
        Buffer { id: self.builder.unary(Unary::Again, x.id, x.dtype), ..*x }
    }

    fn cast(&mut self, x: &Buffer, dtype: FloatDType) -> Result<Buffer> {
        Ok(if x.dtype == dtype.into() { *x } else { self.rounded(x.id, dtype.into()) })
    }

    fn gather(&mut self, x: &Buffer, view: View) -> Result<Buffer> {
        Ok(Buffer { id: self.read_view(x.id, view), ..*x })
    }

    fn scatter(&mut self, parts: &[(&Buffer, View)], len: usize) -> Result<Buffer> {
        let dtype = parts[0].0.dtype;
        let zeros = self.builder.constant(0.0, &[len], dtype);
        let id =
            parts.iter().fold(zeros, |whole, (part, view)| self.write_view(whole, *view, part.id));
        Ok(Buffer { id, dtype })
    }

    fn add(&mut self, x: &Buffer, y: &Buffer) -> Result<Buffer> {
        let other = self.shaped(y, &self.builder.shape(x.id));
        let sum = self.sum(x.id, other);
        Ok(self.rounded(sum, x.dtype))
    }

    fn sum_quads(&mut self, x: &Buffer, dims: Dims) -> Result<Buffer> {
        let mut shape = View::doubled(dims).dims;
        let large = self.shaped(x, &shape);
        [shape[1], shape[3]] = [1; 2];
        let [a, b, c, d] = [0, 1, 2, 3].map(|corner| {
            let strides = [0, corner / 2, 0, corner % 2, 0].map(|offset| Stride::new(offset, 1));
            self.builder.window(large, &strides, &shape)
        });
        let sum = [b, c, d].into_iter().fold(a, |sum, corner| self.sum(sum, corner));
        Ok(self.rounded(sum, x.dtype))
    }

    fn dropout(&mut self, x: &Buffer, mask: DropoutMask) -> Result<Buffer> {
        const LONG: DType = DType::I64;
        let len = self.len(x);
        let builder = &mut self.builder;
        let [high, low] = [0, 1]
            .map(|half| builder.add(Op::Scalar(2 * mask.seed as usize + half), &[], &[1], LONG));
        let high = builder.with_constant(Binary::Mul, high, 2f64.powi(32), LONG);
        let seed = builder.binary(Binary::Add, high, low, LONG);
        let places = builder.iota(0, &[len], LONG);
        let draws = builder.binary(Binary::Call("split_mix"), seed, places, LONG);
        let is_dropped =
            builder.with_constant(Binary::Less, draws, mask.threshold.into(), Builder::BOOL);
        let [zero, gain] =
            [0.0, mask.gain().into()].map(|factor| builder.constant(factor, &[1], F32));
        let factors = builder.choose(is_dropped, zero, gain, F32);
        let factors = builder.reshape(factors, &builder.shape(x.id));
        let kept = self.product(x.id, factors);
        Ok(self.rounded(kept, x.dtype))
    }

    fn filter(&mut self, weight: &Buffer, shape: &ConvShape, dtype: FloatDType) -> Result<Buffer> {
        let rounded = self.cast(weight, dtype)?;
        let taps_last = self.shaped(&rounded, &[shape.outputs(), shape.inputs(), shape.taps()]);
        Ok(Buffer { id: self.builder.transpose(taps_last), ..rounded })
    }

    fn conv(
        &mut self,
        x: &Buffer,
        filter: &Buffer,
        bias: Option<&Buffer>,
        residual: Option<&Buffer>,
        shape: &ConvShape,
    ) -> Result<Buffer> {
        let bias = bias.map(|bias| self.shaped(bias, &[shape.outputs()]));
        let residual = residual.map(|residual| self.shaped(residual, &shape.output));
        let addends: Vec<_> = bias.into_iter().chain(residual).collect();
        if self.fuses_addends && shape.suits_hopper(x.dtype.into()) {
            return Ok(self.convolve(Direction::Forward, [x, filter], &addends, shape));
        }
        let y = self.convolve(Direction::Forward, [x, filter], &[], shape);
        Ok(self.add_all(y, &addends))
    }

    fn conv_input_gradient(
        &mut self,
        dy: &Buffer,
        filter: &Buffer,
        bias: Option<&Buffer>,
        shape: &ConvShape,
    ) -> Result<Buffer> {
        let dx = self.convolve(Direction::InputGradient, [filter, dy], &[], shape);
        let bias = bias.map(|bias| self.shaped(bias, &[shape.inputs()]));
        Ok(self.add_all(dx, bias.as_slice()))
    }

    fn conv_weight_gradient(
        &mut self,
        dy: &Buffer,
        x: &Buffer,
        shape: &ConvShape,
    ) -> Result<Buffer> {
        let gradient = self.convolve(Direction::FilterGradient, [x, dy], &[], shape);
        Ok(Buffer { id: self.builder.permute(gradient.id, &[0, 4, 1, 2, 3]), dtype: F32 })
    }

    fn map_taps(&mut self, x: &Buffer, way: Taps, outputs: usize) -> Result<Buffer> {
        let shape = match way {
            Taps::Spread => [outputs, self.len(x) / outputs / 9, 3, 3],
            Taps::Collect => [self.len(x) / outputs / 16, outputs, 4, 4],
        };
        let taps = self.shaped(x, &shape);
        let taps = [2, 3].into_iter().fold(taps, |taps, axis| self.map_axis(taps, axis, way));
        Ok(Buffer { id: self.builder.swap(taps, 0, 1), dtype: F32 })
    }

    fn channel_sums(&mut self, x: &Buffer, channels: usize) -> Result<Buffer> {
        let rows = self.rows(x, channels);
        Ok(Buffer { id: self.builder.reduce(Reduction::Sum, rows, &[0]), dtype: F32 })
    }

    fn norm(&mut self, x: &Buffer, gamma: &Buffer, form: NormForm) -> Result<Buffer> {
        Ok(self.normalize(x, gamma, form))
    }

    fn norm_gradients(
        &mut self,
        dy: &Buffer,
        x: &Buffer,
        gamma: &Buffer,
        earlier: Option<&Buffer>,
        form: NormForm,
    ) -> Result<NormGradients<Buffer>> {
        Ok(self.differentiate_norm([dy, x, gamma], earlier, form))
    }

    fn matmul(
        &mut self,
        a: (&Buffer, Matrices),
        b: (&Buffer, Matrices),
        scale: f32,
        dtype: FloatDType,
    ) -> Result<Buffer> {
        let shape = [a.1.count, a.1.dims().0, b.1.dims().1];
        check_len(volume(&shape))?;
        let factors = [a, b].map(|(buffer, matrices)| self.read_matrices(buffer.id, matrices));
        let unscaled = if scale == 1.0 { dtype.into() } else { F32 };
        let product = self.builder.add(Op::Matmul(a.0.dtype), &factors, &shape, unscaled);
        let scaled = self.builder.with_constant(Binary::Mul, product, scale.into(), F32);
        Ok(self.rounded(scaled, dtype.into()))
    }

    fn softmax(&mut self, scores: &Buffer, width: usize, dtype: FloatDType) -> Result<Buffer> {
        let scores = self.rows(scores, width);
        let most = self.builder.reduce(Reduction::Max, scores, &[1]);
        let shifted = self.difference(scores, most);
        let powers = self.builder.unary(Unary::Exp, shifted, F32);
        let total = self.builder.reduce(Reduction::Sum, powers, &[1]);
        let weights = self.builder.binary(Binary::Div, powers, total, F32);
        Ok(self.rounded(weights, dtype.into()))
    }

    fn softmax_gradient(&mut self, y: &Buffer, dy: &Buffer, width: usize) -> Result<Buffer> {
        let [weights, slopes] = [y, dy].map(|x| self.rows(x, width));
        let mean = self.dot(weights, slopes);
        let excess = self.difference(slopes, mean);
        let gradient = self.product(weights, excess);
        Ok(self.rounded(gradient, y.dtype))
    }
}
