//! The list of an archive's parameters, buffers and constants, and how the graphs use each.

use std::collections::HashMap;

use nilas_core::{Error, Result, ensure};

use crate::archive::Stored;
use crate::graph::{Argument, Graph};
use crate::operations::{IS_TRANSPOSED, Item};
use crate::value::Number;

const MOST_NAME_BYTES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Parameter,
    Buffer {
        is_persistent: bool,
    },
    /// A tensor that the model holds in a plain attribute, or makes from Python's numbers.
    Constant,
}

/// The kind of Burn's layer that a weight is used as. The trainer tells by it which weights it may round,
/// and how LoRA adapts them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    /// Its weight is held transposed, as Burn's is.
    Linear,
    Convolution,
    Embedding,
    Other,
}

pub struct Entry {
    /// A tied weight has several.
    pub names: Vec<String>,
    pub stored: Stored,
    pub role: Role,
    /// Whether a graph writes to it.
    pub is_updated: bool,
    /// It is `None` if no graph reads it.
    pub layer: Option<Layer>,
}

#[derive(Default)]
pub struct Catalog {
    pub entries: Vec<Entry>,
    /// The tensors of the graph that is being built.
    stored: HashMap<String, Stored>,
    by_name: HashMap<String, usize>,
    by_place: HashMap<String, usize>,
}

impl Entry {
    pub fn shape(&self) -> Vec<usize> {
        let sizes = self.stored.payload.tensor_meta.iter().flat_map(|meta| &meta.sizes);
        sizes.map(|size| size.fixed().unwrap_or_default()).collect()
    }

    pub fn is_trainable(&self) -> bool {
        let meta = self.stored.payload.tensor_meta.as_ref();
        self.role == Role::Parameter && meta.is_some_and(|meta| meta.requires_grad)
    }
}

impl Catalog {
    /// Readies it for another graph. Parameters and buffers keep their numbers, and constants don't.
    pub fn start_graph(&mut self, stored: Vec<(String, Stored)>) {
        self.stored = stored.into_iter().collect();
        self.by_name.retain(|_, number| self.entries[*number].role != Role::Constant);
    }

    pub fn number(&mut self, name: &str, role: Role) -> Result<usize> {
        if let Some(&number) = self.by_name.get(name) {
            return Ok(number);
        }
        ensure!(
            name.len() <= MOST_NAME_BYTES,
            "a weight's name is longer than {MOST_NAME_BYTES} bytes"
        );
        let stored = self
            .stored
            .get(name)
            .ok_or_else(|| Error::invalid(format!("it lacks the tensor {name:?}")))?;
        let number = *self
            .by_place
            .entry(format!("{role:?} {}", stored.place()))
            .or_insert(self.entries.len());
        if number == self.entries.len() {
            self.entries.push(Entry {
                names: Vec::new(),
                stored: stored.clone(),
                role,
                is_updated: false,
                layer: None,
            });
        }
        self.entries[number].names.push(name.into());
        self.by_name.insert(name.into(), number);
        Ok(number)
    }

    pub fn note_updated(&mut self, number: usize) -> Result<()> {
        let entry = &mut self.entries[number];
        ensure!(
            matches!(entry.role, Role::Buffer { .. }),
            "its forward pass changes {}, which isn't a buffer. Register it with register_buffer",
            entry.names[0]
        );
        entry.is_updated = true;
        Ok(())
    }

    /// Finds each weight's layer, and tells the `linear` nodes which of their weights are transposed.
    pub fn choose_layers(&mut self, graphs: &mut [&mut Graph]) {
        for graph in graphs.iter() {
            for node in &graph.nodes {
                for (argument, number) in node.read_state() {
                    let layer = match (&*node.name, argument) {
                        ("linear", "weight") => Layer::Linear,
                        ("embedding", "weight") => Layer::Embedding,
                        (name, "weight") if name.starts_with("conv") => Layer::Convolution,
                        _ => Layer::Other,
                    };
                    self.note_use(number, layer);
                }
            }
            for result in graph.results() {
                if let Argument::State(number) = result {
                    self.note_use(*number, Layer::Other);
                }
            }
        }
        for node in graphs.iter_mut().flat_map(|graph| &mut graph.nodes) {
            if node
                .read_state()
                .iter()
                .any(|&(_, number)| self.entries[number].layer == Some(Layer::Linear))
            {
                node.arguments.push((
                    IS_TRANSPOSED.into(),
                    Argument::Literal(Item::Number(Number::Bool(true)).into()),
                ));
            }
        }
    }

    fn note_use(&mut self, number: usize, mut layer: Layer) {
        let entry = &mut self.entries[number];
        // Only a matrix by this name is transposed again when Nilas's other crates read or write PyTorch's files.
        let is_plain =
            entry.shape().len() == 2 && entry.names[0].rsplit('.').next() == Some("weight");
        if entry.role != Role::Parameter || (layer == Layer::Linear && !is_plain) {
            layer = Layer::Other;
        }
        entry.layer = Some(match (entry.layer.unwrap_or(layer), layer) {
            (earlier, now) if earlier == now => now,
            (Layer::Embedding, _) | (_, Layer::Embedding) => Layer::Embedding,
            _ => Layer::Other,
        });
    }
}
