//! The inputs and outputs of an example, and the comparison of its results with the CPU's.

use std::cell::RefCell;

use burn::backend::ops::{BoolTensorOps, FloatTensorOps, IntTensorOps};
use burn::backend::tensor::FloatTensor;
use burn::backend::{AutodiffBackend, TensorMetadata};
use burn::tensor::{BoolStore, DType, TensorData};
use burn_ir::{OperationIr, TensorId};
use burn_router::RouterTensor;
use nilas_compile::operation_name;
use nilas_core::{Rng, Seed};
use nilas_tests::Result;

use super::recorder::{Recorder as B, Tape};
use crate::compile::case::{Case, Values, data_of, numbers};

pub type Floats = FloatTensor<B>;
/// A tensor outside autodiff, such as one of integers or booleans.
pub type Exact = RouterTensor<Tape>;

pub const BOOL: BoolStore = BoolStore::U8;
pub const INTEGERS: [DType; 8] = {
    use DType::{I8, I16, I32, I64, U8, U16, U32, U64};
    [I8, I16, I32, I64, U8, U16, U32, U64]
};

pub fn plain(x: Floats) -> Exact {
    B::inner(x)
}

/// Several operations that are compiled as one graph.
pub struct Example {
    rng: RefCell<Rng>,
    /// The inputs that have been made since the last backward pass.
    tracked: RefCell<Vec<Floats>>,
    outputs: RefCell<Vec<TensorId>>,
}

pub fn record(write: impl FnOnce(&Example)) -> Case {
    let rng = RefCell::new(Seed(0).rng());
    let example = Example { rng, tracked: RefCell::default(), outputs: RefCell::default() };
    write(&example);
    Tape::take(&example.outputs.into_inner())
}

impl Example {
    fn below(&self, bound: usize) -> usize {
        self.rng.borrow_mut().below(bound)
    }

    fn draw(&self, shape: &[usize], value: impl FnMut(usize) -> f64) -> Vec<f64> {
        (0..shape.iter().product()).map(value).collect()
    }

    /// It gets no gradient.
    pub fn given(&self, shape: &[usize], values: &[f64]) -> Floats {
        B::float_from_data(data_of(values.to_vec(), shape, DType::F32), &Tape)
    }

    /// No two of its values are equal, and the next call of [`check`](Self::check) checks its gradient.
    pub fn between(&self, shape: &[usize], low: f64, high: f64) -> Floats {
        self.tracked(self.distinct(shape, low, high))
    }

    /// No two of its values are equal. It gets no gradient.
    pub fn distinct(&self, shape: &[usize], low: f64, high: f64) -> Floats {
        let step = (high - low) / shape.iter().product::<usize>() as f64;
        let mut values = self.draw(shape, |place| low + step * (place as f64 + 0.3));
        self.rng.borrow_mut().shuffle(&mut values);
        self.given(shape, &values)
    }

    pub fn floats(&self, shape: &[usize]) -> Floats {
        self.between(shape, -2.0, 2.0)
    }

    /// Each value is one of the `choices`, so it has ties. It gets no gradient.
    pub fn among(&self, shape: &[usize], choices: &[f64]) -> Floats {
        self.given(shape, &self.draw(shape, |_| choices[self.below(choices.len())]))
    }

    /// It has ties, zeros of both signs, infinities and NaNs.
    pub fn awkward(&self, shape: &[usize]) -> Floats {
        let ordinary = [-3.0, -1.5, -0.0, 0.0, 0.5, 2.0].repeat(4);
        self.among(shape, &[&ordinary[..], &[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]].concat())
    }

    pub fn tracked(&self, x: Floats) -> Floats {
        self.tracked.borrow_mut().push_mut(B::float_set_require_grad(x, true)).clone()
    }

    pub fn given_integers(&self, shape: &[usize], dtype: DType, values: &[f64]) -> Exact {
        B::int_from_data(data_of(values.to_vec(), shape, dtype), &Tape)
    }

    pub fn integers(&self, shape: &[usize], dtype: DType, range: std::ops::Range<i64>) -> Exact {
        let count = (range.end - range.start) as usize;
        let values = self.draw(shape, |_| (range.start + self.below(count) as i64) as f64);
        self.given_integers(shape, dtype, &values)
    }

    /// Its values come from the type's whole range.
    pub fn any_integers(&self, shape: &[usize], dtype: DType) -> Exact {
        let bytes =
            (0..shape.iter().product::<usize>() * dtype.size()).map(|_| self.below(256) as u8);
        B::int_from_data(TensorData::from_bytes_vec(bytes.collect(), shape.to_vec(), dtype), &Tape)
    }

    pub fn indices(&self, shape: &[usize], len: usize) -> Exact {
        self.integers(shape, DType::I32, 0..len as i64)
    }

    /// About one value in `rarity` is true.
    pub fn booleans(&self, shape: &[usize], rarity: usize) -> Exact {
        let values = self.draw(shape, |_| f64::from(self.below(rarity) == 0));
        B::bool_from_data(data_of(values, shape, DType::Bool(BOOL)), &Tape)
    }

    /// Makes it an output.
    pub fn keep(&self, result: Exact) {
        self.outputs.borrow_mut().push(result.id());
    }

    /// Makes outputs of the result, and of the gradients of the inputs since the last call.
    pub fn check(&self, result: Floats) {
        self.keep(plain(result.clone()));
        let inputs = self.tracked.take();
        if !inputs.is_empty() {
            let weights = self.among(&result.shape(), &[-1.0, 0.25, 0.5, 2.0]);
            let weights = B::float_cast(weights, result.dtype().into());
            let gradients = B::backward(B::float_sum(B::float_mul(result, weights)));
            for input in inputs {
                self.keep(B::grad(&input, &gradients).expect("each input has a gradient"));
            }
        }
    }
}

/// Describes each output that differs from the CPU's. Integers must be equal. A float may be off by
/// the share `tolerance` of the largest finite value in its tensor.
pub fn differences(case: &Case, found: &Values, tolerance: f64) -> Result<Vec<String>> {
    let expected = case.on_flex()?;
    let mut differences = Vec::new();
    for tensor in case.outputs() {
        let both = [&found[&tensor.id], &expected[&tensor.id]];
        let [found, expected] = both.map(numbers);
        let finite = expected.iter().filter(|value| value.is_finite());
        let limit = tolerance * finite.fold(0.0, |most, value| value.abs().max(most));
        let agrees = |(a, b): (&f64, &f64)| {
            a == b
                || (a.is_nan() && b.is_nan())
                || (tensor.dtype.is_float() && (a - b).abs() <= limit)
        };
        // An `f64` hides the low bits of a long integer.
        let has_other_bits = both.iter().all(|data| data.dtype().size() == 8)
            && both[0].as_bytes() != both[1].as_bytes();
        let problem = match found.iter().zip(&expected).position(|pair| !agrees(pair)) {
            Some(at) => format!("has {} at {at}, not {}", found[at], expected[at]),
            None if has_other_bits || found.len() != expected.len() => "has other bits".into(),
            None => continue,
        };
        let makes = |operation: &OperationIr| operation.outputs().any(|out| out.id == tensor.id);
        let place = case.operations.iter().position(makes).expect("an operation makes each output");
        let (name, dtype) = (operation_name(&case.operations[place]), tensor.dtype.name());
        differences
            .push(format!("operation {place}, {name} {dtype}{:?}, {problem}", &tensor.shape[..]));
    }
    Ok(differences)
}
