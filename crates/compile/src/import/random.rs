//! Random numbers.

use burn_ir::TensorIr;
use burn_std::{DType, Distribution};

use super::{Importer, Origin};
use crate::graph::{Binary, Builder, Id, Op, Unary};

/// [`Op::Uniform`] gives one of 2^23 evenly spaced values.
const BITS_IN_A_DRAW: u32 = 23;

impl Importer {
    pub(super) fn random(&mut self, distribution: Distribution, out: &TensorIr) -> Id {
        const F32: DType = DType::F32;
        let is_float = out.dtype.is_float();
        let (draw, scale, shift) = match distribution {
            Distribution::Default if is_float => (self.uniform(&out.shape), 1.0, 0.0),
            Distribution::Uniform(low, high) if is_float => {
                (self.uniform(&out.shape), high - low, low)
            }
            // As on Burn's CPU backend, any value of the type may come.
            Distribution::Default => {
                let bits = self.random_bits(8 * out.dtype.size() as u32, &out.shape);
                return self.builder.cast(bits, out.dtype);
            }
            Distribution::Uniform(low, high) => {
                return self.integers_between(low.trunc(), high.trunc(), out);
            }
            Distribution::Bernoulli(chance) => {
                let draw = self.uniform(&out.shape);
                let is_hit = self.builder.with_constant(Binary::Less, draw, chance, Builder::BOOL);
                return self.builder.cast(is_hit, out.dtype);
            }
            // By Box and Muller's method.
            Distribution::Normal(mean, deviation) => {
                let [draw, turns] = [(); 2].map(|()| self.uniform(&out.shape));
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
