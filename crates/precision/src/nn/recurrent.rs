//! The recurrent layers. The LSTM's gates share one product, and the input's product spans all steps.

use burn::nn::{BiLstm, GateController, Gru, Linear, Lstm, LstmState, Rnn, RnnState};
use burn::tensor::Tensor;
use burn::tensor::module::linear;

use super::wrapper::{Tuned, without_f64};
use crate::cast;

impl Tuned<Gru> {
    /// It gives the stock layer's result. In `64-true` it computes in `f32`.
    pub fn forward(&self, input: Tensor<3>, state: Option<Tensor<2>>) -> Tensor<3> {
        self.in_f32(input, |gru, input| gru.forward(input, state.map(cast)))
    }
}

impl Tuned<Rnn> {
    /// It gives the stock layer's result. In `64-true` it computes in `f32`, and so its state is `f32`.
    pub fn forward(
        &self,
        input: Tensor<3>,
        state: Option<RnnState<2>>,
    ) -> (Tensor<3>, RnnState<2>) {
        let (output, state) = without_f64(|| {
            self.0.forward(cast(input), state.map(|state| RnnState::new(cast(state.hidden))))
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
            let pick = |all: &Tensor<3>| all.clone().narrow(0, index, 1).squeeze_dim(0);
            let state =
                state.as_ref().map(|state| LstmState::new(pick(&state.cell), pick(&state.hidden)));
            run(lstm, input.clone(), state, index == 1)
        };
        let (outputs, states) =
            [half(&both.forward, 0), half(&both.reverse, 1)].into_iter().unzip();
        (batch_first(Tensor::cat(outputs, 2), both.batch_first), LstmState::stack(states, 0))
    }
}

fn batch_first(tensor: Tensor<3>, already: bool) -> Tensor<3> {
    if already { tensor } else { tensor.swap_dims(0, 1) }
}

/// Several layers' weights and biases side by side.
fn joined<'a>(layers: impl Iterator<Item = &'a Linear> + Clone) -> (Tensor<2>, Option<Tensor<1>>) {
    let biases: Option<Vec<_>> =
        layers.clone().map(|layer| Some(layer.bias.as_ref()?.val())).collect();
    let weights = layers.map(|layer| layer.weight.val()).collect();
    (Tensor::cat(weights, 1), biases.map(|biases| Tensor::cat(biases, 0)))
}

fn run(
    lstm: &Lstm,
    input: Tensor<3>,
    state: Option<LstmState<2>>,
    reverse: bool,
) -> (Tensor<3>, LstmState<2>) {
    let forget_gate = lstm.forget_gate.as_ref().filter(|_| !lstm.input_forget);
    let gates = || -> Vec<&GateController> {
        [&lstm.input_gate, &lstm.output_gate, &lstm.cell_gate]
            .into_iter()
            .chain(forget_gate)
            .collect()
    };
    let (weight, bias) = joined(gates().into_iter().map(|gate| &gate.input_transform));
    let of_input = linear(cast(input), weight, bias);
    let (weight, bias) = joined(gates().into_iter().map(|gate| &gate.hidden_transform));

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
