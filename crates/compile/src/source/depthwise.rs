//! Launches the kernel for convolutions in which no channels mix.

use burn_std::DType;

use super::{Call, Operand, stored_type, with_defines};
use crate::graph::{Convolution, Direction, Graph, Id};

const THREADS: usize = 256;
/// The rows that a thread of the filter's gradient takes in one go.
const BAND: usize = 32;

/// A convolution's sizes, with channels last.
pub(crate) struct Depthwise<'a> {
    pub settings: Convolution,
    pub taps: [usize; 3],
    /// Of the input if its gradient is computed, and otherwise of the output.
    pub shape: &'a [usize],
}

impl Depthwise<'_> {
    /// Whether the columns that a thread sees fit its registers.
    pub fn fits(&self) -> bool {
        const MOST_SEEN: usize = 64;
        let Convolution { stride, dilation, padding, .. } = self.settings;
        let reach = (self.taps[2] * dilation[2]).max(padding[2].0);
        self.strip() * stride[2] + reach <= MOST_SEEN
    }

    /// The partial sums of the filter's gradient: enough to fill a GPU, with equal work for each.
    pub fn chunks(&self) -> usize {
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

    /// Those of one row of every frame.
    fn strips(&self) -> usize {
        self.shape[0] * self.shape[1] * self.shape[3].div_ceil(self.strip())
    }
}

pub(crate) fn depthwise(
    graph: &Graph,
    id: Id,
    (direction, settings, dtype): (Direction, Convolution, DType),
) -> Call {
    let [from, factors] = [graph[id].inputs[0], graph[id].inputs[1]];
    let is_filter_gradient = direction == Direction::FilterGradient;
    let [other, filter] = if is_filter_gradient { [factors, id] } else { [id, factors] };
    let taps = [1, 2, 3].map(|axis| graph[filter].shape[axis]);
    let shape = &graph[other].shape[..];
    let problem = Depthwise { settings, taps, shape };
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
    let memory = [from, factors, id].map(|node| Operand::Node(node, 0));
    let sizes = [&graph[from].shape[1..4], &shape[1..4], &[shape[0], chunks]].concat();
    let by = |lens: &[usize]| lens.iter().map(usize::to_string).collect::<Vec<_>>().join("×");
    Call {
        label: format!("depthwise convolution{name} {} by {}", by(shape), by(&taps)),
        source: with_defines(&defines, include_str!("cuda/depthwise.cu")),
        blocks: (threads * packs).div_ceil(THREADS),
        threads: THREADS,
        shared_bytes: 0,
        operands: memory.into_iter().chain(sizes.into_iter().map(Operand::int)).collect(),
    }
}
