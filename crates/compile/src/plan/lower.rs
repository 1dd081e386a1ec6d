//! From a graph that has been laid out to a plan.

use crate::HashMap;
use burn_std::DType;

use super::schedule::{Item, Kernel, schedule};
use super::{Argument, Buffer, BufferId, Launch, Place, Plan, Step, arena, in_place};
use crate::graph::{Graph, Id, MOST_ELEMENTS, Node, Numbers, Op};
use crate::source::{self, Invocation, Parameter};
use crate::{Error, Options};

pub(crate) fn build(
    graph: &Graph,
    consumed_inputs: &[usize],
    options: Options,
) -> Result<Plan, Error> {
    // Only Burn may touch a larger tensor. Whatever else reads or writes one would miscount.
    let is_ours =
        |node: &&Node| !matches!(node.op, Op::Input(_) | Op::Result(_) | Op::Fallback(..));
    let mut nodes: Vec<_> = graph.nodes.iter().filter(is_ours).collect();
    // The error should name an operation that the user wrote, and not a broadcast for it.
    nodes.sort_by_key(|node| node.op.is_view());
    for node in nodes {
        let mut tensors = node.inputs.iter().map(|&input| &graph[input]).chain([node]);
        if let Some(large) = tensors.find(|tensor| tensor.len() > MOST_ELEMENTS) {
            return Err(Error::TooLarge(node.op.to_string(), large.shape.to_vec()));
        }
    }
    let items = schedule(graph);
    let is_stored = stored(graph, &items);
    let mut lowering = Lowering {
        graph,
        options,
        users: graph.users(),
        plan: Plan::default(),
        buffers: HashMap::default(),
        sources: HashMap::default(),
        in_place: in_place::find(graph, &items, &is_stored),
        is_stored,
        companions: HashMap::default(),
    };
    for item in &items {
        match item {
            Item::Kernel(kernel) => lowering.kernel(kernel),
            Item::Call(id) => graph[*id].op.call().expect("it is a call").lower(&mut lowering, *id),
        }
    }
    lowering.plan.outputs = graph.outputs.iter().map(|&(id, _)| lowering.tensor(id)).collect();
    arena::pack(&mut lowering.plan, consumed_inputs);
    Ok(lowering.plan)
}

/// Whether anything outside a node's own kernel reads it.
fn stored(graph: &Graph, items: &[Item]) -> Vec<bool> {
    let mut is_stored = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|&(id, _)| is_stored[graph.base(id)] = true);
    for item in items {
        match item {
            Item::Call(id) => {
                graph[*id].inputs.iter().for_each(|&input| is_stored[graph.base(input)] = true)
            }
            Item::Kernel(kernel) => kernel.sources().for_each(|source| is_stored[source] = true),
        }
    }
    is_stored
}

/// A plan that is being written.
pub(crate) struct Lowering<'a> {
    pub graph: &'a Graph,
    pub options: Options,
    pub users: Vec<Numbers>,
    plan: Plan,
    buffers: HashMap<Id, BufferId>,
    sources: HashMap<String, usize>,
    is_stored: Vec<bool>,
    /// For a store, the node that it overwrites.
    in_place: HashMap<Id, Id>,
    /// Buffers that one call derives from a node and leaves for later calls, by name and node.
    pub companions: HashMap<(&'static str, Id), BufferId>,
}

impl Lowering<'_> {
    pub fn temporary(&mut self, len: usize, dtype: DType) -> BufferId {
        self.plan.buffers.push(Buffer { place: Place::Arena(0), dtype, len, last_use: 0 });
        self.plan.buffers.len() - 1
    }

    /// The buffer under a node's views.
    pub fn buffer(&mut self, id: Id) -> BufferId {
        let graph = self.graph;
        let base = graph.base(id);
        if let Some(&known) = self.buffers.get(&base) {
            return known;
        }
        let node = &graph[base];
        let buffer = self.temporary(node.len(), node.dtype);
        match node.op {
            Op::Input(number) => self.plan.buffers[buffer].place = Place::Input(number),
            Op::Result(_) if matches!(graph[node.inputs[0]].op, Op::Fallback(..)) => {
                self.plan.buffers[buffer].place = Place::Result;
            }
            _ => {}
        }
        self.buffers.insert(base, buffer);
        buffer
    }

    /// As [`buffer`](Self::buffer), for a node that Burn will see.
    pub fn tensor(&mut self, id: Id) -> BufferId {
        let buffer = self.buffer(id);
        if let place @ Place::Arena(_) = &mut self.plan.buffers[buffer].place {
            *place = Place::Tensor;
        }
        buffer
    }

    /// The node of one of a call's results, if anything needs it.
    pub fn result(&self, call: Id, index: usize) -> Option<Id> {
        self.users[call].iter().copied().find(|&user| self.graph[user].op == Op::Result(index))
    }

    fn kernel(&mut self, kernel: &Kernel) {
        /// A kernel's parameters have 4 KiB.
        const MOST_OPERANDS: usize = 500;
        let in_place = kernel
            .members
            .iter()
            .find_map(|member| Some([member.node, *self.in_place.get(&member.node)?]));
        if let Some([store, source]) = in_place {
            self.overwrite(source, store);
        }
        let generate = |dynamic_sizes| {
            source::generate(self.graph, kernel, &self.is_stored, in_place, dynamic_sizes)
        };
        let call = Some(generate(self.options.dynamic_sizes))
            .filter(|call| call.operands.len() <= MOST_OPERANDS);
        let call = call.unwrap_or_else(|| generate(false));
        self.launch(call, &[]);
    }

    pub fn launch(&mut self, call: Invocation, temporaries: &[BufferId]) {
        let argument = |operand| match operand {
            Parameter::Node(id, offset) => Argument::Memory(self.buffer(id), offset),
            Parameter::Temporary(place) => Argument::Memory(temporaries[place], 0),
            Parameter::Value(argument) => argument,
        };
        let arguments = call.operands.into_iter().map(argument).collect();
        let source = *self.sources.entry(call.source).or_insert_with_key(|text| {
            self.plan.sources.push(text.as_str().into());
            self.plan.sources.len() - 1
        });
        let Invocation { label, blocks, threads, shared_bytes, .. } = call;
        self.plan.steps.push(Step::Launch(Launch {
            label,
            source,
            blocks,
            threads,
            shared_bytes,
            arguments,
            moved_bytes: None,
        }));
    }

    /// Says how much the latest launch reads and writes, if it touches only parts of its buffers.
    pub fn note_moved_bytes(&mut self, bytes: usize) {
        if let Some(Step::Launch(launch)) = self.plan.steps.last_mut() {
            launch.moved_bytes = Some(bytes);
        }
    }

    pub fn push(&mut self, step: Step) {
        self.plan.steps.push(step);
    }

    /// Gives the node `new` the memory of `old`, which nothing may read afterwards.
    pub fn overwrite(&mut self, old: Id, new: Id) {
        let buffer = self.buffer(old);
        self.buffers.insert(new, buffer);
    }
}
