//! Compiled steps. A fuser of ours takes from Burn all the operations that are queued while a
//! [`Session`] is open; `nilas-compile` makes a plan of them, and the executor runs that.

mod buffers;
mod calls;
mod captured;
mod carried;
mod draws;
mod executor;
mod fallback;
mod families;
mod fuser;
mod handle;
mod joined;
mod libraries;
mod matmul;
mod narrowed;
mod outline;
mod part_run;
mod parts;
mod plan_cache;
mod plans_ahead;
mod program;
mod queue;
mod recomputation;
mod recording;
mod recurrence;
mod relatives;
mod report;
mod segment;
mod sequence;
mod session;
mod state;
mod unfinished;
mod update;
mod update_program;
mod variants;

pub(crate) use handle::Handle;
pub use recomputation::Recomputation;
pub(crate) use recording::Recording;
pub(crate) use recurrence::queue_recurrence;
pub(crate) use report::{report, start_report};
pub(crate) use session::Session;
pub(crate) use unfinished::Unfinished;
pub(crate) use update::update;
pub(crate) use update_program::CompiledUpdate;
