//! Groups stores and reductions into kernels, and puts those in order with the library calls.

use crate::HashSet;

use super::order::with_early_outputs;
use crate::graph::{Graph, Id, Op, Unary};
use crate::index::{Access, Index, accesses, unflatten};
use crate::source::has_thread_for_each_pack;

/// A kernel may be this many steps before the end to gain a member, which then lives longer.
const REACH: usize = 48;
/// Members this small share a kernel even if they share no memory, since launching takes longer.
const SMALL: usize = 1 << 19;
const MOST_READS: usize = 48;
const MOST_MEMBERS: usize = 24;
/// Each takes registers.
const MOST_COLUMN_REDUCTIONS: usize = 6;

pub(super) enum Item {
    Kernel(Kernel),
    Call(Id),
}

/// A pass over the elements of a matrix.
#[derive(Default)]
pub(crate) struct Kernel {
    pub len: usize,
    /// The length of a row, if a member depends on that.
    pub width: Option<usize>,
    /// The rows that are reduced together, if any member reduces columns.
    pub chunk: Option<usize>,
    pub members: Vec<Member>,
    reads: HashSet<Access>,
}

#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub node: Id,
    pub kind: Kind,
    /// How many row reductions must end, one after the other, before it can start.
    pub phase: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// Of a value for each element.
    Store,
    /// Of a value for each row.
    RowStore,
    RowReduction,
    ColumnReduction,
}

pub(super) fn schedule(graph: &Graph) -> Vec<Item> {
    let mut items = Vec::new();
    // For each node, how many items must have run for it to be there.
    let mut ready = vec![0; graph.nodes.len()];
    // For each inline node, the first item that may compute it. A value is computed again to save
    // memory, which it doesn't if it joins the kernel that computed it first.
    let mut not_before = vec![0; graph.nodes.len()];
    for id in with_early_outputs(graph) {
        let node = &graph[id];
        let of_inputs = node.inputs.iter().map(|&input| not_before[input]).max().unwrap_or(0);
        match node.op {
            Op::Store | Op::Reduce(..) => {
                ready[id] = place(graph, id, &ready, of_inputs, &mut items) + 1;
            }
            Op::Result(_) => ready[id] = ready[node.inputs[0]],
            Op::Input(_) => {}
            // It may still join the latest kernel, as a norm's gain joins that of its statistics.
            Op::Unary(Unary::Again) => not_before[id] = items.len().saturating_sub(1),
            _ if node.op.is_inline() => not_before[id] = of_inputs,
            _ => {
                items.push(Item::Call(id));
                ready[id] = items.len();
            }
        }
    }
    items
}

/// Adds the node to the kernel with which it shares the most memory, or to a new one.
fn place(
    graph: &Graph,
    id: Id,
    ready: &[usize],
    not_before: usize,
    items: &mut Vec<Item>,
) -> usize {
    let newcomer = Newcomer::new(graph, id);
    let earliest =
        newcomer.reads.iter().map(|read| ready[read.node]).max().unwrap_or(0).saturating_sub(1);
    // A small one goes early, so that no large one has to wait for it.
    let is_small = newcomer.len <= SMALL;
    let first = match is_small {
        true => earliest.max(not_before),
        false => earliest.max(not_before).max(items.len().saturating_sub(REACH)),
    };
    let mut candidates = (first..items.len()).filter_map(|place| {
        let Item::Kernel(kernel) = &items[place] else { return None };
        let member = kernel.admit(&newcomer)?;
        let is_own = |read: &&Access| kernel.reads.contains(read) || ready[read.node] == place + 1;
        let shared: usize =
            newcomer.reads.iter().filter(is_own).map(|read| graph[read.node].len()).sum();
        (4 * shared >= newcomer.len || is_small).then_some((shared, place, member))
    });
    let best = match is_small {
        true => candidates.next(),
        false => candidates.max_by_key(|&(shared, place, _)| (shared, place)),
    };
    let (place, member) = match best {
        Some((_, place, member)) => (place, member),
        None => {
            items.push(Item::Kernel(Kernel { len: newcomer.len, ..Kernel::default() }));
            (items.len() - 1, Member { node: id, kind: newcomer.kind, phase: 0 })
        }
    };
    if let Item::Kernel(kernel) = &mut items[place] {
        kernel.width = kernel.width.or(newcomer.width);
        kernel.chunk = kernel.chunk.or(newcomer.chunk);
        kernel.members.push(member);
        kernel.reads.extend(newcomer.reads);
    }
    place
}

struct Newcomer {
    node: Id,
    kind: Kind,
    len: usize,
    width: Option<usize>,
    chunk: Option<usize>,
    /// In terms of the element's number.
    reads: Vec<Access>,
}

impl Newcomer {
    fn new(graph: &Graph, node: Id) -> Self {
        let operand = graph[node].inputs[0];
        let shape = &graph[operand].shape;
        let len = graph[operand].len();
        let (kind, width, chunk) = match (&graph[node].op, &shape[..]) {
            (Op::Reduce(..), &[_, width]) => (Kind::RowReduction, Some(width), None),
            (Op::Reduce(..), &[_, chunk, width]) => {
                (Kind::ColumnReduction, Some(width), Some(chunk))
            }
            _ => (Kind::Store, None, None),
        };
        let reads = accesses(graph, operand, unflatten(&Index::variable(0, len), shape));
        Self { node, kind, len, width, chunk, reads }
    }
}

impl Kernel {
    pub fn count(&self, kind: Kind) -> usize {
        self.members.iter().filter(|member| member.kind == kind).count()
    }

    /// The nodes that it reads from memory.
    pub fn sources(&self) -> impl Iterator<Item = Id> {
        let is_member = |node: &Id| self.members.iter().any(|member| member.node == *node);
        self.reads.iter().map(|read| read.node).filter(move |node| !is_member(node))
    }

    /// If a large read takes neighbouring elements from far apart, as a change of layout does, the
    /// length of the rows for which that read is contiguous down a column.
    pub fn transposing_width(&self, graph: &Graph) -> Option<usize> {
        /// So many half values fill half a sector of the cache.
        const LEAST_RUN: i64 = 8;
        let is_large = |read: &&Access| 4 * graph[read.node].len() >= self.len;
        let widths = self.reads.iter().filter(is_large).filter_map(|Access { node, address }| {
            let step = |to: i64| address.at(0, to) - address.at(0, 0);
            let mut digits = address.digits().into_iter();
            let run = digits.find(|digit| {
                digit.variable.number == 0 && digit.base >= LEAST_RUN && step(digit.unit) == 1
            })?;
            (step(1) >= LEAST_RUN).then_some((graph[*node].len(), run.unit as usize))
        });
        widths.max().map(|(_, width)| width)
    }

    /// Whether each thread reads only the elements of `source` that are at its own places.
    pub fn reads_own_element_of(&self, source: Id) -> bool {
        let element = Index::variable(0, self.len);
        self.reads.iter().filter(|read| read.node == source).all(|read| read.address == element)
    }

    /// What the newcomer would be here, if it can join. All that it reads is there by this kernel's end.
    fn admit(&self, newcomer: &Newcomer) -> Option<Member> {
        let agree =
            |own: Option<usize>, other: Option<usize>| own.zip(other).is_none_or(|(a, b)| a == b);
        let has_rows = self.count(Kind::RowReduction) > 0;
        let width = self.width.or(newcomer.width);
        let kind = match newcomer.kind {
            kind if newcomer.len == self.len => kind,
            Kind::Store if has_rows && newcomer.len * width? == self.len => Kind::RowStore,
            _ => return None,
        };
        if !agree(self.width, newcomer.width)
            || !agree(self.chunk, newcomer.chunk)
            || self.members.len() >= MOST_MEMBERS
            || self.reads.len() + newcomer.reads.len() > MOST_READS
            || (kind == Kind::ColumnReduction && self.count(kind) >= MOST_COLUMN_REDUCTIONS)
        {
            return None;
        }
        if (has_rows || kind == Kind::RowReduction)
            && let Some(chunk) = self.chunk.or(newcomer.chunk)
        {
            // A block then takes whole rows of a whole chunk, so there must be enough chunks.
            let has_enough_blocks = self.len / (chunk * width?) >= 96 || self.len <= SMALL / 8;
            (has_thread_for_each_pack(width?) && has_enough_blocks).then_some(())?;
        }

        // What it reads of this kernel must be what the same thread has computed.
        let element = Index::variable(0, newcomer.len);
        let mut phase = 0;
        for read in &newcomer.reads {
            let Some(source) = self.members.iter().find(|member| member.node == read.node) else {
                continue;
            };
            let own = match (source.kind, kind) {
                (Kind::ColumnReduction, _) | (Kind::Store, Kind::RowStore) => return None,
                (Kind::Store, _) | (_, Kind::RowStore) => element.clone(),
                _ => element.divide(width? as i64).0,
            };
            (read.address == own).then_some(())?;
            phase = phase.max(source.phase + usize::from(source.kind == Kind::RowReduction));
        }
        Some(Member { node: newcomer.node, kind, phase })
    }
}
