//! Finds memory for a plan's temporary buffers.
//!
//! An output is idle until it is first written, and an input that the graph consumes is idle after its
//! last use. Temporaries go there if they fit, and otherwise into one allocation, the arena.

use std::cmp::Reverse;
use std::ops::Range;

use super::{BufferId, Place, Plan, Step};

const ALIGNMENT: usize = 256;

/// Memory that buffers share over time.
#[derive(Default)]
struct Region {
    /// The bytes and the steps of each buffer in it, ordered by the first byte.
    placed: Vec<[Range<usize>; 2]>,
}

/// An output or an input in which temporaries may lie during some steps.
struct Host {
    buffer: BufferId,
    bytes: usize,
    idle: Range<usize>,
    region: Region,
}

/// Sets each buffer's last use and each temporary's place. The largest are placed first.
pub(super) fn pack(plan: &mut Plan, consumed_inputs: &[usize]) {
    let mut first_uses = vec![usize::MAX; plan.buffers.len()];
    for (place, step) in plan.steps.iter().enumerate() {
        for buffer in step.buffers() {
            first_uses[buffer] = first_uses[buffer].min(place);
            plan.buffers[buffer].last_use = place;
        }
    }
    let ready_after = |&output: &usize| match plan.buffers[output].place {
        Place::Input(_) => 0,
        _ => plan.buffers[output].last_use + 1,
    };
    plan.ready_after = plan.outputs.iter().map(ready_after).collect();
    plan.outputs.iter().for_each(|&output| plan.buffers[output].last_use = usize::MAX);

    let in_arena = |id: &usize| matches!(plan.buffers[*id].place, Place::Arena(_));
    let mut order: Vec<_> = (0..plan.buffers.len()).filter(in_arena).collect();
    order.sort_by_key(|&id| Reverse(plan.buffers[id].bytes()));
    let mut hosts = hosts(plan, &first_uses, consumed_inputs);
    let mut arena = Region::default();
    for id in order {
        let buffer = &mut plan.buffers[id];
        let size = buffer.bytes().next_multiple_of(ALIGNMENT);
        let life = first_uses[id]..buffer.last_use + 1;
        let hosted = hosts.iter_mut().find_map(|host| host.take(size, &life));
        buffer.place = hosted.unwrap_or_else(|| {
            let start = arena.lowest_gap(size, &life);
            arena.insert(start..start + size, life);
            plan.arena_bytes = plan.arena_bytes.max(start + size);
            Place::Arena(start)
        });
    }
}

/// Outputs come first, since an input turns out not to be idle if another tensor shares its memory.
/// Inputs follow in the order of their last uses, so that few of them are needed.
fn hosts(plan: &Plan, first_uses: &[usize], consumed_inputs: &[usize]) -> Vec<Host> {
    // The result of an operation that Burn runs may share the memory of its operand.
    if plan.steps.iter().any(|step| matches!(step, Step::Fallback(_))) {
        return Vec::new();
    }
    let mut hosts = Vec::new();
    for (id, buffer) in plan.buffers.iter().enumerate() {
        let idle = match buffer.place {
            _ if first_uses[id] == usize::MAX => continue,
            Place::Tensor => 0..first_uses[id],
            Place::Input(number) if consumed_inputs.binary_search(&number).is_ok() => {
                buffer.last_use.saturating_add(1)..usize::MAX
            }
            _ => continue,
        };
        hosts.push(Host { buffer: id, bytes: buffer.bytes(), idle, region: Region::default() });
    }
    hosts.sort_by_key(|host| (host.idle.start, host.idle.end));
    hosts
}

impl Host {
    /// Makes room for a buffer that lives during these steps, if it can.
    fn take(&mut self, size: usize, life: &Range<usize>) -> Option<Place> {
        let is_idle = self.idle.contains(&life.start) && life.end <= self.idle.end;
        if size > self.bytes || !is_idle {
            return None;
        }
        let start = self.region.lowest_gap(size, life);
        if start + size > self.bytes {
            return None;
        }
        self.region.insert(start..start + size, life.clone());
        Some(Place::Within(self.buffer, start))
    }
}

impl Region {
    /// The first byte from which `size` bytes are free during all of `life`.
    fn lowest_gap(&self, size: usize, life: &Range<usize>) -> usize {
        let overlaps = |other: &Range<usize>| other.start < life.end && life.start < other.end;
        let mut start = 0;
        for [bytes, _] in self.placed.iter().filter(|[_, other]| overlaps(other)) {
            if start + size <= bytes.start {
                break;
            }
            start = start.max(bytes.end);
        }
        start
    }

    fn insert(&mut self, bytes: Range<usize>, life: Range<usize>) {
        let place = self.placed.partition_point(|[other, _]| other.start < bytes.start);
        self.placed.insert(place, [bytes, life]);
    }
}

#[cfg(test)]
mod tests {
    use burn_std::DType::F32;

    use crate::graph::{Graph, Op};
    use crate::plan::{Place, Plan};
    use crate::{Options, compile};

    /// A chain of three products, each as large as the two inputs. Only the first reads the first input.
    fn chain() -> Graph {
        const SHAPE: &[usize] = &[1, 16, 16];
        crate::snapshots::graph([(F32, SHAPE); 2], |builder, [first, weight]| {
            let product = |x, _| builder.add(Op::Matmul(F32), &[x, weight], SHAPE, F32);
            vec![(0..3).fold(first, product)]
        })
    }

    fn places_of_hosts(plan: &Plan) -> Vec<Place> {
        let host = |place| match place {
            Place::Within(host, _) => Some(plan.buffers[host].place),
            _ => None,
        };
        plan.buffers.iter().filter_map(|buffer| host(buffer.place)).collect()
    }

    #[test]
    fn a_temporary_uses_an_output_before_it_is_written() {
        let plan = compile(&chain(), Options::default()).unwrap();
        assert_eq!((places_of_hosts(&plan), plan.arena_bytes), (vec![Place::Tensor], 1024));
    }

    #[test]
    fn a_temporary_uses_a_consumed_input_after_its_last_use() {
        let graph = Graph { consumed_inputs: vec![0, 1], ..chain() };
        let plan = compile(&graph, Options::default()).unwrap();
        let hosts = vec![Place::Tensor, Place::Input(0)];
        assert_eq!((places_of_hosts(&plan), plan.arena_bytes), (hosts, 0));
    }
}
