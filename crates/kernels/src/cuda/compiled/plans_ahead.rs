//! Makes plans in the background for sizes that haven't come yet.
//!
//! Planning takes longer than a step does. When one length keeps changing, as a batch's longest text
//! does, a segment's sizes all lie on a line, and those between are likely to come. A plan is used only
//! for exactly its own sizes, so a wrong guess only wastes work.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use burn_std::Slice;
use nilas_compile::plan::Plan;
use nilas_compile::{Binding, Options, points_between};

use super::outline::{Operations, Outline, Sizes};
use super::plan_cache::{MOST_CACHED_STEPS, weight_of};
use crate::cuda::locks::lock;

/// Fewer different sizes may be all that there are.
const LEAST_SEEN: usize = 8;
/// No cache has room for more.
const MOST_PLANS: usize = 1 << 14;
const MOST_THREADS: usize = 8;

#[derive(Default)]
pub(super) struct PlansAhead(Arc<Mutex<State>>);

pub(super) struct Ready {
    pub outline: Outline,
    pub plan: Plan,
}

#[derive(Default)]
struct State {
    /// All that has been asked for, so that nothing is planned twice.
    asked: HashSet<Sizes>,
    waiting: Vec<(Sizes, Options)>,
    ready: HashMap<Sizes, Ready>,
    /// The plans share their kernels' sources.
    sources: HashSet<Arc<str>>,
    threads: usize,
    /// The steps of all the plans that have been made.
    steps: usize,
}

impl PlansAhead {
    /// The caller plans these sizes itself if this gives nothing.
    pub fn take(&self, sizes: &Sizes) -> Option<Ready> {
        lock(&self.0).ready.remove(sizes)
    }

    /// Starts on the sizes between those that have been `seen`, if they lie on a line. The last are new.
    pub fn start(
        &self,
        seen: &[&Sizes],
        operations: &Arc<Operations>,
        bindings: &[Binding],
        options: Options,
    ) {
        // Sizes that have been asked for lie between others, so they add nothing.
        if seen.len() < LEAST_SEEN || lock(&self.0).asked.contains(seen[seen.len() - 1]) {
            return;
        }
        let points: Vec<_> = seen.iter().map(|sizes| point_of(sizes)).collect();
        let mut state = lock(&self.0);
        for point in points_between(&points, MOST_PLANS) {
            let sizes = sizes_at(&point, seen[seen.len() - 1]);
            let has_room = state.asked.len() < MOST_PLANS && state.steps < MOST_CACHED_STEPS;
            if has_room && state.asked.insert(sizes.clone()) {
                state.waiting.push((sizes, options));
            }
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        while state.threads < (cores / 2).clamp(1, MOST_THREADS).min(state.waiting.len()) {
            let (shared, operations, bindings) =
                (self.0.clone(), operations.clone(), bindings.to_vec());
            let thread = std::thread::Builder::new().name("nilas-planner".into());
            if thread.spawn(move || work(&shared, &operations, &bindings)).is_err() {
                return;
            }
            state.threads += 1;
        }
    }
}

/// It calls none of NVIDIA's libraries, so the process may end at any time.
fn work(shared: &Mutex<State>, operations: &Operations, bindings: &[Binding]) {
    let next = || {
        let mut state = lock(shared);
        state.threads -= usize::from(state.waiting.is_empty());
        state.waiting.pop()
    };
    while let Some((sizes, options)) = next() {
        let plan = || {
            let (outline, graph) = Outline::new(operations, &sizes, bindings.to_vec());
            let plan = nilas_compile::compile(&graph, options).ok()?;
            Some(Ready { outline, plan })
        };
        // If these sizes come, their step meets the same failure, and reports it.
        let Ok(Some(mut ready)) = catch_unwind(AssertUnwindSafe(plan)) else { continue };
        let mut state = lock(shared);
        for source in &mut ready.plan.sources {
            match state.sources.get(source) {
                Some(known) => *source = known.clone(),
                None => drop(state.sources.insert(source.clone())),
            }
        }
        state.steps += weight_of(ready.plan.steps.len());
        if state.steps >= MOST_CACHED_STEPS {
            state.waiting.clear();
        }
        state.ready.insert(sizes, ready);
    }
}

fn point_of(sizes: &Sizes) -> Vec<i64> {
    let bounds = sizes.ranges.iter().flat_map(|range| [range.start, range.end.unwrap_or(0)]);
    sizes.lens.iter().map(|&len| len as i64).chain(bounds.map(|bound| bound as i64)).collect()
}

fn sizes_at(point: &[i64], like: &Sizes) -> Sizes {
    let (lens, bounds) = point.split_at(like.lens.len());
    let range = |(like, bounds): (&Slice, &[i64])| Slice {
        start: bounds[0] as isize,
        end: like.end.map(|_| bounds[1] as isize),
        step: like.step,
    };
    Sizes {
        lens: lens.iter().map(|&len| len as usize).collect(),
        ranges: like.ranges.iter().zip(bounds.chunks(2)).map(range).collect(),
        ..like.clone()
    }
}
