//! The arguments of one operation, under the names that PyTorch's schema gives them.
//!
//! The archive leaves out an argument that has its default, so each translation supplies those.

use std::sync::Arc;

use burn::tensor::Device;
use nilas_core::Error;
use nilas_core::internal::raise;

use crate::value::{Kind, Number, Operand, Value, require};

/// An argument or a result.
#[derive(Clone, Debug, Default)]
#[allow(clippy::large_enum_variant)] // Most are tensors.
pub enum Item {
    #[default]
    None,
    Tensor(Value),
    Number(Number),
    Text(Arc<str>),
    List(Vec<Item>),
}

pub struct Call<'a> {
    pub arguments: Vec<(&'a str, Item)>,
    /// What PyTorch's first result holds. It follows from the promotion rules or a `dtype` argument.
    pub kind: Kind,
    /// It has no autodiff.
    pub device: &'a Device,
}

/// A type that an argument can be read as.
pub trait FromItem: Sized {
    fn from_item(item: &Item) -> Option<Self>;
}

impl Call<'_> {
    /// Gives `None` for an argument that is left out, or is Python's `None`.
    pub fn optional<T: FromItem>(&self, name: &str) -> Option<T> {
        let (_, item) = self.arguments.iter().find(|(own, _)| *own == name)?;
        if let Item::None = item {
            return None;
        }
        let value = T::from_item(item);
        require!(value.is_some(), "its argument {name} has a value that Nilas can't take");
        value
    }

    pub fn get<T: FromItem>(&self, name: &str) -> T {
        self.optional(name).unwrap_or_else(|| raise(Error::invalid(format!("it lacks {name}"))))
    }

    pub fn or<T: FromItem>(&self, name: &str, default: T) -> T {
        self.optional(name).unwrap_or(default)
    }

    pub fn has(&self, name: &str) -> bool {
        self.arguments.iter().any(|(own, item)| *own == name && !matches!(item, Item::None))
    }

    /// Tells whether an argument is this word. Unlike `get`, it doesn't fail if the argument is a number.
    pub fn is_text(&self, name: &str, word: &str) -> bool {
        self.arguments
            .iter()
            .any(|(own, item)| *own == name && matches!(item, Item::Text(text) if **text == *word))
    }

    pub fn tensor(&self, name: &str) -> Value {
        self.materialize(self.get(name))
    }

    /// The first argument, which schemas call `self` or `input`.
    pub fn input(&self) -> Value {
        self.tensor(self.arguments.first().map_or("self", |(name, _)| name))
    }

    pub fn operand(&self, name: &str) -> Operand {
        self.get(name)
    }

    pub fn materialize(&self, operand: Operand) -> Value {
        match operand {
            Operand::Tensor(value) => value,
            Operand::Number(number) => Value::full(&[], number, number.kind(), self.device),
        }
    }

    pub fn full(&self, shape: &[usize], number: impl Into<Number>) -> Value {
        Value::full(shape, number.into(), self.kind, self.device)
    }

    /// The axes of `input` that the argument names. They are all its axes if it names none.
    pub fn axes(&self, name: &str, input: &Value) -> Vec<usize> {
        match &self.or::<Vec<i64>>(name, Vec::new())[..] {
            [] => (0..input.rank()).collect(),
            axes => axes.iter().map(|&axis| input.axis(axis)).collect(),
        }
    }

    /// A setting for each of `N` spatial axes, which may be given once for all.
    pub fn per_axis<const N: usize>(&self, name: &str, default: [usize; N]) -> [usize; N] {
        match self.or::<Vec<usize>>(name, Vec::new())[..] {
            [] => default,
            [all] => [all; N],
            ref each => each.try_into().unwrap_or_else(|_| {
                raise(Error::invalid(format!("its {name} is {each:?}, for {N} axes")))
            }),
        }
    }
}

impl FromItem for Value {
    fn from_item(item: &Item) -> Option<Self> {
        if let Item::Tensor(value) = item { Some(value.clone()) } else { None }
    }
}

impl FromItem for Number {
    fn from_item(item: &Item) -> Option<Self> {
        if let Item::Number(number) = item { Some(*number) } else { None }
    }
}

impl FromItem for Operand {
    fn from_item(item: &Item) -> Option<Self> {
        Value::from_item(item).map(Self::Tensor).or(Number::from_item(item).map(Self::Number))
    }
}

impl FromItem for f64 {
    fn from_item(item: &Item) -> Option<Self> {
        Number::from_item(item).map(Number::float)
    }
}

impl FromItem for i64 {
    fn from_item(item: &Item) -> Option<Self> {
        Number::from_item(item).filter(|number| number.kind() != Kind::Float).map(Number::int)
    }
}

impl FromItem for usize {
    fn from_item(item: &Item) -> Option<Self> {
        i64::from_item(item)?.try_into().ok()
    }
}

impl FromItem for bool {
    fn from_item(item: &Item) -> Option<Self> {
        Some(i64::from_item(item)? != 0)
    }
}

impl FromItem for String {
    fn from_item(item: &Item) -> Option<Self> {
        if let Item::Text(text) = item { Some(text.to_string()) } else { None }
    }
}

impl<T: FromItem> FromItem for Option<T> {
    fn from_item(item: &Item) -> Option<Self> {
        if let Item::None = item { Some(None) } else { T::from_item(item).map(Some) }
    }
}

/// Overloads of one operation take one axis or several, so a single item is a list of one.
impl<T: FromItem> FromItem for Vec<T> {
    fn from_item(item: &Item) -> Option<Self> {
        match item {
            Item::List(items) => items.iter().map(T::from_item).collect(),
            _ => Some(vec![T::from_item(item)?]),
        }
    }
}
