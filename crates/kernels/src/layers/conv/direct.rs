//! A convolution as products with its patches.

use rayon::prelude::*;

use super::patches::Patches;
use super::product::{Target, convolve, correlate};
use crate::cpu::gemm::{Matrix, WIDTH};
use crate::cpu::parallel::zeros;
use crate::cpu::transpose::transpose;
use crate::layers::sums::sum;
use crate::layers::window::Window;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub input: [usize; 4],
    pub output: [usize; 4],
    pub kernel: [usize; 2],
    pub window: Window,
}

impl Shape {
    pub fn new(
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

    pub fn forward(self, x: &[f32], weight: &[f32], bias: Option<&[f32]>) -> Vec<f32> {
        let outputs = self.output[1];
        let filters = Matrix::new(weight, weight.len() / outputs);
        let mut y = zeros(self.output.iter().product());
        let target = Target { pictures: &mut y, dims: self.output, first: [0; 2], spacing: [1; 2] };
        convolve(filters, &self.patches(x), bias, target);
        y
    }

    /// The inputs whose places leave one remainder by the stride meet the same taps, and are one product.
    pub fn input_gradient(self, weight: &[f32], dy: &[f32]) -> Vec<f32> {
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
            let target = Target { pictures: &mut dx, dims: self.input, first, spacing: stride };
            convolve(filters, &patches, None, target);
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

    pub fn weight_gradient(self, x: &[f32], dy: &[f32]) -> Vec<f32> {
        let patches = self.patches(x);
        let (outputs, depth) = (self.output[1], patches.depth());
        let transposed = correlate(&patches, dy, outputs);
        let mut dw = zeros(transposed.len());
        dw.par_chunks_mut(WIDTH * depth).enumerate().for_each(|(task, filters)| {
            let lens = [depth, filters.len() / depth];
            transpose((&transposed[task * WIDTH..], outputs), (filters, depth), lens);
        });
        dw
    }

    pub fn bias_gradient(self, dy: &[f32]) -> Vec<f32> {
        let [_, outputs, rows, columns] = self.output;
        let mut sums = vec![0.0; outputs];
        dy.chunks(rows * columns)
            .enumerate()
            .for_each(|(plane, dy)| sums[plane % outputs] += sum(dy));
        sums
    }
}
