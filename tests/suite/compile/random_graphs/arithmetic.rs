//! Draws pointwise operations, reductions, scans and sorts.

use burn::tensor::DType;
use burn_ir::{
    BaseOperationIr as Base, BoolOperationIr as Bool, FloatOperationIr as Float,
    IntOperationIr as Int, NumericOperationIr as Numeric, *,
};

use super::drawing::{BOOL, Drawing, Drawn, EPSILON, base, numeric};

impl Drawing {
    pub fn logic(&mut self, x: Drawn) {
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

    pub fn arithmetic(&mut self, x: Drawn) {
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

    pub fn reduce(&mut self, x: Drawn) {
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

    /// Draws an operation whose results are some of its inputs' values, or a product of signs.
    pub fn order(&mut self, x: Drawn) {
        let id = self.id();
        let (shape, dtype) = (x.shape(), x.dtype());
        let axis = self.rng.below(shape.len());
        let k = self.pick(&[1, 2, 5, 3000]).min(shape[axis]);
        let operation = match self.rng.below(6) {
            0 => Numeric::CumMax(DimOpIr::create(x.ir(), axis, id)),
            1 => Numeric::CumMin(DimOpIr::create(x.ir(), axis, id)),
            2 => Numeric::MaxAbsDim(ReduceDimOpIr::create(x.ir(), axis, 1, id)),
            kind @ (3 | 4) if x.error == 0.0 => {
                let signs = Numeric::Sign(UnaryOpIr::create(x.ir(), self.id()));
                let signs = self.push(numeric(dtype, signs), 1.0, 0.0).ir();
                match kind {
                    3 => Numeric::CumProd(DimOpIr::create(signs, axis, id)),
                    _ => Numeric::ProdDim(ReduceDimOpIr::create(signs, axis, 1, id)),
                }
            }
            _ => Numeric::TopK(ReduceDimOpIr::create(x.ir(), axis, k, id)),
        };
        self.push(numeric(dtype, operation), x.bound.max(1.0), x.error);
    }

    /// Draws an operation that only integers have.
    pub fn bits(&mut self, x: Drawn) {
        let id = self.id();
        let dtype = x.dtype();
        let with = |scalar, id| ScalarOpIr::create(x.ir(), ScalarIr::Int(scalar), id);
        let (operation, bound) = match self.rng.below(5) {
            0 => (OperationIr::Int(Int::BitwiseLeftShiftScalar(with(2, id))), 4.0 * x.bound),
            1 => (OperationIr::Int(Int::BitwiseRightShiftScalar(with(1, id))), x.bound),
            2 => (OperationIr::Int(Int::BitwiseNot(UnaryOpIr::create(x.ir(), id))), x.bound + 1.0),
            3 if x.bound < 100.0 => {
                (numeric(dtype, Numeric::PowiScalar(with(3, id))), x.bound.powi(3))
            }
            // The values wrap around in a narrow type.
            _ => {
                let narrow = self.pick(&[DType::I8, DType::U8]);
                (self.cast_and_back(&x, narrow), 255.0)
            }
        };
        self.push(operation, bound, 0.0);
    }

    /// Draws operations in `f64`, which the compiler leaves to Burn.
    pub fn fallback(&mut self, x: Drawn) {
        let operation = self.cast_and_back(&x, DType::F64);
        self.push(operation, x.bound, x.error);
    }

    /// Adds a cast to the `other` type, and returns the cast back.
    fn cast_and_back(&mut self, x: &Drawn, other: DType) -> OperationIr {
        let (mut id, dtype) = (self.id(), x.dtype());
        let there = CastOpIr::create(x.ir(), other, &mut id);
        self.case.operations.push(base(dtype, Base::Cast(there.clone())));
        let input = TensorIr { status: TensorStatus::ReadWrite, ..there.out };
        base(dtype, Base::Cast(CastOpIr::create(input, dtype, id)))
    }

    pub fn jump(&mut self, x: Drawn) {
        let id = self.id();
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
            3 => {
                // On a GPU, the positions of integers have the integers' own type.
                let index_type = if dtype.is_float() { DType::I32 } else { dtype };
                numeric(
                    dtype,
                    Numeric::ArgMax(ReduceDimOpIr::create_arg(x.ir(), axis, 1, index_type, id)),
                )
            }
            4 => numeric(dtype, Numeric::RemScalar(ScalarOpIr::create(x.ir(), divisor, id))),
            5 if dtype.is_float() => {
                let half = self.pick(&[DType::BF16, DType::F16]);
                self.cast_and_back(&x, half)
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
}
