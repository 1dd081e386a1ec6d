//! The `[trainer]` table.

use burn::module::Module;
use burn::tensor::Tensor;
use nilas_trainer::core::{Context, Error, Optimization, Result, Task};
use nilas_trainer::{Trainer, TrainerBuilder};
use serde_json::{Map, Value};

use crate::layers::to_toml;
use crate::parts::typed;

/// The trainer's settings that the user has given.
#[derive(Clone, Debug, Default)]
pub(crate) struct TrainerTable(pub Map<String, Value>);

impl TrainerTable {
    /// A mistake is reported now, before the program has opened its data.
    pub fn set(&mut self, key: &str, value: Value) -> Result<()> {
        let one = Self(Map::from_iter([(key.to_owned(), value)]));
        one.apply(Trainer::<NoTask>::builder()).map(drop)?;
        self.0.extend(one.0);
        Ok(())
    }

    pub fn set_text(&mut self, key: &str, text: &str) -> Result<()> {
        self.set(key, typed(text)).or_else(|error| {
            // `gpus=0` is a list, and `default_root_dir=2024` a text.
            let others = [Value::from(vec![typed(text)]), text.into(), typed(&text.to_lowercase())];
            others.into_iter().find_map(|value| self.set(key, value).ok()).ok_or(error)
        })
    }

    pub fn apply<T: Task>(&self, builder: TrainerBuilder<T>) -> Result<TrainerBuilder<T>> {
        builder.toml(&to_toml(self.0.clone())?)
    }
}

/// A builder reads its settings alike for any task.
#[derive(Module, Debug)]
struct NoTask {}

impl Task for NoTask {
    type Batch = ();

    fn training_step(&mut self, (): (), _: &mut Context) -> Result<Tensor<1>> {
        Err(Error::failed("there is no task to train"))
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Err(Error::failed("there is no task to train"))
    }
}
