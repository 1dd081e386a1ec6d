//! Pooling with small windows, as arithmetic on shifted views.

use burn_ir::TensorIr;
use burn_std::DType;

use super::Importer;
use crate::graph::{Binary, Builder, Id, Stride, Unary, with_f32_range};

/// Each tap is written out in the kernel.
const MOST_TAPS: usize = 49;

/// The settings along each axis after the batch and the channels.
pub(super) struct Pooling {
    kernel: Vec<usize>,
    stride: Vec<usize>,
    padding: Vec<usize>,
}

impl Pooling {
    /// `None` unless it `is_plain`: without dilation or windows of differing sizes.
    pub fn new([kernel, stride, padding]: [Vec<usize>; 3], is_plain: bool) -> Option<Self> {
        let is_small = kernel.iter().product::<usize>() <= MOST_TAPS;
        let covers_input = kernel.iter().zip(&padding).all(|(kernel, padding)| padding < kernel);
        (is_plain && is_small && covers_input).then_some(Self { kernel, stride, padding })
    }

    fn taps(&self) -> f64 {
        self.kernel.iter().product::<usize>() as f64
    }

    /// What each tap sees of `x`, padded with `filler`, for outputs of this `shape`.
    fn views(&self, builder: &mut Builder, x: Id, filler: f64, shape: &[usize]) -> Vec<Id> {
        let padding = spatial((0, 0), self.padding.iter().map(|&len| (len, len)));
        let padded = builder.pad(x, &padding, filler);
        let view = |tap: Vec<usize>| {
            let strides =
                tap.iter().zip(&self.stride).map(|(&at, &step)| Stride::new(at, step as isize));
            builder.window(padded, &spatial(Stride::WHOLE, strides), shape)
        };
        positions(&self.kernel).into_iter().map(view).collect()
    }

    /// How many windows may hold one input, along each axis.
    fn overlaps(&self) -> Vec<usize> {
        self.kernel
            .iter()
            .zip(&self.stride)
            .map(|(kernel, stride)| kernel.div_ceil(*stride))
            .collect()
    }

    /// For each input of this `shape`, the output `y` of the window that starts `back` windows before
    /// the last one to start at or before it. It is `filler` if there is no such window.
    fn owner(
        &self,
        builder: &mut Builder,
        y: Id,
        filler: f64,
        back: &[usize],
        shape: &[usize],
    ) -> Id {
        let before = self.overlaps();
        let mut padding = Vec::new();
        let mut strides = Vec::new();
        for (axis, &repeats) in self.stride.iter().enumerate() {
            let windows = (shape[axis + 2] + self.padding[axis]).div_ceil(repeats);
            padding.push((before[axis], windows.saturating_sub(builder[y].shape[axis + 2])));
            let offset = self.padding[axis] + (before[axis] - back[axis]) * repeats;
            strides.push(Stride { offset, step: 1, repeats });
        }
        let padded = builder.pad(y, &spatial((0, 0), padding), filler);
        builder.window(padded, &spatial(Stride::WHOLE, strides), shape)
    }
}

/// A value for each axis, given those for the axes after the batch and the channels.
fn spatial<T: Copy>(filler: T, values: impl IntoIterator<Item = T>) -> Vec<T> {
    [filler; 2].into_iter().chain(values).collect()
}

/// Every position in a box, row by row.
fn positions(lens: &[usize]) -> Vec<Vec<usize>> {
    lens.iter().fold(vec![Vec::new()], |starts, &len| {
        let extend = |start: Vec<usize>| (0..len).map(move |at| [&start[..], &[at]].concat());
        starts.into_iter().flat_map(extend).collect()
    })
}

/// Each value's number within its channel, which is what Burn's pooling indices are.
fn places(builder: &mut Builder, shape: &[usize], dtype: DType) -> Id {
    let flat = builder.iota(0, &[shape[2..].iter().product()], dtype);
    let one_channel = builder.reshape(flat, &spatial(1, shape[2..].iter().copied()));
    builder.expand(one_channel, shape)
}

impl Importer {
    pub(super) fn max_pool(&mut self, x: &TensorIr, pooling: &Pooling, out: &TensorIr) -> Id {
        let x = self.rounded(x);
        let views = pooling.views(&mut self.builder, x, f64::NEG_INFINITY, &out.shape);
        self.builder.fold(Binary::Max, &views, out.dtype)
    }

    pub(super) fn max_pool_with_indices(
        &mut self,
        input: &TensorIr,
        pooling: &Pooling,
        [out, indices]: [&TensorIr; 2],
    ) -> Vec<Id> {
        let most = self.max_pool(input, pooling, out);
        let x = self.rounded(input);
        let builder = &mut self.builder;
        let dtype = indices.dtype;
        let none = input.shape[2..].iter().product::<usize>() as f64;
        let places = places(builder, &input.shape, dtype);
        let places = pooling.views(builder, places, none, &out.shape);
        let views = pooling.views(builder, x, f64::NEG_INFINITY, &out.shape);
        let hit = |(view, place)| {
            let is_most = builder.binary(Binary::Equal, view, most, Builder::BOOL);
            let is_nan = builder.unary(Unary::IsNan, view, Builder::BOOL);
            let is_hit = builder.binary(Binary::Or, is_most, is_nan, Builder::BOOL);
            let none = builder.constant_for(none, place);
            builder.choose(is_hit, place, none, dtype)
        };
        let hits: Vec<_> = views.into_iter().zip(places).map(hit).collect();
        vec![most, builder.fold(Binary::Min, &hits, dtype)]
    }

    pub(super) fn max_pool_gradient(
        &mut self,
        gradient: &TensorIr,
        indices: &TensorIr,
        pooling: &Pooling,
        out: &TensorIr,
    ) -> Id {
        let dtype = indices.dtype;
        let [gradient, indices] = [gradient, indices].map(|tensor| self.value(tensor));
        let builder = &mut self.builder;
        let places = places(builder, &out.shape, dtype);
        let term = |back: Vec<usize>| {
            let chosen = pooling.owner(builder, indices, -1.0, &back, &out.shape);
            let gradient = pooling.owner(builder, gradient, 0.0, &back, &out.shape);
            let is_chosen = builder.binary(Binary::Equal, chosen, places, Builder::BOOL);
            let zero = builder.constant_for(0.0, gradient);
            builder.choose(is_chosen, gradient, zero, out.dtype)
        };
        let terms: Vec<_> = positions(&pooling.overlaps()).into_iter().map(term).collect();
        builder.fold(Binary::Add, &terms, out.dtype)
    }

    pub(super) fn average_pool(&mut self, x: &TensorIr, pooling: &Pooling, out: &TensorIr) -> Id {
        self.on(x, |builder, x| {
            let views = pooling.views(builder, x, 0.0, &out.shape);
            let sum = builder.fold(Binary::Add, &views, with_f32_range(out.dtype));
            builder.with_constant(Binary::Div, sum, pooling.taps(), out.dtype)
        })
    }

    pub(super) fn average_pool_gradient(
        &mut self,
        gradient: &TensorIr,
        pooling: &Pooling,
        out: &TensorIr,
    ) -> Id {
        const I32: DType = DType::I32;
        let gradient = self.value(gradient);
        let builder = &mut self.builder;
        let term = |back: Vec<usize>| {
            let mut term = pooling.owner(builder, gradient, 0.0, &back, &out.shape);
            for (axis, &stride) in pooling.stride.iter().enumerate() {
                // The window may end before this input.
                let reach = pooling.kernel[axis] - back[axis] * stride;
                if reach < stride {
                    let place = builder.iota(axis + 2, &out.shape, I32);
                    let place = builder.with_constant(
                        Binary::Add,
                        place,
                        pooling.padding[axis] as f64,
                        I32,
                    );
                    let phase = builder.with_constant(Binary::Rem, place, stride as f64, I32);
                    let is_held =
                        builder.with_constant(Binary::Less, phase, reach as f64, Builder::BOOL);
                    let zero = builder.constant_for(0.0, term);
                    term = builder.choose(is_held, term, zero, out.dtype);
                }
            }
            term
        };
        let terms: Vec<_> = positions(&pooling.overlaps()).into_iter().map(term).collect();
        let sum = builder.fold(Binary::Add, &terms, with_f32_range(out.dtype));
        builder.with_constant(Binary::Div, sum, pooling.taps(), out.dtype)
    }
}
