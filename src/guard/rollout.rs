//! Asks the one rule when the DaemonSet controller deletes a Ready pod under a guarded PDB.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    cache::{Caches, State},
    k8s::objects::Pod,
    pdb::{admit::Disruption, missing, owner_references},
    runtime::{
        admission::{Response, Webhook},
        gate::{Gate, Refused},
    },
    timings::ROLLOUT_DEADLINE,
};

pub struct RolloutWebhook {
    state: State,
    gate: Gate,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Deletion {
    #[serde(default)]
    dry_run: bool,
    old_object: Pod,
}

impl RolloutWebhook {
    pub fn new(state: &State, gate: Gate) -> Self {
        Self {
            state: state.clone(),
            gate,
        }
    }
}

impl Webhook for RolloutWebhook {
    type Request = Deletion;

    const TIME_LIMIT: Duration = ROLLOUT_DEADLINE;

    async fn review(&self, deletion: Deletion, deadline: Instant) -> Response {
        let rollout = Disruption::Rollout(&deletion.old_object);
        if !self
            .state
            .read(|caches| is_guarded(caches, &deletion.old_object))
        {
            return Response::Admit;
        }
        match self.gate.pass(rollout, deletion.dry_run, deadline).await {
            Ok(()) => Response::Admit,
            Err(Refused::NoRoom(reasons, _)) => Response::TryLater(rollout.refusal(&reasons)),
            Err(Refused::InDoubt(cause)) => Response::TryLater(format!(
                "The rollout must wait: daemonset-scale cannot count its disruption budget, because {cause}."
            )),
        }
    }
}

/// No other DaemonSet waits for a stale cache.
fn is_guarded(caches: &Caches, pod: &Pod) -> bool {
    if let Some(snapshot) = caches.snapshot() {
        return !Disruption::Rollout(pod).coverages(&snapshot).is_empty();
    }
    let owner = owner_references::daemonset(&pod.metadata.owner_references);
    owner.is_some_and(|owner| {
        missing::guards(
            caches.last_seen_reservations(),
            &format!("{}/{}", pod.metadata.namespace, owner.name),
        )
    })
}
