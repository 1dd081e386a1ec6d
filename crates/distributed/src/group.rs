use std::ops::Deref;

use burn::tensor::Device;
use nilas_core::Ranks;

use crate::launcher::Variables;
use crate::launcher::restarts::{job_id, restarts};

/// One rank's end of a job: its device, and the collectives of [`Ranks`]. Clones are handles on the
/// same connections.
#[derive(Clone)]
pub struct Group {
    pub(crate) ranks: Ranks,
    pub(crate) device: Device,
}

impl Group {
    /// Where this rank computes.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How often the job has been started again, by a launcher or by SLURM's requeueing.
    pub fn restarts(&self) -> u64 {
        restarts(&Variables::REAL)
    }

    /// An id that the job keeps when it is started again, if anything can start it again.
    #[doc(hidden)]
    pub fn job_id(&self) -> Option<String> {
        job_id(&Variables::REAL)
    }
}

impl Deref for Group {
    type Target = Ranks;

    fn deref(&self) -> &Ranks {
        &self.ranks
    }
}
