use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Mode, filename, is_its_turn, monitored};
use crate::checkpoint::Contents;
use crate::{Callback, Context, Result, Stage, Stateful, ensure, files};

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
    save_weights_only: bool,
    save_on_exception: bool,
    save_on_train_epoch_end: Option<bool>,
    auto_insert_metric_name: bool,
    enable_version_counter: bool,
    verbose: bool,
    every_n_epochs: Option<u64>,
    every_n_train_steps: Option<u64>,
    train_time_interval: Option<Duration>,
    folder: PathBuf,

    state: State,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct State {
    /// File names with their scores, the best first. JSON has no NaN, so that is `None`.
    kept: Vec<(String, Option<f64>)>,
    last: Option<String>,
    /// Those that last made way, which a run that was killed may not have removed.
    dropped: Vec<String>,
    /// The names in the folder when the run began, and those used since.
    taken: BTreeSet<String>,
    /// The step of the latest ranked checkpoint, then that of `last`.
    saved_at_step: [Option<u64>; 2],
    saved_at_time: Duration,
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
            save_weights_only: false,
            save_on_exception: false,
            save_on_train_epoch_end: None,
            auto_insert_metric_name: true,
            enable_version_counter: true,
            verbose: false,
            every_n_epochs: None,
            every_n_train_steps: None,
            train_time_interval: None,
            folder: PathBuf::new(),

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

    /// How many to keep; `None` keeps all.
    pub fn save_top_k(self, count: impl Into<Option<usize>>) -> Self {
        Self { save_top_k: count.into(), ..self }
    }

    setters! {
        /// Which way the metric improves.
        mode: Mode;
        /// Whether to keep `last.ckpt` too, which is written at each trigger and when training ends.
        /// Where it equals another checkpoint, it is a hard link.
        save_last: bool;
        /// Whether to leave out all that only resuming needs.
        save_weights_only: bool;
        /// Whether a rank that fails saves `exception.ckpt`, with the weights of the last update.
        save_on_exception: bool;
        /// Whether the trigger of epochs fires after the training epoch or after each validation. By
        /// default it is the latter only when epochs are validated other than once each.
        save_on_train_epoch_end: bool;
        /// Whether `{epoch}` becomes `epoch=3`, as it does by default, or `3`.
        auto_insert_metric_name: bool;
        /// Whether a name that is taken gets a version, as it does by default, or is overwritten.
        enable_version_counter: bool;
        /// Whether it reports each checkpoint.
        verbose: bool;
        /// Saves after every this many epochs. The three triggers exclude each other.
        every_n_epochs: u64;
        /// Saves after every this many updates.
        every_n_train_steps: u64;
        /// Saves when this long has passed since the last time.
        train_time_interval: Duration;
    }

    fn free_name(&mut self, stem: &str) -> String {
        let (mut name, mut version) = (format!("{stem}.ckpt"), 0);
        while !self.state.taken.insert(name.clone()) && self.enable_version_counter {
            version += 1;
            name = format!("{stem}-v{version}.ckpt");
        }
        name
    }

    fn request(&self, context: &mut Context, name: &str) {
        let contents =
            if self.save_weights_only { Contents::WeightsOnly } else { Contents::Everything };
        let path = self.folder.join(name);
        if self.verbose && context.rank() == 0 {
            tracing::info!("saving {}", path.display());
        }
        context.requests.save.push((contents, path));
    }

    fn remove_dropped(&self, context: &mut Context) {
        let dropped = self.state.dropped.iter();
        context.requests.remove.extend(dropped.map(|name| self.folder.join(name)));
    }

    /// Whether the checkpoint of this `kind` has yet to be saved at this step, which it then is.
    fn claim_step(&mut self, context: &Context, kind: usize) -> bool {
        let step = context.progress().global_step;
        self.state.saved_at_step[kind].replace(step) != Some(step)
    }

    fn save_ranked(&mut self, context: &mut Context, score: Option<f64>) -> Result<()> {
        let cost = |score: Option<f64>| self.mode.cost(score.unwrap_or(f64::NAN));
        let place = match self.monitor {
            Some(_) => self.state.kept.partition_point(|(_, kept)| cost(*kept) <= cost(score)),
            None => 0,
        };
        let room = self.save_top_k.unwrap_or(usize::MAX);
        if place >= room || !self.claim_step(context, 0) {
            return Ok(());
        }
        let stem =
            filename::render(&self.filename, self.auto_insert_metric_name, |key| match key {
                "epoch" => context.progress().epoch as f64,
                "step" => context.progress().global_step as f64,
                _ => context.metrics().get(key).copied().unwrap_or(0.0),
            })?;
        // The one that makes way gives up its name first, so a fixed name stays as it is.
        let dropped = self.state.kept.drain((room - 1).min(self.state.kept.len())..);
        self.state.dropped = dropped.map(|(name, _)| name).collect();
        self.state.taken.retain(|name| !self.state.dropped.contains(name));
        let name = self.free_name(&stem);
        self.request(context, &name);
        self.state.kept.insert(place, (name.clone(), score.filter(|score| !score.is_nan())));
        self.state.dropped.retain(|dropped| *dropped != name);
        self.remove_dropped(context);
        let mut places = 0..;
        self.state.kept.retain(|(kept, _)| places.next() == Some(place) || *kept != name);
        Ok(())
    }

    fn save_latest(&mut self, context: &mut Context) {
        if self.save_last && self.claim_step(context, 1) {
            let name = self.state.last.take().unwrap_or_else(|| self.free_name("last"));
            self.request(context, &name);
            self.state.last = Some(name);
        }
    }

    fn save(&mut self, context: &mut Context) -> Result<()> {
        let score = self.monitor.as_ref().map(|name| monitored(context, "ModelCheckpoint", name));
        match score.transpose() {
            Ok(score) => self.save_ranked(context, score)?,
            // The name has passed the check after the first step, so its value is yet to come.
            Err(error) if self.counted_epochs().is_none() && context.rank() == 0 => {
                tracing::warn!("{error}")
            }
            Err(_) if self.counted_epochs().is_none() => {}
            Err(error) => return Err(error),
        }
        self.save_latest(context);
        self.state.saved_at_time = context.elapsed();
        Ok(())
    }

    /// The interval, if epochs are the trigger.
    fn counted_epochs(&self) -> Option<u64> {
        let by_default = self.every_n_train_steps.is_none() && self.train_time_interval.is_none();
        self.every_n_epochs.or(by_default.then_some(1))
    }

    fn after_epoch_or_validation(
        &mut self,
        context: &mut Context,
        at_epoch_end: bool,
    ) -> Result<()> {
        let is_due = self
            .counted_epochs()
            .is_some_and(|each| (context.progress().epoch + 1).is_multiple_of(each));
        match is_due && is_its_turn(context, self.save_on_train_epoch_end, at_epoch_end) {
            true => self.save(context),
            false => Ok(()),
        }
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
        let triggers =
            [self.every_n_epochs, self.every_n_train_steps, self.train_time_interval.map(|_| 1)];
        ensure!(!triggers.contains(&Some(0)), "ModelCheckpoint can't save every 0 epochs or steps");
        ensure!(
            triggers.iter().flatten().count() <= 1,
            "ModelCheckpoint takes one of every_n_epochs, every_n_train_steps and train_time_interval"
        );
        self.monitor.iter().for_each(|name| context.require_metric(name, "ModelCheckpoint"));
        ensure!(
            self.monitor.is_some() || self.save_top_k.is_none_or(|count| count <= 1),
            "ModelCheckpoint needs a monitor to keep the top {}",
            self.save_top_k.unwrap_or_default()
        );
        filename::render(&self.filename, true, |_| 0.0)?;
        self.folder = self.dirpath.clone().unwrap_or_else(|| context.checkpoint_dir.clone());
        ensure!(self.folder.to_str().is_some(), "the path {} isn't UTF-8", self.folder.display());
        if context.rank() == 0 {
            files::check_writable(&self.folder)?;
        }
        // Nothing is saved before all ranks have looked, so they choose the same names.
        let entries = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let taken = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        self.state = State { taken, ..State::default() };
        Ok(())
    }

    fn on_train_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        if context.rank() == 0 {
            self.state.dropped.iter().for_each(|name| files::remove(&self.folder.join(name)));
        }
        Ok(())
    }

    fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        let waited = context.elapsed().saturating_sub(self.state.saved_at_time);
        let is_due = self
            .every_n_train_steps
            .is_some_and(|each| context.progress().global_step.is_multiple_of(each))
            || self.train_time_interval.is_some_and(|each| waited >= each);
        if is_due { self.save(context) } else { Ok(()) }
    }

    fn on_validation_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.after_epoch_or_validation(context, false)
    }

    fn on_train_epoch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.after_epoch_or_validation(context, true)
    }

    fn on_train_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.save_latest(context);
        Ok(())
    }

    fn on_fit_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        if let Some((name, score)) = self.state.kept.first()
            && context
                .best_checkpoint
                .as_ref()
                .is_none_or(|best| best.1.is_none() && score.is_some())
        {
            context.best_checkpoint = Some((self.folder.join(name), *score));
        }
        Ok(())
    }

    fn on_exception(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        if self.save_on_exception
            && context.stage() == Stage::Fit
            && context.progress().global_step > 0
        {
            let name = self.free_name("exception");
            self.request(context, &name);
        }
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
        for name in state.kept.iter().map(|(name, _)| name).chain(&state.last).chain(&state.dropped)
        {
            ensure!(
                name.ends_with(".ckpt") && !name.contains(['/', '\\']),
                "{name:?} is no checkpoint's name"
            );
        }
        self.state = state;
        Ok(())
    }
}
