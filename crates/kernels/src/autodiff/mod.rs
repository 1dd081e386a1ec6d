//! Our additions to Burn's backward pass, for the other Nilas crates. They are no part of the API,
//! and may change in any release.

mod custom;

pub use custom::{backward, with_backward};
