//! Explains the panics of Burn's that come from common mistakes.

use crate::base::error::{Error, ErrorKind};

/// Burn's own text suggests remedies for a hand-written loop, which don't apply under a trainer.
pub(super) fn explain_second_backward(panic: Error) -> Error {
    if !panic.to_string().contains("graph tape has already been consumed") {
        return panic;
    }
    Error::failed(
        "the backward pass ran twice through the same graph. Don't call backward on the loss that \
         training_step returns, since the trainer does that, or else use Optimization::manual and \
         Context::backward. Detach any tensor that a later step or a second loss uses again",
    )
}

/// Whether Burn may have panicked because a half-precision tensor met another type. On a GPU its
/// message doesn't name the types.
pub(crate) fn is_half_type_mismatch(error: &Error) -> bool {
    let text = error.to_string().to_lowercase();
    error.kind() == ErrorKind::Failed
        && (text.contains("dtypemismatch") || (text.contains("dtype") && text.contains("f16")))
}
