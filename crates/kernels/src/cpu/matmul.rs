use pulp::Simd;
use rayon::prelude::*;

use super::tile::{HEIGHT, Panels, Tile, TileJob};
use crate::base::geometry::Matrices;

pub(super) fn matmul(a: (&[f32], Matrices), b: (&[f32], Matrices), scale: f32) -> Vec<f32> {
    let (rows, depth) = a.1.dims();
    let (_, columns) = b.1.dims();
    let panels = Panels::new(columns);
    let mut products = vec![0.0; a.1.count * rows * columns];
    products.par_chunks_mut(rows * columns).enumerate().for_each(|(matrix, product)| {
        let a = entries(a, matrix);
        let b = entries(b, matrix);
        let mut left = vec![0.0; rows.next_multiple_of(HEIGHT) * depth];
        for (row, values) in left.chunks_mut(depth).take(rows).enumerate() {
            values.iter_mut().enumerate().for_each(|(k, value)| *value = a(row, k));
        }
        let right = panels.pack(depth, columns, |k, column| scale * b(k, column));
        panels.run(Product { left: &left, right: &right, product, depth, columns });
    });
    products
}

fn entries((values, layout): (&[f32], Matrices), matrix: usize) -> impl Fn(usize, usize) -> f32 {
    let values = &values[layout.offset + matrix * layout.stride()..];
    let (down, across) = if layout.transposed { (1, layout.pitch) } else { (layout.pitch, 1) };
    move |row, column| values[row * down + column * across]
}

struct Product<'a> {
    left: &'a [f32],
    right: &'a [f32],
    product: &'a mut [f32],
    depth: usize,
    columns: usize,
}

impl TileJob for Product<'_> {
    #[inline(always)]
    fn run<S: Simd, const VECTORS: usize>(self, simd: S) {
        let width = Tile::<S, VECTORS>::WIDTH;
        let bands = self.product.chunks_mut(HEIGHT * self.columns);
        for (band, left) in bands.zip(self.left.chunks(HEIGHT * self.depth)) {
            for (panel, right) in self.right.chunks(self.depth * width).enumerate() {
                let mut tile = Tile::<S, VECTORS>::zeros(simd);
                tile.add_product(simd, left, self.depth, right);
                tile.add_to(simd, band, self.columns, panel * width);
            }
        }
    }
}
