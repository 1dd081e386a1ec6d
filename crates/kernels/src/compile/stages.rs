//! Queues a step's kernels in stages, so that gradients can leave for other ranks in between.

use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::cuda::{self, Handle};

/// Each costs a switch between streams.
const STAGES: usize = 6;

/// A step whose results may not be written yet. Until it is finished, nothing may use one but what
/// [`stages`](Self::stages) has given. It is no part of the API.
#[derive(Default)]
#[must_use]
#[doc(hidden)]
pub struct Unfinished(pub(super) Option<cuda::Unfinished>);

impl Unfinished {
    /// Queues all its kernels.
    pub fn finish(mut self) -> Result<()> {
        self.queue_until(usize::MAX)
    }

    /// Each item queues the next kernels, and has those of the `results` that they write, each with
    /// its place. There is at least one item, and the last finishes the step.
    pub fn stages(
        mut self,
        results: Vec<Option<AnyTensor>>,
    ) -> impl Iterator<Item = Result<Vec<(usize, AnyTensor)>>> {
        let share = results.iter().flatten().map(AnyTensor::len).sum::<usize>() / STAGES;
        let present =
            results.into_iter().enumerate().filter_map(|(place, result)| Some((place, result?)));
        let mut waiting: Vec<_> =
            present.map(|(place, result)| (self.ready_after(&result), place, result)).collect();
        waiting.sort_by_key(|&(ready_after, ..)| ready_after);

        let mut stages = vec![(0, Vec::new())];
        let mut values = 0;
        for (ready_after, place, result) in waiting {
            let (end, ready) = stages.last_mut().expect("there is one from the start");
            let len = result.len();
            if values > share && ready_after > *end {
                stages.push((ready_after, vec![(place, result)]));
                values = 0;
            } else {
                *end = ready_after;
                ready.push((place, result));
            }
            values += len;
        }
        stages.last_mut().expect("there is one from the start").0 = usize::MAX;
        stages.into_iter().map(move |(end, ready)| self.queue_until(end).map(|()| ready))
    }

    fn ready_after(&self, result: &AnyTensor) -> usize {
        self.0
            .as_ref()
            .zip(Handle::of(&result.0))
            .map_or(0, |(step, result)| step.ready_after(&result))
    }

    fn queue_until(&mut self, end: usize) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), |step| step.queue_until(end))
    }
}
