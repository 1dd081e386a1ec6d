//! `interpolate` and its gradient, one axis at a time.

use std::f64::consts::PI;
use std::ops::RangeInclusive;

use burn_ir::{InterpolateModeIr as Mode, InterpolateOptionsIr};
use burn_std::DType::{F32, I32, I64};

use super::taps::{Table, for_changed_axes, sum_through};
use super::term::{Composer, Term};
use crate::graph::{Reduction, Stride, Unary};

pub(super) fn resize<'a>(x: Term<'a>, shape: &[usize], options: &InterpolateOptionsIr) -> Term<'a> {
    let from = x.shape();
    if only_repeats([&from, shape], options) {
        return repeat_values(x, shape);
    }
    let table = |axis: usize, lines| {
        let line = Line::new([from[axis], shape[axis]], options);
        line.table([axis, lines], x.composer.count(line.outputs, [0, 2], I64))
    };
    sum_through(&for_changed_axes([&from, shape], table), x)
}

/// `shape` is that of the forward pass's input.
pub(super) fn resize_gradient<'a>(
    gradient: Term<'a>,
    shape: &[usize],
    options: &InterpolateOptionsIr,
) -> Term<'a> {
    let resized = gradient.shape();
    if only_repeats([shape, &resized], options) {
        return block_sums(gradient, shape);
    }
    let table = |axis: usize, lines| {
        let line = Line::new([shape[axis], resized[axis]], options);
        line.transposed_table([axis, lines], gradient.composer)
    };
    sum_through(&for_changed_axes([&resized, shape], table), gradient)
}

/// Such a resizing is a view, which the pass `upsampling` can fold into a convolution.
fn only_repeats([from, to]: [&[usize]; 2], options: &InterpolateOptionsIr) -> bool {
    let repeats = |(&from, &to): (&usize, &usize)| {
        to.is_multiple_of(from) && Line::new([from, to], options).early_ties.is_empty()
    };
    matches!(options.mode, Mode::Nearest | Mode::NearestExact) && from.iter().zip(to).all(repeats)
}

/// Shows each value several times along each axis. The `shape` must be a whole multiple of `x`'s.
pub(super) fn repeat_values<'a>(x: Term<'a>, shape: &[usize]) -> Term<'a> {
    let stride = |(small, large)| Stride { repeats: large / small, ..Stride::WHOLE };
    x.window(&x.shape().into_iter().zip(shape).map(stride).collect::<Vec<_>>(), shape)
}

/// The sums of equal blocks. The shape of `x` must be a whole multiple of `shape`.
pub(super) fn block_sums<'a>(x: Term<'a>, shape: &[usize]) -> Term<'a> {
    let split = shape.iter().zip(x.shape()).flat_map(|(&count, len)| [count, len / count]);
    let axes: Vec<_> = (1..2 * shape.len()).step_by(2).collect();
    x.reshape(&split.collect::<Vec<_>>()).sum(&axes).reshape(shape)
}

/// A resizing along one axis. Output `o` lies at `(step · o + start) / unit` among the inputs. That is
/// computed in integers, so a long axis is as exact as a short one.
struct Line {
    mode: Mode,
    inputs: usize,
    outputs: usize,
    step: usize,
    start: f64,
    unit: usize,
    /// In these ranges, an output that lies exactly on an input takes the input before it, because
    /// Burn's CPU backend rounds so. See [`early_ties`].
    early_ties: Vec<RangeInclusive<usize>>,
}

impl Line {
    fn new([inputs, outputs]: [usize; 2], options: &InterpolateOptionsIr) -> Self {
        let mode = options.mode.clone();
        let (step, start, unit) = match mode {
            Mode::Nearest => (inputs, 0.0, outputs),
            Mode::NearestExact => (2 * inputs, inputs as f64, 2 * outputs),
            _ if options.align_corners => (inputs - 1, 0.0, (outputs - 1).max(1)),
            _ => (2 * inputs, inputs as f64 - outputs as f64, 2 * outputs),
        };
        let early_ties = if mode == Mode::Nearest { early_ties(inputs, outputs) } else { vec![] };
        Self { mode, inputs, outputs, step, start, unit, early_ties }
    }

    /// The number of an output's taps, and how many of them come after the last input at or before it.
    fn taps(&self) -> [usize; 2] {
        match self.mode {
            Mode::Nearest | Mode::NearestExact => [1, 0],
            Mode::Bilinear => [2, 1],
            Mode::Bicubic => [4, 2],
            Mode::Lanczos3 => [6, 3],
        }
    }

    /// The taps of the outputs in this column.
    fn table<'a>(&self, [axis, lines]: [usize; 2], outputs: Term<'a>) -> Table<'a> {
        let [taps, ahead] = self.taps();
        let mut place = outputs * self.step + self.start;
        if self.mode == Mode::Bilinear {
            place = place.max(0);
        }
        // Integer division rounds towards 0, and a place may lie between -1 and 0. So this adds 1 first.
        let mut floor = (place + self.unit) / self.unit - 1;
        let rest = place - floor * self.unit;
        for range in &self.early_ties {
            let is_inside = outputs.is_above(range.start() - 1) & outputs.is_below(range.end() + 1);
            floor = floor.unless(is_inside & rest.equals(0), floor - 1);
        }
        let offsets = outputs.composer.count(taps, [1, 2], I64) - (taps - 1 - ahead);
        let sources = floor + offsets;
        let distances = (rest.cast(F32) / self.unit - offsets.cast(F32)).unary(Unary::Abs);
        let (weights, is_present) = match self.mode {
            Mode::Nearest | Mode::NearestExact => (None, None),
            Mode::Bilinear => (Some(-distances + 1), None),
            Mode::Bicubic => (Some(cubic(distances)), None),
            // It leaves out the taps beyond the edges, where the other modes repeat the edge.
            Mode::Lanczos3 => {
                let is_present = sources.is_index_of(self.inputs);
                let weights = lanczos(distances).only_if(is_present, 0);
                (Some(weights / weights.sum(&[1])), Some(is_present))
            }
        };
        Table { axis, lines, sources: sources.max(0).min(self.inputs - 1), is_present, weights }
    }

    /// The taps of the gradient: for each input, the run of outputs that read it.
    fn transposed_table<'a>(&self, [axis, lines]: [usize; 2], composer: Composer<'a>) -> Table<'a> {
        let [taps, ahead] = self.taps();
        let step = self.step.max(1);
        // Bilinear resizing moves the outputs before the first input onto it, so the first runs are longer.
        let moved = if self.mode == Mode::Bilinear { (-self.start).max(0.0) as usize } else { 0 };
        let longest = (taps * self.unit + moved).div_ceil(step) + self.early_ties.len().min(1);
        let run = if self.step == 0 { self.outputs } else { longest.min(self.outputs) };

        let inputs = composer.count(self.inputs, [0, 2], I64);
        let least_place = (inputs - ahead) * self.unit;
        let mut first = ((least_place - self.start).max(0) + (step - 1)) / step;
        if self.mode == Mode::Bilinear {
            first = first.only_if(least_place.is_above(0), 0);
        }
        let outputs = first + composer.count(run, [1, 2], I64);

        let forward = self.table([axis, lines], outputs.along([0, 2]));
        let by_input = |matrix: Term<'a>| matrix.reshape(&[self.inputs, run, taps]);
        let reads_input = by_input(forward.sources).equals(inputs.along([0, 3]));
        let over_taps = |x: Term<'a>, how| x.reduce(how, &[2]).reshape(&[self.inputs, run]);
        let is_reader = over_taps(reads_input.cast(I32), Reduction::Max).is_above(0);
        let is_present = is_reader & outputs.is_below(self.outputs);
        let weights = forward.weights.map(|weights| {
            let own = by_input(weights).only_if(reads_input, 0);
            over_taps(own, Reduction::Sum).only_if(is_present, 0)
        });
        Table { axis, lines, sources: outputs, is_present: Some(is_present), weights }
    }
}

/// Burn's CPU backend multiplies by the ratio in `f64`, where `49 · (1 / 49)` is just below 1. This
/// lists the runs of outputs for which that happens, so that both devices pick the same pixels.
fn early_ties(inputs: usize, outputs: usize) -> Vec<RangeInclusive<usize>> {
    let ratio = inputs as f64 / outputs as f64;
    let ties: Vec<_> = (1..outputs).filter(|at| (at * inputs).is_multiple_of(outputs)).collect();
    let is_early = |at: &usize| ((*at as f64 * ratio) as usize) < at * inputs / outputs;
    let runs = ties.chunk_by(|a, b| is_early(a) == is_early(b)).filter(|run| is_early(&run[0]));
    runs.map(|run| run[0]..=run[run.len() - 1]).collect()
}

/// Keys's cubic kernel, for distances up to 2.
fn cubic(x: Term) -> Term {
    const A: f64 = -0.75;
    let near = (x * (A + 2.0) - (A + 3.0)) * x * x + 1;
    let far = (((x - 5) * x + 8) * x - 4) * A;
    near.only_if(x.is_below(1), far)
}

/// The Lanczos kernel of three lobes, for distances up to 3.
fn lanczos(x: Term) -> Term {
    let [fast, slow] = [x * PI, x * (PI / 3.0)];
    (fast.call("sinf") * slow.call("sinf") / (fast * slow)).only_if(x.is_above(0), 1)
}
