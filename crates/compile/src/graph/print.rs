//! A graph's text form, with one line for each node: `%3: f32[8, 4] = Add(%1, %2)`.

use std::fmt::{Display, Formatter, Result};

use super::{Binary, Convolution, Graph, Id, Op, Stride, Unary};
use crate::calls;

impl Graph {
    pub(crate) fn line(&self, id: Id) -> String {
        let node = &self[id];
        let mut names = calls::operands(self, node).into_iter();
        let inputs = node.inputs.iter().map(|input| match names.next() {
            Some(operand) => format!("{}: %{input}", operand.0),
            None => format!("%{input}"),
        });
        let inputs = inputs.collect::<Vec<_>>().join(", ");
        let inputs = if inputs.is_empty() { inputs } else { format!("({inputs})") };
        format!("%{id}: {}{:?} = {}{inputs}", node.dtype.name(), node.shape, node.op)
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for id in 0..self.nodes.len() {
            writeln!(f, "{}", self.line(id))?;
        }
        self.outputs
            .iter()
            .try_for_each(|(id, dtype)| writeln!(f, "return %{id} as {}", dtype.name()))
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Unary(Unary::Call(name)) | Self::Binary(Binary::Call(name)) => f.write_str(name),
            Self::Unary(function) => write!(f, "{function:?}"),
            Self::Binary(function) => write!(f, "{function:?}"),
            Self::Constant(number) => write!(f, "{number:?}"),
            Self::Reduce(reduction, axes) => write!(f, "{reduction:?}{axes:?}"),
            Self::Permute(axes) => write!(f, "Permute{axes:?}"),
            Self::Overlay(starts) => write!(f, "Overlay{starts:?}"),
            Self::Window(strides) => {
                let axes: Vec<_> = strides.iter().map(Stride::to_string).collect();
                write!(f, "Window[{}]", axes.join(", "))
            }
            Self::Convolve(direction, Convolution { stride, padding, dilation, groups }) => write!(
                f,
                "Convolve[{direction:?}, stride {stride:?}, padding {padding:?}, dilation {dilation:?}, groups {groups}]"
            ),
            Self::Fused(fused) => write!(f, "{fused:?}"),
            other => write!(f, "{other:?}"),
        }
    }
}

/// It is written as a slice is in Python, such as `1::2`. Repeats follow as `*2`.
impl Display for Stride {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}:", self.offset)?;
        if self.step != 1 {
            write!(f, ":{}", self.step)?;
        }
        if self.repeats != 1 {
            write!(f, "*{}", self.repeats)?;
        }
        Ok(())
    }
}
