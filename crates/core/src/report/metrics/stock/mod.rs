//! Metrics that aren't means. Each function gives what [`Context::log`](crate::Context::log)
//! takes, without waiting for the device:
//!
//! ```
//! # use burn::tensor::{Int, Tensor};
//! use nilas_core::metrics::{self, Average};
//!
//! # fn step(context: &mut nilas_core::Context, logits: Tensor<2>, classes: Tensor<1, Int>)
//! # -> nilas_core::Result<()> {
//! context.log("val_f1", metrics::f1(&logits, &classes, Average::Macro)?);
//! # Ok(()) }
//! ```
//!
//! The logged value is that of all the epoch's samples on all ranks, as torchmetrics computes it.
//!
//! Those of a classifier take `[samples, classes]` logits, and each sample's class:
//! - One column is the logit of class 1, of two classes.
//! - Samples of class -100 are left out, and [`ignore_index`] leaves out another class. Any other
//!   class that the logits don't have is an error.
//! - Of equal logits, the lowest class is predicted.
//! - A NaN among the logits makes the score NaN.

mod counts;
mod labelled;
mod means;
mod ranking;

pub use counts::{Average, confusion_matrix, f1, precision, recall};
pub use labelled::ignore_index;
pub use means::{accuracy, perplexity, rmse, top_k_accuracy};
pub use ranking::auroc;

pub use super::metric::{Metric, Score};
