//! Lets a loader tell which tensors a batch holds. A batch is of any type, so a replayed step, which
//! doesn't run the code that takes it apart, has no other way to find them.

use std::cell::RefCell;

use nilas_kernels::compile::Input;

thread_local! {
    static COLLECTED: RefCell<Option<BatchTensors>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub(crate) struct BatchTensors {
    pub tensors: Vec<Input>,
    pub has_host_data: bool,
}

impl BatchTensors {
    /// What is noted while `fetch` runs.
    pub fn collect<R>(fetch: impl FnOnce() -> R) -> (R, Self) {
        COLLECTED.set(Some(Self::default()));
        let result = fetch();
        (result, COLLECTED.take().unwrap_or_default())
    }
}

/// Passes on a tensor of the batch that is being fetched.
pub fn noted_in_batch<T>(tensor: T) -> T
where
    for<'a> &'a T: Into<Input>,
{
    COLLECTED.with_borrow_mut(|batch| {
        batch.iter_mut().for_each(|batch| batch.tensors.push((&tensor).into()))
    });
    tensor
}

/// Notes that the batch holds something that isn't a tensor.
pub fn note_host_data() {
    COLLECTED
        .with_borrow_mut(|batch| batch.iter_mut().for_each(|batch| batch.has_host_data = true));
}
