//! Strided views of dense buffers, as the graph's windows and permutations.

use std::cmp::Reverse;

use nilas_compile::graph::{Id, Stride};

use super::engine::Lowering;
use crate::base::geometry::{Matrices, View, volume};

/// A view as a region in a dense tensor whose axes have the view's strides.
struct Region {
    /// The view's axes, from the outermost in memory to the innermost.
    order: Vec<usize>,
    whole: Vec<usize>,
    starts: Vec<usize>,
    lens: Vec<usize>,
}

impl Region {
    fn new(view: View, len: usize) -> Self {
        let mut order: Vec<_> = (0..5).collect();
        order.sort_by_key(|&axis| Reverse(view.strides[axis]));
        let moves = |&&axis: &&usize| view.dims[axis] > 1 && view.strides[axis] > 0;
        let axes = order.iter().filter(moves).map(|&axis| (view.strides[axis], view.dims[axis]));
        let mut found =
            Self { order: order.clone(), whole: Vec::new(), starts: Vec::new(), lens: Vec::new() };
        let mut outer = len;
        // A last axis takes up what the least stride passes over.
        for (stride, len) in axes.chain([(1, 1)]) {
            found.whole.push(outer / stride);
            found.starts.push(view.offset % outer / stride);
            found.lens.push(len);
            outer = stride;
        }
        found
    }
}

impl Lowering {
    pub(super) fn read_view(&mut self, x: Id, view: View) -> Id {
        let builder = &mut self.builder;
        let Region { order, whole, starts, lens } = Region::new(view, volume(&builder.shape(x)));
        let x = builder.reshape(x, &whole);
        let strides: Vec<_> = starts.into_iter().map(|start| Stride::new(start, 1)).collect();
        let x = builder.window(x, &strides, &lens);
        let unrepeated = |&axis: &usize| if view.strides[axis] == 0 { 1 } else { view.dims[axis] };
        let x = builder.reshape(x, &order.iter().map(unrepeated).collect::<Vec<_>>());
        let x = builder.unpermute(x, &order);
        builder.expand(x, &view.dims)
    }

    /// `x` with `part` in its `view`.
    pub(super) fn write_view(&mut self, x: Id, view: View, part: Id) -> Id {
        let builder = &mut self.builder;
        let Region { order, whole, starts, lens } = Region::new(view, volume(&builder.shape(x)));
        let x = builder.reshape(x, &whole);
        let part = builder.reshape(part, &view.dims);
        let part = builder.permute(part, &order);
        let part = builder.reshape(part, &lens);
        builder.overlay(x, part, &starts)
    }

    pub(super) fn read_matrices(&mut self, x: Id, matrices: Matrices) -> Id {
        let Matrices { count, rows, columns, pitch, offset, transposed } = matrices;
        let x = self.builder.reshape(x, &[count, rows, pitch]);
        let strides = [0, 0, offset].map(|start| Stride::new(start, 1));
        let x = self.builder.window(x, &strides, &[count, rows, columns]);
        if transposed { self.builder.transpose(x) } else { x }
    }
}
