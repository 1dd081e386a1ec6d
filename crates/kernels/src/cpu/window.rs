/// How a convolution or a pooling moves along each of its `N` spatial axes.
#[derive(Clone, Copy)]
pub struct Window<const N: usize> {
    /// The step between outputs.
    pub stride: [usize; N],
    /// The step between taps.
    pub dilation: [usize; N],
    /// The zeros before and after the input.
    pub padding: [(usize, usize); N],
}

impl<const N: usize> Window<N> {
    /// The size of the output, or `None` if the kernel doesn't fit.
    pub(super) fn outputs(self, input: [usize; N], kernel: [usize; N]) -> Option<[usize; N]> {
        let mut outputs = [0; N];
        for axis in 0..N {
            let (before, after) = self.padding[axis];
            let reach = kernel[axis].checked_sub(1)? * self.dilation[axis] + 1;
            let room = (before + input[axis] + after).checked_sub(reach)?;
            outputs[axis] = room.checked_div(self.stride[axis])? + 1;
        }
        Some(outputs)
    }
}
