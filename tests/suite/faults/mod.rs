//! Ways in which a run could silently go wrong or lose work, each with its right result.

mod experiment;
mod identity;
mod limits;
mod lost_work;
mod numbers;
mod properties;
mod reruns;
mod secrets;
mod state;
mod stored;
mod walker;
mod warnings;

pub fn register(suite: &mut nilas_tests::Suite) {
    experiment::register(suite);
    identity::register(suite);
    limits::register(suite);
    lost_work::register(suite);
    numbers::register(suite);
    properties::register(suite);
    reruns::register(suite);
    secrets::register(suite);
    state::register(suite);
    stored::register(suite);
    warnings::register(suite);
}
