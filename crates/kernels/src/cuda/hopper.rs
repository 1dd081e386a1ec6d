//! Our own half-precision convolutions for Hopper GPUs, with 3 × 3 taps in space and a stride of 1.
//! Unlike cuDNN's, they skip frames of padding, waste nothing on 96 channels, and add the bias and
//! the residual as they store.

use burn::tensor::FloatDType;

use super::buffer::pointer_or_null;
use super::conv_problem::{Addends, Direction, Operands, Problem};
use super::ffi::launch::{Argument, TensorMap};
use super::scope::StreamScope;
use crate::base::error::Result;
use crate::base::geometry::Dims;
use crate::sources::{Source, Tiling};

/// The channels in a row of shared memory, and its bytes.
const CHUNK: usize = 32;
const ROW: usize = 64;
const MAX_JOBS: usize = 160;

#[derive(Clone, Copy)]
#[repr(C)] // `hopper.cu` declares the same fields.
struct Geometry {
    batch: u32,
    source_frames: u32,
    frames: u32,
    rows: u32,
    columns: u32,
    source_channels: u32,
    channels: u32,
    depth: u32,
    before: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Job {
    first_block: i16,
    blocks: i16,
    first_frame: i16,
    frames: i16,
    output: i16,
    input: [i16; 2],
    shift: [i16; 2],
}

#[repr(C)]
struct Jobs([Job; MAX_JOBS]);

impl Argument for Geometry {}
impl Argument for Jobs {}

impl Problem {
    fn suits_hopper(&self) -> bool {
        let [frames, rows, columns] = self.shape.kernel;
        let filter = [self.shape.outputs(), frames, rows, columns, self.shape.inputs()];
        self.shape.settings.suits_hopper(&filter, self.dtype.into())
    }

    /// The tensor that is read in shifted windows, and the other.
    fn sides(&self) -> (Dims, Dims) {
        match self.direction {
            Direction::InputGradient => (self.shape.output, self.shape.input),
            _ => (self.shape.input, self.shape.output),
        }
    }

    fn geometry(&self) -> Geometry {
        let (source, other) = self.sides();
        let depth = self.shape.kernel[0];
        let before = self.shape.settings.padding[0].0;
        let is_mirrored = self.direction == Direction::InputGradient;
        let [batch, frames, rows, columns, channels] = other.map(|len| len as u32);
        Geometry {
            batch,
            source_frames: source[1] as u32,
            frames,
            rows,
            columns,
            source_channels: source[4] as u32,
            channels,
            depth: depth as u32,
            before: if is_mirrored { depth - 1 - before } else { before } as u32,
        }
    }

    /// The pairs of planes, and the tiles of output channels.
    fn job_counts(&self, channels: usize) -> [usize; 2] {
        let planes = self.shape.kernel[0] * self.shape.inputs().div_ceil(CHUNK);
        [planes.div_ceil(2), self.shape.outputs().div_ceil(channels)]
    }
}

impl StreamScope {
    /// The tilings worth trying. There are none for a problem or a GPU that these kernels don't cover.
    pub(super) fn tilings(&self, problem: Problem) -> Vec<Tiling> {
        let [batch, frames, rows, columns, channels] = problem.sides().1;
        let covered = self.gpu.description.capability == (9, 0)
            && problem.suits_hopper()
            && frames.max(channels) <= i16::MAX as usize;
        if !covered {
            return Vec::new();
        }
        // The widest that wastes the least.
        let width = |choices: &[usize]| {
            let padded = |&width: &usize| channels.next_multiple_of(width);
            choices.iter().copied().min_by_key(padded).unwrap_or(CHUNK)
        };
        if problem.direction == Direction::FilterGradient {
            let tiling = Tiling { channels: width(&[96, 64, 32]), pixels: [16, 8] };
            let jobs: usize = problem.job_counts(tiling.channels).iter().product();
            let fits = jobs <= self.gpu.multiprocessors.min(MAX_JOBS);
            return if fits { vec![tiling] } else { Vec::new() };
        }
        // The registers hold 49,152 sums. Less than that makes more tiles, for a small tensor.
        let narrow = width(&[96, 64, 32]);
        let width = width(&[192, 128, 96, 64, 32]);
        let mut tilings = vec![Tiling {
            channels: width,
            pixels: match width {
                ..=96 => [32, 16],
                _ if rows.is_multiple_of(32) && !columns.is_multiple_of(16) => [32, 8],
                _ => [16, 16],
            },
        }];
        if batch * frames * rows * columns * channels < 4 * 49_152 * self.gpu.multiprocessors {
            tilings.push(Tiling {
                channels: narrow,
                pixels: if narrow == 96 { [32, 8] } else { [16, 8] },
            });
        }
        tilings
    }

    pub(super) fn convolve_on_hopper(
        &mut self,
        problem: Problem,
        tiling: Tiling,
        [x, filter, y]: Operands,
        addends: Addends,
    ) -> Result<()> {
        match problem.direction {
            Direction::Forward => self.fprop_dgrad(problem, tiling, [x, filter, y], addends),
            Direction::InputGradient => self.fprop_dgrad(problem, tiling, [y, filter, x], addends),
            Direction::FilterGradient => self.wgrad(problem, tiling, [x, filter, y]),
        }
    }

    fn fprop_dgrad(
        &mut self,
        problem: Problem,
        tiling: Tiling,
        [from, filter, to]: Operands,
        Addends { bias, residual }: Addends,
    ) -> Result<()> {
        let source = Source::FpropDgrad { dtype: problem.dtype, tiling };
        let geometry = problem.geometry();
        let (read, written) = problem.sides();
        let [rows, columns] = tiling.pixels;
        let len = written[4].next_multiple_of(tiling.channels)
            * problem.shape.taps()
            * read[4].next_multiple_of(CHUNK);
        let arranged = self.allocate(len, problem.dtype)?;
        let mirrored = u32::from(problem.direction == Direction::InputGradient);
        let arguments: [&dyn Argument; 4] =
            [&filter.pointer(), &arranged.pointer(), &geometry, &mirrored];
        self.launch_each(source, "arrange_filter", len / 8, &arguments)?;

        let units = [1, 1, rows, columns, tiling.channels];
        let tiles: usize =
            written.iter().zip(units).map(|(len, unit)| len.div_ceil(unit)).product();
        let map = TensorMap::new(&from.memory, read, [rows + 2, columns + 2, CHUNK])?;
        let stages = 3 * ((rows + 2) * (columns + 2) * ROW).next_multiple_of(512)
            + 4 * 3 * tiling.channels * ROW;
        let sizes = [tiles.min(self.gpu.multiprocessors), 384, stages + 1024];
        let (tiles, taken) = (tiles as u32, self.gpu.counter.pointer());
        let [filter, bias, residual, to] =
            [Some(&arranged), bias, residual, Some(to)].map(pointer_or_null);
        let arguments: [&dyn Argument; 8] =
            [&map, &geometry, &tiles, &taken, &filter, &bias, &residual, &to];
        self.launch_as(source, "fprop_dgrad", sizes, &arguments)
    }

    fn wgrad(&mut self, problem: Problem, tiling: Tiling, [x, filter, dy]: Operands) -> Result<()> {
        let source = Source::Wgrad { dtype: problem.dtype, tiling };
        let geometry = problem.geometry();
        let (jobs, count) = plan_jobs(problem, tiling, self.gpu.multiprocessors);
        let blocks = jobs.0.iter().map(|job| job.blocks as usize).sum();
        let partial = 9 * tiling.channels * 2 * CHUNK;
        let [rows, columns] = tiling.pixels;
        let partials = self.allocate(blocks * partial, FloatDType::F32)?;
        let x = TensorMap::new(&x.memory, problem.shape.input, [rows + 2, columns + 2, CHUNK])?;
        let dy = TensorMap::new(&dy.memory, problem.shape.output, [rows, columns, CHUNK])?;
        let stage = 2 * ((rows + 2) * (columns + 2) * ROW).next_multiple_of(512)
            + tiling.channels / CHUNK * rows * columns * ROW;
        let sizes = [blocks, 256, 4 * stage + 1024];
        self.launch_as(source, "wgrad", sizes, &[&x, &dy, &geometry, &jobs, &partials.pointer()])?;
        let arguments: [&dyn Argument; 4] =
            [&partials.pointer(), &geometry, &jobs, &filter.pointer()];
        self.launch_each(source, "gather_filter", count * partial / 4, &arguments)
    }
}

/// The jobs of a filter's gradient and their number. Each gets blocks in proportion to its frames.
fn plan_jobs(problem: Problem, tiling: Tiling, multiprocessors: usize) -> (Jobs, usize) {
    /// Fewer tiles than this aren't worth a block's partial sums.
    const LEAST_TILES: usize = 6;
    let shape = problem.shape;
    let [pairs, widths] = problem.job_counts(tiling.channels);
    let chunks = shape.inputs().div_ceil(CHUNK);
    let before = shape.settings.padding[0].0;
    let mut all = Jobs([Job::default(); MAX_JOBS]);
    let jobs = &mut all.0[..pairs * widths];
    for (number, job) in jobs.iter_mut().enumerate() {
        let planes = [0, 1].map(|second| number % pairs * 2 + second);
        let taps = planes.map(|plane| (plane / chunks).min(shape.kernel[0] - 1));
        let end = (shape.input[1] + before).saturating_sub(taps[0]).min(shape.output[1]);
        let first = before.saturating_sub(taps[1]).min(end);
        *job = Job {
            first_block: 0,
            blocks: 1,
            first_frame: first as i16,
            // A job with no frames takes one, which reads as zeros.
            frames: (end - first).max(1) as i16,
            output: (number / pairs * tiling.channels) as i16,
            input: [0, 1].map(|i| ((planes[i] - taps[i] * chunks) * CHUNK) as i16),
            shift: taps.map(|tap| tap as i16 - before as i16),
        };
    }
    let [batch, _, rows, columns, _] = shape.output;
    let of_frame = batch * rows.div_ceil(tiling.pixels[0]) * columns.div_ceil(tiling.pixels[1]);
    let load = |job: &Job| (of_frame * job.frames as usize).div_ceil(job.blocks as usize);
    for _ in jobs.len()..multiprocessors {
        let busiest = jobs.iter_mut().max_by_key(|job| load(job));
        let Some(job) = busiest.filter(|job| load(job) > LEAST_TILES) else { break };
        job.blocks += 1;
    }
    (1..jobs.len()).for_each(|next| {
        jobs[next].first_block = jobs[next - 1].first_block + jobs[next - 1].blocks
    });
    (all, pairs * widths)
}
