//! Keeps one guard pod on each node with a guarded pod, and ends the reservations of nodes that are back or gone.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tokio::time::Instant;

use super::{decision, writes};
use crate::{
    cache::{GuardPod, Revisions, Snapshot},
    k8s::{
        client::{ApiError, Client, Rewrite},
        objects::{ConfigMap, Meta, Node, Nodes, ObjectRef, Resource},
    },
    metrics::{METRICS, gauge_value},
    pdb::{
        coverage::Cluster,
        reservations::{self, Reservation, Reservations},
    },
    runtime::{
        driver::{Planner, Round},
        events::Event,
        scheduler::{Outcome, Policy, Scheduler, Turn},
    },
    timings::STALENESS_BOUND,
};

/// Writes started in one round, which makes 50 a second.
const BATCH: usize = 10;
const POLICY: Policy = Policy {
    first_wait: Duration::from_secs(1),
    growth: 2.0,
    longest_wait: Duration::from_secs(300),
    in_flight: 2 * BATCH,
    in_flight_per_namespace: BATCH,
};
/// What refuses one guard pod mostly refuses them all.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
enum Key {
    Node(String),
    Reservations,
}

/// What has become of a reserved node.
enum Fate {
    Out,
    Back,
    Deleted,
    /// No PDB is guarded any more.
    Unused,
}

#[derive(Debug)]
pub enum Job {
    Create {
        config_map: ObjectRef,
        node: ObjectRef,
        replaces_failed: bool,
    },
    Delete {
        namespace: String,
        node: String,
    },
    Release {
        read: Box<Meta>,
        kept: Reservations,
        back_in_service: Vec<String>,
    },
}

impl Job {
    fn key(&self) -> Key {
        match self {
            Self::Create { node, .. } => Key::Node(node.name.clone()),
            Self::Delete { node, .. } => Key::Node(node.clone()),
            Self::Release { .. } => Key::Reservations,
        }
    }

    /// Each has its own share of the writes in flight.
    fn share(&self) -> &'static str {
        if matches!(self, Self::Release { .. }) {
            "reservations"
        } else {
            "pods"
        }
    }
}

pub struct GuardKeeper {
    namespace: String,
    scheduler: Scheduler<Key>,
    /// The nodes on which the last guard pod failed or was refused. That has been reported.
    failing: HashSet<String>,
    /// Since when each reserved node has been deleted.
    deleted: HashMap<String, Instant>,
    /// The reservations that have been announced. Those at the start of a term are no news.
    announced: Option<Reservations>,
}

impl Planner for GuardKeeper {
    type Job = Job;
    type Done = Rewrite;

    const TICK: Duration = Duration::from_millis(200);

    fn revision(revisions: Revisions) -> u64 {
        revisions.links + revisions.guard
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Job> {
        let mut round = Round::default();
        let Some(nodes) = snapshot.nodes() else {
            return round;
        };
        let guarded = snapshot.guarded();
        let to_guard = decision::nodes_to_guard(&guarded);
        let stored = snapshot.guard_config_map();
        let reservations = stored.and_then(|stored| reservations::read(stored).ok());
        report(
            snapshot,
            nodes,
            &to_guard,
            reservations.as_ref().unwrap_or(&Reservations::new()),
        );

        self.failing.retain(|node| to_guard.contains(node.as_str()));
        if let Some((stored, reservations)) = stored.zip(reservations) {
            round.events = self.announce(&reservations);
            self.release(snapshot, stored, reservations, &to_guard, &mut round, now);
        }

        if snapshot.pods().has_unlisted_pdbs() {
            // A PDB whose pods are still being listed may need any guard pod.
            round.run_again_at(now + POLICY.first_wait);
        } else {
            for (name, _) in snapshot.guard_pods().all() {
                let is_needed = nodes.get(name).is_some_and(|node| {
                    to_guard.contains(name) || decision::expects_a_pod(&guarded, node)
                });
                if !is_needed {
                    let job = Job::Delete {
                        namespace: self.namespace.clone(),
                        node: name.into(),
                    };
                    self.offer(job, Turn::Now, &mut round, now);
                }
            }
        }
        for node in to_guard.iter().filter_map(|name| nodes.get(*name)) {
            self.keep_pod(snapshot, node, &mut round, now);
        }

        self.scheduler.forget_the_past(now);
        round
    }

    async fn send(client: &Client, job: &Job) -> Result<Rewrite, ApiError> {
        match job {
            Job::Create {
                config_map,
                node,
                replaces_failed,
            } => {
                if !is_in_service(client, &node.name).await? {
                    return Ok(Rewrite::Outdated);
                }
                if *replaces_failed {
                    writes::delete_pod(client, &config_map.namespace, &node.name).await?;
                }
                writes::create_pod(client, config_map, &node.name)
                    .await
                    .map(|()| Rewrite::Done)
            }
            Job::Delete { namespace, node } => writes::delete_pod(client, namespace, node)
                .await
                .map(|()| Rewrite::Done),
            Job::Release {
                read,
                kept,
                back_in_service,
            } => {
                for node in back_in_service {
                    if !is_in_service(client, node).await? {
                        return Ok(Rewrite::Outdated);
                    }
                }
                writes::store(client, read, kept).await
            }
        }
    }

    fn record(
        &mut self,
        job: Job,
        result: Result<Rewrite, ApiError>,
        now: Instant,
    ) -> Option<Event> {
        // A place that stays taken holds up drains, so a release has no back-off.
        let outcome = if matches!(job, Job::Release { .. }) {
            Outcome::Void
        } else {
            Outcome::of(&result)
        };
        let error = result.err();
        let pause = error.as_ref().and_then(|error| {
            error
                .retry_after
                .or(error.is_refusal().then_some(PAUSE_AFTER_REFUSAL))
        });
        self.scheduler.finish(&job.key(), outcome, pause, now);
        match (job, error) {
            (Job::Create { node, .. }, Some(error)) => {
                self.report_failure(node, &error.to_string())
            }
            _ => None,
        }
    }
}

/// By a live read: an eviction can arrive before our watch shows the cordon that came first.
async fn is_in_service(client: &Client, node: &str) -> Result<bool, ApiError> {
    Ok(client
        .get::<Node>(None, node)
        .await?
        .is_some_and(|node| node.is_in_service()))
}

fn report(
    snapshot: Snapshot,
    nodes: &Nodes,
    to_guard: &HashSet<&str>,
    reservations: &Reservations,
) {
    let is_guarded = |node: &str| {
        snapshot
            .guard_pods()
            .on(node)
            .is_some_and(|pod| !matches!(pod, GuardPod::Failed(_)))
    };
    let exposed = to_guard
        .iter()
        .filter(|node| nodes.contains_key(**node) && !reservations.contains_key(**node));
    let held = || {
        reservations
            .iter()
            .filter(|(node, _)| nodes.contains_key(*node))
    };

    METRICS.guard_pods.set(gauge_value(
        snapshot
            .guard_pods()
            .all()
            .filter(|(node, _)| is_guarded(node))
            .count(),
    ));
    METRICS.unguarded_nodes.set(gauge_value(
        exposed.filter(|node| !is_guarded(node)).count(),
    ));
    METRICS.reserved_nodes.set(gauge_value(held().count()));
    METRICS.oldest_reservation.set(
        held()
            .map(|(_, reservation)| reservation.since.as_second())
            .min()
            .unwrap_or(0),
    );
}

impl GuardKeeper {
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            scheduler: Scheduler::new(POLICY),
            failing: HashSet::new(),
            deleted: HashMap::new(),
            announced: None,
        }
    }

    /// Starts the job if its turn has come, and no sooner than `earliest`.
    fn offer(&mut self, job: Job, earliest: Turn, round: &mut Round<Job>, now: Instant) {
        let (key, share) = (job.key(), job.share());
        match earliest
            .max(self.scheduler.turn_of(&key, now))
            .max(self.scheduler.turn_in(share, now))
        {
            Turn::Now => {
                self.scheduler.start(key, share);
                round.jobs.push(job);
            }
            later => round.wait_for(later),
        }
    }

    fn keep_pod(&mut self, snapshot: Snapshot, node: &Node, round: &mut Round<Job>, now: Instant) {
        let name = &node.metadata.name;
        let pod = snapshot.guard_pods().on(name);
        match pod {
            Some(GuardPod::Starting) => return,
            Some(GuardPod::Running) => {
                self.failing.remove(name);
                return self.scheduler.forget(&Key::Node(name.clone()));
            }
            Some(GuardPod::Failed(words)) => round
                .events
                .extend(self.report_failure((&node.metadata).into(), words)),
            None => {}
        }

        // Deleting the guard pod is the way past the guard, so a node that is out of service gets no new one.
        if node.is_in_service()
            && let Some(stored) = snapshot.guard_config_map()
        {
            let job = Job::Create {
                config_map: (&stored.metadata).into(),
                node: (&node.metadata).into(),
                replaces_failed: pod.is_some(),
            };
            self.offer(
                job,
                Turn::at(snapshot.guard_pods().preempted_until(name), now),
                round,
                now,
            );
        }
    }

    fn report_failure(&mut self, node: ObjectRef, cause: &str) -> Option<Event> {
        let message = format!(
            "This node has no working guard pod, so it may be removed without waiting: {cause}"
        );
        self.failing
            .insert(node.name.clone())
            .then(|| Event::warning(Resource::NODES, node, "GuardPodFailed", message))
    }

    fn release(
        &mut self,
        snapshot: Snapshot,
        stored: &ConfigMap,
        reservations: Reservations,
        to_guard: &HashSet<&str>,
        round: &mut Round<Job>,
        now: Instant,
    ) {
        let before = reservations.len();
        let deleted_before = std::mem::take(&mut self.deleted);
        let mut kept = Reservations::new();
        let mut back_in_service = Vec::new();
        for (name, reservation) in reservations {
            match self.fate(snapshot, &name, &reservation, to_guard) {
                Fate::Unused => continue,
                Fate::Back if back_in_service.len() < BATCH => {
                    back_in_service.push(name);
                    continue;
                }
                Fate::Back | Fate::Out => {}
                Fate::Deleted => {
                    let since = deleted_before.get(&name).copied().unwrap_or(now);
                    self.deleted.insert(name.clone(), since);
                    // Until then, another replica may still have the node and its Ready pods.
                    if now >= since + STALENESS_BOUND {
                        continue;
                    }
                    round.run_again_at(since + STALENESS_BOUND);
                }
            }
            kept.insert(name, reservation);
        }
        if kept.len() < before {
            let job = Job::Release {
                read: stored.metadata.clone().into(),
                kept,
                back_in_service,
            };
            self.offer(job, Turn::Now, round, now);
        }
    }

    fn fate(
        &self,
        snapshot: Snapshot,
        name: &str,
        reservation: &Reservation,
        to_guard: &HashSet<&str>,
    ) -> Fate {
        if !snapshot.has_guard_annotations() {
            return Fate::Unused;
        }
        // The new guard pod comes first, so that the next drain meets either that or the reservation.
        let awaits_pod = to_guard.contains(name)
            && snapshot.guard_pods().on(name).is_none()
            && !self.failing.contains(name);
        match snapshot.nodes().and_then(|nodes| nodes.get(name)) {
            Some(node) if node.metadata.uid != reservation.uid => Fate::Deleted,
            Some(node) if node.is_in_service() && !awaits_pod => Fate::Back,
            Some(_) => Fate::Out,
            None => Fate::Deleted,
        }
    }

    fn announce(&mut self, current: &Reservations) -> Vec<Event> {
        let Some(earlier) = self.announced.replace(current.clone()) else {
            return Vec::new();
        };
        let news =
            |of: &Reservations, except: &Reservations, reason, message: &str| {
                let changed = of.iter().filter(|(name, _)| !except.contains_key(*name));
                let node = |(name, reservation): (&String, &Reservation)| ObjectRef {
                    namespace: String::new(),
                    name: name.clone(),
                    uid: reservation.uid.clone(),
                };
                Vec::from_iter(changed.map(|entry| {
                    Event::normal(Resource::NODES, node(entry), reason, message.into())
                }))
            };
        let mut events = news(
            current,
            &earlier,
            "NodeReserved",
            "Its drain was admitted, so its guarded pods count as down",
        );
        events.extend(news(
            &earlier,
            current,
            "ReservationEnded",
            "It is back in service or deleted, or no PDB is guarded",
        ));
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::fixture::Fixture;

    fn kinds(round: &Round<Job>) -> Vec<&'static str> {
        let kind = |job: &Job| match job {
            Job::Create { .. } => "create",
            Job::Delete { .. } => "delete",
            Job::Release { .. } => "release",
        };
        round.jobs.iter().map(kind).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_reservation_ends_only_after_its_node_is_back_with_a_guard_pod() {
        let mut cluster = Fixture::guarded(1, None);
        let plan = |cluster: &Fixture| {
            kinds(&GuardKeeper::new("own").plan(cluster.snapshot(), Instant::now()))
        };
        cluster.reserve(&["node-0"]);
        cluster.cordon("node-0", true);
        assert_eq!(plan(&cluster), [""; 0]);
        cluster.cordon("node-0", false);
        assert_eq!(plan(&cluster), ["create"]);
        cluster.put_guard_pod("node-0", "Pending");
        assert_eq!(plan(&cluster), ["release"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_deleted_node_stays_reserved_until_every_replica_knows() {
        let mut cluster = Fixture::guarded(1, None);
        cluster.reserve(&["node-0"]);
        cluster.delete_node("node-0");
        let (mut keeper, now) = (GuardKeeper::new("own"), Instant::now());
        let first = keeper.plan(cluster.snapshot(), now);
        assert_eq!(
            (first.jobs.len(), first.alarm),
            (0, Some(now + STALENESS_BOUND))
        );
        assert_eq!(
            kinds(&keeper.plan(cluster.snapshot(), now + STALENESS_BOUND)),
            ["release"]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn pods_are_made_in_batches_and_a_full_node_is_tried_ever_more_slowly() {
        let mut cluster = Fixture::guarded(50, None);
        cluster.reserve(&[]);
        assert_eq!(
            GuardKeeper::new("own")
                .plan(cluster.snapshot(), Instant::now())
                .jobs
                .len(),
            BATCH
        );

        for at in 0..50 {
            cluster.put_guard_pod(
                &format!("node-{at}"),
                if at == 0 { "Failed" } else { "Running" },
            );
        }
        let mut keeper = GuardKeeper::new("own");
        let (mut tries, mut events) = (0, 0);
        for now in (0..600).map(|second| Instant::now() + Duration::from_secs(second)) {
            let round = keeper.plan(cluster.snapshot(), now);
            (tries, events) = (tries + round.jobs.len(), events + round.events.len());
            for job in round.jobs {
                keeper.record(job, Ok(Rewrite::Done), now);
            }
        }
        assert_eq!((tries, events), (10, 1));
    }
}
