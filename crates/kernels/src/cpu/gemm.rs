//! Matrix products on one thread, whose right factor is packed by the caller.
//!
//! So a convolution can pack its patches straight from the picture. Flex's own product, through the
//! `gemm` crate, reached two thirds of this one's speed at the sizes of small models.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable};
use pulp::{Arch, Simd, WithSimd};

use super::transpose::transpose;

/// The columns in a panel.
pub(super) const WIDTH: usize = 16;
/// A panel of this depth stays in the first-level cache.
pub(super) const DEPTH: usize = 256;
/// This many rows of the left factor go by each panel, from the second-level cache.
const ROWS: usize = 96;

/// One row of a panel. It is aligned, since a vector that straddles two cache lines costs two loads.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line(pub [f32; WIDTH]);

/// A matrix in memory.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub values: &'a [f32],
    /// From one row to the next, or from column to column if it `is_transposed`.
    pub pitch: usize,
    pub is_transposed: bool,
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], pitch: usize) -> Self {
        Self { values, pitch, is_transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// What lies from this row and column on.
    pub fn from(self, row: usize, column: usize) -> Self {
        let (outer, inner) = if self.is_transposed { (column, row) } else { (row, column) };
        Self { values: &self.values[outer * self.pitch + inner..], ..self }
    }
}

/// A right factor, as `[panel][depth][column in the panel]`.
#[derive(Default)]
pub(super) struct Packed {
    lines: Vec<Line>,
    depth: usize,
    columns: usize,
}

impl Packed {
    /// Lends `work` one whose memory this thread has used before, and which is likely still in its cache.
    pub fn with_spare<R>(work: impl FnOnce(&mut Self) -> R) -> R {
        thread_local! {
            static SPARE: Cell<Packed> = Cell::default();
        }
        let mut spare = SPARE.take();
        let result = work(&mut spare);
        SPARE.set(spare);
        result
    }

    pub fn of(matrix: Matrix, depth: usize, columns: usize) -> Self {
        let mut packed = Self::default();
        packed.pack(matrix, depth, columns);
        packed
    }

    /// Takes these sizes, and gives each panel to be filled.
    pub fn panels(&mut self, depth: usize, columns: usize) -> impl Iterator<Item = &mut [Line]> {
        (self.depth, self.columns) = (depth, columns);
        let len = columns.div_ceil(WIDTH) * depth;
        if self.lines.len() < len {
            self.lines.resize(len, Line::default());
        }
        self.lines[..len].chunks_mut(depth)
    }

    pub fn pack(&mut self, matrix: Matrix, depth: usize, columns: usize) {
        for (first, panel) in (0..columns).step_by(WIDTH).zip(self.panels(depth, columns)) {
            let width = WIDTH.min(columns - first);
            let values = matrix.from(0, first).values;
            if width < WIDTH {
                // What was there might be subnormal, which is slow.
                panel.fill(Line::default());
            }
            if matrix.is_transposed {
                let lines = bytemuck::cast_slice_mut(panel);
                transpose((values, matrix.pitch), (lines, WIDTH), [width, depth]);
            } else if width == WIDTH {
                for (k, line) in panel.iter_mut().enumerate() {
                    line.0.copy_from_slice(&values[k * matrix.pitch..][..WIDTH]);
                }
            } else {
                for (k, line) in panel.iter_mut().enumerate() {
                    line.0[..width].copy_from_slice(&values[k * matrix.pitch..][..width]);
                }
            }
        }
    }

    /// Adds `left` times this to `target`, which is dense and tells how many rows there are.
    pub fn add_product(&self, left: Matrix, target: &mut [f32]) {
        Arch::new().dispatch(Product { left, right: self, target });
    }
}

struct Product<'a> {
    left: Matrix<'a>,
    right: &'a Packed,
    target: &'a mut [f32],
}

impl WithSimd for Product<'_> {
    type Output = ();

    /// A tile's sums take most of the registers.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        match S::F32_LANES {
            16 => self.run::<S, 12, 8, 1>(simd),
            8 => self.run::<S, 6, 4, 2>(simd),
            4 => self.run::<S, 6, 4, 4>(simd),
            _ => self.run::<_, 2, 1, WIDTH>(pulp::Scalar::new()),
        }
    }
}

impl Product<'_> {
    /// The last rows take one or two `SHORT` tiles, where that wastes less.
    #[inline(always)]
    fn run<S: Simd, const HEIGHT: usize, const SHORT: usize, const VECTORS: usize>(self, simd: S) {
        let Packed { lines, depth, columns } = self.right;
        let mut copies = Vec::<[f32; HEIGHT]>::new();
        for first_k in (0..*depth).step_by(DEPTH) {
            let len = DEPTH.min(depth - first_k);
            for (block, target) in self.target.chunks_mut(ROWS * columns).enumerate() {
                let height = target.len() / columns;
                let left = self.left.from(block * ROWS, first_k);
                if left.is_transposed {
                    copy_bands(left, [height, len], &mut copies);
                }
                for panel in 0..columns.div_ceil(WIDTH) {
                    let lines = &lines[panel * depth + first_k..][..len];
                    let width = WIDTH.min(columns - panel * WIDTH);
                    let mut first_row = 0;
                    while first_row < height {
                        let rest = height - first_row;
                        let is_short = rest <= SHORT || (HEIGHT < rest && rest <= 2 * SHORT);
                        let target = (&mut target[first_row * columns + panel * WIDTH..], *columns);
                        if is_short && !left.is_transposed {
                            let mut tile = Tile::<S, SHORT, VECTORS>::zeros(simd);
                            tile.add_rows(simd, left.from(first_row, 0), SHORT.min(rest), lines);
                            tile.add_to(simd, target, [SHORT.min(rest), width]);
                            first_row += SHORT;
                            continue;
                        }
                        let mut tile = Tile::<S, HEIGHT, VECTORS>::zeros(simd);
                        if left.is_transposed {
                            tile.add_columns(simd, &copies[first_row / HEIGHT * len..], lines);
                        } else {
                            tile.add_rows(simd, left.from(first_row, 0), HEIGHT.min(rest), lines);
                        }
                        tile.add_to(simd, target, [HEIGHT.min(rest), width]);
                        first_row += HEIGHT;
                    }
                }
            }
        }
    }
}

/// Copies a transposed matrix as `[band][column][row in the band]`.
#[inline(always)]
fn copy_bands<const HEIGHT: usize>(
    Matrix { values, pitch, .. }: Matrix,
    [rows, columns]: [usize; 2],
    bands: &mut Vec<[f32; HEIGHT]>,
) {
    bands.resize(rows.div_ceil(HEIGHT) * columns, [0.0; HEIGHT]);
    for column in 0..columns {
        let (whole, rest) = values[column * pitch..][..rows].as_chunks();
        for (band, values) in whole.iter().enumerate() {
            bands[band * columns + column] = *values;
        }
        if !rest.is_empty() {
            bands[whole.len() * columns + column][..rest.len()].copy_from_slice(rest);
        }
    }
}

struct Tile<S: Simd, const HEIGHT: usize, const VECTORS: usize>([[S::f32s; VECTORS]; HEIGHT]);

impl<S: Simd, const HEIGHT: usize, const VECTORS: usize> Tile<S, HEIGHT, VECTORS> {
    #[inline(always)]
    fn zeros(simd: S) -> Self {
        Self([[simd.splat_f32s(0.0); VECTORS]; HEIGHT])
    }

    #[inline(always)]
    fn add(&mut self, simd: S, line: &Line, left: impl Fn(usize) -> f32) {
        let right = S::as_simd_f32s(&line.0).0;
        for (row, sums) in self.0.iter_mut().enumerate() {
            let left = simd.splat_f32s(left(row));
            for (sum, right) in sums.iter_mut().zip(right) {
                *sum = simd.mul_add_e_f32s(left, *right, *sum);
            }
        }
    }

    #[inline(always)]
    fn add_columns(&mut self, simd: S, columns: &[[f32; HEIGHT]], lines: &[Line]) {
        for (column, line) in columns.iter().zip(lines) {
            self.add(
                simd,
                line,
                #[inline(always)]
                |row| column[row],
            );
        }
    }

    /// With a `count` that is short of the tile's height, the last row is repeated.
    #[inline(always)]
    fn add_rows(&mut self, simd: S, left: Matrix, count: usize, lines: &[Line]) {
        /// Several lines share one round of counting.
        const UNROLL: usize = 4;
        let (whole, rest) = lines.as_chunks::<UNROLL>();
        let row = |index: usize| &left.values[index.min(count - 1) * left.pitch..][..lines.len()];
        let mut rows: [&[[f32; UNROLL]]; HEIGHT] = [&[]; HEIGHT];
        for (index, own) in rows.iter_mut().enumerate() {
            *own = &row(index).as_chunks().0[..whole.len()];
        }
        for k in 0..whole.len() {
            for step in 0..UNROLL {
                self.add(
                    simd,
                    &whole[k][step],
                    #[inline(always)]
                    |index| rows[index][k][step],
                );
            }
        }
        for (k, line) in (UNROLL * whole.len()..).zip(rest) {
            self.add(
                simd,
                line,
                #[inline(always)]
                |index| row(index)[k],
            );
        }
    }

    /// The target comes with the distance between its rows.
    #[inline(always)]
    fn add_to(self, simd: S, (target, pitch): (&mut [f32], usize), [rows, columns]: [usize; 2]) {
        if [rows, columns] == [HEIGHT, WIDTH] {
            for (row, sums) in self.0.into_iter().enumerate() {
                let values = S::as_mut_simd_f32s(&mut target[row * pitch..][..WIDTH]).0;
                for (value, sum) in values.iter_mut().zip(sums) {
                    *value = simd.add_f32s(*value, sum);
                }
            }
            return;
        }
        let all = self.0;
        for (row, sums) in all.iter().take(rows).enumerate() {
            super::parallel::add_to(
                &mut target[row * pitch..][..columns],
                bytemuck::cast_slice(sums),
            );
        }
    }
}
