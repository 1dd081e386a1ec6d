//! Data loading for Burn: a seeded, sharded sampler, worker threads, and pinned upload.
//!
//! Workers are threads that live as long as their loader. They are given no device and make host
//! data only; the thread that iterates does the upload. Batches come in order, and are the same for
//! any number of workers.
//!
//! ```
//! use burn::tensor::Device;
//! use nilas_data::{DataLoader, Dataset, Result, Rng, ndarray::Array1};
//!
//! struct Noise;
//!
//! impl Dataset for Noise {
//!     type Sample = (Array1<f32>, i64);
//!
//!     fn len(&self) -> usize {
//!         10
//!     }
//!
//!     fn get(&self, index: usize, rng: &mut Rng) -> Result<Self::Sample> {
//!         Ok((Array1::from_shape_simple_fn(3, || rng.normal()), index as i64))
//!     }
//! }
//!
//! let mut loader = DataLoader::new(Noise).batch_size(5).shuffle(true).num_workers(2);
//! for epoch in 0..2 {
//!     for batch in loader.iter(epoch, &Device::flex())? {
//!         let (inputs, labels) = batch?;
//!         assert_eq!((inputs.dims(), labels.dims()), ([5, 3], [5]));
//!     }
//! }
//! # Ok::<(), nilas_data::Error>(())
//! ```

mod ahead;
mod collate;
mod dataset;
mod epoch;
mod fetch;
mod loader;
mod permutation;
mod pool;
mod sampler;
mod shards;
mod stream;
mod upload;

pub use collate::{Collate, Padded, PaddedWith, pad_sequence};
pub use dataset::{AsDataset, Dataset, from_burn, from_fn};
pub use loader::DataLoader;
/// The version that samples are made of.
pub use ndarray;
pub use nilas_core::{
    Batch, BatchSource, Batches, Error, PerRank, Result, Rng, Seed, Share, seed_everything,
};
pub use sampler::{LengthBuckets, Sampler, Shuffle, WeightedSampler};
pub use shards::{Records, ShardFiles, ShardLoader, Shards, TextLines};
pub use stream::StreamLoader;
pub use upload::{HostBatch, Staged, Uploader, into_data};

fn whole_epoch<'a, S: BatchSource>(
    source: &'a mut S,
    epoch: u64,
    device: &burn::tensor::Device,
) -> Result<impl Iterator<Item = Result<S::Batch>> + use<'a, S>> {
    let batches = source.batches(&Share::new(Seed::global(), epoch, device))?;
    Ok(batches.filter_map(|batch| batch.map(|batch| batch.data).transpose()))
}
