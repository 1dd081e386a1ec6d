//! Lays files, `--set` and the environment over a program's default settings.

use std::path::{Path, PathBuf};

use nilas_core::{Error, Result, ensure, files};
use serde_json::Value;

use super::inherit::inherit;
use super::readings;
use super::schema::{Schema, Table, get, is_out_of_range, is_path, is_setting, is_tag};
use super::schema::{keys_under, with, without};
use super::text::parse_value;

const MAX_KEY_PARTS: usize = 32;
/// How many combinations of readings are tried for values that are valid only together.
const MAX_COMBINATIONS: usize = 256;

/// Where the relative paths in a file start.
#[derive(Clone, Copy)]
pub enum RelativePaths {
    /// They start at the working directory.
    AsWritten,
    /// They start at the file's folder, and may be written with backslashes.
    BesideTheFile,
}

/// One value that the user gave.
#[derive(Clone)]
struct Entry {
    path: Vec<String>,
    readings: Vec<Value>,
    /// The file or variable that it came from, for error messages.
    origin: Option<String>,
    /// The folder at which its relative paths start, unless that is the working directory.
    folder: Option<PathBuf>,
}

/// Settings that are being put together. Of two layers that give a setting, the later one wins.
pub struct Layers {
    schema: Schema,
    /// The schema always accepts this table.
    table: Value,
    /// The values that the schema hasn't accepted yet. A later value may make one valid, as the
    /// fields of an enum's variant do for its tag.
    waiting: Vec<Entry>,
    /// The paths of all the values that the user has given.
    given: Vec<Vec<String>>,
}

impl Layers {
    /// Starts from a program's default settings.
    pub fn new(schema: Schema, defaults: Table) -> Result<Self> {
        let table = defaults.into();
        schema(&table).map_err(|cause| {
            Error::invalid(format!("the default settings can't be read back: {cause}"))
        })?;
        Ok(Self { schema, table, waiting: Vec::new(), given: Vec::new() })
    }

    /// Adds those of a checkpoint's hyperparameters that are settings.
    pub fn inherit(&mut self, hyperparameters: &Value) {
        self.table = inherit(self.schema, &self.table, hyperparameters);
    }

    /// Adds values that have their types, such as those of command-line flags.
    pub fn add_table(&mut self, table: Table) {
        let mut entries = Vec::new();
        self.collect_entries(&[], table, &mut entries);
        self.add_layer(entries);
    }

    /// Adds the table that was read from `file`.
    pub fn add_file(&mut self, table: Table, file: &Path, paths: RelativePaths) {
        let mut entries = Vec::new();
        self.collect_entries(&[], table, &mut entries);
        for entry in &mut entries {
            entry.origin = Some(format!("can't read {}", file.display()));
            entry.folder = match paths {
                RelativePaths::AsWritten => None,
                RelativePaths::BesideTheFile => file.parent().map(Path::to_owned),
            };
        }
        self.add_layer(entries);
    }

    /// Adds the arguments of `--set`, each of the form `optimizer.lr=3e-4`.
    pub fn add_assignments(&mut self, assignments: &[String]) -> Result<()> {
        let mut entries = Vec::new();
        for assignment in assignments {
            let (key, text) = assignment.split_once('=').ok_or_else(|| {
                Error::invalid(format!("--set takes KEY=VALUE, not {assignment:?}"))
            })?;
            let path: Vec<_> = key.split('.').map(|part| part.trim().to_owned()).collect();
            ensure!(path.len() <= MAX_KEY_PARTS, "a setting's key may have {MAX_KEY_PARTS} parts");
            self.collect_text(path, text.trim(), &mut entries);
        }
        self.add_layer(entries);
        Ok(())
    }

    /// Adds the environment's variables whose names start with `prefix`.
    pub fn add_environment(&mut self, prefix: &str) {
        for (name, text) in std::env::vars_os() {
            let name = name.to_string_lossy();
            let Some(key) = name.strip_prefix(prefix) else { continue };
            let mut entries = Vec::new();
            self.collect_text(vec![key.to_lowercase()], &text.to_string_lossy(), &mut entries);
            for entry in &mut entries {
                entry.origin = Some(name.to_string());
            }
            self.add_layer(entries);
        }
    }

    /// Returns the settings, or an error that names a value which was never accepted.
    pub fn finish(self) -> Result<Table> {
        if let Some(first) = self.waiting.first() {
            return Err(self.explain(&self.waiting_beside(first)));
        }
        Ok(serde_json::from_value(self.table)?)
    }

    /// Splits a table into its values, so that a file changes only the keys that it gives.
    fn collect_entries(&self, parent: &[String], table: Table, entries: &mut Vec<Entry>) {
        for (key, value) in table {
            let path = [parent, &[key]].concat();
            match value {
                Value::Object(fields) if !fields.is_empty() => {
                    self.collect_entries(&path, fields, entries);
                }
                // An empty table, such as a bare `[trainer]`, changes no key of an existing one.
                Value::Object(_) if get(&self.table, &path).is_some_and(Value::is_object) => {}
                value => {
                    let readings =
                        readings::of_value(&value, is_path(self.schema, &self.table, &path));
                    entries.push(Entry::new(path, readings));
                }
            }
        }
    }

    fn collect_text(&self, path: Vec<String>, text: &str, entries: &mut Vec<Entry>) {
        let is_text = get(&self.table, &path).is_some_and(Value::is_string);
        match parse_value(text) {
            Some(Value::Object(fields)) if !fields.is_empty() && !is_text => {
                self.collect_entries(&path, fields, entries);
            }
            _ => entries.push(Entry::new(path, readings::of_text(text, is_text))),
        }
    }

    fn add_layer(&mut self, entries: Vec<Entry>) {
        let mut layer: Vec<Entry> = Vec::new();
        for mut entry in entries {
            entry.path = self.respelled(entry.path);
            layer.retain(|earlier| !earlier.path.starts_with(&entry.path));
            self.waiting.retain(|earlier| !earlier.path.starts_with(&entry.path));
            layer.push(entry.clone());
            self.given.push(entry.path.clone());
            self.add(entry);
        }
        // A value may have been accepted for one variant of an enum, and then lost with it when the
        // same layer picked another. That is the user's mistake, so it mustn't go unnoticed.
        let Ok(held) = (self.schema)(&self.table) else { return };
        for entry in layer {
            let is_waiting = self.waiting.iter().any(|other| other.path == entry.path);
            let is_lost = get(&self.table, &entry.path).is_none()
                || !is_setting(self.schema, &self.table, &held, &entry.path);
            if is_lost && !is_waiting {
                self.waiting.push(entry);
            }
        }
    }

    /// Lets `Max-Epochs` stand for `max_epochs`, if only the latter is a setting.
    fn respelled(&self, mut path: Vec<String>) -> Vec<String> {
        let Ok(held) = (self.schema)(&self.table) else { return path };
        for depth in 1..=path.len() {
            let mut usual = path[..depth].to_vec();
            usual[depth - 1] = usual[depth - 1].to_lowercase().replace('-', "_");
            if get(&held, &path[..depth]).is_none() && get(&held, &usual).is_some() {
                path[..depth].clone_from_slice(&usual);
            }
        }
        path
    }

    fn waiting_beside(&self, entry: &Entry) -> Vec<Entry> {
        self.waiting.iter().filter(|other| other.path[0] == entry.path[0]).cloned().collect()
    }

    /// Tries the value with those that wait for it, and then alone, in case they are simply wrong.
    fn add(&mut self, entry: Entry) {
        let mut groups = vec![self.waiting.clone(), self.waiting_beside(&entry), Vec::new()];
        groups.dedup_by_key(|group| group.len());
        for mut group in groups {
            group.push(entry.clone());
            if let Some(table) = self.first_that_fits(&group) {
                self.table = self.with_new_variants_defaults(table, &group);
                self.waiting.retain(|old| group.iter().all(|added| added.path != old.path));
                return;
            }
        }
        self.waiting.push(entry);
    }

    /// Where the group picks another variant of a tagged enum, gives the fields that the user hasn't
    /// set that variant's own defaults. Otherwise Adam would get the rate that the program has for SGD.
    fn with_new_variants_defaults(&self, mut table: Value, group: &[Entry]) -> Value {
        for Entry { path: tag, .. } in group {
            if get(&table, tag) == get(&self.table, tag) || !is_tag(self.schema, &table, tag) {
                continue;
            }
            for path in keys_under(&table, &tag[..tag.len() - 1]) {
                if self
                    .given
                    .iter()
                    .any(|given| given.starts_with(&path) || path.starts_with(given))
                {
                    continue;
                }
                let default_in = |table: &Value| {
                    get(&(self.schema)(&without(table, &path)).ok()?, &path).cloned()
                };
                if let Some(default) = default_in(&table)
                    && default_in(&self.table).as_ref() != Some(&default)
                {
                    table = with(&table, &path, default);
                }
            }
        }
        table
    }

    /// Returns the table with the first combination of the group's readings that is accepted.
    fn first_that_fits(&self, group: &[Entry]) -> Option<Value> {
        let mut combinations = vec![Vec::new()];
        for entry in group {
            let mut longer = Vec::new();
            for (rank, reading) in entry.readings.iter().enumerate() {
                for earlier in &combinations {
                    longer.push([earlier.clone(), vec![(rank, reading)]].concat());
                }
            }
            longer.sort_by_key(|chosen| chosen.iter().map(|(rank, _)| rank).sum::<usize>());
            longer.truncate(MAX_COMBINATIONS);
            combinations = longer;
        }
        // Every reading is tried with the current variants before any variant is replaced.
        let mut cleared = vec![None];
        for entry in group {
            cleared.extend((1..entry.path.len()).rev().map(|depth| Some(&entry.path[..depth])));
        }
        cleared.dedup();
        for parent in cleared {
            for chosen in &combinations {
                let values: Vec<_> = chosen.iter().map(|(_, value)| *value).collect();
                if let Ok(table) = self.try_values(group, &values, parent) {
                    return Some(self.with_paths_resolved(table, group));
                }
            }
        }
        None
    }

    /// Returns the table with these values, after emptying the table at `cleared`.
    fn try_values(
        &self,
        group: &[Entry],
        values: &[&Value],
        cleared: Option<&[String]>,
    ) -> std::result::Result<Value, Refusal> {
        let mut table = match cleared {
            Some(parent) => with(&self.table, parent, Table::new().into()),
            None => self.table.clone(),
        };
        for (entry, &value) in group.iter().zip(values) {
            table = with(&table, &entry.path, value.clone());
        }
        let held = loop {
            match (self.schema)(&table) {
                Ok(held) => break held,
                Err(cause) => table = without_stale_key(&table, group, cause)?,
            }
        };
        for (index, (entry, value)) in group.iter().zip(values).enumerate() {
            let mut paths = [entry.path.clone()].into_iter().chain(keys_under(&table, &entry.path));
            if let Some(path) = paths.find(|path| !is_setting(self.schema, &table, &held, path)) {
                return Err(Refusal::Unknown(index, path));
            }
            if get(&held, &entry.path).is_some_and(|held| is_out_of_range(value, held)) {
                return Err(Refusal::Invalid(format!("{value} is out of range")));
            }
        }
        // Clearing may drop the fields of another variant, but mustn't reset a setting that remains.
        if let Some(parent) = cleared {
            let old_fields = get(&self.table, parent).and_then(Value::as_object);
            for key in old_fields.into_iter().flat_map(Table::keys) {
                let path = [parent, std::slice::from_ref(key)].concat();
                if get(&table, &path).is_none() && get(&held, &path).is_some() {
                    return Err(Refusal::Invalid(format!("{} must be given too", path.join("."))));
                }
            }
        }
        // Most enums ignore the fields of another variant, which would return with that variant.
        for path in keys_around(&table, group) {
            if !is_setting(self.schema, &table, &held, &path) {
                table = without(&table, &path);
            }
        }
        Ok(table)
    }

    fn with_paths_resolved(&self, mut table: Value, group: &[Entry]) -> Value {
        for entry in group {
            for path in [entry.path.clone()].into_iter().chain(keys_under(&table, &entry.path)) {
                let Some(value) = get(&table, &path) else { continue };
                let resolved = resolved(value, entry.folder.as_deref());
                if resolved != *value && is_path(self.schema, &table, &path) {
                    table = with(&table, &path, resolved);
                }
            }
        }
        table
    }

    /// Says why the likeliest readings of a group were refused.
    fn explain(&self, group: &[Entry]) -> Error {
        let values: Vec<_> = group
            .iter()
            .map(|entry| entry.readings.iter().find(|value| !value.is_null()))
            .map(|value| value.unwrap_or(&Value::Null))
            .collect();
        let names: Vec<_> = group.iter().map(|entry| entry.path.join(".")).collect();
        let (culprit, message) = match self.try_values(group, &values, None) {
            Err(Refusal::Unknown(index, path)) if path != group[index].path => {
                (index, format!("there is no setting {}", path.join(".")))
            }
            Err(Refusal::Unknown(index, path)) => {
                let known = self.settings_beside(&path).join(", ");
                (index, format!("there is no setting {}; there are {known}", names[index]))
            }
            Err(Refusal::Invalid(cause)) => {
                (0, format!("the setting {}: {cause}", names.join(" or ")))
            }
            Ok(_) => (0, format!("the setting {} conflicts with a later one", names.join(" or "))),
        };
        match &group[culprit].origin {
            Some(origin) => Error::invalid(message).context(origin),
            None => Error::invalid(message),
        }
    }

    /// Lists the settings in the innermost table that exists on the way to `path`.
    fn settings_beside(&self, path: &[String]) -> Vec<String> {
        let held = (self.schema)(&self.table).unwrap_or_default();
        for depth in (0..path.len()).rev() {
            if let Some(Value::Object(fields)) = get(&held, &path[..depth]) {
                let name = |key| [&path[..depth], std::slice::from_ref(key)].concat().join(".");
                let mut names: Vec<_> = fields.keys().map(name).collect();
                names.sort();
                return names;
            }
        }
        Vec::new()
    }
}

impl Entry {
    fn new(path: Vec<String>, readings: Vec<Value>) -> Self {
        Self { path, readings, origin: None, folder: None }
    }
}

enum Refusal {
    /// The entry with this index in its group gives this path, which names no setting.
    Unknown(usize, Vec<String>),
    Invalid(String),
}

/// Removes the earlier key that `cause` complains of: a field of an enum's previous variant, or a
/// field that the group gives under an alias.
fn without_stale_key(
    table: &Value,
    group: &[Entry],
    cause: String,
) -> std::result::Result<Value, Refusal> {
    let names = |problem: &str, key: &str| cause.starts_with(&format!("{problem} field `{key}`"));
    for path in keys_around(table, group) {
        let key = &path[path.len() - 1];
        match group.iter().position(|given| given.path.starts_with(&path)) {
            Some(index) if names("unknown", key) => {
                return Err(Refusal::Unknown(index, group[index].path.clone()));
            }
            None if names("unknown", key) || names("duplicate", key) => {
                return Ok(without(table, &path));
            }
            _ => {}
        }
    }
    Err(Refusal::Invalid(cause))
}

/// Lists the paths of all keys in the tables that hold the group's values, innermost first.
fn keys_around(table: &Value, group: &[Entry]) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    for entry in group {
        for parent in (0..entry.path.len()).rev().map(|depth| &entry.path[..depth]) {
            let fields = get(table, parent).and_then(Value::as_object);
            for key in fields.into_iter().flat_map(Table::keys) {
                paths.push([parent, std::slice::from_ref(key)].concat());
            }
        }
    }
    paths
}

/// Expands `~` in a path or a list of paths, and makes relative ones start at `folder`.
fn resolved(paths: &Value, folder: Option<&Path>) -> Value {
    match paths {
        Value::Array(paths) => paths.iter().map(|path| resolved(path, folder)).collect(),
        Value::String(path) if !path.is_empty() => {
            let path = match folder {
                Some(folder) => folder.join(files::expand_home(path.replace('\\', "/"))),
                None => files::expand_home(path),
            };
            path.to_string_lossy().into()
        }
        other => other.clone(),
    }
}
