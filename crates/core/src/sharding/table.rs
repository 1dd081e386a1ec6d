//! Which parameters are sharded, and how.

use std::collections::HashMap;
use std::ops::Range;

use burn::module::ParamId;
use burn::tensor::Shape;
use nilas_kernels::AnyTensor;

use crate::api::collective::ShardTransfer;
use crate::{Ranks, Result};

/// A parameter with fewer values, or with only one axis, is whole on every rank.
const LEAST_VALUES: usize = 1024;

#[derive(Clone)]
pub(crate) struct Table {
    pub(super) ranks: Ranks,
    /// The number of ranks that hold one copy of the model between them.
    pub group: usize,
    /// This rank's index in its group.
    pub place: usize,
    pub(super) entries: Vec<Entry>,
    by_id: HashMap<ParamId, usize>,
    /// Each parameter's index in `entries`, or `None` if it isn't sharded.
    pub(super) by_path: HashMap<String, Option<usize>>,
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "shard {} of {}", self.place, self.group)
    }
}

#[derive(Clone)]
pub(super) struct Entry {
    pub path: String,
    pub shape: Shape,
    /// Whether it is only a factor of products, so that it may be sent in half precision.
    pub is_factor: bool,
    /// The entries that are gathered together.
    pub block: Range<usize>,
}

/// One rank's part of a tensor's values. All shards are equally long, so the last ones are padded
/// with zeros.
pub(crate) struct Cut {
    pub values: Range<usize>,
    /// The shard's shape is its length, followed by a 1 for each further axis of the tensor.
    pub shape: Shape,
}

impl Cut {
    pub fn new(whole: &[usize], place: usize, group: usize) -> Self {
        let total: usize = whole.iter().product();
        let len = total.div_ceil(group);
        let shape: Vec<_> = (0..whole.len()).map(|axis| if axis == 0 { len } else { 1 }).collect();
        Self { values: total.min(place * len)..total.min((place + 1) * len), shape: shape.into() }
    }
}

/// A block is named by the path up to its first number, such as `blocks.3`. A parameter with no number
/// in its path is a block of its own.
fn block_of(path: &str) -> &str {
    let mut end = 0;
    for name in path.split('.') {
        end += name.len() + 1;
        if name.parse::<usize>().is_ok() {
            break;
        }
    }
    &path[..end - 1]
}

impl Table {
    pub(super) fn new(ranks: &Ranks, group: usize) -> Self {
        Self {
            ranks: ranks.clone(),
            group,
            place: ranks.rank() % group,
            entries: Vec::new(),
            by_id: HashMap::new(),
            by_path: HashMap::new(),
        }
    }

    /// Records a parameter, and returns whether it is to be sharded.
    pub(super) fn add(&mut self, id: ParamId, path: &str, shape: Shape, is_factor: bool) -> bool {
        let is_large = shape.num_dims() > 1 && shape.num_elements() >= LEAST_VALUES;
        let index = self.entries.len();
        self.by_path.insert(path.to_owned(), is_large.then_some(index));
        if is_large {
            let neighbour =
                self.entries.last().filter(|last| block_of(&last.path) == block_of(path));
            let block = neighbour.map_or(index, |last| last.block.start)..index + 1;
            self.entries.push(Entry {
                path: path.to_owned(),
                shape,
                is_factor,
                block: block.clone(),
            });
            self.entries[block.clone()].iter_mut().for_each(|entry| entry.block = block.clone());
            self.by_id.insert(id, index);
        }
        is_large
    }

    pub(super) fn index_of(&self, id: ParamId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    pub(super) fn index_at(&self, path: &str) -> Option<usize> {
        *self.by_path.get(path)?
    }

    /// Whether the task had a parameter at `path` when it was divided.
    pub(super) fn knows(&self, path: &str) -> bool {
        self.by_path.contains_key(path)
    }

    /// The whole shape of the parameter at `path`, if it is sharded.
    pub fn whole_shape(&self, path: &str) -> Option<&Shape> {
        Some(&self.entries[self.index_at(path)?].shape)
    }

    pub fn cut(&self, whole: &[usize]) -> Cut {
        Cut::new(whole, self.place, self.group)
    }

    /// All-gathers one tensor outside a step. Every rank must call it.
    pub fn gather(&self, shard: AnyTensor, whole: &Shape) -> Result<AnyTensor> {
        let transfers = vec![ShardTransfer::AllGather(shard.without_autodiff().flatten())];
        let values =
            self.ranks.0.start_sharded("a whole weight", self.group, transfers)?()?.remove(0);
        Ok(AnyTensor::from(values.narrow(0, 0, whole.num_elements())).reshape(whole.clone()))
    }
}
