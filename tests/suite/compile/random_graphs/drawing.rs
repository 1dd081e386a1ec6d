//! A graph that is being drawn, and what is known of its tensors.

use burn::tensor::{BoolStore, DType};
use burn_ir::{
    BaseOperationIr as Base, NumericOperationIr as Numeric, OperationIr, TensorId, TensorIr,
};
use nilas_core::Rng;

use crate::compile::case::{Case, data_of, readable};

pub const BOOL: DType = DType::Bool(BoolStore::U8);
pub const EPSILON: f64 = 1e-6;
pub const MOST_ELEMENTS: usize = 100_000;

#[derive(Clone)]
pub struct Drawn {
    pub tensor: TensorIr,
    pub bound: f64,
    pub error: f64,
}

impl Drawn {
    pub fn shape(&self) -> Vec<usize> {
        self.tensor.shape.to_vec()
    }

    pub fn dtype(&self) -> DType {
        self.tensor.dtype
    }

    pub fn ir(&self) -> TensorIr {
        self.tensor.clone()
    }
}

pub struct Drawing {
    pub rng: Rng,
    pub case: Case,
    pub tensors: Vec<Drawn>,
    pub ids: u64,
    /// The relative error of one rounding to autocast's half type, or 0 without autocast.
    pub half_error: f64,
}

pub fn base(dtype: DType, operation: Base) -> OperationIr {
    match dtype {
        DType::Bool(_) => OperationIr::BaseBool(operation),
        _ if dtype.is_float() => OperationIr::BaseFloat(operation),
        _ => OperationIr::BaseInt(operation),
    }
}

pub fn numeric(dtype: DType, operation: Numeric) -> OperationIr {
    if dtype.is_float() {
        OperationIr::NumericFloat(dtype, operation)
    } else {
        OperationIr::NumericInt(dtype, operation)
    }
}

impl Drawing {
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.below(choices.len())].clone()
    }

    pub fn id(&mut self) -> impl FnMut() -> TensorId + use<> {
        self.ids += 2;
        let mut next = self.ids - 2..;
        move || TensorId::new(next.next().unwrap_or_default())
    }

    pub fn input(&mut self, shape: &[usize], dtype: DType, range: std::ops::Range<i64>) -> Drawn {
        let range = if dtype.is_bool() { 0..2 } else { range };
        let draw =
            |_| (range.start + self.rng.below((range.end - range.start) as usize) as i64) as f64;
        let values = (0..shape.iter().product()).map(draw).collect::<Vec<_>>();
        let tensor = readable(&TensorIr::uninit(self.id()(), shape.to_vec().into(), dtype));
        self.case.inputs.insert(tensor.id, data_of(values, shape, dtype));
        Drawn { tensor, bound: range.start.abs().max(range.end) as f64, error: 0.0 }
    }

    /// An earlier tensor that broadcasts with `x`, or else a new one.
    pub fn partner(&mut self, x: &Drawn, dtype: DType) -> Drawn {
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

    pub fn push(&mut self, operation: OperationIr, bound: f64, error: f64) -> Drawn {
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
}
