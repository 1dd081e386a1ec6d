//! The operations on floats, integers and booleans, and the translation of their arithmetic.

use burn_ir::{
    BinaryOpIr, BoolOperationIr as Bool, ClampOpIr, CrossOpIr, FloatOperationIr as Float,
    IntOperationIr as Int, MatmulOpIr, NumericOperationIr as Numeric, ScalarIr, ScalarOpIr,
    TensorIr,
};
use burn_std::DType;

use super::Importer;
use crate::graph::{Binary, Builder, Id, MOST_ELEMENTS, Op, Reduction, Stride, Unary};

/// These are functions of the kernels' prelude.
const INTEGER_POWER: Binary = Binary::Call("integer_power");
const SHIFT_LEFT: Binary = Binary::Call("shifted_left");
const SHIFT_RIGHT: Binary = Binary::Call("shifted_right");

impl Importer {
    pub(super) fn numeric(&mut self, operation: &Numeric, out: &TensorIr) -> Vec<Id> {
        let dtype = out.dtype;
        let all = |tensor: &TensorIr| (0..tensor.shape.len()).collect::<Vec<_>>();
        let result = match operation {
            Numeric::Full(op) => self.filled(op.value, out),
            Numeric::Add(op) => self.binary(Binary::Add, op),
            Numeric::Sub(op) => self.binary(Binary::Sub, op),
            Numeric::Mul(op) => self.binary(Binary::Mul, op),
            Numeric::Div(op) => self.binary(Binary::Div, op),
            Numeric::AddScalar(op) => self.with_scalar(Binary::Add, op),
            Numeric::SubScalar(op) => self.with_scalar(Binary::Sub, op),
            Numeric::MulScalar(op) => self.with_scalar(Binary::Mul, op),
            Numeric::DivScalar(op) => self.with_scalar(Binary::Div, op),
            Numeric::ClampMin(op) => self.with_scalar(Binary::Max, op),
            Numeric::ClampMax(op) => self.with_scalar(Binary::Min, op),
            Numeric::Rem(op) => {
                let [a, b] = [&op.lhs, &op.rhs].map(|tensor| self.rounded(tensor));
                self.builder.binary(Binary::Rem, a, b, dtype)
            }
            Numeric::RemScalar(op) => {
                let divisor = self.scalar(op.rhs, out);
                let x = self.rounded(&op.lhs);
                self.builder.binary(Binary::Rem, x, divisor, dtype)
            }
            Numeric::Powi(op) if dtype.is_float() => {
                let [base, exponent] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
                let exponent = self.builder.cast(exponent, dtype);
                self.builder.binary(Binary::Call("powf"), base, exponent, dtype)
            }
            Numeric::Powi(op) => self.binary(INTEGER_POWER, op),
            Numeric::PowiScalar(op) if dtype.is_float() => self.power(op),
            Numeric::PowiScalar(op) => {
                let exponent = self.scalar_of(op.rhs, &vec![1; out.shape.len()], DType::U32);
                self.on(&op.lhs, |builder, x| builder.binary(INTEGER_POWER, x, exponent, dtype))
            }
            Numeric::Clamp(op) => self.clamp(op),
            Numeric::Abs(op) => self.unary(Unary::Abs, &op.input, dtype),
            Numeric::Neg(op) => self.unary(Unary::Neg, &op.input, dtype),
            Numeric::Sign(op) => self.stepwise(Unary::Sign, &op.input, dtype),
            Numeric::Lower(op) => self.compare(Binary::Less, &op.lhs, &op.rhs),
            Numeric::LowerEqual(op) => self.compare(Binary::LessOrEqual, &op.lhs, &op.rhs),
            Numeric::Greater(op) => self.compare(Binary::Less, &op.rhs, &op.lhs),
            Numeric::GreaterEqual(op) => self.compare(Binary::LessOrEqual, &op.rhs, &op.lhs),
            Numeric::LowerElem(op) => self.compare_with(Binary::Less, &op.lhs, op.rhs, false),
            Numeric::GreaterElem(op) => self.compare_with(Binary::Less, &op.lhs, op.rhs, true),
            Numeric::LowerEqualElem(op) => {
                self.compare_with(Binary::LessOrEqual, &op.lhs, op.rhs, false)
            }
            Numeric::GreaterEqualElem(op) => {
                self.compare_with(Binary::LessOrEqual, &op.lhs, op.rhs, true)
            }
            Numeric::Sum(op) => self.reduce(Reduction::Sum, &op.input, &all(&op.input), out),
            Numeric::Max(op) => self.reduce(Reduction::Max, &op.input, &all(&op.input), out),
            Numeric::Min(op) => self.reduce(Reduction::Min, &op.input, &all(&op.input), out),
            Numeric::SumDim(op) => self.reduce(Reduction::Sum, &op.input, &[op.axis], out),
            Numeric::SumDims(op) => self.reduce(Reduction::Sum, &op.input, &op.axes, out),
            Numeric::MaxDim(op) => self.reduce(Reduction::Max, &op.input, &[op.axis], out),
            Numeric::MinDim(op) => self.reduce(Reduction::Min, &op.input, &[op.axis], out),
            Numeric::Prod(op) => self.reduce(Reduction::Product, &op.input, &all(&op.input), out),
            Numeric::ProdDim(op) => self.reduce(Reduction::Product, &op.input, &[op.axis], out),
            Numeric::MaxAbs(op) => self.max_abs(&op.input, &all(&op.input), out),
            Numeric::MaxAbsDim(op) => self.max_abs(&op.input, &[op.axis], out),
            Numeric::Mean(op) => self.mean(&op.input, &all(&op.input), out),
            Numeric::MeanDim(op) => self.mean(&op.input, &[op.axis], out),
            Numeric::ArgMax(op) => self.locate(Reduction::Max, &op.input, op.axis, dtype),
            Numeric::ArgMin(op) => self.locate(Reduction::Min, &op.input, op.axis, dtype),
            Numeric::MaxDimWithIndices(op) | Numeric::MinDimWithIndices(op) => {
                let is_max = matches!(operation, Numeric::MaxDimWithIndices(_));
                let reduction = if is_max { Reduction::Max } else { Reduction::Min };
                return vec![
                    self.reduce(reduction, &op.tensor, &[op.dim], out),
                    self.locate(reduction, &op.tensor, op.dim, op.out_indices.dtype),
                ];
            }
            Numeric::CumSum(op) => self.scan(Reduction::Sum, op),
            Numeric::CumProd(op) => self.scan(Reduction::Product, op),
            Numeric::CumMin(op) => self.scan(Reduction::Min, op),
            Numeric::CumMax(op) => self.scan(Reduction::Max, op),
            Numeric::TopK(op) => self.sorted(&op.input, op.axis, true, out, DType::I32)[0],
            Numeric::ArgTopK(op) => self.sorted(&op.input, op.axis, true, out, dtype)[1],
            Numeric::TopKWithIndices(op) => {
                return self.sorted(&op.tensor, op.dim, true, out, op.out_indices.dtype).into();
            }
            Numeric::Sort(op) => self.sorted(&op.input, op.dim, op.descending, out, DType::I32)[0],
            Numeric::ArgSort(op) => self.sorted(&op.input, op.dim, op.descending, out, dtype)[1],
            Numeric::SortWithIndices(op) => {
                let index_type = op.out_indices.dtype;
                return self.sorted(&op.input, op.dim, op.descending, out, index_type).into();
            }
            Numeric::Pad(op) => self.padded(op),
            Numeric::IntRandom(op) => self.random(op),
        };
        vec![result]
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
            Float::PowfScalar(op) => self.power(op),
            Float::IntoInt(op) => {
                let x = self.rounded(&op.input);
                self.builder.cast(x, dtype)
            }
            // Burn's fusion also records a product of integers as this.
            Float::Matmul(op) if !dtype.is_float() => self.integer_matmul(op),
            Float::Matmul(op) => {
                let [a, b] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
                self.matmul(a, b, dtype)
            }
            Float::Random(op) => self.random(op),
            Float::Cross(op) => self.cross(op),
            Float::GridSample2d(op) => self.grid_sample(op)?,
            Float::Quantize(_) | Float::Dequantize(_) => return None,
        })
    }

    pub(super) fn integer(&mut self, operation: &Int, out: &TensorIr) -> Id {
        match operation {
            Int::IntoFloat(op) => self.on(&op.input, |builder, x| builder.cast(x, out.dtype)),
            Int::BitwiseAnd(op) => self.binary(Binary::And, op),
            Int::BitwiseOr(op) => self.binary(Binary::Or, op),
            Int::BitwiseXor(op) => self.binary(Binary::Xor, op),
            Int::BitwiseAndScalar(op) => self.with_scalar(Binary::And, op),
            Int::BitwiseOrScalar(op) => self.with_scalar(Binary::Or, op),
            Int::BitwiseXorScalar(op) => self.with_scalar(Binary::Xor, op),
            Int::BitwiseNot(op) => self
                .on(&op.input, |builder, x| builder.with_constant(Binary::Xor, x, -1.0, out.dtype)),
            Int::BitwiseLeftShift(op) => self.binary(SHIFT_LEFT, op),
            Int::BitwiseRightShift(op) => self.binary(SHIFT_RIGHT, op),
            Int::BitwiseLeftShiftScalar(op) => self.with_scalar(SHIFT_LEFT, op),
            Int::BitwiseRightShiftScalar(op) => self.with_scalar(SHIFT_RIGHT, op),
            Int::Matmul(op) => self.integer_matmul(op),
        }
    }

    pub(super) fn boolean(&mut self, operation: &Bool, out: &TensorIr) -> Id {
        match operation {
            Bool::IntoFloat(op) | Bool::IntoInt(op) => {
                self.on(&op.input, |builder, x| builder.cast(x, out.dtype))
            }
            Bool::Not(op) => self.unary(Unary::Not, &op.input, out.dtype),
            Bool::And(op) => self.binary(Binary::And, op),
            Bool::Or(op) => self.binary(Binary::Or, op),
            Bool::Xor(op) => self.binary(Binary::Xor, op),
        }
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

    fn with_scalar(&mut self, function: Binary, op: &ScalarOpIr) -> Id {
        let scalar = self.scalar(op.rhs, &op.lhs);
        self.on(&op.lhs, |builder, x| builder.binary(function, x, scalar, op.out.dtype))
    }

    fn power(&mut self, op: &ScalarOpIr) -> Id {
        let dtype = op.out.dtype;
        let exponent = match op.rhs {
            ScalarIr::Int(exponent @ -4..=4) => exponent,
            ScalarIr::Float(exponent @ -4.0..=4.0) if exponent.fract() == 0.0 => exponent as i64,
            _ => return self.with_scalar(Binary::Call("powf"), op),
        };
        self.on(&op.lhs, |builder, x| {
            let x = if exponent < 0 { builder.unary(Unary::Recip, x, dtype) } else { x };
            let one = builder.constant(1.0, &op.out.shape, dtype);
            (0..exponent.abs())
                .fold(one, |product, _| builder.binary(Binary::Mul, product, x, dtype))
        })
    }

    /// An integer's bounds may lie beyond its type's range, where they mustn't wrap around.
    fn clamp(&mut self, op: &ClampOpIr) -> Id {
        let dtype = op.out.dtype;
        let wide = if dtype.is_float() || dtype.size() == 8 { dtype } else { DType::I64 };
        let shape = vec![1; op.out.shape.len()];
        let [low, high] = [op.min, op.max].map(|bound| self.scalar_of(bound, &shape, wide));
        self.on(&op.tensor, |builder, x| {
            let x = if wide == dtype { x } else { builder.cast(x, wide) };
            let raised = builder.binary(Binary::Max, x, low, wide);
            let clamped = builder.binary(Binary::Min, raised, high, wide);
            if wide == dtype { clamped } else { builder.cast(clamped, dtype) }
        })
    }

    /// Component `i` is `a[i + 1] · b[i + 2] − a[i + 2] · b[i + 1]`, counted modulo 3.
    fn cross(&mut self, op: &CrossOpIr) -> Id {
        let [a, b] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
        let (builder, dtype) = (&mut self.builder, op.out.dtype);
        let [plus, minus] = [[1, 2], [2, 1]].map(|shifts| {
            let [a, b] = [(a, shifts[0]), (b, shifts[1])].map(|(x, shift)| {
                let own = builder.iota(0, &[3], DType::I32);
                let shifted = builder.with_constant(Binary::Add, own, shift.into(), DType::I32);
                let positions = builder.with_constant(Binary::Rem, shifted, 3.0, DType::I32);
                builder.take(x, op.dim, positions, dtype)
            });
            builder.binary(Binary::Mul, a, b, dtype)
        });
        builder.binary(Binary::Sub, plus, minus, dtype)
    }

    /// cuBLASLt has no such product, so it is a reduction. The terms are never stored, but a kernel
    /// must be able to count them, so a large product goes in parts.
    fn integer_matmul(&mut self, op: &MatmulOpIr) -> Id {
        let [a, b] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
        let (builder, dtype) = (&mut self.builder, op.out.dtype);
        let inner = op.out.shape.len() - 1;
        let depth = op.lhs.shape[inner];
        let part_depth = (MOST_ELEMENTS / 2 / op.out.shape.num_elements()).max(1);
        let mut parts = Vec::new();
        for start in (0..depth).step_by(part_depth) {
            // Both get the axes `[.., rows, depth, columns]`.
            let [a, b] = [(a, inner + 1), (b, inner - 1)].map(|(x, new_axis)| {
                let mut shape = builder.shape(x);
                shape.insert(new_axis, 1);
                let x = builder.reshape(x, &shape);
                let mut strides = vec![Stride::WHOLE; shape.len()];
                strides[inner] = Stride::new(start, 1);
                shape[inner] = part_depth.min(depth - start);
                builder.window(x, &strides, &shape)
            });
            let terms = builder.binary(Binary::Mul, a, b, dtype);
            parts.push(builder.reduce(Reduction::Sum, terms, &[inner]));
        }
        let sum = builder.fold(Binary::Add, &parts, dtype);
        builder.reshape(sum, &op.out.shape)
    }
}
