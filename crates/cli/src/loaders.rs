use nilas_trainer::core::{BatchSource, Error, Result};
use nilas_trainer::{DataModule, Loader};

/// A [`DataModule`] of loaders that are already made. It gives each out once.
pub struct Loaders<B> {
    train: Option<Loader<B>>,
    validation: Vec<Loader<B>>,
    test: Vec<Loader<B>>,
    predict: Option<Loader<B>>,
}

impl<B> Default for Loaders<B> {
    fn default() -> Self {
        Self { train: None, validation: Vec::new(), test: Vec::new(), predict: None }
    }
}

impl<B> Loaders<B> {
    /// With none yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The one for `fit`.
    pub fn train(self, loader: impl BatchSource<Batch = B> + 'static) -> Self {
        Self { train: Some(Box::new(loader)), ..self }
    }

    /// Adds one for `fit` and `validate`.
    pub fn validation(mut self, loader: impl BatchSource<Batch = B> + 'static) -> Self {
        self.validation.push(Box::new(loader));
        self
    }

    /// Adds one for `test`.
    pub fn test(mut self, loader: impl BatchSource<Batch = B> + 'static) -> Self {
        self.test.push(Box::new(loader));
        self
    }

    /// The one for `predict`.
    pub fn predict(self, loader: impl BatchSource<Batch = B> + 'static) -> Self {
        Self { predict: Some(Box::new(loader)), ..self }
    }
}

fn lacks(purpose: &str) -> Error {
    Error::invalid(format!("this program has no data to {purpose} on, or has given it out already"))
}

impl<B> DataModule for Loaders<B> {
    type Batch = B;

    fn train_dataloader(&mut self) -> Result<Loader<B>> {
        self.train.take().ok_or_else(|| lacks("train"))
    }

    fn val_dataloaders(&mut self) -> Result<Vec<Loader<B>>> {
        Ok(std::mem::take(&mut self.validation))
    }

    fn test_dataloaders(&mut self) -> Result<Vec<Loader<B>>> {
        Some(std::mem::take(&mut self.test))
            .filter(|all| !all.is_empty())
            .ok_or_else(|| lacks("test"))
    }

    fn predict_dataloader(&mut self) -> Result<Loader<B>> {
        self.predict.take().ok_or_else(|| lacks("predict"))
    }
}

impl<B> std::fmt::Debug for Loaders<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Loaders").finish_non_exhaustive()
    }
}
