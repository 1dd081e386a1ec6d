//! Computes the gradient of `unfold` in one pass over it.
//!
//! Burn's autodiff starts from zeros, and adds each window's gradient with a slice and an assignment.
//! As written, every position would test every window. Here it sums only the windows that cover it.

use burn_std::DType;

use crate::graph::{Binary, Builder, Graph, Id, MOST_ELEMENTS, Op, Reduction, Stride};

/// The gradient of some windows, as `[.., count, .., size]` with the count on `axis`.
struct Windows {
    gradient: Id,
    axis: usize,
    count: usize,
    size: usize,
    step: usize,
}

pub(crate) fn fold_windows(graph: &Graph) -> Graph {
    graph.rewrite(|builder, id, new_ids| {
        let windows = Windows::ending_at(graph, id)?;
        let gradient = new_ids[windows.gradient];
        let mut link = id;
        for number in (0..windows.count).rev() {
            let [earlier, addend] = added_slice(graph, link, windows.axis, number * windows.step)?;
            if new_ids[addend] != windows.one(builder, gradient, number) {
                return None;
            }
            link = earlier;
        }
        let term_count = graph[id].len() * windows.size.div_ceil(windows.step);
        if graph[link].constant() != Some(0.0) || term_count > MOST_ELEMENTS / 2 {
            return None;
        }
        Some(windows.sum(builder, gradient, &graph[id].shape))
    })
}

/// Matches `base[start..] += addend` along one axis, and returns the base and the addend.
fn added_slice(graph: &Graph, id: Id, axis: usize, start: usize) -> Option<[Id; 2]> {
    let Op::Overlay(starts) = &graph[id].op else { return None };
    let base = graph[id].inputs[0];
    let [old, addend] = graph.operands(graph[id].inputs[1], Binary::Add)?;
    let is_same_slice = match &graph[old].op {
        Op::Window(strides) => {
            let expected = starts.iter().map(|&start| Stride::new(start, 1));
            graph[old].inputs[0] == base && strides.iter().copied().eq(expected)
        }
        op => matches!(op, Op::Constant(_)) && *op == graph[base].op,
    };
    let mut whole = graph[addend].shape.clone();
    whole[axis] = graph[id].shape[axis];
    (is_same_slice && starts[axis] == start && whole == graph[id].shape).then_some([base, addend])
}

impl Windows {
    /// Guesses the settings from the node that would add the last window.
    fn ending_at(graph: &Graph, id: Id) -> Option<Self> {
        let Op::Overlay(starts) = &graph[id].op else { return None };
        let [_, mut slice] = graph.operands(graph[id].inputs[1], Binary::Add)?;
        while matches!(graph[slice].op, Op::Reshape | Op::Permute(_)) {
            slice = graph[slice].inputs[0];
        }
        let Op::Window(strides) = &graph[slice].op else { return None };
        let axis = starts.iter().position(|&start| start > 0)?;
        let gradient = graph[slice].inputs[0];
        let (&size, leading) = graph[gradient].shape.split_last()?;
        if leading.len() != starts.len() || strides[axis].offset + 1 != leading[axis] {
            return None;
        }
        let count = leading[axis];
        let step = starts[axis].checked_div(count - 1).filter(|&step| step > 0)?;
        Some(Self { gradient, axis, count, size, step })
    }

    /// The gradient of one window, in the views that Burn's autodiff takes of it.
    fn one(&self, builder: &mut Builder, gradient: Id, number: usize) -> Id {
        let mut shape = builder.shape(gradient);
        let last = shape.len() - 1;
        let mut strides = vec![Stride::WHOLE; shape.len()];
        (shape[self.axis], strides[self.axis]) = (1, Stride::new(number, 1));
        let window = builder.window(gradient, &strides, &shape);
        let window = builder.swap(window, self.axis, last);
        shape.swap_remove(self.axis);
        builder.reshape(window, &shape)
    }

    /// Term `t` of position `p` is element `p % step + t · step` of window `p / step − t`, if there is one.
    fn sum(&self, builder: &mut Builder, gradient: Id, shape: &[usize]) -> Id {
        const I32: DType = DType::I32;
        let Self { axis, count, size, step, .. } = *self;
        let grid = [size.div_ceil(step), shape[axis]];
        let [terms, positions] = [0, 1].map(|axis| builder.iota(axis, &grid, I32));
        let [latest, phase] = [Binary::Div, Binary::Rem]
            .map(|function| builder.with_constant(function, positions, step as f64, I32));
        let window = builder.binary(Binary::Sub, latest, terms, I32);
        let skipped = builder.with_constant(Binary::Mul, terms, step as f64, I32);
        let element = builder.binary(Binary::Add, phase, skipped, I32);
        let tests = [
            builder.binary(Binary::LessOrEqual, terms, latest, Builder::BOOL),
            builder.with_constant(Binary::Less, window, count as f64, Builder::BOOL),
            builder.with_constant(Binary::Less, element, size as f64, Builder::BOOL),
        ];
        let is_there = builder.fold(Binary::And, &tests, Builder::BOOL);
        let first = builder.with_constant(Binary::Mul, window, size as f64, I32);
        let places = builder.binary(Binary::Add, first, element, I32);

        let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|lens| lens.iter().product());
        let gradient = builder.reshape(gradient, &[outer, count, inner, size]);
        let gradient = builder.swap(gradient, 2, 3);
        let gradient = builder.reshape(gradient, &[outer, count * size, inner]);
        let taken = builder.take(gradient, 1, places, DType::F32);
        let taken = builder.reshape(taken, &[outer, grid[0], grid[1], inner]);
        let is_there = builder.reshape(is_there, &[1, grid[0], grid[1], 1]);
        let zero = builder.constant_for(0.0, taken);
        let terms = builder.choose(is_there, taken, zero, DType::F32);
        let sum = builder.reduce(Reduction::Sum, terms, &[1]);
        builder.reshape(sum, shape)
    }
}

#[cfg(test)]
mod tests {
    use burn_std::DType::F32;

    use super::*;
    use crate::snapshots::{check, graph};

    /// Adds three windows of four values at these `starts`.
    fn gradient(starts: [usize; 3], initial: f64) -> Graph {
        graph([(F32, &[3, 4][..])], |b, [gradient]| {
            let mut sum = b.constant(initial, &[9], F32);
            for (number, start) in starts.into_iter().enumerate() {
                let window = b.window(gradient, &[Stride::new(number, 1), Stride::WHOLE], &[1, 4]);
                let window = b.transpose(window);
                let window = b.reshape(window, &[4]);
                let old = b.window(sum, &[Stride::new(start, 1)], &[4]);
                let new = b.binary(Binary::Add, old, window, F32);
                sum = b.overlay(sum, new, &[start]);
            }
            vec![sum]
        })
    }

    #[test]
    fn only_evenly_spaced_windows_on_zeros_are_folded() {
        check("windows", &gradient([0, 2, 4], 0.0));
        for other in [gradient([0, 1, 4], 0.0), gradient([0, 2, 5], 0.0), gradient([0, 2, 4], 1.0)]
        {
            assert_eq!(fold_windows(&other).nodes.len(), other.nodes.len());
        }
    }
}
