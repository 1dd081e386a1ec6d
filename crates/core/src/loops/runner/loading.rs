//! Restores what earned a checkpoint its score, outside a fit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Runner;
use crate::base::panic::guarded;
use crate::base::redact::recordable;
use crate::loops::run::Run;
use crate::loops::state::{Part, user_parts};
use crate::persist::checkpoint::TASK;
use crate::persist::loop_state::{LoopState, Phase};
use crate::{Checkpoint, ErrorKind, Progress, Result, Stage, Task, ensure};

impl<T: Task> Runner<T> {
    /// Has the next `validate`, `test` or `predict` [load](Self::load_checkpoint) this checkpoint. It
    /// does so after `setup`, so that no weights which that hook loads replace the checkpoint's.
    pub fn with_checkpoint(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.requested_checkpoint = Some(path.into());
        self
    }

    /// Restores what validation saw when the checkpoint was saved: the weights or their average, the
    /// state of the task and of the callbacks, and the counters of epochs and steps. Every rank calls
    /// it. Under `shard_parameters` each keeps only its shards.
    pub fn load_checkpoint(&mut self, task: &mut T, path: impl AsRef<Path>) -> Result<()> {
        self.with_placed_for_evaluation(task, |runner, task| {
            let restored = runner.restore_scored(task, path.as_ref());
            runner.progress = restored.map_err(|error| runner.ranks.abort(error))?;
            Ok(())
        })
    }

    /// Returns the progress at which the checkpoint was scored.
    fn restore_scored(&mut self, task: &mut T, path: &Path) -> Result<Progress> {
        let states = scored_parts(user_parts(&mut self.callbacks, task));
        let names: Vec<_> = states.iter().map(|part| part.name.as_str()).collect();
        let table = self.sharding.as_ref().map(|sharding| &*sharding.table);
        let checkpoint = Checkpoint::read_scored(path, table, &names)?;
        let restored = guarded(|| {
            checkpoint.load_weights(task)?;
            for Part { name, stateful, .. } in scored_parts(user_parts(&mut self.callbacks, task)) {
                let Some(state) = checkpoint.manifest.states.get(&name) else { continue };
                stateful
                    .restore(state.clone())
                    .and_then(|()| stateful.restore_tensors(checkpoint.under(&format!("{name}."))))
                    .map_err(|error| error.context(&name))?;
            }
            Ok(())
        });
        restored.map_err(|error| {
            error
                .context(format!("can't load {}", path.display()))
                .with_kind(ErrorKind::InvalidInput)
        })?;
        let mut progress = *checkpoint.progress();
        // A finished run has counted its last epoch, which it hadn't during that epoch's validation.
        if LoopState::read(&checkpoint.manifest, "")
            .is_ok_and(|state| state.phase == Phase::Finished)
        {
            progress.epoch = progress.epoch.saturating_sub(1);
        }
        Ok(progress)
    }
}

/// Leaves out the callbacks that keep track of files, and the one whose average becomes the weights.
fn scored_parts(mut parts: Vec<Part<'_>>) -> Vec<Part<'_>> {
    parts.retain(|part| part.name == TASK || !(part.tracks_files || part.stateful.holds_weights()));
    parts
}

impl<T: Task> Run<'_, T> {
    /// The program's settings for which the task has a hyperparameter of the same name and another
    /// value, such as a rate that it has scaled. A checkpoint must bring back the setting.
    pub(in crate::loops) fn replaced_settings(&self) -> BTreeMap<String, Value> {
        let own = self.task.hyperparameters();
        let settings = self.runner.options.settings.iter().flatten();
        let replaced =
            settings.filter(|(name, value)| own.get(name).is_some_and(|own| own != *value));
        replaced.map(|(name, value)| (name.clone(), recordable(value.clone()))).collect()
    }

    /// After `setup`: loads the checkpoint that [`Runner::with_checkpoint`] has named, if it has.
    pub(in crate::loops) fn load_requested_checkpoint(&mut self) -> Result<()> {
        let Some(path) = self.runner.requested_checkpoint.take() else { return Ok(()) };
        ensure!(
            self.context.stage() != Stage::Fit,
            "with_checkpoint is for validate, test and predict; to train on from {}, set resume to it",
            path.display()
        );
        self.context.enter("the loading of a checkpoint", false);
        self.context.position.progress = self.runner.restore_scored(self.task, &path)?;
        Ok(())
    }
}
