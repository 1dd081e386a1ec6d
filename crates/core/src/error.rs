use std::fmt::{self, Display};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// A failure, told in one message that names its cause.
#[derive(Clone, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or a file that the user gave is wrong.
    InvalidInput,
    /// A GPU, its driver or a library is missing.
    Unavailable,
    /// The GPU is full.
    OutOfMemory,
    /// The signal of this number ended the run, which was saved first.
    Interrupted(u8),
    /// Anything else.
    Failed,
}

/// The result of anything in Nilas that can fail.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error of the kind [`ErrorKind::InvalidInput`].
    pub fn invalid(message: impl Display) -> Self {
        Self { kind: ErrorKind::InvalidInput, message: message.to_string() }
    }

    /// An error of the kind [`ErrorKind::Failed`]. It also turns another error into ours:
    /// `.map_err(Error::failed)?`.
    pub fn failed(message: impl Display) -> Self {
        Self { kind: ErrorKind::Failed, message: message.to_string() }
    }

    /// A file that the user named is missing or damaged.
    pub fn reading(path: &Path, cause: impl Display) -> Self {
        Self::invalid(format!("can't read {}: {cause}", path.display()))
    }

    /// A file or folder can't be written.
    pub fn writing(path: &Path, cause: impl Display) -> Self {
        Self::failed(format!("can't write {}: {cause}", path.display()))
    }

    pub(crate) fn interrupted(signal: u8, step: u64) -> Self {
        let message = format!(
            "a signal ended the run, which is saved at step {step}; the same command goes on from there"
        );
        Self { kind: ErrorKind::Interrupted(signal), message }
    }

    /// The status for a program to exit with: 2 for bad input, 128 plus the number of a signal, or 1.
    pub fn exit_status(&self) -> u8 {
        match self.kind {
            ErrorKind::InvalidInput => 2,
            ErrorKind::Interrupted(signal) => 128 | signal,
            _ => 1,
        }
    }

    /// What `catch_unwind` caught.
    pub fn from_panic(payload: Box<dyn std::any::Any + Send>) -> Self {
        if let Some(error) = payload.downcast_ref::<Self>() {
            return error.clone();
        }
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::failed(format!("panicked: {}", text.split_whitespace().collect::<Vec<_>>().join(" ")))
    }

    /// Puts where it happened before the message.
    pub fn context(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// A `main` that returns an error prints this form, so it is the message too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::failed(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::failed(error)
    }
}

impl From<nilas_kernels::Error> for Error {
    fn from(error: nilas_kernels::Error) -> Self {
        let kind = match error {
            nilas_kernels::Error::Invalid(_) => ErrorKind::InvalidInput,
            nilas_kernels::Error::Unavailable(_) => ErrorKind::Unavailable,
            nilas_kernels::Error::OutOfMemory(_) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Failed,
        };
        Self { kind, message: error.to_string() }
    }
}

/// Returns [`Error::invalid`] with the formatted message unless the condition holds.
///
/// ```
/// fn check(days: usize) -> nilas_core::Result<()> {
///     nilas_core::ensure!(days > 0, "a clip needs at least one day, not {days}");
///     Ok(())
/// }
/// assert!(check(0).is_err());
/// ```
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid(format!($($message)*)));
        }
    }};
}
