//! Steps each reserved node's state, and drops the other entries when they have served.
//!
//! Only a node's own state ends its reservation, and never that of a PDB.

use std::time::Duration;

use futures::future::try_join_all;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::Instant;
use tracing::warn;

use super::nodes;
use crate::{
    cache::{ReservationStore, Revisions, Snapshot, barrier::Barrier, guard_pods::Phase},
    collections::HashSet,
    k8s::{
        client::{ApiError, Client},
        objects::Node,
    },
    names,
    pdb::{
        coverage::{Cluster, Coverage},
        missing,
        node_state::{InService, NodeState, Observed},
        reservations::{Reservation, Reservations},
        stored::Claim,
        turns,
    },
    runtime::{
        driver::{Planner, Round},
        events::Event,
    },
    timings::{GUARD_DEADLINE, POD_ENTRY_LIFETIME, WAIT_LIFETIME, WAIT_LIFETIME_IN_SERVICE},
};

/// The most nodes in one round.
const BATCH: usize = 20;
/// While time alone can change an entry.
const RECHECK: Duration = Duration::from_secs(1);
/// Between two looks at the pools' sizes and the zones' turns, each of which takes a count.
const CENSUS: Duration = Duration::from_secs(5);

pub struct Releaser {
    barrier: Barrier,
    store: ReservationStore,
    /// The uids of the reserved nodes that are known to have a Lease.
    with_lease: HashSet<String>,
    /// `None` while an update is in flight.
    next_update: Option<Instant>,
    next_census: Instant,
}

pub struct Update {
    barrier: Barrier,
    store: ReservationStore,
    /// By uid, each with the reservation that is due for a step.
    nodes: Vec<(String, Reservation)>,
}

/// A reserved node as it was just read. An eviction can arrive before our watch shows the node, or its cordon.
struct Live<'a> {
    uid: &'a str,
    node: Option<Node>,
    has_lease: bool,
}

pub struct Done {
    with_lease: Vec<String>,
    has_changed: bool,
}

impl Releaser {
    pub fn new(barrier: &Barrier, store: &ReservationStore) -> Self {
        Self {
            barrier: barrier.clone(),
            store: store.clone(),
            with_lease: HashSet::default(),
            next_update: Some(Instant::now()),
            next_census: Instant::now(),
        }
    }
}

impl Planner for Releaser {
    type Job = Update;
    type Done = Done;

    const TICK: Duration = Duration::from_millis(200);

    fn revision(revisions: Revisions) -> u64 {
        revisions.guard + revisions.links
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Update> {
        let mut round = Round::default();
        let stored = snapshot.reservations();
        let step = Step::new(&snapshot, stored);
        self.with_lease.retain(|uid| stored.nodes.contains_key(uid));
        let is_due = |(uid, reservation): &(&String, &Reservation)| {
            let node = snapshot.node_with(&reservation.name, uid);
            step.next(reservation, node, self.with_lease.contains(*uid))
                .as_ref()
                != Some(reservation)
        };
        let nodes = Vec::from_iter(
            stored
                .nodes
                .iter()
                .filter(is_due)
                .take(BATCH)
                .map(|(uid, reservation)| (uid.clone(), reservation.clone())),
        );
        let mut tidied = step.tidied();
        if now >= self.next_census {
            self.next_census = now + CENSUS;
            step.take_census(&mut tidied);
        }
        let has_work = !nodes.is_empty() || tidied != *stored;

        if !step.guarded.is_empty() || !stored.sizes.is_empty() {
            round.run_again_at(self.next_census);
        }
        if has_work || stored.times().next().is_some() {
            round.run_again_at(now + RECHECK);
        }
        if has_work
            && snapshot.guard_config_map().is_some()
            && self.next_update.is_some_and(|next| next <= now)
        {
            self.next_update = None;
            round.jobs.push(Update {
                barrier: self.barrier.clone(),
                store: self.store.clone(),
                nodes,
            });
        }
        round
    }

    async fn send(client: &Client, update: &Update) -> Result<Done, ApiError> {
        // A kube-apiserver that lags leaves a cache looking fresh, and what is released lets something through.
        update
            .barrier
            .pass()
            .await
            .map_err(|unproven| ApiError::without_answer(&unproven.cause))?;
        let live = try_join_all(
            update
                .nodes
                .iter()
                .map(|(uid, reservation)| read(client, uid, &reservation.name)),
        )
        .await?;
        let change = |snapshot: Snapshot, stored: &Reservations| {
            let step = Step::new(&snapshot, stored);
            let mut changed = step.tidied();
            step.take_census(&mut changed);
            for (
                (uid, planned_for),
                Live {
                    node, has_lease, ..
                },
            ) in update.nodes.iter().zip(&live)
            {
                if stored.nodes.get(uid) == Some(planned_for) {
                    changed.nodes.remove(uid);
                    changed.nodes.extend(
                        step.next(planned_for, node.as_ref(), *has_lease)
                            .map(|next| (uid.clone(), next)),
                    );
                }
            }
            let has_changed = changed != *stored;
            (Some((changed, Claim::Release)), has_changed)
        };
        let has_changed = update
            .store
            .transact(Instant::now() + GUARD_DEADLINE, change)
            .await;
        Ok(Done {
            has_changed: has_changed.map_err(|cause| ApiError::without_answer(&cause))?,
            with_lease: live
                .iter()
                .filter(|live| live.has_lease)
                .map(|live| live.uid.into())
                .collect(),
        })
    }

    fn record(
        &mut self,
        _: Update,
        outcome: Result<Done, ApiError>,
        now: Instant,
    ) -> Option<Event> {
        self.next_update = Some(now + RECHECK);
        match outcome {
            Ok(Done {
                with_lease,
                has_changed,
            }) => {
                self.with_lease.extend(with_lease);
                if has_changed {
                    self.next_update = Some(now);
                }
            }
            Err(error) => warn!(%error, "cannot end reservations now"),
        }
        None
    }
}

async fn read<'a>(client: &Client, uid: &'a str, name: &str) -> Result<Live<'a>, ApiError> {
    let lease = client.get::<Lease>(Some(names::NODE_LEASES), name).await?;
    let node = client.get::<Node>(None, name).await?;
    Ok(Live {
        uid,
        node: node.filter(|node| node.metadata.uid == uid),
        has_lease: lease.is_some(),
    })
}

/// One look at the cluster.
struct Step<'a> {
    snapshot: &'a Snapshot<'a>,
    stored: &'a Reservations,
    guarded: Vec<Coverage<'a>>,
    /// The deleted nodes that a PDB counts as down, or may once it can be counted.
    replacing: Vec<&'a Reservation>,
}

impl<'a> Step<'a> {
    fn new(snapshot: &'a Snapshot<'a>, stored: &'a Reservations) -> Self {
        let guarded = snapshot.guarded();
        let deleted = Vec::from_iter(
            stored
                .nodes
                .values()
                .filter(|node| matches!(node.state, NodeState::AwaitingReplacement { .. })),
        );
        let mut replacing = Vec::new();
        for coverage in guarded.iter().filter(|_| !deleted.is_empty()) {
            let has_counted = |node: &&Reservation| {
                coverage
                    .known_daemonsets()
                    .any(|daemonset| node.node.sizes.contains_key(&daemonset.metadata.key()))
            };
            match coverage.estimate(stored, snapshot.now()) {
                Some(count) => {
                    replacing.extend(count.reserved_nodes().into_iter().chain(count.predecessors))
                }
                None => replacing.extend(deleted.iter().copied().filter(has_counted)),
            }
        }
        Self {
            snapshot,
            stored,
            guarded,
            replacing,
        }
    }

    /// `None` ends it.
    fn next(
        &self,
        reservation: &Reservation,
        node: Option<&Node>,
        has_lease: bool,
    ) -> Option<Reservation> {
        let now = self.snapshot.now();
        let observed = match node {
            None => Observed::Deleted {
                keeps_its_place: self.keeps_its_place(reservation),
            },
            Some(node) if !node.is_in_service() || node.is_dead() => Observed::OutOfService,
            Some(node) => Observed::InService(self.in_service(reservation, node, has_lease)),
        };
        let age = self
            .snapshot
            .age(reservation.state.since().unwrap_or(now), now);
        let mut next = Reservation {
            state: reservation.state.next(observed, age, now)?,
            ..reservation.clone()
        };
        if let (Observed::InService(_), Some(node)) = (observed, node) {
            next.boot_id = node.boot_id().into();
        }
        Some(next)
    }

    fn keeps_its_place(&self, reservation: &Reservation) -> bool {
        self.replacing.contains(&reservation)
            || reservation
                .node
                .sizes
                .keys()
                .any(|daemonset| missing::awaits(self.snapshot, self.stored, daemonset))
    }

    fn in_service(&self, reservation: &Reservation, node: &Node, has_lease: bool) -> InService {
        let name = &node.metadata.name;
        let admitted_at = self
            .snapshot
            .first_seen(reservation.admitted_at)
            .unwrap_or(self.snapshot.now());
        let mut guarded_pods = self
            .guarded
            .iter()
            .flat_map(|coverage| coverage.pods_on(name));
        let guard_pods = || self.snapshot.guard_pods().on(name);
        InService {
            has_rebooted: reservation.has_rebooted(node),
            has_reported_its_pods: guarded_pods
                .all(|pod| !pod.is_healthy() || !pod.is_older_than_seen && pod.since > admitted_at),
            has_lease,
            needs_guard_pod: self.guarded.iter().any(|coverage| coverage.concerns(node)),
            has_live_guard_pod: self.snapshot.has_live_guard_pod(name),
            has_running_guard_pod: guard_pods().any(|pod| pod.phase == Phase::Running),
            proof: guard_pods()
                .filter(|pod| pod.holds_its_node() && pod.is_reported)
                .find_map(|pod| pod.settled_at),
        }
    }

    /// Notes the pools' sizes, and each PDB's last turn before the reservations that show it end.
    fn take_census(&self, changed: &mut Reservations) {
        let (mut sizes, now) = (Vec::new(), self.snapshot.now());
        for count in self
            .guarded
            .iter()
            .filter_map(|coverage| coverage.estimate(self.stored, now))
        {
            sizes.extend(count.sizes());
            if let Some(entry) = changed.pdbs.get_mut(&count.pdb.metadata.key()) {
                entry.last_turn = turns::last(&count, now);
            }
        }
        // A lost node would make its pools look smaller until it is recorded.
        if nodes::lost(&self.guarded, self.stored).is_empty() {
            changed.set_sizes(sizes);
        }
    }

    /// Without the pods and waits that are over, and with today's guarded PDBs.
    fn tidied(&self) -> Reservations {
        let (snapshot, mut tidied) = (self.snapshot, self.stored.clone());
        let age = |stored| snapshot.age(stored, snapshot.now()).unsigned_abs();
        tidied
            .pods
            .retain(|_, pod| age(pod.since) < POD_ENTRY_LIFETIME);
        tidied.waits.retain(|node, wait| {
            let lifetime = if wait.is_in_service {
                WAIT_LIFETIME_IN_SERVICE
            } else {
                WAIT_LIFETIME
            };
            // An uncordon ends a drain.
            age(wait.asked_at) < lifetime
                && snapshot
                    .node(node)
                    .is_some_and(|node| wait.is_in_service || !node.is_in_service())
        });
        missing::update(
            snapshot,
            &self.guarded,
            &mut tidied,
            snapshot.known_until(),
            snapshot.now(),
        );
        tidied
    }
}
