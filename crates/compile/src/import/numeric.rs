//! Arithmetic, reductions and random numbers.

use burn_ir::{
    BinaryOpIr, BoolOperationIr as Bool, FloatOperationIr as Float, IntOperationIr as Int,
    NumericOperationIr as Numeric, PadModeIr, ScalarIr, ScalarOpIr, TensorIr,
};
use burn_std::{DType, Distribution};

use super::{Importer, Origin};
use crate::graph::{Binary, Builder, Id, Op, Reduction, Unary};

impl Importer {
    pub(super) fn numeric(&mut self, operation: &Numeric, out: &TensorIr) -> Option<Vec<Id>> {
        let dtype = out.dtype;
        let all = |tensor: &TensorIr| (0..tensor.shape.len()).collect::<Vec<_>>();
        let result = match operation {
            Numeric::Full(op) => {
                let value = self.scalar(op.value, out)?;
                self.builder.expand(value, &out.shape)
            }
            Numeric::Add(op) => self.binary(Binary::Add, op),
            Numeric::Sub(op) => self.binary(Binary::Sub, op),
            Numeric::Mul(op) => self.binary(Binary::Mul, op),
            Numeric::Div(op) => self.binary(Binary::Div, op),
            Numeric::AddScalar(op) => self.with_scalar(Binary::Add, op)?,
            Numeric::SubScalar(op) => self.with_scalar(Binary::Sub, op)?,
            Numeric::MulScalar(op) => self.with_scalar(Binary::Mul, op)?,
            Numeric::DivScalar(op) => self.with_scalar(Binary::Div, op)?,
            Numeric::ClampMin(op) => self.with_scalar(Binary::Max, op)?,
            Numeric::ClampMax(op) => self.with_scalar(Binary::Min, op)?,
            Numeric::Rem(op) => {
                let [a, b] = [&op.lhs, &op.rhs].map(|tensor| self.rounded(tensor));
                self.builder.binary(Binary::Rem, a, b, dtype)
            }
            Numeric::RemScalar(op) => {
                let divisor = self.scalar(op.rhs, out)?;
                let x = self.rounded(&op.lhs);
                self.builder.binary(Binary::Rem, x, divisor, dtype)
            }
            Numeric::PowiScalar(op) if dtype.is_float() => self.power(op)?,
            Numeric::Clamp(op) => {
                let [low, high] = [self.scalar(op.min, out)?, self.scalar(op.max, out)?];
                self.on(&op.tensor, |builder, x| {
                    let raised = builder.binary(Binary::Max, x, low, dtype);
                    builder.binary(Binary::Min, raised, high, dtype)
                })
            }
            Numeric::Abs(op) => self.unary(Unary::Abs, &op.input, dtype),
            Numeric::Neg(op) => self.unary(Unary::Neg, &op.input, dtype),
            Numeric::Sign(op) => self.stepwise(Unary::Sign, &op.input, dtype),
            Numeric::Lower(op) => self.compare(Binary::Less, &op.lhs, &op.rhs),
            Numeric::LowerEqual(op) => self.compare(Binary::LessOrEqual, &op.lhs, &op.rhs),
            Numeric::Greater(op) => self.compare(Binary::Less, &op.rhs, &op.lhs),
            Numeric::GreaterEqual(op) => self.compare(Binary::LessOrEqual, &op.rhs, &op.lhs),
            Numeric::LowerElem(op) => self.compare_with(Binary::Less, &op.lhs, op.rhs, false)?,
            Numeric::GreaterElem(op) => self.compare_with(Binary::Less, &op.lhs, op.rhs, true)?,
            Numeric::LowerEqualElem(op) => {
                self.compare_with(Binary::LessOrEqual, &op.lhs, op.rhs, false)?
            }
            Numeric::GreaterEqualElem(op) => {
                self.compare_with(Binary::LessOrEqual, &op.lhs, op.rhs, true)?
            }
            Numeric::Sum(op) => self.reduce(Reduction::Sum, &op.input, &all(&op.input), out),
            Numeric::Max(op) => self.reduce(Reduction::Max, &op.input, &all(&op.input), out),
            Numeric::Min(op) => self.reduce(Reduction::Min, &op.input, &all(&op.input), out),
            Numeric::SumDim(op) => self.reduce(Reduction::Sum, &op.input, &[op.axis], out),
            Numeric::SumDims(op) => self.reduce(Reduction::Sum, &op.input, &op.axes, out),
            Numeric::MaxDim(op) => self.reduce(Reduction::Max, &op.input, &[op.axis], out),
            Numeric::MinDim(op) => self.reduce(Reduction::Min, &op.input, &[op.axis], out),
            Numeric::Mean(op) => self.mean(&op.input, &all(&op.input), out),
            Numeric::MeanDim(op) => self.mean(&op.input, &[op.axis], out),
            Numeric::ArgMax(op) => self.locate(Reduction::Max, &op.input, op.axis, dtype),
            Numeric::ArgMin(op) => self.locate(Reduction::Min, &op.input, op.axis, dtype),
            Numeric::MaxDimWithIndices(op) | Numeric::MinDimWithIndices(op) => {
                let is_max = matches!(operation, Numeric::MaxDimWithIndices(_));
                let reduction = if is_max { Reduction::Max } else { Reduction::Min };
                return Some(vec![
                    self.reduce(reduction, &op.tensor, &[op.dim], out),
                    self.locate(reduction, &op.tensor, op.dim, op.out_indices.dtype),
                ]);
            }
            // Burn spells `arange` as the running sum of ones.
            Numeric::CumSum(op) if !dtype.is_float() => {
                let x = self.value(&op.input);
                let builder = &mut self.builder;
                let step = builder[x].constant()?;
                let places = builder.iota(op.axis, &out.shape, dtype);
                let counts = builder.with_constant(Binary::Add, places, 1.0, dtype);
                builder.with_constant(Binary::Mul, counts, step, dtype)
            }
            Numeric::Pad(op) if op.padding.len() == out.shape.len() => {
                let PadModeIr::Constant(value) = op.mode else { return None };
                let value = self.scalar(value, out)?;
                let base = self.builder.expand(value, &out.shape);
                let starts: Vec<_> = op.padding.iter().map(|pad| pad.0).collect();
                self.on(&op.input, |builder, x| builder.overlay(base, x, &starts))
            }
            _ => return None,
        };
        Some(vec![result])
    }

    pub(super) fn float(&mut self, operation: &Float, out: &TensorIr) -> Option<Id> {
        let dtype = out.dtype;
        let mut call = |name, input| self.unary(Unary::Call(name), input, dtype);
        Some(match operation {
            Float::Sqrt(op) => call("sqrtf", &op.input),
            Float::Log1p(op) => call("log1pf", &op.input),
            Float::Erf(op) => call("erff", &op.input),
            Float::Cos(op) => call("cosf", &op.input),
            Float::Cosh(op) => call("coshf", &op.input),
            Float::Sin(op) => call("sinf", &op.input),
            Float::Sinh(op) => call("sinhf", &op.input),
            Float::Tan(op) => call("tanf", &op.input),
            Float::Tanh(op) => call("tanhf", &op.input),
            Float::ArcCos(op) => call("acosf", &op.input),
            Float::ArcCosh(op) => call("acoshf", &op.input),
            Float::ArcSin(op) => call("asinf", &op.input),
            Float::ArcSinh(op) => call("asinhf", &op.input),
            Float::ArcTan(op) => call("atanf", &op.input),
            Float::ArcTanh(op) => call("atanhf", &op.input),
            Float::Exp(op) => self.unary(Unary::Exp, &op.input, dtype),
            Float::Log(op) => self.unary(Unary::Log, &op.input, dtype),
            Float::Recip(op) => self.unary(Unary::Recip, &op.input, dtype),
            Float::IsNan(op) => self.unary(Unary::IsNan, &op.input, Builder::BOOL),
            Float::IsInf(op) => self.stepwise(Unary::IsInf, &op.input, Builder::BOOL),
            Float::Round(op) => self.stepwise(Unary::Call("rintf"), &op.input, dtype),
            Float::Floor(op) => self.stepwise(Unary::Call("floorf"), &op.input, dtype),
            Float::Ceil(op) => self.stepwise(Unary::Call("ceilf"), &op.input, dtype),
            Float::Trunc(op) => self.stepwise(Unary::Call("truncf"), &op.input, dtype),
            Float::ArcTan2(op) => self.binary(Binary::Call("atan2f"), op),
            Float::Hypot(op) => self.binary(Binary::Call("hypotf"), op),
            Float::Powf(op) => self.binary(Binary::Call("powf"), op),
            Float::PowfScalar(op) => self.power(op)?,
            Float::IntoInt(op) => {
                let x = self.rounded(&op.input);
                self.builder.cast(x, dtype)
            }
            Float::Matmul(op) => {
                let [a, b] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
                self.matmul(a, b, dtype)
            }
            Float::Random(op) => self.random(op.distribution, out),
            _ => return None,
        })
    }

    pub(super) fn integer(&mut self, operation: &Int, out: &TensorIr) -> Option<Id> {
        Some(match operation {
            Int::IntoFloat(op) => self.on(&op.input, |builder, x| builder.cast(x, out.dtype)),
            Int::BitwiseAnd(op) => self.binary(Binary::And, op),
            Int::BitwiseOr(op) => self.binary(Binary::Or, op),
            Int::BitwiseXor(op) => self.binary(Binary::Xor, op),
            Int::BitwiseAndScalar(op) => self.with_scalar(Binary::And, op)?,
            Int::BitwiseOrScalar(op) => self.with_scalar(Binary::Or, op)?,
            Int::BitwiseXorScalar(op) => self.with_scalar(Binary::Xor, op)?,
            _ => return None,
        })
    }

    pub(super) fn boolean(&mut self, operation: &Bool, out: &TensorIr) -> Option<Id> {
        Some(match operation {
            Bool::IntoFloat(op) | Bool::IntoInt(op) => {
                self.on(&op.input, |builder, x| builder.cast(x, out.dtype))
            }
            Bool::Not(op) => self.unary(Unary::Not, &op.input, out.dtype),
            Bool::And(op) => self.binary(Binary::And, op),
            Bool::Or(op) => self.binary(Binary::Or, op),
            Bool::Xor(op) => self.binary(Binary::Xor, op),
        })
    }

    /// Broadcasts the leading axes. Matrices that share their right factor are one matrix.
    pub(super) fn matmul(&mut self, a: Id, b: Id, dtype: DType) -> Id {
        let builder = &mut self.builder;
        let [left, right] = [a, b].map(|x| builder.shape(x));
        let lead = left.len() - 2;
        let batch: Vec<_> = (0..lead).map(|axis| left[axis].max(right[axis])).collect();
        let shape = [&batch[..], &[left[lead], right[lead + 1]]].concat();
        if batch != right[..lead] && right[..lead].iter().all(|&len| len == 1) {
            let rows = left[..=lead].iter().product();
            let inputs =
                [builder.reshape(a, &[rows, left[lead + 1]]), builder.reshape(b, &right[lead..])];
            let product = builder.add(Op::Matmul(dtype), &inputs, &[rows, right[lead + 1]], dtype);
            return builder.reshape(product, &shape);
        }
        let inputs = [(a, left), (b, right)]
            .map(|(x, own)| builder.expand(x, &[&batch[..], &own[lead..]].concat()));
        builder.add(Op::Matmul(dtype), &inputs, &shape, dtype)
    }

    fn unary(&mut self, function: Unary, input: &TensorIr, dtype: DType) -> Id {
        self.on(input, |builder, x| builder.unary(function, x, dtype))
    }

    fn stepwise(&mut self, function: Unary, input: &TensorIr, dtype: DType) -> Id {
        let x = self.rounded(input);
        self.builder.unary(function, x, dtype)
    }

    fn binary(&mut self, function: Binary, op: &BinaryOpIr) -> Id {
        let [a, b] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
        self.builder.binary(function, a, b, op.out.dtype)
    }

    fn with_scalar(&mut self, function: Binary, op: &ScalarOpIr) -> Option<Id> {
        let scalar = self.scalar(op.rhs, &op.lhs)?;
        Some(self.on(&op.lhs, |builder, x| builder.binary(function, x, scalar, op.out.dtype)))
    }

    fn power(&mut self, op: &ScalarOpIr) -> Option<Id> {
        let dtype = op.out.dtype;
        let exponent = match op.rhs {
            ScalarIr::Int(exponent @ -4..=4) => exponent,
            ScalarIr::Float(exponent @ -4.0..=4.0) if exponent.fract() == 0.0 => exponent as i64,
            _ => return self.with_scalar(Binary::Call("powf"), op),
        };
        Some(self.on(&op.lhs, |builder, x| {
            let x = if exponent < 0 { builder.unary(Unary::Recip, x, dtype) } else { x };
            let one = builder.constant(1.0, &op.out.shape, dtype);
            (0..exponent.abs())
                .fold(one, |product, _| builder.binary(Binary::Mul, product, x, dtype))
        }))
    }

    fn reduce(
        &mut self,
        reduction: Reduction,
        input: &TensorIr,
        axes: &[usize],
        out: &TensorIr,
    ) -> Id {
        let result = self.on(input, |builder, x| builder.reduce(reduction, x, axes));
        self.builder.reshape(result, &out.shape)
    }

    fn mean(&mut self, input: &TensorIr, axes: &[usize], out: &TensorIr) -> Id {
        let sum = self.reduce(Reduction::Sum, input, axes, out);
        let count = input.shape.num_elements() / out.shape.num_elements();
        let dtype = self.builder[sum].dtype;
        self.builder.with_constant(Binary::Div, sum, count as f64, dtype)
    }

    /// The first position of the extreme value, or of a NaN.
    fn locate(&mut self, reduction: Reduction, input: &TensorIr, axis: usize, dtype: DType) -> Id {
        let x = self.value(input);
        let builder = &mut self.builder;
        let extreme = builder.reduce(reduction, x, &[axis]);
        let [x, extreme] = [x, extreme].map(|value| builder.cast(value, input.dtype));
        let mut is_hit = builder.binary(Binary::Equal, x, extreme, Builder::BOOL);
        if input.dtype.is_float() {
            let is_nan = builder.unary(Unary::IsNan, x, Builder::BOOL);
            is_hit = builder.binary(Binary::Or, is_hit, is_nan, Builder::BOOL);
        }
        let places = builder.iota(axis, &input.shape, dtype);
        let last = builder.constant_for((input.shape[axis] - 1) as f64, places);
        let hits = builder.choose(is_hit, places, last, dtype);
        builder.reduce(Reduction::Min, hits, &[axis])
    }

    fn uniform(&mut self, shape: &[usize]) -> Id {
        let key = self.input(Origin::Key, &[2], DType::I32);
        self.builder.add(Op::Uniform, &[key], shape, DType::F32)
    }

    fn random(&mut self, distribution: Distribution, out: &TensorIr) -> Id {
        const F32: DType = DType::F32;
        let draw = self.uniform(&out.shape);
        let (draw, scale, shift) = match distribution {
            Distribution::Default => (draw, 1.0, 0.0),
            Distribution::Uniform(low, high) => (draw, high - low, low),
            Distribution::Bernoulli(chance) => {
                let is_hit = self.builder.with_constant(Binary::Less, draw, chance, Builder::BOOL);
                return self.builder.cast(is_hit, out.dtype);
            }
            // By Box and Muller's method.
            Distribution::Normal(mean, deviation) => {
                let turns = self.uniform(&out.shape);
                let builder = &mut self.builder;
                let angle = builder.with_constant(Binary::Mul, turns, std::f64::consts::TAU, F32);
                let cosine = builder.unary(Unary::Call("cosf"), angle, F32);
                let logarithm = builder.unary(Unary::Log, draw, F32);
                let square = builder.with_constant(Binary::Mul, logarithm, -2.0, F32);
                let radius = builder.unary(Unary::Call("sqrtf"), square, F32);
                (builder.binary(Binary::Mul, radius, cosine, F32), deviation, mean)
            }
        };
        let mut draw = self.builder.with_constant(Binary::Mul, draw, scale, F32);
        if shift != 0.0 {
            draw = self.builder.with_constant(Binary::Add, draw, shift, F32);
        }
        self.builder.cast(draw, out.dtype)
    }
}
