use std::fmt::{self, Display};
use std::panic::{Location, RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::redact::redact;

/// A failure, told in one message that names its cause. The credentials of any URL in it are redacted.
#[derive(Clone, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// It stays with the rank that made the error.
    #[serde(skip)]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// Where in the user's code it arose, such as `at src/main.rs:7`, until the message says so.
    #[serde(skip)]
    line: Option<String>,
}

// The source is only ever read, so a panic can't leave it half changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// Whether `file` is Rust code that is neither the standard library's, a downloaded crate's nor Nilas's.
pub(crate) fn is_users_file(file: &str) -> bool {
    // A panic's location may be relative to the workspace, while debug info has absolute paths.
    let relative = Path::new(file!()).ancestors().nth(4).filter(|folder| *folder != Path::new(""));
    let absolute = Path::new(env!("CARGO_MANIFEST_DIR")).parent();
    let is_ours =
        relative.into_iter().chain(absolute).any(|crates| Path::new(file).starts_with(crates));
    let is_downloaded = file.contains("/registry/src/") || file.contains("/git/checkouts/");
    file.ends_with(".rs") && !is_ours && !is_downloaded && !is_standard_library_file(file)
}

pub(crate) fn is_standard_library_file(file: &str) -> bool {
    ["/rustc/", "/rustlib/", "/rust/deps/"].iter().any(|part| file.contains(part))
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
    #[track_caller]
    fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = redact(&message.to_string()).into_owned();
        Self { kind, message, source: None, line: None }.at(Location::caller())
    }

    /// An error of the kind [`ErrorKind::InvalidInput`].
    #[track_caller]
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An error of the kind [`ErrorKind::Failed`]. It also turns another error into ours:
    /// `.map_err(Error::failed)?`.
    #[track_caller]
    pub fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// A file that the user named is missing or damaged.
    #[track_caller]
    pub fn reading(path: &Path, cause: impl Display) -> Self {
        Self::invalid(format!("can't read {}: {cause}", path.display()))
    }

    /// A file or folder can't be written.
    #[track_caller]
    pub fn writing(path: &Path, cause: impl Display) -> Self {
        Self::failed(format!("can't write {}: {cause}", path.display()))
    }

    /// Keeps the error that caused this one, for [`source`](std::error::Error::source).
    pub fn with_source(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// [`reading`](Self::reading), with its source.
    #[doc(hidden)]
    pub fn read_failed(path: &Path, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::reading(path, &cause).with_source(cause)
    }

    /// [`writing`](Self::writing), with its source.
    #[doc(hidden)]
    pub fn write_failed(
        path: &Path,
        cause: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Self::writing(path, &cause).with_source(cause)
    }

    /// Notes `location` as the user's line, if it is theirs and none is known yet.
    pub(crate) fn at(self, location: &Location) -> Self {
        let line = || format!("at {}:{}", location.file(), location.line());
        self.at_line(is_users_file(location.file()).then(line))
    }

    pub(crate) fn at_line(self, line: Option<String>) -> Self {
        Self { line: self.line.or(line), ..self }
    }

    /// Puts the user's line after the message, if it is known.
    pub(crate) fn showing_line(mut self) -> Self {
        match self.line.take() {
            Some(line) => self.followed_by(format!(" ({line})")),
            None => self,
        }
    }

    pub(crate) fn followed_by(self, text: impl Display) -> Self {
        Self { message: format!("{}{}", self.message, redact(&text.to_string())), ..self }
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn interrupted(signal: u8, step: u64) -> Self {
        let message = format!("a signal ended the run, which is saved at step {step}");
        Self::new(ErrorKind::Interrupted(signal), message)
    }

    /// The status for a program to exit with: 2 for bad input, 128 plus the number of a signal, or 1.
    pub fn exit_status(&self) -> u8 {
        match self.kind {
            ErrorKind::InvalidInput => 2,
            ErrorKind::Interrupted(signal) => 128 | signal,
            _ => 1,
        }
    }

    /// Makes an error of what `catch_unwind` caught.
    pub fn from_panic(payload: Box<dyn std::any::Any + Send>) -> Self {
        Self::from_failure(payload, None)
    }

    /// As [`from_panic`](Self::from_panic), naming the `operation` that failed.
    pub(crate) fn from_failure(
        payload: Box<dyn std::any::Any + Send>,
        operation: Option<String>,
    ) -> Self {
        if let Some(error) = payload.downcast_ref::<Self>() {
            return match operation {
                // An error that has a line was explained when it was first caught.
                Some(operation) if error.line.is_none() => error.clone().context(operation),
                _ => error.clone(),
            };
        }
        let text = panic_message(&*payload);
        match operation {
            Some(operation) => Self::failed(format!("{operation} panicked: {text}")),
            None => Self::failed(format!("panicked: {text}")),
        }
    }

    /// Puts where it happened before the message.
    pub fn context(self, place: impl Display) -> Self {
        Self { message: format!("{}: {}", redact(&place.to_string()), self.message), ..self }
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// What a panic says, on one line.
pub(crate) fn panic_message(payload: &(dyn std::any::Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let text = text.trim_start().trim_start_matches("=== Tensor Operation Error ===");
    text.split_whitespace().collect::<Vec<_>>().join(" ")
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

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl From<std::io::Error> for Error {
    #[track_caller]
    fn from(error: std::io::Error) -> Self {
        Self::failed(&error).with_source(error)
    }
}

impl From<serde_json::Error> for Error {
    #[track_caller]
    fn from(error: serde_json::Error) -> Self {
        Self::failed(&error).with_source(error)
    }
}

impl From<nilas_kernels::Error> for Error {
    #[track_caller]
    fn from(error: nilas_kernels::Error) -> Self {
        let kind = match error {
            nilas_kernels::Error::Invalid(_) => ErrorKind::InvalidInput,
            nilas_kernels::Error::Unavailable(_) => ErrorKind::Unavailable,
            nilas_kernels::Error::OutOfMemory(_) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Failed,
        };
        Self::new(kind, &error).with_source(error)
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
