//! The parts of one run of a segment, and their planning on other threads.

use std::sync::mpsc;
use std::thread::{Builder, Scope};

use burn::tensor::Device;
use burn_ir::ScalarIr;
use nilas_compile::{AutocastState, Ending};

use super::outline::Sizes;
use super::variants::{Lookup, Part};
use crate::cuda::locks::lock;

#[derive(Clone, Copy)]
pub(super) struct Sequence<'a> {
    pub parts: &'a [Part],
    /// The whole segment's sizes.
    pub sizes: &'a Sizes,
    pub scalars: &'a [ScalarIr],
}

impl<'a> Sequence<'a> {
    /// The sizes and the scalars of a part. `autocast` is what the part before it has left, if any has.
    pub fn settings(
        self,
        number: usize,
        autocast: Option<AutocastState>,
    ) -> (Sizes, &'a [ScalarIr]) {
        let later = &self.parts[number + 1..];
        let Sizes { lens, ranges, tuning, ending, autocast: at_start } = self.sizes;
        let sizes = Sizes {
            lens: lens.clone(),
            ranges: ranges.clone(),
            tuning: *tuning,
            autocast: autocast.unwrap_or_else(|| at_start.clone()),
            // No tensor is read between two parts, so none is narrowed.
            ending: if later.is_empty() { *ending } else { Ending::Step },
        };
        // A part finds the parameters of its distributions at the end of its scalars.
        let of_later: usize = later.iter().map(|part| part.span.operations.parameters).sum();
        (self.parts[number].span.own_sizes(sizes), &self.scalars[..self.scalars.len() - of_later])
    }

    /// If there are many parts, this yields each one's lookup with its plan, and the sizes that those
    /// are for. The first parts can then run while the others are planned. It ends early if anything
    /// fails, and the caller then meets that failure itself.
    pub fn plan_in_background<'scope>(
        self,
        scope: &'scope Scope<'scope, 'a>,
        step: (usize, &'a Device, u64),
    ) -> impl Iterator<Item = (Sizes, Lookup)> + use<'scope, 'a> {
        let (sender, planners) = mpsc::channel();
        // A part's graph depends on what autocast has learned from the parts before it.
        let import_all = move || {
            let mut autocast = None;
            for (number, part) in self.parts.iter().enumerate() {
                let (sizes, scalars) = self.settings(number, autocast);
                let lookup = lock(&part.variants).look_up(step, &sizes, scalars).ok()?;
                autocast = Some(lookup.outline().autocast.clone());
                let plan = move || (sizes, lookup.planned());
                sender.send(Builder::new().spawn_scoped(scope, plan).ok()?).ok()?;
            }
            Some(())
        };
        if self.parts.len() > 2 {
            drop(Builder::new().spawn_scoped(scope, import_all));
        }
        planners.into_iter().map_while(|planner| planner.join().ok())
    }
}
