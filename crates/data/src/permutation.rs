//! A random order that is computed index by index, and so needs no table.

use nilas_core::Seed;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A Feistel network over the smallest even number of bits that holds the length. A result beyond
/// the length is put through it again, which keeps it a permutation.
#[derive(Clone, Copy)]
pub(crate) struct Permutation {
    len: u64,
    half_bits: u32,
    keys: [u64; 6],
}

impl Permutation {
    pub fn new(len: usize, seed: Seed) -> Self {
        let bits = u64::BITS - (len as u64).leading_zeros();
        let keys = std::array::from_fn(|round| seed.derive("order", round as u64).0);
        Self { len: len as u64, half_bits: bits.div_ceil(2), keys }
    }

    /// The index at `place`, which is below the length.
    pub fn at(&self, place: usize) -> usize {
        let mask = (1 << self.half_bits) - 1;
        let mut index = place as u64;
        loop {
            let mut halves = [index >> self.half_bits, index & mask];
            for key in self.keys {
                halves = [
                    halves[1],
                    halves[0] ^ (xxh3_64_with_seed(&halves[1].to_le_bytes(), key) & mask),
                ];
            }
            index = halves[0] << self.half_bits | halves[1];
            if index < self.len {
                return index as usize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_each_index_once_in_an_order_that_the_seed_sets() {
        for len in [1, 2, 3, 64, 65, 1000] {
            let order = |seed| {
                Vec::from_iter((0..len).map(|place| Permutation::new(len, Seed(seed)).at(place)))
            };
            let mut sorted = order(1);
            sorted.sort_unstable();
            assert!(sorted.into_iter().eq(0..len));
            assert!(len < 64 || order(1) != order(2));
        }
    }
}
