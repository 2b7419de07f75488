//! Decides the eviction of a guard pod, and reserves its node. [`super::decision`] has the rule.
//!
//! It goes by the pod's name, so a drain that has listed a pod stays held while that pod is replaced. In any doubt it
//! answers 429, which every drainer retries.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use serde::Deserialize;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::{
    decision::{self, Decision},
    other_pods::{self, Evictable},
    waits::WaitRecorder,
};
use crate::{
    cache::{ReservationStore, Snapshot, State, failed_call, guard_pods, scales},
    collections::HashMap,
    k8s::{
        client::{ApiError, Client, Query, Rewrite, pace::Pace},
        objects::{Node, OwnerReference, Pod},
    },
    metrics::METRICS,
    pdb::{
        coverage::{Cluster, Coverage, Workloads},
        owner_references,
        reservations::{MOST_RESERVATIONS, Place, Reservations},
    },
    runtime::admission::{Response, Webhook},
    text::object_name,
    timings::GUARD_DEADLINE,
};

/// A refusal that has cost requests is repeated for this long without any.
const REPEAT_REFUSAL: Duration = Duration::from_secs(1);
/// A drain evicts all pods at once. After this time, the others have mostly begun to terminate.
const HEAD_START: Duration = Duration::from_millis(300);

pub struct GuardWebhook {
    client: Client,
    state: State,
    store: ReservationStore,
    waits: WaitRecorder,
    /// Of the reads that it causes.
    pace: Pace,
    evictable: Mutex<Evictable>,
    /// By node, each with its time.
    recent_refusals: Mutex<HashMap<String, (Instant, Refused)>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EvictionReview {
    name: String,
    namespace: String,
    dry_run: bool,
    object: Eviction,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Eviction {
    delete_options: DeleteOptions,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeleteOptions {
    dry_run: Vec<String>,
}

#[derive(Clone)]
enum Refused {
    NoRoom(String),
    Doubt(String),
}

impl From<ApiError> for Refused {
    fn from(error: ApiError) -> Self {
        Self::Doubt(failed_call(error))
    }
}

fn doubt(cause: &str) -> Refused {
    Refused::Doubt(cause.into())
}

/// One attempt to drain a node.
struct Drain {
    node: String,
    is_dry_run: bool,
    deadline: Instant,
}

enum Next {
    Reserve(Place),
    /// Nothing guards the node.
    Pass,
    /// The scales of these controllers, in this namespace.
    Read(String, Vec<OwnerReference>),
}

impl Webhook for GuardWebhook {
    type Request = EvictionReview;

    const TIME_LIMIT: Duration = GUARD_DEADLINE;

    async fn review(&self, review: EvictionReview, deadline: Instant) -> Response {
        // A webhook that is left from an install with the guard must stop no drain.
        if !self.state.read(|caches| caches.install().guard_drains) {
            return Response::Admit;
        }
        match self.admit(&review, deadline).await {
            Ok(()) => {
                METRICS.guard_decisions.admitted.inc();
                Response::Admit
            }
            Err(Refused::NoRoom(message)) => {
                METRICS.guard_decisions.no_room.inc();
                Response::TryLater(message)
            }
            Err(Refused::Doubt(cause)) => self.in_doubt(&cause),
        }
    }

    fn in_doubt(&self, cause: &str) -> Response {
        METRICS.guard_decisions.in_doubt.inc();
        Response::TryLater(format!(
            "daemonset-scale cannot decide this drain now, because {cause}. It may violate a disruption budget."
        ))
    }
}

impl GuardWebhook {
    pub fn new(client: &Client, state: &State, store: &ReservationStore) -> Self {
        Self {
            client: client.clone(),
            state: state.clone(),
            store: store.clone(),
            waits: WaitRecorder::new(store),
            pace: Pace::after_burst_of(500),
            evictable: Mutex::default(),
            recent_refusals: Mutex::default(),
        }
    }

    async fn admit(&self, review: &EvictionReview, deadline: Instant) -> Result<(), Refused> {
        let is_ours = self
            .state
            .read(|caches| review.namespace == caches.install().namespace);
        if !is_ours || object_name(&review.name).is_err() {
            return Ok(());
        }
        let node = self.with_snapshot(|snapshot| {
            Ok(snapshot
                .nodes()
                .and_then(|nodes| guard_pods::node_named_by(&review.name, nodes))
                .map(String::from))
        })?;
        let Some(node) = node else {
            return Ok(());
        };
        let is_dry_run = review.dry_run || !review.object.delete_options.dry_run.is_empty();
        let drain = Drain {
            node,
            is_dry_run,
            deadline,
        };

        // Waiting drains ask again and again. Refusing is safe on old news, so it costs no request.
        self.with_snapshot(|snapshot| match snapshot.node(&drain.node) {
            Some(node) => self
                .decide(
                    snapshot,
                    &drain,
                    node,
                    snapshot.reservations(),
                    &Workloads::default(),
                )
                .map(drop),
            None => Ok(()),
        })?;
        if is_dry_run {
            return self.reserve(&drain).await;
        }
        let recent_refusals = || {
            self.recent_refusals
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        recent_refusals().retain(|_, (at, _)| at.elapsed() < REPEAT_REFUSAL);
        if let Some((_, refused)) = recent_refusals().get(&drain.node) {
            return Err(refused.clone());
        }
        let outcome = self.reserve(&drain).await;
        if let Err(refused) = &outcome {
            recent_refusals().insert(drain.node, (Instant::now(), refused.clone()));
        }
        outcome
    }

    /// Decides on live reads of the node, its pods and the reservations.
    async fn reserve(&self, drain: &Drain) -> Result<(), Refused> {
        self.await_turn(1, drain).await?;
        let read_node = async { Ok(self.client.get::<Node>(None, &drain.node).await?) };
        let (Some(node), mut pods) = tokio::try_join!(read_node, self.read_pods(drain))? else {
            return Ok(());
        };
        if self.ensure_others_have_left(drain, &node, &pods).is_err() {
            sleep(HEAD_START).await;
            pods = self.read_pods(drain).await?;
            self.ensure_others_have_left(drain, &node, &pods)?;
        }

        let mut workloads = Workloads::default();
        loop {
            let mut draft = self
                .store
                .open(drain.deadline)
                .await
                .map_err(Refused::Doubt)?;
            let reservations = &mut draft.reservations;
            let decided = self.with_snapshot(|snapshot| {
                if is_behind(snapshot, &node, &pods) {
                    return Err(doubt("its cache has not caught up with this node"));
                }
                self.decide(snapshot, drain, &node, reservations, &workloads)
            })?;
            match decided {
                Next::Pass => return Ok(()),
                Next::Reserve(place) => reservations.reserve(&node, place, self.state.now()),
                Next::Read(namespace, controllers) => {
                    drop(draft);
                    self.await_turn(scales::requests(&controllers), drain)
                        .await?;
                    workloads.extend(scales::read(&self.client, &namespace, controllers).await?);
                    continue;
                }
            }
            if reservations.nodes.len() > MOST_RESERVATIONS {
                return Err(Refused::Doubt(format!(
                    "{MOST_RESERVATIONS} nodes are reserved already, which is its limit"
                )));
            }
            if drain.is_dry_run {
                return Ok(());
            }
            if draft.commit().await.map_err(Refused::Doubt)? == Rewrite::Done {
                info!(node = drain.node, "admitted a drain");
                return Ok(());
            }
        }
    }

    /// Notes the wait if the node has no room.
    fn decide(
        &self,
        snapshot: Snapshot,
        drain: &Drain,
        node: &Node,
        reservations: &Reservations,
        workloads: &Workloads,
    ) -> Result<Next, Refused> {
        let guarded = snapshot.guarded();
        if !decision::is_let_through(node, reservations) {
            ensure_nothing_is_missing(snapshot, &guarded, node)?;
        }
        match decision::decide(&guarded, node, reservations, workloads, snapshot.now()) {
            Decision::Go(place)
                if place.counts.is_empty() && !snapshot.guard_pods().hold(&drain.node) =>
            {
                Ok(Next::Pass)
            }
            Decision::Go(place) => Ok(Next::Reserve(place)),
            Decision::Read(namespace, controllers) => Ok(Next::Read(namespace, controllers)),
            Decision::Wait(refusal, place) => {
                if !drain.is_dry_run && !node.is_in_service() {
                    self.waits.note(node, &refusal, place, reservations);
                }
                Err(Refused::NoRoom(refusal.message(&drain.node)))
            }
        }
    }

    fn ensure_others_have_left(
        &self,
        drain: &Drain,
        node: &Node,
        pods: &[Pod],
    ) -> Result<(), Refused> {
        self.with_snapshot(|snapshot| {
            if drain.is_dry_run || decision::is_let_through(node, snapshot.reservations()) {
                return Ok(());
            }
            let mut remaining =
                other_pods::remaining(node, pods, |pod| snapshot.pdbs_of(pod).collect());
            self.evictable
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .drop_skipped(&mut remaining, Instant::now());
            match remaining.first() {
                Some(pod) => Err(Refused::NoRoom(pod.message(&drain.node))),
                None => Ok(()),
            }
        })
    }

    async fn read_pods(&self, drain: &Drain) -> Result<Vec<Pod>, Refused> {
        self.await_turn(1, drain).await?;
        let mut pods = Vec::new();
        self.client
            .page(&Query::pods_on(&drain.node), |pod: Pod| pods.push(pod))
            .await?;
        Ok(pods)
    }

    async fn await_turn(&self, requests: usize, drain: &Drain) -> Result<(), Refused> {
        if self.pace.admits(requests, drain.deadline).await {
            Ok(())
        } else {
            Err(doubt("too many nodes are being drained at once"))
        }
    }

    fn with_snapshot<T>(
        &self,
        look: impl FnOnce(Snapshot) -> Result<T, Refused>,
    ) -> Result<T, Refused> {
        self.state
            .decide(look)
            .unwrap_or_else(|| Err(doubt("its cache is stale")))
    }
}

/// A tool that replaces our APIService, or a PDB, must not let every waiting drain through meanwhile.
fn ensure_nothing_is_missing(
    snapshot: Snapshot,
    guarded: &[Coverage],
    node: &Node,
) -> Result<(), Refused> {
    let name = &node.metadata.name;
    if !snapshot.is_registered() {
        return Err(doubt("it is being installed or removed"));
    }
    if let Some((pdb, _)) = snapshot.awaited_pdb(node) {
        return Err(Refused::NoRoom(format!(
            "Node {name} must wait for PodDisruptionBudget {}/{}. That disruption budget was just \
             deleted, and has half a minute to come back.",
            pdb.namespace, pdb.name
        )));
    }
    // This replica may have started after the deletion. The keeper removes the pod when the time is up.
    if snapshot.guard_pods().hold(name) && !guarded.iter().any(|coverage| coverage.concerns(node)) {
        return Err(Refused::NoRoom(format!(
            "Node {name} must wait for up to half a minute, in case the disruption budget that guarded it comes back."
        )));
    }
    Ok(())
}

/// A node would pass as costing nothing if the cache lacked it, or a healthy guarded pod that is on it now.
fn is_behind(snapshot: Snapshot, node: &Node, pods: &[Pod]) -> bool {
    let is_missed = |pod: &Pod| {
        let namespace = &pod.metadata.namespace;
        let owner = owner_references::daemonset(&pod.metadata.owner_references);
        let Some(owner) = owner else { return false };
        let daemonset = snapshot.daemonset(namespace, owner);
        let cached = snapshot
            .pods()
            .group_of(namespace, pod.name())
            .and_then(|group| group.pods().get(pod.name()));

        snapshot
            .pdbs_of(pod)
            .any(|pdb| match snapshot.coverage(pdb) {
                Ok(_) if cached.is_some_and(|cached| cached.is_healthy()) => false,
                Ok(coverage) if coverage.is_guarded() => true,
                _ => snapshot.install().guards_pdb(pdb, daemonset),
            })
    };
    let is_cached = snapshot
        .node(&node.metadata.name)
        .is_some_and(|cached| cached.metadata.uid == node.metadata.uid);
    !is_cached
        || pods
            .iter()
            .filter(|pod| pod.is_ready() && !pod.is_terminating())
            .any(is_missed)
}
