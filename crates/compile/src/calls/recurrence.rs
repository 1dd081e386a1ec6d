//! The loop of a recurrent layer: one matrix product and one kernel for each time step.
//!
//! Every step has the same product and the same kernel, so the cost of compiling doesn't grow with the
//! length. All that can be done for every step at once, such as the weights' gradients, is left to
//! plain nodes.

use burn_std::DType::{self, BF16, F16, F32};

use super::{Call, Need, Operand};
use crate::graph::{Graph, Id, Node};
use crate::plan::{Argument, BufferId, Lowering, Matmul, Matrices, Product, Step};
use crate::source::{Invocation, Parameter, stored_type, with_defines};

/// As `recurrence.cu` has it.
const THREADS: usize = 128;

/// What a recurrent layer computes in each time step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    /// Its gates are in the order input, output, cell, forget.
    Lstm,
    /// Its gates are in the order update, reset, new. The reset follows the product, as in PyTorch.
    Gru,
    /// A plain recurrent layer with `tanh`.
    Tanh,
    /// A plain recurrent layer with a ReLU.
    Relu,
}

/// A recurrent layer's loop over time, or its gradient. In a trace it is a custom operation.
///
/// Sequences are `[batch, length, …]`. The *cell* is an LSTM's cell state. For the other layers it is the
/// hidden state, which is thus carried in `f32`.
///
/// | | Inputs | Outputs |
/// |---|---|---|
/// | Forward | The input's part of the gates, the weight and the bias for the hidden state, the first hidden state, the first cell | The outputs, the last cell, all cells, the gates' sums |
/// | Gradient | The weight, the first hidden state, the first cell, the outputs, all cells, the sums, and the gradients of the outputs and of the last cell | The gradients of the five inputs |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recurrence {
    /// The kind of layer.
    pub cell: Cell,
    /// Whether time runs from the last position to the first.
    pub is_reversed: bool,
    /// The type of the products' factors.
    pub dtype: DType,
    /// Whether it is the backward pass.
    pub is_gradient: bool,
}

impl Cell {
    pub(crate) fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
            Self::Tanh | Self::Relu => 1,
        }
    }

    /// How many sums each hidden unit saves in each time step, for the backward pass.
    pub fn saved_sums(self) -> usize {
        if self.gates() > 1 { 4 } else { 1 }
    }
}

impl Recurrence {
    /// The name of its custom operation.
    pub fn name(self) -> String {
        format!("nilas_{self:?}")
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        if !name.starts_with("nilas_Recurrence") {
            return None;
        }
        for cell in [Cell::Lstm, Cell::Gru, Cell::Tanh, Cell::Relu] {
            for dtype in [F32, F16, BF16] {
                for flags in 0..4 {
                    let [is_reversed, is_gradient] = [flags & 1 != 0, flags & 2 != 0];
                    let candidate = Self { cell, is_reversed, dtype, is_gradient };
                    if candidate.name() == name {
                        return Some(candidate);
                    }
                }
            }
        }
        None
    }

    /// The position in the sequence that the forward pass takes at this turn.
    pub(crate) fn position(self, turn: usize, length: usize) -> usize {
        if self.is_reversed { length - 1 - turn } else { turn }
    }
}

/// The forward call gives the outputs, the cells and the sums. The backward call gives the gradients of
/// the input's part of the gates, of a GRU's hidden part, and of the first cell.
impl Call for Recurrence {
    fn operands(&self, _: &Graph, _: &Node) -> Vec<Operand> {
        let own = self.dtype;
        let forward =
            [("of_input", own), ("weight", own), ("bias", F32), ("hidden", own), ("cell", F32)];
        let backward = [
            ("sums", own),
            ("weight", own),
            ("cells", F32),
            ("of_outputs", own),
            ("cell", F32),
            ("of_last_cell", F32),
        ];
        let operands = if self.is_gradient { &backward[..] } else { &forward };
        operands.iter().map(|&(name, dtype)| Operand(name, Need::Dense, dtype)).collect()
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        let inputs = &graph[id].inputs;
        let [batch, length] = [0, 1].map(|axis| graph[inputs[0]].shape[axis]);
        let width = graph[inputs[1]].shape[0];
        let inputs: Vec<_> = inputs.iter().map(|&input| lowering.buffer(input)).collect();
        let mut steps = Loop { settings: *self, lowering, id, batch, length, width };
        match inputs[..] {
            [of_input, weight, bias, hidden, cell] => {
                steps.forward([of_input, weight, bias, hidden, cell]);
            }
            [sums, weight, cells, of_outputs, cell, of_last_cell] => {
                steps.backward([sums, weight, cells, of_outputs, cell, of_last_cell]);
            }
            _ => unreachable!("the verifier has counted the operands"),
        }
    }
}

struct Loop<'a, 'b> {
    settings: Recurrence,
    lowering: &'a mut Lowering<'b>,
    id: Id,
    batch: usize,
    length: usize,
    width: usize,
}

impl Loop<'_, '_> {
    fn forward(&mut self, [of_input, weight, bias, mut hidden, first_cell]: [BufferId; 5]) {
        let Recurrence { cell, dtype, .. } = self.settings;
        let outputs = self.result(0, self.length, dtype);
        let cells = self.result(1, self.length, F32);
        let sums = self.result(2, self.length * cell.saved_sums(), dtype);
        let [of_hidden, next_hidden] = [self.spare(cell.gates(), F32), self.spare(1, dtype)];
        for turn in 0..self.length {
            self.multiply([hidden, weight], of_hidden);
            hidden = next_hidden;
            let memory = [
                self.at(of_input, turn, cell.gates()),
                whole(of_hidden),
                whole(bias),
                self.at(outputs, turn, 1),
                self.at(cells, turn, 1),
                self.at(sums, turn, cell.saved_sums()),
                whole(hidden),
            ];
            self.launch(&memory, [first_cell, cells], turn);
        }
    }

    fn backward(&mut self, inputs: [BufferId; 6]) {
        let [sums, weight, cells, of_outputs, first_cell, of_last_cell] = inputs;
        let Recurrence { cell, dtype, .. } = self.settings;
        let of_input = self.result(0, self.length * cell.gates(), dtype);
        let of_hidden = match cell {
            Cell::Gru => self.result(1, self.length * cell.gates(), dtype),
            _ => of_input,
        };
        let through_cell = self.result(2, 1, F32);
        let [factor, through_hidden] = [self.spare(cell.gates(), dtype), self.spare(1, F32)];
        let mut from_later = [Argument::Null, whole(of_last_cell)];
        for turn in (0..self.length).rev() {
            let memory = [
                self.at(of_outputs, turn, 1),
                from_later[0],
                from_later[1],
                self.at(cells, turn, 1),
                self.at(sums, turn, cell.saved_sums()),
                self.at(of_input, turn, cell.gates()),
                self.at(of_hidden, turn, cell.gates()),
                whole(factor),
                whole(through_cell),
            ];
            self.launch(&memory, [first_cell, cells], turn);
            if turn > 0 {
                self.multiply([factor, weight], through_hidden);
            }
            from_later = [through_hidden, through_cell].map(whole);
        }
    }

    /// Memory for so many values for each hidden unit of each sample.
    fn spare(&mut self, count: usize, dtype: DType) -> BufferId {
        self.lowering.temporary(self.batch * count * self.width, dtype)
    }

    /// The kernel writes a result even if nothing reads it.
    fn result(&mut self, index: usize, count: usize, dtype: DType) -> BufferId {
        match self.lowering.result(self.id, index) {
            Some(node) => self.lowering.buffer(node),
            None => self.spare(count, dtype),
        }
    }

    /// The first sample's time step, in a sequence that has `count` values for each hidden unit.
    fn at(&self, sequence: BufferId, turn: usize, count: usize) -> Argument {
        Argument::Memory(sequence, self.settings.position(turn, self.length) * count * self.width)
    }

    /// Multiplies by the weight, or in the backward pass by its transpose.
    fn multiply(&mut self, factors: [BufferId; 2], result: BufferId) {
        let Recurrence { cell, dtype, is_gradient, .. } = self.settings;
        let all_gates = cell.gates() * self.width;
        let [depth, columns] =
            if is_gradient { [all_gates, self.width] } else { [self.width, all_gates] };
        let product = Product {
            batch: 1,
            rows: self.batch,
            columns,
            depth,
            factors: [Matrices::single(depth, false), Matrices::single(all_gates, is_gradient)],
            dtype,
            fp8: None,
            result_dtype: F32,
            has_bias: false,
        };
        let step = Matmul { product, factors, scales: None, bias: None, result };
        self.lowering.push(Step::Matmul(step));
    }

    fn launch(&mut self, memory: &[Argument], [first_cell, cells]: [BufferId; 2], turn: usize) {
        let Recurrence { cell, dtype, is_gradient, .. } = self.settings;
        let (earlier_cell, stride) = match turn {
            0 => (whole(first_cell), self.width),
            _ => (self.at(cells, turn - 1, 1), self.length * self.width),
        };
        let memory = memory.iter().copied().chain([earlier_cell]).map(Parameter::Value);
        let sizes = [stride, self.batch, self.length, self.width].map(Parameter::int);
        let defines = [
            ("CELL", format!("Cell::{cell:?}")),
            ("ELEMENT", stored_type(dtype).into()),
            ("IS_GRADIENT", u8::from(is_gradient).to_string()),
        ];
        let name = if is_gradient { "recurrent step's gradient" } else { "recurrent step" };
        let units = self.batch * self.width;
        let invocation = Invocation {
            label: format!("{name} {cell:?} {}×{}", self.batch, self.width),
            source: with_defines(&defines, include_str!("recurrence.cu")),
            blocks: units.div_ceil(THREADS),
            threads: THREADS,
            shared_bytes: 0,
            operands: memory.chain(sizes).collect(),
        };
        self.lowering.launch(invocation, &[]);
        self.lowering.note_moved_bytes(units * (cell.gates() + 2) * (4 + 2 * dtype.size()));
    }
}

fn whole(buffer: BufferId) -> Argument {
    Argument::Memory(buffer, 0)
}
