//! Builds the nodes that only rearrange values, each in its simplest form.

use burn_std::DType;

use super::{Builder, Id, Op, Stride, Unary};

impl Builder {
    /// `None` if the view is a node of its own.
    fn view_of_constant(&mut self, x: Id, shape: &[usize]) -> Option<Id> {
        self[x].constant().map(|value| self.constant(value, shape, self[x].dtype))
    }

    fn view(&mut self, op: Op, x: Id, shape: &[usize]) -> Id {
        self.view_of_constant(x, shape).unwrap_or_else(|| self.add(op, &[x], shape, self[x].dtype))
    }

    /// `x` behind a barrier, so that what is computed from it isn't merged with what was before.
    pub fn again(&mut self, x: Id) -> Id {
        let small = self.unexpanded(x);
        let again = self.view(Op::Unary(Unary::Again), small, &self.shape(small));
        self.expand(again, &self.shape(x))
    }

    pub fn reshape(&mut self, mut x: Id, shape: &[usize]) -> Id {
        if self[x].op == Op::Reshape {
            x = self[x].inputs[0];
        }
        if *self[x].shape == *shape { x } else { self.view(Op::Reshape, x, shape) }
    }

    pub fn permute(&mut self, x: Id, axes: &[usize]) -> Id {
        let shape: Vec<_> = axes.iter().map(|&axis| self[x].shape[axis]).collect();
        match &self[x].op {
            _ if axes.is_sorted() => x,
            Op::Permute(inner) => {
                let both: Vec<_> = axes.iter().map(|&axis| inner[axis]).collect();
                self.permute(self[x].inputs[0], &both)
            }
            Op::Expand => {
                let small = self.permute(self[x].inputs[0], axes);
                self.expand(small, &shape)
            }
            _ => self.view(Op::Permute(axes.to_vec()), x, &shape),
        }
    }

    /// Undoes `permute(_, axes)`.
    pub fn unpermute(&mut self, x: Id, axes: &[usize]) -> Id {
        let mut inverse: Vec<_> = (0..axes.len()).collect();
        inverse.sort_by_key(|&place| axes[place]);
        self.permute(x, &inverse)
    }

    pub fn swap(&mut self, x: Id, first: usize, second: usize) -> Id {
        let mut axes: Vec<_> = (0..self[x].shape.len()).collect();
        axes.swap(first, second);
        self.permute(x, &axes)
    }

    pub fn transpose(&mut self, x: Id) -> Id {
        let rank = self[x].shape.len();
        self.swap(x, rank - 2, rank - 1)
    }

    /// With axes of length 1 in front, up to `rank`.
    pub fn unsqueeze(&mut self, x: Id, rank: usize) -> Id {
        let shape = [vec![1; rank - self[x].shape.len()], self.shape(x)].concat();
        self.reshape(x, &shape)
    }

    pub fn expand(&mut self, x: Id, shape: &[usize]) -> Id {
        let x = self.unexpanded(x);
        let x = if self[x].shape.len() < shape.len() { self.unsqueeze(x, shape.len()) } else { x };
        if *self[x].shape == *shape { x } else { self.view(Op::Expand, x, shape) }
    }

    pub fn window(&mut self, x: Id, strides: &[Stride], shape: &[usize]) -> Id {
        if *self[x].shape == *shape && strides.iter().all(|stride| *stride == Stride::WHOLE) {
            return x;
        }
        self.view(Op::Window(strides.to_vec()), x, shape)
    }

    pub fn overlay(&mut self, base: Id, patch: Id, starts: &[usize]) -> Id {
        if self[base].shape == self[patch].shape {
            return patch;
        }
        // Their types may differ, since widening a float leaves no node.
        let [own, other] = [base, patch].map(|id| self[id].dtype);
        let dtype = if own != other && own.is_float() { DType::F32 } else { own };
        self.add(Op::Overlay(starts.to_vec()), &[base, patch], &self.shape(base), dtype)
    }

    /// `padding` has the lengths before and after, for each axis.
    pub fn pad(&mut self, x: Id, padding: &[(usize, usize)], value: f64) -> Id {
        let padded = |(len, (before, after)): (&usize, &(usize, usize))| before + len + after;
        let shape: Vec<_> = self[x].shape.iter().zip(padding).map(padded).collect();
        let base = self.constant(value, &shape, self[x].dtype);
        self.overlay(base, x, &padding.iter().map(|pad| pad.0).collect::<Vec<_>>())
    }
}
