//! The inner loop of convolutions and matrix products: a block of sums that stays in registers.

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::parallel::{TASK, add_to};

/// Eight independent sums hide the latency of a multiply-add on two ports.
pub(super) const HEIGHT: usize = 8;
const UNROLL: usize = 4;
const CACHE_LINE: usize = 64;

/// Work that is written once for every instruction set and tile width.
pub(super) trait TileJob {
    fn run<S: Simd, const VECTORS: usize>(self, simd: S);
}

/// How the columns of a product's right-hand side are cut into tiles on this processor.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    arch: Arch,
    vectors: usize,
    /// Columns in a tile.
    pub width: usize,
    pub count: usize,
}

impl Panels {
    pub fn new(columns: usize) -> Self {
        struct Registers;
        impl WithSimd for Registers {
            type Output = (usize, usize);
            fn with_simd<S: Simd>(self, _: S) -> (usize, usize) {
                (S::F32_LANES, S::REGISTER_COUNT)
            }
        }
        let arch = Arch::new();
        let (lanes, registers) = arch.dispatch(Registers);
        let fits_two = registers >= 32 && columns.div_ceil(lanes).is_multiple_of(2);
        let vectors = if fits_two { 2 } else { 1 };
        Self { arch, vectors, width: vectors * lanes, count: columns.div_ceil(vectors * lanes) }
    }

    /// Lays a matrix out as `[panel][depth][column in the panel]`, with zeros past its last column.
    pub fn pack(
        &self,
        depth: usize,
        columns: usize,
        entry: impl Fn(usize, usize) -> f32 + Sync,
    ) -> Packed {
        let len = self.count * depth * self.width;
        let mut values = vec![0.0; len + CACHE_LINE / size_of::<f32>()];
        let start = values.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        values.truncate(start + len);
        let lines = values[start..].par_chunks_mut(self.width).enumerate();
        lines.with_min_len(TASK / self.width).for_each(|(index, line)| {
            let first = index / depth * self.width;
            let k = index % depth;
            line.iter_mut()
                .zip(first..columns)
                .for_each(|(value, column)| *value = entry(k, column));
        });
        Packed { values, start }
    }

    pub fn run(&self, job: impl TileJob) {
        struct Dispatch<J>(J, usize);
        impl<J: TileJob> WithSimd for Dispatch<J> {
            type Output = ();
            #[inline(always)]
            fn with_simd<S: Simd>(self, simd: S) {
                if self.1 == 2 { self.0.run::<S, 2>(simd) } else { self.0.run::<S, 1>(simd) }
            }
        }
        self.arch.dispatch(Dispatch(job, self.vectors));
    }
}

/// Panels that start on a cache line, since a vector that straddles two costs two loads.
pub(super) struct Packed {
    values: Vec<f32>,
    start: usize,
}

impl std::ops::Deref for Packed {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[self.start..]
    }
}

/// [`HEIGHT`] rows of sums, each `VECTORS` vectors wide.
#[derive(Clone, Copy)]
pub(super) struct Tile<S: Simd, const VECTORS: usize>([[S::f32s; VECTORS]; HEIGHT]);

impl<S: Simd, const VECTORS: usize> Tile<S, VECTORS> {
    pub const WIDTH: usize = VECTORS * S::F32_LANES;

    #[inline(always)]
    pub fn zeros(simd: S) -> Self {
        Self([[simd.splat_f32s(0.0); VECTORS]; HEIGHT])
    }

    #[inline(always)]
    fn add_outer_product(&mut self, simd: S, left: [f32; HEIGHT], right: &[f32]) {
        let right: [S::f32s; VECTORS] =
            std::array::from_fn(|vector| load::<S>(&right[vector * S::F32_LANES..]));
        for (sums, left) in self.0.iter_mut().zip(left) {
            let left = simd.splat_f32s(left);
            for (sum, right) in sums.iter_mut().zip(right) {
                *sum = simd.mul_add_e_f32s(left, right, *sum);
            }
        }
    }

    /// Adds `left · right`. The rows of `left` start `pitch` apart; `right` is part of a panel.
    #[inline(always)]
    pub fn add_product(&mut self, simd: S, left: &[f32], pitch: usize, right: &[f32]) {
        let depth = right.len() / Self::WIDTH;
        let whole = depth - depth % UNROLL;
        // Several steps share one computation of the rows' addresses.
        let mut rows = [left[..whole].as_chunks::<UNROLL>().0; HEIGHT];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = left[index * pitch..][..whole].as_chunks().0;
        }
        for (k, right) in (0..whole / UNROLL).zip(right.chunks_exact(UNROLL * Self::WIDTH)) {
            for step in 0..UNROLL {
                let mut column = [0.0; HEIGHT];
                column.iter_mut().zip(rows).for_each(|(entry, row)| *entry = row[k][step]);
                self.add_outer_product(simd, column, &right[step * Self::WIDTH..]);
            }
        }
        for k in whole..depth {
            let column = std::array::from_fn(|row| left[row * pitch + k]);
            self.add_outer_product(simd, column, &right[k * Self::WIDTH..]);
        }
    }

    /// As [`add_product`](Self::add_product), but the columns of `left` start `pitch` apart.
    #[inline(always)]
    pub fn add_transposed_product(&mut self, simd: S, left: &[f32], pitch: usize, right: &[f32]) {
        for (k, right) in right.chunks_exact(Self::WIDTH).enumerate() {
            let mut column = [0.0; HEIGHT];
            column.copy_from_slice(&left[k * pitch..k * pitch + HEIGHT]);
            self.add_outer_product(simd, column, right);
        }
    }

    /// Adds the tile to `target`, whose rows hold `columns` values, from column `first` on.
    /// Rows and columns past the target's end are dropped.
    #[inline(always)]
    pub fn add_to(self, simd: S, target: &mut [f32], columns: usize, first: usize) {
        for (row, sums) in target.chunks_mut(columns).zip(self.0) {
            let Some(whole) = row.get_mut(first..first + Self::WIDTH) else {
                add_to(&mut row[first..], bytemuck::cast_slice(&sums));
                continue;
            };
            for (values, sum) in whole.chunks_exact_mut(S::F32_LANES).zip(sums) {
                let total = simd.add_f32s(load::<S>(values), sum);
                values.copy_from_slice(bytemuck::cast_slice(&[total]));
            }
        }
    }
}

#[inline(always)]
fn load<S: Simd>(values: &[f32]) -> S::f32s {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[..S::F32_LANES]))
}
