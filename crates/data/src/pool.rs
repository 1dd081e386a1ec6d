//! Long-lived worker threads.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nilas_core::{Error, Result};

type Job = Box<dyn FnOnce() + Send>;

/// How long dropping a pool waits for a worker. One that is stuck in a sample is left behind.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Pool {
    jobs: Option<Sender<Job>>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(size: usize) -> Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let queue = Arc::new(Mutex::new(queue));
        let mut pool = Self { jobs: Some(jobs), workers: Vec::new() };
        for index in 0..size {
            let queue = Arc::clone(&queue);
            let worker = std::thread::Builder::new()
                .name(format!("nilas-worker-{index}"))
                .spawn(move || work(&queue));
            pool.workers.push(worker.map_err(|cause| {
                Error::failed(format!("can't start loader worker {index}: {cause}"))
            })?);
        }
        Ok(pool)
    }

    pub fn size(&self) -> usize {
        self.workers.len()
    }

    /// Lets the workers end by themselves, when one is known to be stuck.
    pub fn abandon(mut self) {
        self.workers.clear();
    }

    /// Queues `job`, whose result comes through the receiver.
    pub fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Receiver<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        // If either end has gone, the other finds its channel closed.
        let job = Box::new(move || drop(sender.send(job())));
        let _ = self.jobs.as_ref().map(|jobs| jobs.send(job));
        receiver
    }
}

fn work(queue: &Mutex<Receiver<Job>>) {
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
    while let Ok(job) = next() {
        job();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.jobs = None;
        let deadline = Instant::now() + PATIENCE;
        for worker in self.workers.drain(..) {
            while !worker.is_finished() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_micros(200));
            }
            if worker.is_finished() {
                let _ = worker.join();
            }
        }
    }
}
