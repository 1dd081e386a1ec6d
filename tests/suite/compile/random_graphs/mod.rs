//! Draws graphs of Burn's operations.
//!
//! Each tensor has a bound on its values and one on its rounding error. Whatever jumps, such as a
//! comparison, is applied only to exact values, so every result has one right answer.

mod arithmetic;
mod drawing;
mod layers;
mod structure;

use std::collections::HashMap;

use burn::tensor::DType;
use burn_ir::{
    ClampOpIr, NumericOperationIr as Numeric, OperationIr, ScalarIr, TensorId, TensorIr,
    TensorStatus,
};
use nilas_core::Seed;

use self::drawing::{BOOL, Drawing, Drawn, numeric};
use super::case::{Case, scope_markers};

/// A graph whose products compute in this type, and how far each of its tensors may be from Burn's.
pub fn draw(seed: u64, products: DType) -> (Case, HashMap<TensorId, f64>) {
    let is_mixed = products != DType::F32;
    let half_error = products.finfo().filter(|_| is_mixed).map_or(0.0, |half| half.epsilon / 2.0);
    let rng = Seed(seed).rng();
    let mut drawing =
        Drawing { rng, case: Case::default(), tensors: Vec::new(), ids: 0, half_error };
    let shape = match drawing.rng.below(8) {
        0 => drawing
            .pick(&[
                &[40_009][..],
                &[2, 20_000],
                &[997, 40],
                &[6, 64, 120],
                &[4, 16, 24, 24],
                &[3, 4099],
            ])
            .to_vec(),
        1 => vec![drawing.pick(&[0, 3]), drawing.pick(&[0, 8])],
        _ => (0..=drawing.rng.below(4))
            .map(|_| drawing.pick(&[1, 2, 3, 4, 5, 8, 8, 12, 16]))
            .collect(),
    };
    let dtype = drawing.pick(&[DType::F32, DType::F32, DType::F32, DType::I32, DType::I64, BOOL]);
    let first = drawing.input(&shape, dtype, 0..5);
    drawing.tensors.push(first);
    for _ in 0..6 + drawing.rng.below(20) {
        let reach = drawing.pick(&[1, 1, 1, 3, usize::MAX]).min(drawing.tensors.len());
        let x = drawing.tensors[drawing.tensors.len() - 1 - drawing.rng.below(reach)].clone();
        drawing.extend(x);
    }
    let Drawing { mut rng, mut case, tensors, .. } = drawing;
    if is_mixed {
        let [entry, exit] = scope_markers(products);
        case.operations.insert(0, entry);
        case.operations.push(exit);
    }
    for Drawn { tensor, .. } in &tensors[1..tensors.len().max(2) - 1] {
        if rng.below(5) > 0 {
            case.operations.push(OperationIr::Drop(TensorIr {
                status: TensorStatus::ReadWrite,
                ..tensor.clone()
            }));
        }
    }
    (case, tensors.iter().map(|drawn| (drawn.tensor.id, drawn.error)).collect())
}

impl Drawing {
    fn extend(&mut self, x: Drawn) {
        let dtype = x.dtype();
        let id = self.id();
        if x.bound > 500.0 && !dtype.is_bool() {
            let [low, high] = [-7, 9].map(|limit| ScalarIr::new(limit, &dtype));
            self.push(
                numeric(dtype, Numeric::Clamp(ClampOpIr::create(x.ir(), low, high, id))),
                9.0,
                x.error,
            );
            return;
        }
        match self.rng.below(13) {
            _ if x.tensor.shape.num_elements() == 0 => self.on_empty(x),
            0 | 4 if self.half_error > 0.0 && dtype.is_float() => self.layer(x),
            0..=2 => self.rearrange(x),
            3 => self.index(x),
            10 => self.widen(x),
            _ if dtype.is_bool() => self.logic(x),
            4..=6 => self.arithmetic(x),
            7 => self.reduce(x),
            11 => self.order(x),
            12 if dtype.is_float() => self.fallback(x),
            12 => self.bits(x),
            8 if x.error == 0.0 => self.jump(x),
            _ if dtype.is_float() => self.layer(x),
            _ => self.reduce(x),
        }
    }
}
