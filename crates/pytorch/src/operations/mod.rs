//! The translations of PyTorch's operations to Burn's. Each family has a file, with its part of the table.

mod activations;
mod arithmetic;
mod attention;
mod call;
mod convolutions;
mod creation;
mod einsum;
mod indexing;
mod losses;
mod norms;
mod pooling;
mod products;
mod rearranging;
mod recurrent;
mod reductions;
mod resizing;
mod sizes;
mod sorting;
mod unary;
mod views;

use nilas_core::internal::raise;
use nilas_kernels::cpu::Outcome;

use crate::value::{Number, Value};
pub use call::{Call, Item};
pub use products::IS_TRANSPOSED;
pub use views::View;

const FAMILIES: [&[Operation]; 19] = [
    activations::OPERATIONS,
    arithmetic::OPERATIONS,
    attention::OPERATIONS,
    convolutions::OPERATIONS,
    creation::OPERATIONS,
    einsum::OPERATIONS,
    indexing::OPERATIONS,
    losses::OPERATIONS,
    norms::OPERATIONS,
    pooling::OPERATIONS,
    products::OPERATIONS,
    rearranging::OPERATIONS,
    recurrent::OPERATIONS,
    reductions::OPERATIONS,
    resizing::OPERATIONS,
    sizes::OPERATIONS,
    sorting::OPERATIONS,
    unary::OPERATIONS,
    views::OPERATIONS,
];

/// These arguments change no result.
const IGNORED_ARGUMENTS: &str = "cudnn_enable cudnn_enabled device implicit layout memory_format non_blocking pin_memory sparse_grad";

pub struct Operation {
    /// The names that it goes by, without their overloads and separated by spaces.
    names: &'static str,
    /// The arguments that the body takes into account, in any overload. A node with another one is
    /// unsupported, so that no option is ever ignored.
    arguments: &'static str,
    pub body: Body,
}

#[derive(Clone, Copy)]
pub enum Body {
    Tensor(fn(&Call) -> Value),
    Tensors(fn(&Call) -> Vec<Value>),
    Number(fn(&Call) -> Number),
    /// The results share the first argument's memory, so writing to one changes that argument.
    Views(fn(&Call) -> Vec<View>),
    /// It has no result, and raises an error if its condition is false.
    Check(fn(&Call)),
}

impl Operation {
    pub fn find(name: &str) -> Option<&'static Self> {
        FAMILIES.into_iter().flatten().find(|operation| is_listed(name, operation.names))
    }

    pub fn takes(&self, argument: &str) -> bool {
        is_listed(argument, self.arguments) || is_listed(argument, IGNORED_ARGUMENTS)
    }
}

/// Whether `name` is one of the words of `list`.
pub fn is_listed(name: &str, list: &str) -> bool {
    list.split_whitespace().any(|own| own == name)
}

const fn tensor(
    names: &'static str,
    arguments: &'static str,
    body: fn(&Call) -> Value,
) -> Operation {
    Operation { names, arguments, body: Body::Tensor(body) }
}

const fn tensors(
    names: &'static str,
    arguments: &'static str,
    body: fn(&Call) -> Vec<Value>,
) -> Operation {
    Operation { names, arguments, body: Body::Tensors(body) }
}

/// The result of one of Nilas's CPU kernels, if it applies to these tensors.
fn on_cpu(outcome: Outcome) -> Option<Value> {
    Some(Value::from_any(outcome?.unwrap_or_else(|error| raise(error.into()))))
}
