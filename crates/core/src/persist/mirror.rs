use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::path::Path;

use crate::Result;

/// A copy of a run's folder that outlasts the machine. Only rank 0 calls it.
pub trait Mirror: Debug + Send + Sync + RefUnwindSafe {
    /// The run's folder on this machine.
    fn folder(&self) -> &Path;

    /// Before the run is looked for: brings the folder up to the copy.
    fn open(&self) -> Result<()>;

    /// The folder has new checkpoints, and they don't change during this call. It copies them in
    /// the background.
    fn update(&self) -> Result<()>;

    /// Returns once the copy has all that is in the folder.
    fn finish(&self) -> Result<()>;
}
