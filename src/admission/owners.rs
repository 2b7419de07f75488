//! Keeps the garbage collector from stripping a linked pod of both references once its DaemonSet is deleted.
//!
//! The collector looks the two up one after the other. If the DaemonSet goes in between, it finds one owner alive and
//! one gone, and removes the second by uid, which takes both. The pod would run on with no owner. Refused, the
//! collector looks again and deletes the pod.

use kube::core::NotUsed;
use tracing::debug;

use super::{Admission, Response, Review};
use crate::{
    domain::owner_references,
    model::{DaemonSet, Partial},
};

impl Admission {
    pub(super) async fn guard_owners(&self, review: Review<NotUsed>) -> Response {
        let (Some(namespace), Some(old), Some(new)) = (review.namespace, review.old_object, review.object) else {
            return Response::Admit;
        };
        let keeps_an_owner = new.metadata.owner_references.is_some_and(|owners| !owners.is_empty());
        let before = old.metadata.owner_references.unwrap_or_default();
        let Some(link) = owner_references::link(&before).filter(|_| !keeps_an_owner) else { return Response::Admit };
        let is_being_collected = match self.client.get::<Partial<DaemonSet>>(Some(&namespace), &link.name).await {
            // An orphaning delete keeps the DaemonSet until its pods are released.
            Ok(Some(Partial { metadata, .. })) if metadata.uid == link.uid => {
                metadata.deletion_timestamp.is_some() && metadata.finalizers.iter().any(|it| it == "foregroundDeletion")
            }
            Ok(_) => true,
            Err(error) => {
                debug!(%error, "cannot read the DaemonSet of a pod that loses its owners");
                false
            }
        };
        if is_being_collected {
            Response::Refuse(format!(
                "DaemonSet {} is deleted, so its pod is to be collected and not orphaned",
                link.name
            ))
        } else {
            Response::Admit
        }
    }
}
