//! Builds the nodes that read or write at computed positions.

use burn_std::DType;

use super::{Binary, Builder, Id, Op, Stride};

impl Builder {
    /// The slices of `x` along `axis` at a list of `positions`, which may have any shape.
    pub(crate) fn take(&mut self, x: Id, axis: usize, positions: Id, dtype: DType) -> Id {
        let mut shape = self.shape(x);
        shape[axis] = self[positions].len();
        let positions = self.spread_along(positions, axis, &shape);
        self.add(Op::Gather(axis), &[x, positions], &shape, dtype)
    }

    /// Lays a list along one axis of `shape`, and broadcasts it along the others.
    pub(crate) fn spread_along(&mut self, list: Id, axis: usize, shape: &[usize]) -> Id {
        let mut along = vec![1; shape.len()];
        along[axis] = shape[axis];
        let list = self.reshape(list, &along);
        self.expand(list, shape)
    }

    /// Replaces the window of `base` that has these `strides` with `patch`.
    pub(crate) fn overlay_strided(&mut self, base: Id, patch: Id, strides: &[Stride]) -> Id {
        let lens = self.shape(patch);
        let (mut flips, mut repeats) = (Vec::new(), Vec::new());
        let (mut starts, mut spans) = (Vec::new(), Vec::new());
        for (stride, &len) in strides.iter().zip(&lens) {
            let step = if len == 1 { 1 } else { stride.step };
            let reach = (len - 1) * step.unsigned_abs();
            flips.push(if step < 0 { Stride::new(len - 1, -1) } else { Stride::WHOLE });
            repeats.push(Stride { repeats: step.unsigned_abs(), ..Stride::WHOLE });
            starts.push(if step < 0 { stride.offset - reach } else { stride.offset });
            spans.push(reach + 1);
        }
        // The patch is stretched over the gaps, and then the gaps get their old values back.
        let ascending = self.window(patch, &flips, &lens);
        let stretched = self.window(ascending, &repeats, &spans);
        let covered = self.overlay(base, stretched, &starts);
        let mut on_grid = Vec::new();
        for (axis, &Stride { repeats: step, .. }) in repeats.iter().enumerate() {
            if step > 1 {
                let positions = self.iota(axis, &self.shape(base), DType::I32);
                let phase = self.with_constant(Binary::Rem, positions, step as f64, DType::I32);
                let wanted = (starts[axis] % step) as f64;
                on_grid.push(self.with_constant(Binary::Equal, phase, wanted, Self::BOOL));
            }
        }
        if on_grid.is_empty() {
            return covered;
        }
        let is_replaced = self.fold(Binary::And, &on_grid, Self::BOOL);
        self.choose(is_replaced, covered, base, self[covered].dtype)
    }
}
