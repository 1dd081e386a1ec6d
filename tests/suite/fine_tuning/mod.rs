//! What fine-tuning needs of the libraries that have no heavy dependencies.

mod averaging;
mod cross_entropy;
mod frozen;
mod gradients;
mod lora;
mod lora_config;
mod metrics;
mod recompute;
mod scored;
mod sharded;
mod shards;

use nilas_tests::Suite;

pub fn register(suite: &mut Suite) {
    averaging::register(suite);
    cross_entropy::register(suite);
    frozen::register(suite);
    gradients::register(suite);
    lora::register(suite);
    lora_config::register(suite);
    metrics::register(suite);
    recompute::register(suite);
    scored::register(suite);
    sharded::register(suite);
    shards::register(suite);
}
