//! The kernels of a pass, as launches on our stream.

use std::sync::MutexGuard;

use burn::tensor::{Device, FloatDType};

use super::buffer::{Buffer, pointer_or_null};
use super::conv::Convolutions;
use super::conv_problem::{Addends, Direction, Operands, Problem};
use super::ffi::cublas::Cublas;
use super::ffi::launch::Argument;
use super::kernel::{Row, Source, THREADS, pack_width};
use super::locks::PerGpu;
use super::scope::StreamScope;
use crate::base::error::Result;
use crate::base::geometry::{ConvShape, Dims, Matrices, View, volume};
use crate::base::tuning::Tuning;
use crate::engine::{DropoutMask, Engine, NormForm, Taps};

pub(crate) struct Cuda {
    libraries: MutexGuard<'static, Libraries>,
    pub(super) scope: StreamScope,
}

/// Each is loaded when a pass first needs it.
#[derive(Default)]
struct Libraries {
    convolutions: Option<Convolutions>,
    cublas: Option<Cublas>,
}

#[repr(C)]
struct Strides {
    dims: [u32; 5],
    from: [u32; 5],
    to: [u32; 5],
}

impl Argument for Strides {}

/// Tensor cores want channels in eights, so cuDNN sees the rest padded with zeros.
fn aligned(shape: &ConvShape) -> ConvShape {
    let mut shape = *shape;
    shape.input[4] = shape.input[4].next_multiple_of(8);
    shape.output[4] = shape.output[4].next_multiple_of(8);
    shape
}

impl Cuda {
    pub(super) fn new(device: &Device) -> Result<Self> {
        static LIBRARIES: PerGpu<Libraries> = PerGpu::new();
        let scope = StreamScope::begin(device)?;
        Ok(Self { libraries: LIBRARIES.lock(scope.gpu.index), scope })
    }

    /// Launches a thread for each `width` of `len` elements. The kernel's first parameter is their count.
    fn each(
        &mut self,
        name: &'static str,
        dtype: FloatDType,
        (len, width): (usize, usize),
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let count = len / width;
        let blocks = count.div_ceil(THREADS);
        let count = count as u32;
        self.scope.launch(
            Source::Elementwise { dtype, width },
            name,
            blocks,
            &[&[&count as &dyn Argument], arguments].concat(),
        )
    }

    fn copy(&mut self, source: &Buffer, from: View, target: &Buffer, to: View) -> Result<()> {
        let packs = |view: &View| {
            let starts = view.strides[..4].iter().chain([&view.offset, &view.dims[4]]);
            view.strides[4] == 1 && starts.into_iter().all(|&start| pack_width(start) > 1)
        };
        let width = if packs(&from) && packs(&to) { pack_width(from.dims[4]) } else { 1 };
        let in_packs = |view: View| view.strides.map(|stride| stride.div_ceil(width) as u32);
        let mut dims = from.dims.map(|len| len as u32);
        dims[4] /= width as u32;
        let strides = Strides { dims, from: in_packs(from), to: in_packs(to) };
        let source = source.skip(from.offset);
        let target = target.skip(to.offset);
        self.each(
            "copy_strided",
            source.dtype,
            (from.len(), width),
            &[&source.pointer(), &target.pointer(), &strides],
        )
    }

    /// Pads or crops the channels.
    fn refit(&mut self, x: &Buffer, from: Dims, to: Dims) -> Result<Buffer> {
        match from[4].cmp(&to[4]) {
            std::cmp::Ordering::Equal => Ok(x.clone()),
            std::cmp::Ordering::Less => {
                self.scatter(&[(x, View::dense(to).narrow(4, 0, from[4]))], volume(&to))
            }
            std::cmp::Ordering::Greater => self.gather(x, View::dense(from).narrow(4, 0, to[4])),
        }
    }

    /// Returns whether the addends were added.
    fn convolve(
        &mut self,
        direction: Direction,
        shape: ConvShape,
        buffers: Operands,
        addends: Addends,
    ) -> Result<bool> {
        let convolutions = match &mut self.libraries.convolutions {
            Some(convolutions) => convolutions,
            none => none.insert(Convolutions::new(self.scope.gpu)?),
        };
        let problem = Problem {
            direction,
            shape,
            dilation: [1; 3],
            groups: 1,
            has_addends: true,
            dtype: buffers[0].dtype,
            tuning: Tuning::current(),
        };
        convolutions.run(&mut self.scope, problem, buffers, addends)
    }

    fn add_in_place(&mut self, y: &Buffer, addends: Addends, channels: usize) -> Result<()> {
        let width = pack_width(channels);
        let packs = (channels / width) as u32;
        self.each(
            "add_bias_and_residual",
            y.dtype,
            (y.len, width),
            &[
                &y.pointer(),
                &pointer_or_null(addends.bias),
                &pointer_or_null(addends.residual),
                &packs,
            ],
        )
    }

    fn pixel_blocks(&self, pixels: usize, row: Row, per_multiprocessor: usize) -> usize {
        (pixels * row.lanes())
            .div_ceil(THREADS)
            .min(self.scope.gpu.multiprocessors * per_multiprocessor)
    }

    /// Runs a kernel that leaves `N` rows of sums for each block, and adds each kind up. Its first
    /// parameters are the pixels of `x` and those rows.
    fn sum_over_pixels<const N: usize>(
        &mut self,
        name: &'static str,
        x: &Buffer,
        row: Row,
        arguments: &[&dyn Argument],
    ) -> Result<[Buffer; N]> {
        let source = Source::Rows { dtype: x.dtype, row };
        let channels = row.channels;
        let pixels = x.len / channels;
        let len = N * channels;
        let blocks = self.pixel_blocks(pixels, row, 4);
        let partials = self.scope.allocate(blocks * len, FloatDType::F32)?;
        let sums = self.scope.allocate(len, FloatDType::F32)?;
        let first: [&dyn Argument; 2] = [&(pixels as u32), &partials.pointer()];
        self.scope.launch(source, name, blocks, &[&first, arguments].concat())?;
        self.scope.launch(
            source,
            "sum_partials",
            len,
            &[&partials.pointer(), &sums.pointer(), &(blocks as u32)],
        )?;
        Ok(std::array::from_fn(|index| sums.part(index * channels, channels)))
    }
}

impl Engine for Cuda {
    type Buffer = Buffer;

    fn cast(&mut self, x: &Buffer, dtype: FloatDType) -> Result<Buffer> {
        let (name, half) = match (x.dtype, dtype) {
            (from, to) if from == to => return Ok(x.clone()),
            (FloatDType::F32, to) => ("from_f32", to),
            (from, _) => ("to_f32", from),
        };
        let y = self.scope.allocate(x.len, dtype)?;
        self.each(name, half, (x.len, pack_width(x.len)), &[&x.pointer(), &y.pointer()])?;
        Ok(y)
    }

    fn gather(&mut self, x: &Buffer, view: View) -> Result<Buffer> {
        let dense = self.scope.allocate(view.len(), x.dtype)?;
        self.copy(x, view, &dense, View::dense(view.dims))?;
        Ok(dense)
    }

    fn scatter(&mut self, parts: &[(&Buffer, View)], len: usize) -> Result<Buffer> {
        let whole = self.scope.allocate(len, parts[0].0.dtype)?;
        if parts.iter().map(|(part, _)| part.len).sum::<usize>() < len {
            whole.memory.fill(&self.scope.gpu.stream, 0)?;
        }
        for (part, view) in parts {
            self.copy(part, View::dense(view.dims), &whole, *view)?;
        }
        Ok(whole)
    }

    fn add(&mut self, x: &Buffer, y: &Buffer) -> Result<Buffer> {
        let sum = self.scope.allocate(x.len, x.dtype)?;
        self.each(
            "add",
            x.dtype,
            (x.len, pack_width(x.len)),
            &[&x.pointer(), &y.pointer(), &sum.pointer()],
        )?;
        Ok(sum)
    }

    fn sum_quads(&mut self, x: &Buffer, dims: Dims) -> Result<Buffer> {
        let y = self.scope.allocate(volume(&dims), x.dtype)?;
        let width = pack_width(dims[4]);
        let columns = dims[3] as u32;
        let packs = (dims[4] / width) as u32;
        self.each(
            "sum_quads",
            x.dtype,
            (y.len, width),
            &[&x.pointer(), &y.pointer(), &columns, &packs],
        )?;
        Ok(y)
    }

    fn dropout(&mut self, x: &Buffer, mask: DropoutMask) -> Result<Buffer> {
        let y = self.scope.allocate(x.len, x.dtype)?;
        self.each(
            "dropout",
            x.dtype,
            (x.len, pack_width(x.len)),
            &[&x.pointer(), &y.pointer(), &mask.seed, &mask.threshold, &mask.gain()],
        )?;
        Ok(y)
    }

    fn filter(&mut self, weight: &Buffer, shape: &ConvShape, dtype: FloatDType) -> Result<Buffer> {
        let padded = aligned(shape);
        let pairs = padded.outputs() * padded.inputs();
        let filter = self.scope.allocate(pairs * shape.taps(), dtype)?;
        let [outputs, inputs, padded, taps] =
            [shape.outputs(), shape.inputs(), padded.inputs(), shape.taps()].map(|n| n as u32);
        self.each(
            "pack_filter",
            dtype,
            (pairs, 1),
            &[&weight.pointer(), &filter.pointer(), &outputs, &inputs, &padded, &taps],
        )?;
        Ok(filter)
    }

    fn conv(
        &mut self,
        x: &Buffer,
        filter: &Buffer,
        bias: Option<&Buffer>,
        residual: Option<&Buffer>,
        shape: &ConvShape,
    ) -> Result<Buffer> {
        let padded = aligned(shape);
        let x = self.refit(x, shape.input, padded.input)?;
        let y = self.scope.allocate(volume(&padded.output), x.dtype)?;
        let addends = Addends { bias, residual };
        // The addends don't have the padded channels.
        let fit = padded.output == shape.output;
        let offered = if fit { addends } else { Addends::default() };
        let added = self.convolve(Direction::Forward, padded, [&x, filter, &y], offered)?;
        let y = self.refit(&y, padded.output, shape.output)?;
        if (bias.is_some() || residual.is_some()) && !(fit && added) {
            self.add_in_place(&y, addends, shape.outputs())?;
        }
        Ok(y)
    }

    fn conv_input_gradient(
        &mut self,
        dy: &Buffer,
        filter: &Buffer,
        bias: Option<&Buffer>,
        shape: &ConvShape,
    ) -> Result<Buffer> {
        let padded = aligned(shape);
        let dy = self.refit(dy, shape.output, padded.output)?;
        let dx = self.scope.allocate(volume(&padded.input), dy.dtype)?;
        self.convolve(Direction::InputGradient, padded, [&dx, filter, &dy], Addends::default())?;
        let dx = self.refit(&dx, padded.input, shape.input)?;
        if bias.is_some() {
            self.add_in_place(&dx, Addends { bias, residual: None }, shape.inputs())?;
        }
        Ok(dx)
    }

    fn conv_weight_gradient(
        &mut self,
        dy: &Buffer,
        x: &Buffer,
        shape: &ConvShape,
    ) -> Result<Buffer> {
        let padded = aligned(shape);
        let x = self.refit(x, shape.input, padded.input)?;
        let dy = self.refit(dy, shape.output, padded.output)?;
        let filter =
            self.scope.allocate(padded.outputs() * padded.inputs() * shape.taps(), dy.dtype)?;
        self.convolve(Direction::FilterGradient, padded, [&x, &filter, &dy], Addends::default())?;
        let weight = self
            .scope
            .allocate(shape.outputs() * shape.inputs() * shape.taps(), FloatDType::F32)?;
        let [inputs, padded, taps] =
            [shape.inputs(), padded.inputs(), shape.taps()].map(|n| n as u32);
        self.each(
            "unpack_filter",
            dy.dtype,
            (weight.len, 1),
            &[&filter.pointer(), &weight.pointer(), &inputs, &padded, &taps],
        )?;
        Ok(weight)
    }

    fn map_taps(&mut self, x: &Buffer, way: Taps, outputs: usize) -> Result<Buffer> {
        let (name, from, to) = match way {
            Taps::Spread => ("spread_taps", 9, 16),
            Taps::Collect => ("collect_taps", 16, 9),
        };
        let y = self.scope.allocate(x.len / from * to, FloatDType::F32)?;
        let [outputs, inputs] = [outputs, x.len / from / outputs].map(|n| n as u32);
        self.each(
            name,
            FloatDType::F32,
            (y.len, 1),
            &[&x.pointer(), &y.pointer(), &outputs, &inputs],
        )?;
        Ok(y)
    }

    fn channel_sums(&mut self, x: &Buffer, channels: usize) -> Result<Buffer> {
        let [sums] =
            self.sum_over_pixels("channel_sums", x, Row::new(channels), &[&x.pointer()])?;
        Ok(sums)
    }

    fn norm(&mut self, x: &Buffer, gamma: &Buffer, form: NormForm) -> Result<Buffer> {
        let y = self.scope.allocate(x.len, x.dtype)?;
        let channels = gamma.len;
        let pixels = x.len / gamma.len;
        let source = Source::Rows { dtype: x.dtype, row: Row::new(channels) };
        let blocks = self.pixel_blocks(pixels, Row::new(channels), 24);
        self.scope.launch(
            source,
            "normalize",
            blocks,
            &[
                &(pixels as u32),
                &x.pointer(),
                &gamma.pointer(),
                &y.pointer(),
                &u32::from(form.silu),
                &form.added_to_squares,
            ],
        )?;
        Ok(y)
    }

    fn norm_gradients(
        &mut self,
        dy: &Buffer,
        x: &Buffer,
        gamma: &Buffer,
        earlier: Option<&Buffer>,
        form: NormForm,
    ) -> Result<(Buffer, Buffer, Option<Buffer>)> {
        let dx = self.scope.allocate(x.len, x.dtype)?;
        let earlier = pointer_or_null(earlier);
        let silu = u32::from(form.silu);
        let arguments: [&dyn Argument; 7] = [
            &dy.pointer(),
            &x.pointer(),
            &gamma.pointer(),
            &earlier,
            &dx.pointer(),
            &silu,
            &form.added_to_squares,
        ];
        let [d_gamma, sums] =
            self.sum_over_pixels("normalize_gradients", x, Row::lean(gamma.len), &arguments)?;
        Ok((dx, d_gamma, Some(sums)))
    }

    fn matmul(
        &mut self,
        a: (&Buffer, Matrices),
        b: (&Buffer, Matrices),
        scale: f32,
        dtype: FloatDType,
    ) -> Result<Buffer> {
        let product = self.scope.allocate(a.1.count * a.1.dims().0 * b.1.dims().1, dtype)?;
        let cublas = match &mut self.libraries.cublas {
            Some(cublas) => cublas,
            none => none.insert(Cublas::new(&self.scope.gpu.stream)?),
        };
        let operands = [a, b].map(|(buffer, matrices)| (&buffer.memory, matrices));
        cublas.matmul(operands, a.0.dtype, scale, (&product.memory, dtype))?;
        Ok(product)
    }

    fn softmax(&mut self, scores: &Buffer, width: usize, dtype: FloatDType) -> Result<Buffer> {
        let y = self.scope.allocate(scores.len, dtype)?;
        let source = Source::Elementwise { dtype, width: 1 };
        self.scope.launch(
            source,
            "softmax",
            y.len / width,
            &[&scores.pointer(), &y.pointer(), &(width as u32)],
        )?;
        Ok(y)
    }

    fn softmax_gradient(&mut self, y: &Buffer, dy: &Buffer, width: usize) -> Result<Buffer> {
        let d_scores = self.scope.allocate(y.len, y.dtype)?;
        let source = Source::Elementwise { dtype: y.dtype, width: 1 };
        self.scope.launch(
            source,
            "softmax_gradient",
            y.len / width,
            &[&y.pointer(), &dy.pointer(), &d_scores.pointer(), &(width as u32)],
        )?;
        Ok(d_scores)
    }
}
