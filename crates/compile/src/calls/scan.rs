//! The kernel for cumulative sums, products, minima and maxima.

use burn_std::DType;

use super::{Call, Lines, Need, Operand, unrounded_type};
use crate::graph::{Graph, Id, Node, Reduction};
use crate::plan::{Argument, BufferId, Lowering};
use crate::source::{Invocation, Parameter, literal, stored_type, with_defines};

/// As `scan.cu` has them.
const THREADS: usize = 256;
const ITEMS: usize = 4;
/// So many blocks keep the memory of a large GPU busy.
const ENOUGH_BLOCKS: usize = 1024;

/// Each result combines the values up to its own position along the axis, in a fixed order. Floats give `f32`.
#[derive(Debug)]
pub(crate) struct Scan {
    pub reduction: Reduction,
    pub axis: usize,
}

impl Call for Scan {
    fn operands(&self, graph: &Graph, node: &Node) -> Vec<Operand> {
        vec![Operand("values", Need::Dense, unrounded_type(graph, node.inputs[0]))]
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        let nodes = [graph[id].inputs[0], id];
        let buffers = nodes.map(|node| lowering.buffer(node));
        let lines = Lines::along(&graph[id].shape, self.axis);
        self.launch(lowering, lines, buffers, nodes.map(|node| graph[node].dtype));
    }
}

impl Scan {
    /// Whether each result is one of the values.
    pub fn is_extreme(&self) -> bool {
        matches!(self.reduction, Reduction::Max | Reduction::Min)
    }

    /// A few long lines are cut into chunks. The chunks' totals are then scanned first, which gives
    /// each chunk its starting value. The `dtypes` are those of the values and of the results.
    fn launch(
        &self,
        lowering: &mut Lowering,
        lines: Lines,
        buffers: [BufferId; 2],
        dtypes: [DType; 2],
    ) {
        /// Cutting takes two more launches, which last about as long as this many tiles.
        const MOST_UNCUT_TILES: usize = 8;
        let line_threads = threads_for_each(lines);
        let groups = lines.count().div_ceil(THREADS / line_threads);
        let tile = line_threads * ITEMS;
        let tiles = lines.len.div_ceil(tile);
        let is_cut = tiles > MOST_UNCUT_TILES && 4 * groups <= ENOUGH_BLOCKS;
        let chunk_tiles = if is_cut { tiles.div_ceil(ENOUGH_BLOCKS / groups) } else { tiles };
        let chunks = tiles.div_ceil(chunk_tiles);

        let defines = [
            ("ELEMENT", stored_type(dtypes[0]).into()),
            ("RESULT", stored_type(dtypes[1]).into()),
            ("COMBINE", format!("{:?}", self.reduction)),
            ("IDENTITY", literal(self.reduction.identity(), dtypes[1])),
        ];
        let sizes = [lines.count(), lines.len, lines.inner, line_threads, chunks, chunk_tiles];
        // The pointers are the values, the results, the totals and the scanned totals.
        let run = |lowering: &mut Lowering, pointers: [Option<BufferId>; 4]| {
            let pointer = |buffer: Option<BufferId>| {
                Parameter::Value(buffer.map_or(Argument::Null, |id| Argument::Memory(id, 0)))
            };
            let invocation = Invocation {
                label: format!("scan {:?} of {lines}", self.reduction),
                source: with_defines(&defines, include_str!("scan.cu")),
                blocks: groups * chunks,
                threads: THREADS,
                shared_bytes: 0,
                operands: [&pointers.map(pointer)[..], &sizes.map(Parameter::int)].concat(),
            };
            lowering.launch(invocation, &[]);
        };
        let [values, results] = buffers.map(Some);
        if chunks == 1 {
            return run(lowering, [values, results, None, None]);
        }
        let [totals, scanned] =
            [(); 2].map(|()| lowering.temporary(lines.count() * chunks, dtypes[1]));
        run(lowering, [values, None, Some(totals), None]);
        let of_totals = Lines { outer: lines.count(), len: chunks, inner: 1 };
        self.launch(lowering, of_totals, [totals, scanned], [dtypes[1]; 2]);
        run(lowering, [values, results, None, Some(scanned)]);
    }
}

/// How many of a block's threads share a line. Fewer need fewer barriers, but a warp must read
/// neighbouring values, and there must be enough blocks.
fn threads_for_each(lines: Lines) -> usize {
    let for_all_blocks = (ENOUGH_BLOCKS * THREADS).div_ceil(lines.count()).next_power_of_two();
    let wanted = match lines.inner {
        1 => for_all_blocks.clamp(32, THREADS),
        // Eight neighbouring floats fill a sector of the cache.
        inner => for_all_blocks.min(THREADS / inner.next_power_of_two().min(8)),
    };
    wanted.min(lines.len.div_ceil(ITEMS).next_power_of_two())
}
