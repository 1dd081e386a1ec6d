//! Matches a softmax along the last axis, and the gradient that Burn's autodiff makes of it.
//!
//! Every node between the scores and the weights must be one of those written out here. Anything
//! else, such as a further mask or a clamp, makes it another function, which isn't matched.

use crate::graph::{Binary, Graph, Id, Op, Reduction, Unary};

/// `exp(scores − max) / Σ exp(scores − max)`.
///
/// Burn's `attention` gives the maximum and the sum a floor, so that a row whose scores are all minus
/// infinity has weights of 0. Such floors are matched if no other row can reach them.
pub(super) struct Softmax<'a> {
    graph: &'a Graph,
    axis: usize,
    pub scores: Id,
    /// The weights in a row whose scores are all minus infinity: 0 or NaN.
    pub empty: f64,
    /// The maximum's floor, or minus infinity. A row of lower scores isn't a softmax.
    pub floor: f64,
    powers: Id,
    divisor: Id,
    /// Where the sum is below its floor.
    is_sum_floored: Option<Id>,
}

impl<'a> Softmax<'a> {
    /// The softmax whose result is `weights`.
    pub fn find(graph: &'a Graph, weights: Id) -> Option<Self> {
        let axis = graph[weights].shape.len() - 1;
        let [powers, divisor] = graph.quotient(weights)?;
        let [scores, shift] = graph.shifted_exponential(powers)?;

        // A finite score is no lower than its type's minimum, and it makes the sum at least 1.
        let lowest = graph[scores].dtype.finfo()?.min;
        let of_max = graph.floored(shift).filter(|max| max.floor <= lowest);
        let of_sum = graph.floored(divisor).filter(|sum| 0.0 < sum.floor && sum.floor <= 1.0);
        let max = of_max.as_ref().map_or(shift, |max| max.value);
        let sum = of_sum.as_ref().map_or(divisor, |sum| sum.value);
        if graph.reduced(max, Reduction::Max, &[axis])? != scores
            || graph.reduced(sum, Reduction::Sum, &[axis])? != powers
        {
            return None;
        }
        let floor = of_max.map_or(f64::NEG_INFINITY, |max| max.floor);
        let is_guarded = (floor as f32).is_finite() && of_sum.is_some();
        Some(Self {
            graph,
            axis,
            scores,
            empty: if is_guarded { 0.0 } else { f64::NAN },
            floor,
            powers,
            divisor,
            is_sum_floored: of_sum.and_then(|sum| sum.is_below),
        })
    }

    /// The weights' gradient, if `id` is the scores' gradient that follows from it.
    pub fn gradient_of_weights(&self, id: Id) -> Option<Id> {
        let Some([a, b]) = self.graph.operands(id, Binary::Add) else {
            return self.through_powers(id);
        };
        // Unless the maximum was detached, a term comes through it too.
        [[a, b], [b, a]].into_iter().find_map(|[of_shifted, of_max]| {
            self.through_powers(of_shifted).filter(|_| self.vanishes(of_max, of_shifted))
        })
    }

    /// The `g` of `powers · (g / divisor + Σ g · (−powers / divisor²))`.
    fn through_powers(&self, id: Id) -> Option<Id> {
        let graph = self.graph;
        let of_powers = graph.other_operand(id, Binary::Mul, self.powers)?;
        let [a, b] = graph.operands(of_powers, Binary::Add)?;
        [[a, b], [b, a]].into_iter().find_map(|[direct, through_sum]| {
            let [gradient, divisor] = graph.quotient(direct)?;
            let is_match = divisor == self.divisor && self.through_sum(through_sum)? == gradient;
            is_match.then_some(gradient)
        })
    }

    /// The `g` of `Σ g · (−powers / divisor²)`, which is 0 where the sum is below its floor.
    fn through_sum(&self, id: Id) -> Option<Id> {
        let graph = self.graph;
        let mut sum = graph.unexpanded(id);
        if let Some(is_floored) = self.is_sum_floored {
            let [mask, unmasked] = graph.zeroed(sum)?;
            if mask != is_floored {
                return None;
            }
            sum = unmasked;
        }
        let terms = graph.reduced(sum, Reduction::Sum, &[self.axis])?;
        let [gradient, slope] = graph.operands(terms, Binary::Mul)?;
        let [negated, square] = graph.quotient(slope)?;
        let is_match = graph.operand(negated, Unary::Neg)? == self.powers
            && graph.squared(square)? == self.divisor;
        is_match.then_some(gradient)
    }

    /// Whether each value of `id` is 0 or `Σ −of_shifted`. That sum is 0 too, since a softmax doesn't
    /// change when all its scores are shifted.
    fn vanishes(&self, id: Id, of_shifted: Id) -> bool {
        let graph = self.graph;
        let id = graph.unexpanded(id);
        if graph[id].op == Op::Where {
            return graph[id].inputs[1..].iter().all(|&side| self.vanishes(side, of_shifted));
        }
        match graph.reduced(id, Reduction::Sum, &[self.axis]) {
            Some(terms) => graph.operand(terms, Unary::Neg) == Some(of_shifted),
            None => graph[id].constant() == Some(0.0),
        }
    }
}
