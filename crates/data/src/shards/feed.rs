//! A thread that reads a rank's parts in turn, and has workers make their batches.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};

use nilas_core::internal::{Bookmark, guarded};
use nilas_core::{Batch, Error, Result};

use super::format::Shards;
use super::part::{Epoch, Part};
use crate::ahead::Feed;
use crate::fetch::{Fetched, Skipped};
use crate::pool::Pool;
use crate::{Collate, HostBatch};

enum Message<H> {
    /// A batch that a worker has been asked for, with its number of tokens if it is packed.
    Batch(Receiver<Result<Fetched<H>>>, Option<usize>),
    End(Result<()>),
}

pub(super) struct ShardFeed<'a, H> {
    messages: Receiver<Message<H>>,
    /// A message whose batch wasn't ready when it was looked at.
    waiting: Option<Message<H>>,
    has_ended: bool,
    skipped: &'a mut Skipped,
    /// Every batch carries this to the checkpoints.
    bookmark: Option<Bookmark>,
}

impl<'a, H: HostBatch> ShardFeed<'a, H> {
    pub fn start<F: Shards, S: Collate<Host = H>>(
        epoch: Epoch<F, S>,
        pool: Arc<Pool>,
        skipped: &'a mut Skipped,
        bookmark: Option<Bookmark>,
    ) -> Result<Self> {
        let (sender, messages) = mpsc::sync_channel(2 * pool.size());
        let work = move || {
            let outcome = guarded(|| read(&Arc::new(epoch), &pool, &sender));
            let _ = sender.send(Message::End(outcome));
        };
        let thread = std::thread::Builder::new().name("nilas-reader".into()).spawn(work);
        thread.map_err(|cause| Error::failed(format!("can't start a stream's reader: {cause}")))?;
        Ok(Self { messages, waiting: None, has_ended: false, skipped, bookmark })
    }
}

fn read<F: Shards, S: Collate>(
    epoch: &Arc<Epoch<F, S>>,
    pool: &Pool,
    sender: &SyncSender<Message<S::Host>>,
) -> Result<()> {
    let mut parts = HashMap::new();
    for batch in epoch.own_batches() {
        let number = batch % epoch.plan.order.parts as u64;
        let part = parts.entry(number).or_insert_with(|| Part::new(Arc::clone(epoch), number));
        let job = part.job(batch)?;
        // A file that changed after its last read would otherwise go unnoticed in the last epoch.
        if batch + epoch.share.stride as u64 >= epoch.plan.batches() {
            epoch.plan.index.files.iter().try_for_each(|file| file.check_unchanged())?;
        }
        let reply = pool.submit(move || guarded(job));
        if sender.send(Message::Batch(reply, epoch.plan.tokens_of(batch))).is_err() {
            break;
        }
    }
    Ok(())
}

/// Returns `None` if nothing is there and we aren't to `wait`.
fn receive<T>(channel: &Receiver<T>, wait: bool) -> Option<Result<T>> {
    let gone = || Error::failed("a thread of the stream has ended without an answer");
    match channel.try_recv() {
        Err(TryRecvError::Empty) if wait => Some(channel.recv().map_err(|_| gone())),
        Err(TryRecvError::Empty) => None,
        other => Some(other.map_err(|_| gone())),
    }
}

impl<H: HostBatch> Feed for ShardFeed<'_, H> {
    type Host = H;

    fn receive(&mut self, wait: bool) -> Option<Result<Batch<H>>> {
        if self.has_ended {
            return None;
        }
        let message = self.waiting.take().map(Ok).or_else(|| receive(&self.messages, wait))?;
        match message.unwrap_or_else(|error| Message::End(Err(error))) {
            Message::Batch(reply, tokens) => {
                let Some(fetched) = receive(&reply, wait) else {
                    self.waiting = Some(Message::Batch(reply, tokens));
                    return None;
                };
                Some(fetched.flatten().and_then(|fetched| {
                    let mut batch = self.skipped.accept(fetched)?;
                    batch.evaluation_weight = tokens;
                    batch.bookmark = self.bookmark.clone();
                    Ok(batch)
                }))
            }
            Message::End(outcome) => {
                self.has_ended = true;
                outcome.err().map(Err)
            }
        }
    }
}
