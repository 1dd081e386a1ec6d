//! The counting pass, which reads each file once and caches what it finds.
//!
//! Each file's entry in the cache is locked while it is made, so ranks that start together share
//! the work.

use std::collections::{BTreeSet, VecDeque};
use std::hash::Hash;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use nilas_core::files::hash_file;
use nilas_core::internal::{guarded, running_executable, warn};
use nilas_core::{Error, Result};
use xxhash_rust::xxh3::Xxh3;

use super::ascending::Ascending;
use super::cache::{self, Entry, Stamp};
use super::files::ShardFile;
use super::format::{Records, Shards, Tokenize, next_record};
use super::index::{Counts, Index, Summary, changed};
use super::reader::RecordReader;
use crate::pool::Pool;

/// The files that one process reads at a time, at most.
const READERS: usize = 8;
/// A stream of fewer bytes is so quickly counted that it is done again for each new executable.
const SMALL_STREAM: u64 = 64 << 20;
/// The first records, whose tokens are part of the cache's key.
const KEY_RECORDS: usize = 8;
/// The records, spread over the stream, with which cached counts are checked.
const SPOT_CHECKS: u64 = 16;
const RECORDS_FOR_A_WORKER: usize = 64;

pub(super) struct Counter<'a, F: Shards> {
    pub shards: &'a Arc<F>,
    /// The function that tokenizes a packed stream, and the name of its type.
    pub tokenizer: Option<(&'a Tokenize<F::Record>, &'a str)>,
    pub report_progress: &'a (dyn Fn() + Sync),
}

/// What the threads of one pass share.
struct Pass {
    program: Option<Stamp>,
    /// The threads that tokenize.
    pool: Pool,
    started: Instant,
    notice: Once,
    has_used_cache: AtomicBool,
    has_failed: AtomicBool,
}

impl<F: Shards> Counter<'_, F> {
    pub fn index(&self) -> Result<Arc<Index>> {
        // The second look at the cache lets the ranks share a recount. It too may find stale counts,
        // if those couldn't be removed or if a loader with other settings has just written them.
        for _ in 0..2 {
            let (index, has_used_cache) = self.load_or_count(guarded(|| self.cache_entries())?)?;
            // The cache can't see a setting that the format or the tokenizer has captured.
            if !has_used_cache || guarded(|| self.passes_spot_checks(&index)).unwrap_or(false) {
                return Ok(index);
            }
            index.discard_cached_counts();
        }
        Ok(self.load_or_count(Vec::new())?.0)
    }

    /// Also tells whether any of the cache's `entries` was used.
    fn load_or_count(&self, entries: Vec<PathBuf>) -> Result<(Arc<Index>, bool)> {
        let files = &self.shards.files().0;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let is_small = files.iter().map(|file| file.bytes).sum::<u64>() < SMALL_STREAM;
        let program = running_executable().and_then(|path| Stamp::of(&path)).ok();
        let pass = Pass {
            program: program.filter(|_| is_small),
            pool: Pool::new(if self.tokenizer.is_some() { cores } else { 0 })?,
            started: Instant::now(),
            notice: Once::new(),
            has_used_cache: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
        };
        let queue = Mutex::new((0..files.len()).collect());
        let mut done = Vec::new();
        std::thread::scope(|scope| {
            let work = || self.work_through(&queue, &entries, &pass);
            let threads = cores.min(READERS).min(files.len());
            let threads: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
            for thread in threads {
                done.extend(thread.join().map_err(Error::from_panic)?);
            }
            Ok::<_, Error>(())
        })?;
        done.sort_by_key(|(number, _)| *number);
        let counts = done.into_iter().map(|(_, counts)| counts).collect::<Result<_>>()?;
        let index = Index::new(files, counts, entries);
        Ok((Arc::new(index), pass.has_used_cache.into_inner()))
    }

    /// Takes the numbers of files from the `queue`, until it is empty or a file has failed.
    fn work_through(
        &self,
        queue: &Mutex<VecDeque<usize>>,
        entries: &[PathBuf],
        pass: &Pass,
    ) -> Vec<(usize, Result<Counts>)> {
        let queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
        let mut done = Vec::new();
        while !pass.has_failed.load(Relaxed) {
            let Some(number) = queue().pop_front() else { break };
            (self.report_progress)();
            let Some(entry) = Entry::try_lock(entries.get(number).map(PathBuf::as_path)) else {
                // Another process is counting this file.
                queue().push_back(number);
                std::thread::sleep(Duration::from_millis(2));
                continue;
            };
            let counts = guarded(|| self.counts_of(&self.shards.files().0[number], entry, pass));
            pass.has_failed.fetch_or(counts.is_err(), Relaxed);
            done.push((number, counts));
        }
        done
    }

    /// The path of each file's entry, or none if there is no cache.
    fn cache_entries(&self) -> Result<Vec<PathBuf>> {
        let Some(folder) = cache::folder() else { return Ok(Vec::new()) };
        let files = &self.shards.files().0;
        let mut of_code = Xxh3::new();
        (std::any::type_name::<F>(), self.tokenizer.map(|(_, name)| name)).hash(&mut of_code);
        if let Some((tokenize, _)) = self.tokenizer
            && let Some(file) = files.iter().find(|file| file.size > 0)
        {
            let mut records = self.open(file)?;
            for _ in 0..KEY_RECORDS {
                let Some((_, record)) = next_record(&mut records, file.size)? else { break };
                guarded(|| tokenize(record?)).ok().hash(&mut of_code);
            }
        }
        let entry = |file: &ShardFile| {
            let mut key = of_code.clone();
            let path = file.path.canonicalize();
            (path.map_err(|cause| Error::reading(&file.path, cause))?, file.size).hash(&mut key);
            Ok(folder.join(format!("{:032x}.counts", key.digest128())))
        };
        files.iter().map(entry).collect()
    }

    fn open(&self, file: &ShardFile) -> Result<Records<F::Record>> {
        let start = if file.size > 0 { self.shards.align(&file.path, 0)? } else { 0 };
        if start >= file.size {
            return Ok(Box::new(std::iter::empty()));
        }
        self.shards.open(&file.path, start)
    }

    fn counts_of(&self, file: &ShardFile, mut entry: Entry, pass: &Pass) -> Result<Counts> {
        let stamp_now = || Stamp::of(&file.path).map_err(|cause| Error::reading(&file.path, cause));
        let stamp = stamp_now()?;
        if stamp.bytes != file.bytes {
            return Err(changed(file));
        }
        if let Some(counts) = entry.read().as_deref().and_then(Counts::from_bytes)
            && (counts.summary.stamp, counts.summary.program) == (stamp, pass.program)
        {
            pass.has_used_cache.store(true, Relaxed);
            return Ok(counts);
        }
        stamp.wait_for_next_tick();
        let counts = self.count(file, stamp, pass)?;
        if stamp_now()? != stamp {
            return Err(changed(file));
        }
        entry.write(&counts.to_bytes()?);
        Ok(counts)
    }

    fn count(&self, file: &ShardFile, stamp: Stamp, pass: &Pass) -> Result<Counts> {
        let mut offsets = Ascending::default();
        let mut tally = Tally { is_packed: self.tokenizer.is_some(), ..Tally::default() };
        let mut records = self.open(file)?;
        let mut with_workers = VecDeque::new();
        let mut has_ended = false;
        while !has_ended {
            let mut chunk = Vec::new();
            for _ in 0..RECORDS_FOR_A_WORKER {
                let Some((offset, record)) = next_record(&mut records, file.size)? else {
                    has_ended = true;
                    break;
                };
                if offset < offsets.last() {
                    let problem = "its format gave records whose offsets decrease";
                    return Err(Error::reading(&file.path, problem));
                }
                offsets.push(offset);
                if tally.is_packed {
                    chunk.push((offset, record));
                } else {
                    tally.add(record.map(|_| 0));
                }
            }
            if let Some((tokenize, _)) = self.tokenizer {
                with_workers.push_back(self.count_tokens(file, chunk, tokenize, &pass.pool));
            }
            let most_with_workers = if has_ended { 0 } else { pass.pool.size() };
            while with_workers.len() > most_with_workers
                && let Some(reply) = with_workers.pop_front()
            {
                reply.recv().map_err(Error::failed)?.into_iter().for_each(|count| tally.add(count));
            }
            self.note_progress(pass);
        }

        let hash = hash_file(&file.path, || self.note_progress(pass));
        let record_at = |offset| offsets.count_below(offset);
        let seek_points = self.shards.seek_points(&file.path)?.map(|mut points| {
            points.sort_unstable();
            points.into_iter().map(record_at).collect()
        });
        let summary = Summary {
            stamp,
            program: pass.program,
            hash: hash.map_err(|cause| Error::reading(&file.path, cause))?,
            bad_records: tally.bad_records,
            first_failure: tally.first_failure,
            seek_points,
        };
        Ok(Counts { summary, offsets, token_ends: tally.token_ends })
    }

    /// Has a worker find out how many tokens each record has.
    fn count_tokens(
        &self,
        file: &ShardFile,
        records: Vec<(u64, Result<F::Record>)>,
        tokenize: &Tokenize<F::Record>,
        pool: &Pool,
    ) -> Receiver<Vec<Result<u64>>> {
        let (shards, path, tokenize) =
            (Arc::clone(self.shards), file.path.clone(), Arc::clone(tokenize));
        let count = move |(offset, record): (u64, Result<F::Record>)| {
            let record = record?;
            let tokens = guarded(|| tokenize(record));
            Ok(tokens.map_err(|error| error.context(shards.describe(&path, offset)))?.len() as u64)
        };
        pool.submit(move || records.into_iter().map(count).collect())
    }

    fn note_progress(&self, pass: &Pass) {
        (self.report_progress)();
        if pass.started.elapsed() > Duration::from_secs(20) {
            pass.notice.call_once(|| {
                warn(
                    "a stream's files are being counted, which takes one pass over them. The counts \
                     are cached for later runs",
                )
            });
        }
    }

    fn passes_spot_checks(&self, index: &Arc<Index>) -> Result<bool> {
        let checks = SPOT_CHECKS.min(index.records);
        let spaced = (1..=checks).map(|check| index.records * check / checks - 1);
        let numbers = Vec::from_iter(BTreeSet::from_iter(spaced.chain(index.unusual_records())));
        if let Some(file) = index.file_with_latest_start() {
            let first = next_record(&mut self.open(&file.file)?, file.file.size)?;
            if first.map(|(offset, _)| offset) != file.counts.offsets.get(0) {
                return Ok(false);
            }
        }
        let reader = RecordReader::new(Arc::clone(self.shards), Arc::clone(index), 0, 0);
        for (&number, record) in numbers.iter().zip(reader.checking_every_run().read(&numbers)?) {
            let tokens = match self.tokenizer {
                Some((tokenize, _)) => guarded(|| Ok(tokenize(record?)?.len() as u64)),
                None => record.map(|_| 0),
            };
            let was_bad = !index.bad_records_in(number..number + 1).is_empty();
            let is_as_counted = match tokens {
                Ok(tokens) => !was_bad && tokens == index.tokens_in(number..number + 1),
                Err(_) => was_bad,
            };
            if !is_as_counted {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Adds up the tokens of a file's records, and notes those that fail.
#[derive(Default)]
struct Tally {
    is_packed: bool,
    records: u64,
    token_ends: Ascending,
    bad_records: Vec<u64>,
    first_failure: Option<String>,
}

impl Tally {
    fn add(&mut self, tokens: Result<u64>) {
        if let Err(error) = &tokens {
            self.bad_records.push(self.records);
            self.first_failure.get_or_insert_with(|| error.to_string());
        }
        if self.is_packed {
            self.token_ends.push(self.token_ends.last() + tokens.unwrap_or(0));
        }
        self.records += 1;
    }
}
