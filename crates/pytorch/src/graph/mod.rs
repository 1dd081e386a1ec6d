//! An exported graph as a list of operations that never mutate a tensor.

mod aliases;
mod build;
mod origin;
mod recompute;
mod run;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::archive::schema::ScalarType;
use crate::inputs::Inputs;
use crate::operations::{Body, Call, Item, View};
use origin::Origin;

pub use build::build;
pub use recompute::{Blocks, find_blocks};
pub use run::run;

pub struct Graph {
    /// They are in the first slots.
    pub inputs: Inputs,
    pub nodes: Vec<Node>,
    /// How many intermediate values there are. Each is written once.
    pub slots: usize,
    pub outputs: Vec<(String, Argument)>,
    /// The new value of each buffer that the graph changes, by its number in the catalog.
    pub updates: Vec<(usize, Argument)>,
    pub findings: Findings,
}

/// What building a graph has found out about it.
#[derive(Default)]
pub struct Findings {
    /// Each operation that Nilas lacks, with the Python lines that call it.
    pub unsupported: BTreeMap<String, Vec<String>>,
    /// An operation that belongs only in training, such as an active dropout.
    pub in_training_mode: Option<String>,
    /// An operation that would have done more in training, such as an inactive dropout.
    pub in_evaluation_mode: Option<String>,
}

#[derive(Clone)]
pub struct Node {
    /// PyTorch's name for the operation, without its namespace and overload.
    pub name: Arc<str>,
    pub action: Action,
    pub arguments: Vec<(Arc<str>, Argument)>,
    pub outputs: Vec<Output>,
    /// The slots that nothing reads after this node. The compiler stores any tensor that is still held.
    pub frees: Vec<usize>,
    pub mode: Mode,
    pub origin: Arc<Origin>,
}

#[derive(Clone, Copy)]
pub enum Action {
    Call(Body),
    /// Gives the first argument as it is once this result of the operation is set to the last argument.
    WriteView(fn(&Call) -> Vec<View>, usize),
}

/// The context managers around a node.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Mode {
    pub no_grad: bool,
    pub full_precision: bool,
}

#[derive(Clone)]
pub struct Output {
    /// It is `None` if nothing reads the result.
    pub slot: Option<usize>,
    /// What PyTorch's result has, if it is a tensor: its type, and each length that can't vary.
    pub expected: Option<(ScalarType, Arc<[Option<usize>]>)>,
}

#[derive(Clone)]
pub enum Argument {
    Literal(Arc<Item>),
    Slot(usize),
    /// A parameter, buffer or constant, by its number in the catalog.
    State(usize),
    List(Arc<[Argument]>),
}

impl Argument {
    /// Calls `visit` with each argument that isn't a list.
    pub fn for_each(&self, visit: &mut impl FnMut(&Self)) {
        match self {
            Self::List(items) => items.iter().for_each(|item| item.for_each(visit)),
            _ => visit(self),
        }
    }

    pub fn slots(&self) -> Vec<usize> {
        let mut slots = Vec::new();
        self.for_each(&mut |leaf| {
            if let Self::Slot(slot) = leaf {
                slots.push(*slot);
            }
        });
        slots
    }
}

impl Node {
    pub fn read_slots(&self) -> impl Iterator<Item = usize> {
        self.arguments.iter().flat_map(|(_, argument)| argument.slots())
    }

    pub fn written_slots(&self) -> impl Iterator<Item = usize> {
        self.outputs.iter().filter_map(|output| output.slot)
    }

    /// Each tensor of the catalog that it reads, with the name of the argument.
    pub fn read_state(&self) -> Vec<(&str, usize)> {
        let mut all = Vec::new();
        for (name, argument) in &self.arguments {
            argument.for_each(&mut |leaf| {
                if let Argument::State(number) = leaf {
                    all.push((&**name, *number));
                }
            });
        }
        all
    }
}

impl Graph {
    /// The outputs, and then the buffers' new values.
    pub fn results(&self) -> impl Iterator<Item = &Argument> {
        let outputs = self.outputs.iter().map(|(_, argument)| argument);
        outputs.chain(self.updates.iter().map(|(_, argument)| argument))
    }

    /// Finds the inputs whose values no output with axes depends on.
    fn note_inputs_of_scalars(&mut self) {
        let mut has_axes = vec![true; self.slots];
        for output in self.nodes.iter().flat_map(|node| &node.outputs) {
            if let (Some(slot), Some((_, lens))) = (output.slot, &output.expected) {
                has_axes[slot] = !lens.is_empty();
            }
        }
        let mut is_needed = vec![false; self.slots];
        let outputs = self.outputs.iter().flat_map(|(_, argument)| argument.slots());
        outputs.for_each(|slot| is_needed[slot] = has_axes[slot]);
        for node in self.nodes.iter().rev().filter(|node| &*node.name != "sym_size") {
            if let ("broadcast_tensors", [(_, Argument::List(tensors))]) =
                (&*node.name, &node.arguments[..])
            {
                // Each result has the values of only one argument.
                for (tensor, output) in tensors.iter().zip(&node.outputs) {
                    let is_read = output.slot.is_some_and(|slot| is_needed[slot]);
                    tensor.slots().into_iter().for_each(|slot| is_needed[slot] |= is_read);
                }
            } else if node.written_slots().any(|slot| is_needed[slot]) {
                node.read_slots().for_each(|slot| is_needed[slot] = true);
            }
        }
        for (input, is_needed) in self.inputs.list.iter_mut().zip(is_needed) {
            input.feeds_only_scalars = !is_needed;
        }
    }

    /// Removes the nodes whose results nothing needs, and notes where each slot is last read.
    fn prune(&mut self) {
        let mut is_read = vec![false; self.slots];
        self.results().flat_map(Argument::slots).for_each(|slot| is_read[slot] = true);
        let mut kept = Vec::new();
        for mut node in std::mem::take(&mut self.nodes).into_iter().rev() {
            for output in &mut node.outputs {
                output.slot = output.slot.filter(|&slot| is_read[slot]);
            }
            if node.written_slots().next().is_some()
                || matches!(node.action, Action::Call(Body::Check(_)))
            {
                let is_last_read = |slot: &usize| !std::mem::replace(&mut is_read[*slot], true);
                node.frees = node.read_slots().filter(is_last_read).collect();
                kept.push(node);
            }
        }
        kept.reverse();
        self.nodes = kept;
    }
}
