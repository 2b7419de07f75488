//! Keeps the garbage collector from stripping a linked pod of both references once its DaemonSet is deleted.
//!
//! The collector looks the two up one after the other. If the DaemonSet goes in between, it finds one owner alive and
//! one gone, and removes the second by uid, which takes both. The pod would run on with no owner. Refused, the
//! collector looks again and deletes the pod.
//!
//! In doubt this webhook refuses, unlike the others: the collector repeats a refused write, but an orphan is for good.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    cache::State,
    k8s::{
        client::{Client, with_retries},
        objects::{DaemonSet, Meta, Partial, Pod},
    },
    pdb::owner_references,
    runtime::admission::{Response, Webhook},
    timings::OWNERS_DEADLINE,
};

pub struct OwnersWebhook {
    client: Client,
    state: State,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    namespace: String,
    old_object: Partial<Pod>,
    object: Partial<Pod>,
}

impl OwnersWebhook {
    pub fn new(client: &Client, state: &State) -> Self {
        Self {
            client: client.clone(),
            state: state.clone(),
        }
    }
}

impl Webhook for OwnersWebhook {
    type Request = Request;

    const TIME_LIMIT: Duration = OWNERS_DEADLINE;

    async fn review(&self, request: Request, _deadline: Instant) -> Response {
        let Request {
            namespace,
            old_object: old,
            object: new,
        } = request;
        let Some(link) = owner_references::link(&old.metadata.owner_references) else {
            return Response::Admit;
        };
        if !new.metadata.owner_references.is_empty() {
            return Response::Admit;
        }
        let name = &link.name;

        // An orphaning delete keeps the DaemonSet until its pods are released, so it needs no live read to finish.
        if let Some(cached) = self
            .state
            .read(|caches| caches.daemonsets()?.get(&namespace, name).cloned())
            && cached.metadata.uid == link.uid
            && is_deleted_with(&cached.metadata, "orphan")
        {
            return Response::Admit;
        }

        match with_retries(|| {
            self.client
                .get::<Partial<DaemonSet>>(Some(&namespace), name)
        })
        .await
        {
            Ok(Some(live))
                if live.metadata.uid == link.uid
                    && !is_deleted_with(&live.metadata, "foregroundDeletion") =>
            {
                Response::Admit
            }
            Ok(_) => Response::Refuse(format!(
                "DaemonSet {name} is deleted, so its pod is to be collected and not orphaned"
            )),
            Err(_) => self.in_doubt(&format!(
                "it cannot tell whether DaemonSet {name} is deleted"
            )),
        }
    }

    fn in_doubt(&self, cause: &str) -> Response {
        Response::Refuse(format!(
            "daemonset-scale lets this pod keep its owners, because {cause}; try again"
        ))
    }
}

fn is_deleted_with(object: &Meta, finalizer: &str) -> bool {
    object.deletion_timestamp.is_some() && object.finalizers.iter().any(|held| held == finalizer)
}
