//! The RMS norm and its gradients, as nodes.

use nilas_compile::graph::{Binary, Builder, Id, Reduction, Unary};

use super::engine::{Buffer, F32, Lowering};
use crate::engine::{NormForm, NormGradients};

/// Vectors shorter than this are divided by it instead, as in PyTorch's `normalize`.
const LEAST_LENGTH: f64 = 1e-12;

/// What both directions compute, with a row for each pixel.
struct Terms {
    length: Id,
    shrink: Id,
    unit: Id,
    gains: Id,
    normed: Id,
}

impl Lowering {
    fn terms(&mut self, x: &Buffer, gamma: &Buffer, form: NormForm) -> Terms {
        let channels = self.len(gamma);
        let [x, gamma] = [x, gamma].map(|operand| self.rows(operand, channels));
        let squares = self.dot(x, x);
        let builder = &mut self.builder;
        let squares =
            builder.with_constant(Binary::Add, squares, form.added_to_squares.into(), F32);
        let length = builder.unary(Unary::Call("sqrtf"), squares, F32);
        let divisor = builder.with_constant(Binary::Max, length, LEAST_LENGTH, F32);
        let shrink = builder.unary(Unary::Recip, divisor, F32);
        let gains = builder.with_constant(Binary::Mul, gamma, (channels as f64).sqrt(), F32);
        let unit = self.product(x, shrink);
        Terms { length, shrink, unit, gains, normed: self.product(unit, gains) }
    }

    pub(super) fn normalize(&mut self, x: &Buffer, gamma: &Buffer, form: NormForm) -> Buffer {
        let mut y = self.terms(x, gamma, form).normed;
        if form.silu {
            let gate = self.builder.unary(Unary::Sigmoid, y, F32);
            y = self.product(y, gate);
        }
        self.rounded(y, x.dtype)
    }

    pub(super) fn differentiate_norm(
        &mut self,
        [dy, x, gamma]: [&Buffer; 3],
        earlier: Option<&Buffer>,
        form: NormForm,
    ) -> NormGradients<Buffer> {
        let channels = self.len(gamma);
        let Terms { length, shrink, unit, gains, normed } = self.terms(x, gamma, form);
        let mut slopes = self.rows(dy, channels);
        if form.silu {
            let slope = self.slope_of_silu(normed);
            slopes = self.product(slopes, slope);
        }
        let of_gains = self.product(slopes, unit);

        // Only the part across the vector changes its direction.
        let along = self.dot(of_gains, gains);
        let builder = &mut self.builder;
        let is_short =
            builder.with_constant(Binary::LessOrEqual, length, LEAST_LENGTH, Builder::BOOL);
        let zero = builder.constant_for(0.0, along);
        let along = builder.choose(is_short, zero, along, F32);
        let [of_unit, parallel] = [[slopes, gains], [unit, along]].map(|[a, b]| self.product(a, b));
        let across = self.difference(of_unit, parallel);
        let mut dx = self.product(across, shrink);
        if let Some(earlier) = earlier {
            let earlier = self.rows(earlier, channels);
            dx = self.sum(earlier, dx);
        }
        let dx = self.rounded(dx, x.dtype);

        let [sums, of_gains] =
            [dx.id, of_gains].map(|rows| self.builder.reduce(Reduction::Sum, rows, &[0]));
        let of_gamma =
            self.builder.with_constant(Binary::Mul, of_gains, (channels as f64).sqrt(), F32);
        (dx, Buffer { id: of_gamma, dtype: F32 }, Some(Buffer { id: sums, dtype: F32 }))
    }

    /// `gate · (1 + x · (1 − gate))`.
    fn slope_of_silu(&mut self, x: Id) -> Id {
        let gate = self.builder.unary(Unary::Sigmoid, x, F32);
        let one = self.builder.constant_for(1.0, gate);
        let rest = self.difference(one, gate);
        let growth = self.product(x, rest);
        let growth = self.sum(growth, one);
        self.product(gate, growth)
    }
}
