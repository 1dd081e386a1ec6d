use std::ops::Deref;

use burn::tensor::Device;
use nilas_core::Ranks;

/// One rank's end of a job: its device, and the collectives of [`Ranks`]. Clones are handles on the
/// same connections.
#[derive(Clone)]
pub struct Group {
    pub(crate) ranks: Ranks,
    pub(crate) device: Device,
    pub(crate) restarts: u64,
}

impl Group {
    /// Where this rank computes.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How often the job has been started again, by whichever launcher.
    pub fn restarts(&self) -> u64 {
        self.restarts
    }
}

impl Deref for Group {
    type Target = Ranks;

    fn deref(&self) -> &Ranks {
        &self.ranks
    }
}
