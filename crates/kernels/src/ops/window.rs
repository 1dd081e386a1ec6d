//! A permutation or a slice: a dense copy of a strided view.

use burn::tensor::Tensor;

use super::Value;
use super::operation::{Backward, Forward, Operation, Properties, Twin};
use crate::base::error::{Result, ensure};
use crate::base::geometry::{Dims, View, volume};
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    input: Dims,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Permute([usize; 5]),
    Narrow { axis: usize, start: usize, len: usize },
}

impl Value<'_> {
    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this value.
    pub fn permute(self, axes: [usize; 5]) -> Self {
        self.record(|input| {
            ensure!((0..5).all(|axis| axes.contains(&axis)), "{axes:?} is no permutation");
            let window = Window { input, kind: Kind::Permute(axes) };
            Ok((window, vec![], window.view().dims))
        })
    }

    /// `len` entries along `axis`, from `start`.
    pub fn narrow(self, axis: usize, start: usize, len: usize) -> Self {
        self.record(|input| {
            ensure!(
                axis < 5 && len > 0 && start.saturating_add(len) <= input[axis],
                "{input:?} has no {len} entries from {start} along axis {axis}"
            );
            let window = Window { input, kind: Kind::Narrow { axis, start, len } };
            Ok((window, vec![], window.view().dims))
        })
    }
}

impl Window {
    /// Where the result lies in the input.
    fn view(&self) -> View {
        let whole = View::dense(self.input);
        match self.kind {
            Kind::Permute(axes) => whole.permute(axes),
            Kind::Narrow { axis, start, len } => whole.narrow(axis, start, len),
        }
    }
}

impl Operation for Window {
    fn properties(&self) -> Properties {
        Properties::LINEAR
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        match self.kind {
            Kind::Permute(axes) => twin.input(0).permute(axes),
            Kind::Narrow { axis, start, len } => twin.input(0).narrow(axis, start, len),
        }
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        forward.engine.gather(&forward.inputs[0], self.view())
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        let dx = backward.engine.scatter(&[(backward.dy, self.view())], volume(&self.input))?;
        backward.add(0, dx)
    }
}
