//! Writes a trace as if it were tensor code, and can alter one of its operations on the way.

use std::cell::{Cell, RefCell};

use burn::tensor::{BoolStore, DType, Distribution, IndexingUpdateOp, Slice};
use burn_ir::{
    BaseOperationIr as Base, FloatOperationIr as Float, ModuleOperationIr as Layer,
    NumericOperationIr as Numeric, *,
};
use nilas_core::{Rng, Seed};

use super::case::{Case, data_of, readable, scope_markers};

const BOOL: DType = DType::Bool(BoolStore::U8);

/// What turns a pattern into a near miss.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// Some of the result is set to 0.
    Mask,
    /// The result is clamped.
    Clamp,
    /// The operation's constant is another. If it has none, the result is scaled.
    Constant,
    /// The result outlives the trace.
    SecondUse,
}

pub const CHANGES: [Change; 4] = [Change::Mask, Change::Clamp, Change::Constant, Change::SecondUse];

pub struct Script {
    /// The type of the inputs.
    pub dtype: DType,
    /// The factor that scales the main input.
    pub magnitude: f64,
    /// The change to make, and the place of its operation.
    change: Cell<Option<(Change, usize)>>,
    case: RefCell<Case>,
    tensors: RefCell<Vec<TensorIr>>,
    kept: RefCell<Vec<TensorId>>,
    ids: Cell<u64>,
    rng: RefCell<Rng>,
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    script: &'a Script,
    place: usize,
}

impl Script {
    pub fn new(dtype: DType, magnitude: f64, change: Option<(Change, usize)>) -> Self {
        Self {
            dtype,
            magnitude,
            change: Cell::new(change),
            case: RefCell::default(),
            tensors: RefCell::default(),
            kept: RefCell::default(),
            ids: Cell::new(0),
            rng: RefCell::new(Seed(0).rng()),
        }
    }

    /// The trace, in which only what has been kept is an output.
    pub fn finish(self) -> Case {
        let mut case = self.case.into_inner();
        for tensor in self.tensors.into_inner() {
            if !self.kept.borrow().contains(&tensor.id) && !case.inputs.contains_key(&tensor.id) {
                let tensor = TensorIr { status: TensorStatus::ReadWrite, ..tensor };
                case.operations.push(OperationIr::Drop(tensor));
            }
        }
        case
    }

    /// Has `write` add its operations in an autocast scope.
    pub fn autocast<T>(&self, products: DType, write: impl FnOnce() -> T) -> T {
        let [entry, exit] = scope_markers(products);
        self.case.borrow_mut().operations.push(entry);
        let result = write();
        self.case.borrow_mut().operations.push(exit);
        result
    }

    /// How many operations it has so far.
    pub fn operation_count(&self) -> usize {
        self.case.borrow().operations.len()
    }

    fn id(&self) -> impl FnMut() -> TensorId {
        || TensorId::new(self.ids.replace(self.ids.get() + 1))
    }

    fn value(&self, tensor: &TensorIr) -> Value<'_> {
        let mut tensors = self.tensors.borrow_mut();
        tensors.push(readable(tensor));
        Value { script: self, place: tensors.len() - 1 }
    }

    /// An input that has `value(place)` at each place, counted row by row.
    pub fn data(&self, shape: &[usize], dtype: DType, value: impl Fn(usize) -> f64) -> Value<'_> {
        let tensor = TensorIr::uninit(self.id()(), shape.to_vec().into(), dtype);
        let values = (0..shape.iter().product()).map(value).collect();
        self.case.borrow_mut().inputs.insert(tensor.id, data_of(values, shape, dtype));
        self.value(&tensor)
    }

    /// Between -2 and 2, and exact in every float type.
    pub fn draw(&self) -> f64 {
        (self.rng.borrow_mut().below(255) as f64 - 127.0) / 64.0
    }

    pub fn input(&self, shape: &[usize]) -> Value<'_> {
        self.data(shape, self.dtype, |_| self.draw())
    }

    /// Draws values as [`input`](Self::input) does, and scales them by the magnitude.
    pub fn main_input(&self, shape: &[usize]) -> Value<'_> {
        self.data(shape, self.dtype, |_| self.draw() * self.magnitude)
    }

    /// Draws values as [`input`](Self::input) does, and divides them by 256. Sums of their products
    /// with a main input then stay within the range of `f16`.
    pub fn small_input(&self, shape: &[usize]) -> Value<'_> {
        self.data(shape, self.dtype, |_| self.draw() / 256.0)
    }

    /// True at about a third of its places, and at the first `count`.
    pub fn mask(&self, shape: &[usize], count: usize) -> Value<'_> {
        self.data(shape, BOOL, |place| f64::from(self.draw() > 0.7 || place < count))
    }

    /// Adds the operation, and returns its first result.
    fn push(&self, mut operation: OperationIr) -> Value<'_> {
        struct Alter(bool);
        impl IrVisitorMut for Alter {
            fn visit_scalar_mut(&mut self, scalar: &mut ScalarIr) {
                let old = scalar.elem::<f64>();
                *scalar = ScalarIr::Float(if old == 0.0 { 0.5 } else { 0.75 * old });
                self.0 = true;
            }
        }
        let is_due = self.change.get().is_some_and(|(_, place)| place == self.operation_count());
        let change = if is_due { self.change.take().map(|(change, _)| change) } else { None };
        let mut alter = Alter(false);
        if change == Some(Change::Constant) {
            operation.visit_mut(&mut alter);
        }
        let results: Vec<_> = operation.outputs().map(|tensor| self.value(tensor)).collect();
        self.case.borrow_mut().operations.push(operation);
        let result = results[0];
        match change {
            Some(Change::SecondUse) => result.keep(),
            _ if alter.0 || !result.dtype().is_float() => result,
            Some(Change::Mask) => result.mask_fill(self.mask(&result.shape(), 1), 0.0),
            Some(Change::Clamp) => result.clamp(0.0625),
            Some(Change::Constant) => result * 0.75,
            None => result,
        }
    }
}

macro_rules! arithmetic {
    ($($name:ident, $method:ident, $with_scalar:ident;)*) => {$(
        impl std::ops::$name for Value<'_> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.numeric(Numeric::$name(BinaryOpIr::create(self.ir(), other.ir(), self.id())))
            }
        }

        impl std::ops::$name<f64> for Value<'_> {
            type Output = Self;
            fn $method(self, scalar: f64) -> Self {
                self.numeric(Numeric::$with_scalar(self.with(scalar)))
            }
        }
    )*};
}
arithmetic! {
    Add, add, AddScalar;
    Sub, sub, SubScalar;
    Mul, mul, MulScalar;
    Div, div, DivScalar;
}

impl std::ops::Neg for Value<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.numeric(Numeric::Neg(UnaryOpIr::create(self.ir(), self.id())))
    }
}

impl<'a> Value<'a> {
    pub fn ir(self) -> TensorIr {
        self.script.tensors.borrow()[self.place].clone()
    }

    pub fn shape(self) -> Vec<usize> {
        self.ir().shape.to_vec()
    }

    pub fn dtype(self) -> DType {
        self.ir().dtype
    }

    /// Makes it an output.
    pub fn keep(self) -> Self {
        self.script.kept.borrow_mut().push(self.ir().id);
        self
    }

    fn id(self) -> impl FnMut() -> TensorId {
        self.script.id()
    }

    fn with(self, scalar: f64) -> ScalarOpIr {
        ScalarOpIr::create(self.ir(), ScalarIr::Float(scalar), self.id())
    }

    fn numeric(self, operation: Numeric) -> Self {
        self.script.push(OperationIr::NumericFloat(self.dtype(), operation))
    }

    fn float(self, operation: Float) -> Self {
        self.script.push(OperationIr::Float(self.dtype(), operation))
    }

    fn base(self, operation: Base) -> Self {
        self.script.push(OperationIr::BaseFloat(operation))
    }

    /// As in `x.apply(Float::Exp)`.
    pub fn apply(self, function: fn(UnaryOpIr) -> Float) -> Self {
        self.float(function(UnaryOpIr::create(self.ir(), self.id())))
    }

    /// As in `x.reduce(Numeric::SumDim, 1)`.
    pub fn reduce(self, reduction: fn(ReduceDimOpIr) -> Numeric, axis: usize) -> Self {
        self.numeric(reduction(ReduceDimOpIr::create(self.ir(), axis, 1, self.id())))
    }

    pub fn argmax(self, axis: usize) -> Self {
        let operation = ReduceDimOpIr::create_arg(self.ir(), axis, 1, DType::I32, self.id());
        self.numeric(Numeric::ArgMax(operation))
    }

    /// As in `x.compare(Numeric::LowerElem, 0.0)`.
    pub fn compare(self, relation: fn(ScalarOpIr) -> Numeric, bound: f64) -> Self {
        let bound = ScalarIr::Float(bound);
        self.numeric(relation(ScalarOpIr::create_comparison(self.ir(), bound, BOOL, self.id())))
    }

    pub fn abs(self) -> Self {
        self.numeric(Numeric::Abs(UnaryOpIr::create(self.ir(), self.id())))
    }

    pub fn powf(self, exponent: f64) -> Self {
        self.float(Float::PowfScalar(self.with(exponent)))
    }

    /// To between `-limit` and `limit`, with the comparisons and masks that autodiff uses for that.
    pub fn clamp(self, limit: f64) -> Self {
        let low = self.mask_fill(self.compare(Numeric::GreaterElem, limit), limit);
        low.mask_fill(low.compare(Numeric::LowerElem, -limit), -limit)
    }

    pub fn mask_fill(self, mask: Self, value: f64) -> Self {
        let value = ScalarIr::Float(value);
        self.base(Base::MaskFill(MaskFillOpIr::create(self.ir(), mask.ir(), value, self.id())))
    }

    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self;
        }
        self.base(Base::Cast(CastOpIr::create(self.ir(), dtype, self.id())))
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        self.base(Base::Reshape(ShapeOpIr::reshape(self.ir(), shape.to_vec().into(), self.id())))
    }

    pub fn swap(self, first: usize, second: usize) -> Self {
        self.base(Base::SwapDims(SwapDimsOpIr::create(self.ir(), first, second, self.id())))
    }

    pub fn expand(self, shape: &[usize]) -> Self {
        self.base(Base::Expand(ShapeOpIr::expand(self.ir(), shape.to_vec().into(), self.id())))
    }

    pub fn cat(parts: &[Self], axis: usize) -> Self {
        let tensors = parts.iter().map(|part| part.ir()).collect();
        parts[0].base(Base::Cat(CatOpIr::create(tensors, axis, parts[0].id())))
    }

    /// A tensor of this type that has one value everywhere.
    pub fn full(self, shape: &[usize], value: f64) -> Self {
        let value = ScalarIr::Float(value);
        self.numeric(Numeric::Full(FullOpIr::create(
            shape.to_vec().into(),
            self.dtype(),
            value,
            self.id(),
        )))
    }

    /// Assigns this to the inside of a constant tensor. `padding` has the lengths before and after, for each axis.
    pub fn pad(self, padding: &[(usize, usize)], value: f64) -> Self {
        let axes = self.shape().into_iter().zip(padding);
        let shape: Vec<_> = axes.map(|(len, (before, after))| before + len + after).collect();
        let padded = self.full(&shape, value);
        let ranges = padded.inside(padding);
        self.base(Base::SliceAssign(SliceAssignOpIr::create(
            padded.ir(),
            ranges,
            self.ir(),
            self.id(),
        )))
    }

    /// The gradient of [`pad`](Self::pad).
    pub fn unpad(self, padding: &[(usize, usize)]) -> Self {
        self.base(Base::Slice(SliceOpIr::create(self.ir(), self.inside(padding), self.id())))
    }

    fn inside(self, padding: &[(usize, usize)]) -> Vec<Slice> {
        let axes = self.shape().into_iter().zip(padding);
        axes.map(|(len, &(before, after))| Slice::from(before..len - after)).collect()
    }

    /// Nearest-neighbour `interpolate`, and a function from its result's gradient to that of its input.
    pub fn interpolate(self, factors: [usize; 2]) -> (Self, impl Fn(Self) -> Self) {
        let size = [0, 1].map(|axis| factors[axis] * self.shape()[axis + 2]);
        let options =
            || InterpolateOptionsIr { mode: InterpolateModeIr::Nearest, align_corners: false };
        let backward = move |gradient: Self| {
            let op = InterpolateBackwardOpIr::create(
                self.ir(),
                gradient.ir(),
                size,
                options(),
                self.id(),
            );
            self.layer(Layer::InterpolateBackward(op))
        };
        (
            self.layer(Layer::Interpolate(InterpolateOpIr::create(
                self.ir(),
                size,
                options(),
                self.id(),
            ))),
            backward,
        )
    }

    /// A convolution of two or three axes, and a function from its result's gradient to the gradients
    /// of its input and its filter. With two axes, the first entries of the `options` are ignored.
    pub fn convolve(
        self,
        filter: Self,
        bias: Option<Self>,
        options: Conv3dOptionsIr,
    ) -> (Self, impl Fn(Self) -> [Self; 2]) {
        let last_two = |values: [usize; 3]| [values[1], values[2]];
        let planar = Conv2dOptionsIr {
            stride: last_two(options.stride),
            padding: last_two(options.padding).map(|zeros| (zeros, zeros)),
            dilation: last_two(options.dilation),
            groups: options.groups,
        };
        macro_rules! call {
            ($third:expr, $planar:ident $of_planar:ident, $solid:ident $of_solid:ident) => {{
                let (x, filter, id) = (self.ir(), filter.ir(), self.id());
                self.layer(match self.shape().len() {
                    4 => Layer::$planar($of_planar::create(x, filter, $third, planar.clone(), id)),
                    _ => Layer::$solid($of_solid::create(x, filter, $third, options.clone(), id)),
                })
            }};
        }
        let output = call!(bias.map(Self::ir), Conv2d Conv2dOpIr, Conv3d Conv3dOpIr);
        let backward = move |dy: Self| {
            [
                call!(dy.ir(), Conv2dXBackward Conv2dXBackwardOpIr, Conv3dXBackward Conv3dXBackwardOpIr),
                call!(dy.ir(), Conv2dWeightBackward Conv2dWeightBackwardOpIr, Conv3dWeightBackward Conv3dWeightBackwardOpIr),
            ]
        };
        (output, backward)
    }

    fn layer(self, operation: Layer) -> Self {
        self.script.push(OperationIr::Module(operation))
    }

    pub fn matmul(self, other: Self) -> Self {
        self.float(Float::Matmul(MatmulOpIr::create(self.ir(), other.ir(), self.id())))
    }

    /// Causal attention with these queries, as the one operation that it is without autodiff.
    pub fn attend(self, [keys, values, mask, bias]: [Self; 4]) -> Self {
        let options = AttentionOptionsIr { scale: None, softcap: None, is_causal: true };
        let [mask, bias] = [mask, bias].map(|extra| Some(extra.ir()));
        let attention = AttentionOpIr::create(
            self.ir(),
            keys.ir(),
            values.ir(),
            mask,
            bias,
            options,
            self.id(),
        );
        self.layer(Layer::Attention(attention))
    }

    /// The means of 2 × 2 blocks.
    pub fn average_pool(self) -> Self {
        let pool = AvgPool2dOpIr::create(self.ir(), [2; 2], [2; 2], [0; 2], true, false, self.id());
        self.layer(Layer::AvgPool2d(pool))
    }

    /// The maxima, and their places.
    pub fn max_with_indices(self, axis: usize) -> [Self; 2] {
        let operation = ReduceDimWithIndicesOpIr::create(self.ir(), axis, DType::I32, self.id());
        let indices = Value { script: self.script, place: self.script.tensors.borrow().len() + 1 };
        [self.numeric(Numeric::MaxDimWithIndices(operation)), indices]
    }

    /// Zeros like this, plus the `values` at the `indices`.
    pub fn scatter_like(self, axis: usize, indices: Self, values: Self) -> Self {
        let zeros = self.like(Base::Zeros).ir();
        let add = IndexingUpdateOp::Add;
        let scatter = ScatterOpIr::create(zeros, axis, indices.ir(), values.ir(), add, self.id());
        self.base(Base::Scatter(scatter))
    }

    /// As in `x.like(Base::Ones)`.
    pub fn like(self, creation: fn(CreationOpIr) -> Base) -> Self {
        self.base(creation(CreationOpIr::create(self.ir().shape, self.dtype(), self.id())))
    }

    /// A dropout's mask. It is an output, so that Burn can be given the same draws.
    pub fn bernoulli_like(self, chance: f64) -> Value<'a> {
        let distribution = Distribution::Bernoulli(chance);
        let draws = RandomOpIr::create(self.ir().shape, self.dtype(), distribution, self.id());
        self.script.kept.borrow_mut().push(draws.out.id);
        self.float(Float::Random(draws))
    }
}
