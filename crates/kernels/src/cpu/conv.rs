//! Direct convolution, channels last.
//!
//! A line is one row of one frame. Along a line, a kernel's columns and the channels are adjacent
//! in memory, so each pair of an output line and an input line is one matrix product whose
//! left-hand rows overlap. Lines of padding are skipped, not multiplied.

use pulp::Simd;
use rayon::prelude::*;

use super::parallel::{TASK, add_to, zeros};
use super::tile::{HEIGHT, Packed, Panels, Tile, TileJob};
use crate::base::geometry::{ConvShape, Dims, volume};
use crate::engine::Taps;

/// A copy of a tensor's lines with zeros at both ends, and enough more that a tile may overrun.
struct Lines {
    values: Vec<f32>,
    len: usize,
}

impl Lines {
    /// Pixel `i` of each line goes to `first + i · spacing`, in a line of at least `pixels`.
    fn new(x: &[f32], dims: Dims, first: usize, spacing: usize, pixels: usize) -> Self {
        let [.., columns, channels] = dims;
        let len = pixels.max(first + columns * spacing) * channels + HEIGHT;
        let mut values = zeros(volume(&dims[..3]) * len);
        let lines = values.par_chunks_mut(len).zip(x.par_chunks(columns * channels));
        lines.with_min_len(TASK.div_ceil(len)).for_each(|(line, source)| {
            let line = &mut line[first * channels..];
            if spacing == 1 {
                line[..source.len()].copy_from_slice(source);
            } else {
                for (pixel, source) in
                    line.chunks_mut(spacing * channels).zip(source.chunks(channels))
                {
                    pixel[..channels].copy_from_slice(source);
                }
            }
        });
        Self { values, len }
    }

    fn of_input(x: &[f32], shape: &ConvShape) -> Self {
        let pixels =
            shape.output[3].next_multiple_of(HEIGHT) * shape.geometry.stride[2] + shape.kernel[2];
        Self::new(x, shape.input, shape.geometry.padding[2].0, 1, pixels)
    }

    fn line(&self, index: usize) -> &[f32] {
        &self.values[index * self.len..][..self.len]
    }
}

/// The line of `to` that `line` of `from` meets under `tap`, which counts a kernel's frames and
/// rows. `along(axis, position, offset in the kernel)` maps one axis.
fn partner(
    shape: &ConvShape,
    (from, to): (Dims, Dims),
    line: usize,
    tap: usize,
    along: impl Fn(usize, usize, usize) -> Option<usize>,
) -> Option<usize> {
    let sample = line / (from[1] * from[2]);
    let frame = line / from[2] % from[1];
    let row = line % from[2];
    let frame = along(0, frame, tap / shape.kernel[1]).filter(|&frame| frame < to[1])?;
    let row = along(1, row, tap % shape.kernel[1]).filter(|&row| row < to[2])?;
    Some((sample * to[1] + frame) * to[2] + row)
}

fn input_line(shape: &ConvShape, output_line: usize, tap: usize) -> Option<usize> {
    let stride = shape.geometry.stride;
    let padding = shape.geometry.padding;
    partner(shape, (shape.output, shape.input), output_line, tap, |axis, position, offset| {
        (position * stride[axis] + offset).checked_sub(padding[axis].0)
    })
}

fn output_line(shape: &ConvShape, input_line: usize, tap: usize) -> Option<usize> {
    let stride = shape.geometry.stride;
    let padding = shape.geometry.padding;
    partner(shape, (shape.input, shape.output), input_line, tap, |axis, position, offset| {
        let reach = (position + padding[axis].0).checked_sub(offset)?;
        reach.is_multiple_of(stride[axis]).then_some(reach / stride[axis])
    })
}

pub(super) fn forward(
    x: &[f32],
    weight: &[f32],
    bias: Option<&[f32]>,
    residual: Option<&[f32]>,
    shape: &ConvShape,
) -> Vec<f32> {
    let inputs = shape.inputs();
    let outputs = shape.outputs();
    let taps = shape.taps();
    let panels = Panels::new(outputs);
    let filter = panels.pack(taps * inputs, outputs, |k, output| {
        weight[(output * inputs + k % inputs) * taps + k / inputs]
    });
    let mut y = zeros(volume(&shape.output));
    let task = TASK.next_multiple_of(outputs);
    y.par_chunks_mut(task).enumerate().for_each(|(index, y)| {
        if let Some(residual) = residual {
            y.copy_from_slice(&residual[index * task..][..y.len()]);
        }
        if let Some(bias) = bias {
            y.chunks_mut(outputs).for_each(|pixel| add_to(pixel, bias));
        }
    });
    let sweep = Sweep {
        source: Lines::of_input(x, shape),
        filter,
        taps: shape.kernel[0] * shape.kernel[1],
        pitch: shape.geometry.stride[2] * inputs,
        channels: outputs,
    };
    sweep.add_to(&mut y, shape.output[3], panels, |line, tap| input_line(shape, line, tap));
    y
}

/// A convolution of `dy`, spread out by the stride, with the kernel mirrored along the line.
pub(super) fn input_gradient(dy: &[f32], weight: &[f32], shape: &ConvShape) -> Vec<f32> {
    let inputs = shape.inputs();
    let outputs = shape.outputs();
    let taps = shape.taps();
    let columns = shape.kernel[2];
    let panels = Panels::new(inputs);
    let filter = panels.pack(taps * outputs, inputs, |k, input| {
        let tap = k / outputs;
        let output = k % outputs;
        let mirrored = tap - tap % columns + (columns - 1 - tap % columns);
        weight[(output * inputs + input) * taps + mirrored]
    });
    let first = columns - 1 - shape.geometry.padding[2].0;
    let pixels = shape.input[3].next_multiple_of(HEIGHT) + columns;
    let sweep = Sweep {
        source: Lines::new(dy, shape.output, first, shape.geometry.stride[2], pixels),
        filter,
        taps: taps / columns,
        pitch: outputs,
        channels: inputs,
    };
    let mut dx = zeros(volume(&shape.input));
    sweep.add_to(&mut dx, shape.input[3], panels, |line, tap| output_line(shape, line, tap));
    dx
}

pub(super) fn map_taps(x: &[f32], way: Taps, outputs: usize) -> Vec<f32> {
    let (from, to) = if way == Taps::Spread { (9, 16) } else { (16, 9) };
    let pairs = x.len() / from;
    let mut y = vec![0.0; x.len() / from * to];
    let inputs = pairs / outputs;
    for pair in 0..pairs {
        let swapped = pair % inputs * outputs + pair / inputs;
        for tap in 0..9 {
            for reach in [0, 1, 4, 5] {
                let nine = pair * 9 + tap;
                let sixteen = swapped * 16 + (2 - tap / 3) * 4 + 2 - tap % 3 + reach;
                match way {
                    Taps::Spread => y[sixteen] += x[nine],
                    Taps::Collect => y[nine] += x[sixteen],
                }
            }
        }
    }
    y
}

/// Slides a packed filter along lines.
struct Sweep {
    source: Lines,
    filter: Packed,
    taps: usize,
    /// Source elements between the windows of neighbouring target pixels.
    pitch: usize,
    /// Of the target.
    channels: usize,
}

impl Sweep {
    fn add_to(
        &self,
        target: &mut [f32],
        columns: usize,
        panels: Panels,
        source_line: impl Fn(usize, usize) -> Option<usize> + Sync,
    ) {
        let lines = target.par_chunks_mut(columns * self.channels).enumerate();
        lines.with_min_len(4).for_each_init(Vec::new, |sources, (index, target)| {
            sources.clear();
            sources.extend(
                (0..self.taps)
                    .filter_map(|tap| Some((tap, self.source.line(source_line(index, tap)?)))),
            );
            panels.run(SweepLine { sweep: self, sources, target, panels: panels.count });
        });
    }
}

struct SweepLine<'a> {
    sweep: &'a Sweep,
    sources: &'a [(usize, &'a [f32])],
    target: &'a mut [f32],
    panels: usize,
}

impl TileJob for SweepLine<'_> {
    #[inline(always)]
    fn run<S: Simd, const VECTORS: usize>(self, simd: S) {
        /// Tiles that take turns with a tap's weights, while those are in the first-level cache.
        const BANDS: usize = 4;
        let Sweep { filter, taps, pitch, channels, .. } = self.sweep;
        let tap_len = filter.len() / self.panels / taps;
        for (panel, filter) in filter.chunks(taps * tap_len).enumerate() {
            for (group, pixels) in self.target.chunks_mut(BANDS * HEIGHT * channels).enumerate() {
                let mut tiles = [Tile::<S, VECTORS>::zeros(simd); BANDS];
                let tiles = &mut tiles[..pixels.len().div_ceil(HEIGHT * channels)];
                for (tap, line) in self.sources {
                    let weights = &filter[tap * tap_len..][..tap_len];
                    for (band, kept) in (group * BANDS..).zip(&mut *tiles) {
                        let mut tile = *kept;
                        tile.add_product(simd, &line[band * HEIGHT * pitch..], *pitch, weights);
                        *kept = tile;
                    }
                }
                for (pixels, tile) in pixels.chunks_mut(HEIGHT * channels).zip(tiles) {
                    tile.add_to(simd, pixels, *channels, panel * Tile::<S, VECTORS>::WIDTH);
                }
            }
        }
    }
}

pub(super) fn weight_gradient(dy: &[f32], x: &[f32], shape: &ConvShape) -> Vec<f32> {
    const SHARES: usize = 8;
    let inputs = shape.inputs();
    let outputs = shape.outputs();
    let taps = shape.taps();
    let source = Lines::of_input(x, shape);
    let panels = Panels::new(outputs);
    let line_len = shape.output[3] * outputs;
    // Each share of the lines sums into a gradient of its own, as `[tap][input][output]`.
    let share_lines = volume(&shape.output[..3]).div_ceil(SHARES).max(TASK / line_len);
    let shares = dy.par_chunks(share_lines * line_len).enumerate().map(|(share, dy)| {
        let mut sums = vec![0.0; taps * inputs * outputs];
        // A few lines at a time, so that they stay in the cache for all taps.
        let group_lines = (8 * 1024 / line_len).max(1);
        for (group, dy) in dy.chunks(group_lines * line_len).enumerate() {
            let first_line = share * share_lines + group * group_lines;
            let dy = panels
                .pack(dy.len() / outputs, outputs, |pixel, output| dy[pixel * outputs + output]);
            panels.run(Correlation {
                shape,
                source: &source,
                dy: &dy,
                first_line,
                sums: &mut sums,
            });
        }
        sums
    });
    let sums = super::rows::sum_in_order(shares.collect());
    let mut gradient = vec![0.0; sums.len()];
    let filters = gradient.par_chunks_mut(inputs * taps).enumerate();
    filters.with_min_len(TASK.div_ceil(inputs * taps)).for_each(|(output, kernels)| {
        for (input, kernel) in kernels.chunks_mut(taps).enumerate() {
            for (tap, value) in kernel.iter_mut().enumerate() {
                *value = sums[(tap * inputs + input) * outputs + output];
            }
        }
    });
    gradient
}

/// Adds the products of some packed lines of `dy` with the input windows under them.
struct Correlation<'a> {
    shape: &'a ConvShape,
    source: &'a Lines,
    dy: &'a [f32],
    first_line: usize,
    sums: &'a mut [f32],
}

impl TileJob for Correlation<'_> {
    #[inline(always)]
    fn run<S: Simd, const VECTORS: usize>(self, simd: S) {
        let shape = self.shape;
        let width = Tile::<S, VECTORS>::WIDTH;
        let outputs = shape.outputs();
        let pitch = shape.geometry.stride[2] * shape.inputs();
        let panel_len = self.dy.len() / outputs.div_ceil(width);
        let line_len = shape.output[3] * width;
        let mut sources = Vec::new();
        for (tap, sums) in
            self.sums.chunks_mut(shape.kernel[2] * shape.inputs() * outputs).enumerate()
        {
            sources.clear();
            for line in 0..panel_len / line_len {
                sources.extend(
                    input_line(shape, self.first_line + line, tap)
                        .map(|input| (line, self.source.line(input))),
                );
            }
            for (panel, dy) in self.dy.chunks(panel_len).enumerate() {
                for (band, sums) in sums.chunks_mut(HEIGHT * outputs).enumerate() {
                    let mut tile = Tile::<S, VECTORS>::zeros(simd);
                    for (line, source) in &sources {
                        let dy = &dy[line * line_len..][..line_len];
                        tile.add_transposed_product(simd, &source[band * HEIGHT..], pitch, dy);
                    }
                    tile.add_to(simd, sums, outputs, panel * width);
                }
            }
        }
    }
}
