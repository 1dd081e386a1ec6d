//! A pass's primitive operations, as launches on our stream.

use burn::tensor::{DType, Device, FloatDType, Shape};

use super::Stretch;
use super::buffer::{Buffer, address_or_null};
use super::conv::{Addends, Convolutions, Direction, Problem};
use super::ffi::cublas::Cublas;
use super::ffi::driver::{self, Argument};
use super::kernel::{Row, Source, THREADS, pack_width};
use super::stretch::check_len;
use crate::AnyTensor;
use crate::error::Result;
use crate::layout::ALIGNMENT;
use crate::pass::engine::{Engine, Outcome};
use crate::pass::geometry::{ConvShape, Dims, Matrices, View, volume};
use crate::pass::graph::{Dropout, Program};
use crate::pass::upsampled::Taps;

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

impl Stretch {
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
        self.launch(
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
        let (source_start, target_start) =
            (source.address_of(from.offset), target.address_of(to.offset));
        self.each(
            "copy_strided",
            source.dtype,
            (from.len(), width),
            &[&source_start, &target_start, &strides],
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

    fn convolve(
        &mut self,
        direction: Direction,
        shape: ConvShape,
        buffers: [&Buffer; 3],
        addends: Addends,
    ) -> Result<bool> {
        let mut convolutions =
            self.state.convolutions.take().map_or_else(|| Convolutions::new(self.gpu), Ok)?;
        let problem =
            Problem { direction, shape, dtype: buffers[0].dtype, tuning: crate::Tuning::current() };
        let outcome =
            convolutions.run(self, problem, buffers.map(|buffer| buffer.address), addends);
        self.state.convolutions = Some(convolutions);
        outcome
    }

    fn add_in_place(&mut self, y: &Buffer, addends: Addends, channels: usize) -> Result<()> {
        let width = pack_width(channels);
        let packs = (channels / width) as u32;
        self.each(
            "add_bias_and_residual",
            y.dtype,
            (y.len, width),
            &[&y.address, &addends.bias, &addends.residual, &packs],
        )
    }

    fn pixel_blocks(&self, pixels: usize, row: Row, per_multiprocessor: usize) -> usize {
        (pixels * row.lanes()).div_ceil(THREADS).min(self.gpu.multiprocessors * per_multiprocessor)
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
        let (source, channels) = (Source::Rows { dtype: x.dtype, row }, row.channels);
        let (pixels, len) = (x.len / channels, N * channels);
        let blocks = self.pixel_blocks(pixels, row, 4);
        let (partials, sums) =
            (self.allocate(blocks * len, FloatDType::F32)?, self.allocate(len, FloatDType::F32)?);
        let first: [&dyn Argument; 2] = [&(pixels as u32), &partials.address];
        self.launch(source, name, blocks, &[&first, arguments].concat())?;
        self.launch(
            source,
            "sum_partials",
            len,
            &[&partials.address, &sums.address, &(blocks as u32)],
        )?;
        Ok(std::array::from_fn(|index| sums.part(index * channels, channels)))
    }
}

impl Engine for Stretch {
    type Buffer = Buffer;

    fn open(device: &Device) -> Result<Self> {
        Self::begin(device)
    }

    fn import(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<Buffer>> {
        tensors.iter().try_for_each(|tensor| check_len(tensor.len()))?;
        Ok(self.borrow(tensors)?.into_iter().map(Buffer::leased).collect())
    }

    /// All results share one of Burn's allocations, since each costs a round trip to its thread.
    fn export(&mut self, buffers: Vec<(Buffer, Shape)>) -> Result<Vec<AnyTensor>> {
        let room = |buffer: &Buffer| buffer.bytes().next_multiple_of(ALIGNMENT * size_of::<f32>());
        let bytes: usize = buffers.iter().map(|(buffer, _)| room(buffer)).sum();
        let (whole, mut end) = (self.output([bytes].into(), DType::U8)?, 0);
        let place = |(buffer, _): &(Buffer, Shape)| {
            end += room(buffer);
            end - room(buffer)
        };
        let offsets: Vec<_> = buffers.iter().map(place).collect();
        let targets = offsets.iter().map(|&offset| whole.address + offset as u64);
        self.copy_all(buffers.iter().map(|(buffer, _)| buffer).zip(targets))?;
        let part =
            |((buffer, shape), offset): ((Buffer, Shape), _)| (offset, shape, buffer.dtype.into());
        Ok(whole.parts(buffers.into_iter().zip(offsets).map(part)))
    }

    fn shortcut(
        &mut self,
        program: &Program,
        leaves: &[Buffer],
        tracked: &[bool],
    ) -> Result<Option<Outcome<Self>>> {
        self.replay(program, leaves, tracked)
    }

    fn cast(&mut self, x: &Buffer, dtype: FloatDType) -> Result<Buffer> {
        let (name, half) = match (x.dtype, dtype) {
            (from, to) if from == to => return Ok(x.clone()),
            (FloatDType::F32, to) => ("from_f32", to),
            (from, _) => ("to_f32", from),
        };
        let y = self.allocate(x.len, dtype)?;
        self.each(name, half, (x.len, pack_width(x.len)), &[&x.address, &y.address])?;
        Ok(y)
    }

    fn gather(&mut self, x: &Buffer, view: View) -> Result<Buffer> {
        let dense = self.allocate(view.len(), x.dtype)?;
        self.copy(x, view, &dense, View::dense(view.dims))?;
        Ok(dense)
    }

    fn scatter(&mut self, parts: &[(&Buffer, View)], len: usize) -> Result<Buffer> {
        let whole = self.allocate(len, parts[0].0.dtype)?;
        if parts.iter().map(|(part, _)| part.len).sum::<usize>() < len {
            driver::fill(&self.gpu.stream, whole.address, 0, whole.bytes())?;
        }
        for (part, view) in parts {
            self.copy(part, View::dense(view.dims), &whole, *view)?;
        }
        Ok(whole)
    }

    fn add(&mut self, x: &Buffer, y: &Buffer) -> Result<Buffer> {
        let sum = self.allocate(x.len, x.dtype)?;
        self.each(
            "add",
            x.dtype,
            (x.len, pack_width(x.len)),
            &[&x.address, &y.address, &sum.address],
        )?;
        Ok(sum)
    }

    fn sum_quads(&mut self, x: &Buffer, dims: Dims) -> Result<Buffer> {
        let (y, width) = (self.allocate(volume(&dims), x.dtype)?, pack_width(dims[4]));
        let (columns, packs) = (dims[3] as u32, (dims[4] / width) as u32);
        self.each(
            "sum_quads",
            x.dtype,
            (y.len, width),
            &[&x.address, &y.address, &columns, &packs],
        )?;
        Ok(y)
    }

    fn dropout(
        &mut self,
        x: &Buffer,
        dropout @ Dropout { seed, threshold }: Dropout,
    ) -> Result<Buffer> {
        let y = self.allocate(x.len, x.dtype)?;
        self.each(
            "dropout",
            x.dtype,
            (x.len, pack_width(x.len)),
            &[&x.address, &y.address, &seed, &threshold, &dropout.gain()],
        )?;
        Ok(y)
    }

    fn filter(&mut self, weight: &Buffer, shape: &ConvShape, dtype: FloatDType) -> Result<Buffer> {
        let padded = aligned(shape);
        let pairs = padded.outputs() * padded.inputs();
        let filter = self.allocate(pairs * shape.taps(), dtype)?;
        let [outputs, inputs, padded, taps] =
            [shape.outputs(), shape.inputs(), padded.inputs(), shape.taps()].map(|n| n as u32);
        self.each(
            "pack_filter",
            dtype,
            (pairs, 1),
            &[&weight.address, &filter.address, &outputs, &inputs, &padded, &taps],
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
        let y = self.allocate(volume(&padded.output), x.dtype)?;
        let addends = Addends { bias: address_or_null(bias), residual: address_or_null(residual) };
        let offered = if padded.output == shape.output { addends } else { Addends::default() };
        let added = self.convolve(Direction::Forward, padded, [&x, filter, &y], offered)?;
        let y = self.refit(&y, padded.output, shape.output)?;
        if addends != if added { offered } else { Addends::default() } {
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
        let dx = self.allocate(volume(&padded.input), dy.dtype)?;
        self.convolve(Direction::InputGradient, padded, [&dx, filter, &dy], Addends::default())?;
        let dx = self.refit(&dx, padded.input, shape.input)?;
        if let Some(bias) = bias {
            self.add_in_place(&dx, Addends { bias: bias.address, residual: 0 }, shape.inputs())?;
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
        let (x, dy) = (
            self.refit(x, shape.input, padded.input)?,
            self.refit(dy, shape.output, padded.output)?,
        );
        let filter = self.allocate(padded.outputs() * padded.inputs() * shape.taps(), dy.dtype)?;
        self.convolve(Direction::FilterGradient, padded, [&x, &filter, &dy], Addends::default())?;
        let weight =
            self.allocate(shape.outputs() * shape.inputs() * shape.taps(), FloatDType::F32)?;
        let [inputs, padded, taps] =
            [shape.inputs(), padded.inputs(), shape.taps()].map(|n| n as u32);
        self.each(
            "unpack_filter",
            dy.dtype,
            (weight.len, 1),
            &[&filter.address, &weight.address, &inputs, &padded, &taps],
        )?;
        Ok(weight)
    }

    fn map_taps(&mut self, x: &Buffer, way: Taps, outputs: usize) -> Result<Buffer> {
        let (name, from, to) = match way {
            Taps::Spread => ("spread_taps", 9, 16),
            Taps::Collect => ("collect_taps", 16, 9),
        };
        let y = self.allocate(x.len / from * to, FloatDType::F32)?;
        let [outputs, inputs] = [outputs, x.len / from / outputs].map(|n| n as u32);
        self.each(name, FloatDType::F32, (y.len, 1), &[&x.address, &y.address, &outputs, &inputs])?;
        Ok(y)
    }

    fn channel_sums(&mut self, x: &Buffer, channels: usize) -> Result<Buffer> {
        let [sums] = self.sum_over_pixels("channel_sums", x, Row::new(channels), &[&x.address])?;
        Ok(sums)
    }

    fn norm(&mut self, x: &Buffer, gamma: &Buffer, silu: bool) -> Result<Buffer> {
        let (y, channels, pixels) = (self.allocate(x.len, x.dtype)?, gamma.len, x.len / gamma.len);
        let (source, blocks) = (
            Source::Rows { dtype: x.dtype, row: Row::new(channels) },
            self.pixel_blocks(pixels, Row::new(channels), 24),
        );
        self.launch(
            source,
            "normalize",
            blocks,
            &[&(pixels as u32), &x.address, &gamma.address, &y.address, &u32::from(silu)],
        )?;
        Ok(y)
    }

    fn norm_gradients(
        &mut self,
        dy: &Buffer,
        x: &Buffer,
        gamma: &Buffer,
        earlier: Option<&Buffer>,
        silu: bool,
    ) -> Result<(Buffer, Buffer, Option<Buffer>)> {
        let (dx, earlier, silu) =
            (self.allocate(x.len, x.dtype)?, address_or_null(earlier), u32::from(silu));
        let arguments: [&dyn Argument; 6] =
            [&dy.address, &x.address, &gamma.address, &earlier, &dx.address, &silu];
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
        let product = self.allocate(a.1.count * a.1.dims().0 * b.1.dims().1, dtype)?;
        let cublas = match &mut self.state.cublas {
            Some(cublas) => cublas,
            none => none.insert(Cublas::new(&self.gpu.stream)?),
        };
        let operands =
            [a, b].map(|(buffer, matrices)| (buffer.address_of(matrices.offset), matrices));
        cublas.matmul(operands, a.0.dtype, scale, (product.address, dtype))?;
        Ok(product)
    }

    fn softmax(&mut self, scores: &Buffer, width: usize, dtype: FloatDType) -> Result<Buffer> {
        let (y, source) =
            (self.allocate(scores.len, dtype)?, Source::Elementwise { dtype, width: 1 });
        self.launch(
            source,
            "softmax",
            y.len / width,
            &[&scores.address, &y.address, &(width as u32)],
        )?;
        Ok(y)
    }

    fn softmax_gradient(&mut self, y: &Buffer, dy: &Buffer, width: usize) -> Result<Buffer> {
        let (d_scores, source) =
            (self.allocate(y.len, y.dtype)?, Source::Elementwise { dtype: y.dtype, width: 1 });
        self.launch(
            source,
            "softmax_gradient",
            y.len / width,
            &[&y.address, &dy.address, &d_scores.address, &(width as u32)],
        )?;
        Ok(d_scores)
    }
}
