//! Hashes by which graphs find the plans that were made for earlier ones.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::xxh3_128;

use super::{Binary, Graph, Id, Op};

/// Collects the bytes of small values, since hashing them at once is much faster than streaming them.
#[derive(Default)]
pub(crate) struct Bytes(Vec<u8>);

impl Hasher for Bytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.digest() as u64
    }
}

impl Bytes {
    fn hash_of(&mut self, value: impl Hash) -> u128 {
        self.0.clear();
        value.hash(self);
        self.digest()
    }

    pub fn digest(&self) -> u128 {
        xxh3_128(&self.0)
    }
}

impl Graph {
    /// Graphs with the same hash have the same nodes in the same order, and so the same plan.
    pub fn exact_hash(&self) -> u128 {
        Bytes::default().hash_of(self)
    }

    /// Sorts the first outputs, together with their `names`, by what they compute. It returns a hash
    /// that depends neither on the order of the nodes nor on that of a sum's terms.
    ///
    /// A step that adds its losses in another order each time, as it does if it iterates over a
    /// `HashMap`, can then keep one plan. Its results may differ in their rounding.
    pub fn sort_and_hash<T: Copy>(&mut self, names: &mut [T]) -> u128 {
        // Burn runs these in their order, whatever needs them.
        if self.nodes.iter().any(|node| matches!(node.op, Op::Fallback(..))) {
            return self.exact_hash();
        }
        let hashes = self.hashes_of_values();
        let mut named: Vec<_> = self.outputs.iter().copied().zip(names.iter().copied()).collect();
        named.sort_by_key(|&((id, dtype), _)| (hashes[id], dtype.size()));
        for (place, (output, name)) in named.into_iter().enumerate() {
            (self.outputs[place], names[place]) = (output, name);
        }
        let outputs: Vec<_> = self.outputs.iter().map(|&(id, dtype)| (hashes[id], dtype)).collect();
        Bytes::default().hash_of((outputs, &self.consumed_inputs))
    }

    fn hashes_of_values(&self) -> Vec<u128> {
        let mut bytes = Bytes::default();
        let mut hashes: Vec<u128> = Vec::with_capacity(self.nodes.len());
        // A node that adds floats gets the total of its terms' hashes, which their order doesn't change.
        let mut totals: Vec<Option<u128>> = vec![None; self.nodes.len()];
        let mut operands = Vec::new();
        for (id, node) in self.nodes.iter().enumerate() {
            operands.clear();
            if node.op == Op::Binary(Binary::Add) && node.dtype.is_float() {
                // Where a broadcast comes in a sum depends on the order of its terms.
                let of_term = |&term: &Id| {
                    let term = self.unexpanded(term);
                    totals[term].filter(|_| self[term].dtype == node.dtype).unwrap_or(hashes[term])
                };
                totals[id] = Some(node.inputs.iter().map(of_term).fold(0, u128::wrapping_add));
                operands.extend(totals[id]);
            } else {
                operands.extend(node.inputs.iter().map(|&input| hashes[input]));
            }
            hashes.push(bytes.hash_of((&node.op, &operands, &node.shape, node.dtype)));
        }
        hashes
    }
}

#[cfg(test)]
mod tests {
    use burn_std::DType::F32;

    use super::*;
    use crate::graph::Unary;

    /// The hash and the sorted names of a graph that combines three values in this order. Its
    /// outputs are the result and the first value, also in that order if the first value comes first.
    fn signature(function: Binary, order: &[usize]) -> (u128, [&'static str; 2]) {
        let mut names = ["result", "value"];
        let inputs = [(F32, &[4, 8][..]), (F32, &[1, 8]), (F32, &[1, 8])];
        let mut graph = crate::snapshots::graph(inputs, |builder, inputs| {
            let values: Vec<_> =
                order.iter().map(|&place| builder.unary(Unary::Exp, inputs[place], F32)).collect();
            let result = builder.fold(function, &values, F32);
            let mut outputs = vec![result, builder.unary(Unary::Exp, inputs[0], F32)];
            if order[0] != 0 {
                outputs.reverse();
                names.reverse();
            }
            outputs
        });
        (graph.sort_and_hash(&mut names), names)
    }

    #[test]
    fn only_the_order_of_a_sum_is_ignored() {
        let first = signature(Binary::Add, &[0, 1, 2]);
        for order in [[0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 1, 0]] {
            assert_eq!(signature(Binary::Add, &order), first);
            assert_ne!(signature(Binary::Sub, &order).0, signature(Binary::Sub, &[0, 1, 2]).0);
        }
        for terms in [&[0, 1][..], &[0, 1, 1], &[0, 1, 2, 2]] {
            assert_ne!(signature(Binary::Add, terms).0, first.0);
        }
    }
}
