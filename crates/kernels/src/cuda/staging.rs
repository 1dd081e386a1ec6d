//! Page-locked host buffers.

use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;

use super::ffi::pinned::Pinned;
use super::locks::lock;
use crate::base::error::Result;

/// Page-locking is slow and freeing waits for the device, so buffers go back to this pool.
pub(super) struct StagingPool {
    context: Arc<CudaContext>,
    spare: Mutex<Vec<Pinned>>,
}

pub(super) struct Staging {
    pool: &'static StagingPool,
    pinned: Option<Pinned>,
}

impl StagingPool {
    pub fn new(context: Arc<CudaContext>) -> Self {
        Self { context, spare: Mutex::default() }
    }

    pub fn take(&'static self, bytes: usize) -> Result<Staging> {
        let capacity = bytes.next_power_of_two().max(4096);
        let mut spare = lock(&self.spare);
        let fits = |pinned: &Pinned| pinned.capacity() == capacity && pinned.copied.is_complete();
        let pinned = match spare.iter().position(fits) {
            Some(index) => spare.swap_remove(index),
            None => Pinned::new(&self.context, capacity)?,
        };
        Ok(Staging { pool: self, pinned: Some(pinned) })
    }
}

impl Staging {
    pub fn pinned(&mut self) -> &mut Pinned {
        self.pinned.as_mut().expect("only dropping takes the buffer")
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        lock(&self.pool.spare).extend(self.pinned.take());
    }
}
