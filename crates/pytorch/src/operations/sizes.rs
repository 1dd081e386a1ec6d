//! Python's arithmetic on the sizes of tensors, and on other numbers.

use super::{Body, Call, Operation};
use crate::value::{Kind, Number, require};

const fn number(
    names: &'static str,
    arguments: &'static str,
    body: fn(&Call) -> Number,
) -> Operation {
    Operation { names, arguments, body: Body::Number(body) }
}

const PAIR: &str = "a b";

pub const OPERATIONS: &[Operation] = &[
    number("sym_size", "self dim", |call| {
        let input = call.input();
        Number::Int(input.shape()[input.axis(call.get("dim"))] as i64)
    }),
    number("sym_numel", "self", |call| Number::Int(call.input().len() as i64)),
    number("item _local_scalar_dense", "self", item),
    number("_operator.add", PAIR, |call| of_pair(call, i64::checked_add, |a, b| a + b)),
    number("_operator.sub", PAIR, |call| of_pair(call, i64::checked_sub, |a, b| a - b)),
    number("_operator.mul", PAIR, |call| of_pair(call, i64::checked_mul, |a, b| a * b)),
    number("_operator.floordiv", PAIR, |call| of_pair(call, floor_divide, |a, b| (a / b).floor())),
    number("_operator.mod", PAIR, |call| {
        of_pair(call, |a, b| Some(a - b * floor_divide(a, b)?), |a, b| a - b * (a / b).floor())
    }),
    number("_operator.pow", PAIR, |call| {
        of_pair(call, |a, b| a.checked_pow(b.try_into().ok()?), f64::powf)
    }),
    number("_operator.truediv", PAIR, |call| Number::Float(first(call) / second(call))),
    number("_operator.neg", "a", |call| match call.get("a") {
        Number::Float(value) => Number::Float(-value),
        other => Number::Int(other.int().saturating_neg()),
    }),
    number("_operator.eq", PAIR, |call| Number::Bool(first(call) == second(call))),
    number("_operator.ne", PAIR, |call| Number::Bool(first(call) != second(call))),
    number("_operator.lt", PAIR, |call| Number::Bool(first(call) < second(call))),
    number("_operator.le", PAIR, |call| Number::Bool(first(call) <= second(call))),
    number("_operator.gt", PAIR, |call| Number::Bool(first(call) > second(call))),
    number("_operator.ge", PAIR, |call| Number::Bool(first(call) >= second(call))),
    number("_operator.and_", PAIR, |call| Number::Int(call.get::<i64>("a") & call.get::<i64>("b"))),
    number("_operator.or_", PAIR, |call| Number::Int(call.get::<i64>("a") | call.get::<i64>("b"))),
    number("torch.sym_not", "a", |call| Number::Bool(first(call) == 0.0)),
    number("torch.sym_max", PAIR, |call| of_pair(call, |a, b| Some(a.max(b)), f64::max)),
    number("torch.sym_min", PAIR, |call| of_pair(call, |a, b| Some(a.min(b)), f64::min)),
    number("torch.sym_ite", "b t f", |call| call.get(if call.get("b") { "t" } else { "f" })),
    number("torch.sym_float", "a", |call| Number::Float(first(call))),
    number("torch._sym_sqrt torch.sym_sqrt", "a", |call| Number::Float(first(call).sqrt())),
    number("torch.sym_int", "a", |call| Number::Int(first(call) as i64)),
    number("math.trunc", "x", |call| Number::Int(call.get::<f64>("x") as i64)),
    Operation {
        names: "_assert_scalar",
        arguments: "self assert_msg",
        body: Body::Check(|call| {
            require!(call.get("self"), "{}", call.get::<String>("assert_msg"))
        }),
    },
];

fn first(call: &Call) -> f64 {
    call.get("a")
}

fn second(call: &Call) -> f64 {
    call.get("b")
}

fn of_pair(
    call: &Call,
    of_ints: fn(i64, i64) -> Option<i64>,
    of_floats: fn(f64, f64) -> f64,
) -> Number {
    let (a, b): (Number, Number) = (call.get("a"), call.get("b"));
    let exact = (a.kind().max(b.kind()) != Kind::Float).then(|| of_ints(a.int(), b.int()));
    exact.flatten().map_or_else(|| Number::Float(of_floats(a.float(), b.float())), Number::Int)
}

fn floor_divide(a: i64, b: i64) -> Option<i64> {
    Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

/// It waits for the device, and so breaks a compiled step's graph.
fn item(call: &Call) -> Number {
    let input = call.input().reshape(&[]);
    let kind = input.kind();
    let data = input.into_data().unwrap_or_else(|error| nilas_core::internal::raise(error));
    match kind {
        Kind::Float => Number::Float(data.iter::<f64>().sum()),
        Kind::Int => Number::Int(data.iter::<i64>().sum()),
        Kind::Bool => Number::Bool(data.iter::<bool>().any(|value| value)),
    }
}
