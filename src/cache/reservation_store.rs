//! The one transaction on the reservations. A write names the version that was read, so no two replicas give one place.

use std::sync::Arc;

use http::StatusCode;
use kube::core::params::Patch;
use serde_json::json;
use tokio::{sync::Mutex, time::Instant};

use super::{snapshot::Snapshot, state::State};
use crate::{
    k8s::{
        client::{ApiError, Client, pace::Pace},
        objects::{ConfigMap, Partial},
    },
    names,
    pdb::{
        reservations::Reservations,
        stored::{self, Claim},
        sync_failure::PROBE_STALE,
    },
};

#[derive(Clone)]
pub struct ReservationStore(Arc<Shared>);

struct Shared {
    client: Client,
    state: State,
    namespace: String,
    pace: Pace,
    /// Two transactions at once would only conflict.
    turn: Mutex<()>,
}

impl ReservationStore {
    pub fn new(client: &Client, state: &State) -> Self {
        Self(Arc::new(Shared {
            client: client.clone(),
            state: state.clone(),
            namespace: state.read(|caches| caches.install().namespace.clone()),
            pace: Pace::after_burst_of(1000),
            turn: Mutex::default(),
        }))
    }

    /// Reads the reservations, and stores what `change` makes of them. After a conflict it begins again.
    ///
    /// The `Err` is a cause, in words.
    pub async fn transact<T>(
        &self,
        deadline: Instant,
        mut change: impl FnMut(Snapshot, &Reservations) -> (Option<(Reservations, Claim)>, T),
    ) -> Result<T, String> {
        let Shared {
            client,
            state,
            namespace,
            pace,
            turn,
        } = &*self.0;
        let _turn = turn.lock().await;
        while pace.admits(2, deadline).await {
            let stored = client
                .get::<ConfigMap>(Some(namespace), names::GUARD)
                .await
                .map_err(failed_call)?;
            let stored = stored.ok_or("the ConfigMap with its reservations is missing")?;
            let read = Reservations::read(&stored)?;
            let (changed, outcome) = state
                .decide(|snapshot| change(snapshot, &read))
                .ok_or(PROBE_STALE)?;
            let Some((changed, claim)) = changed.filter(|(changed, _)| *changed != read) else {
                state.note_reservations(&stored.metadata, read);
                return Ok(outcome);
            };
            let text = match changed.to_text(claim) {
                // Whatever room is left, such a node goes.
                Err(_) if claim == Claim::WayPast => return Ok(outcome),
                text => text?,
            };
            let patch = json!({"metadata": {"resourceVersion": stored.metadata.resource_version}, "data": {stored::KEY: text}});
            match client
                .patch::<Partial<ConfigMap>>(Some(namespace), names::GUARD, &Patch::Merge(patch))
                .await
            {
                Ok(written) => {
                    state.note_reservations(&written.metadata, changed);
                    return Ok(outcome);
                }
                Err(error) if error.is(StatusCode::CONFLICT) => {}
                Err(error) => return Err(failed_call(error)),
            }
        }
        Err("too many nodes and pods are leaving at once".into())
    }
}

pub fn failed_call(error: ApiError) -> String {
    format!("a call to kube-apiserver failed: {error}")
}
