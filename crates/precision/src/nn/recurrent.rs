//! The recurrent layers. The gates share one product, and the input's product spans all time steps.
//!
//! In a compiled step the loop over time is one operation, if the layer has PyTorch's formula: the
//! default activations, and no clipping. Otherwise each time step is traced.

use burn::nn::activation::Activation;
use burn::nn::{BiGru, BiLstm, GateController, Gru, Linear, Lstm, LstmState, Rnn, RnnState};
use burn::tensor::Tensor;
use burn::tensor::module::linear;
use nilas_core::internal::raise;
use nilas_kernels::compile::{Cell, recur};
use nilas_kernels::{AnyTensor, is_compiling};

use super::wrapper::{Tuned, without_f64};
use crate::cast;

impl Tuned<Gru> {
    /// It gives the stock layer's result. In `64-true` it computes in `f32`.
    pub fn forward(&self, input: Tensor<3>, state: Option<Tensor<2>>) -> Tensor<3> {
        match fused_gru(&self.0, &input, state.clone(), false) {
            Some((output, _)) => output,
            None => self.in_f32(input, |gru, input| gru.forward(input, state.map(cast))),
        }
    }
}

impl Tuned<BiGru> {
    /// It gives the stock layer's result. In `64-true` it computes in `f32`.
    pub fn forward(&self, input: Tensor<3>, state: Option<Tensor<3>>) -> (Tensor<3>, Tensor<3>) {
        let both = &self.0;
        let sequences = batch_first(input.clone(), both.batch_first);
        let half = |gru, index: usize| {
            fused_gru(gru, &sequences, state.as_ref().map(|all| pick(all, index)), index == 1)
        };
        if let Some(first) = half(&both.forward, 0)
            && let Some(second) = half(&both.reverse, 1)
        {
            let output = Tensor::cat(vec![first.0, second.0], 2);
            return (
                batch_first(output, both.batch_first),
                Tensor::stack(vec![first.1, second.1], 0),
            );
        }
        let (output, state) = without_f64(|| both.forward(cast(input), state.map(cast)));
        (cast(output), cast(state))
    }
}

impl Tuned<Rnn> {
    /// It gives the stock layer's result. In `64-true` it computes in `f32`, and so its state is `f32`.
    pub fn forward(
        &self,
        input: Tensor<3>,
        state: Option<RnnState<2>>,
    ) -> (Tensor<3>, RnnState<2>) {
        let rnn = &self.0;
        let cell = match (&rnn.hidden_activation, rnn.clip) {
            (Activation::Tanh(_), None) => Some(Cell::Tanh),
            (Activation::Relu(_), None) => Some(Cell::Relu),
            _ => None,
        };
        let sequences = batch_first(input.clone(), rnn.batch_first);
        let first = state.as_ref().map(|state| [(); 2].map(|()| state.hidden.clone()));
        if let Some((output, hidden)) =
            cell.and_then(|cell| fused(cell, &[&rnn.gate], &sequences, first, rnn.reverse))
        {
            return (batch_first(output, rnn.batch_first), RnnState::new(hidden));
        }
        let (output, state) = without_f64(|| {
            rnn.forward(cast(input), state.map(|state| RnnState::new(cast(state.hidden))))
        });
        (cast(output), state)
    }
}

impl Tuned<Lstm> {
    /// It gives the stock layer's result.
    pub fn forward(
        &self,
        input: Tensor<3>,
        state: Option<LstmState<2>>,
    ) -> (Tensor<3>, LstmState<2>) {
        let lstm = &self.0;
        let (output, state) = run(lstm, batch_first(input, lstm.batch_first), state, lstm.reverse);
        (batch_first(output, lstm.batch_first), state)
    }
}

impl Tuned<BiLstm> {
    /// It gives the stock layer's result.
    pub fn forward(
        &self,
        input: Tensor<3>,
        state: Option<LstmState<3>>,
    ) -> (Tensor<3>, LstmState<3>) {
        let both = &self.0;
        let input = batch_first(input, self.0.batch_first);
        let half = |lstm, index: usize| {
            let own = |all: &LstmState<3>| {
                LstmState::new(pick(&all.cell, index), pick(&all.hidden, index))
            };
            run(lstm, input.clone(), state.as_ref().map(own), index == 1)
        };
        let (outputs, states) =
            [half(&both.forward, 0), half(&both.reverse, 1)].into_iter().unzip();
        (batch_first(Tensor::cat(outputs, 2), both.batch_first), LstmState::stack(states, 0))
    }
}

fn batch_first(tensor: Tensor<3>, already: bool) -> Tensor<3> {
    if already { tensor } else { tensor.swap_dims(0, 1) }
}

/// One direction's part of a bidirectional layer's state.
fn pick(both: &Tensor<3>, direction: usize) -> Tensor<2> {
    both.clone().narrow(0, direction, 1).squeeze_dim(0)
}

/// Several layers' weights and biases side by side. A layer without a bias gets zeros, if another has one.
fn joined<'a>(layers: impl Iterator<Item = &'a Linear>) -> (Tensor<2>, Option<Tensor<1>>) {
    let (weights, biases): (Vec<_>, Vec<_>) = layers
        .map(|layer| (layer.weight.val(), layer.bias.as_ref().map(|bias| bias.val())))
        .unzip();
    let bias = biases.iter().flatten().next().cloned().map(|like| {
        let all = biases.into_iter().map(|bias| bias.unwrap_or_else(|| like.zeros_like()));
        Tensor::cat(all.collect(), 0)
    });
    (Tensor::cat(weights, 1), bias)
}

/// Runs the whole loop as one operation, if the compiler can, and gives the outputs and the last cell.
/// `first` is the first hidden state and the first cell. Except in an LSTM, the cell is the hidden state.
fn fused(
    cell: Cell,
    gates: &[&GateController],
    input: &Tensor<3>,
    first: Option<[Tensor<2>; 2]>,
    reverse: bool,
) -> Option<(Tensor<3>, Tensor<2>)> {
    let device = input.device();
    let state_dims = [input.dims()[0], gates[0].hidden_transform.weight.dims()[0]];
    // The stock code broadcasts a state of another shape, or reports it.
    let fits = first.iter().flatten().all(|state| state.dims() == state_dims);
    if !is_compiling(&device) || !fits {
        return None;
    }
    let (weight, bias) = joined(gates.iter().map(|gate| &gate.input_transform));
    let of_input = linear(cast(input.clone()), weight, bias);
    let (weight, bias) = joined(gates.iter().map(|gate| &gate.hidden_transform));
    let like = (&device, of_input.dtype());
    let bias = bias.unwrap_or_else(|| Tensor::zeros([weight.dims()[1]], like));
    let [hidden, first_cell] =
        first.unwrap_or_else(|| [(); 2].map(|()| Tensor::zeros(state_dims, like)));
    let inputs = [of_input.into(), weight.into(), bias.into(), hidden.into(), first_cell.into()];
    let unpack = |mut results: Vec<AnyTensor>| {
        Ok((results.remove(0).into_tensor()?, results.remove(0).into_tensor()?))
    };
    Some(recur(cell, reverse, inputs)?.and_then(unpack).unwrap_or_else(|error| raise(error.into())))
}

fn fused_gru(
    gru: &Gru,
    input: &Tensor<3>,
    state: Option<Tensor<2>>,
    reverse: bool,
) -> Option<(Tensor<3>, Tensor<2>)> {
    let (Activation::Sigmoid(_), Activation::Tanh(_), true, None) =
        (&gru.gate_activation, &gru.hidden_activation, gru.reset_after, gru.clip)
    else {
        return None;
    };
    let gates = [&gru.update_gate, &gru.reset_gate, &gru.new_gate];
    fused(Cell::Gru, &gates, input, state.map(|state| [state.clone(), state]), reverse)
}

fn run(
    lstm: &Lstm,
    input: Tensor<3>,
    state: Option<LstmState<2>>,
    reverse: bool,
) -> (Tensor<3>, LstmState<2>) {
    let forget_gate = lstm.forget_gate.as_ref().filter(|_| !lstm.input_forget);
    let mut gates = vec![&lstm.input_gate, &lstm.output_gate, &lstm.cell_gate];
    gates.extend(forget_gate);
    let activations = (&lstm.gate_activation, &lstm.cell_activation, &lstm.hidden_activation);
    let first = state.as_ref().map(|state| [state.hidden.clone(), state.cell.clone()]);
    if matches!(activations, (Activation::Sigmoid(_), Activation::Tanh(_), Activation::Tanh(_)))
        && forget_gate.is_some()
        && lstm.clip.is_none()
        && let Some((output, cell)) = fused(Cell::Lstm, &gates, &input, first, reverse)
    {
        let last = if reverse { 0 } else { output.dims()[1] - 1 };
        let hidden = output.clone().narrow(1, last, 1).squeeze_dim(1);
        return (output, LstmState::new(cell, hidden));
    }

    let (weight, bias) = joined(gates.iter().map(|gate| &gate.input_transform));
    let of_input = linear(cast(input), weight, bias);
    let (weight, bias) = joined(gates.iter().map(|gate| &gate.hidden_transform));
    let [batch, ..] = of_input.dims();
    let width = lstm.d_hidden;
    let zeros = || Tensor::zeros([batch, width], (&of_input.device(), of_input.dtype()));
    let (mut cell, mut hidden) =
        state.map_or_else(|| (zeros(), zeros()), |state| (cast(state.cell), cast(state.hidden)));
    let mut steps: Vec<_> = of_input.iter_dim(1).collect();
    for place in 0..steps.len() {
        let place = if reverse { steps.len() - 1 - place } else { place };
        let sums =
            steps[place].clone().squeeze_dim::<2>(1) + linear(hidden, weight.clone(), bias.clone());
        let sum = |gate: usize| sums.clone().narrow(1, gate * width, width);
        let [admit, emit] = [0, 1].map(|gate| lstm.gate_activation.forward(sum(gate)));
        let keep = match forget_gate {
            Some(_) => lstm.gate_activation.forward(sum(3)),
            None => 1.0 - admit.clone(),
        };
        cell = keep * cell + admit * lstm.cell_activation.forward(sum(2));
        if let Some(most) = lstm.clip {
            cell = cell.clamp(-most, most);
        }
        hidden = emit * lstm.hidden_activation.forward(cell.clone());
        steps[place] = hidden.clone().unsqueeze_dim(1);
    }
    (Tensor::cat(steps, 1), LstmState::new(cell, hidden))
}
