//! Activations that are one operation.
//!
//! Burn 0.22's fusion spells them with primitives before the compiler sees them, so only a trace from
//! its router has these.

use std::f64::consts::FRAC_1_SQRT_2;

use burn_ir::{ActivationOperationIr as Activation, TensorIr};
use burn_std::DType;

use super::Importer;
use crate::graph::{Binary, Builder, Id, Reduction, Unary, with_f32_range};

impl Importer {
    pub(super) fn activation(&mut self, operation: &Activation, out: &TensorIr) -> Id {
        let dtype = out.dtype;
        match operation {
            Activation::Relu(op) => self.on(&op.input, |builder, x| rectify(builder, x, x, dtype)),
            Activation::ReluBackward(op) => {
                let [output, gradient] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
                rectify(&mut self.builder, output, gradient, dtype)
            }
            Activation::LeakyRelu(op) => {
                let slope = self.scalar(op.rhs, out);
                self.on(&op.lhs, |builder, x| leak(builder, x, slope, dtype))
            }
            Activation::PRelu(op) => {
                let [x, slope] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
                leak(&mut self.builder, x, slope, dtype)
            }
            Activation::Gelu(op) => self.on(&op.input, |builder, x| {
                let z = builder.with_constant(Binary::Mul, x, FRAC_1_SQRT_2, dtype);
                let twice = builder.unary(Unary::Call("one_plus_erf"), z, dtype);
                let share = builder.with_constant(Binary::Mul, twice, 0.5, dtype);
                builder.binary(Binary::Mul, x, share, dtype)
            }),
            Activation::GeluBackward(op) => {
                let [x, gradient] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
                let slope = self.builder.unary(Unary::Call("slope_of_gelu"), x, dtype);
                self.builder.binary(Binary::Mul, slope, gradient, dtype)
            }
            Activation::Sigmoid(op) => {
                self.on(&op.input, |builder, x| builder.unary(Unary::Sigmoid, x, dtype))
            }
            Activation::SigmoidBackward(op) => {
                let [output, gradient] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
                let builder = &mut self.builder;
                let one = builder.constant_for(1.0, output);
                let rest = builder.binary(Binary::Sub, one, output, dtype);
                builder.fold(Binary::Mul, &[output, rest, gradient], dtype)
            }
            Activation::HardSigmoid(op) => {
                let [slope, offset] = [op.alpha, op.beta].map(|scalar| self.scalar(scalar, out));
                self.on(&op.tensor, |builder, x| {
                    let scaled = builder.binary(Binary::Mul, x, slope, dtype);
                    let shifted = builder.binary(Binary::Add, scaled, offset, dtype);
                    let raised = builder.with_constant(Binary::Max, shifted, 0.0, dtype);
                    builder.with_constant(Binary::Min, raised, 1.0, dtype)
                })
            }
            // In the form `min(x, 0) − log(1 + exp(−|x|))`, nothing overflows.
            Activation::LogSigmoid(op) => self.on(&op.input, |builder, x| {
                let tail = [Unary::Abs, Unary::Neg, Unary::Exp, Unary::Call("log1pf")]
                    .into_iter()
                    .fold(x, |x, function| builder.unary(function, x, dtype));
                let negative_part = builder.with_constant(Binary::Min, x, 0.0, dtype);
                builder.binary(Binary::Sub, negative_part, tail, dtype)
            }),
            Activation::LogSigmoidBackward(op) => {
                let [x, gradient] = [&op.lhs, &op.rhs].map(|tensor| self.value(tensor));
                let negated = self.builder.unary(Unary::Neg, x, dtype);
                let slope = self.builder.unary(Unary::Sigmoid, negated, dtype);
                self.builder.binary(Binary::Mul, slope, gradient, dtype)
            }
            Activation::Softmax(op) | Activation::Softmin(op) => {
                self.on(&op.input, |builder, x| {
                    let is_softmin = matches!(operation, Activation::Softmin(_));
                    let x = if is_softmin { builder.unary(Unary::Neg, x, dtype) } else { x };
                    let [_, powers, sum] = softmax_parts(builder, x, op.axis, dtype);
                    builder.binary(Binary::Div, powers, sum, dtype)
                })
            }
            Activation::LogSoftmax(op) => self.on(&op.input, |builder, x| {
                let [shifted, _, sum] = softmax_parts(builder, x, op.axis, dtype);
                let logarithm = builder.unary(Unary::Log, sum, with_f32_range(dtype));
                builder.binary(Binary::Sub, shifted, logarithm, dtype)
            }),
        }
    }
}

/// Gives `value` where `x` is above 0 or NaN, and 0 elsewhere.
fn rectify(builder: &mut Builder, x: Id, value: Id, dtype: DType) -> Id {
    let is_off = builder.with_constant(Binary::LessOrEqual, x, 0.0, Builder::BOOL);
    let zero = builder.constant_for(0.0, value);
    builder.choose(is_off, zero, value, dtype)
}

fn leak(builder: &mut Builder, x: Id, slope: Id, dtype: DType) -> Id {
    let is_negative = builder.with_constant(Binary::Less, x, 0.0, Builder::BOOL);
    let scaled = builder.binary(Binary::Mul, x, slope, dtype);
    builder.choose(is_negative, scaled, x, dtype)
}

/// Returns `x` minus its maximum, the exponentials of that, and their sum.
fn softmax_parts(builder: &mut Builder, x: Id, axis: usize, dtype: DType) -> [Id; 3] {
    let largest = builder.reduce(Reduction::Max, x, &[axis]);
    let shifted = builder.binary(Binary::Sub, x, largest, dtype);
    let powers = builder.unary(Unary::Exp, shifted, dtype);
    [shifted, powers, builder.reduce(Reduction::Sum, powers, &[axis])]
}
