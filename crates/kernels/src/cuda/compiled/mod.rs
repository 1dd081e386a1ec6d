//! Compiled steps. A fuser of ours takes from Burn all the operations that are queued while a
//! [`Session`] is open; `nilas-compile` makes a plan of them, and the executor runs that.

mod executor;
mod fuser;
mod libraries;
mod matmul;
mod program;
mod recording;
mod segment;
mod session;
mod state;

pub(crate) use fuser::install_fuser;
pub(crate) use recording::{Handle, Recording};
pub(crate) use session::Session;
pub(crate) use state::{report, start_report};
