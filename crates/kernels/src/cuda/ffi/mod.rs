//! All of the workspace's GPU `unsafe`.
//!
//! Raw device addresses stay inside this module, and are never read on the host. Its callers name
//! memory by slices, which keep it allocated and whose sizes copies and fills check. A kernel, or a
//! cuDNN plan, is trusted to stay within the shapes that it is given.

pub mod cublas_lt;
pub mod cudnn;
pub mod driver;
pub mod graph;
pub mod launch;
pub mod library;
pub mod memory;
pub mod nccl;
pub mod pinned;

/// Runs `$work` as the process starts. It must only change statics, since Rust's runtime isn't set up yet.
macro_rules! before_main {
    ($work:expr) => {
        ctor::declarative::ctor! {
            #[ctor(unsafe)]
            fn before_main() {
                $work
            }
        }
    };
}
pub(super) use before_main;

/// An address in device memory.
type Address = u64;
