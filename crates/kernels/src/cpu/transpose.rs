//! Transposes matrices, which the compiler would do one value at a time.

/// Each slice comes with the distance between its rows. `from` has these `rows` and `columns`.
pub(super) fn transpose(
    (from, from_pitch): (&[f32], usize),
    (to, to_pitch): (&mut [f32], usize),
    [rows, columns]: [usize; 2],
) {
    let [done_rows, done_columns] = blocks((from, from_pitch), (to, to_pitch), [rows, columns]);
    for row in if done_columns == columns { done_rows } else { 0 }..rows {
        for column in if row < done_rows { done_columns } else { 0 }..columns {
            to[column * to_pitch + row] = from[row * from_pitch + column];
        }
    }
}

/// Does the whole blocks of 8 × 8, and gives the rows and columns that they cover.
#[cfg(target_arch = "x86_64")]
fn blocks(
    (from, from_pitch): (&[f32], usize),
    (to, to_pitch): (&mut [f32], usize),
    lens: [usize; 2],
) -> [usize; 2] {
    let Some(simd) = pulp::x86::V3::try_new() else { return [0; 2] };
    let whole @ [rows, columns] = lens.map(|len| len - len % 8);
    simd.vectorize(
        #[inline(always)]
        || {
            for row in (0..rows).step_by(8) {
                for column in (0..columns).step_by(8) {
                    let from = &from[row * from_pitch + column..];
                    let mut block = [[0.0; 8]; 8];
                    for (place, values) in block.iter_mut().enumerate() {
                        values.copy_from_slice(&from[place * from_pitch..][..8]);
                    }
                    let to = &mut to[column * to_pitch + row..];
                    for (place, values) in transposed(simd, block).iter().enumerate() {
                        to[place * to_pitch..][..8].copy_from_slice(values);
                    }
                }
            }
        },
    );
    whole
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transposed(simd: pulp::x86::V3, block: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
    use std::arch::x86_64::__m256;
    let avx = simd.avx;
    let mut rows: [__m256; 8] = bytemuck::cast(block);
    // Two rounds of interleaving transpose each quarter.
    for _ in 0..2 {
        let before = rows;
        for (place, first) in [0, 1, 4, 5].into_iter().enumerate() {
            rows[2 * place] = avx._mm256_unpacklo_ps(before[first], before[first + 2]);
            rows[2 * place + 1] = avx._mm256_unpackhi_ps(before[first], before[first + 2]);
        }
    }
    let before = rows;
    for place in 0..4 {
        rows[place] = avx._mm256_permute2f128_ps::<0x20>(before[place], before[place + 4]);
        rows[place + 4] = avx._mm256_permute2f128_ps::<0x31>(before[place], before[place + 4]);
    }
    bytemuck::cast(rows)
}

#[cfg(not(target_arch = "x86_64"))]
fn blocks(_: (&[f32], usize), _: (&mut [f32], usize), _: [usize; 2]) -> [usize; 2] {
    [0; 2]
}

#[cfg(test)]
mod tests {
    use super::transpose;

    #[test]
    fn each_value_moves_to_its_place_and_the_gaps_between_rows_stay() {
        for (rows, columns) in (0..20).flat_map(|rows| (0..20).map(move |columns| (rows, columns)))
        {
            let (from_pitch, to_pitch) = (columns + 3, rows + 2);
            let from: Vec<_> = (0..rows * from_pitch).map(|place| place as f32).collect();
            let mut to = vec![-1.0; columns * to_pitch];
            transpose((&from, from_pitch), (&mut to, to_pitch), [rows, columns]);
            for (place, &value) in to.iter().enumerate() {
                let (column, row) = (place / to_pitch, place % to_pitch);
                let expected = if row < rows { from[row * from_pitch + column] } else { -1.0 };
                assert_eq!(value, expected, "at {row}, {column} of {rows} × {columns}");
            }
        }
    }
}
