//! Pooling. A small window is arithmetic on shifted views, and a large one goes one axis at a time.

use burn_std::DType::{self, F32, I32, I64};

use super::resizing::{block_sums, repeat_values};
use super::taps::{Stages, Table, Taps, for_changed_axes, most_lines, sum_through, through};
use super::term::{Composer, Term, fold};
use crate::graph::{Binary, Reduction, Stride, Unary};

/// The most shifted views that are written out in a kernel.
const MOST_VIEWS: usize = 49;

/// A pooling along one axis. With `ceil_mode`, the last window may reach beyond the padding.
#[derive(Clone, Copy)]
struct Line {
    axis: usize,
    /// How many such lines there are at most, over the other axes.
    count: usize,
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    inputs: usize,
    outputs: usize,
}

#[derive(Clone)]
pub(super) struct Pooling<'a> {
    composer: Composer<'a>,
    /// There is one for each axis after the batch and the channels.
    lines: Vec<Line>,
    input_shape: Vec<usize>,
    output_shape: Vec<usize>,
}

impl Line {
    fn span(&self) -> usize {
        self.dilation * (self.kernel - 1) + 1
    }

    /// How many windows may span one input.
    fn overlap(&self) -> usize {
        self.span().div_ceil(self.stride)
    }

    /// How far the last window reaches beyond the input.
    fn overhang(&self) -> usize {
        ((self.outputs - 1) * self.stride + self.span()).saturating_sub(self.padding + self.inputs)
    }

    /// For each window, its inputs.
    fn table<'a>(&self, composer: Composer<'a>) -> Table<'a> {
        let starts = composer.count(self.outputs, [0, 2], I32) * self.stride - self.padding;
        let sources = starts + composer.count(self.kernel, [1, 2], I32) * self.dilation;
        let is_present = Some(sources.is_index_of(self.inputs));
        Table { axis: self.axis, lines: self.count, sources, is_present, weights: None }
    }

    /// For each input, the windows that hold it.
    fn transposed_table<'a>(&self, composer: Composer<'a>) -> Table<'a> {
        let places = composer.count(self.inputs, [0, 2], I32) + self.padding;
        let offsets = match self.dilation {
            1 => places % self.stride + composer.count(self.overlap(), [1, 2], I32) * self.stride,
            _ => composer.count(self.kernel, [1, 2], I32) * self.dilation,
        };
        let starts = places - offsets;
        let is_start =
            starts.is_index_of(self.outputs * self.stride) & (starts % self.stride).equals(0);
        let is_present = Some(is_start & offsets.is_below(self.span()));
        Table {
            axis: self.axis,
            lines: self.count,
            sources: starts / self.stride,
            is_present,
            weights: None,
        }
    }
}

/// The inputs of each window, as one shifted view for each tap.
struct Windows<'a>(Pooling<'a>);

impl<'a> Taps<'a> for Windows<'a> {
    fn read(&self, x: Term<'a>, filler: f64) -> Vec<Term<'a>> {
        let Pooling { lines, output_shape, .. } = &self.0;
        let padding = lines.iter().map(|line| (line.padding, line.padding.max(line.overhang())));
        let padded = x.pad(&spatial((0, 0), padding), filler);
        let view = |taps: Vec<usize>| {
            let strides = lines.iter().zip(taps);
            let strides =
                strides.map(|(line, tap)| Stride::new(tap * line.dilation, line.stride as isize));
            padded.window(&spatial(Stride::WHOLE, strides), output_shape)
        };
        positions(lines.iter().map(|line| line.kernel)).into_iter().map(view).collect()
    }
}

/// The windows that may hold each input, as shifted views. Along an axis, view 0 shows the last window
/// that starts at or before the input, view 1 the window before that, and so on.
struct Owners<'a>(Pooling<'a>);

impl<'a> Taps<'a> for Owners<'a> {
    /// It also shows windows that don't hold the input. Their maximum is never at that input.
    fn read(&self, y: Term<'a>, filler: f64) -> Vec<Term<'a>> {
        let Pooling { lines, input_shape, .. } = &self.0;
        let padding = lines.iter().map(|line| {
            let windows = (line.inputs + line.padding).div_ceil(line.stride);
            (line.overlap(), windows.saturating_sub(line.outputs))
        });
        let padded = y.pad(&spatial((0, 0), padding), filler);
        let view = |backs: Vec<usize>| {
            let strides = lines.iter().zip(backs).map(|(line, back)| {
                let offset = line.padding + (line.overlap() - back) * line.stride;
                Stride { offset, step: 1, repeats: line.stride }
            });
            padded.window(&spatial(Stride::WHOLE, strides), input_shape)
        };
        positions(lines.iter().map(Line::overlap)).into_iter().map(view).collect()
    }

    /// It leaves out the windows that end before the input. An average has no dilation.
    fn sum(&self, y: Term<'a>) -> Term<'a> {
        let Pooling { composer, lines, input_shape, .. } = &self.0;
        let held = |(mut term, backs): (Term<'a>, Vec<usize>)| {
            for (line, back) in lines.iter().zip(backs) {
                let reach = line.kernel - back * line.stride;
                if reach < line.stride {
                    let places = composer.count(line.inputs, [line.axis, input_shape.len()], I32);
                    term = term.only_if(((places + line.padding) % line.stride).is_below(reach), 0);
                }
            }
            term
        };
        let backs = positions(lines.iter().map(Line::overlap));
        fold(Binary::Add, self.read(y, 0.0).into_iter().zip(backs).map(held))
    }
}

/// A value for each axis, given those for the axes after the batch and the channels.
fn spatial<T: Copy>(filler: T, values: impl IntoIterator<Item = T>) -> Vec<T> {
    [filler; 2].into_iter().chain(values).collect()
}

/// Every position in a box, row by row.
fn positions(lens: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
    lens.fold(vec![Vec::new()], |starts, len| {
        let extend = |start: Vec<usize>| (0..len).map(move |at| [&start[..], &[at]].concat());
        starts.into_iter().flat_map(extend).collect()
    })
}

impl<'a> Pooling<'a> {
    pub fn new(
        composer: Composer<'a>,
        [kernel, stride, padding, dilation]: [Vec<usize>; 4],
        [input_shape, output_shape]: [Vec<usize>; 2],
    ) -> Self {
        let line = |place: usize| Line {
            axis: place + 2,
            count: most_lines([&input_shape, &output_shape], place + 2),
            kernel: kernel[place],
            stride: stride[place],
            padding: padding[place],
            dilation: dilation[place],
            inputs: input_shape[place + 2],
            outputs: output_shape[place + 2],
        };
        Self { composer, lines: (0..kernel.len()).map(line).collect(), input_shape, output_shape }
    }

    /// The last axis comes first, so that ties are broken row by row.
    fn forward_stages(&self) -> Stages<'a> {
        if self.lines.iter().map(|line| line.kernel).product::<usize>() <= MOST_VIEWS {
            return vec![Box::new(Windows(self.clone()))];
        }
        self.lines.iter().rev().map(|line| Box::new(line.table(self.composer)) as _).collect()
    }

    fn backward_stages(&self) -> Stages<'a> {
        if self.lines.iter().map(Line::overlap).product::<usize>() <= MOST_VIEWS {
            return vec![Box::new(Owners(self.clone()))];
        }
        let tables = self.lines.iter().rev().map(|line| line.transposed_table(self.composer));
        tables.map(|table| Box::new(table) as _).collect()
    }

    /// Each input's number within its channel, which is what Burn's pooling indices are.
    fn places(&self, dtype: DType) -> Term<'a> {
        let lens = &self.input_shape[2..];
        let places = self.composer.count(lens.iter().product(), [0, 1], dtype);
        places.reshape(&spatial(1, lens.iter().copied())).expand(&self.input_shape)
    }

    /// The maxima and their indices. As on the CPU, the first of equal values is chosen, or else the last
    /// NaN, and a window that holds only padding has the index -1.
    pub fn max(&self, x: Term<'a>, index_type: DType) -> [Term<'a>; 2] {
        let none = self.input_shape[2..].iter().product::<usize>() as f64;
        let step = |stage: &dyn Taps<'a>, [x, places]: [Term<'a>; 2], _| {
            let taps = stage.read(x, f64::NEG_INFINITY);
            let most = stage.combine(Reduction::Max, taps.clone());
            let rank = |(tap, place): (Term<'a>, Term<'a>)| {
                let of_maximum = place.only_if(tap.equals(stage.spread(most)), none);
                of_maximum.unless(tap.unary(Unary::IsNan), -place)
            };
            let ranks = taps.into_iter().zip(stage.read(places, none)).map(rank).collect();
            [most, stage.combine(Reduction::Min, ranks).unary(Unary::Abs)]
        };
        let [most, places] = through(&self.forward_stages(), [x, self.places(index_type)], step);
        [most, places.unless(places.equals(none), -1.0)]
    }

    /// Of two stages, the first finds each maximum's column and the second its row. That works because
    /// all windows in a row that choose one column choose the same input in it.
    pub fn max_gradient(&self, gradient: Term<'a>, indices: Term<'a>) -> Term<'a> {
        let rank = self.input_shape.len();
        let width = self.input_shape[rank - 1];
        let step = |stage: &dyn Taps<'a>, [gradient, indices]: [Term<'a>; 2], is_last| {
            let [chosen, own] = match is_last {
                true => [indices, self.places(indices.dtype())],
                false => [
                    (indices - indices / width * width).unless(indices.is_below(0), -1.0),
                    self.composer.count(width, [rank - 1, rank], indices.dtype()),
                ],
            };
            let chosen = stage.read(chosen, -1.0);
            let of_chosen = |x: Term<'a>, filler: f64, reduction| {
                let taps = stage.read(x, filler).into_iter().zip(&chosen);
                let own = stage.spread(own);
                let terms = taps.map(|(tap, chosen)| tap.only_if(chosen.equals(own), filler));
                stage.combine(reduction, terms.collect())
            };
            [of_chosen(gradient, 0.0, Reduction::Sum), of_chosen(indices, -1.0, Reduction::Max)]
        };
        through(&self.backward_stages(), [gradient, indices], step)[0]
    }

    /// What each window's sum is divided by. `None` if that is always the kernel's size.
    fn counts(&self, counts_padding: bool) -> Option<Term<'a>> {
        let counted = |line: &Line| if counts_padding { line.padding } else { 0 };
        if self.lines.iter().all(|line| line.padding.max(line.overhang()) <= counted(line)) {
            return None;
        }
        let count = |line: &Line| {
            let windows = self.composer.count(line.outputs, [line.axis, self.lines.len() + 2], I32);
            let starts = windows * line.stride - (line.padding - counted(line));
            ((starts + line.kernel).min(line.inputs + 2 * counted(line)) - starts.max(0)).max(1)
        };
        Some(fold(Binary::Mul, self.lines.iter().map(count)).cast(F32))
    }

    fn kernel_len(&self) -> usize {
        self.lines.iter().map(|line| line.kernel).product()
    }

    pub fn average(&self, x: Term<'a>, counts_padding: bool) -> Term<'a> {
        let sums = sum_through(&self.forward_stages(), x);
        self.counts(counts_padding).map_or_else(|| sums / self.kernel_len(), |counts| sums / counts)
    }

    pub fn average_gradient(&self, gradient: Term<'a>, counts_padding: bool) -> Term<'a> {
        let stages = self.backward_stages();
        match self.counts(counts_padding) {
            Some(counts) => sum_through(&stages, gradient * counts.unary(Unary::Recip)),
            None => sum_through(&stages, gradient) / self.kernel_len(),
        }
    }
}

pub(super) fn adaptive_average<'a>(x: Term<'a>, shape: &[usize]) -> Term<'a> {
    match bin_sizes(x.composer, [&x.shape(), shape]) {
        Some(sizes) => bin_sums(x, shape) / sizes,
        None => block_sums(x, shape) / (x.len() / shape.iter().product::<usize>()),
    }
}

/// `shape` is that of the forward pass's input. Pooling from the outputs' size back to the inputs' size
/// pairs the same inputs and outputs as the forward pass does, so the gradient is a sum over bins too.
pub(super) fn adaptive_average_gradient<'a>(gradient: Term<'a>, shape: &[usize]) -> Term<'a> {
    match bin_sizes(gradient.composer, [shape, &gradient.shape()]) {
        Some(sizes) => bin_sums(gradient * sizes.unary(Unary::Recip), shape),
        None => repeat_values(gradient, shape) / (shape.iter().product::<usize>() / gradient.len()),
    }
}

/// The column of the bins' first inputs, and that of their ends. Neighbouring bins may share an input.
fn bins(composer: Composer, inputs: usize, outputs: usize) -> [Term; 2] {
    let starts = composer.count(outputs, [0, 2], I64) * inputs;
    [starts / outputs, (starts + (inputs + outputs - 1)) / outputs]
}

/// The number of inputs in each bin. `None` if the bins are equal blocks.
fn bin_sizes<'a>(composer: Composer<'a>, [from, to]: [&[usize]; 2]) -> Option<Term<'a>> {
    let size = |axis: usize| {
        let [starts, ends] = bins(composer, from[axis], to[axis]);
        (ends - starts).cast(F32).stored(&[0, 1]).along([axis, from.len()])
    };
    let is_even = from.iter().zip(to).all(|(from, to)| from.is_multiple_of(*to));
    (!is_even).then(|| fold(Binary::Mul, (2..from.len()).map(size)))
}

fn bin_sums<'a>(x: Term<'a>, shape: &[usize]) -> Term<'a> {
    let from = x.shape();
    let table = |axis: usize, lines| {
        let [inputs, outputs] = [from[axis], shape[axis]];
        let size = |bin: usize| ((bin + 1) * inputs).div_ceil(outputs) - bin * inputs / outputs;
        let taps = (0..outputs).map(size).fold(1, usize::max);
        let [starts, ends] = bins(x.composer, inputs, outputs);
        let sources = starts + x.composer.count(taps, [1, 2], I64);
        Table { axis, lines, sources, is_present: Some(sources.is_below(ends)), weights: None }
    };
    sum_through(&for_changed_axes([&from, shape], table), x)
}
