//! C's `atexit`. A rank has no other moment at which it knows that it is done.

unsafe extern "C" {
    fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
}

pub(crate) fn call_at_exit(handler: extern "C" fn()) {
    // SAFETY: the call only stores the pointer, and a function lives for ever.
    unsafe { atexit(handler) };
}
