//! Ends the reservations of nodes that are back or replaced, and drops the other entries when they have served.
//!
//! Only a node's own state ends its reservation, and never that of a PDB.

use std::time::Duration;

use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use tokio::time::Instant;
use tracing::warn;

use super::{
    proof::{Evidence, Return, Verdict},
    update::{Fate, Update, can_serve},
};
use crate::{
    cache::{ReservationStore, Revisions, Snapshot, guard_pods::Slot},
    collections::{HashMap, HashSet},
    k8s::{
        client::{ApiError, Client},
        objects::{Node, ObjectRef, Resource},
    },
    names,
    pdb::{
        coverage::{Cluster, Coverage},
        guard_settings::DEFAULT_REPLACEMENT_TIMEOUT,
        reservations::{Reservation, Reservations},
    },
    runtime::{
        driver::{Planner, Round},
        events::Event,
    },
    timings::STALENESS_BOUND,
};

/// The most requests of each kind in one round.
const BATCH: usize = 20;
/// While anything is stored, since time alone can end it.
const RECHECK: Duration = Duration::from_secs(1);

pub struct Releaser {
    store: ReservationStore,
    returns: HashMap<Stay, Return>,
    /// Those with a read or a deletion in flight.
    busy: HashSet<Stay>,
    /// `None` while an update is in flight.
    next_update: Option<Instant>,
}

/// A node on one boot, under one admission of its drain.
#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Stay {
    node: String,
    admitted_at: Timestamp,
    boot_id: String,
}

pub enum Job {
    FindLease(Stay),
    DeleteGuardPod(Stay, ObjectRef),
    Update(ReservationStore, Update),
}

impl Planner for Releaser {
    type Job = Job;
    /// Whether a Lease was found.
    type Done = bool;

    const TICK: Duration = Duration::from_millis(200);

    fn revision(revisions: Revisions) -> u64 {
        revisions.guard
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Job> {
        let wall = snapshot.now();
        let mut round = Round::default();
        let mut earlier_returns = std::mem::take(&mut self.returns);
        let stored = snapshot.reservations();
        if stored == Reservations::NONE {
            return round;
        }
        round.run_again_at(now + RECHECK);

        let guarded = snapshot.guarded();
        let mut update = Update::default();
        let mut deleted = Vec::new();
        for (name, reservation) in &stored.nodes {
            let Some(node) = snapshot
                .node(name)
                .filter(|node| node.metadata.uid == reservation.uid)
            else {
                deleted.push((name, reservation));
                continue;
            };
            if !can_serve(node) {
                continue;
            }
            let stay = Stay {
                node: name.clone(),
                admitted_at: reservation.admitted_at,
                boot_id: node.boot_id().into(),
            };
            let evidence = evidence(snapshot, &guarded, node, reservation);
            let mut back = earlier_returns
                .remove(&stay)
                .unwrap_or_else(|| Return::new(&evidence, now));
            back.advance(&evidence, now);
            let job = match back.verdict(&evidence, now) {
                Verdict::Back => {
                    update.nodes.push((
                        name.clone(),
                        reservation.clone(),
                        Fate::Back(stay.boot_id.clone()),
                    ));
                    None
                }
                Verdict::Renew(uid) => guard_pod(snapshot, name, &uid)
                    .map(|pod| Job::DeleteGuardPod(stay.clone(), pod)),
                Verdict::NotYet if back.has_lease.is_none() => Some(Job::FindLease(stay.clone())),
                Verdict::NotYet => None,
            };
            if let Some(job) = job
                && self.busy.len() < BATCH
                && !self.busy.contains(&stay)
            {
                self.busy.insert(stay.clone());
                round.jobs.push(job);
            }
            self.returns.insert(stay, back);
        }
        update
            .nodes
            .extend(fates_of_deleted(snapshot, &guarded, deleted, wall));
        update.nodes.truncate(BATCH);

        for (name, wait) in &stored.waits {
            let node = snapshot
                .node(name)
                .filter(|node| node.metadata.uid == wait.uid);
            if node.is_none_or(Node::is_in_service) {
                update.ended_waits.push(name.clone());
            }
        }
        let mut due = stored.clone();
        update.apply(&mut due, wall);
        if due != *stored && self.next_update.is_some_and(|next| next <= now) {
            self.next_update = None;
            round.jobs.push(Job::Update(self.store.clone(), update));
        }
        round
    }

    async fn send(client: &Client, job: &Job) -> Result<bool, ApiError> {
        match job {
            Job::FindLease(stay) => Ok(client
                .get::<Lease>(Some(names::NODE_LEASES), &stay.node)
                .await?
                .is_some()),
            Job::DeleteGuardPod(_, pod) => client
                .delete_exactly(Resource::PODS, pod)
                .await
                .map(|()| false),
            Job::Update(store, update) => update.send(client, store).await.map(|()| false),
        }
    }

    fn record(&mut self, job: Job, outcome: Result<bool, ApiError>, now: Instant) -> Option<Event> {
        if let Err(error) = &outcome {
            warn!(%error, "cannot end reservations now");
        }
        match job {
            Job::FindLease(stay) => {
                self.busy.remove(&stay);
                if let Some(back) = self.returns.get_mut(&stay) {
                    back.has_lease = outcome.ok();
                }
            }
            Job::DeleteGuardPod(stay, _) => {
                self.busy.remove(&stay);
            }
            Job::Update(..) => {
                self.next_update = Some(if outcome.is_ok() { now } else { now + RECHECK })
            }
        }
        None
    }
}

impl Releaser {
    pub fn new(store: &ReservationStore) -> Self {
        Self {
            store: store.clone(),
            returns: HashMap::default(),
            busy: HashSet::default(),
            next_update: Some(Instant::now()),
        }
    }
}

fn evidence<'a>(
    snapshot: Snapshot<'a>,
    guarded: &[Coverage],
    node: &'a Node,
    reservation: &Reservation,
) -> Evidence<'a> {
    let name = &node.metadata.name;
    let has_rebooted = !reservation.boot_id.is_empty() && node.boot_id() != reservation.boot_id;
    let mut guarded_pods = guarded.iter().flat_map(|coverage| coverage.pods_on(name));
    Evidence {
        guard_pods: snapshot.guard_pods().on(name).collect(),
        needs_guard_pod: guarded.iter().any(|coverage| coverage.concerns(node)),
        has_reported_a_reboot: has_rebooted
            && guarded_pods.all(|pod| !pod.is_healthy() || pod.since > reservation.admitted_at),
    }
}

fn guard_pod(snapshot: Snapshot, node: &str, uid: &str) -> Option<ObjectRef> {
    let has_it = |slot: &Slot| {
        snapshot
            .guard_pods()
            .get(node, *slot)
            .is_some_and(|pod| *pod.uid == *uid)
    };
    Some(ObjectRef {
        namespace: snapshot.guard_config_map()?.metadata.namespace.clone(),
        name: Slot::BOTH.into_iter().find(has_it)?.pod_name(node),
        uid: uid.into(),
    })
}

fn fates_of_deleted(
    snapshot: Snapshot,
    guarded: &[Coverage],
    deleted: Vec<(&String, &Reservation)>,
    now: Timestamp,
) -> Vec<(String, Reservation, Fate)> {
    if deleted.is_empty() {
        return Vec::new();
    }
    let counts = Vec::from_iter(
        guarded
            .iter()
            .filter_map(|coverage| coverage.estimate(snapshot.reservations(), now)),
    );
    let with_a_place: HashSet<_> = counts
        .iter()
        .flat_map(|count| count.reserved_nodes())
        .collect();
    let counted: HashSet<_> = counts
        .iter()
        .flat_map(|count| &count.sizes)
        .map(|(daemonset, _)| daemonset.metadata.key())
        .collect();
    let lacks_its_pdb = |daemonset: &String| {
        let exists = daemonset
            .split_once('/')
            .is_some_and(|(namespace, name)| snapshot.daemonsets().get(namespace, name).is_some());
        exists && !counted.contains(daemonset)
    };

    let mut fates = Vec::new();
    for (name, reservation) in deleted {
        let Some(deleted_at) = reservation.deleted_at else {
            fates.push((name.clone(), reservation.clone(), Fate::Deleted));
            continue;
        };
        let gone_for = now.duration_since(deleted_at);
        // Another replica may still have the node and its Ready pods.
        let is_news = gone_for.unsigned_abs() < STALENESS_BOUND;
        let awaits_pdb = gone_for < DEFAULT_REPLACEMENT_TIMEOUT
            && reservation.place.counts.keys().any(lacks_its_pdb);
        if !is_news && !awaits_pdb && !with_a_place.contains(name.as_str()) {
            fates.push((name.clone(), reservation.clone(), Fate::Replaced));
        }
    }
    fates
}
