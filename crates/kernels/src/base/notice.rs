//! Messages for the user.

use std::fmt::Display;
use std::io::Write;

use tracing::subscriber::NoSubscriber;

/// Writes a line to standard error. A closed terminal or a full disk is no reason to end a run.
pub fn notify(line: impl Display) {
    // One write, so that the lines of several ranks don't mingle.
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Gives a warning to the program's `tracing` subscriber. Without one it goes to standard error,
/// unless `NILAS_LOG` is `off` or `error`.
pub fn warn(message: impl Display) {
    if !tracing::dispatcher::get_default(|subscriber| subscriber.is::<NoSubscriber>()) {
        tracing::warn!("{message}");
        return;
    }
    let level = std::env::var("NILAS_LOG").ok().and_then(|level| level.parse().ok());
    if level.is_none_or(|level: tracing::level_filters::LevelFilter| level >= tracing::Level::WARN)
    {
        notify(format!("warning: {message}"));
    }
}
