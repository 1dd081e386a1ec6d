//! Finds the order in which to visit a value's elements so that its largest read is contiguous.

use crate::graph::{Builder, Id};
use crate::index::{Index, likely_accesses};

/// A part of an axis. Each axis is the product of its factors.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    pub axis: usize,
    pub len: usize,
}

pub(super) struct Order {
    /// In the value's own order.
    pub factors: Vec<Factor>,
    /// Their places, from the outermost in memory to the innermost.
    pub places: Vec<usize>,
}

impl Order {
    pub fn of(builder: &Builder, x: Id) -> Self {
        /// A smaller read stays in the cache, whatever the order.
        const LEAST_SHARE: usize = 16;
        let node = &builder[x];
        let position = node.shape.iter().enumerate().map(|(axis, &len)| Index::variable(axis, len));
        let mut reads = likely_accesses(builder, x, position.collect());
        reads.retain(|read| builder[read.node].len() * LEAST_SHARE >= node.len());
        let bytes = |id: Id| builder[id].len().min(node.len()) * builder[id].dtype.size();
        let largest = reads.into_iter().rev().max_by_key(|read| bytes(read.node));
        let address = largest.map(|read| read.address).unwrap_or_default();

        let mut factors = Vec::new();
        let mut strides = Vec::new();
        for (axis, &len) in node.shape.iter().enumerate() {
            let mut units = vec![1, len];
            for digit in address.digits().into_iter().filter(|digit| digit.variable.number == axis)
            {
                units.extend([digit.unit, digit.unit * digit.base].map(|unit| unit as usize));
            }
            units.sort_unstable();
            units.dedup();
            if units.windows(2).any(|pair| pair[1] % pair[0] != 0) {
                units = vec![1, len];
            }
            // A factor that the read doesn't depend on stays beside the one before it.
            let mut stride = f64::INFINITY;
            for pair in units.windows(2).rev() {
                let steps = pair[1] / pair[0] - 1;
                let span = address.at(axis, (steps * pair[0]) as i64) - address.at(axis, 0);
                if span != 0 {
                    stride = span.abs() as f64 / steps as f64;
                }
                factors.push(Factor { axis, len: steps + 1 });
                strides.push(stride);
            }
        }
        let mut places: Vec<_> = (0..factors.len()).collect();
        places.sort_by(|&a, &b| strides[b].total_cmp(&strides[a]));
        Self { factors, places }
    }

    /// The factors as they lie in memory.
    pub fn in_memory(&self) -> Vec<Factor> {
        self.places.iter().map(|&place| self.factors[place]).collect()
    }

    /// `x` with an axis for each factor, as they lie in memory.
    pub fn apply(&self, builder: &mut Builder, x: Id) -> Id {
        let split: Vec<_> = self.factors.iter().map(|factor| factor.len).collect();
        let x = builder.reshape(x, &split);
        builder.permute(x, &self.places)
    }

    pub fn undo(&self, builder: &mut Builder, x: Id, shape: &[usize]) -> Id {
        let x = builder.unpermute(x, &self.places);
        builder.reshape(x, shape)
    }
}
