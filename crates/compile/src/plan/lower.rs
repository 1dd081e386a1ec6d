//! From a graph that has been laid out to a plan.

use crate::HashMap;
use burn_std::DType;

use super::products::{Quantized, as_product};
use super::schedule::{Item, Kernel, schedule};
use super::{
    Argument, Buffer, BufferId, Convolve, Fallback, Launch, Place, Plan, Step, arena, in_place,
};
use crate::graph::{Attention, Graph, Id, MOST_ELEMENTS, Node, Op, inline_ops};
use crate::source::{self, Call, Launches, Operand};
use crate::{Error, Options};

pub(crate) fn build(graph: &Graph, options: Options) -> Result<Plan, Error> {
    // Only Burn may touch a larger tensor. Whatever else reads or writes one would miscount.
    let is_ours =
        |node: &&Node| !matches!(node.op, Op::Input(_) | Op::Result(_) | Op::Fallback(..));
    for node in graph.nodes.iter().filter(is_ours) {
        let mut tensors = node.inputs.iter().map(|&input| &graph[input]).chain([node]);
        if let Some(large) = tensors.find(|tensor| tensor.len() > MOST_ELEMENTS) {
            return Err(Error::TooLarge(large.shape.clone()));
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
        summaries: HashMap::default(),
        quantized: HashMap::default(),
    };
    for item in &items {
        match item {
            Item::Kernel(kernel) => lowering.kernel(kernel),
            Item::Call(id) => lowering.call(*id),
        }
    }
    lowering.plan.outputs = graph.outputs.iter().map(|&(id, _)| lowering.tensor(id)).collect();
    arena::pack(&mut lowering.plan);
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

pub(super) struct Lowering<'a> {
    pub graph: &'a Graph,
    options: Options,
    pub users: Vec<Vec<Id>>,
    plan: Plan,
    buffers: HashMap<Id, BufferId>,
    sources: HashMap<String, usize>,
    is_stored: Vec<bool>,
    /// For a store, the node that it overwrites.
    in_place: HashMap<Id, Id>,
    /// For each mask that an attention has had.
    summaries: HashMap<Id, BufferId>,
    pub quantized: HashMap<Id, Quantized>,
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
    fn tensor(&mut self, id: Id) -> BufferId {
        let buffer = self.buffer(id);
        if let place @ Place::Arena(_) = &mut self.plan.buffers[buffer].place {
            *place = Place::Tensor;
        }
        buffer
    }

    /// The node of one of a call's results, if anything needs it.
    fn result(&self, call: Id, index: usize) -> Option<Id> {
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
            let buffer = self.buffer(source);
            self.buffers.insert(store, buffer);
        }
        let generate = |dynamic_sizes| {
            source::generate(self.graph, kernel, &self.is_stored, in_place, dynamic_sizes)
        };
        let call = Some(generate(self.options.dynamic_sizes))
            .filter(|call| call.operands.len() <= MOST_OPERANDS);
        let call = call.unwrap_or_else(|| generate(false));
        self.launch(call, &[]);
    }

    pub fn launch(&mut self, call: Call, temporaries: &[BufferId]) {
        let argument = |operand| match operand {
            Operand::Node(id, offset) => Argument::Memory(self.buffer(id), offset),
            Operand::Temporary(place) => Argument::Memory(temporaries[place], 0),
            Operand::Value(argument) => argument,
        };
        let arguments = call.operands.into_iter().map(argument).collect();
        let source = *self.sources.entry(call.source).or_insert_with_key(|text| {
            self.plan.sources.push(text.as_str().into());
            self.plan.sources.len() - 1
        });
        let Call { label, blocks, threads, shared_bytes, .. } = call;
        self.plan.steps.push(Step::Launch(Launch {
            label,
            source,
            blocks,
            threads,
            shared_bytes,
            arguments,
        }));
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn call(&mut self, id: Id) {
        let graph = self.graph;
        let node = &graph[id];
        let step = match &node.op {
            Op::Matmul(dtype) => Step::Matmul(self.matmul(id, *dtype)),
            Op::Convolve(direction, convolution) => {
                let (factors, addends) = node.inputs.split_at(2);
                let addend =
                    |rank: usize| addends.iter().find(|&&addend| graph[addend].shape.len() == rank);
                let mut nodes = factors.to_vec();
                nodes.insert(direction.place(), id);
                let nodes = [nodes[0], nodes[1], nodes[2]];
                let step = Convolve {
                    direction: *direction,
                    convolution: *convolution,
                    operands: nodes.map(|operand| self.buffer(operand)),
                    bias: addend(1).map(|&bias| self.buffer(bias)),
                    residual: addend(5).map(|&residual| self.buffer(residual)),
                    shapes: nodes
                        .map(|operand| std::array::from_fn(|axis| graph[operand].shape[axis])),
                };
                as_product(&step, node.dtype).map_or(Step::Convolve(step), Step::Matmul)
            }
            Op::Fallback(number, _) => {
                let inputs = node.inputs.iter().map(|&input| self.tensor(input)).collect();
                let users = self.users[id].clone();
                let result = |user: Id| {
                    let Op::Result(index) = graph[user].op else { return None };
                    Some((index, self.buffer(user)))
                };
                let results = users.into_iter().filter_map(result).collect();
                Step::Fallback(Fallback { number: *number, inputs, results })
            }
            &Op::Depthwise(direction, settings, dtype) => {
                return self
                    .launch(source::depthwise(graph, id, (direction, settings, dtype)), &[]);
            }
            &Op::Quantize(format) => return self.quantize(id, format),
            Op::AddRows => return self.add_rows(id),
            Op::Attention(settings) | Op::AttentionGradient(settings) => {
                return self.attention(id, settings);
            }
            Op::Input(_) | Op::Result(_) | Op::Reduce(..) | Op::Store | inline_ops!() => {
                unreachable!("{:?} was scheduled as a call", node.op)
            }
        };
        self.plan.steps.push(step);
    }

    /// Adds in place, to a copy if anything else needs the rows as they were.
    fn add_rows(&mut self, id: Id) {
        let graph = self.graph;
        let rows = graph[id].inputs[0];
        let is_lone = |node: Id| {
            self.users[node].len() == 1 && graph.outputs.iter().all(|output| output.0 != node)
        };
        let mut chain = std::iter::successors(Some(rows), |&node| {
            graph[node].op.is_view().then(|| graph[node].inputs[0])
        });
        let is_own = matches!(graph[graph.base(rows)].op, Op::Store | Op::AddRows);
        if is_own
            && chain.all(is_lone)
            && !graph[id].inputs[1..].iter().any(|&other| graph.base(other) == graph.base(rows))
        {
            let buffer = self.buffer(rows);
            self.buffers.insert(id, buffer);
        } else {
            self.launch(source::copy_rows(graph, id), &[]);
        }
        self.launch(source::add_rows(graph, id, self.options.deterministic), &[]);
    }

    fn attention(&mut self, id: Id, settings: &Attention) {
        let results = [0, 1, 2].map(|index| self.result(id, index));
        let Launches { summary, calls, temporaries } =
            source::attention(self.graph, id, settings, results);
        let mut temporaries = temporaries.map(|(len, dtype)| self.temporary(len, dtype));
        if let Some((mask, summarize)) = summary {
            match self.summaries.get(&mask) {
                Some(&known) => temporaries[0] = known,
                None => {
                    self.summaries.insert(mask, temporaries[0]);
                    self.launch(summarize, &temporaries);
                }
            }
        }
        calls.into_iter().for_each(|call| self.launch(call, &temporaries));
    }
}
