//! Functions from graph to graph. `PASSES` in `lib.rs` has their order.
//!
//! Every rewrite keeps to two rules. It must follow from the graph's structure, for all values of the
//! inputs. And it must not turn a finite result into one that isn't, so no new intermediate value may
//! overflow or underflow where the old ones don't. The terms of a sum may be regrouped, though:
//! `upsampling` stores partial sums of taps, and of a filter's gradient, in the convolution's own type.
//! So may the factors of a product: `low_rank` does that, in the types that have the range of `f32`.

mod addends;
mod alignment;
mod anchors;
mod attention;
mod autocast;
mod epilogues;
mod fp8;
mod gelu;
mod layout;
mod low_rank;
mod memory_order;
mod padding;
mod rectifiers;
mod reductions;
mod running_sums;
mod softmax;
mod storage;
mod sums;
mod unrolling;
mod upsampling;
mod windows;

pub(crate) use addends::fuse_addends;
pub(crate) use alignment::align_calls;
pub(crate) use anchors::drop_anchors;
pub(crate) use attention::raise_attention;
pub(crate) use autocast::choose_types;
pub(crate) use epilogues::fuse_epilogues;
pub(crate) use fp8::quantize_factors;
pub(crate) use gelu::raise_gelu;
pub(crate) use layout::{lay_out, strided};
pub(crate) use low_rank::reassociate_low_rank;
pub(crate) use padding::fold_padding;
pub(crate) use rectifiers::reuse_rectified;
pub(crate) use sums::simplify_sums;
pub(crate) use unrolling::unroll_short_sums;
pub(crate) use upsampling::fuse_upsampling;
pub(crate) use windows::fold_windows;
