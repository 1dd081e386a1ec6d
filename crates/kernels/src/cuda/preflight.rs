//! Checks for all that CubeCL would panic without.

use cudarc::driver::sys::{CUDA_VERSION, CUresult};
use cudarc::driver::{DriverError, result};

use super::ffi::driver;
use crate::base::description::Description;
use crate::base::error::{Error, Result, ensure};

fn missing<T>(message: String) -> Result<T> {
    Err(Error::Unavailable(message))
}

pub fn count() -> Result<usize> {
    if !driver::has_driver() {
        return missing(
            "no GPU can be used: the NVIDIA driver (libcuda.so.1) isn't installed".into(),
        );
    }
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
    let built = CUDA_VERSION / 1000;
    let driver = driver::version()? / 1000;
    if driver < built {
        return missing(format!(
            "this program was built for CUDA {built}, and the NVIDIA driver runs only CUDA {driver}; \
             update the driver, or build with CUDARC_CUDA_VERSION set to the toolkit's version \
             (12080 for 12.8)"
        ));
    }
    if !driver::has_nvrtc() {
        return missing(format!(
            "NVRTC (libnvrtc.so.{built}), which compiles the GPU kernels, can't be loaded; install \
             the CUDA toolkit, or add its lib64 folder to LD_LIBRARY_PATH"
        ));
    }
    let toolkit = cubecl_cuda::install::cuda_path().unwrap_or_else(|| "/usr/local/cuda".into());
    let header = toolkit.join("include/cuda_runtime.h");
    if !header.is_file() || header.to_str().is_none() {
        return missing(format!(
            "the CUDA headers are missing ({} isn't there); install the CUDA toolkit, or set \
             CUDA_PATH to its folder",
            header.display()
        ));
    }
    driver::describe(index)
}
