use crate::Error;

/// Why a step's batches broke off.
pub(super) enum Fault {
    /// The user's code or the data failed. The ranks can still take the step back and save.
    Recoverable(Error),
    /// The backward pass failed, so the sum over the ranks may have lost a part.
    Fatal(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Recoverable(error)
    }
}
