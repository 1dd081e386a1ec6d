//! Data that can only be read from start to end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;

use burn::tensor::Device;
use nilas_core::{Batch, BatchSource, Batches, Error, Result, Rng, Share, ensure};

use crate::ahead::{Ahead, Feed};
use crate::fetch::guarded;
use crate::pool::Pool;
use crate::{Collate, HostBatch, Uploader};

type Samples<S> = Box<dyn Iterator<Item = Result<S>>>;

/// Batches a stream of samples: PyTorch's `IterableDataset` with its loader. One long-lived thread
/// reads ahead.
///
/// Every rank reads the whole stream and keeps its own batches, so the run doesn't depend on their
/// number. If each rank has a stream of its own, wrap the loader in [`PerRank`](nilas_core::PerRank).
///
/// ```
/// use burn::tensor::Device;
/// use nilas_data::StreamLoader;
///
/// let mut loader = StreamLoader::new(|_| Ok((0..10i64).map(Ok))).batch_size(4).shuffle_buffer(8);
/// assert_eq!(loader.iter(0, &Device::flex())?.count(), 3);
/// # Ok::<(), nilas_data::Error>(())
/// ```
pub struct StreamLoader<S> {
    open: Arc<dyn Fn(Rng) -> Result<Samples<S>> + Send + Sync>,
    cut: Cut,
    prefetch: usize,
    pin_memory: bool,
    timeout: Duration,
    pool: Option<Pool>,
}

#[derive(Clone, Copy)]
struct Cut {
    batch_size: usize,
    drop_last: bool,
    shuffle_buffer: usize,
}

impl<S: Collate> StreamLoader<S> {
    /// `open` starts an epoch's stream. Its generator is new each epoch, and the same on every rank.
    pub fn new<I>(open: impl Fn(Rng) -> Result<I> + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item = Result<S>, IntoIter: 'static>,
    {
        Self {
            open: Arc::new(move |rng| Ok(Box::new(open(rng)?.into_iter()))),
            cut: Cut { batch_size: 1, drop_last: false, shuffle_buffer: 0 },
            prefetch: 2,
            pin_memory: false,
            timeout: Duration::from_secs(600),
            pool: None,
        }
    }

    /// The samples in one rank's micro-batch.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { cut: Cut { batch_size, ..self.cut }, ..self }
    }

    /// Whether a short last batch is left out.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { cut: Cut { drop_last, ..self.cut }, ..self }
    }

    /// Draws each sample at random from a buffer of this many.
    pub fn shuffle_buffer(self, shuffle_buffer: usize) -> Self {
        Self { cut: Cut { shuffle_buffer, ..self.cut }, ..self }
    }

    /// How many batches may wait, up to 1,024; 2 by default.
    pub fn prefetch_factor(self, prefetch_factor: usize) -> Self {
        Self { prefetch: prefetch_factor.min(1024), ..self }
    }

    /// As [`DataLoader::pin_memory`](crate::DataLoader::pin_memory).
    pub fn pin_memory(self, pin_memory: bool) -> Self {
        Self { pin_memory, ..self }
    }

    /// How long the stream may give no sample before the loader fails; ten minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// As [`DataLoader::iter`](crate::DataLoader::iter).
    pub fn iter(
        &mut self,
        epoch: u64,
        device: &Device,
    ) -> Result<impl Iterator<Item = Result<<Self as BatchSource>::Batch>> + use<'_, S>> {
        crate::whole_epoch(self, epoch, device)
    }
}

impl<S: Collate> BatchSource for StreamLoader<S> {
    type Batch = <S::Host as HostBatch>::Batch;

    fn batch_count(&self) -> Option<usize> {
        None
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, Self::Batch>> {
        ensure!(self.cut.batch_size > 0, "batch_size must be at least 1");
        let cut = if share.in_order {
            Cut { drop_last: false, shuffle_buffer: 0, ..self.cut }
        } else {
            self.cut
        };
        let ((sender, batches), watch) =
            (mpsc::sync_channel(self.prefetch), Arc::<Watch>::default());
        let (open, seed, numbers) = (Arc::clone(&self.open), share.seed, share.numbers(usize::MAX));
        let reader =
            Reader { cut, sender, watch: Arc::clone(&watch), rng: seed.derive("order", 0).rng() };
        let pool = self.pool.take().map_or_else(|| Pool::new(1), Ok)?;
        self.pool
            .insert(pool)
            .submit(move || reader.read(|| open(seed.derive("stream", 0).rng()), numbers));
        let uploader = Uploader::new(share, self.pin_memory);
        Ok(Box::new(Ahead::new(Listener { loader: self, batches, watch }, uploader)))
    }
}

#[derive(Default)]
struct Watch {
    samples_read: AtomicUsize,
    cancelled: AtomicBool,
}

/// The worker's side of an epoch.
struct Reader<S: Collate> {
    cut: Cut,
    sender: SyncSender<Result<Batch<S::Host>>>,
    watch: Arc<Watch>,
    rng: Rng,
}

impl<S: Collate> Reader<S> {
    fn read(
        mut self,
        open: impl FnOnce() -> Result<Samples<S>>,
        numbers: impl Iterator<Item = usize>,
    ) {
        if let Err(error) = guarded(|| self.send_batches(open()?, numbers)) {
            let place = format!("sample {} of the stream", self.watch.samples_read.load(Relaxed));
            let _ = self.sender.send(Err(error.context(place)));
        }
    }

    fn send_batches(
        &mut self,
        samples: Samples<S>,
        numbers: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let (mut samples, mut buffer, mut numbers) =
            (samples.fuse(), Vec::new(), numbers.peekable());
        for number in 0.. {
            let mut batch = Vec::new();
            while batch.len() < self.cut.batch_size && numbers.peek().is_some() {
                while buffer.len() < self.cut.shuffle_buffer.max(1)
                    && !self.watch.cancelled.load(Relaxed)
                    && let Some(sample) = samples.next().transpose()?
                {
                    self.watch.samples_read.fetch_add(1, Relaxed);
                    buffer.push(sample);
                }
                if buffer.is_empty() {
                    break;
                }
                batch.push(buffer.swap_remove(self.rng.below(buffer.len())));
            }
            let count = batch.len();
            if count < if self.cut.drop_last { self.cut.batch_size } else { 1 } {
                break;
            }
            let is_ours = numbers.next_if_eq(&number).is_some();
            if is_ours && self.sender.send(Ok(Batch::new(S::collate(batch)?, count))).is_err() {
                break;
            }
        }
        Ok(())
    }
}

/// The rank's side of an epoch.
struct Listener<'a, S: Collate> {
    loader: &'a mut StreamLoader<S>,
    batches: Receiver<Result<Batch<S::Host>>>,
    watch: Arc<Watch>,
}

impl<S: Collate> Feed for Listener<'_, S> {
    type Host = S::Host;

    fn receive(&mut self, wait: bool) -> Option<Result<Batch<S::Host>>> {
        if !wait {
            return self.batches.try_recv().ok();
        }
        loop {
            let (read, timeout) = (self.watch.samples_read.load(Relaxed), self.loader.timeout);
            match self.batches.recv_timeout(timeout) {
                Err(RecvTimeoutError::Timeout) if self.watch.samples_read.load(Relaxed) > read => {}
                Err(RecvTimeoutError::Timeout) => {
                    self.loader.pool.take().into_iter().for_each(Pool::abandon);
                    let message =
                        format!("sample {read} of the stream hasn't loaded after {timeout:?}");
                    return Some(Err(Error::failed(message)));
                }
                outcome => return outcome.ok(),
            }
        }
    }
}

impl<S: Collate> Drop for Listener<'_, S> {
    fn drop(&mut self) {
        self.watch.cancelled.store(true, Relaxed);
    }
}
