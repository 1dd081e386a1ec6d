use std::cell::RefCell;

use nilas_core::{BatchSource, Batches, Error, Result, Share, Stage};

/// A source of any type.
pub type Loader<B> = Box<dyn BatchSource<Batch = B>>;

/// All of a task's data in one place: Lightning's `LightningDataModule`.
#[allow(unused_variables)]
pub trait DataModule {
    /// What the task's steps receive.
    type Batch;

    /// Downloads or converts files. One rank on each machine calls it while the others wait, so
    /// keep no state from it.
    fn prepare_data(&mut self) -> Result<()> {
        Ok(())
    }

    /// Every rank calls it next.
    fn setup(&mut self, stage: Stage) -> Result<()> {
        Ok(())
    }

    /// The training data.
    fn train_dataloader(&mut self) -> Result<Loader<Self::Batch>> {
        Err(Error::invalid("the data module has no train_dataloader"))
    }

    /// The validation data; none by default.
    fn val_dataloaders(&mut self) -> Result<Vec<Loader<Self::Batch>>> {
        Ok(Vec::new())
    }

    /// The test data.
    fn test_dataloaders(&mut self) -> Result<Vec<Loader<Self::Batch>>> {
        Err(Error::invalid("the data module has no test_dataloaders"))
    }

    /// The data to predict on.
    fn predict_dataloader(&mut self) -> Result<Loader<Self::Batch>> {
        Err(Error::invalid("the data module has no predict_dataloader"))
    }

    /// Every rank calls it after a stage that succeeded.
    fn teardown(&mut self, stage: Stage) -> Result<()> {
        Ok(())
    }
}

/// A data module's loader, which is asked for anew every so many epochs.
pub(crate) struct Reloading<'a, M: DataModule> {
    pub module: &'a RefCell<&'a mut M>,
    /// Among the validation loaders; `None` is the training loader.
    pub place: Option<usize>,
    pub every: u64,
    /// How often it has been asked for anew.
    pub reloads: u64,
    pub loader: Loader<M::Batch>,
}

impl<M: DataModule> BatchSource for Reloading<'_, M> {
    type Batch = M::Batch;

    fn batch_count(&self) -> Option<usize> {
        self.loader.batch_count()
    }

    fn identity(&self) -> String {
        self.loader.identity()
    }

    fn settings(&self) -> serde_json::Value {
        serde_json::json!({ "loader": self.loader.settings(), "reload_dataloaders_every_n_epochs": self.every })
    }

    fn contents(&mut self) -> Result<Option<u64>>
    where
        M::Batch: 'static,
    {
        self.loader.contents()
    }

    fn first_batch_hash(&mut self, share: &Share) -> Result<Option<u64>>
    where
        M::Batch: 'static,
    {
        self.loader.first_batch_hash(share)
    }

    fn batch_count_in_order(&self) -> Option<usize> {
        self.loader.batch_count_in_order()
    }

    fn count_batches(&self, share: &Share) -> Result<Option<usize>> {
        self.loader.count_batches(share)
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, M::Batch>> {
        self.loader.batches(share)
    }

    fn renew(&mut self, epoch: u64) -> Result<bool> {
        // A resumed run makes up for the calls that it has missed, which the module may count.
        let due = epoch.checked_div(self.every).unwrap_or(0);
        let is_due = due > self.reloads;
        while self.reloads < due {
            self.reloads += 1;
            let mut module = self.module.borrow_mut();
            self.loader = match self.place {
                None => module.train_dataloader()?,
                Some(place) => {
                    module.val_dataloaders()?.into_iter().nth(place).ok_or_else(|| {
                        Error::invalid("val_dataloaders gave fewer loaders than it did at first")
                    })?
                }
            };
        }
        Ok(self.loader.renew(epoch)? || is_due)
    }
}
