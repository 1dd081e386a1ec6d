//! Pads a convolution's input in memory, for cuDNN's engines that take only even padding.

use super::buffer::Buffer;
use super::conv_problem::{Direction, Operands, Problem};
use super::ffi::launch::Argument;
use super::scope::StreamScope;
use crate::base::error::Result;
use crate::base::geometry::{Dims, volume};
use crate::sources::Source;

#[derive(Clone, Copy)]
pub(super) struct Padding {
    /// The same convolution, of the larger input.
    pub even: Problem,
    input: Dims,
    /// The zeros that the larger input starts with.
    before: [i32; 3],
}

#[repr(C)] // `padding.cu` declares the same fields.
struct Window([[i32; 3]; 3]);

impl Argument for Window {}

impl Padding {
    /// `None` if each axis has as much padding before as after.
    pub fn of(problem: Problem) -> Option<Self> {
        let mut even = problem;
        let mut before = [0; 3];
        for (axis, (front, back)) in problem.shape.settings.padding.into_iter().enumerate() {
            let both = front.min(back);
            even.shape.settings.padding[axis] = (both, both);
            even.shape.input[axis + 1] += front.abs_diff(back);
            before[axis] = (front - both) as i32;
        }
        (even != problem).then_some(Self { even, input: problem.shape.input, before })
    }

    /// Has `convolve` work on a larger input, or on its gradient.
    pub fn around(
        &self,
        scope: &mut StreamScope,
        [x, filter, y]: Operands,
        convolve: impl FnOnce(&mut StreamScope, Operands) -> Result<()>,
    ) -> Result<()> {
        let larger = scope.allocate(volume(&self.even.shape.input), x.dtype)?;
        let [own, padded] = [(x, self.input), (&larger, self.even.shape.input)];
        if self.even.direction == Direction::InputGradient {
            convolve(scope, [&larger, filter, y])?;
            copy_window(scope, padded, own, self.before)
        } else {
            copy_window(scope, own, padded, self.before.map(|zeros| -zeros))?;
            convolve(scope, [&larger, filter, y])
        }
    }
}

fn copy_window(
    scope: &mut StreamScope,
    (from, from_dims): (&Buffer, Dims),
    (to, to_dims): (&Buffer, Dims),
    shift: [i32; 3],
) -> Result<()> {
    let width = if to_dims[4].is_multiple_of(8) { 8 } else { 1 };
    let [count, channels] = [volume(&to_dims), to_dims[4]].map(|len| len / width);
    let lens = |dims: Dims| [1, 2, 3].map(|axis| dims[axis] as i32);
    let window = Window([lens(from_dims), lens(to_dims), shift]);
    let arguments: [&dyn Argument; 4] =
        [&from.pointer(), &to.pointer(), &window, &(channels as u32)];
    scope.launch_each(Source::Padding { dtype: to.dtype, width }, "copy_window", count, &arguments)
}
