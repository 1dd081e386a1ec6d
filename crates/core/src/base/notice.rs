//! Messages for the user.

use std::fmt::Display;

pub use nilas_kernels::notice::{notify, warn};

/// Joins the first few items, and counts the rest.
pub(crate) fn short_list(items: &[impl Display], separator: &str) -> String {
    const SHOWN: usize = 6;
    let mut shown: Vec<_> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    if items.len() > SHOWN {
        shown.push(format!("and {} more", items.len() - SHOWN));
    }
    shown.join(separator)
}
