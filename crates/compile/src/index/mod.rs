//! Positions in tensors as expressions of a kernel's loop variables, so that views cost nothing.

mod access;
mod expression;

pub(crate) use access::{
    Access, accesses, flatten, likely_accesses, overlaid, through_view, unflatten,
};
pub(crate) use expression::{Atom, Digit, Index};
