//! Messages for the user.

use std::fmt::Display;

use super::redact::redact;

/// Writes a line to standard error, without the credentials of any URL in it.
pub fn notify(line: impl Display) {
    nilas_kernels::notice::notify(redact(&line.to_string()));
}

/// Gives a warning to the program's `tracing` subscriber, or else to standard error, without the
/// credentials of any URL in it.
pub fn warn(message: impl Display) {
    nilas_kernels::notice::warn(redact(&message.to_string()));
}

/// Joins the first few items, and counts the rest.
pub(crate) fn short_list(items: &[impl Display], separator: &str) -> String {
    const SHOWN: usize = 6;
    let mut shown: Vec<_> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    if items.len() > SHOWN {
        shown.push(format!("and {} more", items.len() - SHOWN));
    }
    shown.join(separator)
}
