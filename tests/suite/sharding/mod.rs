//! Parameters that are divided among the ranks, and their checkpoints.

mod checkpoints;
mod job;
mod training;

pub fn register(suite: &mut nilas_tests::Suite) {
    suite.program(job::train);
    checkpoints::register(suite);
    training::register(suite);
}
