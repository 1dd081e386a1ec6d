//! Which parameters are sharded, and how.

use std::collections::HashMap;
use std::ops::Range;

use burn::module::ParamId;
use burn::tensor::Shape;
use nilas_kernels::AnyTensor;

use crate::api::collective::ShardTransfer;
use crate::{Ranks, Result};

/// Smaller parameters, and those of one axis, are whole on every rank.
const LEAST_VALUES: usize = 1024;

#[derive(Clone)]
pub(crate) struct Table {
    ranks: Ranks,
    /// The number of ranks that hold one copy between them.
    pub group: usize,
    /// This rank's place among them.
    pub place: usize,
    pub(super) entries: Vec<Entry>,
    by_id: HashMap<ParamId, usize>,
    /// `None` for a parameter that is whole.
    by_path: HashMap<String, Option<usize>>,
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
    /// Whether its layer takes it in the compute type.
    pub is_narrowed: bool,
    /// The entries that are gathered together.
    pub block: Range<usize>,
}

/// One rank's part of a tensor's values. All shards have one length, so the last end in zeros.
pub(crate) struct Cut {
    pub values: Range<usize>,
    /// The shard's: that length, and then a 1 for each further axis.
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

/// The path up to its first number, such as `blocks.3`, or else all of it.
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

    /// Returns whether the parameter is to be sharded.
    pub(super) fn add(&mut self, id: ParamId, path: &str, shape: Shape, is_narrowed: bool) -> bool {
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
                is_narrowed,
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

    /// Joins the ranks' shards of one tensor, outside any step. Every rank calls it.
    pub fn gather(&self, shard: AnyTensor, whole: &Shape) -> Result<AnyTensor> {
        let transfers = vec![ShardTransfer::Gather(shard.without_autodiff().flatten())];
        let values =
            self.ranks.0.start_sharded("a whole weight", self.group, transfers)?()?.remove(0);
        Ok(AnyTensor::from(values.narrow(0, 0, whole.num_elements())).reshape(whole.clone()))
    }

    /// The whole shape of the sharded parameter that a checkpoint's tensor is named after, as its
    /// moments and its average are. That is the longest path among the parts of `name`.
    pub fn shape_named_in(&self, name: &str) -> Option<&Shape> {
        let dots: Vec<_> = name.match_indices('.').map(|(place, _)| place).collect();
        let spans = dots.iter().flat_map(|start| {
            dots.iter().copied().chain([name.len()]).filter_map(move |end| name.get(start + 1..end))
        });
        self.whole_shape(
            spans.filter(|span| self.by_path.contains_key(*span)).max_by_key(|span| span.len())?,
        )
    }

    /// Whether this is the shape of some parameter's shard, and of nothing that is usual otherwise.
    pub fn is_shape_of_a_shard(&self, shape: &Shape) -> bool {
        self.entries.iter().any(|entry| self.cut(&entry.shape).shape == *shape)
    }

    /// Whether the tensor of this name in a checkpoint belongs to a parameter that is whole.
    pub fn names_a_whole_one(&self, name: &str) -> bool {
        self.by_path.iter().any(|(path, index)| index.is_none() && name.contains(path))
    }
}
