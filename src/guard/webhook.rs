//! Decides the eviction of a guard pod, and reserves its node. [`crate::guard::decision`] has the rule.
//!
//! In any doubt it answers 429, which every drainer retries.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use tokio::{sync::Mutex, time::Instant};
use tracing::info;

use super::{
    decision::{self, Decision},
    writes,
};
use crate::{
    cache::{Caches, Snapshot, State, guard_pods, scales},
    k8s::{
        client::{ApiError, Client, Query, Rewrite, pace::Pace},
        objects::{ConfigMap, Node, Pod},
    },
    metrics::METRICS,
    names,
    pdb::{
        coverage::{Cluster, Workloads},
        install::asks_for_guard,
        owner_references,
        reservations::{self, MOST_RESERVATIONS, Reservations},
    },
    runtime::admission::{Response, Webhook},
    text::object_name,
    timings::GUARD_DEADLINE,
};

/// The guard pod, its node, that node's pods, the reservations, and the write.
const REQUESTS: usize = 5;

pub struct GuardWebhook {
    client: Client,
    state: State,
    /// Of the requests to kube-apiserver that it causes.
    pace: Pace,
    /// Two reservations at once would only conflict.
    reserving: Mutex<()>,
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

enum Refusal {
    NoRoom(String),
    Doubt(String),
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self::Doubt(format!("a call to kube-apiserver failed: {error}"))
    }
}

fn doubt(cause: &str) -> Refusal {
    Refusal::Doubt(cause.into())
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
            Err(Refusal::NoRoom(message)) => {
                METRICS.guard_decisions.no_room.inc();
                Response::TryLater(message)
            }
            Err(Refusal::Doubt(cause)) => self.in_doubt(&cause),
        }
    }

    fn in_doubt(&self, cause: &str) -> Response {
        METRICS.guard_decisions.in_doubt.inc();
        Response::TryLater(format!(
            "daemonset-scale cannot decide this drain now, because {cause}."
        ))
    }
}

impl GuardWebhook {
    pub fn new(client: &Client, state: &State) -> Self {
        Self {
            client: client.clone(),
            state: state.clone(),
            pace: Pace::after_burst_of(500),
            reserving: Mutex::default(),
        }
    }

    async fn admit(&self, review: &EvictionReview, deadline: Instant) -> Result<(), Refusal> {
        let namespace = self.state.read(|caches| caches.install().namespace.clone());
        let is_ours = review.namespace == namespace && object_name(&review.name).is_ok();
        if !is_ours {
            return Ok(());
        }
        let Some(node) = review
            .name
            .strip_prefix(names::GUARD)
            .and_then(|rest| rest.strip_prefix('-'))
        else {
            return Ok(());
        };
        let is_dry_run = review.dry_run || !review.object.delete_options.dry_run.is_empty();

        // Waiting drains ask again and again. Refusing is safe on old news, so it costs no request.
        if let Some(message) = self.state.read(|caches| refusal_from_cache(caches, node)) {
            return Err(Refusal::NoRoom(message));
        }
        if self
            .state
            .decide(|snapshot| snapshot.has_guard_annotations())
            == Some(false)
        {
            return Ok(());
        }

        let _one_at_a_time = self.reserving.lock().await;
        loop {
            if !self.pace.admits(REQUESTS, deadline).await {
                return Err(doubt("too many nodes are being drained at once"));
            }
            if self
                .try_to_reserve(&namespace, &review.name, is_dry_run, deadline)
                .await?
                == Rewrite::Done
            {
                return Ok(());
            }
        }
    }

    async fn try_to_reserve(
        &self,
        namespace: &str,
        guard_pod: &str,
        is_dry_run: bool,
        deadline: Instant,
    ) -> Result<Rewrite, Refusal> {
        let guard_pod = self.client.get::<Pod>(Some(namespace), guard_pod).await?;
        let Some(name) = guard_pod.as_ref().and_then(guard_pods::guarded_node) else {
            return Ok(Rewrite::Done);
        };
        let mut pods = Vec::new();
        let on_node = Query::pods_on(name);
        let (node, stored, _) = tokio::try_join!(
            self.client.get::<Node>(None, name),
            self.client.get::<ConfigMap>(Some(namespace), names::GUARD),
            self.client.page(&on_node, |pod: Pod| pods.push(pod)),
        )?;
        let Some(node) = node else {
            return Ok(Rewrite::Done);
        };
        let stored =
            stored.ok_or_else(|| doubt("the ConfigMap with its reservations is missing"))?;
        let mut reservations = reservations::read(&stored).map_err(Refusal::Doubt)?;

        let cost = self.cost_of(&node, &pods, &reservations, deadline).await?;
        if cost > 0
            && !is_dry_run
            && let Some(message) = decision::waits_for_own_replica(&node, &pods, namespace)
        {
            return Err(Refusal::NoRoom(message));
        }
        reservations::reserve(&mut reservations, &node, Timestamp::now());
        if reservations.len() > MOST_RESERVATIONS {
            return Err(Refusal::Doubt(format!(
                "{MOST_RESERVATIONS} nodes are reserved already, which is its limit"
            )));
        }
        if is_dry_run {
            return Ok(Rewrite::Done);
        }

        let outcome = writes::store(&self.client, &stored.metadata, &reservations).await?;
        if outcome == Rewrite::Done {
            info!(node = name, "admitted a drain");
        }
        Ok(outcome)
    }

    /// How many healthy guarded pods the node takes down, if there is room for them.
    async fn cost_of(
        &self,
        node: &Node,
        pods: &[Pod],
        reservations: &Reservations,
        deadline: Instant,
    ) -> Result<i64, Refusal> {
        let mut workloads = Workloads::new();
        loop {
            let decision = self.state.decide(|snapshot| {
                let name = &node.metadata.name;
                (!is_behind(snapshot, node, pods)).then(|| {
                    decision::decide(
                        &snapshot.guarded(),
                        name,
                        reservations,
                        &workloads,
                        Timestamp::now(),
                    )
                })
            });
            let decision = decision.ok_or_else(|| doubt("its cache is stale"))?;
            match decision.ok_or_else(|| doubt("its cache has not caught up with this node"))? {
                Decision::Go(cost) => return Ok(cost),
                Decision::Wait(message) => return Err(Refusal::NoRoom(message)),
                Decision::Read(namespace, controllers) => {
                    if !self
                        .pace
                        .admits(scales::requests(&controllers), deadline)
                        .await
                    {
                        return Err(doubt("too many nodes are being drained at once"));
                    }
                    workloads.extend(scales::read(&self.client, &namespace, controllers).await?);
                }
            }
        }
    }
}

fn refusal_from_cache(caches: &Caches, node: &str) -> Option<String> {
    let snapshot = caches.snapshot()?;
    snapshot.guard_pods().on(node)?;
    match decision::decide(
        &snapshot.guarded(),
        node,
        snapshot.reservations(),
        &Workloads::new(),
        Timestamp::now(),
    ) {
        Decision::Wait(message) => Some(message),
        Decision::Go(_) | Decision::Read(..) => None,
    }
}

/// A node would pass as costing nothing if the cache lacked it, or a healthy guarded pod that is on it now.
fn is_behind(snapshot: Snapshot, node: &Node, pods: &[Pod]) -> bool {
    let is_missed = |pod: &Pod| {
        let namespace = &pod.metadata.namespace;
        let owner = owner_references::daemonset(&pod.metadata.owner_references);
        let Some(owner) = owner else { return false };
        if !snapshot.install().guards(namespace) {
            return false;
        }
        let is_asked_for = snapshot
            .daemonset(namespace, owner)
            .is_some_and(|daemonset| asks_for_guard(&daemonset.metadata));
        let cached = snapshot
            .pods()
            .group_of(namespace, pod.name())
            .and_then(|group| group.pods().get(pod.name()));

        let mut selecting = snapshot
            .pdbs()
            .within(namespace)
            .filter(|pdb| pdb.selects(&pod.metadata.labels));
        selecting.any(|pdb| match snapshot.coverage(pdb) {
            Ok(_) if cached.is_some_and(|cached| cached.is_healthy()) => false,
            Ok(coverage) if coverage.is_guarded() => true,
            _ => is_asked_for || asks_for_guard(&pdb.metadata),
        })
    };
    let is_cached = snapshot
        .nodes()
        .is_some_and(|nodes| nodes.contains_key(&node.metadata.name));
    !is_cached
        || pods
            .iter()
            .filter(|pod| pod.is_ready() && !pod.is_terminating())
            .any(is_missed)
}
