//! Makes NVRTC and the headers reachable for CubeCL: the system's, or else a Python environment's.

use std::path::PathBuf;
use std::sync::OnceLock;

use cudarc::driver::sys::CUDA_VERSION;
use xxhash_rust::xxh3::xxh3_64;

use super::cache;
use super::ffi::{driver, library};
use crate::base::error::{Error, Result};
use crate::base::installation::{Compiler, Environments, Package, link_together, missing_header};

pub(super) const BUILT_FOR: u32 = CUDA_VERSION / 1000;

pub(super) struct Toolkit {
    pub compiler: Result<Compiler>,
    /// Their folder.
    pub headers: Result<PathBuf>,
}

/// The first call must precede the driver's start.
pub(super) fn get() -> &'static Toolkit {
    static TOOLKIT: OnceLock<Toolkit> = OnceLock::new();
    TOOLKIT.get_or_init(|| {
        let environments = Environments::active();
        let compiler = compiler(&environments);
        let major = compiler.as_ref().map_or(BUILT_FOR, |compiler| compiler.version.0);
        Toolkit { headers: headers(&environments, major), compiler }
    })
}

fn compiler(environments: &Environments) -> Result<Compiler> {
    if !driver::has_nvrtc() {
        // These are the names that cudarc asks for.
        let installed = [BUILT_FOR, 12]
            .iter()
            .find_map(|major| environments.library(&format!("libnvrtc.so.{major}")));
        let Some(path) = installed else {
            return Err(Error::Unavailable(format!(
                "NVRTC (libnvrtc.so.{BUILT_FOR}), which compiles the GPU kernels, can't be loaded; install {} \
                 in the active Python environment, or add a CUDA toolkit's lib64 folder to LD_LIBRARY_PATH",
                Package::Nvrtc.wheel(BUILT_FOR)
            )));
        };
        let failed = |cause| Error::Unavailable(format!("NVRTC can't be loaded ({cause})"));
        library::load(path.as_os_str()).map_err(failed)?;
        if !driver::has_nvrtc() {
            return Err(failed(format!("{} is another library", path.display())));
        }
        // NVRTC asks for this by name alone. Where it isn't beside it, NVRTC's own error says so.
        let (major, minor) = driver::compiler().version;
        let _ = library::load(
            path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")).as_os_str(),
        );
    }
    Ok(driver::compiler())
}

fn headers(environments: &Environments, major: u32) -> Result<PathBuf> {
    let system = cubecl_cuda::install::cuda_path().unwrap_or_else(|| "/usr/local/cuda".into());
    let mut folders = vec![system.join("include")];
    let is_chosen = std::env::var_os("CUDA_PATH").is_some();
    let is_installed =
        missing_header(&folders).is_some() && !is_chosen && !environments.headers(major).is_empty();
    if is_installed {
        folders = environments.headers(major);
    }
    if let Some((package, name)) = missing_header(&folders) {
        return Err(Error::Unavailable(format!(
            "the CUDA headers are missing ({name} isn't in {}); install {} in the active Python \
             environment{}, or set CUDA_PATH to a CUDA toolkit's folder",
            folders[0].display(),
            package.wheel(major),
            if is_chosen { " and unset CUDA_PATH" } else { "" }
        )));
    }
    let include = match &folders[..] {
        [folder] => folder.clone(),
        _ => {
            let name =
                format!("headers-1/{:016x}/include", xxh3_64(format!("{folders:?}").as_bytes()));
            let include = cache::root().unwrap_or_else(std::env::temp_dir).join(name);
            link_together(&folders, &include).map_err(|cause| {
                Error::Unavailable(format!(
                    "the CUDA headers can't be linked in {} ({cause}); set NILAS_CACHE",
                    include.display()
                ))
            })?;
            include
        }
    };
    if include.to_str().is_none() {
        return Err(Error::Unavailable(format!(
            "the CUDA headers' folder, {}, must be named in UTF-8",
            include.display()
        )));
    }
    if let Some(root) = include.parent().filter(|_| is_installed) {
        library::set_cuda_path(root.as_os_str());
    }
    Ok(include)
}
