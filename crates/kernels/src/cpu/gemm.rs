//! Matrix products on one thread, whose right factor is packed by the caller.
//!
//! So a convolution can pack its patches straight from the picture. Flex's own product, through the
//! `gemm` crate, reached two thirds of this one's speed at the sizes of small models.

use std::cell::Cell;

use pulp::{Arch, Simd, WithSimd};

/// The columns in a panel.
pub(crate) const WIDTH: usize = 16;
/// A band of the left factor of this depth stays in the first-level cache.
pub(crate) const DEPTH: usize = 256;
/// This many panels of that depth stay in the second-level cache.
const PANELS: usize = 16;

/// One row of a panel. It is aligned, since a vector that straddles two cache lines costs two loads.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct Line(pub [f32; WIDTH]);

/// A matrix in memory.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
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
pub(crate) struct Packed {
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
                for column in 0..width {
                    let values = &values[column * matrix.pitch..][..depth];
                    panel.iter_mut().zip(values).for_each(|(line, value)| line.0[column] = *value);
                }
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
            16 => self.run::<S, 12, 1>(simd),
            8 => self.run::<S, 6, 2>(simd),
            4 => self.run::<S, 6, 4>(simd),
            _ => self.run::<_, 2, WIDTH>(pulp::Scalar::new()),
        }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn run<S: Simd, const HEIGHT: usize, const VECTORS: usize>(self, simd: S) {
        let Packed { lines, depth, columns } = self.right;
        let panels = columns.div_ceil(WIDTH);
        let mut copy = [[0.0; HEIGHT]; DEPTH];
        for first_k in (0..*depth).step_by(DEPTH) {
            let len = DEPTH.min(depth - first_k);
            for first_panel in (0..panels).step_by(PANELS) {
                for (band, target) in self.target.chunks_mut(HEIGHT * columns).enumerate() {
                    let height = target.len() / columns;
                    let Matrix { values, pitch, is_transposed } =
                        self.left.from(band * HEIGHT, first_k);
                    let mut rows = [&values[..0]; HEIGHT];
                    if is_transposed && height == HEIGHT {
                        for (k, column) in copy[..len].iter_mut().enumerate() {
                            column.copy_from_slice(&values[k * pitch..][..HEIGHT]);
                        }
                    } else if is_transposed {
                        for (k, column) in copy[..len].iter_mut().enumerate() {
                            column[..height].copy_from_slice(&values[k * pitch..][..height]);
                        }
                    } else {
                        // A band that is cut short repeats its last row.
                        for (index, row) in rows.iter_mut().enumerate() {
                            *row = &values[index.min(height - 1) * pitch..][..len];
                        }
                    }
                    for panel in first_panel..panels.min(first_panel + PANELS) {
                        let lines = &lines[panel * depth + first_k..][..len];
                        let mut tile =
                            Tile::<S, HEIGHT, VECTORS>([[simd.splat_f32s(0.0); VECTORS]; HEIGHT]);
                        if is_transposed {
                            for (column, line) in copy.iter().zip(lines) {
                                tile.add(
                                    simd,
                                    line,
                                    #[inline(always)]
                                    |row| column[row],
                                );
                            }
                        } else {
                            for row in &mut rows {
                                *row = &row[..lines.len()];
                            }
                            for (k, line) in lines.iter().enumerate() {
                                tile.add(
                                    simd,
                                    line,
                                    #[inline(always)]
                                    |row| rows[row][k],
                                );
                            }
                        }
                        tile.add_to(target, *columns, panel * WIDTH);
                    }
                }
            }
        }
    }
}

struct Tile<S: Simd, const HEIGHT: usize, const VECTORS: usize>([[S::f32s; VECTORS]; HEIGHT]);

impl<S: Simd, const HEIGHT: usize, const VECTORS: usize> Tile<S, HEIGHT, VECTORS> {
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
    fn add_to(self, target: &mut [f32], columns: usize, first: usize) {
        for (row, sums) in target.chunks_mut(columns).zip(self.0) {
            let sums: &[f32] = bytemuck::cast_slice(&sums);
            match row[first..].first_chunk_mut::<WIDTH>() {
                Some(whole) => (0..WIDTH).for_each(|lane| whole[lane] += sums[lane]),
                None => super::parallel::add_to(&mut row[first..], sums),
            }
        }
    }
}
