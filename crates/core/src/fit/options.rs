use std::path::PathBuf;

use crate::{Result, Seed, ensure};

/// How much of an epoch is used.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// Every batch.
    #[default]
    All,
    /// At most this many batches on each rank.
    Batches(usize),
    /// This part of the batches, rounded down.
    Fraction(f64),
}

impl From<usize> for Limit {
    fn from(batches: usize) -> Self {
        Self::Batches(batches)
    }
}

impl From<f64> for Limit {
    fn from(fraction: f64) -> Self {
        Self::Fraction(fraction)
    }
}

/// The micro-batches of an epoch that are used, over all ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    /// Numbers from this one on are left out.
    pub end: usize,
    /// Whether the source has that many.
    exact: bool,
}

impl Extent {
    pub fn count(self) -> Option<usize> {
        self.exact.then_some(self.end)
    }

    pub fn at_most(self, batches: usize) -> Self {
        Self { end: self.end.min(batches), ..self }
    }
}

impl Limit {
    pub(super) fn apply(
        self,
        name: &str,
        available: Option<usize>,
        ranks: usize,
    ) -> Result<Extent> {
        let whole = Extent { end: available.unwrap_or(usize::MAX), exact: available.is_some() };
        match self {
            Self::All | Self::Fraction(1.0) => Ok(whole),
            Self::Fraction(0.0) => Ok(whole.at_most(0)),
            Self::Batches(batches) => Ok(whole.at_most(batches.saturating_mul(ranks))),
            Self::Fraction(fraction) => {
                ensure!(
                    (0.0..1.0).contains(&fraction),
                    "{name} as a fraction must be from 0 to 1, not {fraction}"
                );
                ensure!(whole.exact, "{name} can't be a fraction of data whose length isn't known");
                let batches = (whole.end as f64 * fraction) as usize;
                ensure!(
                    batches > 0,
                    "{name} is {fraction} of {} batches, which is none",
                    whole.end
                );
                Ok(whole.at_most(batches))
            }
        }
    }
}

/// The loop's settings. Names and defaults are those of Lightning's `Trainer`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FitOptions {
    /// With neither this nor `max_steps`, 1,000.
    pub max_epochs: Option<u64>,
    /// Counts updates attempted.
    pub max_steps: Option<u64>,
    /// Micro-batches that each rank puts into an update.
    pub accumulate_grad_batches: usize,
    /// The longest that the gradient of all parameters together may be.
    pub gradient_clip_val: Option<f64>,
    /// How much of each training epoch is used.
    pub limit_train_batches: Limit,
    /// How much of the validation data is used. None of it turns validation off.
    pub limit_val_batches: Limit,
    /// Validation batches that each rank tries before training.
    pub num_sanity_val_steps: usize,
    /// Updates between rows of training metrics.
    pub log_every_n_steps: u64,
    /// Where checkpoints go when no logger has a folder.
    pub default_root_dir: PathBuf,
    /// The root of all the run's randomness.
    pub seed: Seed,
}

impl Default for FitOptions {
    fn default() -> Self {
        Self {
            max_epochs: None,
            max_steps: None,
            accumulate_grad_batches: 1,
            gradient_clip_val: None,
            limit_train_batches: Limit::All,
            limit_val_batches: Limit::All,
            num_sanity_val_steps: 2,
            log_every_n_steps: 50,
            default_root_dir: ".".into(),
            seed: Seed::global(),
        }
    }
}

impl FitOptions {
    /// Checks what can be checked without the data.
    pub fn check(&self) -> Result<()> {
        ensure!(self.accumulate_grad_batches > 0, "accumulate_grad_batches must be at least 1");
        ensure!(self.log_every_n_steps > 0, "log_every_n_steps must be at least 1");
        if let Some(norm) = self.gradient_clip_val {
            ensure!(norm > 0.0, "gradient_clip_val must be above 0, not {norm}");
        }
        Ok(())
    }
}

/// The length of a run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub train: Extent,
    pub validation: Extent,
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
}

impl Plan {
    pub fn new(
        options: &FitOptions,
        train: Option<usize>,
        validation: Option<usize>,
        ranks: usize,
    ) -> Result<Self> {
        const DEFAULT_EPOCHS: u64 = 1000;
        options.check()?;
        let train = options.limit_train_batches.apply("limit_train_batches", train, ranks)?;
        ensure!(
            train.end > 0,
            "there are no training batches: the data is empty, or limit_train_batches is 0"
        );
        let validation = match validation {
            Some(0) => Limit::All,
            _ => options.limit_val_batches,
        }
        .apply("limit_val_batches", validation, ranks)?;

        let per_update = options.accumulate_grad_batches.saturating_mul(ranks);
        let per_epoch = train.count().map(|batches| batches.div_ceil(per_update) as u64);
        let max_epochs =
            options.max_epochs.or(options.max_steps.is_none().then_some(DEFAULT_EPOCHS));
        let least = |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).min();
        Ok(Self {
            train,
            validation,
            epochs: least(
                max_epochs,
                options.max_steps.zip(per_epoch).map(|(steps, each)| steps.div_ceil(each)),
            ),
            steps: least(
                options.max_steps,
                max_epochs.zip(per_epoch).map(|(epochs, each)| epochs.saturating_mul(each)),
            ),
        })
    }
}
