//! Rank 0's end: it admits the ranks, and gives the job one verdict when something goes wrong.

use std::collections::HashSet;
use std::time::Duration;

use nilas_core::{Error, Result};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::MissedTickBehavior;

use super::listener::Listener;
use super::{Address, FromHub, Hello, Invitation, ToHub, Verdict};
use crate::name_ranks;
use crate::watch::tick_of;

pub(super) type Outbox = UnboundedSender<FromHub>;

pub(super) enum Event {
    /// With the job's token. The answer says whether it is admitted.
    Arrived(Hello, Outbox, tokio::sync::oneshot::Sender<bool>),
    Heard(usize, ToHub),
    Gone(usize),
}

struct Member {
    outbox: Outbox,
    machine: String,
    calls: u64,
    whereabouts: String,
    /// Counted in ticks, so that a job that is suspended as a whole finds nobody silent.
    silence: Duration,
    has_left: bool,
}

pub(crate) struct Hub {
    members: Vec<Option<Member>>,
    nccl_id: Vec<u8>,
    timeout: Duration,
    laggards: String,
    last_refusal: String,
    /// The fewest calls that a rank has left after.
    fewest_calls: u64,
}

impl Hub {
    /// Starts it on a thread of its own. A port of 0 is replaced by the one that it was given.
    pub fn open(
        invitation: &mut Invitation,
        ranks: usize,
        nccl_id: Vec<u8>,
        timeout: Duration,
    ) -> Result<()> {
        let listener = Listener::open(&invitation.address).map_err(|cause| {
            Error::failed(format!(
                "can't open the rendezvous at {}: {cause}; does another job use it?",
                invitation.address
            ))
        })?;
        if let Address::Network(_, port) = &mut invitation.address {
            *port = listener.port()?;
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let members = std::iter::repeat_with(|| None).take(ranks).collect();
        let token = invitation.token.clone();
        let laggards = String::new();
        let last_refusal = String::new();
        let hub =
            Self { members, nccl_id, timeout, laggards, last_refusal, fewest_calls: u64::MAX };
        crate::spawn("hub", move || {
            runtime.block_on(async {
                let (sender, events) = unbounded_channel();
                let listener = tokio::spawn(listener.admit(token, sender));
                hub.run(events, || listener.abort()).await;
                // The connections' tasks still have the verdict to write.
                std::future::pending().await
            })
        })
    }

    async fn run(mut self, mut events: UnboundedReceiver<Event>, close_door: impl Fn()) {
        let tick = tick_of(self.timeout);
        let mut clock = tokio::time::interval(tick);
        let mut waited = Duration::ZERO;
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (error, origin) = loop {
            let failure = tokio::select! {
                Some(event) = events.recv() => self.handle(event),
                _ = clock.tick() => {
                    waited += tick;
                    self.check(tick, waited).map(|message| (Error::failed(message), None))
                }
            };
            if let Some(failure) = failure {
                break failure;
            }
            if self.members.last().is_some_and(Option::is_some) && self.missing().is_empty() {
                close_door();
            }
        };
        close_door();
        self.pass_verdict(error, origin);
    }

    fn present(&self) -> impl DoubleEndedIterator<Item = (usize, &Member)> {
        self.members.iter().enumerate().filter_map(|(rank, member)| Some((rank, member.as_ref()?)))
    }

    fn missing(&self) -> Vec<usize> {
        (0..self.members.len()).filter(|&rank| self.members[rank].is_none()).collect()
    }

    /// The job's failure, and the rank that reported it, if this event is one.
    fn handle(&mut self, event: Event) -> Option<(Error, Option<usize>)> {
        match event {
            Event::Arrived(hello, outbox, admitted) => {
                let _ = admitted.send(self.admit(hello, outbox));
            }
            Event::Heard(rank, ToHub::Pulse(calls, whereabouts)) => {
                let member = self.members[rank].as_mut()?;
                member.calls = calls;
                member.whereabouts = whereabouts;
                member.silence = Duration::ZERO;
                let _ = member.outbox.send(FromHub::Pulse(self.laggards.clone()));
            }
            Event::Heard(rank, ToHub::Failed(error)) => return Some((error, Some(rank))),
            Event::Heard(rank, ToHub::Leaving(calls)) => {
                self.members[rank].as_mut()?.has_left = true;
                let is_news = rank == 0 || calls < self.fewest_calls;
                self.fewest_calls = self.fewest_calls.min(calls);
                // Rank 0 hears last, since it may exit at once and take the hub with it.
                for (_, member) in
                    self.present().rev().filter(|(other, _)| is_news || *other == rank)
                {
                    let _ = member.outbox.send(FromHub::Left { rank, calls });
                }
                if self.present().all(|(_, member)| member.has_left) {
                    self.present()
                        .rev()
                        .for_each(|(_, member)| drop(member.outbox.send(FromHub::AllLeft)));
                }
            }
            Event::Gone(rank) => {
                let member = self.members[rank].as_mut().filter(|member| !member.has_left)?;
                member.has_left = true;
                let Member { machine, whereabouts, .. } = member;
                return Some((
                    Error::failed(format!("rank {rank} on {machine} has died{whereabouts}")),
                    None,
                ));
            }
        }
        None
    }

    fn admit(&mut self, Hello { rank, ranks, machine, .. }: Hello, outbox: Outbox) -> bool {
        let objection = match self.members.get(rank) {
            Some(None) if ranks == self.members.len() => None,
            Some(Some(first)) if ranks == self.members.len() => {
                Some(format!("the job already has a rank {rank}, on {}", first.machine))
            }
            _ => Some(format!(
                "rank 0 has a job of {}, and rank {rank} one of {ranks}",
                self.members.len()
            )),
        };
        if let Some(objection) = objection {
            self.last_refusal = format!("; a process on {machine} was refused, since {objection}");
            let _ = outbox.send(FromHub::Refused(objection));
            return false;
        }
        let whereabouts = String::new();
        let silence = Duration::ZERO;
        self.members[rank] =
            Some(Member { outbox, machine, calls: 0, whereabouts, silence, has_left: false });
        if self.members.iter().all(Option::is_some) {
            let mut machines = HashSet::new();
            for (rank, member) in self.present() {
                let deputy = rank > 0 && machines.insert(&member.machine);
                let _ =
                    member.outbox.send(FromHub::Welcome { nccl_id: self.nccl_id.clone(), deputy });
            }
        }
        true
    }

    /// What has gone wrong by the time that it has `waited`.
    fn check(&mut self, tick: Duration, waited: Duration) -> Option<String> {
        let missing = self.missing();
        let timeout = self.timeout;
        if !missing.is_empty() && waited > timeout {
            return Some(format!(
                "{} didn't join the job within {timeout:?}{}",
                name_ranks(&missing),
                self.last_refusal
            ));
        }
        self.members
            .iter_mut()
            .flatten()
            .filter(|member| !member.has_left)
            .for_each(|member| member.silence += tick);
        let describe = |chosen: &dyn Fn(&Member) -> bool| {
            let ranks: Vec<_> =
                self.present().filter(|(_, member)| chosen(member)).map(|(rank, _)| rank).collect();
            let Member { machine, whereabouts, .. } = self.members[*ranks.first()?].as_ref()?;
            Some(format!("{} (on {machine}{whereabouts})", name_ranks(&ranks)))
        };
        // However slow a rank is, its pulse goes on. So silence needs less proof than slowness.
        if describe(&|member| member.silence > timeout / 2).is_some() {
            let silent = describe(&|member| member.silence > timeout / 4)?;
            return Some(format!(
                "nothing has been heard for {:?} from {silent}: it is stopped, or its machine or link is down",
                timeout / 2
            ));
        }
        let most = self.present().map(|(_, member)| member.calls).max()?;
        self.laggards = describe(&|member| member.calls < most).unwrap_or_default();
        None
    }

    fn pass_verdict(&self, error: Error, origin: Option<usize>) {
        let can_speak =
            |(_, member): &(usize, &Member)| !member.has_left && member.silence <= self.timeout / 4;
        let first = self.present().filter(|(rank, _)| Some(*rank) == origin);
        let mut machines = HashSet::new();
        let speakers: HashSet<_> = first
            .chain(self.present().filter(can_speak))
            .filter(|(_, member)| machines.insert(&member.machine))
            .map(|(rank, _)| rank)
            .collect();
        for (rank, member) in self.present().rev() {
            let verdict =
                Verdict { error: error.clone(), origin, speaks: speakers.contains(&rank) };
            let _ = member.outbox.send(FromHub::Verdict(verdict));
        }
    }
}
