//! Finds an optimizer's parameters in the task, twice in each step.

use burn::module::{Module, ParamId};
use nilas_kernels::AnyTensor;

use crate::api::weights::FloatParams;
use crate::optim::optimization::Member;
use crate::{Error, Result, Weights, ensure};

/// Where the parameters were last found. Building paths is slow, so that is done only when the
/// task's parameters, or which of them are trainable, have changed.
#[derive(Default)]
pub(super) struct Selection {
    /// Each float parameter in the order of a visit, and whether it is trainable.
    seen: Vec<(ParamId, bool)>,
    /// The places among them of the optimizer's own, in rising order.
    own: Vec<usize>,
}

impl Selection {
    /// The parameters with these `paths`. Another that `member` should train is an error.
    pub fn find(
        &mut self,
        task: &impl Module,
        member: &Member,
        paths: &[String],
    ) -> Result<(Vec<ParamId>, Vec<AnyTensor>)> {
        let params = FloatParams::of(task).0;
        let now = || params.iter().map(|(id, tensor)| (*id, tensor.is_require_grad()));
        if !now().eq(self.seen.iter().copied()) {
            let mut wanted = ids_of(task, member, paths)?.into_iter().peekable();
            let is_next = |&place: &usize| wanted.next_if_eq(&params[place].0).is_some();
            self.own = (0..params.len()).filter(is_next).collect();
            self.seen = now().collect();
        }
        let mut own = self.own.iter().peekable();
        let is_own = |(place, _): &(usize, _)| own.next_if_eq(&place).is_some();
        Ok(params.into_iter().enumerate().filter(is_own).map(|(_, param)| param).unzip())
    }
}

fn ids_of(task: &impl Module, member: &Member, paths: &[String]) -> Result<Vec<ParamId>> {
    let weights = Weights::listed(task).filter_floats(|path, _| member.accepts(path));
    let mut ids = Vec::new();
    for ((path, tensor), id) in weights.iter().zip(weights.ids()) {
        if paths.get(ids.len()).is_some_and(|next| next == path) {
            ids.push(id);
        } else {
            ensure!(
                !tensor.is_require_grad(),
                "{path} was unfrozen during an epoch; do that in on_train_epoch_start"
            );
        }
    }
    match paths.get(ids.len()) {
        Some(path) => Err(Error::invalid(format!("the task has lost its parameter {path}"))),
        None => Ok(ids),
    }
}
