//! A compact list of ascending numbers.

/// How many numbers a lookup decodes at most.
const GROUP: u64 = 32;

/// Numbers that never decrease. Each is stored as its difference from the one before, seven bits
/// to a byte, so the offsets of a billion lines take about two gigabytes.
#[derive(Default)]
pub(super) struct Ascending {
    bytes: Vec<u8>,
    /// For each `GROUP` of numbers, the number before it and the index of its first byte.
    groups: Vec<(u64, usize)>,
    len: u64,
    last: u64,
}

impl Ascending {
    /// Takes back what [`bytes`](Self::bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut list = Self { bytes: bytes.to_vec(), ..Self::default() };
        let mut numbers = Numbers { bytes, last: 0 };
        loop {
            let group = (numbers.last, bytes.len() - numbers.bytes.len());
            let count = numbers.by_ref().take(GROUP as usize).count();
            if count == 0 {
                return Self { last: numbers.last, ..list };
            }
            list.groups.push(group);
            list.len += count as u64;
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The largest number, or 0.
    pub fn last(&self) -> u64 {
        self.last
    }

    /// Adds a number that is at least [`last`](Self::last).
    pub fn push(&mut self, number: u64) {
        if self.len.is_multiple_of(GROUP) {
            self.groups.push((self.last, self.bytes.len()));
        }
        let mut difference = number - self.last;
        while difference >= 0x80 {
            self.bytes.push(difference as u8 | 0x80);
            difference >>= 7;
        }
        self.bytes.push(difference as u8);
        self.len += 1;
        self.last = number;
    }

    /// The numbers from the one at `index` on.
    pub fn iter_from(&self, index: u64) -> impl Iterator<Item = u64> {
        let group = self.groups.get((index / GROUP) as usize);
        let (last, start) = group.copied().unwrap_or((self.last, self.bytes.len()));
        Numbers { bytes: &self.bytes[start..], last }.skip((index % GROUP) as usize)
    }

    pub fn get(&self, index: u64) -> Option<u64> {
        self.iter_from(index).next()
    }

    /// How many of the numbers are below `bound`.
    pub fn count_below(&self, bound: u64) -> u64 {
        let group = self.groups.partition_point(|&(before, _)| before < bound).saturating_sub(1);
        let first = group as u64 * GROUP;
        first + self.iter_from(first).take_while(|&number| number < bound).count() as u64
    }
}

struct Numbers<'a> {
    bytes: &'a [u8],
    last: u64,
}

impl Iterator for Numbers<'_> {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let mut shift = 0;
        loop {
            let byte = self.bytes.split_off_first()?;
            self.last += u64::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Some(self.last);
            }
            shift += 7;
        }
    }
}
