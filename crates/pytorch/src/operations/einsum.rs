//! Einstein summation, as batched matrix products from left to right.

use super::products::matmul;
use super::views::View;
use super::{Call, Operation, tensor};
use crate::value::{Value, require};

pub const OPERATIONS: &[Operation] = &[tensor("einsum", "equation tensors path", einsum)];

/// A letter's code, or for an axis of the ellipsis, minus its distance from the ellipsis's end.
type Label = i64;

struct Term {
    value: Value,
    labels: Vec<Label>,
}

fn einsum(call: &Call) -> Value {
    let equation: String = call.get::<String>("equation").split_whitespace().collect();
    let (inputs, output) =
        equation.split_once("->").map_or((&equation[..], None), |(a, b)| (a, Some(b)));
    let values: Vec<Value> = call.get("tensors");
    require!(inputs.split(',').count() == values.len(), "{equation} has other operands");
    let term = |(text, value): (&str, Value)| {
        let letters = text.replace("...", "").len();
        Term { labels: labels(text, value.rank().saturating_sub(letters)), value }
    };
    let terms: Vec<_> = inputs.split(',').zip(values).map(term).collect();
    let all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    let output = match output {
        Some(text) => labels(text, all.iter().min().map_or(0, |&least| (-least).max(0) as usize)),
        None => implicit_output(&all),
    };
    let mut terms: Vec<_> = terms.into_iter().map(Term::without_repeats).collect();
    let mut result = terms.remove(0);
    while !terms.is_empty() {
        let next = terms.remove(0);
        let later = terms.iter().flat_map(|term| &term.labels);
        result = result.times(next, &later.chain(&output).copied().collect::<Vec<_>>());
    }
    result.summed_to(&output).in_order(&output)
}

fn labels(text: &str, ellipsis_len: usize) -> Vec<Label> {
    let letters = |text: &str| text.bytes().map(Label::from).collect::<Vec<_>>();
    match text.split_once("...") {
        Some((before, after)) => {
            [letters(before), (-(ellipsis_len as i64)..0).collect(), letters(after)].concat()
        }
        None => letters(text),
    }
}

/// The ellipsis, and then the letters that occur once in their alphabetical order.
fn implicit_output(all: &[Label]) -> Vec<Label> {
    let is_kept = |label: &Label| *label < 0 || all.iter().filter(|own| *own == label).count() == 1;
    let mut output: Vec<_> = all.iter().copied().filter(is_kept).collect();
    output.sort_unstable();
    output.dedup();
    output
}

impl Term {
    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn len(&self, label: Label) -> usize {
        self.axis(label).map_or(1, |axis| self.value.shape()[axis])
    }

    /// A label that occurs twice in one operand stands for a diagonal.
    fn without_repeats(mut self) -> Self {
        let repeat = |second: usize| {
            Some([self.axis(self.labels[second]).filter(|&first| first < second)?, second])
        };
        let Some(axes @ [first, second]) = (0..self.labels.len()).find_map(repeat) else {
            return self;
        };
        self.value = View::Diagonal { axes, offset: 0 }.read(self.value);
        self.labels.remove(second);
        let label = self.labels.remove(first);
        self.labels.push(label);
        self.without_repeats()
    }

    fn summed_to(self, kept: &[Label]) -> Self {
        let axes: Vec<_> =
            (0..self.labels.len()).filter(|&axis| !kept.contains(&self.labels[axis])).collect();
        let labels = self.labels.into_iter().filter(|label| kept.contains(label)).collect();
        Self { value: self.value.sum(&axes).squeeze(&axes), labels }
    }

    fn in_order(self, order: &[Label]) -> Value {
        let axes: Vec<_> = order.iter().filter_map(|&label| self.axis(label)).collect();
        self.value.permute(&axes)
    }

    /// Multiplies two terms, and sums over every label that isn't `kept`.
    fn times(self, other: Self, kept: &[Label]) -> Self {
        let left = self.summed_to(&[kept, &other.labels].concat());
        let right = other.summed_to(&[kept, &left.labels].concat());
        let (shared, rows): (Vec<_>, Vec<_>) =
            left.labels.iter().partition(|&&own| right.axis(own).is_some());
        let (batch, summed): (Vec<_>, Vec<_>) = shared.iter().partition(|own| kept.contains(own));
        let columns: Vec<_> =
            right.labels.iter().copied().filter(|own| !shared.contains(own)).collect();
        let lens = |labels: &[Label]| -> Vec<usize> {
            labels.iter().map(|&label| left.len(label).max(right.len(label))).collect()
        };
        let matrices = |term: &Self, rows: &[Label], columns: &[Label]| {
            let order = [&batch, rows, columns].concat();
            let term = Self { value: term.value.clone(), labels: term.labels.clone() };
            let sides = [rows, columns].map(|side| lens(side).iter().product());
            term.in_order(&order)
                .expand(&lens(&order))
                .reshape(&[&lens(&batch)[..], &sides].concat())
        };
        let (a, b) = (matrices(&left, &rows, &summed), matrices(&right, &summed, &columns));
        // With nothing to sum, a product would round its factors under autocast for no gain.
        let product = if summed.is_empty() { a * b } else { matmul(a, b) };
        let labels = [&batch[..], &rows, &columns].concat();
        Self { value: product.reshape(&lens(&labels)), labels }
    }
}
