//! `nn.LSTM`, `nn.GRU`, `nn.RNN` and their cells.

use nilas_core::internal::raise;
use nilas_kernels::compile::{Cell, recur};
use nilas_kernels::is_compiling;

use super::activations::{dropout, relu, sigmoid};
use super::products::linear;
use super::{Call, Operation, tensors};
use crate::value::{Value, require};

const LAYERS: &str =
    "input hx params has_biases num_layers dropout train bidirectional batch_first";
const ONE_STEP: &str = "input hx w_ih w_hh b_ih b_hh";

pub const OPERATIONS: &[Operation] = &[
    tensors("lstm", LAYERS, |call| layers(call, Cell::Lstm)),
    tensors("gru", LAYERS, |call| layers(call, Cell::Gru)),
    tensors("rnn_tanh", LAYERS, |call| layers(call, Cell::Tanh)),
    tensors("rnn_relu", LAYERS, |call| layers(call, Cell::Relu)),
    tensors("lstm_cell", ONE_STEP, |call| one_step(call, Cell::Lstm)),
    tensors("gru_cell", ONE_STEP, |call| one_step(call, Cell::Gru)),
    tensors("rnn_tanh_cell", ONE_STEP, |call| one_step(call, Cell::Tanh)),
    tensors("rnn_relu_cell", ONE_STEP, |call| one_step(call, Cell::Relu)),
];

/// One direction of one layer. Each matrix is outputs by inputs, with the gates in PyTorch's order.
struct Layer {
    cell: Cell,
    /// Those for the input, and those for the hidden state.
    weights: [Value; 2],
    biases: [Option<Value>; 2],
    projection: Option<Value>,
}

fn one_step(call: &Call, cell: Cell) -> Vec<Value> {
    let weights = ["w_ih", "w_hh"].map(|name| call.tensor(name));
    let layer = Layer {
        cell,
        weights,
        biases: ["b_ih", "b_hh"].map(|name| call.optional(name)),
        projection: None,
    };
    layer.step(layer.project(0, call.input()), call.get("hx"))
}

/// Gives the outputs, the last hidden states, and for an LSTM the last cell states.
fn layers(call: &Call, cell: Cell) -> Vec<Value> {
    let (parameters, first): (Vec<Value>, Vec<Value>) = (call.get("params"), call.get("hx"));
    let directions = 1 + usize::from(call.get::<bool>("bidirectional"));
    let count = call.get::<usize>("num_layers").saturating_mul(directions);
    require!((1..=parameters.len()).contains(&count), "its weights don't match its layers");
    let (has_biases, rate) =
        (call.get("has_biases"), if call.get("train") { call.get("dropout") } else { 0.0 });
    let batch_first = |own: Value| if call.get("batch_first") { own } else { own.transpose(0, 1) };

    let mut sequences = batch_first(call.input());
    let (mut outputs, mut last) = (Vec::new(), vec![Vec::new(); first.len()]);
    for (number, own) in parameters.chunks(parameters.len() / count).enumerate() {
        let layer = Layer {
            cell,
            weights: [own[0].clone(), own[1].clone()],
            biases: [2, 3].map(|place| own.get(place).filter(|_| has_biases).cloned()),
            projection: own.last().filter(|_| own.len() % 2 == 1).cloned(),
        };
        let state =
            first.iter().map(|all| all.clone().narrow(0, number, 1).squeeze(&[0])).collect();
        let (output, state) = layer.run(sequences.clone(), state, number % directions == 1);
        outputs.push(output);
        last.iter_mut().zip(state).for_each(|(all, own)| all.push(own));
        if outputs.len() == directions {
            let joined = Value::cat(std::mem::take(&mut outputs), 2);
            sequences = if number + 1 < count { dropout(joined, rate) } else { joined };
        }
    }
    [batch_first(sequences)]
        .into_iter()
        .chain(last.into_iter().map(|all| Value::stack(all, 0)))
        .collect()
}

impl Layer {
    fn project(&self, side: usize, input: Value) -> Value {
        linear(input, self.weights[side].clone().transpose(0, 1), self.biases[side].clone())
    }

    fn run(
        &self,
        sequences: Value,
        mut state: Vec<Value>,
        is_reversed: bool,
    ) -> (Value, Vec<Value>) {
        if let Some(results) = self.run_as_one_operation(&sequences, &state, is_reversed) {
            return results;
        }
        let (of_inputs, len) = (self.project(0, sequences.clone()), sequences.shape()[1]);
        let mut outputs = Vec::new();
        for place in 0..len {
            let time = if is_reversed { len - 1 - place } else { place };
            state = self.step(of_inputs.clone().narrow(1, time, 1).squeeze(&[1]), state);
            outputs.push(state[0].clone());
        }
        if is_reversed {
            outputs.reverse();
        }
        (Value::stack(outputs, 1), state)
    }

    fn step(&self, of_input: Value, state: Vec<Value>) -> Vec<Value> {
        let of_hidden = self.project(1, state[0].clone());
        let width = state[state.len() - 1].shape()[1];
        let gate = |sums: &Value, number: usize| sums.clone().narrow(1, number * width, width);
        let sums = of_input.clone() + &of_hidden;
        match self.cell {
            Cell::Tanh => vec![sums.tanh()],
            Cell::Relu => vec![relu(sums)],
            Cell::Gru => {
                let [reset, update] = [0, 1].map(|number| sigmoid(gate(&sums, number)));
                let new = (gate(&of_input, 2) + reset * gate(&of_hidden, 2)).tanh();
                vec![(state[0].clone() - &new) * update + new]
            }
            Cell::Lstm => {
                let [admit, keep, emit] = [0, 1, 3].map(|number| sigmoid(gate(&sums, number)));
                let cell = keep * &state[1] + admit * gate(&sums, 2).tanh();
                let project =
                    |hidden, weight: &Value| linear(hidden, weight.clone().transpose(0, 1), None);
                vec![self.projection.iter().fold(emit * cell.clone().tanh(), project), cell]
            }
        }
    }

    /// In a compiled step the loop over time is one operation, whose gates have another order.
    fn run_as_one_operation(
        &self,
        sequences: &Value,
        state: &[Value],
        is_reversed: bool,
    ) -> Option<(Value, Vec<Value>)> {
        if self.projection.is_some() || !is_compiling(&sequences.device()) {
            return None;
        }
        let order: &[usize] = match self.cell {
            Cell::Lstm => &[0, 3, 2, 1],
            Cell::Gru => &[1, 0, 2],
            Cell::Tanh | Cell::Relu => &[0],
        };
        let width = state[0].shape()[1];
        let reorder = |all: &Value| {
            Value::cat(
                order.iter().map(|gate| all.clone().narrow(0, gate * width, width)).collect(),
                0,
            )
        };
        let [of_input, of_hidden] =
            self.weights.each_ref().map(|weight| reorder(weight).transpose(0, 1));
        let [input_bias, hidden_bias] =
            self.biases.each_ref().map(|bias| bias.as_ref().map(reorder));
        let zeros =
            || Value::full(&[order.len() * width], 0.into(), sequences.kind(), &sequences.device());
        let inputs = [
            linear(sequences.clone(), of_input, input_bias),
            of_hidden,
            hidden_bias.unwrap_or_else(zeros),
            state[0].clone(),
            state[state.len() - 1].clone(),
        ];
        let results = recur(self.cell, is_reversed, inputs.map(|own| own.any_tensor()))?;
        let mut results =
            results.unwrap_or_else(|error| raise(error.into())).into_iter().map(Value::from_any);
        let (outputs, last) = (results.next()?, results.next()?);
        if state.len() == 1 {
            return Some((outputs, vec![last]));
        }
        let time = if is_reversed { 0 } else { outputs.shape()[1] - 1 };
        Some((outputs.clone(), vec![outputs.narrow(1, time, 1).squeeze(&[1]), last]))
    }
}
