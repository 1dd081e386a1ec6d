use burn::tensor::{Bool, Tensor};
use rayon::prelude::*;

use super::dropout::Mask;
use super::gemm::{Matrix, Packed};
use super::math::{dot, exponentiate};
use super::operand::{Matrices, Outcome, result};
use super::parallel::{vectorized, zeros};

/// What becomes of attention's scores.
pub struct Attention {
    /// Multiplies them.
    pub scale: f64,
    /// True for those that are hidden. Each axis has the length of theirs, or 1.
    pub mask: Option<Tensor<4, Bool>>,
    /// What a hidden one is replaced by.
    pub hidden_score: f32,
    /// Whether keys after a query are hidden too. The last query goes with the last key.
    pub is_causal: bool,
    /// The probability with which each weight is dropped.
    pub dropout: f64,
}

/// Which scores are hidden.
struct Hidden {
    mask: Option<(Vec<bool>, [usize; 4])>,
    /// Batch, heads, queries and keys.
    dims: [usize; 4],
    is_causal: bool,
}

impl Hidden {
    /// Sets those of one query to `value`, and those of later keys to `later`.
    #[inline(always)]
    fn fill(&self, row: &mut [f32], [sample, head, query]: [usize; 3], [value, later]: [f32; 2]) {
        let [.., queries, keys] = self.dims;
        if let Some((mask, dims)) = &self.mask {
            let line = ((sample % dims[0]) * dims[1] + head % dims[1]) * dims[2] + query % dims[2];
            for (score, hides) in row.iter_mut().zip(&mask[line * keys..][..keys]) {
                *score = if *hides { value } else { *score };
            }
        }
        if self.is_causal {
            row[(query + 1 + keys).saturating_sub(queries)..].fill(later);
        }
    }
}

/// Each tensor is batch, heads, places and channels.
pub fn attention([query, key, value]: [&Tensor<4>; 3], settings: Attention) -> Outcome {
    let [batch, heads, queries, width] = query.dims();
    let [.., keys, value_width] = value.dims();
    if key.dims() != [batch, heads, keys, width] || value.dims()[..2] != [batch, heads] {
        return None;
    }
    let [q, k, v] = [Matrices::of(query)?, Matrices::of(key)?, Matrices::of(value)?];
    let dims = [batch, heads, queries, keys];
    let mask = match settings.mask {
        Some(mask) => {
            let own = mask.dims();
            if own[3] != keys || own.iter().zip(dims).any(|(&own, len)| own != 1 && own != len) {
                return None;
            }
            Some((mask.to_data().iter().collect(), own))
        }
        None => None,
    };
    let hidden = Hidden { mask, dims, is_causal: settings.is_causal };
    let dropout = if settings.dropout > 0.0 {
        Some(Mask::draw(settings.dropout, &query.device())?)
    } else {
        None
    };
    let scale = settings.scale as f32;
    let area = queries * keys;
    // A head's weights after dropout.
    let kept = move |number: usize, weights: &[f32]| {
        let mut kept = dropout.map(|_| weights.to_vec())?;
        vectorized!(dropout.map(|mask| mask.apply(number * area, &mut kept)))?;
        Some(kept)
    };

    let mut weights = zeros(batch * heads * area);
    let mut y = zeros(batch * heads * queries * value_width);
    let all = weights.par_chunks_mut(area).zip(y.par_chunks_mut(queries * value_width)).enumerate();
    all.for_each_init(Packed::default, |right, (number, (weights, y))| {
        let place @ [sample, head] = [number / heads, number % heads];
        right.pack(k.at(&place).transposed(), width, keys);
        right.add_product(q.at(&place), weights);
        vectorized!({
            for (query, row) in weights.chunks_mut(keys).enumerate() {
                row.iter_mut().for_each(|score| *score *= scale);
                hidden.fill(row, [sample, head, query], [settings.hidden_score, f32::NEG_INFINITY]);
                let total = exponentiate(row).1;
                let shrink = if total == 0.0 { 0.0 } else { total.recip() };
                row.iter_mut().for_each(|weight| *weight *= shrink);
            }
        });
        right.pack(v.at(&place), keys, value_width);
        right
            .add_product(Matrix::new(kept(number, weights).as_deref().unwrap_or(weights), keys), y);
    });

    let leaves = [query, key, value].map(|tensor| Some(tensor.clone().into()));
    result((y, [batch, heads, queries, value_width]), leaves, move |dy, _| {
        let lens = [queries * width, keys * width, keys * value_width];
        let [mut dq, mut dk, mut dv] = lens.map(|len| zeros(batch * heads * len));
        let all = (
            dq.par_chunks_mut(lens[0]),
            dk.par_chunks_mut(lens[1]),
            dv.par_chunks_mut(lens[2]),
            weights.par_chunks(area),
        );
        all.into_par_iter().enumerate().for_each_init(
            Packed::default,
            |right, (number, (dq, dk, dv, weights))| {
                let place @ [sample, head] = [number / heads, number % heads];
                let dy = Matrix::new(&dy[number * queries * value_width..], value_width);
                right.pack(dy, queries, value_width);
                right.add_product(
                    Matrix::new(kept(number, weights).as_deref().unwrap_or(weights), keys)
                        .transposed(),
                    dv,
                );

                let mut d_scores = vec![0.0; area];
                right.pack(v.at(&place).transposed(), value_width, keys);
                right.add_product(dy, &mut d_scores);
                vectorized!({
                    if let Some(mask) = dropout {
                        mask.apply(number * area, &mut d_scores);
                    }
                    for (query, (row, weights)) in
                        d_scores.chunks_mut(keys).zip(weights.chunks(keys)).enumerate()
                    {
                        let mean = dot(row, weights);
                        row.iter_mut()
                            .zip(weights)
                            .for_each(|(slope, weight)| *slope = (*slope - mean) * weight * scale);
                        hidden.fill(row, [sample, head, query], [0.0; 2]);
                    }
                });
                right.pack(k.at(&place), keys, width);
                right.add_product(Matrix::new(&d_scores, keys), dq);
                right.pack(q.at(&place), queries, width);
                right.add_product(Matrix::new(&d_scores, keys).transposed(), dk);
            },
        );
        vec![Some(dq), Some(dk), Some(dv)]
    })
}
