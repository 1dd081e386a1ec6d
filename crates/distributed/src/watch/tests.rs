use std::sync::mpsc::{Sender, channel};

use super::*;

/// A socket that the hub has closed. What the hub said last is read only after a write has failed.
struct Closed(Sender<FromHub>, Verdict);

impl Write for Closed {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if let ToHub::Failed(_) | ToHub::Leaving(_) = serde_json::from_slice(bytes)? {
            self.0.send(FromHub::Verdict(self.1.clone())).unwrap();
        }
        Err(std::io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn cut_off() -> Arc<Watch> {
    let watch = Watch::start([2, 3], Duration::from_secs(60), None).unwrap();
    let (hub, messages) = channel();
    hub.send(FromHub::Welcome { nccl_id: Vec::new(), deputy: false }).unwrap();
    let verdict = Verdict { error: Error::invalid("the cause"), origin: Some(0), speaks: true };
    let slowly = messages.into_iter().inspect(|_| std::thread::sleep(Duration::from_millis(50)));
    watch.meet((Box::new(Closed(hub, verdict)), Box::new(slowly))).unwrap();
    watch
}

#[test]
fn a_rank_that_cant_reach_the_hub_still_heeds_its_last_words() {
    let watch = cut_off();
    watch.record(Error::failed("rank 0 has left the job"), true);
    assert_eq!(watch.check().unwrap_err().to_string(), "the cause");
}

/// Or it would enter `MPI_Finalize` in a job that has failed.
#[test]
fn a_leaving_rank_heeds_the_hubs_last_words() {
    let watch = cut_off();
    assert!(!watch.leave(true));
    assert_eq!(watch.check().unwrap_err().to_string(), "the cause");
}
