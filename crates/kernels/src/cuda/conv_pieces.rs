//! Runs a convolution as its [`pieces`], since cuDNN multiplies frames of padding like any others.

use super::buffer::{Buffer, bytes};
use super::conv_problem::{Direction, Operands, Problem};
use super::ffi::launch::Argument;
use super::scope::StreamScope;
use crate::base::error::Result;
use crate::base::geometry::volume;
use crate::base::pieces::{Piece, pieces};
use crate::sources::Source;

/// The elements that `copy_rows` moves at once.
const PACK: usize = 8;

#[derive(Clone)]
pub(super) struct Pieces {
    whole: Problem,
    pieces: Vec<Piece>,
}

impl Pieces {
    pub fn of(whole: Problem) -> Option<Self> {
        let shape = whole.shape;
        let is_aligned = [&shape.input, &shape.output]
            .iter()
            .all(|dims| bytes(volume(&dims[2..]), whole.dtype).is_multiple_of(32));
        let is_plain = (shape.settings.dilation[0], shape.settings.groups) == (1, 1);
        let pieces = pieces(shape, whole.direction);
        (is_aligned && is_plain && shape.inputs().is_multiple_of(PACK) && pieces.len() > 1)
            .then_some(Self { whole, pieces })
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let whole = self.whole;
        self.pieces.iter().map(move |piece| Problem {
            shape: piece.shape,
            has_addends: false,
            ..whole
        })
    }

    pub fn run(
        &self,
        scope: &mut StreamScope,
        [x, filter, y]: Operands,
        convolve: impl Fn(&mut StreamScope, Problem, Operands) -> Result<()>,
    ) -> Result<()> {
        let whole = self.whole.shape;
        let tap_len = volume(&whole.kernel[1..]) * whole.inputs();
        for (Piece { shape, starts }, problem) in self.pieces.iter().zip(self.problems()) {
            let x = x.part(starts[0] * volume(&shape.input[2..]), volume(&shape.input));
            let y = y.part(starts[2] * volume(&shape.output[2..]), volume(&shape.output));
            if shape.kernel == whole.kernel {
                convolve(scope, problem, [&x, filter, &y])?;
                continue;
            }
            // Each output channel's taps lie together, so some of them aren't dense.
            let [width, whole_width] = [shape, &whole].map(|shape| shape.kernel[0] * tap_len);
            let taps = scope.allocate(whole.outputs() * width, filter.dtype)?;
            let in_filter = filter.part(starts[1] * tap_len, filter.len - starts[1] * tap_len);
            let [own, shared] = [(&taps, width), (&in_filter, whole_width)];
            if problem.direction == Direction::FilterGradient {
                convolve(scope, problem, [&x, &taps, &y])?;
                copy_rows(scope, own, shared, [whole.outputs(), width])?;
            } else {
                copy_rows(scope, shared, own, [whole.outputs(), width])?;
                convolve(scope, problem, [&x, &taps, &y])?;
            }
        }
        Ok(())
    }
}

/// Each buffer comes with the distance between its rows.
fn copy_rows(
    scope: &mut StreamScope,
    (from, from_pitch): (&Buffer, usize),
    (to, to_pitch): (&Buffer, usize),
    [rows, width]: [usize; 2],
) -> Result<()> {
    let count = rows * width / PACK;
    let [width, from_pitch, to_pitch] =
        [width, from_pitch, to_pitch].map(|len| (len / PACK) as u32);
    let arguments: [&dyn Argument; 5] =
        [&width, &from.pointer(), &from_pitch, &to.pointer(), &to_pitch];
    let source = Source::Padding { dtype: to.dtype, width: PACK };
    scope.launch_each(source, "copy_rows", count, &arguments)
}
