//! A kernel for convolutions in which no channels mix. cuDNN's general engines, which are all that its
//! heuristic offers for them, take many times as long.

use burn_std::DType;

use super::{Call, Need, Operand};
use crate::graph::{Convolution, Direction, Graph, Id, Node, Op, Reduction};
use crate::plan::Lowering;
use crate::source::{Invocation, Parameter, stored_type, with_defines};

const CHANNELS_LAST: [usize; 5] = [4, 1, 2, 3, 0];
const THREADS: usize = 256;
/// The rows that a thread of the filter's gradient takes in one go.
const BAND: usize = 32;

/// The filter is `f32`, with its channels last. Its gradient comes as partial sums along the first axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Depthwise {
    direction: Direction,
    settings: Convolution,
    dtype: DType,
}

impl Call for Depthwise {
    fn operands(&self, _: &Graph, _: &Node) -> Vec<Operand> {
        let second = match self.direction {
            Direction::FilterGradient => Operand("gradient", Need::Dense, self.dtype),
            _ => Operand("filter", Need::Dense, DType::F32),
        };
        vec![Operand("input", Need::Dense, self.dtype), second]
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        lowering.launch(invocation(lowering.graph, id, *self), &[]);
    }
}

/// Puts the kernel in place of each convolution that it covers.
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
        let problem = Problem { settings, taps, shape: &graph[other].shape };
        let is_depthwise = [x, y].iter().all(|&side| graph[side].shape[4] == settings.groups);
        if !is_depthwise || !problem.fits() {
            return None;
        }
        let op = Op::fused(Depthwise { direction, settings, dtype: node.dtype });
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

/// A convolution's sizes, with channels last.
struct Problem<'a> {
    settings: Convolution,
    taps: [usize; 3],
    /// The input's shape if its gradient is computed, and otherwise the output's.
    shape: &'a [usize],
}

impl Problem<'_> {
    /// Whether the columns that a thread sees fit its registers.
    fn fits(&self) -> bool {
        const MOST_SEEN: usize = 64;
        let Convolution { stride, dilation, padding, .. } = self.settings;
        let reach = (self.taps[2] * dilation[2]).max(padding[2].0);
        self.strip() * stride[2] + reach <= MOST_SEEN
    }

    /// The partial sums of the filter's gradient: enough to fill a GPU, with equal work for each.
    fn chunks(&self) -> usize {
        const WANTED_THREADS: usize = 1 << 17;
        let parts = self.strips() * self.shape[2].div_ceil(BAND);
        let wanted = WANTED_THREADS.div_ceil(self.packs() * self.taps[0] * self.taps[1]);
        parts.div_ceil(parts.div_ceil(wanted))
    }

    fn packs(&self) -> usize {
        let channels = self.shape[4];
        if channels.is_multiple_of(2) { channels / 2 } else { channels }
    }

    /// The columns of a thread, chosen to waste few at a row's end.
    fn strip(&self) -> usize {
        let choices = [8usize, 7, 6].map(|len| len.next_multiple_of(self.settings.stride[2]));
        choices.into_iter().min_by_key(|&len| self.shape[3].next_multiple_of(len)).unwrap_or(8)
    }

    /// The number of strips in one row of every frame.
    fn strips(&self) -> usize {
        self.shape[0] * self.shape[1] * self.shape[3].div_ceil(self.strip())
    }
}

fn invocation(
    graph: &Graph,
    id: Id,
    Depthwise { direction, settings, dtype }: Depthwise,
) -> Invocation {
    let [from, factors] = [graph[id].inputs[0], graph[id].inputs[1]];
    let is_filter_gradient = direction == Direction::FilterGradient;
    let [other, filter] = if is_filter_gradient { [factors, id] } else { [id, factors] };
    let taps = [1, 2, 3].map(|axis| graph[filter].shape[axis]);
    let shape = &graph[other].shape[..];
    let problem = Problem { settings, taps, shape };
    let packs = problem.packs();
    let chunks = graph[filter].shape[0];
    let axis = |axis: usize| {
        let Convolution { stride, dilation, padding, .. } = settings;
        format!("{{{}, {}, {}, {}}}", taps[axis], stride[axis], dilation[axis], padding[axis].0)
    };
    let defines = [
        ("ELEMENT", stored_type(dtype).to_owned()),
        ("FACTOR", stored_type(if is_filter_gradient { dtype } else { DType::F32 }).to_owned()),
        ("RESULT", stored_type(graph[id].dtype).to_owned()),
        ("IS_TRANSPOSED", u8::from(direction == Direction::InputGradient).to_string()),
        ("IS_FILTER_GRADIENT", u8::from(is_filter_gradient).to_string()),
        ("CHANNELS", shape[4].to_string()),
        ("LANES", (shape[4] / packs).to_string()),
        ("TILE", (1..=32).rfind(|&tile| packs.is_multiple_of(tile)).unwrap_or(1).to_string()),
        ("STRIP", problem.strip().to_string()),
        ("BAND", BAND.to_string()),
        ("FRAME_AXIS", axis(0)),
        ("ROW_AXIS", axis(1)),
        ("COLUMN_AXIS", axis(2)),
    ];
    let (name, threads) = match direction {
        Direction::Forward => ("", problem.strips() * shape[2]),
        Direction::InputGradient => ("'s input gradient", problem.strips() * shape[2]),
        Direction::FilterGradient => ("'s filter gradient", chunks * taps[0] * taps[1]),
    };
    let memory = [from, factors, id].map(|node| Parameter::Node(node, 0));
    let sizes = [&graph[from].shape[1..4], &shape[1..4], &[shape[0], chunks]].concat();
    let by = |lens: &[usize]| lens.iter().map(usize::to_string).collect::<Vec<_>>().join("×");
    Invocation {
        label: format!("depthwise convolution{name} {} by {}", by(shape), by(&taps)),
        source: with_defines(&defines, include_str!("depthwise.cu")),
        blocks: (threads * packs).div_ceil(THREADS),
        threads: THREADS,
        shared_bytes: 0,
        operands: memory.into_iter().chain(sizes.into_iter().map(Parameter::int)).collect(),
    }
}
