//! The trait that an optimizer implements.

use burn::tensor::Tensor;
use nilas_kernels::device::UpdateContext;
use serde_json::Value;

use crate::{Result, ensure};

/// An optimizer, written as tensor code. On a GPU, Nilas compiles it, and runs it in place over all of
/// a group's parameters. The trainer adds loss scaling, clipping, schedules, sharding and checkpoints.
///
/// ```
/// use burn::tensor::Tensor;
/// use nilas_core::{Optimization, UpdateContext, UpdateRule};
///
/// struct Adagrad {
///     lr: f64,
/// }
///
/// impl UpdateRule for Adagrad {
///     fn lr(&self) -> f64 {
///         self.lr
///     }
///
///     fn is_elementwise(&self) -> bool {
///         true
///     }
///
///     fn update(&self, weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
///         let sum = context.state("sum") + gradient.clone().square();
///         context.set_state("sum", sum.clone());
///         weight - gradient * context.scalar(|now| now.lr) / (sum.sqrt() + 1e-10)
///     }
/// }
///
/// let optimization = Optimization::new(Adagrad { lr: 0.01 });
/// ```
pub trait UpdateRule: Send + Sync + 'static {
    /// The learning rate, before any schedule.
    fn lr(&self) -> f64;

    /// Returns the new weight. The gradient has been unscaled and clipped.
    ///
    /// Both tensors are a stack of parameters of one shape: `[parameters, first axis, other axes]`.
    /// So a norm or a mean of each parameter is one over the axes 1 and 2.
    ///
    /// A GPU calls this once and then repeats its operations. So it must take every number that
    /// changes from [`UpdateContext::scalar`], and keep whatever it remembers in the context's state.
    fn update(&self, weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3>;

    /// Whether each value's update depends only on that value's own weight, gradient and state. Such
    /// an update is faster: it runs over parameters of any shapes together, and over their shards.
    fn is_elementwise(&self) -> bool {
        false
    }

    /// The momentum or first beta, if it has one. A schedule such as [`OneCycle`](crate::OneCycle)
    /// replaces it.
    fn momentum(&self) -> Option<f64> {
        None
    }

    /// The weight decay, which `no_decay_on_biases_and_norms` replaces by 0 for those parameters.
    fn weight_decay(&self) -> f64 {
        0.0
    }

    /// Checks its settings before the run starts. The trainer checks the three above itself.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Checks that it can update a parameter of this shape.
    fn check_shape(&self, shape: &[usize]) -> Result<()> {
        let _ = shape;
        Ok(())
    }

    /// Its kind and settings as a JSON object, which tell its runs from others. The trainer adds the
    /// rate and the weight decay. With `None`, the trainer compares what it does to a small matrix.
    fn settings(&self) -> Option<Value> {
        None
    }
}

/// Checks a setting that says how much of a running mean each update keeps.
pub(super) fn check_beta(optimizer: &str, beta: f64) -> Result<()> {
    ensure!(
        (0.0..1.0).contains(&beta),
        "{optimizer}'s betas must be at least 0 and below 1, not {beta}"
    );
    Ok(())
}

/// Checks a setting that keeps a divisor from being 0, also in `f32`.
pub(super) fn check_eps(optimizer: &str, eps: f64) -> Result<()> {
    ensure!((eps as f32).is_normal() && eps > 0.0, "{optimizer}'s eps must be above 0, not {eps}");
    Ok(())
}
