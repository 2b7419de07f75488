//! Tells autoscalers which nodes have had no room for a while.
//!
//! They cannot foresee a refusal, and would evict users' pods from a node that they then cannot remove.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::writes;
use crate::{
    cache::{Revisions, Snapshot},
    collections::HashMap,
    k8s::{
        client::{ApiError, Client},
        objects::{Node, ObjectRef},
    },
    pdb::{admit::goes_without_waiting, coverage::Cluster, loss::Loss, room::Room},
    runtime::{
        driver::{Planner, Round},
        events::Event,
        scheduler::{Outcome, Policy, Scheduler, Turn},
    },
    timings::ASK_AGAIN,
};

/// A shorter wait is not worth two writes for each node.
const CLOSED_FOR: Duration = Duration::from_secs(30);
/// Nor is room that a waiting drain takes with its next attempt.
const OPEN_FOR: Duration = ASK_AGAIN;
/// The controller manager's default rate. A burst would slow kube-apiserver, and with it every admission.
const BETWEEN_WRITES: Duration = Duration::from_millis(50);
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
    /// By the pod's uid.
    scheduler: Scheduler<Box<str>>,
    /// By node.
    closed: HashMap<Box<str>, Closed>,
    last_write: Instant,
}

/// When a node was first and last seen without room.
struct Closed {
    first: Instant,
    last: Instant,
}

pub struct Job {
    pod: ObjectRef,
    is_closed: bool,
    not_before: Instant,
}

impl Planner for Hints {
    type Job = Job;
    type Done = ();

    const TICK: Duration = Duration::from_millis(500);
    const VISITS_EVERY_NODE: bool = true;

    fn revision(revisions: Revisions) -> u64 {
        revisions.pdbs + revisions.guard
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Job> {
        let mut round = Round::default();
        self.note_closed_nodes(snapshot, now);
        if !self.closed.is_empty() {
            round.run_again_at(now + RECHECK);
        }

        for (node, slot, pod) in snapshot.guard_pods().all() {
            let is_closed = self
                .closed
                .get(node)
                .is_some_and(|closed| closed.last >= closed.first + CLOSED_FOR);
            if !pod.is_live() || pod.has_hints == is_closed {
                continue;
            }
            match self
                .scheduler
                .try_to_start(pod.uid.clone(), &self.namespace, now)
            {
                Turn::Now => {
                    let pod = ObjectRef {
                        namespace: self.namespace.clone(),
                        name: slot.pod_name(node),
                        uid: pod.uid.to_string(),
                    };
                    self.last_write = now.max(self.last_write + BETWEEN_WRITES);
                    round.jobs.push(Job {
                        pod,
                        is_closed,
                        not_before: self.last_write,
                    });
                }
                later => round.wait_for(later),
            }
        }
        self.scheduler.forget_the_past(now);
        round
    }

    async fn send(client: &Client, job: &Job) -> Result<(), ApiError> {
        sleep_until(job.not_before).await;
        writes::set_hints(client, &job.pod, job.is_closed).await
    }

    fn record(&mut self, job: Job, result: Result<(), ApiError>, now: Instant) -> Option<Event> {
        let uid = job.pod.uid.into();
        match result {
            Ok(()) => self.scheduler.finish(&uid, Outcome::Void, None, now),
            Err(error) => {
                tracing::warn!(pod = job.pod.name, %error, "cannot change a guard pod's hints for autoscalers");
                self.scheduler
                    .finish(&uid, Outcome::Failure, error.retry_after, now)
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
            closed: HashMap::default(),
            last_write: Instant::now(),
        }
    }

    fn note_closed_nodes(&mut self, snapshot: Snapshot, now: Instant) {
        let (reservations, wall) = (snapshot.reservations(), snapshot.now());
        for coverage in snapshot.guarded() {
            let Some(count) = coverage.estimate(reservations, wall) else {
                continue;
            };
            let room = Room::of(&count);
            let closed = Loss::of_each_node(&count, wall)
                .filter(|loss| room.shortage(loss.node, loss.cost).is_some());
            for node in closed.filter_map(|loss| loss.node) {
                match self.closed.get_mut(node) {
                    Some(closed) => closed.last = now,
                    None => drop(self.closed.insert(
                        node.into(),
                        Closed {
                            first: now,
                            last: now,
                        },
                    )),
                }
            }
        }
        self.closed.retain(|node, closed| {
            // Karpenter would not even ask for a pod with its hint.
            let may_have_hints =
                |node: &Node| !node.is_being_removed() && !goes_without_waiting(node, reservations);
            now < closed.last + OPEN_FOR && snapshot.node(node).is_some_and(may_have_hints)
        });
    }
}
