//! Asks the one rule when the DaemonSet controller deletes a Ready pod under a guarded PDB.
//! [`super::rollout_scope`] keeps every other DaemonSet from calling.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    cache::State,
    k8s::objects::Pod,
    pdb::admit::Disruption,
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
        // A webhook that is left from an install with the guard must stop no rollout.
        if !self.state.read(|caches| caches.install().guard_drains) {
            return Response::Admit;
        }
        match self.gate.pass(rollout, deletion.dry_run, deadline).await {
            Ok(()) => Response::Admit,
            Err(Refused::NoRoom(reasons)) => Response::TryLater(rollout.refusal(&reasons)),
            Err(Refused::InDoubt(cause)) => Response::TryLater(format!(
                "The rollout must wait: daemonset-scale cannot count its disruption budget, because {cause}."
            )),
        }
    }
}
