//! Packs a plan's temporary buffers into one allocation.

use std::cmp::Reverse;

use super::{Place, Plan};

const ALIGNMENT: usize = 256;

/// Sets each buffer's last use, and the offsets of those in the arena: the largest first, each in
/// the lowest gap that is free for all of its life.
pub(super) fn pack(plan: &mut Plan) {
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
    // By their starts: each one's bytes, and its steps.
    let mut placed: Vec<[std::ops::Range<usize>; 2]> = Vec::new();
    for id in order {
        let buffer = &mut plan.buffers[id];
        let size = buffer.bytes().next_multiple_of(ALIGNMENT);
        let life = first_uses[id]..buffer.last_use + 1;
        let mut start = 0;
        for [bytes, _] in
            placed.iter().filter(|[_, other]| other.start < life.end && life.start < other.end)
        {
            if start + size <= bytes.start {
                break;
            }
            start = start.max(bytes.end);
        }
        buffer.place = Place::Arena(start);
        plan.arena_bytes = plan.arena_bytes.max(start + size);
        placed.insert(
            placed.partition_point(|[bytes, _]| bytes.start < start),
            [start..start + size, life],
        );
    }
}
