//! The loop of a drop-in recurrent layer, and its gradient.

use burn_ir::TensorIr;
use burn_std::DType::F32;

use super::term::{Composer, Term};
use crate::calls::recurrence::{Cell, Recurrence};
use crate::graph::{Op, Stride};

/// [`Recurrence`] lists the inputs and the outputs.
pub(super) fn recur<'a>(
    composer: Composer<'a>,
    settings: Recurrence,
    inputs: &[TensorIr],
) -> Vec<Term<'a>> {
    let input = |place: usize| composer.value(&inputs[place]);
    match settings.is_gradient {
        false => forward(settings, std::array::from_fn(input)).into(),
        true => backward(settings, std::array::from_fn(input)).into(),
    }
}

fn forward(settings: Recurrence, inputs: [Term; 5]) -> [Term; 4] {
    let [of_input, weight, bias, hidden, cell] = inputs;
    let (composer, dtype) = (weight.composer, settings.dtype);
    let [batch, length, width] = [of_input.shape()[0], of_input.shape()[1], weight.shape()[0]];
    let operands = [of_input.cast(dtype), weight.cast(dtype), bias, hidden.cast(dtype), cell];
    let call = composer.add(Op::fused(settings), &operands, &[], dtype);
    let result = |index, count: usize, dtype| {
        composer.add(Op::Result(index), &[call], &[batch, length, count * width], dtype)
    };
    let cells = result(1, 1, F32);
    let last_cell = cells.at(1, settings.position(length - 1, length)).reshape(&[batch, width]);
    [result(0, 1, dtype), last_cell, cells, result(2, settings.cell.saved_sums(), dtype)]
}

fn backward(settings: Recurrence, inputs: [Term; 8]) -> [Term; 5] {
    let [weight, hidden, cell, outputs, cells, sums, of_outputs, of_last_cell] = inputs;
    let (composer, dtype) = (weight.composer, settings.dtype);
    let [batch, length, width] = [0, 1, 2].map(|axis| outputs.shape()[axis]);
    let all_gates = settings.cell.gates() * width;
    let weight = weight.cast(dtype);
    let operands = [sums.cast(dtype), weight, cells, of_outputs.cast(dtype), cell, of_last_cell];
    let call = composer.add(Op::fused(settings), &operands, &[], dtype);
    let [of_input, of_hidden] = [0, usize::from(settings.cell == Cell::Gru)]
        .map(|index| composer.add(Op::Result(index), &[call], &[batch, length, all_gates], dtype));
    let of_first_cell = composer.add(Op::Result(2), &[call], &[batch, width], F32);

    // Each time step multiplied the weight by the output before it, or by the first hidden state.
    let mut factors = hidden.cast(dtype).reshape(&[batch, 1, width]).expand(&outputs.shape());
    if length > 1 {
        let [from, to] = if settings.is_reversed { [1, 0] } else { [0, 1] };
        let earlier = outputs.cast(dtype).strided(1, Stride::new(from, 1), length - 1);
        factors = composer.build(|builder| builder.overlay(factors.id, earlier.id, &[0, to, 0]));
    }
    let rows = of_hidden.reshape(&[batch * length, all_gates]);
    let of_weight = factors.reshape(&[batch * length, width]).transpose().matmul(rows, dtype);
    let of_bias = rows.sum(&[0]).reshape(&[all_gates]);
    let first_rows = of_hidden.at(1, settings.position(0, length)).reshape(&[batch, all_gates]);
    [of_input, of_weight, of_bias, first_rows.matmul(weight.transpose(), dtype), of_first_cell]
}
