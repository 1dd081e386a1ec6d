//! Random numbers.

use burn_ir::{FloatOperationIr, OperationIr, RandomOpIr, ScalarIr, TensorId, TensorIr};
use burn_std::{DType, Distribution};

use super::{Importer, Origin};
use crate::HashMap;
use crate::graph::{Binary, Builder, Id, Op, Unary};

/// [`Op::Uniform`] gives one of 2^23 evenly spaced values.
const BITS_IN_A_DRAW: u32 = 23;

/// Moves the parameters of the floats' distributions out of the operations, two for each random tensor.
///
/// Burn counts them as part of an operation. Without them, steps that differ only in a dropout rate or
/// a noise level have equal operations. [`Trace::of_part`](super::Trace::of_part) takes them back.
/// It also erases the amounts by which operations pad or repeat, where the shapes tell those.
pub fn take_parameters(operations: &mut [OperationIr]) -> Vec<ScalarIr> {
    let mut parameters = Vec::new();
    for operation in operations {
        super::structure::erase_amounts(operation);
        let OperationIr::Float(_, FloatOperationIr::Random(op)) = operation else { continue };
        parameters.extend(parameters_of(op.distribution));
        match &mut op.distribution {
            Distribution::Default => {}
            Distribution::Bernoulli(chance) => *chance = 0.0,
            Distribution::Uniform(a, b) | Distribution::Normal(a, b) => (*a, *b) = (0.0, 0.0),
        }
    }
    parameters
}

/// Assigns what [`take_parameters`] gave to each random tensor.
pub(super) fn assign_parameters(
    operations: &[OperationIr],
    parameters: &[ScalarIr],
) -> HashMap<TensorId, [ScalarIr; 2]> {
    let tensors = operations.iter().filter_map(|operation| match operation {
        OperationIr::Float(_, FloatOperationIr::Random(op)) => Some(op.out.id),
        _ => None,
    });
    tensors.zip(parameters.as_chunks().0.iter().copied()).collect()
}

fn parameters_of(distribution: Distribution) -> [ScalarIr; 2] {
    match distribution {
        Distribution::Default => [0.0, 1.0],
        Distribution::Bernoulli(chance) => [chance, 0.0],
        Distribution::Uniform(a, b) | Distribution::Normal(a, b) => [a, b],
    }
    .map(ScalarIr::Float)
}

impl Importer {
    pub(super) fn random(&mut self, RandomOpIr { out, distribution }: &RandomOpIr) -> Id {
        const F32: DType = DType::F32;
        let parameters = self.parameters.get(&out.id).copied();
        let [first, second] = (parameters.unwrap_or(parameters_of(*distribution)))
            .map(|parameter| self.scalar_of(parameter, &vec![1; out.shape.len()], F32));
        let (draw, scale, shift) = match *distribution {
            Distribution::Default | Distribution::Uniform(..) if out.dtype.is_float() => {
                let width = self.builder.binary(Binary::Sub, second, first, F32);
                (self.uniform(&out.shape), width, first)
            }
            // As on Burn's CPU backend, any value of the type may come.
            Distribution::Default => {
                let bits = self.random_bits(8 * out.dtype.size() as u32, &out.shape);
                return self.builder.cast(bits, out.dtype);
            }
            Distribution::Uniform(low, high) => {
                return self.integers_between(low.trunc(), high.trunc(), out);
            }
            Distribution::Bernoulli(_) => {
                let draw = self.uniform(&out.shape);
                let is_hit = self.builder.binary(Binary::Less, draw, first, Builder::BOOL);
                return self.builder.cast(is_hit, out.dtype);
            }
            // This is Box and Muller's method.
            Distribution::Normal(..) => {
                let [draw, turns] = [(); 2].map(|()| self.uniform(&out.shape));
                let builder = &mut self.builder;
                let angle = builder.with_constant(Binary::Mul, turns, std::f64::consts::TAU, F32);
                let cosine = builder.unary(Unary::Call("cosf"), angle, F32);
                let logarithm = builder.unary(Unary::Log, draw, F32);
                let square = builder.with_constant(Binary::Mul, logarithm, -2.0, F32);
                let radius = builder.unary(Unary::Call("sqrtf"), square, F32);
                (builder.binary(Binary::Mul, radius, cosine, F32), second, first)
            }
        };
        let mut draw = self.builder.binary(Binary::Mul, draw, scale, F32);
        if self.builder[shift].constant() != Some(0.0) {
            draw = self.builder.binary(Binary::Add, draw, shift, F32);
        }
        self.builder.cast(draw, out.dtype)
    }

    fn uniform(&mut self, shape: &[usize]) -> Id {
        let key = self.input(Origin::Key, &[2], DType::I32);
        self.builder.add(Op::Uniform, &[key], shape, DType::F32)
    }

    /// Draws from `low` up to `high`, which is excluded.
    fn integers_between(&mut self, low: f64, high: f64, out: &TensorIr) -> Id {
        /// With these, the remainder favours no value by more than a millionth.
        const SPARE_BITS: u32 = 20;
        const U64: DType = DType::U64;
        let high = high.max(low + 1.0);
        let bits = self.random_bits((high - low).log2().ceil() as u32 + SPARE_BITS, &out.shape);
        let builder = &mut self.builder;
        // An `f64` might round the difference.
        let [low, high] = [low, high].map(|bound| builder.constant_for(bound, bits));
        let count = builder.binary(Binary::Sub, high, low, U64);
        let offset = builder.binary(Binary::Rem, bits, count, U64);
        let draw = builder.binary(Binary::Add, offset, low, U64);
        builder.cast(draw, out.dtype)
    }

    /// Gives a `u64` in which at least the lowest `count` bits are random, or else all are.
    fn random_bits(&mut self, count: u32, shape: &[usize]) -> Id {
        let scale = f64::from(1 << BITS_IN_A_DRAW);
        let mut bits = self.builder.constant(0.0, shape, DType::U64);
        for _ in 0..count.min(u64::BITS).div_ceil(BITS_IN_A_DRAW) {
            let draw = self.uniform(shape);
            let builder = &mut self.builder;
            let draw = builder.with_constant(Binary::Mul, draw, scale, DType::F32);
            let draw = builder.cast(draw, DType::U64);
            bits = builder.with_constant(Binary::Mul, bits, scale, DType::U64);
            bits = builder.binary(Binary::Add, bits, draw, DType::U64);
        }
        bits
    }
}
