//! Tries ways to compute a convolution on noise: for speed, and against the definition.
//!
//! Some of cuDNN's engines accept a problem and then get it wrong, so none is trusted untried.

use burn::tensor::FloatDType;
use cudarc::driver::sys::CUevent_flags;

use super::Stretch;
use super::buffer::Buffer;
use super::conv::{Direction, Problem};
use super::ffi::Address;
use super::ffi::driver::Argument;
use super::kernel::{Source, THREADS};
use crate::error::Result;
use crate::pass::geometry::volume;

const SPOTS: usize = 256;
/// Far above bf16's rounding, and far below the effect of one misplaced tap.
const TOLERANCE: f32 = 0.02;

#[repr(C)]
struct Geometry {
    tensors: [[u32; 5]; 2],
    kernel_stride_and_padding: [[u32; 3]; 3],
}

impl Argument for Geometry {}

pub(super) struct Audition {
    /// The input, the filter and the output, or their gradients.
    buffers: [Buffer; 3],
    /// Which of them is computed.
    result: usize,
    expected: Vec<f32>,
}

impl Audition {
    pub fn new(
        stretch: &mut Stretch,
        Problem { direction, shape, dtype, .. }: Problem,
    ) -> Result<Self> {
        let filter = shape.outputs() * shape.taps() * shape.inputs();
        let [x, filter, y] = [volume(&shape.input), filter, volume(&shape.output)]
            .map(|len| stretch.allocate(len, dtype));
        let result = match direction {
            Direction::InputGradient => 0,
            Direction::FilterGradient => 1,
            Direction::Forward => 2,
        };
        let mut audition = Self { buffers: [x?, filter?, y?], result, expected: Vec::new() };
        (0..3).try_for_each(|index| audition.fill(stretch, index))?;

        let (stride, padding) = (shape.geometry.stride, shape.geometry.padding.map(|pad| pad.0));
        let geometry = Geometry {
            tensors: [shape.input, shape.output].map(|dims| dims.map(|len| len as u32)),
            kernel_stride_and_padding: [shape.kernel, stride, padding]
                .map(|all| all.map(|n| n as u32)),
        };
        let [x, filter, y] = audition.addresses();
        audition.expected = audition.spots(
            stretch,
            "compute_spots",
            &[&(result as u32), &geometry, &x, &filter, &y],
        )?;
        Ok(audition)
    }

    /// The milliseconds that `candidate` takes, or `None` if its result is wrong.
    pub fn hear(
        &self,
        stretch: &mut Stretch,
        mut candidate: impl FnMut(&mut Stretch, [Address; 3]) -> Result<()>,
    ) -> Result<Option<f32>> {
        // An earlier candidate's result mustn't pass for this one's.
        self.fill(stretch, self.result)?;
        // The first run also loads the kernel.
        candidate(stretch, self.addresses())?;
        let (stream, dtype) = (stretch.gpu.stream.clone(), self.buffers[0].dtype);
        stretch.launch(Source::Spot { dtype }, "dawdle", 1, &[&400_000u32])?;
        let start = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        candidate(stretch, self.addresses())?;
        let end = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;

        let found = self.spots(stretch, "read_spots", &[&self.addresses()[self.result]])?;
        let error: f32 = found.iter().zip(&self.expected).map(|(a, b)| (a - b).powi(2)).sum();
        let size: f32 = self.expected.iter().map(|value| value.powi(2)).sum();
        Ok((error <= TOLERANCE.powi(2) * size).then_some(start.elapsed_ms(&end)?))
    }

    fn addresses(&self) -> [Address; 3] {
        self.buffers.each_ref().map(|buffer| buffer.address)
    }

    fn fill(&self, stretch: &mut Stretch, index: usize) -> Result<()> {
        let Buffer { address, len, dtype, .. } = self.buffers[index];
        let arguments: [&dyn Argument; 3] = [&(len as u32), &address, &(index as u64 + 1)];
        stretch.launch(Source::Spot { dtype }, "fill_with_noise", len.div_ceil(THREADS), &arguments)
    }

    /// Runs a kernel that takes the result's length first, and leaves a value for each spot last.
    fn spots(
        &self,
        stretch: &mut Stretch,
        name: &'static str,
        arguments: &[&dyn Argument],
    ) -> Result<Vec<f32>> {
        let (result, values) =
            (&self.buffers[self.result], stretch.allocate(SPOTS, FloatDType::F32)?);
        let len = result.len as u32;
        let arguments = [&[&len as &dyn Argument], arguments, &[&values.address]].concat();
        stretch.launch(Source::Spot { dtype: result.dtype }, name, SPOTS, &arguments)?;
        stretch.read(&[values])?.wait()
    }
}
