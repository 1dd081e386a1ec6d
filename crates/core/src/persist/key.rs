//! What makes two runs the same run. `docs/checkpoints.md` says it in words.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::starting_weights::StartingWeights;
use crate::base::json::{as_plain_text, flatten};

/// Values, by the name that a message gives each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Facts(pub BTreeMap<String, Value>);

impl Facts {
    pub fn insert(&mut self, name: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(name.into(), value.into());
    }

    /// Adds each field of an object, with `prefix` before its name. Any other value is one fact.
    pub fn insert_fields(&mut self, prefix: &str, settings: &Value) {
        if !settings.is_object() && !settings.is_null() {
            self.insert(format!("{prefix}settings"), settings.clone());
        }
        for (name, value) in flatten(settings) {
            self.insert(format!("{prefix}{name}"), value.clone());
        }
    }

    /// A sentence for each fact that has changed since `saved`.
    pub fn changes_since(&self, saved: &Self) -> Vec<String> {
        let names: BTreeSet<_> = saved.0.keys().chain(self.0.keys()).collect();
        let show = |value: Option<&Value>| match value {
            None => "absent".to_owned(),
            Some(Value::Null) => "none".to_owned(),
            Some(value) => as_plain_text(value),
        };
        let mut changes = Vec::new();
        for name in names {
            let was = saved.0.get(name);
            let is = self.0.get(name);
            if was != is {
                changes.push(format!("{name} was {} and is now {}", show(was), show(is)));
            }
        }
        changes
    }

    /// One line for each, for the ranks to compare.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(name, value)| format!("{} as {name}", as_plain_text(value)))
    }
}

/// All that the trainer can see of a run before its first step, in groups that a change affects alike.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunKey {
    /// The seed, and the training data's size and settings.
    pub data: Facts,
    /// `None` if the source doesn't tell, or if it isn't the same twice.
    pub first_batch: Option<u64>,
    pub task: TaskKey,
    /// What `setup` made of the task, if it changed it.
    pub task_after_setup: Option<TaskKey>,
    /// The trainer's and the callbacks' settings that change the weights.
    pub method: Facts,
    /// Settings for each rank: what each is, and that times the ranks. One of the two must stay.
    pub per_rank: BTreeMap<String, [Value; 2]>,
    /// The limits on epochs and steps.
    pub length: Facts,
    /// The precision and the validation, which a named run may change as it goes.
    pub adjustable: Facts,
    /// What stops the run or ranks its checkpoints, which any run may change as it goes.
    pub monitoring: Facts,
    /// How many fits with an equal key the process had begun before, as in k-fold validation.
    pub repetition: u32,
    /// `None` if it isn't known.
    pub program: Option<Program>,
    /// Whether the program set a seed.
    pub is_seeded: bool,
    /// The kind of device and the float type, which a seed's draws depend on.
    pub drawn_on: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TaskKey {
    pub shapes: Facts,
    pub hyperparameters: Facts,
    /// What is frozen, and which layers are in evaluation mode.
    pub frozen: Facts,
    pub optimizers: Facts,
    /// What each of Burn's optimizers made of a small matrix.
    pub updates: BTreeMap<String, Vec<f32>>,
    /// For each schedule that shows no settings, hashes of its rates, by what each covers.
    pub rates: BTreeMap<String, BTreeMap<String, u64>>,
    pub weights: StartingWeights,
}

impl RunKey {
    pub fn latest_task(&self) -> &TaskKey {
        self.task_after_setup.as_ref().unwrap_or(&self.task)
    }

    /// A sentence for each setting per rank that has changed, other than with the number of ranks.
    pub fn per_rank_changes_since(&self, saved: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for (name, [each, all]) in &self.per_rank {
            if let Some([was, _]) =
                saved.per_rank.get(name).filter(|was| was[0] != *each && was[1] != *all)
            {
                changes.push(format!(
                    "{name} was {} and is now {}",
                    as_plain_text(was),
                    as_plain_text(each)
                ));
            }
        }
        changes
    }
}

impl TaskKey {
    /// A sentence for each change to how it is trained. Behaviour is compared where both keys have it.
    pub fn method_changes_since(&self, saved: &Self) -> Vec<String> {
        let mut changes = self.hyperparameters.changes_since(&saved.hyperparameters);
        changes.extend(self.optimizers.changes_since(&saved.optimizers));
        changes.extend(self.frozen.changes_since(&saved.frozen));
        for (name, now) in &self.updates {
            // Machines differ in the last bits.
            let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= 2e-6 * (1.0 + a.abs());
            if saved.updates.get(name).is_some_and(|was| !was.iter().zip(now).all(is_near)) {
                changes.push(format!("{name} is of another kind or has other settings"));
            }
        }
        for (name, now) in &self.rates {
            let Some(was) = saved.rates.get(name) else { continue };
            if now.iter().any(|(span, hash)| was.get(span).is_some_and(|was| was != hash)) {
                changes.push(format!("{name} gives other rates"));
            }
        }
        changes
    }
}

/// Hashes of the executable and of its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Program {
    pub executable: u64,
    pub arguments: u64,
}

impl Program {
    /// `None` if the executable can't be read.
    pub fn running() -> Option<Self> {
        static RUNNING: OnceLock<Option<Program>> = OnceLock::new();
        *RUNNING.get_or_init(|| {
            let mut arguments = Xxh3::new();
            for argument in std::env::args_os().skip(1) {
                arguments.update(argument.as_bytes());
                arguments.update(&[0]);
            }
            Some(Self { executable: hash_executable().ok()?, arguments: arguments.digest() })
        })
    }
}

/// A path to the running program that holds even once its file has been rebuilt, where the system has one.
pub fn running_executable() -> std::io::Result<std::path::PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

fn hash_executable() -> std::io::Result<u64> {
    let mut file = std::fs::File::open(running_executable()?)?;
    let mut hash = Xxh3::new();
    let mut buffer = vec![0; 1 << 18];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hash.digest()),
            len => hash.update(&buffer[..len]),
        }
    }
}
