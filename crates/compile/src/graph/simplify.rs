//! The arithmetic that the builder simplifies. No rule here turns a finite value into one that isn't.

use burn_std::DType;

use super::{Binary, Builder, Graph, Id, Op, Reduction, Unary, is_half, with_f32_range};

const SQRT: Unary = Unary::Call("sqrtf");

impl Builder {
    /// A simpler form of a pointwise operation, whose inputs have one shape.
    pub(super) fn simplified(&mut self, op: &Op, inputs: &[Id], dtype: DType) -> Option<Id> {
        let constants: Vec<_> = inputs.iter().map(|&input| self[input].constant()).collect();
        let is_float = dtype.is_float();
        // Adding +0 turns -0 into +0, which decides the sign of a later infinity.
        let adds_nothing = |addend: f64| addend == 0.0 && (addend.is_sign_negative() || !is_float);
        match (op, &constants[..]) {
            (Op::Binary(function), &[Some(a), Some(b)]) if is_float => {
                Some(self.constant(function.apply(a, b)?, &self.shape(inputs[0]), dtype))
            }
            (Op::Binary(Binary::Mul | Binary::Div), [_, Some(1.0)]) => Some(inputs[0]),
            (Op::Binary(Binary::Mul), [Some(1.0), _]) => Some(inputs[1]),
            (Op::Binary(Binary::Add), &[_, Some(b)]) if adds_nothing(b) => Some(inputs[0]),
            (Op::Binary(Binary::Sub), &[_, Some(b)]) if adds_nothing(-b) => Some(inputs[0]),
            (Op::Binary(Binary::Add), &[Some(a), _]) if adds_nothing(a) => Some(inputs[1]),
            (Op::Binary(Binary::Mul), [_, Some(-1.0)]) => {
                Some(self.unary(Unary::Neg, inputs[0], dtype))
            }
            (Op::Binary(Binary::Div), _) if is_float && may_invert(self, inputs[1], dtype) => {
                let inverse = match constants[1] {
                    Some(divisor) => self.constant_for(divisor.recip(), inputs[1]),
                    None => self.inverse(inputs[1], with_f32_range(dtype)),
                };
                Some(self.binary(Binary::Mul, inputs[0], inverse, dtype))
            }
            // The gradient of a norm's root. The forward pass has this inverse already.
            (Op::Binary(Binary::Call("powf")), [_, Some(-0.5)])
                if is_nonnegative(self, inputs[0]) =>
            {
                let root = self.unary(SQRT, inputs[0], dtype);
                Some(self.unary(Unary::Recip, root, with_f32_range(dtype)))
            }
            (Op::Unary(Unary::Exp), _) => {
                let x = sigmoid_argument(self, inputs[0])?;
                Some(self.unary(Unary::Sigmoid, x, dtype))
            }
            _ => None,
        }
    }

    /// The gradient of a norm divides by the square of its divisor. Squaring the forward pass's
    /// inverse takes no further value for each row, and no kernel to store that.
    fn inverse(&mut self, divisor: Id, dtype: DType) -> Id {
        match self.squared(self.unexpanded(divisor)) {
            Some(root) if is_guarded_root(self, root) => {
                let inverse = self.unary(Unary::Recip, root, dtype);
                let inverse = self.expand(inverse, &self.shape(divisor));
                self.binary(Binary::Mul, inverse, inverse, dtype)
            }
            _ => self.unary(Unary::Recip, divisor, dtype),
        }
    }
}

/// Whether a quotient may become a product with the inverse, which is cheaper.
///
/// The inverse must not overflow. The product can also be one rounding away from an exact quotient,
/// such as 41 / 41, which a later `floor` or `sqrt` would show. So the divisor must be a power of two,
/// or one that gives no exact quotients anyway: a softmax's sum, or a norm's root with its epsilon.
fn may_invert(graph: &Graph, divisor: Id, dtype: DType) -> bool {
    if let Some(value) = graph[divisor].constant() {
        let is_power_of_two = value.abs().log2().fract() == 0.0;
        return is_half(dtype) && is_power_of_two && (value.recip() as f32).is_normal();
    }
    // The gradient of a quotient divides by the divisor's square.
    let base = graph.unrounded(graph.base(divisor));
    let base = graph.unrounded(graph.base(graph.squared(base).unwrap_or(base)));
    let normalizes = is_sum_of_softmax(graph, base) || is_guarded_root(graph, base);
    graph[divisor].op == Op::Expand
        && normalizes
        && least_magnitude(graph, divisor) >= f64::from(f32::MIN_POSITIVE)
}

/// Whether it is a square root with an epsilon, which is added or is a floor, before or after the root.
fn is_guarded_root(graph: &Graph, id: Id) -> bool {
    let plain = |id: Id| graph.unrounded(graph.base(id));
    let without_epsilon = |id: Id| match graph.operands(plain(id), Binary::Add) {
        Some([x, epsilon]) => graph[epsilon].constant().map(|_| x),
        None => graph.floored(plain(id)).filter(|max| max.floor > 0.0).map(|max| max.value),
    };
    match graph.operand(plain(id), SQRT) {
        Some(x) => without_epsilon(x).is_some(),
        None => without_epsilon(id).is_some_and(|x| graph.operand(plain(x), SQRT).is_some()),
    }
}

/// Whether it is never below 0, as a sum or a mean of squares with an epsilon is.
fn is_nonnegative(graph: &Graph, id: Id) -> bool {
    let id = graph.unrounded(graph.base(id));
    match (&graph[id].op, &graph[id].inputs[..]) {
        (Op::Reduce(Reduction::Sum, _), &[x]) => is_nonnegative(graph, x),
        (Op::Binary(Binary::Add | Binary::Mul | Binary::Div), &[x, other])
            if graph[other].constant().is_some_and(|value| value > 0.0) =>
        {
            is_nonnegative(graph, x)
        }
        _ => graph.squared(id).is_some() || graph.floored(id).is_some_and(|max| max.floor > 0.0),
    }
}

/// A lower bound on the magnitude of a node's values other than 0, whatever the graph's inputs are.
fn least_magnitude(graph: &Graph, id: Id) -> f64 {
    const LEAST_SUBNORMAL: f64 = f32::from_bits(1) as f64;
    /// A sum that nearly cancels a constant is a multiple of the last bit of a fused product.
    const LEAST_SHARE_OF_ADDEND: f64 = 1.0 / (1u64 << 50) as f64;
    let id = graph.unrounded(graph.base(id));
    let bound = if let Some(x) = graph.operand(id, SQRT) {
        least_magnitude(graph, x).sqrt()
    } else if let Some(x) = graph.squared(id) {
        least_magnitude(graph, x).powi(2)
    } else if let Some(floored) = graph.floored(id) {
        floored.floor
    } else if let Some([x, addend]) = graph.operands(id, Binary::Add) {
        let cannot_cancel = is_nonnegative(graph, x) || graph.operand(x, SQRT).is_some();
        match graph[addend].constant() {
            Some(addend) if addend > 0.0 && cannot_cancel => addend,
            Some(addend) => addend.abs() * LEAST_SHARE_OF_ADDEND,
            None => 0.0,
        }
    } else if is_sum_of_softmax(graph, id) {
        1.0
    } else {
        0.0
    };
    bound.max(LEAST_SUBNORMAL)
}

/// Whether it is `Σ exp(x − max x)`, one of whose terms is 1.
fn is_sum_of_softmax(graph: &Graph, id: Id) -> bool {
    let Op::Reduce(Reduction::Sum, axes) = &graph[id].op else { return false };
    let Some([x, shift]) = graph.shifted_exponential(graph[id].inputs[0]) else { return false };
    graph.reduced(shift, Reduction::Max, axes) == Some(x)
}

/// The `x` of `-log(exp(-x) + 1)`, as Burn spells a sigmoid's logarithm.
fn sigmoid_argument(graph: &Graph, id: Id) -> Option<Id> {
    let sum = graph.operand(graph.operand(id, Unary::Neg)?, Unary::Log)?;
    let power = graph.beside_constant(sum, Binary::Add, 1.0)?;
    graph.operand(graph.operand(power, Unary::Exp)?, Unary::Neg)
}
