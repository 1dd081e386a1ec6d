//! Winograd's F(4, 3) down the rows, which halves the arithmetic of a kernel of three rows.
//!
//! Six mixtures of the input's rows are each convolved with a mixture of the kernel's rows, and each
//! four rows of output are mixtures of the six results. Rows stay whole, so all of it is in vectors.
//! An input that isn't finite spoils all four rows.

use std::iter::repeat_n;

use rayon::prelude::*;

use super::direct::Shape;
use crate::cpu::parallel::{TASK, vectorized, zeros};
use crate::cpu::window::Window;

const PARTS: usize = 6;
/// The rows of output that one row of each part makes.
const TILE: usize = 4;
/// With infinity as the sixth. These round less than the usual 0, ±1 and ±2.
const POINTS: [f64; PARTS - 1] = [0.0, 0.625, -0.625, 1.5, -1.5];

/// The share of each of `ROWS` rows in each part.
type Shares<const ROWS: usize> = [[f32; ROWS]; PARTS];
type Parts = [Vec<f32>; PARTS];

/// The powers of each point.
fn output_shares<const ROWS: usize>() -> Shares<ROWS> {
    std::array::from_fn(|part| {
        std::array::from_fn(|row| match POINTS.get(part) {
            Some(point) => point.powi(row as i32) as f32,
            None => f32::from(row == ROWS - 1),
        })
    })
}

fn other_points(part: usize) -> impl Iterator<Item = f64> {
    POINTS.into_iter().enumerate().filter(move |(other, _)| *other != part).map(|(_, point)| point)
}

/// The coefficients of the polynomial whose roots are the other points.
fn input_shares() -> Shares<PARTS> {
    std::array::from_fn(|part| {
        let mut terms = [1.0, 0.0, 0.0, 0.0, 0.0, 0.0];
        for root in other_points(part) {
            let raised = |power: usize| power.checked_sub(1).map_or(0.0, |lower| terms[lower]);
            terms = std::array::from_fn(|power| raised(power) - root * terms[power]);
        }
        terms.map(|term| term as f32)
    })
}

/// The powers of each point, over that polynomial's value there.
fn kernel_shares() -> Shares<3> {
    let mut shares = output_shares();
    for (part, (shares, point)) in shares.iter_mut().zip(POINTS).enumerate() {
        let value: f64 = other_points(part).map(|root| point - root).product();
        *shares = shares.map(|power| (f64::from(power) / value) as f32);
    }
    shares
}

/// A convolution's input and weight, in parts.
pub(super) struct Winograd {
    whole: Shape,
    part: Shape,
    /// A large input's parts are freed after the forward pass, and mixed again for the backward pass.
    x: Option<Parts>,
    weight: Parts,
}

impl Winograd {
    pub fn where_faster(whole: Shape, x: &[f32], weight: &[f32]) -> Option<Self> {
        let Window { stride, dilation, padding } = whole.window;
        let [samples, outputs, frames, rows, columns] = whole.output;
        let [_, inputs, input_frames, _, input_columns] = whole.input;
        let [kernel_frames, kernel_rows, kernel_columns] = whole.kernel;
        let tiles = rows.div_ceil(TILE);
        let fits = kernel_rows == 3 && stride[1] == 1 && dilation[1] == 1;
        // Mixing the pictures pays with many channels, and mixing the kernels with many pixels.
        let pays = kernel_frames * kernel_columns * inputs.min(outputs) >= 48
            && samples * frames * rows * columns >= 512
            && PARTS * tiles <= 2 * rows;
        if !(fits && pays) {
            return None;
        }
        let part = Shape::new(
            [samples, inputs, input_frames, tiles, input_columns],
            [outputs, inputs, kernel_frames, 1, kernel_columns],
            Window { padding: [padding[0], (0, 0), padding[2]], ..whole.window },
        )?;
        let (x, weight) = rayon::join(
            || Mixing::of_input(whole).spread(x),
            || Mixing::of_kernels(whole).spread(&swap_axes(weight, 3, kernel_columns)),
        );
        Some(Self { whole, part, x: Some(x), weight })
    }

    pub fn forward(&mut self, bias: Option<&[f32]>) -> Vec<f32> {
        const MOST_KEPT: usize = 1 << 20;
        let x = self.x.as_ref().expect("there is one forward pass");
        let parts = each_part(|part| self.part.forward(&x[part], &self.weight[part], None));
        self.x.take_if(|x| PARTS * x[0].len() > MOST_KEPT);
        // Each frame is a plane of its own here.
        let frames = self.whole.output[2];
        let of_planes: Option<Vec<_>> =
            bias.map(|bias| bias.iter().flat_map(|&bias| repeat_n(bias, frames)).collect());
        Mixing::of_output(self.whole).collect(&parts, of_planes.as_deref())
    }

    /// The gradients of the input `x` and of the weight, if they are wanted.
    pub fn gradients(
        self,
        x: &[f32],
        dy: &[f32],
        [for_x, for_weight]: [bool; 2],
    ) -> (Option<Vec<f32>>, Option<Vec<f32>>) {
        let Self { whole, part: shape, x: kept, weight } = self;
        let dy = Mixing::of_output(whole).spread(dy);
        let of_x = || {
            let parts = each_part(|part| shape.input_gradient(&weight[part], &dy[part]));
            Mixing::of_input(whole).collect(&parts, None)
        };
        let of_weight = || {
            let x = kept.unwrap_or_else(|| Mixing::of_input(whole).spread(x));
            let parts = each_part(|part| shape.weight_gradient(&x[part], &dy[part]));
            let rows = Mixing::of_kernels(whole).collect(&parts, None);
            swap_axes(&rows, rows.len() / (3 * whole.kernel[2]), whole.kernel[2])
        };
        rayon::join(|| for_x.then(of_x), || for_weight.then(of_weight))
    }
}

fn each_part(work: impl Fn(usize) -> Vec<f32> + Sync) -> Parts {
    let mut parts = Parts::default();
    parts.par_iter_mut().enumerate().for_each(|(number, part)| *part = work(number));
    parts
}

/// Swaps the first two axes of an array whose last two have these lengths.
fn swap_axes(values: &[f32], second: usize, last: usize) -> Vec<f32> {
    let first = values.len() / (second * last);
    let mut swapped = vec![0.0; values.len()];
    let mut copy = |from: usize, to: usize| match last {
        3 => swapped[to..][..3].copy_from_slice(&values[from..][..3]),
        _ => swapped[to..][..last].copy_from_slice(&values[from..][..last]),
    };
    for i in 0..first {
        (0..second).for_each(|j| copy((i * second + j) * last, (j * first + i) * last));
    }
    swapped
}

/// Row `i` of a part's plane mixes the whole plane's `ROWS` rows from `TILE · i − top` on.
#[derive(Clone, Copy)]
struct Mixing<const ROWS: usize> {
    shares: Shares<ROWS>,
    /// Of a whole plane.
    rows: usize,
    columns: usize,
    top: usize,
    /// The rows of a part's plane.
    tiles: usize,
}

impl Mixing<PARTS> {
    fn of_input(Shape { input: [.., rows, columns], output, window, .. }: Shape) -> Self {
        let (top, tiles) = (window.padding[1].0, output[3].div_ceil(TILE));
        Self { shares: input_shares(), rows, columns, top, tiles }
    }
}

impl Mixing<TILE> {
    fn of_output(Shape { output: [.., rows, columns], .. }: Shape) -> Self {
        Self { shares: output_shares(), rows, columns, top: 0, tiles: rows.div_ceil(TILE) }
    }
}

impl Mixing<3> {
    /// All kernels side by side make one plane, since their own rows are too short for vectors.
    fn of_kernels(Shape { input, output, kernel: [frames, rows, columns], .. }: Shape) -> Self {
        let columns = input[1] * output[1] * frames * columns;
        Self { shares: kernel_shares(), rows, columns, top: 0, tiles: 1 }
    }
}

impl<const ROWS: usize> Mixing<ROWS> {
    /// Where a tile's row starts in the whole plane, unless it is padding.
    #[inline(always)]
    fn start(&self, tile: usize, row: usize) -> Option<usize> {
        let row = (TILE * tile + row).checked_sub(self.top).filter(|&row| row < self.rows)?;
        Some(row * self.columns)
    }

    fn spread(self, whole: &[f32]) -> Parts {
        let (area, part_area) = (self.rows * self.columns, self.tiles * self.columns);
        let planes = TASK.div_ceil(area);
        let mut parts = each_part(|_| vec![0.0; whole.len() / area * part_area]);
        let mut chunks = parts.each_mut().map(|part| part.chunks_mut(planes * part_area));
        let tasks = whole.chunks(planes * area).map(|whole| {
            (whole, chunks.each_mut().map(|chunks| chunks.next().unwrap_or_default()))
        });
        let padding = vec![0.0; self.columns];
        tasks.collect::<Vec<_>>().into_par_iter().for_each(|(whole, mut parts)| {
            vectorized!({
                for (number, plane) in whole.chunks(area).enumerate() {
                    for tile in 0..self.tiles {
                        let mut rows = [&padding[..]; ROWS];
                        for (row, values) in rows.iter_mut().enumerate() {
                            if let Some(start) = self.start(tile, row) {
                                *values = &plane[start..];
                            }
                        }
                        let start = number * part_area + tile * self.columns;
                        for (part, shares) in parts.iter_mut().zip(&self.shares) {
                            add_mixture(&mut part[start..][..self.columns], &rows, shares);
                        }
                    }
                }
            });
        });
        parts
    }

    /// The transpose of [`spread`](Self::spread), with a `bias` for each plane in turn.
    fn collect(self, parts: &Parts, bias: Option<&[f32]>) -> Vec<f32> {
        let (area, part_area) = (self.rows * self.columns, self.tiles * self.columns);
        let planes = TASK.div_ceil(area);
        let shares: [_; ROWS] = std::array::from_fn(|row| self.shares.map(|shares| shares[row]));
        let mut whole = zeros(parts[0].len() / part_area * area);
        whole.par_chunks_mut(planes * area).enumerate().for_each(|(task, whole)| {
            vectorized!({
                for (number, plane) in (task * planes..).zip(whole.chunks_mut(area)) {
                    if let Some(bias) = bias {
                        plane.fill(bias[number % bias.len()]);
                    }
                    for tile in 0..self.tiles {
                        let mut rows = [&[][..]; PARTS];
                        for (values, part) in rows.iter_mut().zip(parts) {
                            *values = &part[number * part_area + tile * self.columns..];
                        }
                        for (row, shares) in shares.iter().enumerate() {
                            if let Some(start) = self.start(tile, row) {
                                add_mixture(&mut plane[start..][..self.columns], &rows, shares);
                            }
                        }
                    }
                }
            });
        });
        whole
    }
}

#[inline(always)]
fn add_mixture<const N: usize>(sums: &mut [f32], rows: &[&[f32]; N], shares: &[f32; N]) {
    const LANES: usize = 8;
    let (vectors, rest) = sums.as_chunks_mut::<LANES>();
    for (number, vector) in vectors.iter_mut().enumerate() {
        let mut sums = *vector;
        for (row, share) in rows.iter().zip(shares) {
            let values = &row[number * LANES..][..LANES];
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += share * value);
        }
        *vector = sums;
    }
    for (column, sum) in (vectors.len() * LANES..).zip(rest) {
        for (row, share) in rows.iter().zip(shares) {
            *sum += share * row[column];
        }
    }
}
