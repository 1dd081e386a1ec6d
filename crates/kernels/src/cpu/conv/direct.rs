//! A convolution as products with its patches.

use rayon::prelude::*;

use super::patches::{AXES, Patches, position};
use super::product::{Target, convolve, correlate};
use crate::cpu::gemm::{Matrix, WIDTH};
use crate::cpu::math::sum;
use crate::cpu::parallel::zeros;
use crate::cpu::transpose::transpose;
use crate::cpu::window::Window;

/// The input and the output are `[samples, channels, frames, rows, columns]`.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub input: [usize; 5],
    pub output: [usize; 5],
    pub kernel: [usize; 3],
    pub window: Window<3>,
}

impl Shape {
    pub fn new(
        input @ [samples, channels, size @ ..]: [usize; 5],
        [outputs, inputs, kernel @ ..]: [usize; 5],
        window: Window<3>,
    ) -> Option<Self> {
        let [frames, rows, columns] = window.outputs(size, kernel)?;
        let output = [samples, outputs, frames, rows, columns];
        // Patches count places in 32 bits.
        let fits = [input, output].iter().all(|dims| dims.iter().product::<usize>() < 1 << 30);
        (fits && inputs == channels).then_some(Self { input, output, kernel, window })
    }

    /// How far each tap is from the pixel that an output's place times the stride names.
    fn taps(self) -> impl Iterator<Item = [isize; 3]> {
        let Window { dilation, padding, .. } = self.window;
        positions(self.kernel).map(move |tap| {
            AXES.map(|axis| (tap[axis] * dilation[axis]) as isize - padding[axis].0 as isize)
        })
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
        let target = Target { pictures: &mut y, dims: self.output, first: [0; 3], spacing: [1; 3] };
        convolve(filters, &self.patches(x), bias, target);
        y
    }

    /// The inputs whose places leave one remainder by the stride meet the same taps, and are one product.
    pub fn input_gradient(self, weight: &[f32], dy: &[f32]) -> Vec<f32> {
        let [inputs, outputs] = [self.input[1], self.output[1]];
        let stride = self.window.stride;
        let mut dx = zeros(self.input.iter().product());
        for first in positions(AXES.map(|axis| stride[axis].min(self.input[axis + 2]))) {
            let (mut numbers, mut taps) = (Vec::new(), Vec::new());
            for (number, tap) in self.taps().enumerate() {
                let reach = AXES.map(|axis| first[axis] as isize - tap[axis]);
                if AXES.iter().all(|&axis| reach[axis] % stride[axis] as isize == 0) {
                    numbers.push(number);
                    taps.push(AXES.map(|axis| reach[axis] / stride[axis] as isize));
                }
            }
            if taps.is_empty() {
                continue;
            }
            let depth = outputs * taps.len();
            let reordered =
                (self.kernel != [1; 3]).then(|| self.filters_of_inputs(weight, &numbers));
            let filters = match &reordered {
                Some(filters) => Matrix::new(filters, depth),
                None => Matrix::new(weight, inputs).transposed(),
            };
            let grid = AXES.map(|axis| (self.input[axis + 2] - first[axis]).div_ceil(stride[axis]));
            let patches = Patches { pictures: dy, dims: self.output, grid, step: [1; 3], taps };
            let target = Target { pictures: &mut dx, dims: self.input, first, spacing: stride };
            convolve(filters, &patches, None, target);
        }
        dx
    }

    /// The weights of these `taps`, by input, output and tap.
    fn filters_of_inputs(self, weight: &[f32], taps: &[usize]) -> Vec<f32> {
        let [inputs, outputs] = [self.input[1], self.output[1]];
        let all_taps = self.kernel.iter().product::<usize>();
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
        let [_, outputs, frames, rows, columns] = self.output;
        let mut sums = vec![0.0; outputs];
        dy.chunks(frames * rows * columns)
            .enumerate()
            .for_each(|(plane, dy)| sums[plane % outputs] += sum(dy));
        sums
    }
}

/// Every position in a box of this size, in the order of memory.
fn positions(size: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..size.iter().product()).map(move |index| position(index, size))
}
