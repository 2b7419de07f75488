//! The eviction check: asks the one count at the moment that the Eviction API takes a place in a PDB's status.
//!
//! That write names the version of the PDB that it read, so evictions are decided one after another, on any replica.
//! The check only ever refuses. In any doubt it does so with a 429, which every drainer retries.

use std::cmp::Ordering;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::decision;
use crate::{
    cache::{Caches, Snapshot, Unknown, scales},
    k8s::objects::{OwnerReference, Pdb, compare_versions},
    metrics::METRICS,
    pdb::{
        count::Purpose,
        coverage::{Cluster, Uncounted, Workloads},
        sync_failure::{PROBE_ANSWER, PROBE_STALE},
    },
    runtime::admission::{Admission, Response},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusReview {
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
}

enum Decision {
    Admitted,
    NoRoom(String),
    InDoubt(String),
}

fn count(decision: &'static str, by: u64) {
    METRICS.eviction_decisions.get_or_create(&[("decision", decision)]).inc_by(by);
}

pub fn register_metrics() {
    for decision in ["admitted", "no_room", "in_doubt"] {
        count(decision, 0);
    }
}

impl Admission {
    pub async fn check_eviction(&self, review: Option<StatusReview>, deadline: Instant) -> Response {
        let Some(review) = review else {
            return Response::TryLater("daemonset-scale cannot decode this disruption budget.".into());
        };
        if review.dry_run && review.object.metadata.annotations.probe.is_some() {
            let answer = if self.state.read(Caches::is_fresh) { PROBE_ANSWER } else { PROBE_STALE };
            return Response::Refuse(answer.into());
        }

        let decision = timeout_at(deadline, self.decide_eviction(&review, deadline)).await;
        let decision = decision.unwrap_or_else(|_| Decision::InDoubt("its cache has not caught up".into()));
        let (label, response) = match decision {
            Decision::Admitted => ("admitted", Response::Admit),
            Decision::NoRoom(message) => ("no_room", Response::TryLater(message)),
            Decision::InDoubt(cause) => {
                let pdb = &review.old_object.metadata;
                let message = format!(
                    "Cannot evict pod now: daemonset-scale cannot count the pod's disruption budget {}/{}, because {cause}.",
                    pdb.namespace, pdb.name
                );
                ("in_doubt", Response::TryLater(message))
            }
        };
        count(label, 1);
        response
    }

    async fn decide_eviction(&self, review: &StatusReview, deadline: Instant) -> Decision {
        let namespace = &review.old_object.metadata.namespace;
        let mut wakeups = self.state.subscribe();
        let mut workloads = Workloads::new();
        loop {
            match self.state.decide(|snapshot| next_step(snapshot, review, &workloads, Timestamp::now())) {
                None => return Decision::InDoubt(PROBE_STALE.into()),
                Some(Step::Decided(decision)) => return decision,
                Some(Step::Wait) => wakeups.changed().await,
                Some(Step::List) => {
                    self.state.hurry_list(namespace);
                    wakeups.changed().await;
                }
                Some(Step::ReadScales(controllers)) => {
                    if !self.eviction_pace.admits(scales::requests(&controllers), deadline).await {
                        return Decision::InDoubt("too many evictions need the scales of other workloads".into());
                    }
                    match scales::read(&self.client, namespace, controllers).await {
                        Ok(read) => workloads.extend(read),
                        Err(error) => return Decision::InDoubt(format!("a scale cannot be read: {error}")),
                    }
                }
            }
        }
    }
}

fn next_step(snapshot: Snapshot, review: &StatusReview, workloads: &Workloads, now: Timestamp) -> Step {
    let stored = &review.old_object;
    if !snapshot.rules().scope.contains(&stored.metadata.namespace) {
        return Step::Decided(Decision::Admitted);
    }

    // Having seen every version up to this one, we know of every eviction that it has ever listed.
    let Some(pdb) = snapshot.pdb(&stored.metadata.namespace, &stored.metadata.name) else { return Step::Wait };
    match compare_versions(&pdb.metadata.resource_version, &stored.metadata.resource_version) {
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
    let count = match coverage.count(workloads, Purpose::Decision, now) {
        Ok(count) => count,
        Err(Uncounted::Unread(controllers)) => return Step::ReadScales(controllers),
        Err(uncounted) => return Step::Decided(Decision::InDoubt(uncounted.to_string())),
    };

    let mut listed = review.object.status.disrupted_pods.iter();
    let evicted = listed.find(|(pod, at)| stored.status.disrupted_pods.get(*pod) != Some(at));
    let refusal = evicted.and_then(|(pod, _)| decision::refusal(&coverage, &count, pod));
    Step::Decided(refusal.map_or(Decision::Admitted, Decision::NoRoom))
}
