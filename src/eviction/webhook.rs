//! Asks the one rule at the moment that the Eviction API takes a place in a PDB's status.
//!
//! That write names the version of the PDB that it read, and the request has that version with every eviction before it.
//! The check only ever refuses. In any doubt it does so with a 429, which every drainer retries.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    cache::{Caches, State},
    k8s::objects::Pdb,
    metrics::METRICS,
    pdb::{
        admit::Disruption,
        sync_failure::{PROBE_ANSWER, PROBE_STALE},
    },
    runtime::{
        admission::{Response, Webhook},
        gate::{Gate, Refused},
    },
    timings::EVICTION_DEADLINE,
};

pub struct EvictionWebhook {
    state: State,
    gate: Gate,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    #[serde(default)]
    dry_run: bool,
    old_object: Pdb,
    object: Pdb,
}

impl EvictionWebhook {
    pub fn new(state: &State, gate: Gate) -> Self {
        Self {
            state: state.clone(),
            gate,
        }
    }
}

impl Webhook for EvictionWebhook {
    type Request = Request;

    const TIME_LIMIT: Duration = EVICTION_DEADLINE;

    async fn review(&self, request: Request, deadline: Instant) -> Response {
        let Request {
            dry_run,
            old_object: pdb,
            object: written,
        } = &request;
        if *dry_run && written.metadata.annotations.probe.is_some() {
            let answer = if self.state.read(Caches::is_fresh) {
                PROBE_ANSWER
            } else {
                PROBE_STALE
            };
            return Response::Refuse(answer.into());
        }
        let is_in_scope = self
            .state
            .read(|caches| caches.install().scope.contains(&pdb.metadata.namespace));
        let mut listed = written.status.disrupted_pods.iter();
        let evicted = listed.find(|(pod, at)| pdb.status.disrupted_pods.get(*pod) != Some(at));
        let Some((pod, _)) = evicted.filter(|_| is_in_scope) else {
            return Response::Admit;
        };

        let eviction = Disruption::Eviction(pdb, pod);
        match self.gate.pass(eviction, *dry_run, deadline).await {
            Ok(()) => {
                METRICS.eviction_decisions.admitted.inc();
                Response::Admit
            }
            Err(Refused::NoRoom(reasons)) => {
                METRICS.eviction_decisions.no_room.inc();
                Response::TryLater(eviction.refusal(&reasons))
            }
            Err(Refused::InDoubt(cause)) => self.in_doubt(&cause),
        }
    }

    fn in_doubt(&self, cause: &str) -> Response {
        METRICS.eviction_decisions.in_doubt.inc();
        Response::TryLater(format!(
            "Cannot evict pod now: daemonset-scale cannot count its disruption budget, because {cause}."
        ))
    }
}
