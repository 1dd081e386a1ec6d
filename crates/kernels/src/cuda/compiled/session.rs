//! Opens and closes a compiled step, on the thread that runs its code.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, Once};

use burn::backend::Cube;
use burn::tensor::{Device, Tensor};
use nilas_compile::{SCOPE_EXIT, scope_entry};

use super::carried::Carried;
use super::handle::Handle;
use super::queue::mark;
use super::recording::Recording;
use super::report::notes;
use super::state::{OpenStep, Traced, gpus_in_use, open_step};
use super::unfinished::Unfinished;
use crate::base::autocast::{Autocast, is_mixed_alone, with_scopes};
use crate::base::error::{Error, Result};
use crate::base::layout::Layout;
use crate::base::notice::warn;
use crate::base::tuning::Tuning;
use crate::cuda::bridge::{STAGES, drain, enqueue, index_of, publish};
use crate::cuda::locks::lock;

const NO_FP8: &str = "nothing in the first step ran in FP8, which takes a product of two bf16 \
    matrices whose three lengths are all multiples of 16, and at least 512";

pub(crate) struct Session {
    gpu: usize,
    is_closed: bool,
}

fn has_explicit_step(gpu: usize) -> bool {
    open_step(gpu).as_ref().is_some_and(|step| !step.is_implicit)
}

/// Opens a step. It takes over from an implicit one, whose backward pass may still be to come.
fn open(gpu: usize, device: &Device, is_implicit: bool, records: bool) -> Result<()> {
    static STEPS: AtomicU64 = AtomicU64::new(0);
    gpus_in_use().insert(gpu);
    drain(gpu)?;
    let earlier = open_step(gpu).take().map(|earlier| (earlier.carried, earlier.draws));
    let (mut carried, draws) = earlier.unwrap_or_else(|| (Carried::new(gpu), Default::default()));
    carried.autocast.leave_scopes();
    // A replay would be given `f32` tensors in place of the narrowed ones.
    let reads_narrowed = !carried.narrowed.is_empty();
    *open_step(gpu) = Some(OpenStep {
        number: STEPS.fetch_add(1, Relaxed),
        device: device.clone(),
        is_implicit,
        carried,
        is_ending: false,
        failure: None,
        runs: records.then(Vec::new),
        obstacle: reads_narrowed.then(|| "an earlier forward pass is unfinished".into()),
        unfinished: None,
        to_join: None,
        joined: None,
        draws,
        only_traces: false,
        traced: None,
    });
    // No plan that Burn has made of its own begins with this, so none takes the step's start.
    mark(gpu, "nilas_step");
    for scope in with_scopes(|scopes| scopes.clone()) {
        mark(gpu, scope_entry(scope.types.products.into()));
    }
    Ok(())
}

impl Session {
    /// `None` on another device, or if this thread has begun a session on this one.
    pub fn begin(device: &Device, records: bool) -> Result<Option<Self>> {
        let Some(gpu) = index_of(device).filter(|&gpu| !has_explicit_step(gpu)) else {
            return Ok(None);
        };
        open(gpu, device, false, records)?;
        Ok(Some(Self { gpu, is_closed: false }))
    }

    /// Lets `autocast` compile for this GPU even before it has run an operation.
    pub fn note_gpu(gpu: usize) {
        gpus_in_use().insert(gpu);
    }

    /// Compiles this thread's operations for `autocast`, on each GPU where no session does.
    pub fn begin_implicit() {
        let gpus = gpus_in_use().clone();
        for gpu in gpus.into_iter().filter(|&gpu| !has_explicit_step(gpu)) {
            // It fails only on a GPU that has failed, which the next read reports.
            let _ = open(gpu, &Device::cuda(gpu), true, false);
        }
    }

    /// Ends the step that `autocast` has begun on `device`, if there is one.
    pub fn end_implicit(device: &Device) -> Result<()> {
        let is_implicit =
            |&gpu: &usize| open_step(gpu).as_ref().is_some_and(|step| step.is_implicit);
        match index_of(device).filter(is_implicit) {
            Some(_) => Self::begin(device, false)?.map_or(Ok(()), Self::end),
            None => Ok(()),
        }
    }

    /// Tells this thread's open steps that it has entered an autocast scope, or with `None` left one.
    pub fn mark_scope(entered: Option<Autocast>) {
        let name = entered.map_or(SCOPE_EXIT, |types| scope_entry(types.products.into()));
        let gpus = gpus_in_use().clone();
        for gpu in gpus.into_iter().filter(|&gpu| open_step(gpu).is_some()) {
            mark(gpu, name);
        }
    }

    /// Whether this thread has a step open on `device`.
    pub fn is_open(device: &Device) -> bool {
        index_of(device).is_some_and(|gpu| open_step(gpu).is_some())
    }

    /// Returns the graph of the operations that `work` queues, without running them.
    pub(super) fn trace<R>(
        device: &Device,
        work: impl FnOnce() -> R,
    ) -> Result<(R, Option<Traced>)> {
        Self::end_implicit(device)?;
        let mut session = Self::begin(device, false)?
            .ok_or_else(|| Error::Invalid("another compiled step is open".into()))?;
        open_step(session.gpu).iter_mut().for_each(|step| step.only_traces = true);
        let result = work();
        session.close().map(|step| (result, step.traced))
    }

    pub fn end(mut self) -> Result<()> {
        self.close().map(drop)
    }

    /// Ends the step, and gives one tensor that holds the `parts`, if its last graph computes them all.
    pub fn end_joined(mut self, parts: &[Handle], layout: &Layout) -> Result<Option<Tensor<1>>> {
        let ids = parts.iter().map(|part| part.0.id).collect();
        if let Some(step) = &mut *open_step(self.gpu) {
            step.to_join = Some((ids, layout.clone()));
        }
        let joined = publish(self.close()?.joined.into_iter().collect()).pop();
        Ok(joined.map(Tensor::from_primitive::<Cube>))
    }

    pub fn end_in_stages(mut self) -> Result<Option<Unfinished>> {
        mark(self.gpu, STAGES);
        Ok(self.close()?.unfinished)
    }

    /// Ends the step, and gives its recording or the reason why it has none.
    pub fn record(
        mut self,
        inputs: &[Handle],
        results: &[Option<Handle>],
    ) -> Result<std::result::Result<Recording, String>> {
        Ok(Recording::new(self.close()?, inputs, results))
    }

    fn close(&mut self) -> Result<OpenStep> {
        self.is_closed = true;
        open_step(self.gpu).iter_mut().for_each(|step| step.is_ending = true);
        let drained = drain(self.gpu);
        let mut step = open_step(self.gpu).take().expect("only its session closes a step");
        // The last segment has widened them, unless it failed or Burn skipped it.
        let narrowed = std::mem::take(&mut step.carried.narrowed);
        if !narrowed.is_empty() {
            let narrowed = Mutex::new(narrowed);
            let widen = move |handles: &mut _| std::mem::take(&mut *lock(&narrowed)).widen(handles);
            enqueue(self.gpu, "nilas_widen", [&[]; 2], widen);
        }
        // The session may be inside a scope of `autocast`, which goes on.
        if is_mixed_alone() {
            Self::begin_implicit();
        }
        notes(self.gpu).report.steps += u64::from(!step.only_traces);
        let warning = notes(self.gpu).warning.take();
        warning.into_iter().for_each(warn);
        if Tuning::current().fp8 && !step.only_traces && !notes(self.gpu).has_run_fp8 {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| warn(NO_FP8));
        }
        step.failure.take().map_or(drained, Err).map(|()| step)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if !self.is_closed {
            // The step's own error is on its way.
            let _ = self.close();
        }
    }
}
