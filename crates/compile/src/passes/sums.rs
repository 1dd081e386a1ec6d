//! Rewrites sums so that they wait for no other sum of the same data, and so share one pass over it.
//!
//! No factor is ever moved out of a sum. The factor is often what keeps the terms in range, as in
//! `Σ(x / max)²`.

use burn_std::DType;

use crate::graph::{Binary, Builder, Graph, Id, Op, Reduction, Unary, is_half, with_f32_range};

pub(crate) fn simplify_sums(graph: &Graph) -> Graph {
    /// How many additions deep a sum's terms are looked for.
    const DEPTH: usize = 4;
    let users = graph.users();
    graph.rewrite(|builder, id, new_ids| {
        let Op::Reduce(Reduction::Sum, axes) = &graph[id].op else { return None };
        let operand = graph[id].inputs[0];
        let x = new_ids[operand];
        if graph[id].dtype != DType::F32 {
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
        let terms = without_centered_terms(builder, x, axes, DEPTH)?;
        Some(builder.reduce(Reduction::Sum, terms, axes))
    })
}

/// A sum of matrix products over the whole batch is one product with a longer inner axis.
pub(super) fn sum_of_products(builder: &mut Builder, x: Id, shape: &[usize]) -> Option<Id> {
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
    let sum = builder.add(product.op.clone(), &inputs, matrix, with_f32_range(product.dtype));
    Some(builder.reshape(sum, shape))
}

/// `Σ(x − mean)²` as one reduction, which needn't wait for the mean. That pays for half-precision
/// data that is too long for a cache.
fn sum_of_squared_deviations(builder: &mut Builder, square: Id, axes: &[usize]) -> Option<Id> {
    const LEAST_COUNT: usize = 4096;
    let (views, inner) = rearrangements(builder, square);
    let deviation = builder.squared(inner)?;
    let x = centered(builder, deviation, &views, axes)?;
    if count(builder, x, axes) < LEAST_COUNT || !is_half(builder[x].dtype) {
        return None;
    }
    let mut shape = builder.shape(x);
    axes.iter().for_each(|&axis| shape[axis] = 1);
    let op = Op::Reduce(Reduction::SquaredDeviations, axes.to_vec());
    Some(builder.add(op, &[x], &shape, DType::F32))
}

/// `x` without its addends of the form `k · (y − mean y)`, whose sum along the `axes` is 0. `None` if
/// it has no others. A norm's gradient has such addends, and their `k` comes from another sum.
fn without_centered_terms(
    builder: &mut Builder,
    x: Id,
    axes: &[usize],
    depth: usize,
) -> Option<Id> {
    let node = builder[x].clone();
    match (&node.op, &node.inputs[..]) {
        (Op::Unary(Unary::Neg), &[a]) if depth > 0 => {
            let a = without_centered_terms(builder, a, axes, depth - 1)?;
            Some(builder.add(node.op, &[a], &node.shape, node.dtype))
        }
        (Op::Binary(Binary::Add), &[a, b]) if depth > 0 => {
            match [a, b].map(|term| without_centered_terms(builder, term, axes, depth - 1)) {
                [Some(a), Some(b)] => Some(builder.add(node.op, &[a, b], &node.shape, node.dtype)),
                [a, b] => a.or(b),
            }
        }
        (Op::Binary(Binary::Mul), &[a, b]) => {
            let vanishes = [[a, b], [b, a]].into_iter().any(|[factor, deviation]| {
                count(builder, builder.unexpanded(factor), axes) == 1
                    && centered(builder, deviation, &[], axes).is_some()
            });
            if vanishes { None } else { Some(x) }
        }
        _ => Some(x),
    }
}

/// How many values of `x` a reduction along the `axes` combines.
fn count(graph: &Graph, x: Id, axes: &[usize]) -> usize {
    axes.iter().map(|&axis| graph[x].shape[axis]).product()
}

/// The `x` of `x − mean x` under the `views`, if the mean is then along exactly the `axes`.
fn centered(builder: &mut Builder, deviation: Id, views: &[Id], axes: &[usize]) -> Option<Id> {
    let [x, spread_mean] = builder.operands(deviation, Binary::Sub)?;
    let mean = builder.base(spread_mean);
    let [sum, divisor] = builder.operands(mean, Binary::Div)?;
    let x = rearranged(builder, views, x);
    let is_mean = builder[divisor].constant() == Some(count(builder, x, axes) as f64)
        && builder.reduce(Reduction::Sum, x, axes) == sum
        && is_spread_over(builder, views, spread_mean, mean);
    is_mean.then_some(x)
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
    views.iter().fold(x, |x, &view| builder.copy_onto(&builder[view].clone(), x))
}

/// Whether `spread`, under the `views`, shows each value of `mean` along that value's own line.
fn is_spread_over(builder: &mut Builder, views: &[Id], spread: Id, mean: Id) -> bool {
    let found = rearranged(builder, views, spread);
    let expected = builder.expand(mean, &builder.shape(found));
    let strides = |id| super::strided(builder, id).map(|view| (view.offset, view.strides));
    strides(found).is_some_and(|found| Some(found) == strides(expected))
}
