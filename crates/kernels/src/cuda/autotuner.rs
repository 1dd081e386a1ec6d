//! Tries ways to compute a convolution on noise: for speed, and against the definition.
//!
//! Some of cuDNN's engines accept a problem and then get it wrong, so none is trusted untried.

use burn::tensor::FloatDType;
use cudarc::driver::sys::CUevent_flags;
use nilas_compile::Convolution;

use super::buffer::Buffer;
use super::conv_problem::{Operands, Problem};
use super::ffi::launch::Argument;
use super::scope::StreamScope;
use crate::base::error::Result;
use crate::base::geometry::{ConvShape, volume};
use crate::sources::Source;

const SPOTS: usize = 256;
/// Far above bf16's rounding, and far below the effect of one misplaced tap.
const TOLERANCE: f32 = 0.02;

#[repr(C)]
struct Geometry {
    tensors: [[u32; 5]; 2],
    kernel_stride_padding_and_dilation: [[u32; 3]; 4],
    groups: u32,
}

impl Argument for Geometry {}

pub(super) struct Autotuner {
    /// The input, the filter and the output, or their gradients.
    buffers: [Buffer; 3],
    /// NaNs right after the output, which show up an engine that reads or writes past its end.
    margin: Buffer,
    /// Which of the buffers is computed.
    result: usize,
    expected: Vec<f32>,
}

impl Autotuner {
    pub fn new(
        scope: &mut StreamScope,
        Problem { direction, shape, dtype, .. }: Problem,
    ) -> Result<Self> {
        let Convolution { stride, padding, dilation, groups } = shape.settings;
        let filter = shape.outputs() * shape.taps() * shape.inputs() / groups;
        let output = volume(&shape.output);
        let margin = overrun(&shape).max(SPOTS);
        let [x, filter] = [volume(&shape.input), filter].map(|len| scope.allocate(len, dtype));
        let roomy = scope.allocate_unchecked(output + margin, dtype)?;
        let buffers = [x?, filter?, roomy.part(0, output)];
        let margin = roomy.part(output, margin);
        let result = direction.place();
        let mut autotuner = Self { buffers, margin, result, expected: Vec::new() };
        (0..3).try_for_each(|index| autotuner.fill(scope, index))?;

        let padding = padding.map(|pad| pad.0);
        let geometry = Geometry {
            tensors: [shape.input, shape.output].map(|dims| dims.map(|len| len as u32)),
            groups: groups as u32,
            kernel_stride_padding_and_dilation: [shape.kernel, stride, padding, dilation]
                .map(|all| all.map(|n| n as u32)),
        };
        let [x, filter, y] = autotuner.buffers.each_ref().map(Buffer::pointer);
        autotuner.expected = spots(
            scope,
            &autotuner.buffers[result],
            "compute_spots",
            &[&(result as u32), &geometry, &x, &filter, &y],
        )?;
        Ok(autotuner)
    }

    /// The milliseconds that `candidate` takes, or `None` if its result is wrong.
    pub fn time(
        &self,
        scope: &mut StreamScope,
        mut candidate: impl FnMut(&mut StreamScope, Operands) -> Result<()>,
    ) -> Result<Option<f32>> {
        // An earlier candidate's result mustn't pass for this one's.
        self.fill(scope, self.result)?;
        self.margin.memory.fill(&scope.gpu.stream, u8::MAX)?;
        // The first run also loads the kernel.
        candidate(scope, self.buffers.each_ref())?;
        let stream = scope.gpu.stream.clone();
        scope.spin(400_000)?;
        let start = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        candidate(scope, self.buffers.each_ref())?;
        let end = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;

        let mut read = |buffer: &Buffer| spots(scope, buffer, "read_spots", &[&buffer.pointer()]);
        let found = read(&self.buffers[self.result])?;
        let margin = read(&self.margin)?;
        let error: f32 = found.iter().zip(&self.expected).map(|(a, b)| (a - b).powi(2)).sum();
        let size: f32 = self.expected.iter().map(|value| value.powi(2)).sum();
        let is_sound = error <= TOLERANCE.powi(2) * size && margin.iter().all(|spot| spot.is_nan());
        Ok(is_sound.then_some(start.elapsed_ms(&end)?))
    }

    fn fill(&self, scope: &mut StreamScope, index: usize) -> Result<()> {
        let buffer @ &Buffer { len, dtype, .. } = &self.buffers[index];
        let arguments: [&dyn Argument; 2] = [&buffer.pointer(), &(index as u64 + 1)];
        scope.launch_each(Source::Spot { dtype }, "fill_with_noise", len, &arguments)
    }
}

/// Runs a kernel that takes the length of `buffer` first, and leaves a value for each spot last.
fn spots(
    scope: &mut StreamScope,
    buffer: &Buffer,
    name: &'static str,
    arguments: &[&dyn Argument],
) -> Result<Vec<f32>> {
    let len = buffer.len as u32;
    let values = scope.allocate(SPOTS, FloatDType::F32)?;
    let results = values.pointer();
    let arguments = [&[&len as &dyn Argument], arguments, &[&results]].concat();
    scope.launch(Source::Spot { dtype: buffer.dtype }, name, SPOTS, &arguments)?;
    scope.read(&[values])?.wait()
}

/// The elements that the output gains if each axis is padded evenly, as some engines assume it is.
fn overrun(shape: &ConvShape) -> usize {
    let Convolution { stride, padding, .. } = shape.settings;
    let mut even = shape.output;
    for (axis, (before, after)) in padding.into_iter().enumerate() {
        even[axis + 1] += before.abs_diff(after).div_ceil(stride[axis]);
    }
    volume(&even) - volume(&shape.output)
}
