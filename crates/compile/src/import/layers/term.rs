//! Nodes with operators and methods, so that a layer's formula reads like tensor code.

use std::cell::RefCell;
use std::ops::DerefMut;

use burn_ir::TensorIr;
use burn_std::DType::{self, F32};

use crate::graph::{Binary, Builder, Id, Op, Reduction, Stride, Unary};
use crate::import::Importer;

/// Lets many terms share the importer that they add their nodes to.
#[derive(Clone, Copy)]
pub(super) struct Composer<'a>(pub &'a RefCell<dyn DerefMut<Target = Importer> + 'a>);

/// A node. Arithmetic on floats gives an `f32`, which the autocast pass may narrow.
#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
    pub composer: Composer<'a>,
    pub id: Id,
}

impl<'a> Composer<'a> {
    pub fn import(self, make: impl FnOnce(&mut Importer) -> Id) -> Term<'a> {
        Term { composer: self, id: make(&mut self.0.borrow_mut()) }
    }

    pub fn build(self, make: impl FnOnce(&mut Builder) -> Id) -> Term<'a> {
        self.import(|importer| make(&mut importer.builder))
    }

    pub fn value(self, tensor: &TensorIr) -> Term<'a> {
        self.import(|importer| importer.value(tensor))
    }

    pub fn constant(self, value: f64, shape: &[usize], dtype: DType) -> Term<'a> {
        self.build(|builder| builder.constant(value, shape, dtype))
    }

    /// Counts up to `len` along one of `rank` axes. The others have a length of 1.
    pub fn count(self, len: usize, [axis, rank]: [usize; 2], dtype: DType) -> Term<'a> {
        self.build(|builder| builder.iota(axis, &with_len(&vec![1; rank], axis, len), dtype))
    }

    pub fn add(self, op: Op, inputs: &[Term], shape: &[usize], dtype: DType) -> Term<'a> {
        let inputs: Vec<_> = inputs.iter().map(|input| input.id).collect();
        self.build(|builder| builder.add(op, &inputs, shape, dtype))
    }
}

/// The `shape` with another length along one axis.
pub(super) fn with_len(shape: &[usize], axis: usize, len: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[axis] = len;
    shape
}

/// A term, or a number that takes the type of the term beside it.
pub(super) trait Operand<'a>: Copy {
    fn beside(self, other: Term<'a>) -> Term<'a>;
}

impl<'a> Operand<'a> for Term<'a> {
    fn beside(self, _: Term<'a>) -> Self {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn beside(self, other: Term<'a>) -> Term<'a> {
        other.map(|builder, other| builder.constant_for(self, other))
    }
}

impl<'a> Operand<'a> for usize {
    fn beside(self, other: Term<'a>) -> Term<'a> {
        (self as f64).beside(other)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $function:ident),*) => {$(
        impl<'a, T: Operand<'a>> std::ops::$name<T> for Term<'a> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(Binary::$function, other)
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or);

impl std::ops::Neg for Term<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl std::ops::Not for Term<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}

impl<'a> Term<'a> {
    fn map(self, make: impl FnOnce(&mut Builder, Id) -> Id) -> Self {
        self.composer.build(|builder| make(builder, self.id))
    }

    pub fn shape(self) -> Vec<usize> {
        self.composer.0.borrow().builder.shape(self.id)
    }

    pub fn len(self) -> usize {
        self.shape().iter().product()
    }

    /// The type of what is computed from it.
    pub fn dtype(self) -> DType {
        let dtype = self.composer.0.borrow().builder[self.id].dtype;
        if dtype.is_float() { F32 } else { dtype }
    }

    pub fn unary(self, function: Unary) -> Self {
        let is_test = matches!(function, Unary::IsNan | Unary::IsInf);
        let dtype = if is_test { Builder::BOOL } else { self.dtype() };
        self.map(|builder, x| builder.unary(function, x, dtype))
    }

    /// Applies the function of this name in CUDA's library.
    pub fn call(self, name: &'static str) -> Self {
        self.unary(Unary::Call(name))
    }

    pub fn binary(self, function: Binary, other: impl Operand<'a>) -> Self {
        let is_test = matches!(function, Binary::Equal | Binary::Less | Binary::LessOrEqual);
        let dtype = if is_test { Builder::BOOL } else { self.dtype() };
        let other = other.beside(self);
        self.map(|builder, x| builder.binary(function, x, other.id, dtype))
    }

    pub fn min(self, other: impl Operand<'a>) -> Self {
        self.binary(Binary::Min, other)
    }

    pub fn max(self, other: impl Operand<'a>) -> Self {
        self.binary(Binary::Max, other)
    }

    pub fn equals(self, other: impl Operand<'a>) -> Self {
        self.binary(Binary::Equal, other)
    }

    pub fn is_below(self, other: impl Operand<'a>) -> Self {
        self.binary(Binary::Less, other)
    }

    pub fn is_above(self, other: impl Operand<'a>) -> Self {
        other.beside(self).is_below(self)
    }

    /// Whether this whole number is an index into `len` values.
    pub fn is_index_of(self, len: usize) -> Self {
        self.is_above(-1.0) & self.is_below(len)
    }

    /// It is this term where the `condition` holds, and `otherwise` elsewhere.
    pub fn only_if(self, condition: Self, otherwise: impl Operand<'a>) -> Self {
        let (otherwise, dtype) = (otherwise.beside(self), self.dtype());
        self.map(|builder, x| builder.choose(condition.id, x, otherwise.id, dtype))
    }

    /// It is this term, except that it is `instead` where the `condition` holds.
    pub fn unless(self, condition: Self, instead: impl Operand<'a>) -> Self {
        instead.beside(self).only_if(condition, self)
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.map(|builder, x| builder.cast(x, dtype))
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        self.map(|builder, x| builder.reshape(x, shape))
    }

    /// Lays all of its values along one of `rank` axes.
    pub fn along(self, [axis, rank]: [usize; 2]) -> Self {
        self.reshape(&with_len(&vec![1; rank], axis, self.len()))
    }

    pub fn permute(self, axes: &[usize]) -> Self {
        self.map(|builder, x| builder.permute(x, axes))
    }

    pub fn transpose(self) -> Self {
        self.map(Builder::transpose)
    }

    pub fn expand(self, shape: &[usize]) -> Self {
        self.map(|builder, x| builder.expand(x, shape))
    }

    pub fn window(self, strides: &[Stride], shape: &[usize]) -> Self {
        self.map(|builder, x| builder.window(x, strides, shape))
    }

    /// A window along one axis.
    pub fn strided(self, axis: usize, stride: Stride, len: usize) -> Self {
        let shape = with_len(&self.shape(), axis, len);
        let mut strides = vec![Stride::WHOLE; shape.len()];
        strides[axis] = stride;
        self.window(&strides, &shape)
    }

    /// One position along the axis, which keeps a length of 1.
    pub fn at(self, axis: usize, position: usize) -> Self {
        self.strided(axis, Stride::new(position, 1), 1)
    }

    pub fn pad(self, padding: &[(usize, usize)], filler: f64) -> Self {
        self.map(|builder, x| builder.pad(x, padding, filler))
    }

    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        self.map(|builder, x| builder.reduce(reduction, x, axes))
    }

    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Sum, axes)
    }

    /// The `positions` are broadcast along the other axes.
    pub fn gather(self, axis: usize, positions: Self) -> Self {
        let shape = with_len(&self.shape(), axis, positions.shape()[axis]);
        self.composer.add(Op::Gather(axis), &[self, positions.expand(&shape)], &shape, self.dtype())
    }

    /// Adds the rows of the matrix `addends` to this table, at the row `numbers`.
    pub fn add_rows(self, numbers: Self, addends: Self) -> Self {
        self.composer.add(Op::AddRows, &[self, numbers.along([0, 1]), addends], &self.shape(), F32)
    }

    pub fn matmul(self, other: Self, dtype: DType) -> Self {
        self.composer.import(|importer| importer.matmul(self.id, other.id, dtype))
    }

    /// Has it written to memory, with its axes in this order, so that its readers don't compute it again.
    pub fn stored(self, order: &[usize]) -> Self {
        let ordered = self.permute(order);
        let stored = self.composer.add(Op::Store, &[ordered], &ordered.shape(), self.dtype());
        stored.map(|builder, x| builder.unpermute(x, order))
    }
}

/// Combines the terms from left to right. There must be at least one.
pub(super) fn fold<'a>(function: Binary, terms: impl IntoIterator<Item = Term<'a>>) -> Term<'a> {
    terms.into_iter().reduce(|all, term| all.binary(function, term)).expect("there is a term")
}
