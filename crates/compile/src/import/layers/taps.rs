//! Layers in which each output combines a few inputs, called its taps. The gradient of such a layer is
//! another one, so it gathers too, and needs no atomic additions.

use burn_std::DType::I32;

use super::term::{Term, fold, with_len};
use crate::graph::{MOST_ELEMENTS, Reduction, Stride};

/// A table's taps are written out in the kernel, up to this many. More become a reduction.
const MOST_WRITTEN_OUT: usize = 16;

/// One stage of such a layer. It works along one axis, or along all at once.
pub(super) trait Taps<'a> {
    /// What the taps see of `x`. A tap that has no input sees the `filler`.
    fn read(&self, x: Term<'a>, filler: f64) -> Vec<Term<'a>>;

    /// Lines up a value of the outputs' shape with what [`read`](Self::read) gives.
    fn spread(&self, y: Term<'a>) -> Term<'a> {
        y
    }

    /// Reduces over the taps. The `terms` are pointwise functions of what [`read`](Self::read) gave.
    fn combine(&self, reduction: Reduction, terms: Vec<Term<'a>>) -> Term<'a> {
        fold_taps(reduction, terms)
    }

    fn sum(&self, x: Term<'a>) -> Term<'a> {
        self.combine(Reduction::Sum, self.read(x, 0.0))
    }

    /// Prepares this stage's result for the next stage, which reads each value several times.
    fn hand_on(&self, y: Term<'a>) -> Term<'a> {
        y
    }
}

fn fold_taps(reduction: Reduction, terms: Vec<Term>) -> Term {
    fold(reduction.combine().expect("taps are summed or compared"), terms)
}

pub(super) type Stages<'a> = Vec<Box<dyn Taps<'a> + 'a>>;

/// Applies `step` at each stage. Its last argument tells whether the stage is the last.
pub(super) fn through<'a, const N: usize>(
    stages: &Stages<'a>,
    mut values: [Term<'a>; N],
    step: impl Fn(&dyn Taps<'a>, [Term<'a>; N], bool) -> [Term<'a>; N],
) -> [Term<'a>; N] {
    for (place, stage) in stages.iter().enumerate() {
        let is_last = place + 1 == stages.len();
        values = step(&**stage, values, is_last);
        if !is_last {
            values = values.map(|value| stage.hand_on(value));
        }
    }
    values
}

pub(super) fn sum_through<'a>(stages: &Stages<'a>, x: Term<'a>) -> Term<'a> {
    through(stages, [x], |stage, [x], _| [stage.sum(x)])[0]
}

/// Makes a stage for each spatial axis whose length changes. The one that shrinks most comes first,
/// so that the results between the stages are small. `stage` gets a table's `axis` and `lines`.
pub(super) fn for_changed_axes<'a>(
    [from, to]: [&[usize]; 2],
    stage: impl Fn(usize, usize) -> Table<'a>,
) -> Stages<'a> {
    let mut axes: Vec<_> = (2..from.len()).filter(|&axis| from[axis] != to[axis]).collect();
    axes.sort_by(|&a, &b| (to[a] * from[b]).cmp(&(to[b] * from[a])));
    axes.into_iter().map(|axis| Box::new(stage(axis, most_lines([from, to], axis))) as _).collect()
}

/// The most lines along an axis that a value can have, between a layer's input and its output.
pub(super) fn most_lines([from, to]: [&[usize]; 2], axis: usize) -> usize {
    (0..from.len()).filter(|&other| other != axis).map(|other| from[other].max(to[other])).product()
}

/// Taps along one axis, listed in small matrices with a row for each output and a column for each tap.
/// The matrices are stored, so no kernel computes a coordinate for each pixel.
pub(super) struct Table<'a> {
    pub axis: usize,
    /// How many lines along the axis the table is applied to, at most. [`most_lines`] gives that.
    pub lines: usize,
    /// The position of each tap's input.
    pub sources: Term<'a>,
    /// Which taps have an input, unless all do.
    pub is_present: Option<Term<'a>>,
    /// What a sum multiplies each tap by, unless that is 1.
    pub weights: Option<Term<'a>>,
}

impl<'a> Table<'a> {
    fn taps(&self) -> usize {
        self.sources.shape()[1]
    }

    /// A reduction needs one node that holds all taps, and that must not exceed the limit on a node's size.
    fn is_written_out(&self) -> bool {
        self.taps() <= MOST_WRITTEN_OUT || self.lines * self.sources.len() > MOST_ELEMENTS
    }

    /// Lays each column of a matrix along the axis, or else the whole matrix at once.
    fn columns(&self, matrix: Term<'a>, rank: usize) -> Vec<Term<'a>> {
        let matrix = matrix.expand(&self.sources.shape());
        if !self.is_written_out() {
            return vec![matrix.stored(&[0, 1]).along([self.axis, rank])];
        }
        let matrix = matrix.stored(&[1, 0]);
        (0..self.taps()).map(|tap| matrix.at(1, tap).along([self.axis, rank])).collect()
    }
}

impl<'a> Taps<'a> for Table<'a> {
    fn read(&self, x: Term<'a>, filler: f64) -> Vec<Term<'a>> {
        let sources = match self.is_present {
            Some(is_present) => self.sources.only_if(is_present, -1.0),
            None => self.sources,
        };
        let read = |sources: Term<'a>| match self.is_present {
            Some(_) => x.gather(self.axis, sources).unless(sources.is_below(0), filler),
            None => x.gather(self.axis, sources),
        };
        self.columns(sources.cast(I32), x.shape().len()).into_iter().map(read).collect()
    }

    fn spread(&self, y: Term<'a>) -> Term<'a> {
        let repeats = if self.is_written_out() { 1 } else { self.taps() };
        y.strided(self.axis, Stride { repeats, ..Stride::WHOLE }, repeats * y.shape()[self.axis])
    }

    fn combine(&self, reduction: Reduction, terms: Vec<Term<'a>>) -> Term<'a> {
        if self.is_written_out() {
            return fold_taps(reduction, terms);
        }
        let shape = with_len(&terms[0].shape(), self.axis, self.sources.shape()[0]);
        let mut split = shape.clone();
        split.insert(self.axis + 1, self.taps());
        terms[0].reshape(&split).reduce(reduction, &[self.axis + 1]).reshape(&shape)
    }

    fn sum(&self, x: Term<'a>) -> Term<'a> {
        let mut terms = self.read(x, 0.0);
        if let Some(weights) = self.weights {
            let weights = self.columns(weights, x.shape().len());
            terms = terms.into_iter().zip(weights).map(|(term, weight)| term * weight).collect();
        }
        self.combine(Reduction::Sum, terms)
    }

    /// Two taps are cheaper to read again than to store, and a reduction is stored anyway.
    fn hand_on(&self, y: Term<'a>) -> Term<'a> {
        if self.taps() <= 2 || !self.is_written_out() {
            return y;
        }
        // Convolutions keep the channels last, so the stages around them do too.
        let channels_last: Vec<_> = [0].into_iter().chain(2..y.shape().len()).chain([1]).collect();
        y.stored(&channels_last)
    }
}
