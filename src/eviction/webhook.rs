//! The eviction check: asks the one count at the moment that the Eviction API takes a place in a PDB's status.
//!
//! That write names the version of the PDB that it read, so evictions are decided one after another, on any replica.
//! The check only ever refuses. In any doubt it does so with a 429, which every drainer retries.

use std::{cmp::Ordering, time::Duration};

use serde::Deserialize;
use tokio::time::Instant;

use super::decision;
use crate::{
    cache::{Caches, ReservationStore, Snapshot, State, Unknown, scales},
    k8s::{
        client::{Client, Rewrite, pace::Pace},
        objects::{OwnerReference, Pdb, compare_versions},
    },
    metrics::METRICS,
    pdb::{
        count::Purpose,
        coverage::{Cluster, Uncounted, Workloads},
        reservations::Reservations,
        sync_failure::{PROBE_ANSWER, PROBE_STALE},
    },
    runtime::admission::{Response, Webhook},
    timings::EVICTION_DEADLINE,
};

pub struct EvictionWebhook {
    client: Client,
    state: State,
    /// Of the requests to kube-apiserver that it causes.
    pace: Pace,
    store: ReservationStore,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    #[serde(default)]
    dry_run: bool,
    old_object: Pdb,
    object: Pdb,
}

enum Step {
    Decided(Decision),
    /// For the caches to show what kube-apiserver has.
    Wait,
    /// The pods that came before the PDB.
    List,
    ReadScales(Vec<OwnerReference>),
    /// A guarded PDB has room for this pod. Drains and rollouts compete for it, so it is taken among the reservations.
    TakePlace(String),
}

enum Decision {
    Admitted,
    NoRoom(String),
    InDoubt(String),
}

impl Webhook for EvictionWebhook {
    type Request = Request;

    const TIME_LIMIT: Duration = EVICTION_DEADLINE;

    async fn review(&self, request: Request, deadline: Instant) -> Response {
        if request.dry_run && request.object.metadata.annotations.probe.is_some() {
            let answer = if self.state.read(Caches::is_fresh) {
                PROBE_ANSWER
            } else {
                PROBE_STALE
            };
            return Response::Refuse(answer.into());
        }
        match self.decide(&request, deadline).await {
            Decision::Admitted => {
                METRICS.eviction_decisions.admitted.inc();
                Response::Admit
            }
            Decision::NoRoom(message) => {
                METRICS.eviction_decisions.no_room.inc();
                Response::TryLater(message)
            }
            Decision::InDoubt(cause) => self.in_doubt(&cause),
        }
    }

    fn in_doubt(&self, cause: &str) -> Response {
        METRICS.eviction_decisions.in_doubt.inc();
        Response::TryLater(format!(
            "Cannot evict pod now: daemonset-scale cannot count its disruption budget, because {cause}."
        ))
    }
}

impl EvictionWebhook {
    pub fn new(client: &Client, state: &State, store: &ReservationStore) -> Self {
        Self {
            client: client.clone(),
            state: state.clone(),
            pace: Pace::after_burst_of(200),
            store: store.clone(),
        }
    }

    async fn decide(&self, request: &Request, deadline: Instant) -> Decision {
        let namespace = &request.old_object.metadata.namespace;
        let mut wakeups = self.state.subscribe();
        let mut workloads = Workloads::default();
        loop {
            match self.state.decide(|snapshot| {
                next_step(snapshot, request, snapshot.reservations(), &workloads)
            }) {
                None => return Decision::InDoubt(PROBE_STALE.into()),
                Some(Step::Decided(decision)) => return decision,
                Some(Step::TakePlace(_)) => {
                    match self.take_place(request, &workloads, deadline).await {
                        Ok(Some(decision)) => return decision,
                        Ok(None) => {}
                        Err(cause) => return Decision::InDoubt(cause),
                    }
                }
                Some(Step::Wait) => wakeups.changed().await,
                Some(Step::List) => {
                    self.state.hurry_list(namespace);
                    wakeups.changed().await;
                }
                Some(Step::ReadScales(controllers)) => {
                    if !self
                        .pace
                        .admits(scales::requests(&controllers), deadline)
                        .await
                    {
                        return Decision::InDoubt(
                            "too many evictions need the scales of other workloads".into(),
                        );
                    }
                    match scales::read(&self.client, namespace, controllers).await {
                        Ok(read) => workloads.extend(read),
                        Err(error) => {
                            return Decision::InDoubt(format!("a scale cannot be read: {error}"));
                        }
                    }
                }
            }
        }
    }

    /// Decides again, on the reservations as they are stored. `None` if something has changed meanwhile.
    async fn take_place(
        &self,
        request: &Request,
        workloads: &Workloads,
        deadline: Instant,
    ) -> Result<Option<Decision>, String> {
        let mut draft = self.store.open(deadline).await?;
        match self
            .state
            .decide(|snapshot| next_step(snapshot, request, &draft.reservations, workloads))
        {
            Some(Step::TakePlace(_)) if request.dry_run => Ok(Some(Decision::Admitted)),
            Some(Step::TakePlace(pod)) => {
                let namespace = &request.old_object.metadata.namespace;
                draft
                    .reservations
                    .let_go(namespace, &pod, self.state.now())?;
                Ok((draft.commit().await? == Rewrite::Done).then_some(Decision::Admitted))
            }
            Some(Step::Decided(decision)) => Ok(Some(decision)),
            _ => Ok(None),
        }
    }
}

fn next_step(
    snapshot: Snapshot,
    request: &Request,
    reservations: &Reservations,
    workloads: &Workloads,
) -> Step {
    let stored = &request.old_object;
    if !snapshot
        .install()
        .scope
        .contains(&stored.metadata.namespace)
    {
        return Step::Decided(Decision::Admitted);
    }

    // Having seen every version up to this one, we know of every eviction that it has ever listed.
    let Some(pdb) = snapshot.pdb(&stored.metadata.namespace, &stored.metadata.name) else {
        return Step::Wait;
    };
    match compare_versions(
        &pdb.metadata.resource_version,
        &stored.metadata.resource_version,
    ) {
        Some(Ordering::Equal) => {}
        // The write will conflict, and the Eviction API then tries again.
        Some(Ordering::Greater) => return Step::Decided(Decision::Admitted),
        Some(Ordering::Less) | None => return Step::Wait,
    }

    let coverage = match snapshot.coverage(pdb) {
        Ok(coverage) if coverage.is_checked() => coverage,
        Ok(_) | Err(Unknown::Untracked) => return Step::Decided(Decision::Admitted),
        Err(Unknown::Unlisted) => return Step::List,
    };
    let count =
        match coverage.count_with(reservations, workloads, Purpose::Decision, snapshot.now()) {
            Ok(count) => count,
            Err(Uncounted::Unread(controllers)) => return Step::ReadScales(controllers),
            Err(uncounted) => return Step::Decided(Decision::InDoubt(uncounted.to_string())),
        };

    let mut listed = request.object.status.disrupted_pods.iter();
    let evicted = listed.find(|(pod, at)| stored.status.disrupted_pods.get(*pod) != Some(at));
    let Some((pod, _)) = evicted else {
        return Step::Decided(Decision::Admitted);
    };
    match decision::refusal(&coverage, &count, pod) {
        Some(refusal) => Step::Decided(Decision::NoRoom(refusal)),
        None if count.is_guarded => Step::TakePlace(pod.clone()),
        None => Step::Decided(Decision::Admitted),
    }
}
