//! Repairs to what earlier releases stored in formats 2 and 3, made as it is loaded.

use std::collections::BTreeMap;

use serde_json::Value;

use super::key::{Facts, RunKey, TRAINING_DATA};
use super::parts::Parts;

/// Returns a stored key in the form that can be compared with today's.
pub(crate) fn upgrade_key(mut key: RunKey) -> RunKey {
    if key.revision > 0 {
        return key;
    }
    // `ShardLoader` has changed the order of its batches. It may also be what `PerRank` hides behind
    // "a stream", where `StreamLoader` shows its `shuffle_buffer`.
    let has_setting = |name| key.data.0.keys().any(|fact| fact.ends_with(name));
    let is_stream = key.data.0.get(TRAINING_DATA).is_some_and(|data| data == "a stream");
    if has_setting("parts") || (is_stream && !has_setting("shuffle_buffer")) {
        key.first_batch = None;
    }
    // Credentials were stored as they were given.
    let mut groups = vec![&mut key.data, &mut key.method, &mut key.adjustable, &mut key.monitoring];
    for task in [&mut key.task].into_iter().chain(&mut key.task_after_setup) {
        groups.extend([&mut task.hyperparameters, &mut task.optimizers]);
    }
    for facts in groups {
        *facts = Facts::from_iter(std::mem::take(&mut facts.0));
    }
    key
}

/// When a sharded run stopped within an epoch, only rank 0 used to write its shards of the tensors
/// from before the stop. This takes them off the list, so that those from after the stop stand in.
/// The two differ only if a hook at the end of the epoch changes weights.
pub(crate) fn forget_incomplete_tensors(parts: &mut Parts, states: &BTreeMap<String, Value>) {
    if states.get("loop").is_some_and(|state| state["key"]["revision"].is_null()) {
        parts.shapes.retain(|name, _| !name.starts_with("before_stop."));
    }
}
