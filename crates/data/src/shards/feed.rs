//! A thread that reads a rank's parts in turn, and has workers make their batches.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};

use nilas_core::internal::{Bookmark, guarded};
use nilas_core::{Batch, Error, Result, Share};

use super::format::Shards;
use super::part::{Part, Recipe};
use crate::ahead::Feed;
use crate::{Collate, HostBatch};

enum Message<H> {
    Batch {
        made: Receiver<Result<H>>,
        samples: usize,
        bookmark: Bookmark,
    },
    /// For a number whose part has run out, while others go on.
    Empty,
    End(Result<()>),
}

pub(super) struct ShardFeed<H> {
    messages: Receiver<Message<H>>,
    /// One whose batch wasn't ready when it was looked at.
    waiting: Option<Message<H>>,
    has_ended: bool,
    is_dropped: Arc<AtomicBool>,
}

impl<H: HostBatch> ShardFeed<H> {
    /// Batch `n` comes from part `n % parts`, which `open` opens. It reads `depth` batches ahead.
    pub fn start<F: Shards, S: Collate<Host = H>>(
        recipe: Recipe<F, S>,
        share: Share,
        (parts, open): (usize, impl Fn(usize) -> Part<F> + Send + 'static),
        depth: usize,
    ) -> Result<Self> {
        let (sender, messages) = mpsc::sync_channel(depth);
        let is_dropped = Arc::new(AtomicBool::new(false));
        let reader = Reader { recipe, share, sender, is_dropped: Arc::clone(&is_dropped) };
        let read = move || {
            let outcome = guarded(|| reader.read(parts, open));
            let _ = reader.sender.send(Message::End(outcome));
        };
        let thread = std::thread::Builder::new().name("nilas-reader".into()).spawn(read);
        thread.map_err(|cause| Error::failed(format!("can't start a stream's reader: {cause}")))?;
        Ok(Self { messages, waiting: None, has_ended: false, is_dropped })
    }
}

impl<H> Drop for ShardFeed<H> {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
    }
}

/// `None` if nothing is there and we aren't to `wait`.
fn receive<T>(channel: &Receiver<T>, wait: bool) -> Option<Result<T>> {
    let gone = || Error::failed("a thread of the stream has ended without an answer");
    match channel.try_recv() {
        Err(TryRecvError::Empty) if wait => Some(channel.recv().map_err(|_| gone())),
        Err(TryRecvError::Empty) => None,
        other => Some(other.map_err(|_| gone())),
    }
}

impl<H: HostBatch> Feed for ShardFeed<H> {
    type Host = H;

    fn receive(&mut self, wait: bool) -> Option<Result<Batch<H>>> {
        if self.has_ended {
            return None;
        }
        let message = self.waiting.take().map(Ok).or_else(|| receive(&self.messages, wait))?;
        match message.unwrap_or_else(|error| Message::End(Err(error))) {
            Message::Batch { made, samples, bookmark } => {
                let Some(host) = receive(&made, wait) else {
                    self.waiting = Some(Message::Batch { made, samples, bookmark });
                    return None;
                };
                Some(host.flatten().map(|host| {
                    let mut batch = Batch::new(host, samples);
                    batch.bookmark = Some(bookmark);
                    batch
                }))
            }
            Message::Empty => Some(Ok(Batch::empty())),
            Message::End(outcome) => {
                self.has_ended = true;
                outcome.err().map(Err)
            }
        }
    }
}

struct Reader<F: Shards, S: Collate> {
    recipe: Recipe<F, S>,
    share: Share,
    sender: SyncSender<Message<S::Host>>,
    is_dropped: Arc<AtomicBool>,
}

impl<F: Shards, S: Collate> Reader<F, S> {
    fn read(&self, count: usize, open: impl Fn(usize) -> Part<F>) -> Result<()> {
        // `None` for one that has run out.
        let mut parts: HashMap<usize, Option<Part<F>>> = HashMap::new();
        // They are sent only before a batch, so that the epoch's length doesn't depend on the ranks.
        let mut empty_numbers = 0;
        for number in self.share.numbers(usize::MAX) {
            let wanted = (number / count) as u64;
            let part = parts.entry(number % count).or_insert_with(|| {
                let mut part = open(number % count);
                part.seek(&self.share.bookmarks, wanted);
                Some(part)
            });
            let Some(batch) = self.batch_of(part, wanted)? else {
                // After this many in a row, each of this rank's parts has had its turn.
                empty_numbers += 1;
                if empty_numbers == count {
                    break;
                }
                continue;
            };
            let empties = (0..std::mem::take(&mut empty_numbers)).map(|_| Message::Empty);
            if empties.chain([batch]).any(|message| self.sender.send(message).is_err()) {
                break;
            }
        }
        Ok(())
    }

    /// Orders a part's batch `wanted`. Those before it are other ranks', and aren't decoded.
    fn batch_of(
        &self,
        slot: &mut Option<Part<F>>,
        wanted: u64,
    ) -> Result<Option<Message<S::Host>>> {
        while let Some(part) = slot
            && !self.is_dropped.load(Relaxed)
            && let Some(order) = part.next_batch(&self.recipe)?
        {
            if part.batches > wanted {
                let (samples, make) = (order.samples, order.make);
                let made = self.recipe.pool.submit(move || guarded(make));
                return Ok(Some(Message::Batch { made, samples, bookmark: part.bookmark() }));
            }
            self.share.report_progress();
        }
        *slot = None;
        Ok(None)
    }
}
