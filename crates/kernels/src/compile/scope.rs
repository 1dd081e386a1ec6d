use burn::tensor::{Device, Tensor};

use super::stages::Unfinished;
use crate::base::any_tensor::AnyTensor;
use crate::base::autocast::{is_mixed_alone, with_scopes};
use crate::base::error::Result;
use crate::base::layout::Layout;
use crate::cuda::{Handle, Session};
use crate::route::runs_ahead;

/// While it lives, this thread's operations on one GPU are compiled. It is no part of the API.
#[derive(Default)]
#[doc(hidden)]
pub struct Scope(pub(super) Option<Session>);

impl Scope {
    /// It does nothing on another device, or inside another scope.
    pub fn begin(device: &Device) -> Result<Self> {
        Session::begin(device, false).map(Self)
    }

    /// A scope in which Burn runs everything. It ends any compiling that an earlier use of
    /// [`autocast`](crate::autocast) has begun.
    pub fn uncompiled(device: &Device) -> Result<Self> {
        Session::end_implicit(device).map(|()| Self(None))
    }

    /// Compiles a library's model that is called outside any step, where Burn's own kernels would be
    /// slow. Under autodiff the compiling goes on to the end of the backward pass, as `autocast`'s does.
    pub fn unless_in_step(device: &Device) -> Self {
        let is_managed = with_scopes(|scopes| scopes.iter().any(|scope| scope.is_managed));
        if !runs_ahead(device) || is_managed || is_mixed_alone() {
            return Self(None);
        }
        if device.is_autodiff() {
            Session::begin_implicit();
        }
        if Session::is_open(device) {
            return Self(None);
        }
        // It fails only on a GPU that has failed, which the model's own operations then report.
        Self::begin(device).unwrap_or_default()
    }

    /// Whether it does anything.
    pub fn is_active(&self) -> bool {
        self.0.is_some()
    }

    /// As [`end`](Self::end), but the caller queues the kernels.
    pub fn end_in_stages(self) -> Result<Unfinished> {
        self.0.map_or(Ok(None), Session::end_in_stages).map(Unfinished)
    }

    /// As [`end`](Self::end). If it can, it has the `parts` written side by side and gives the tensor
    /// that holds them, which spares the host several microseconds for each of them.
    pub fn end_joined(
        self,
        parts: &[Option<AnyTensor>],
        layout: &Layout,
    ) -> Result<Option<Tensor<1>>> {
        let handles: Option<Vec<_>> =
            parts.iter().map(|part| Handle::of(&part.as_ref()?.0)).collect();
        match (self.0, handles) {
            (Some(session), Some(parts)) => session.end_joined(&parts, layout),
            (session, _) => Self(session).end().map(|()| None),
        }
    }

    /// Queues on the GPU all that has been recorded.
    pub fn end(self) -> Result<()> {
        self.0.map_or(Ok(()), Session::end)
    }
}
