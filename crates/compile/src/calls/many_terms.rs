//! One kernel for sums and concatenations of any number of terms.
//!
//! A loop whose length changes from step to step adds up a gradient for each iteration, and stacks an
//! output for each. Generated kernels would have to be compiled again for every length.

use burn_std::DType;

use super::{Call, Need, Operand, unrounded_type};
use crate::graph::{Binary, Builder, Graph, Id, Node, Op};
use crate::plan::{Argument, Lowering};
use crate::source::{Invocation, Parameter, stored_type, with_defines};
use crate::{HashMap, Options};

const THREADS: usize = 256;
/// So many terms are in memory at once. A longer sum takes several calls, each with the result so far.
const MOST_TERMS: usize = 24;
/// Shorter sums have few forms, and are worth fusing with their neighbours.
const LEAST_TERMS: usize = 4;
/// A term that is yet to be computed would have to be stored first, so it takes more of those.
const LEAST_COMPUTED_TERMS: usize = 8;
/// Single values, such as losses, gain nothing from being fused.
const LEAST_SCALARS: usize = 3;

/// The sum of its inputs. Each is padded with zeros along `axis`, where it begins at its own start.
#[derive(Debug)]
struct ManyTerms {
    axis: usize,
    starts: Vec<usize>,
}

pub(crate) fn gather_terms(graph: &Graph, options: Options) -> Graph {
    // Earlier steps decide whether sizes are dynamic, and this pass changes how a sum is rounded.
    if !options.dynamic_sizes || options.deterministic {
        return graph.clone();
    }
    let finder = Finder { graph, has_one_use: graph.has_one_use() };
    let mut is_part = vec![false; graph.nodes.len()];
    let mut sums = HashMap::default();
    // For each node, the sums that are due to take in more terms just before it, and how many.
    let mut due = HashMap::<Id, Vec<(Id, usize)>>::default();
    for id in (0..graph.nodes.len()).rev() {
        if !is_part[id]
            && let Some(sum) = finder.find(id)
        {
            sum.parts.iter().for_each(|&part| is_part[part] = true);
            for group in sum.terms.chunks(MOST_TERMS - 1) {
                due.entry(group[group.len() - 1].1 + 1).or_default().push((id, group.len()));
            }
            sums.insert(id, sum);
        }
    }
    graph.rewrite(|builder, id, new_ids| {
        for &(root, count) in due.get(&id).into_iter().flatten() {
            sums.get_mut(&root)?.take_in(count, &graph[root], builder, new_ids);
        }
        let sum = sums.get(&id)?;
        let addends = sum.so_far.into_iter().chain(sum.broadcasts.iter().map(|&x| new_ids[x]));
        Some(builder.fold(Binary::Add, &Vec::from_iter(addends), graph[id].dtype))
    })
}

#[derive(Default)]
struct Sum {
    /// The axis along which some terms are shorter than the sum.
    axis: Option<usize>,
    /// Each term that is yet to be added, after its start along that axis. They are in the graph's order.
    terms: Vec<(usize, Id)>,
    /// These terms would have to be written out in full, so a generated kernel adds them.
    broadcasts: Vec<Id>,
    /// The additions and concatenations that the call replaces.
    parts: Vec<Id>,
    /// The latest call in the new graph.
    so_far: Option<Id>,
}

impl Sum {
    /// Adds a call for the next `count` terms of the sum that ends at `root`.
    fn take_in(&mut self, count: usize, root: &Node, builder: &mut Builder, new_ids: &[Id]) {
        let terms = self.terms.drain(..count).map(|(start, term)| (start, new_ids[term]));
        let (starts, terms): (_, Vec<_>) =
            self.so_far.map(|x| (0, x)).into_iter().chain(terms).unzip();
        let is_complete = self.terms.is_empty() && self.broadcasts.is_empty();
        let dtype = if is_complete { root.dtype } else { DType::F32 };
        let call = Op::fused(ManyTerms { axis: self.axis.unwrap_or(0), starts });
        self.so_far = Some(builder.add(call, &terms, &root.shape, dtype));
    }
}

struct Finder<'a> {
    graph: &'a Graph,
    has_one_use: Vec<bool>,
}

impl Finder<'_> {
    /// The sum or concatenation that ends at `root`, if it has many terms.
    fn find(&self, root: Id) -> Option<Sum> {
        let graph = self.graph;
        let may_be_sum = matches!(graph[root].op, Op::Binary(Binary::Add) | Op::Overlay(_));
        if !may_be_sum || !graph[root].dtype.is_float() {
            return None;
        }
        let mut sum = Sum::default();
        let mut pending = vec![(0, root)];
        while let Some((start, id)) = pending.pop() {
            let node = &graph[id];
            let is_whole = node.shape == graph[root].shape;
            let is_private = id == root || self.has_one_use[id];
            if is_private && is_whole && node.op == Op::Binary(Binary::Add) {
                sum.parts.push(id);
                pending.extend(node.inputs.iter().rev().map(|&term| (0, term)));
            } else if is_private && let Some(patches) = self.patches(id, &mut sum) {
                pending.extend(patches.into_iter().map(|(own, patch)| (start + own, patch)));
            } else if is_whole && (node.op == Op::Expand || node.constant().is_some()) {
                sum.broadcasts.push(id);
            } else {
                sum.terms.push((start, id));
            }
        }
        let is_stored = |&&(_, term): &&(usize, Id)| !graph[graph.base(term)].op.is_inline();
        let patches = sum.terms.iter().filter(|(_, term)| graph[*term].len() < graph[root].len());
        let least = if graph[root].len() == 1 { LEAST_SCALARS } else { LEAST_COMPUTED_TERMS };
        let has_many = sum.terms.len() >= least
            || sum.terms.iter().filter(is_stored).count().max(patches.count()) >= LEAST_TERMS;
        sum.terms.sort_by_key(|&(_, term)| term);
        has_many.then_some(sum)
    }

    /// The patches and their starts, from the last, if `id` lays them side by side over zeros along the
    /// sum's axis. The overlays then become parts of the sum.
    fn patches(&self, id: Id, sum: &mut Sum) -> Option<Vec<(usize, Id)>> {
        let graph = self.graph;
        let shape = &graph[id].shape;
        let (mut axis, mut patches, mut overlays) = (sum.axis, Vec::new(), Vec::new());
        let (mut base, mut end) = (id, usize::MAX);
        while let Op::Overlay(starts) = &graph[base].op {
            let patch = graph[base].inputs[1];
            let mut shorter = (0..shape.len()).filter(|&own| graph[patch].shape[own] < shape[own]);
            let own = shorter.next()?;
            let fits = starts[own] + graph[patch].shape[own] <= end;
            if shorter.next().is_some() || *axis.get_or_insert(own) != own || !fits {
                return None;
            }
            end = starts[own];
            patches.push((end, patch));
            overlays.push(base);
            base = graph[base].inputs[0];
        }
        if patches.is_empty() || graph[base].constant()?.to_bits() != 0 {
            return None;
        }
        sum.axis = axis;
        sum.parts.extend(overlays.into_iter().filter(|&overlay| self.has_one_use[overlay]));
        Some(patches)
    }
}

impl Call for ManyTerms {
    fn operands(&self, graph: &Graph, node: &Node) -> Vec<Operand> {
        let operand = |&term: &Id| Operand("term", Need::Dense, unrounded_type(graph, term));
        node.inputs.iter().map(operand).collect()
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        let node = &graph[id];
        let inner: usize = node.shape.iter().skip(self.axis + 1).product();
        let columns = |x: &Node| x.shape.iter().skip(self.axis).product::<usize>();
        let term = |memory, dtype, start: usize, count| {
            let types = [DType::F32, DType::BF16, DType::F16];
            let code = types.iter().position(|&own| own == dtype).expect("a term is a float");
            [memory, Parameter::int(code), Parameter::int(start * inner), Parameter::int(count)]
        };
        let terms = node.inputs.iter().zip(&self.starts).map(|(&x, &start)| {
            term(Parameter::Node(x, 0), graph[graph.base(x)].dtype, start, columns(&graph[x]))
        });
        let unused = term(Parameter::Value(Argument::Null), DType::F32, 0, 0);
        let terms = terms.chain(std::iter::repeat(unused)).take(MOST_TERMS).flatten();
        let head =
            [Parameter::Node(id, 0), Parameter::int(node.len()), Parameter::int(columns(node))];
        let invocation = Invocation {
            label: format!("sum of {} terms of {}", node.inputs.len(), node.len()),
            source: source(node.dtype),
            blocks: node.len().div_ceil(THREADS),
            threads: THREADS,
            shared_bytes: 0,
            operands: head.into_iter().chain(terms).collect(),
        };
        lowering.launch(invocation, &[]);
    }
}

fn source(result: DType) -> String {
    let defines = [
        ("THREADS", THREADS.to_string()),
        ("RESULT", stored_type(result).to_owned()),
        ("EACH_TERM(X)", (0..MOST_TERMS).map(|n| format!("X({n}) ")).collect()),
    ];
    with_defines(&defines, include_str!("many_terms.cu"))
}

#[cfg(test)]
#[test]
fn slices_of_a_sequence_and_whole_tensors_are_added_by_one_call() {
    use burn_std::DType::{BF16, F32};

    let inputs = [(BF16, &[2, 1, 8][..]), (BF16, &[2, 1, 8]), (F32, &[2, 4, 8]), (F32, &[1, 1, 8])];
    let before = crate::snapshots::graph(inputs, |builder, [first, second, whole, bias]| {
        let [early, late] = [(0, 3), (3, 0)].map(|sides| [(0, 0), sides, (0, 0)]);
        let [first, second, third] = [(first, early), (second, late), (first, late)]
            .map(|(x, pad)| builder.pad(x, &pad, 0.0));
        vec![builder.fold(Binary::Add, &[first, whole, bias, second, third], F32)]
    });
    let options = Options { dynamic_sizes: true, ..crate::snapshots::OPTIONS };
    crate::snapshots::check_with("many_terms", &before, options);
}
