//! Keeps the garbage collector from stripping a linked pod of both references once its DaemonSet is deleted.
//!
//! The collector looks the two up one after the other. If the DaemonSet goes in between, it finds one owner alive and
//! one gone, and removes the second by uid, which takes both. The pod would run on with no owner. Refused, the
//! collector looks again and deletes the pod.
//!
//! In doubt this webhook refuses, unlike the others: the collector repeats a refused write, but an orphan is for good.

use kube::core::NotUsed;
use tokio::time::{Instant, timeout_at};

use crate::{
    k8s::{
        client::with_retries,
        objects::{DaemonSet, Meta, Partial},
    },
    pdb::owner_references,
    runtime::admission::{Admission, Response, Review},
};

impl Admission {
    pub async fn guard_owners(&self, review: Review<NotUsed>, deadline: Instant) -> Response {
        let (Some(namespace), Some(old), Some(new)) = (review.namespace, review.old_object, review.object) else {
            return Response::Admit;
        };
        let keeps_an_owner = new.metadata.owner_references.is_some_and(|owners| !owners.is_empty());
        let before = old.metadata.owner_references.unwrap_or_default();
        let Some(link) = owner_references::link(&before).filter(|_| !keeps_an_owner) else { return Response::Admit };
        let name = &link.name;

        // An orphaning delete keeps the DaemonSet until its pods are released, so it needs no live read to finish.
        let cached = self.state.read(|caches| caches.daemonsets()?.get(&namespace, name).cloned());
        if cached.is_some_and(|it| it.metadata.uid == link.uid && is_deleted_with(&it.metadata, "orphan")) {
            return Response::Admit;
        }

        let read = with_retries(|| self.client.get::<Partial<DaemonSet>>(Some(&namespace), name));
        match timeout_at(deadline, read).await {
            Ok(Ok(Some(Partial { metadata, .. })))
                if metadata.uid == link.uid && !is_deleted_with(&metadata, "foregroundDeletion") =>
            {
                Response::Admit
            }
            Ok(Ok(_)) => {
                Response::Refuse(format!("DaemonSet {name} is deleted, so its pod is to be collected and not orphaned"))
            }
            Ok(Err(_)) | Err(_) => Response::Refuse(format!(
                "daemonset-scale cannot tell whether DaemonSet {name} is deleted, so its pod keeps its owners; try again"
            )),
        }
    }
}

fn is_deleted_with(object: &Meta, finalizer: &str) -> bool {
    object.deletion_timestamp.is_some() && object.finalizers.iter().any(|it| it == finalizer)
}
