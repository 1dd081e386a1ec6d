//! Relates a checkpoint's tensors to sharded parameters.
//!
//! A parameter's weight, its optimizer state and its average each have the parameter's path in their
//! name. They are all sharded as the parameter is.

use std::ops::Range;

use burn::tensor::{Shape, TensorData};

use super::table::{Cut, Table};
use crate::{Result, ensure};

impl Table {
    /// This rank's part of a whole tensor in a checkpoint, if it belongs to a sharded parameter.
    pub fn cut_of_stored(&self, name: &str, shape: &[usize]) -> Option<Cut> {
        let whole = self.shape_named_in(name).filter(|whole| whole.as_slice() == shape)?;
        Some(self.cut(whole))
    }

    /// This rank's shard of a whole tensor in a checkpoint, if it belongs to a sharded parameter.
    pub fn shard_of_stored(&self, name: &str, whole: &TensorData) -> Option<TensorData> {
        let cut = self.cut_of_stored(name, whole.shape())?;
        let mut shard = TensorData::full_dtype(cut.shape, 0.0, whole.dtype());
        copy_overlap((whole, 0..whole.num_elements()), (&mut shard, cut.values));
        Some(shard)
    }

    /// The whole shape of a tensor that is about to be saved, if it is a shard. A tensor that has a
    /// shard's shape and names no parameter is an error, since the other ranks' values would be lost.
    pub fn whole_shape_of_saved(&self, name: &str, shape: &Shape) -> Result<Option<&Shape>> {
        let is_shard_of = |whole: &Shape| self.cut(whole).shape == *shape;
        if let Some(whole) = self.shape_named_in(name).filter(|whole| is_shard_of(whole)) {
            return Ok(Some(whole));
        }
        let looks_like_shard = self.entries.iter().any(|entry| is_shard_of(&entry.shape));
        let names_unsharded_parameter =
            self.by_path.iter().any(|(path, index)| index.is_none() && name.contains(path));
        ensure!(
            !looks_like_shard || names_unsharded_parameter,
            "{name} has the shape of a shard, and only rank 0's would be saved; put its parameter's path in its name"
        );
        Ok(None)
    }

    /// Finds the longest parameter path in `name`, and returns that parameter's shape if it is sharded.
    fn shape_named_in(&self, name: &str) -> Option<&Shape> {
        let dots: Vec<_> = name.match_indices('.').map(|(place, _)| place).collect();
        let spans = dots.iter().flat_map(|start| {
            dots.iter().copied().chain([name.len()]).filter_map(move |end| name.get(start + 1..end))
        });
        let paths = spans.filter(|span| self.by_path.contains_key(*span));
        self.whole_shape(paths.max_by_key(|path| path.len())?)
    }
}

/// Copies the values that two parts of one tensor have in common. Each comes with the range of the
/// whole tensor's values that it starts with.
pub(crate) fn copy_overlap(
    (from, has): (&TensorData, Range<usize>),
    (to, wants): (&mut TensorData, Range<usize>),
) {
    let (start, end) = (has.start.max(wants.start), has.end.min(wants.end));
    let size = from.dtype().size();
    if start < end {
        let bytes = |range: &Range<usize>| (start - range.start) * size..(end - range.start) * size;
        TensorData::with_bytes_mut([to], |mut own| {
            own[0][bytes(&wants)].copy_from_slice(&from.as_bytes()[bytes(&has)])
        });
    }
}
