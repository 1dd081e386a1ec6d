//! Checks for all that CubeCL would panic without.

use std::sync::Once;

use cudarc::driver::sys::{CUDA_VERSION, CUresult};
use cudarc::driver::{DriverError, result};

use super::ffi::{cublas_lt, cudnn, driver, library, nccl};
use super::imitation::{self, Imitation};
use super::toolkit::{self, BUILT_FOR};
use crate::base::description::Description;
use crate::base::error::{Error, Result, ensure};
use crate::base::installation::Finding;
use crate::base::notice::warn;

fn missing<T>(message: String) -> Result<T> {
    Err(Error::Unavailable(message))
}

pub fn count() -> Result<usize> {
    if !driver::has_driver() {
        return missing(
            "no GPU can be used: the NVIDIA driver (libcuda.so.1) isn't installed".into(),
        );
    }
    toolkit::get();
    match result::init().and_then(|()| result::device::get_count()) {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            missing(match std::env::var("CUDA_VISIBLE_DEVICES") {
                Ok(visible) => format!("no GPU is visible; CUDA_VISIBLE_DEVICES is {visible:?}"),
                Err(_) => "no GPU is visible to the NVIDIA driver".into(),
            })
        }
        Ok(count) => Ok(count as usize),
        Err(error) => {
            missing(format!("no GPU can be used: the NVIDIA driver fails to start ({:?})", error.0))
        }
    }
}

pub fn describe(index: usize) -> Result<Description> {
    let count = count()?;
    ensure!(index < count, "there is no GPU {index}: this process sees {count}, numbered from 0");
    let driver = driver::version()?;
    if driver.0 < BUILT_FOR {
        return missing(format!(
            "this program was built for CUDA {BUILT_FOR}, and the NVIDIA driver runs only CUDA {}; \
             update the driver, or build with CUDARC_CUDA_VERSION set to the toolkit's version \
             (12080 for 12.8)",
            driver.0
        ));
    }
    let toolkit = toolkit::get();
    let compiler = toolkit.compiler.as_ref().map_err(Clone::clone)?;
    toolkit.headers.clone()?;
    let description = driver::describe(index)?;
    compiler.check(driver, &description)?;
    if let Some(caveat) = compiler.caveat((BUILT_FOR, CUDA_VERSION % 1000 / 10)) {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| warn(caveat));
    }
    if !driver::has_memory_pools(index)? || Imitation::NoMemoryPools.is_on() {
        return missing(format!(
            "{} has no memory pools (cuMemAllocAsync), as some virtual GPUs don't; have unified memory \
             enabled for it, or use a whole GPU",
            description.name
        ));
    }
    imitation::describe(description)
}

/// The driver and each library, with its version and its file.
pub fn installed() -> Vec<Finding> {
    let driver = count().and_then(|_| driver::version());
    let driver = driver.map(|(major, minor)| {
        format!("for CUDA {major}.{minor}, {}", library::path_of("libcuda.so").display())
    });
    let toolkit = toolkit::get();
    let compiler = toolkit.compiler.clone().map(|compiler| {
        format!("{}.{}, {}", compiler.version.0, compiler.version.1, compiler.path.display())
    });
    let loaded = |version: Result<usize>, file: &str| {
        let path = library::path_of(file);
        version.map(|n| format!("{}.{}.{}, {}", n / 10_000, n / 100 % 100, n % 100, path.display()))
    };
    vec![
        Finding::new("Driver", driver),
        Finding::new("NVRTC", compiler),
        Finding::new("Headers", toolkit.headers.clone().map(|folder| folder.display().to_string())),
        Finding::new("cuBLASLt", loaded(cublas_lt::version(), "libcublasLt.so")),
        Finding::new("cuDNN", loaded(cudnn::Cudnn::version(), "libcudnn.so")),
        Finding::new("NCCL", loaded(nccl::version(), "libnccl.so")),
    ]
}
