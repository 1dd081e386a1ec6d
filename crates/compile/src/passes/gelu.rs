//! Finds GELU and its gradient. On a GPU, Burn takes the exact function forward and the slope of an
//! approximation backward. This gives both exactly, as PyTorch and Burn's CPU do.

use crate::graph::{Binary, Graph, Id, Unary};

pub(crate) fn raise_gelu(graph: &Graph) -> Graph {
    graph.rewrite(|builder, id, new_ids| {
        let shifted_erf = || {
            let erf = graph.beside_constant(id, Binary::Add, 1.0)?;
            graph.operand(erf, Unary::Call("erff")).map(|z| ("one_plus_erf", z))
        };
        let (function, x) =
            shifted_erf().or_else(|| Some(("slope_of_gelu", slope_at(graph, id)?)))?;
        Some(builder.unary(Unary::Call(function), new_ids[x], graph[id].dtype))
    })
}

/// The `x` of `t / 2 + ((c·x³ + d·x) · (1 − t²) + 1 / 2)`, where `t = tanh(a·x³ + b·x)`.
fn slope_at(graph: &Graph, id: Id) -> Option<Id> {
    let [half, rest] = graph.operands(id, Binary::Add)?;
    let tanh = graph.beside_constant(half, Binary::Mul, 0.5)?;
    let x = cubic_of(graph, graph.operand(tanh, Unary::Call("tanhf"))?, [0.0356774, 0.797885])?;
    let product = graph.beside_constant(rest, Binary::Add, 0.5)?;
    let [cubic, sech] = graph.operands(product, Binary::Mul)?;
    let square = graph.operand(graph.beside_constant(sech, Binary::Add, 1.0)?, Unary::Neg)?;
    let is_whole =
        graph.squared(square)? == tanh && cubic_of(graph, cubic, [0.0535161, 0.398942])? == x;
    is_whole.then_some(x)
}

/// The `x` of `a·x³ + b·x`.
fn cubic_of(graph: &Graph, id: Id, [a, b]: [f64; 2]) -> Option<Id> {
    let [cubic, linear] = graph.operands(id, Binary::Add)?;
    let x = graph.beside_constant(linear, Binary::Mul, b)?;
    let cube = graph.beside_constant(cubic, Binary::Mul, a)?;
    let [square, third] = graph.operands(cube, Binary::Mul)?;
    (third == x && graph.squared(square)? == x).then_some(x)
}
