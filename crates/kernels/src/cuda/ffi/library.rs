//! Loads a shared library at run time.
//!
//! `cudarc`'s loaders panic when a library is missing, can't be pointed at a file, and don't know
//! NCCL's usual name. So we take its types and load the functions here.

use libloading::Library;

use crate::base::error::{Error, Result};

/// Opens the file that `variable` names, or else the first of `files` on the loader's path.
pub fn open(title: &str, variable: &str, files: &[&str]) -> Result<&'static Library> {
    let chosen = std::env::var_os(variable).filter(|path| !path.is_empty());
    let candidates =
        chosen.map_or_else(|| files.iter().map(Into::into).collect(), |path| vec![path]);
    let mut first_failure = None;
    for file in candidates {
        // SAFETY: opening runs the library's initializers. These are NVIDIA's, or the user's choice.
        match unsafe { Library::new(&file) } {
            Ok(library) => return Ok(Box::leak(Box::new(library))),
            Err(error) => {
                let cause = std::error::Error::source(&error).map(ToString::to_string);
                first_failure.get_or_insert(cause.unwrap_or_else(|| error.to_string()));
            }
        }
    }
    Err(Error::Unavailable(format!(
        "{title} can't be loaded ({}); install it, add its folder to LD_LIBRARY_PATH, or set \
         {variable} to its file",
        first_failure.unwrap_or_default()
    )))
}

/// Declares a struct `Api` of C functions, which `Api::get` loads once.
macro_rules! api {
    ($title:literal, $variable:literal, $files:expr; $(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            fn get() -> $crate::base::error::Result<&'static Self> {
                static API: std::sync::OnceLock<$crate::base::error::Result<Api>> = std::sync::OnceLock::new();
                let load = || {
                    let library = super::library::open($title, $variable, &$files)?;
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
