//! Asks the one rule when a drain evicts a guard pod.
//!
//! It goes by the pod's name, so a drain that has listed a pod stays held while that pod is replaced. In any doubt it
//! answers 429, which every drainer retries.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use serde::Deserialize;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout},
};
use tracing::info;

use super::{
    other_pods::{self, Awaited, Remaining},
    waits::WaitRecorder,
};
use crate::{
    cache::{ReservationStore, Snapshot, State, failed_call, guard_pods},
    collections::HashMap,
    k8s::{
        client::{ApiError, Client, Query, pace::Pace},
        objects::{Meta, Node, Pod},
    },
    metrics::METRICS,
    pdb::{
        admit::{Disruption, Reason, goes_without_waiting},
        coverage::Cluster,
        sync_failure::PROBE_STALE,
    },
    runtime::{
        admission::{Response, Webhook},
        gate::{self, Gate},
    },
    text::object_name,
    timings::GUARD_DEADLINE,
};

/// A refusal that has cost requests is repeated for this long without any.
const REPEAT_REFUSAL: Duration = Duration::from_secs(1);
/// A drain evicts all pods at once. After this time, the others have mostly begun to terminate.
const HEAD_START: Duration = Duration::from_millis(300);
/// How many drains are decided on live reads at once. One that is slow holds up no other for longer than the time.
const AT_ONCE: usize = 2;
const LONGEST_LINE: Duration = Duration::from_secs(1);

pub struct GuardWebhook {
    client: Client,
    state: State,
    gate: Gate,
    waits: WaitRecorder,
    /// Of the reads that it causes.
    pace: Pace,
    deciding: Semaphore,
    awaited: Mutex<Awaited>,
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
    metadata: Meta,
    delete_options: DeleteOptions,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeleteOptions {
    dry_run: Vec<String>,
}

/// In words.
#[derive(Clone)]
enum Refused {
    NoRoom(String),
    InDoubt(String),
}

impl From<ApiError> for Refused {
    fn from(error: ApiError) -> Self {
        Self::InDoubt(failed_call(error))
    }
}

/// One attempt to drain a node.
struct Drain {
    node: String,
    is_dry_run: bool,
    deadline: Instant,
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
            Err(Refused::InDoubt(cause)) => self.in_doubt(&cause),
        }
    }

    fn in_doubt(&self, cause: &str) -> Response {
        METRICS.guard_decisions.in_doubt.inc();
        self.gate.note_doubt();
        Response::TryLater(format!(
            "daemonset-scale cannot decide this drain now, because {cause}. It may violate a disruption budget."
        ))
    }
}

impl GuardWebhook {
    pub fn new(client: &Client, state: &State, store: &ReservationStore, gate: Gate) -> Self {
        Self {
            client: client.clone(),
            state: state.clone(),
            gate,
            waits: WaitRecorder::new(state, store),
            pace: Pace::after_burst_of(500),
            deciding: Semaphore::new(AT_ONCE),
            awaited: Mutex::default(),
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
        if self.is_for_another_node(review, &node).await? {
            return Ok(());
        }
        let is_dry_run = review.dry_run || !review.object.delete_options.dry_run.is_empty();
        let drain = Drain {
            node,
            is_dry_run,
            deadline,
        };

        self.refuse_on_cache(&drain)?;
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

    /// Waiting drains ask again and again. Refusing is safe on old news, so it costs no request.
    fn refuse_on_cache(&self, drain: &Drain) -> Result<(), Refused> {
        self.with_snapshot(|snapshot| {
            let Some(node) = snapshot.node(&drain.node) else {
                return Ok(());
            };
            match self.gate.known_refusal(snapshot, node) {
                Some(reasons) => Err(self.refuse(drain, node, &reasons)),
                None => Ok(()),
            }
        })
    }

    /// When a place is free, every waiting drain comes for it. Those who stand in line here see it taken at no cost.
    async fn stand_in_line(&self, drain: &Drain) -> Result<Option<SemaphorePermit<'_>>, Refused> {
        let permit = timeout(LONGEST_LINE, self.deciding.acquire()).await;
        self.refuse_on_cache(drain)?;
        Ok(permit.ok().and_then(Result::ok))
    }

    /// A pod that the scheduler has put on another node is evicted by that node's drain, and holds nothing.
    async fn is_for_another_node(
        &self,
        review: &EvictionReview,
        node: &str,
    ) -> Result<bool, Refused> {
        let EvictionReview {
            name,
            namespace,
            object,
            ..
        } = review;
        // `reserve` asks while its node is in service, so only its word tells it from such a drain.
        if object.metadata.annotations.node.as_deref() == Some(node) {
            return Ok(false);
        }
        if !self.with_snapshot(|snapshot| {
            Ok(snapshot
                .guard_pods()
                .has_strayed(node, name, snapshot.now()))
        })? {
            return Ok(false);
        }
        let (pod, own) = tokio::try_join!(
            self.client.get::<Pod>(Some(namespace), name),
            self.client.get::<Node>(None, node)
        )?;
        // A later pod of that name can be on its own node by now.
        let is_at_home = pod.is_some_and(|pod| pod.spec.node_name.as_deref() == Some(node));
        Ok(!is_at_home || own.is_none_or(|own| own.is_in_service()))
    }

    /// Decides on live reads of the node and its pods.
    async fn reserve(&self, drain: &Drain) -> Result<(), Refused> {
        let mut permit = self.stand_in_line(drain).await?;
        self.await_turn(1, drain).await?;
        let read_node = async { Ok(self.client.get::<Node>(None, &drain.node).await?) };
        let (Some(node), mut pods) = tokio::try_join!(read_node, self.read_pods(drain))? else {
            return Ok(());
        };
        if self.awaited_pod(drain, &node, &pods)?.is_some() {
            permit.take();
            sleep(HEAD_START).await;
            pods = self.read_pods(drain).await?;
            if let Some(awaited) = self.awaited_pod(drain, &node, &pods)? {
                return Err(self.refuse_for_pod(&node, &awaited));
            }
        }

        match self
            .gate
            .pass(Disruption::Drain(&node), drain.is_dry_run, drain.deadline)
            .await
        {
            Ok(()) if drain.is_dry_run => {}
            Ok(()) => info!(node = drain.node, "admitted a drain"),
            Err(gate::Refused::NoRoom(reasons)) => {
                return Err(self.refuse(drain, &node, &reasons));
            }
            Err(gate::Refused::InDoubt(cause)) => return Err(Refused::InDoubt(cause)),
        }
        Ok(())
    }

    fn refuse(&self, drain: &Drain, node: &Node, reasons: &[Reason]) -> Refused {
        if let Some(first) = reasons.first().filter(|_| !drain.is_dry_run) {
            self.waits.note(node, first);
        }
        Refused::NoRoom(Disruption::Drain(node).refusal(reasons))
    }

    fn refuse_for_pod(&self, node: &Node, awaited: &Remaining) -> Refused {
        let first_pdb = |snapshot: Snapshot| {
            Some(
                Disruption::Drain(node)
                    .coverages(&snapshot)
                    .first()?
                    .pdb
                    .metadata
                    .key(),
            )
        };
        if let Some(pdb) = self.state.decide(first_pdb).flatten() {
            self.waits
                .note_wait_for_pod(node, &pdb, awaited.pod.metadata.key());
        }
        Refused::NoRoom(awaited.message(&node.metadata.name))
    }

    fn awaited_pod<'a>(
        &self,
        drain: &Drain,
        node: &Node,
        pods: &'a [Pod],
    ) -> Result<Option<Remaining<'a>>, Refused> {
        self.with_snapshot(|snapshot| {
            if drain.is_dry_run || goes_without_waiting(node, snapshot.reservations()) {
                return Ok(None);
            }
            let remaining =
                other_pods::remaining(node, pods, |pod| snapshot.pdbs_of(pod).collect());
            let mut awaited = self.awaited.lock().unwrap_or_else(PoisonError::into_inner);
            Ok(awaited.first(
                remaining,
                &snapshot,
                node,
                snapshot.last_release(),
                snapshot.now(),
            ))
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
            Err(Refused::InDoubt(
                "too many nodes are being drained at once".into(),
            ))
        }
    }

    fn with_snapshot<T>(
        &self,
        look: impl FnOnce(Snapshot) -> Result<T, Refused>,
    ) -> Result<T, Refused> {
        self.state
            .decide(look)
            .unwrap_or_else(|| Err(Refused::InDoubt(PROBE_STALE.into())))
    }
}
