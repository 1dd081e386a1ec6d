//! What the callbacks that act on a metric share.

use crate::{Context, Error, Result, Stage};

pub(super) fn monitored(context: &Context, callback: &str, name: &str) -> Result<f64> {
    context.metrics().get(name).copied().ok_or_else(|| {
        let logged: Vec<_> = context.metrics().keys().collect();
        Error::invalid(format!(
            "{callback} monitors {name:?}, which wasn't logged; there are {logged:?}"
        ))
    })
}

/// Whether a monitor acts at the end of a training epoch, or else at the end of a validation. As in
/// Lightning, it is the former by default unless epochs are validated other than once each.
pub(super) fn is_its_turn(
    context: &Context,
    on_train_epoch_end: Option<bool>,
    at_epoch_end: bool,
) -> bool {
    context.stage() == Stage::Fit
        && !context.sanity_checking()
        && on_train_epoch_end.unwrap_or(context.validates_once_an_epoch()) == at_epoch_end
}
