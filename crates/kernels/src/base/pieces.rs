//! Cuts a convolution along its frames into pieces that multiply no frame of padding.

use std::ops::Range;

use nilas_compile::Direction;

use super::geometry::ConvShape;

/// A convolution of its own, which gives a part of the whole one's result.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub shape: ConvShape,
    /// Where it starts along the frames of the input, of the filter and of the output.
    pub starts: [usize; 3],
}

/// Of one sample, with no dilation. There are none unless it has frames of padding and a stride of 1.
pub(crate) fn pieces(whole: ConvShape, direction: Direction) -> Vec<Piece> {
    let [inputs, taps, outputs] = [whole.input[1], whole.kernel[0], whole.output[1]];
    let (before, after) = whole.settings.padding[0];
    // With fewer frames, a part of the result would be in no piece.
    let is_long = inputs > after && outputs > before.max(after) && before.max(after) < taps;
    if whole.input[0] > 1 || whole.settings.stride[0] > 1 || before + after == 0 || !is_long {
        return Vec::new();
    }
    let piece = |frames: [Range<usize>; 3], padding| {
        let mut shape = whole;
        [shape.input[1], shape.kernel[0], shape.output[1]] = frames.each_ref().map(Range::len);
        shape.settings.padding[0] = (padding, padding);
        Piece { shape, starts: frames.map(|frames| frames.start) }
    };
    // An output's frame plus a tap is an input's frame plus `before`.
    let partners =
        |own: usize, count| before.saturating_sub(own)..(inputs + before - own).min(count);
    let inputs_of = |outputs: &Range<usize>, taps: &Range<usize>| {
        outputs.start + taps.start - before..outputs.end + taps.end - 1 - before
    };
    let without_padding = |(outputs, taps)| piece([inputs_of(&outputs, &taps), taps, outputs], 0);
    match direction {
        Direction::Forward => {
            runs(outputs, |output| partners(output, taps)).map(without_padding).collect()
        }
        Direction::FilterGradient => {
            (0..taps).map(|tap| without_padding((partners(tap, outputs), tap..tap + 1))).collect()
        }
        Direction::InputGradient => {
            let end_of = |input| input + before + 1;
            let taps_of =
                |input| usize::saturating_sub(end_of(input), outputs)..end_of(input).min(taps);
            // Each frame of such a piece's input meets all its taps, so its padding costs nothing.
            let with_all_taps = |(inputs, taps): (Range<usize>, Range<usize>)| {
                let outputs = end_of(inputs.start) - taps.end..inputs.end + before - taps.start;
                let padding = taps.len() - 1;
                piece([inputs, taps, outputs], padding)
            };
            runs(inputs, taps_of).map(with_all_taps).collect()
        }
    }
}

/// Each run of neighbouring frames that have the same taps, with those.
fn runs(
    frames: usize,
    taps_of: impl Fn(usize) -> Range<usize>,
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let mut runs = Vec::<(Range<usize>, _)>::new();
    for frame in 0..frames {
        match runs.last_mut() {
            Some((run, taps)) if *taps == taps_of(frame) => run.end += 1,
            _ => runs.push((frame..frame + 1, taps_of(frame))),
        }
    }
    runs.into_iter()
}

#[cfg(test)]
mod tests {
    use nilas_compile::Convolution;

    use super::*;

    /// A convolution along the frames alone. `None` if the taps don't fit, or its padding is too long.
    fn along_frames(
        frames: usize,
        taps: usize,
        (before, after): (usize, usize),
    ) -> Option<ConvShape> {
        let outputs = (before + frames + after).checked_sub(taps)? + 1;
        let padding = [(before, after), (0, 0), (0, 0)];
        let settings = Convolution { stride: [1; 3], padding, dilation: [1; 3], groups: 1 };
        let [input, output] = [frames, outputs].map(|frames| [1, frames, 1, 1, 1]);
        let shape = ConvShape { input, output, kernel: [taps, 1, 1], settings };
        (before.max(after) < taps).then_some(shape)
    }

    /// The frames of the input, the filter and the output that meet.
    fn products(Piece { shape, starts }: &Piece) -> Vec<[usize; 3]> {
        let pairs = (0..shape.output[1])
            .flat_map(|output| (0..shape.kernel[0]).map(move |tap| (output, tap)));
        let product = |(output, tap): (usize, usize)| {
            let input = (output + tap).checked_sub(shape.settings.padding[0].0)?;
            (input < shape.input[1]).then_some([
                input + starts[0],
                tap + starts[1],
                output + starts[2],
            ])
        };
        pairs.filter_map(product).collect()
    }

    #[test]
    fn pieces_make_each_product_once_and_write_each_frame_once() {
        let mut tried = 0;
        for number in 0..8 * 5 * 5 * 5 {
            let [frames, taps, before, after] =
                [number / 125 + 1, number / 25 % 5 + 1, number / 5 % 5, number % 5];
            let Some(shape) = along_frames(frames, taps, (before, after)) else { continue };
            let mut expected = products(&Piece { shape, starts: [0; 3] });
            expected.sort_unstable();
            for direction in
                [Direction::Forward, Direction::InputGradient, Direction::FilterGradient]
            {
                let pieces = pieces(shape, direction);
                if pieces.is_empty() {
                    continue;
                }
                tried += 1;
                let mut found: Vec<_> = pieces.iter().flat_map(products).collect();
                found.sort_unstable();
                assert_eq!(found, expected, "{direction:?} of {shape:?}");

                let result = direction.place();
                let len =
                    |shape: &ConvShape| [shape.input[1], shape.kernel[0], shape.output[1]][result];
                let written =
                    |piece: &Piece| piece.starts[result]..piece.starts[result] + len(&piece.shape);
                assert!(
                    pieces.iter().flat_map(written).eq(0..len(&shape)),
                    "{direction:?} of {shape:?}"
                );
                for Piece { shape, .. } in pieces {
                    let again =
                        along_frames(shape.input[1], shape.kernel[0], shape.settings.padding[0]);
                    assert_eq!(again, Some(shape));
                }
            }
        }
        assert!(tried > 500, "{tried}");
    }
}
