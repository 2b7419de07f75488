//! The one transaction on the reservations. A write names the version that was read, so no two replicas give one place.

use std::sync::Arc;

use http::StatusCode;
use kube::core::{ObjectMeta, params::Patch};
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::Mutex, time::Instant};
use tracing::warn;

use super::{snapshot::Snapshot, state::State};
use crate::{
    k8s::{
        client::{ApiError, Client, Rewrite, pace::Pace},
        objects::{ConfigMap, Kind, Partial, Resource},
    },
    names,
    pdb::{
        coverage::Cluster,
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

/// The guard's DaemonSet, with all its annotations.
#[derive(Deserialize)]
struct Installed {
    metadata: ObjectMeta,
}

impl Kind for Installed {
    const RESOURCE: Resource = Resource::DAEMONSETS;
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

    /// Stores what `change` makes of the reservations. It tries the cached ones first, and after a conflict reads them.
    ///
    /// If `change` returns none, its outcome may rest on old news. The `Err` is a cause, in words.
    pub async fn transact<T>(
        &self,
        deadline: Instant,
        mut change: impl FnMut(Snapshot, &Reservations) -> (Option<(Reservations, Claim)>, T),
    ) -> Result<T, String> {
        let Shared {
            state, pace, turn, ..
        } = &*self.0;
        let _turn = turn.lock().await;
        let on_cache = |snapshot: Snapshot| {
            let (version, cached) = (
                snapshot.version_of_reservations()?.to_owned(),
                snapshot.reservations(),
            );
            let (changed, outcome) = change(snapshot, cached);
            // Only a write shows that they were current.
            changed
                .as_ref()
                .is_none_or(|(changed, _)| changed != cached)
                .then_some((version, changed, outcome))
        };
        if let Some((version, changed, outcome)) = state.decide(on_cache).flatten() {
            let Some((changed, claim)) = changed else {
                return Ok(outcome);
            };
            if let Ok(text) = changed.to_text(claim)
                && pace.admits(1, deadline).await
                && self.write(&version, text, changed).await? == Rewrite::Done
            {
                return Ok(outcome);
            }
        }

        while pace.admits(2, deadline).await {
            let stored = self
                .read()
                .await?
                .ok_or("the ConfigMap with its reservations is missing")?;
            let read = Reservations::read(&stored)?;
            let decide = |snapshot: Snapshot| {
                let is_unused =
                    || snapshot.shows(&stored.metadata) && !snapshot.has_lost_reservations();
                (stored::is_in(&stored) || is_unused()).then(|| change(snapshot, &read))
            };
            let (changed, outcome) = state
                .decide(decide)
                .ok_or(PROBE_STALE)?
                .ok_or("it is recovering its reservations")?;
            let Some((changed, claim)) = changed.filter(|(changed, _)| *changed != read) else {
                state.note_reservations(&stored.metadata, read);
                return Ok(outcome);
            };
            let text = match changed.to_text(claim) {
                // Whatever room is left, such a node goes.
                Err(_) if claim == Claim::WayPast => return Ok(outcome),
                text => text?,
            };
            if self
                .write(&stored.metadata.resource_version, text, changed)
                .await?
                == Rewrite::Done
            {
                return Ok(outcome);
            }
        }
        Err("too many nodes and pods are leaving at once".into())
    }

    /// Takes the next step towards having the ConfigMap and its reservations back. The `Err` is a cause, in words.
    pub async fn recover(&self) -> Result<(), String> {
        let Some(stored) = self.read().await? else {
            return self.make_again().await.map_err(failed_call);
        };
        let recover = |snapshot: Snapshot| {
            let is_lost = snapshot.shows(&stored.metadata) && snapshot.has_lost_reservations();
            is_lost.then(|| snapshot.recovered_reservations())?
        };
        if let Some(recovered) = self.0.state.decide(recover).flatten() {
            warn!(
                reserved = recovered.nodes.len(),
                "the ConfigMap has lost its reservations; storing them again"
            );
            self.write(
                &stored.metadata.resource_version,
                recovered.to_text(Claim::Release)?,
                recovered,
            )
            .await?;
        }
        Ok(())
    }

    async fn read(&self) -> Result<Option<ConfigMap>, String> {
        let Shared {
            client, namespace, ..
        } = &*self.0;
        client
            .get(Some(namespace), names::GUARD)
            .await
            .map_err(failed_call)
    }

    async fn write(
        &self,
        version: &str,
        text: String,
        changed: Reservations,
    ) -> Result<Rewrite, String> {
        let Shared {
            client,
            state,
            namespace,
            ..
        } = &*self.0;
        let patch = json!({"metadata": {"resourceVersion": version}, "data": {stored::KEY: text}});
        drop(text);
        // For a merge patch, kube-apiserver would turn the whole ConfigMap into JSON and back.
        match client
            .patch::<Partial<ConfigMap>>(Some(namespace), names::GUARD, &Patch::Strategic(patch))
            .await
        {
            Ok(written) => {
                state.note_reservations(&written.metadata, changed);
                Ok(Rewrite::Done)
            }
            Err(error) if error.is(StatusCode::CONFLICT) || error.is(StatusCode::NOT_FOUND) => {
                Ok(Rewrite::Outdated)
            }
            Err(error) => Err(failed_call(error)),
        }
    }

    /// With the marks by which Helm knows the guard's DaemonSet, which owns it so that an uninstall leaves nothing.
    async fn make_again(&self) -> Result<(), ApiError> {
        let Shared {
            client, namespace, ..
        } = &*self.0;
        let Some(Installed {
            metadata: installed,
        }) = client.get(Some(namespace), names::GUARD).await?
        else {
            return Ok(());
        };
        let mut annotations = installed.annotations.unwrap_or_default();
        annotations.retain(|key, _| key.starts_with("meta.helm.sh/"));
        annotations.insert("reloader.stakater.com/ignore".into(), "true".into());
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": names::GUARD, "uid": installed.uid});
        let metadata = json!({"name": names::GUARD, "labels": installed.labels.unwrap_or_default(), "annotations": annotations, "ownerReferences": [owner]});
        let empty =
            Patch::Apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}));
        client
            .patch::<Partial<ConfigMap>>(Some(namespace), names::GUARD, &empty)
            .await
            .map(drop)
    }
}

pub fn failed_call(error: ApiError) -> String {
    format!("a call to kube-apiserver failed: {error}")
}
