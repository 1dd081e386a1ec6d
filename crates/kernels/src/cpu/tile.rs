//! The inner loop of convolutions and matrix products: a block of sums that stays in registers.

use pulp::{Arch, Simd, WithSimd};

/// Eight independent sums hide the latency of a multiply-add on two ports.
pub(super) const HEIGHT: usize = 8;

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
        entry: impl Fn(usize, usize) -> f32,
    ) -> Vec<f32> {
        let mut packed = vec![0.0; self.count * depth * self.width];
        for (panel, values) in packed.chunks_mut(depth * self.width).enumerate() {
            let first = panel * self.width;
            for (k, line) in values.chunks_mut(self.width).enumerate() {
                line.iter_mut()
                    .zip(first..columns)
                    .for_each(|(value, column)| *value = entry(k, column));
            }
        }
        packed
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

/// [`HEIGHT`] rows of sums, each `VECTORS` vectors wide.
pub(super) struct Tile<S: Simd, const VECTORS: usize>([[S::f32s; VECTORS]; HEIGHT]);

impl<S: Simd, const VECTORS: usize> Tile<S, VECTORS> {
    pub const WIDTH: usize = VECTORS * S::F32_LANES;

    #[inline(always)]
    pub fn zeros(simd: S) -> Self {
        Self([[simd.splat_f32s(0.0); VECTORS]; HEIGHT])
    }

    #[inline(always)]
    fn add_outer_product(&mut self, simd: S, left: [f32; HEIGHT], right: &[f32]) {
        let right: [S::f32s; VECTORS] = std::array::from_fn(|vector| {
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(
                &right[vector * S::F32_LANES..][..S::F32_LANES],
            ))
        });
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
        let mut rows = [&left[..depth]; HEIGHT];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &left[index * pitch..][..depth];
        }
        for (k, right) in (0..depth).zip(right.chunks_exact(Self::WIDTH)) {
            let mut column = [0.0; HEIGHT];
            column.iter_mut().zip(rows).for_each(|(entry, row)| *entry = row[k]);
            self.add_outer_product(simd, column, right);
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
    pub fn add_to(self, target: &mut [f32], columns: usize, first: usize) {
        for (row, sums) in target.chunks_mut(columns).zip(self.0) {
            let sums: &[f32] = bytemuck::cast_slice(&sums);
            match row.get_mut(first..first + Self::WIDTH) {
                Some(whole) => whole.iter_mut().zip(sums).for_each(|(value, sum)| *value += sum),
                None => super::add_to(&mut row[first..], sums),
            }
        }
    }
}
