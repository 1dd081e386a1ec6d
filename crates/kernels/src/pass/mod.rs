//! Runs what a [`Pass`](crate::Pass) has recorded, as one Burn operation.

mod execute;
mod run;
