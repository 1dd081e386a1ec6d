//! Remembers generated kernels. A model repeats its layers, and a step whose sizes change repeats most
//! of its kernels, so looking one up is much more common than writing one.

use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use super::{Invocation, Parameter, kernel};
use crate::HashMap;
use crate::graph::{Bytes, Graph, Id};
use crate::plan::Kernel;

/// These take about 30 MB. When there are more, all are forgotten.
const MOST_KERNELS: usize = 8192;

/// Each kernel's operands name nodes by their places in its [`Description`].
static KERNELS: LazyLock<Mutex<HashMap<u128, Arc<Invocation>>>> = LazyLock::new(Mutex::default);

/// Writes a kernel. `in_place` is a store, and the node whose memory it overwrites.
pub(crate) fn generate(
    graph: &Graph,
    kernel: &Kernel,
    is_stored: &[bool],
    in_place: Option<[Id; 2]>,
    has_dynamic_sizes: bool,
) -> Invocation {
    let mut description = Description::of(graph, kernel, is_stored);
    let overwritten = in_place.map(|nodes| nodes.map(|id| description.places[&id]));
    (overwritten, has_dynamic_sizes).hash(&mut description.bytes);
    let key = description.bytes.digest();
    let kernels = || KERNELS.lock().unwrap_or_else(PoisonError::into_inner);
    let known = kernels().get(&key).cloned();
    if let Some(known) = known {
        return renamed(&known, |place| description.nodes[place]);
    }
    let new = kernel::write(graph, kernel, is_stored, in_place, has_dynamic_sizes);
    let entry = Arc::new(renamed(&new, |id| description.places[&id]));
    let mut kernels = kernels();
    if kernels.len() >= MOST_KERNELS {
        kernels.clear();
    }
    kernels.insert(key, entry);
    new
}

fn renamed(invocation: &Invocation, new_name: impl Fn(Id) -> Id) -> Invocation {
    let mut invocation = invocation.clone();
    for operand in &mut invocation.operands {
        if let Parameter::Node(id, _) = operand {
            *id = new_name(*id);
        }
    }
    invocation
}

/// All that a kernel's source and arguments depend on, with its nodes numbered from 0.
#[derive(Default)]
struct Description {
    bytes: Bytes,
    nodes: Vec<Id>,
    places: HashMap<Id, usize>,
}

impl Description {
    fn of(graph: &Graph, kernel: &Kernel, is_stored: &[bool]) -> Self {
        let mut found = Self::default();
        (kernel.len, kernel.width, kernel.chunk, kernel.members.len()).hash(&mut found.bytes);
        for member in &kernel.members {
            found.mention(member.node);
            (member.kind, member.phase, is_stored[member.node]).hash(&mut found.bytes);
        }
        let mut place = 0;
        while let Some(&id) = found.nodes.get(place) {
            let node = &graph[id];
            // Of a value that is read from memory, it doesn't matter what has written it.
            let is_computed = place < kernel.members.len() || node.op.is_inline();
            (&node.shape, node.dtype, is_computed.then_some(&node.op)).hash(&mut found.bytes);
            if is_computed {
                node.inputs.iter().for_each(|&input| found.mention(input));
            }
            place += 1;
        }
        found
    }

    fn mention(&mut self, id: Id) {
        let place = *self.places.entry(id).or_insert_with(|| {
            self.nodes.push(id);
            self.nodes.len() - 1
        });
        place.hash(&mut self.bytes);
    }
}
