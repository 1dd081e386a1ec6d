//! Loads a shared library at run time.
//!
//! `cudarc`'s loaders panic when a library is missing, can't be pointed at a file, and don't know
//! NCCL's usual name. So we take its types and load the functions here.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use cudarc::driver::sys::CUDA_VERSION;
use libloading::Library;

use crate::base::error::{Error, Result};
use crate::base::installation::{Environments, Package};

/// It stays loaded, so that later requests for its name get it, whatever the loader's path.
pub fn load(file: &OsStr) -> std::result::Result<&'static Library, String> {
    // SAFETY: opening runs the library's initializers. These are NVIDIA's, or the user's choice.
    match unsafe { Library::new(file) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => {
            Err(std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
        }
    }
}

/// Opens the file that `variable` names, or else the first of `files` on the loader's path, or else the
/// first in the Python environment.
pub fn open(
    title: &str,
    package: Package,
    variable: &str,
    files: &[&str],
) -> Result<&'static Library> {
    let candidates: Vec<OsString> = match std::env::var_os(variable).filter(|path| !path.is_empty())
    {
        Some(path) => vec![path],
        None => {
            let environments = Environments::active();
            let installed = files.iter().filter_map(|file| environments.library(file));
            files.iter().map(Into::into).chain(installed.map(Into::into)).collect()
        }
    };
    let mut failures = Vec::new();
    for file in &candidates {
        match load(file) {
            Ok(library) => return Ok(library),
            Err(cause) => failures.push(cause),
        }
    }
    // Why a file that is there fails tells more than that another is absent.
    Err(Error::Unavailable(format!(
        "{title} can't be loaded ({}); install {} in the active Python environment, add its folder to \
         LD_LIBRARY_PATH, or set {variable} to its file",
        failures.get(files.len()).unwrap_or(&failures[0]),
        package.wheel(CUDA_VERSION / 1000)
    )))
}

/// The file of the loaded library whose name starts so.
pub fn path_of(start: &str) -> PathBuf {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut paths = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
    let is_wanted = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
    };
    paths.find(is_wanted).unwrap_or(start.into())
}

/// Has Burn's compiler look for headers under this folder. `CUDA_PATH` is the only way to tell it.
pub fn set_cuda_path(folder: &OsStr) {
    // SAFETY: Rust's readers take a lock, and this precedes the driver's start, so none of its threads
    // exists. It happens only where the GPU would otherwise be refused.
    unsafe { std::env::set_var("CUDA_PATH", folder) }
}

/// Declares a struct `Api` of C functions, which `Api::get` loads once.
macro_rules! api {
    ($title:literal, $package:ident, $variable:literal, $files:expr; $(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            fn get() -> $crate::base::error::Result<&'static Self> {
                static API: std::sync::OnceLock<$crate::base::error::Result<Api>> = std::sync::OnceLock::new();
                let load = || {
                    let package = $crate::base::installation::Package::$package;
                    let library = super::library::open($title, package, $variable, &$files)?;
                    Ok(Api {
                        // SAFETY: the signatures are those of the library's header, and the
                        // library is never unloaded.
                        $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| {
                            $crate::base::error::Error::Unavailable(format!(
                                "the {} that was found has no {}: it is too old",
                                $title,
                                stringify!($name)
                            ))
                        })?,)*
                    })
                };
                API.get_or_init(load).as_ref().map_err(Clone::clone)
            }
        }
    };
}
pub(super) use api;

/// Copies a message that a library keeps for as long as it is loaded.
///
/// # Safety
/// `text` is null or points at a C string.
pub unsafe fn message(text: *const std::ffi::c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { std::ffi::CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
