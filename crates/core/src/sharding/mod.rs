//! Parameters that are divided among the ranks, as in PyTorch's FSDP.
//!
//! While a stage runs, the task holds this rank's shard in place of each large parameter. So the
//! optimizer, weight averaging and checkpoints work on shards as they would on whole weights. During a
//! step the task holds lazy parameters instead, each of which all-gathers its block at its first use.
//!
//! | File | Job |
//! |---|---|
//! | `handle` | [`Sharding`], through which the rest of the crate uses all this |
//! | `table` | Records which parameters are sharded, and which values each rank has |
//! | `dividing` | Replaces a module's parameters by shards |
//! | `gathered` | Replaces the shards by lazy whole parameters, and puts them back |
//! | `exchange` | All-gathers weights and reduce-scatters gradients, with prefetching |
//! | `checkpoints` | Finds the shards among a checkpoint's tensors, and cuts whole ones |
//! | `whole_copy` | Gives rank 0 a whole copy of the model |
//! | `lazy_loading` | Reads weights from a file at their first use |

mod checkpoints;
mod dividing;
mod exchange;
mod gathered;
mod handle;
mod lazy_loading;
mod table;
mod whole_copy;

pub(crate) use checkpoints::copy_overlap;
pub(crate) use gathered::{GatheredLeaves, GatheredParams};
pub(crate) use handle::{Sharding, ShardingOptions};
pub use lazy_loading::load_lazily;
pub(crate) use table::{Cut, Table};
pub(crate) use whole_copy::copy_to_rank_zero;
