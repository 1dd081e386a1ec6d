//! How format 1 knew a run. It stored some settings as text, so a run of today is compared with one
//! of its runs by writing today's settings the same way. Nothing here may change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::key::{Facts, RunKey, TaskKey};
use super::upgrade::upgrade_key;

type Texts = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The model's shapes, the training data and the seed.
    pub substance: Texts,
    pub hyperparameters: Texts,
    /// `fit`, `precision`, `optimizers`, `length`, `clipping` and `validation`.
    pub settings: Texts,
    pub shared_out: BTreeMap<String, [String; 2]>,
}

/// Writes an optimizer's settings as format 1 did. It knew only AdamW, and the rate of any other.
pub(crate) fn optimizer_text(settings: &Value) -> String {
    let number = |pointer| settings.pointer(pointer).and_then(Value::as_f64).unwrap_or(f64::NAN);
    if settings["kind"] != "AdamW" {
        return number("/lr").to_string();
    }
    let betas = (number("/betas/0"), number("/betas/1"));
    format!("AdamW {} {betas:?} {} {}", number("/lr"), number("/eps"), number("/weight_decay"))
}

impl Identity {
    /// The same facts in today's groups. Those that format 1 lacked are left unknown.
    pub fn to_key(&self) -> RunKey {
        let facts = |texts: &Texts| {
            Facts::from_iter(texts.iter().map(|(name, text)| (name.clone(), text.as_str().into())))
        };
        let settings = |names: &[&str]| {
            let mut chosen = facts(&self.settings);
            chosen.0.retain(|name, _| names.contains(&name.as_str()));
            chosen
        };
        let per_rank = self
            .shared_out
            .iter()
            .map(|(name, both)| (name.clone(), both.clone().map(Value::from)));
        RunKey {
            data: facts(&self.substance),
            task: TaskKey { hyperparameters: facts(&self.hyperparameters), ..TaskKey::default() },
            method: settings(&["optimizers", "clipping"]),
            per_rank: per_rank.collect(),
            length: settings(&["length"]),
            adjustable: settings(&["precision", "validation"]),
            repetition: self.settings.get("fit").and_then(|fit| fit.parse().ok()).unwrap_or(0),
            ..RunKey::default()
        }
    }
}

/// A run's key as a file of either format has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum StoredKey {
    #[serde(rename = "key")]
    Current(Box<RunKey>),
    #[serde(rename = "identity")]
    Format1(Identity),
}

/// The run that is starting, as either format would know it.
#[derive(Clone, Default)]
pub(crate) struct Keys {
    pub current: RunKey,
    pub format_1: Identity,
}

impl StoredKey {
    /// This key and the starting run's, in a form in which they can be compared.
    pub fn beside(&self, starting: &Keys) -> [RunKey; 2] {
        match self {
            Self::Current(saved) => [upgrade_key(RunKey::clone(saved)), starting.current.clone()],
            Self::Format1(saved) => [saved.to_key(), starting.format_1.to_key()],
        }
    }
}
