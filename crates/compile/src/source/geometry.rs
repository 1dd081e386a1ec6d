//! How a generated kernel spreads a matrix over blocks and threads.

use crate::graph::Graph;
use crate::plan::{Kernel, Kind};

const THREADS: usize = 256;
const MOST_THREADS: usize = 512;
/// About one for each multiprocessor.
const LEAST_BLOCKS: usize = 128;
const SMALL: usize = 1 << 18;

/// A thread takes a pack of neighbouring columns. A block takes `across` packs of `block_rows`
/// rows, `down` rows at a time.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub rows: usize,
    pub width: usize,
    /// The columns in a pack.
    pub lanes: usize,
    pub across: usize,
    pub down: usize,
    pub block_rows: usize,
    /// Whether a block takes whole rows, and goes along them in several steps.
    pub loops: bool,
}

fn lanes(width: usize) -> usize {
    1 << width.trailing_zeros().min(3)
}

pub(crate) fn has_thread_for_each_pack(width: usize) -> bool {
    width / lanes(width) <= MOST_THREADS
}

impl Geometry {
    /// Sizes that keep changing get few geometries, since each takes a kernel of its own.
    pub fn of(graph: &Graph, kernel: &Kernel, has_dynamic_sizes: bool) -> Self {
        let transposing_width = match kernel.width.is_none() && !has_dynamic_sizes {
            true => kernel.transposing_width(graph).filter(|&width| width / lanes(width) >= 4),
            false => None,
        };
        let natural_width = || natural_width(&graph[kernel.members[0].node].shape);
        let width = kernel.width.or(transposing_width).unwrap_or_else(natural_width);
        let rows = kernel.len / width;
        // A small kernel takes no longer than its launch, whatever its geometry.
        let is_shared_widely = has_dynamic_sizes && kernel.len <= SMALL;
        let lanes = if is_shared_widely && width <= MOST_THREADS { 1 } else { lanes(width) };
        let packs = width / lanes;
        let reduces_rows = kernel.count(Kind::RowReduction) > 0;
        let has_many_odd_rows = lanes < 4 && kernel.len >= 1 << 20 && !has_dynamic_sizes;
        let mut across = match packs {
            // A thread then takes several packs, since one is too little work for a reduction's shuffles.
            ..=4096 if reduces_rows && has_many_odd_rows && kernel.chunk.is_none() => {
                (width / 16).next_power_of_two()
            }
            _ if reduces_rows && has_dynamic_sizes && rows < 8 => MOST_THREADS,
            ..=32 if reduces_rows => packs.next_power_of_two(),
            _ if reduces_rows && is_shared_widely => packs.next_power_of_two().min(MOST_THREADS),
            _ if reduces_rows => packs.next_multiple_of(32).min(MOST_THREADS),
            _ if has_dynamic_sizes && rows < 8 => THREADS,
            _ if has_dynamic_sizes => packs.next_power_of_two().min(32),
            _ if rows < 8 => packs.min(THREADS),
            // A warp then reads runs of eight rows.
            _ if transposing_width.is_some() => (THREADS / rows.next_power_of_two()).max(4),
            ..=64 => packs,
            _ => (16..=64).rfind(|&across| packs.is_multiple_of(across)).unwrap_or(32),
        };
        if let Some(chunk) = kernel.chunk.filter(|_| !reduces_rows && !is_shared_widely) {
            while across > 2
                && rows / chunk * packs.div_ceil(across) < LEAST_BLOCKS
                && THREADS / across * 4 < chunk
            {
                across = across.div_ceil(2);
            }
        }
        let down = match (reduces_rows, kernel.chunk) {
            // Shuffles need whole warps.
            (true, Some(_)) if across >= 32 => 1 << (MOST_THREADS / across).ilog2(),
            (true, _) => (THREADS / across).max(1),
            (false, _) if is_shared_widely && rows >= 8 => THREADS / across,
            (false, chunk) => (1 << (THREADS / across).ilog2()).min(chunk.unwrap_or(rows)),
        };
        // Several rows let a thread keep what depends on its columns alone, and have more loads in flight.
        let has_barriers = reduces_rows && across > 32;
        let turns = if kernel.len >= 1 << 21 && !has_barriers && rows >= 4 * down { 4 } else { 1 };
        let block_rows = kernel.chunk.unwrap_or(down * turns);
        Self { rows, width, lanes, across, down, block_rows, loops: reduces_rows && packs > across }
    }

    pub fn packs(&self) -> usize {
        self.width / self.lanes
    }

    /// The blocks that share a row.
    pub fn tiles(&self) -> usize {
        if self.loops { 1 } else { self.packs().div_ceil(self.across) }
    }

    pub fn blocks(&self) -> usize {
        self.rows.div_ceil(self.block_rows) * self.tiles()
    }
}

/// The last axes, enough of them to be read in packs.
fn natural_width(shape: &[usize]) -> usize {
    let mut width = 1;
    for len in shape.iter().rev() {
        if width >= 64 && width % 8 == 0 {
            break;
        }
        width *= len;
    }
    width
}
