//! Reads and writes the reservations. A write names the version that was read, so no two replicas give one place.

use std::sync::Arc;

use http::StatusCode;
use kube::core::params::Patch;
use serde_json::json;
use tokio::{
    sync::{Mutex, MutexGuard},
    time::Instant,
};

use crate::{
    clock::Clock,
    k8s::{
        client::{ApiError, Client, Rewrite, pace::Pace},
        objects::{ConfigMap, Partial},
    },
    names,
    pdb::reservations::{self, Reservations},
};

/// Each `Err` is a cause, in words.
#[derive(Clone)]
pub struct ReservationStore {
    shared: Arc<Shared>,
    pub clock: Clock,
}

struct Shared {
    client: Client,
    namespace: String,
    pace: Pace,
    /// Two drafts at once would only conflict.
    turn: Mutex<()>,
}

/// The reservations as they are stored, to be changed.
pub struct Draft<'a> {
    pub reservations: Reservations,
    version: String,
    store: &'a Shared,
    _turn: MutexGuard<'a, ()>,
}

impl ReservationStore {
    pub fn new(client: &Client, namespace: &str, clock: Clock) -> Self {
        Self {
            clock,
            shared: Arc::new(Shared {
                client: client.clone(),
                namespace: namespace.into(),
                pace: Pace::after_burst_of(1000),
                turn: Mutex::default(),
            }),
        }
    }

    pub async fn open(&self, deadline: Instant) -> Result<Draft<'_>, String> {
        let store = &*self.shared;
        let turn = store.turn.lock().await;
        if !store.pace.admits(2, deadline).await {
            return Err("too many nodes and pods are leaving at once".into());
        }
        let stored = store
            .client
            .get::<ConfigMap>(Some(&store.namespace), names::GUARD)
            .await;
        let stored = stored
            .map_err(failed_call)?
            .ok_or("the ConfigMap with its reservations is missing")?;
        Ok(Draft {
            reservations: Reservations::read(&stored)?,
            version: stored.metadata.resource_version,
            store,
            _turn: turn,
        })
    }
}

impl Draft<'_> {
    pub async fn commit(self) -> Result<Rewrite, String> {
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": self.version},
            "data": {reservations::KEY: self.reservations.to_text()},
        }));
        let Shared {
            client, namespace, ..
        } = self.store;
        match client
            .patch::<Partial<ConfigMap>>(Some(namespace), names::GUARD, &patch)
            .await
        {
            Ok(_) => Ok(Rewrite::Done),
            Err(error) if error.is(StatusCode::CONFLICT) => Ok(Rewrite::Outdated),
            Err(error) => Err(failed_call(error)),
        }
    }
}

pub fn failed_call(error: ApiError) -> String {
    format!("a call to kube-apiserver failed: {error}")
}
