//! The most recently used grids, as the model sees them.

use std::num::NonZero;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use nilas_core::Result;

use super::Date;

const MAX_BYTES: usize = 256 << 20;
const MAX_DAYS: usize = 640;

/// One channel of one day.
pub(super) struct Plane {
    pub values: Vec<f32>,
    pub valid: Vec<bool>,
}

type Planes = LruCache<(Date, usize), Arc<Plane>>;

pub(super) struct Cache(Mutex<Planes>);

impl Cache {
    pub fn new(channels: usize, [rows, columns]: [usize; 2]) -> Self {
        let planes = (MAX_BYTES / (5 * rows * columns)).min(MAX_DAYS * channels);
        Self(Mutex::new(LruCache::new(NonZero::new(planes).unwrap_or(NonZero::<usize>::MIN))))
    }

    pub fn get(
        &self,
        key: (Date, usize),
        make: impl FnOnce() -> Result<Plane>,
    ) -> Result<Arc<Plane>> {
        if let Some(plane) = self.planes().get(&key) {
            return Ok(Arc::clone(plane));
        }
        let plane = Arc::new(make()?);
        self.planes().put(key, Arc::clone(&plane));
        Ok(plane)
    }

    fn planes(&self) -> MutexGuard<'_, Planes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
