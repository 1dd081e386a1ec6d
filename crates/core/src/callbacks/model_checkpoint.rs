use std::collections::HashSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Mode, filename, monitored};
use crate::{Callback, Context, Result, Stateful, ensure, files};

/// Saves checkpoints, and keeps the newest or the best.
///
/// A new file is whole before an old one goes, and files of earlier runs are never touched: a name
/// that is taken gets `-v1`, `-v2` and so on.
///
/// ```
/// let callback = nilas_core::ModelCheckpoint::new()
///     .monitor("val_loss")
///     .filename("{epoch:02d}-{val_loss:.3f}")
///     .save_top_k(3)
///     .save_last(true);
/// ```
#[derive(Clone, Debug)]
pub struct ModelCheckpoint {
    dirpath: Option<PathBuf>,
    filename: String,
    monitor: Option<String>,
    mode: Mode,
    save_top_k: Option<usize>,
    save_last: bool,
    trigger: Trigger,
    folder: PathBuf,
    /// The names in the folder when the run began, and those used since.
    taken: HashSet<String>,
    state: State,
}

#[derive(Clone, Copy, Debug)]
enum Trigger {
    Epochs(u64),
    Steps(u64),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct State {
    /// File names with their scores, the best first. JSON has no NaN, so that is `None`.
    kept: Vec<(String, Option<f64>)>,
    last: Option<String>,
    saved_at_step: Option<u64>,
}

impl Default for ModelCheckpoint {
    fn default() -> Self {
        Self::new()
    }
}

impl ModelCheckpoint {
    /// Saves `epoch=E-step=S.ckpt` after each epoch in the log folder's `checkpoints`, and keeps the newest.
    pub fn new() -> Self {
        Self {
            dirpath: None,
            filename: "{epoch}-{step}".into(),
            monitor: None,
            mode: Mode::Min,
            save_top_k: Some(1),
            save_last: false,
            trigger: Trigger::Epochs(1),
            folder: PathBuf::new(),
            taken: HashSet::new(),
            state: State::default(),
        }
    }

    /// The folder to save in.
    pub fn dirpath(self, folder: impl Into<PathBuf>) -> Self {
        Self { dirpath: Some(folder.into()), ..self }
    }

    /// A template for the name. `{val_loss:.2f}` becomes `val_loss=0.12`; an unknown metric is 0.
    pub fn filename(self, template: impl Into<String>) -> Self {
        Self { filename: template.into(), ..self }
    }

    /// Keeps the checkpoints at which this metric was best. A tie doesn't replace, and NaN is worst.
    pub fn monitor(self, metric: impl Into<String>) -> Self {
        Self { monitor: Some(metric.into()), ..self }
    }

    /// Which way the metric improves.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// How many to keep; `None` keeps all.
    pub fn save_top_k(self, count: impl Into<Option<usize>>) -> Self {
        Self { save_top_k: count.into(), ..self }
    }

    /// Whether to keep `last.ckpt` too, which is written at each trigger and when training ends.
    pub fn save_last(self, save_last: bool) -> Self {
        Self { save_last, ..self }
    }

    /// Saves after every this many epochs.
    pub fn every_n_epochs(self, epochs: u64) -> Self {
        Self { trigger: Trigger::Epochs(epochs), ..self }
    }

    /// Saves after every this many updates, and not after epochs.
    pub fn every_n_train_steps(self, steps: u64) -> Self {
        Self { trigger: Trigger::Steps(steps), ..self }
    }

    fn free_name(&mut self, stem: &str) -> String {
        let (mut name, mut version) = (format!("{stem}.ckpt"), 0);
        while !self.taken.insert(name.clone()) {
            version += 1;
            name = format!("{stem}-v{version}.ckpt");
        }
        name
    }

    fn save_ranked(&mut self, context: &mut Context, score: Option<f64>) -> Result<()> {
        let cost = |score: Option<f64>| self.mode.cost(score.unwrap_or(f64::NAN));
        let place = match self.monitor {
            Some(_) => self.state.kept.partition_point(|(_, kept)| cost(*kept) <= cost(score)),
            None => 0,
        };
        let room = self.save_top_k.unwrap_or(usize::MAX);
        if place >= room {
            return Ok(());
        }
        let stem = filename::render(&self.filename, |key| match key {
            "epoch" => context.progress().epoch as f64,
            "step" => context.progress().global_step as f64,
            _ => context.metrics().get(key).copied().unwrap_or(0.0),
        })?;
        let name = self.free_name(&stem);
        context.request_checkpoint(self.folder.join(&name));
        self.state.kept.insert(place, (name, score.filter(|score| !score.is_nan())));
        for (name, _) in self.state.kept.drain(room.min(self.state.kept.len())..) {
            context.requests.remove.push(self.folder.join(&name));
            self.taken.remove(&name);
        }
        Ok(())
    }

    fn save_latest(&mut self, context: &mut Context) {
        let step = Some(context.progress().global_step);
        if self.save_last && self.state.saved_at_step != step {
            let name = self.state.last.take().unwrap_or_else(|| self.free_name("last"));
            context.request_checkpoint(self.folder.join(self.state.last.insert(name)));
            self.state.saved_at_step = step;
        }
    }

    fn save(&mut self, context: &mut Context) -> Result<()> {
        match self
            .monitor
            .as_ref()
            .map(|name| monitored(context, "ModelCheckpoint", name))
            .transpose()
        {
            Ok(score) => self.save_ranked(context, score)?,
            // Until the first epoch ends, its metrics may be yet to come.
            Err(error)
                if matches!(self.trigger, Trigger::Steps(_)) && context.progress().epoch == 0 =>
            {
                tracing::warn!("{error}")
            }
            Err(error) => return Err(error),
        }
        self.save_latest(context);
        Ok(())
    }
}

impl<T> Callback<T> for ModelCheckpoint {
    fn monitors(&self) -> bool {
        true
    }

    fn stateful(&mut self) -> Option<(&'static str, &mut dyn Stateful)> {
        Some(("ModelCheckpoint", self))
    }

    fn on_fit_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        let (Trigger::Epochs(interval) | Trigger::Steps(interval)) = self.trigger;
        ensure!(interval > 0, "ModelCheckpoint can't save every 0 epochs or steps");
        ensure!(
            self.monitor.is_some() || self.save_top_k.is_none_or(|count| count <= 1),
            "ModelCheckpoint needs a monitor to keep the top {}",
            self.save_top_k.unwrap_or_default()
        );
        filename::render(&self.filename, |_| 0.0)?;
        self.folder = self.dirpath.clone().unwrap_or_else(|| context.log_dir().join("checkpoints"));
        ensure!(self.folder.to_str().is_some(), "the path {} isn't UTF-8", self.folder.display());
        if context.rank() == 0 {
            files::check_writable(&self.folder)?;
        }
        // Nothing is saved before all ranks have looked, so they choose the same names.
        let entries = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        self.taken = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        self.state = State::default();
        Ok(())
    }

    fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        match self.trigger {
            Trigger::Steps(steps) if context.progress().global_step.is_multiple_of(steps) => {
                self.save(context)
            }
            _ => Ok(()),
        }
    }

    fn on_train_epoch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        match self.trigger {
            Trigger::Epochs(epochs) if (context.progress().epoch + 1).is_multiple_of(epochs) => {
                self.save(context)
            }
            _ => Ok(()),
        }
    }

    fn on_train_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.save_latest(context);
        Ok(())
    }
}

impl Stateful for ModelCheckpoint {
    fn state(&self) -> Result<Value> {
        Ok(serde_json::to_value(&self.state)?)
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        let state: State = serde_json::from_value(state)?;
        // These files get deleted, so a checkpoint mustn't be able to name any outside the folder.
        for name in state.kept.iter().map(|(name, _)| name).chain(&state.last) {
            ensure!(
                name.ends_with(".ckpt") && !name.contains(['/', '\\']),
                "{name:?} is no checkpoint's name"
            );
        }
        self.state = state;
        Ok(())
    }
}
