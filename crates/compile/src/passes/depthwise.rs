//! Gives convolutions in which no channels mix to a kernel of ours. cuDNN's general engines, which are
//! all that its heuristic offers for them, take many times as long.

use burn_std::DType;

use crate::graph::{Direction, Graph, Op, Reduction};
use crate::source::Depthwise;

const CHANNELS_LAST: [usize; 5] = [4, 1, 2, 3, 0];

pub(crate) fn choose_depthwise(graph: &Graph) -> Graph {
    graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        let (&Op::Convolve(direction, settings), &[a, b]) = (&node.op, &node.inputs[..]) else {
            return None;
        };
        let mut operands = vec![a, b];
        operands.insert(direction.place(), id);
        let [x, filter, y] = [operands[0], operands[1], operands[2]];
        let [from, other] = if direction == Direction::InputGradient { [y, x] } else { [x, y] };
        let taps = [1, 2, 3].map(|axis| graph[filter].shape[axis]);
        let problem = Depthwise { settings, taps, shape: &graph[other].shape };
        let is_depthwise = [x, y].iter().all(|&side| graph[side].shape[4] == settings.groups);
        if !is_depthwise || !problem.fits() {
            return None;
        }
        let op = Op::Depthwise(direction, settings, node.dtype);
        if direction != Direction::FilterGradient {
            let filter = builder.permute(new_ids[filter], &CHANNELS_LAST);
            return Some(builder.add(op, &[new_ids[from], filter], &node.shape, node.dtype));
        }
        let shape = [problem.chunks(), taps[0], taps[1], taps[2], settings.groups];
        let parts = builder.add(op, &[new_ids[x], new_ids[y]], &shape, DType::F32);
        let sum = builder.reduce(Reduction::Sum, parts, &[0]);
        Some(builder.unpermute(sum, &CHANNELS_LAST))
    })
}
