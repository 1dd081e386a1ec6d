//! Rewrites sums so that they wait for no other sum of the same data, and so share one pass over it.

use burn_std::DType;

use crate::graph::{Binary, Builder, Graph, Id, Op, Reduction, Stride, Unary, is_half};

const F32: DType = DType::F32;
/// How far into its operand a sum looks, and how many sums it may become.
const DEPTH: usize = 6;
const MOST_TERMS: usize = 4;

pub(crate) fn simplify_sums(graph: &Graph) -> Graph {
    let users = graph.users();
    graph.rewrite(|builder, id, new_ids| {
        let Op::Reduce(Reduction::Sum, axes) = &graph[id].op else { return None };
        let operand = graph[id].inputs[0];
        let x = new_ids[operand];
        if graph[id].dtype != F32 {
            return None;
        }
        if users[operand].len() == 1
            && let Some(product) = sum_of_products(builder, x, &graph[id].shape)
        {
            return Some(product);
        }
        if let Some(sum) = sum_of_squared_deviations(builder, x, axes) {
            return Some(sum);
        }
        let terms = Splitter { builder, axes }.terms(x, DEPTH);
        let sum = |Term { factor, value }| {
            let sum = builder.reduce(Reduction::Sum, value, axes);
            builder.binary(Binary::Mul, sum, factor, F32)
        };
        let sums: Vec<_> = terms.into_iter().map(sum).collect();
        sums.into_iter().reduce(|a, b| builder.binary(Binary::Add, a, b, F32))
    })
}

/// A sum of matrix products over the whole batch is one product with a longer inner axis.
fn sum_of_products(builder: &mut Builder, x: Id, shape: &[usize]) -> Option<Id> {
    let product = builder[x].clone();
    let (batch, matrix) = shape.split_last_chunk::<2>()?;
    if !product.op.is_matmul()
        || batch.iter().any(|&len| len > 1)
        || !product.shape.ends_with(matrix)
    {
        return None;
    }
    let depth = builder[product.inputs[1]].len() / matrix[1];
    let left = builder.transpose(product.inputs[0]);
    let left = builder.reshape(left, &[depth, matrix[0]]);
    let inputs = [builder.transpose(left), builder.reshape(product.inputs[1], &[depth, matrix[1]])];
    let sum = builder.add(product.op.clone(), &inputs, matrix, product.dtype);
    Some(builder.reshape(sum, shape))
}

/// `Σ(x − mean)²` as `Σ(x − s)² − n · (mean − s)²`, where `s` is one of the values. That loses about
/// as many digits as `s` is an outlier, so it is kept for half-precision data too long for a cache.
fn sum_of_squared_deviations(builder: &mut Builder, square: Id, axes: &[usize]) -> Option<Id> {
    const LEAST_COUNT: usize = 4096;
    let operands = |id: Id, function| {
        (builder[id].op == Op::Binary(function)).then(|| builder[id].inputs.clone())
    };
    let (views, inner) = rearrangements(builder, square);
    let factors = operands(inner, Binary::Mul).filter(|factors| factors[0] == factors[1])?;
    let [x, mean] = operands(factors[0], Binary::Sub)?[..] else { return None };
    let count: usize = axes.iter().map(|&axis| builder[square].shape[axis]).product();
    let centre = builder.base(mean);
    let [sum, divisor] = operands(centre, Binary::Div)?[..] else { return None };
    if count < LEAST_COUNT
        || !is_half(builder[x].dtype)
        || builder[divisor].constant() != Some(count as f64)
    {
        return None;
    }
    let x = rearranged(builder, &views, x);
    if builder.reduce(Reduction::Sum, x, axes) != sum
        || !is_spread_over(builder, &views, mean, centre)
    {
        return None;
    }
    let shape = builder.shape(sum);
    let middle = |(&len, &kept): (&usize, &usize)| {
        Stride::new(if kept == 1 { len / 2 + len / 7 } else { 0 }, 1)
    };
    let strides: Vec<_> = builder[x].shape.iter().zip(&shape).map(middle).collect();
    let shift = builder.window(x, &strides, &shape);
    let mut squared_distance = |a| {
        let difference = builder.binary(Binary::Sub, a, shift, F32);
        builder.binary(Binary::Mul, difference, difference, F32)
    };
    let [squares, offset] = [x, centre].map(&mut squared_distance);
    let squares = builder.reduce(Reduction::Sum, squares, axes);
    let excess = builder.with_constant(Binary::Mul, offset, count as f64, F32);
    let difference = builder.binary(Binary::Sub, squares, excess, F32);
    Some(builder.with_constant(Binary::Max, difference, 0.0, F32))
}

/// The reshapes and permutations at `id`, innermost first, and the node under them.
fn rearrangements(graph: &Graph, mut id: Id) -> (Vec<Id>, Id) {
    let mut views = Vec::new();
    while matches!(graph[id].op, Op::Reshape | Op::Permute(_)) {
        views.insert(0, id);
        id = graph[id].inputs[0];
    }
    (views, id)
}

fn rearranged(builder: &mut Builder, views: &[Id], x: Id) -> Id {
    views.iter().fold(x, |x, &view| match builder[view].op.clone() {
        Op::Permute(axes) => builder.permute(x, &axes),
        _ => builder.reshape(x, &builder.shape(view)),
    })
}

/// Whether `mean`, under the `views`, shows each value of `centre` along that value's own line.
fn is_spread_over(builder: &mut Builder, views: &[Id], mean: Id, centre: Id) -> bool {
    let found = rearranged(builder, views, mean);
    let expected = builder.expand(centre, &builder.shape(found));
    let strides = |id| super::strided(builder, id).map(|view| (view.offset, view.strides));
    strides(found).is_some_and(|found| Some(found) == strides(expected))
}

/// `factor · value`, where the factor doesn't vary along the summed axes.
struct Term {
    factor: Id,
    value: Id,
}

struct Splitter<'a> {
    builder: &'a mut Builder,
    axes: &'a [usize],
}

impl Splitter<'_> {
    /// `x` without its broadcast, if it doesn't vary along the summed axes.
    fn invariant(&mut self, x: Id) -> Option<Id> {
        if let Some(value) = self.builder[x].constant() {
            return Some(self.builder.constant_for(value, x));
        }
        let small = self.builder.unexpanded(x);
        self.axes.iter().all(|&axis| self.builder[small].shape[axis] == 1).then_some(small)
    }

    fn scaled(&mut self, mut terms: Vec<Term>, function: Binary, by: Id) -> Vec<Term> {
        terms
            .iter_mut()
            .for_each(|term| term.factor = self.builder.binary(function, term.factor, by, F32));
        terms
    }

    fn terms(&mut self, x: Id, depth: usize) -> Vec<Term> {
        let split = depth.checked_sub(1).and_then(|depth| self.split(x, depth));
        split.unwrap_or_else(|| vec![Term { factor: self.builder.constant_for(1.0, x), value: x }])
    }

    fn split(&mut self, x: Id, depth: usize) -> Option<Vec<Term>> {
        let node = self.builder[x].clone();
        let minus_one = self.builder.constant_for(-1.0, x);
        match (node.op, &node.inputs[..]) {
            (Op::Unary(Unary::Neg), &[a]) => {
                let terms = self.terms(a, depth);
                Some(self.scaled(terms, Binary::Mul, minus_one))
            }
            (Op::Binary(function @ (Binary::Mul | Binary::Div)), &[a, b]) => {
                let commuted = (function == Binary::Mul).then_some([b, a]);
                for [varying, other] in [[a, b]].into_iter().chain(commuted) {
                    if let Some(factor) = self.invariant(other) {
                        let terms = self.terms(varying, depth);
                        return Some(self.scaled(terms, function, factor));
                    }
                }
                commuted?;
                let [a, b] = [a, b].map(|factor| match self.terms(factor, depth) {
                    mut terms if terms.len() == 1 => terms.remove(0),
                    _ => self.terms(factor, 0).remove(0),
                });
                let factor = self.builder.binary(Binary::Mul, a.factor, b.factor, F32);
                let value = self.builder.binary(Binary::Mul, a.value, b.value, node.dtype);
                Some(vec![Term { factor, value }])
            }
            (Op::Binary(function @ (Binary::Add | Binary::Sub)), &[a, b]) => {
                let mut terms = self.terms(a, depth);
                let mut more = self.terms(b, depth);
                if function == Binary::Sub {
                    more = self.scaled(more, Binary::Mul, minus_one);
                }
                for term in more {
                    match terms.iter_mut().find(|known| known.value == term.value) {
                        Some(known) => {
                            known.factor =
                                self.builder.binary(Binary::Add, known.factor, term.factor, F32)
                        }
                        None => terms.push(term),
                    }
                }
                // Only a computed factor makes a sum wait. Splitting any other could only lose digits.
                let waits = |term: &Term| self.builder[term.factor].constant().is_none();
                (terms.len() <= MOST_TERMS && terms.iter().all(waits)).then_some(terms)
            }
            _ => None,
        }
    }
}
