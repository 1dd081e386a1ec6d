/// How a convolution or a pooling moves along rows and along columns.
#[derive(Clone, Copy)]
pub struct Window {
    /// The step between outputs.
    pub stride: [usize; 2],
    /// The step between taps.
    pub dilation: [usize; 2],
    /// The zeros before and after the input.
    pub padding: [(usize, usize); 2],
}

impl Window {
    /// The rows and columns of the output, if there are any.
    pub(super) fn outputs(self, input: [usize; 2], kernel: [usize; 2]) -> Option<[usize; 2]> {
        let along = |axis: usize| {
            let (before, after) = self.padding[axis];
            let reach = kernel[axis].checked_sub(1)? * self.dilation[axis] + 1;
            Some(
                (before + input[axis] + after)
                    .checked_sub(reach)?
                    .checked_div(self.stride[axis])?
                    + 1,
            )
        };
        Some([along(0)?, along(1)?])
    }
}
