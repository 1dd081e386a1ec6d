//! Opens and closes a compiled step, on the thread that runs its code.

use std::sync::Once;

use burn::tensor::Device;
use burn_cubecl::CubeBackend;
use burn_fusion::custom::{CustomOpIr, OperationIr, StreamId};
use burn_fusion::{NoOp, get_client};

use super::fuser::installed;
use super::handle::Handle;
use super::recording::Recording;
use super::report::notes;
use super::state::{OpenStep, open_step};
use super::unfinished::Unfinished;
use crate::base::error::{Error, Result};
use crate::base::notice::warn;
use crate::base::tuning::Tuning;
use crate::cuda::bridge::{STAGES, STEP, cube_device, index_of};

const NO_FP8: &str = "nothing in the first step ran in FP8, which takes a product of two bf16 \
    matrices whose three lengths are all multiples of 16, and at least 512";

pub(crate) struct Session {
    gpu: usize,
    is_closed: bool,
}

/// Has Burn run all that this thread has queued.
fn drain(gpu: usize) -> Result<()> {
    let outcome = get_client::<CubeBackend>(&cube_device(gpu)).try_sync(|| ());
    outcome.map_err(|error| Error::from_burn(format!("{error:?}")))
}

/// Queues an operation that does nothing.
fn mark(gpu: usize, name: &'static str) {
    let marker = OperationIr::Custom(CustomOpIr::new(name, &[], &[]));
    get_client::<CubeBackend>(&cube_device(gpu)).register(
        StreamId::current(),
        marker,
        NoOp::<CubeBackend>::new(),
    );
}

impl Session {
    /// `None` on another device, or if a step is open on this one.
    pub fn begin(device: &Device, records: bool) -> Result<Option<Self>> {
        let Some(gpu) = index_of(device).filter(|&gpu| open_step(gpu).is_none()) else {
            return Ok(None);
        };
        installed()?;
        drain(gpu)?;
        let step = OpenStep {
            stream: StreamId::current(),
            device: device.clone(),
            is_ending: false,
            failure: None,
            runs: records.then(Vec::new),
            obstacle: None,
            unfinished: None,
        };
        match &mut *open_step(gpu) {
            Some(_) => return Ok(None),
            none => *none = Some(step),
        }
        // No plan that Burn has made of its own begins with this, so none takes the step's start.
        mark(gpu, STEP);
        Ok(Some(Self { gpu, is_closed: false }))
    }

    /// Whether this thread has a step open on `device`.
    pub fn is_open(device: &Device) -> bool {
        let Some(gpu) = index_of(device) else { return false };
        open_step(gpu).as_ref().is_some_and(|step| step.stream == StreamId::current())
    }

    pub fn end(mut self) -> Result<()> {
        self.close().map(drop)
    }

    pub fn end_in_stages(mut self) -> Result<Option<Unfinished>> {
        mark(self.gpu, STAGES);
        Ok(self.close()?.unfinished)
    }

    pub fn is_unbroken(&self) -> bool {
        open_step(self.gpu).as_ref().is_some_and(|step| step.obstacle.is_none())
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
        notes(self.gpu).report.steps += 1;
        let warning = notes(self.gpu).warning.take();
        warning.into_iter().for_each(warn);
        if Tuning::current().fp8 && !notes(self.gpu).has_run_fp8 {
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
