use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::filename;
use super::monitoring::{is_its_turn, monitored};
use crate::base::json::any_float;
use crate::{Callback, Context, Effect, FileOwner, Mode, Result, Stage, Stateful, ensure, files};

/// Each checkpoint lists those that are ranked.
const MAX_TOP_K: usize = 1000;

/// Saves checkpoints, and keeps the newest or the best.
///
/// A new file is whole before an old one goes, and files of other runs are never touched: a name
/// that is taken gets `-v1`, `-v2` and so on. A checkpoint is ranked only by a value of its own step,
/// so a trigger that comes between two values waits for the next.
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
    /// Whether the files that a restored state lists have been looked for.
    has_checked_files: bool,
    /// The last name that was wanted, and the version that it got.
    last_version: (String, u32),
    state: State,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct State {
    /// File names with their scores, the best first. Where all are kept, only the best is listed.
    kept: Vec<Ranked>,
    last: Option<String>,
    /// Those that last made way, which a run that was killed may not have removed.
    dropped: Vec<String>,
    /// The step of the latest ranked checkpoint, then that of `last`.
    saved_at_step: [Option<u64>; 2],
    saved_at_time: Duration,
    /// Whether a trigger waits for the monitored metric's next value.
    #[serde(default)]
    is_waiting: bool,
    /// The metric and the mode that the scores are of.
    #[serde(default)]
    subject: Option<(Option<String>, String)>,
}

/// A file's name and its score, which is `None` for NaN.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Ranked(String, #[serde(with = "any_float")] Option<f64>);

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
            has_checked_files: true,
            last_version: Default::default(),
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

    /// How many to keep, up to 1,000; `None` keeps all.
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

    /// A name that no file has, or that one is making way for.
    fn free_name(&mut self, context: &Context, stem: &str) -> String {
        // Where all are kept, no earlier version comes free.
        let goes_on = self.save_top_k.is_none() && self.last_version.0 == stem;
        let mut version = if goes_on { self.last_version.1 } else { 0 };
        loop {
            let name = if version == 0 {
                format!("{stem}.ckpt")
            } else {
                format!("{stem}-v{version}.ckpt")
            };
            let path = self.folder.join(&name);
            let is_listed = self.state.kept.iter().any(|Ranked(kept, _)| *kept == name)
                || self.state.last.as_ref() == Some(&name);
            // A start that was killed may have saved it at this step, after the checkpoint that the run went on from.
            let is_left_over = || !is_listed && context.has_file_of_resumed_step(&path);
            if !self.enable_version_counter
                || context.file_owner(&path) == FileOwner::Nobody
                || is_left_over()
            {
                self.last_version = (stem.to_owned(), version);
                return name;
            }
            version += 1;
        }
    }

    fn request(&self, context: &mut Context, name: &str) {
        let path = self.folder.join(name);
        if self.verbose {
            tracing::info!("saving {}", path.display());
        }
        if self.save_weights_only {
            context.request_weights(path)
        } else {
            context.request_checkpoint(path)
        }
    }

    fn remove_dropped(&self, context: &mut Context) {
        for name in &self.state.dropped {
            context.request_removal(self.folder.join(name));
        }
    }

    /// After a resume: forgets the files that are gone, elsewhere or another run's.
    fn check_files(&mut self, context: &mut Context) {
        if std::mem::replace(&mut self.has_checked_files, true) {
            return;
        }
        let is_own =
            |name: &String| context.file_owner(&self.folder.join(name)) == FileOwner::ThisRun;
        self.state.kept.retain(|Ranked(name, _)| is_own(name));
        if self.state.last.take_if(|name| !is_own(name)).is_some() {
            self.state.saved_at_step[1] = None;
        }
        self.remove_dropped(context);
    }

    /// Whether the checkpoint of this `kind` has yet to be saved at this step, which it then is.
    fn claim_step(&mut self, context: &Context, kind: usize) -> bool {
        let step = context.progress().global_step;
        self.state.saved_at_step[kind].replace(step) != Some(step)
    }

    fn save_ranked(&mut self, context: &mut Context, score: Option<f64>) -> Result<()> {
        self.check_files(context);
        let cost = |score: Option<f64>| self.mode.cost(score.unwrap_or(f64::NAN));
        let place = match self.monitor {
            Some(_) => {
                self.state.kept.partition_point(|Ranked(_, kept)| cost(*kept) <= cost(score))
            }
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
        self.state.dropped = dropped.map(|Ranked(name, _)| name).collect();
        self.remove_dropped(context);
        let name = self.free_name(context, &stem);
        self.request(context, &name);
        self.state.dropped.retain(|dropped| *dropped != name);
        self.state.kept.insert(place, Ranked(name.clone(), score.filter(|score| !score.is_nan())));
        let mut places = 0..;
        self.state.kept.retain(|Ranked(kept, _)| places.next() == Some(place) || *kept != name);
        if self.save_top_k.is_none() {
            self.state.kept.truncate(1);
        }
        Ok(())
    }

    fn save_latest(&mut self, context: &mut Context) {
        if context.rank() > 0 || !self.save_last {
            return;
        }
        self.check_files(context);
        if self.claim_step(context, 1) {
            let name = self.state.last.take().unwrap_or_else(|| self.free_name(context, "last"));
            self.request(context, &name);
            self.state.last = Some(name);
        }
    }

    /// Saves the ranked checkpoint that a trigger has asked for, once there is a score of this step.
    fn save_if_scored(&mut self, context: &mut Context) -> Result<()> {
        let step = Some(context.progress().global_step);
        if !self.state.is_waiting
            || self.monitor.as_ref().is_some_and(|name| context.metric_step(name) != step)
        {
            return Ok(());
        }
        self.state.is_waiting = false;
        let score = self.monitor.as_ref().map(|name| monitored(context, "ModelCheckpoint", name));
        // Rank 0 alone looks at the folder and chooses names.
        if context.rank() == 0 { self.save_ranked(context, score.transpose()?) } else { Ok(()) }
    }

    fn trigger(&mut self, context: &mut Context) -> Result<()> {
        self.state.is_waiting = true;
        self.state.saved_at_time = context.elapsed();
        self.save_if_scored(context)?;
        self.save_latest(context);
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
        if is_due && is_its_turn(context, self.save_on_train_epoch_end, at_epoch_end) {
            if let Some(name) = &self.monitor {
                monitored(context, "ModelCheckpoint", name)?;
            }
            self.trigger(context)
        } else if context.stage() == Stage::Fit && !context.sanity_checking() {
            self.save_if_scored(context)
        } else {
            Ok(())
        }
    }
}

impl<T> Callback<T> for ModelCheckpoint {
    fn monitors(&self) -> bool {
        true
    }

    fn effect(&self) -> Effect {
        let ranking = |monitor| json!({ "monitor": monitor, "mode": self.mode.name() });
        Effect::Saving(self.monitor.as_ref().map_or(Value::Null, ranking))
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
        ensure!(
            self.save_top_k.is_none_or(|count| count <= MAX_TOP_K),
            "ModelCheckpoint can rank {MAX_TOP_K} checkpoints, not {}; save_top_k(None) keeps all",
            self.save_top_k.unwrap_or_default()
        );
        filename::render(&self.filename, true, |_| 0.0)?;
        self.folder = self.dirpath.clone().unwrap_or_else(|| context.checkpoint_dir().to_owned());
        ensure!(self.folder.to_str().is_some(), "the path {} isn't UTF-8", self.folder.display());
        if context.rank() == 0 {
            files::check_writable(&self.folder)?;
        }
        self.state = State {
            subject: Some((self.monitor.clone(), self.mode.name().into())),
            ..State::default()
        };
        self.last_version = Default::default();
        Ok(())
    }

    fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        let waited = context.elapsed().saturating_sub(self.state.saved_at_time);
        let is_due = self
            .every_n_train_steps
            .is_some_and(|each| context.progress().global_step.is_multiple_of(each))
            || self.train_time_interval.is_some_and(|each| waited >= each);
        if !is_due {
            return Ok(());
        }
        context.reduce_step_metrics()?;
        self.trigger(context)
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
        if context.rank() == 0 {
            self.check_files(context);
            if let Some(Ranked(name, score)) = self.state.kept.first() {
                context.offer_best_checkpoint(self.folder.join(name), *score);
            }
        }
        Ok(())
    }

    fn on_exception(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        if self.save_on_exception
            && context.stage() == Stage::Fit
            && context.progress().global_step > 0
        {
            let name = self.free_name(context, "exception");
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
        for name in
            state.kept.iter().map(|Ranked(name, _)| name).chain(&state.last).chain(&state.dropped)
        {
            ensure!(
                name.ends_with(".ckpt") && !name.contains(['/', '\\']),
                "{name:?} is no checkpoint's name"
            );
        }
        let subject = self.state.subject.take();
        self.state = State { subject: subject.clone(), ..state };
        // Files that were ranked by another metric stay, and no longer compete.
        if state.subject.is_some() && state.subject != subject {
            self.state.kept.clear();
        }
        self.has_checked_files = false;
        Ok(())
    }
}
