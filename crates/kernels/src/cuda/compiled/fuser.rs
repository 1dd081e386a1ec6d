//! Our entry in Burn's fusion registry.

use std::sync::{Arc, Once};

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{self, CubeFuser, CubeOptimization, OptimizationProvider};
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::OperationIr;
use burn_std::config::{BurnConfig, RuntimeConfig};

use super::segment::Segment;
use super::state::{gpus_in_use, open_step};
use crate::cuda::bridge::gpu_of;
use crate::cuda::ffi::before_main;

// The process's first operation on a GPU seals the registry, and a program may do that at any time.
before_main!(fusion::register(Provider).expect("no tensor exists yet"));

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
        // Burn reads its settings right after this. Until now, the program was free to set them.
        static ONCE: Once = Once::new();
        ONCE.call_once(|| search_one_block().expect("Burn can read the settings that it wrote"));
        gpus_in_use().extend(gpu_of(device));
        CubeFuser::new(Fuser { gpu: gpu_of(device), operations: Vec::new(), is_closed: false })
    }
}

/// Takes every operation while its thread has a step open.
#[derive(Clone)]
struct Fuser {
    gpu: Option<usize>,
    operations: Vec<OperationIr>,
    is_closed: bool,
}

impl OperationFuser<CubeOptimization> for Fuser {
    fn fuse(&mut self, operation: &OperationIr) {
        if self.operations.is_empty() {
            self.is_closed |= self.gpu.is_none_or(|gpu| open_step(gpu).is_none());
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
