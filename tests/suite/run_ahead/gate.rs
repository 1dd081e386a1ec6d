//! Holds a GPU's work back, with the driver's `cuLaunchHostFunc`.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use nilas_tests::Result;

type Waiter = (Receiver<()>, Duration);
type Launch = unsafe extern "C" fn(*mut c_void, extern "C" fn(*mut Waiter), *mut Waiter) -> i32;

extern "C" fn wait(waiter: *mut Waiter) {
    // SAFETY: `Gate::close` leaked the box, and the driver calls this once.
    let (opened, patience) = *unsafe { Box::from_raw(waiter) };
    let _ = opened.recv_timeout(patience);
}

/// It blocks the default stream, which Nilas's work follows as it does every other.
pub struct Gate(Sender<()>);

impl Gate {
    /// For this thread's GPU. It gives way after `patience`, so that a host that waits doesn't hang.
    pub fn close(patience: Duration) -> Result<Self> {
        let (open, opened) = channel();
        let waiter = Box::into_raw(Box::new((opened, patience)));
        // SAFETY: Nilas keeps the driver loaded, `Launch` is the function's signature, and a null
        // stream is the default one.
        let status = unsafe {
            let driver = libloading::Library::new("libcuda.so.1")?;
            driver.get::<Launch>("cuLaunchHostFunc")?(std::ptr::null_mut(), wait, waiter)
        };
        anyhow::ensure!(status == 0, "cuLaunchHostFunc returned {status}");
        Ok(Self(open))
    }

    /// Whether it had held until now.
    pub fn open(self) -> bool {
        self.0.send(()).is_ok()
    }
}
