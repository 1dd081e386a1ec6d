//! Calls a function with the process's exit status, through the C library.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

static HANDLER: OnceLock<fn(i32)> = OnceLock::new();

extern "C" fn call_handler(status: c_int, _: *mut c_void) {
    if let Some(handler) = HANDLER.get() {
        handler(status);
    }
}

/// Calls `handler` when `main` returns or the program calls `exit`, but not when a signal ends the
/// process. Only the first call has an effect.
pub(super) fn call_at_exit(handler: fn(i32)) {
    if HANDLER.set(handler).is_ok() {
        register();
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn register() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: the call only stores the two pointers. A function lives for ever, and the argument is
    // never read.
    unsafe { on_exit(call_handler, std::ptr::null_mut()) };
}

/// Only glibc tells a handler the status. Elsewhere every exit counts as a success, so a finished fit
/// is trained again when in doubt.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn register() {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn assume_success() {
        call_handler(0, std::ptr::null_mut());
    }
    // SAFETY: the call only stores the pointer, and a function lives for ever.
    unsafe { atexit(assume_success) };
}
