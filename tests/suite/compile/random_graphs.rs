//! Draws graphs of Burn's operations.
//!
//! Each tensor has a bound on its values and one on its rounding error. Whatever jumps, such as a
//! comparison, is applied only to exact values, so every result has one right answer.

use std::collections::HashMap;

use burn::tensor::{BoolStore, DType, IndexingUpdateOp, Slice};
use burn_ir::{
    BaseOperationIr as Base, BoolOperationIr as Bool, FloatOperationIr as Float,
    IntOperationIr as Int, ModuleOperationIr as Layer, NumericOperationIr as Numeric, *,
};
use nilas_core::{Rng, Seed};

use super::case::{Case, data_of, readable, scope_markers};

const BOOL: DType = DType::Bool(BoolStore::U8);
const EPSILON: f64 = 1e-6;
const MOST_ELEMENTS: usize = 100_000;

#[derive(Clone)]
struct Drawn {
    tensor: TensorIr,
    bound: f64,
    error: f64,
}

impl Drawn {
    fn shape(&self) -> Vec<usize> {
        self.tensor.shape.to_vec()
    }

    fn dtype(&self) -> DType {
        self.tensor.dtype
    }

    fn ir(&self) -> TensorIr {
        self.tensor.clone()
    }
}

struct Drawing {
    rng: Rng,
    case: Case,
    tensors: Vec<Drawn>,
    ids: u64,
    /// The relative error of one rounding to autocast's half type, or 0 without autocast.
    half_error: f64,
}

/// A graph whose products compute in this type, and how far each of its tensors may be from Burn's.
pub fn draw(seed: u64, products: DType) -> (Case, HashMap<TensorId, f64>) {
    let is_mixed = products != DType::F32;
    let half_error = products.finfo().filter(|_| is_mixed).map_or(0.0, |half| half.epsilon / 2.0);
    let rng = Seed(seed).rng();
    let mut drawing =
        Drawing { rng, case: Case::default(), tensors: Vec::new(), ids: 0, half_error };
    let shape = match drawing.rng.below(8) {
        0 => drawing
            .pick(&[
                &[40_009][..],
                &[2, 20_000],
                &[997, 40],
                &[6, 64, 120],
                &[4, 16, 24, 24],
                &[3, 4099],
            ])
            .to_vec(),
        1 => vec![drawing.pick(&[0, 3]), drawing.pick(&[0, 8])],
        _ => (0..=drawing.rng.below(4))
            .map(|_| drawing.pick(&[1, 2, 3, 4, 5, 8, 8, 12, 16]))
            .collect(),
    };
    let dtype = drawing.pick(&[DType::F32, DType::F32, DType::F32, DType::I32, DType::I64, BOOL]);
    let first = drawing.input(&shape, dtype, 0..5);
    drawing.tensors.push(first);
    for _ in 0..6 + drawing.rng.below(20) {
        let reach = drawing.pick(&[1, 1, 1, 3, usize::MAX]).min(drawing.tensors.len());
        let x = drawing.tensors[drawing.tensors.len() - 1 - drawing.rng.below(reach)].clone();
        drawing.extend(x);
    }
    let Drawing { mut rng, mut case, tensors, .. } = drawing;
    if is_mixed {
        let [entry, exit] = scope_markers(products);
        case.operations.insert(0, entry);
        case.operations.push(exit);
    }
    for Drawn { tensor, .. } in &tensors[1..tensors.len().max(2) - 1] {
        if rng.below(5) > 0 {
            case.operations.push(OperationIr::Drop(TensorIr {
                status: TensorStatus::ReadWrite,
                ..tensor.clone()
            }));
        }
    }
    (case, tensors.iter().map(|drawn| (drawn.tensor.id, drawn.error)).collect())
}

fn base(dtype: DType, operation: Base) -> OperationIr {
    match dtype {
        DType::Bool(_) => OperationIr::BaseBool(operation),
        _ if dtype.is_float() => OperationIr::BaseFloat(operation),
        _ => OperationIr::BaseInt(operation),
    }
}

fn numeric(dtype: DType, operation: Numeric) -> OperationIr {
    if dtype.is_float() {
        OperationIr::NumericFloat(dtype, operation)
    } else {
        OperationIr::NumericInt(dtype, operation)
    }
}

impl Drawing {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.below(choices.len())].clone()
    }

    fn id(&mut self) -> impl FnMut() -> TensorId + use<> {
        self.ids += 2;
        let mut next = self.ids - 2..;
        move || TensorId::new(next.next().unwrap_or_default())
    }

    fn input(&mut self, shape: &[usize], dtype: DType, range: std::ops::Range<i64>) -> Drawn {
        let range = if dtype.is_bool() { 0..2 } else { range };
        let draw =
            |_| (range.start + self.rng.below((range.end - range.start) as usize) as i64) as f64;
        let values = (0..shape.iter().product()).map(draw).collect::<Vec<_>>();
        let tensor = readable(&TensorIr::uninit(self.id()(), shape.to_vec().into(), dtype));
        self.case.inputs.insert(tensor.id, data_of(values, shape, dtype));
        Drawn { tensor, bound: range.start.abs().max(range.end) as f64, error: 0.0 }
    }

    /// An earlier tensor that broadcasts with `x`, or else a new one.
    fn partner(&mut self, x: &Drawn, dtype: DType) -> Drawn {
        let shape = x.shape();
        let fits = |other: &&Drawn| {
            let own = other.shape();
            other.dtype() == dtype
                && own.len() == shape.len()
                && own.iter().zip(&shape).all(|(a, b)| a == b || *a == 1)
        };
        let known: Vec<_> = self.tensors.iter().filter(fits).cloned().collect();
        if !known.is_empty() && self.rng.below(3) > 0 {
            return self.pick(&known);
        }
        let shape: Vec<_> = shape.iter().map(|&len| self.pick(&[len, len, 1])).collect();
        self.input(&shape, dtype, -3..4)
    }

    fn push(&mut self, operation: OperationIr, bound: f64, error: f64) -> Drawn {
        let rounding = (EPSILON + self.half_error) * bound;
        let drawn = |tensor: &TensorIr| {
            let error = if error > 0.0 && tensor.dtype.is_float() { error + rounding } else { 0.0 };
            Drawn { tensor: readable(tensor), bound, error }
        };
        let first = self.tensors.len();
        self.tensors.extend(operation.outputs().map(drawn));
        self.case.operations.push(operation);
        self.tensors[first].clone()
    }

    fn extend(&mut self, x: Drawn) {
        let dtype = x.dtype();
        let id = self.id();
        if x.bound > 500.0 && !dtype.is_bool() {
            let [low, high] = [-7, 9].map(|limit| ScalarIr::new(limit, &dtype));
            self.push(
                numeric(dtype, Numeric::Clamp(ClampOpIr::create(x.ir(), low, high, id))),
                9.0,
                x.error,
            );
            return;
        }
        match self.rng.below(10) {
            _ if x.tensor.shape.num_elements() == 0 => self.on_empty(x),
            0 | 4 if self.half_error > 0.0 && dtype.is_float() => self.layer(x),
            0..=2 => self.rearrange(x),
            3 => self.index(x),
            _ if dtype.is_bool() => self.logic(x),
            4..=6 => self.arithmetic(x),
            7 => self.reduce(x),
            8 if x.error == 0.0 => self.jump(x),
            _ if dtype.is_float() => self.layer(x),
            _ => self.reduce(x),
        }
    }

    fn on_empty(&mut self, x: Drawn) {
        let id = self.id();
        let mut shape = x.shape();
        let dim = shape.iter().position(|&len| len == 0).unwrap_or(0);
        shape[dim] = 3;
        let other = self.input(&shape, x.dtype(), -3..4);
        self.push(
            base(x.dtype(), Base::Cat(CatOpIr::create(vec![x.ir(), other.ir()], dim, id))),
            x.bound.max(4.0),
            x.error,
        );
    }

    fn slices(&mut self, shape: &[usize], steps: &[isize]) -> Vec<Slice> {
        let slice = |&len: &usize| {
            let unit = if len % 8 == 0 { self.pick(&[1, 8]) } else { 1 };
            let start = self.rng.below(len / unit) * unit * self.rng.below(2);
            let end = len - self.rng.below((len - start) / unit) * unit * self.rng.below(2);
            Slice::new(start as isize, Some(end as isize), self.pick(steps))
        };
        shape.iter().map(slice).collect()
    }

    fn rearrange(&mut self, x: Drawn) {
        let id = self.id();
        let mut shape = x.shape();
        let axis = self.rng.below(shape.len());
        let may_grow = 3 * x.tensor.shape.num_elements() <= MOST_ELEMENTS;
        let mut other = x.clone();
        let operation = match self.rng.below(9) {
            0 | 1 => {
                let mut rest = x.tensor.shape.num_elements();
                let mut lens = Vec::new();
                for _ in 0..self.rng.below(4) {
                    lens.push(self.pick(&Vec::from_iter(
                        (1..=rest.min(32)).filter(|len| rest.is_multiple_of(*len)),
                    )));
                    rest /= lens[lens.len() - 1];
                }
                lens.insert(self.rng.below(lens.len() + 1), rest);
                Base::Reshape(ShapeOpIr::reshape(x.ir(), lens.into(), id))
            }
            2 => Base::Flip(FlipOpIr::create(x.ir(), vec![axis], id)),
            3 => Base::Slice(SliceOpIr::create(
                x.ir(),
                self.slices(&shape, &[1, 1, 1, 2, -1, -3]),
                id,
            )),
            4 if may_grow && shape[axis] == 1 => {
                shape[axis] = 3;
                Base::Expand(ShapeOpIr::expand(x.ir(), shape.into(), id))
            }
            4 if may_grow => Base::RepeatDim(RepeatDimOpIr::create(x.ir(), axis, 3, id)),
            5 if may_grow => {
                shape[axis] = self.pick(&[1, shape[axis]]);
                other = self.input(&shape, x.dtype(), -3..4);
                Base::Cat(CatOpIr::create(vec![other.ir(), x.ir(), x.ir()], axis, id))
            }
            6 => {
                let slices = self.slices(&shape, &[1, 1, 1, 1, 1, 2]);
                let lens: Vec<_> =
                    slices.iter().zip(&shape).map(|(slice, &len)| slice.output_size(len)).collect();
                other = self.input(&lens, x.dtype(), -3..4);
                Base::SliceAssign(SliceAssignOpIr::create(x.ir(), slices, other.ir(), id))
            }
            _ => {
                let mut axes: Vec<_> = (0..shape.len()).collect();
                self.rng.shuffle(&mut axes);
                Base::Permute(PermuteOpIr::create(x.ir(), axes, id))
            }
        };
        self.push(base(x.dtype(), operation), x.bound.max(other.bound), x.error);
    }

    fn index(&mut self, x: Drawn) {
        let id = self.id();
        let mut shape = x.shape();
        let axis = self.rng.below(shape.len());
        let range = 0..shape[axis] as i64;
        let dtype = x.dtype();
        shape[axis] = self
            .pick(&[1, 1, 2, 7, 300])
            .min(MOST_ELEMENTS * shape[axis] / x.tensor.shape.num_elements());
        let kind = self.rng.below(if dtype.is_bool() { 2 } else { 4 });
        let indices = self
            .input(
                if kind.is_multiple_of(2) { &shape } else { &shape[axis..=axis] },
                DType::I32,
                range,
            )
            .ir();
        let mut addends = || self.input(&shape, dtype, -3..4).ir();
        let operation = match kind {
            0 => Base::Gather(GatherOpIr::create(x.ir(), axis, indices, id)),
            1 => Base::Select(SelectOpIr::create(x.ir(), axis, indices, id)),
            2 => Base::Scatter(ScatterOpIr::create(
                x.ir(),
                axis,
                indices,
                addends(),
                IndexingUpdateOp::Add,
                id,
            )),
            _ => Base::SelectAssign(SelectAssignOpIr::create(
                x.ir(),
                axis,
                indices,
                addends(),
                IndexingUpdateOp::Add,
                id,
            )),
        };
        let terms = if kind < 2 { 0.0 } else { shape[axis] as f64 };
        let bound = x.bound + 4.0 * terms;
        self.push(
            base(dtype, operation),
            bound,
            if x.error > 0.0 { x.error + EPSILON * terms * bound } else { 0.0 },
        );
    }

    fn logic(&mut self, x: Drawn) {
        let id = self.id();
        let other = self.partner(&x, BOOL).ir();
        let operation = match self.rng.below(6) {
            0 => Bool::Not(UnaryOpIr::create(x.ir(), id)),
            1 => Bool::And(BinaryOpIr::create(x.ir(), other, id)),
            2 => Bool::Or(BinaryOpIr::create(x.ir(), other, id)),
            3 => Bool::IntoInt(CastOpIr::create(x.ir(), DType::I32, id)),
            _ => Bool::IntoFloat(CastOpIr::create(x.ir(), DType::F32, id)),
        };
        self.push(OperationIr::Bool(operation), 1.0, 0.0);
    }

    fn arithmetic(&mut self, x: Drawn) {
        let id = self.id();
        let dtype = x.dtype();
        let y = self.partner(&x, dtype);
        let scalar = ScalarIr::new(self.pick(&[-3, -1, 0, 1, 2]), &dtype);
        let sum = (x.bound + y.bound.max(3.0), x.error + y.error);
        let (operation, (bound, error)) = match self.rng.below(9) {
            0 => (numeric(dtype, Numeric::Add(BinaryOpIr::create(x.ir(), y.ir(), id))), sum),
            1 => (numeric(dtype, Numeric::Sub(BinaryOpIr::create(x.ir(), y.ir(), id))), sum),
            2 | 3 if x.bound * y.bound < 1e5 => {
                let error = x.error * y.bound + y.error * x.bound;
                (
                    numeric(dtype, Numeric::Mul(BinaryOpIr::create(y.ir(), x.ir(), id))),
                    (x.bound * y.bound, error),
                )
            }
            4 => (
                numeric(dtype, Numeric::MulScalar(ScalarOpIr::create(x.ir(), scalar, id))),
                (3.0 * x.bound, 3.0 * x.error),
            ),
            5 => (numeric(dtype, Numeric::AddScalar(ScalarOpIr::create(x.ir(), scalar, id))), sum),
            6 => (numeric(dtype, Numeric::Abs(UnaryOpIr::create(x.ir(), id))), (x.bound, x.error)),
            7 if dtype.is_float() => {
                let function = self.pick(&[Float::Tanh, Float::Sin, Float::Erf]);
                (
                    OperationIr::Float(dtype, function(UnaryOpIr::create(x.ir(), id))),
                    (1.0, 2.0 * x.error + EPSILON * x.bound.max(1.0)),
                )
            }
            _ => {
                let mask = self.partner(&x, BOOL).ir();
                (base(dtype, Base::MaskFill(MaskFillOpIr::create(x.ir(), mask, scalar, id))), sum)
            }
        };
        self.push(operation, bound, error);
    }

    fn reduce(&mut self, x: Drawn) {
        let id = self.id();
        let dtype = x.dtype();
        let shape = x.shape();
        let axis = self.rng.below(shape.len());
        let along = |id| ReduceDimOpIr::create(x.ir(), axis, 1, id);
        let operation = match self.rng.below(8) {
            0 => Numeric::MaxDim(along(id)),
            1 => Numeric::MinDim(along(id)),
            2 if dtype.is_float() => Numeric::MeanDim(along(id)),
            3 => Numeric::Sum(ReduceOpIr::create(x.ir(), id)),
            4 => Numeric::CumSum(DimOpIr::create(x.ir(), axis, id)),
            5 if shape.len() > 2 => {
                Numeric::SumDims(ReduceDimsOpIr::create(x.ir(), vec![0, shape.len() - 1], id))
            }
            _ => Numeric::SumDim(along(id)),
        };
        let terms = match &operation {
            Numeric::MaxDim(_) | Numeric::MinDim(_) | Numeric::MeanDim(_) => 1,
            Numeric::Sum(_) | Numeric::SumDims(_) => x.tensor.shape.num_elements(),
            _ => shape[axis],
        } as f64;
        let bound = terms * x.bound;
        let rounds = x.error > 0.0 || bound > 1e7 || matches!(operation, Numeric::MeanDim(_));
        self.push(
            numeric(dtype, operation),
            bound,
            if rounds { terms * x.error + 1e-4 * bound + EPSILON } else { 0.0 },
        );
    }

    fn jump(&mut self, x: Drawn) {
        let mut id = self.id();
        let dtype = x.dtype();
        let y = Some(self.partner(&x, dtype)).filter(|y| y.error == 0.0).unwrap_or(x.clone());
        let axis = self.rng.below(x.shape().len());
        let divisor = ScalarIr::new(self.pick(&[-3, 2, 5]), &dtype);
        let operation = match self.rng.below(7) {
            0 => numeric(
                dtype,
                Numeric::Greater(BinaryOpIr::create_comparison(x.ir(), y.ir(), BOOL, id)),
            ),
            1 => base(dtype, Base::Equal(BinaryOpIr::create_comparison(x.ir(), y.ir(), BOOL, id))),
            2 => numeric(
                dtype,
                Numeric::LowerEqualElem(ScalarOpIr::create_comparison(x.ir(), divisor, BOOL, id)),
            ),
            3 => numeric(
                dtype,
                Numeric::ArgMax(ReduceDimOpIr::create_arg(x.ir(), axis, 1, DType::I32, id)),
            ),
            4 => numeric(dtype, Numeric::RemScalar(ScalarOpIr::create(x.ir(), divisor, id))),
            5 if dtype.is_float() => {
                let half = CastOpIr::create(x.ir(), self.pick(&[DType::BF16, DType::F16]), &mut id);
                self.case.operations.push(base(dtype, Base::Cast(half.clone())));
                base(
                    dtype,
                    Base::Cast(CastOpIr::create(
                        TensorIr { status: TensorStatus::ReadWrite, ..half.out },
                        dtype,
                        id,
                    )),
                )
            }
            _ if dtype.is_float() => {
                OperationIr::Float(dtype, Float::IntoInt(CastOpIr::create(x.ir(), DType::I32, id)))
            }
            _ => OperationIr::Int(Int::IntoFloat(CastOpIr::create(x.ir(), DType::F32, id))),
        };
        let places = if matches!(operation.outputs().next(), Some(out) if out.shape != x.tensor.shape)
        {
            x.shape()[axis]
        } else {
            5
        };
        self.push(operation, (1.01 * x.bound).max(places as f64), 0.0);
    }

    /// A matrix product, a convolution or a pooling.
    fn layer(&mut self, x: Drawn) {
        let id = self.id();
        let dtype = x.dtype();
        let shape = x.shape();
        let (operation, terms) = match (&shape[..], self.rng.below(4)) {
            (&[_, channels, (3..), (3..)], 0) => {
                let groups = self.pick(&[1, channels]);
                let filter = self.input(&[2 * groups, channels / groups, 3, 2], dtype, -1..2).ir();
                let bias = Some(self.input(&[2 * groups], dtype, -1..2).ir());
                let options = Conv2dOptionsIr {
                    stride: [self.pick(&[1, 2]), 1],
                    padding: [(1, 1), (0, 0)],
                    dilation: [1, self.pick(&[1, 2])],
                    groups,
                };
                (
                    OperationIr::Module(Layer::Conv2d(Conv2dOpIr::create(
                        x.ir(),
                        filter,
                        bias,
                        options,
                        id,
                    ))),
                    6 * channels + 1,
                )
            }
            (&[_, _, (3..), (3..)], 1) => {
                let [kernel, stride] =
                    [[2, 3], [1, 3]].map(|lens| [self.pick(&lens), self.pick(&[2, lens[1]])]);
                let padding = [self.rng.below(2); 2];
                let pool = AvgPool2dOpIr::create(x.ir(), kernel, stride, padding, true, false, id);
                let gradient = self
                    .push(OperationIr::Module(Layer::AvgPool2d(pool)), x.bound, x.error + EPSILON)
                    .ir();
                let back = AvgPool2dBackwardOpIr::create(
                    x.ir(),
                    gradient,
                    kernel,
                    stride,
                    padding,
                    true,
                    false,
                    self.id(),
                );
                self.push(
                    OperationIr::Module(Layer::AvgPool2dBackward(back)),
                    x.bound,
                    x.error + 9.0 * EPSILON * (1.0 + x.bound),
                );
                return;
            }
            (&[_, _, (3..), (3..)], 2) if x.error == 0.0 => {
                let [kernel, stride] =
                    [[2, 3], [1, 3]].map(|lens| [self.pick(&lens), self.pick(&[2, lens[1]])]);
                let padding = [self.rng.below(2); 2];
                let pool = MaxPool2dWithIndicesOpIr::create(
                    x.ir(),
                    kernel,
                    stride,
                    padding,
                    [1; 2],
                    false,
                    DType::I32,
                    id,
                );
                let [gradient, indices] = [&pool.out, &pool.out_indices].map(readable);
                self.push(
                    OperationIr::Module(Layer::MaxPool2dWithIndices(pool)),
                    x.bound.max((shape[2] * shape[3]) as f64),
                    0.0,
                );
                let back = MaxPool2dWithIndicesBackwardOpIr::create(
                    x.ir(),
                    gradient,
                    indices,
                    kernel,
                    stride,
                    padding,
                    [1; 2],
                    false,
                    self.id(),
                );
                (OperationIr::Module(Layer::MaxPool2dWithIndicesBackward(back)), 9)
            }
            (&[.., _, depth], _) if x.tensor.shape.num_elements() / depth * 8 <= MOST_ELEMENTS => {
                let mut lens: Vec<_> = shape.iter().map(|&len| self.pick(&[1, len])).collect();
                lens.splice(shape.len() - 2.., [depth, self.pick(&[1, 3, 8])]);
                let right = self.input(&lens, dtype, -1..2).ir();
                (
                    OperationIr::Float(dtype, Float::Matmul(MatmulOpIr::create(x.ir(), right, id))),
                    depth,
                )
            }
            _ => return self.arithmetic(x),
        };
        let bound = terms as f64 * x.bound.max(1.0);
        // A convolution may go through a transform, which rounds.
        let rounds = x.error > 0.0 || matches!(operation, OperationIr::Module(Layer::Conv2d(_)));
        let error = if rounds { terms as f64 * x.error + 1e-5 * bound } else { 0.0 };
        // Autocast rounds the operand, and the result before any bias is added.
        self.push(operation, bound, error + 2.0 * self.half_error * bound);
    }
}
