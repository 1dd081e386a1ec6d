//! Our entry in Burn's fusion registry.

use std::sync::{Arc, OnceLock};

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{self, CubeFuser, CubeOptimization, OptimizationProvider};
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::OperationIr;
use burn_std::config::{BurnConfig, RuntimeConfig};

use super::segment::{Segment, gpu_of};
use super::state::{gpus_in_use, open_step};
use crate::base::error::{Error, Result};

/// Must precede the process's first operation on a GPU, which seals the registry.
pub(crate) fn install_fuser() {
    let _ = installed();
}

pub(super) fn installed() -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    let install = || {
        fusion::register(Provider).map_err(|_| {
            Error::Unavailable(
                "steps can't be compiled, since the program made a GPU tensor before it built its trainer or \
                 called gpu::open"
                    .into(),
            )
        })?;
        search_one_block()
            .map_err(|error| Error::Unavailable(format!("Burn's fusion can't be set up: {error}")))
    };
    OUTCOME.get_or_init(install).clone()
}

/// With more, Burn would offer a step in pieces. Its settings can be changed only through serde.
fn search_one_block() -> serde_json::Result<()> {
    let mut settings = serde_json::to_value(&*BurnConfig::get())?;
    settings["fusion"]["beam_search"]["max_blocks"] = 1.into();
    *BurnConfig::storage().lock() = Some(Arc::new(serde_json::from_value(settings)?));
    Ok(())
}

struct Provider;

impl OptimizationProvider for Provider {
    type Operation = Segment;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        gpus_in_use().extend(gpu_of(device));
        CubeFuser::new(Fuser { gpu: gpu_of(device), operations: Vec::new(), is_closed: false })
    }
}

/// Takes every operation while its thread has a step open. It also does while another thread's step
/// has narrowed tensors, so that the segment can widen them for Burn.
#[derive(Clone)]
struct Fuser {
    gpu: Option<usize>,
    operations: Vec<OperationIr>,
    is_closed: bool,
}

impl OperationFuser<CubeOptimization> for Fuser {
    fn fuse(&mut self, operation: &OperationIr) {
        if self.operations.is_empty() {
            let step = self.gpu.map(open_step);
            self.is_closed |= step.is_none_or(|step| step.is_none() && !step.has_any_narrowed());
        }
        if !self.is_closed {
            self.operations.push(operation.clone());
        }
    }

    fn finish(&mut self) -> CubeOptimization {
        CubeOptimization::new(Segment::new(self.gpu, std::mem::take(&mut self.operations)))
    }

    fn reset(&mut self) {
        self.operations.clear();
        self.is_closed = false;
    }

    fn status(&self) -> FuserStatus {
        if self.is_closed { FuserStatus::Closed } else { FuserStatus::Open }
    }

    fn properties(&self) -> FuserProperties {
        FuserProperties { score: u64::MAX, ready: !self.operations.is_empty() }
    }

    fn len(&self) -> usize {
        self.operations.len()
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}
