//! Follows a position from a node to its inputs, and on to the memory that it reads.

use crate::HashSet;

use super::Index;
use crate::graph::{Graph, Id, Node, Op};

/// The position's number, counted row by row.
pub(crate) fn flatten(position: &[Index], shape: &[usize]) -> Index {
    let mut stride = 1;
    let parts = position.iter().zip(shape).rev().map(|(index, &len)| {
        let next = stride * len as i64;
        (index, std::mem::replace(&mut stride, next))
    });
    Index::weighted_sum(parts)
}

pub(crate) fn unflatten(flat: &Index, shape: &[usize]) -> Vec<Index> {
    let mut position = vec![Index::default(); shape.len()];
    let first = shape.iter().position(|&len| len > 1).unwrap_or(0);
    let mut rest = flat.clone();
    for axis in (first + 1..shape.len()).rev().filter(|&axis| shape[axis] > 1) {
        (rest, position[axis]) = rest.divide(shape[axis] as i64);
    }
    if let Some(index) = position.get_mut(first) {
        *index = rest;
    }
    position
}

/// Axes that both shapes have stay apart from the others, which keeps their indices simple.
fn reshaped(position: &[Index], from: &[usize], to: &[usize]) -> Vec<Index> {
    let mut result = Vec::with_capacity(to.len());
    let mut start = 0;
    while start < from.len() && result.len() < to.len() {
        let mut end = start + 1;
        let mut other_end = result.len() + 1;
        loop {
            let own: usize = from[start..end].iter().product();
            match own.cmp(&to[result.len()..other_end].iter().product()) {
                std::cmp::Ordering::Less => end += 1,
                std::cmp::Ordering::Greater => other_end += 1,
                std::cmp::Ordering::Equal => break,
            }
        }
        let flat = flatten(&position[start..end], &from[start..end]);
        result.extend(unflatten(&flat, &to[result.len()..other_end]));
        start = end;
    }
    result.resize(to.len(), Index::default());
    result
}

/// Where a view's input holds the value at `position`.
pub(crate) fn through_view(graph: &Graph, view: &Node, position: &[Index]) -> Vec<Index> {
    let input = &graph[view.inputs[0]].shape;
    match &view.op {
        Op::Reshape => reshaped(position, &view.shape, input),
        Op::Permute(axes) => {
            let mut result = position.to_vec();
            axes.iter().zip(position).for_each(|(&axis, index)| result[axis] = index.clone());
            result
        }
        Op::Window(strides) => (strides.iter().zip(position))
            .map(|(stride, index)| {
                let index = index.times(stride.step as i64).shifted(stride.offset as i64);
                index.divide(stride.repeats as i64).0
            })
            .collect(),
        _ => (input.iter().zip(position))
            .map(|(&len, index)| if len == 1 { Index::default() } else { index.clone() })
            .collect(),
    }
}

/// The position in an overlay's patch, which may lie outside it.
pub(crate) fn overlaid(position: &[Index], starts: &[usize]) -> Vec<Index> {
    position
        .iter()
        .zip(starts)
        .map(|(index, &start)| index.clone().shifted(-(start as i64)))
        .collect()
}

/// A read of a stored node, at an element's number.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub node: Id,
    pub address: Index,
}

/// All that computing `id` at `position` reads.
pub(crate) fn accesses(graph: &Graph, id: Id, position: Vec<Index>) -> Vec<Access> {
    follow(graph, id, position, false)
}

/// As [`accesses`], but as if each gather read at its own position. Neighbours usually gather neighbours,
/// as in a resizing, so this tells in which order the reads are contiguous.
pub(crate) fn likely_accesses(graph: &Graph, id: Id, position: Vec<Index>) -> Vec<Access> {
    follow(graph, id, position, true)
}

fn follow(graph: &Graph, id: Id, position: Vec<Index>, gathers_nearby: bool) -> Vec<Access> {
    /// Numbers the variables that stand for gathered positions, apart from any loop's.
    const GATHERED: usize = 1 << 32;
    let mut found = Vec::new();
    let mut seen = HashSet::default();
    let mut pending = vec![(id, position)];
    while let Some((id, mut position)) = pending.pop() {
        let node = &graph[id];
        let is_plain = node.op.is_view() || node.constant().is_some();
        if !is_plain && !seen.insert((id, position.clone())) {
            continue;
        }
        match &node.op {
            op if op.is_view() => {
                pending.push((node.inputs[0], through_view(graph, node, &position)))
            }
            op if !op.is_inline() => {
                found.push(Access { node: id, address: flatten(&position, &node.shape) });
            }
            Op::Uniform => found.push(Access { node: node.inputs[0], address: Index::default() }),
            Op::Overlay(starts) => {
                pending.push((node.inputs[1], overlaid(&position, starts)));
                pending.push((node.inputs[0], position));
            }
            Op::Gather(axis) => {
                pending.push((node.inputs[1], position.clone()));
                if !gathers_nearby {
                    position[*axis] =
                        Index::variable(GATHERED + id, graph[node.inputs[0]].shape[*axis]);
                }
                pending.push((node.inputs[0], position));
            }
            _ => pending.extend(node.inputs.iter().rev().map(|&input| (input, position.clone()))),
        }
    }
    found
}
