//! Data that can only be read from start to end.

use std::any::Any;
use std::hash::Hasher;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use burn::tensor::Device;
use nilas_core::internal::guarded;
use nilas_core::{Batch, BatchSource, Batches, Error, Result, Rng, Share, ensure};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use crate::ahead::{Ahead, Feed};
use crate::fetch::Skipped;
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
    /// A [`Reading`] whose first batch has been looked at. Some streams can be opened only once, so
    /// the first epoch takes it over.
    peeked: Mutex<Option<Box<dyn Any + Send>>>,
    /// It is dropped after `peeked`, which its thread may be waiting on.
    pool: Option<Pool>,
}

#[derive(Clone, Copy)]
struct Cut {
    batch_size: usize,
    drop_last: bool,
    shuffle_buffer: usize,
    max_skipped: usize,
}

impl<S: Collate> StreamLoader<S> {
    /// `open` starts an epoch's stream. Its generator is new each epoch, and the same on every rank.
    pub fn new<I>(open: impl Fn(Rng) -> Result<I> + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item = Result<S>, IntoIter: 'static>,
    {
        Self {
            open: Arc::new(move |rng| Ok(Box::new(open(rng)?.into_iter()))),
            cut: Cut { batch_size: 1, drop_last: false, shuffle_buffer: 0, max_skipped: 0 },
            prefetch: 2,
            pin_memory: false,
            timeout: Duration::from_secs(600),
            pool: None,
            peeked: Mutex::default(),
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

    /// Passes over up to this many errors of the stream in each epoch, with a warning for each. By
    /// default the first ends the run.
    pub fn skip_failed_samples(self, max_skipped: usize) -> Self {
        Self { cut: Cut { max_skipped, ..self.cut }, ..self }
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

    fn settings(&self) -> Value {
        let Cut { batch_size, drop_last, shuffle_buffer, .. } = self.cut;
        json!({ "batch_size": batch_size, "drop_last": drop_last, "shuffle_buffer": shuffle_buffer })
    }

    fn first_batch_hash(&mut self, share: &Share) -> Result<Option<u64>> {
        // An earlier look holds the thread, and is the one to keep.
        let earlier = self.take_peeked().map(|reading| (reading, self.pool.take()));
        let mut reading = self.start_reading(share)?;
        reading.first = reading.wait(share, self.timeout, &mut self.pool).transpose()?;
        let mut hash = Xxh3::new();
        if let Some(host) = reading.first.as_ref().and_then(|batch| batch.data.as_ref()) {
            host.hash_values(&mut hash);
        }
        if let Some((earlier, pool)) = earlier {
            reading = earlier;
            self.pool = pool;
        }
        self.peeked = Mutex::new(Some(Box::new(reading)));
        Ok(Some(hash.finish()))
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, Self::Batch>> {
        let reading = match self.take_peeked().filter(|reading| reading.covers(share)) {
            Some(reading) => reading,
            None => self.start_reading(share)?,
        };
        let uploader = Uploader::new(share, self.pin_memory);
        Ok(Box::new(Ahead::new(Listener { loader: self, reading, share: share.clone() }, uploader)))
    }
}

impl<S: Collate> StreamLoader<S> {
    fn take_peeked(&mut self) -> Option<Reading<S::Host>> {
        let peeked = self.peeked.get_mut().unwrap_or_else(PoisonError::into_inner).take()?;
        peeked.downcast().ok().map(|reading| *reading)
    }

    fn start_reading(&mut self, share: &Share) -> Result<Reading<S::Host>> {
        ensure!(self.cut.batch_size > 0, "batch_size must be at least 1");
        let cut = match share.in_order {
            true => Cut { drop_last: false, shuffle_buffer: 0, ..self.cut },
            false => self.cut,
        };
        let (sender, batches) = mpsc::sync_channel(self.prefetch);
        let watch = Arc::<Watch>::default();
        let seed = share.seed;
        let reader = Reader::<S> {
            cut,
            sender,
            watch: Arc::clone(&watch),
            rng: seed.derive("order", 0).rng(),
        };
        let open = Arc::clone(&self.open);
        let numbers = share.numbers(usize::MAX);
        let pool = self.pool.take().map_or_else(|| Pool::new(1), Ok)?;
        self.pool
            .insert(pool)
            .submit(move || reader.read(|| open(seed.derive("stream", 0).rng()), numbers));
        Ok(Reading { share: share.clone(), next: share.first, first: None, batches, watch })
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
            let place = describe_sample(self.watch.samples_read.load(Relaxed));
            let _ = self.sender.send(Err(error.context(place)));
        }
    }

    fn send_batches(
        &mut self,
        samples: Samples<S>,
        numbers: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let mut samples = samples.fuse();
        let mut buffer = Vec::new();
        let mut numbers = numbers.peekable();
        let mut skipped = Skipped { limit: self.cut.max_skipped, ..Skipped::default() };
        for number in 0.. {
            let mut batch = Vec::new();
            let skipped_before = skipped.indices.len();
            while batch.len() < self.cut.batch_size && numbers.peek().is_some() {
                while buffer.len() < self.cut.shuffle_buffer.max(1)
                    && !self.watch.cancelled.load(Relaxed)
                    && let Some(sample) = samples.next()
                {
                    let index = self.watch.samples_read.load(Relaxed);
                    match sample {
                        Ok(sample) => buffer.push(sample),
                        Err(error) if skipped.indices.len() < skipped.limit => {
                            skipped.skip(index, error.context(describe_sample(index)))?
                        }
                        // `read` names the sample.
                        Err(error) => skipped.skip(index, error)?,
                    }
                    self.watch.samples_read.store(index + 1, Relaxed);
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
            if numbers.next_if_eq(&number).is_some() {
                let mut batch = Batch::new(S::collate(batch)?, count);
                batch.skipped = skipped.indices.len() - skipped_before;
                if self.sender.send(Ok(batch)).is_err() {
                    break;
                }
            }
        }
        Ok(())
    }
}

fn describe_sample(index: usize) -> String {
    format!("sample {index} of the stream")
}

/// The rank's side of an epoch.
struct Reading<H> {
    share: Share,
    /// The number of the next batch to be taken.
    next: usize,
    /// That batch, if it has been received already.
    first: Option<Batch<H>>,
    batches: Receiver<Result<Batch<H>>>,
    watch: Arc<Watch>,
}

impl<H> Reading<H> {
    /// Whether the batches of `share` are among its own.
    fn covers(&self, share: &Share) -> bool {
        let of = |share: &Share| {
            (share.seed, share.stride, share.first % share.stride.max(1), share.end, share.in_order)
        };
        of(&self.share) == of(share) && self.next <= share.first
    }

    /// Waits for the next batch for as long as samples keep coming. A stuck `pool` is given up.
    fn wait(
        &mut self,
        share: &Share,
        timeout: Duration,
        pool: &mut Option<Pool>,
    ) -> Option<Result<Batch<H>>> {
        const REPORT_INTERVAL: Duration = Duration::from_millis(50);
        let mut read = self.watch.samples_read.load(Relaxed);
        let mut since = Instant::now();
        loop {
            match self.batches.recv_timeout(timeout.min(REPORT_INTERVAL)) {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => return outcome.ok(),
            }
            let now_read = self.watch.samples_read.load(Relaxed);
            if now_read > read {
                read = now_read;
                since = Instant::now();
                share.report_progress();
            } else if since.elapsed() >= timeout {
                pool.take().into_iter().for_each(Pool::abandon);
                return Some(Err(Error::failed(format!(
                    "sample {read} of the stream hasn't loaded after {timeout:?}"
                ))));
            }
        }
    }
}

impl<H> Drop for Reading<H> {
    fn drop(&mut self) {
        self.watch.cancelled.store(true, Relaxed);
    }
}

struct Listener<'a, S: Collate> {
    loader: &'a mut StreamLoader<S>,
    reading: Reading<S::Host>,
    share: Share,
}

impl<S: Collate> Feed for Listener<'_, S> {
    type Host = S::Host;

    fn receive(&mut self, wait: bool) -> Option<Result<Batch<S::Host>>> {
        let Self { loader, reading, share } = self;
        loop {
            let batch = match reading.first.take() {
                Some(first) => Ok(first),
                None if wait => reading.wait(share, loader.timeout, &mut loader.pool)?,
                None => reading.batches.try_recv().ok()?,
            };
            let number = reading.next;
            reading.next = number.saturating_add(share.stride);
            // A resumed run has had the batches before its share's first.
            if number >= share.first || batch.is_err() {
                return Some(batch);
            }
            share.report_progress();
        }
    }
}
