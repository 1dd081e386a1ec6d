use burn::tensor::Device;

use crate::{Result, Seed};

/// An epoch as a numbered sequence of micro-batches.
///
/// What a micro-batch holds may depend on [`Share::seed`] and its number, and on nothing else.
/// Then the number of ranks changes only who computes it.
pub trait BatchSource {
    /// What a step receives.
    type Batch;

    /// The micro-batches in an epoch, over all ranks. `None` if only reading them tells.
    fn batch_count(&self) -> Option<usize>;

    /// The micro-batches whose numbers are in `share`, in order.
    fn batches(&mut self, share: &Share) -> Result<Batches<'_, Self::Batch>>;
}

/// One rank's micro-batches for one epoch.
pub type Batches<'a, B> = Box<dyn Iterator<Item = Result<Batch<B>>> + 'a>;

/// A micro-batch, with what the loop must know to weigh it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch<B> {
    /// `None` when no sample is left. The number is still spent.
    pub data: Option<B>,
    /// How many samples `data` holds.
    pub samples: usize,
    /// How many samples failed and were left out.
    pub skipped: usize,
}

impl<B> Batch<B> {
    /// A micro-batch of `samples` samples.
    pub fn new(data: B, samples: usize) -> Self {
        Self { data: Some(data), samples, skipped: 0 }
    }

    /// A micro-batch with nothing in it.
    pub fn empty() -> Self {
        Self { data: None, samples: 0, skipped: 0 }
    }
}

/// The part of an epoch that falls to one rank: every `stride`-th number from `first`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// Differs for each epoch, and is the same on every rank.
    pub seed: Seed,
    /// The first micro-batch's number.
    pub first: usize,
    /// The number of ranks.
    pub stride: usize,
    /// Numbers from this one on aren't wanted.
    pub end: usize,
    /// Where the batches go.
    pub device: Device,
}

impl Share {
    /// All of an epoch.
    pub fn new(seed: Seed, epoch: u64, device: &Device) -> Self {
        Self {
            seed: seed.derive("epoch", epoch),
            first: 0,
            stride: 1,
            end: usize::MAX,
            device: device.clone(),
        }
    }

    /// The part that falls to `rank` of `ranks`.
    pub fn of_rank(self, rank: usize, ranks: usize) -> Self {
        Self { first: rank, stride: ranks, ..self }
    }

    /// This share's numbers in an epoch of `count` micro-batches.
    pub fn numbers(&self, count: usize) -> impl ExactSizeIterator<Item = usize> + Send + use<> {
        (self.first..self.end.min(count)).step_by(self.stride.max(1))
    }
}

/// The same micro-batches in the same order every epoch.
#[derive(Clone, Debug)]
pub struct FixedBatches<B>(Vec<Batch<B>>);

impl<B> FixedBatches<B> {
    /// Each micro-batch comes with its number of samples.
    pub fn new(batches: impl IntoIterator<Item = (B, usize)>) -> Self {
        Self(batches.into_iter().map(|(data, samples)| Batch::new(data, samples)).collect())
    }
}

impl<B: Clone> BatchSource for FixedBatches<B> {
    type Batch = B;

    fn batch_count(&self) -> Option<usize> {
        Some(self.0.len())
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, B>> {
        Ok(Box::new(share.numbers(self.0.len()).map(|number| Ok(self.0[number].clone()))))
    }
}
