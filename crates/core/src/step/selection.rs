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
    /// Whether each is the optimizer's.
    is_own: Vec<bool>,
}

impl Selection {
    /// The parameters with these `paths`. Another that `member` should train is an error.
    pub fn find(
        &mut self,
        task: &impl Module,
        member: &Member,
        paths: &[String],
    ) -> Result<(Vec<ParamId>, Vec<AnyTensor>)> {
        let FloatParams { mut ids, mut tensors } = FloatParams::of(task, self.seen.len());
        let now = || ids.iter().copied().zip(tensors.iter().map(AnyTensor::is_require_grad));
        if !now().eq(self.seen.iter().copied()) {
            let mut wanted = ids_of(task, member, paths)?.into_iter().peekable();
            self.is_own = ids.iter().map(|id| wanted.next_if_eq(id).is_some()).collect();
            self.seen = now().collect();
        }
        self.keep_own(&mut ids);
        self.keep_own(&mut tensors);
        Ok((ids, tensors))
    }

    fn keep_own<T>(&self, all: &mut Vec<T>) {
        let mut is_own = self.is_own.iter();
        all.retain(|_| is_own.next() == Some(&true));
    }
}

fn ids_of(task: &impl Module, member: &Member, paths: &[String]) -> Result<Vec<ParamId>> {
    let weights = Weights::listed(task).filter_floats(|path, weight| member.accepts(path, weight));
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
