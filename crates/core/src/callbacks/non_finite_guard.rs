use nilas_kernels::device::Readback;

use crate::{Callback, Context, Error, Result};

/// Fails at the first training loss or reduced metric that isn't finite, and names it.
///
/// Without it, a gradient that isn't finite ends a run too, except under a loss scaler, which skips
/// updates until its scale reaches the floor. A loss that isn't finite but has a finite gradient only
/// gives a warning.
#[derive(Default)]
pub struct NonFiniteGuard {
    patience: u32,
    immediate: bool,
    /// The previous micro-batch's loss, and where that batch was.
    pending: Option<(Readback, u64, usize)>,
    in_a_row: u32,
    /// Whether it has seen the current micro-batch before its backward pass, as it hasn't in a manual step.
    has_seen_batch: bool,
}

impl NonFiniteGuard {
    /// The callback.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// How many of a rank's micro-batches in a row may have such a loss; none by default.
        patience: u32;
        /// Whether each loss is checked before its backward pass, which makes the step wait for the
        /// device. By default it is checked a batch later.
        immediate: bool;
    }

    fn check_loss(&mut self) -> Result<()> {
        let Some((loss, epoch, batch)) = self.pending.take() else { return Ok(()) };
        let loss = loss.wait()?[0];
        self.in_a_row = if loss.is_finite() { 0 } else { self.in_a_row + 1 };
        match self.in_a_row > self.patience {
            true => {
                Err(Error::failed(format!("the loss is {loss} in batch {batch} of epoch {epoch}")))
            }
            false => Ok(()),
        }
    }

    fn take_loss(&mut self, context: &Context) -> Result<()> {
        self.check_loss()?;
        if let Some(loss) = context.loss() {
            let loss = Readback::start(vec![loss.clone()])?;
            self.pending = Some((loss, context.progress().epoch, context.batch_idx()));
        }
        if self.immediate { self.check_loss() } else { Ok(()) }
    }
}

impl<T> Callback<T> for NonFiniteGuard {
    fn on_before_backward(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.has_seen_batch = true;
        self.take_loss(context)
    }

    fn on_train_batch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        if std::mem::take(&mut self.has_seen_batch) { Ok(()) } else { self.take_loss(context) }
    }

    fn on_train_epoch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.check_loss()?;
        // A loss that was tolerated has spoilt the epoch's means.
        match context
            .metrics()
            .iter()
            .find(|(_, value)| !value.is_finite())
            .filter(|_| self.patience == 0)
        {
            Some((name, value)) => Err(Error::failed(format!("the metric {name} is {value}"))),
            None => Ok(()),
        }
    }
}
