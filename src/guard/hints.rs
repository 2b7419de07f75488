//! Tells autoscalers which nodes have had no room for a while.
//!
//! They cannot foresee a refusal, and would evict users' pods from a node that they then cannot remove.

use std::time::Duration;

use tokio::time::Instant;

use super::writes;
use crate::{
    cache::{Revisions, Snapshot},
    collections::HashMap,
    k8s::{
        client::{ApiError, Client},
        objects::ObjectRef,
    },
    pdb::{admit::goes_without_waiting, coverage::Cluster, loss::Loss, room::Room},
    runtime::{
        driver::{Planner, Round},
        events::Event,
        scheduler::{Outcome, Policy, Scheduler, Turn},
    },
};

/// A shorter wait is not worth two writes for each node.
const CLOSED_FOR: Duration = Duration::from_secs(30);
/// With two rounds a second, it writes at most 50 pods a second.
const POLICY: Policy = Policy {
    first_wait: Duration::from_secs(1),
    growth: 2.0,
    longest_wait: Duration::from_secs(60),
    in_flight: 25,
    in_flight_per_namespace: 25,
};
/// Time alone can give a node room.
const RECHECK: Duration = Duration::from_secs(2);

pub struct Hints {
    namespace: String,
    scheduler: Scheduler<ObjectRef>,
    /// By node.
    closed_since: HashMap<String, Instant>,
}

pub struct Job {
    pod: ObjectRef,
    is_closed: bool,
}

impl Planner for Hints {
    type Job = Job;
    type Done = ();

    const TICK: Duration = Duration::from_millis(500);

    fn revision(revisions: Revisions) -> u64 {
        revisions.pdbs + revisions.guard
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Job> {
        let mut round = Round::default();
        self.note_closed_nodes(snapshot, now);
        if !self.closed_since.is_empty() {
            round.run_again_at(now + RECHECK);
        }

        for (node, slot, pod) in snapshot.guard_pods().all() {
            let is_closed = self
                .closed_since
                .get(node)
                .is_some_and(|since| now >= *since + CLOSED_FOR);
            if !pod.is_live() || pod.has_hints == is_closed {
                continue;
            }
            let pod = ObjectRef {
                namespace: self.namespace.clone(),
                name: slot.pod_name(node),
                uid: pod.uid.to_string(),
            };
            match self
                .scheduler
                .try_to_start(pod.clone(), &self.namespace, now)
            {
                Turn::Now => round.jobs.push(Job { pod, is_closed }),
                later => round.wait_for(later),
            }
        }
        self.scheduler.forget_the_past(now);
        round
    }

    async fn send(client: &Client, job: &Job) -> Result<(), ApiError> {
        writes::set_hints(client, &job.pod, job.is_closed).await
    }

    fn record(&mut self, job: Job, result: Result<(), ApiError>, now: Instant) -> Option<Event> {
        match result {
            Ok(()) => self.scheduler.finish(&job.pod, Outcome::Void, None, now),
            Err(error) => {
                tracing::warn!(pod = job.pod.name, %error, "cannot change a guard pod's hints for autoscalers");
                self.scheduler
                    .finish(&job.pod, Outcome::Failure, error.retry_after, now)
            }
        };
        None
    }
}

impl Hints {
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            scheduler: Scheduler::new(POLICY),
            closed_since: HashMap::default(),
        }
    }

    fn note_closed_nodes(&mut self, snapshot: Snapshot, now: Instant) {
        let earlier = std::mem::take(&mut self.closed_since);
        let (reservations, wall) = (snapshot.reservations(), snapshot.now());
        for coverage in snapshot.guarded() {
            let Some(count) = coverage.estimate(reservations, wall) else {
                continue;
            };
            let room = Room::of(&count);
            let closed = Loss::of_each_node(&count, wall)
                .filter(|loss| room.shortage(loss.node, loss.cost).is_some());
            for node in closed.filter_map(|loss| snapshot.node(loss.node?)) {
                // Karpenter would not even ask for a pod with its hint.
                if !node.is_being_removed() && !goes_without_waiting(node, reservations) {
                    let name = &node.metadata.name;
                    self.closed_since
                        .insert(name.clone(), earlier.get(name).copied().unwrap_or(now));
                }
            }
        }
    }
}
