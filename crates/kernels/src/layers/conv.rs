//! A convolution of pictures whose channels come second, as products with its patches.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::linear::ROWS;
use super::operand::{Dense, Outcome, result};
use super::patches::{Patches, Window};
use super::sums::sum;
use crate::cpu::gemm::{DEPTH, Line, Matrix, Packed, WIDTH};
use crate::cpu::parallel::{TASK, on_pool, vectorized, zeros};
use crate::cpu::transpose::transpose;

/// As Burn's `conv2d` with one group.
pub fn conv2d(
    input: &Tensor<4>,
    weight: &Tensor<4>,
    bias: Option<&Tensor<1>>,
    window: Window,
) -> Outcome<Tensor<4>> {
    let shape = Shape::new(input.dims(), weight.dims(), window)?;
    let [_, outputs, ..] = shape.output;
    let (w, b, x) = (Dense::of(weight)?, Dense::of_optional(bias, outputs)?, Dense::of(input)?);
    let y = on_pool(shape.output.iter().product(), || shape.forward(&x, &w, b.as_deref()));
    let leaves =
        [Some(input.clone().into()), Some(weight.clone().into()), bias.cloned().map(Into::into)];
    result((y, shape.output), leaves, move |dy, [for_x, for_w, for_b]| {
        let (dx, (dw, db)) = rayon::join(
            || for_x.then(|| shape.input_gradient(&w, dy)),
            || {
                (
                    for_w.then(|| shape.weight_gradient(&x, dy)),
                    for_b.then(|| shape.bias_gradient(dy)),
                )
            },
        );
        vec![dx, dw, db]
    })
}

#[derive(Clone, Copy)]
struct Shape {
    input: [usize; 4],
    output: [usize; 4],
    kernel: [usize; 2],
    window: Window,
}

impl Shape {
    fn new(
        input: [usize; 4],
        [outputs, inputs, kernel @ ..]: [usize; 4],
        window: Window,
    ) -> Option<Self> {
        let [rows, columns] = window.outputs([input[2], input[3]], kernel)?;
        let output = [input[0], outputs, rows, columns];
        // Patches count places in 32 bits.
        let fits = [input, output].iter().all(|dims| dims.iter().product::<usize>() < 1 << 30);
        (fits && inputs == input[1]).then_some(Self { input, output, kernel, window })
    }

    /// How far each tap is from the pixel that an output's place times the stride names.
    fn taps(self) -> impl Iterator<Item = [isize; 2]> {
        let Window { dilation, padding, .. } = self.window;
        let along = move |axis: usize, tap: usize| {
            (tap * dilation[axis]) as isize - padding[axis].0 as isize
        };
        (0..self.kernel[0] * self.kernel[1])
            .map(move |tap| [along(0, tap / self.kernel[1]), along(1, tap % self.kernel[1])])
    }

    fn patches(self, x: &[f32]) -> Patches<'_> {
        let [_, _, grid @ ..] = self.output;
        Patches {
            pictures: x,
            dims: self.input,
            grid,
            step: self.window.stride,
            taps: self.taps().collect(),
        }
    }

    fn forward(self, x: &[f32], weight: &[f32], bias: Option<&[f32]>) -> Vec<f32> {
        let outputs = self.output[1];
        let filters = Matrix::new(weight, weight.len() / outputs);
        let product = Product::of(filters, outputs, &self.patches(x));
        let mut y = zeros(self.output.iter().product());
        product.store(&mut y, self.output, [[0; 2], [1; 2]], bias);
        y
    }

    /// The inputs whose places leave one remainder by the stride meet the same taps, and are one product.
    fn input_gradient(self, weight: &[f32], dy: &[f32]) -> Vec<f32> {
        let [inputs, outputs] = [self.input[1], self.output[1]];
        let all_taps = self.kernel[0] * self.kernel[1];
        let stride = self.window.stride;
        let mut dx = zeros(self.input.iter().product());
        let [rows, columns] = [0, 1].map(|axis| stride[axis].min(self.input[axis + 2]));
        for first in (0..rows * columns).map(|phase| [phase / columns, phase % columns]) {
            let meets = |(number, tap): (usize, [isize; 2])| {
                let reach = [0, 1].map(|axis| first[axis] as isize - tap[axis]);
                let is_whole = (0..2).all(|axis| reach[axis] % stride[axis] as isize == 0);
                is_whole.then(|| (number, [0, 1].map(|axis| reach[axis] / stride[axis] as isize)))
            };
            let (numbers, taps): (Vec<_>, Vec<_>) =
                self.taps().enumerate().filter_map(meets).unzip();
            if taps.is_empty() {
                continue;
            }
            let depth = outputs * taps.len();
            let reordered = (all_taps > 1).then(|| self.filters_of_inputs(weight, &numbers));
            let filters = match &reordered {
                Some(filters) => Matrix::new(filters, depth),
                None => Matrix::new(weight, inputs).transposed(),
            };
            let grid =
                [0, 1].map(|axis| (self.input[axis + 2] - first[axis]).div_ceil(stride[axis]));
            let patches = Patches { pictures: dy, dims: self.output, grid, step: [1; 2], taps };
            Product::of(filters, inputs, &patches).store(
                &mut dx,
                self.input,
                [first, stride],
                None,
            );
        }
        dx
    }

    /// The weights of these `taps`, by input, output and tap.
    fn filters_of_inputs(self, weight: &[f32], taps: &[usize]) -> Vec<f32> {
        let [inputs, outputs] = [self.input[1], self.output[1]];
        let all_taps = self.kernel[0] * self.kernel[1];
        let depth = outputs * taps.len();
        let mut filters = zeros(inputs * depth);
        filters.par_chunks_mut(depth).enumerate().with_min_len(WIDTH).for_each(
            |(input, filter)| {
                let kernels = weight[input * all_taps..].chunks(inputs * all_taps);
                for (own, kernel) in filter.chunks_exact_mut(taps.len()).zip(kernels) {
                    own.iter_mut().zip(taps).for_each(|(value, &tap)| *value = kernel[tap]);
                }
            },
        );
        filters
    }

    fn weight_gradient(self, x: &[f32], dy: &[f32]) -> Vec<f32> {
        let patches = self.patches(x);
        let (pixels, depth) = (patches.pixels(), patches.depth());
        let [_, outputs, rows, columns] = self.output;
        let area = rows * columns;
        let prepare = |first: usize| {
            let range = first..pixels.min(first + DEPTH);
            let mut right = Packed::default();
            for (number, panel) in right.panels(range.len(), outputs).enumerate() {
                for (sample, within, done) in runs(range.clone(), area) {
                    let values = &dy[(sample * outputs + number * WIDTH) * area + within.start..];
                    let lines = bytemuck::cast_slice_mut(&mut panel[done..]);
                    let lens = [WIDTH.min(outputs - number * WIDTH), within.len()];
                    transpose((values, area), (lines, WIDTH), lens);
                }
            }
            (range.len().div_ceil(WIDTH), patches.reads(range), right)
        };
        let blocks: Vec<_> = (0..pixels).into_par_iter().step_by(DEPTH).map(prepare).collect();

        let mut transposed = zeros(depth * outputs);
        let height = if depth < 8 * ROWS { ROWS / 4 } else { ROWS };
        transposed.par_chunks_mut(height * outputs).enumerate().for_each(|(task, sums)| {
            // One line more keeps the rows from sharing the cache's sets.
            const LINES: usize = DEPTH / WIDTH + 1;
            let rows = task * height..task * height + sums.len() / outputs;
            let mut left = vec![Line::default(); rows.len() * LINES];
            for (lines, reads, right) in &blocks {
                vectorized(
                    #[inline(always)]
                    || {
                        for line in 0..*lines {
                            patches.read((reads, line), rows.clone(), (&mut left[line..], LINES));
                        }
                    },
                );
                right.add_product(Matrix::new(bytemuck::cast_slice(&left), LINES * WIDTH), sums);
            }
        });
        let mut dw = zeros(transposed.len());
        dw.par_chunks_mut(WIDTH * depth).enumerate().for_each(|(task, filters)| {
            let lens = [depth, filters.len() / depth];
            transpose((&transposed[task * WIDTH..], outputs), (filters, depth), lens);
        });
        dw
    }

    fn bias_gradient(self, dy: &[f32]) -> Vec<f32> {
        let [_, outputs, rows, columns] = self.output;
        let mut sums = vec![0.0; outputs];
        dy.chunks(rows * columns)
            .enumerate()
            .for_each(|(plane, dy)| sums[plane % outputs] += sum(dy));
        sums
    }
}

/// Cuts `range` at each multiple of `len`. Each part comes with that multiple's number, its place from
/// there, and the length of the parts before it.
fn runs(
    range: std::ops::Range<usize>,
    len: usize,
) -> impl Iterator<Item = (usize, std::ops::Range<usize>, usize)> {
    (range.start / len..range.end.div_ceil(len)).map(move |number| {
        let (start, end) = (range.start.max(number * len), range.end.min((number + 1) * len));
        (number, start - number * len..end - number * len, start - range.start)
    })
}

/// Filters times patches, in blocks of pixels. Each block is channels by pixels.
struct Product {
    blocks: Vec<Vec<f32>>,
    /// The pixels in each but the last.
    len: usize,
    grid: [usize; 2],
}

impl Product {
    fn of(filters: Matrix, channels: usize, patches: &Patches) -> Self {
        const MOST_PIXELS: usize = 128;
        let (pixels, depth) = (patches.pixels(), patches.depth());
        let len = pixels
            .div_ceil(pixels.div_ceil(MOST_PIXELS).next_multiple_of(2))
            .next_multiple_of(WIDTH);
        let multiply = |right: &mut Packed, first: usize| {
            let range = first..pixels.min(first + len);
            let reads = patches.reads(range.clone());
            let mut block = vec![0.0; channels * range.len()];
            let most = depth.div_ceil(depth.div_ceil(DEPTH));
            for first_row in (0..depth).step_by(most) {
                vectorized(
                    #[inline(always)]
                    || {
                        let rows = first_row..depth.min(first_row + most);
                        for (line, panel) in right.panels(rows.len(), range.len()).enumerate() {
                            patches.read((&reads, line), rows.clone(), (panel, 1));
                        }
                    },
                );
                right.add_product(filters.from(0, first_row), &mut block);
            }
            block
        };
        let blocks = (0..pixels)
            .into_par_iter()
            .step_by(len)
            .map(|first| Packed::with_spare(|right| multiply(right, first)));
        Self { blocks: blocks.collect(), len, grid: patches.grid }
    }

    /// Pixel `(row, column)` goes to `first` plus `spacing` times that.
    fn store(
        &self,
        pictures: &mut [f32],
        [_, channels, rows, columns]: [usize; 4],
        [first, spacing]: [[usize; 2]; 2],
        bias: Option<&[f32]>,
    ) {
        let area = self.grid[0] * self.grid[1];
        let plane_len = rows * columns;
        let task = TASK.div_ceil(area);
        pictures.par_chunks_mut(channels * plane_len).enumerate().for_each(|(sample, picture)| {
            picture.par_chunks_mut(task * plane_len).enumerate().for_each(|(number, planes)| {
                for (block, within, done) in runs(sample * area..(sample + 1) * area, self.len) {
                    let block = &self.blocks[block];
                    let place = |pixel: usize| {
                        (first[0] + pixel / self.grid[1] * spacing[0]) * columns
                            + first[1]
                            + pixel % self.grid[1] * spacing[1]
                    };
                    let places: Option<Vec<_>> = (spacing != [1; 2])
                        .then(|| (done..done + within.len()).map(place).collect());
                    let own = block.chunks(block.len() / channels).enumerate().skip(number * task);
                    for (plane, (channel, values)) in planes.chunks_mut(plane_len).zip(own) {
                        let bias = bias.map_or(0.0, |bias| bias[channel]);
                        let values = values[within.clone()].iter().map(|value| value + bias);
                        match &places {
                            Some(places) => places
                                .iter()
                                .zip(values)
                                .for_each(|(&place, value)| plane[place] = value),
                            None => plane[done..]
                                .iter_mut()
                                .zip(values)
                                .for_each(|(pixel, value)| *pixel = value),
                        }
                    }
                }
            });
        });
    }
}
