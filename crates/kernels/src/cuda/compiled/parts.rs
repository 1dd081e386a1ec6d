//! Cuts a segment whose sizes keep changing into parts that are planned apart.
//!
//! An augmentation such as CutMix or a random crop has other bounds in each step, but it gives the model
//! a batch of the same shape. As a part of its own, the model keeps its plan, its own kernels and its
//! timed calls. The backward pass of a mixture of experts has new sizes throughout, so its parts are
//! planned side by side.

use std::ops::Range;
use std::sync::Arc;

use burn_ir::{
    BaseOperationIr, FloatOperationIr, IrVisitorMut, ModuleOperationIr, OperationIr, TensorIr,
};
use burn_std::Slice;
use nilas_compile::{Ending, marker, take_parameters};

use super::outline::{Operations, Sizes};
use super::relatives::FirstRun;

/// A part of a backward pass has about so many operations.
const CHUNK_LEN: usize = 384;

/// Consecutive operations of a segment, which are planned and run together.
#[derive(Clone)]
pub(super) struct Span {
    /// The place of the first in the segment.
    pub start: usize,
    pub operations: Arc<Operations>,
    /// `None` if the part may depend on all of them.
    used: Option<Placeholders>,
}

/// Which of a segment's lengths and ranges some operations depend on.
#[derive(Clone)]
struct Placeholders {
    lens: Vec<bool>,
    ranges: Vec<bool>,
}

impl Span {
    pub fn whole(operations: Arc<Operations>) -> Self {
        Self { start: 0, operations, used: None }
    }

    fn of(operations: &Operations, places: Range<usize>) -> Self {
        let (start, mut list) = (places.start, operations.list[places].to_vec());
        let parameters = take_parameters(&mut list).len();
        let operations = Arc::new(Operations { list, parameters });
        Self { start, operations, used: None }
    }

    /// The start and the rest, if the two sets of sizes differ only in the start.
    ///
    /// What crosses a cut is stored in `f32`, and isn't fused with its gradient. So the start may have
    /// products only if it is short, and if the graph breaks after the rest anyway.
    pub fn split_off_start(
        operations: &Operations,
        earlier: &Sizes,
        now: &Sizes,
    ) -> Option<Vec<Self>> {
        let list = &operations.list;
        let mut used = Placeholders::of(&[], now);
        let cut = 1 + list.iter().rposition(|operation| {
            used.add(operation);
            used.differ(earlier, now)
        })?;
        let is_short = now.ending == Ending::Read && 4 * cut <= list.len();
        if !is_short && cut > list.iter().position(is_product)? {
            return None;
        }
        let with_own_sizes = |places: Range<usize>| {
            let used = Placeholders::of(&list[places.clone()], now);
            Self { used: Some(used), ..Self::of(operations, places) }
        };
        Some([0..cut, cut..list.len()].map(with_own_sizes).into())
    }

    /// Parts of equal length, if the operations are a long backward pass of earlier segments.
    pub fn chunks_of_backward_pass(operations: &Operations) -> Option<Vec<Self>> {
        let list = &operations.list;
        // Burn begins a backward pass with ones in the shape of the loss.
        let is_seed =
            |operation: &_| matches!(operation, OperationIr::BaseFloat(BaseOperationIr::Ones(_)));
        // A recomputed block must be planned together with its gradients.
        let recomputes = |operation: &_| matches!(operation, OperationIr::Custom(own) if own.id.starts_with(marker::PREFIX));
        if list.len() < 2 * CHUNK_LEN
            || list.iter().position(is_seed)? > CHUNK_LEN
            || list.iter().any(recomputes)
        {
            return None;
        }
        let starts = (0..list.len()).step_by(CHUNK_LEN);
        Some(
            starts
                .map(|start| Self::of(operations, start..list.len().min(start + CHUNK_LEN)))
                .collect(),
        )
    }

    /// Clears the sizes that only other parts depend on, so that this one's plans don't.
    pub fn own_sizes(&self, mut sizes: Sizes) -> Sizes {
        let Some(used) = &self.used else { return sizes };
        for (len, _) in sizes.lens.iter_mut().zip(&used.lens).filter(|(_, is_used)| !**is_used) {
            *len = 0;
        }
        for (range, _) in
            sizes.ranges.iter_mut().zip(&used.ranges).filter(|(_, is_used)| !**is_used)
        {
            *range = Slice::full();
        }
        sizes
    }
}

/// These sizes, but with those of the `earlier` run up to the first product, if the operations are the
/// same that far.
pub(super) fn with_start_of(
    earlier: &FirstRun,
    operations: &Operations,
    now: &Sizes,
) -> Option<Sizes> {
    let start = &operations.list[..operations.list.iter().position(is_product)?];
    if !earlier.operations.list.starts_with(start) {
        return None;
    }
    let used = Placeholders::of(start, now);
    let mut sizes = now.clone();
    for id in (0..used.lens.len()).filter(|&id| used.lens[id]) {
        sizes.lens[id] = earlier.sizes.lens[id];
    }
    for id in (0..used.ranges.len()).filter(|&id| used.ranges[id]) {
        sizes.ranges[id] = earlier.sizes.ranges[id];
    }
    Some(sizes)
}

fn is_product(operation: &OperationIr) -> bool {
    match operation {
        OperationIr::Module(layer) => !matches!(layer, ModuleOperationIr::Interpolate(_)),
        _ => matches!(operation, OperationIr::Float(_, FloatOperationIr::Matmul(_))),
    }
}

impl Placeholders {
    fn of(operations: &[OperationIr], sizes: &Sizes) -> Self {
        let mut used =
            Self { lens: vec![false; sizes.lens.len()], ranges: vec![false; sizes.ranges.len()] };
        operations.iter().for_each(|operation| used.add(operation));
        used
    }

    fn add(&mut self, operation: &OperationIr) {
        // A tensor is dropped in the same way whatever its shape is.
        if !matches!(operation, OperationIr::Drop(_)) {
            operation.clone().visit_mut(self);
        }
    }

    fn differ(&self, a: &Sizes, b: &Sizes) -> bool {
        (0..self.lens.len()).any(|id| self.lens[id] && a.lens[id] != b.lens[id])
            || (0..self.ranges.len()).any(|id| self.ranges[id] && a.ranges[id] != b.ranges[id])
    }
}

impl IrVisitorMut for Placeholders {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        tensor.shape.iter().for_each(|&id| self.lens[id] = true);
    }

    fn visit_range_mut(&mut self, range: &mut Slice) {
        self.ranges[range.start as usize] = true;
    }
}
