//! Attention as one operation, which is how it comes without autodiff.

use burn_ir::{AttentionOpIr, TensorIr};

use crate::graph::{Binary, Builder, Id, Reduction, Unary};
use crate::import::Importer;

impl Importer {
    /// Spells attention with the plain operations that Burn uses under autodiff, so that the pass
    /// `attention` fuses both alike. It gives `None` if the shapes don't fit together, and Burn then reports that.
    pub(super) fn attention(&mut self, op: &AttentionOpIr) -> Option<Id> {
        // Autocast may have narrowed the result, and with it the two products.
        let [dtype, product_type] = [op.query.dtype, op.out.dtype];
        let usual_scale = (op.query.shape[3] as f64).sqrt().recip();
        let scale = op.options.scale.map_or(usual_scale, |scale| scale.elem());
        let limits = dtype.finfo()?;
        let q = self.value(&op.query);
        let [k, v] = [&op.key, &op.value].map(|tensor| self.for_each_head(tensor, &op.query));
        let [k, v] = [self.builder.transpose(k?), v?];
        let products = self.matmul(q, k, product_type);
        let mut masks = Vec::from_iter(op.mask.as_ref().map(|mask| self.value(mask)));
        let bias = op.attn_bias.as_ref().map(|bias| self.value(bias));

        let builder = &mut self.builder;
        let shape = builder.shape(products);
        if op.options.is_causal {
            let [queries, keys] =
                [2, 3].map(|axis| builder.iota(axis, &shape, burn_std::DType::I32));
            let lead = shape[3] as f64 - shape[2] as f64;
            let latest = builder.with_constant(Binary::Add, queries, lead, burn_std::DType::I32);
            masks.push(builder.binary(Binary::Less, latest, keys, Builder::BOOL));
        }
        let mut scores = builder.with_constant(Binary::Mul, products, scale, dtype);
        if let Some(cap) = op.options.softcap.map(|cap| cap.elem::<f64>()) {
            let scaled = builder.with_constant(Binary::Div, scores, cap, dtype);
            let capped = builder.unary(Unary::Call("tanhf"), scaled, dtype);
            scores = builder.with_constant(Binary::Mul, capped, cap, dtype);
        }
        for mask in masks {
            let fill = builder.constant_for(f64::NEG_INFINITY, scores);
            scores = builder.choose(mask, fill, scores, dtype);
        }
        if let Some(bias) = bias {
            scores = builder.binary(Binary::Add, scores, bias, dtype);
        }
        let most = builder.reduce(Reduction::Max, scores, &[3]);
        let most = builder.with_constant(Binary::Max, most, limits.min, dtype);
        let shifted = builder.binary(Binary::Sub, scores, most, dtype);
        let powers = builder.unary(Unary::Exp, shifted, dtype);
        let sum = builder.reduce(Reduction::Sum, powers, &[3]);
        let sum = builder.with_constant(Binary::Max, sum, limits.min_positive, dtype);
        let weights = builder.binary(Binary::Div, powers, sum, dtype);
        Some(self.matmul(weights, v, product_type))
    }

    /// Repeats each head of the keys or the values for the group of queries' heads that shares it.
    fn for_each_head(&mut self, tensor: &TensorIr, queries: &TensorIr) -> Option<Id> {
        let [batch, heads, len, width] = tensor.shape.dims();
        let [query_batch, query_heads, ..] = queries.shape.dims::<4>();
        if !query_heads.is_multiple_of(heads) || ![1, query_batch].contains(&batch) {
            return None;
        }
        Some(self.on(tensor, |builder, x| {
            let x = builder.reshape(x, &[batch, heads, 1, len, width]);
            let x = builder.expand(x, &[query_batch, heads, query_heads / heads, len, width]);
            builder.reshape(x, &[query_batch, query_heads, len, width])
        }))
    }
}
