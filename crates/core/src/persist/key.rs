//! What makes two runs the same run. `docs/checkpoints.md` says it in words.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::loss_probe::LossProbe;
use super::starting_weights::StartingWeights;
use crate::base::json::{as_plain_text, flatten};
use crate::base::redact::{recordable, redact};

/// The [`RunKey::revision`] that is written.
pub(crate) const KEY_REVISION: u32 = 1;
/// The name of the fact that holds the training data's identity.
pub(crate) const TRAINING_DATA: &str = "the training data";
/// The name of the fact that holds the precision's name.
pub(crate) const PRECISION: &str = "the precision";

/// Values, by the name that a message gives each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Facts(pub BTreeMap<String, Value>);

impl FromIterator<(String, Value)> for Facts {
    fn from_iter<I: IntoIterator<Item = (String, Value)>>(all: I) -> Self {
        let mut facts = Self::default();
        all.into_iter().for_each(|(name, value)| facts.insert(name, value));
        facts
    }
}

impl Facts {
    pub fn insert(&mut self, name: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(redact(&name.into()).into_owned(), recordable(value.into()));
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
    /// It is 0 in a key that was stored before keys had `contents` and a probe of the loss.
    #[serde(default)]
    pub revision: u32,
    /// The seed, and the training data's size and settings.
    pub data: Facts,
    /// `None` if the source doesn't tell, or if it isn't the same twice.
    pub first_batch: Option<u64>,
    /// A hash of the training data's contents, if its source gives one.
    #[serde(default)]
    pub contents: Option<u64>,
    /// The same for each validation source.
    #[serde(default)]
    pub validation_contents: Vec<Option<u64>>,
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
    /// It is `None` if the step can't be tried, or if it doesn't give the same result twice.
    #[serde(default)]
    pub probe: Option<LossProbe>,
}

impl RunKey {
    pub fn latest_task(&self) -> &TaskKey {
        self.task_after_setup.as_ref().unwrap_or(&self.task)
    }

    pub fn latest_task_mut(&mut self) -> &mut TaskKey {
        self.task_after_setup.as_mut().unwrap_or(&mut self.task)
    }

    /// A hash of the program's arguments, if they are known.
    pub fn arguments(&self) -> Option<u64> {
        self.program.map(|program| program.arguments)
    }

    /// A sentence for each change to the seed, or to how the training data is batched and ordered.
    pub fn sampling_changes_since(&self, saved: &Self) -> Vec<String> {
        let [now, was] = [self, saved].map(|key| {
            let mut sampling = key.data.clone();
            sampling.0.remove(TRAINING_DATA);
            sampling
        });
        now.changes_since(&was)
    }

    /// A sentence that says how the training data itself has changed, if it has.
    pub fn data_change_since(&self, saved: &Self) -> Option<String> {
        let [now, was] = [self, saved].map(|key| {
            let identity = key.data.0.get_key_value(TRAINING_DATA);
            Facts::from_iter(identity.map(|(name, value)| (name.clone(), value.clone())))
        });
        if let Some(change) = now.changes_since(&was).pop() {
            Some(change)
        } else if differ(self.contents, saved.contents) {
            Some("the training data has other contents".into())
        } else if differ(self.first_batch, saved.first_batch)
            && self.sampling_changes_since(saved).is_empty()
        {
            Some("the training data has other values or another order".into())
        } else {
            None
        }
    }

    /// A sentence for each change to the precision or the validation.
    pub fn adjustable_changes_since(&self, saved: &Self) -> Vec<String> {
        let mut changes = self.adjustable.changes_since(&saved.adjustable);
        let pairs = self.validation_contents.iter().zip(&saved.validation_contents);
        for (number, (now, was)) in (1..).zip(pairs) {
            if differ(*now, *was) {
                changes.push(format!("validation data {number} has other contents"));
            }
        }
        changes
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

/// Hashes are compared only where both sides have one.
fn differ(now: Option<u64>, was: Option<u64>) -> bool {
    now.zip(was).is_some_and(|(now, was)| now != was)
}

impl TaskKey {
    /// Whether `training_step` gives another loss than it did for `saved`.
    pub fn has_other_loss_than(&self, saved: &Self) -> bool {
        let probes = self.probe.as_ref().zip(saved.probe.as_ref());
        probes.is_some_and(|(now, was)| now.differs_from(was))
    }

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
                // A hash of a password could be searched for that password.
                arguments.update(redact(&argument.to_string_lossy()).as_bytes());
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
    crate::files::hash_file(&running_executable()?, || {})
}
