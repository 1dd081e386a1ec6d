//! Runs what a [`Pass`](crate::Pass) has recorded, as one Burn operation.

mod execute;
#[cfg(feature = "internal-lowering")]
mod lowered;
mod run;
