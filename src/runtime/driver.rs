//! The loop that every planner runs in: plan a round, send its writes, record each outcome, and sleep until there is news.

use std::{convert::Infallible, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    task::{JoinSet, yield_now},
    time::{Instant, sleep_until},
};

use super::{events::Event, scheduler::Turn};
use crate::{
    cache::{Caches, ChangedPdbs, Revisions, Snapshot, State},
    k8s::client::{ApiError, Client},
    tasks::{earliest, sleep_until_or_forever},
};

/// At 5,000 nodes it comes to a second.
const REST_FOR_EACH_NODE: Duration = Duration::from_micros(200);

/// Decides what to write. Only [`Planner::send`] does I/O.
pub trait Planner {
    type Job;
    type Done;

    /// The shortest time between two rounds.
    const TICK: Duration;
    /// Whether each round visits every node. After one that found nothing to do, a large cluster then waits longer.
    const VISITS_EVERY_NODE: bool = false;

    /// A new round is due when this changes.
    fn revision(revisions: Revisions) -> u64;

    /// For the one planner that follows single PDBs.
    fn take_changes(&mut self, _take: impl FnOnce() -> ChangedPdbs) {}

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Self::Job>;

    async fn send(client: &Client, job: &Self::Job) -> Result<Self::Done, ApiError>;

    fn record(
        &mut self,
        job: Self::Job,
        outcome: Result<Self::Done, ApiError>,
        now: Instant,
    ) -> Option<Event>;
}

pub struct Round<Job> {
    pub jobs: Vec<Job>,
    pub events: Vec<Event>,
    /// When to plan again, even if nothing changes.
    pub alarm: Option<Instant>,
    /// The next round follows as soon as requests have had their turn.
    pub has_backlog: bool,
}

impl<Job> Default for Round<Job> {
    fn default() -> Self {
        Self {
            jobs: Vec::new(),
            events: Vec::new(),
            alarm: None,
            has_backlog: false,
        }
    }
}

impl<Job> Round<Job> {
    pub fn run_again_at(&mut self, moment: Instant) {
        self.alarm = earliest(self.alarm, Some(moment));
    }

    pub fn wait_for(&mut self, turn: Turn) {
        if let Turn::At(moment) = turn {
            self.run_again_at(moment);
        }
    }
}

pub async fn drive<P: Planner>(mut planner: P, client: &Client, state: &State) -> Infallible {
    let mut writes = FuturesUnordered::new();
    let mut events = JoinSet::new();
    loop {
        let now = Instant::now();
        let revision = P::revision(state.read(|caches| caches.revisions()));
        planner.take_changes(|| state.take_changed_pdbs());
        // While a cache is stale nothing is planned. Its recovery counts as a change of everything.
        let mut round = state
            .decide(|snapshot| planner.plan(snapshot, now))
            .unwrap_or_default();
        let nodes = state.read(Caches::node_count).try_into().unwrap_or(0);
        let may_rest = P::VISITS_EVERY_NODE && round.jobs.is_empty();
        let tick = if may_rest {
            P::TICK.max(REST_FOR_EACH_NODE * nodes)
        } else {
            P::TICK
        };
        writes.extend(
            round
                .jobs
                .drain(..)
                .map(|job| async move { (P::send(client, &job).await, job) }),
        );

        loop {
            for event in round.events.drain(..) {
                events.spawn(event.publish(client.clone()));
            }
            while events.try_join_next().is_some() {}

            let next_round = async {
                if round.has_backlog {
                    return yield_now().await;
                }
                sleep_until(now + tick).await;
                tokio::select! {
                    biased;
                    () = state.until(|caches| P::revision(caches.revisions()) != revision) => {}
                    () = sleep_until_or_forever(round.alarm) => {}
                }
            };
            let (outcome, job) = tokio::select! {
                biased;
                Some(finished) = writes.next() => finished,
                () = next_round => break,
            };
            round
                .events
                .extend(planner.record(job, outcome, Instant::now()));
            round.alarm = Some(now);
        }
    }
}
