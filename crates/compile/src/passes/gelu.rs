//! Finds GELU and its gradient. On a GPU, Burn takes the exact function forward and the slope of an
//! approximation backward. This gives both exactly, as PyTorch and Burn's CPU do.

use crate::graph::{Binary, Graph, Id, Op, Unary};

pub(crate) fn raise_gelu(graph: &Graph) -> Graph {
    graph.rewrite(|builder, id, new_ids| {
        let shifted_erf = || {
            let erf = with_constant(graph, id, Binary::Add, 1.0)?;
            under(graph, erf, Unary::Call("erff")).map(|z| ("one_plus_erf", z))
        };
        let (function, x) =
            shifted_erf().or_else(|| Some(("slope_of_gelu", slope_at(graph, id)?)))?;
        Some(builder.unary(Unary::Call(function), new_ids[x], graph[id].dtype))
    })
}

/// The `x` of `t / 2 + ((c·x³ + d·x) · (1 − t²) + 1 / 2)`, where `t = tanh(a·x³ + b·x)`.
fn slope_at(graph: &Graph, id: Id) -> Option<Id> {
    let [half, rest] = operands(graph, id, Binary::Add)?;
    let tanh = with_constant(graph, half, Binary::Mul, 0.5)?;
    let x = cubic_of(graph, under(graph, tanh, Unary::Call("tanhf"))?, [0.0356774, 0.797885])?;
    let [cubic, sech] =
        operands(graph, with_constant(graph, rest, Binary::Add, 0.5)?, Binary::Mul)?;
    let square = under(graph, with_constant(graph, sech, Binary::Add, 1.0)?, Unary::Neg)?;
    let is_whole = operands(graph, square, Binary::Mul)? == [tanh; 2]
        && cubic_of(graph, cubic, [0.0535161, 0.398942])? == x;
    is_whole.then_some(x)
}

/// The `x` of `a·x³ + b·x`.
fn cubic_of(graph: &Graph, id: Id, [a, b]: [f64; 2]) -> Option<Id> {
    let [cubic, linear] = operands(graph, id, Binary::Add)?;
    let x = with_constant(graph, linear, Binary::Mul, b)?;
    let [square, third] =
        operands(graph, with_constant(graph, cubic, Binary::Mul, a)?, Binary::Mul)?;
    (third == x && operands(graph, square, Binary::Mul)? == [x; 2]).then_some(x)
}

fn under(graph: &Graph, id: Id, function: Unary) -> Option<Id> {
    (graph[id].op == Op::Unary(function)).then(|| graph[id].inputs[0])
}

fn operands(graph: &Graph, id: Id, function: Binary) -> Option<[Id; 2]> {
    (graph[id].op == Op::Binary(function)).then(|| [0, 1].map(|side| graph[id].inputs[side]))
}

/// The first operand, if the second is this constant.
fn with_constant(graph: &Graph, id: Id, function: Binary, constant: f64) -> Option<Id> {
    let [x, other] = operands(graph, id, function)?;
    (graph[other].constant()? as f32 == constant as f32).then_some(x)
}
