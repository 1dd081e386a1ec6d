/// Why an operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments don't fit the operation, or the device.
    #[error("{0}")]
    Invalid(String),
    /// A GPU, its driver or a library is missing.
    #[error("{0}")]
    Unavailable(String),
    /// The device is full.
    #[error(
        "the GPU ran out of memory ({0}); use a smaller batch with more accumulation, \
         smaller samples or a mixed precision"
    )]
    OutOfMemory(String),
    /// The device or one of its libraries reported a failure.
    #[error("{0}")]
    Device(String),
}

/// The result of an operation.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn from_burn(cause: impl std::fmt::Display) -> Self {
        let text = cause.to_string();
        // Burn appends a backtrace, and tells a full device only by its wording.
        let summary: Vec<_> = text
            .lines()
            .map(str::trim)
            .take_while(|line| !line.to_lowercase().starts_with("backtrace"))
            .filter(|line| !line.is_empty())
            .collect();
        let summary = summary.join(" ");
        if summary.to_lowercase().contains("out of memory") {
            Self::OutOfMemory(summary)
        } else {
            Self::Device(format!("the device failed: {summary}"))
        }
    }
}

/// Returns [`Error::Invalid`] with the formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::base::error::Error::Invalid(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;
